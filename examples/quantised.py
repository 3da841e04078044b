"""A quantised linear layer in fp8 and in int8, with a scale for each token and each output channel.

The same kernel quantises the result for the next layer, and finds the largest magnitude, from which the
next step's scale is set.
"""

import ml_dtypes
import numpy as np

import falchion as fl

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 128)).astype(np.float32)
weight = rng.standard_normal((144, 128)).astype(np.float32) / 10


def quantise_rows(matrix, dtype, largest):
    scales = abs(matrix).max(axis=1) / largest
    scaled = matrix / scales[:, None]
    return (np.rint(scaled) if dtype is np.int8 else scaled).astype(dtype), scales


def requantise(accum, x_scales, weight_scales, y_scale):
    y = fl.relu(accum * x_scales[:, None] * weight_scales)
    return y / y_scale, fl.max(y)  # The store rounds to nearest and saturates.


for dtype, largest in [(ml_dtypes.float8_e4m3fn, 448), (np.int8, 127)]:
    xq, x_scales = quantise_rows(x, dtype, largest)
    wq, weight_scales = quantise_rows(weight, dtype, largest)
    y_scale = 4 / largest
    args = {"x_scales": x_scales, "weight_scales": weight_scales, "y_scale": y_scale}

    yq, y_max = fl.matmul(xq, wq.T, epilogue=requantise, args=args, out_dtype=(dtype, np.float32))

    y = np.maximum(xq.astype(np.float64) @ wq.T.astype(np.float64) * x_scales[:, None] * weight_scales, 0)
    # Half an ULP of the output's type, plus the tensor cores' reduced-precision fp8 accumulation.
    tolerance = {"atol": 0.501 * y_scale} if dtype is np.int8 else {"rtol": 1 / 16, "atol": 1e-2}
    np.testing.assert_allclose(yq.astype(np.float64) * y_scale, np.minimum(y, 4), **tolerance)
    np.testing.assert_allclose(y_max, y.max(), rtol=2e-3)
    print(f"{yq.dtype} {yq.shape}: largest value {y_max:.3f}")
