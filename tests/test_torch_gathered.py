"""Gathered operands in `fl.torch` and under `torch.compile`, against indexing by PyTorch."""

import pytest
from helpers import gpu_torch

import falchion as fl

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("on_the_cpu")
ENDS = [4, 4, 9]


def indexed(x, rows):
    inside = (rows >= 0) & (rows < len(x))
    return torch.where(inside[:, None], x[rows * inside], 0)


def grouped(a, b):
    return fl.torch.grouped_matmul(a, b, torch.tensor(ENDS))


def gated(accum, scale):
    return fl.silu(accum[..., 0::2]) * accum[..., 1::2] * scale


# Each is given an (11, 6) operand, and tensors of these shapes.
CALLS = {
    "a": (fl.torch.matmul, (6, 4)),
    "b": (lambda g, w: fl.torch.matmul(w, g), (3, 11)),
    "a.T": (lambda g, w: fl.torch.matmul(g.T, w), (11, 3)),
    "b.T": (lambda g, w: fl.torch.matmul(w, g.mT), (2, 3, 6)),
    "batch": (fl.torch.matmul, (2, 6, 4)),
    "vector": (fl.torch.matmul, (6,)),
    "both": (lambda g: fl.torch.matmul(g.T, g),),
    "groups-m": (grouped, (3, 6, 4)),
    "groups-k": (lambda g, w: grouped(g.T, w), (11, 4)),
    "groups-k-b": (lambda g, w: grouped(w, g), (4, 11)),
    "groups-k-epilogue": (
        lambda g, w: fl.torch.grouped_matmul(g.T, w, torch.tensor(ENDS), epilogue=fl.tanh),
        (11, 4),
    ),
    "linear": (lambda g, w, bias: fl.torch.linear(g, w, bias, "gelu"), (4, 6), (4,)),
    "weight": (lambda g, x, bias: fl.torch.linear(x, g, bias), (2, 3, 6), (11,)),
    "epilogue": (
        lambda g, w, s: fl.torch.grouped_matmul(g, w, torch.tensor(ENDS), epilogue=gated, args={"scale": s}),
        (3, 6, 4),
        (11, 1),
    ),
}


def with_gradients(function, operand, tensors, rows):
    leaves = [t.clone().requires_grad_() for t in tensors]
    y = function(operand(leaves[0], rows), *leaves[1:])
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).to(y.dtype).sin()
    return y, *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    torch.manual_seed(0)
    function, *shapes = CALLS[name]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((5, 6), *shapes)]
    rows = torch.tensor([4, 0, 4, -1, 5, 2, 4, 2**32, 0, 3, 4])
    got, expected = (with_gradients(function, pick, tensors, rows) for pick in (fl.gathered, indexed))
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-12)


def test_compiled_with_dynamic_shapes():
    def layer(x, rows, w):
        y = fl.torch.linear(fl.gathered(x, rows), w, activation="tanh")
        return y, fl.matmul(fl.gathered(x, rows).T, y, device="cpu")

    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for stored, count, stance in ((5, 11, "default"), (9, 7, "fail_on_recompile")):
        x, w = (torch.randn(shape, requires_grad=True) for shape in ((stored, 6), (4, 6)))
        rows = torch.randint(-1, stored + 1, (count,))
        with torch.compiler.set_stance(stance):
            y, product = compiled(x, rows, w)
        exact = (indexed(x, rows) @ w.T).tanh()
        torch.testing.assert_close((y, product), (exact, indexed(x, rows).T @ exact))
        torch.testing.assert_close(*(torch.autograd.grad(t.sum(), (x, w)) for t in (y, exact)))


def test_rows_may_be_a_list():
    x, w = torch.randn(5, 6), torch.randn(6, 4)
    torch.testing.assert_close(fl.torch.matmul(fl.gathered(x, [3, 0]), w), x[[3, 0]] @ w)


def test_flops_count_the_gathered_rows():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        fl.torch.matmul(fl.gathered(torch.ones(5, 6), torch.arange(11)), torch.ones(6, 4))
    assert counter.get_total_flops() == 2 * 11 * 6 * 4


@pytest.mark.parametrize("stored", [3, 300])
def test_the_gradient_has_the_same_bits_on_every_run(where, stored):
    """Each row of x is picked hundreds of times, or a few."""
    home = gpu_torch() and "cuda" if where == "cuda" else "cpu"
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=home).half() for shape in ((stored, 64), (64, 32))]
    rows = torch.randint(-1, stored + 1, (900,), device=home)
    first, second = (with_gradients(fl.torch.matmul, fl.gathered, tensors, rows) for _ in range(2))
    assert all(map(torch.equal, first, second))
    for got, exact in zip(first, with_gradients(torch.matmul, indexed, tensors, rows), strict=True):
        torch.testing.assert_close(got, exact, rtol=0, atol=2**-7 * float(exact.detach().abs().max()))
