"""The options of `falchion bench`, and the order in which it works."""

import argparse
import json
from contextlib import nullcontext
from dataclasses import fields
from itertools import groupby
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from falchion import ops
from falchion.cli.bench import report, whole_models
from falchion.cli.bench.workloads import MODELS, choices, select, select_layers, select_models, suites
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
    config = forced if forced.given() else None
    setup, target = _describe_setup()
    from falchion.cli.bench import host, measure

    console = make_console(stderr=options.json)
    console.print("{gpu}, PyTorch {torch}, NVRTC {nvrtc}".format(**setup))
    results: list[report.Result] = []
    models: list[report.ModelResult] = []
    figures: dict[str, Any] = {name: {} for name in host.PARTS}
    usable, failed = True, False  # After a fault CUDA is unusable, and the rest is skipped.
    tuned = ops.tuning if options.tune else nullcontext
    columns = [*Progress.get_default_columns()[:2], MofNCompleteColumn()]
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("compiling", total=len(rows))
        measure.compile_ahead(measure.our_calls(rows, config))
        if options.compile:
            progress.update(task, description="torch.compile")
            measure.compile_peers_ahead(rows)
        for _, suite in groupby(rows, lambda row: row.suite):
            first = len(results)
            for row in suite:
                if usable:
                    progress.update(task, description=str(row), completed=len(results))
                    with tuned():
                        results.append(measure.measure(row, config, target, options.compile))
                    usable = measure.release_memory()
            if results[first:]:
                report.print_suite(console, results[first:])
    if not options.compile and any(row.epilogue for row in rows):
        console.print("torch.compile was not among the peers; --compile adds it.")
    whole: list[report.ModelResult] = []  # They go first, while this process holds the least GPU memory.
    wanted = select_models(options.what) if usable else {}
    for result in whole_models.measure(wanted, options.offload, options.profile, options.job_timeout):
        whole.append(result)
        report.print_model(console, result)
    report.print_summaries(console, report.summarise_models(whole))
    for name in MODELS:
        if usable and {name, "models"} & {*options.what}:
            from falchion.cli.bench.models import measure_model  # Slow: it imports PyTorch's compiler.

            with tuned():
                models.append(measure_model(name, offload=options.offload))
            report.print_model(console, models[-1])
            usable = measure.release_memory()
    for layer in select_layers(options.what):
        if usable:
            from falchion.cli.bench.models import measure_layer

            with tuned():
                models.append(measure_layer(*layer))
            report.print_model(console, models[-1])
            usable = measure.release_memory()
    report.print_summaries(console, report.summarise_models(models))
    models += whole
    for name, parts in host.PARTS.items():
        for part in parts if usable and name in options.what else ():
            try:
                for line in part(figures[name]):
                    console.print(f"{name}: {line}", style="bold", soft_wrap=True)
            except (Error, RuntimeError) as error:  # It must not cost the other parts' figures.
                console.print(f"{name} {part.__name__}: FAILED: {error}", style="red", soft_wrap=True)
                failed = True
    if not usable:
        console.print("Stopped: CUDA is unusable after that fault.", style="red")
    if options.json:
        more = {
            **setup,
            "forced": forced.given(),
            "torch_compile": options.compile,
            "offload": options.offload,
            "seed": options.seed,
        }
        more |= {name: measured or None for name, measured in figures.items()}
        print(json.dumps(report.as_json(results, models, **more), indent=1))
    return int(failed or not usable or any(result.error for result in (*results, *models)))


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
