"""Decides whether a mainloop reads an operand where it lies, or from a copy."""

from typing import NamedTuple

from falchion.core.dtypes import DType
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor

MAX_TMA_STRIDE_BYTES = 2**40


class Operand(NamedTuple):
    tensor: Tensor  # (*batch, m or n, k), as the user has it
    dtype: DType  # As the mainloop reads it.
    mn_major: bool
    why_copied: str | None

    @property
    def stored(self) -> Tensor:
        """With the axis that the mainloop needs contiguous last."""
        return self.tensor.transposed() if self.mn_major else self.tensor


def is_readable(tensor: Tensor) -> bool:
    return tensor.has_aligned_rows and tensor.span[1] - tensor.span[0] < MAX_TMA_STRIDE_BYTES


def place_image(image: Tensor, dtype: DType, mn_major: bool) -> Operand:
    """Its channels must be contiguous, whether they lie along K or not."""
    why = None
    if image.dtype is not dtype:
        why = f"it is {image.dtype} and is multiplied as {dtype}"
    elif not image.has_contiguous_rows:
        why = "its channels are not its contiguous axis"
    elif not is_readable(image):
        why = "its pixels' channels do not all start on a multiple of 16 bytes, in rising order"
    elif image.shape[3] * image.strides[3] > MAX_EXTENT:
        why = "its groups of channels are too far apart"
    return Operand(image.transposed() if mn_major else image, dtype, mn_major, why)


def place_in_order(tensor: Tensor, dtype: DType, mn_major: bool) -> Operand:
    """For a kernel that can read it in one order only."""
    stored = tensor.transposed() if mn_major else tensor
    why = place_operand(stored, dtype, mn_major_allowed=False).why_copied
    if mn_major and tensor.dtype is dtype and not stored.has_contiguous_rows:
        why = "this kernel needs M or N to be its contiguous axis"
    return Operand(tensor, dtype, mn_major, why)


def place_operand(tensor: Tensor, dtype: DType, mn_major_allowed: bool) -> Operand:
    turned = tensor.transposed()
    if tensor.dtype is dtype and is_readable(tensor):
        return Operand(tensor, dtype, False, None)
    if tensor.dtype is dtype and mn_major_allowed and is_readable(turned):
        return Operand(tensor, dtype, True, None)

    # A copy is fastest if it keeps the order that the operand has.
    mn_major = mn_major_allowed and turned.has_contiguous_rows and not tensor.has_contiguous_rows
    if tensor.dtype is not dtype:
        why = f"it is {tensor.dtype} and is multiplied as {dtype}"
    elif mn_major or tensor.has_contiguous_rows:
        why = "its rows do not all start on a multiple of 16 bytes, in rising order"
    elif turned.has_contiguous_rows:
        why = "this kernel needs K to be its contiguous axis"
    else:
        why = "neither of its axes is contiguous"
    return Operand(tensor, dtype, mn_major, why)
