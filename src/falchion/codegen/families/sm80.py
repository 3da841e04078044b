"""Ampere and later: the multistage loop with ldmatrix and mma.sync."""

from typing import ClassVar

from falchion.codegen.families.multistage import Multistage
from falchion.codegen.kernel import STEP_BYTES, Sides, Tile
from falchion.core.dtypes import F64, FP8, DType
from falchion.core.target import Target
from falchion.lowering.traits import Traits

# For the cost model: 16-bit multiply-adds in a clock of one SM.
MULTIPLY_ADDS = 1090.0


def _has_fp8_mma(target: Target) -> bool:
    """Hopper and B200 have none: see hw/mma_fp8.cuh."""
    return target.capability == 89 or target.capability >= 120


class Sm80(Multistage):
    family = "sm80"
    OLDEST_GPU = 80
    MATH = "TensorCoreMath"
    SPREADS_COPIES = CHAINS_ADDRESSES = True
    TILES: ClassVar[dict[str, Sides]] = {
        "cooperative": [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64)]
    }
    NARROW_TILES: ClassVar[Sides] = ((128, 32), (128, 16), (64, 32), (64, 16))
    LARGEST_TRANSFORM_TILES: ClassVar[Sides] = ((128, 64),)

    @classmethod
    def why_unavailable(cls, traits: Traits, target: Target) -> str | None:
        if target.capability < cls.OLDEST_GPU:
            return f"it needs sm_{cls.OLDEST_GPU} or later, and this is {target.arch}"
        return super().why_unavailable(traits, target)

    @classmethod
    def _multiplies_fp8(cls, traits: Traits, target: Target) -> bool:
        return target.capability >= 89

    @classmethod
    def _promotes(cls, traits: Traits, target: Target) -> bool:
        """Whether fp8 partial results are added up in f32 outside the tensor cores, which keep fewer bits."""
        is_fp8 = cls.multiplied_types(traits, target)[0] in FP8
        return is_fp8 and _has_fp8_mma(target) and traits.precision != "fast_fp8"

    @classmethod
    def _needs_temporaries(cls, traits: Traits, target: Target) -> bool:
        """Registers for promotion's partial sums, or for fp8 fragments that are widened."""
        is_fp8 = cls.multiplied_types(traits, target)[0] in FP8
        return cls._promotes(traits, target) or (is_fp8 and not _has_fp8_mma(target))

    @classmethod
    def tiles(cls, traits: Traits, target: Target, schedule: str) -> list[Tile]:
        widest = 128 if cls._needs_temporaries(traits, target) else 256
        largest = 128 * 128 if traits.has_gather else 256 * 256  # Larger ones spill beside the row numbers.
        tiles = super().tiles(traits, target, schedule)
        return [tile for tile in tiles if tile[1] <= widest and tile[0] * tile[1] <= largest]

    @classmethod
    def step_depth(cls, traits: Traits, target: Target, step_bytes: int = STEP_BYTES) -> int:
        """A full step would spill promotion's partial sums or, compiled for Hopper, wgrad's gathers."""
        spills = cls._promotes(traits, target) or (target.has_wgmma and traits.reduces_over_pixels)
        return super().step_depth(traits, target, step_bytes // 2 if spills else step_bytes)

    @property
    def is_preferred(self) -> bool:
        """The cost model has ties here. These are the tiles whose speed on large problems is known."""
        return self.tile[0] * self.tile[1] == (128 * 64 if self.a.dtype is F64 else 128 * 256)

    def _most_accumulators(self, words: int) -> int:
        return 64 if self._needs_temporaries(self.traits, self.target) and words <= 128 * 128 else 128

    def _transposes_for_free(self, dtype: DType) -> bool:
        return dtype.size == 2  # With ldmatrix.

    def mainloop(self, scheduler: str) -> tuple[str, list[str]]:
        includes, statements = super().mainloop(scheduler)
        return '#include "hw/mma_fp8.cuh"\n' * (self.a.dtype in FP8) + includes, statements

    def constants(self, ragged_rows: bool) -> dict[str, int]:
        promotes = {"promotes": self._promotes(self.traits, self.target)} if self.a.dtype in FP8 else {}
        return super().constants(ragged_rows) | promotes

    @property
    def instruction_shape(self) -> Tile:
        return (8, 8, 4) if self.a.dtype is F64 else (16, 8, 32 // self.a.dtype.size)

    @property
    def multiply_adds(self) -> float:
        if self.a.dtype is F64:
            return 128
        if self.a.dtype in FP8 and not _has_fp8_mma(self.target):
            return MULTIPLY_ADDS
        return MULTIPLY_ADDS * 2 / self.a.dtype.size / (3 if self.traits.precision == "3xtf32" else 1)
