"""`falchion tune`."""

import argparse

from falchion import devices, ops
from falchion.cli import workload
from falchion.core.errors import ArgumentError
from falchion.ops.tuning import DEFAULT_BUDGET
from falchion.tuner.records import MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument("--mode", type=str.lower, choices=MODES, default="budget", help="(budget)")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET, help="seconds per size (%(default)s)")
    parser.add_argument("--again", action="store_true", help="measure even what has a record")
    parser.add_argument("--device", type=str.lower, default="cuda", help="cuda, cuda:N or emulator (cuda)")


def run(options: argparse.Namespace) -> int:
    jobs = workload.read_jobs(options)
    if devices.get_target(options.device) is None:
        raise ArgumentError(f"--device is {options.device!r}; expected one that runs kernels")
    how = {name: getattr(options, name) for name in ("mode", "budget", "again", "device")}
    for job in jobs:
        result = ops.tune(job.function, *job.operands, **job.keywords, vary=job.vary, **how)
        print(result, end="\n\n", flush=True)
    return 0
