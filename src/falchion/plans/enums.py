"""The names that plans are configured with."""

from enum import Enum
from typing import Any, TypeVar

from falchion.core.errors import ArgumentError

DataType = Enum("DataType", "void f16 bf16 f32 tf32 f64 s8 u8 s32 e4m3 e5m2 s4 u4")
LayoutType = Enum(
    "LayoutType", "RowMajor ColumnMajor TensorNHWC ColumnMajorInterleaved32 RowMajorInterleaved32"
)
INTERLEAVED = (LayoutType.ColumnMajorInterleaved32, LayoutType.RowMajorInterleaved32)
OpcodeClass = Enum("OpcodeClass", "Simt TensorOp")
MathOperation = Enum(
    "MathOperation",
    "multiply_add multiply_add_saturate multiply_add_mixed_input_upcast multiply_add_fast_f32",
)
KernelScheduleType = Enum(
    "KernelScheduleType",
    "ScheduleAuto Multistage Tma "
    "TmaWarpSpecialized TmaWarpSpecializedPingpong TmaWarpSpecializedCooperative "
    "TmaWarpSpecializedFP8FastAccum TmaWarpSpecializedPingpongFP8FastAccum "
    "TmaWarpSpecializedCooperativeFP8FastAccum "
    "CpAsyncWarpSpecialized CpAsyncWarpSpecializedPingpong CpAsyncWarpSpecializedCooperative",
)
EpilogueScheduleType = Enum(
    "EpilogueScheduleType",
    "ScheduleAuto NoSmemWarpSpecialized TmaWarpSpecialized TmaWarpSpecializedCooperative",
)
TileSchedulerType = Enum("TileSchedulerType", "Default Persistent StreamK")
ConvKind = Enum("ConvKind", "Fprop Dgrad Wgrad")
# For `Conv2DProblemSize` only: plans compute cross-correlations.
ConvMode = Enum("ConvMode", "CrossCorrelation Convolution")
SplitKMode = Enum("SplitKMode", "Serial Parallel")
IteratorAlgorithm = Enum("IteratorAlgorithm", "Analytic Optimized FixedChannels FewChannels")
StrideSupport = Enum("StrideSupport", "Strided Unity")
Swizzle = Enum(
    "Swizzle",
    "IdentitySwizzle1 IdentitySwizzle2 IdentitySwizzle4 IdentitySwizzle8 HorizontalSwizzle "
    "ThreadblockSwizzleStreamK "
    "StridedDgradIdentitySwizzle1 StridedDgradIdentitySwizzle4 StridedDgradHorizontalSwizzle",
)

E = TypeVar("E", bound=Enum)


def member(enum: type[E], value: Any, argument: str) -> E:
    """Reads a member, or its name with any case and underscores: "tensor_op" is `OpcodeClass.TensorOp`."""
    by_name = {item.name.replace("_", "").lower(): item for item in enum}
    found = by_name.get(value.replace("_", "").lower()) if isinstance(value, str) else value
    if not isinstance(found, enum):
        raise ArgumentError(
            f"{argument} is {value!r}; expected a {enum.__name__}: {', '.join(enum.__members__)}"
        )
    return found


def optional(enum: type[E], value: Any, argument: str) -> E | None:
    return None if value is None else member(enum, value, argument)
