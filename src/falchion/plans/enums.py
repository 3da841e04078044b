"""The names that plans are configured with."""

from enum import Enum, auto
from typing import Any, TypeVar

from falchion.core.errors import ArgumentError


class DataType(Enum):
    void = auto()
    f16 = auto()
    bf16 = auto()
    f32 = auto()
    tf32 = auto()
    f64 = auto()
    s8 = auto()
    u8 = auto()
    s32 = auto()
    e4m3 = auto()
    e5m2 = auto()


class LayoutType(Enum):
    RowMajor = auto()
    ColumnMajor = auto()
    TensorNHWC = auto()


class OpcodeClass(Enum):
    Simt = auto()
    TensorOp = auto()


class MathOperation(Enum):
    multiply_add = auto()
    multiply_add_saturate = auto()
    multiply_add_mixed_input_upcast = auto()
    multiply_add_fast_f32 = auto()


class KernelScheduleType(Enum):
    ScheduleAuto = auto()
    Multistage = auto()
    Tma = auto()
    TmaWarpSpecialized = auto()
    TmaWarpSpecializedPingpong = auto()
    TmaWarpSpecializedCooperative = auto()
    TmaWarpSpecializedFP8FastAccum = auto()
    TmaWarpSpecializedPingpongFP8FastAccum = auto()
    TmaWarpSpecializedCooperativeFP8FastAccum = auto()
    CpAsyncWarpSpecialized = auto()
    CpAsyncWarpSpecializedPingpong = auto()
    CpAsyncWarpSpecializedCooperative = auto()


class EpilogueScheduleType(Enum):
    ScheduleAuto = auto()
    NoSmemWarpSpecialized = auto()
    TmaWarpSpecialized = auto()
    TmaWarpSpecializedCooperative = auto()


class TileSchedulerType(Enum):
    Default = auto()
    Persistent = auto()
    StreamK = auto()


class ConvKind(Enum):
    Fprop = auto()
    Dgrad = auto()
    Wgrad = auto()


class ConvMode(Enum):
    """For `Conv2DProblemSize` only: plans compute cross-correlations."""

    CrossCorrelation = auto()
    Convolution = auto()


class SplitKMode(Enum):
    Serial = auto()
    Parallel = auto()


class IteratorAlgorithm(Enum):
    Analytic = auto()
    Optimized = auto()
    FixedChannels = auto()
    FewChannels = auto()


class StrideSupport(Enum):
    Strided = auto()
    Unity = auto()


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
