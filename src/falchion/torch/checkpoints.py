"""Reads the tensors of a layer in a 4-bit GPTQ or AWQ checkpoint, as AutoGPTQ and AutoAWQ pack them."""

from typing import Any

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.tensor import ceil_div, round_up

# For each of 8 neighbours, its nibble in a word of AWQ's.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# Groups of a multiple of this keep a row of nibbles aligned.
_ALIGNED_GROUP = 32


def check_tensors(qweight: Any, qzeros: Any, scales: Any) -> None:
    for name, x in (("qweight", qweight), ("qzeros", qzeros), ("scales", scales)):
        kind = "floats" if name == "scales" else "int32"
        if not (
            isinstance(x, Tensor) and (x.is_floating_point() if kind == "floats" else x.dtype is torch.int32)
        ):
            raise ArgumentTypeError(f"{name} is {getattr(x, 'dtype', type(x))}; expected a tensor of {kind}")
        if x.ndim != 2 or not x.numel() or x.device != qweight.device:
            raise ArgumentError(
                f"{name} has shape {tuple(x.shape)} on {x.device}; expected a matrix on {qweight.device}"
            )
    if (groups := scales.shape[0], scales.shape[1]) != (qzeros.shape[0], 8 * qzeros.shape[1]):
        raise ArgumentError(
            f"qzeros has shape {tuple(qzeros.shape)}; expected {(groups, scales.shape[1] // 8)}, "
            f"4 bits for each of the scales, {tuple(scales.shape)}"
        )


def nibbles(words: Tensor) -> Tensor:
    """A uint8 for each nibble along the last axis, lowest first."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)


def awq_nibbles(words: Tensor) -> Tensor:
    return nibbles(words).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(-2)


def implied_group(inputs: int, groups: int) -> int:
    """Without `g_idx`, GPTQ's groups divide the inputs, or are a power of two and end in a short one."""
    length = ceil_div(inputs, groups)
    lengths, power = {length} if inputs % groups == 0 else set(), 1 << (length - 1).bit_length()
    if groups > 1 and ceil_div(inputs, power) == groups:
        lengths.add(power)
    if len(lengths) != 1:
        raise ArgumentError(
            f"the shapes do not tell how {inputs} inputs form {groups} groups; "
            f"expected a g_idx, such as torch.arange({inputs}) // group_size"
        )
    return lengths.pop()


def sorted_by_group(g_idx: Any, inputs: int, groups: int) -> tuple[Tensor | None, int]:
    """The inputs in the order of their groups, or None if they are already, and the length of a group.

    If groups differ in length, they are padded with the index `inputs`, which reads as zero.
    """
    if not isinstance(g_idx, Tensor) or g_idx.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(
            f"g_idx is {getattr(g_idx, 'dtype', type(g_idx))}; expected a tensor of integers"
        )
    if g_idx.shape != (inputs,) or not bool(((g_idx >= 0) & (g_idx < groups)).all()):
        raise ArgumentError(
            f"g_idx has shape {tuple(g_idx.shape)}; expected {(inputs,)}, with groups from 0 to {groups - 1}"
        )
    (owners, order), counts = g_idx.long().sort(stable=True), g_idx.bincount(minlength=groups)
    group, places = int(counts.max()), torch.arange(inputs, device=g_idx.device)
    if torch.equal(owners, places // group) and counts.all():
        return None if torch.equal(order, places) else order, group
    group = round_up(group, _ALIGNED_GROUP)
    padded = order.new_full((groups * group,), inputs)
    padded[owners * group + places - (counts.cumsum(0) - counts)[owners]] = order
    return padded, group
