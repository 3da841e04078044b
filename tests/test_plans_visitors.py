"""`epilogue.trace`, `epilogue_visitor` and `visitor_args`. Each reference is NumPy in f64."""

import functools
import sys

import numpy as np
import pytest
from helpers import Strided, assert_close, place, to_numpy

import falchion as fl
from falchion import epilogue, fusion
from falchion.epilogue import permute, relu, reshape

L, M, N, K = 3, 40, 72, 24
FULL = (L, M, N)
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def eighths(*shape):
    """Random, but with so few bits that sums and products of them are exact in f32."""
    return (RNG.integers(-16, 17, shape) / 8).astype(np.float16)


def fake(*shape, element=fl.DataType.f32):
    return fl.Tensor(element=element, shape=shape, layout_tag=fl.LayoutType.RowMajor)


def planned(fn, examples):
    plan = fl.Gemm(element=np.float16, layout=fl.LayoutType.RowMajor, element_accumulator=np.float32)
    plan.epilogue_visitor = epilogue.trace(fn, examples)
    return plan


def check(device, fn, inputs, reference, batch=(L,), error=0, **settings):
    """`inputs` has shapes and numbers; `reference` gives a dict of the outputs, in the order of `return`."""
    a, b = eighths(*batch, M, K), eighths(*batch, K, N)
    values = {name: eighths(*x) if isinstance(x, tuple) else x for name, x in inputs.items()}
    expected = reference(a.astype(float) @ b.astype(float), **{n: np.float64(x) for n, x in values.items()})
    examples = {name: fake(*x.shape) for name, x in reversed(expected.items())} | values
    plan = planned(fn, examples | {"accum": fake(*batch, M, N, element=np.float16)})
    assert plan.epilogue_visitor.return_names == tuple(expected)
    for name, value in settings.items():
        setattr(plan, name, value)
    outputs = {name: Strided(device, x.shape, np.float32) for name, x in expected.items()}
    args = {name: place(x, device) if isinstance(x, np.ndarray) else x for name, x in values.items()}
    args |= {name: output.array for name, output in outputs.items()}
    result = plan.run(
        place(a, device), place(b, device), args.get("C", args["D"]), args["D"], visitor_args=args
    )
    assert result.D is args["D"]
    for name, output in outputs.items():
        assert_close(output.read(), expected[name], error)
    return plan


def layer(accum, alpha, C, beta, aux, per_row, per_column):
    F = alpha * accum + (beta * C + aux)
    highest = epilogue.max(F, dim=[0, 1])
    E = relu(F + 1) + per_row + per_column
    total = epilogue.sum(E, dim=[0, 2])
    D = E + F
    return D, F, highest, total


def layer_reference(accum, alpha, C, beta, aux, per_row, per_column):
    F = alpha * accum + beta * C + aux
    E = np.maximum(F + 1, 0) + per_row + per_column
    return {
        "D": E + F,
        "F": F,
        "highest": F.reshape(-1, N).max(0),
        "total": E.reshape(-1, M, N).sum((0, 2))[:, None],
    }


@pytest.mark.parametrize("batch", [(L,), ()])
def test_a_graph_with_everything(where, batch):
    """With no batch the same `dim` still serves, as the outputs' shapes settle the axes."""
    matrix = (*batch, M, N)
    inputs = {"alpha": 0.5, "C": matrix, "beta": -2.0, "aux": matrix, "per_row": (M, 1), "per_column": (N,)}
    check(where, layer, inputs, layer_reference, batch)


def test_a_visitor_under_stream_k_in_the_ampere_family(where):
    inputs = {"alpha": 0.5, "C": FULL, "beta": 1.0, "aux": FULL, "per_row": (M, 1), "per_column": (N,)}
    tile = {"threadblock_shape": [32, 32, 16], "warp_count": [2, 2, 1], "stages": 3}
    settings = {"tile_description": tile, "swizzling_functor": fl.swizzle.ThreadblockSwizzleStreamK}
    config = check(where, layer, inputs, layer_reference, **settings).operation.config
    assert (config.family, config.stream_k) == ("sm80", True)


def test_every_broadcast(where):
    shapes = [(M, N), (N,), (M, 1), (1,), FULL, (L, 1, N), (L, M, 1), (L, 1, 1)]

    def mixed(accum, A, B, c, d, e, f, g, h):
        D = epilogue.multiply_add(accum, h, A) - B * c + epilogue.maximum(d, e) + epilogue.minimum(f, g)
        return D

    def reference(accum, A, B, c, d, e, f, g, h):
        return {"D": accum * h + A - B * c + np.maximum(d, e) + np.minimum(f, g)}

    check(where, mixed, dict(zip("ABcdefgh", shapes, strict=True)), reference)


@pytest.mark.parametrize("name", ["sum", "max"])
def test_every_reduction_overwrites_its_output(where, name):
    reduce = getattr(epilogue, name)

    def reductions(accum):
        D = accum - 64  # So that a maximum is below the zeros beyond the edge.
        m, lm, n = reduce(D, dim=[0, 2]), reduce(D, dim=[2]), reduce(D, dim=[0, 1])
        ln, one, each = reduce(D, dim=[1]), reduce(accum, dim=[0, 1, 2]), reduce(accum, dim=[1, 2])
        return m, lm, n, D, ln, one, each

    def reference(accum):
        over, D = functools.partial(getattr(np, name), keepdims=True), accum - 64
        first = {"m": over(D, (0, 2))[0], "lm": over(D, 2), "n": over(D, (0, 1))[0, 0], "D": D}
        return first | {"ln": over(D, 1), "one": over(accum)[0, 0], "each": over(accum, (1, 2))}

    check(where, reductions, {}, reference)


def test_activations_and_exp(where):
    def curved(accum, scale):
        D = epilogue.tanh(accum * scale) + epilogue.leaky_relu(accum, 0.25) * epilogue.exp(-relu(accum))
        return D

    def reference(x, scale):
        return {"D": np.tanh(x * scale) + np.where(x > 0, x * np.exp(-x), x / 4)}

    check(where, curved, {"scale": 0.25}, reference, error=1e-5)


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)])
def test_a_permuted_result(where, order):
    def turned(accum, alpha, C):
        F = alpha * accum
        D = permute(F, indices=order) + C
        return D, F

    inputs = {"alpha": 0.5, "C": tuple(FULL[axis] for axis in order)}
    check(where, turned, inputs, lambda x, alpha, C: {"D": (x / 2).transpose(order) + C, "F": x / 2})


def test_permuting_there_and_back(where):
    def turned(accum, C):
        across = permute(accum, indices=(0, 2, 1)) + permute(C, indices=(0, 2, 1))
        D = permute(across, indices=(0, 2, 1))
        return D

    check(where, turned, {"C": FULL}, lambda x, C: {"D": x + C})


def test_reshaped_inputs_and_results(where):
    def shaped(accum, folded, bias):
        D = reshape(accum + reshape(folded, new_shape=(M, 1)), new_shape=(2, 3, M, N)) + bias
        return D

    def reference(x, folded, bias):
        return {"D": (x + folded.reshape(M, 1)).reshape(2, 3, M, N) + bias}

    check(where, shaped, {"folded": (5, 8), "bias": (2, 3, 1, N)}, reference, batch=(6,))


def scaled(accum, alpha, C):
    D = alpha * accum + C
    rows = epilogue.sum(D, dim=[1])
    return D, rows


def scaled_case(m=M, n=N, batch=()):
    a, b, c = eighths(*batch, m, K), eighths(K, n), eighths(m, n)
    args = {"alpha": 2.0, "C": c, "D": np.full((*batch, m, n), np.nan, np.float32)}
    return a, b, args | {"rows": np.full((*batch, m, 1), np.nan, np.float32)}


def scaled_plan():
    return planned(scaled, scaled_case()[2] | {"accum": fake(M, N)})


def test_sizes_and_batches_may_differ_from_the_examples():
    plan = scaled_plan()
    for sizes in [(M, N, ()), (7, 5, ()), (1, 9, (1,)), (9, 9, (4,))]:
        a, b, args = scaled_case(*sizes)
        plan.run(a, b, visitor_args=args)
        exact = 2 * (a.astype(float) @ b.astype(float)) + args["C"]
        assert (args["D"] == exact).all() and (args["rows"] == exact.sum(-1, keepdims=True)).all()


def test_a_batch_of_one_fits_outputs_without_it():
    a, b = eighths(1, M, K), eighths(1, K, N)
    plan = planned(lambda accum: -accum, {"accum": fake(M, N), "D": fake(M, N)})
    assert (plan.run(a, b, D=np.empty((M, N), np.float32)).D == -(a.astype(float) @ b.astype(float))[0]).all()


def test_a_repeated_run_is_not_traced_again(monkeypatch):
    plan, (a, b, args) = scaled_plan(), scaled_case()
    plan.run(a, b, visitor_args=args)
    monkeypatch.setattr(fusion, "trace", None)
    for alpha in (3, np.float32(0.5), 0.0):
        plan.run(a, b, visitor_args=args | {"alpha": alpha, "accum": None})
        assert (args["D"] == alpha * (a.astype(float) @ b.astype(float)) + args["C"]).all()


def test_runs_own_c_and_d_stand_in_and_d_is_allocated():
    a, b, args = scaled_case()
    d = scaled_plan().run(a, b, args["C"], visitor_args={"alpha": 1.0, "rows": args["rows"]}).D
    assert d.dtype == np.float32 and (d == a.astype(float) @ b.astype(float) + args["C"]).all()


def test_a_parameter_may_be_updated_in_place(where):
    def accumulate(accum, total):
        total = total + accum
        return total

    a, b, start = eighths(M, K), eighths(K, N), eighths(M, N)
    total = Strided(where, (M, N), np.float32, start)
    plan = planned(accumulate, {"accum": fake(M, N), "total": fake(M, N)})
    assert plan.run(place(a, where), place(b, where), visitor_args={"total": total.array}).D is total.array
    assert (total.read() == start + a.astype(float) @ b.astype(float)).all()


def test_the_visitor_is_its_own_reference():
    torch = pytest.importorskip("torch")
    visitor, x, c = scaled_plan().epilogue_visitor, eighths(M, N).astype(np.float32), eighths(M, N)
    for kind in (np.asarray, torch.from_numpy):
        d, rows = visitor(accum=kind(x), alpha=2.0, C=kind(c))
        assert type(d) is type(rows) is type(kind(x))
        assert (to_numpy(d) == 2 * x + c).all() and (to_numpy(rows) == (2 * x + c).sum(1)).all()
    assert (epilogue.max(x, dim=[0]) == x.max(0)).all()


def test_the_last_epilogue_that_is_set_counts():
    plan, (a, b, args) = scaled_plan(), scaled_case()
    visitor, exact = plan.epilogue_visitor, a.astype(float) @ b.astype(float)
    assert len(plan.compile().problem.epilogue.outputs) == 2 and plan.tile_descriptions()
    plan.activation = "relu"
    assert plan.epilogue_visitor is None
    assert_close(plan.run(a, b).D, np.maximum(exact, 0), 0)
    plan.epilogue_visitor = visitor
    assert (plan.run(a, b, alpha=5, visitor_args=args).D == 2 * exact + args["C"]).all()
    plan.epilogue_visitor = None
    assert_close(plan.run(a, b).D, exact, 0)
    with pytest.raises(fl.ArgumentTypeError, match=r"what epilogue\.trace returns"):
        plan.epilogue_visitor = scaled


@pytest.mark.parametrize("installs_itself", [False, True], ids=["pdb", "coverage"])
def test_names_need_no_source_and_leave_a_debugger_in_place(installs_itself):
    scope = {}
    exec("def typed(accum, gain=2):\n  y = accum * gain\n  x = accum\n  return y, x", scope)

    @functools.wraps(scope["typed"])
    def decorated(*args, **keywords):
        x = y = scope["typed"](*args, **keywords)
        return x and y

    def debugger(frame, event, argument):
        if installs_itself:
            sys.settrace(debugger)

    examples, previous = {"accum": fake(M, N), "x": fake(M, N), "y": fake(M, N)}, sys.gettrace()
    sys.settrace(debugger)
    try:
        for fn in (scope["typed"], decorated, functools.partial(scope["typed"], gain=3)):
            assert epilogue.trace(fn, examples).return_names == ("y", "x")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def aliased(accum):
    D = F = accum + 1  # noqa: F841
    return D


def twice(accum):
    D = accum + 1
    return D, D


def unknown(accum):
    Z = accum + 1
    return Z


def computes_with_a_sum(accum):
    D = accum / epilogue.sum(accum, dim=[1])
    return D


@pytest.mark.parametrize(
    ("fn", "changes", "message"),
    [
        (aliased, {}, r"could be any of \['F', 'D'\]"),
        (lambda accum: accum + 1, {}, "could be any of"),
        (lambda accum: (accum + 1, accum + 2), {}, "is not a variable"),
        (twice, {}, "each variable once"),
        (unknown, {}, r"no example tensor under \['Z'\]"),
        (lambda accum: None, {}, "returned None"),
        (lambda x: x, {}, "expected accum among them"),
        (computes_with_a_sum, {}, "computes with the result of"),
        (scaled, {}, r"lacks \['alpha', 'C'\]"),
        (scaled, {"alpha": "1", "C": 1.0}, "the example of alpha is a str"),
        (scaled, {"alpha": 1.0, "C": 1.0, "rows": fake(M)}, r"rows has shape \(40,\); expected \(72,\)"),
        (scaled, {"alpha": 1.0, "C": fake(N, M), "rows": fake(M, 1)}, "do not broadcast"),
        (twice, {"accum": fake(N)}, "the example of accum"),
    ],
)
def test_bad_traces_are_refused(fn, changes, message):
    with pytest.raises(fl.Error, match=message):
        epilogue.trace(fn, {"accum": fake(M, N), "D": fake(M, N), "F": fake(M, N)} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alpha": None}, "alpha is missing; expected it to be given in visitor_args"),
        ({"rows": None}, "rows is missing"),
        ({"C": np.zeros((M, N))}, "C has type float64; expected float16"),
        ({"rows": np.zeros((M, 1), np.float16)}, "rows has type float16; expected float32"),
        ({"rows": np.zeros((M + 1, 1), np.float32)}, r"^rows has shape \(41, 1\); expected \(40, 1\)"),
    ],
)
def test_bad_visitor_args_are_refused(changes, message):
    plan, (a, b, args) = scaled_plan(), scaled_case()
    plan.run(a, b, visitor_args=args)
    with pytest.raises(fl.Error, match=message):
        plan.run(a, b, visitor_args=args | changes)


def test_tensor():
    described = fl.Tensor(np.zeros((2, 3), np.int8, "F"))
    assert (described.element, described.shape, described.layout) == (
        fl.DataType.s8,
        (2, 3),
        fl.LayoutType.ColumnMajor,
    )
    assert (fake(4, element=np.float16).element, fl.Tensor(1.0, is_constant=True).is_constant) == (
        fl.DataType.f16,
        True,
    )
    for bad in ({}, {"tensor": np.zeros(2), "shape": (2,)}, {"element": np.int8, "shape": (-1,)}):
        with pytest.raises(fl.ArgumentError):
            fl.Tensor(**bad)
