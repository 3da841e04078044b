"""Compiles kernel source to a cubin. It needs neither a GPU nor a driver."""

import functools
import itertools
import logging
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from falchion.codegen.headers import read_headers
from falchion.core.errors import CompileError
from falchion.core.stats import COUNTERS
from falchion.core.target import Target
from falchion.devices import cache
from falchion.devices.cuda import diagnosis, driver

_log = logging.getLogger("falchion")
_ahead: dict[tuple[str, Target], Future[bytes]] = {}  # The compiles that are under way.
# With these ptxas says that it serialised wgmma or ignored setmaxnreg: the kernel is right, but slow.
_SLOWDOWN = re.compile(r"^.*\bC75\d\d\b.*$", re.MULTILINE)
# Said of every kernel for the V100, whatever its source, and no option turns it off.
_OLD_GPU_NOTICE = re.compile(r"nvrtc: warning: Architectures prior to .* are deprecated.*\n?")
# What a cubin runs on. A cache entry's label is this, and then which compiler built it or "imported".
PLATFORM = r"(?P<arch>sm_[0-9]{2,3}a?)-cuda(?P<cuda>[0-9]{2})"


@dataclass(frozen=True)
class Compiler:
    api: Any  # The module cuda.bindings.nvrtc.
    version: tuple[int, int]
    capabilities: tuple[int, ...]
    path: str | None
    library_bytes: int  # Tells patch releases apart, which `version` does not.


@functools.cache
def compiler() -> Compiler:
    """The NVRTC that the bindings find: a wheel's, such as PyTorch installs, or a toolkit's."""
    try:
        from cuda import bindings, pathfinder
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise diagnosis.no_bindings(error) from error
    try:
        _, major, minor = nvrtc.nvrtcVersion()
        _, capabilities = nvrtc.nvrtcGetSupportedArchs()
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (RuntimeError, OSError) as error:
        raise diagnosis.no_nvrtc(int(bindings.__version__.split(".")[0]), error) from error
    size = os.path.getsize(path) if path and os.path.isfile(path) else 0
    return Compiler(nvrtc, (major, minor), tuple(capabilities), path, size)


def require_support(target: Target) -> None:
    """Raises DeviceError unless NVRTC compiles for `target`."""
    found = compiler()
    is_known = target.capability in found.capabilities and found.version >= diagnosis.OLDEST_CUDA
    if target.capability < diagnosis.OLDEST_CAPABILITY or not is_known:
        raise diagnosis.unsupported_gpu(target.capability, found.version, found.capabilities)


def require_usable(target: Target) -> None:
    """Raises DeviceError unless NVRTC compiles for `target`, and the driver will load the result."""
    require_support(target)
    nvrtc_major, driver_major = compiler().version[0], driver.cuda_version()[0]
    if nvrtc_major > driver_major:
        raise diagnosis.nvrtc_newer_than_driver(nvrtc_major, driver_major)


def compile_cubin(source: str, target: Target, must_store: bool = False) -> bytes:
    """From the cache, if this compiler has seen this very source and these very headers before."""
    headers, found = read_headers(source), compiler()
    label = f"{target.arch}-cuda{found.version[0]}-{found.version[1]}b{found.library_bytes}"
    key = _key(source, headers, target)
    return cache.cached_binary(key, lambda: build(source, headers, target)[0], label, must_store)


def imported_label(arch: str, cuda_major: int) -> str:
    return f"{arch}-cuda{cuda_major}-imported"


def _loadable_imports(target: Target) -> list[str]:
    majors = range(driver.cuda_version()[0], min(diagnosis.OLDEST_DRIVER) - 1, -1)
    return [imported_label(target.arch, major) for major in majors]


def has_imports(target: Target) -> bool:
    """Whether there may be no need for NVRTC."""
    return any(any(cache.folder().glob(f"*.{label}.falchion")) for label in _loadable_imports(target))


def compile_ahead(source: str, target: Target) -> None:
    """Fills the cache in the background. A failure is met again, and raised, when the kernel is loaded."""
    if (source, target) not in _ahead:
        _ahead[source, target] = future = _compilers().submit(_loadable_cubin, source, target)
        future.add_done_callback(lambda _: _ahead.pop((source, target), None))


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "falchion-nvrtc")


def loadable_cubin(source: str, target: Target) -> bytes:
    """One that was imported for this very source and these very headers, or else `compile_cubin`'s."""
    if future := _ahead.get((source, target)):
        wait([future])
    return _loadable_cubin(source, target)


def _loadable_cubin(source: str, target: Target) -> bytes:
    key_digest = cache.digest(_key(source, read_headers(source), target))
    for label in _loadable_imports(target):
        if cubin := cache.read(cache.entry_path(key_digest, label)):
            COUNTERS.cache_hits += 1
            return cubin
    require_usable(target)
    return compile_cubin(source, target)


def _key(source: str, headers: Mapping[str, str], target: Target) -> list[str]:
    return [" ".join(_options(target)), source, *itertools.chain(*sorted(headers.items()))]


def build(source: str, headers: Mapping[str, str], target: Target) -> tuple[bytes, str]:
    """The cubin and the log, which has ptxas's count of registers and spills. Never cached."""
    require_support(target)
    api, started = compiler().api, time.perf_counter()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = _check(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), texts, names))
    try:
        options = [option.encode() for option in _options(target)]
        if compiler().version >= (12, 9):
            # NVRTC would start CUDA to reach a cache of its own, which bars a later fork and keeps no log.
            options.append(b"--no-cache")
        (status,) = api.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program)
        text = _OLD_GPU_NOTICE.sub("", log.rstrip(b"\0").decode(errors="replace"))
        if status:
            raise CompileError(f"NVRTC could not compile a kernel for {target.arch} ({status.name}):\n{text}")
        cubin = _fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program)
    finally:
        api.nvrtcDestroyProgram(program)
    _log.debug("compiled a kernel for %s in %.2f s\n%s", target.arch, time.perf_counter() - started, text)
    if slowdowns := _SLOWDOWN.findall(text):
        _log.warning("A kernel will run slower than it should:\n%s", "\n".join(slowdowns))
    return cubin, text


def _options(target: Target) -> list[str]:
    return [
        f"--gpu-architecture={target.arch}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--generate-line-info",
        "--ptxas-options=-v",
    ]


def _fetch(measure: Any, fill: Any, program: Any) -> bytes:
    # Never a bytes object: those of length 1 are shared by the whole interpreter.
    buffer = bytearray(_check(measure(program)))
    _check(fill(program, buffer))
    return bytes(buffer)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
