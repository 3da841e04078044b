"""`fl.gathered` as the compiler sees it: a matrix whose rows, or columns, are picked by an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from falchion.core.tensor import Tensor


@dataclass(unsafe_hash=True, kw_only=True)
class Gathered(Tensor):
    """`shape` is the logical one, and the strides are the stored matrix's. Any batch axes repeat it."""

    index: Tensor
    axis: int  # -2 or -1.
    extent: int  # Of the stored matrix along that axis. An index outside it reads as zeros.

    @property
    def stored(self) -> Tensor:
        axes = self.axes
        axes[self.axis] = self.extent, self.strides[self.axis]
        return Tensor.viewed(self, *zip(*axes, strict=True))

    @property
    def span(self) -> tuple[int, int]:
        return self.stored.span

    @property
    def distinct_elements(self) -> int:
        return min(super().distinct_elements, self.stored.distinct_elements)

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Gathered":
        assert shape[-2:] == self.shape[-2:], "only batch axes can change"
        return replace(self, shape=shape, strides=strides)

    def permuted(self, order: Sequence[int]) -> "Gathered":
        shape, strides = (tuple(x[i] for i in order) for x in (self.shape, self.strides))
        axis = [i % len(order) for i in order].index(self.axis % len(order)) - len(order)
        return replace(self, shape=shape, strides=strides, axis=axis)
