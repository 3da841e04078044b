"""The steps of `Scatter`, on tensors."""

import torch
from torch import Tensor

from falchion.core.tensor import Tensor as Strided
from falchion.fusion.views import Shape
from falchion.ops.scatter import Scatter
from falchion.torch.fake import Invocation
from falchion.torch.sites import CallSite


@CallSite
def _column_sums(ones: Tensor, x: Tensor, offsets: Tensor) -> Invocation:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return Invocation("grouped_matmul", ones, x, offsets, out_dtype=dtype, precision=None)


class TorchScatter(Scatter):
    def placed(self, x: Tensor, view: Strided, shape: Shape) -> Tensor:
        whole = x.new_zeros(shape)
        whole.as_strided(x.shape, (*whole.stride()[:-1], *view.strides), view.offset).copy_(x)
        return whole

    def sums_by_index(self, x: Tensor, index: Tensor, size: int) -> Tensor:
        """On a GPU `index_put_` sorts, and so gives the same bits on every run."""
        at = index.long().clamp(0, size - 1)
        if not x.is_cuda:  # There it is `index_add_` that adds in order.
            return x.new_zeros(size).index_add_(0, at, x)
        return x.new_zeros(size).index_put_((at,), x, accumulate=True)

    def column_sums(self, x: Tensor, offsets: Tensor) -> Tensor:
        sums: Tensor = _column_sums((x.new_ones(1, len(x)), x, offsets))[0]
        return sums

    def is_before(self, x: Tensor, offsets: Tensor) -> Tensor:
        return torch.arange(len(x), device=x.device) < offsets.to(x.device)[:, None]

    def masked(self, x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, x, 0)
