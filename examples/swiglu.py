"""SwiGLU in one kernel. The two weights are interleaved, so that each gate lands beside its value."""

import numpy as np

import falchion as fl

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 96)).astype(np.float16)
gate, up = (rng.standard_normal((2, 160, 96)) / 10).astype(np.float16)

# Done once, when the model is loaded: rows gate[0], up[0], gate[1], up[1] and so on.
weight = np.stack([gate, up], axis=1).reshape(320, 96)

y = fl.matmul(x, weight.T, epilogue=lambda accum: fl.silu(accum[..., 0::2]) * accum[..., 1::2])

g, u = x.astype(np.float64) @ gate.T, x.astype(np.float64) @ up.T
expected = g / (1 + np.exp(-g)) * u
np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-4)
print(f"{y.dtype} {y.shape}: largest error {abs(y - expected).max():.1e}")
