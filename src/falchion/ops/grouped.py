"""`grouped_matmul`, and the operator of its forms with offsets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from falchion.core.blocked import Blocked, blocks_of, stored
from falchion.core.config import Config
from falchion.core.dtypes import I32, I64
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.memo import cached_property
from falchion.core.problem import MAX_EXTENT, Epilogue, Groups, Matmul, Problem
from falchion.core.prologue import Prologue
from falchion.core.tensor import Tensor
from falchion.devices.base import Guarded, Prepared
from falchion.ops import lists
from falchion.ops.composite import split_operands
from falchion.ops.dispatch import dispatch
from falchion.ops.gemm import MATMUL
from falchion.ops.operator import Operator, Sizes
from falchion.ops.prologues import hooks
from falchion.ops.request import Request

_OFFSETS = 2  # Their slot.


class _OffsetsRequest(Request):
    """A function of a matrix that the groups share is traced for one group, and their axis is added after."""

    @property
    def _groups(self) -> Groups:
        assert isinstance(self.operation, Matmul) and self.operation.groups
        return self.operation.groups

    @cached_property
    def _group_strides(self) -> dict[int, int]:
        """By slot, of the arguments that have a matrix for each group and were traced as their first."""
        return {}

    def _trace_epilogue(self, args: dict[str, Any]) -> None:
        splits_m = self._groups.axis == "m"
        super()._trace_epilogue(self._for_matrix(args) if splits_m else args)
        if splits_m and any(self.trace.graph.row_axis in result.axes for result in self.trace.graph.results):
            raise ArgumentError(
                "the epilogue reduces over rows, which belong to different groups; "
                "expected reductions along axis -1 only where groups split M"
            )

    def _for_matrix(self, args: dict[str, Any]) -> dict[str, Any]:
        return {name: self._first_group(name, x) for name, x in args.items()}

    def _first_group(self, name: str, x: Any) -> Any:
        if not isinstance(x, Tensor) or len(x.shape) != 3:
            return x
        groups = self.tensors[_OFFSETS].elements
        if x.shape[0] not in (1, groups) or blocks_of(x)[0] > 1:
            raise ArgumentError(
                f"args[{name!r}] has shape {stored(x).shape}; expected a first axis of {groups}, "
                "as an array of three axes has one matrix for each group"
            )
        if x.shape[0] > 1:
            self._group_strides[x.slot] = x.strides[0]
        first = replace(x, shape=x.shape[1:], strides=x.strides[1:])
        return replace(first, blocks=first.blocks[1:]) if isinstance(first, Blocked) else first

    def _for_each_group(self, x: Tensor) -> Tensor:
        repeated = x.broadcast_to((*self._groups.offsets.shape, *x.shape))
        return replace(repeated, strides=(self._group_strides.get(x.slot, 0), *x.strides))

    def _grouped_prologue(self, prologue: Prologue | None, side: int) -> Prologue | None:
        """If it differs by group, its pass has groups too. They split rows, so `a` may have to be turned."""
        if not prologue or len(prologue.source.shape) != 2:
            return prologue
        if not any(x.slot in self._group_strides for x in prologue.inputs):
            return prologue
        turned = prologue.transposed() if (side, self._groups.axis) == (0, "k") else prologue
        return replace(turned.mapped(self._for_each_group), offsets=self._groups.offsets)

    @cached_property
    def problem(self) -> Problem:
        problem = self._traced_problem()
        for source, _ in problem.copies_before:
            if source.slot in self._group_strides:
                raise ArgumentError(
                    f"{self.names[source.slot]} is reshaped in a way that its strides cannot follow; "
                    "expected a contiguous array for an argument that differs by group"
                )
        first, second = map(self._grouped_prologue, problem.prologues, (0, 1))
        problem = problem._replace(prologues=(first, second))
        if self._groups.axis == "k":
            return problem
        # A reduction's second kernel is to write each row once.
        graph, inputs, outputs = problem.epilogue
        outputs = tuple(
            x.broadcast_to((1, *x.shape)) if result.reduction else self._for_each_group(x)
            for x, result in zip(outputs, graph.results, strict=True)
        )
        a, *read = map(self._for_each_group, (problem.operation.operands[0], *inputs))
        matmul = Matmul(a, self.hooks.operands[1], self._groups)
        return problem._replace(operation=matmul, epilogue=Epilogue(graph, tuple(read), outputs))

    def guarded(self, prepared: Prepared) -> Prepared:
        layout, axis = self.layouts[_OFFSETS], self._groups.axis
        if layout.gpu is not None or layout.is_empty:
            return prepared
        total = self.operation.shape[-2] if axis == "m" else self.operation.k

        def check(pointers: Sequence[int]) -> None:
            ends = layout.view(pointers[_OFFSETS]).astype(layout.dtype.numpy)
            wrong = (ends < np.append(0, ends[:-1])) | (ends > total)
            if wrong.any():
                g = int(wrong.argmax())
                raise ArgumentError(
                    f"offsets[{g}] is {ends[g]}; expected {ends[g - 1] if g else 0} to {total}, "
                    f"as each is where a group ends along {axis.upper()}"
                )

        return Guarded(prepared, check)


class _GroupedMatmul(Operator):
    name = "grouped_matmul"
    operands = ("a", "b", "offsets")
    request = _OffsetsRequest

    def describe(self, *operands: Tensor) -> tuple[Matmul, tuple[int, ...]]:
        a, b, offsets = operands
        if offsets.dtype not in (I32, I64):
            raise ArgumentTypeError(f"offsets has type {offsets.dtype.numpy}; expected int32 or int64")
        if len(offsets.shape) != 1 or not 0 < offsets.elements <= MAX_EXTENT:
            raise ArgumentError(
                f"offsets has shape {offsets.shape}; expected (G,), with 1 to {MAX_EXTENT} groups"
            )
        (groups,) = offsets.shape
        if len(a.shape) != 2 or len(b.shape) < 2 or b.shape[:-2] not in ((), (groups,)):
            raise ArgumentError(
                f"a has shape {a.shape} and b has shape {b.shape}; expected (M, K), and ({groups}, K, N) "
                f"for {groups} groups that split M, or (K, N) for groups that split K"
            )
        if len(b.shape) == 2:
            batched, shape = MATMUL.describe(a.broadcast_to((groups, *a.shape)), b)
            return batched._replace(groups=Groups(offsets, "k")), shape
        return Matmul(a, b.with_axes(b.axes[1:]), Groups(offsets, "m")), MATMUL.describe(a, b)[1][1:]

    def result_shape(self, *shapes: Sizes) -> Sizes:
        a, b, offsets = shapes
        return *(offsets if len(b) == 2 else ()), a[0], b[-1]

    def flops(self, *shapes: Sizes) -> Any:
        """The offsets are never read on the host, so rows past the last group count too."""
        return 2 * math.prod(shapes[0]) * shapes[1][-1]

    def gradient(self, run: Callable[..., Any], side: int, dy: Any, other: Any, shape: Sizes) -> Any:
        if side == 1:
            return run(self.name, other.mT, dy)
        return run(self.name, dy, other.mT) if other.ndim == 3 else run(self.name, other, dy.mT).mT


GROUPED_MATMUL = _GroupedMatmul()


def flattened(a: Any, b: Any, offsets: Any, out: Any, args: Any) -> tuple[Operator, list[Any], Any, Any]:
    """The operator, its operands, `out` and `args`, as `dispatch` takes them."""
    if offsets is None:
        return lists.flattened(a, b, out, args)
    if type(offsets) in (list, tuple):
        try:
            offsets = np.array(offsets, None if offsets else np.int64)
        except ValueError as error:
            raise ArgumentError(f"offsets cannot be read: {error}; expected a list of integers") from None
    arrays = [a, b, offsets]
    return GROUPED_MATMUL, arrays, out, split_operands(arrays, args)


def grouped_matmul(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    prologue_a: Callable[..., Any] | None = None,
    prologue_b: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    precision: str | None = None,
    config: Config | None = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """Many GEMMs in one launch. The keywords are `matmul`'s.

    a, b                    offsets  result
    lists of matrices       None     a list, of `a[i] @ b[i]`
    (M, K) and (G, K, N)    (G,)     (M, N): group g has the rows from `offsets[g - 1]` to `offsets[g]`
    (M, K) and (K, N)       (G,)     (G, M, N): group g sums over that range of K

    Offsets on the GPU are never read by the host. Rows past the last offset are zero in every result.
    With offsets, an array of three axes in `args` has a matrix for each group: a bias is (G, 1, N).
    With lists, `out` is a list, and so is any value in `args` that differs between the GEMMs.
    """
    operator, arrays, out, args = flattened(a, b, offsets, out, args)
    if not arrays:
        return []
    functions = hooks(epilogue, prologue_a, prologue_b)
    results = dispatch(operator, arrays, out, out_dtype, functions, args, precision, config, device, stream)
    return results if offsets is not None else lists.regrouped(results, len(a))
