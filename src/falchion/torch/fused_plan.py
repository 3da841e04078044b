"""The derived gradient of a stored call, for given types and shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from falchion.arrays import Layout
from falchion.core.dtypes import as_dtype
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.ops.gradients import GradientPlan
from falchion.torch.fake import example_of
from falchion.torch.stored_calls import parse_call, site_of

Form = tuple[torch.dtype, tuple[int, ...]]


class Plan(GradientPlan):
    def __init__(
        self, call: str, forms: Sequence[Form], bools: int, ints: int, wanted: Sequence[int]
    ) -> None:
        self.call, (self.operation, args, keywords) = call, parse_call(call)
        count = len(forms) - len(DEFINITIONS[self.operation].operands)
        self.scalar_names = args[count:]
        layouts = [Layout.dense(as_dtype(dtype, "a tensor"), shape) for dtype, shape in forms]
        scalars = [False] * bools + [0] * ints + [0.0] * (len(self.scalar_names) - bools - ints)
        request = site_of(call).describe(*layouts, (), bools, ints, scalars=scalars).request()
        super().__init__(request, keywords["epilogue"], args[:count], wanted)
        self.is_nchw = self.operator.keywords.get("layout") == "NCHW"


_plan = functools.lru_cache(maxsize=MAX_PREPARED_CALLS)(Plan)


def plan_of(call: str, forms: Sequence[tuple[torch.dtype, Any]], *others: Any) -> Plan:
    """Symbolic sizes give the plan for their examples, which saves and takes the same arrays."""
    if all(type(size) is int for _, shape in forms for size in shape):
        return _plan(call, tuple(forms), *others)
    plan = _plan(call, tuple([(dtype, example_of(shape)) for dtype, shape in forms]), *others)
    for size in plan.operator.result_shape(*[shape for _, shape in forms[: len(plan.operands)]]):
        guard_or_false(size == 1)  # Nothing is reduced or broadcast along such an axis.
    return plan
