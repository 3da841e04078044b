"""The host's half of kernels/schedule/tiles.cuh: how the tiles, and pieces of them, are counted."""

import math
from collections.abc import Mapping

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.params import Member, Pointer, divisor, int32, int64
from falchion.codegen.ports import CHUNK_ROWS
from falchion.core.errors import ConfigError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import ceil_div, round_up


def _clusters_at_once(blueprint: Blueprint) -> int:
    """One too many would start only when another has ended, and so double a persistent kernel's time."""
    multiprocessors, size = blueprint.multiprocessors, blueprint.cluster_size
    if size <= 2:
        return multiprocessors * blueprint.resident_blocks // size
    # A cluster must lie within one GPC. Cards differ in those, but have about 120 in 132 in runs of 16.
    whole, rest = divmod(multiprocessors * 120 // 132, 16)
    return whole * (16 // size) + rest // size


class Schedule:
    """A "tile" here is a whole cluster's."""

    header, scheduler = "schedule/tiles.cuh", "TileScheduler"

    def __init__(self, blueprint: Blueprint) -> None:
        problem, (tile_m, tile_n, tile_k) = blueprint.problem, blueprint.tile
        self.batch = problem.batch
        self.rows = ceil_div(problem.m, tile_m * blueprint.cluster[0])
        self.columns = ceil_div(problem.n, tile_n * blueprint.cluster[1])
        self.band_rows = min(blueprint.config.band or 1, self.rows)
        self.steps = problem.steps(tile_k)
        self.tiles = self._count_tiles(blueprint)
        self.wave = max(1, _clusters_at_once(blueprint))

        if blueprint.has_whole_tiles:
            self.cut_tiles = self.tiles % self.wave if blueprint.has_cut_tiles else 0
            self.span = max(1, ceil_div(self.cut_tiles * self.steps, self.wave))
            self.pitch = self.steps
        else:
            self.cut_tiles = self.tiles
            self.span = max(1, ceil_div(self.steps, blueprint.split_k))
            self.pitch = max(1, round_up(self.steps, self.span))
        self.whole_tiles = self.tiles - self.cut_tiles
        self.shares = ceil_div(self.cut_tiles * self.pitch, self.span) if self.steps else 0

        # Only the Hopper kernel gains from staying resident: it loads the next tile during the epilogue.
        items = self.whole_tiles + self.shares
        self.blocks = (min(items, self.wave) if blueprint.is_sm90 else items) * blueprint.cluster_size
        self.partial_buffers = (self.shares + self.cut_tiles) * blueprint.cluster_size if self.shares else 0
        cut_elements = self.cut_tiles * blueprint.cluster_size * tile_m * tile_n
        self.cut_chunks = cut_elements // (CHUNK_ROWS * blueprint.chunk_columns)
        counts = (self.tiles, self.blocks, self.cut_tiles * self.pitch, self.partial_buffers, self.cut_chunks)
        if max(counts) > MAX_EXTENT:
            raise ConfigError(f"tile {blueprint.tile} cuts this problem into more than {MAX_EXTENT} pieces")

    def _count_tiles(self, blueprint: Blueprint) -> int:
        return math.prod(self.batch) * self.rows * self.columns

    def members(self) -> Mapping[str, Member]:
        last_band = (self.rows - 1) // self.band_rows
        return {
            "batch": [divisor(extent) for extent in self.batch],
            "tiles_per_matrix": divisor(self.rows * self.columns),
            "tiles_per_band": divisor(self.band_rows * self.columns),
            "band_rows": divisor(self.band_rows),
            "last_band_rows": divisor(self.rows - last_band * self.band_rows),
            "last_band": int32(last_band),
            "columns": int32(self.columns),
            "steps": int32(self.steps),
            "whole_tiles": int32(self.whole_tiles),
            "cut_tiles": int32(self.cut_tiles),
            "shares": int32(self.shares),
            "span": divisor(self.span),
            "pitch": divisor(self.pitch),
        }


class GroupSchedule(Schedule):
    """For schedule/groups.cuh. Launches allow for any offsets, and the cost model is told of likely ones."""

    header, scheduler = "schedule/groups.cuh", "GroupScheduler"

    def __init__(self, blueprint: Blueprint) -> None:
        problem = self._problem = blueprint.problem
        super().__init__(blueprint)
        # In every family, so that a block walks through the offsets once for many tiles.
        self.blocks = min(self.tiles, self.wave) * blueprint.cluster_size
        (groups,) = self.batch
        if problem.groups_split("k"):
            self.steps = ceil_div(self.steps + groups // 2, max(1, groups))
        elif blueprint.has_whole_tiles:  # A group leaves half of its last row of tiles unused.
            self.whole_tiles = max(min(groups, problem.m), self.rows + groups // 2) * self.columns

    def _count_tiles(self, blueprint: Blueprint) -> int:
        if blueprint.problem.groups_split("k"):
            return super()._count_tiles(blueprint)
        return min(self.rows + self.batch[0], blueprint.problem.m) * self.columns

    def members(self) -> Mapping[str, Member]:
        problem = self._problem
        assert problem.groups
        return {
            **super().members(),
            "offsets": Pointer(problem.groups.offsets),
            "offsets_stride": int64(problem.groups.offsets.strides[0]),
            "groups": int32(self.batch[0]),
            "total": int32(problem.m if problem.groups_split("m") else problem.k),
        }


def make_schedule(blueprint: Blueprint) -> Schedule:
    return (GroupSchedule if blueprint.problem.groups else Schedule)(blueprint)
