"""Merges the axes of tensors without moving any data. Each axis costs a kernel a division."""

import math
from collections.abc import Sequence

from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import VECTOR_BYTES, Tensor


def _joined(tensor: Tensor, axis: int) -> Tensor | None:
    axes = tensor.axes
    (outer, outer_stride), (inner, inner_stride) = axes[axis : axis + 2]
    if outer * inner > MAX_EXTENT or (outer > 1 and inner > 1 and outer_stride != inner * inner_stride):
        return None
    axes[axis : axis + 2] = [(outer * inner, outer_stride if inner == 1 and outer > 1 else inner_stride)]
    return tensor.with_axes(axes)


def join_axis(tensors: Sequence[Tensor], axis: int) -> list[Tensor] | None:
    """With `axis` and the next as one, if all their strides allow it."""
    joined = [result for tensor in tensors if (result := _joined(tensor, axis))]
    return joined if len(joined) == len(tensors) else None


def merge_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Joins as many of the first `count` axes, which the tensors share, as all their strides allow."""
    merged = list(tensors)
    for axis in reversed(range(count - 1)):
        merged = join_axis(merged, axis) or merged
    return merged


def with_leading_axis(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor:
        return tensor.viewed((1, *tensor.shape), (0, *tensor.strides))
    return tensor.broadcast_to((1, *tensor.shape))


def vector_length(tensor: Tensor) -> int:
    """The elements in the widest aligned access that divides all its rows."""
    if not tensor.slot_aligned or tensor.strides[-1] != 1:
        return 1
    size, strides = tensor.dtype.size, [stride for extent, stride in tensor.axes[:-1] if extent > 1]
    return math.gcd(VECTOR_BYTES // size, tensor.offset // size, tensor.shape[-1], *strides)


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the slowest."""
    return sorted(range(len(tensor.shape)), key=lambda i: (tensor.shape[i] > 1, -abs(tensor.strides[i])))
