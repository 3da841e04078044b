"""What all families but sm90 share: one CTA for each tile, whose threads fill a ring of stages."""

from abc import abstractmethod
from typing import ClassVar

from falchion.codegen.kernel import Kernel, Threads, require
from falchion.codegen.operands import Placement, filter_members, matrix_members, patch_members
from falchion.codegen.params import Member, Pointer, int32, int64
from falchion.codegen.staging import Buffers
from falchion.codegen.transform import stored_type
from falchion.core.dtypes import F64, DType
from falchion.core.errors import ConfigError
from falchion.core.tensor import VECTOR_BYTES, Tensor
from falchion.lowering.gemm import Gemm

REGISTER_FILE = 65536


class Multistage(Kernel):
    MATH: ClassVar[str]  # The class in mainloop/{family}.cuh that multiplies a stage.
    RUN: ClassVar[str] = "multistage::run"
    # A warp's part of the tile is split down the middle while this times its columns is at least its rows.
    COLUMN_WEIGHT: ClassVar[int] = 1
    # See mainloop/multistage.cuh and load/matrix_async.cuh. Both help MMAs, and simt is slower with them.
    SPREADS_COPIES: ClassVar[bool] = False
    CHAINS_ADDRESSES: ClassVar[bool] = False

    @abstractmethod
    def _most_accumulators(self, words: int) -> int:
        """For each thread, if the tile has this many 32-bit words. More read less shared memory per MMA."""

    def _check_options(self) -> None:
        if self.cluster_size > 1 or self.pingpong:
            raise ConfigError(f"only sm90 has clusters and the ping-pong schedule, not {self.family}")
        super()._check_options()

    def _divide_tile(self, dtype: DType) -> Threads:
        (m, n, k), tile, family = self.tile, self.tile, self.family
        sides = {16, 32, 64, 128, 256}
        require({m, n} <= sides, tile, f"{family} takes powers of two from 16 to 256 for M and N")
        depths = (32, 64, 128, 256) if self.transform else (32, 64, 128)
        require(k * dtype.size in depths, tile, f"{family} takes 32, 64 or 128 bytes along K")
        words = m * n * (2 if dtype is F64 else 1)
        # 3xTF32 keeps two halves of each operand in registers.
        most = 32 if self.traits.precision == "3xtf32" else self._most_accumulators(words)
        warps = max(min(4, m * n // 256), words // 32 // most)
        require(warps <= 8, tile, "its accumulators do not fit in the registers")
        needs_whole_rows = self.traits.epilogue.needs_whole_runs
        warps = min(warps, m // 16) if needs_whole_rows else warps
        rows, columns = m, n
        while rows * columns * warps > m * n:
            is_wide = columns > 16 and columns * self.COLUMN_WEIGHT >= rows
            # Warps side by side would transform the same rows.
            if is_wide and not (self.transform and rows > 16) and not needs_whole_rows:
                columns //= 2
            else:
                rows //= 2
        threads = 32 * warps
        return Threads(threads, warps, rows, columns, words // threads, 255, REGISTER_FILE // (256 * threads))

    def _most_useful_stages(self) -> int:
        # A second resident CTA hides the first one's start and epilogue, which deeper loads cannot.
        limit = self.target.shared_bytes
        ctas = 2 if self.threads.resident > 1 and 6 * self.stage_bytes <= limit else 1
        return max(2, min(4, limit // ctas // self.stage_bytes))

    def _bytes_needed(self, stages: int, buffers: Buffers) -> int:
        return max(stages * self.stage_bytes, self._staging_bytes(buffers))

    @property
    def is_crowded(self) -> bool:
        """128 accumulator registers plus im2col or a reduction leave none free."""
        has_extras = bool(self.traits.patches) or self.traits.epilogue.has_reduction
        return self.threads.accumulator_registers >= 128 and has_extras

    def _transposes_for_free(self, dtype: DType) -> bool:
        return False

    def _may_be_mn_major(self, dtype: DType, side: int) -> bool:
        # Transposing by hand beats a copy only where the tile is small, so that an operand is hardly reused.
        is_hardly_reused = dtype.size > 1 and self.tile[1 - side] <= 64
        return (self._transposes_for_free(dtype) or is_hardly_reused) and self._can_gather(dtype, side)

    def _can_gather(self, dtype: DType, side: int) -> bool:
        """Whether the threads cover a side of the tile with one vector each."""
        return self.tile[side] * dtype.size <= VECTOR_BYTES * self.threads.total

    def _place(self, dtype: DType, side: int) -> Placement:
        patches = self.traits.operands[side].patches
        if patches and patches.pitch:
            require(self._can_gather(dtype, side), self.tile, "it is too wide for its threads to gather")
        return super()._place(dtype, side)

    def loader_member(self, gemm: Gemm, side: int, tensor: Tensor) -> Member:
        operand = gemm.operands[side]
        if patches := operand.patches:
            axes = {"strides": int64(tensor.strides), "extents": int32(tensor.shape)}
            return {"data": Pointer(tensor), **axes, **patch_members(patches, self.tile[2])}
        return matrix_members(tensor) | filter_members(operand, self.tile[2])

    def has_ragged_rows(self, a: Tensor, b: Tensor) -> bool:
        sizes = (stored_type(self.transform) if self.transform else self.a.dtype).size, self.b.dtype.size
        row_bytes = a.shape[-1] * sizes[0], b.shape[-1] * sizes[1]
        is_unknown = bool(self.traits.listed) or self.traits.grouped_axis == "k"
        return is_unknown or any(size % VECTOR_BYTES for size in row_bytes)

    def constants(self, ragged_rows: bool) -> dict[str, int]:
        return {
            # What a step's start along K must be a multiple of.
            **({"k_alignment": VECTOR_BYTES // self.a.dtype.size} if self.traits.grouped_axis else {}),
            "warps_m": self.tile[0] // self.threads.warp_rows,
            "warps_n": self.tile[1] // self.threads.warp_columns,
            "triple_tf32": self.traits.precision == "3xtf32",
            "ragged_rows": ragged_rows,
            "spreads_copies": self.SPREADS_COPIES,
            "chains_addresses": self.CHAINS_ADDRESSES,
        }

    def mainloop(self, scheduler: str) -> tuple[str, list[str]]:
        header, loaders = self._loaders("Async")
        math, transform = ("TransformingMath", ", Transform") if self.transform else (self.MATH, "")
        return f'#include "{header}"\n#include "mainloop/{self.family}.cuh"', [
            f"using Math = multistage::{math}<Config::A, Config::B{transform}>;",
            self._using_epilogue,
            f"{self.RUN}<Math, {scheduler}, {loaders}, Epilogue>(p);",
        ]

    @property
    def feed_bytes(self) -> int:
        sides = self.threads.warp_rows + self.threads.warp_columns
        return self.threads.mma_warps * sides * self.tile[2] * self.a.dtype.size

    @property
    def _using_epilogue(self) -> str:
        warp = "multistage::strips, 16, multistage::warp_columns"
        return f"using Epilogue = {self.epilogue_class}<Fusion, {warp}>;"
