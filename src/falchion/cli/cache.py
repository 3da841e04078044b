"""`falchion cache`."""

import argparse
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from falchion import codegen, tuner
from falchion.cli import workload
from falchion.core.errors import ArgumentError, DeviceError
from falchion.core.target import TYPICAL
from falchion.devices import cache
from falchion.devices.cuda import driver, nvrtc
from falchion.lowering import lower
from falchion.tuner import bundle, records, verdicts
from falchion.tuner.trials import cores

# Cards of one architecture differ in size and clock, so the runners-up are built too.
BUILT_CONFIGS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("show", help="say where the cache is and what it holds (the default)")
    clear = actions.add_parser("clear", help="remove the binaries")
    clear.add_argument("--records", action="store_true", help="remove the tuning records too")
    export = actions.add_parser("export", help="write the records and binaries to a file")
    export.add_argument("file", type=Path)
    actions.add_parser("import", help="add those of an exported file").add_argument("file", type=Path)
    build = actions.add_parser("build", help="compile for an architecture; needs no GPU")
    build.add_argument("arch", help="such as sm_90")
    workload.add_arguments(build)
    build.add_argument("--configs", type=int, default=BUILT_CONFIGS, help="how many per size (%(default)s)")


def run(options: argparse.Namespace) -> int:
    actions = {"clear": _clear, "export": _export, "import": _import, "build": _build}
    try:
        print(actions[options.action](options) if options.action in actions else describe())
    except OSError as error:
        raise DeviceError(f"cannot {options.action}: {error}") from error
    return 0


def describe() -> str:
    held = f"{_count(cache.entries())} of at most {cache.MAX_BYTES // 2**20} MiB"
    return f"{cache.folder()} holds {held}, and {_plural(len(records.paths()), 'record')}"


def _clear(options: argparse.Namespace) -> str:
    removed = _count(cache.clear())
    if options.records:
        paths = records.paths() + verdicts.paths()
        for path in paths:
            path.unlink(missing_ok=True)
        removed += f" and {_plural(len(paths), 'record')}"
    if left := cache.entries():
        raise DeviceError(f"{_count(left)} remain: they are new, or you may not remove them")
    return f"Removed {removed} from {cache.folder()}"


def _export(options: argparse.Namespace) -> str:
    return f"Exported {_contents(bundle.export_to(options.file))} to {options.file}"


def _import(options: argparse.Namespace) -> str:
    names = bundle.import_from(options.file)
    lines = [f"Imported {_contents(names)} into {cache.folder()}"]
    with suppress(DeviceError):  # An image may be built where there is no GPU.
        here, newest = driver.describe_gpu(0)[1].arch, driver.cuda_version()[0]
        lines += [
            f"Those for {arch} and CUDA {major} will not be used on this {here} with CUDA {newest}"
            for arch, major in sorted(bundle.platforms(names))
            if arch != here or major > newest
        ]
    return "\n".join(lines)


def _build(options: argparse.Namespace) -> str:
    named = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})a?", options.arch.lower().replace(".", ""))
    if not named or int(named[1]) not in TYPICAL:
        known = ", ".join(f"sm_{capability}" for capability in TYPICAL)
        raise ArgumentError(f"the architecture is {options.arch!r}; expected one of {known}")
    if options.configs < 1:
        raise ArgumentError(f"--configs is {options.configs}; expected at least 1")
    target = TYPICAL[int(named[1])]
    sources = {
        launch.source
        for job in workload.read_jobs(options)
        for lowered in (lower(problem, target) for problem in job.problems())
        for config in tuner.candidates(lowered)[: options.configs]
        for launch in codegen.generate(lowered, config).launches
    }
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda source: nvrtc.compile_cubin(source, target, must_store=True), sources))
    return f"Built {_plural(len(sources), 'binary')} for {target.arch} in {cache.folder()}"


def _contents(names: Sequence[str]) -> str:
    count = sum(name.startswith("records/") for name in names)
    built_for = ", ".join(f"{arch} and CUDA {major}" for arch, major in sorted(bundle.platforms(names)))
    binaries = _plural(len(names) - count, "binary") + (f" (for {built_for})" if built_for else "")
    return f"{_plural(count, 'record')} and {binaries}"


def _count(entries: Sequence[cache.Entry]) -> str:
    mebibytes = sum(entry.size for entry in entries) / 2**20
    return f"{_plural(len(entries), 'binary')} ({mebibytes:.1f} MiB)"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s".replace("ys", "ies")
