"""The epilogue's chunks, and the shared memory in which each warp stages them."""

import math
from functools import lru_cache
from typing import NamedTuple

from falchion.core.tensor import VECTOR_BYTES, round_up
from falchion.lowering.traits import Access, ArrayTraits

CHUNK_ROWS = 16
# A chunk's row is one swizzled box at most, and all arrays' rows together should leave room for the stages.
MAX_ROW_BYTES, MAX_STAGED_ROW_BYTES = 128, 384
_STAGED = (Access.READ_STAGED, Access.WRITE_VECTORS, Access.WRITE_ELEMENTS, Access.WRITE_COLUMNS)

Arrays = tuple[ArrayTraits, ...]


def _row_bytes(array: ArrayTraits, chunk_columns: int) -> int:
    """Of a chunk in the staging area."""
    return (chunk_columns >> array.halved) * array.dtype.size if array.access in _STAGED else 0


def fitted(array: ArrayTraits, chunk_columns: int) -> ArrayTraits:
    """Rows narrower than a vector are not worth staging."""
    if 0 < _row_bytes(array, chunk_columns) < VECTOR_BYTES:
        is_input = array.access is Access.READ_STAGED
        return array._replace(access=Access.READ_DIRECT if is_input else Access.WRITE_DIRECT)
    return array


def with_less_staging(array: ArrayTraits) -> ArrayTraits:
    """The first release staged neither columns nor an NCHW dgrad's result, so its configs keep no room."""
    is_optional = array.access is Access.WRITE_COLUMNS or (array.is_copied and array.access in _STAGED)
    return array._replace(access=Access.WRITE_DIRECT) if is_optional else array


@lru_cache(maxsize=1024)
def choose_chunk_columns(arrays: Arrays, run: int, spare_registers: int) -> int:
    """The widest chunk that divides a run of columns, fits the registers and stages in a single box."""
    columns = math.gcd(64, run)
    for x in arrays:  # Pixels have no one stride, so the lanes must cover a row in one access each.
        if x.pixel_run and x.access is Access.WRITE_ELEMENTS:
            columns = min(columns, 32 * x.pixel_run)
    # One output takes over the accumulators' registers.
    live = [x for x in arrays if x.access is not Access.READ_PER_ROW][:-1]
    while columns > 16 and (
        any(_row_bytes(x, columns) > MAX_ROW_BYTES for x in arrays)
        or sum(_row_bytes(x, columns) for x in arrays) > MAX_STAGED_ROW_BYTES
        or sum((columns >> x.halved) // 2 * max(4, x.dtype.size) // 4 for x in live) > spare_registers
    ):
        columns //= 2
    return columns


class Staging(NamedTuple):
    """One warp's shared memory for the epilogue."""

    offsets: tuple[int, ...]  # For each array.
    bytes: int


class Buffers(NamedTuple):
    """How many chunks of each array with aligned rows a warp's staging area holds."""

    loads: int = 1
    stores: int = 1


@lru_cache(maxsize=1024)
def lay_out_staging(arrays: Arrays, chunk_columns: int, buffers: Buffers) -> Staging:
    counts = {Access.READ_STAGED: buffers.loads, Access.WRITE_VECTORS: buffers.stores}
    counts[Access.WRITE_COLUMNS] = buffers.stores
    offsets, used = [0] * len(arrays), 0
    sizes = [CHUNK_ROWS * _row_bytes(x, chunk_columns) for x in arrays]
    # The sizes are powers of two, so with the largest first each starts on its swizzle's period.
    for i in sorted(range(len(arrays)), key=lambda i: -sizes[i]):
        offsets[i] = used
        used += sizes[i] * counts.get(arrays[i].access, 1)
    return Staging(tuple(offsets), round_up(used, 1024))
