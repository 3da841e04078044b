"""What choosing and generating a kernel must know of a GEMM, with its sizes left out.

GEMMs with equal traits have the same candidate kernels and the same source, so both are made only once.
"""

import math
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from falchion.core.blocked import Blocked, blocks_of, stored
from falchion.core.dtypes import DType
from falchion.core.gathered import Gathered
from falchion.core.graph import Graph, Result
from falchion.core.problem import MAX_EXTENT, Epilogue
from falchion.core.prologue import Prologue, arriving_type
from falchion.core.tensor import VECTOR_BYTES, WORKSPACE, Tensor
from falchion.lowering.axes import vector_length
from falchion.lowering.im2col import Filters, Patches, PixelColumns, PixelRows

MAX_TMA_STRIDE_BYTES = 2**40


def is_readable(tensor: Tensor) -> bool:
    """Whether a loader can take it where it lies."""
    if not tensor.has_aligned_rows:
        return False
    low, high = tensor.span
    return high - low < MAX_TMA_STRIDE_BYTES


def starts_rows_on_words(tensor: Tensor) -> bool:
    """Whether its rows are contiguous and start on 4 bytes."""
    starts = tensor.offset, *[stride * tensor.dtype.size for extent, stride in tensor.axes[:-1] if extent > 1]
    return tensor.slot_aligned and tensor.has_contiguous_rows and not any(start % 4 for start in starts)


class Rows(NamedTuple):
    """How an array lies in memory, if its last axis is taken for the rows."""

    are_contiguous: bool = False
    are_readable: bool = False
    alignment: int = 0  # Of the stride from one to the next: 128 bytes, 32, or 0 for less.

    @staticmethod
    def of(tensor: Tensor, stride: int) -> "Rows":
        pitch = stride * tensor.dtype.size
        alignment = 0 if pitch % 32 else 32 if pitch % 128 else 128
        return Rows(tensor.has_contiguous_rows, is_readable(tensor), alignment)


class PatchTraits(NamedTuple):
    channels: int
    taps: int
    has_groups: bool
    groups_are_far: bool  # Whether they are too far apart for a 32-bit offset.
    pitch: int | None  # These three are as in `Patches`.
    depthwise: bool
    has_gaps: bool
    corners: tuple[int, ...]  # Where each axis's first and last patches start, from the image's edges.
    stride: int  # The larger of the two axes'.
    reach: int  # Likewise, from the filter's first tap to its last.
    suits_halo: bool
    is_reversed: bool  # Whether the filter runs backwards, as in dgrad.

    @staticmethod
    def of(patches: Patches) -> "PatchTraits":
        image, (down, across) = patches.image, patches.windows
        upper = down.upper_corner(image.shape[1]), across.upper_corner(image.shape[2])
        return PatchTraits(
            patches.channels,
            patches.taps,
            image.shape[3] > 1,
            image.shape[3] * image.strides[3] > MAX_EXTENT,
            patches.pitch,
            patches.depthwise,
            patches.has_gaps,
            (down.lowest, across.lowest, *upper),
            max(down.stride, across.stride),
            max((window.taps - 1) * abs(window.dilation) for window in patches.windows),
            patches.suits_halo,
            down.dilation < 0,
        )


class ScaleBlock(NamedTuple):
    """What shares one of the scales that go on the accumulators."""

    rows: int  # Of M or N, or 0 if all do.
    depth: int  # The longest K step, up to 128, that never has two.

    @staticmethod
    def of(scales: Tensor) -> "ScaleBlock":
        pairs = zip(blocks_of(scales)[-2:], scales.shape[-2:], strict=True)
        rows, k = (0 if 1 < block >= extent else block for block, extent in pairs)
        return ScaleBlock(rows, math.gcd(k, 128))


class OperandTraits(NamedTuple):
    dtype: DType
    k_major: Rows  # For an image, its channels.
    mn_major: Rows = Rows()
    patches: PatchTraits | None = None
    is_filters: bool = False
    is_hardly_reused: bool = False  # As in `Operand`.
    gathers_k: bool | None = None  # If it is gathered, whether along K rather than along M or N.
    scale_block: ScaleBlock | None = None
    suits_words: bool = False  # Whether to load its unaligned rows in place, 4 bytes at a time.

    @staticmethod
    @lru_cache(maxsize=32)  # The weights are the same at every size.
    def of(source: Tensor | Patches | Filters, is_hardly_reused: bool = False) -> "OperandTraits":
        if isinstance(source, Patches):
            channels = Rows.of(source.image, source.image.strides[-3])
            return OperandTraits(source.image.dtype, channels, patches=PatchTraits.of(source))
        if isinstance(source, Gathered):
            return OperandTraits.of(source.stored)._replace(gathers_k=source.axis == -1)
        x = source.taps if isinstance(source, Filters) else source
        by_rows = Rows.of(x, x.strides[-2]) if x.has_contiguous_rows else Rows()
        has_columns = x.strides[-2] == 1 or x.shape[-2] == 1
        by_columns = Rows.of(x.transposed(), x.strides[-1]) if has_columns else Rows()
        return OperandTraits(x.dtype, by_rows, by_columns, None, x is not source, is_hardly_reused)

    @property
    def is_plain(self) -> bool:
        return not (self.patches or self.is_filters)


class TransformTraits(NamedTuple):
    """Of a prologue that the mainloop may run."""

    graph: Graph
    source: OperandTraits  # Of the weights as they are stored.
    nibbles: str | None
    arriving: DType
    result: DType
    # Each argument's type, and how many elements along K share each value of it: 0 if all of them do.
    inputs: tuple[tuple[DType, int], ...]

    @staticmethod
    def of(prologue: Prologue) -> "TransformTraits":
        def block(x: Tensor) -> int:
            return blocks_of(x)[-1] if x.strides[-1] and x.shape[-1] > blocks_of(x)[-1] else 0

        source = prologue.source
        return TransformTraits(
            prologue.graph,
            OperandTraits.of(stored(source)),
            prologue.nibbles,
            arriving_type(source),
            prologue.result.dtype,
            tuple((x.dtype, block(x)) for x in prologue.inputs),
        )

    def spans(self, depth: int) -> list[int]:
        """For each argument, how many elements of a K step share a value, or 0 if all of K does."""
        return [block and math.gcd(block, depth) for _, block in self.inputs]


class Access(Enum):
    """How the epilogue moves an array. docs/architecture.md describes each."""

    READ_PER_ROW = auto()
    READ_PER_COLUMN = auto()
    READ_STAGED = auto()
    READ_DIRECT = auto()
    WRITE_VECTORS = auto()
    WRITE_ELEMENTS = auto()
    WRITE_COLUMNS = auto()
    WRITE_DIRECT = auto()
    WRITE_REDUCED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python.


class ArrayTraits(NamedTuple):
    """Of an epilogue's input or output."""

    access: Access
    dtype: DType
    halved: bool
    has_pixel_rows: bool = False
    suits_tma: bool = True  # TMA stores pixel rows in im2col mode, which has no axis for a batch.
    pixel_run: int = 0  # If its columns are pixels, how many an aligned access can take. Otherwise 0.
    is_copied: bool = False  # Whether it is an output in the workspace, which a later kernel reads.


def array_traits(
    epilogue: Epilogue, gap_channels: int, has_even_rows: bool = True, has_even_columns: bool = True
) -> tuple[ArrayTraits, ...]:
    """One for each input node, then one for each result.

    `gap_channels` is 0 unless columns have gaps. With `has_even_rows`, chunks start on multiples of 16 rows,
    and with `has_even_columns` on multiples of their width.
    """

    def is_aligned(x: Tensor) -> bool:
        """Whether every chunk's rows start on a vector."""
        return has_even_columns and x.has_aligned_rows and not gap_channels * x.dtype.size % VECTOR_BYTES

    def pixel_run(x: Tensor) -> int:
        return vector_length(x.planes) if isinstance(x, PixelColumns) else 0

    graph, found = epilogue.graph, []
    for node in graph.nodes:
        if node.op == "input":
            x = epilogue.inputs[node.detail]
            access = _read_access(x, is_aligned(x))
            # An input that a scalar may switch off need not exist.
            suits_tma = (
                access is Access.READ_STAGED and type(x) is Tensor and is_readable(x) and not node.args
            )
            found.append(ArrayTraits(access, x.dtype, node.halved, False, suits_tma, pixel_run(x)))
    for x, result in zip(epilogue.outputs, graph.results, strict=True):
        dtype = graph.nodes[result.node].dtype if result.reduction else x.dtype
        access = _write_access(x, is_aligned(x), has_even_rows, result)
        traits = ArrayTraits(access, dtype, result.halved, is_copied=x.slot == WORKSPACE)
        if isinstance(x, PixelRows):
            traits = traits._replace(has_pixel_rows=True, suits_tma=x.shape[0] == 1 and is_readable(x.image))
        elif isinstance(x, PixelColumns):
            traits = traits._replace(suits_tma=False, pixel_run=pixel_run(x))
        found.append(traits)
    return tuple(found)


def _read_access(tensor: Tensor, is_aligned: bool) -> Access:
    if tensor.strides[-1] == 0:
        return Access.READ_PER_ROW
    if tensor.strides[-2] == 0:
        return Access.READ_PER_COLUMN
    return Access.READ_STAGED if is_aligned and not isinstance(tensor, Blocked) else Access.READ_DIRECT


def _write_access(tensor: Tensor, is_aligned: bool, has_even_rows: bool, result: Result) -> Access:
    if result.axes:
        return (
            Access.WRITE_REDUCED if result.reduction and {-1, -2} & set(result.axes) else Access.WRITE_DIRECT
        )
    if is_aligned and tensor.shape[-1] * tensor.dtype.size % VECTOR_BYTES == 0:
        return Access.WRITE_VECTORS
    if tensor.has_contiguous_rows and tensor.shape[-1] > 1:
        return Access.WRITE_ELEMENTS
    may_suit = (
        has_even_rows and type(tensor) is Tensor and tensor.shape[-2] * tensor.dtype.size % VECTOR_BYTES == 0
    )
    return Access.WRITE_COLUMNS if may_suit and tensor.transposed().has_aligned_rows else Access.WRITE_DIRECT


class ListLayout(NamedTuple):
    """How a kernel that all the GEMMs of a list share reads and writes their arrays."""

    mn_major: tuple[bool, bool]  # Of A and B, where the mainloop has the choice.
    accesses: tuple[Access, ...]


class Traits(NamedTuple):
    a: OperandTraits
    b: OperandTraits
    transform: TransformTraits | None
    epilogue: Graph
    arrays: tuple[ArrayTraits, ...]
    precision: str | None
    bound: tuple[str, ...]
    batch_rank: int
    grouped_axis: str | None  # "m", "n" or "k"
    listed: ListLayout | None
    sm_share: int | None  # As in `Gemm`.
    depth: int  # K, rounded down to a power of two, and at most 128.
    fixed_n: int  # N where a model fixes it, as a layer's channels or an expert's width. Otherwise 0.

    @property
    def operands(self) -> tuple[OperandTraits, OperandTraits]:
        return self.a, self.b

    @property
    def grouped_side(self) -> int | None:
        """The operand whose rows the groups divide among them, if they split M or N."""
        return {"m": 0, "n": 1}.get(self.grouped_axis or "")

    @property
    def patches(self) -> list[PatchTraits]:
        return [x.patches for x in self.operands if x.patches]

    @property
    def scale_depth(self) -> int:
        """The longest K step that block scales allow, or 0 if there are none."""
        return min((x.scale_block.depth for x in self.operands if x.scale_block), default=0)

    @property
    def has_gather(self) -> bool:
        return any(x.gathers_k is not None for x in self.operands)

    @property
    def is_depthwise(self) -> bool:
        return any(patches.depthwise for patches in self.patches)

    @property
    def reduces_over_pixels(self) -> bool:
        return any(patches.pitch for patches in self.patches)

    def gaps(self, side: int) -> PatchTraits | None:
        """A's or B's patches, if the epilogue's arrays leave out some of their rows or columns."""
        patches = self.operands[side].patches
        return patches if patches and patches.has_gaps else None
