"""The search, on the emulator with an injected timer; and the records that it leaves."""

import ctypes
import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import place, program_for, to_numpy

import falchion as fl
from falchion import codegen, ops, tuner
from falchion.arrays import Layout
from falchion.core.dtypes import BF16, F16
from falchion.core.target import TYPICAL
from falchion.devices import get_target
from falchion.devices.emulator import EmulatorDevice
from falchion.lowering import lower
from falchion.ops.dispatch import forget_calls
from falchion.tuner import answer, records, rig, search, trials
from falchion.tuner.rig import Rig

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.standard_normal(shape).astype(np.float16) for shape in ((136, 72), (72, 88)))
# This leaves the three clusters to choose from, and so few kernels to compile.
FEW = fl.Config(
    family="sm90", tile=(64, 32, 64), schedule="cooperative", split_k=1, stream_k=False, swap=False
)
KEYWORDS = {"config": FEW, "device": "emulator"}
H100 = replace(TYPICAL[90], name="NVIDIA H100 80GB HBM3")
FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "records")
    monkeypatch.setenv("FALCHION_DEVICE", "")
    forget_calls()
    yield
    forget_calls()


@pytest.fixture
def timer(monkeypatch):
    """Set `times` by config. `batches` has the configs that were timed together."""

    class Timer:
        def __init__(self):
            self.times, self.batches = {}, []

        def __call__(self, candidates, rounds):
            self.batches.append(list(candidates))
            return {config: self.times.get(config, 100.0) for config in candidates}

    monkeypatch.setattr(Rig, "time", Timer())
    return Rig.time


@pytest.fixture
def configs():
    problem = fl.explain(fl.matmul, A, B, **KEYWORDS).problem
    found = tuner.candidates(lower(problem, get_target("emulator")), FEW)
    assert len(found) == 3
    return found


def tune(**options):
    return fl.tune(fl.matmul, A, B, **KEYWORDS, **{"mode": "exhaustive"} | options)


def chosen(a=A, **keywords):
    return fl.explain(fl.matmul, a, B, **KEYWORDS | keywords)


def test_the_fastest_wins_and_later_calls_use_it(timer, configs, caplog):
    fl.matmul(A, B, **KEYWORDS)
    timer.times[configs[2]] = 80.0
    result = tune()
    assert result.config == chosen().config == configs[2]
    assert f"80.0     1.250  chosen   {configs[2].brief()}" in str(result)
    assert not caplog.records
    with caplog.at_level(logging.INFO, "falchion"):
        d = fl.matmul(A, B, **KEYWORDS)
    assert f"Tuned for these sizes. {configs[2]}" in caplog.text
    np.testing.assert_allclose(d, A.astype(float) @ B.astype(float), rtol=1e-3, atol=1e-3)


def test_a_narrow_convolution_is_tuned_in_the_direct_family_and_as_a_gemm(timer):
    x, w = np.ones((2, 9, 9, 16), np.float16), np.ones((16, 3, 3, 1), np.float16)
    keywords = {"groups": 16, "device": "emulator", "config": fl.Config(stages=2)}
    default = fl.explain(fl.conv2d, x, w, **keywords)
    found = tuner.candidates(lower(default.problem, get_target("emulator")), keywords["config"])
    assert found[0] == default.config and [found[1].family, found[-1].family] == ["direct", "simt"]
    for winner, microseconds in ((found[1], 50.0), (found[-1], 20.0)):
        timer.times[winner] = microseconds
        assert not fl.tune(fl.conv2d, x, w, mode="exhaustive", again=True, **keywords).rejected
        assert fl.explain(fl.conv2d, x, w, **keywords).config == winner
    # A record for other sizes does not displace the direct family.
    assert fl.explain(fl.conv2d, np.ones((3, 9, 9, 16), np.float16), w, **keywords).config.family == "direct"


def test_near_ties_break_the_same_way_whatever_the_noise(timer, configs):
    for seed in range(10):
        noise = np.random.default_rng(seed).uniform(1, 1.015, 3)
        timer.times = dict(zip(configs, noise * 100, strict=True))
        assert tune(again=True).config == configs[0]
        timer.times[configs[0]] = 150.0
        assert tune(again=True).config == configs[1]


def test_a_record_is_reused_unless_more_is_asked_for(timer, configs):
    timer.times[configs[1]] = 50.0
    assert tune(mode="first").config == configs[0]
    assert timer.batches == [configs[:1]]
    assert tune().config == configs[1]
    timer.batches.clear()
    assert tune(mode="budget").config == tune().config == configs[1]
    assert not timer.batches


def test_a_fresh_process_reuses_the_record(timer, configs):
    timer.times[configs[1]] = 50.0
    tune()
    program = f"""
import pathlib, numpy as np
from falchion import Config, matmul, tune, tuner
tuner.records.folder = lambda: pathlib.Path({str(records.folder())!r})
result = tune(matmul, np.ones({A.shape}, np.float16), np.ones({B.shape}, np.float16), **{KEYWORDS})
print(result.config, result.microseconds)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{configs[1]} {{}}\n"


def test_a_spent_budget_starts_no_other_batch(timer, configs, monkeypatch):
    monkeypatch.setattr(trials, "LARGEST_BATCH", 2)
    assert list(tune(mode="budget", budget=0).microseconds) == configs[:2]
    assert list(tune(mode="budget", budget=np.int64(1000), again=True).microseconds) == configs


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_logged_and_drawn_only_on_a_terminal(is_terminal, timer, monkeypatch, caplog, capsys):
    monkeypatch.setattr(trials, "LARGEST_BATCH", 2)
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with caplog.at_level(logging.INFO, "falchion"):
        tune()
    counts = [message.partition(": tried ")[2] for message in caplog.messages if ": tried " in message]
    assert counts == ["2 of 3 configs", "3 of 3 configs"]
    assert ("3/3" in capsys.readouterr().err) == is_terminal


def test_a_gpu_that_slows_down_does_not_favour_early_batches(configs, monkeypatch):
    monkeypatch.setattr(trials, "LARGEST_BATCH", 1)
    heat, true = iter([1, 2, 3, 4]), dict(zip(configs, [100, 90, 80], strict=True))

    def time(rig, candidates, rounds):
        factor = next(heat)
        return {config: true[config] * factor for config in candidates}

    monkeypatch.setattr(Rig, "time", time)
    assert tune().microseconds == pytest.approx(true)


def test_ctrl_c_keeps_what_is_finished(configs, monkeypatch):
    monkeypatch.setattr(trials, "LARGEST_BATCH", 2)

    def time(rig, candidates, rounds):
        if configs[2] in candidates:
            raise KeyboardInterrupt
        return {configs[0]: 100.0, configs[1]: 50.0}

    monkeypatch.setattr(Rig, "time", time)
    with pytest.raises(KeyboardInterrupt):
        tune()
    assert chosen().config == configs[1]
    assert [records.read(path).mode for path in records.paths()] == ["budget"]


@pytest.mark.parametrize("skipper", [0, 1])
def test_a_candidate_that_skips_its_last_tile_is_rejected_untimed(skipper, timer, configs, monkeypatch):
    sabotage(monkeypatch, configs[skipper].__eq__, m=128)
    timer.times[configs[skipper]] = 1.0
    result = tune()
    assert result.rejected == {configs[skipper]: f"{8 * 88} elements are wrong or unwritten"}
    assert result.config == configs[1 - skipper]
    assert all(configs[skipper] not in batch for batch in timer.batches)


def sabotage(monkeypatch, hit=lambda config: config.family != "simt", **sizes):
    """Those kernels then run a GEMM of other sizes. By default that is all but the reference."""
    generate = codegen.generate

    def sabotaged(lowered, config):
        gemm = replace(lowered.main(), **sizes)
        outputs = [replace(x, shape=(1, gemm.m, gemm.n)) for x in gemm.epilogue.outputs]
        changed = replace(lowered, gemms=[replace(gemm, epilogue=gemm.epilogue._replace(outputs=outputs))])
        return generate(changed if hit(config) else lowered, config)

    monkeypatch.setattr(codegen, "generate", sabotaged)


def test_an_integer_gemm_that_lacks_one_term_is_rejected(timer, monkeypatch):
    sabotage(monkeypatch, k=128)
    a, b = np.ones((40, 129), np.int8), np.ones((32, 129), np.int8).T
    with pytest.raises(fl.KernelError, match="elements are wrong"):
        fl.tune(fl.matmul, a, b, config=replace(FEW, tile=(64, 64, 128)), device="emulator")


@pytest.mark.parametrize(("dtype", "value"), [(np.int8, 0), (np.int32, -1), (np.uint8, 255)])
def test_unwritten_integers_do_not_pass_for_common_values(dtype, value, timer, monkeypatch):
    sabotage(monkeypatch, m=128)
    keywords = KEYWORDS | {"config": replace(FEW, cluster=(1, 1)), "out_dtype": dtype, "args": {"c": value}}
    with pytest.raises(fl.KernelError, match=f"{8 * 88} elements are wrong"):
        fl.tune(fl.matmul, A, B, epilogue=lambda accum, c: 0 * accum + c, **keywords)


@pytest.mark.parametrize("position", [0, 7, 8, 20])
def test_a_wrong_element_is_found_in_any_piece_whatever_was_accepted_before(position, monkeypatch):
    monkeypatch.setattr(answer, "PIECE", 8)
    right = np.arange(100, 121, dtype=np.float16)
    expected, got = answer.Answer(right, has_floats=True), np.nextafter(right, np.float16(np.inf))
    with ThreadPoolExecutor() as pool:
        assert expected.count_wrong(got, pool) == expected.count_wrong(got, pool) == 0
        got[position] += 1
        assert expected.count_wrong(got, pool) == expected.count_wrong(got, pool) == 1
        assert expected.count_wrong(right, pool) == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_both_halves_of_packed_bytes_vary_to_the_operands_end(dtype, timer, monkeypatch):
    monkeypatch.setattr(rig, "PERIOD", 1009)
    prepare, seen = EmulatorDevice.prepare, []

    def watched(device, problem, program):
        def run(pointers, scalars, stream):
            seen.append(np.frombuffer(ctypes.string_at(pointers[1], 72 * 128), np.uint8))

        run.workspace_bytes = prepare(device, problem, program).workspace_bytes
        return run

    monkeypatch.setattr(EmulatorDevice, "prepare", watched)
    weights = fl.packed(np.zeros((72, 128), dtype).T, "int4", 0)
    fl.tune(fl.matmul, np.ones((16, 256), np.float16), weights, mode="first", device="emulator")
    assert set(seen[0]) == {low + 16 * high for low in (0, 1, 15) for high in (0, 1, 15)}
    np.testing.assert_array_equal(seen[0], np.resize(seen[0][:1009], 72 * 128))


def test_one_wrong_element_in_every_candidate_is_an_error(timer, monkeypatch):
    prepare = EmulatorDevice.prepare

    def sabotaged(device, problem, program):
        prepared = prepare(device, problem, program)

        def run(pointers, scalars, stream):
            prepared(pointers, scalars, stream)
            ctypes.c_uint16.from_address(pointers[2] + 200).value = 0x3800  # 0.5, and the results are whole.

        run.workspace_bytes = prepared.workspace_bytes
        return run if "sm90::run" in program.source else prepared

    monkeypatch.setattr(EmulatorDevice, "prepare", sabotaged)
    with pytest.raises(fl.KernelError, match="no config for matmul 136x88x72"):
        tune()
    assert not records.paths()


def test_a_fused_call_is_tuned_without_writing_its_arrays(kernel_device):
    def residual(accum, r, scale):
        d = fl.gelu(accum * scale) + r
        return d, fl.sum(d * d, axis=-1)

    d = RANDOM.standard_normal((136, 88)).astype(np.float16)
    a, b, out = (place(x.copy(), kernel_device) for x in (A, B, d))
    keywords = {"epilogue": residual, "args": {"r": out, "scale": 0.3}, "device": kernel_device}
    few = replace(FEW, family="sm80", cluster=(1, 1), split_k=2)
    result = fl.tune(fl.matmul, a, b, out=(out, None), config=few, **keywords)
    assert result.microseconds[result.config] > 0 and not result.rejected
    np.testing.assert_array_equal(to_numpy(out), d)
    assert "Tuned" in fl.explain(fl.matmul, a, b, config=few, **keywords).reason
    assert "Tuned" not in fl.explain(fl.matmul, a, b, config=few, device=kernel_device).reason


@pytest.mark.gpu
def test_no_config_of_a_large_product_is_rejected():
    a, b = Layout.dense(BF16, (1000, 2048)), Layout.dense(BF16, (2048, 1536))
    result = fl.tune(fl.matmul, a, b, device="cuda")
    assert len(result.microseconds) > 1 and not result.rejected


def test_plans_tune_what_they_run(timer, caplog, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    gemm, d = fl.Gemm(element=np.float16, layout=fl.LayoutType.RowMajor), np.zeros((136, 88), np.float16)
    x, w = np.ones((4, 6, 5, 16), np.float16), np.ones((8, 3, 3, 16), np.float16)
    conv = fl.Conv2dFprop(element=np.float16)
    gemm.tune(A, B, None, d, mode="first")
    conv.tune(input=x, weight=w, padding=(1, 1), mode="first")
    grouped = fl.GroupedGemm(element=np.float16, layout=fl.LayoutType.RowMajor)
    grouped.tune([A], [B], None, [d], mode="first")
    assert not d.any()
    with caplog.at_level(logging.INFO, "falchion"):
        for run in (
            lambda: gemm.run(A, B, None, d),
            lambda: conv.run(x, w, padding=(1, 1)),
            lambda: grouped.run([A], [B], None, [d]),
        ):
            caplog.clear()
            run()
            assert "Tuned for these sizes" in caplog.messages[-1]


@pytest.mark.parametrize("form", ["m", "k", "list"])
def test_grouped_products_are_tuned_with_their_own_offsets(form, timer):
    operands = {"m": (A, np.stack([B, B])), "k": (A, B), "list": ([A, A[:50]], [B, B])}[form]
    keywords = {"offsets": None if form == "list" else [13, 61], "device": "emulator"}
    assert not fl.tune(fl.grouped_matmul, *operands, mode="first", **keywords).rejected
    assert fl.explain(fl.grouped_matmul, *operands, **keywords).reason == "Tuned for these sizes."
    assert [records.read(path).key["operation"] for path in records.paths()] == [f"grouped {form}"]


@pytest.mark.parametrize("offsets", [[61, 13], [13, 137]])
def test_offsets_that_a_call_refuses_are_not_tuned(offsets, timer):
    operands, keywords = (A, np.stack([B, B])), {"offsets": offsets, "device": "emulator"}
    with pytest.raises(fl.ArgumentError, match=r"offsets\[1\]"):
        fl.tune(fl.grouped_matmul, *operands, mode="first", **keywords)
    with fl.tuning(mode="first"), pytest.raises(fl.ArgumentError, match=r"offsets\[1\]"):
        fl.grouped_matmul(*operands, **keywords)
    assert not timer.batches and not records.paths()


def test_quantised_weights_are_tuned_over_m(timer):
    x, w = np.ones((16, 256), np.float16), RANDOM.integers(0, 256, (72, 128), np.uint8)
    scales = fl.blocked(RANDOM.random((72, 2)).astype(np.float16).T, 128, 0)
    keywords = {"prologue_b": lambda w, s: w * s, "args": {"s": scales}, "device": "emulator"}
    weights = fl.packed(w.T, "int4", 0)
    result = fl.tune(fl.matmul, x, weights, mode="first", vary={"m": (8, 16)}, **keywords)
    assert not result.rejected
    assert fl.explain(fl.matmul, x[:8], weights, **keywords).reason == "Tuned for these sizes."


def test_a_block_tunes_each_distinct_problem_once(timer, configs):
    fl.matmul(A, B, **KEYWORDS)  # Being prepared already does not hide it.
    timer.times[configs[1]] = 50.0
    with fl.tuning(mode="exhaustive") as results:
        for a in (A, A[:100], A.copy(), A[:100]):
            d = fl.matmul(a, B, **KEYWORDS)
            np.testing.assert_allclose(d, a.astype(float) @ B.astype(float), rtol=1e-3, atol=1e-3)
        assert fl.matmul(A, B, device="cpu").shape == (136, 88)
        assert fl.matmul(A[:0], B, **KEYWORDS).shape == (0, 88)
    assert [result.config for result in results if result.microseconds] == [configs[1]] * 2
    timer.batches.clear()
    fl.matmul(A[:20], B, **KEYWORDS)
    assert not timer.batches


def test_a_range_is_tuned_in_buckets(timer, caplog):
    result = tune(mode="first", vary={"m": (20, np.int64(136))})
    assert [x.title.split()[1] for x in (*result.buckets, result)] == [
        f"{m}x88x72" for m in (32, 64, 128, 136)
    ]
    timer.batches.clear()
    for m, reason in {40: "near matmul 64x88x72", 10: "cost model"}.items():
        with caplog.at_level(logging.INFO, "falchion"):
            fl.matmul(A[:m], B, **KEYWORDS)
        assert reason in caplog.messages[-1]
    assert not timer.batches


def test_a_range_covers_sizes_whose_blocks_have_short_rows(timer):
    def keywords(n):
        scales = fl.blocked(np.ones((len(A), n // 32), np.float32), 32, 1)
        return {"epilogue": lambda accum, s: accum * s, "args": {"s": scales}, "device": "emulator"}

    b = np.ones((128, A.shape[1]), np.float16).T
    fl.tune(fl.matmul, A, b, mode="first", vary={"n": (64, 128)}, **keywords(128))
    assert fl.explain(fl.matmul, A, b[:, :64], **keywords(64)).reason == "Tuned for these sizes."


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
def test_a_convolution_varies_in_its_batch(kind, timer):
    def call(images):
        x, y, w = (Layout.dense(F16, s) for s in ((images, 6, 5, 16), (images, 4, 3, 8), (8, 3, 3, 16)))
        calls = {"fprop": (fl.conv2d, x, w), "dgrad": (fl.conv2d_dgrad, y, w, x.shape)}
        return calls.get(kind, (fl.conv2d_wgrad, y, x, w.shape))

    fl.tune(*call(3), mode="first", vary={"batch": (2, 3)}, device="emulator")
    for images in (2, 3):
        assert fl.explain(*call(images), device="emulator").reason == "Tuned for these sizes."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "all"}, "mode is 'all'"),
        ({"budget": float("nan")}, "budget is nan"),
        ({"vary": {"rows": (1, 2)}}, r"vary is .* as in \{'m': \(1, 136\)\}"),
        ({"vary": {"m": 64}}, "two integers"),
        ({"vary": {"m": (1, 137)}}, "give arrays of the largest size"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        tune(**options)


def linear(m):
    weight = Layout(BF16, (4096, 4096), (2, 8192))
    return ops.explain(fl.matmul, Layout.dense(BF16, (m, 4096)), weight, device="cpu").problem


def install_sample():
    record = records.parse((FIXTURES / "record-v1.json").read_bytes())
    record.path.parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "record-v1.json", record.path)
    return record


def test_a_version_1_record_serves_its_size_and_those_near_it(monkeypatch):
    # The default is a kernel that the sample never tried.
    monkeypatch.setattr(search, "NEAR_RECORD_LIMIT", 1.25)
    record = install_sample()
    assert (
        tuner.choose(lower(linear(128), H100)).config
        == record.config
        != tuner.choose(lower(linear(128), TYPICAL[90])).config
    )
    assert tuner.choose(lower(linear(77), H100)).config == record.config
    # At 129 the record's tiles would need a second wave.
    for m in (1, 129, 4096):
        choice = tuner.choose(lower(linear(m), H100))
        assert (
            "cost model" in choice.reason
            and choice.config == tuner.choose(lower(linear(m), TYPICAL[90])).config
        )
    assert tuner.choose(lower(linear(128), replace(H100, name="NVIDIA H200"))).record is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"budget"\n}', "", "Expecting value"),
        ('"version": 1', '"version": 2', "version 2"),
        ('"band"', '"strip"', "strip"),
        ('"stages": 8', '"stages": 32', "shared memory"),
        ("128, 4096", "64, 4096", "its name"),
        ('"key": {', '"key": 3, "x": {', "missing or wrong"),
    ],
)
def test_a_damaged_or_invalid_record_is_skipped_with_one_message(old, new, message, caplog):
    path = install_sample().path
    path.write_text(path.read_text().replace(old, new))
    assert [tuner.choose(lower(linear(128), H100)).record for _ in range(2)] == [None, None]
    (warning,) = caplog.messages
    assert str(path) in warning and message in warning


def test_a_record_does_not_mask_an_edited_header(timer, tmp_path, monkeypatch):
    tune(mode="first")
    (tmp_path / "mainloop").mkdir()
    (tmp_path / "mainloop/sm90.cuh").write_text("#error edited")
    monkeypatch.setenv("FALCHION_KERNEL_PATH", str(tmp_path))
    fl.reload()
    with pytest.raises(fl.CompileError, match="edited"):
        fl.matmul(A, B, **KEYWORDS)


_WRITERS = """
import os, pathlib, sys
from falchion.tuner import records
record = records.parse(pathlib.Path(sys.argv[1]).read_bytes())
for m in range(1, 7):
    if not os.fork():
        break
else:
    sys.exit(any([os.wait()[1] for _ in range(6)]))
records.write(record._replace(sizes=(1, m, 4096, 4096)))
for _ in range(20):
    records.write(record)
def die(descriptor):
    os.ftruncate(descriptor, 40)
    os._exit(0)
os.fsync = die
records.write(record)
"""


def test_writers_that_race_and_die_mid_write_lose_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", _WRITERS, FIXTURES / "record-v1.json"], check=True)
    assert sorted(records.read(path).sizes[1] for path in records.paths()) == [1, 2, 3, 4, 5, 6, 128]


@pytest.mark.parametrize("bandwidth", [3.35e12, 4.81e12], ids=["H100", "H200"])
def test_few_kernels_serve_every_m(bandwidth):
    target = replace(TYPICAL[90], memory_bytes_per_second=bandwidth)
    sizes = [*range(1, 129, 4), *range(128, 4097, 64), *range(129, 4097, 64)]
    problems = map(linear, sizes)
    programs = [program_for(x, target) for x in problems]
    assert len({launch.source for program in programs for launch in program.launches}) <= 24
