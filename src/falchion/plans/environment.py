"""The CUTLASS Python interface's global names: device, logging, paths and the memory pool."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from falchion import devices
from falchion.codegen.headers import PACKAGED, user_folders
from falchion.core.errors import ArgumentError, DeviceError
from falchion.devices.cuda.context import LEGACY_STREAM, get_context
from falchion.devices.cuda.driver import check
from falchion.devices.cuda.memory import get_pool

# A plan's `cc` on the CPU, unless one is given.
DEFAULT_CAPABILITY = 90

logger = logging.getLogger("falchion")
source_path = CUTLASS_PATH = str((*user_folders(), PACKAGED)[0])
# Programs delete this file to force a rebuild. It is never created, as no kernel can be stale.
CACHE_FILE = "compiled_cache.db"
use_rmm = False  # Only `set_allocator` brings RMM in.


def set_log_level(level: int | str) -> None:
    """Sets only the `falchion` logger's level. If logging is not configured, messages go to stderr."""
    try:
        logger.setLevel(level)
    except (TypeError, ValueError):
        raise ArgumentError(f"level is {level!r}; expected one of logging's, such as logging.INFO") from None
    if logger.level < logging.WARNING and not logger.hasHandlers():  # The default handler would drop them.
        logger.addHandler(logging.StreamHandler())


def plan_device(gpu: int | None = None) -> str | None:
    """Where a plan's kernels run if its arrays are on `gpu`, or on the host. None is the CPU."""
    if name := os.environ.get("FALCHION_DEVICE"):
        return None if devices.parse_name(name, "FALCHION_DEVICE")[0] == "cpu" else name
    try:
        return devices.get_device(f"cuda:{devices.default_gpu() if gpu is None else max(gpu, 0)}").name
    except DeviceError:
        return None


def _gpu() -> int | None:
    family, number = devices.parse_name(plan_device() or "cpu")
    return (number or 0) if family == "cuda" else None


def device_id() -> int:
    """The GPU that host arrays are sent to; 0 where they run on none."""
    return _gpu() or 0


def device_cc(device: int = -1) -> int:
    """A GPU's compute capability, such as 90. -1 is `device_id()`. Without a GPU it is a plan's `cc`."""
    if type(device) is not int or device < -1:
        raise ArgumentError(f"device is {device!r}; expected a GPU's number, or -1")
    name = f"cuda:{device}" if device >= 0 and _gpu() is not None else plan_device()
    target = devices.get_target(name) if name else None
    return target.capability if target else DEFAULT_CAPABILITY


def initialize_cuda_context() -> None:
    """Makes `device_id()` this thread's GPU, for a program that calls the driver. Plans do not need it."""
    if (gpu := _gpu()) is not None:
        context = get_context(gpu)
        check(context.cuda.cuCtxSetCurrent(context.handle), "switching contexts")


def cuda_install_path() -> str:
    """CUDA_INSTALL_PATH, else the toolkit of the nvcc on the PATH, else the folder that NVRTC came in."""
    if chosen := os.environ.get("CUDA_INSTALL_PATH"):
        return chosen
    from falchion.devices.cuda.nvrtc import compiler

    found = shutil.which("nvcc") or compiler().path
    if not found:
        raise DeviceError("no CUDA installation was found; expected CUDA_INSTALL_PATH to name one")
    return str(Path(found).resolve().parent.parent)


def nvcc_version() -> str:
    """NVRTC's, such as "12.9", since that is what compiles the kernels."""
    from falchion.devices.cuda.nvrtc import compiler

    return "{}.{}".format(*compiler().version)


class MemoryPool:
    """Falchion's own pool on `device_id()`. It exists from its first use."""

    def pool_size(self) -> int:
        """The bytes that it holds, in use or not."""
        return 0 if (gpu := _gpu()) is None else get_pool(gpu).reserved_bytes()


memory_pool = MemoryPool()


def get_memory_pool() -> MemoryPool:
    return memory_pool


def create_memory_pool(init_pool_size: int = 0, max_pool_size: int = 2**34) -> MemoryPool:
    """Grows the pool to `init_pool_size` bytes, and lets it keep up to `max_pool_size` between calls."""
    sizes: tuple[Any, ...] = init_pool_size, max_pool_size
    if not all(type(size) is int for size in sizes) or not 0 <= init_pool_size <= max_pool_size < 2**64:
        raise ArgumentError(f"the pool's sizes are {sizes}; expected counts of bytes, the smaller first")
    if (gpu := _gpu()) is not None:
        pool = get_pool(gpu)
        pool.retain(max_pool_size)
        if init_pool_size:
            pool.free(pool.allocate(init_pool_size, LEGACY_STREAM))
    return memory_pool
