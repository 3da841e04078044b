"""Exports a plan as a Python package whose `run` takes tensors and returns the result."""

import os
from types import ModuleType
from typing import Any

from falchion.emit import package
from falchion.emit.exported import load
from falchion.emit.writing import describe

__all__ = ["load", "pytorch"]


def pytorch(
    op: Any, name: str, cc: int, jit: bool = False, sourcedir: str | os.PathLike[str] = ""
) -> ModuleType | None:
    """Writes a package called `name` into `sourcedir`, for pip to install. `op` is `plan.construct()`.

    `cc` is the compute capability that the plan's options are checked against. With `jit=True` the module is
    returned, and the package is written only if `sourcedir` is given.
    """
    package.check_name(name)
    text = describe(op, cc)
    run = load(text)  # Nothing is written that cannot be read.
    if not jit or sourcedir != "":
        package.write(sourcedir, name, text)
    if not jit:
        return None
    module = ModuleType(name)
    vars(module)["run"] = run
    return module
