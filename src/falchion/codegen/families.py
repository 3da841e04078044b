"""What each kernel family can run, and how it divides a tile among its threads."""

from functools import lru_cache
from typing import NamedTuple

from falchion.codegen.params import upper_corner
from falchion.core.convolution import Patches
from falchion.core.dtypes import F16, F32, F64, FP8, HALF, I16, INT8, DType
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem
from falchion.core.target import Target

MAX_TMA_BATCH_AXES = 3
REGISTER_FILE = 65536
# What a thread needs beside its sums, for addresses and counters.
WORKING_REGISTERS = 32


def why_unavailable(family: str, problem: Problem, target: Target) -> str | None:
    dtype = problem.a.dtype
    if family == "sm90" and target.capability != 90:
        return f"it needs a Hopper GPU (sm_90), and this is {target.arch}"
    if family == "sm80" and target.capability < 80:
        return f"it needs sm_80 or later, and this is {target.arch}"
    if family != "simt" and dtype is F32 and problem.precision is None:
        return 'tensor cores would round f32 operands; ask for precision="tf32" or "3xtf32"'
    if family == "sm90" and (dtype is F64 or problem.precision == "3xtf32"):
        return f"it has no {problem.precision or dtype} mode"
    if family == "sm90" and len(problem.batch) > MAX_TMA_BATCH_AXES:
        return f"TMA takes {MAX_TMA_BATCH_AXES} batch axes, and these {len(problem.batch)} cannot be merged"
    if family != "simt" and problem.is_depthwise:
        return "a depthwise convolution has no matrices for tensor cores to multiply"
    multiplied = multiplied_types(family, problem)[0]
    if family != "simt" and multiplied is I16:
        return "tensor cores cannot sum 8-bit integers over an image's pixels"
    if family == "sm90" and problem.groups_split("k") and multiplied.size != 2:
        return "TMA cannot start inside a vector, so it takes groups that split K only as 16-bit types"
    faults = (_beyond_im2col(patches, multiplied) for patches in problem.patches if family == "sm90")
    return next(filter(None, faults), None)


def _beyond_im2col(patches: Patches, dtype: DType) -> str | None:
    if patches.pitch and dtype.size != 2:
        return "it sums over an image's pixels only in 16-bit types"
    if patches.pitch and patches.taps > 1 and patches.pitch % 16:
        return "a group's channels are no multiple of 16, so a TMA box would span two taps"
    if not patches.pitch and patches.image.shape[3] > 1 and patches.channels * dtype.size % 32:
        return "a group's channels are no multiple of 32 bytes, so TMA would read into the next group"
    for window, extent in zip(patches.windows, patches.image.shape[1:3], strict=True):
        corners = window.lowest, upper_corner(window, extent)
        reach = (window.taps - 1) * abs(window.dilation)
        if window.stride > 8 or reach > 255 or not all(-128 <= corner <= 127 for corner in corners):
            return "TMA takes strides up to 8, and filters that reach 127 pixels past either edge at most"
    return None


def step_depth(family: str, problem: Problem, step_bytes: int) -> int:
    """A step holds one tap's channels at most, so few of them call for a shorter one."""
    size, patches = multiplied_types(family, problem)[0].size, problem.patches
    depth = step_bytes // size
    if patches and not patches[0].pitch and not problem.is_depthwise:
        channels, exact = patches[0].channels, family == "sm90" and patches[0].image.shape[3] > 1
        while depth * size > 32 and (2 * channels <= depth or (exact and channels % depth)):
            depth //= 2
    return depth


def multiplied_types(family: str, problem: Problem) -> tuple[DType, DType]:
    """The types that the mainloop reads. An operand of another type is widened first, which is exact."""
    types = problem.a.dtype, problem.b.dtype
    half: DType | None = types[0] if types[0] in HALF else types[1] if types[1] in HALF else None
    # No instruction reads 8-bit operands whose K is not contiguous, and an image cannot be transposed.
    over_pixels = any(patches.pitch for patches in problem.patches) and not problem.is_depthwise
    if half is None and (family != "sm90" or over_pixels or problem.groups_split("k")) and types[0] in FP8:
        return F16, F16
    if half is None and over_pixels and types[0] in INT8:
        return I16, I16
    return (half, half) if half else types


class Threads(NamedTuple):
    """A block's threads."""

    total: int
    multiplying_warps: int
    warp_rows: int  # The part of a tile that such a warp holds,
    warp_columns: int
    sum_registers: int  # and what that takes of each of its threads' registers.
    registers: int  # How many each has in all.
    resident: int  # How many blocks' registers fit one multiprocessor.


def _require(condition: bool, tile: tuple[int, int, int], rule: str) -> None:
    if not condition:
        raise ConfigError(f"tile {tile} is not possible: {rule}")


def check_patch_tile(
    family: str, tile: tuple[int, int, int], patches: Patches, side_bytes: int, threads: Threads
) -> None:
    """`side_bytes` is the tile's extent along the patches' M or N."""
    if family == "sm90" and patches.pitch:
        _require(side_bytes % 32 == 0, tile, "a weight gradient takes multiples of 16 for M and N")
    elif patches.pitch:
        _require(side_bytes <= 16 * threads.total, tile, "it is too wide for its threads to gather")
    elif family == "sm90" and patches.image.shape[3] > 1:
        _require(
            patches.channels % tile[2] == 0, tile, f"K must divide a group's {patches.channels} channels"
        )


@lru_cache(maxsize=1024)
def sm90_threads(
    tile: tuple[int, int, int], dtype: DType, pingpong: bool, promotes: bool, transforms: bool
) -> Threads:
    m, n, k = tile
    _require(m in (64, 128, 192, 256), tile, "sm90 takes an M of 64, 128, 192 or 256")
    _require(n % 8 == 0 and n <= 256, tile, "sm90 takes an N that is a multiple of 8, up to 256")
    _require(dtype not in INT8 or n <= 32 or n % 16 == 0, tile, "above 32, int8 takes multiples of 16 for N")
    _require(k * dtype.size in (32, 64, 128, 256), tile, "sm90 takes 32, 64, 128 or 256 bytes along K")
    _require(not promotes or k <= 128, tile, "fp8 sums are promoted at least every 128 of K")
    # A transform is a long chain of dependent instructions, which only other warps can hide.
    consumers = 2 if pingpong or (m == 256 and not transforms) else m // 64
    rows = m if pingpong else m // consumers
    sums = (rows // 64 + promotes) * n // 2
    # What setmaxnreg can give, once the producer has kept its own.
    registers = {1: 255, 2: 240, 3: 160, 4: 112}[consumers]
    free = registers - WORKING_REGISTERS
    _require(sums <= free, tile, f"its sums need {sums} registers, and {free} are free")
    # ptxas also wants one wgmma to fit in the registers that a thread starts with.
    _require(consumers < 3 or n <= 200, tile, "with a cooperative M of 192, N can be at most 200")
    return Threads(128 * (consumers + 1), 4 * consumers, rows // 4, n, sums, registers, 1)


@lru_cache(maxsize=1024)
def multistage_threads(
    family: str, tile: tuple[int, int, int], dtype: DType, precision: str | None, transforms: bool
) -> Threads:
    m, n, k = tile
    _require(
        {m, n} <= {16, 32, 64, 128, 256}, tile, f"{family} takes powers of two from 16 to 256 for M and N"
    )
    depths = (32, 64, 128, 256) if transforms else (32, 64, 128)
    _require(k * dtype.size in depths, tile, f"{family} takes 32, 64 or 128 bytes along K")
    words = 2 if dtype is F64 else 1
    # Larger shares read less shared memory for each product, but these two need registers and warps more.
    most_sums = 32 if precision == "3xtf32" else 64 if family == "simt" and m * n * words <= 2**14 else 128
    warps = max(min(4, m * n // 256), m * n * words // 32 // most_sums)
    _require(warps <= 8, tile, "its sums do not fit in the registers")
    rows, columns = m, n
    while rows * columns * warps > m * n:
        # A thread has a quarter of the columns but an eighth of the rows, so simt prefers tall shares.
        is_wide = columns > 16 and columns * (2 if family == "simt" else 1) >= rows
        if is_wide and not (transforms and rows > 16):  # Warps side by side would transform the same rows.
            columns //= 2
        else:
            rows //= 2
    sums = rows * columns * words // 32
    return Threads(32 * warps, warps, rows, columns, sums, 255, REGISTER_FILE // (256 * 32 * warps))
