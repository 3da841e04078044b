"""An epilogue as data. Unless its columns are folded it holds no size, so one kernel serves every shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from falchion.core.dtypes import F64, DType
from falchion.core.fold import Fold
from falchion.core.tensor import round_up


@dataclass(frozen=True)
class Node:
    """One value for each element of the GEMM's result. `op` is a row of `fusion.operations`, or one of:

    accum      the accumulator; its half number `detail`, if the graph's fold has halves
    input      `Problem.inputs[detail]`; given a scalar node in `args`, zero and unread while that is zero
    scalar     the call's scalar number `detail`
    constant   the number whose bits in `dtype` are `detail`
    cast       `args[0]`, rounded and saturated; if `detail`, the low bits of that integer
    index      the element's coordinate along axis `detail`, a negative number
    nibble     the low or, where `args[1]` is odd, the high half of the byte `args[0]`, as `NIBBLES[detail]`
    cuda       `code`, a C++ function of `args`
    take       element `args[0]`, clamped, of the vector whose name among the call's arguments is `code`
    indexed    `args[0]` with its position `args[1]`, for argmax and argmin
    reduce     the reducer `code` over the element's own run of columns in `args[0]`: a short reduction
    pick       the even (`detail` 0) or odd (1) columns of `args[0]`
    interleave `args[0]` in the even columns and `args[1]` in the odd; nothing picks from it again

    Scalars, constants and short reductions go with values of either width. Otherwise only those last two
    change the width. A `maximum` or `minimum` whose `detail` is 1 starts a reduction across two halves.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()  # Positions of earlier nodes.
    detail: int = 0
    halved: bool = False  # Whether there is one value for each pair of columns.
    code: str = ""
    is_function: bool = False  # Whether it takes many instructions rather than one or two.

    @property
    def scalar_name(self) -> str:
        """A scalar's member of `Params`. A kernel may read one float as both f32 and f64."""
        return f"scalar{self.detail}{'_f64' * (self.dtype is F64)}"


def ancestors(nodes: Sequence[Node], roots: Iterable[int], leaves: Sequence[str] = ()) -> list[int]:
    """The roots and all that they are computed from, in order. It stops at nodes whose op is in `leaves`."""
    found = set(roots)
    for position in reversed(range(len(nodes))):
        if position in found and nodes[position].op not in leaves:
            found.update(nodes[position].args)
    return sorted(found)


def table_member(name: str) -> str:
    """A table's member of `Params::bound`. Users cannot bind such a name, and theirs is no C++."""
    return f"Table{name.encode().hex()}"


@dataclass(frozen=True)
class Result:
    """A node to store. With `reduction`, a row of `REDUCERS`, it is first reduced in the node's type.

    With `axes` alone, it is the same all along its run of columns and is stored once.
    """

    node: int
    reduction: str | None = None
    axes: tuple[int, ...] = ()  # The reduced axes, as negative numbers.
    halved: bool = False


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    fold: Fold | None = None

    @staticmethod
    def identity(dtype: DType) -> "Graph":
        """Its one result is the accumulator."""
        return Graph((Node("accum", dtype),), (Result(0),))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A graph is part of several cache keys. Only integers go in, which hash alike in every process."""
        return hash(tuple((node.args, node.detail, len(node.op)) for node in self.nodes))

    @cached_property
    def has_reduction(self) -> bool:
        return any(result.reduction for result in self.results)

    @cached_property
    def has_short_reduction(self) -> bool:
        return any(node.op == "reduce" for node in self.nodes)

    @property
    def needs_whole_runs(self) -> bool:
        """Whether one warp must hold columns that are further apart than a chunk is wide."""
        return bool(self.fold and (self.fold.halves or self.has_short_reduction))

    @cached_property
    def pitch(self) -> int:
        """The room that a kernel gives each run of columns: its width, padded to suit tiles and chunks."""
        assert self.fold
        runs, width, halves = self.fold
        if self.has_short_reduction or halves == "inner":
            return max(16, 1 << (width - 1).bit_length())
        return max(16, round_up(width, 64 if runs == 1 else 16))

    @property
    def row_axis(self) -> int:
        """Before it is lowered."""
        return -3 if self.fold else -2

    @cached_property
    def tables(self) -> tuple[str, ...]:
        """The names of the arguments that it looks values up in."""
        return tuple(dict.fromkeys([node.code for node in self.nodes if node.op == "take"]))

    def with_axes_moved(self, moved: Mapping[int, int]) -> "Graph":
        """Renumbers the axes of its coordinates and reductions."""
        if not (self.has_reduction or any(node.op == "index" for node in self.nodes)):
            return self
        new = moved.get
        nodes = (replace(x, detail=new(x.detail, x.detail)) if x.op == "index" else x for x in self.nodes)
        results = (replace(x, axes=tuple(new(axis, axis) for axis in x.axes)) for x in self.results)
        return Graph(tuple(nodes), tuple(results), self.fold)
