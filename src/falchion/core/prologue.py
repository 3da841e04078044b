"""What a user adds to a kernel besides its epilogue: transforms of the operands, and parameters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from falchion.core.blocked import NIBBLES, Blocked
from falchion.core.dtypes import DTYPES, E4M3, I8, I32, U8, DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph, Node, Result
from falchion.core.tensor import Tensor

_RESERVED = {dtype.name for dtype in DTYPES} | set(
    """alignas alignof and and_eq asm assert auto bitand bitor break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr offsetof operator or or_eq
    private protected public register reinterpret_cast requires return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq""".split()
)


def check_identifier(name: str, what: str) -> None:
    """Before a user's name goes into source text. Macros and types start with a capital or with `cuda`."""
    if not re.fullmatch(r"(?!cuda[A-Z]|.*__)([a-z][A-Za-z0-9_]{0,63}|[A-Z])", name) or name in _RESERVED:
        raise ArgumentError(
            f"{what} is named {name!r}, which C++ cannot use; expected ASCII letters, digits and single "
            "underscores after a small letter, and no keyword or type of C++"
        )


class Bound(NamedTuple):
    """A member of `Params::bound`: an array, or the type and position of one of the call's scalars."""

    name: str
    value: Tensor | tuple[DType, int]
    writable: bool


@dataclass(frozen=True)
class Prologue:
    """`result = graph(source, inputs)`, element by element. The node `accum` is the source's value.

    All the tensors have one shape, of two axes at least. `result` is in the workspace, and is the
    GEMM's operand, unless the mainloop computes the graph by itself.
    """

    source: Tensor
    graph: Graph
    inputs: tuple[Tensor, ...]
    result: Tensor
    offsets: Tensor | None = None  # If the first of three axes is a group, which has only its own rows.
    is_scaling: bool = False  # Whether it is `fl.scaled`'s `source * inputs[0]`, or no more than a widening.

    @property
    def nibbles(self) -> str | None:
        return self.source.nibbles if isinstance(self.source, Blocked) else None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Prologue":
        inputs = tuple(map(change, self.inputs))
        return replace(self, source=change(self.source), inputs=inputs, result=change(self.result))

    def permuted(self, order: Sequence[int]) -> "Prologue":
        moved = {old - len(order): new - len(order) for new, old in enumerate(order)}
        return replace(self.mapped(lambda x: x.permuted(order)), graph=self.graph.with_axes_moved(moved))

    def transposed(self) -> "Prologue":
        rank = len(self.source.shape)
        return self.permuted([*range(rank - 2), rank - 1, rank - 2])

    def as_epilogue(self) -> Graph:
        """The graph with the source as an input, number 0, and with the unpacking of its nibbles."""
        nodes = [Node("input", self.source.dtype)]
        if isinstance(self.source, Blocked):
            axis = self.source.blocks.index(2) - len(self.source.blocks)
            nibble = Node("nibble", arriving_type(self.source), (0, 1), NIBBLES.index(self.nibbles))
            nodes += [Node("index", I32, detail=axis), nibble]
        moved: list[int] = []
        value = len(nodes) - 1
        for node in self.graph.nodes:
            moved.append(value if node.op == "accum" else len(nodes))
            if node.op != "accum":
                args = tuple(moved[arg] for arg in node.args)
                nodes.append(replace(node, args=args, detail=node.detail + (node.op == "input")))
        return Graph(tuple(nodes), (Result(moved[self.graph.results[0].node]),))


def arriving_type(operand: Tensor) -> DType:
    """Integer nibbles are int8, so that taking a zero point away does not wrap. e4m3 holds every fp4."""
    if isinstance(operand, Blocked) and operand.nibbles == "e2m1":
        return E4M3
    return I8 if isinstance(operand, Blocked) and operand.dtype is U8 else operand.dtype
