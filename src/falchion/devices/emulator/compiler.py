"""Builds and loads the runtime and the kernels with the host's C++ compiler."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from falchion.codegen.headers import read_headers
from falchion.core.errors import CompileError, DeviceError
from falchion.devices.cache import cached_binary
from falchion.devices.edits import EMULATOR

_COMPILERS = ("c++", "g++", "clang++")
# Integers wrap and memory is reinterpreted freely, as on a GPU. No result may depend on the host's FMA.
_OPTIONS = (
    *("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-I."),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions"),
)
_RUNTIME_OPTIONS = (*_OPTIONS, "-O2", "-pthread", "-fno-semantic-interposition")
_KERNEL_OPTIONS = (
    *_OPTIONS,
    # NVRTC judges the kernels' C++; the host's compiler should accept whatever it does.
    *("-nostdinc", "-fpermissive", "-Wno-narrowing", "-w"),
    # A kernel takes longer to build than to run. The runtime brings it libc and libm.
    *("-Og", "-fno-asynchronous-unwind-tables", "-nodefaultlibs"),
)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str  # With the machine that it compiles for.


def find_compiler() -> Compiler:
    """The command in CXX, or else the first of the usual ones."""
    wanted = shlex.split(os.environ.get("CXX", ""))
    commands = [wanted] if wanted else [[name] for name in _COMPILERS]
    for name, *options in commands:
        if path := shutil.which(name):
            command = (os.path.abspath(path), *options)
            return Compiler(command, _run(command, "--version") + _run(command, "-dumpmachine"))
    missing = (
        f"CXX names {wanted[0]!r}, which was not found" if wanted else f"none of {_COMPILERS} is on PATH"
    )
    raise DeviceError(
        f"the emulator needs a C++17 compiler, but {missing}. Install g++ or clang++, or name one in CXX; "
        'device="cpu" needs no compiler'
    )


def load_runtime(compiler: Compiler) -> ctypes.CDLL:
    return _load(compiler, '#include "runtime/library.cpp"\n', _RUNTIME_OPTIONS, ctypes.RTLD_GLOBAL)


def load_kernels(compiler: Compiler, source: str, capability: int) -> ctypes.CDLL:
    """The runtime must be loaded already: the kernels' calls into it are bound now."""
    return _load(compiler, source, (*_KERNEL_OPTIONS, f"-DFL_ARCH={10 * capability}"), ctypes.RTLD_LOCAL)


def _load(compiler: Compiler, source: str, options: tuple[str, ...], mode: int) -> ctypes.CDLL:
    files = {"kernel.cpp": source, **read_headers(source, first=[EMULATOR])}
    return _load_files(compiler, tuple(files.items()), options, mode)


@functools.cache
def _load_files(
    compiler: Compiler, files: tuple[tuple[str, str], ...], options: tuple[str, ...], mode: int
) -> ctypes.CDLL:
    key = [
        "emulator",
        compiler.version,
        *compiler.command,
        *options,
        *(part for file in files for part in file),
    ]
    try:
        binary = cached_binary(key, lambda: _compile(compiler, dict(files), options))
        with tempfile.NamedTemporaryFile(prefix="falchion-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name, mode)
    except OSError as error:
        raise DeviceError(
            f"the emulator cannot build and load a kernel: {error}. TMPDIR must allow writing and executing"
        ) from error


def _compile(compiler: Compiler, files: dict[str, str], options: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="falchion-") as name:
        folder = Path(name).resolve()
        for header, text in files.items():
            path = (folder / header).resolve()
            if not path.is_relative_to(folder):
                raise CompileError(f'the header "{header}" must be named by its path within a kernel folder')
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        _run(compiler.command, *options, "kernel.cpp", "-o", "kernel.so", folder=folder)
        return (folder / "kernel.so").read_bytes()


def _run(command: tuple[str, ...], *arguments: str, folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            [*command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise DeviceError(f"the emulator cannot run the C++ compiler {command[0]}: {error}") from error
    if done.returncode:
        raise CompileError(f"the C++ compiler {command[0]} failed for the emulator:\n{done.stderr}")
    return done.stdout
