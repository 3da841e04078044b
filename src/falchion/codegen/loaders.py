"""The parameters that a convolution's loaders have in every family."""

from falchion.codegen.params import Member, divisor, int32
from falchion.core.tensor import round_up
from falchion.lowering.gemm import Operand
from falchion.lowering.im2col import Filters, Patches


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
