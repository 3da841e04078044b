"""What a convolution computes."""

import math
from typing import NamedTuple

from falchion.core.tensor import Tensor, ceil_div

# The axes of an NCHW shape in NHWC order, and the other way round.
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

OPERAND_NAMES = {"fprop": ("x", "w"), "dgrad": ("dy", "w"), "wgrad": ("dy", "x")}


class Window(NamedTuple):
    """Along one axis, position p and tap r meet the image's element `first + p * stride + r * dilation`."""

    positions: int
    taps: int
    first: int
    stride: int = 1
    dilation: int = 1  # Negative for a data gradient, whose filter runs backwards.

    @property
    def lowest(self) -> int:
        """The first element that position 0 meets."""
        return self.first + min(0, (self.taps - 1) * self.dilation)

    @property
    def end(self) -> int:
        """One past the last element that a forward window meets."""
        return self.first + (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def overlaps(self) -> bool:
        """Whether a patch extends past the start of the next."""
        return (self.taps - 1) * self.dilation >= self.stride

    def upper_corner(self, extent: int) -> int:
        """Where the last patch starts, counted from the image's last element."""
        return self.lowest + (self.positions - 1) * self.stride - (extent - 1)

    def reached(self, extent: int) -> list[int]:
        """The phases of an image that any tap reaches, in order. Phase p is its elements `p::stride`."""
        phases = {(self.first + tap * self.dilation) % self.stride for tap in range(self.taps)}
        return sorted(phase for phase in phases if phase < extent)

    def reversed(self, phase: int, extent: int) -> tuple["Window", int, int]:
        """dgrad's window on dy for one phase of the image, and the start and step of the taps that it has."""
        common = math.gcd(self.stride, self.dilation)
        spacing, distance = self.stride // common, phase - self.first
        reaching = (
            r for r in range(min(self.taps, spacing)) if (distance - r * self.dilation) % self.stride == 0
        )
        tap = next(reaching, self.taps)
        window = Window(
            positions=ceil_div(extent - phase, self.stride),
            taps=ceil_div(self.taps - tap, spacing),
            first=(distance - tap * self.dilation) // self.stride,
            dilation=-self.dilation // common,
        )
        return window, tap, spacing


class Convolution(NamedTuple):
    kind: str  # "fprop", "dgrad" or "wgrad"
    operands: tuple[Tensor, Tensor]  # (x, w), (dy, w) or (dy, x), with channels last.
    windows: tuple[Window, Window]  # Of the forward pass: down, then across.
    groups: int
    result: tuple[int, ...]  # Its shape, with channels last.
    channels_first: bool  # Whether the epilogue sees the result as NCHW.

    @property
    def names(self) -> tuple[str, str]:
        return OPERAND_NAMES[self.kind]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result[axis] for axis in CHANNELS_FIRST) if self.channels_first else self.result

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.result if self.kind == "wgrad" else self.operands[1].shape

    @property
    def k(self) -> int:
        filters, rows, columns, channels = self.filter_shape
        if self.kind == "wgrad":
            return math.prod(self.operands[0].shape[:3])
        return rows * columns * (channels if self.kind == "fprop" else filters // self.groups)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.filter_shape[::3] == (self.groups, 1)
