"""The direct family's configs for a convolution, in the order of their predicted times."""

import math
from dataclasses import replace

from falchion.codegen.direct import DirectKernel, direct_kernel
from falchion.core.config import DIRECT, Config
from falchion.core.dtypes import HALF
from falchion.core.errors import ConfigError
from falchion.core.target import Target
from falchion.core.tensor import ceil_div
from falchion.lowering import Lowered, LoweredList
from falchion.lowering.direct import Direct

# A tile's channels, and how many of its warps are one below another.
_SHAPES = ((16, 2), (16, 4), (32, 1), (32, 2), (32, 4), (64, 1), (64, 2))
TILES = [(warps * lines, channels, lines) for lines in (2, 4, 7) for channels, warps in _SHAPES]
TALL_TILES = [(14, 32, 14), (14, 64, 14)]  # In f32, these unroll into too much code.
STAGES = 2
_BASE = Config(family=DIRECT, cluster=(1, 1), schedule="cooperative", stream_k=False, swap=False, band=1)
_ROW_SUMS = replace(_BASE, split_k=1)  # For a grouped GEMM that `sums_rows`. That kernel has no tile.

# These are in clocks of one SM, and were fitted together to timings on an H200.
START_CLOCKS = 6000.0
FILTER_CLOCKS = 15.5  # For each register of filters to be loaded, or of wgrad's sums to be stored and added.
TILE_CLOCKS = 176.0
COPY_CLOCKS = 8.75  # For each KiB of a stage,
NARROW_COPY_COST = 0.088  # and what it adds for each further CTA that shares a pixel's cache line.
# For a warp's 16 pixels by 8 channels:
STORE_CLOCKS = 15.7  # to store them,
ROUNDING_CLOCKS = 27.7  # to load them and round them to TF32,
MMA_CLOCKS = 4.21  # and to multiply them by one tap, with tensor cores
FMA_CLOCKS = 4.24  # or without.
LONE_CTA_PENALTY = 2  # With no other CTA on the SM to run during its barriers. This one is not fitted.
LOAD_LATENCY = 1340.0
DRAM_EFFICIENCY = 0.872
PART_LINE_COST = 0.078  # What DRAM takes longer for each such CTA.
# And if it is two phases of dgrad that share one, with more than two lines of each stored in between.
SPLIT_LINE_COST = 0.263
SHARPNESS = 3.11  # How sharply the slowest of the limits hides the others.


def direct_configs(lowered: Lowered | LoweredList, wanted: Config) -> dict[Config, float]:
    """With their seconds, best first. It raises a refusal only if `wanted` asks for this family."""
    if isinstance(lowered, Lowered) and (gemm := lowered.main()).sums_rows:
        moved = (gemm.k + gemm.batch[0]) * gemm.n * gemm.b.tensor.dtype.size
        seconds = START_CLOCKS / lowered.target.clock_hz + moved / lowered.target.memory_bytes_per_second
        if wanted.given().items() <= _ROW_SUMS.given().items():
            return {_ROW_SUMS: seconds}
    direct = lowered.alternative.direct if isinstance(lowered, Lowered) and lowered.alternative else None
    if wanted.family == DIRECT:
        if not direct:
            raise ConfigError(
                f"family {DIRECT!r} runs only convolutions with narrow groups and small filters"
            )
        return _ranked(direct, lowered.target, wanted)
    if not direct or wanted.family or wanted.tile:
        return {}
    if direct.stencil.kind == "wgrad" and wanted.split_k:  # So that split_k=1 still means no workspace.
        return {}
    try:
        return _ranked(direct, lowered.target, wanted)
    except ConfigError:
        return {}


def _ranked(direct: Direct, target: Target, wanted: Config) -> dict[Config, float]:
    base = _BASE if direct.stencil.kind == "wgrad" else replace(_BASE, split_k=1)
    for name, value in wanted.given().items():
        if getattr(base, name) not in (None, value):
            raise ConfigError(f"{name} is {value!r}; expected {getattr(base, name)!r} in family {DIRECT!r}")
    found, refusals, stages = {}, [], wanted.stages or STAGES
    for tile in [wanted.tile] if wanted.tile else TILES + TALL_TILES * (direct.stencil.dtype in HALF):
        try:
            kernel = direct_kernel(direct, tile, stages, target)
            split_k = wanted.split_k or base.split_k or kernel.workers(direct.shape)
        except ConfigError as refusal:
            refusals.append(refusal)
        else:
            config = replace(base, tile=tile, stages=stages, split_k=split_k)
            found[config] = _clocks(kernel, direct) / target.clock_hz
    if not found:
        raise refusals[-1]
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _clocks(kernel: DirectKernel, direct: Direct) -> float:
    stencil, target, shape = direct.stencil, kernel.target, direct.shape
    (_, channels, warp_lines), down, across = kernel.tile, stencil.down, stencil.across
    workers = kernel.workers(shape)
    turns = ceil_div(math.prod(kernel.tiles(shape)), workers)
    ctas_per_sm = ceil_div(workers * ceil_div(shape[3], channels), target.sm_count)
    sharers = ceil_div(min(shape[3], 128 // stencil.dtype.size), channels)

    products = down.taps * across.taps * max(1, stencil.group // 8) / down.phases
    per_block = products * (MMA_CLOCKS * stencil.dtype.size / 2 if kernel.has_tensor_cores else FMA_CLOCKS)
    per_block += 0 if kernel.is_wgrad else STORE_CLOCKS * across.phases * (1 + 16 / kernel.warp_channels)
    tile = TILE_CLOCKS + COPY_CLOCKS * kernel.stage_bytes / 1024 * (1 + NARROW_COPY_COST * (sharers - 1))
    tile += warp_lines * kernel.warp_channels / 8 * per_block
    if stencil.is_tf32:
        tile += ROUNDING_CLOCKS * down.inputs(warp_lines) * across.taps * kernel.warp_channels / 8
    issue, latency = tile * (ctas_per_sm if kernel.resident > 1 else LONE_CTA_PENALTY), tile + LOAD_LATENCY

    moved = math.prod(shape) * (not kernel.is_wgrad) + sum(x.elements for x in direct.images.values())
    dram = moved * stencil.dtype.size / (DRAM_EFFICIENCY * target.memory_bytes_per_second / target.clock_hz)
    splits_lines = across.phases > 1 and shape[3] * stencil.dtype.size % 128 > 0 and warp_lines > 2
    dram *= 1 + PART_LINE_COST * (sharers - 1) + SPLIT_LINE_COST * splits_lines
    limits = turns * issue, turns * latency, dram
    busy: float = sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS)
    return START_CLOCKS + FILTER_CLOCKS * kernel.filter_registers * ctas_per_sm + busy
