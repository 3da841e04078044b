"""`falchion doctor`. A failure is shown in the words of the exception that a call would raise."""

import argparse
import platform
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from rich.text import Text

import falchion as fl
from falchion import codegen, tuner
from falchion.arrays import Layout
from falchion.cli.cache import describe as describe_cache
from falchion.cli.console import make_console
from falchion.codegen.headers import read_headers
from falchion.core.dtypes import F16
from falchion.core.errors import DeviceError, Error
from falchion.core.target import Target, typical_target
from falchion.devices import cache
from falchion.devices.cuda import diagnosis, driver, nvrtc
from falchion.lowering import lower

M, N, K = 200, 328, 136  # Of the GEMM that is compiled and run.


def run(options: argparse.Namespace) -> int:
    console, failed = make_console(), []

    def check(name: str, probe: Callable[[], str]) -> bool:
        try:
            mark, text = Text("ok  ", "green"), probe()
        except Error as error:
            mark, text = Text("FAIL", "bold red"), str(error)
            failed.append(name)
        console.print(mark, f"{name:9}", text.replace("\n", "\n" + " " * 15), soft_wrap=True)
        return name not in failed

    check("Python", _python)
    has_bindings = check("bindings", _bindings)
    has_driver = has_bindings and check(
        "driver", lambda: "supports CUDA {}.{}".format(*driver.cuda_version())
    )
    if has_driver:
        check("tuning", _tuning)
    has_nvrtc = has_bindings and check("NVRTC", _nvrtc)
    present = range(driver.gpu_count() if has_driver else 0)
    gpus = [gpu for gpu in present if check(f"GPU {gpu}", partial(_gpu, gpu, has_nvrtc)) and has_nvrtc]
    check("cache", _cache)
    if has_nvrtc:
        target = driver.describe_gpu(gpus[0])[1] if gpus else typical_target(90)
        check("compile", partial(_compile, target))
    for device in [f"cuda:{gpu}" for gpu in gpus] or ["cpu"]:
        check("run", partial(_multiply, device))
    if not gpus:
        console.print("\nNo GPU is usable, so host arrays are multiplied on the CPU.")
    return int(bool(failed))


def _python() -> str:
    return f"{platform.python_version()} at {sys.executable}, with Falchion {fl.__version__}"


def _bindings() -> str:
    try:
        from cuda import bindings
    except ImportError as error:
        raise diagnosis.no_bindings(error) from error
    return f"cuda-bindings {bindings.__version__}"


def _tuning() -> str:
    driver.require_timing()
    return "the bindings can time kernels on this driver"


def _nvrtc() -> str:
    found = nvrtc.compiler()
    return f"{found.version[0]}.{found.version[1]} at {found.path}"


def _gpu(ordinal: int, has_nvrtc: bool) -> str:
    name, target = driver.describe_gpu(ordinal)
    if has_nvrtc:
        nvrtc.require_usable(target)
    return f"{name}, compute capability {target.capability / 10}, {target.sm_count} SMs"


def _cache() -> str:
    try:
        cache.check_writable()
    except OSError as error:
        raise DeviceError(cache.describe_write_failure(error)) from error
    return describe_cache()


def _compile(target: Target) -> str:
    """Past the cache, so that the compiler really runs."""
    a, b = Layout.dense(F16, (M, K)), Layout.dense(F16, (K, N))
    lowered = lower(fl.explain(fl.matmul, a, b, device="cpu").problem, target)
    source = codegen.generate(lowered, tuner.choose(lowered).config).source
    started = time.perf_counter()
    nvrtc.build(source, read_headers(source), target)
    return f"an f16 kernel for {target.arch} in {time.perf_counter() - started:.1f} s"


def _multiply(device: str) -> str:
    # Sums of small integers are exact in f16, so any difference is a fault.
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (M, K)), random.integers(-3, 4, (K, N))
    d = np.full((M, N), np.nan, np.float16)
    fl.matmul(a.astype(np.float16), b.astype(np.float16), out=d, device=device)
    if wrong := np.count_nonzero(d != a @ b):
        raise DeviceError(
            f"{wrong} of {d.size} elements of a GEMM on {device} are wrong.\n"
            "Fix: unset FALCHION_KERNEL_PATH if it is set. Otherwise report this output as a bug."
        )
    return f"a {M}x{N}x{K} GEMM on {device} is right"
