"""The same functions on real arrays, computed on the host with NumPy: references, not fast paths."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from falchion.core.dtypes import F32, F64, DType, as_dtype
from falchion.core.errors import ArgumentError
from falchion.fusion import evaluation
from falchion.fusion.dynamo import in_dynamo, untraced
from falchion.fusion.operations import (
    REDUCERS,
    Array,
    as_number,
    check_bitcast,
    check_constant,
    check_take,
    partial_type,
    types_of,
)
from falchion.fusion.shaping import ShapeRules


def on_host(function: Callable[..., Array], *given: Any) -> Any:
    """Calls `function` with NumPy arrays and Python numbers. The result is of the given arrays' kind."""
    if in_dynamo():  # It would turn this NumPy into PyTorch.
        return untraced(on_host)(function, *given)
    torch = sys.modules.get("torch")
    tensors = [x for x in given if torch and isinstance(x, torch.Tensor)]
    operands = [_to_numpy(x, any(x is tensor for tensor in tensors)) for x in given]
    try:
        result = function(*operands)
    except ValueError as error:  # NumPy's own words on shapes and axes.
        raise ArgumentError(str(error)) from None
    if not torch or not tensors:
        return result[()]
    # PyTorch and NumPy exchange bf16 and fp8 only as integers.
    bits = torch.from_numpy(np.array(result).view(f"i{result.itemsize}"))
    return bits.view(getattr(torch, result.dtype.name)).to(tensors[0].device)


def _to_numpy(x: Any, is_tensor: bool) -> Any:
    if is_tensor:
        dtype = as_dtype(x.dtype, "a tensor")
        integer = getattr(sys.modules["torch"], f"int{8 * dtype.size}")
        return x.detach().cpu().resolve_neg().view(integer).numpy().view(dtype.numpy)
    number = as_number(x)
    if number is not None:
        return check_constant(number)
    array = np.asarray(x.get() if type(x).__module__.startswith("cupy") else x)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def apply(op: str, given: Sequence[Any]) -> Any:
    def compute(*operands: Any) -> Array:
        kinds = [
            as_dtype(x.dtype, f"an operand of {op}") if isinstance(x, np.ndarray) else x for x in operands
        ]
        arrays = [kind for kind in kinds if isinstance(kind, DType)]
        # Numbers alone, as in fl.sqrt(2), keep Python's precision.
        types, result = types_of(op, kinds, F32 if arrays else F64)
        converted = [
            evaluation.convert(np.asarray(x), dtype) for x, dtype in zip(operands, types, strict=True)
        ]
        value = evaluation.compute(op, converted, result)
        floats = {dtype for dtype in arrays if dtype.is_float}
        return evaluation.convert(value, floats.pop()) if result is F32 and len(floats) == 1 else value

    return on_host(compute, *given)


def bitcast(x: Any, dtype: Any) -> Any:
    def view(array: Any) -> Array:
        target = as_dtype(dtype, "the target of bitcast")
        check_bitcast(as_dtype(np.asarray(array).dtype, "the operand of bitcast"), target)
        return np.asarray(array).view(target.numpy)

    return on_host(view, x)


def take(table: Any, index: Any) -> Any:
    def look_up(table: Any, index: Any) -> Array:
        check_take(np.shape(table), as_dtype(np.asarray(index).dtype, "the index of fl.take"))
        return np.asarray(np.take(table, index, mode="clip"))

    return on_host(look_up, table, index)


def split(x: Any, axis: int, part: int) -> Any:
    def half(array: Any) -> Array:
        return np.split(np.asarray(array), 2, ShapeRules().split(np.shape(array), axis, part)[1])[part]

    return on_host(half, x)


def join(op: str, values: Sequence[Any], axis: int) -> Any:
    def joined(first: Any, second: Any) -> Array:
        both = [x if np.ndim(x) else np.full_like(y, x) for x, y in ((first, second), (second, first))]
        return np.asarray(getattr(np, op)(both, axis))

    return on_host(joined, *values)


def reduce(reduction: str, x: Any, axis: Any, keepdims: bool) -> Any:
    def compute(operand: Any) -> Array:
        array = np.asarray(operand)
        dtype = partial_type(reduction, as_dtype(array.dtype, f"the operand of {reduction}"), F32)
        _, axes = ShapeRules().reduce(reduction, array.shape, axis, keepdims)
        array = evaluation.convert(array, dtype)
        if REDUCERS[reduction].gives_index:
            return np.asarray(getattr(np, reduction)(array, axis, keepdims=keepdims), np.int64)
        return evaluation.convert(evaluation.reduce(reduction, array, axes, keepdims), dtype)

    return on_host(compute, x)
