"""The first half of a transformer's MLP in one kernel: a GEMM, a bias and GELU."""

import numpy as np

import falchion as fl

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 96)).astype(np.float16)
weight = (rng.standard_normal((384, 96)) / 10).astype(np.float16)
bias = rng.standard_normal(384).astype(np.float16)

y = fl.matmul(x, weight.T, epilogue=lambda accum, bias: fl.gelu(accum + bias, "tanh"), args={"bias": bias})

z = x.astype(np.float64) @ weight.T + bias
expected = z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2
np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-5)
print(f"{y.dtype} {y.shape}: largest error {abs(y - expected).max():.1e}")
