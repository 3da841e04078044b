"""Ampere and later: the multistage loop with ldmatrix and mma.sync."""

from typing import ClassVar

from falchion.codegen.families.multistage import Multistage
from falchion.codegen.kernel import STEP_BYTES, Sides, Tile
from falchion.core.dtypes import F64, DType
from falchion.core.target import Target
from falchion.lowering.traits import Traits

# For the cost model: 16-bit multiply-adds in a clock of one SM.
MULTIPLY_ADDS = 1090.0


class Sm80(Multistage):
    family = "sm80"
    MATH = "TensorCoreMath"
    TILES: ClassVar[dict[str, Sides]] = {
        "cooperative": [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64)]
    }
    NARROW_TILES = ((128, 32), (128, 16), (64, 32), (64, 16))
    LARGEST_TRANSFORM_TILES = ((128, 64),)

    @classmethod
    def why_unavailable(cls, traits: Traits, target: Target) -> str | None:
        if target.capability < 80:
            return f"it needs sm_80 or later, and this is {target.arch}"
        return super().why_unavailable(traits, target)

    @classmethod
    def step_depth(cls, traits: Traits, target: Target, step_bytes: int = STEP_BYTES) -> int:
        """Compiled for Hopper, a full step's gathers in wgrad spill registers from the large tiles."""
        spills = target.has_wgmma and traits.reduces_over_pixels
        return super().step_depth(traits, target, step_bytes // 2 if spills else step_bytes)

    @property
    def is_preferred(self) -> bool:
        """The model has ties here. These are the tiles whose speed on large problems is known."""
        return self.tile[0] * self.tile[1] == (128 * 64 if self.a.dtype is F64 else 128 * 256)

    def _most_accumulators(self, words: int) -> int:
        return 128

    def _transposes_for_free(self, dtype: DType) -> bool:
        return dtype.size == 2  # With ldmatrix.

    @property
    def instruction_shape(self) -> Tile:
        return (8, 8, 4) if self.a.dtype is F64 else (16, 8, 32 // self.a.dtype.size)

    @property
    def multiply_adds(self) -> float:
        if self.a.dtype is F64:
            return 128
        return MULTIPLY_ADDS * 2 / self.a.dtype.size / (3 if self.traits.precision == "3xtf32" else 1)
