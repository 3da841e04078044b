"""Every GPU and type, without tensor cores. It also runs depthwise convolutions and elementwise passes.

It runs no transform in its mainloop, which is issue-bound even at the narrowest tile.
"""

from typing import ClassVar

from falchion.codegen.families.multistage import Multistage
from falchion.codegen.kernel import STEP_BYTES, Sides, Threads, Tile
from falchion.codegen.operands import Placement
from falchion.codegen.staging import Buffers
from falchion.core.dtypes import F64, I16, DType
from falchion.core.target import Target
from falchion.lowering.traits import Traits

# For the cost model: f32 multiply-adds in a clock of one SM.
MULTIPLY_ADDS = 94.5


class Simt(Multistage):
    family = "simt"
    has_tensor_cores = False
    MATH = "ScalarMath"
    TILES: ClassVar[dict[str, Sides]] = {"cooperative": [(128, 128), (128, 64), (64, 64), (32, 64), (16, 64)]}
    COLUMN_WEIGHT = 2  # A thread has a quarter of a warp's columns but an eighth of its rows.

    @classmethod
    def tiles(cls, traits: Traits, target: Target, schedule: str) -> list[Tile]:
        # A K step is unrolled, so narrow types take half the bytes, to keep the code small.
        depth = cls.step_depth(traits, target, STEP_BYTES // (2 if traits.a.dtype.size < 4 else 1))
        if traits.is_depthwise:
            return [(16 if traits.patches[0].pitch else 64, 64, depth)]
        # Unpacking 16-bit integers takes registers from the accumulators.
        tallest = 64 if cls.multiplied_types(traits, target)[0] is I16 else 128
        sides = [*cls.TILES["cooperative"], *[(64, 128), (64, 256)] * traits.epilogue.needs_whole_runs]
        return [(m, n, depth) for m, n in sides if m <= tallest]

    def _most_accumulators(self, words: int) -> int:
        return 64 if words <= 2**14 else 128  # It needs many warps to hide its latencies.

    def _divide_tile(self, dtype: DType) -> Threads:
        threads = super()._divide_tile(dtype)
        # A depthwise kernel's threads keep no slices of operands, and so need half the registers.
        return threads._replace(resident=2 * threads.resident) if self.traits.is_depthwise else threads

    def _most_useful_stages(self) -> int:
        return 2 if self.traits.is_depthwise else super()._most_useful_stages()  # Depthwise uses none.

    def _bytes_needed(self, stages: int, buffers: Buffers) -> int:
        accumulators = self.tile[0] * self.tile[1] * self.accumulator.size
        return max(super()._bytes_needed(stages, buffers), accumulators * self.traits.is_depthwise)

    def _place(self, dtype: DType, side: int) -> Placement:
        placement, traits = super()._place(dtype, side), self.traits
        if side and traits.is_depthwise and not traits.patches[0].pitch and traits.b.dtype is dtype:
            return placement._replace(why_copied=None)  # Depthwise weights are gathered through any strides.
        return placement

    def mainloop(self, scheduler: str) -> tuple[str, list[str]]:
        if not self.traits.is_depthwise:
            return super().mainloop(scheduler)
        over_pixels = "true" if self.traits.patches[0].pitch else "false"
        run = f"depthwise::run<{over_pixels}, {scheduler}, Epilogue>(p);"
        return '#include "mainloop/depthwise.cuh"', [self._using_epilogue, run]

    @property
    def instruction_shape(self) -> Tile:
        return 1, 1, 1 if self.a.dtype.is_float else 4

    @property
    def multiply_adds(self) -> float:
        dtype = self.a.dtype
        return 64 if dtype is F64 else MULTIPLY_ADDS if dtype.is_float else 2 * MULTIPLY_ADDS

    @property
    def feed_bytes(self) -> int:
        return 3 * super().feed_bytes
