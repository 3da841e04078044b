"""Lowers a convolution to implicit GEMMs, whose operands may be im2col views. Groups are the batch."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from falchion.core.blocked import any_blocked
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST, Convolution, Window
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph, Node, Result
from falchion.core.problem import MAX_EXTENT, Epilogue, Matmul, Problem
from falchion.core.target import Target
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace, round_up
from falchion.lowering.gemm import Gemm, Operand
from falchion.lowering.im2col import Filters, Patches, PixelRows, pointwise
from falchion.lowering.matmul import FoldRows, Helper, Lowered, PadRows, gemm_of, pass_of

# How many of a convolution's GEMMs one launch runs at most.
SIDE_BY_SIDE = 16
# A TMA box holds one tap, and is this many 16-bit channels wide. Wide boxes load fastest,
BOX_CHANNELS = (64, 32, 16)
# which is worth multiplying up to this many times the columns.
MOST_PADDING = 1.34
# In units of K: the least time that a tile takes, for its epilogue, and its fixed overhead.
HIDDEN_K, TILE_K = 128, 32


def lower_convolution(problem: Problem, conv: Convolution, target: Target) -> Lowered:
    lowering = _Lowering(problem, conv, target)
    if conv.k and math.prod(conv.result):
        gemms = {"fprop": lowering.fprop, "dgrad": lowering.dgrad, "wgrad": lowering.wgrad}[conv.kind](
            *conv.operands
        )
    else:
        gemms = [gemm_of(lowering.as_pass(problem.epilogue))]
    used = lowering.workspace.used
    return Lowered(problem, target, gemms, used, lowering.before, lowering.after, lowering.notes)


class _Lowering:
    def __init__(self, problem: Problem, conv: Convolution, target: Target) -> None:
        self.workspace = Workspace(problem.scratch_bytes)
        self.before: list[Helper] = []
        self.after: list[Helper] = []
        self.notes: list[str] = []
        self._problem, self._conv, self._target = problem, conv, target
        self._names = conv.names
        self._batch = 1 if conv.is_depthwise else conv.groups

    def fprop(self, x: Tensor, w: Tensor) -> list[Gemm]:
        patches = self._patches(x)
        if patches.windows[1].taps < w.shape[2]:
            w = self._padded(w, "w", 0, w.shape[2], patches.channels // w.shape[2])
            w = w.with_axes([*w.axes[:2], (1, 0), (patches.channels, 1)])
        filters = w.split(0, self._conv.groups).permuted((0, 2, 3, 1, 4))
        return [self._over_taps(self._pixel_epilogue(whole=True), patches, filters, lambda array: array)]

    def dgrad(self, dy: Tensor, w: Tensor) -> list[Gemm]:
        """With few channels, it is the gradient of the runs that `_patches` reads, folded into pixels."""
        conv = self._conv
        (down, across), (images, height, width, channels) = conv.windows, conv.result
        if not self._joins_taps(w):
            whole = min(down.stride, height) == min(across.stride, width) == 1
            return self._classes(self._pixel_epilogue(whole), dy, w, conv.windows, (height, width))
        w = self._padded(w, "w", 0, across.taps, channels)
        accumulator, run = self._problem.accumulator, w.shape[2]
        rows = self.workspace.allocate(accumulator, (images, height, across.positions, run))
        image = self.workspace.allocate(accumulator, conv.result)
        self.after.append(FoldRows(rows, image, across))
        epilogue = self._deferred(image)._replace(outputs=(rows,))
        w = w.with_axes([*w.axes[:2], (1, 0), w.axes[2]])
        return self._classes(epilogue, dy, w, (down, Window(across.positions, 1, 0)), rows.shape[1:3])

    def _classes(
        self, epilogue: Epilogue, dy: Tensor, w: Tensor, windows: Sequence[Window], extents: Sequence[int]
    ) -> list[Gemm]:
        """Pixels whose coordinates agree modulo the stride are reached by the same taps."""
        image = dy.split(3, self._batch)
        filters = w.split(0, self._conv.groups).permuted((0, 2, 3, 4, 1))
        (down, across), (height, width) = windows, extents
        residues = itertools.product(range(min(down.stride, height)), range(min(across.stride, width)))
        classes = []
        for row, column in residues:
            vertical, *rows = down.reversed(row, height)
            horizontal, *columns = across.reversed(column, width)

            def pixels(array: Tensor, row: int = row, column: int = column) -> Tensor:
                return array.sliced(1, row, down.stride).sliced(2, column, across.stride)

            taps = filters.sliced(1, *rows).sliced(2, *columns)
            classes.append((Patches(image, (vertical, horizontal)), taps, pixels))
        # One kernel serves them all only if none is taken for a plain matrix.
        alone = sum(patches.taps > 0 for patches, _, _ in classes) == 1
        return self._sharing_sms([self._over_taps(epilogue, *parts, may_be_plain=alone) for parts in classes])

    def _sharing_sms(self, gemms: list[Gemm]) -> list[Gemm]:
        """The longest K first. Those that one launch runs divide the SMs by their work."""
        gemms.sort(key=lambda gemm: -gemm.k)
        for first in range(0, len(gemms), SIDE_BY_SIDE):
            launched = [gemm for gemm in gemms[first : first + SIDE_BY_SIDE] if gemm.k]
            work = [gemm.m * (max(gemm.k, HIDDEN_K) + TILE_K) for gemm in launched]
            for gemm, own in zip(launched, work, strict=True):
                gemm.sm_share = max(1, int(own / sum(work) * self._target.sm_count))
        return gemms

    def wgrad(self, dy: Tensor, x: Tensor) -> list[Gemm]:
        """A tile may span taps, each of which starts on a TMA box or at least on a vector."""
        conv, patches = self._conv, self._patches(x)
        if conv.is_depthwise:
            return [self._depthwise_wgrad(dy, patches)]
        size = max(x.dtype.size, 2)  # 8-bit operands are widened.
        by_tma = self._target.has_wgmma and size == 2 and self._problem.accumulator.is_float
        granule = BOX_CHANNELS[0] if by_tma else VECTOR_BYTES // size
        pitch = round_up(patches.channels, granule)
        if by_tma and patches.taps > 1:
            pitches = [round_up(patches.channels, box) for box in BOX_CHANNELS]
            pitch = next(pitch for pitch in pitches if pitch <= MOST_PADDING * pitches[-1])
        m, n = conv.result[0] // conv.groups, (patches.taps - 1) * pitch + patches.channels
        shape = (conv.groups, m, patches.taps * patches.channels)
        has_gaps, is_padded = n > shape[2], math.prod(shape) != math.prod(conv.result)
        is_deferred = not self._problem.epilogue.is_elementwise or is_padded or (has_gaps and not by_tma)
        patches = patches._replace(pitch=pitch, has_gaps=has_gaps and not is_deferred)
        gradient = Patches(dy.split(3, conv.groups), pointwise(dy), round_up(m, granule))
        a, b = Operand("dy", _matrix(gradient, m)), Operand("x", _matrix(patches, n))
        epilogue = self._channels_last()
        if is_deferred:
            columns = conv.result[2]
            has_joined_taps = patches.windows[1].taps < columns
            steps = (pitch, patches.channels // columns) if has_joined_taps else (columns * pitch, pitch)
            epilogue = self._deferred_filters((*shape[:2], n), steps, patches.taps * pitch)
        elif all(array.reshaped(shape) for array in epilogue.arrays):
            epilogue = epilogue.mapped(lambda array: array.reshaped(shape) or array)
        else:  # Only rows may be unevenly spaced, so the GEMM is transposed.
            epilogue, a, b, m, n = self._filters_as_columns(), b, a, n, m
        return [self._gemm(conv.groups, m, n, patches.positions, a, b, epilogue)]

    def _depthwise_wgrad(self, dy: Tensor, patches: Patches) -> Gemm:
        """Its rows are the taps, and its columns the filters."""
        filters, _, columns, _ = self._conv.result
        if self._problem.epilogue.is_elementwise:
            epilogue = self._filters_as_columns()
        else:
            epilogue = self._deferred_filters((1, filters, patches.taps), (columns, 1), patches.taps)
            epilogue = epilogue.mapped(Tensor.transposed)
        return self._depthwise(epilogue, patches._replace(pitch=1), dy, ("x", "dy"))

    def _filters_as_columns(self) -> Epilogue:
        """The epilogue for matrices whose rows run over R, S and C, as they otherwise do over pixels."""
        return self._channels_last().mapped(
            lambda array: PixelRows.of(array.split(0, self._batch).permuted((0, 2, 3, 4, 1)))
        )

    def _deferred_filters(
        self, shape: tuple[int, int, int], tap_strides: tuple[int, int], pitch: int
    ) -> Epilogue:
        """Defers the epilogue of matrices with a filter in each row. Taps may have gaps between."""
        stored = self.workspace.allocate(self._problem.accumulator, (*shape[:2], pitch))
        epilogue = self._deferred(stored.viewed(self._conv.result, (pitch, *tap_strides, 1)))
        return epilogue._replace(outputs=(stored.viewed(shape, stored.strides),))

    def _joins_taps(self, array: Tensor) -> bool:
        """Whether x's or w's channels cannot fill a vector, and a row of the filter can be one tap."""
        conv, across = self._conv, self._conv.windows[1]
        is_narrow = array.shape[-1] * array.dtype.size < VECTOR_BYTES
        return is_narrow and conv.groups == 1 and across.taps > 1 and across.dilation == 1

    def _patches(self, x: Tensor) -> Patches:
        """An image whose taps are joined is padded, so that each run of them starts on a vector."""
        (down, across), size = self._conv.windows, x.dtype.size
        if not self._joins_taps(x):
            # With one tap, a stride only picks pixels. The others are then neither copied nor counted.
            if down.taps == 1 and not down.first:
                x, down = x.sliced(1, 0, down.stride), down._replace(stride=1)
            if across.taps == 1 and not across.first:
                x, across = x.sliced(2, 0, across.stride), across._replace(stride=1)
            return Patches(x.split(3, self._batch), (down, across))
        channels = round_up(x.shape[-1], VECTOR_BYTES // math.gcd(VECTOR_BYTES, across.stride * size))
        width = (across.positions - 1) * across.stride + across.taps
        padded = self._padded(x, "x", -across.first, width, channels)
        runs = [(across.positions, across.stride * channels), (1, 0), (across.taps * channels, 1)]
        return Patches(padded.with_axes(padded.axes[:2] + runs), (down, Window(across.positions, 1, 0)))

    def _padded(self, tensor: Tensor, name: str, left: int, width: int, channels: int) -> Tensor:
        vector = VECTOR_BYTES // tensor.dtype.size
        padded = self.workspace.allocate(
            tensor.dtype, (*tensor.shape[:2], round_up(width * channels, vector))
        )
        if max(padded.elements // vector, padded.shape[-1]) > MAX_EXTENT:
            raise ArgumentError(
                f"an image is padded to {padded.shape}; expected at most {MAX_EXTENT} vectors"
            )
        self.before.append(PadRows(tensor, padded, left, channels))
        self.notes.append(
            f"{name} is copied: its {tensor.shape[-1]} channels are laid out as rows of {channels}"
        )
        return padded

    def _over_taps(
        self,
        epilogue: Epilogue,
        patches: Patches,
        filters: Tensor,
        pixels: Callable[[Tensor], Tensor],
        may_be_plain: bool = True,
    ) -> Gemm:
        """The GEMM whose rows are the `pixels` of the epilogue's arrays."""

        def matrix(array: Tensor) -> Tensor:
            grouped = pixels(array).split(3, min(self._batch, array.shape[3]))
            return PixelRows.of(grouped.permuted((3, 0, 1, 2, 4)))

        epilogue = epilogue.mapped(matrix)
        if self._conv.is_depthwise:
            factors = filters.with_axes([(1, 0), *filters.axes[1:3], filters.axes[0]])
            return self._depthwise(epilogue, patches, factors, self._names)
        (groups, *_, n, channels), m = filters.shape, patches.positions
        if not patches.taps:
            return self._unreached(groups, m, n, epilogue)
        k = patches.taps * channels
        plain = filters.reshaped((groups, n, k)) if patches.taps == 1 and may_be_plain else None
        a = Operand(self._names[0], _matrix(patches, k, may_be_plain))
        return self._gemm(groups, m, n, k, a, Operand("w", plain or Filters(filters)), epilogue)

    def _depthwise(self, epilogue: Epilogue, patches: Patches, factors: Tensor, names: Sequence[str]) -> Gemm:
        """`factors` is an NHWC image with a pixel for each element along K."""
        m, k = (patches.taps, patches.positions) if patches.pitch else (patches.positions, patches.taps)
        if not k:
            return self._unreached(1, m, patches.channels, epilogue)
        a = Operand(names[0], patches._replace(depthwise=True))
        b = Operand(names[1], Patches(factors.split(3, 1), pointwise(factors), 1, True))
        return self._gemm(1, m, patches.channels, k, a, b, epilogue)

    def _unreached(self, batch: int, m: int, n: int, epilogue: Epilogue) -> Gemm:
        """For pixels that no tap reaches, which have only the epilogue to run."""
        a, b = Matmul.empty((batch, m, n), *(x.dtype for x in self._conv.operands)).operands
        return self._gemm(batch, m, n, 0, Operand("dy", a), Operand("w", b.transposed()), epilogue)

    def _gemm(self, batch: int, m: int, n: int, k: int, a: Operand, b: Operand, epilogue: Epilogue) -> Gemm:
        return Gemm((batch,), m, n, k, a, b, epilogue, self._problem.precision, self._problem.bound)

    def _pixel_epilogue(self, whole: bool) -> Epilogue:
        """The epilogue, with channels last, for GEMMs over pixels: one of them if `whole`."""
        conv, graph = self._conv, self._problem.epilogue.graph
        order = CHANNELS_LAST if conv.channels_first else range(4)
        can_pair = not conv.channels_first and conv.result[3] // self._batch % 2 == 0
        fits = not any(node.op == "index" or (node.halved and not can_pair) for node in graph.nodes)
        fits &= not any_blocked(self._problem.epilogue.inputs)
        results = []
        for result in graph.results:
            if result.reduction:
                reduced = [axis - 4 in result.axes for axis in order]
                fits &= whole and all(reduced[axis] or conv.result[axis] == 1 for axis in range(3))
                result = replace(result, axes=(-3, -2, -1) if reduced[3] else (-2,))
            results.append(result)
        if fits:
            return self._channels_last()._replace(graph=Graph(graph.nodes, tuple(results)))
        return self._deferred(self.workspace.allocate(self._problem.accumulator, conv.result))

    def _channels_last(self) -> Epilogue:
        epilogue = self._problem.epilogue
        return epilogue.mapped(lambda x: x.permuted(CHANNELS_LAST)) if self._conv.channels_first else epilogue

    def _deferred(self, accumulators: Tensor) -> Epilogue:
        """An epilogue that only stores the accumulators. The user's follows as a pass, on its own axes."""
        graph, inputs, outputs = self._problem.epilogue
        nodes = (Node("input", x.dtype, detail=len(inputs)) if x.op == "accum" else x for x in graph.nodes)
        read = accumulators.permuted(CHANNELS_FIRST) if self._conv.channels_first else accumulators
        epilogue = Epilogue(Graph(tuple(nodes), graph.results), (*inputs, read), outputs)
        self.after.append(pass_of(self.as_pass(epilogue)))
        self.notes.append(
            "the accumulators are copied: the epilogue runs as a second kernel, because it or its arrays do "
            "not follow the GEMM's axes"
        )
        return Epilogue(Graph((Node("accum", accumulators.dtype),), (Result(0),)), (), (accumulators,))

    def as_pass(self, epilogue: Epilogue) -> Problem:
        matmul = Matmul.empty(self._conv.shape, *(x.dtype for x in self._conv.operands))
        return Problem(matmul, epilogue, self._problem.precision, bound=self._problem.bound)


def _matrix(patches: Patches, columns: int, may_be_plain: bool = True) -> Tensor | Patches:
    """The image itself as an operand, if every pixel is one patch and the strides allow it."""
    image = patches.image
    is_pointwise = may_be_plain and all(
        (window.positions, window.taps, window.first) == (extent, 1, 0) and 1 in (window.stride, extent)
        for window, extent in zip(patches.windows, image.shape[1:3], strict=True)
    )
    shape = (image.shape[3], patches.positions, columns)
    if is_pointwise and (plain := image.permuted((3, 0, 1, 2, 4)).reshaped(shape)):
        return plain.transposed() if patches.pitch else plain
    return patches
