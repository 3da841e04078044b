"""A kernel's shape, in the CUTLASS interface's terms."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import log2, prod
from typing import Any

from falchion.codegen.families import kernel_for
from falchion.core.config import Config
from falchion.core.errors import ArgumentTypeError, ConfigError
from falchion.lowering import Lowered, LoweredList
from falchion.plans.enums import (
    DataType,
    EpilogueScheduleType,
    KernelScheduleType,
    MathOperation,
    OpcodeClass,
    TileSchedulerType,
    member,
)
from falchion.plans.tensors import DATA_TYPES

_ENUMS: dict[str, Any] = {
    "kernel_schedule": KernelScheduleType,
    "epilogue_schedule": EpilogueScheduleType,
    "tile_scheduler": TileSchedulerType,
}


@dataclass
class MathInstruction:
    instruction_shape: list[int]
    element_a: DataType
    element_b: DataType
    element_accumulator: DataType
    opcode_class: OpcodeClass
    math_operation: MathOperation


@dataclass
class TileDescription:
    """Shapes are (M, N, K). A field left as None is chosen, and so are zero `stages`.

    `warp_count`, `instruction_shape` and `epilogue_schedule` are hints: they are checked for form, and the
    kernel's own follow from its tile. Of `math_instruction`, only `opcode_class` is read.
    """

    threadblock_shape: Sequence[int] | None = None
    stages: int | None = None
    warp_count: Sequence[int] | None = None
    math_instruction: MathInstruction | None = None
    cluster_shape: Sequence[int] | None = None
    kernel_schedule: KernelScheduleType | None = None
    epilogue_schedule: EpilogueScheduleType | None = None
    tile_scheduler: TileSchedulerType | None = None
    instruction_shape: Sequence[int] | None = None

    def procedural_name(self) -> str:
        """The cluster, M x N, and K x stages. A field that is left to be chosen counts as 0."""
        (m, n, k), cluster = self.threadblock_shape or (0, 0, 0), self.cluster_shape or (1, 1, 1)
        return f"{'x'.join(map(str, cluster))}_{m}x{n}_{k}x{self.stages or 0}"

    def __str__(self) -> str:
        values = vars(self) | {
            "math_instruction": self.math_instruction and self.math_instruction.opcode_class
        }
        lines = [f"  {name}: {value}" for name, value in values.items() if value is not None]
        return "\n".join(["{", *lines, "}"])


def read_tile(given: Any, current: TileDescription | None) -> TileDescription | None:
    """The object itself, or `current` with a dict's changes. Its fields are checked and normalised."""
    names = [field.name for field in fields(TileDescription)]
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in names]:
            raise ConfigError(f"tile_description has {unknown}; expected keys among {names}")
        given = replace(current or TileDescription(), **given)
    if given is None:
        return None
    if not isinstance(given, TileDescription):
        raise ArgumentTypeError(f"tile_description is {given!r}; expected a TileDescription or a dict")
    for name in names:
        if (value := getattr(given, name)) is not None:
            setattr(given, name, _read_field(name, value))
    return given


def _read_field(name: str, value: Any) -> Any:
    if name in _ENUMS:
        return member(_ENUMS[name], value, name)
    if name == "math_instruction":
        if not isinstance(value, MathInstruction) or not isinstance(value.opcode_class, OpcodeClass):
            raise ConfigError(f"math_instruction is {value!r}; expected one from tile_descriptions()")
        return value
    if name == "stages":
        if not _is_count(value, 0):
            raise ConfigError(f"stages is {value!r}; expected a count, or 0 to have it chosen")
        return operator.index(value)
    if not isinstance(value, list | tuple) or len(value) != 3 or not all(_is_count(x, 1) for x in value):
        raise ConfigError(f"{name} is {value!r}; expected three positive integers")
    if name == "cluster_shape" and value[2] != 1:
        raise ConfigError(f"cluster_shape is {value!r}; expected 1 along K")
    return [operator.index(side) for side in value]


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and operator.index(value) >= least


def oriented(shape: Sequence[int], swap: bool | None) -> list[int]:
    """Converts between the GEMM's (M, N, ...) and the kernel's, which with `swap` computes the transpose."""
    return [shape[1], shape[0], *shape[2:]] if swap else list(shape)


def near_shapes(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Other tiles, from the nearest. K matters least, and of two as near the smaller comes first."""

    def distance(other: tuple[int, ...]) -> tuple[float, int]:
        m, n, k = (abs(log2(one / two)) for one, two in zip(shape, other, strict=True))
        return 8 * (m + n) + k, prod(other)

    sides = [
        {side, *(2**power for power in range(least, 9))} for side, least in zip(shape, (4, 4, 2), strict=True)
    ]
    return sorted(itertools.product(*sides), key=lambda other: (distance(other), other))[1:]


def describe(config: Config, lowered: Lowered | LoweredList, math: MathOperation) -> TileDescription:
    """The `TileDescription` that selects this complete config."""
    gemm = lowered.main()
    kernel = kernel_for(lowered.main(config.swap).traits, config, lowered.target)
    (m, n, _), threads = kernel.tile, kernel.threads
    instruction, accumulator = oriented(kernel.instruction_shape, config.swap), DATA_TYPES[kernel.accumulator]
    schedule = KernelScheduleType.Multistage
    if kernel.uses_tma:
        kind = "Pingpong" if kernel.pingpong else "Cooperative"
        fast = "FP8FastAccum" if gemm.precision == "fast_fp8" else ""
        schedule = KernelScheduleType[f"TmaWarpSpecialized{kind}{fast}"]
    a, b = DATA_TYPES[gemm.a.tensor.dtype], DATA_TYPES[gemm.b.tensor.dtype]
    if gemm.precision == "tf32":
        a = b = DataType.tf32
    opclass = OpcodeClass.TensorOp if kernel.has_tensor_cores else OpcodeClass.Simt
    return TileDescription(
        threadblock_shape=oriented(kernel.tile, config.swap),
        stages=kernel.stages,
        warp_count=oriented([m // threads.warp_rows, n // threads.warp_columns, 1], config.swap),
        math_instruction=MathInstruction(list(instruction), a, b, accumulator, opclass, math),
        cluster_shape=oriented([*kernel.cluster, 1], config.swap),
        kernel_schedule=schedule,
        epilogue_schedule=EpilogueScheduleType.ScheduleAuto,
        tile_scheduler=TileSchedulerType.StreamK if config.stream_k else TileSchedulerType.Default,
        instruction_shape=instruction,
    )
