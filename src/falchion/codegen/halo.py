"""The host's half of kernels/load/halo_tma.cuh, in which a wgrad's three taps across share their loads."""

from falchion.codegen.kernel import Kernel
from falchion.codegen.params import Member, TensorMap, divisor, int32
from falchion.core.tensor import Tensor
from falchion.lowering.gemm import Gemm
from falchion.lowering.im2col import BLOCK_SIDE, HALO_PITCH, HALO_TAPS


def halo_side(kernel: Kernel) -> int | None:
    """Which operand is x, if a Hopper kernel can use these loaders."""
    traits, tile = kernel.traits, kernel.tile
    if tile[2] != BLOCK_SIDE**2 or kernel.a.dtype.size != 2 or max(kernel.cluster) > 2:
        return None
    for x, dy in ((0, 1), (1, 0)):
        patches = traits.operands[x].patches
        if patches and patches.suits_halo and tile[x] == HALO_TAPS * HALO_PITCH:
            return x if kernel.operands[dy].mn_major else None
    return None


def block_members(gemm: Gemm, kernel: Kernel, side: int, tensor: Tensor, width: int) -> dict[str, Member]:
    """`tensor` is x, or dy as an image or a matrix of pixels by filters. A box has `width` channels."""
    is_x, sharers = side == halo_side(kernel), kernel.cluster[1 - side]
    patches = gemm.operands[side if is_x else 1 - side].patches
    assert patches
    (down, across), images = patches.windows, patches.image.shape[0]
    shape = patches.image.shape[:3] if is_x else (images, down.positions, across.positions)
    image = tensor.reshaped((*shape, tensor.shape[-1]))
    assert image
    columns = BLOCK_SIDE + (HALO_TAPS - 1) * is_x
    return {
        "map": TensorMap(image.permuted((0, 2, 1, 3)), (BLOCK_SIDE, width), depth=columns // sharers),
        "blocks": [
            divisor(x) for x in (images, down.positions // BLOCK_SIDE, across.positions // BLOCK_SIDE)
        ],
        "top": int32(down.first * is_x),
        "left": int32(across.first * is_x),
        "dilation": int32(down.dilation),
    }
