"""`cutlass.utils.profiler`."""

import inspect
import time
from typing import Any

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.plans.conv import Conv2d
from falchion.plans.gemm import Gemm


class CUDAEventProfiler:
    """Runs `op.run(*args, **kwargs)` once. Calling it returns the mean milliseconds of further runs.

    The runs are queued back to back between two syncs, so the host's clock works on any device and stream.
    """

    def __init__(
        self, op: Any, warmup_iterations: int = 500, iterations: int = 500, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(op, Gemm | Conv2d):
            raise ArgumentTypeError(f"op is {op!r}; expected a plan")
        for name, count, least in ("warmup_iterations", warmup_iterations, 0), ("iterations", iterations, 1):
            if not hasattr(count, "__index__") or count < least:
                raise ArgumentError(f"{name} is {count!r}; expected an integer of at least {least}")
        self.warmup_iterations, self.iterations = warmup_iterations, iterations
        op.run(*args, **kwargs).sync()
        names = list(inspect.signature(Conv2d.run if isinstance(op, Conv2d) else type(op).run).parameters)
        self._keywords = dict(zip(names[1:], args, strict=False)) | kwargs
        self._keywords |= {"sync": False, "print_module": False}
        self._run = op.run

    def __call__(self) -> float:
        self._repeat(self.warmup_iterations)
        start = time.perf_counter()
        self._repeat(self.iterations)
        return 1e3 * (time.perf_counter() - start) / self.iterations

    def _repeat(self, count: int) -> None:
        for _ in range(count):
            result = self._run(**self._keywords)
        if count:
            result.sync()
