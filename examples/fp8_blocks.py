"""A result quantised to fp8 with a scale for each 128 columns, ready to be the next GEMM's operand."""

import numpy as np

import falchion as fl

BLOCK, LARGEST = 128, 448  # e4m3's largest value.


def gelu_to_fp8(accum):
    blocks = fl.reshape(fl.gelu(accum, approximate="tanh"), (accum.shape[0], -1, BLOCK))
    scales = fl.maximum(fl.max(abs(blocks), -1) / LARGEST, 1e-30)  # A block may be all zeros.
    return fl.reshape(blocks / scales[..., None], accum.shape).astype("e4m3"), scales


rng = np.random.default_rng(0)
x = rng.standard_normal((100, 64)).astype(np.float16)
weight = (rng.standard_normal((384, 64)) * np.geomspace(0.01, 10, 384)[:, None]).astype(np.float16)

values, scales = fl.matmul(x, weight.T, epilogue=gelu_to_fp8)
hidden = fl.scaled(values, scales, (1, BLOCK))  # fl.matmul takes this as it is.

z = x.astype(np.float64) @ weight.T
exact = z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2
np.testing.assert_allclose(scales, abs(exact).reshape(100, -1, BLOCK).max(-1) / LARGEST, rtol=1e-5)
# e4m3 has three bits after the point, and its smallest step is 2**-9.
allowed = 1.001 * np.maximum(abs(exact) / 2**4, scales.repeat(BLOCK, 1) / 2**10)
assert (abs(values.astype(np.float64) * scales.repeat(BLOCK, 1) - exact) <= allowed).all()
print(f"{values.dtype} {hidden.shape}, with {scales.dtype} scales {scales.shape}")
