"""The cause and the fix for each way that CUDA fails. Exceptions and `falchion doctor` show the same text."""

import os
import textwrap
from collections.abc import Sequence

from falchion.core.errors import DeviceError, KernelError

# The oldest driver that runs what each major version of CUDA compiles.
OLDEST_DRIVER = {12: 530, 13: 580}
OLDEST_CUDA = (12, 1)  # The first to launch kernels with over 4 KiB of parameters.
OLDEST_CAPABILITY = 70
# After one of these the context is dead until the process exits.
KERNEL_FAULTS = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})


def failure(cause: str, fix: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
    return kind(f"{cause}\nFix: {fix}")


def _install(major: int) -> str:
    """The packages of the extra for that version of CUDA."""
    if major > 12:
        return f'run pip install --upgrade "cuda-bindings=={major}.*" "nvidia-cuda-nvrtc=={major}.*"'
    # The bindings load the newest NVRTC among the installed packages, whatever their own version.
    return 'run pip install "cuda-bindings==12.*" nvidia-cuda-nvrtc-cu12 && pip uninstall nvidia-cuda-nvrtc'


def no_bindings(error: Exception) -> DeviceError:
    return failure(
        f"NVIDIA's Python bindings cannot be imported ({error}).",
        f"with driver {OLDEST_DRIVER[13]} or later, {_install(13)}; with an older one, {_install(12)}",
    )


def no_driver(error: Exception) -> DeviceError:
    return failure(
        f"No NVIDIA driver was found ({str(error).rstrip('.')}).",
        f"install NVIDIA's driver, {OLDEST_DRIVER[12]} or later, and check that nvidia-smi lists the GPU. "
        "Start a container with --gpus all.",
    )


def old_driver(cuda: tuple[int, int]) -> DeviceError:
    return failure(
        f"The driver supports CUDA {cuda[0]}.{cuda[1]} only.",
        f"install NVIDIA's driver {OLDEST_DRIVER[12]} or later.",
    )


def no_nvrtc(bindings_major: int, error: Exception) -> DeviceError:
    reason = textwrap.shorten(str(error).partition("\n")[0], 120)
    return failure(f"NVRTC, the kernel compiler, cannot be loaded ({reason}).", _install(bindings_major))


def nvrtc_newer_than_driver(nvrtc_major: int, driver_major: int) -> DeviceError:
    needed = f"to {OLDEST_DRIVER[nvrtc_major]} or later" if nvrtc_major in OLDEST_DRIVER else "to match"
    return failure(
        f"NVRTC {nvrtc_major} is too new for the driver, which supports CUDA {driver_major}.",
        f"update the driver {needed}; or {_install(driver_major)}",
    )


def bindings_newer_than_driver(cuda: tuple[int, int]) -> DeviceError:
    return failure(
        f"cuda-bindings 13 cannot time kernels, as tuning must, on a driver for CUDA {cuda[0]}.{cuda[1]}.",
        f"update the driver to 570 or later; or install Falchion's cu12 extra: {_install(12)}",
    )


def unsupported_gpu(capability: int, version: tuple[int, int], supported: Sequence[int]) -> DeviceError:
    nvrtc, gpu = f"NVRTC {version[0]}.{version[1]}", f"compute capability {capability / 10}"
    if capability < OLDEST_CAPABILITY:
        return failure(
            f"A GPU of {gpu} is too old: Falchion needs {OLDEST_CAPABILITY / 10} or later.",
            'use a V100 or a newer GPU, or pass device="cpu".',
        )
    if version < OLDEST_CUDA:
        return failure(f"{nvrtc} is too old.", "run pip install --upgrade nvidia-cuda-nvrtc-cu12")
    if capability < min(supported):
        return failure(f"{nvrtc} is too new for a GPU of {gpu}.", _install(12))
    return failure(f"{nvrtc} is too old for a GPU of {gpu}.", _install(max(version[0], 13)))


def no_such_gpu(ordinal: int, count: int) -> DeviceError:
    return failure(
        f"There is no GPU {ordinal}: this process sees {count}{_visible_devices()}.",
        f'use a device from "cuda:0" to "cuda:{count - 1}".',
    )


# Each of these is a cause and its fix.
FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child.",
    'start processes with spawn, as in multiprocessing.get_context("spawn"), or fork before the first use '
    "of the GPU.",
)
_FAULT = (
    "A kernel faulted, and CUDA stays unusable until this process exits. Faults are reported late, so it may "
    "have been any earlier kernel, of any library.",
    "restart with CUDA_LAUNCH_BLOCKING=1 to find the call. Then run that under compute-sanitizer or with "
    'device="emulator", which name the access.',
)
_NEWER_DRIVER = (
    "The driver is too old for the compiler or the bindings.",
    f"update the driver (CUDA 13 needs {OLDEST_DRIVER[13]} or later); or {_install(12)}",
)
_MISMATCH = (
    "The driver's kernel module and its libcuda are of different versions.",
    "reboot if the driver was just updated. Otherwise take any cuda/compat folder or other copy of libcuda "
    "off LD_LIBRARY_PATH.",
)
_WRONG_BINARY = (
    "The driver cannot load the compiled kernel on this GPU.",
    "run `falchion doctor`, which checks that NVRTC suits the driver and the GPU.",
)
_CAPTURE = (
    "A CUDA graph is being captured, and this or an earlier operation is not allowed during capture.",
    "inside a capture use only arrays that are on the GPU, on the capturing stream, and do not synchronise.",
)
_BY_CODE = {
    2: (
        "The GPU is out of memory.",
        "free some arrays, or release a framework's pool, as torch.cuda.empty_cache() does.",
    ),
    3: (
        "CUDA is not started, or its start-up failed.",
        "check that nvidia-smi works and that you can read and write /dev/nvidia*.",
    ),
    34: (
        "The libcuda that was loaded is the toolkit's stub, which is only for linking.",
        "take the stubs folder off LD_LIBRARY_PATH.",
    ),
    35: _NEWER_DRIVER,
    36: _NEWER_DRIVER,
    46: (
        "The GPU is busy or unavailable, usually because another process holds it in exclusive mode.",
        "look for that process with nvidia-smi, or choose another GPU.",
    ),
    200: _WRONG_BINARY,
    201: (
        "This thread has no current CUDA context, or other code has destroyed it.",
        "make the GPU's primary context current in this thread (retaining it is not enough), and do not "
        "reset the device while it is in use.",
    ),
    209: _WRONG_BINARY,
    222: _NEWER_DRIVER,
    802: (
        "The system's GPU services are not ready.",
        "on a machine with NVSwitch, start nvidia-fabricmanager.",
    ),
    803: _MISMATCH,
    804: _MISMATCH,
    912: (
        "The kernel's cluster does not fit in the SMs of the current context.",
        "give the green context more SMs, or pass config=fl.Config(cluster=(1, 1)).",
    ),
    **dict.fromkeys((900, 901, 905, 906), _CAPTURE),
    **dict.fromkeys(KERNEL_FAULTS, _FAULT),
}
_UNKNOWN = ("The driver refused the call.", "run `falchion doctor` to check the installation.")


def driver_error(code: int, name: str, doing: str, forked: bool) -> DeviceError:
    """What a CUresult means."""
    cause, fix = FORKED if code == 3 and forked else _BY_CODE.get(code, _UNKNOWN)
    if code == 100:
        cause = f"The driver sees no GPU{_visible_devices()}."
        fix = "check that nvidia-smi lists one. Start a container with --gpus all."
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            fix = "unset CUDA_VISIBLE_DEVICES, or set it to a GPU that nvidia-smi lists."
    kind = KernelError if code in KERNEL_FAULTS else DeviceError
    return failure(f"{cause} [{name}, {code}, while {doing}]", fix, kind)


def _visible_devices() -> str:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if value is None else f" (CUDA_VISIBLE_DEVICES is {value!r})"
