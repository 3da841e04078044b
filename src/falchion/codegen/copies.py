"""Launches of kernels/copy.cuh and kernels/copy_tiles.cuh."""

import math
from collections.abc import Sequence

from falchion.codegen.cpp import literal
from falchion.codegen.gather import gather_launch
from falchion.codegen.params import Member, Pointer, divisor, int32, int64
from falchion.codegen.program import Launch, helper_launch
from falchion.core.dtypes import DType
from falchion.core.gathered import Gathered
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace, ceil_div, round_up
from falchion.lowering.axes import merge_axes, vector_length, with_leading_axis
from falchion.lowering.matmul import FoldRows, PadRows

THREADS = 256
TILE = (64, 64)
# For a transposition with a short side, such as a filter's taps.
SHORT_SIDE, LONG_SIDE = 16, 256
VECTORS_PER_THREAD = 4
# A smaller transposition takes as long as its launch, so one kernel serves it whatever its shape.
MIN_VECTORISED_ELEMENTS = 2**16


def aligned_pitch(width: int, size: int) -> int:
    """In elements of this size. TMA is fastest on rows that start on a cache line."""
    return round_up(width * size, 128 if width * size > 256 else VECTOR_BYTES) // size


def repack(stored: Tensor, dtype: DType, workspace: Workspace) -> tuple[Tensor, Launch]:
    """A staging copy with aligned rows, and the launch that fills it."""
    # Matrices that are broadcast are copied once.
    batch = [(extent if stride else 1, stride) for extent, stride in stored.axes[:-2]]
    source = stored.with_axes(batch + stored.axes[-2:])
    padded = workspace.allocate(dtype, (*source.shape[:-1], aligned_pitch(source.shape[-1], dtype.size)))
    copy = padded.with_axes([*padded.axes[:-1], (source.shape[-1], 1)])
    realigns = source.dtype is dtype and source.has_contiguous_rows and not isinstance(source, Gathered)
    if realigns and padded.elements * dtype.size // VECTOR_BYTES < MAX_EXTENT:
        return copy.broadcast_to(stored.shape), _realign(source, padded)
    return copy.broadcast_to(stored.shape), copy_launch(source, copy)


def pad_rows(pad: PadRows) -> Launch:
    source, padded, left, channels = pad
    extents = (*padded.shape[:2], padded.shape[2] * source.dtype.size // VECTOR_BYTES)
    members: dict[str, Member] = {
        "from": Pointer(source),
        "to": Pointer(padded, writable=True),
        "from_strides": int64(source.strides),
        "extents": [divisor(extent) for extent in extents],
        "padded_channels": divisor(channels),
        "vectors": int32(math.prod(extents)),
        "left": int32(left),
        "width": int32(source.shape[2]),
        "channels": int32(source.shape[3]),
    }
    call, blocks = f"pad_rows<{source.dtype}, {THREADS}>", ceil_div(math.prod(extents), THREADS)
    return helper_launch("copy.cuh", call, members, blocks, THREADS)


def fold_rows(fold: FoldRows) -> Launch:
    rows, image, window = fold
    pixels, channels = math.prod(image.shape[:3]), image.shape[3]
    members: dict[str, Member] = {
        "from": Pointer(rows),
        "to": Pointer(image, writable=True),
        "from_strides": int64(rows.strides[1:3]),
        "pixels": int32(pixels),
        "width": divisor(image.shape[2]),
        "stride": divisor(window.stride),
        "step": int64(window.stride * channels - rows.strides[2]),
        "positions": int32(window.positions),
        "taps": int32(window.taps),
        "left": int32(-window.first),
    }
    block_pixels = THREADS // channels
    call = f"fold_rows<{rows.dtype}, {block_pixels}, {channels}>"
    return helper_launch("copy.cuh", call, members, ceil_div(pixels, block_pixels), block_pixels * channels)


def _members(source: Tensor, destination: Tensor, extents: Sequence[int], step: int = 1) -> dict[str, Member]:
    return {
        "from": Pointer(source),
        "to": Pointer(destination, writable=True),
        "from_strides": int64((*source.strides[:-1], source.strides[-1] * step)),
        "to_strides": int64((*destination.strides[:-1], destination.strides[-1] * step)),
        "extents": [divisor(extent) for extent in extents],
        "rows": int32(source.shape[-2]),
        "columns": int32(source.shape[-1]),
    }


def _realign(source: Tensor, padded: Tensor) -> Launch:
    source, padded = merge_axes([source, padded], len(source.shape) - 1)
    vector = VECTOR_BYTES // source.dtype.size
    extents = (*source.shape[:-1], ceil_div(source.shape[-1], vector))
    members = {**_members(source, padded, extents, vector), "vectors": int32(math.prod(extents))}
    call = f"realign<{source.dtype}, {THREADS}, {VECTORS_PER_THREAD}>"
    blocks = ceil_div(math.prod(extents), THREADS * VECTORS_PER_THREAD)
    return helper_launch("copy.cuh", call, members, blocks, THREADS)


def copy_launch(source: Tensor, destination: Tensor) -> Launch:
    """Any strides and types; at least one element."""
    if isinstance(source, Gathered):
        return gather_launch(source, destination)

    def slowest_first(tensor: Tensor, axes: range) -> list[int]:
        return sorted(axes, key=lambda i: -abs(tensor.strides[i] * (tensor.shape[i] > 1) or math.inf))

    order = slowest_first(destination, range(len(source.shape)))
    source, destination = merge_axes([source.permuted(order), destination.permuted(order)], len(order))
    while len(source.shape) < 2:
        source, destination = with_leading_axis(source), with_leading_axis(destination)
    # The destination's fastest axis is last. If the source has another, that comes just before it.
    last = len(source.shape) - 1
    fastest = slowest_first(source, range(last + 1))[-1]
    transposes = fastest != last
    if transposes:
        order = [*(axis for axis in range(last) if axis != fastest), fastest, last]
        source, destination = source.permuted(order), destination.permuted(order)

    types, runs, (rows, columns) = f"{source.dtype}, {destination.dtype}", "1, 1", TILE
    if transposes and source.elements >= MIN_VECTORISED_ELEMENTS:
        runs = f"{vector_length(source.transposed())}, {vector_length(destination)}"
        if min(source.shape[-2:]) <= SHORT_SIDE:
            rows, columns = (
                (SHORT_SIDE, LONG_SIDE) if source.shape[-2] <= SHORT_SIDE else (LONG_SIDE, SHORT_SIDE)
            )
    extents = (*source.shape[:-2], ceil_div(source.shape[-2], rows), ceil_div(source.shape[-1], columns))
    call = f"copy_tiles<{types}, {THREADS}, {rows}, {columns}, {literal(transposes)}, {runs}>"
    shared_bytes = rows * (columns * destination.dtype.size + 8) * transposes
    members = _members(source, destination, extents)
    return helper_launch("copy_tiles.cuh", call, members, math.prod(extents), THREADS, shared_bytes)
