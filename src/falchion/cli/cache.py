"""`falchion cache`."""

import argparse
from collections.abc import Sequence

from falchion.core.errors import DeviceError
from falchion.devices import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")


def run(options: argparse.Namespace) -> int:
    if options.action == "show":
        print(describe())
        return 0
    print(f"Removed {_count(cache.clear())} from {cache.folder()}")
    if left := cache.entries():
        raise DeviceError(f"{_count(left)} remain: they are new, or you may not remove them")
    return 0


def describe() -> str:
    return f"{cache.folder()} holds {_count(cache.entries())} of at most {cache.MAX_BYTES // 2**20} MiB"


def _count(entries: Sequence[cache.Entry]) -> str:
    mebibytes = sum(entry.size for entry in entries) / 2**20
    return f"{len(entries)} {'binary' if len(entries) == 1 else 'binaries'} ({mebibytes:.1f} MiB)"
