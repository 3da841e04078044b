"""How every family reads an operand: in place or from a staging copy, and with what im2col parameters."""

from typing import NamedTuple

from falchion.codegen.params import Member, divisor, int32, strided
from falchion.core.dtypes import DType
from falchion.core.tensor import Tensor, round_up
from falchion.lowering.gemm import Operand
from falchion.lowering.im2col import Filters, Patches
from falchion.lowering.traits import OperandTraits, Rows


class Placement(NamedTuple):
    dtype: DType  # As the mainloop multiplies it.
    mn_major: bool  # Whether M or N is the contiguous axis, and not K.
    rows: Rows  # Of the user's array, along that axis.
    why_copied: str | None = None
    is_transposed: bool = False  # Whether the kernel makes its MN-major tiles K-major, in shared memory.
    is_gathered: bool = False  # Whether its loader picks the rows by an index.
    is_in_words: bool = False  # Whether its rows are unaligned, and its loader copies 4 bytes at a time.

    @property
    def needs_cp_async(self) -> bool:
        """Whether TMA cannot load it."""
        return self.is_gathered or self.is_in_words


def _why_widened(x: OperandTraits, dtype: DType) -> str | None:
    return None if x.dtype is dtype else f"it is {x.dtype} and is multiplied as {dtype}"


def why_channels_copied(channels: Rows) -> str | None:
    if not channels.are_contiguous:
        return "its channels are not its contiguous axis"
    if not channels.are_readable:
        return "its pixels' channels do not all start on a multiple of 16 bytes, in rising order"
    return None


def place_image(x: OperandTraits, dtype: DType) -> Placement:
    """Its channels must be contiguous, whether they lie along K or not."""
    assert x.patches
    why = why_channels_copied(x.k_major)
    if not why and x.patches.groups_are_far:
        why = "its groups of channels are too far apart"
    return Placement(dtype, bool(x.patches.pitch), x.k_major, _why_widened(x, dtype) or why)


def place_in_order(x: OperandTraits, dtype: DType, mn_major: bool) -> Placement:
    """For a kernel that can read it in one order only."""
    rows, other = (x.mn_major, x.k_major) if mn_major else (x.k_major, x.mn_major)
    why = None
    if not (mn_major or rows.are_contiguous or other.are_contiguous):
        why = "neither of its axes is contiguous"
    elif not rows.are_contiguous:
        why = f"this kernel needs {'M or N' if mn_major else 'K'} to be its contiguous axis"
    elif not rows.are_readable:
        why = "its rows do not all start on a multiple of 16 bytes, in rising order"
    return Placement(dtype, mn_major, rows, _why_widened(x, dtype) or why)


def place_matrix(x: OperandTraits, dtype: DType, may_be_mn_major: bool) -> Placement:
    if x.dtype is dtype and (x.k_major.are_readable or (may_be_mn_major and x.mn_major.are_readable)):
        return place_in_order(x, dtype, not x.k_major.are_readable)
    # A copy is fastest if it keeps the order that the operand has.
    is_mn_major = x.mn_major.are_contiguous and not x.k_major.are_contiguous
    return place_in_order(x, dtype, may_be_mn_major and is_mn_major)


def matrix_members(tensor: Tensor) -> dict[str, Member]:
    """For a cp.async loader."""
    return {**strided(tensor), "rows": int32(tensor.shape[-2]), "columns": int32(tensor.shape[-1])}


def patch_members(patches: Patches, depth: int) -> dict[str, Member]:
    down, across = patches.windows
    pitch = 1 if patches.depthwise else patches.pitch or round_up(patches.channels, depth)
    return {
        "positions": [divisor(x) for x in (patches.image.shape[0], down.positions, across.positions)],
        "taps": [divisor(x) for x in (down.taps, across.taps, pitch)],
        "windows": [
            {
                "lowest": int32(window.lowest),
                "stride": int32(window.stride),
                "dilation": int32(window.dilation),
                "first_tap": int32(window.first - window.lowest),
            }
            for window in patches.windows
        ],
    }


def filter_members(operand: Operand, depth: int) -> dict[str, Member]:
    """What filters have beyond a matrix's members. A plain matrix has none."""
    if not isinstance(operand.source, Filters):
        return {}
    _, down, across, _, channels = operand.tensor.shape
    return {"taps": [divisor(x) for x in (down, across, round_up(channels, depth))]}
