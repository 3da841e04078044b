"""The host's half of kernels/mainloop/sm90_scales.cuh."""

import math

from falchion.codegen.staging import CHUNK_ROWS
from falchion.core.tensor import VECTOR_BYTES, round_up
from falchion.lowering.traits import Traits

# A warp's rows, or a block of a thread's columns, can share a scale only if the scale covers all of them.
_GRANULES = (CHUNK_ROWS, 8)


def scale_span(traits: Traits, tile: tuple[int, ...], side: int) -> int:
    """How many of a tile's rows or columns are loaded as sharing a scale. 0 if the operand has no scales."""
    block = traits.operands[side].scale_block
    if block is None:
        return 0
    span, fold = math.gcd(block.rows, tile[side]), traits.epilogue.fold
    if side and fold and fold.halves == "outer":  # A tile has the same columns of both halves.
        span = math.gcd(span, tile[1] // 2, fold.runs * fold.width if block.rows else 0)
    starts_anywhere = block.rows and side == traits.grouped_side
    return 1 if starts_anywhere or span % _GRANULES[side] else span


def scale_record_bytes(traits: Traits, tile: tuple[int, ...]) -> int:
    """Of shared memory, for each stage: A's scales, a spare vector, and B's."""
    counts = [tile[side] // span for side in (0, 1) if (span := scale_span(traits, tile, side))]
    return sum(round_up(4 * count, VECTOR_BYTES) for count in counts) + VECTOR_BYTES * bool(counts)
