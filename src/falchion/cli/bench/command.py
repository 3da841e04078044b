"""The options of `falchion bench`, and the order in which it works."""

import argparse
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from itertools import groupby
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from falchion import ops
from falchion.cli.bench import report
from falchion.cli.bench.workloads import LAYOUTS, MODELS, TYPES, select, suites
from falchion.cli.console import make_console
from falchion.core.config import FAMILIES, SCHEDULES, Config
from falchion.core.errors import DeviceError, Error
from falchion.core.target import Target
from falchion.devices.cuda import driver, nvrtc

_STOPPED = "Stopped: CUDA is unusable after that fault."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    known = suites()
    parser.add_argument(
        "what",
        nargs="*",
        default=["gemm"],
        metavar="SUITE|SHAPE",
        help=f"gemm (the default: every gemm.*), conv, {', '.join(known)}, models, {', '.join(MODELS)}, "
        "host, tuning, MxNxK or BxMxNxK",
    )
    parser.add_argument("--compile", action="store_true", help="add torch.compile to the fused peers (slow)")
    parser.add_argument("--tune", action="store_true", help="tune each row first, and keep its record")
    parser.add_argument("--json", action="store_true", help="write JSON to stdout, and the tables to stderr")
    rows = parser.add_argument_group("to describe a shape, or keep only some rows of a suite")
    rows.add_argument("--layout", choices=LAYOUTS, help="of A and B: r is row-major (for a shape: rc)")
    rows.add_argument("--type", choices=TYPES, help="(for a shape: bf16)")
    rows.add_argument("--epilogue", choices=list(dict.fromkeys(row.epilogue for row in known["fused"])))
    config = parser.add_argument_group("to force fields of the config")
    config.add_argument("--family", choices=FAMILIES)
    config.add_argument("--tile", type=sides, metavar="MxNxK")
    config.add_argument("--cluster", type=sides, metavar="MxN")
    config.add_argument("--schedule", choices=SCHEDULES)
    for name in ("--stages", "--split-k", "--band"):
        config.add_argument(name, type=int, metavar="N")
    for name in ("--stream-k", "--swap"):
        config.add_argument(name, action=argparse.BooleanOptionalAction)


def sides(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def run(options: argparse.Namespace) -> int:
    names = [name for name in options.what if name not in ("host", "tuning", "models", *MODELS)]
    rows = select(names, options.layout, options.type, options.epilogue)
    forced = Config(**{field.name: getattr(options, field.name, None) for field in fields(Config)})
    config = forced if forced.given() else None
    setup, target = _describe_setup()
    from falchion.cli.bench import host, measure, tuning

    console = make_console(stderr=options.json)
    console.print("{gpu}, PyTorch {torch}, NVRTC {nvrtc}".format(**setup))
    results: list[report.Result] = []
    usable = True
    columns = [*Progress.get_default_columns()[:2], MofNCompleteColumn()]
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("compiling", total=len(rows))
        measure.compile_ahead(rows, config, target)
        if options.compile:
            progress.update(task, description="torch.compile")
            measure.compile_peers_ahead(rows)
        for _, suite in groupby(rows, lambda row: row.suite):
            first = len(results)
            for row in suite:
                progress.update(task, description=str(row), completed=len(results))
                with ops.tuning() if options.tune else nullcontext():
                    results.append(measure.measure(row, config, target, options.compile))
                usable = measure.release_memory()
                if not usable:
                    break
            report.print_suite(console, results[first:])
            if not usable:
                console.print(_STOPPED, style="red")
                break
    if not options.compile and any(row.epilogue for row in rows):
        console.print("torch.compile was not among the peers; --compile adds it.")
    models: list[report.ModelResult] = []
    for name in MODELS:
        if usable and {name, "models"} & {*options.what}:
            from falchion.cli.bench.models import measure_model  # Slow: it imports PyTorch's compiler.

            with ops.tuning() if options.tune else nullcontext():
                models.append(measure_model(name))
            report.print_model(console, models[-1])
            usable = measure.release_memory()
            if not usable:
                console.print(_STOPPED, style="red")
    failures = [result.name for result in models if result.error]

    def attempt(name: str, measure_part: Callable[[], Any]) -> Any:
        """A part that fails must not cost the figures of the others."""
        try:
            return measure_part()
        except (Error, RuntimeError) as error:
            failures.append(name)
            console.print(f"{name}: FAILED: {error}", style="red", soft_wrap=True, markup=False)
            return None

    host_times = attempt("host", host.measure_host) if "host" in options.what and usable else None
    if host_times:
        host_times = host_times._replace(lists=attempt("host lists", host.measure_lists) or {})
        report.print_host(console, host_times)
    costs = attempt("tuning", tuning.measure_tuning) if "tuning" in options.what and usable else None
    if costs:
        report.print_tuning(console, costs)
    if options.json:
        setup_and_options = {**setup, "forced": forced.given(), "torch_compile": options.compile}
        print(json.dumps(report.as_json(setup_and_options, results, host_times, costs, models), indent=1))
    return int(not usable or bool(failures) or any(result.error for result in results))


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
    version = ".".join(map(str, nvrtc.compiler().version))
    return {"gpu": name, "torch": str(torch.__version__), "nvrtc": version}, target
