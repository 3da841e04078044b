"""Reverse-mode differentiation of an epilogue's graph, element by element. No size or array appears here."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from falchion.core.dtypes import BOOL, F32, F64, DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph, Node
from falchion.fusion.operations import OPERATIONS, Rule, constant_node


class NoDerivative(ArgumentError):
    def __init__(self, op: str) -> None:
        super().__init__(
            f"a gradient was asked for through fl.{op}, which has no derivative; expected other functions "
            "between that result and the tensors that require a gradient, or a torch.autograd.Function"
        )


def computed_in(dtype: DType) -> DType:
    return F64 if dtype is F64 else F32


class Adjoints:
    """A graph's nodes, and after them those of its derivatives. A value is a node's position."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def add(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def constant(self, number: float, dtype: DType) -> int:
        return self.add(constant_node(float(number), dtype))

    def cast(self, x: int, dtype: DType, halved: bool) -> int:
        return x if self.nodes[x].dtype is dtype else self.add(Node("cast", dtype, (x,), 0, halved))

    def apply(self, op: str, dtype: DType, halved: bool, *operands: int) -> int:
        """A row of `OPERATIONS` that computes in `dtype`."""
        if op == "multiply" and (one := self.constant(1, dtype)) in operands:
            return operands[operands[0] == one]
        row = OPERATIONS[op]
        result = BOOL if row.rule in (Rule.COMPARE, Rule.BITS) else dtype
        return self.add(Node(op, result, operands, 0, halved, is_function=row.is_function))

    def total(self, terms: Iterable[int], dtype: DType, halved: bool) -> int:
        return functools.reduce(functools.partial(self.apply, "add", dtype, halved), terms)

    def dependents(self, sources: Collection[int]) -> set[int]:
        found = set(sources)
        for position, node in enumerate(self.nodes):
            if not found.isdisjoint(node.args):
                found.add(position)
        return found

    def backward(self, seeds: Iterable[tuple[int, int]], targets: Collection[int]) -> dict[int, int]:
        """Given pairs of a value and its gradient, the gradient of each target that they reach."""
        needed, found = self.dependents(targets), {}
        # By value, and for what was picked from it also by parity.
        terms: dict[tuple[int, int | None], list[int]] = {}
        for value, gradient in seeds:
            terms.setdefault((value, None), []).append(gradient)
        for position in sorted(needed, reverse=True):
            node = self.nodes[position]
            dtype, own = computed_in(node.dtype), terms.get((position, None), [])
            if (position, 0) in terms or (position, 1) in terms:
                zero = [self.constant(0, dtype)]
                halves = [self.total(terms.get((position, parity), zero), dtype, True) for parity in (0, 1)]
                own.append(self.add(Node("interleave", dtype, tuple(halves))))
            if not own or not node.dtype.is_float:
                continue
            gradient = self.total(own, dtype, node.halved)
            if position in targets:
                found[position] = self._gated(node, gradient)
                continue
            for arg, term in zip(node.args, self._of_operands(position, gradient), strict=True):
                if term is not None:
                    terms.setdefault((arg, node.detail if node.op == "pick" else None), []).append(term)
        return found

    def _gated(self, node: Node, gradient: int) -> int:
        """An input with an operand is zero while that is."""
        if node.op != "input" or not node.args:
            return gradient
        dtype, is_read = computed_in(node.dtype), self.cast(node.args[0], BOOL, node.halved)
        return self.apply("where", dtype, node.halved, is_read, gradient, self.constant(0, dtype))

    def _of_operands(self, position: int, gradient: int) -> list[int | None]:
        node = self.nodes[position]
        if node.op in ("cast", "pick"):  # Rounding to a narrower float passes the gradient on, unrounded.
            return [self.cast(gradient, computed_in(self.nodes[node.args[0]].dtype), node.halved)]
        derivative = OPERATIONS[node.op].derivative if node.op in OPERATIONS else None
        if derivative is None:
            raise NoDerivative(node.op)
        f = Functions(self, node.dtype, node.halved)
        values = [Handle(f, x) for x in (gradient, position, *node.args)]
        return [None if x is None else x.position for x in derivative(f, *values)]


@dataclass
class Functions:
    """What a derivative is written with: each row of `OPERATIONS` as a method, in one type and width."""

    adjoints: Adjoints
    dtype: DType
    halved: bool

    def __getattr__(self, op: str) -> Callable[..., "Handle"]:
        def apply(*operands: Any) -> Handle:
            positions = [
                x.position if isinstance(x, Handle) else self.adjoints.constant(x, self.dtype)
                for x in operands
            ]
            return Handle(self, self.adjoints.apply(op, self.dtype, self.halved, *positions))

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
