"""What `matmul` refuses, which overlaps it allows, and what `explain` says."""

import numpy as np
import pytest
from helpers import Buffer, assert_product, random_array
from numpy.lib.stride_tricks import as_strided

import falchion as fl
from falchion.arrays import Layout
from falchion.core import dtypes
from falchion.ops.overlap import overlaps_itself

RNG = np.random.default_rng(0)
A, B = random_array(RNG, (8, 32), np.float16), random_array(RNG, (32, 16), np.float16)


def add(accum, c):
    return accum + c


def twice(accum):
    return accum, 2 * accum


def zeros(*shape):
    return np.zeros(shape, np.float16)


REFUSALS = [
    ({"a": A.tolist()}, TypeError, "a, of type list"),
    ({"b": 2.0}, TypeError, "b, of type float"),
    ({"a": np.ma.masked_less(A, 0)}, TypeError, "a, .*mask"),
    ({"a": zeros()}, ValueError, "at least one axis"),
    ({"a": zeros(2, 8, 32), "b": zeros(3, 32, 16)}, ValueError, r"\(2, 8, 32\).*\(3, 32, 16\).*broadcast"),
    ({"a": np.broadcast_to(A[:1], (2**31, 32))}, ValueError, "at most"),
    ({"a": A.astype(np.float32)}, TypeError, "float32.*float16"),
    ({"b": B.astype(np.complex64)}, TypeError, "b has type complex64"),
    ({"out": zeros(16, 8)}, ValueError, r"out has shape \(16, 8\); expected \(8, 16\)"),
    ({"out": zeros(1, 8, 16)}, ValueError, "out has shape"),
    ({"out": np.broadcast_to(zeros(8, 16), (8, 16))}, ValueError, "out is read-only"),
    ({"out": as_strided(zeros(64), (8, 16), (4, 2))}, ValueError, "overlaps itself"),
    ({"out": (zeros(8, 16), zeros(8, 16))}, ValueError, "out has 2 entries; expected 1"),
    ({"out": zeros(8, 16), "out_dtype": "f32"}, TypeError, "out has type f16; expected f32"),
    ({"out_dtype": "f17"}, TypeError, "out_dtype has type f17"),
    ({"out_dtype": ["f16"]}, TypeError, "out_dtype"),
    ({"epilogue": twice, "out_dtype": "f32"}, ValueError, "out_dtype has 1 entries; expected 2"),
    ({"precision": "tf32"}, ValueError, "tf32.*float32"),
    ({"precision": ["tf32"]}, ValueError, "precision is"),
    ({"config": {"stages": 2}}, TypeError, "config is"),
    ({"device": "gpu"}, ValueError, "device is 'gpu'"),
    ({"device": "emulator:sm61"}, ValueError, "61"),
    ({"stream": "default"}, TypeError, "stream is of type str"),
    ({"stream": True}, TypeError, "stream is of type bool"),
    ({"stream": -5}, ValueError, "stream is -5"),
    ({"stream": 2**63}, ValueError, "expected the handle of a CUDA stream"),
    ({"epilogue": add, "args": [1.0]}, TypeError, "args is of type list"),
    ({"epilogue": add, "args": {"c": None}}, TypeError, r"args\['c'\], of type NoneType"),
    ({"epilogue": add, "args": {"c": 2**63}}, ValueError, r"args\['c'\].*int64"),
    ({"args": {"c": 1.0}}, ValueError, "no epilogue"),
]


@pytest.mark.parametrize(("changes", "builtin", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_bad_input_is_refused_before_any_launch(changes, builtin, message):
    before = fl.stats()
    with pytest.raises(builtin, match=message) as refusal:
        fl.matmul(**{"a": A, "b": B, "device": "emulator", **changes})
    assert isinstance(refusal.value, fl.Error)
    assert fl.stats() == before


@pytest.mark.parametrize("split_k", [0, -1])
def test_a_bad_split_is_refused(split_k):
    with pytest.raises(fl.ConfigError, match="split_k"):
        fl.matmul(A, B, config=fl.Config(split_k=split_k), device="cpu")


def test_a_tile_too_big_for_the_gpu_gives_both_sizes():
    config = fl.Config(tile=(128, 128, 64), stages=4)
    with pytest.raises(fl.ConfigError, match=r"13\d,?\d\d\d.*101,?376"):
        fl.matmul(A, B, config=config, device="emulator:sm86")
    assert_product(fl.matmul(A, B, config=config, device="cpu"), A, B)


@pytest.mark.parametrize("value", [3, 3.0, True, np.float32(3), np.int8(3), np.bool_(True), np.array(3.0)])
def test_scalars_of_every_type(value):
    got = fl.matmul(zeros(2, 4), zeros(4, 3), epilogue=add, args={"c": value}, device="cpu")
    np.testing.assert_array_equal(got, np.full((2, 3), float(value)))


def test_some_outputs_given_and_some_allocated():
    out = np.zeros((8, 16), np.float32)
    first, second = fl.matmul(A, B, epilogue=twice, out=(None, out), out_dtype=("f64", None), device="cpu")
    assert second is out and first.dtype == np.float64
    assert_product(first, A, B)
    np.testing.assert_array_equal(out, 2 * first)


def test_overlap_is_checked_on_every_call():
    memory = zeros(64, 16)
    fl.matmul(memory[:16], memory[16:32], out=memory[32:48], device="cpu")
    with pytest.raises(fl.ArgumentError, match="out overlaps b"):
        fl.matmul(memory[:16], memory[16:32], out=memory[31:47], device="cpu")
    with pytest.raises(fl.ArgumentError, match="out overlaps a"):
        fl.matmul(memory[:16], memory[16:32], out=memory[:16], device="cpu")


def test_only_the_very_same_view_may_be_both_input_and_output():
    a, memory = zeros(16, 16), zeros(17, 16)
    out = memory[:16]
    fl.matmul(a, a, epilogue=add, args={"c": out[:]}, out=out, device="cpu")
    cases = [(add, c) for c in (memory[1:], out.T, out[0], out[::-1], out.view(np.int16))]
    for epilogue, c in [*cases, (lambda accum, c: accum + fl.permute(c, (1, 0)), out)]:
        with pytest.raises(fl.ArgumentError, match=r"out overlaps args\['c'\]"):
            fl.matmul(a, a, epilogue=epilogue, args={"c": c}, out=out, device="cpu")
    with pytest.raises(fl.ArgumentError, match=r"out\[1\] overlaps out\[0\]"):
        fl.matmul(a, a, epilogue=twice, out=(out, out), device="cpu")


def test_interleaved_views_of_one_buffer_are_accepted(device):
    buffer = Buffer(8 * 48 * 2, device)
    big = buffer.view(np.float16, (8, 48))
    big[:, :32] = A
    fl.matmul(buffer.expose(big[:, :32]), B, out=buffer.expose(big[:, 32:]), device=device)
    buffer.fetch()
    np.testing.assert_array_equal(big[:, :32], A)
    assert_product(big[:, 32:], A, B)


def test_self_overlap_agrees_with_counting_addresses():
    verdicts = set()
    for _ in range(500):
        shape, strides = RNG.integers(1, 5, 3).tolist(), RNG.integers(-12, 13, 3).tolist()
        addresses = {np.dot(index, strides) for index in np.ndindex(*shape)}
        verdict = overlaps_itself(Layout(dtypes.F16, tuple(shape), tuple(2 * s for s in strides)))
        assert verdict == (len(addresses) < np.prod(shape)), (shape, strides)
        verdicts.add(verdict)
    assert verdicts == {False, True}


def test_explain_needs_no_compiler_and_does_nothing(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    fl.reload()
    before = fl.stats()
    plan = fl.explain(fl.matmul, A, B, config=fl.Config(stages=3), device="emulator:sm86")
    assert fl.stats() == before
    assert (plan.config.family, plan.config.stages, plan.copies) == ("sm80", 3, ())
    assert "struct Params" in plan.source
    assert repr(plan.config) in str(plan) and plan.reason in str(plan)


def test_explain_shows_copies():
    assert len(fl.explain(fl.matmul, zeros(256, 512)[:, ::2], zeros(256, 256), device="emulator").copies) == 1
    plan = fl.explain(fl.matmul, A.astype(">f2"), B, device="cpu")
    assert plan.config is None and plan.source == "" and "byte order" in plan.copies[0]


def test_an_empty_product_has_no_source_though_its_reduction_runs():
    plan = fl.explain(fl.matmul, A[:0], B, epilogue=lambda accum: fl.sum(accum, axis=0), device="emulator")
    assert [launch.name for launch in plan.program.launches] == ["falchion_reduce"] and plan.source == ""


def test_explain_refuses_what_matmul_would():
    with pytest.raises(fl.ArgumentError, match=r"falchion\.matmul"):
        fl.explain(np.matmul, A, B)
    with pytest.raises(fl.ArgumentError, match=r"^got '<lambda>' for the function; expected falchion"):
        fl.explain(lambda: fl.matmul(A, B))
    with pytest.raises(fl.ArgumentError, match=r"^got an object of type ndarray for the function"):
        fl.explain(A, B)
    with pytest.raises(
        fl.ArgumentTypeError, match=r"^got 1 operands .*missing .*'b'; expected grouped_matmul"
    ):
        fl.explain(fl.grouped_matmul, [A])
    with pytest.raises(fl.ArgumentTypeError, match="outdtype"):
        fl.explain(fl.matmul, A, B, outdtype="f32")
    with pytest.raises(fl.ArgumentError, match="cannot multiply"):
        fl.explain(fl.matmul, A, A, device="cpu")


def test_layouts_can_be_explained_and_never_run(kernel_device):
    layouts = Layout.dense(dtypes.F16, A.shape), Layout.dense(dtypes.F16, B.shape)
    described, real = (fl.explain(fl.matmul, *x, device=kernel_device) for x in (layouts, (A, B)))
    assert described.source == real.source
    with pytest.raises(fl.ArgumentTypeError, match="a, of type Layout"):
        fl.matmul(*layouts, device=kernel_device)
