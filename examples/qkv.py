"""A QKV projection with an RMS norm and a rotary embedding for each head of Q and K, in one kernel."""

import numpy as np

import falchion as fl

TOKENS, HIDDEN, HEAD = 150, 96, 128
Q_HEADS, KV_HEADS = 2, 1


def norm_and_rotate(accum, gain, rotates, cos, sin):
    heads = fl.reshape(accum, (accum.shape[0], -1, HEAD))
    normed = heads * fl.rsqrt(fl.sum(heads * heads, -1, keepdims=True) / HEAD + 1e-6) * gain
    u, v = fl.split(normed, 2, -1)
    return fl.where(rotates, fl.concatenate([u * cos - v * sin, v * cos + u * sin], -1), heads)


rng, count = np.random.default_rng(0), Q_HEADS + 2 * KV_HEADS
x = rng.standard_normal((TOKENS, HIDDEN)).astype(np.float16)
weight = (rng.standard_normal((count * HEAD, HIDDEN)) / 10).astype(np.float16)  # Q's rows, then K's and V's.
q_gain, k_gain = rng.uniform(0.5, 1.5, (2, HEAD)).astype(np.float16)
angles = np.arange(TOKENS)[:, None, None] * 1e4 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)

args = {
    "gain": np.stack([q_gain] * Q_HEADS + [k_gain] * 2 * KV_HEADS),  # V's rows are not used.
    "rotates": np.arange(count)[:, None] < Q_HEADS + KV_HEADS,
    "cos": np.cos(angles).astype(np.float16),
    "sin": np.sin(angles).astype(np.float16),
}
qkv = fl.matmul(x, weight.T, epilogue=norm_and_rotate, args=args)
q, k, v = np.split(qkv, [Q_HEADS, Q_HEADS + KV_HEADS], axis=1)


def expected(heads, gain):
    normed = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * gain
    turned = (normed[..., : HEAD // 2] + 1j * normed[..., HEAD // 2 :]) * (args["cos"] + 1j * args["sin"])
    return np.concatenate([turned.real, turned.imag], -1)


exact = (x.astype(np.float64) @ weight.T).reshape(TOKENS, count, HEAD)
np.testing.assert_allclose(q, expected(exact[:, :Q_HEADS], q_gain), rtol=1e-3, atol=1e-4)
np.testing.assert_allclose(k, expected(exact[:, Q_HEADS:-KV_HEADS], k_gain), rtol=1e-3, atol=1e-4)
np.testing.assert_allclose(v, exact[:, -KV_HEADS:], rtol=1e-3, atol=1e-4)
print(f"q {q.shape}, k {k.shape}, v {v.shape}")
