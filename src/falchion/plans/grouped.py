"""The plan for a list of matrix products."""

import os
from functools import partial
from typing import Any

from falchion import ops
from falchion.arrays import Layout, stream_handle
from falchion.core.errors import ArgumentError
from falchion.ops.lists import checked_list, list_rules
from falchion.plans.base import Alignments
from falchion.plans.gemm import TYPICAL_EXTENT, Gemm
from falchion.plans.linear import read_number
from falchion.plans.operation import Result, wait_for
from falchion.plans.runner import Runner
from falchion.plans.tensors import layout_of
from falchion.tuner.trials import Tuning


class GroupedGemm(Gemm):
    """`D[i] = activation(alpha * A[i] @ B[i] + beta * C[i])` for lists of matrices, in one launch.

    It is made as a `Gemm` is. Arrays given then only declare types and layouts.
    """

    _rules = list_rules(1)
    _latest: tuple[Any, Any] = (None, None)  # What was last checked, and the outcome.

    def _stand_ins(self, alignments: Alignments, shape: tuple[int, ...] | None) -> dict[str, Layout]:
        return super()._stand_ins(alignments, shape or (TYPICAL_EXTENT, TYPICAL_EXTENT))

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
    ) -> Result:
        """C counts only if beta is not 0, and D is allocated if missing: the result's `D` is the list."""
        if not (prepared := self._prepare(A, B, C, D, alpha, beta, stream)):
            return Result([], None)
        runner, (call, _, gpu, current_stream, warnings), keywords = prepared
        stream = keywords["stream"]
        results = ops.grouped_matmul(A, B, **keywords)
        runner.latest = call
        runner.warn(warnings, reads_c="C" in keywords["args"])
        if print_module:
            print(ops.explain(ops.grouped_matmul, A, B, **keywords).source or self.construct().emit())
        if gpu is not None and (stream is not None or current_stream):
            result = Result(
                results, partial(wait_for, gpu, current_stream(gpu) if stream is None else stream)
            )
        else:
            result = Result(
                results, None if gpu is None else ops.waiter(ops.grouped_matmul, A, B, **keywords)
            )
        if sync:
            result.sync()
        return result

    def tune(  # type: ignore[override]
        self,
        A: Any,
        B: Any,
        C: Any = None,
        D: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        **how: Any,
    ) -> Tuning:
        """Tunes what `run` would do, and writes no array. `how` is the options of `falchion.tune`."""
        if not (prepared := self._prepare(A, B, C, D, alpha, beta, how.pop("stream", None))):
            raise ArgumentError("A is an empty list; expected at least one product to tune")
        return ops.tune(ops.grouped_matmul, A, B, **prepared[2], **how)

    def _prepare(
        self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any, stream: Any
    ) -> tuple[Runner, Any, dict[str, Any]] | None:
        """The runner, what it checked, and the keywords of `grouped_matmul`; or None for empty lists."""
        runner, count = self._current(), len(checked_list(A, "A"))
        if self.epilogue_visitor:
            raise ArgumentError("GroupedGemm takes no epilogue_visitor; give grouped_matmul an epilogue")
        alpha, beta = self.alpha if alpha is None else alpha, self.beta if beta is None else beta
        checked_list(B, "B", count)
        C, D = (x if x is None else checked_list(x, name, count) for name, x in (("C", C), ("D", D)))
        if not count:
            return None
        C = C if read_number(beta, "beta") else None
        stream = None if stream is None else stream_handle(stream)

        # The first product is checked against the plan, and `ops` checks the other operands against it.
        a, b, c, d = (x and x[0] for x in (A, B, C, D))
        variant, args, out = runner.settings.epilogue.bind(c, d, alpha, beta, None)
        bound = self._bound._arguments(a, b, stream)
        args |= bound
        layouts = [
            x if x is None else layout_of(x, name, stream)
            for name, x in zip("ABCD", (a, b, c, d), strict=True)
        ]
        key = runner, variant, layouts, tuple(bound), os.environ.get("FALCHION_DEVICE")
        latest, checked = self._latest
        if key != latest:
            checked = runner.check((a, b), variant, args, out, stream)
            self._latest = key, checked
        call, config = checked[:2]

        args |= {"C": C} if "C" in args else {}
        keywords: dict[str, Any] = {
            "out": D and list(D),
            "out_dtype": call.out_dtype,
            "epilogue": call.epilogue,
            "args": args,
        }
        keywords |= {"precision": call.precision, "config": config, "stream": stream}
        return runner, checked, keywords
