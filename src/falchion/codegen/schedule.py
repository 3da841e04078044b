"""The host's half of kernels/schedule/tiles.cuh: how the tiles, and pieces of them, are counted."""

import math
from collections.abc import Mapping

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.params import Member, divisor, int32
from falchion.core.errors import ConfigError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import ceil_div, round_up


class Schedule:
    """A "tile" here is a whole cluster's."""

    def __init__(self, blueprint: Blueprint) -> None:
        problem, (tile_m, tile_n, tile_k) = blueprint.problem, blueprint.tile
        self.batch = problem.batch
        self.rows = ceil_div(problem.m, tile_m * blueprint.cluster[0])
        self.columns = ceil_div(problem.n, tile_n * blueprint.cluster[1])
        self.band_rows = min(blueprint.config.band or 1, self.rows)
        self.steps = problem.steps(tile_k)
        self.tiles = math.prod(self.batch) * self.rows * self.columns
        # How many clusters the GPU runs at once.
        self.wave = max(
            1, blueprint.target.multiprocessors * blueprint.resident_blocks // blueprint.cluster_size
        )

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
        self.cut_chunks = (
            self.cut_tiles * blueprint.cluster_size * tile_m * tile_n // (16 * blueprint.chunk_columns)
        )
        counts = (self.tiles, self.blocks, self.cut_tiles * self.pitch, self.partial_buffers, self.cut_chunks)
        if max(counts) > MAX_EXTENT:
            raise ConfigError(f"tile {blueprint.tile} cuts this problem into more than {MAX_EXTENT} pieces")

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
