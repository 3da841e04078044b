"""A plain call under each of PyTorch's tracers and transforms gives the right values, or an error."""

import numpy as np
import pytest
from helpers import gpu_torch

import falchion as fl

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(function, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Model(), (x,), strict=False).module()


def in_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx fake": lambda f, x: make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "make_fx symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "make_fx pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": exported,
    "jit.trace": lambda f, x: torch.jit.trace(f, (x,)),
}
REFUSING = {
    **TRACERS,
    "fake mode": in_fake_mode,
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(lambda x: f(x)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensors(request, monkeypatch):
    """x, another like it, and w. Small integers, so that every result is exact."""
    if request.param == "cuda":
        gpu_torch()
    monkeypatch.setenv("FALCHION_DEVICE", request.param)
    rng = np.random.default_rng(0)
    shapes = [(8, 16), (8, 16), (16, 24)]
    return [torch.from_numpy(rng.integers(-3, 4, shape)).half().to(request.param) for shape in shapes]


def calls(x, w):
    """Every front door, as a function of x."""
    plan = fl.Gemm(element=np.float16, layout=fl.LayoutType.RowMajor)
    out, filters = x.new_empty(8, 24), w.T.reshape(24, 1, 1, 16).contiguous()
    ends, host = torch.tensor([8], dtype=torch.int32, device=x.device), x.cpu().numpy()
    return [
        lambda x: fl.matmul(x, w),
        lambda x: fl.matmul(x, w, out=out),
        lambda x: fl.matmul(host, host.T, epilogue=lambda accum, c: accum + c, args={"c": x[:, :8]}),
        lambda x: fl.conv2d(x.view(1, 2, 4, 16), filters, layout="NHWC"),
        lambda x: fl.grouped_matmul([x] * 5, [w] * 5)[0],
        lambda x: fl.grouped_matmul(x, w[None], offsets=ends),
        lambda x: plan.run(x, w).D,
    ]


@pytest.mark.parametrize("tracer", REFUSING)
def test_a_plain_call_refuses_to_be_traced(tensors, tracer):
    x, _, w = tensors
    for call in calls(x, w):
        for _ in range(2):  # Before it has been prepared, and after.
            with pytest.raises(fl.Error):
                REFUSING[tracer](call, x)
            call(x)


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_refusal_names_the_operators_which_do_trace(tensors, tracer):
    x, other, w = tensors
    with pytest.raises(fl.ArgumentError, match=r"a is being traced by .*falchion\.torch"):
        TRACERS[tracer](lambda x: fl.matmul(x, w), x)
    graph = TRACERS[tracer](lambda x: fl.torch.matmul(x, w), x)
    assert torch.equal(graph(other), other @ w)


def test_untransformed_tensors_inside_a_transform(tensors):
    x, _, w = tensors
    y, expected = torch.ones_like(x @ w), x @ w

    def scaled(y):
        return y * fl.matmul(x, w)

    assert torch.equal(torch.func.functionalize(scaled)(y), expected)
    assert torch.equal(torch.func.grad(lambda y: scaled(y).sum())(y), expected)
    assert torch.equal(torch.vmap(scaled)(y[None])[0], expected)


def test_modes_that_record_no_graph_are_not_refused(tensors):
    x, _, w = tensors
    with torch.device(x.device), FlopCounterMode(display=False):
        assert torch.equal(fl.matmul(x, w), x @ w)
