"""The cuda device: turns a problem into loaded kernels."""

import functools
import threading
from dataclasses import replace
from typing import Any

from falchion import codegen
from falchion.codegen.program import Launch, Program
from falchion.core.config import Config
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.core.tensor import ceil_div
from falchion.devices.cuda import driver, nvrtc
from falchion.devices.cuda.context import Context, get_context
from falchion.devices.cuda.driver import check
from falchion.devices.cuda.launch import PreparedProgram


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.ordinal = ordinal
        self.target = driver.describe_gpu(ordinal)[1]
        if not nvrtc.has_imports(self.target):
            nvrtc.require_usable(self.target)
        self._binaries: dict[str, bytes] = {}  # By source, so that a new size reads no file.
        self._loading = threading.Lock()

    def prepare(self, problem: Problem, config: Config | None) -> PreparedProgram:
        assert config is not None
        return self.load(codegen.lower(problem, config, self.target))

    def load(self, program: Program) -> PreparedProgram:
        for launch in program.launches:  # Outside the lock, so that threads compile in parallel.
            if launch.source not in self._binaries:
                self._binaries[launch.source] = nvrtc.loadable_cubin(launch.source, self.target)
        context = get_context(self.ordinal)
        with self._loading, context.current():
            functions = [self._load(context, launch) for launch in program.launches]
        starts_early = self.target.capability >= 90
        if starts_early:
            program = replace(program, launches=tuple(_spread(x, self.target) for x in program.launches))
        return PreparedProgram(context, program, functions, starts_early)

    def _load(self, context: Context, launch: Launch) -> Any:
        cuda, doing = context.cuda, "loading a kernel"
        module = _module(context, self._binaries[launch.source])
        function = check(cuda.cuModuleGetFunction(module, launch.name.encode()), doing)
        # The limit is the function's and not the launch's, so it is raised all the way for every user of it.
        attributes = cuda.CUfunction_attribute
        fixed = check(
            cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), doing
        )
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cuda.cuFuncSetAttribute(function, limit, self.target.shared_bytes - fixed), doing)
        return function


def _spread(launch: Launch, target: Target) -> Launch:
    """A kernel that starts early would crowd onto the few multiprocessors that the last one left idle.

    So a small grid asks for just enough shared memory that none can hold more than its share of the blocks.
    """
    share = ceil_div(launch.blocks, target.multiprocessors)
    if share > 8:
        return launch
    return replace(launch, shared_bytes=max(launch.shared_bytes, target.shared_bytes // (share + 1)))


@functools.cache
def _module(context: Context, binary: bytes) -> Any:
    """Never unloaded: a captured graph may launch its kernels at any time."""
    return check(context.cuda.cuModuleLoadData(binary), "loading a kernel")
