"""A call's derived gradient, for every framework. A framework only runs its passes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from falchion.core.errors import ArgumentError
from falchion.core.tensor import Tensor
from falchion.fusion import tracer
from falchion.fusion.backward import Backward, backward_of
from falchion.fusion.gradient import ACCUM, Gradient
from falchion.ops.request import Request, default_output_type
from falchion.ops.scatter import Scatter


class GradientPlan:
    """`names` has one for each array: the operands, any offsets, and then those of `args`."""

    def __init__(self, request: Request, epilogue: Any, args: Sequence[str], wanted: Sequence[int]) -> None:
        """`wanted` are the positions of the arrays that need a gradient."""
        self.operator, self.wanted = request.signature.operator, wanted
        self.operands = tuple([f"%{name}" for name in self.operator.operands])
        self.names = (*self.operands, *args)
        builder, (a, b) = request.trace.tape().builder, request.layouts[:2]
        accum, given, dtype = builder.accum, builder.shapes.args, default_output_type(a.dtype, b.dtype)
        shapes = accum.shape, builder.gemm_shape
        trace = tracer.trace(epilogue, accum.dtype, dtype, *shapes, given, is_for_gradient=True)
        slots = {x.slot: name for name, x in given.items() if isinstance(x, Tensor)}
        targets = {ACCUM if at < 2 else self.names[at] for at in wanted}
        splits_m = self.operator.name == "grouped_matmul" and len(accum.shape) == 2
        self.gradient = Gradient(trace, slots, targets, *shapes, dtype, splits_m)
        self.forward = self.gradient.forward()
        self.backward = functools.cache(functools.partial(backward_of, self.gradient))

    def inputs_of(self, backward: Backward) -> set[str]:
        """The arrays that it takes."""
        reruns_gemm = any(each.reruns_gemm for each in backward.passes)
        return backward.reads | set(self.operands[0 if reruns_gemm else 2 :])

    def to_keep(self) -> list[str]:
        """Those of the call's arrays and of the saved ones that a backward pass may need."""
        names = [*self.names, *self.gradient.saved]
        try:
            needed = self.inputs_of(self.backward(self.gradient.differentiable))
        except ArgumentError:  # A backward pass through fewer results may be within the limits.
            return names
        needed |= {self.operands[1 - side] for side in self.wanted if side < 2}
        return [name for name in names if name in needed]

    def total(
        self, backward: Backward, name: str, shape: Sequence[int], arrays: Mapping[str, Any], scatter: Scatter
    ) -> Any:
        """The gradient of the array `name`, or None for zeros. `arrays` has what the passes have written."""
        terms = []
        if source := backward.aliases.get(name):
            terms.append(arrays[source].reshape(shape))
        for output, views, index in backward.parts.get(name, ()):
            x = arrays[output]
            if index:
                x = scatter.sums_by_index(x.reshape(-1), arrays[index].reshape(-1), shape[0])
            elif self.gradient.splits_m and name != ACCUM:
                is_per_group = len(shape) == 3 and shape[0] > 1
                x = scatter.sums_by_group(x, views[0][0], arrays["%offsets"], is_per_group)
            terms.append(scatter.through(x, views).reshape(shape))
        return sum(terms[1:], terms[0]) if terms else None


def as_argument(name: str, x: Any) -> Any:
    """An array of the gradient's own must not be taken for a value per channel, or per group."""
    return x[None] if name[0] == "%" and x.ndim in (1, 3) else x


def empty_shapes(gemm_shape: Sequence[int], offsets: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """Of the operands of a GEMM with K = 0, which runs only its epilogue."""
    *batch, m, n = gemm_shape
    return (*batch, m, 0), (*[len(x) for x in offsets], 0, n)
