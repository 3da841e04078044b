"""Arrays in which one stored element stands for a block of them: `fl.blocked` and `fl.packed`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, NoReturn

from falchion.core.errors import ArgumentError
from falchion.core.tensor import Tensor, ceil_div

# What half of a byte can hold. A graph's node `nibble` has the position.
NIBBLES = ("uint4", "int4", "e2m1")


class Encoding(NamedTuple):
    blocks: tuple[int, ...]  # A block's extent along each axis.
    nibbles: str | None = None  # One of NIBBLES, if a block is two different values in a byte.


@dataclass(unsafe_hash=True)
class Blocked(Tensor):
    """`shape` is the logical one, and the strides step from block to block."""

    blocks: tuple[int, ...] = ()
    nibbles: str | None = None

    @staticmethod
    def of(stored: Tensor, encoding: Encoding) -> "Blocked":
        shape = tuple(count * block for count, block in zip(stored.shape, encoding.blocks, strict=True))
        return Blocked(
            stored.slot, stored.dtype, shape, stored.strides, stored.slot_aligned, stored.offset, *encoding
        )

    @cached_property
    def stored(self) -> Tensor:
        shape = tuple(map(ceil_div, self.shape, self.blocks))
        return Tensor(self.slot, self.dtype, shape, self.strides, self.slot_aligned, self.offset)

    @property
    def span(self) -> tuple[int, int]:
        return self.stored.span

    @property
    def distinct_elements(self) -> int:
        return self.stored.distinct_elements

    def covering(self, shape: Sequence[int], name: str) -> "Blocked":
        """With the last block of each axis cut short where `shape` ends."""
        counts, extents = self.stored.shape, (1,) * len(self.shape) + tuple(shape)
        axes = list(zip(counts, self.blocks, extents[-len(counts) :], strict=True))
        expected = tuple(ceil_div(extent, block) if block > 1 else count for count, block, extent in axes)
        if counts != expected:
            raise ArgumentError(
                f"{name} has shape {counts}; expected {expected}, one value for each block of {self.blocks} "
                f"in {tuple(shape)}"
            )
        return replace(self, shape=tuple(extent if block > 1 else count for count, block, extent in axes))

    def permuted(self, order: Sequence[int]) -> "Blocked":
        shape, strides, blocks = (tuple(x[i] for i in order) for x in (self.shape, self.strides, self.blocks))
        return replace(self, shape=shape, strides=strides, blocks=blocks)

    def broadcast_to(self, shape: Sequence[int]) -> "Blocked":
        strides = Tensor(self.slot, self.dtype, self.shape, self.strides).broadcast_to(shape).strides
        blocks = (1,) * (len(shape) - len(self.shape)) + self.blocks
        return replace(self, shape=tuple(shape), strides=strides, blocks=blocks)

    def reshaped(self, shape: Sequence[int]) -> "Blocked":
        """Only axes of extent 1 can come and go."""
        old = [axis for axis, extent in enumerate(self.shape) if extent != 1]
        new = [axis for axis, extent in enumerate(shape) if extent != 1]
        if [self.shape[axis] for axis in old] != [shape[axis] for axis in new]:
            self.viewed((), ())
        strides, blocks = [0] * len(shape), [1] * len(shape)
        for source, axis in zip(old, new, strict=True):
            strides[axis], blocks[axis] = self.strides[source], self.blocks[source]
        return replace(self, shape=tuple(shape), strides=tuple(strides), blocks=tuple(blocks))

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> NoReturn:
        raise ArgumentError(
            f"an fl.blocked argument that covers {self.shape} would be reshaped, paired or cut into groups; "
            "expected it to be used on the axes that it was given for"
        )


def stored(tensor: Tensor) -> Tensor:
    return tensor.stored if isinstance(tensor, Blocked) else tensor


def blocks_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor.blocks if isinstance(tensor, Blocked) else (1,) * len(tensor.shape)


def any_blocked(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(tensor, Blocked) for tensor in tensors)
