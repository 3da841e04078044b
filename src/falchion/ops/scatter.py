"""Takes a gradient from the GEMM's axes back to its array's. The kernel has summed over all that it could."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from falchion.core.tensor import Tensor, dense_strides
from falchion.fusion.views import Shape


class Scatter(ABC):
    """A framework supplies the steps that its arrays spell in their own way. Each must be deterministic."""

    @abstractmethod
    def placed(self, x: Any, view: Tensor, shape: Shape) -> Any:
        """Zeros of this shape, with x where `view` lies along their last axis."""

    @abstractmethod
    def sums_by_index(self, x: Any, index: Any, size: int) -> Any:
        """A table's gradient, from two vectors. The indices are clamped."""

    @abstractmethod
    def column_sums(self, x: Any, offsets: Any) -> Any:
        """Of each group of a matrix's rows, in f32 or wider."""

    @abstractmethod
    def is_before(self, x: Any, offsets: Any) -> Any:
        """For each offset and each row of x, whether the row comes first."""

    @abstractmethod
    def masked(self, x: Any, mask: Any) -> Any:
        """x where the mask is true, and zeros elsewhere."""

    def through(self, x: Any, views: Sequence[tuple[Tensor, Shape]]) -> Any:
        """The transpose of reading an array through these views. Any further leading axis of x is kept."""
        for view, base in views:
            rank, size = len(view.shape), math.prod(base)
            lead = x.shape[: x.ndim - rank]
            if repeated := [at for at in range(-rank, 0) if x.shape[at] > 1 and not view.strides[at]]:
                x = x.sum(repeated, keepdims=True)
            shape = x.shape[len(lead) :]
            steps = zip(shape, view.strides, dense_strides(shape), strict=True)
            if math.prod(shape) != size or any(n > 1 and own != dense for n, own, dense in steps):
                x = self.placed(x, view, (*lead, size))
            x = x.reshape((*lead, *base))
        return x

    def sums_by_group(self, x: Any, view: Tensor, offsets: Any, is_per_group: bool) -> Any:
        """Where groups split M, x still has every row. An array with a matrix per group gets their axis."""
        rows, others = len(x), math.prod(x.shape[1:])
        if rows > 1 and not view.strides[0]:
            sums = self.column_sums(x.reshape(rows, others), offsets).reshape(len(offsets), 1, *x.shape[1:])
            return sums if is_per_group else sums.sum(0)
        if not is_per_group:
            return x
        # Kernels clamp each offset to the one before it, so a row is in the first group that ends after it.
        is_before = self.is_before(x, offsets)
        is_own = is_before & (is_before.cumsum(0) == 1)
        return self.masked(x.reshape(rows, others), is_own[..., None]).reshape(len(offsets), *x.shape)
