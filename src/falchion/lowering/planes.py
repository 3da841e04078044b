"""1x1 convolutions that read NCHW images where they lie, as a matrix of channels by pixels for each image."""

from dataclasses import replace

from falchion.core.graph import Graph, Result
from falchion.core.tensor import Tensor
from falchion.lowering.gemm import Gemm
from falchion.lowering.im2col import Filters, Patches, PixelRows
from falchion.lowering.traits import is_readable

# Smaller images fill too little of a tile, or of a K step, and are copied to NHWC instead.
MIN_PIXELS = 64


def _planes(patches: Patches | None) -> Tensor | None:
    """(groups, images, channels, pixels), if each patch is one pixel and a loader can read rows of them."""
    if not (patches and patches.is_pointwise) or patches.depthwise or patches.image.has_contiguous_rows:
        return None
    images, height, width, groups, channels = patches.image.shape
    planes = patches.image.permuted((3, 0, 4, 1, 2)).reshaped((groups, images, channels, height * width))
    # 8-bit operands are copied anyway, to be transposed or widened.
    is_worthwhile = height * width >= MIN_PIXELS and patches.image.dtype.size > 1
    return planes if planes and is_worthwhile and is_readable(planes) else None


def batched_over_images(gemm: Gemm) -> Gemm | None:
    """fprop's or dgrad's GEMM with the images as a second batch axis, if that spares the image's copy."""
    planes, w = _planes(gemm.a.patches), gemm.b.source
    if not (planes and isinstance(w, Tensor)):
        return None
    groups, images, _, pixels = planes.shape

    def split(array: Tensor) -> Tensor | None:
        rows = (images, pixels) if array.shape[1] > 1 else (1, 1)  # A reduction has one.
        unmerged = array.image if isinstance(array, PixelRows) else array
        return unmerged.reshaped((array.shape[0], *rows, array.shape[2]))

    def over_images_too(result: Result) -> Result:
        if not result.reduction:
            return result
        return replace(result, axes=(-4, -3, -2, -1) if -1 in result.axes else (-3, -2))

    arrays = [x for x in map(split, gemm.epilogue.arrays) if x]
    if len(arrays) < len(gemm.epilogue.arrays):
        return None
    graph = Graph(gemm.epilogue.graph.nodes, tuple(map(over_images_too, gemm.epilogue.graph.results)))
    return replace(
        gemm,
        batch=(groups, images),
        m=pixels,
        a=gemm.a._replace(source=planes.transposed()),
        b=gemm.b._replace(source=w.split(0, groups).broadcast_to((groups, images, *w.shape[1:]))),
        epilogue=gemm.epilogue.on(arrays)._replace(graph=graph),
    )


def summed_over_images(gemm: Gemm) -> Gemm:
    """wgrad's GEMM with K-major operands if both are NCHW. K runs through the images as it would taps."""
    a, b = (_planes(operand.patches) for operand in gemm.operands)
    if not (a and b):
        return gemm
    a_images, b_images = (Filters(planes.split(1, 1)) for planes in (a, b))
    return replace(gemm, a=gemm.a._replace(source=a_images), b=gemm.b._replace(source=b_images))
