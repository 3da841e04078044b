"""The prologue that a scaled operand stands for."""

from collections.abc import Callable, Mapping
from typing import Any

from falchion.core.blocked import Blocked, stored
from falchion.core.dtypes import FP8, HALF, INT8, U8, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.prologue import arriving_type
from falchion.core.tensor import Tensor, ceil_div
from falchion.fusion import functions as fl
from falchion.fusion.parameters import Role, call_by_name


def check_scaled(name: str, values: Tensor, parts: Mapping[str, Any]) -> None:
    own = arriving_type(values)
    if own not in FP8 + INT8:
        raise ArgumentTypeError(
            f"{name}.values has type {own.numpy}; expected fp8, int8, uint8 or the result of fl.packed"
        )
    if len(values.shape) < 2:
        raise ArgumentError(f"{name}.values has shape {values.shape}; expected at least two axes")
    for part, x in parts.items():
        if not isinstance(x, Blocked):
            raise ArgumentError(f"args has '{name}.{part}'; expected that to come from fl.scaled")
        shape, block = stored(x).shape, x.blocks[-2:]
        expected = (*values.shape[:-2], *map(ceil_div, values.shape[-2:], block))
        shared = all(own in (1, full) for own, full in zip(shape[-3::-1], expected[-3::-1], strict=False))
        if shape[-2:] != expected[-2:] or len(shape) > len(expected) or not shared:
            raise ArgumentError(
                f"{name}.{part} has shape {shape}; expected {expected}, one value for each block of {block} "
                f"in {values.shape}"
            )
    if not ((dtype := parts["scales"].dtype).is_float or (dtype is U8 and own in FP8)):
        raise ArgumentTypeError(
            f"{name}.scales has type {dtype.numpy}; expected floats, or e8m0 if the values are fp4 or fp8"
        )


def _from_e8m0(exponent: Any) -> Any:
    """As bf16, which has the same exponent. 0 stands for 2**-127 and 255 for NaN."""
    bits = fl.maximum(exponent.astype("i32") << 7, 0x40) | fl.where(exponent == 255, 0x40, 0)
    return bits.astype("i16").bitcast("bf16")


def dequantising(
    name: str, parts: Mapping[str, Any], dtype: DType, then: Any, role: Role
) -> Callable[..., Any]:
    """`dtype` is what the operand is multiplied as. `then` is the user's own prologue for it, or None."""

    def dequantised(values: Any, /, **args: Any) -> Any:
        scales, zeros = args.pop(f"{name}.scales"), args.pop(f"{name}.zeros", None)
        if zeros is not None:
            values = values.astype("f32") - zeros
            if dtype in HALF and parts["zeros"].dtype is dtype:  # As in PyTorch. Whole numbers stay exact.
                values = values.astype(dtype.name)
        values = values * (_from_e8m0(scales) if parts["scales"].dtype is U8 else scales)
        return values if then is None else call_by_name(then, values, args, role)

    return dequantised
