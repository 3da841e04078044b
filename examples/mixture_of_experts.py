"""A mixture-of-experts feed-forward layer in three launches, with the gather and SwiGLU fused in."""

import numpy as np

import falchion as fl

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 150, 64, 96, 8, 2

rng = np.random.default_rng(0)
x = rng.standard_normal((TOKENS, WIDTH)).astype(np.float16)
gate_up = (rng.standard_normal((EXPERTS, WIDTH, 2 * HIDDEN)) / 8).astype(np.float16)
down = (rng.standard_normal((EXPERTS, HIDDEN, WIDTH)) / 8).astype(np.float16)

# The router sends each token to two experts, and sorting puts each expert's tokens together.
scores = np.exp(rng.standard_normal((TOKENS, EXPERTS), np.float32))
experts = np.argsort(-scores, axis=1)[:, :CHOSEN]
weights = np.take_along_axis(scores, experts, axis=1) / scores.sum(axis=1, keepdims=True)
order = np.argsort(experts, axis=None, kind="stable")
ends = np.bincount(experts.ravel(), minlength=EXPERTS).cumsum()


def swiglu(accum, weight):
    gate, up = fl.split(accum, 2, -1)
    return fl.silu(gate) * up * weight


picked, args = fl.gathered(x, order // CHOSEN), {"weight": weights.ravel()[order, None]}
hidden = fl.grouped_matmul(picked, gate_up, offsets=ends, epilogue=swiglu, args=args)
routed = fl.grouped_matmul(hidden, down, offsets=ends)

# Each token is now a group along K, and a row of ones adds up its experts' results.
ones, token_ends = np.ones((1, order.size), np.float16), CHOSEN * np.arange(1, TOKENS + 1)
y = fl.grouped_matmul(ones, fl.gathered(routed, np.argsort(order)), offsets=token_ends)[:, 0]

g, u = np.split(np.einsum("tw,tcwh->tch", x, gate_up[experts], dtype=np.float64), 2, -1)
expected = np.einsum("tch,tchw,tc->tw", g / (1 + np.exp(-g)) * u, down[experts], weights)
np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-3)
print(f"{np.diff(ends, prepend=0)} tokens for each expert: largest error {abs(y - expected).max():.1e}")
