"""Predicts a kernel's time from what bounds each K step: arithmetic, shared memory, L2, latency or DRAM.

The constants are in clocks of one SM. They were fitted together to timings on an H200, with those in
codegen/families/, so each is effective rather than physical. The order of the predictions matters
most, but the torch.compile backend also compares them with PyTorch's times.

What does not depend on sizes is worked out once for each kernel. For a new size, all the candidates are then
estimated together: the last axis of every array here has an entry for each.
"""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from falchion.codegen.kernel import Kernel
from falchion.codegen.schedule import Arithmetic, Schedule, tiling_of
from falchion.codegen.staging import CHUNK_ROWS
from falchion.core.tensor import VECTOR_BYTES, ceil_div
from falchion.lowering.gemm import Extents
from falchion.lowering.traits import Access
from falchion.tuner.workload import Workload

Array = NDArray[Any]

# A band of tiles is about this many rows of the result, so that a wave is roughly square.
BAND_ROWS = 2048
SHARED_BYTES_PER_CLOCK = 128
# How sharply the slowest of several overlapping activities hides the others.
STEP_SHARPNESS = 4.73
EPILOGUE_SHARPNESS = 3.86
DRAM_SHARPNESS = 3.32

FEED_COST = 0.0176  # Reading shared memory takes power and issue slots even when it is not the bound.
L2_BYTES_PER_CLOCK = 95.8  # For each SM, when all of them read partial results.
# A GPC fetches a tile once for all of its SMs that want it at about the same time.
GPC_BYTES_PER_CLOCK = 405.0
LARGEST_GPC = 18
NEIGHBOUR_SHARING = 2.55  # Without a cluster, about this many consecutive CTAs still share a GPC.
POWER_COST = 0.0459  # The clock falls as more of the tensor cores are busy.
BOX_CLOCKS = 14.8  # For TMA to start on a box,
ROW_CLOCKS = 1.2  # and for each of its rows. A row takes longer if it
STRADDLE_ROW_CLOCKS = 2.37  # lies across two cache lines,
OUTSIDE_ROW_CLOCKS = 3.35  # reaches outside the array,
PATCH_ROW_CLOCKS = 0.546  # is a convolution's patch,
MULTICAST_ROW_CLOCKS = 0.0404  # or goes to several CTAs.
SECTOR_STRADDLE = 0.377  # The share of a straddle's costs that is left if rows start on 32 bytes.
LAST_TILE_WEIGHT = 0.32  # How much an overhanging tile counts where every CTA has one tile.
SHORT_STEP_WEIGHT = 0.604  # How much of a row counts as outside if only its end is.
GATHER_STEP_CLOCKS, GATHER_ROW_CLOCKS = 250.0, 3.0  # For the producer's cp.async, in place of TMA.
WORD_STEP_CLOCKS, WORD_ROW_CLOCKS = 150.0, 5.0  # The same with unaligned rows.
LOAD_LATENCY = 1620.0
STEP_LATENCY = 111.0  # Of the barriers and the wait in every step, however small.
STEP_CLOCKS = 11.3
DRAM_EFFICIENCY = 1.11
# What an operand's bytes cost more if many clusters fetch each. So a cluster shares the larger operand.
REREAD_COST = 0.732
STREAM_K_REREAD_COST = 0.943  # What stream-K adds to that.
COLUMN_DRAM_COST = 1.25  # A result that is stored by columns reaches L2 in single sectors.
START_CLOCKS = 1900.0
CTA_CLOCKS = 15.3  # For each CTA of the first wave to start.
CLUSTER_CLOCKS = 273.0
TILE_CLOCKS = 295.0
STREAM_K_COST = 0.26  # Its CTAs are at different places along K, and so share less in L2.
REDUCTION_CLOCKS = 2130.0  # For split-K's reduction kernel,
REDUCTION_ROUND_CLOCKS = 251.0  # and for each eight partial results of a tile in it.
PARTIAL_BYTES_PER_CLOCK = 8.84
EXCHANGE_CLOCKS = 1100.0  # For split-K within a cluster.
EXCHANGE_BYTES_PER_CLOCK = 10.4
STORE_BYTES_PER_CLOCK = 14.7
# For a warp to compute one node of the epilogue's graph.
NODE_CLOCKS = 1.84
FUNCTION_CLOCKS = 60.0
LONE_WARP_PENALTY = 2.04  # With one warp on each scheduler, nothing hides its latencies.
# For a warp to move one value of each lane.
ACCESS_CLOCKS = {
    Access.READ_PER_ROW: 0.2,
    Access.READ_PER_COLUMN: 1.01,
    Access.READ_STAGED: 6.4,
    Access.READ_DIRECT: 30.0,
    Access.WRITE_VECTORS: 1.28,
    Access.WRITE_ELEMENTS: 15.2,
    Access.WRITE_COLUMNS: 1.1,
    Access.WRITE_DIRECT: 35.9,
    Access.WRITE_REDUCED: 5.16,
}
PLAIN_COLUMN_CLOCKS = 12.1  # What WRITE_COLUMNS adds without TMA.
CHUNK_CLOCKS = 59.3  # For each array: fences, syncs and addresses.
REFILL_CLOCKS = 2000.0  # For a chunk whose input was requested only as the one before it was read.
UNHIDDEN_CHUNK_CLOCKS = 130.0  # What no overlap hides, for each chunk of an input or a reduction.
# What a direct store adds in an NCHW result, where it writes parts of several sectors.
SCATTER_CLOCKS = 150.0
# These need many registers, as do several outputs and functions. With too few to spare, the epilogue crawls.
WIDE_ACCESSES = {Access.READ_STAGED, Access.READ_DIRECT, Access.WRITE_REDUCED}
ROOMY_REGISTERS = 32
SPILL_PENALTY = 1.31
COPY_CLOCKS = 3780.0
# For a warp to transform and multiply its 16 rows, for each of K; and then for each column too.
TRANSFORM_CLOCKS = 2.96
TRANSFORM_COLUMN_CLOCKS = 0.0145
TRANSFORM_LATENCY_WARPS = 1.29  # With fewer on a scheduler, a step takes no less.

# Counts are exact in float64, which cannot overflow and divides faster than int64.
ARRAYS = Arithmetic(np.minimum, np.maximum, lambda a, b: np.ceil(a / b), np.where)
_BOUNDS = ("arithmetic", "shared memory", "loads", "L2", "latency")


class TileCosts(NamedTuple):
    """The clocks that depend on a GEMM's extents alone, and not on its arrays."""

    busy: Array  # In mainloops and epilogues,
    overhead: Array  # and in starting and in the reduction kernel.
    dram_per_byte: Array  # Of A and of B.
    limits: Sequence[Array]  # For each of `_BOUNDS`: (whole or split tiles, candidate).
    items: Array


class Estimates(NamedTuple):
    seconds: Array
    dram: Array
    costs: TileCosts

    def describe(self, i: int) -> str:
        items, last = self.costs.items, int(self.costs.items[1, i] > 0)
        limits = [np.broadcast_to(limit, items.shape)[last, i] for limit in self.costs.limits]
        bound = _BOUNDS[int(np.argmax(limits))] if items[last, i] else "the epilogue"
        bound = "DRAM" if self.dram[i] > self.costs.busy[i] else bound if self.seconds[i] else "nothing"
        return f"about {self.seconds[i] * 1e6:,.1f} µs, bound by {bound}"


def sweeps_rows(gemm: Extents) -> bool:
    """Whether consecutive tiles go along a row of the result, so that they share the larger operand, A."""
    return gemm.n < gemm.m and gemm.n <= BAND_ROWS and gemm.k > 0 and not gemm.grouped_axis


def _overlapped(sharpness: float, first: Any, *others: Any) -> Any:
    total = first**sharpness
    for clocks in others:
        total = total + clocks**sharpness
    return total ** (1 / sharpness)


def _loader(kernel: Kernel, side: int) -> dict[str, float]:
    """How a kernel loads A or B."""
    placement, extent, depth = kernel.operands[side], kernel.tile[side], kernel.tile[2]
    sharers, step_bytes, has_edge_map = (
        1 if placement.is_gathered else kernel.cluster[1 - side],
        kernel.step_bytes[side],
        kernel.has_edge_map(side),
    )
    if placement.mn_major:
        width = math.gcd(kernel.widest_box(side) * depth // step_bytes, extent)
        boxes, rows, overhang = extent // width, depth, width / extent
    else:
        width, boxes, rows, overhang = extent, ceil_div(step_bytes, 128), extent, float(not has_edge_map)
    # From 0 to 1, how badly rows lie across cache lines. A staging copy's do not.
    straddle = 0 if placement.why_copied else {128: 0, 32: SECTOR_STRADDLE, 0: 1}[placement.rows.alignment]
    if placement.mn_major and not kernel.traits.patches:  # A narrow box's rows cross a line less often.
        straddle *= (min(width * step_bytes / depth, 128) - VECTOR_BYTES) / (128 - VECTOR_BYTES)
    is_image = bool(kernel.traits.operands[side].patches)
    row_clocks = ROW_CLOCKS + STRADDLE_ROW_CLOCKS * straddle + PATCH_ROW_CLOCKS * is_image
    row_clocks += MULTICAST_ROW_CLOCKS * (sharers > 1)
    box_clocks, outside_clocks = boxes * BOX_CLOCKS, OUTSIDE_ROW_CLOCKS * kernel.uses_tma
    if placement.is_gathered and kernel.uses_tma:
        box_clocks, row_clocks = GATHER_STEP_CLOCKS, GATHER_ROW_CLOCKS
    if placement.is_in_words:
        box_clocks, row_clocks, outside_clocks = WORD_STEP_CLOCKS, WORD_ROW_CLOCKS, 0
    return {
        "extent": extent,
        "rows": rows,  # Of a box.
        "spare_rows": 0 if has_edge_map else math.inf,  # That it fetches past the end.
        "width": width,  # The granule in which the last tile overhangs,
        "is_k_major": not placement.mn_major,  # which is otherwise a row.
        "overhang": overhang,  # The share of a tile that one such granule is.
        "box_clocks": box_clocks,
        "row_clocks": boxes / sharers * row_clocks,
        "outside_clocks": boxes / sharers * outside_clocks,
        "band": BAND_ROWS / extent,
        "neighbours": sharers if kernel.cluster_size > 1 else NEIGHBOUR_SHARING,
        "sharers": sharers,
        "step_bytes": step_bytes,
        "size": 0 if kernel.transform and not side else placement.dtype.size,  # A transform's is added later.
        "is_copied": bool(placement.why_copied),
    }


def _rates(kernel: Kernel) -> dict[str, float]:
    """The rest of what the model knows of a kernel."""
    (m, n, k), feed = kernel.tile, kernel.feed_bytes / SHARED_BYTES_PER_CLOCK
    return {
        "ctas_per_sm": kernel.cluster_size / kernel.sm_count,  # For each cluster in a wave.
        "feed": feed,  # This and the next three are the clocks of a K step.
        "arithmetic": m * n * k / kernel.multiply_adds + FEED_COST * feed,
        "transform": k * (TRANSFORM_CLOCKS + TRANSFORM_COLUMN_CLOCKS * n) if kernel.transform else 0,
        "latency": LOAD_LATENCY / (kernel.stages - 1) + STEP_LATENCY,
        "warpgroups": m / 64,
        "fewest_ctas": 256 / kernel.threads.total,  # That give each scheduler two warps.
        "issue": _issue_clocks(kernel),
        **_chunk_clocks(kernel),
        "span_cost": 1 + STREAM_K_COST * bool(kernel.config.stream_k and kernel.is_persistent),
        # The other ping-pong consumer multiplies during an epilogue, and so does another resident CTA.
        "hides_epilogue": kernel.pingpong or kernel.resident_blocks > 1,
        "start": START_CLOCKS + CLUSTER_CLOCKS * (kernel.cluster_size > 1),
        "runs_prologue": kernel.runs_prologue,
    }


def _chunk_clocks(kernel: Kernel) -> dict[str, float]:
    """What a tile's chunks cost on Hopper beyond their instructions, if the epilogue reads or reduces."""
    threads, accesses = kernel.threads, [x.access for x in kernel.arrays if x.access in WIDE_ACCESSES]
    chunks = threads.warp_rows // CHUNK_ROWS * threads.warp_columns // kernel.chunk_columns // kernel.halves
    if not (kernel.stores_with_tma and accesses):
        return {"refills": 0, "unhidden": 0}
    is_late = Access.READ_STAGED in accesses and kernel.buffers.loads == 1
    return {
        "refills": REFILL_CLOCKS * (chunks - 1) * is_late,
        "unhidden": UNHIDDEN_CHUNK_CLOCKS * chunks * len(accesses),
    }


def _issue_clocks(kernel: Kernel) -> float:
    """Of one tile's epilogue."""
    graph, threads = kernel.traits.epilogue, kernel.threads
    per_value = sum(
        (FUNCTION_CLOCKS if node.is_function else NODE_CLOCKS) / (1 + node.halved)
        for node in graph.nodes
        if node.args and node.op != "pick"
    )
    per_value += sum(ACCESS_CLOCKS[x.access] + CHUNK_CLOCKS * 2 / kernel.chunk_columns for x in kernel.arrays)
    if not kernel.traits.reduces_over_pixels:
        per_value += SCATTER_CLOCKS * sum(
            x.has_pixel_rows and x.access is Access.WRITE_DIRECT for x in kernel.arrays
        )
    if not kernel.stores_with_tma:
        per_value += PLAIN_COLUMN_CLOCKS * sum(x.access is Access.WRITE_COLUMNS for x in kernel.arrays)
    is_wide = len(graph.results) > 1 or any(x.access in WIDE_ACCESSES for x in kernel.arrays)
    is_wide |= any(node.is_function for node in graph.nodes)
    if is_wide and kernel.spare_registers < ROOMY_REGISTERS:
        per_value *= SPILL_PENALTY
    warps_per_scheduler = 1 if kernel.pingpong else math.ceil(threads.mma_warps / 4)
    per_warp = per_value * threads.warp_rows * threads.warp_columns / 32 / kernel.halves
    return per_warp * max(warps_per_scheduler, LONE_WARP_PENALTY)


def columns(rows: Sequence[Mapping[str, Any]]) -> Any:
    """An object with an array for each key, whose last axis runs through the rows."""
    arrays = {key: np.array([row[key] for row in rows], np.float64) for key in rows[0]}
    return SimpleNamespace(**{key: np.ascontiguousarray(array.T) for key, array in arrays.items()})


class CostModel:
    """For kernels that have the same traits and target."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        first = kernels[0]
        self.tiling = columns([vars(tiling_of(kernel)) for kernel in kernels])
        self._rates = columns([_rates(kernel) for kernel in kernels])
        pairs = [(_loader(kernel, 0), _loader(kernel, 1)) for kernel in kernels]
        self._loaders = columns([{key: (a[key], b[key]) for key in a} for a, b in pairs])
        self._target, self._accumulator_bytes = first.target, first.accumulator.size
        self._stored_bytes = sum(x.dtype.size for x in first.arrays[-len(first.traits.epilogue.results) :])
        by_columns = any(x.access is Access.WRITE_COLUMNS for x in first.arrays)
        self._epilogue_cost = COLUMN_DRAM_COST if by_columns else 1
        self._has_transform = any(kernel.transform for kernel in kernels)
        self._has_copies = bool(self._loaders.is_copied.any())
        self._dram_rate = DRAM_EFFICIENCY * first.target.memory_bytes_per_second / first.target.clock_hz

    def tile_costs(self, gemm: Extents, schedule: Schedule) -> TileCosts:
        """Whole tiles run first, then the shares of split ones: some arrays have an axis for the two."""
        rates, sm_count = self._rates, self._target.sm_count
        if not (gemm.m and gemm.n and gemm.batch):
            nothing = np.zeros((2, len(rates.feed)))
            return TileCosts(nothing[0], nothing[0], nothing, [nothing], nothing)
        totals = np.array([[gemm.m], [gemm.n]], np.float64)
        inside = np.minimum(self._loaders.extent, totals)
        partial_bytes = inside[0] * self._loaders.extent[1] * self._accumulator_bytes
        stores = inside[0] * inside[1] * (self._stored_bytes / STORE_BYTES_PER_CLOCK)

        items = np.array([schedule.whole_tiles, schedule.shares])
        steps = np.array([schedule.steps, schedule.span * rates.span_cost])
        epilogue = _overlapped(EPILOGUE_SHARPNESS, rates.issue, stores) + rates.refills
        exchange = partial_bytes / EXCHANGE_BYTES_PER_CLOCK
        exchange += EXCHANGE_CLOCKS + (epilogue - exchange) / np.maximum(schedule.cluster_slices, 1)
        tail = np.array(
            [epilogue, np.where(schedule.cluster_slices, exchange, partial_bytes / PARTIAL_BYTES_PER_CLOCK)]
        )
        some = np.maximum(items, 1)  # What has none is dropped below, and powers of zero are slow.
        turns = np.ceil(some / self.tiling.wave)
        occupancy = some / turns * rates.ctas_per_sm
        tiles, step_bytes = np.ceil(totals / self._loaders.extent), inside * self._loaders.step_bytes
        fetched = self._fetched(gemm, tiles, step_bytes, np.maximum(schedule.slices, 1), occupancy)
        limits = self._step_limits(occupancy, self._requests(gemm, totals, tiles, turns), fetched)
        mainloop = steps * _overlapped(STEP_SHARPNESS, *limits) + TILE_CLOCKS
        tile = mainloop + tail
        period = np.where(rates.hides_epilogue, _overlapped(EPILOGUE_SHARPNESS, mainloop, tile / 2), tile)
        rounds = np.where(items, (turns - 1) * (period + rates.unhidden) + tile, 0)

        reduction = REDUCTION_ROUND_CLOCKS / 8 * schedule.shares / np.maximum(schedule.split_tiles, 1)
        reduction += schedule.partial_buffers * partial_bytes / (L2_BYTES_PER_CLOCK * sm_count)
        overhead = rates.start + CTA_CLOCKS * np.minimum(schedule.blocks, sm_count)
        overhead += np.where(schedule.partial_buffers, REDUCTION_CLOCKS + reduction, 0)
        reread = (
            REREAD_COST + STREAM_K_REREAD_COST * self.tiling.stream_k * schedule.split_tiles / schedule.tiles
        )
        readers = np.array([schedule.columns, schedule.rows], np.float64)
        if gemm.grouped_axis in ("m", "n"):  # Only a group's own tiles read its matrix.
            side = int(gemm.grouped_axis == "m")
            readers[side] = np.maximum(readers[side] / gemm.batch, 1)
        reads = 1 + reread - reread / readers
        return TileCosts(rounds[0] + rounds[1], overhead, reads / self._dram_rate, limits, items)

    def estimate(self, gemm: Workload, costs: TileCosts) -> Estimates:
        """Adds the DRAM traffic, and the staging copies and prologues that run as kernels of their own."""
        if not all(gemm.extents[:3]):
            return Estimates(costs.busy, costs.busy, costs)
        rates, dram_rate = self._rates, self._dram_rate
        sizes = self._loaders.size * np.array(gemm.elements, float)[:, None]
        if self._has_transform:
            sizes[0] += (rates.transform > 0) * gemm.transform_bytes
        reads = sizes * costs.dram_per_byte
        dram = reads[0] + reads[1] + gemm.epilogue_bytes * self._epilogue_cost / dram_rate
        total = _overlapped(DRAM_SHARPNESS, costs.busy, dram) + costs.overhead
        if self._has_copies:
            total += (self._loaders.is_copied * (COPY_CLOCKS + 2 * sizes / dram_rate)).sum(0)
        for moved, is_absorbed in zip(gemm.prologue_bytes, (rates.runs_prologue, 0), strict=True):
            if moved:
                total += (1 - is_absorbed) * (COPY_CLOCKS + moved / dram_rate)
        return Estimates(total / self._target.clock_hz, dram, costs)

    def _step_limits(self, occupancy: Array, requests: Array, fetched: Array) -> list[Array]:
        """The clocks of one K step, if each thing alone took time. `occupancy` is CTAs to an SM."""
        rates, together = self._rates, np.ceil(occupancy - 1e-9)
        arithmetic = rates.arithmetic
        if self._has_transform:
            warps = _overlapped(STEP_SHARPNESS, rates.warpgroups, TRANSFORM_LATENCY_WARPS / together)
            arithmetic = np.maximum(arithmetic, warps * rates.transform)
        arithmetic = np.where(together < rates.fewest_ctas, arithmetic * LONE_WARP_PENALTY, arithmetic)
        arithmetic = (together + POWER_COST * occupancy) * arithmetic + STEP_CLOCKS
        l2 = fetched / GPC_BYTES_PER_CLOCK
        return [arithmetic, together * rates.feed, together * requests, l2, rates.latency]

    def _fetched(
        self, gemm: Extents, tiles: Array, step_bytes: Array, slices: Array, occupancy: Array
    ) -> Any:
        """The bytes of the distinct tiles of A and B that the fullest GPC fetches in one K step."""
        loaders, ctas = self._loaders, occupancy * self._target.sm_count
        # A kernel that starts early takes SMs as they fall free, and so fills some GPCs before others.
        on_gpc = LARGEST_GPC * np.where(occupancy > 0.5, np.ceil(occupancy - 1e-9), occupancy)
        # A run of consecutive tiles shares one operand, and the runs of a wave share the other.
        along = int(sweeps_rows(gemm))
        across = 1 - along
        run = np.minimum(tiles[along], loaders.band[along])
        runs = np.maximum(np.minimum(ctas / np.array([run, run * slices]), tiles[across]), 1)
        neighbours = np.minimum(run, loaders.neighbours[across])
        neighbours = np.array([neighbours, loaders.sharers[across]])  # Those of a split tile are its slices.
        # A GPC's tiles are a sample of the wave's: about the harmonic sum of the two counts are distinct.
        shared = step_bytes[across] / (neighbours / on_gpc + run / ctas)
        return shared + step_bytes[along] / (loaders.sharers[along] / on_gpc + runs / ctas)

    def _requests(self, gemm: Extents, totals: Array, tiles: Array, turns: Array) -> Array:
        """A CTA's clocks to request one K step of A and B, row by row."""
        loaders = self._loaders
        past = np.ceil(totals / loaders.width) * loaders.width - totals
        outside = np.where(loaders.is_k_major, past / loaders.extent, past > 0) * loaders.overhang
        outside = outside * np.where((turns[:, None] == 1) & (tiles > 1), LAST_TILE_WEIGHT, 1 / tiles)
        run = gemm.k // gemm.taps
        if run % 256:  # Or every K step divides it.
            steps = np.ceil(run / self.tiling.k)
            short = SHORT_STEP_WEIGHT / steps * (steps * self.tiling.k > run)
            outside += (1 - outside) * (loaders.is_k_major * short)
        rows = np.minimum(loaders.rows, totals + loaders.spare_rows)
        requests = loaders.box_clocks + rows * (loaders.row_clocks + outside * loaders.outside_clocks)
        return np.asarray(requests[:, 0] + requests[:, 1])
