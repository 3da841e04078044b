"""`falchion kernels`."""

import argparse
import shlex
import shutil
from pathlib import Path

from falchion.codegen.headers import PACKAGED, edited_headers, packaged_headers
from falchion.core.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("show", help="say where the headers are, and which are replaced")
    actions.add_parser("copy", help="copy the headers into a folder").add_argument("folder", type=Path)


def run(options: argparse.Namespace) -> int:
    if options.action != "copy":
        print(f"The packaged headers are in {PACKAGED}")
        for path in edited_headers():
            print(f"Edited: {path}")
        return 0
    folder, names = options.folder.resolve(), packaged_headers()
    try:
        if existing := [folder / name for name in names if (folder / name).exists()]:
            raise ArgumentError(f"{existing[0]} exists and may hold edits; expected a folder without headers")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(PACKAGED / name, folder / name)
    except OSError as error:
        raise ArgumentError(f"cannot copy the headers to {folder}: {error}") from error
    print(f"Copied {len(names)} headers. Keep those that you edit, and to use them:")
    print(f"export FALCHION_KERNEL_PATH={shlex.quote(str(folder))}")
    return 0
