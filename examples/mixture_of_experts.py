"""A mixture-of-experts feed-forward layer in two launches, with SwiGLU and the router's weights fused in."""

import numpy as np

import falchion as fl

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 150, 64, 96, 8, 2

rng = np.random.default_rng(0)
x = rng.standard_normal((TOKENS, WIDTH)).astype(np.float16)
gate, up = (rng.standard_normal((2, EXPERTS, WIDTH, HIDDEN)) / 8).astype(np.float16)
down = (rng.standard_normal((EXPERTS, HIDDEN, WIDTH)) / 8).astype(np.float16)
# Done once, when the model is loaded: each gate's column lies beside its value's.
gate_up = np.stack([gate, up], axis=-1).reshape(EXPERTS, WIDTH, 2 * HIDDEN)

# The router sends each token to two experts, and sorting puts each expert's tokens together.
scores = np.exp(rng.standard_normal((TOKENS, EXPERTS), np.float32))
experts = np.argsort(-scores, axis=1)[:, :CHOSEN]
weights = np.take_along_axis(scores, experts, axis=1) / scores.sum(axis=1, keepdims=True)
order = np.argsort(experts, axis=None, kind="stable")
ends = np.bincount(experts.ravel(), minlength=EXPERTS).cumsum()

hidden = fl.grouped_matmul(
    x[order // CHOSEN],
    gate_up,
    offsets=ends,
    epilogue=lambda accum: fl.silu(accum[..., 0::2]) * accum[..., 1::2],
)
routed = fl.grouped_matmul(
    hidden,
    down,
    offsets=ends,
    epilogue=lambda accum, weight: accum * weight,
    args={"weight": weights.ravel()[order, None]},
)
y = routed[np.argsort(order)].reshape(TOKENS, CHOSEN, WIDTH).sum(axis=1)

g, u = (np.einsum("tw,tcwh->tch", x, w[experts], dtype=np.float64) for w in (gate, up))
expected = np.einsum("tch,tchw,tc->tw", g / (1 + np.exp(-g)) * u, down[experts], weights)
np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-3)
print(f"{np.diff(ends, prepend=0)} tokens for each expert: largest error {abs(y - expected).max():.1e}")
