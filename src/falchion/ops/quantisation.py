"""The operators behind `fl.quantize` and a scaled operand's `dequantize`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from falchion import codegen, devices
from falchion.arrays import Kind, Layout
from falchion.arrays.encoded import swapped
from falchion.codegen.program import Program
from falchion.codegen.quantisation import quantisation_program
from falchion.core.dtypes import F32, F64, HALF, U8, DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.memo import cached_property
from falchion.core.problem import MAX_EXTENT, Problem
from falchion.core.prologue import Prologue
from falchion.core.quantisation import FORMATS, Format, Quantisation
from falchion.core.tensor import Tensor, ceil_div
from falchion.fusion.tracer import Output
from falchion.ops.operator import Operator, Sizes
from falchion.ops.prologues import Tracing
from falchion.ops.request import Request

_FLOATS = (*HALF, F32, F64)


def _output(shape: Sizes, dtype: DType) -> Output:
    return Output(tuple(shape), dtype, (), None)


def _check_extents(name: str, shape: Sizes) -> None:
    if max(shape[-2:], default=0) > MAX_EXTENT:
        raise ArgumentError(f"{name} has shape {shape}; expected at most {MAX_EXTENT} rows and columns")


class _QuantizeRequest(Request):
    @property
    def _operator(self) -> "Quantize":
        assert isinstance(self.signature.operator, Quantize)
        return self.signature.operator

    def _trace(self, epilogue: Any) -> tuple[Sequence[Output], bool]:
        (x,), operator = self.tensors, self._operator
        if type(x) is not Tensor or x.dtype not in _FLOATS:
            raise ArgumentTypeError(f"x has type {x.dtype.numpy}; expected plain floats of at least 16 bits")
        if len(x.shape) < 2:
            raise ArgumentError(f"x has shape {x.shape}; expected at least two axes")
        _check_extents("x", x.shape)
        axis = -1 - operator.is_turned
        if operator.format.packing == 2 and (
            x.shape[axis] % 2 or min(operator.block[axis], x.shape[axis]) % 2
        ):
            raise ArgumentError(
                f"x has shape {x.shape} and block is {operator.block}; expected both to be even along "
                f"axis {axis}, where two 4-bit values share a byte"
            )
        outputs = [_output(*result) for result in operator.results(x.shape, x.dtype)]
        if (blocks := math.prod(outputs[1].shape)) > MAX_EXTENT:
            raise ArgumentError(f"x has {blocks} blocks of {operator.block}; expected at most {MAX_EXTENT}")
        return outputs, False

    def _new_layout(self, kind: Kind, dtype: DType, shape: tuple[int, ...], gpu: int | None) -> Layout:
        is_scales = (
            len(self.layouts) == 2 and kind.allocates_any_order and self._operator.has_scales_by_column
        )
        return Layout.dense(dtype, shape, gpu, swapped(range(len(shape))) if is_scales else ())

    @cached_property
    def problem(self) -> Any:
        (x, values, scales, *zeros), operator = self.tensors, self._operator
        x, block = (x.transposed(), operator.block[::-1]) if operator.is_turned else (x, operator.block)
        block = tuple(map(min, block, x.shape[-2:]))
        return Quantisation(x, values, scales, zeros[0] if zeros else None, operator.format, block)

    def generate(self) -> tuple[None, Program | None]:
        return None, quantisation_program(self.problem) if devices.get_target(self.device) else None


@dataclass(frozen=True)
class Quantize(Operator):
    """Its results are the values, the scales and any zero points: those of the transpose, if `is_turned`."""

    dtype: str
    block: tuple[int, ...]
    operands = ("x",)
    request = _QuantizeRequest

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def is_turned(self) -> bool:
        """A block's longer side is taken for K, along which a mainloop wants the values contiguous."""
        return self.block[0] > self.block[1]

    @property
    def has_scales_by_column(self) -> bool:
        """The fp8 mainloop reads one K step's scales together."""
        return self.format.stored.is_float and min(self.block) == 1

    def results(self, shape: Sizes, dtype: DType) -> list[tuple[Sizes, DType]]:
        (*batch, m, n), form = swapped(shape) if self.is_turned else shape, self.format
        counts = *batch, ceil_div(m, min(self.block)), ceil_div(n, max(self.block))
        parts = [
            ((*batch, m, n // form.packing), form.stored),
            (counts, form.scale_type(dtype)),
            (counts, U8),
        ]
        return [*parts[: 2 + form.has_zeros]]


class _DequantizeRequest(Request):
    def _trace(self, epilogue: Any) -> tuple[Sequence[Output], bool]:
        dtype = as_dtype(self.signature.out_dtype, "dtype")
        if dtype not in _FLOATS:
            raise ArgumentTypeError(f"dtype is {dtype.numpy}; expected a float type of at least 16 bits")
        values = self.tensors[0]
        _check_extents("the scaled operand", values.shape)
        # The values are dequantised as they would be beside an operand of this type.
        other = Tensor(0, dtype, (), ())
        self.hooks = Tracing(None, [values, other], self._arguments())
        return [_output(values.shape, dtype)], True

    def _new_layout(self, kind: Kind, dtype: DType, shape: tuple[int, ...], gpu: int | None) -> Layout:
        return Layout.dense(dtype, shape, gpu)

    @property
    def _into_result(self) -> Prologue:
        prologue = self.hooks.prologues[0]
        assert prologue
        return replace(prologue, result=self.tensors[-1])

    @cached_property
    def problem(self) -> Problem:
        return Problem.of_prologue(self._into_result)

    def generate(self) -> tuple[None, Program | None]:
        target = devices.get_target(self.device)
        return None, codegen.prologue_program(self._into_result, target) if target else None


class _Dequantize(Operator):
    operands = ("values",)
    request = _DequantizeRequest


DEQUANTIZE = _Dequantize()
