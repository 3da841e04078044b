"""Merges the axes of tensors without moving any data. Each axis costs a kernel a division."""

from collections.abc import Sequence

from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor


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


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the slowest."""
    return sorted(range(len(tensor.shape)), key=lambda i: (tensor.shape[i] > 1, -abs(tensor.strides[i])))
