"""Turns keys into the groups of a grouped GEMM, on the device."""

from typing import Any

import torch
from torch import Tensor

from falchion.codegen.sorting import MAX_COUNT, MAX_KEYS
from falchion.ops.dispatch import dispatch
from falchion.ops.sorting import Sort
from falchion.torch.registry import Shortcut
from falchion.torch.sites import device_of, is_fake


def _sort(keys: Tensor, count: int) -> Any:
    """The keys' stable order, each one's place in it, and where each of 0 to `count - 1` ends, as int32.

    Any other keys come last.
    """
    if is_fake(keys):
        return tuple(keys.new_empty(size, dtype=torch.int32) for size in (keys.shape, keys.shape, (count,)))
    keys, device = keys.to(torch.promote_types(keys.dtype, torch.int32)), device_of(keys)
    if device != "cpu" and 0 < count <= MAX_COUNT and 0 < len(keys) <= MAX_KEYS:
        return dispatch(Sort(count), [keys], None, None, None, None, None, None, device, None)
    # PyTorch's radix sort takes a pass for each byte.
    dtype = torch.int16 if count < 2**15 else torch.int32
    keys, order = keys.clamp(-1, count).remainder(count + 1).to(dtype).sort(stable=True)
    numbers = torch.arange(max(count, len(keys)), dtype=torch.int32, device=keys.device)
    ends = torch.searchsorted(keys, numbers[:count].to(dtype), right=True, out_int32=True)
    return order.int(), numbers.new_empty(len(keys)).scatter_(0, order, numbers), ends


SORT = Shortcut("sort_by_key(Tensor keys, SymInt count) -> (Tensor, Tensor, Tensor)", _sort)


def sort_by_key(keys: Tensor, count: int) -> Any:
    """Without the places."""
    return SORT(keys, count)[::2]
