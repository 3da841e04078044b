"""The options of `falchion bench`, and the order in which it works."""

import argparse
import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from itertools import groupby
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from falchion import ops
from falchion.cli.bench import report, whole_models
from falchion.cli.bench.workloads import MODELS, Row, choices, select, select_layers, select_models, suites
from falchion.cli.console import make_console
from falchion.cli.spelling import LAYOUTS, TYPES, sizes, type_name
from falchion.core.config import DIRECT, FAMILY_NAMES, SCHEDULES, Config
from falchion.core.errors import DeviceError, Error
from falchion.core.target import Target
from falchion.devices.cuda import driver, nvrtc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"{choices()}. The default, gemm, is every gemm.* suite"
    parser.add_argument(
        "what", nargs="*", type=str.lower, default=["gemm"], metavar="SUITE|SHAPE", help=summary
    )
    parser.add_argument("--compile", action="store_true", help="add torch.compile to the fused peers (slow)")
    parser.add_argument("--tune", action="store_true", help="tune each row first, and keep its record")
    parser.add_argument("--seed", type=int, default=0, help="of the random suites' shapes (default: 0)")
    parser.add_argument("--json", action="store_true", help="write JSON to stdout, and the tables to stderr")
    models = parser.add_argument_group("for the models")
    models.add_argument(
        "--offload",
        type=str.lower,
        choices=("always", "auto", "never"),
        default="auto",
        help="the backend's option falchion.offload (default: auto)",
    )
    models.add_argument("--profile", action="store_true", help="add each side's kernels to the JSON")
    models.add_argument(
        "--job-timeout",
        type=_seconds,
        default=400,
        metavar="SECONDS",
        help="to prepare the whole models, and to time each (default: 400)",
    )
    rows = parser.add_argument_group("to describe a shape, or keep only some rows of a suite")
    rows.add_argument(
        "--layout", type=str.lower, choices=LAYOUTS, help="of A and B: r is row-major (for a shape: rc)"
    )
    rows.add_argument("--type", type=type_name, choices=TYPES, help="(for a shape: bf16)")
    epilogues = dict.fromkeys(row.epilogue for row in suites()["fused"])
    rows.add_argument("--epilogue", type=str.lower, choices=list(epilogues))
    config = parser.add_argument_group("to force fields of the config")
    config.add_argument("--family", type=str.lower, choices=(*FAMILY_NAMES, DIRECT))
    config.add_argument("--tile", type=sizes, metavar="MxNxK")
    config.add_argument("--cluster", type=sizes, metavar="MxN")
    config.add_argument("--schedule", type=str.lower, choices=SCHEDULES)
    for name in ("--stages", "--split-k", "--band"):
        config.add_argument(name, type=int, metavar="N")
    for name in ("--stream-k", "--swap"):
        config.add_argument(name, action=argparse.BooleanOptionalAction)


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds, up to a day")
    return float(text)


def run(options: argparse.Namespace) -> int:
    names = [name for name in options.what if name not in ("host", "tuning", "jax", *MODELS)]
    names = [name for name in names if not (select_models([name]) or select_layers([name]))]
    rows = select(names, options.seed, layout=options.layout, type=options.type, epilogue=options.epilogue)
    forced = Config(**{field.name: getattr(options, field.name, None) for field in fields(Config)})
    setup, target = _describe_setup()
    bench = _Bench(options)
    bench.console.print("{gpu}, PyTorch {torch}, NVRTC {nvrtc}".format(**setup))
    results = bench.measure_rows(rows, forced if forced.given() else None, target)
    whole = bench.measure_whole_models()  # They go first, while this process holds the least GPU memory.
    models = bench.measure_layers() + whole
    figures = bench.measure_host()
    if not bench.is_usable:
        bench.console.print("Stopped: CUDA is unusable after that fault.", style="red")
    if options.json:
        settings = {
            "forced": forced.given(),
            "torch_compile": options.compile,
            "offload": options.offload,
            "seed": options.seed,
        }
        print(json.dumps(report.as_json(results, models, **setup, **settings, **figures), indent=1))
    return int(bench.has_failed or not bench.is_usable or any(x.error for x in (*results, *models)))


class _Bench:
    """Each method measures and prints one kind of row. Imports are late, as PyTorch may be missing."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.console = options, make_console(stderr=options.json)
        self.tuned = ops.tuning if options.tune else nullcontext
        self.is_usable = True  # After a fault CUDA is not, and the rest is skipped.
        self.has_failed = False  # In a part that has no row to hold its error.

    def measure_rows(self, rows: Sequence[Row], config: Config | None, target: Target) -> list[report.Result]:
        from falchion.cli.bench import measure

        console, with_compiled = self.console, self.options.compile
        results: list[report.Result] = []
        columns = [*Progress.get_default_columns()[:2], MofNCompleteColumn()]
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        ) as progress:
            task = progress.add_task("compiling", total=len(rows))
            measure.compile_ahead(measure.our_calls(rows, config))
            if with_compiled:
                progress.update(task, description="torch.compile")
                measure.compile_peers_ahead(rows)
            for _, suite in groupby(rows, lambda row: row.suite):
                first = len(results)
                for row in suite:
                    if self.is_usable:
                        progress.update(task, description=str(row), completed=len(results))
                        with self.tuned():
                            results.append(measure.measure(row, config, target, with_compiled))
                        self.is_usable = measure.release_memory()
                if results[first:]:
                    report.print_suite(console, results[first:])
        if not with_compiled and any(row.epilogue for row in rows):
            console.print("torch.compile was not among the peers; --compile adds it.")
        return results

    def measure_whole_models(self) -> list[report.ModelResult]:
        options, results = self.options, []
        wanted = select_models(options.what) if self.is_usable else {}
        for result in whole_models.measure(wanted, options.offload, options.profile, options.job_timeout):
            results.append(result)
            report.print_model(self.console, result)
        report.print_summaries(self.console, report.summarise_models(results))
        return results

    def measure_layers(self) -> list[report.ModelResult]:
        """The rows of `MODELS` and of `LAYERS`, which run in this process."""
        what = self.options.what
        names, layers = [name for name in MODELS if {name, "models"} & {*what}], select_layers(what)
        if not names and not layers:
            return []
        from falchion.cli.bench import measure, models  # Slow: it imports PyTorch's compiler.

        jobs = [partial(models.measure_model, name, offload=self.options.offload) for name in names]
        jobs += [partial(models.measure_layer, *layer) for layer in layers]
        results = []
        for job in jobs:
            if self.is_usable:
                with self.tuned():
                    results.append(job())
                report.print_model(self.console, results[-1])
                self.is_usable = measure.release_memory()
        report.print_summaries(self.console, report.summarise_models(results))
        return results

    def measure_host(self) -> dict[str, Any]:
        """The figures of each suite in `host.PARTS`, or None if it has none."""
        from falchion.cli.bench import host

        figures: dict[str, Any] = {name: {} for name in host.PARTS}
        for name, parts in host.PARTS.items():
            for part in parts if self.is_usable and name in self.options.what else ():
                try:
                    for line in part(figures[name]):
                        self.console.print(f"{name}: {line}", style="bold", soft_wrap=True)
                except (Error, RuntimeError) as error:  # It must not cost the other parts' figures.
                    self.console.print(
                        f"{name} {part.__name__}: FAILED: {error}", style="red", soft_wrap=True
                    )
                    self.has_failed = True
        return {name: measured or None for name, measured in figures.items()}


def _describe_setup() -> tuple[dict[str, str], Target]:
    try:
        name, target = driver.describe_gpu(0)
        nvrtc.require_usable(target)
    except DeviceError as error:
        raise DeviceError(f"bench needs a GPU, and none is usable. {error}") from error
    try:
        import torch
    except ImportError as error:
        raise DeviceError("bench compares with PyTorch, which is missing.\nFix: pip install torch") from error
    if not torch.cuda.is_available():
        raise DeviceError(
            f"bench compares with PyTorch, and PyTorch {torch.__version__} cannot use the GPU.\n"
            "Fix: install a build of it for a CUDA version that the driver supports."
        )
    driver.require_timing()
    version = ".".join(map(str, nvrtc.compiler().version))
    return {"gpu": name, "torch": str(torch.__version__), "nvrtc": version}, target
