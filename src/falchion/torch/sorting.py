"""Turns keys into the groups of a grouped GEMM, on the device."""

import torch
from torch import Tensor


def sort_by_key(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The stable order of the keys, and where each of 0 to `count - 1` ends in it. Any others come last."""
    # A radix sort takes a pass for each byte.
    dtype = torch.uint8 if count < 2**8 else torch.int16 if count < 2**15 else torch.int32
    keys = keys.to(torch.promote_types(keys.dtype, torch.int32))
    keys, order = keys.clamp(-1, count).remainder(count + 1).to(dtype).sort(stable=True)
    return order, torch.searchsorted(keys, torch.arange(count, dtype=dtype, device=keys.device), right=True)
