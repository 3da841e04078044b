"""The host's half of kernels/schedule/: how tiles, and their parts along K, are counted.

A "tile" here is a whole cluster's. The same arithmetic serves one kernel, on integers, and all the cost
model's candidates at once, on arrays.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from falchion.codegen.kernel import Kernel
from falchion.codegen.params import Member, Packed, Pointer, divisor, int32, int64
from falchion.codegen.staging import CHUNK_ROWS
from falchion.core.errors import ConfigError
from falchion.core.memo import Memo
from falchion.core.problem import MAX_EXTENT
from falchion.core.target import GPC_SMS, gpcs_among
from falchion.core.tensor import ceil_div
from falchion.lowering.gemm import Extents, Gemm


class Arithmetic(NamedTuple):
    minimum: Callable[..., Any] = min
    maximum: Callable[..., Any] = max
    ceil_div: Callable[..., Any] = ceil_div
    where: Callable[..., Any] = lambda condition, yes, no: yes if condition else no


@lru_cache(maxsize=1024)
def tiling_of(kernel: Kernel) -> SimpleNamespace:
    """What a schedule needs of a kernel."""
    return SimpleNamespace(
        m=kernel.tile[0] * kernel.cluster[0],
        n=kernel.tile[1] * kernel.cluster[1],
        k=kernel.tile[2],
        cluster_size=kernel.cluster_size,
        wave=kernel.wave,  # How many clusters run at once.
        has_whole_tiles=kernel.has_whole_tiles,
        stream_k=bool(kernel.config.stream_k),
        gpcs=gpcs_among(kernel.sm_count),
        most_cluster_slices=kernel.most_cluster_slices,
        # With groups, so that a CTA walks through the offsets once for many tiles.
        is_persistent=kernel.is_persistent or bool(kernel.traits.grouped_axis),
    )


class Schedule:
    """With groups, launches allow for any offsets, while `steps` and `whole_tiles` are for likely ones."""

    def __init__(self, gemm: Extents, tiling: SimpleNamespace, arithmetic: Arithmetic) -> None:
        self._gemm, self._tiling, self._arithmetic = gemm, tiling, arithmetic
        divided = arithmetic.ceil_div
        self.rows, self.columns = divided(gemm.m, tiling.m), divided(gemm.n, tiling.n)
        self.steps = gemm.taps * divided(gemm.k // gemm.taps, tiling.k)
        # Where groups split M or N: that extent, its tiles if it were one group, and the other axis's tiles.
        splits_n = gemm.grouped_axis == "n"
        self._tokens = gemm.n if splits_n else gemm.m
        self._along, self._across = (self.columns, self.rows) if splits_n else (self.rows, self.columns)
        if gemm.grouped_axis in ("m", "n"):
            self.tiles = arithmetic.minimum(self._along + gemm.batch, self._tokens) * self._across
        else:
            self.tiles = gemm.batch * self.rows * self.columns
        # The most slices of split-K for which all the tiles' clusters run at once. Pairs fit on any SMs.
        tiles = arithmetic.maximum(self.tiles, 1)
        fitting = GPC_SMS // divided(tiles, tiling.gpcs)
        fitting = arithmetic.maximum(fitting, 2 * (2 * tiles <= tiling.wave))
        self.most_cluster_slices = arithmetic.minimum(fitting, tiling.most_cluster_slices)

    def split(self, split_k: Any) -> None:
        """Lays the split tiles end to end, `pitch` steps apart, and deals them out in shares of `span`."""
        gemm, tiling, steps = self._gemm, self._tiling, self.steps
        minimum, maximum, divided, where = self._arithmetic
        whole = tiling.has_whole_tiles
        self.split_tiles = where(whole, self.tiles % tiling.wave * tiling.stream_k, self.tiles)
        self.whole_tiles = self.tiles - self.split_tiles
        work, parts = where(whole, self.split_tiles * steps, steps), where(whole, tiling.wave, split_k)
        self.span = maximum(1, divided(work, parts))
        self.pitch = where(whole, steps, maximum(1, divided(steps, self.span)) * self.span)
        self.shares = divided(self.split_tiles * self.pitch, self.span)
        slices = self.slices = divided(self.pitch, self.span)
        self.cluster_slices = slices * (slices <= self.most_cluster_slices)  # 0 with a reduction kernel.
        self.partial_buffers = (
            (self.shares + self.split_tiles) * tiling.cluster_size * (self.cluster_slices == 0)
        )
        if not gemm.k:
            self.shares = self.partial_buffers = 0 * self.shares
        items = self.tiles if gemm.grouped_axis else self.whole_tiles + self.shares
        self.blocks = where(tiling.is_persistent, minimum(items, tiling.wave), items) * tiling.cluster_size
        if gemm.grouped_axis == "k":
            self.steps = divided(steps + gemm.batch // 2, max(1, gemm.batch))
        elif gemm.grouped_axis and gemm.k:  # A group leaves half of its last row of tiles unused.
            along = maximum(min(gemm.batch, self._tokens), self._along + gemm.batch // 2)
            self.whole_tiles = along * self._across


class KernelSchedule(Schedule):
    def __init__(self, gemm: Extents, kernel: Kernel) -> None:
        super().__init__(gemm, tiling_of(kernel), Arithmetic())
        self.split(kernel.config.split_k)
        self._band_rows = min(kernel.config.band or 1, self._along)
        elements = self.split_tiles * kernel.cluster_size * kernel.tile[0] * kernel.tile[1]
        self.split_chunks: int = elements // (CHUNK_ROWS * kernel.unit_columns)
        split_steps = self.split_tiles * self.pitch
        if max(self.tiles, self.blocks, split_steps, self.partial_buffers, self.split_chunks) > MAX_EXTENT:
            raise ConfigError(f"tile {kernel.tile} splits this problem into more than {MAX_EXTENT} pieces")

    def members(self, gemm: Gemm) -> Mapping[str, Member]:
        band_rows, rows, columns = self._band_rows, self._along, self._across
        last_band = (rows - 1) // band_rows
        members: dict[str, Member] = {
            "batch": [divisor(extent) for extent in gemm.batch],
            "tiles_per_matrix": divisor(rows * columns),
            "tiles_per_band": divisor(band_rows * columns),
            "band_rows": divisor(band_rows),
            "last_band_rows": divisor(rows - last_band * band_rows),
            "last_band": int32(last_band),
            "columns": int32(columns),
            "steps": int32(self.steps),
            "whole_tiles": int32(self.whole_tiles),
            "cut_tiles": int32(self.split_tiles),
            "shares": int32(self.shares),
            "span": divisor(self.span),
            "pitch": divisor(self.pitch),
        }
        if groups := gemm.groups:
            members["offsets"] = Pointer(groups.offsets)
            members["offsets_stride"] = int64(groups.offsets.strides[0])
            members["groups"] = int32(gemm.batch[0])
            members["total"] = int32(getattr(gemm, groups.axis))
        return members


# The ranking checks the schedule that code generation then needs.
schedule_for = lru_cache(maxsize=8)(KernelSchedule)
_packed: Memo[tuple[KernelSchedule, Packed]] = Memo(256)


def packed_schedule(gemm: Gemm, kernel: Kernel) -> tuple[KernelSchedule, Member]:
    """With its members. Without groups, both depend on M only through the number of rows of tiles."""
    if gemm.groups:
        schedule = schedule_for(gemm.extents, kernel)
        return schedule, schedule.members(gemm)
    key = kernel, gemm.batch, ceil_div(gemm.m, tiling_of(kernel).m), gemm.extents[2:]
    if found := _packed.get(key):
        return found
    schedule = schedule_for(gemm.extents, kernel)
    return _packed.keep(key, (schedule, Packed.of(schedule.members(gemm))))
