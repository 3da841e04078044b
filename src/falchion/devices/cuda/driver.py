"""Starts CUDA, and turns its error codes into exceptions that say what to do."""

import ctypes
import functools
import os
import sys
from typing import Any

from falchion.core.target import Target
from falchion.devices.cuda import diagnosis

_PER_THREAD_STREAM = 2  # CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
_IMPORTED_IN = os.getpid()
_started_in: int | None = None


def start() -> Any:
    """The `cuda.bindings.driver` module, once CUDA is up in this process."""
    global _started_in
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise diagnosis.no_bindings(error) from error
    if _started_in is None:
        try:
            result = driver.cuInit(0)
        except RuntimeError as error:  # The bindings load libcuda on their first call.
            raise diagnosis.no_driver(error) from None
        check(result, "starting CUDA")
        if (version := _version_of(driver)) < diagnosis.OLDEST_CUDA:
            raise diagnosis.old_driver(version)
        _started_in = os.getpid()
    refuse_fork()
    return driver


def refuse_fork() -> None:
    if _started_in != os.getpid():
        raise diagnosis.failure(*diagnosis.FORKED)


@functools.cache
def entry(name: str, *parameters: Any) -> Any:
    """The driver's C function as CUDA 12.0 declares it, whatever the bindings' version."""
    # The bindings obey this variable, and stream 0 must mean the same here as there.
    flags = _PER_THREAD_STREAM if int(os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", 0)) else 0
    address, _ = check(start().cuGetProcAddress(name.encode(), 12000, flags), f"finding {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(int(address))


def require_timing() -> None:
    """cuda-bindings 13 times events with a function that came with CUDA 12.8."""
    if start().CUDA_VERSION >= 13000 and cuda_version() < (12, 8):
        raise diagnosis.bindings_newer_than_driver(cuda_version())


def check(result: tuple[Any, ...], doing: str) -> Any:
    """What a driver call returned after its status: None, one value, or a tuple of several.

    `doing` completes "while ...", as "loading a kernel" does.
    """
    status = result[0]
    if status:
        raise diagnosis.driver_error(int(status), getattr(status, "name", "CUDA error"), doing, _forked())
    values = result[1:]
    return values[0] if len(values) == 1 else values or None


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    return _version_of(start())


def _version_of(driver: Any) -> tuple[int, int]:
    version = check(driver.cuDriverGetVersion(), "reading the driver's version")
    return version // 1000, version % 1000 // 10


def gpu_count() -> int:
    return int(check(start().cuDeviceGetCount(), "counting the GPUs"))


def describe_gpu(ordinal: int) -> tuple[str, Target]:
    """A GPU's name and limits. No context is made."""
    cuda, doing = start(), f"querying GPU {ordinal}"
    if not 0 <= ordinal < gpu_count():
        raise diagnosis.no_such_gpu(ordinal, gpu_count())
    gpu = check(cuda.cuDeviceGet(ordinal), doing)

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(which, gpu), doing))

    name = check(cuda.cuDeviceGetName(256, gpu), doing).partition(b"\0")[0].decode(errors="replace")
    transfers_per_second = 2e3 * attribute("MEMORY_CLOCK_RATE")  # Clocks are in kHz; both edges carry data.
    return name, Target(
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        clock_hz=1e3 * attribute("CLOCK_RATE"),
        memory_bytes_per_second=transfers_per_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        name=name,
    )


def _forked() -> bool:
    # This module may be first imported in a worker, whose parent started CUDA through another library.
    torch = sys.modules.get("torch")
    return os.getpid() != _IMPORTED_IN or bool(torch and torch.cuda._is_in_bad_fork())
