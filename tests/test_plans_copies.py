"""Plans as objects: copied, pickled, explained, and given `nn.Module`s."""

import copy
import pickle

import numpy as np
import pytest

import falchion as fl

pytestmark = pytest.mark.usefixtures("on_the_cpu")
RNG = np.random.default_rng(8)
A, B = (RNG.integers(-4, 5, shape).astype(np.float32) for shape in [(10, 24), (24, 16)])


class Case:
    """A plan of one kind, on arrays that make its result `A @ B`."""

    def __init__(self, kind):
        self.plan, self.rest = getattr(fl, kind)(element=np.float32), {}
        self.operands = {
            "Gemm": (A, B),
            "GroupedGemm": ([A], [B]),
            "Conv2dFprop": (A.reshape(1, 2, 5, 24), B.T.reshape(16, 1, 1, 24)),
            "Conv2dDgrad": (A.reshape(1, 2, 5, 24), B.reshape(24, 1, 1, 16)),
            "Conv2dWgrad": (A.T.reshape(1, 4, 6, 10), B.reshape(1, 4, 6, 16)),
        }[kind]
        self.shape = {
            "Conv2dFprop": (1, 2, 5, 16),
            "Conv2dDgrad": (1, 2, 5, 16),
            "Conv2dWgrad": (10, 1, 1, 16),
        }.get(kind, (10, 16))
        if kind.endswith("grad"):
            self.rest["D"] = np.zeros(self.shape, np.float32)

    def result(self, plan=None):
        return np.array((plan or self.plan).run(*self.operands, **self.rest).D).reshape(10, 16)

    def visit(self, function, **examples):
        d = np.zeros(self.shape, np.float32)
        self.plan.epilogue_visitor = fl.epilogue.trace(function, {"accum": d, "D": d, **examples})


@pytest.fixture(params=["Gemm", "GroupedGemm", "Conv2dFprop", "Conv2dDgrad", "Conv2dWgrad"])
def case(request):
    return Case(request.param)


def shifted(b, shift, state):
    return b + shift + state


def biased(accum, shift):
    D = accum + shift
    return D


def leaky(x, slope):
    return np.where(x > 0, x, slope * x)


def pickled(plan):
    return pickle.loads(pickle.dumps(plan))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_duplicate_of_a_plan_that_has_run_is_independent(case, duplicate):
    plan = case.plan
    plan.activation, plan.prologue_B = ("leaky_relu", 0.5), shifted
    plan.tile_description = {"stages": 3}
    plan.bind(shift=1.0, state=fl.State(like="B", fill=2))
    expected = leaky(A @ (B + 3), 0.5)
    np.testing.assert_array_equal(case.result(), expected)

    other = duplicate(plan)
    np.testing.assert_array_equal(case.result(other), expected)
    other.activation = ("leaky_relu", 0.25)
    other.bind(shift=-4.0)
    np.testing.assert_array_equal(case.result(other), leaky(A @ (B - 2), 0.25))
    other.tile_description.stages = 2
    other.bind(state=None, extra=1)
    np.testing.assert_array_equal(case.result(), expected)
    assert plan.tile_description.stages == 3 and list(plan.bound) == ["shift", "state"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_duplicate_keeps_the_visitor(case, duplicate):
    case.visit(biased, shift=0.0)
    case.plan.bind(shift=3.0)
    case.result()
    np.testing.assert_array_equal(case.result(duplicate(case.plan)), A @ B + 3)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_compiled_operation(case, duplicate):
    source = case.plan.compile().emit()
    assert duplicate(case.plan).operation.emit() == source
    np.testing.assert_array_equal(case.result(pickled(case.plan)), A @ B)


def test_modules_serve_as_a_plans_functions(case):
    torch = pytest.importorskip("torch")

    class Shift(torch.nn.Module):
        def forward(self, x, shift):
            return x + shift

    class Leaky(torch.nn.Module):
        slope = 0.0

        def forward(self, x):
            return fl.leaky_relu(x, self.slope)

    plan = case.plan
    plan.prologue_A, plan.prologue_B, plan.activation = Leaky(), Shift(), Leaky()
    plan.activation.slope = 0.5
    with pytest.raises(fl.ArgumentError, match="prologue_B needs 'shift'"):
        case.result()
    plan.bind(shift=-1.0, unused=2)
    product = np.maximum(A, 0) @ (B - 1)
    np.testing.assert_array_equal(case.result(), leaky(product, 0.5))
    case.visit(Leaky())
    np.testing.assert_array_equal(case.result(), np.maximum(product, 0))
    case.visit(Shift(), shift=0.0)
    np.testing.assert_array_equal(case.result(), product - 1)


def test_a_prologue_that_takes_any_name_gets_only_bound_ones(case):
    case.plan.prologue_A = lambda a, **others: a * sum(others.values())
    case.plan.bind(first=2.0, second=3.0)
    np.testing.assert_array_equal(case.result(), 5 * A @ B)


def test_explain_and_tune_take_run(case, monkeypatch):
    plan = case.plan
    plan.prologue_B, plan.activation = shifted, "relu"
    plan.bind(shift=1.0, state=fl.State(like="B"))
    assert fl.tune(plan.run, *case.operands, **case.rest, mode="first").config is None
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    plan.tile_description = {"stages": 3}
    launches = fl.stats().launches
    explanation = fl.explain(plan.run, *case.operands, **case.rest, sync=False)
    assert explanation.config.stages == 3 and "FL_BOUND_state" in explanation.source
    assert isinstance(plan.bound["state"], fl.State) and fl.stats().launches == launches


def test_explain_treats_the_arguments_of_run_as_run_does(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    plan, wrong = fl.Gemm(A=A, B=B), np.zeros((3, 3), np.float32)
    source = fl.explain(plan.run, C=wrong).source
    plan.run(C=wrong)
    assert source == plan.operation.emit()
    with pytest.raises(fl.ArgumentError, match=r"^D has shape"):
        fl.explain(plan.run, D=wrong)
