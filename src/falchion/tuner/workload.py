"""All that the cost model sees of a GEMM. M is rounded up, so that nearby sizes share one ranking."""

from collections.abc import Iterable
from typing import NamedTuple

from falchion.core.tensor import Tensor
from falchion.lowering.gemm import Extents, Gemm
from falchion.lowering.traits import Traits

# The height of the shortest tile. Rounding M to a multiple of it changes no count of tiles.
TILE_GRANULE = 64


class Workload(NamedTuple):
    traits: Traits
    extents: Extents
    elements: tuple[int, int]  # Of A and B.
    epilogue_bytes: int
    transform_bytes: int  # Of A as it is stored, if the mainloop may transform it.
    prologue_bytes: tuple[int, int]  # What A's and B's prologues move if they run as passes.


def rounded_rows(m: int) -> int:
    """Exact up to 16. Then 8 steps to a doubling, until a step is TILE_GRANULE; from 4096 on, 64 steps."""
    octave = 1 << m.bit_length() >> 1
    return m + -m % (max(min(octave >> 3, TILE_GRANULE), octave >> 6) or 1)


def rounded_images(count: int) -> int:
    """Exact up to 64, then 32 steps to a doubling. Coarser steps would often add a wave of tiles."""
    return count + -count % (1 << count.bit_length() >> 6 or 1)


def workload_of(gemm: Gemm, swapped: bool = False) -> Workload:
    """In a swapped GEMM, the call's M is N. Whatever has a row for each of M grows with it."""
    batch, m, n, k, taps, grouped_axis = gemm.extents
    a, b = (gemm.b, gemm.a) if swapped else (gemm.a, gemm.b)
    rows, axis, patches = n if swapped else m, swapped - 2, a.patches
    if gemm.listed or not rows or (patches and patches.pitch):
        rows = rounded = 1
    elif patches:
        rows = patches.image.shape[0]
        rounded = rounded_images(rows)
    else:
        rounded = rounded_rows(rows)

    def size(tensors: Iterable[Tensor], axis: int | None) -> int:
        total = 0
        for x in tensors:
            grows = axis and x.strides[axis] and x.shape[axis] > 1
            total += x.distinct_elements * x.dtype.size * (rounded if grows else rows)
        return total // rows

    first = a.tensor
    growth = rounded if patches or first.strides[-2] else rows
    elements = first.distinct_elements * growth // rows, b.tensor.distinct_elements
    moved = (0, 0)
    if a.prologue or b.prologue:
        moved_a, moved_b = (
            size([x.source, x.result, *x.inputs], own) if x else 0
            for x, own in ((a.prologue, -2), (b.prologue, None))
        )
        moved = moved_a, moved_b
    stored = size([gemm.transform.source], None if swapped else -2) if gemm.transform else 0
    if swapped:
        n, elements, moved = n * rounded // rows, elements[::-1], moved[::-1]
    else:
        m = m * rounded // rows
    extents = Extents(batch, m, n, k, taps, grouped_axis)
    return Workload(gemm.traits, extents, elements, size(gemm.epilogue.arrays, axis), stored, moved)
