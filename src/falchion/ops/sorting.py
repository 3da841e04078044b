"""The operator behind torch/sorting.py, for the devices that run kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from falchion.codegen.program import Program
from falchion.codegen.sorting import sorting_program
from falchion.core.dtypes import I32
from falchion.fusion.tracer import Output
from falchion.ops.operator import Operator
from falchion.ops.request import Request


class _SortRequest(Request):
    problem: Any = None
    operation: Any = None

    def _trace(self, epilogue: Any) -> tuple[Sequence[Output], bool]:
        assert isinstance(self.signature.operator, Sort)
        (keys, values), count = self.tensors, self.signature.operator.count
        forms = ((keys.elements,), I32), ((keys.elements,), values.dtype), (keys.shape, I32), ((count,), I32)
        return [Output(*form, (), None) for form in forms], False

    def generate(self) -> tuple[None, Program]:
        return None, sorting_program(*self.tensors)


@dataclass(frozen=True)
class Sort(Operator):
    count: int
    operands = ("keys", "values")
    request = _SortRequest
