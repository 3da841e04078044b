"""The plan for a list of GEMMs."""

from typing import Any

import numpy as np

from falchion import ops
from falchion.arrays import Layout
from falchion.core.errors import ArgumentError
from falchion.ops.lists import checked_list, list_rules
from falchion.plans.gemm import TYPICAL_EXTENT, Gemm
from falchion.plans.linear_combination import LinearCombination, read_number
from falchion.plans.operation import RunResult
from falchion.plans.plan import Alignments
from falchion.plans.runner import FunctionCall, Inputs, Runner


class _ListRunner(Runner):
    """It checks the first GEMM against the plan, and `ops` checks the others against the first."""

    def run(self, inputs: Inputs) -> RunResult:
        with self._bound._undone_on_error():
            if not (prepared := self._prepare(inputs)):
                return RunResult([], tuple([] for _ in self.settings.epilogue.outputs), None, None)
            (call, _, gpu, current_stream, warnings, _), keywords = prepared
            results = ops.grouped_matmul(inputs.A, inputs.B, **keywords)
        self.latest = call
        self.warn(warnings, reads_c="C" in keywords["args"])
        stream = inputs.stream
        if stream is None and current_stream:
            stream = current_stream(gpu)
        elif stream is None and gpu is not None:
            stream = ops.stream_of(ops.grouped_matmul, inputs.A, inputs.B, **keywords)
        return RunResult(
            results[self.main_output] if type(results) is tuple else results, results, gpu, stream
        )

    def function_call(self, inputs: Inputs) -> FunctionCall:
        if not (prepared := self._prepare(inputs)):
            raise ArgumentError("A is an empty list; expected at least one GEMM to tune or explain")
        return ops.grouped_matmul, inputs[:2], prepared[1]

    def _prepare(self, inputs: Inputs) -> tuple[Any, dict[str, Any]] | None:
        """The checked call and the keywords of `grouped_matmul`, or None for empty lists."""
        A, B, C, D, _, beta, _, stream, _ = inputs
        epilogue, count = self.settings.epilogue, len(checked_list(A, "A"))
        checked_list(B, "B", count)
        C, D = (x if x is None else checked_list(x, name, count) for name, x in (("C", C), ("D", D)))
        if not count:
            return None
        if isinstance(epilogue, LinearCombination) and not read_number(beta, "beta"):
            C = None
        variant, args, out = self.bind(inputs._replace(A=A[0], B=B[0], C=C, D=D))
        out = tuple(
            x if x is None else list(checked_list(x, name, count))
            for name, x in zip(epilogue.outputs, out, strict=True)
        )
        firsts = {name: _first(x, getattr(name, "name", name), count) for name, x in args.items()}
        checked = self.read([A[0], B[0]], variant, firsts, tuple([x and x[0] for x in out]), stream)[0]
        return checked, dict(checked.call.keywords, out=out if any(out) else None, args=args, stream=stream)


def _first(value: Any, name: str, count: int) -> Any:
    """The value for the first GEMM."""
    value = checked_list(value, name, count)[0] if isinstance(value, list | tuple) else value
    return value.item() if isinstance(value, np.generic) else value


class GroupedGemm(Gemm):
    """`D[i] = activation(alpha * A[i] @ B[i] + beta * C[i])` for lists of matrices, in one launch.

    It takes `Gemm`'s parameters, but arrays given here only declare types and layouts.
    """

    _kind = "grouped"
    _rules = list_rules(1)
    _runner_type = _ListRunner

    def _typical_layouts(self, alignments: Alignments, shape: tuple[int, ...] | None) -> dict[str, Layout]:
        return super()._typical_layouts(alignments, shape or (TYPICAL_EXTENT, TYPICAL_EXTENT))

    def run(  # type: ignore[override]
        self,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
        *,
        visitor_args: Any = None,
    ) -> RunResult:
        """C counts only if beta is not 0, and D is allocated if missing: the result's `D` is the list.

        In `visitor_args` each output is a list, and so is any input that differs between the GEMMs.
        """
        inputs = self._inputs(A, B, C, D, alpha, beta, visitor_args, stream)
        return self._run(self._current(), inputs, sync, print_module)

    def _inputs(self, A: Any, B: Any, C: Any, D: Any, *others: Any) -> Inputs:
        """The constructor's arrays are not defaults here."""
        return super()._inputs(A, B, C, D, *others)._replace(A=A, B=B, C=C, D=D)

    def _source(self, runner: Runner, inputs: Inputs) -> str:
        if inputs.A:
            function, operands, keywords = runner.function_call(inputs)
            if source := ops.explain(function, *operands, **keywords).source:
                return source
        return self.construct().emit()
