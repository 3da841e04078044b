"""Splits, joins, short reductions, logsumexp and argmax, against the same functions on PyTorch's f64."""

from types import SimpleNamespace

import numpy as np
import pytest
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


@pytest.mark.parametrize("function", CASES, ids=named)
def test_values(device, function):
    check(device, function)


@pytest.mark.parametrize("function", CASES, ids=named)
@pytest.mark.parametrize("sizes", [{"m": 1}, {"k": 0}, {"batch": (2, 3)}], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_sizes(device, function, sizes):
    check(device, function, **sizes)


CONFIGS = {
    "split_k": fl.Config(family="sm90", split_k=3),
    "stream_k": fl.Config(family="sm90", stream_k=True),
    "pingpong": fl.Config(family="sm90", schedule="pingpong", cluster=(2, 1)),
    "wide": fl.Config(family="sm90", tile=(128, 256, 64), cluster=(2, 1), split_k=1),
    "sm80": fl.Config(family="sm80", split_k=2),
    "simt": fl.Config(family="simt"),
    "sm75": fl.Config(family="sm75"),
    "sm70": fl.Config(family="sm70"),
}
# The emulator takes each config once, and a GPU all the combinations.
EMULATED = [
    *[(swiglu, x) for x in ("split_k", "wide", "sm80", "sm75")],
    *[(rotary, x) for x in ("stream_k", "pingpong", "simt", "sm70")],
    (long_reductions, "split_k"),
]


@pytest.mark.parametrize(
    ("device", "function", "config"),
    [("emulator", *x) for x in EMULATED]
    + [pytest.param("cuda", x, name, marks=pytest.mark.gpu) for x in FUSED for name in CONFIGS],
)
def test_configs(device, function, config):
    check(device, function, CONFIGS[config], m=141, k=200, batch=(2,) * (config == "wide"))


def test_halves_of_row_major_weights(kernel_device, monkeypatch):
    monkeypatch.setitem(CASES, swiglu, (160, {"bias": (160,)}))
    check(kernel_device, swiglu, order="row")


@pytest.mark.parametrize("function", [swiglu, rotary, odd_heads, long_reductions], ids=named)
def test_groups_that_split_m(device, function):
    a, w, args = problem(function, m=90)
    weights, ends = torch.stack([w, -w, w.flip(0)]), np.array([21, 21, 77], np.int32)
    expected = function(TORCH, torch.cat([a[:21] @ w.T, a[21:] @ weights[2].T]), **args)
    for x in expected:
        x[77:] = 0
    operands = place(a.half().numpy(), device), place(weights.mT.half().numpy(), device, order="column")
    run(
        lambda **x: fl.grouped_matmul(*operands, offsets=place(ends, device), **x),
        device,
        function,
        args,
        expected,
    )


def test_a_list_and_a_convolution(device):
    def centred(f, z):
        first, second = f.split(z - f.max(z, -1, True), 2, -1)
        return (first * second,)

    rng = np.random.default_rng(0)
    a, b = [quarters(rng, m, 16) for m in (5, 20)], [quarters(rng, n, 16).T for n in (24, 30)]
    halves = [[x.half().numpy() for x in each] for each in (a, b)]
    got = fl.grouped_matmul(*halves, epilogue=lambda z: centred(fl, z)[0], out_dtype="f32", device=device)
    assert_same(got, [centred(TORCH, x @ y)[0] for x, y in zip(a, b, strict=True)])

    x, w = quarters(rng, 2, 8, 5, 6), quarters(rng, 12, 8, 3, 3)
    expected = centred(TORCH, torch.nn.functional.conv2d(x, w).permute(0, 2, 3, 1))
    operands = [place(v.permute(0, 2, 3, 1).half().numpy(), device) for v in (x, w)]
    run(lambda **k: fl.conv2d(*operands, layout="NHWC", **k), device, centred, {}, expected)


@pytest.mark.parametrize("function", CASES, ids=named)
def test_only_odd_widths_take_a_second_kernel(function):
    a, w, args = problem(function)
    keywords = {"epilogue": lambda z, **x: function(fl, z, **x), "args": args, "device": "emulator"}
    copies = fl.explain(fl.matmul, a.half(), w.half().T, **keywords).copies
    assert [x for x in copies if "second kernel" in x] == list(copies)
    assert bool(copies) == (function not in FUSED)


def test_indices_count_columns_and_halves(device):
    def epilogue(z):
        first, second = fl.split(z + fl.index(-1), 2, -1)
        return second * 100 + first * fl.index(-1) + fl.index(-2)

    a, b, column = np.zeros((3, 8), np.float32), np.zeros((8, 20), np.float32), np.arange(10)
    expected = (column + 10) * 100 + column * column + np.arange(3)[:, None]
    np.testing.assert_array_equal(fl.matmul(a, b, epilogue=epilogue, device=device), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infinities_nan_and_ties(device, dtype):
    x = np.random.default_rng(0).integers(0, 3, (20, 150)).astype(dtype)
    x[0], x[1], x[2, [70, 140]], x[3, [149, 80]], x[4] = -np.inf, np.inf, np.inf, np.nan, 3e38 * (x[4] - 1)
    x[5, :100], x[6, 0], x[7] = -np.inf, np.nan, x[7] - 1e4

    def epilogue(f, z, x):
        return [getattr(f, name)(x, axis) for name in ("logsumexp", "argmax", "argmin") for axis in (0, 1)]

    def with_short(z, x):
        return *epilogue(fl, z, x), *[value * 1 for value in epilogue(fl, z, x)[1::2]]

    got = fl.matmul(x[:, :0], x[:0], epilogue=with_short, args={"x": x}, device=device)
    expected = epilogue(TORCH, None, torch.from_numpy(x))
    for one, eager, other in zip(got, epilogue(fl, None, x) * 2, expected + expected[1::2], strict=False):
        torch.testing.assert_close(torch.from_numpy(one), other, equal_nan=True)
        assert eager.dtype in (dtype, np.int64)


def test_argmax_over_a_batch_axis(device):
    a, w, _ = problem(over_rows, m=5, batch=(7,))
    epilogue = lambda f, z: (f.argmax(z, 0), f.logsumexp(z, 0), f.argmin(f.reshape(z, (35, 80)), 0))  # noqa: E731
    operands = place(a.half().numpy(), device), place(w.T.half().numpy(), device)
    run(lambda **x: fl.matmul(*operands, **x), device, epilogue, {}, epilogue(TORCH, a @ w.T))


@pytest.mark.parametrize("function", CASES, ids=named)
def test_the_functions_take_real_arrays(function):
    a, w, args = problem(function)
    assert_same(function(fl, a @ w.T, **args), function(TORCH, a @ w.T, **args))


@pytest.mark.parametrize("function", CASES, ids=named)
@pytest.mark.parametrize("device", ["cpu", "compiled", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients(device, function, monkeypatch):
    monkeypatch.delenv("FALCHION_DEVICE", raising=False)
    a, w, args = problem(function, batch=(2,))

    def ours(a, w, args):
        return fl.torch.linear(a, w, epilogue=lambda z, **x: function(fl, z, **x), args=args)

    def gradients(layer, **to):
        leaves = [x.to(**to).requires_grad_() for x in (a, w, *args.values())]
        results = layer(*leaves[:2], dict(zip(args, leaves[2:], strict=True)))
        floats = [y for y in results if y.is_floating_point()]
        dys = [quarters(np.random.default_rng(1), *y.shape).to(y) for y in floats]
        return [x.detach().cpu() for x in (*results, *torch.autograd.grad(floats, leaves, dys))]

    torch.compiler.reset()
    layer = torch.compile(ours, fullgraph=True, backend="aot_eager") if device == "compiled" else ours
    got = gradients(layer, dtype=torch.float32, device="cuda" if device == "cuda" else "cpu")
    assert_same(got, gradients(lambda a, w, args: function(TORCH, a @ w.T, **args), copy=True))


def halves(z):
    return fl.split(z, 2, -1)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda z: fl.split(z, 3, -1), "3 sections; expected 2"),
        (lambda z: fl.split(z, 2), r"cannot halve axis 0 of shape \(4, 600\); expected the columns"),
        (lambda z: halves(heads(fl, z, 75)), "expected an even extent"),
        (lambda z: halves(halves(z)[0]), "one way of halving"),
        (lambda z: halves(z)[0] + z[:, 0::2], "two different arrangements"),
        (lambda z: fl.concatenate([z, z, z], -1), "a list of two values"),
        (lambda z: fl.concatenate([z, z[:, 0::2]], -1), "expected one shape"),
        (lambda z: fl.stack([fl.stack([z, z])] * 2), "not been joined already"),
        (lambda z: z - fl.max(z, -1, True), "at most 256 neighbouring columns"),
        (lambda z: z - fl.max(z, 0, True), "at most 256 neighbouring columns"),
        (lambda z: [fl.sum(heads(fl, z, x), -1) for x in (10, 15)], "one width throughout"),
        (
            lambda z: fl.permute(heads(fl, z, 150), (1, 0, 2)) - fl.sum(heads(fl, z, 150), -1, True),
            "arrangements",
        ),
        (lambda z: fl.argmax(z, None), "expected one axis"),
        (lambda z: fl.argmin(z, (0, 1)), "expected one axis"),
    ],
)
def test_refusals(epilogue, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.matmul(np.ones((4, 8), np.float32), np.ones((8, 600), np.float32), epilogue=epilogue, device="cpu")
