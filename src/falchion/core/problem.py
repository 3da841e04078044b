"""What a call computes, with nothing about how."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from falchion.core.blocked import any_blocked
from falchion.core.convolution import Convolution
from falchion.core.dtypes import F32, F64, FP8, HALF, I32, INT8, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.gathered import Gathered
from falchion.core.graph import Graph, Node
from falchion.core.prologue import Bound, Prologue
from falchion.core.tensor import Tensor

# The operand types that each value of `precision` applies to.
PRECISIONS = {"tf32": (F32,), "3xtf32": (F32,), "fast_fp8": FP8}
# Coordinates are 32-bit in kernels, and a tile may overhang the edge. Offsets are 64-bit.
MAX_EXTENT = 2**31 - 2**12


class Groups(NamedTuple):
    """Group g has only the range of one axis from `offsets[g - 1]` to `offsets[g]`.

    Where that axis is M, the groups share their outputs, in which rows past the last offset are zero.
    """

    offsets: Tensor
    axis: Literal["m", "n", "k"]  # Only a swap makes it N.


class Matmul(NamedTuple):
    """`a @ b`. With `groups`, the one batch axis is the group."""

    a: Tensor  # (*batch, m, k)
    b: Tensor  # (*batch, k, n)
    groups: Groups | None = None

    @staticmethod
    def empty(shape: tuple[int, ...], a: DType = F32, b: DType = F32) -> "Matmul":
        """One with K = 0. Its epilogue runs by itself, as an elementwise pass over `shape`."""
        (*batch, m, n), strides = shape, (0,) * len(shape)
        return Matmul(Tensor(0, a, (*batch, m, 0), strides), Tensor(0, b, (*batch, 0, n), strides))

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.a, self.b

    @property
    def names(self) -> tuple[str, str]:
        return "a", "b"

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.a.shape[:-1], self.b.shape[-1]

    @property
    def k(self) -> int:
        return self.a.shape[-1]


# Each has `operands` and their `names`, the accumulator's `shape`, and `k`, the terms in each element.
Operation = Matmul | Convolution


class Epilogue(NamedTuple):
    """Its arrays have the accumulator's shape, with half the columns if halved, and 1 on a reduced axis.

    If the graph folds the columns, they have both of its axes. In a `Gemm`, the runs come before the rows.
    """

    graph: Graph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # One for each result.

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def depends_on_axes(self) -> bool:
        """Whether it has coordinates, blocks or reductions, which refer to the axes that the user gave."""
        if self.graph.fold:  # Its last two axes are the columns', which nothing merges.
            axes = [x.detail for x in self.graph.nodes if x.op == "index"]
            return min([0, *axes, *[at for x in self.graph.results for at in x.axes]]) < -2
        has_index = any(node.op == "index" for node in self.graph.nodes)
        return has_index or self.graph.has_reduction or any_blocked(self.inputs)

    @property
    def is_elementwise(self) -> bool:
        """Whether it would do the same on any other arrangement of its arrays' elements."""
        return not (self.depends_on_axes or self.graph.fold or any(node.halved for node in self.graph.nodes))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Epilogue":
        return Epilogue(self.graph, tuple(map(change, self.inputs)), tuple(map(change, self.outputs)))

    def on(self, arrays: list[Tensor]) -> "Epilogue":
        """With these in the place of `self.arrays`."""
        return Epilogue(self.graph, tuple(arrays[: len(self.inputs)]), tuple(arrays[len(self.inputs) :]))

    def reading(self, accumulators: Sequence[Tensor]) -> "Epilogue":
        """As a second kernel runs it, on stored accumulators: one array, or one for each half."""
        first, graph = len(self.inputs), self.graph
        nodes = [
            Node("input", x.dtype, detail=first + x.detail) if x.op == "accum" else x for x in graph.nodes
        ]
        return Epilogue(replace(graph, nodes=tuple(nodes)), (*self.inputs, *accumulators), self.outputs)


class Copy(NamedTuple):
    """Tensors of one shape. Elements are converted if the types differ."""

    source: Tensor
    destination: Tensor


class Problem(NamedTuple):
    operation: Operation
    epilogue: Epilogue
    precision: str | None = None
    # What makes each operand, if it is not the user's array itself. They run after `copies_before`.
    prologues: tuple[Prologue | None, Prologue | None] = (None, None)
    bound: tuple[Bound, ...] = ()  # For edited headers, whether the graphs use them or not.
    # An epilogue may reshape an array in a way that its strides cannot follow. It then uses a dense staging
    # copy in the first `scratch_bytes` of the workspace, filled before the GEMM or emptied after it.
    copies_before: tuple[Copy, ...] = ()
    copies_after: tuple[Copy, ...] = ()
    scratch_bytes: int = 0

    @staticmethod
    def of_prologue(prologue: Prologue) -> "Problem":
        """The pass that stores a prologue's result."""
        matmul = Matmul.empty(prologue.result.shape)
        if prologue.offsets:
            matmul = matmul._replace(groups=Groups(prologue.offsets, "m"))
        inputs = (prologue.source, *prologue.inputs)
        return Problem(matmul, Epilogue(prologue.as_epilogue(), inputs, (prologue.result,)))

    @property
    def accumulator(self) -> DType:
        a, b = self.operation.operands
        return accumulator_type(a.dtype, b.dtype)

    @property
    def groups(self) -> Groups | None:
        return self.operation.groups if isinstance(self.operation, Matmul) else None

    @property
    def slots_read_apart(self) -> set[int]:
        """Those that are read otherwise than by the epilogue, element by element."""
        tensors = [*self.operation.operands, *(x.value for x in self.bound if isinstance(x.value, Tensor))]
        tensors += [self.groups.offsets] if self.groups else []
        for prologue in filter(None, self.prologues):
            tensors += [prologue.source, *prologue.inputs]
        sources = *self.operation.operands, *(copy.source for copy in self.copies_before)
        tensors += [x.index for x in sources if isinstance(x, Gathered)]
        return {tensor.slot for tensor in tensors}


class ProblemList(NamedTuple):
    """Matmuls of any sizes, which one call runs together."""

    problems: tuple[Problem, ...]
    scalars: tuple[tuple[int, ...], ...]  # For each problem, the call's number for each of its scalars.


def problems_in(problem: Problem | ProblemList) -> tuple[Problem, ...]:
    return problem.problems if isinstance(problem, ProblemList) else (problem,)


def accumulator_type(a: DType, b: DType, names: tuple[str, ...] = ("a", "b")) -> DType:
    """Refuses a pair that cannot be multiplied."""
    if a in INT8 and b in INT8:
        return I32
    if a is b is F64:
        return F64
    is_mixed = (a in HALF and b in FP8 + INT8) or (b in HALF and a in FP8 + INT8)
    if (a is b and a.is_float) or (a in FP8 and b in FP8) or is_mixed:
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
