"""Predicts Falchion's and PyTorch's times for a GEMM on Hopper, where both have been measured."""

import itertools
import math

from falchion.core.config import DIRECT, Config
from falchion.core.convolution import Convolution
from falchion.core.dtypes import HALF
from falchion.core.problem import Matmul, Problem
from falchion.core.target import Target
from falchion.core.tensor import ceil_div
from falchion.ops.request import Request
from falchion.tuner.verdicts import Verdict

# cuBLAS's 16-bit kernels, as fitted to 260 random shapes on an H200. It has nearly every tile that fits.
_TILES = [
    tile
    for tile in itertools.product((64, 128, 192, 256, 320), (16, 32, 64, 96, 128, 160, 192, 256))
    if math.prod(tile) <= 320 * 128
]
_START_MICROSECONDS, _SPLIT_K_MICROSECONDS = 2.6, 5.7
_MULTIPLY_ADDS_PER_CLOCK, _ELEMENTS_PER_CLOCK = 1636, 33  # For each SM.
_TILE_OVERHEAD = 192  # In elements of K.
_MEMORY_EFFICIENCY, _OVERLAP_SHARPNESS = 0.885, 3.2
# The fit's mean error is 8%, so a near thing goes to Falchion.
_DOUBT = 1.045
_NARROW_GROUP = 12  # Channels. From this width on, a GEMM for each group beats cuDNN.


def is_known(target: Target) -> bool:
    return target.has_wgmma


def verdict(request: Request, target: Target) -> Verdict:
    choice, problem = request.generate()[0], request.problem
    assert choice and isinstance(problem, Problem)
    ours, operation = 1e6 * choice.seconds, problem.operation
    if isinstance(operation, Matmul) and _suits_cublas(operation):
        return Verdict(ours, _DOUBT * _cublas_microseconds(operation, target))
    return Verdict(ours, ours * _measured_speedup(problem, choice.config))


def _measured_speedup(problem: Problem, config: Config) -> float:
    """Of the kinds on which docs/performance.md shows a loss."""
    operation = problem.operation
    if isinstance(operation, Convolution) and operation.groups > 1:
        inputs, outputs = operation.filter_shape[-1], operation.filter_shape[0] // operation.groups
        # Depthwise kernels pad nothing, but a GEMM pads each group to a tile.
        if config.family == DIRECT or inputs == outputs == 1:
            return 1.0
        if min(inputs, outputs) < _NARROW_GROUP:
            return 0.5
    return 1.0 if operation.operands[0].dtype in HALF or problem.precision else 0.92


def _suits_cublas(matmul: Matmul) -> bool:
    """With unaligned rows it falls back on much slower kernels."""
    a, b = matmul.operands
    are_aligned = all(x.has_aligned_rows or x.transposed().has_aligned_rows for x in (a, b))
    return a.dtype in HALF and are_aligned and not b.shape[-1] % 8 and not matmul.groups


def _cublas_microseconds(matmul: Matmul, target: Target) -> float:
    (a, b), sms = matmul.operands, target.sm_count
    (*batch, m, k), n = a.shape, b.shape[-1]
    if not any(b.strides[:-2]):  # Matrices that share one B are just more rows.
        batch, m = [], m * math.prod(batch)

    def compute(tile: tuple[int, int], rows: int, columns: int, may_split: bool) -> float:
        tiles = math.prod(batch) * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
        parts = max(1, min(sms // tiles, k // 512)) if may_split else 1
        step = max(math.prod(tile) / _MULTIPLY_ADDS_PER_CLOCK, sum(tile) / _ELEMENTS_PER_CLOCK)
        clocks = ceil_div(tiles * parts, sms) * (k / parts + _TILE_OVERHEAD) * step
        return 1e6 * clocks / target.clock_hz + _SPLIT_K_MICROSECONDS * (parts > 1)

    choices = itertools.product(_TILES, ((m, n), (n, m)), (False, True))
    fastest = min(compute(tile, *sides, may_split) for tile, sides, may_split in choices)
    moved = a.dtype.size * (a.distinct_elements + b.distinct_elements + math.prod(batch) * m * n)
    memory = 1e6 * moved / (_MEMORY_EFFICIENCY * target.memory_bytes_per_second)
    overlapped: float = (fastest**_OVERLAP_SHARPNESS + memory**_OVERLAP_SHARPNESS) ** (1 / _OVERLAP_SHARPNESS)
    return _START_MICROSECONDS + overlapped
