"""Turing and Volta: the multistage loop with their own MMAs, and with loads through registers."""

from typing import ClassVar

from falchion.codegen.families.sm80 import Sm80
from falchion.codegen.kernel import STEP_BYTES, Tile
from falchion.core.dtypes import F16, I8, U8, DType
from falchion.core.target import Target
from falchion.lowering.traits import Traits

# For the cost model: f16 multiply-adds in a clock of one SM, from both GPUs' specifications.
MULTIPLY_ADDS = 512.0


class Sm75(Sm80):
    family = "sm75"
    replaced_from = 80
    OLDEST_GPU = 75
    RUN = "sm75::run"
    SPREADS_COPIES = False  # It would spill registers.
    CHAINS_ADDRESSES = False  # A plain load would forget that the address is global.
    TYPES: ClassVar[tuple[DType, ...]] = (F16, I8, U8)

    @classmethod
    def why_unavailable(cls, traits: Traits, target: Target) -> str | None:
        dtype = cls.multiplied_types(traits, target)[0]
        lacks = None if dtype in cls.TYPES else f"its tensor cores do not multiply {dtype}"
        return lacks or super().why_unavailable(traits, target)

    @classmethod
    def _multiplies_fp8(cls, traits: Traits, target: Target) -> bool:
        return False

    @classmethod
    def tiles(cls, traits: Traits, target: Target, schedule: str) -> list[Tile]:
        """A whole step waits in registers, so a large tile has room for only a short one."""
        short = cls.step_depth(traits, target, STEP_BYTES // 2)
        return [
            (m, n, k if m + n <= 128 or cls.transform_of(traits, (m, n, k)) else short)
            for m, n, k in super().tiles(traits, target, schedule)
        ]

    def _most_useful_stages(self) -> int:
        return 2  # Only the step in registers is in flight.

    @property
    def instruction_shape(self) -> Tile:
        return (16, 8, 8) if self.a.dtype is F16 else (8, 8, 16)

    @property
    def multiply_adds(self) -> float:
        return MULTIPLY_ADDS * 2 / self.a.dtype.size


class Sm70(Sm75):
    family = "sm70"
    replaced_from = 75
    OLDEST_GPU = 70
    MATH = "VoltaMath"
    RUN = "sm70::run"
    SPREADS_COPIES = True  # Here it saves registers.
    TYPES = (F16,)
    LARGEST_TRANSFORM_TILES = NARROW_TILES = ()  # A transform makes the fragments of the later MMAs.

    @property
    def instruction_shape(self) -> Tile:
        return 8, 8, 4

    @property
    def feed_bytes(self) -> int:
        return 2 * super().feed_bytes  # Two quad pairs read each element.
