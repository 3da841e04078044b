"""Lowers a convolution to implicit GEMMs, whose operands may be im2col views. Groups are the batch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from falchion.core.blocked import any_blocked
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST, Convolution, Window
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph
from falchion.core.problem import MAX_EXTENT, Copy, Epilogue, Matmul, Problem
from falchion.core.target import Target
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace, ceil_div, round_up
from falchion.lowering.axes import join_axis
from falchion.lowering.direct import Direct, Stencil, axis_of, by_lines, only_stores, suits_direct, weights_of
from falchion.lowering.gemm import Gemm, Operand
from falchion.lowering.im2col import Filters, Patches, PixelRows, pointwise
from falchion.lowering.matmul import FoldRows, Helper, Lowered, PadRows, gemm_of, pass_of
from falchion.lowering.planes import batched_over_images, summed_over_images

# The most GEMMs that one launch runs.
SIDE_BY_SIDE = 16
# Up to this many phases, a strided dgrad takes a few more launches rather than stage its accumulators.
MAX_PHASES = 8 * SIDE_BY_SIDE
# A TMA box holds one tap, and is this many 16-bit channels wide. Wide boxes load fastest.
BOX_CHANNELS = (64, 32, 16)
# TF32 has boxes of one width only. Channels that fill under half of one are faster on sm80.
TF32_BOX_CHANNELS = 32
# A wider box may pad wgrad's N by up to this factor.
MAX_PADDING = 1.34
# In elements of K: a tile's least cost, which its epilogue sets, and its fixed overhead.
MIN_TILE_K, OVERHEAD_K = 128, 32


def lower_convolution(problem: Problem, conv: Convolution, target: Target) -> Lowered:
    lowering = _Lowering(problem, conv, target)
    if conv.k and math.prod(conv.result):
        gemms = {"fprop": lowering.fprop, "dgrad": lowering.dgrad, "wgrad": lowering.wgrad}[conv.kind](
            *conv.operands
        )
    else:
        gemms = [gemm_of(lowering.as_pass(problem.epilogue, conv.shape))]
    lowered = Lowered(problem, target, gemms, *lowering.parts(), lowering.recorded_as)
    if suits_direct(conv):
        lowered.alternative = _Lowering(problem, conv, target).direct()
    if conv.kind == "wgrad" and lowering.recorded_as and gemms[0].why_not_swapped:
        lowered.when_swapped = _Lowering(problem, conv, target).wgrad_without_tma()
    return lowered


class _Lowering:
    def __init__(self, problem: Problem, conv: Convolution, target: Target) -> None:
        self.workspace = Workspace(problem.scratch_bytes)
        self.before: list[Helper] = []
        self.after: list[Helper] = []
        self.notes: list[str] = []
        self.recorded_as: Gemm | None = None
        self._problem, self._conv, self._target = problem, conv, target
        self._names = conv.names
        self._batch = 1 if conv.is_depthwise else conv.groups

    def parts(self) -> tuple[int, list[Helper], list[Helper], list[str]]:
        return self.workspace.used, self.before, self.after, self.notes

    def direct(self) -> Lowered:
        """For the direct family, in the place of GEMMs."""
        conv, problem = self._conv, self._problem
        (down, top), (across, left) = (axis_of(window, conv.kind) for window in conv.windows)
        stencil = Stencil.of(conv, problem.precision, down, across)
        if conv.kind == "wgrad":
            (dy, x), epilogue = conv.operands, self._channels_last()
            if not only_stores(epilogue):
                epilogue = self._deferred(self.workspace.allocate(problem.accumulator, conv.result))
            direct = Direct(stencil, (top, left), dy.shape, {"x": x, "dy": dy}, None, epilogue.outputs[0])
        else:
            epilogue = by_lines(self._pixel_epilogue(whole=across.phases == 1), across.phases)
            batch, pixels = (*conv.result[:2], across.phases), ceil_div(conv.result[2], across.phases)
            gemm = replace(self._unreached(1, pixels, conv.result[3], epilogue), batch=batch)
            images = {conv.names[0]: conv.operands[0]}
            direct = Direct(stencil, (top, left), conv.result, images, weights_of(conv), gemm)
        return Lowered(problem, self._target, (), *self.parts(), direct=direct)

    def fprop(self, x: Tensor, w: Tensor) -> list[Gemm]:
        patches = self._patches(x)
        if patches.windows[1].taps < w.shape[2]:
            w = self._padded(w, "w", 0, w.shape[2], patches.channels // w.shape[2])
            w = w.with_axes([*w.axes[:2], (1, 0), (patches.channels, 1)])
        filters = w.split(0, self._conv.groups).permuted((0, 2, 3, 1, 4))
        return [self._in_place(self._over_taps(self._pixel_epilogue(whole=True), patches, filters))]

    def _in_place(self, gemm: Gemm) -> Gemm:
        """Tuning records describe one GEMM over all the pixels, even if each image has its own."""
        if batched := batched_over_images(gemm):
            self.recorded_as = gemm
        return batched or gemm

    def dgrad(self, dy: Tensor, w: Tensor) -> list[Gemm]:
        """Tuning records describe the longest phase, however the dgrad runs."""
        if math.prod(_phase_counts(self._conv.windows, self._conv.result)) == 1:
            gemms = self._patch_dgrad(dy, w) if self._suits_patch_dgrad() else self.dgrad_by_phase(dy, w)
            return [self._in_place(gemm) for gemm in gemms]
        scratch = _Lowering(self._problem, self._conv, self._target)
        (self.recorded_as,) = scratch.dgrad_by_phase(dy, w, only_longest=True)
        copies = [] if dy.has_contiguous_rows or self._joins_taps(w) else self._stage_outputs()
        gemms = self._patch_dgrad(dy, w) if self._suits_patch_dgrad() else self.dgrad_by_phase(dy, w)
        self.after += copies
        return gemms

    def _stage_outputs(self) -> list[Copy]:
        """Phases would each write a part of every sector of an NCHW output. They get an NHWC one instead."""
        epilogue, copies = self._channels_last(), []
        if not epilogue.is_elementwise or self._conv.is_depthwise:
            return []
        outputs = list(self._problem.epilogue.outputs)
        for i, output in enumerate(epilogue.outputs):
            if not output.has_contiguous_rows:
                staged = self.workspace.allocate(output.dtype, output.shape)
                outputs[i] = staged.permuted(CHANNELS_FIRST) if self._conv.channels_first else staged
                copies.append(Copy(staged, output))
                self.notes.append("a result is copied: a strided dgrad writes it channels-last")
        epilogue = self._problem.epilogue._replace(outputs=tuple(outputs))
        self._problem = self._problem._replace(epilogue=epilogue)
        return copies

    def _suits_patch_dgrad(self) -> bool:
        conv = self._conv
        if math.prod(conv.filter_shape[1:3]) == 1 or any(window.overlaps for window in conv.windows):
            return False
        phases = math.prod(_phase_counts(conv.windows, conv.result))
        if conv.is_depthwise or not self._can_store_patches():
            return phases > MAX_PHASES
        return phases > SIDE_BY_SIDE or self._is_tiled(conv.result)

    def _is_tiled(self, shape: Sequence[int]) -> bool:
        """Whether disjoint patches inside an NHWC image cover all of it."""
        return tuple(window.positions * window.taps for window in self._conv.windows) == shape[1:3]

    def _can_store_patches(self) -> bool:
        """Whether one GEMM can write whole patches straight to the outputs."""
        conv = self._conv
        pairs = zip(conv.windows, conv.result[1:3], strict=True)
        is_inside = all(not window.first and window.end <= extent for window, extent in pairs)
        return is_inside and (self._is_tiled(conv.result) or not _may_be_in_place(self._problem.epilogue))

    def _patch_dgrad(self, dy: Tensor, w: Tensor) -> list[Gemm]:
        """Patches that do not overlap make one GEMM, whose batch is the groups and the taps.

        A row of taps goes into N instead, if the strides of the epilogue's arrays allow it.
        """
        conv, groups = self._conv, self._conv.groups
        (down, across), (images, height, width, channels) = conv.windows, conv.result

        def patches(array: Tensor) -> Tensor:
            """(groups, taps down, images, positions down, positions across, taps across, channels)."""
            image, (_, row), (_, column), group, channel = array.split(3, groups).axes
            positions = (down.positions, down.stride * row), (across.positions, across.stride * column)
            taps = (down.taps, down.dilation * row), (across.taps, across.dilation * column)
            return array.with_axes([group, taps[0], image, *positions, taps[1], channel])

        is_narrow = self._joins_taps(w) and not join_axis(self._channels_last().arrays, 2)
        if self._can_store_patches() and not is_narrow:
            shape, epilogue = conv.result, self._pixel_epilogue(whole=False)
        else:  # The accumulators go to an image that includes the padding.
            top, left = -down.first, -across.first
            shape = (images, top + max(height, down.end), left + max(width, across.end), channels)
            padded = self.workspace.allocate(self._problem.accumulator, shape)
            cropped = padded.sliced(1, top, 1).sliced(2, left, 1).viewed(conv.result, padded.strides)
            epilogue = self._deferred(cropped)._replace(outputs=(padded,))
        if not self._is_tiled(shape):
            self._prefill(epilogue, shape)

        arrays, k = [patches(array) for array in epilogue.arrays], w.shape[0] // groups
        if joined := join_axis(arrays, 5):
            arrays = [array.split(5, 1) for array in joined]
        columns = 1 if joined else across.taps
        m, n = math.prod(dy.shape[:3]), across.taps // columns * w.shape[3]
        a = self._reshaped(dy, "dy", (1, 1, m, groups, k)).permuted((3, 0, 1, 2, 4))
        b = self._reshaped(w, "w", (groups, k, down.taps, columns, n)).permuted((0, 2, 3, 4, 1))
        matrices = [a.broadcast_to((*b.shape[:3], m, k)), b]
        matrices += [array.permuted((0, 1, 5, 2, 3, 4, 6)) for array in arrays]
        batch = [axis for axis in range(3) if b.shape[axis] > 1] or [0]
        matrices = [x.permuted([*batch, *range(3, len(x.shape))]) for x in matrices]

        def gemm(a: Tensor, b: Tensor, *arrays: Tensor) -> Gemm:
            operands, own = (Operand("dy", a), Operand("w", b)), epilogue.on([*map(PixelRows.of, arrays)])
            return Gemm(b.shape[:-2], m, n, k, *operands, own, self._problem.precision, self._problem.bound)

        extents = matrices[1].shape[:-2]
        suits_tma = self._target.has_wgmma and n * epilogue.outputs[0].dtype.size % VECTOR_BYTES == 0
        if not (suits_tma and 1 < math.prod(extents) <= SIDE_BY_SIDE):
            return [gemm(*matrices)]
        # TMA's im2col stores have no axis for a batch, so a small one runs as GEMMs side by side.
        indices = itertools.product(*map(range, extents))
        return self._sharing_sms([gemm(*(_picked(x, index) for x in matrices)) for index in indices])

    def _reshaped(self, tensor: Tensor, name: str, shape: Sequence[int]) -> Tensor:
        if view := tensor.reshaped(shape):
            return view
        dense = self.workspace.allocate(tensor.dtype, tensor.shape)
        self.before.append(Copy(tensor, dense))
        self.notes.append(f"{name} is copied: it is not dense and channels-last")
        return self._reshaped(dense, name, shape)

    def _prefill(self, epilogue: Epilogue, shape: tuple[int, ...]) -> None:
        """Runs the epilogue on zeros for all pixels. The GEMMs then overwrite those that a tap reaches."""
        self.before.append(pass_of(self.as_pass(epilogue, shape)))

    def dgrad_by_phase(self, dy: Tensor, w: Tensor, only_longest: bool = False) -> list[Gemm]:
        """A GEMM for each phase: the pixels whose coordinates agree modulo the stride, and so share taps."""
        conv = self._conv
        (down, across), shape = conv.windows, conv.result
        epilogue = None
        if self._joins_taps(w):  # The GEMMs compute each row of taps, and a later kernel folds them (col2im).
            w = self._padded(w, "w", 0, across.taps, shape[3])
            shape = (*shape[:2], across.positions, w.shape[2])
            rows, image = (
                self.workspace.allocate(self._problem.accumulator, x) for x in (shape, conv.result)
            )
            self.after.append(FoldRows(rows, image, across))
            epilogue = self._deferred(image)._replace(outputs=(rows,))
            w, across = w.with_axes([*w.axes[:2], (1, 0), w.axes[2]]), Window(across.positions, 1, 0)
        elif down.taps * across.taps > 1 and 1 not in w.strides[::3] and not conv.is_depthwise:
            w = self._filters_last(w)
        counts = _phase_counts((down, across), shape)
        epilogue = epilogue or self._pixel_epilogue(whole=counts == (1, 1))

        reached = [down.reached(shape[1]), across.reached(shape[2])]
        unreached = math.prod(counts) - math.prod(map(len, reached))
        phases = [found or [0] for found in reached]
        if only_longest:
            pairs = zip((down, across), phases, shape[1:3], strict=True)
            phases = [[max(found, key=lambda x: window.reversed(x, n)[0].taps)] for window, found, n in pairs]
        elif unreached <= SIDE_BY_SIDE or (_may_be_in_place(epilogue) and math.prod(counts) <= MAX_PHASES):
            phases = [list(range(count)) for count in counts]
        else:
            if _may_be_in_place(epilogue):
                epilogue = self._deferred(self.workspace.allocate(self._problem.accumulator, shape))
            self._prefill(epilogue, shape)

        image = dy.split(3, self._batch)
        filters = w.split(0, conv.groups).permuted((0, 2, 3, 4, 1))
        # One kernel serves all phases only if none is read as a plain matrix.
        may_be_plain = math.prod(map(len, reached)) == 1
        gemms = []
        for row, column in itertools.product(*phases):
            vertical, *tap_rows = down.reversed(row, shape[1])
            horizontal, *tap_columns = across.reversed(column, shape[2])
            arrays = [x.sliced(1, row, down.stride).sliced(2, column, across.stride) for x in epilogue.arrays]
            taps = filters.sliced(1, *tap_rows).sliced(2, *tap_columns)
            patches = Patches(image, (vertical, horizontal))
            gemms.append(self._over_taps(epilogue.on(arrays), patches, taps, may_be_plain))
        return self._sharing_sms(gemms)

    def _filters_last(self, w: Tensor) -> Tensor:
        """A K-major copy: from KCRS, one plain transposition. Each phase's own would read all of w."""
        filters, rows, columns, channels = w.shape
        pitch = round_up(filters, 128 // w.dtype.size)  # TMA is fastest on rows that start on a cache line.
        stored = self.workspace.allocate(w.dtype, (channels, rows, columns, pitch)).permuted((3, 1, 2, 0))
        copy = stored.viewed(w.shape, stored.strides)
        self.before.append(Copy(w, copy))
        self.notes.append("w is copied: neither its filters nor its channels are contiguous")
        return copy

    def _sharing_sms(self, gemms: list[Gemm]) -> list[Gemm]:
        """Sorts them by descending K. The GEMMs of one launch share the SMs in proportion to their work."""
        gemms.sort(key=lambda gemm: -gemm.k)
        for first in range(0, len(gemms), SIDE_BY_SIDE):
            launched = [gemm for gemm in gemms[first : first + SIDE_BY_SIDE] if gemm.k]
            work = [gemm.m * (max(gemm.k, MIN_TILE_K) + OVERHEAD_K) for gemm in launched]
            for gemm, own in zip(launched, work, strict=True):
                gemm.sm_share = max(1, int(own / sum(work) * self._target.sm_count))
        return gemms

    def wgrad(self, dy: Tensor, x: Tensor) -> list[Gemm]:
        patches, has_tma = self._patches(x), self._target.has_wgmma
        if self._conv.is_depthwise:
            return [self._depthwise_wgrad(dy, patches)]
        boxes: Sequence[int] = ()
        if has_tma and x.dtype.size <= 2 and self._problem.accumulator.is_float:
            boxes = BOX_CHANNELS
        elif has_tma and self._problem.precision == "tf32" and 2 * patches.channels >= TF32_BOX_CHANNELS:
            boxes = (TF32_BOX_CHANNELS,)
            if patches.channels % TF32_BOX_CHANNELS:  # Tuning records leave this padding out.
                self.recorded_as = _Lowering(self._problem, self._conv, self._target).dense_wgrad(dy, patches)
        return [summed_over_images(self.dense_wgrad(dy, patches, boxes))]

    def wgrad_without_tma(self) -> Lowered:
        """It defers the epilogue of unaligned taps, so the first release could swap it for any strides."""
        dy, x = self._conv.operands
        return Lowered(self._problem, self._target, [self.dense_wgrad(dy, self._patches(x))], *self.parts())

    def dense_wgrad(self, dy: Tensor, patches: Patches, boxes: Sequence[int] = ()) -> Gemm:
        """A tile may span taps, each of which starts on one of TMA's `boxes` or at least on a vector."""
        conv, by_tma = self._conv, bool(boxes)
        size = max(patches.image.dtype.size, 2)  # 8-bit operands are widened.
        granule = boxes[0] if by_tma else VECTOR_BYTES // size
        pitch = round_up(patches.channels, granule)
        if by_tma and patches.taps > 1:
            pitches = [round_up(patches.channels, box) for box in boxes]
            pitch = next(pitch for pitch in pitches if pitch <= MAX_PADDING * pitches[-1])
        m, n = conv.result[0] // conv.groups, (patches.taps - 1) * pitch + patches.channels
        shape = (conv.groups, m, patches.taps * patches.channels)
        has_gaps, is_padded = n > shape[2], math.prod(shape) != math.prod(conv.result)
        is_deferred = not self._problem.epilogue.is_elementwise or is_padded or (has_gaps and not by_tma)
        patches = patches._replace(pitch=pitch, has_gaps=has_gaps and not is_deferred)
        gradient = Patches(dy.split(3, conv.groups), pointwise(dy), round_up(m, granule))
        a, b = _image_operand("dy", gradient, m), _image_operand("x", patches, n)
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
        return self._gemm(conv.groups, m, n, patches.positions, a, b, epilogue)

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
        """Whether x's or w's channels are under 16 bytes, so that a row of the filter runs as one tap."""
        conv, across = self._conv, self._conv.windows[1]
        is_narrow = array.shape[-1] * array.dtype.size < VECTOR_BYTES
        return is_narrow and conv.groups == 1 and across.taps > 1 and across.dilation == 1

    def _patches(self, x: Tensor) -> Patches:
        """The im2col view of x. Where taps are joined, x is padded so that each row of taps is aligned."""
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
        self, epilogue: Epilogue, patches: Patches, filters: Tensor, may_be_plain: bool = True
    ) -> Gemm:
        """The GEMM whose rows are the pixels of the epilogue's arrays."""

        def matrix(array: Tensor) -> Tensor:
            grouped = array.split(3, min(self._batch, array.shape[3]))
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
        a = _image_operand(self._names[0], patches, k, may_be_plain)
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
        """The channels-last epilogue for GEMMs over pixels. Reductions fuse only if one GEMM is `whole`."""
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
        """An epilogue that only stores the accumulators. The user's runs on them in a later kernel."""
        read = accumulators.permuted(CHANNELS_FIRST) if self._conv.channels_first else accumulators
        epilogue = self._problem.epilogue.reading([read])
        self.after.append(pass_of(self.as_pass(epilogue, self._conv.shape)))
        self.notes.append(
            "the accumulators are copied: the epilogue runs as a second kernel, because it or its arrays do "
            "not follow the GEMM's axes"
        )
        return Epilogue(Graph.identity(accumulators.dtype), (), (accumulators,))

    def as_pass(self, epilogue: Epilogue, shape: tuple[int, ...]) -> Problem:
        matmul = Matmul.empty(shape, *(x.dtype for x in self._conv.operands))
        return Problem(matmul, epilogue, self._problem.precision, bound=self._problem.bound)


def _phase_counts(windows: Sequence[Window], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(min(window.stride, extent) for window, extent in zip(windows, shape[1:3], strict=True))


def _picked(tensor: Tensor, index: Sequence[int]) -> Tensor:
    """One entry of its leading axes, as a batch of one."""
    for axis, at in enumerate(index):
        tensor = tensor.sliced(axis, at, 1)
    return tensor.with_axes([(1, 0), *tensor.axes[len(index) :]])


def _may_be_in_place(epilogue: Epilogue) -> bool:
    """Whether an input may be an output's own memory, which each element may then overwrite only once."""
    return any(array.distinct_elements == array.elements for array in epilogue.inputs)


def _image_operand(name: str, patches: Patches, columns: int, may_be_plain: bool = True) -> Operand:
    """The image itself is the matrix, if every pixel is one patch and the strides allow it."""
    source: Tensor | Patches = patches
    image, shape = patches.image, (patches.image.shape[3], patches.positions, columns)
    if may_be_plain and patches.is_pointwise and (plain := image.permuted((3, 0, 1, 2, 4)).reshaped(shape)):
        source = plain.transposed() if patches.pitch else plain
    return Operand(name, source, is_hardly_reused=True)
