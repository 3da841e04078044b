"""Rewrites a convolution as matrix products, whose operands may be im2col views. Groups are the batch."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from falchion.codegen.axes import simplified, with_arrays
from falchion.codegen.copies import fold_rows, pad_rows
from falchion.codegen.lists import SIDE_BY_SIDE
from falchion.codegen.prepass import flattened
from falchion.codegen.program import Launch
from falchion.core.blocked import any_blocked
from falchion.core.convolution import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    OPERAND_NAMES,
    Filters,
    Patches,
    PixelRows,
    Window,
    pointwise,
)
from falchion.core.graph import Graph, Node, Result
from falchion.core.problem import Problem, stand_in
from falchion.core.target import Target
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace, round_up

# A TMA box holds one tap, and is this many 16-bit channels wide. Wide ones load fastest,
BOX_CHANNELS = (64, 32, 16)
# which is worth multiplying up to this many times the columns.
MOST_PADDING = 1.34
# In units of K: what a tile takes at least, for its epilogue, and what it takes beyond its sums.
HIDDEN_K, TILE_K = 128, 32


def main_product(problem: Problem, target: Target) -> Problem:
    """The product that a config is chosen for, as its kernel sees it."""
    return Rewriting(problem, target).main if problem.convolution else simplified(problem)


class Rewriting:
    """First comes `padding`, then `products` in any order, `folding`, and the deferred `epilogues`.

    A product with K = 0 is only an epilogue.
    """

    def __init__(self, problem: Problem, target: Target) -> None:
        assert problem.convolution
        self.workspace = Workspace(problem.scratch_bytes)
        self.padding: list[Launch] = []
        self.folding: list[Launch] = []
        self.epilogues: list[Problem] = []
        self.notes: list[str] = []
        self.names = OPERAND_NAMES[problem.convolution.kind]  # Of the products' A and B.
        self._conv, self._target = problem.convolution, target
        self._problem = replace(
            problem, convolution=None, copies_before=(), copies_after=(), prologues=(None, None)
        )
        self._batch = 1 if self._conv.is_depthwise else self._conv.groups
        if not problem.k or not math.prod(self._conv.shape):
            self.products = [simplified(self._problem)]
        else:
            rewrite = {"fprop": self._fprop, "dgrad": self._dgrad, "wgrad": self._wgrad}[self._conv.kind]
            self.products = rewrite(*self._conv.operands)
        self.main = max(self.products, key=lambda product: product.k)

    def _fprop(self, x: Tensor, w: Tensor) -> list[Problem]:
        patches = self._patches(x, "x")
        if patches.windows[1].taps < w.shape[2]:
            w = self._padded(w, "w", 0, w.shape[2], patches.channels // w.shape[2])
            w = w.with_axes([*w.axes[:2], (1, 0), (patches.channels, 1)])
        filters = _split(w, 0, self._conv.groups).permuted((0, 2, 3, 1, 4))
        return [self._over_taps(self._pixel_epilogue(whole=True), patches, filters, lambda array: array)]

    def _dgrad(self, dy: Tensor, w: Tensor) -> list[Problem]:
        """With few channels, it is the gradient of the runs that `_patches` reads, folded into pixels."""
        conv = self._conv
        (down, across), (images, height, width, channels) = conv.windows, conv.shape
        if not self._joins_taps(w):
            whole = min(down.stride, height) == min(across.stride, width) == 1
            return self._classes(self._pixel_epilogue(whole), dy, w, conv.windows, (height, width))
        w = self._padded(w, "w", 0, across.taps, channels)
        accumulator, run = self._problem.accumulator, w.shape[2]
        rows = self.workspace.allocate(accumulator, (images, height, across.positions, run))
        sums = self.workspace.allocate(accumulator, conv.shape)
        self.folding.append(fold_rows(rows, sums, across))
        epilogue = replace(self._deferred(sums), outputs=(rows,))
        w = w.with_axes([*w.axes[:2], (1, 0), w.axes[2]])
        return self._classes(epilogue, dy, w, (down, Window(across.positions, 1, 0)), rows.shape[1:3])

    def _classes(
        self, epilogue: Problem, dy: Tensor, w: Tensor, windows: Sequence[Window], extents: Sequence[int]
    ) -> list[Problem]:
        """Pixels whose coordinates agree modulo the stride are reached by the same taps."""
        image = _split(dy, 3, self._batch)
        filters = _split(w, 0, self._conv.groups).permuted((0, 2, 3, 4, 1))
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
        return _with_shares([self._over_taps(epilogue, *parts, may_be_plain=alone) for parts in classes])

    def _wgrad(self, dy: Tensor, x: Tensor) -> list[Problem]:
        """A tile may span taps, each of which starts on a TMA box or at least on a vector."""
        conv, patches = self._conv, self._patches(x, "x")
        if conv.is_depthwise:
            return [self._depthwise_wgrad(dy, patches)]
        size = max(x.dtype.size, 2)  # 8-bit operands are widened.
        by_tma = self._target.capability == 90 and size == 2 and self._problem.accumulator.is_float
        granule = BOX_CHANNELS[0] if by_tma else VECTOR_BYTES // size
        pitch = round_up(patches.channels, granule)
        if by_tma and patches.taps > 1:
            pitches = [round_up(patches.channels, box) for box in BOX_CHANNELS]
            pitch = next(pitch for pitch in pitches if pitch <= MOST_PADDING * pitches[-1])
        m, n = conv.shape[0] // conv.groups, (patches.taps - 1) * pitch + patches.channels
        shape = (conv.groups, m, patches.taps * patches.channels)
        has_gaps, is_padded = n > shape[2], math.prod(shape) != math.prod(conv.shape)
        is_deferred = not self._problem.is_elementwise or is_padded or (has_gaps and not by_tma)
        patches = replace(patches, pitch=pitch, has_gaps=has_gaps and not is_deferred)
        gradient = Patches(_split(dy, 3, conv.groups), pointwise(dy), round_up(m, granule))
        (a, view_a), (b, view_b) = _matrix(gradient, m), _matrix(patches, n)
        epilogue = self._channels_last(self._problem)
        if is_deferred:
            columns = conv.shape[2]
            has_joined_taps = patches.windows[1].taps < columns
            steps = (pitch, patches.channels // columns) if has_joined_taps else (columns * pitch, pitch)
            epilogue = self._filter_sums((*shape[:2], n), steps, patches.taps * pitch)
        elif all(array.reshaped(shape) for array in epilogue.inputs + epilogue.outputs):
            epilogue = with_arrays(epilogue, lambda array: array.reshaped(shape) or array)
        else:  # Only rows may be unevenly spaced, so the product is transposed.
            epilogue, self.names = self._filters_as_columns(), (self.names[1], self.names[0])
            a, view_a, b, view_b = b, view_b, a, view_a
        return [replace(epilogue, a=a.transposed(), b=b, views=(view_a, view_b))]

    def _depthwise_wgrad(self, dy: Tensor, patches: Patches) -> Problem:
        """Its rows are the taps, and its columns the filters."""
        filters, _, columns, _ = self._conv.shape
        if self._problem.is_elementwise:
            epilogue = self._filters_as_columns()
        else:
            sums = self._filter_sums((1, filters, patches.taps), (columns, 1), patches.taps)
            epilogue = with_arrays(sums, Tensor.transposed)
        self.names = ("x", "dy")
        return _depthwise(epilogue, replace(patches, pitch=1), dy)

    def _filters_as_columns(self) -> Problem:
        """The epilogue for matrices whose rows run over R, S and C, as they otherwise do over pixels."""
        return with_arrays(
            self._channels_last(self._problem),
            lambda array: PixelRows.of(_split(array, 0, self._batch).permuted((0, 2, 3, 4, 1))),
        )

    def _filter_sums(self, shape: tuple[int, int, int], tap_strides: tuple[int, int], pitch: int) -> Problem:
        """Defers the epilogue of matrices with a filter in each row. Taps may have gaps between."""
        sums = self.workspace.allocate(self._problem.accumulator, (*shape[:2], pitch))
        epilogue = self._deferred(replace(sums, shape=self._conv.shape, strides=(pitch, *tap_strides, 1)))
        return replace(epilogue, outputs=(replace(sums, shape=shape),))

    def _joins_taps(self, array: Tensor) -> bool:
        """Whether x's or w's channels cannot fill a vector, and a row of the filter can be one tap."""
        conv, across = self._conv, self._conv.windows[1]
        is_narrow = array.shape[-1] * array.dtype.size < VECTOR_BYTES
        return is_narrow and conv.groups == 1 and across.taps > 1 and across.dilation == 1

    def _patches(self, x: Tensor, name: str) -> Patches:
        """An image whose taps are joined is padded, so that each run of them starts on a vector."""
        conv = self._conv
        (down, across), size = conv.windows, x.dtype.size
        if not self._joins_taps(x):
            # With one tap, a stride only picks pixels. The others are then neither copied nor counted.
            if down.taps == 1 and not down.first:
                x, down = x.sliced(1, 0, down.stride), down._replace(stride=1)
            if across.taps == 1 and not across.first:
                x, across = x.sliced(2, 0, across.stride), across._replace(stride=1)
            return Patches(_split(x, 3, self._batch), (down, across))
        channels = round_up(x.shape[-1], VECTOR_BYTES // math.gcd(VECTOR_BYTES, across.stride * size))
        width = (across.positions - 1) * across.stride + across.taps
        padded = self._padded(x, name, -across.first, width, channels)
        runs = [(across.positions, across.stride * channels), (1, 0), (across.taps * channels, 1)]
        return Patches(padded.with_axes(padded.axes[:2] + runs), (down, Window(across.positions, 1, 0)))

    def _padded(self, tensor: Tensor, name: str, left: int, width: int, channels: int) -> Tensor:
        twin, launch = pad_rows(tensor, left, width, channels, self.workspace)
        self.padding.append(launch)
        why = f"its {tensor.shape[-1]} channels are laid out as rows of {channels}"
        self.notes.append(f"{name} is copied: {why}")
        return twin

    def _over_taps(
        self,
        epilogue: Problem,
        patches: Patches,
        filters: Tensor,
        pixels: Callable[[Tensor], Tensor],
        may_be_plain: bool = True,
    ) -> Problem:
        """The product whose rows are the `pixels` of the epilogue's arrays."""

        def matrix(array: Tensor) -> Tensor:
            grouped = _split(pixels(array), 3, min(self._batch, array.shape[3]))
            return PixelRows.of(grouped.permuted((3, 0, 1, 2, 4)))

        epilogue = with_arrays(epilogue, matrix)
        if self._conv.is_depthwise:
            factors = filters.with_axes([(1, 0), *filters.axes[1:3], filters.axes[0]])
            return _depthwise(epilogue, patches, factors)
        groups, *_, n, channels = filters.shape
        k = patches.taps * channels
        a, view = _matrix(patches, k, may_be_plain)
        b = filters.reshaped((groups, n, k)) if patches.taps == 1 and may_be_plain else None
        views = view, None if b or not k else Filters(filters)
        return replace(epilogue, a=a, b=(b or stand_in(filters, (groups, n, k))).transposed(), views=views)

    def _pixel_epilogue(self, whole: bool) -> Problem:
        """The epilogue, with channels last, for products over pixels: one of them if `whole`."""
        conv, graph = self._conv, self._problem.epilogue
        order = CHANNELS_LAST if conv.channels_first else range(4)
        can_pair = not conv.channels_first and conv.shape[3] // self._batch % 2 == 0
        fits = not any(node.op == "index" or (node.halved and not can_pair) for node in graph.nodes)
        fits &= not any_blocked(self._problem.inputs)
        results = []
        for result in graph.results:
            reduced = [axis - 4 in result.axes for axis in order]
            if result.reduction:
                fits &= whole and all(reduced[axis] or conv.shape[axis] == 1 for axis in range(3))
                result = replace(result, axes=(-3, -2, -1) if reduced[3] else (-2,))
            results.append(result)
        if fits:
            return replace(self._channels_last(self._problem), epilogue=Graph(graph.nodes, tuple(results)))
        return self._deferred(self.workspace.allocate(self._problem.accumulator, conv.shape))

    def _channels_last(self, problem: Problem) -> Problem:
        order = CHANNELS_LAST if self._conv.channels_first else range(4)
        return with_arrays(problem, lambda array: array.permuted(order))

    def _deferred(self, sums: Tensor) -> Problem:
        """An epilogue that only stores `sums`. The user's follows in a pass of its own, on its own axes."""
        problem = self._problem
        nodes = [
            Node("input", node.dtype, detail=len(problem.inputs)) if node.op == "accum" else node
            for node in problem.epilogue.nodes
        ]
        only_epilogue = replace(
            problem,
            a=stand_in(problem.a, (*problem.batch, problem.m, 0)),
            b=stand_in(problem.b, (*problem.batch, 0, problem.n)),
            epilogue=Graph(tuple(nodes), problem.epilogue.results),
            inputs=(*problem.inputs, sums.permuted(CHANNELS_FIRST) if self._conv.channels_first else sums),
        )
        self.epilogues.append(flattened(only_epilogue))
        self.notes.append("the sums are copied: the epilogue or its arrays do not follow the product's axes")
        store = Graph((Node("accum", sums.dtype),), (Result(0),))
        return replace(problem, epilogue=store, inputs=(), outputs=(sums,))


def _split(tensor: Tensor, axis: int, groups: int) -> Tensor:
    extent, stride = tensor.axes[axis]
    split = [(groups, extent // groups * stride), (extent // groups, stride)]
    return tensor.with_axes([*tensor.axes[:axis], *split, *tensor.axes[axis + 1 :]])


def _matrix(patches: Patches, columns: int, may_be_plain: bool = True) -> tuple[Tensor, Patches | None]:
    """(groups, positions, columns): the image itself if every pixel is one patch, or else a stand-in."""
    image = patches.image
    shape = (image.shape[3], patches.positions, columns)
    is_pointwise = all(
        (window.positions, window.taps, window.first) == (extent, 1, 0) and 1 in (window.stride, extent)
        for window, extent in zip(patches.windows, image.shape[1:3], strict=True)
    )
    plain = image.permuted((3, 0, 1, 2, 4)).reshaped(shape) if is_pointwise and may_be_plain else None
    return (plain, None) if plain else (stand_in(image, shape), patches if columns else None)


def _with_shares(products: Sequence[Problem]) -> list[Problem]:
    """The longest sums first. Those that one launch runs divide the GPU by their work."""
    ordered = sorted(products, key=lambda product: -product.k)
    shared = []
    for first in range(0, len(ordered), SIDE_BY_SIDE):
        group = ordered[first : first + SIDE_BY_SIDE]
        work = [x.m * (max(x.k, HIDDEN_K) + TILE_K) if x.k else 0 for x in group]
        for product, own in zip(group, work, strict=True):
            shared.append(replace(product, share=own / sum(work)) if own else product)
    return shared


def _depthwise(epilogue: Problem, patches: Patches, factors: Tensor) -> Problem:
    """`factors` is an NHWC image with a pixel for each term of the sums."""
    m, k = (patches.taps, patches.positions) if patches.pitch else (patches.positions, patches.taps)
    views = replace(patches, depthwise=True), Patches(_split(factors, 3, 1), pointwise(factors), 1, True)
    a, b = stand_in(patches.image, (1, m, k)), stand_in(factors, (1, k, patches.channels))
    return replace(epilogue, a=a, b=b, views=views if k else (None, None))
