"""What a call computes, with nothing about how."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Literal, NamedTuple

from falchion.core.blocked import any_blocked
from falchion.core.convolution import Convolution, Filters, Patches
from falchion.core.dtypes import F32, F64, FP8, HALF, I32, INT8, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Graph
from falchion.core.prologue import Bound, Prologue
from falchion.core.tensor import Tensor, ceil_div

# The operand types that each value of `precision` applies to.
PRECISIONS = {"tf32": (F32,), "3xtf32": (F32,), "fast_fp8": FP8}
# Coordinates are 32-bit in kernels, and a tile may overhang the edge. Offsets are 64-bit.
MAX_EXTENT = 2**31 - 2**12


class Copy(NamedTuple):
    """Tensors of one shape. Elements are converted if the types differ."""

    source: Tensor
    destination: Tensor


class Groups(NamedTuple):
    """Batch number g of the product has only the range of one axis from `offsets[g - 1]` to `offsets[g]`.

    Where that is M, the groups share their outputs, in which rows past the last offset are zero.
    """

    offsets: Tensor
    axis: Literal["m", "k"]


class Member(NamedTuple):
    """One product of a list."""

    problem: "Problem"
    scalars: tuple[int, ...]  # The call's number for each scalar of its epilogue.


class Forms(NamedTuple):
    """How a kernel that several products share reads and writes their arrays."""

    mn_major: tuple[bool, bool]  # Of `a` and `b`, where the mainloop has the choice.
    ways: tuple[Enum, ...]  # Of the epilogue's ports.


@dataclass(frozen=True)
class Problem:
    """`outputs = epilogue(a @ b, inputs)`. Every tensor is broadcast to the same batch axes."""

    a: Tensor  # (*batch, m, k)
    b: Tensor  # (*batch, k, n)
    epilogue: Graph
    inputs: tuple[Tensor, ...]  # (*batch, m, n), or n / 2 for a halved node
    outputs: tuple[Tensor, ...]  # Likewise, one for each result; a reduced axis has extent 1.
    precision: str | None = None
    # An epilogue may reshape an array in a way that its strides cannot follow. It then uses a dense twin
    # in the first `scratch_bytes` of the workspace, filled before the product or emptied after it.
    copies_before: tuple[Copy, ...] = ()
    copies_after: tuple[Copy, ...] = ()
    scratch_bytes: int = 0
    # What is summed, if not `a @ b`. Those are then stand-ins, and (*batch, m, n) is the result's shape.
    convolution: Convolution | None = None
    # In the products that a convolution is rewritten as: what `a` and `b` stand in for, where they do.
    views: tuple[Patches | Filters | None, Patches | Filters | None] = (None, None)
    # What makes each operand, if it is not the user's array itself. They run after `copies_before`.
    prologues: tuple[Prologue | None, Prologue | None] = (None, None)
    bound: tuple[Bound, ...] = ()  # For edited headers, whether the graphs use them or not.
    groups: Groups | None = None
    # The products of a list. All else is then a stand-in: a batch of products like a typical one of them.
    members: tuple[Member, ...] = ()
    forms: Forms | None = None
    share: float = 1  # Of the GPU, where a launch runs several products side by side.

    def groups_split(self, axis: str) -> bool:
        return self.groups is not None and self.groups.axis == axis

    @cached_property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @cached_property
    def m(self) -> int:
        return self.a.shape[-2]

    @cached_property
    def n(self) -> int:
        return self.b.shape[-1]

    @cached_property
    def k(self) -> int:
        return self.a.shape[-1]

    @cached_property
    def accumulator(self) -> DType:
        return accumulator_type(self.a.dtype, self.b.dtype)

    @property
    def slots_read_apart(self) -> set[int]:
        """Those that are read otherwise than by the epilogue, element by element."""
        tensors = [self.a, self.b, *(x.value for x in self.bound if isinstance(x.value, Tensor))]
        tensors += [self.groups.offsets] if self.groups else []
        for prologue in filter(None, self.prologues):
            tensors += [prologue.source, *prologue.inputs]
        return {tensor.slot for tensor in tensors}

    @property
    def is_elementwise(self) -> bool:
        """Whether the epilogue would do the same on any other arrangement of its arrays' elements."""
        graph = self.epilogue
        return not (
            any(node.halved or node.op == "index" for node in graph.nodes)
            or any(result.reduction for result in graph.results)
            or any_blocked(self.inputs)
        )

    @cached_property
    def patches(self) -> tuple[Patches, ...]:
        return tuple(view for view in self.views if isinstance(view, Patches))

    def gaps(self, side: int) -> Patches | None:
        """The view of `a` or `b`, if the arrays leave out some of its rows or columns."""
        view = self.views[side]
        return view if isinstance(view, Patches) and view.has_gaps else None

    @cached_property
    def is_depthwise(self) -> bool:
        return any(patches.depthwise for patches in self.patches)

    @cached_property
    def taps(self) -> int:
        """How many equal runs K is made of."""
        return next((patches.taps for patches in self.patches if not (patches.pitch or patches.depthwise)), 1)

    def steps(self, depth: int) -> int:
        """Along K. No step crosses from one run into the next."""
        return self.taps * ceil_div(self.k // self.taps, depth)


def stand_in(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An operand that has a slot, a type and a shape, but is not read through its strides."""
    return Tensor(tensor.slot, tensor.dtype, shape, (0,) * len(shape))


def pass_of(prologue: Prologue) -> Problem:
    """The prologue as the epilogue of a product with K = 0."""
    *batch, m, n = prologue.result.shape
    nothing = Tensor(prologue.source.slot, F32, (), ())
    a, b = stand_in(nothing, (*batch, m, 0)), stand_in(nothing, (*batch, 0, n))
    inputs = (prologue.source, *prologue.inputs)
    groups = Groups(prologue.offsets, "m") if prologue.offsets else None
    return Problem(a, b, prologue.as_epilogue(), inputs, (prologue.result,), groups=groups)


def accumulator_type(a: DType, b: DType, names: tuple[str, ...] = ("a", "b")) -> DType:
    """The type that products of `a` and `b` are summed in. Refuses a pair that cannot be multiplied."""
    if a in INT8 and b in INT8:
        return I32
    if a is b is F64:
        return F64
    narrow = [dtype in FP8 + INT8 for dtype in (a, b)]
    if (a is b and a.is_float) or (a in FP8 and b in FP8) or (any(narrow) and (a in HALF or b in HALF)):
        return F32
    raise ArgumentTypeError(
        f"cannot multiply {names[0]} of type {a.numpy} by {names[1]} of type {b.numpy}; expected the same "
        "float type twice, two of int8 and uint8, two fp8 types, or an 8-bit type with float16 or bfloat16"
    )


def check_precision(precision: object, a: DType, b: DType) -> None:
    if precision is None:
        return
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ArgumentError(f"precision is {precision!r}; expected None or one of {list(PRECISIONS)}")
    if a not in PRECISIONS[precision] or b not in PRECISIONS[precision]:
        expected = " or ".join(dtype.numpy.name for dtype in PRECISIONS[precision])
        raise ArgumentError(
            f"precision={precision!r} is for {expected}, but a is {a.numpy} and b is {b.numpy}"
        )
