"""`conv1d` and `conv_transpose2d`, as functions and under the backend, against PyTorch in f64."""

import random

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT, fused, randn
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import falchion as fl

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture
def home(where):
    return "cuda" if where == "cuda" else "cpu"


def random_case(name, seed):
    """The shapes of x and the weight, the number of filters, and the geometry."""
    rng, axes = random.Random(seed), 1 if name == "conv1d" else 2
    taps, stride, dilation = ([rng.randint(1, top) for _ in range(axes)] for top in (4, 3, 3))
    padding, groups = [rng.randint(0, 2) for _ in range(axes)], rng.choice([1, 1, 2, 3])
    channels, filters = rng.choice([1, 3, 8, 24]), rng.choice([1, 5, 8, 16])
    x = (
        rng.randint(1, 3),
        groups * channels,
        *[rng.randint(10, 40) if axes == 1 else rng.randint(5, 9) for _ in taps],
    )
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if name == "conv1d":
        return x, (groups * filters, channels, *taps), groups * filters, geometry
    geometry["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    return x, (groups * channels, filters, *taps), groups * filters, geometry


def integers(shape, dtype, home):
    """Small ones, so that every sum is exact."""
    return torch.randint(-2, 3, shape).to(home, dtype).requires_grad_()


def assert_same(ours, theirs, inputs):
    """Both are functions of `inputs`. Compares their results, and the gradients for random weights."""
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    got, expected = (y if isinstance(y, tuple) else (y,) for y in (ours(*inputs), theirs(*exact)))
    weights = [torch.randint(-1, 2, y.shape).double() for y in expected]
    got += torch.autograd.grad(got, inputs, [w.to(y) for w, y in zip(weights, got, strict=True)])
    expected += torch.autograd.grad(expected, exact, weights)
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(one.cpu(), other.to(one.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose2d"])
def test_random_layers(name, where, home):
    dtype = torch.float32 if where == "cpu" else torch.float16
    for seed in range({"cpu": 60, "emulator": 2, "cuda": 6}[where]):
        x_shape, w_shape, filters, geometry = random_case(name, seed)
        x, w, bias = (integers(shape, dtype, home) for shape in (x_shape, w_shape, (filters,)))
        x = x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_() if seed % 2 else x
        assert_same(
            lambda *given, g=geometry: getattr(fl.torch, name)(*given, **g, activation="relu"),
            lambda *given, g=geometry: getattr(F, name)(*given, **g).relu(),
            [x, w, bias],
        )


def scaled_with_sums(accum, scale, residual):
    y = accum * scale + residual
    return y, fl.sum(y, axis=-1)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose2d"])
@pytest.mark.parametrize("home", DEVICES)
def test_epilogues(name, compiled, batch, home):
    shapes = {
        "conv1d": [(*batch, 8, 21), (6, 8, 3), (6,), (6, 1), (*batch, 6, 11)],
        "conv_transpose2d": [(*batch, 8, 5, 4), (8, 6, 4, 4), (6,), (6, 1, 1), (*batch, 6, 10, 8)],
    }[name]

    def ours(x, w, bias, scale, residual):
        args = {"scale": scale, "residual": residual}
        return getattr(fl.torch, name)(x, w, bias, 2, 1, epilogue=scaled_with_sums, args=args)

    def theirs(x, w, bias, scale, residual):
        y = getattr(F, name)(x, w, bias, 2, 1) * scale + residual
        return y, y.sum(-1)

    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_same(ours, theirs, [integers(shape, torch.float32, home) for shape in shapes])


@pytest.mark.parametrize(("padding", "sides"), [((4, 0), (4, 0)), ("same", (2, 2)), ("valid", (0, 0))])
def test_paddings_of_one_sequence(padding, sides):
    inputs = [integers(shape, torch.float32, "cpu") for shape in ((4, 9), (5, 4, 3))]
    assert_same(
        lambda x, w: fl.torch.conv1d(x, w, padding=padding, dilation=2),
        lambda x, w: F.conv1d(F.pad(x, sides), w, dilation=2),
        inputs,
    )


def test_sizes_stay_dynamic():
    def layers(x, w1, w2):
        y = fl.torch.conv1d(x, w1, epilogue=lambda accum: accum * 2)
        return fl.torch.conv_transpose2d(y[:, :, None], w2, stride=2)

    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager", dynamic=True)
    weights = [integers(shape, torch.float32, "cpu") for shape in ((5, 4, 3), (5, 6, 2, 2))]
    for length in (20, 27):
        with torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            assert_same(
                compiled,
                lambda x, w1, w2: F.conv_transpose2d(2 * F.conv1d(x, w1)[:, :, None], w2, stride=2),
                [integers((7, 4, length), torch.float32, "cpu"), *weights],
            )


def test_flops_are_pytorchs():
    x, w, totals = randn(2, 4, 5, 7, grad=True), randn(4, 3, 4, 2, grad=True), []
    for library in (fl.torch, F):
        with FlopCounterMode(display=False) as counter:
            library.conv_transpose2d(x, w, None, 2, 1).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


@pytest.mark.parametrize(
    ("name", "shapes", "keywords", "message"),
    [
        ("conv1d", [(2, 4, 9, 9), (5, 4, 3)], {}, r"x has shape \(2, 4, 9, 9\)"),
        ("conv1d", [(2, 3, 9), (5, 4, 3)], {}, r"\(5, 4, 3\); expected 4 channels in x, not 3"),
        ("conv1d", [(2, 4, 4), (5, 4, 3)], {"dilation": 3, "padding": 1}, "length that holds the filter"),
        ("conv1d", [(2, 4, 9), (5, 4, 3)], {"padding": "causal"}, "before, after"),
        ("conv1d", [(2, 4, 9), (5, 4, 3)], {"stride": (1, 2)}, r"stride is \(1, 2\)"),
        ("conv1d", [(2, 4, 9), (5, 4, 3)], {"epilogue": lambda y: y + fl.index(1)}, "uses fl.index"),
        (
            "conv1d",
            [(2, 4, 9), (5, 4, 3)],
            {"epilogue": lambda y, s: y * s, "args": {"s": torch.ones(5)}},
            r"\(filters, 1\)",
        ),
        ("conv_transpose2d", [(2, 3, 5, 5), (4, 6, 2, 2)], {}, "4 channels in x, not 3"),
        (
            "conv_transpose2d",
            [(2, 4, 5, 5), (4, 6, 2, 2), (4,)],
            {},
            r"bias has shape \(4,\); expected \(6,\)",
        ),
        ("conv_transpose2d", [(2, 4, 5, 5), (4, 6, 2, 2)], {"output_padding": 1}, "output_padding is 1"),
        ("conv_transpose2d", [(2, 4, 5, 5), (4, 6, 2, 2)], {"padding": 3}, "leaves some of the result"),
    ],
)
def test_refusals(name, shapes, keywords, message):
    with pytest.raises(fl.ArgumentError, match=message):
        getattr(fl.torch, name)(*[randn(*shape) for shape in shapes], **keywords)


class Stem(nn.Module):
    """Whisper's, with a scale for each channel."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(8, 16, 3, padding=1), nn.Conv1d(16, 16, 3, 2, 1)
        self.scale = nn.Parameter(torch.randn(16, 1))

    def forward(self, x):
        return (F.gelu(self.second(F.gelu(self.first(x)))) * self.scale).permute(0, 2, 1)


@pytest.mark.parametrize("home", DEVICES)
def test_the_backend_takes_1d_convolutions(home):
    model, x = Stem().to(home, torch.float64), randn(3, 8, 30, dtype=torch.float64, device=home, grad=True)
    report = fused(model, x, backend=STRICT if home == "cpu" else ALWAYS)
    assert len(report) == 6 and not any("left" in line for line in report)
    with torch.no_grad():
        assert fused(model, x) == ["conv2d fuses bias, gelu", "conv2d fuses bias, gelu, mul"]


@pytest.mark.parametrize(
    ("layer", "shape", "left"),
    [
        (lambda: nn.ConvTranspose2d(4, 6, 2, 2), (2, 4, 5, 7), 0),
        (lambda: nn.ConvTranspose2d(4, 6, (4, 3), (2, 3), (1, 0), (1, 2), groups=2), (2, 4, 5, 7), 0),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 1, 1, 1, dilation=2), (2, 4, 5, 7), 2),
        (lambda: nn.ConvTranspose1d(4, 6, 4, 2, 1, 1), (2, 4, 9), 0),
    ],
)
@pytest.mark.parametrize("home", DEVICES)
def test_the_backend_takes_transposed_convolutions(layer, shape, left, home):
    model = nn.Sequential(layer(), nn.ReLU()).to(home, torch.float64)
    x = randn(*shape, dtype=torch.float64, device=home, grad=True)
    report = fused(model, x, backend=STRICT if home == "cpu" else ALWAYS)
    assert report[0].startswith("conv_transpose2d fuses bias, relu")
    assert len(report) == 3 and sum("left" in line for line in report) == left
