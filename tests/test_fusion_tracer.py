"""What tracing accepts, what it refuses and how it says so, and the graphs and types that it gives."""

import functools
import math
import operator

import numpy as np
import pytest
import torch

import falchion as fl
from falchion.fusion.builder import MAX_NODES, MAX_STEPS
from falchion.fusion.recipe import record

BIAS = np.arange(6, dtype=np.float16)


def explained(epilogue, shape=(4, 6), dtype=np.float16, **args):
    a, b = np.ones((*shape[:-1], 3), dtype), np.ones((3, shape[-1]), dtype)
    return fl.explain(fl.matmul, a, b, epilogue=epilogue, args=args, device="cpu").problem


def ops(epilogue, **args):
    return [node.op for node in explained(epilogue, **args).epilogue.graph.nodes]


def run(epilogue, **args):
    """On an accumulator that is 3 everywhere."""
    return fl.matmul(np.ones((4, 3), "f4"), np.ones((3, 6), "f4"), epilogue=epilogue, args=args, device="cpu")


def chain(x, length):
    return functools.reduce(lambda x, _: fl.tanh(x), range(length), x)


REFUSED = [
    (lambda accum: accum if accum > 0 else 0, {}, TypeError, "fl.where"),
    (lambda accum: max(accum, 0), {}, TypeError, "fl.where"),
    (lambda accum, on: accum if on else -accum, {"on": True}, TypeError, "fl.where"),
    (lambda accum: sum(accum), {}, TypeError, "fl.sum"),
    (lambda accum: math.exp(accum), {}, TypeError, "fl.exp"),
    (lambda accum: round(accum), {}, TypeError, "Python number"),
    (lambda accum: accum.sum(-1), {}, AttributeError, "fl.sum(x, axis)"),
    (lambda accum: accum.to(torch.float16), {}, TypeError, ".astype"),
    (lambda accum: operator.setitem(accum, accum < 0, 0), {}, TypeError, "assigns to a part"),
    (lambda accum: torch.sigmoid(accum), {}, TypeError, "PyTorch's sigmoid"),
    (lambda accum: np.tan(accum), {}, TypeError, "NumPy's tan"),
    (lambda accum: np.where(accum > 0, accum, 0), {}, TypeError, "fl.where"),
    (lambda accum: accum @ accum, {}, TypeError, "matmul"),
    (lambda accum: accum + BIAS, {}, TypeError, "pass it in args"),
    (lambda accum: BIAS + accum, {}, TypeError, "pass it in args"),
    (lambda accum: torch.ones(6) * accum, {}, TypeError, "pass it in args"),
    (lambda accum: (accum, BIAS), {}, TypeError, "pass it in args"),
    (lambda accum: accum + "1", {}, TypeError, "has a str"),
    (lambda accum: accum & 1, {}, TypeError, "fl.bitcast"),
    (lambda accum: fl.index(0) ** -1, {}, TypeError, "integer power"),
    (lambda accum: fl.index(0) + 2**63, {}, ValueError, "fits int64"),
    (lambda accum: fl.bitcast(accum, np.int16), {}, TypeError, "float32 to int16"),
    (lambda accum: accum.astype(complex), {}, TypeError, "complex128"),
    (lambda accum: fl.gelu(accum, approximate="fast"), {}, ValueError, "'fast'"),
    (lambda accum: None, {}, TypeError, "returned None"),
    (lambda accum: (), {}, TypeError, "returned ()"),
    (lambda accum: {"d": accum}, {}, TypeError, "has a dict"),
    (lambda: 0, {}, TypeError, "first to take accum"),
    ("relu", {}, TypeError, "expected a function"),
    (None, {"bias": BIAS}, ValueError, "['bias']"),
    (lambda accum, bias: accum, {}, ValueError, "needs ['bias']"),
    (lambda accum, bias: accum, {"bais": BIAS}, ValueError, "did you mean 'bias'"),
    (lambda accum: accum, {"scale": 2.0}, ValueError, "args has 'scale'"),
    (lambda accum, **rest: accum, {"accum": 2.0}, ValueError, "args has 'accum'"),
    (lambda accum, x: accum + x, {"x": np.ones(4)}, ValueError, "(4, 6) and (4,)"),
    (lambda accum, x: accum + x, {"x": np.ones((2, 4, 6))}, ValueError, "broadcast to (4, 6)"),
    (lambda accum, x: x, {"x": np.ones(5)}, ValueError, "shape (5,)"),
    (lambda accum: accum + accum[..., 0::2], {}, ValueError, "(4, 6) and (4, 3)"),
    (lambda accum: accum[..., 0::2][..., 0::2], {}, ValueError, "even"),
    (lambda accum: accum[..., 0::2][..., 0::2], {"shape": (4, 8)}, ValueError, "paired once"),
    (lambda accum: accum + accum[..., 0::2], {"shape": (4, 2)}, ValueError, "repeat elements"),
    (lambda accum: fl.permute(accum, (1, 0))[..., 0::2], {}, ValueError, "neighbouring columns"),
    (lambda accum: accum[0::2], {}, ValueError, "on the last axis"),
    (lambda accum: accum[..., :3], {}, ValueError, "0::2 or 1::2"),
    (lambda accum: accum[0], {}, ValueError, "0::2 or 1::2"),
    (lambda accum: accum + fl.permute(accum, (1, 0)), {"shape": (6, 6)}, ValueError, "arrangements"),
    (lambda accum: fl.permute(accum, (0,)), {}, ValueError, "every axis of (4, 6)"),
    (lambda accum: fl.reshape(accum, (5, -1)), {}, ValueError, "reshape (4, 6) to (5, -1)"),
    (lambda accum: fl.permute(accum, (1, 0)) + fl.index(0), {}, ValueError, "before reshape or permute"),
    (lambda accum: fl.index(2), {}, ValueError, "shape (4, 6)"),
    (lambda accum: accum / fl.sum(accum, 0, keepdims=True), {}, ValueError, "result of fl.sum"),
    (lambda accum: fl.max(fl.sum(accum, 0)), {}, ValueError, "result of fl.sum"),
    (lambda accum: fl.sum(accum).astype("f16") + 1, {}, ValueError, "result of fl.sum"),
    (lambda accum: fl.sum(accum).astype("i8").astype("f32"), {}, TypeError, "int8 by astype and then"),
    (lambda accum: fl.sum(accum, axis=(0, -2)), {}, ValueError, "distinct axes"),
    (lambda accum: fl.sum(accum, axis=0.5), {}, TypeError, "0.5"),
    (lambda accum, x: fl.sum(x), {"x": BIAS}, ValueError, "expected accum's (4, 6)"),
    (lambda accum: fl.sum(fl.reshape(accum, (2, 2, 6)), 0), {}, ValueError, "part of an axis"),
    (lambda accum: fl.max(accum, 0), {"shape": (0, 6)}, ValueError, "empty axis"),
    (lambda accum: chain(accum, MAX_NODES), {}, ValueError, f"at most {MAX_NODES}"),
    (lambda accum, x: chain(x, 5000), {"x": BIAS}, ValueError, f"at most {MAX_NODES}"),
    (lambda accum: [accum] * 17, {}, ValueError, "17 values"),
    (lambda accum, **rest: accum, {f"x{i}": 1 for i in range(33)}, ValueError, "33 arguments"),
]


@pytest.mark.parametrize(("epilogue", "args", "kind", "words"), REFUSED, ids=[row[-1] for row in REFUSED])
def test_refusals_say_why(epilogue, args, kind, words):
    with pytest.raises(kind) as caught:
        explained(epilogue, **args)
    assert isinstance(caught.value, fl.Error)
    assert words in str(caught.value)


@pytest.mark.parametrize("trace", [lambda fn: explained(fn, x=1.0), lambda fn: record(fn, ["x"])])
def test_a_long_function_of_arguments_alone_is_refused_before_it_ends(trace):
    counts = iter(range(100_000))
    with pytest.raises(fl.ArgumentError, match=f"at most {MAX_NODES}"):
        trace(lambda accum, x: accum + functools.reduce(lambda y, _: y * x, counts, x))
    assert next(counts) == MAX_STEPS + 1


def test_repeated_operations_count_once():
    got = run(lambda accum, x: accum + [x * x for _ in range(2 * MAX_NODES)][-1], x=2.0)
    np.testing.assert_array_equal(got, 7)


def test_the_astype_of_a_reduction_is_never_skipped():
    a, b = np.full((4, 1), 0.3, "f4"), np.ones((1, 6), "f4")
    keywords = {"epilogue": lambda x: fl.reshape(fl.sum(x, -1).astype("i32"), (2, 2)), "device": "cpu"}
    assert fl.matmul(a, b, out_dtype="i32", **keywords).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(fl.ArgumentTypeError, match="int32 by astype and then to float32"):
        fl.matmul(a, b, out_dtype="f32", **keywords)


def test_a_value_belongs_to_one_trace():
    kept = []
    explained(lambda accum: kept.append(accum) or accum)
    for epilogue in (lambda accum: accum + kept[0], lambda accum: kept[0]):
        with pytest.raises(fl.ArgumentError, match="kept"):
            explained(epilogue)
    with pytest.raises(fl.ArgumentError, match="outside an epilogue"):
        fl.index(0)


def test_a_graph_has_no_sizes_names_repeats_or_dead_nodes():
    def wasteful(x, unused, offset, factor):
        fl.exp(x * unused)
        return fl.gelu(x * factor + offset) * (x * factor + offset.astype(offset.dtype))

    def lean(accum, scale, bias):
        z = accum * scale + bias
        return fl.gelu(z) * z

    first = explained(wasteful, (4, 6), unused=BIAS, offset=BIAS, factor=np.ones((4, 1), "f4"))
    second = explained(lean, (2, 1, 9), scale=np.ones((1, 1), "f4"), bias=np.ones(9, "f2"))
    assert len(first.epilogue.inputs) == len(second.epilogue.inputs) == 2
    assert sorted(map(str, (n.op for n in first.epilogue.graph.nodes))) == sorted(
        n.op for n in second.epilogue.graph.nodes
    )
    third = explained(lean, (7, 6), bias=BIAS, scale=np.ones((7, 6), "f4"))
    assert second.epilogue.graph == third.epilogue.graph


def test_cheaper_forms_are_used():
    assert ops(lambda x: x / 8) == ["accum", "constant", "multiply"]
    assert ops(lambda x: x / 3) == ["accum", "constant", "divide"]
    assert ops(lambda x: x**4) == ["accum", "multiply", "multiply"]
    assert ops(lambda x: x**-0.5) == ["accum", "rsqrt"]
    assert ops(lambda x: fl.erf(x) + 1.0) == ["accum", "one_plus_erf"]
    assert ops(lambda x: 0.5 + fl.erf(x) / 2) == ["accum", "constant", "one_plus_erf", "multiply"]
    assert "erf" in ops(lambda x: 0.5 + fl.erf(x) / 4) and "erf" in ops(lambda x: 0.5 + fl.erf(x))


@pytest.mark.parametrize("exponent", [-3, -2, -1, -0.5, 0, 0.5, 1, 2, 5, 7, 8.0, 9, 1.5])
def test_constant_powers(exponent):
    np.testing.assert_allclose(run(lambda x: x**exponent), 3.0**exponent, rtol=2e-7)


def test_any_kind_of_function_is_traced():
    def parameters(accum, first=1, /, second=10, *, third=100, **rest):
        return accum + first + second + third + sum(rest.values())

    class Scaler:
        def __call__(self, accum, by):
            accum *= by
            return accum

    assert (run(parameters) == 114).all()
    assert (run(parameters, first=2, third=200.0, fourth=1000) == 1215).all()
    assert (run(functools.partial(parameters, second=20)) == 124).all()
    assert (run(Scaler(), by=2) == 6).all()
    assert (run(eval("lambda x: np.float32(2) * x - (np.float64(1) < x)")) == 5).all()
    assert (run(lambda x: x / x.shape[-1] * x.ndim) == 1).all()
    assert (run(np.negative) == -3).all()
    assert (run(fl.relu) == 3).all()
    assert run(lambda x: 7.0).tolist() == [[7] * 6] * 4
    assert isinstance(run(lambda x: (x,)), tuple)


@pytest.mark.parametrize(
    ("operands", "epilogue", "argument", "computed", "stored"),
    [
        ("f2", lambda accum, x: accum * np.float64(2) + x, np.float16, "f32", "f16"),
        ("f2", lambda accum, x: accum + x, np.float64, "f64", "f16"),
        ("f2", lambda accum, x: accum + x, 1, "f32", "f16"),
        ("f8", lambda accum, x: x * 2, np.float32, "f64", "f64"),
        ("f8", lambda accum, x: x, 0.1, "f64", "f64"),
        ("f2", lambda accum, x: accum > x, 0.1, "bool", "bool"),
        ("f2", lambda accum, x: fl.permute(accum.astype("int8"), (1, 0)), 0, "i8", "i8"),
        ("f2", lambda accum, x: accum.astype("int8") * 0.5, 0, "f32", "f16"),
        ("f2", lambda accum, x: fl.sum(x + accum), np.float16, "f32", "f32"),
        ("f2", lambda accum, x: fl.sum(accum > 0), 0, "i32", "i32"),
        ("f2", lambda accum, x: fl.max(accum > 0), 0, "i32", "bool"),
        ("f2", lambda accum, x: fl.sum(accum).astype("bf16"), 0, "f32", "bf16"),
        ("i1", lambda accum, x: accum * 2 + x, np.int8, "i32", "i32"),
        ("i1", lambda accum, x: accum + x, 1, "i64", "i32"),
        ("i1", lambda accum, x: accum + x, np.uint32, "i64", "i32"),
        ("i1", lambda accum, x: x + 1, np.int8, "i8", "i32"),
        ("i1", lambda accum, x: x + 200, np.int8, "i32", "i32"),
        ("i1", lambda accum, x: accum * x, np.float16, "f32", "f32"),
        ("i1", lambda accum, x: accum / 2, 0, "f32", "f32"),
        ("i1", lambda accum, x: fl.relu(accum) ** 2, 0, "i32", "i32"),
    ],
)
def test_types(operands, epilogue, argument, computed, stored):
    x = np.ones(6, argument) if isinstance(argument, type) else argument
    problem = explained(epilogue, dtype=operands, x=x)
    graph = problem.epilogue.graph
    assert (graph.nodes[graph.results[0].node].dtype.name, problem.epilogue.outputs[0].dtype.name) == (
        computed,
        stored,
    )


def relu_in_place(x):
    np.maximum(0, x, out=x)


def by_a_helper(x):
    alias, before = x, +x
    relu_in_place(x)
    return alias - 2 * before


def as_floats(x):
    np.greater(x, 0, out=x)
    return x + x


def under_a_view(x):
    even = x[:, 0::2]
    return np.negative(even, out=even)


@pytest.mark.parametrize("prepare", [fl.identity, record], ids=["traced", "recorded"])
@pytest.mark.parametrize("fn", [by_a_helper, as_floats, under_a_view, lambda x: x * np.array(2, "f4")])
def test_out_and_other_numpy_habits_give_numpy_s_value(fn, prepare):
    a = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    got = fl.matmul(a, np.eye(6, dtype="f4"), epilogue=prepare(fn), device="cpu")
    np.testing.assert_array_equal(got, fn(a.copy()), strict=True)


@pytest.mark.parametrize("prepare", [fl.identity, record], ids=["traced", "recorded"])
@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: relu_in_place(x[:, 0::2]) or x, "another view"),
        (lambda x: (fl.permute(x, (1, 0)), relu_in_place(x) or x), "another view"),
        (lambda x: np.add(x, 1, out=x * 2), "none of its operands"),
        (lambda x: np.add(x, 1, out=np.empty((4, 6))), "none of its operands"),
        (lambda x: np.add(x, 1, out=x, where=x > 0), "NumPy's add"),
        (lambda x: np.add.at(x, 0, 1), "NumPy's add"),
        (lambda x: np.clip(x, 0, 6, out=x), "real array"),
        (lambda x: np.divide(n := x.astype("i32"), 2, out=n), "float32 to an out= of int32"),
        (lambda x: torch.relu_(x), "PyTorch's relu_"),
        (lambda x: torch.nn.functional.relu(x, inplace=True), "PyTorch's relu"),
        (lambda x: torch.add(x, 1, out=x), "PyTorch's add"),
        (lambda x: x.clamp_(0), r"\.clamp_"),
    ],
)
def test_other_changes_in_place_are_refused(fn, words, prepare):
    with pytest.raises(fl.Error, match=words):
        run(prepare(fn))


@pytest.mark.parametrize(
    "prologue",
    [
        lambda w, accum: w + accum,
        lambda w, accum: w.accum,
        lambda w, accum: w if w else 0,
        lambda w, accum: torch.relu(w),
        lambda w, accum: fl.sum(w) + 1,
        lambda w, accum: fl.reshape(w, (7,)),
        lambda w, accum: w[0],
    ],
)
def test_a_prologue_is_refused_by_its_own_name(prologue):
    a, b = np.ones((4, 3), "f4"), np.ones((3, 6), "f4")
    with pytest.raises(fl.Error, match=r"^prologue_b ") as caught:
        fl.matmul(a, b, prologue_b=prologue, args={"accum": np.ones(5)}, device="cpu")
    assert "epilogue" not in str(caught.value) and "the operand has shape" not in str(caught.value)


def test_a_long_chain_of_scalars_beside_f64_is_refused():
    with pytest.raises(fl.ArgumentError, match="too long"):
        run(lambda accum, s: chain(s, 2000).astype("f64"), s=0.5)
