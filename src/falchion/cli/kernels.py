"""`falchion kernels`."""

import argparse
import os
import shlex
from pathlib import Path

from falchion.codegen.edits import RECORD, record_text, survey
from falchion.codegen.headers import PACKAGED, packaged_headers
from falchion.core.errors import ArgumentError
from falchion.core.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser(
        "show", help="say where the headers are, which are edited, and which are misplaced or old"
    )
    actions.add_parser("copy", help="copy the headers into a folder").add_argument("folder", type=Path)


def run(options: argparse.Namespace) -> int:
    if options.action != "copy":
        print(f"The packaged headers are in {PACKAGED}")
        edits, warnings = survey()
        for line in [*(f"Edited: {path}" for path in edits), *(f"Warning: {x}" for x in warnings)]:
            print(line)
        return 0
    folder, names = Path(os.path.expanduser(options.folder)).resolve(), packaged_headers()
    try:
        contents = {folder / name: (PACKAGED / name).read_bytes() for name in names}
        # A file that is the same already is no obstacle, so that an interrupted copy can be repeated.
        if edited := [path for path, data in contents.items() if path.exists() and path.read_bytes() != data]:
            raise ArgumentError(f"{edited[0]} exists and may hold edits; expected a folder without headers")
        for path, data in (contents | {folder / RECORD: record_text().encode()}).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
    except OSError as error:
        raise ArgumentError(f"cannot copy the headers to {folder}: {error}") from error
    print(f"Copied {len(names)} headers. Keep {RECORD} and those that you edit. To use them:")
    print(f"export FALCHION_KERNEL_PATH={shlex.quote(str(folder))}")
    return 0
