"""Turns what was set on a plan into a precision and a `Config`."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from falchion import tuner
from falchion.codegen.families import FAMILIES, families_for
from falchion.core.config import FAMILY_NAMES, Config
from falchion.core.dtypes import F32, FP8, HALF, INT8, DType
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem, ProblemList
from falchion.core.target import Target
from falchion.lowering import Lowered, LoweredList, lower
from falchion.plans.enums import KernelScheduleType, MathOperation, OpcodeClass, Swizzle, TileSchedulerType
from falchion.plans.environment import logger
from falchion.plans.tiles import TileDescription, near_shapes, oriented

BANDS: dict[Swizzle, int] = {
    swizzle: 1 if "Horizontal" in swizzle.name else int(swizzle.name[-1])
    for swizzle in Swizzle
    if swizzle is not Swizzle.ThreadblockSwizzleStreamK
}
_CLASS_FAMILIES = {OpcodeClass.Simt: ("simt",), OpcodeClass.TensorOp: ("sm90", "sm80", "sm75", "sm70")}
_MULTISTAGE_FAMILIES = ("sm80", "sm75", "sm70", "simt")


@dataclass(frozen=True)
class Options:
    """None means "not set". The constructor refuses combinations that no GPU can run."""

    a: DType
    b: DType
    tf32: bool = False  # Whether A and B were declared as DataType.tf32.
    cc: int | None = None
    kernel_cc: int | None = None
    opclass: OpcodeClass | None = None
    math_operation: MathOperation | None = None
    swizzle: Swizzle | None = None
    split_k: int | None = None
    tile: TileDescription = field(default_factory=TileDescription)
    logged: set[str] = field(default_factory=set, compare=False, repr=False)  # Each message is given once.

    def __post_init__(self) -> None:
        a, b = self.a, self.b
        needs = {
            MathOperation.multiply_add_fast_f32: (a is F32, "float32"),
            MathOperation.multiply_add_saturate: (a in INT8 and b in INT8, "8-bit integer"),
            MathOperation.multiply_add_mixed_input_upcast: (self._is_mixed, "one 8-bit and one 16-bit"),
        }
        operands = f"A is {a.numpy} and B is {b.numpy}"
        if self.math_operation in needs and not needs[self.math_operation][0]:
            raise ConfigError(
                f"{self.math_operation} is for {needs[self.math_operation][1]} operands; {operands}"
            )
        if self.precision == "fast_fp8" and not (a in FP8 and b in FP8):
            raise ConfigError(f"{self.tile.kernel_schedule} is for fp8 operands; {operands}")
        self.configs(column_major=False)

    @property
    def _is_mixed(self) -> bool:
        return (self.a in HALF) != (self.b in HALF)

    @property
    def effective_math_operation(self) -> MathOperation:
        mixed = MathOperation.multiply_add_mixed_input_upcast
        return self.math_operation or (mixed if self._is_mixed else MathOperation.multiply_add)

    @property
    def _schedule(self) -> str:
        return (self.tile.kernel_schedule or KernelScheduleType.ScheduleAuto).name

    @property
    def precision(self) -> str | None:
        if self._schedule.endswith("FP8FastAccum"):
            return "fast_fp8"
        if self.math_operation is MathOperation.multiply_add_fast_f32:
            return "3xtf32"
        on_tensor_cores = self.opclass is OpcodeClass.TensorOp or (self.tf32 and self.opclass is None)
        return "tf32" if self.a is F32 and on_tensor_cores else None

    def _families(self) -> list[str]:
        """The kernel families that every option allows, fastest first."""
        allowed: dict[str, tuple[str, ...]] = {}
        if (capability := self.kernel_cc or self.cc) and capability < 90:
            name = "kernel_cc" if self.kernel_cc else "cc"
            own = "sm80" if capability >= 80 else "sm75" if capability >= 75 else "sm70"
            allowed[f"{name}={capability}"] = (own, "simt")
        if self.opclass:
            allowed[str(self.opclass)] = _CLASS_FAMILIES[self.opclass]
        if self.precision == "3xtf32":
            allowed[str(self.math_operation)] = ("sm80",)
        if instruction := self.tile.math_instruction:
            allowed[f"a tile for {instruction.opcode_class}"] = _CLASS_FAMILIES[instruction.opcode_class]
        if self._schedule != "ScheduleAuto":
            multistage = self._schedule == "Multistage"
            allowed[str(self.tile.kernel_schedule)] = _MULTISTAGE_FAMILIES if multistage else ("sm90",)
        if self.tile.tile_scheduler is TileSchedulerType.Persistent:
            allowed[str(self.tile.tile_scheduler)] = ("sm90",)
        families = [family for family in FAMILY_NAMES if all(family in some for some in allowed.values())]
        if not families:
            reasons = "; ".join(f"{option} needs {' or '.join(some)}" for option, some in allowed.items())
            raise ConfigError(f"no kernel family has all that is set: {reasons}")
        return families

    def configs(self, column_major: bool) -> list[Config]:
        """The configs that honour the options, best first. A column-major D is fast only with `swap`."""
        tile, families = self.tile, self._families()
        stream_k = (
            self.swizzle is Swizzle.ThreadblockSwizzleStreamK
            or tile.tile_scheduler is TileSchedulerType.StreamK
        )
        # A user who names a tile wants that kernel at every size, so K is then split only on request.
        fixed = stream_k or tile.threadblock_shape or tile.tile_scheduler is TileSchedulerType.Persistent
        common = Config(
            stages=tile.stages or None,
            schedule=next(
                (kind.lower() for kind in ("Pingpong", "Cooperative") if kind in self._schedule), None
            ),
            split_k=self.split_k or (1 if fixed else None),
            stream_k=stream_k if fixed else None,
            band=BANDS.get(self.swizzle) if self.swizzle else None,
        )
        has_sides = tile.threadblock_shape or (tile.cluster_shape and len(set(tile.cluster_shape[:2])) > 1)
        shapes = {"tile": tile.threadblock_shape, "cluster": tile.cluster_shape and tile.cluster_shape[:2]}
        found = []
        for swap in (column_major, not column_major) if has_sides else (None,):
            sides: dict[str, Any] = {name: oriented(shape, swap) for name, shape in shapes.items() if shape}
            found.append(Config(**common.given() | sides, swap=swap))
        if len(families) == len(FAMILY_NAMES) and not has_sides:
            return found
        # The family matters more for speed than `swap` does.
        return [replace(config, family=family) for family in families for config in found]

    def choose(
        self, problem: Problem | ProblemList, target: Target, column_major: bool
    ) -> tuple[Config, Config]:
        """The first of `configs` that can run, both as given and with every field filled in."""
        capability = target.capability
        if self.kernel_cc and (self.kernel_cc > capability or self.kernel_cc == 90 != capability):
            raise ConfigError(f"kernel_cc is {self.kernel_cc}, and such kernels do not run on {target.arch}")
        lowered = lower(problem, target)
        try:
            return self._first_to_run(lowered, column_major)
        except ConfigError:
            if found := self._nearest(lowered, column_major):
                return found
            raise

    def _nearest(self, lowered: Lowered | LoweredList, column_major: bool) -> tuple[Config, Config] | None:
        """CUTLASS has tiles that Falchion lacks. One that it would refuse too stays refused."""
        if not (shape := self.tile.threadblock_shape):
            return None
        m, n, k = shape
        needed = (self.tile.stages or 2) * k * (m * self.a.size + n * self.b.size)
        if m % 8 or n % 8 or k % 4 or needed > lowered.target.shared_bytes:
            return None
        for other in near_shapes(shape):
            with suppress(ConfigError):
                options = replace(self, tile=replace(self.tile, threadblock_shape=other))
                found = options._first_to_run(lowered, column_major)
                message = f"No kernel has the tile {list(shape)} with these options, so {list(other)} runs."
                if message not in self.logged:
                    self.logged.add(message)
                    logger.warning(message)
                return found
        return None

    def _first_to_run(self, lowered: Lowered | LoweredList, column_major: bool) -> tuple[Config, Config]:
        target, refusals = lowered.target, []
        families = None, *families_for(self.kernel_cc or self.cc or target.capability)
        configs = [config for config in self.configs(column_major) if config.family in families]
        # The most useful error comes from a family that the GPU supports.
        usable = [
            c
            for c in configs
            if not (c.family and FAMILIES[c.family].why_unavailable(lowered.main().traits, target))
        ]
        for config in usable or configs:
            try:
                return config, tuner.choose(lowered, config).config
            except ConfigError as refusal:
                refusals.append(refusal)
        raise refusals[0]
