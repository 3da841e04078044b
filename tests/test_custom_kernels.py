"""Bound parameters, states and edited headers."""

import copy
import logging
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import falchion as fl
from falchion import cli
from falchion.codegen.headers import PACKAGED
from falchion.lowering import lower
from falchion.tuner import records

EXAMPLE = Path(__file__).parent.parent / "examples" / "edited_header"
RNG = np.random.default_rng(3)
A, B = RNG.integers(-128, 128, (9, 32), np.int8), RNG.integers(-128, 128, (24, 32), np.int8).T
PRODUCT = A.astype(np.int32) @ B


def gemm():
    return fl.Gemm(element=np.int8, element_C=np.int32, element_D=np.int32)


@pytest.fixture
def folder(tmp_path, monkeypatch, capsys):
    """A copy of the headers, in use."""
    assert cli.main(["kernels", "copy", str(tmp_path)]) == 0
    assert f"FALCHION_KERNEL_PATH={tmp_path}" in capsys.readouterr().out
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(tmp_path))
    yield tmp_path
    fl.reload()


def add_to_the_epilogue(folder, statement):
    """Returns the number of the new line."""
    name, anchor = "epilogue/epilogue.cuh", "    if (work.is_partial) return store_partial"
    before, _, after = (PACKAGED / name).read_text().partition(anchor)
    first = "work.tile.row + work.tile.column + row + column + hw::lane_index() == 0"
    (folder / name).write_text(f"{before}if ({first}) {statement};\n{anchor}{after}")
    fl.reload()
    return before.count("\n") + 1


def test_bound_values_last_and_can_change(device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    plan = gemm()
    plan.prologue_B = lambda b, ones, shift: (b | ones) >> shift
    plan.bind(ones=fl.State(like="B", fill=5), shift=np.int32(1), unused=np.zeros(3))
    np.testing.assert_array_equal(plan.run(A, B).D, A.astype(np.int32) @ ((B | 5) >> 1))
    ones, compiles = plan.bound["ones"], fl.stats()["compiles"]
    assert (ones.shape, ones.strides, ones.dtype) == (B.shape, B.strides, B.dtype)
    ones[3] = 64
    plan.bind(shift=2)
    np.testing.assert_array_equal(plan.run(A, B).D, A.astype(np.int32) @ ((B | ones) >> 2))
    assert plan.bound["ones"] is ones and fl.stats()["compiles"] == compiles
    assert "} bound;" in plan.operation.emit() and "} bound;" in plan.construct().emit()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_state_is_the_operands_kind_of_array(where, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("FALCHION_DEVICE", where)
    plan = gemm()
    plan.prologue_B = lambda b, ones: b | ones
    plan.bind(ones=fl.State(like="B", fill=9), flag=fl.State((), torch.bfloat16, fill=1.5))
    d = plan.run(*(torch.from_numpy(x).to(where) for x in (A, B))).D
    np.testing.assert_array_equal(d.cpu().numpy(), A.astype(np.int32) @ (B | 9))
    assert plan.bound["ones"].device.type == where and plan.bound["flag"].item() == 1.5


def test_a_state_made_in_inference_mode_can_be_edited_outside_it(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan, a, b = gemm(), torch.from_numpy(A), torch.from_numpy(B)
    plan.prologue_B = lambda b, ones: b | ones
    plan.bind(ones=fl.State(like="B", fill=9))
    with torch.inference_mode():
        plan.run(a, b)
    plan.bound["ones"].fill_(6)
    np.testing.assert_array_equal(plan.run(a, b).D, A.astype(np.int32) @ (B | 6))


def test_a_visitor_takes_bound_names(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan, d = gemm(), np.empty_like(PRODUCT)
    plan.epilogue_visitor = fl.epilogue.trace(
        lambda accum, bias: accum + bias, {"accum": d, "bias": d[0], "D": d}
    )
    plan.bind(bias=PRODUCT[0])
    plan.run(A, B, visitor_args={"D": d})
    np.testing.assert_array_equal(d, PRODUCT + PRODUCT[0])


def test_mistakes_are_named(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = gemm()
    plan.prologue_B = lambda b, zeros: b & ~zeros
    plan.bind(zeroes=fl.State(like="B"))
    with pytest.raises(fl.ArgumentError, match=r"prologue_B needs 'zeros'.*'zeroes'"):
        plan.run(A, B)
    with pytest.raises(KeyError, match="did you mean 'zeroes'"):
        plan.bound["zeros"]
    plan.bind(zeros=A)
    with pytest.raises(fl.ArgumentError, match=r"zeros has shape \(9, 32\)"):
        plan.run(A, B)
    plan.bind(zeros=0)
    plan.run(A, B)
    with pytest.raises(fl.ArgumentError, match="zeroes was made like B"):
        plan.run(A, B[:, :8])
    plan.bind(zeroes=fl.State(like="B", fill=200))
    with pytest.raises(fl.ArgumentTypeError, match="zeroes has fill=200"):
        plan.run(A, B)
    with pytest.raises(fl.ArgumentTypeError, match="mask, of type list"):
        plan.bind(mask=[1])
    for name in ("float", "i8", "a b", "x;", "a__b", "NULL", "é", "mask\n"):
        with pytest.raises(fl.ArgumentError, match="C\\+\\+ cannot use"):
            plan.bind(**{name: 1})
    for keywords in ({}, {"shape": ()}, {"like": "E"}, {"like": "A", "shape": 3}, {"like": "A", "fill": "0"}):
        with pytest.raises(fl.ArgumentError, match=r"fl\.State got"):
            fl.State(**keywords)


@pytest.mark.parametrize("method", ["run", "tune"])
@pytest.mark.parametrize("kind", [fl.Gemm, fl.GroupedGemm])
@pytest.mark.parametrize("wrong", [B.T, B.astype(np.float32)], ids=["shape", "type"])
def test_a_refused_call_neither_makes_nor_drops_a_state(kind, method, wrong, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = kind(element=np.int8, element_C=np.int32, element_D=np.int32)
    plan.prologue_B = lambda b, ones: b | ones
    plan.bind(ones=fl.State(like="B", fill=5))
    given = (lambda x: [x]) if kind is fl.GroupedGemm else (lambda x: x)
    for ones in (5, 6):
        plan.bind(unused=ones)
        with pytest.raises(fl.Error):
            getattr(plan, method)(given(A), given(wrong))
        np.testing.assert_array_equal(plan.run(given(A), given(B)).D, given(A.astype(np.int32) @ (B | ones)))
        plan.bound["ones"][...] = 6


@pytest.mark.parametrize("prologue", [lambda b, alpha: b ^ alpha, lambda b, alpha=2: b ^ alpha])
def test_a_prologue_is_never_handed_the_plans_own_alpha(prologue, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = gemm()
    plan.prologue_B = prologue
    with pytest.raises(fl.ArgumentError, match="prologue_B takes 'alpha', which is not bound"):
        plan.run(A, B, alpha=0.5)
    plan.bind(alpha=1)
    np.testing.assert_array_equal(plan.run(A, B, alpha=3).D, 3 * (A.astype(np.int32) @ (B ^ 1)))


def test_an_edit_writes_a_state_after_reload(folder, kernel_device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    plan = gemm()
    plan.bind(calls=fl.State((), "int64"), m=10)  # `m` is also the name of one of ours.
    plan.run(A, B)
    assert plan.bound["calls"] == 0
    add_to_the_epilogue(folder, "*p.bound.calls.data += p.bound.m")
    for calls in (10, 20):
        np.testing.assert_array_equal(plan.run(A, B).D, PRODUCT)
        assert plan.bound["calls"] == calls


def test_an_error_shows_the_users_file_and_line(folder, kernel_device):
    line = add_to_the_epilogue(folder, "no_such_function()")
    with pytest.raises(fl.CompileError, match=rf"{folder}/epilogue/epilogue\.cuh[:(]{line}\b"):
        fl.matmul(A, B, device=kernel_device)


def test_the_next_process_prints(folder, kernel_device):
    add_to_the_epilogue(folder, 'printf("m is %d\\n", p.m)')
    script = "import falchion, numpy; falchion.matmul(numpy.ones((9, 32), 'i1'), numpy.ones((8, 32), 'i1').T)"
    environment = os.environ | {"FALCHION_DEVICE": kernel_device}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout == "m is 9\n"


def test_printf_warns_that_it_serialises_wgmma(folder, caplog):
    from falchion.codegen.headers import read_headers
    from falchion.devices.cuda import nvrtc

    add_to_the_epilogue(folder, 'printf("m is %d\\n", p.m)')
    source = fl.explain(fl.matmul, A, B, device="emulator").source
    nvrtc.build(source, read_headers(source), fl.devices.get_target("emulator"))
    assert "C7510" in caplog.text


def test_the_cpu_says_that_it_ignores_an_edit(folder, caplog):
    add_to_the_epilogue(folder, "no_such_function()")
    with caplog.at_level(logging.WARNING, "falchion"):
        fl.matmul(A, B, device="cpu")
    assert "epilogue.cuh has no effect" in caplog.text and "emulator" in caplog.text


def test_copying_keeps_edits(folder, capsys):
    add_to_the_epilogue(folder, "edited()")
    assert cli.main(["kernels", "copy", str(folder)]) == 2
    assert cli.main(["kernels"]) == 0
    assert capsys.readouterr().out.count("Edited: ") == 1


def test_the_example_of_an_edited_header(folder, kernel_device, monkeypatch, capsys, caplog):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    runpy.run_path(str(EXAMPLE / "stuck_bits.py"))
    assert "once" in capsys.readouterr().out and not caplog.text


def test_a_prologue_has_tuning_records_of_its_own(monkeypatch):
    plain = fl.explain(fl.matmul, A, B, device="emulator").problem
    masked = fl.explain(fl.matmul, A, B, prologue_b=lambda b: b | 1, device="emulator").problem
    target = fl.devices.get_target("emulator")
    keys = [records.key_of(lower(x, target), fl.Config()) for x in (plain, masked)]
    assert keys[0] != keys[1]

    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    monkeypatch.setattr(records, "write", lambda record: None)
    plan = gemm()
    plan.prologue_B = lambda b, ones: b | ones
    plan.bind(ones=fl.State(like="B", fill=1))
    assert plan.tune(A, B, mode="first").config


def test_a_copied_plan_keeps_the_fractions_that_its_prologue_makes(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan = fl.Gemm(element=np.int8, element_C=np.int32, element_D=np.float32)
    plan.prologue_B = lambda b, scale: (b * scale).astype("f16")
    plan.bind(scale=0.25)
    copied = copy.deepcopy(plan)
    plan.bind(scale=1.0)
    np.testing.assert_array_equal(copied.run(A, B).D, PRODUCT / 4)
