"""Views of a convolution's arrays as matrices, which move no data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from falchion.core.convolution import Window
from falchion.core.tensor import VECTOR_BYTES, Tensor
from falchion.lowering.axes import join_axis, vector_length

# A wgrad with this many taps across, this far apart in its columns, can load square blocks of pixels with a
# halo: see kernels/load/halo_tma.cuh.
HALO_TAPS, HALO_PITCH, BLOCK_SIDE = 3, 64, 8


class Patches(NamedTuple):
    """An image's im2col matrix, with a row for each position and a run of channels for each tap."""

    image: Tensor  # (images, height, width, groups, channels)
    windows: tuple[Window, Window]
    # Only in wgrad, where K runs over the positions: the columns from one tap to the next.
    pitch: int | None = None
    # Whether the channels are the GEMM's N. Each tap is then a single column of this matrix.
    depthwise: bool = False
    # Whether the epilogue must skip the columns that pad each tap's channels to the pitch.
    has_gaps: bool = False

    @property
    def positions(self) -> int:
        return self.image.shape[0] * self.windows[0].positions * self.windows[1].positions

    @property
    def taps(self) -> int:
        return self.windows[0].taps * self.windows[1].taps

    @property
    def channels(self) -> int:
        return self.image.shape[-1]

    @property
    def suits_halo(self) -> bool:
        across = self.windows[1]
        is_tiled = all(window.stride == 1 and window.positions % BLOCK_SIDE == 0 for window in self.windows)
        is_one_row = (across.taps, across.dilation, self.pitch) == (HALO_TAPS, 1, HALO_PITCH)
        return is_tiled and is_one_row and self.image.shape[3] == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether the patches are the image's own pixels."""
        return all(
            (window.positions, window.taps, window.first) == (extent, 1, 0) and 1 in (window.stride, extent)
            for window, extent in zip(self.windows, self.image.shape[1:3], strict=True)
        )


class Filters(NamedTuple):
    """A matrix for each tap, or in an NCHW wgrad for each image. K runs through them in turn."""

    taps: Tensor  # (groups, taps down, taps across, results, channels)


@dataclass(unsafe_hash=True)
class PixelRows(Tensor):
    """Matrices whose rows are pixels that are not evenly spaced.

    The row stride is the GCD of the pixels' strides, and is only good for checking alignment.
    """

    pixel_axes: tuple[tuple[int, int], ...] = ()  # The extent and stride of images, height and width.

    @staticmethod
    def of(tensor: Tensor) -> Tensor:
        """From (*batch, images, height, width, channels); a plain Tensor if the strides allow one."""
        pixels, stride = tensor.axes[-4:-1], tensor.strides[-1]
        shape = (*tensor.shape[:-4], math.prod(tensor.shape[-4:-1]), tensor.shape[-1])
        strides = (*tensor.strides[:-4], math.gcd(*(step for extent, step in pixels if extent > 1)), stride)
        return tensor.reshaped(shape) or PixelRows(
            tensor.slot, tensor.dtype, shape, strides, tensor.slot_aligned, tensor.offset, tuple(pixels)
        )

    @property
    def image(self) -> Tensor:
        """(*batch, images, height, width, channels)."""
        return self.with_axes([*self.axes[:-2], *self.pixel_axes, self.axes[-1]])

    @property
    def span(self) -> tuple[int, int]:
        return self.image.span

    def as_columns(self) -> "PixelColumns | None":
        """Its transpose, if the pixels within an image are evenly spaced."""
        joined = join_axis([self.image], len(self.shape) - 1)
        if not joined:
            return None
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        pixel_axes = tuple(joined[0].axes[-3:-1])
        return PixelColumns(self.slot, self.dtype, shape, strides, self.slot_aligned, self.offset, pixel_axes)


@dataclass(unsafe_hash=True)
class PixelColumns(Tensor):
    """Matrices whose columns run through the pixels of one image after another, as NCHW wants them."""

    pixel_axes: tuple[tuple[int, int], ...] = ()  # The extent and stride of images, and of their pixels.

    @property
    def planes(self) -> Tensor:
        """(*batch, channels, images, pixels)."""
        return self.with_axes([*self.axes[:-1], *self.pixel_axes])

    @property
    def span(self) -> tuple[int, int]:
        return self.planes.span

    @property
    def has_contiguous_rows(self) -> bool:
        return self.planes.has_contiguous_rows

    @property
    def has_aligned_rows(self) -> bool:
        """Whether rows divide into aligned vectors, none of which spans two images."""
        return vector_length(self.planes) * self.dtype.size == VECTOR_BYTES


def pointwise(image: Tensor) -> tuple[Window, Window]:
    """The windows whose patches are the image's own pixels."""
    return Window(image.shape[1], 1, 0), Window(image.shape[2], 1, 0)
