"""Writes nodes directly, where types and shapes are already settled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from falchion.core.dtypes import BOOL, I32, DType
from falchion.core.graph import Node
from falchion.fusion.operations import OPERATIONS, Rule, constant_node


class Nodes:
    """A graph that grows. A value is a node's position, and equal nodes share one."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def add(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def constant(self, number: float, dtype: DType) -> int:
        return self.add(constant_node(float(number) if dtype.is_float else int(number), dtype))

    def cast(self, x: int, dtype: DType, halved: bool) -> int:
        return x if self.nodes[x].dtype is dtype else self.add(Node("cast", dtype, (x,), 0, halved))

    def apply(self, op: str, dtype: DType, halved: bool, *operands: int) -> int:
        """A row of `OPERATIONS` that computes in `dtype`."""
        if op == "multiply" and (one := self.constant(1, dtype)) in operands:
            return operands[operands[0] == one]
        row = OPERATIONS[op]
        result = BOOL if row.rule in (Rule.COMPARE, Rule.BITS) else dtype
        return self.add(Node(op, result, operands, 0, halved, is_function=row.is_function))

    def is_first_column(self) -> int:
        """Of its run, if the columns are folded."""
        return self.apply("equal", I32, False, self.add(Node("index", I32, detail=-1)), self.constant(0, I32))


@dataclass
class Functions:
    """Each row of `OPERATIONS` as a method, in one type and width."""

    nodes: Nodes
    dtype: DType
    halved: bool

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Handle:
            positions = [
                x.position if isinstance(x, Handle) else self.nodes.constant(x, self.dtype) for x in operands
            ]
            return Handle(self, self.nodes.apply(op, self.dtype, self.halved, *positions))

        return apply


@dataclass(eq=False)
class Handle:
    """A node with Python's operators."""

    functions: Functions
    position: int


def _operator(op: str, order: int) -> Callable[..., Any]:
    return lambda self, *other: getattr(self.functions, op)(*(self, *other)[::order])


for _op, _row in OPERATIONS.items():
    if _row.operator:
        setattr(Handle, f"__{_row.operator}__", _operator(_op, 1))
    if hasattr(int, f"__r{_row.operator}__"):
        setattr(Handle, f"__r{_row.operator}__", _operator(_op, -1))
