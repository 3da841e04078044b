"""Turns keys into the groups of a grouped GEMM, on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from falchion.codegen.sorting import MAX_COUNT, MAX_KEYS
from falchion.ops.dispatch import run_operator
from falchion.ops.sorting import Sort
from falchion.torch.registry import Shortcut
from falchion.torch.sites import device_of, is_fake


def _sort(keys: Tensor, values: Tensor, count: int) -> Any:
    n, device = keys.numel(), device_of(keys)
    if is_fake(keys):
        tokens, places, ends = (keys.new_empty(size, dtype=torch.int32) for size in (n, keys.shape, count))
        return tokens, values.new_empty(n), places, ends
    keys = keys.to(torch.promote_types(keys.dtype, torch.int32))
    if device != "cpu" and 0 < count <= MAX_COUNT and 0 < n <= MAX_KEYS:
        arrays = [keys.contiguous(), values.resolve_neg().contiguous()]
        return run_operator(Sort(count), arrays, device)
    # PyTorch's radix sort takes a pass for each byte.
    dtype = torch.int16 if count < 2**15 else torch.int32
    buckets, order = keys.flatten().clamp(-1, count).remainder(count + 1).to(dtype).sort(stable=True)
    numbers = torch.arange(max(count, n), dtype=torch.int32, device=keys.device)
    ends = torch.searchsorted(buckets, numbers[:count].to(dtype), right=True, out_int32=True)
    places = numbers.new_empty(n).scatter_(0, order, numbers).view(keys.shape)
    return order.int() // keys.shape[1], values.flatten()[order], places, ends


_SORT = Shortcut(
    "sort_by_key(Tensor keys, Tensor values, SymInt count) -> (Tensor, Tensor, Tensor, Tensor)", _sort
)


class Sorted(NamedTuple):
    tokens: Tensor  # For each sorted key, the row that it came from,
    values: Tensor  # and its value.
    places: Tensor  # For each key, where it went.
    ends: Tensor  # Of each of the keys 0 to count - 1. Any others come last.


def sort_by_key(keys: Tensor, values: Tensor, count: int) -> Sorted:
    """A stable sort of a matrix of keys, which has a row for each token. Its indices are int32."""
    return Sorted(*_SORT(keys, values.detach(), count))
