"""Strided views with no address, so that one prepared call serves any arrays of the same layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import mul

from falchion.core.dtypes import DType

# The widest access that a kernel makes, and the alignment that TMA demands.
VECTOR_BYTES = 16
# The slot of a call's scratch memory: its pointer comes last.
WORKSPACE = -1


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(strides[::-1])


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest `dot(index, strides)` in an array that is not empty."""
    total, low = sum(map(mul, shape, strides)) - sum(strides), 0
    if strides and min(strides) < 0:
        low = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True) if stride < 0)
    return low, total - low


@dataclass(unsafe_hash=True)  # Never modified, but a frozen one takes four times as long to make.
class Tensor:
    """Element `index` is at `pointers[slot] + offset + dot(index, strides) * dtype.size`."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements; any may be zero or negative.
    slot_aligned: bool = True  # Whether `pointers[slot]` is a multiple of VECTOR_BYTES.
    offset: int = 0  # In bytes.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_elements(self) -> int:
        """Without the repeats of broadcast axes."""
        return 0 if 0 in self.shape else math.prod(compress(self.shape, self.strides))

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, counted from the slot's pointer."""
        if 0 in self.shape:
            return self.offset, self.offset
        low, high = reach(self.shape, self.strides)
        return self.offset + low * self.dtype.size, self.offset + (high + 1) * self.dtype.size

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis."""
        return list(zip(self.shape, self.strides))  # noqa: B905 (a keyword doubles zip's cost)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @property
    def has_aligned_rows(self) -> bool:
        """Whether TMA and vector accesses can take it: rows are contiguous and start on 16 bytes."""
        if not (self.slot_aligned and self.has_contiguous_rows) or self.offset % VECTOR_BYTES:
            return False
        for extent, stride in self.axes[:-1]:
            if extent > 1 and (stride < 0 or stride * self.dtype.size % VECTOR_BYTES):
                return False
        return True

    def shape_only(self) -> "Tensor":
        """For shape rules, when the strides and any blocks do not matter."""
        return Tensor(self.slot, self.dtype, self.shape, (0,) * len(self.shape))

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Tensor":
        return Tensor(self.slot, self.dtype, shape, strides, self.slot_aligned, self.offset)

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> "Tensor":
        return self.viewed(tuple([axis[0] for axis in axes]), tuple([axis[1] for axis in axes]))

    def permuted(self, order: Sequence[int]) -> "Tensor":
        shape, strides = map(self.shape.__getitem__, order), map(self.strides.__getitem__, order)
        return self.viewed(tuple(shape), tuple(strides))

    def sliced(self, axis: int, start: int, step: int) -> "Tensor":
        """With `start::step` of that axis."""
        axes, (extent, stride) = self.axes, self.axes[axis]
        axes[axis] = ceil_div(extent - start, step), stride * step
        return replace(self, offset=self.offset + start * stride * self.dtype.size).with_axes(axes)

    def split(self, axis: int, parts: int) -> "Tensor":
        """With that axis as two, of which the outer has the extent `parts`."""
        axes, (extent, stride) = self.axes, self.axes[axis]
        axes[axis : axis + 1] = (parts, extent // parts * stride), (extent // parts, stride)
        return self.with_axes(axes)

    def transposed(self) -> "Tensor":
        """With the last two axes exchanged."""
        return self.permuted((*range(len(self.shape) - 2), -1, -2))

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        if shape == self.shape:
            return self
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        pairs = zip(shape, axes, strict=True)
        return self.with_axes([(new, stride if old == new else 0) for new, (old, stride) in pairs])

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """The same elements in C order under a new shape, or None if no strides can express that."""
        if not self.elements:
            return self.viewed(tuple(shape), dense_strides(shape))
        old = [axis for axis in self.axes if axis[0] > 1]
        new: list[tuple[int, int]] = []
        left, stride = 1, 1  # What remains of the run of evenly spaced elements being dealt out.
        for extent in reversed(shape):
            while left % extent:
                next_extent, next_stride = old.pop()
                if left == 1:
                    stride = next_stride
                elif next_stride != stride * left:
                    return None
                left *= next_extent
            new.insert(0, (extent, stride))
            left, stride = left // extent, stride * extent
        return self.with_axes(new)


class Workspace:
    """A bump allocator over a call's scratch memory."""

    def __init__(self, used: int = 0) -> None:
        self.used = used

    def allocate(self, dtype: DType, shape: Sequence[int]) -> Tensor:
        offset = round_up(self.used, 256)
        self.used = offset + math.prod(shape) * dtype.size
        return Tensor(WORKSPACE, dtype, tuple(shape), dense_strides(shape), offset=offset)
