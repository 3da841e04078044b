"""A ResNet bottleneck block that halves the image, in four kernels, and the gradients of its 3x3 layer."""

import numpy as np

import falchion as fl

rng = np.random.default_rng(0)


def layer(filters, side, channels):
    """KRSC weights, and a bias into which batch norm has been folded."""
    w = rng.standard_normal((filters, side, side, channels)) / np.sqrt(side * side * channels)
    return w.astype(np.float16), rng.standard_normal(filters).astype(np.float16)


def bias_relu(accum, bias):
    return fl.relu(accum + bias)


def bias_residual_relu(accum, bias, residual):
    return fl.relu(accum + bias + residual)


x = rng.standard_normal((2, 14, 14, 128)).astype(np.float16)  # NHWC
(w1, b1), (w2, b2), (w3, b3) = layer(64, 1, 128), layer(64, 3, 64), layer(256, 1, 64)
w_shortcut, _ = layer(256, 1, 128)

h1 = fl.conv2d(x, w1, epilogue=bias_relu, args={"bias": b1})
h2 = fl.conv2d(h1, w2, stride=2, padding=1, epilogue=bias_relu, args={"bias": b2})
shortcut = fl.conv2d(x, w_shortcut, stride=2)
y = fl.conv2d(h2, w3, epilogue=bias_residual_relu, args={"bias": b3, "residual": shortcut})

# The ReLU before the layer is differentiated in the data gradient's epilogue.
dy = rng.standard_normal(h2.shape).astype(np.float16)
through_relu = {"epilogue": lambda accum, h: fl.where(h > 0, accum, 0), "args": {"h": h1}}
dh1 = fl.conv2d_dgrad(dy, w2, h1.shape, stride=2, padding=1, **through_relu)
dw2 = fl.conv2d_wgrad(dy, h1, w2.shape, stride=2, padding=1, out_dtype=np.float32)


def reference(x, w, stride=1):
    pad = w.shape[1] // 2
    padded = np.pad(x.astype(np.float64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1:3], axis=(1, 2))
    return np.einsum("npqcrs,krsc->npqk", patches[:, ::stride, ::stride], w.astype(np.float64))


expected = np.maximum(reference(np.maximum(reference(x, w1) + b1, 0), w2, 2) + b2, 0)
expected = np.maximum(reference(expected, w3) + b3 + reference(x, w_shortcut, 2), 0)
np.testing.assert_allclose(y, expected, atol=1e-2)
# The layer is linear in its input and in its weights, so all three inner products agree.
loss = (reference(h1, w2, 2) * dy).sum()
np.testing.assert_allclose([(dh1 * h1.astype(float)).sum(), (dw2 * w2.astype(float)).sum()], loss, atol=0.1)
print(f"{y.dtype} {y.shape}: largest error {abs(y - expected).max():.1e}")
