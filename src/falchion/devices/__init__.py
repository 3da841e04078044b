"""Where a problem runs: cuda, the emulator or the cpu, each imported when it is first asked for."""

import functools
import logging
import os
import re

from falchion.core.errors import ArgumentError, DeviceError
from falchion.core.target import Target
from falchion.devices import edits
from falchion.devices.base import Device

_NAME = re.compile(r"cpu|cuda(?::([0-9]{1,4}))?|emulator(?::sm([0-9]{2,3}))?")


def parse_name(name: object, argument: str = "device") -> tuple[str, int | None]:
    """The family, and the GPU's ordinal or the emulated capability if the name has one."""
    match = _NAME.fullmatch(str(name))  # A torch.device prints as its name.
    if not match:
        raise ArgumentError(
            f'{argument} is {name!r}; expected "cuda", "cuda:N", "cpu", "emulator" or "emulator:smNN"'
        )
    number = match[1] or match[2]
    return match[0].partition(":")[0], None if number is None else int(number)


def get_device(name: str) -> Device:
    """The device that the `device` keyword would name. Raises DeviceError if it is unusable."""
    return _open(*_with_number(name))


def get_target(name: str) -> Target | None:
    """The device's `target`. An emulator's is known even where there is no compiler to run it."""
    family, number = _with_number(name)
    if family != "emulator":
        return _open(family, number).target
    from falchion.devices.emulator.device import emulated_target

    return emulated_target(number)


@functools.lru_cache(maxsize=64)
def _with_number(name: str) -> tuple[str, int]:
    family, number = parse_name(name)
    default = 90 if family == "emulator" else 0
    return family, default if number is None else number


@functools.cache
def _open(family: str, number: int) -> Device:
    if family == "cuda":
        from falchion.devices.cuda.device import CudaDevice

        return CudaDevice(number)
    if family == "emulator":
        from falchion.devices.emulator import EmulatorDevice

        return EmulatorDevice(number)
    from falchion.devices.cpu import CpuDevice

    return CpuDevice()


@functools.cache
def default_gpu() -> int:
    number = os.environ.get("CUTLASS_CUDA_DEVICE_ID") or "0"
    if not _NAME.fullmatch(f"cuda:{number}"):
        raise ArgumentError(f"CUTLASS_CUDA_DEVICE_ID is {number!r}; expected a GPU's number")
    return int(number)


@functools.cache
def default_device_name() -> str:
    """Where host arrays run if nothing says otherwise."""
    try:
        return get_device(f"cuda:{default_gpu()}").name
    except DeviceError as error:
        logging.getLogger("falchion").warning("Falchion is running on the CPU. %s", error)
        return "cpu"


def host_device_name() -> str:
    """Where a framework's host arrays run. They are never copied to a GPU."""
    named = os.environ.get("FALCHION_DEVICE", "")
    return named if named.startswith("emulator") else "cpu"


def forget_devices() -> None:
    """Drops the devices, and with them the loaded kernels and what was read of the headers."""
    _open.cache_clear()
    edits.forget()
