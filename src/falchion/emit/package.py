"""The files of an exported package. The only user text in their code is the checked name."""

import keyword
import os
import re
import sys
from pathlib import Path
from typing import Any

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.files import LEFTOVER, write_atomically
from falchion.core.version import __version__
from falchion.emit.format import FORMAT

_MARK = "# Written by falchion.emit.pytorch, which replaces this file while this line is here.\n"
_MODULE = (
    _MARK
    + '''"""An operation exported from Falchion: call `run`."""

from importlib.resources import files

from falchion.emit import load

__all__ = ["run"]

run = load(files(__package__).joinpath("operation.json").read_text("utf-8"))
'''
)
_PROJECT = (
    _MARK
    + """[build-system]
requires = ["setuptools>=61"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "1"
dependencies = ["falchion>={release}"]

[tool.setuptools]
packages = ["{name}"]

[tool.setuptools.package-data]
{name} = ["operation.json"]
"""
)
# A package of such a name would shadow one of its dependencies, or collide with pip's build folder.
_TAKEN = {"build", "cuda", "falchion", "ml_dtypes", "numpy", "pip", "platformdirs", "setuptools", "torch"}


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](\w{0,98}[A-Za-z0-9])?", name, re.ASCII):
        raise ArgumentError(
            f"name is {name!r}; expected ASCII letters, digits and inner underscores, starting with a letter"
        )
    if keyword.iskeyword(name) or name in sys.stdlib_module_names or name.lower() in _TAKEN:
        raise ArgumentError(f"name is {name!r}, which is taken; expected a name of the package's own")


def write(sourcedir: Any, name: str, text: str) -> None:
    if not isinstance(sourcedir, str | os.PathLike):
        raise ArgumentTypeError(f"sourcedir is {sourcedir!r}; expected a folder's path")
    root = Path(sourcedir)
    files = {
        root / name / "__init__.py": _MODULE,
        root / "pyproject.toml": _PROJECT.format(name=name, release=__version__),
        root / name / "operation.json": text,  # Last, so that after a failure the package computes as before.
    }
    try:
        # pip would run a setup.py, and a folder with no mark in it is somebody's package.
        for path in (*files, root / "setup.py", root / "setup.cfg"):
            if os.path.lexists(path) and not _is_ours(path):
                raise _in_the_way(path)
        if (root / name).exists() and not (root / name / "__init__.py").exists():
            for path in (root / name).iterdir():
                if not re.fullmatch(f"__init__.py{LEFTOVER}", path.name):
                    raise _in_the_way(path)
        (root / name).mkdir(parents=True, exist_ok=True)
        for path, contents in files.items():
            write_atomically(path, contents.encode())
    except OSError as error:
        raise ArgumentError(
            f"sourcedir is {str(root)!r}, where no package can be written: {error}"
        ) from error


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(200).startswith((_MARK, f'{{\n "format": "{FORMAT}"'))


def _in_the_way(path: Path) -> ArgumentError:
    return ArgumentError(
        f"{path} was not written by emit.pytorch, and is left alone; "
        "expected a sourcedir that is new, empty, or an earlier export's"
    )
