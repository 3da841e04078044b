"""Runs programs for the CUTLASS Python interface unchanged, by providing its module names."""

import sys
from pathlib import Path

from falchion.compat import modules

__all__ = ["install"]


def install() -> None:
    """Makes `cutlass`, `cutlass_cppgen` and `cutlass_library` Falchion's, in this process and its workers.

    Call it before anything imports them. Calling it again changes nothing.
    """
    modules.register()
    # A worker that multiprocessing spawns inherits sys.path but not sys.modules.
    folder = str(Path(__file__).parent / "names")
    if folder not in sys.path:
        sys.path.insert(0, folder)
