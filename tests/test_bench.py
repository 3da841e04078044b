"""The benchmark, with CPU tensors and a pretend GPU clock where there is no GPU."""

import contextlib
import functools
import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import falchion as fl
from falchion.cli import main
from falchion.cli.bench import cases, command, host, jobs, measure, models, steps, whole_models
from falchion.cli.bench.epilogues import EPILOGUES
from falchion.cli.bench.report import Result, summarise
from falchion.cli.bench.timing import Rotating, time_alternating
from falchion.cli.bench.workloads import LAYERS, Model, Row, hardware_limit, select, select_models
from falchion.cli.spelling import TYPES
from falchion.core.target import TYPICAL
from falchion.torch import timing

SHAPE = (48, 80, 64)


class FakeGpu:
    """Stands in for torch.cuda and the driver. Graphs hold calls to `work`, which moves the clock."""

    def __init__(self):
        self.microseconds, self.slowness, self.capturing, self.history = 0.0, 1.0, None, []

    def work(self, microseconds, label=None):
        if self.capturing is not None:
            self.capturing.append((microseconds, label))
        else:
            self.microseconds += microseconds * self.slowness
            self.history.append(label)

    def cuEventCreate(self, flags):
        return 0, SimpleNamespace()

    def cuEventRecord(self, event, stream):
        event.at = self.microseconds
        return (0,)

    def cuEventElapsedTime(self, start, end):
        return 0, (end.at - start.at) / 1e3

    def cuEventDestroy(self, handle):
        return (0,)

    cuStreamSynchronize = cuEventDestroy

    def current_device(self):
        return 0

    def CUDAGraph(self):
        held = []

        def replay():
            self.slowness *= 1.01  # It throttles.
            for work in held:
                self.work(*work)

        return SimpleNamespace(
            capture_begin=lambda capture_error_mode: setattr(self, "capturing", held),
            capture_end=lambda: setattr(self, "capturing", None),
            replay=replay,
        )

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self):
        pass


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=fake))
    monkeypatch.setattr(timing, "_capture_stream", lambda gpu: SimpleNamespace(cuda_stream=7))
    context = SimpleNamespace(cuda=fake, current=contextlib.nullcontext)
    monkeypatch.setattr(timing, "get_context", lambda gpu: context)
    return fake


@pytest.fixture
def make_case(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    return functools.partial(cases.Case, device="cpu", sets=2)


def test_throttling_falls_on_both_sides_and_helper_kernels_count(gpu):
    def with_helper():
        gpu.work(150)
        gpu.work(50)

    times = time_alternating({"one": lambda: gpu.work(100), "two": with_helper})
    assert gpu.slowness > 1.3
    assert times["two"] / times["one"] == pytest.approx(2 * 1.01)


def test_replays_never_return_early_to_a_set_of_inputs(gpu):
    sides = {cost: Rotating([functools.partial(gpu.work, cost, i) for i in range(7)]) for cost in (30, 900)}
    sides[30]()
    time_alternating(sides, before_replays=gpu.history.clear)
    assert len(gpu.history) > 15 * 14
    assert gpu.history == [(gpu.history[0] + step) % 7 for step in range(len(gpu.history))]


def test_there_are_more_inputs_than_l2_holds(make_case, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=10**5))
    case = make_case(Row(SHAPE), sets=None)
    others = {array.data_ptr(): array.nbytes for call in case.calls[1:] for array in call.inputs}
    assert sum(others.values()) >= 2 * 10**5
    assert case.traffic_bytes == 2 * (48 * 64 + 64 * 80 + 48 * 80)


def test_layouts_give_the_order_in_memory(make_case):
    assert [array.stride() for array in make_case(Row(SHAPE, "rc")).calls[1].inputs] == [(64, 1), (1, 64)]
    a, b = make_case(Row((3, *SHAPE), "cr")).calls[0].inputs
    assert (a.shape, a.stride(), b.shape, b.stride()) == (
        (3, 48, 64),
        (3072, 1, 48),
        (3, 64, 80),
        (5120, 80, 1),
    )


ROWS = [Row(SHAPE, type=name) for name in TYPES] + [Row(SHAPE, epilogue=name) for name in EPILOGUES]
LAYER = (2, 9, 8, 16, 3, 2, 1)
ROWS += [Row(LAYER, "nhwc", "f16", conv=kind) for kind in ("fprop", "dgrad", "wgrad")]
ROWS += [
    Row((2, 9, 16, 16, 3, 2, 1), "nhwc", "bf16", conv=kind, groups=4) for kind in ("fprop", "dgrad", "wgrad")
]
ROWS += [Row(LAYER, "nchw", "f16", conv="fprop", axes=1)]
ROWS += [Row(LAYER, "nchw", "bf16", conv="dgrad"), Row(LAYER, "nhwc", "tf32", conv="wgrad")]
ROWS += [Row(LAYER, "nhwc", "f16", "bias_residual_relu", conv="fprop")]
ROWS += [Row((3, 72, 40, 48), suite="grouped")]
ROWS += [Row((5, 80, 256), suite=f"prologue.{kind}") for kind in ("int8", "int4")]
ROWS += [Row((5, 80, 256), suite="int4.zeros"), Row((3, 9, 80, 256), suite="int4.grouped")]
ROWS += [
    Row((5, 256, 384), type="e4m3", suite="fp8.blocks"),
    Row((3, 9, 128, 256), type="e4m3", suite="fp8.grouped"),
]
ROWS += [Row(LAYER, "nhwc", "f16", suite="prologue.masks", conv="fprop")]


@pytest.mark.parametrize("row", [*ROWS, Row((3, *SHAPE), "cr")], ids=str)
def test_both_sides_pass_the_check_and_one_wrong_element_fails_it(row, make_case):
    case = make_case(row)
    case.check()
    for name, peer in case.peers.items():
        # A CPU build cannot be told to prefer cuBLASLt, and has neither cuDNN nor block scales.
        if name != "cuDNN fused" and row.suite != "fp8.blocks" and (name != "cuBLASLt" or row.epilogue):
            peer()
            case.verify(peer, is_peer=True)
    ours = case.ours()
    for output in case.outputs[0]:
        ours.index = -1
        ours()
        output[(-1,) * output.ndim] += 1 if row.type == "int8" else 0.05 * output.abs().max()
        with pytest.raises(cases.WrongResult, match=f"wrong in 1 of {output.numel()} elements"):
            case.verify(ours)


def test_a_result_left_by_an_earlier_call_does_not_pass(make_case):
    case = make_case(Row(SHAPE))
    case.check()
    case.calls[0] = case.calls[0]._replace(ours=lambda config: case.outputs[0])
    with pytest.raises(cases.WrongResult, match="is nan"):
        case.check()


def test_tf32_does_not_pass_for_f32(make_case):
    case = make_case(Row((48, 80, 4096), type="f32"))
    a, b = (
        ((array.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for array in case.calls[0].inputs
    )
    side = Rotating([lambda: a @ b])
    side()
    with pytest.raises(cases.WrongResult):
        case.verify(side)


def test_suites_and_shapes_are_selected():
    assert {row.epilogue for row in select(["fused"])} == set(EPILOGUES)
    gemm = select(["gemm"])
    assert select(["gemm", "gemm.small"]) == gemm and {*select(["gemm.small"])} < {*gemm}
    assert all(row.suite.startswith("gemm.") for row in gemm)
    assert {(row.layout, row.type) for row in select(["gemm.large"], layout="cr", type="f16")} == {
        ("cr", "f16")
    }
    assert select(["random"], 1) == select(["random"], 1) != select(["random"])
    assert select(["2x3x4x5"], type="f64") == [Row((2, 3, 4, 5), "rc", "f64")]


def test_the_limit_is_the_roofline():
    # NVIDIA quotes 312 TFLOP/s in bf16 and 2.04 TB/s for the A100.
    square, vector = Row((4096, 4096, 4096)), Row((1, 4096, 4096))
    assert hardware_limit(square, 6 * 4096**2, TYPICAL[80]) == (pytest.approx(440.5, rel=1e-3), "compute")
    assert hardware_limit(vector, 2 * 4096**2, TYPICAL[80]) == (pytest.approx(16.45, rel=1e-3), "memory")
    assert hardware_limit(Row(SHAPE, type="e4m3"), 1, TYPICAL[80]) is None


@pytest.mark.parametrize(("kind", "x_elements"), [("fprop", 16), ("wgrad", 16), ("dgrad", 64)])
def test_pixels_that_a_filter_skips_are_not_traffic(kind, x_elements, make_case):
    case = make_case(Row((1, 8, 8, 24, 1, 2, 0), "nhwc", "f16", conv=kind))
    assert case.traffic_bytes == 2 * (8 * x_elements + 24 * 8 + 24 * 16)


def test_every_row_has_a_compiled_peer_however_many_came_before(make_case, monkeypatch):
    compile_, graphs = torch.compile, []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, mode, **given: compile_(f, backend=backend, **given))
    for batch in range(1, 11):  # PyTorch's limit is 8.
        row = Row((batch, 4, 8, 8, 3, 1, 1), "nhwc", "f16", "bias_residual_relu", conv="fprop")
        make_case(row).compiled_peer()()
    assert len(graphs) == 10


def test_summaries_use_the_fastest_peer_and_count_failed_rows():
    results = [
        Result(Row((1, 1, 1)), microseconds=10, peers={"slow": 99, "fast": 5}),
        Result(Row((2, 2, 2)), microseconds=10, peers={"only": 80}),
        Result(Row((3, 3, 3), type="f16"), error="wrong"),
    ]
    figures = (2, pytest.approx(2), 0.5, "1x1x1 rc bf16")
    assert summarise(results) == [("shapes", 3, *figures), ("shapes bf16", 2, *figures)]


@pytest.fixture
def bench(make_case, monkeypatch, capsys):
    """Runs the command on CPU tensors. Ours takes 10, or 8 without the epilogue, and peers take 15."""

    def time_alternating(sides, before_replays):
        for step in [*sides.values(), before_replays, *sides.values()]:
            step()
        return {name: {"ours": 10, "plain": 8}.get(name, 15) for name in sides}

    def run(*arguments):
        status = main(["bench", "48x80x64", *arguments, "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    setup = {"gpu": "A GPU", "torch": "2", "nvrtc": "13"}
    monkeypatch.setattr(command, "_describe_setup", lambda: (setup, TYPICAL[90]))
    monkeypatch.setattr(measure, "Case", make_case)
    monkeypatch.setattr(measure, "time_alternating", time_alternating)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    return run


def test_the_command_reports_a_fused_row(bench):
    status, report, tables = bench("--epilogue", "bias_gelu", "--family", "simt")
    (result,) = report["results"]
    assert (status, report["version"], report["forced"]) == (0, 1, {"family": "simt"})
    assert (result["speedup"], result["config"]["family"], result["notes"]) == (1.5, "simt", [])
    assert set(result["peers"]) == {"eager", "cuBLASLt"}
    assert "1.25" in tables and "geometric mean 1.500" in tables and "--compile" in tables


def test_a_wrong_row_gets_no_time_and_fails_the_command(bench, monkeypatch):
    monkeypatch.setattr(cases.Case, "ours", lambda case, config: Rotating([lambda: case.outputs[0]]))
    status, report, tables = bench()
    assert (status, report["results"][0]["microseconds"], report["summaries"]) == (1, None, [])
    assert "FAILED" in tables and "is nan" in tables


def test_a_part_that_fails_leaves_the_other_figures(bench, make_case, monkeypatch):
    def fail(*_):
        raise fl.DeviceError("it [/broke]")

    monkeypatch.setitem(host.PARTS, "host", [host.first_call, host.lists])
    monkeypatch.setattr(host, "run_in_new_processes", fail)
    monkeypatch.setattr(host, "Case", lambda row, sets: make_case(replace(row, shape=SHAPE)))
    monkeypatch.setattr(host, "_ROUNDS", 1)
    status, report, tables = bench("host", "tuning", "--family", "simt")
    assert (status, list(report["host"]["lists"]), report["tuning"]) == (1, ["multiples of 8", "any"], None)
    assert report["results"][0]["speedup"] == 1.5 and tables.count("FAILED: it [/broke]") == 2


@pytest.fixture
def small_new_sizes(bench, make_case, monkeypatch):
    """Makes `bench host` measure only new sizes, on small arrays."""
    rows = {
        "matmul": Row((200, 16, 24)),
        "epilogue": Row((200, 16, 24), epilogue="bias_gelu"),
        "conv2d": Row((200, 3, 8, 8, 3, 1, 1), "nhwc", "f16", conv="fprop"),
        "grouped_matmul": Row((3, 200, 16, 24), suite="grouped"),
    }
    assert list(rows) == list(host.NEW_SIZES)
    monkeypatch.setattr(host, "NEW_SIZES", {name: (row, 20) for name, row in rows.items()})
    monkeypatch.setattr(host, "Case", make_case)
    monkeypatch.setitem(host.PARTS, "host", [host.new_sizes])
    monkeypatch.setattr(command, "select", lambda *_, **__: [])
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")


def test_new_sizes_times_only_sizes_that_were_not_run_before(bench, small_new_sizes, monkeypatch):
    seen, matmul = set(), fl.matmul

    def clocked(run, calls, wait):
        """A call takes 3 µs, or 6 in PyTorch, if its size is new to it, and otherwise none."""
        is_new = (len(run.args[0]), run.keywords.get("epilogue")) not in seen or run.func is not spy
        run()
        return is_new * (6 if run.func is torch.mm else 3)

    def spy(a, b, **keywords):
        seen.add((len(a), keywords.get("epilogue")))
        return matmul(a, b, **keywords)

    monkeypatch.setattr(fl, "matmul", spy)
    monkeypatch.setattr(host, "wall_microseconds", clocked)
    status, report, lines = bench("host")
    means = report["host"]["new_size_microseconds"]
    assert (status, means) == (
        0,
        dict.fromkeys(host.NEW_SIZES, 3) | {"torch.mm": 6, "torch.mm on further sizes": 6},
    )
    assert "torch.mm 6 µs, a speed-up of 2.00" in lines


def test_new_sizes_that_keep_compiling_get_no_time(bench, small_new_sizes, monkeypatch):
    compiles = itertools.count()
    monkeypatch.setattr(fl, "stats", lambda: SimpleNamespace(compiles=next(compiles)))
    status, report, lines = bench("host")
    assert (status, report["host"]["new_size_microseconds"]) == (1, {}) and "kept compiling" in lines


def test_types_and_shapes_may_be_spelled_as_in_other_commands(bench):
    status, report, _ = bench(
        "48X80X64", "--type", "FP16", "--layout", "RR", "--tile", "32X64X16", "--family", "simt"
    )
    (result,) = report["results"]
    assert (status, result["config"]["tile"]) == (0, [32, 64, 16])
    assert [result["row"][name] for name in ("shape", "type", "layout")] == [[48, 80, 64], "f16", "rr"]


@pytest.fixture
def bench_models(bench, monkeypatch):
    """Every row at a tiny size, and compiled without Inductor, whose C++ build is slow."""
    compile_, rows = torch.compile, models.WORKLOADS
    sizes = {
        "models.head": {"tokens": 24, "width": 16, "words": 51},
        "models.mlp": {"tokens": 24, "width": 16, "hidden": 40},
        "models.resnet50": {"batch": 2, "side": 32, "depths": (2, 1), "width": 8, "classes": 10},
    }
    for name, given in sizes.items():
        monkeypatch.setitem(rows, name, functools.partial(rows[name], **given))
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, backend=None, options=None, **given: compile_(f, backend="aot_eager", **given),
    )
    monkeypatch.setattr(models, "measure_model", functools.partial(models.measure_model, device="cpu"))
    monkeypatch.setattr(command, "select", lambda *_, **__: [])
    monkeypatch.setattr(whole_models, "find_spec", lambda package: None)
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    return bench


def test_the_moe_rows_pass_their_checks(bench_models, monkeypatch):
    for suite in ("moe.forward", "moe.forward_backward"):
        monkeypatch.setitem(LAYERS, suite, [(24, 32, 16, 4, 2)])
    monkeypatch.setattr(models, "measure_layer", functools.partial(models.measure_layer, device="cpu"))
    status, report, lines = bench_models("moe")
    forward, train = report["models"]
    assert (status, forward["notes"], train["notes"]) == (0, [], []), lines
    assert list(forward["figures"]) == ["time over that of its two GEMMs"]
    assert 0 < train["figures"]["memory kept for backward, over the peer's"] < 1
    assert [x["name"] for x in report["model_summaries"]] == ["moe.forward", "moe.forward_backward"]
    assert "moe.forward_backward: geometric mean 1.500" in lines


def test_the_training_rows_pass_their_checks(bench_models, monkeypatch):
    suites = [suite for suite in LAYERS if suite.startswith("training.")]
    for suite in suites:
        monkeypatch.setitem(LAYERS, suite, [(24, 32, 768)])
    monkeypatch.setattr(models, "measure_layer", functools.partial(models.measure_layer, device="cpu"))
    status, report, lines = bench_models("training")
    assert status == 0 and not any(row["notes"] for row in report["models"]), lines
    assert [x["name"] for x in report["model_summaries"]] == suites
    assert list(report["models"][-1]["figures"]) == ["time over that of the plain GEMM"]


def test_the_dequantised_rows_pass_their_checks(bench_models, monkeypatch):
    monkeypatch.setitem(LAYERS, "dequantised.int8", [(3, 32, 48)])
    monkeypatch.setitem(LAYERS, "dequantised.uint4", [(3, 32, 256)])
    monkeypatch.setattr(models, "measure_layer", functools.partial(models.measure_layer, device="cpu"))
    status, report, lines = bench_models("dequantised")
    assert status == 0 and [row["notes"] for row in report["models"]] == [[], []], lines


def test_the_models_pass_their_checks(bench_models):
    status, report, lines = bench_models("models")
    *compared, emit = report["models"][:4]
    assert [(row["error"], row["notes"]) for row in report["models"][:4]] == [(None, [])] * 4
    assert len(report["models"]) == 4 + 15 and lines.count("Fix: pip install") == 15
    assert "models.llama1b.lora: skipped" in lines and "pip install transformers peft" in lines
    assert [(row["speedup"], list(row["peers"])) for row in compared] == [
        (1.5, ["eager"]),
        (1.5, ["eager", "compiled"]),
        (1.5, ["compiled"]),
    ]
    assert (status, emit["name"], lines.count("speed-up 1.500")) == (0, "models.emit", 3)
    assert emit["microseconds"] > 0


def test_a_model_with_one_wrong_gradient_fails_alone(bench_models, monkeypatch):
    def linear(x, w):
        w.register_hook(lambda dw: dw.index_put((torch.tensor(3), torch.tensor(5)), dw[3, 5] + 1))
        return x @ w.T

    monkeypatch.setattr(models.ft, "linear", linear)
    status, report, lines = bench_models("models.head", "models.mlp")
    assert (status, [row["speedup"] for row in report["models"]]) == (1, [None, 1.5])
    assert "result 2 is wrong in 1 of" in lines


def test_whole_models_are_selected_by_name():
    assert len(select_models(["models"])) == 15 and select_models(["models"]) == select_models(
        ["models.whole"]
    )
    assert list(select_models(["models.llama8b"])) == ["models.llama8b.train", "models.llama8b.infer"]
    assert list(select_models(["models.llama8b.infer", "gemm"])) == ["models.llama8b.infer"]
    assert [model.phase for model in select_models(["models.first_step"]).values()] == ["train"] * 3


def test_jobs_are_all_prepared_before_any_is_timed_and_fail_alone(tmp_path):
    log = tmp_path / "log"
    faults = [None, "raises before it is prepared", "exits before it is timed", None]
    given = [jobs.Job("bench_helpers:logged", (log, name, fault)) for name, fault in enumerate(faults)]
    assert list(jobs.run_in_turn(given, timeout=120)) == [
        {"prepared": True, "timed": True},
        {"error": "ValueError: broken"},
        {"prepared": True, "error": "its process ended with status 3"},
        {"prepared": True, "timed": True},
    ]
    *prepared, first, second = log.read_text().splitlines()
    assert (len(prepared), first, second) == (3, "0 timed", "3 timed")


def test_a_job_that_hangs_is_ended(tmp_path):
    job = jobs.Job("bench_helpers:logged", (tmp_path / "log", 0, "hangs before it is prepared"))
    (figures,) = jobs.run_in_turn([job], timeout=0.5)
    assert "timed out" in figures["error"]


@pytest.fixture
def bench_whole(bench_models, monkeypatch):
    monkeypatch.setattr(whole_models, "find_spec", lambda package: True)
    monkeypatch.setattr(whole_models, "STEPS", "bench_helpers")
    return bench_models


def test_whole_models_have_both_times_their_share_and_summaries(bench_whole):
    status, report, lines = bench_whole("models.bert", "models.llama1b", "--offload", "never", "--profile")
    lora, train, infer = report["models"]
    assert (status, lora["speedup"], lora["graph"]["speedup"]) == (1, None, None)
    assert (train["speedup"], train["graph"]["speedup"], train["notes"]) == (8, 1.5, ["never True"])
    assert (infer["taken"], infer["products"], len(infer["fusion_report"])) == (2, 3, 4)
    assert [list(summary.values())[1:] for summary in report["model_summaries"]] == [
        [3, 2, pytest.approx(2), 0.5, "models.bert.infer"],
        [3, 1, pytest.approx(1.5), 1.5, "models.bert.train"],
    ]
    assert "took 2 of 3 products (67%)" in lines and "no graph" in lines and "FAILED: ValueError" in lines


def test_first_steps_share_no_cache_and_are_compared(bench_whole):
    status, report, lines = bench_whole("models.first_step.bert", "models.first_step.resnet")
    assert (status, [row["multiple"] for row in report["models"]]) == (1, [1.5, None])
    assert "1.50 times Inductor's" in lines and "gradients differ" in lines


@pytest.fixture
def small_model(monkeypatch):
    def build(model, device):
        x = torch.randn(model.batch, model.size, device=device).bfloat16()
        network = torch.nn.Sequential(torch.nn.Linear(model.size, 40), torch.nn.ReLU())
        return network.to(device).bfloat16(), lambda network: network(x).float().square().mean()

    monkeypatch.setitem(steps.BUILDERS, "torch", build)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # So that it is restored.
    torch.compiler.reset()
    return Model("torch", "", {}, 24, 16, "train")


def test_a_whole_model_is_timed_and_profiled_unless_it_is_wrong(small_model, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **_: network)
    _, wall, profiled = steps.steady(small_model, "cpu", "auto", True)
    assert wall["microseconds"] > 0 and profiled["kernels"]["ours"]["aten::addmm"] > 0
    assert len(list(steps.first(small_model, "cpu", "auto", "falchion"))[1]["norms"]) == 3
    monkeypatch.setattr(
        torch, "compile", lambda f, backend=None, **_: (lambda x: 1.1 * f(x)) if backend else f
    )
    with pytest.raises(cases.WrongResult):
        next(steps.steady(small_model, "cpu", "auto", False))


@pytest.mark.gpu
def test_a_whole_model_on_a_gpu(small_model):
    with torch.cuda.stream(torch.cuda.current_stream()):  # The job changes the stream.
        prepared, _, replayed, profiled = steps.steady(small_model, "cuda", "always", True)
    assert prepared["launches"] and prepared["fusion_report"] and replayed["graph"].speedup
    assert any("falchion" in name for name in profiled["kernels"]["ours"])


def test_the_small_host_rows_are_checked(bench_models, monkeypatch):
    parts = [host.compiled_layer, host.eager_linear, host.plan_run]
    monkeypatch.setitem(host.PARTS, "host", [functools.partial(part, device="cpu") for part in parts])
    monkeypatch.setattr(host, "_medians", lambda *_, **__: [40, 80])
    status, report, _ = bench_models("host")
    assert (
        status,
        {name: (row["microseconds"], row["speedup"]) for name, row in report["host"].items()},
    ) == (
        0,
        {"compiled_layer": (1, 2)}
        | dict.fromkeys(["linear_inference", "linear_training", "plan_run"], (40, 2)),
    )
    monkeypatch.setattr(fl.op.Gemm, "run", lambda *_, **__: None)
    with pytest.raises(cases.WrongResult):
        next(host.plan_run({}, "cpu"))


def test_the_network_is_resnet_50():
    with torch.device("meta"):
        layers = list(models.resnet().modules())
    filters = sum(layer.out_channels for layer in layers if isinstance(layer, torch.nn.Conv2d))
    # The published count has two parameters of a batch norm where we have one bias.
    assert sum(weights.numel() for weights in layers[0].parameters()) + filters == 25_557_032


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gemm.huge"], "no suite or shape"),
        (["models.huge"], "no suite or shape"),
        (["models.decode.train"], "no suite or shape"),
        (["0x4x4"], "no suite or shape"),
        (["1..4x4x4"], "expected fixed sizes"),
        (["gemm.small", "--type", "f64"], "no row of gemm.small"),
        (["4x4x4", "--type", "int8", "--epilogue", "swiglu"], "bf16 or f16"),
        (["--split-k", "0"], "split_k is 0"),
        (["--tile", "128x128"], "expected 3 positive integers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_a_real_run(capsys):
    assert main(["bench", "1024x1024x1024", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["peers"] and result["microseconds"] > (result["limit_microseconds"] or 0)


@pytest.mark.gpu
def test_a_model_that_runs_none_of_our_kernels_gets_no_time(monkeypatch):
    monkeypatch.setitem(
        models.WORKLOADS, "models.head", functools.partial(models.head, tokens=512, words=1001)
    )
    assert models.measure_model("models.head").error is None
    monkeypatch.setattr(models.ft, "linear", torch.nn.functional.linear)
    result = models.measure_model("models.head")
    assert result.microseconds is None and "none of Falchion's kernels ran" in result.error


@pytest.mark.gpu
def test_new_sizes_on_a_gpu(monkeypatch):
    monkeypatch.setattr(host, "NEW_SIZES", {name: (row, 50) for name, (row, _) in host.NEW_SIZES.items()})
    figures = {}
    assert len(list(host.new_sizes(figures))) == len(host.NEW_SIZES)
    assert set(figures["new_size_microseconds"]) == {*host.NEW_SIZES, "torch.mm", "torch.mm on further sizes"}


def test_a_large_loss_does_not_hide_a_wrong_gradient():
    peer = [100, 1, 2]
    assert whole_models.difference([101, 1.02, 2], peer) is None
    assert "['1: 1.5 for 1']" in whole_models.difference([100, 1.5, 2], peer)
    assert "['2: nan for 2']" in whole_models.difference([100, 1, float("nan")], peer)


def test_a_step_may_have_no_gradients_but_no_infinite_norm():
    assert whole_models.difference([1.01], [1]) is None
    assert "['1: 2 for inf']" in whole_models.difference([1, 2], [1, float("inf")])
