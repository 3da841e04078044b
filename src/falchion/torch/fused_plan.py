"""The derived gradient of a stored call, for given types and shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from falchion.arrays import Layout
from falchion.core.dtypes import as_dtype
from falchion.core.tensor import Tensor
from falchion.fusion import tracer
from falchion.fusion.gradient import ACCUM, Backward, Gradient
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.ops.request import default_output_type
from falchion.torch.fake import example_of
from falchion.torch.stored_calls import parse_call, site_of

Form = tuple[torch.dtype, tuple[int, ...]]


class Plan:
    """`names` has one for each tensor: the operands, any offsets, and then those of `args`."""

    def __init__(
        self, call: str, forms: Sequence[Form], bools: int, ints: int, wanted: Sequence[int]
    ) -> None:
        self.call, (self.operation, args, keywords) = call, parse_call(call)
        self.operands = tuple([f"%{name}" for name in DEFINITIONS[self.operation].operands])
        count = len(forms) - len(self.operands)
        self.names, self.scalar_names = (*self.operands, *args[:count]), args[count:]
        layouts = [Layout.dense(as_dtype(dtype, "a tensor"), shape) for dtype, shape in forms]
        scalars = [False] * bools + [0] * ints + [0.0] * (len(self.scalar_names) - bools - ints)
        invocation = site_of(call).describe(*layouts, (), bools, ints, scalars=scalars)
        request, self.operator = invocation.request(), invocation.operator()

        builder, dtype = request.trace.tape().builder, default_output_type(layouts[0].dtype, layouts[1].dtype)
        accum, given = builder.accum, builder.shapes.args
        trace = tracer.trace(
            keywords["epilogue"],
            accum.dtype,
            dtype,
            accum.shape,
            builder.gemm_shape,
            given,
            is_for_gradient=True,
        )
        slots = {x.slot: name for name, x in given.items() if isinstance(x, Tensor)}
        targets = {ACCUM if at < 2 else self.names[at] for at in wanted}
        splits_m = self.operation == "grouped_matmul" and len(accum.shape) == 2
        self.gradient = Gradient(trace, slots, targets, accum.shape, builder.gemm_shape, dtype, splits_m)
        self.forward = self.gradient.forward()
        self.backward = functools.cache(self.gradient.backward)
        self.is_nchw = self.operator.keywords.get("layout") == "NCHW"

    def inputs_of(self, backward: Backward) -> set[str]:
        """The arrays that it takes."""
        reruns_gemm = any(each.reruns_gemm for each in backward.passes)
        return backward.reads | set(self.operands[0 if reruns_gemm else 2 :])


_plan = functools.lru_cache(maxsize=MAX_PREPARED_CALLS)(Plan)


def plan_of(call: str, forms: Sequence[tuple[torch.dtype, Any]], *others: Any) -> Plan:
    """Symbolic sizes give the plan for their examples, which saves and takes the same arrays."""
    if all(type(size) is int for _, shape in forms for size in shape):
        return _plan(call, tuple(forms), *others)
    plan = _plan(call, tuple([(dtype, example_of(shape)) for dtype, shape in forms]), *others)
    for size in plan.operator.result_shape(*[shape for _, shape in forms[: len(plan.operands)]]):
        guard_or_false(size == 1)  # Nothing is reduced or broadcast along such an axis.
    return plan
