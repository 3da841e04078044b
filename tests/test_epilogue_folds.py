"""Splits, joins, short reductions, logsumexp and argmax, against the same functions on PyTorch's f64."""

import numpy as np
import pytest
import torch
from fold_helpers import (
    CASES,
    FUSED,
    TORCH,
    assert_same,
    check,
    heads,
    long_reductions,
    named,
    odd_heads,
    over_rows,
    problem,
    quarters,
    rotary,
    run,
    swiglu,
)
from helpers import place

import falchion as fl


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
