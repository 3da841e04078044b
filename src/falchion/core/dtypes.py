"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from falchion.core.errors import ArgumentTypeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One object exists for each type, so they compare and hash by identity."""

    name: str  # Also the type's name in kernel source.
    numpy: np.dtype[Any]
    is_float: bool

    @cached_property
    def size(self) -> int:
        return self.numpy.itemsize

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name, "dtype")


F16 = DType("f16", np.dtype(np.float16), True)
BF16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), True)
F32 = DType("f32", np.dtype(np.float32), True)
F64 = DType("f64", np.dtype(np.float64), True)
E4M3 = DType("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), True)
E5M2 = DType("e5m2", np.dtype(ml_dtypes.float8_e5m2), True)
I8 = DType("i8", np.dtype(np.int8), False)
U8 = DType("u8", np.dtype(np.uint8), False)
I16 = DType("i16", np.dtype(np.int16), False)
U16 = DType("u16", np.dtype(np.uint16), False)
I32 = DType("i32", np.dtype(np.int32), False)
U32 = DType("u32", np.dtype(np.uint32), False)
I64 = DType("i64", np.dtype(np.int64), False)
BOOL = DType("bool", np.dtype(np.bool_), False)

DTYPES = (F16, BF16, F32, F64, E4M3, E5M2, I8, U8, I16, U16, I32, U32, I64, BOOL)
HALF = (F16, BF16)
FP8 = (E4M3, E5M2)
INT8 = (I8, U8)

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.numpy.name)}


def as_dtype(value: Any, argument: str) -> DType:
    """Reads a name such as "bf16" or "bfloat16", or a NumPy, CuPy, JAX or torch type."""
    if isinstance(value, DType):
        return value
    name = str(value).removeprefix("torch.")
    # NumPy would read "i16" or "f8" as a count of bytes, and None as float64.
    if not isinstance(value, str | None) and name not in _BY_NAME:
        try:
            name = np.dtype(value).name
        except (TypeError, ValueError):
            pass
    if name not in _BY_NAME:
        known = ", ".join(dtype.numpy.name for dtype in DTYPES)
        raise ArgumentTypeError(f"{argument} has type {name}; expected one of {known}")
    return _BY_NAME[name]
