"""The `falchion` command."""

import argparse
from collections.abc import Sequence

from falchion.cli import cache, demo, doctor, kernels, tune
from falchion.cli.bench import command as bench_command
from falchion.cli.console import make_console
from falchion.core.errors import ArgumentError, ArgumentTypeError, Error
from falchion.core.version import __version__

_COMMANDS = {
    "demo": (demo, "multiply two matrices, check the result, and say where it ran"),
    "doctor": (doctor, "check the driver, the GPUs, the compiler and the cache, and say how to fix them"),
    "bench": (bench_command, "measure speed beside PyTorch"),
    "kernels": (kernels, "copy the kernels' source out, to edit it"),
    "tune": (tune, "measure configs for shapes, and record the best"),
    "cache": (cache, "show, clear, export, import or build the compiled kernels and tuning records"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if something failed, or 2 if the arguments are wrong."""
    parser = argparse.ArgumentParser(prog="falchion", description="Fast, fused GEMMs on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"falchion {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command][0].run(options))
    except Error as error:
        make_console(stderr=True).print(f"falchion: {error}", style="red", soft_wrap=True)
        return 2 if isinstance(error, ArgumentError | ArgumentTypeError) else 1
    except KeyboardInterrupt:
        return 130
