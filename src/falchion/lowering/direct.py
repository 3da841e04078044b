"""A convolution with narrow groups as the direct kernels see it: no GEMM, but a filter slid over an image."""

import math
from dataclasses import replace
from typing import NamedTuple

from falchion.core.convolution import Convolution, Window
from falchion.core.dtypes import F32, HALF, DType
from falchion.core.graph import Graph
from falchion.core.problem import MAX_EXTENT, Epilogue
from falchion.core.tensor import VECTOR_BYTES, Tensor, ceil_div
from falchion.lowering.gemm import Gemm

# A group's channels. These divide a tensor core's 8 columns, or fill two.
GROUP_WIDTHS = (1, 2, 4, 8, 16)
# The filter is unrolled, and a tile's halo must stay small.
MAX_TAPS, MAX_STRIDE, MAX_REACH = 49, 2, 32


class Axis(NamedTuple):
    """Output o and tap r read `origin + (o * stride + skew + r * dilation) / phases`, if that divides."""

    taps: int
    stride: int
    dilation: int
    phases: int = 1
    skew: int = 0

    def inputs(self, outputs: int) -> int:
        """How many that many outputs span."""
        return ((outputs - 1) * self.stride + self.skew + (self.taps - 1) * self.dilation) // self.phases + 1


class Stencil(NamedTuple):
    """What a direct kernel is compiled for, beside its tile and its epilogue."""

    kind: str
    dtype: DType
    group: int
    is_tf32: bool  # Never for a depthwise layer, which exact FMAs run as fast.
    is_ragged: bool  # Whether a pixel's channels end within a vector.
    down: Axis
    across: Axis

    @staticmethod
    def of(conv: Convolution, precision: str | None, down: Axis, across: Axis) -> "Stencil":
        (channels, *_, group), dtype = conv.filter_shape, conv.operands[0].dtype
        is_ragged = channels * dtype.size % VECTOR_BYTES > 0
        return Stencil(conv.kind, dtype, group, precision == "tf32" and group > 1, is_ragged, down, across)


class Direct(NamedTuple):
    stencil: Stencil
    origin: tuple[int, int]
    shape: tuple[int, ...]  # Of the NHWC image that the tiles cover: the result, or wgrad's dy.
    images: dict[str, Tensor]  # By the user's names: the one that the filter slides over, then wgrad's dy.
    weights: Tensor | None  # (groups, outputs, inputs, taps down, taps across)
    # A GEMM with K = 0 that has the epilogue, with a matrix for each image, line and phase. In wgrad, the
    # KRSC array that takes the sums.
    result: Gemm | Tensor


def suits_direct(conv: Convolution) -> bool:
    (filters, rows, columns, group), (a, b) = conv.filter_shape, conv.operands
    if conv.groups == 1 or filters != conv.groups * group or group not in GROUP_WIDTHS:
        return False
    if a.dtype is not b.dtype or a.dtype not in (*HALF, F32) or not 0 < rows * columns <= MAX_TAPS:
        return False
    # Coordinates and the strides within an image are 32-bit, with room for padding and for a staging copy's.
    steps = [x.dtype.size * abs(step) for x in (a, b) for step in (*x.strides[1:3], math.prod(x.shape[2:]))]
    if max(*conv.result, *a.shape, *b.shape, *steps) > MAX_EXTENT // 8 or not (a.elements and b.elements):
        return False
    return all(
        window.stride <= MAX_STRIDE
        and -window.first <= MAX_EXTENT // 8
        and (window.taps - 1) * window.dilation <= MAX_REACH
        and (conv.kind != "dgrad" or window.stride == 1 or window.dilation == 1)
        for window in conv.windows
    )


def axis_of(window: Window, kind: str) -> tuple[Axis, int]:
    """Also its origin. dgrad slides the reversed filter over dy, with stride - 1 gaps between its pixels."""
    if kind != "dgrad":
        return Axis(window.taps, window.stride, window.dilation), window.first
    first = -window.first - (window.taps - 1) * window.dilation
    origin = ceil_div(first, window.stride)
    return Axis(window.taps, 1, window.dilation, window.stride, first - origin * window.stride), origin


def weights_of(conv: Convolution) -> Tensor:
    weights = conv.operands[1].split(0, conv.groups)
    if conv.kind == "fprop":
        return weights.permuted((0, 1, 4, 2, 3))
    group, filters, (rows, down), (columns, across), channels = weights.axes
    last = ((rows - 1) * down + (columns - 1) * across) * weights.dtype.size
    axes = [group, channels, filters, (rows, -down), (columns, -across)]
    return replace(weights, offset=weights.offset + last).with_axes(axes)


def by_lines(epilogue: Epilogue, phases: int) -> Epilogue:
    """From NHWC arrays to (images, lines, phases, pixels, channels). The last pixel may lack some phases."""

    def lines(array: Tensor) -> Tensor:
        image, line, (width, step), channel = array.axes
        return array.with_axes(
            [image, line, (phases, step), (ceil_div(width, phases), phases * step), channel]
        )

    # A fused reduction covers all the pixels.
    results = tuple(
        replace(result, axes=(-5, -4, -3, -2, -1)[: 4 + (-1 in result.axes)]) if result.reduction else result
        for result in epilogue.graph.results
    )
    return epilogue.mapped(lines)._replace(graph=Graph(epilogue.graph.nodes, results))


def only_stores(epilogue: Epilogue) -> bool:
    """Whether it just rounds the accumulators to its one output."""
    nodes, (result, *others) = epilogue.graph.nodes, epilogue.graph.results
    node = nodes[result.node]
    if node.op == "cast" and node.dtype is epilogue.outputs[0].dtype:
        node = nodes[node.args[0]]
    return node.op == "accum" and not (others or result.reduction)
