"""Strided views with no address, so that one prepared call serves any arrays of the same layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from falchion.core.dtypes import DType

# The widest access that a kernel makes, and the alignment that TMA demands.
VECTOR_BYTES = 16
# The slot of a call's scratch memory: its pointer comes last.
WORKSPACE = -1


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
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

    @cached_property
    def distinct_elements(self) -> int:
        """Without the repeats of broadcast axes."""
        return math.prod(extent for extent, stride in self.axes if stride or not extent)

    @cached_property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, counted from the slot's pointer."""
        if not self.elements:
            return self.offset, self.offset
        reach = [(extent - 1) * stride * self.dtype.size for extent, stride in self.axes]
        low, high = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
        return self.offset + low, self.offset + high + self.dtype.size

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def has_contiguous_rows(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @cached_property
    def has_aligned_rows(self) -> bool:
        """Whether TMA and vector accesses can take it: rows are contiguous and start on 16 bytes."""
        steps = [stride * self.dtype.size for extent, stride in self.axes[:-1] if extent > 1]
        return (
            self.slot_aligned
            and self.has_contiguous_rows
            and self.offset % VECTOR_BYTES == 0
            and all(step >= 0 and step % VECTOR_BYTES == 0 for step in steps)
        )

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> "Tensor":
        return replace(self, shape=tuple(a[0] for a in axes), strides=tuple(a[1] for a in axes))

    def permuted(self, order: Sequence[int]) -> "Tensor":
        return self.with_axes([self.axes[axis] for axis in order])

    def sliced(self, axis: int, start: int, step: int) -> "Tensor":
        """With `start::step` of that axis."""
        axes, (extent, stride) = self.axes, self.axes[axis]
        axes[axis] = ceil_div(extent - start, step), stride * step
        return replace(self, offset=self.offset + start * stride * self.dtype.size).with_axes(axes)

    def transposed(self) -> "Tensor":
        """With the last two axes exchanged."""
        return self._transposed

    @cached_property
    def _transposed(self) -> "Tensor":
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        pairs = zip(shape, axes, strict=True)
        return self.with_axes([(new, stride if old == new else 0) for new, (old, stride) in pairs])

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """The same elements in C order under a new shape, or None if no strides can express that."""
        if not self.elements:
            return replace(self, shape=tuple(shape), strides=dense_strides(shape))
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
    """Deals out a call's scratch memory."""

    def __init__(self, used: int = 0) -> None:
        self.used = used

    def allocate(self, dtype: DType, shape: Sequence[int]) -> Tensor:
        offset = round_up(self.used, 256)
        self.used = offset + math.prod(shape) * dtype.size
        return Tensor(WORKSPACE, dtype, tuple(shape), dense_strides(shape), offset=offset)
