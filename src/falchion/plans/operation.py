"""What `construct` and `compile` return, which CUTLASS calls an operation, and what `run` returns."""

from functools import cached_property
from typing import Any

from falchion import codegen
from falchion.codegen.program import Program
from falchion.core.config import Config
from falchion.core.problem import Problem, ProblemList, problems_in
from falchion.core.target import Target
from falchion.devices.cuda.context import get_context
from falchion.lowering import lower
from falchion.plans.enums import MathOperation
from falchion.plans.tiles import describe


class PlanOperation:
    """One kernel. `config` is the `fl.Config` that it was built from."""

    origin: Any = None  # The plan's `Origin`, for `emit`.

    def __init__(
        self, problem: Problem | ProblemList, config: Config, target: Target, math: MathOperation
    ) -> None:
        self.problem, self.config, self.target = problem, config, target
        self.tile_description = describe(config, lower(problem, target), math)
        self.arch = 90 if config.family == "sm90" else min(target.capability, 80)

    @cached_property
    def program(self) -> Program:
        return codegen.generate(lower(self.problem, self.target), self.config)

    @property
    def rt_module(self) -> "PlanOperation":
        return self

    def emit(self) -> str:
        """The generated C++."""
        return self.program.source

    def procedural_name(self) -> str:
        problem, config, tile = problems_in(self.problem)[0], self.config, self.tile_description
        arrays = (*problem.operation.operands, problem.epilogue.outputs[0])
        types = [*(x.dtype for x in arrays), problem.precision]
        shapes = ["x".join(map(str, shape or ())) for shape in (tile.threadblock_shape, tile.cluster_shape)]
        # As in BLAS, t is row-major and n is column-major.
        orders = "".join("nt"[x.has_contiguous_rows] for x in arrays)
        parts = ["falchion", config.family, *types, *shapes, config.stages, orders]
        parts += [config.family == "sm90" and config.schedule, config.stream_k and "stream_k"]
        return "_".join(str(part) for part in parts if part)

    def __repr__(self) -> str:
        return f"<operation {self.procedural_name()}>"


class RunResult:
    """The result of a run. `D` is the output: with a visitor, the one named D, or else the first."""

    __slots__ = ("D", "_gpu", "_outputs", "_stream")

    def __init__(self, D: Any, outputs: Any, gpu: int | None, stream: Any) -> None:
        """With no `gpu` the run has finished. Otherwise waiting for `stream` waits for its kernels."""
        self.D, self._outputs, self._gpu, self._stream = D, outputs, gpu, stream

    def sync(self) -> None:
        """Waits until the outputs are written."""
        if self._gpu is not None:
            context = get_context(self._gpu)
            # Nothing runs while a graph is captured, and waiting would end the capture.
            if not context.is_capturing(self._stream):
                context.synchronize(self._stream)
            self._gpu = None  # The stream may be destroyed from now on.
