"""Epilogues that fold their columns, each written once for Falchion and for PyTorch."""

from types import SimpleNamespace

import numpy as np
import torch
from helpers import Strided, place

import falchion as fl

TORCH = SimpleNamespace(
    split=torch.chunk,
    concatenate=torch.cat,
    stack=torch.stack,
    sum=torch.sum,
    max=torch.amax,
    min=torch.amin,
    silu=torch.nn.functional.silu,
    **{x: getattr(torch, x) for x in "reshape permute logsumexp argmax argmin exp rsqrt where".split()},
)


def heads(f, z, width):
    return f.reshape(z, (*z.shape[:-1], z.shape[-1] // width, width))


def swiglu(f, z, bias):
    gate, up = f.split(z + bias, 2, -1)
    return f.silu(gate) * up, z, f.sum(gate * up, -1)


def twice_as_wide(f, z, saved):
    gate, up = f.split(saved, 2, -1)
    both = f.concatenate([z * up, z * gate], -1)
    return both, f.stack([z, z * z], 0), f.max(abs(both), -1)


def rotary(f, z, gain, cos, sin):
    x = heads(f, z, gain.shape[-1])
    x = x * f.rsqrt(f.sum(x * x, -1, True) + 1) * gain
    first, second = f.split(x, 2, -1)
    return (f.reshape(x * cos[:, None] + f.concatenate([-second, first], -1) * sin[:, None], z.shape),)


def rotary_of_neighbours(f, z, cos, sin):
    turned = f.reshape(f.stack([-z[..., 1::2], z[..., 0::2]], -1), z.shape)
    return z * cos + turned * sin, turned


def softmax(f, z, bias):
    x = z + bias
    top = f.max(x, -1, True)
    weights = f.exp(x - top)
    picked = f.where(f.argmin(x, -1, True) > 2, x, -x)
    return weights / f.sum(weights, -1)[..., None], x - f.logsumexp(x, -1, True), top * 2, picked


def blocks(f, z, residual):
    x = heads(f, z + residual, 32)
    scale = f.max(abs(x), -1) / 4 + 1
    return x / scale[..., None], scale, f.sum(x, -1), f.logsumexp(x, -2)


def gated_blocks(f, z):
    gate, up = f.split(z, 2, -1)
    x = heads(f, gate * up, 32)
    return x / (f.max(abs(x), -1, True) + 1), f.argmax(z, -1), f.logsumexp(z, -1), f.min(z, -1)


def odd_heads(f, z):
    x = heads(f, z, 6)
    first, second = f.split(x, 2, -1)
    return (first * second - f.min(x, -1, True),)


def long_reductions(f, z):
    return f.logsumexp(40 * z, -1), f.argmax(z, -1), f.argmin(z, -1, True)


def over_rows(f, z):
    return (
        f.logsumexp(z, -2),
        f.argmax(z, -2),
        f.logsumexp(z, (-2, -1)),
        f.sum(f.max(heads(f, z, 16), -1), -2),
    )


# Each with its N, and its arguments' shapes, in which None is M.
CASES = {
    swiglu: (168, {"bias": (168,)}),
    twice_as_wide: (72, {"saved": (None, 144)}),
    rotary: (192, {"gain": (64,), "cos": (None, 64), "sin": (None, 64)}),
    rotary_of_neighbours: (40, {"cos": (None, 40), "sin": (40,)}),
    softmax: (75, {"bias": (75,)}),
    blocks: (160, {"residual": (None, 160)}),
    gated_blocks: (192, {}),
    odd_heads: (30, {}),
    long_reductions: (301, {}),
    over_rows: (80, {}),
}
FUSED = [x for x in CASES if x is not odd_heads]


def named(function):
    return function.__name__


def quarters(rng, *shape):
    """Their accumulators are exact in any order, and often tie."""
    return torch.from_numpy(rng.integers(-4, 5, shape) / 4)


def problem(function, m=37, k=40, batch=()):
    rng, (n, shapes) = np.random.default_rng(m), CASES[function]
    args = {name: quarters(rng, *[x or m for x in shape]) for name, shape in shapes.items()}
    return quarters(rng, *batch, m, k), quarters(rng, n, k), args


def assert_same(got, expected):
    for at, (one, other) in enumerate(zip(got, expected, strict=True)):
        other = other.detach().numpy()
        np.testing.assert_allclose(one, other, 2e-5, 2e-5 * abs(other).max(initial=0), err_msg=f"result {at}")


def run(call, device, function, args, expected, **keywords):
    """Into poisoned outputs with guard bands."""
    outs = [Strided(device, x.shape, np.float32 if x.is_floating_point() else np.int64) for x in expected]
    args = {name: place(x.half().numpy(), device) for name, x in args.items()}
    out = tuple(x.array for x in outs)
    call(epilogue=lambda z, **args: function(fl, z, **args), args=args, out=out, device=device, **keywords)
    assert_same([x.read() for x in outs], expected)


def check(device, function, config=None, order="column", **sizes):
    a, w, args = problem(function, **sizes)
    operands = place(a.half().numpy(), device), place(w.T.half().numpy(), device, order=order)
    expected = function(TORCH, a @ w.T, **args)
    run(lambda **x: fl.matmul(*operands, **x), device, function, args, expected, config=config)
