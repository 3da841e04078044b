"""The cuda device: turns a problem into loaded kernels."""

import functools
import threading
from typing import Any

from falchion.codegen.program import Launch, Program
from falchion.devices import edits
from falchion.devices.cuda import driver, nvrtc
from falchion.devices.cuda.context import get_context
from falchion.devices.cuda.driver import check
from falchion.devices.cuda.launch import PreparedProgram

_loading = threading.Lock()


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.ordinal = ordinal
        self.target = driver.describe_gpu(ordinal)[1]
        if not nvrtc.has_imports(self.target):
            nvrtc.require_usable(self.target)
        self._kernels: dict[tuple[str, str], int] = {}  # By source and name.

    def prepare(self, problem: object, program: Program | None) -> PreparedProgram:
        assert program
        return self.load(program)

    def load(self, program: Program) -> PreparedProgram:
        driver.refuse_fork()
        edits.report(self.name, program)
        kernels = [self._kernels.get((x.source, x.name)) or self._load(x) for x in program.launches]
        return PreparedProgram(get_context(self.ordinal), self.target, program, kernels)

    def _load(self, launch: Launch) -> int:
        """A library's kernel, unlike a module's function, can be launched in every context."""
        binary = nvrtc.loadable_cubin(launch.source, self.target)  # Unlocked: threads compile in parallel.
        context, doing = get_context(self.ordinal), "loading a kernel"
        cuda, attributes = context.cuda, context.cuda.CUfunction_attribute
        with _loading, context.current():
            kernel = check(cuda.cuLibraryGetKernel(_library(binary), launch.name.encode()), doing)
            # The limit is the kernel's and not the launch's, so it is raised all the way for every launch.
            static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            used = check(cuda.cuKernelGetAttribute(static, kernel, self.ordinal), doing)
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(
                cuda.cuKernelSetAttribute(limit, self.target.shared_bytes - used, kernel, self.ordinal), doing
            )
            check(cuda.cuKernelGetFunction(kernel), doing)  # Loads it now, and not in the first launch.
        return self._kernels.setdefault((launch.source, launch.name), int(kernel))


@functools.cache
def _library(binary: bytes) -> Any:
    """Never unloaded: a captured graph may launch its kernels at any time."""
    return check(driver.start().cuLibraryLoadData(binary, [], [], 0, [], [], 0), "loading a kernel")
