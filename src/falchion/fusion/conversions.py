"""Conversions that depend on how a value was made, or on the type of the array that it is stored in."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from falchion.core.dtypes import BOOL, DType
from falchion.core.errors import ArgumentTypeError
from falchion.core.graph import Node
from falchion.fusion.evaluation import convert
from falchion.fusion.operations import constant_value

_BIT_OPERATIONS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "where", "pick"}
# Each gives a value that its operands' float type holds.
_EXACT_OPERATIONS = set("cast where negative absolute maximum minimum rint floor ceil trunc".split())


class _Part(IntEnum):
    """What a node is to a conversion to the integer type T. Bit operations give their operands' highest."""

    MASK = 0  # Of another type, and not made from accum.
    ARGUMENT = 1  # Of type T, and not made from accum.
    NUMBER = 2  # Of another type, and made from accum: so `accum & int8_mask` is not an int8.
    VALUE = 3  # Of type T, and made from accum.


class _Range(IntEnum):
    OWN = 0  # T holds it.
    BITS = 1  # T's width holds it, signed or unsigned, as int8's does 0x80.
    ARRAY = 2  # An array of a wider type. As a mask it counts as BITS: NumPy makes masks int64 unasked.
    WIDER = 3


class _Bits(NamedTuple):
    part: _Part
    range: _Range
    is_meant: bool = False  # Whether it left T's range on purpose, as `w & 0xFF` does.


def keeps_low_bits(nodes: Sequence[Node], position: int, dtype: DType) -> bool:
    """Whether a node is a value of `dtype` that masks have widened, and so must not saturate going back."""
    bits = _masked(nodes, position, dtype)
    return bits is not None and bits.part in (_Part.ARGUMENT, _Part.VALUE)


def is_widened_by_accident(nodes: Sequence[Node], position: int, dtype: DType) -> bool:
    """Whether it is such a value of accum, under masks that add no bits: as a number it is nonsense."""
    accidents = [(_Part.VALUE, extent, False) for extent in (_Range.BITS, _Range.ARRAY)]
    return _masked(nodes, position, dtype) in accidents


def _masked(nodes: Sequence[Node], position: int, dtype: DType) -> _Bits | None:
    last = nodes[position]
    if last.op not in _BIT_OPERATIONS or last.dtype.is_float or dtype.is_float or dtype is BOOL:
        return None
    found: list[_Bits] = []
    from_accum: list[bool] = []
    for node in nodes[: position + 1]:
        from_accum.append(node.op == "accum" or any(from_accum[arg] for arg in node.args))
        found.append(_bits(node, [(nodes[arg], found[arg]) for arg in node.args], from_accum[-1], dtype))
    return None if np.can_cast(last.dtype.numpy, dtype.numpy) else found[-1]


def _bits(node: Node, operands: list[tuple[Node, _Bits]], from_accum: bool, dtype: DType) -> _Bits:
    other = _Part.NUMBER if from_accum else _Part.MASK
    if node.dtype.is_float:
        return _Bits(other, _Range.WIDER)
    if node.op == "constant":
        number, limits = int(constant_value(node)), np.iinfo(dtype.numpy)
        fits = -(2 ** (limits.bits - 1)) <= number < 2**limits.bits
        if limits.min <= number <= limits.max:
            return _Bits(other, _Range.OWN)
        return _Bits(other, _Range.BITS if fits else _Range.WIDER)
    if node.dtype is dtype:
        return _Bits(_Part.VALUE if from_accum else _Part.ARGUMENT, _Range.OWN)
    if node.op == "cast" and np.can_cast(operands[0][0].dtype.numpy, node.dtype.numpy):
        return operands[0][1]
    if node.op not in _BIT_OPERATIONS:
        if np.can_cast(node.dtype.numpy, dtype.numpy):
            return _Bits(other, _Range.OWN)
        is_mask = node.op == "scalar" or (node.op == "left_shift" and operands[0][0].op == "constant")
        if is_mask or node.dtype.size == dtype.size:
            return _Bits(other, _Range.BITS)
        return _Bits(other, _Range.ARRAY if node.op == "input" else _Range.WIDER)

    parts, ranges, meant = zip(*[bits for _, bits in operands[node.op == "where" :]], strict=True)
    numbers = [bits for x, bits in operands if node.op == "bitwise_and" and x.op in ("constant", "scalar")]
    if node.op == "where" and max(parts) is not _Part.MASK:
        # It replaces a value and does not mask it: `where(c, accum, int8_array)` is no int8.
        numbers = [bits for _, bits in operands[1:] if bits.part in (_Part.MASK, _Part.NUMBER)]
        if any(bits.part is _Part.NUMBER or bits.range > _Range.BITS for bits in numbers):
            return _Bits(other, _Range.WIDER)
    return _Bits(max(parts), max(ranges), any(meant) or any(bits.range for bits in numbers))


def check_converted_once(first: DType | None, second: DType) -> None:
    if first and first is not second:
        raise ArgumentTypeError(
            f"a reduction is converted to {first.numpy} by astype and then to {second.numpy}; "
            "expected one type, since it is converted only as it is stored"
        )


def is_exact_in(nodes: Sequence[Node], position: int, dtype: DType) -> bool:
    """Whether a node only selects among values that the float type `dtype` holds."""
    exact: list[bool] = []
    for node in nodes[: position + 1]:
        if node.op == "constant":
            value = constant_value(node)
            exact.append(float(convert(value, dtype)) == float(value))
        else:
            selects = node.op in _EXACT_OPERATIONS and all(exact[arg] for arg in node.args)
            exact.append(selects or node.dtype in (dtype, BOOL))
    return exact[-1]
