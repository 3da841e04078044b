"""Takes a gradient from the GEMM's axes back to its array's. The kernel has summed over all that it could."""

import math
from collections.abc import Sequence

import torch

from falchion.core.tensor import Tensor as Strided
from falchion.core.tensor import dense_strides
from falchion.fusion.views import Shape
from falchion.torch.fake import Invocation
from falchion.torch.sites import CallSite


def scattered(x: torch.Tensor, views: Sequence[tuple[Strided, Shape]]) -> torch.Tensor:
    """The transpose of reading an array through these views. Any further leading axis of x is kept."""
    for view, base in views:
        rank = len(view.shape)
        lead = x.shape[: x.ndim - rank]
        if repeated := [at for at in range(-rank, 0) if x.shape[at] > 1 and not view.strides[at]]:
            x = x.sum(repeated, keepdim=True)
        shape, size = x.shape[len(lead) :], math.prod(base)
        steps = zip(shape, view.strides, dense_strides(shape), strict=True)
        if math.prod(shape) == size and all(n == 1 or own == dense for n, own, dense in steps):
            x = x.reshape((*lead, *base))
        else:
            whole = x.new_zeros((*lead, *base))
            whole.as_strided(x.shape, (*[size for _ in lead], *view.strides), view.offset).copy_(x)
            x = whole
    return x


def sums_by_index(x: torch.Tensor, index: torch.Tensor, size: int) -> torch.Tensor:
    """A table's gradient. On a GPU `index_put_` sorts, and so gives the same bits on every run."""
    at = index.flatten().long().clamp(0, size - 1)
    if not x.is_cuda:  # There it is `index_add_` that adds in order.
        return x.new_zeros(size).index_add_(0, at, x.flatten())
    return x.new_zeros(size).index_put_((at,), x.flatten(), accumulate=True)


@CallSite
def _column_sums(ones: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor) -> Invocation:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return Invocation("grouped_matmul", ones, x, offsets, out_dtype=dtype, precision=None)


def sums_by_group(x: torch.Tensor, view: Strided, offsets: torch.Tensor, is_per_group: bool) -> torch.Tensor:
    """Where groups split M, x still has every row. An array with a matrix for each group gets their axis."""
    if len(x) > 1 and not view.strides[0]:
        sums: torch.Tensor = _column_sums((x.new_ones(1, len(x)), x.flatten(1), offsets))[0]
        sums = sums.view(len(sums), 1, *x.shape[1:])
        return sums if is_per_group else sums.sum(0)
    if not is_per_group:
        return x
    # Kernels clamp each offset to the one before it.
    ends = offsets.to(x.device).cummax(0).values[:, None, None]
    has_ended = torch.arange(len(x), device=x.device)[:, None] >= ends
    has_begun = torch.cat([torch.ones_like(has_ended[:1]), has_ended[:-1]])
    return torch.where(has_begun & ~has_ended, x.flatten(1), 0).view(len(ends), *x.shape)
