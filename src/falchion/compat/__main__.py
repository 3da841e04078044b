"""`python -m falchion.compat`: runs a script or a module as `python` would, after `install`."""

import importlib.util
import os
import runpy
import sys

from falchion.compat import install

USAGE = """\
usage: python -m falchion.compat SCRIPT [args]
       python -m falchion.compat -m MODULE [args]

Runs a program for the CUTLASS Python interface on Falchion."""


def main(arguments: list[str]) -> int:
    """Everything after the program's name is the program's, so there is nothing for argparse to do."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    as_module = arguments[:1] == ["-m"]
    arguments = arguments[as_module:]
    if not arguments or arguments[0].startswith("-"):
        print(USAGE, file=sys.stderr)
        return 2
    program = arguments[0]
    if not (importlib.util.find_spec(program.partition(".")[0]) if as_module else os.path.exists(program)):
        print(f"falchion.compat: cannot find {program!r}", file=sys.stderr)
        return 2
    sys.argv = arguments
    if as_module:
        install()
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return 0
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(program))  # `-m` put the working directory there.
    install()
    runpy.run_path(program, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
