"""A GEMM as a kernel sees it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from falchion.core.blocked import Blocked, blocks_of, stored
from falchion.core.dtypes import HALF, DType
from falchion.core.errors import ConfigError
from falchion.core.gathered import Gathered
from falchion.core.graph import Graph
from falchion.core.memo import cached_property
from falchion.core.problem import MAX_EXTENT, Epilogue, Groups
from falchion.core.prologue import Bound, Prologue
from falchion.core.tensor import Tensor
from falchion.lowering.im2col import Filters, Patches, PixelRows
from falchion.lowering.traits import (
    ListLayout,
    OperandTraits,
    ScaleBlock,
    Traits,
    TransformTraits,
    array_traits,
    is_readable,
    starts_rows_on_words,
)

# In the mainloop, each tile of columns transforms A again. Beyond this N, a pass is cheaper for a 16-bit A.
MAX_TRANSFORM_N = 256
# From here on, trimming even the widest tile to N would take off less than the 16 columns that it can.
MAX_TRIMMED_N = 4096
# With more rows than this in the average group, a thread for each group and vector is too few.
MAX_SUMMED_ROWS = 64
# Beside more rows than this, an unaligned operand is read often enough to pay for a staging copy.
MAX_WORD_READERS = 512


class Operand(NamedTuple):
    """A matrix of (*batch, M or N, K), so that A and B are alike."""

    name: str  # The user's, for `explain`.
    source: Tensor | Patches | Filters
    prologue: Prologue | None = None  # What makes `source`, if that is in the workspace.
    # Whether few tiles read each element, as with a convolution's images. A copy then costs the most.
    is_hardly_reused: bool = False
    scales: Blocked | None = None  # Of the same shape. They go on the accumulators, after each K step.

    @property
    def traits(self) -> OperandTraits:
        traits = OperandTraits.of(self.source, self.is_hardly_reused)
        return traits._replace(scale_block=ScaleBlock.of(self.scales)) if self.scales else traits

    @property
    def tensor(self) -> Tensor:
        """The array that is read: the matrix, the image or the filters."""
        return self.source if isinstance(self.source, Tensor) else self.source[0]

    @property
    def patches(self) -> Patches | None:
        return self.source if isinstance(self.source, Patches) else None


class Extents(NamedTuple):
    """All that a tile schedule needs of a GEMM."""

    batch: int  # How many matrices, or groups.
    m: int
    n: int
    k: int
    taps: int  # How many equal runs K is made of. No K step crosses from one into the next.
    grouped_axis: str | None


@dataclass
class Gemm:
    """`epilogue(a @ b.T)`, with at least one batch axis. With K = 0 it is an elementwise pass."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    epilogue: Epilogue
    precision: str | None = None
    bound: tuple[Bound, ...] = ()
    groups: Groups | None = None
    listed: ListLayout | None = None
    sm_share: int | None = None  # Its own SMs, where one launch runs several GEMMs side by side.

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return math.prod(self.batch), self.m, self.n, self.k

    @cached_property
    def extents(self) -> Extents:
        patches = self.a.patches or self.b.patches
        taps = patches.taps if patches and not (patches.pitch or patches.depthwise) else 1
        if isinstance(self.a.source, Filters):
            taps = math.prod(self.a.tensor.shape[1:3])
        return Extents(*self.sizes, taps, self.groups and self.groups.axis)

    @cached_property
    def traits(self) -> Traits:
        a, b, groups = self._operand_traits(self.a, self.n), self._operand_traits(self.b, self.m), self.groups
        gap_channels = b.patches.channels if b.patches and b.patches.has_gaps else 0
        is_uneven = (a.patches and a.patches.has_gaps) or (groups and groups.axis == "m")
        splits_n = bool(groups and groups.axis == "n")
        arrays = array_traits(self.epilogue, gap_channels, not is_uneven, not splits_n)
        if self.listed:
            pairs = zip(arrays, self.listed.accesses, strict=True)
            arrays = tuple(array._replace(access=access) for array, access in pairs)
        transform = self.transform
        return Traits(
            a,
            b,
            TransformTraits.of(transform) if transform else None,
            self.epilogue.graph,
            arrays,
            self.precision,
            tuple([bound.name for bound in self.bound]),
            len(self.batch),
            groups and groups.axis,
            self.listed,
            self.sm_share,
            1 << min(self.k, 128).bit_length() >> 1,
            self.n if self.n < MAX_TRIMMED_N and (groups or a.patches or b.patches) and not splits_n else 0,
        )

    def _operand_traits(self, operand: Operand, readers: int) -> OperandTraits:
        """Only the plain 16-bit kernel loads words. TMA also rounds TF32, and knows of groups and halves."""
        traits, x = operand.traits, operand.tensor
        if traits.k_major.are_readable or traits.mn_major.are_readable or readers > MAX_WORD_READERS:
            return traits
        is_plain = all(type(y.source) is Tensor and y.source.dtype in HALF for y in self.operands)
        if (
            not is_plain
            or self.groups
            or self.listed
            or self.sm_share
            or self.transform
            or self.epilogue.graph.fold
        ):
            return traits
        return traits._replace(
            suits_words=starts_rows_on_words(x if x.has_contiguous_rows else x.transposed())
        )

    @cached_property
    def transform(self) -> Prologue | None:
        """What a mainloop could do to A on its way from shared memory to the tensor cores.

        That is A's prologue if it can be, and otherwise the widening of an 8-bit A.
        """
        a, b, prologue = self.a.source, self.b.source, self.a.prologue
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or self.listed:
            return None
        if self.groups and self.groups.axis != "n":  # Only then is each A a whole matrix.
            return None
        dtype = a.dtype if a.dtype in HALF else b.dtype
        if dtype not in HALF or isinstance(a, Gathered) or not self.k:
            return None
        if a.dtype is not dtype:
            prologue = _widening(a, dtype)
        elif prologue and prologue.source.shape == a.shape[-2:] and not any(a.strides[:-2]):
            prologue = prologue.mapped(lambda tensor: tensor.broadcast_to(a.shape))
        elif not (prologue and prologue.result.axes == a.axes and not prologue.offsets):
            return None
        is_worthwhile = prologue.source.dtype.size == 1 or self.n <= MAX_TRANSFORM_N
        return prologue if is_worthwhile and _suits_mainloop(prologue) else None

    @property
    def sums_rows(self) -> bool:
        """Whether each group is only a weighted sum of a few gathered rows, which needs no tensor cores."""
        a, b, (graph, _, outputs) = self.a.source, self.b.source, self.epilogue
        if not (isinstance(b, Gathered) and b.axis == -1 and self.groups and self.groups.axis == "k"):
            return False
        groups, is_stored = self.batch[0], len(graph.nodes) == len(outputs) == 1 and not graph.has_reduction
        is_thin = self.m == 1 and self.k <= MAX_SUMMED_ROWS * groups and 0 < groups * self.n <= MAX_EXTENT
        return is_thin and is_stored and type(a) is Tensor and a.dtype is b.dtype and a.dtype.is_float

    @property
    def why_not_swapped(self) -> str | None:
        if any(node.halved for node in self.epilogue.graph.nodes):
            return "an epilogue that pairs neighbouring columns"
        if self.epilogue.graph.fold:
            return "an epilogue that splits its columns, or reduces runs of them"
        is_wgrad = self.a.patches and self.a.patches.pitch
        if any(isinstance(x, PixelRows) and (is_wgrad or not x.as_columns()) for x in self.epilogue.arrays):
            return "an epilogue on pixels that are not evenly spaced"
        return "a depthwise convolution" if self.a.patches and self.a.patches.depthwise else None

    def oriented(self, swap: bool | None) -> "Gemm":
        """Itself, or with `swap` the GEMM that computes its transpose."""
        return self._swapped if swap else self

    @cached_property
    def _swapped(self) -> "Gemm":
        if why := self.why_not_swapped:
            raise ConfigError(f"swap=True cannot run {why}")
        graph = self.epilogue.graph.with_axes_moved({-1: -2, -2: -1})
        epilogue = self.epilogue.mapped(_transposed)._replace(graph=graph)
        groups = self.groups._replace(axis="n") if self.groups and self.groups.axis == "m" else self.groups
        return replace(self, m=self.n, n=self.m, a=self.b, b=self.a, epilogue=epilogue, groups=groups)


def _transposed(array: Tensor) -> Tensor:
    return (isinstance(array, PixelRows) and array.as_columns()) or array.transposed()


def _widening(a: Tensor, dtype: DType) -> Prologue:
    return Prologue(a, Graph.identity(a.dtype), (), replace(a, dtype=dtype))


def _suits_mainloop(prologue: Prologue) -> bool:
    source = stored(prologue.source)
    return (
        source.dtype.size <= 2
        and (is_readable(source) or is_readable(source.transposed()))
        and blocks_of(prologue.source)[-2] == 1
        and not any(node.op == "index" or (node.op == "input" and node.args) for node in prologue.graph.nodes)
        and all(x.span[1] - x.span[0] < MAX_EXTENT for x in prologue.inputs)
    )
