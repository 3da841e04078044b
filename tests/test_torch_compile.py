"""`fl.torch` and plain calls under torch.compile and torch.export."""

import io
import math
import sys

import numpy as np
import pytest

import falchion as fl

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
SHIFT = 1


def compiled(function, **keywords):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **keywords)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = fl.torch.Conv2d(8, 16, 3, stride=2, padding=1, activation="relu")
        self.mlp, self.head = fl.torch.MLP(16, 24), fl.torch.Linear(16, 5, activation="tanh")

    def forward(self, x):
        tokens = self.mlp(self.conv(x).flatten(2).mT)
        return self.head(fl.torch.matmul(tokens.mT, tokens))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_training_with_dynamic_shapes():
    model = Model().double().to(memory_format=torch.channels_last)
    fast = compiled(model, dynamic=True)
    for shape in [(2, 8, 7, 9), (3, 8, 12, 10)]:
        x = torch.randn(shape, dtype=torch.float64)
        results = [(y, *torch.autograd.grad(y.sum(), model.parameters())) for y in (fast(x), model(x))]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_under_autocast(place):
    shapes = (2, 75, 64), (136, 64), (136,), (40, 136), (40,)
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]

    def step(x, w1, b1, w2, b2):
        with torch.autocast(place, torch.bfloat16):
            scaled = fl.torch.linear(x.detach(), w1.detach(), epilogue=lambda z, s: z * s, args={"s": 0.5})
            return fl.torch.mlp(x, w1, b1, w2, b2), scaled

    dy = torch.randn(2, 75, 40, device=place, dtype=torch.bfloat16)
    fast = torch.compile(step, fullgraph=True)
    results = [
        (y, scaled, *torch.autograd.grad(y, inputs, dy)) for y, scaled in (fast(*inputs), step(*inputs))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def rich(z, r, s):
    """Most of what an epilogue can do."""
    z += 1
    gated = fl.silu(z[..., 0::2]) * z[..., 1::2] / math.sqrt(2)
    masked = fl.where((fl.index(-1) <= fl.index(-2) + 1) & (r < 1), 2 - z**2, -math.inf)
    return gated.astype(torch.float16), fl.max(masked, -1), fl.reshape(abs(z) * s, (-1, 2)).astype(np.float32)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_custom_epilogue_breaks_no_graph_and_fixes_no_size():
    w, b = torch.randn(6, 7), torch.randn(6)

    def layer(x, r, s):
        return fl.torch.linear(x, w, b, "gelu", epilogue=rich, args={"r": r, "s": s})

    fast = compiled(layer, dynamic=True)
    for rows, s in [(5, 2), (9, 3)]:
        x, r = torch.randn(rows, 7), torch.randn(rows, 6)
        expected = fl.matmul(
            x,
            w.T,
            epilogue=lambda z, b, **args: rich(fl.gelu(z + b), **args),
            args={"b": b, "r": r, "s": s},
            device="cpu",
        )
        torch.testing.assert_close(fast(x, r, s), expected)


@pytest.mark.parametrize("dynamic", [None, True])
def test_nothing_is_served_stale(dynamic, monkeypatch):
    a, b, scale = torch.randn(5, 7), torch.randn(7, 6), 2.0

    def outer(z, power=1):
        return z**power * scale + SHIFT

    def layer(a, given):
        return fl.torch.matmul(a, b, epilogue=lambda z, s: outer(z) - given + s, args={"s": given})

    fast = compiled(layer, dynamic=dynamic)
    for scale, shift, power, given in [
        (2.0, 1, 1, 0.5),
        (3.0, 1, 1, 0.5),
        (4.0, 1, 1, 1.5),
        (4.0, 5, 1, 2.5),
        (4.0, 6, 2, 2.5),
    ]:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        outer.__defaults__ = (power,)
        for function in (fast, layer):
            torch.testing.assert_close(function(a, given), (a @ b) ** power * scale + shift)


def test_an_epilogue_that_reads_shapes_and_types():
    b = torch.randn(7, 6)

    def layer(a, r):
        return fl.torch.matmul(
            a, b, epilogue=lambda z, r: (z / z.shape[0] + r).astype(r.dtype), args={"r": r}
        )

    fast = compiled(layer)
    for rows, dtype in [(5, torch.float32), (4, torch.float32), (3, torch.float64)]:
        a, r = torch.randn(rows, 7), torch.randn(6, dtype=dtype)
        torch.testing.assert_close(fast(a, r), a @ b / rows + r, rtol=1e-5, atol=1e-5)


def test_plain_calls_break_no_graph():
    w, bias = torch.randn(4, 3, 3, 2, requires_grad=True), torch.randn(4, 1, 1)

    def layers(x):
        y = fl.conv2d(x, w, stride=2, epilogue=lambda z, b: fl.relu(z + b), args={"b": bias}, device="cpu")
        dx = fl.conv2d_dgrad(y, w, x.shape, stride=2, device="cpu")
        rows = fl.grouped_matmul(dx[0, 0], dx[0].mT, offsets=torch.tensor([1, 3, 6]), device="cpu")
        return fl.matmul(rows, dx, out_dtype=torch.float64, device="cpu")

    fast = compiled(layers)
    for batch in (2, 3):
        x = torch.randn(batch, 3, 7, 8)
        assert torch.equal(fast(x), layers(x)) and not fast(x).requires_grad


@pytest.mark.parametrize("breaks", [False, True])
def test_imports_on_another_thread_cannot_disturb_tracing(breaks, monkeypatch):
    """Tracing a dictionary walks through it, which fails if it grows meanwhile."""
    builder, traced = torch._dynamo.variables.builder.VariableBuilder, []
    wrap = builder._wrap
    monkeypatch.setattr(builder, "_wrap", lambda self, x: traced.append(x is sys.modules) or wrap(self, x))
    w, out = torch.randn(4, 3, 3, 2), torch.empty(2, 4, 5, 7) if breaks else None

    def layers(x):
        y = fl.conv2d(x, w, out=out, epilogue=lambda z: z + fl.index(0), device="cpu")
        y = fl.relu(y) if breaks else y
        return fl.torch.matmul(fl.matmul(y, y.mT, device="cpu"), y, epilogue=fl.relu)

    x = torch.randn(2, 3, 7, 8)
    assert torch.equal(torch.compile(layers, backend="eager", fullgraph=not breaks)(x), layers(x))
    assert traced and not any(traced)


def test_what_cannot_be_traced_still_runs():
    def layer(a, b):
        first = fl.matmul(a, b, epilogue=lambda z: np.tanh(z) * fl.sqrt(2) + fl.index(0), device="cpu")
        return fl.matmul(a, b, out=first.clone(), prologue_a=fl.relu, device="cpu") + first

    a, b = torch.randn(5, 7), torch.randn(7, 6)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(a, b), layer(a, b))


def test_an_exported_program_holds_the_epilogue():
    class Gated(Model):
        def forward(self, x):
            y = super().forward(x)
            return fl.torch.matmul(y, y.mT, epilogue=lambda z: z[..., 0::2] * fl.sigmoid(z[..., 1::2]))

    model, file = Gated(), io.BytesIO()
    program = torch.export.export(
        model, (torch.randn(2, 8, 7, 9),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.export.save(program, file)
    x = torch.randn(3, 8, 7, 9)
    assert torch.equal(torch.export.load(file).module()(x), model(x))


@pytest.mark.filterwarnings("error:.*lru_cache")
def test_a_convolution_outside_the_graph_is_prepared_once():
    x, w, out = torch.randn(2, 4, 6, 5), torch.randn(3, 4, 3, 3), torch.empty(2, 3, 4, 3)
    compiled = torch.compile(lambda x: fl.conv2d(x + 1, w, out=out, device="cpu"), backend="eager")
    fl.reload()
    for _ in range(3):
        compiled(x)
    assert len(fl.ops.dispatch._calls) == 1
    torch.testing.assert_close(out, torch.nn.functional.conv2d(x + 1, w))
