"""Reverse-mode differentiation of an epilogue's graph, element by element. No size or array appears here."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from falchion.core.dtypes import BOOL, F32, F64, I32, DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Node
from falchion.fusion.nodes import Functions, Handle, Nodes
from falchion.fusion.operations import OPERATIONS, REDUCERS


class NoDerivative(ArgumentError):
    def __init__(self, op: str) -> None:
        super().__init__(
            f"a gradient was asked for through fl.{op}, which has no derivative; expected other functions "
            "between that result and the tensors that require a gradient, or a backward pass of your own"
        )


def computed_in(dtype: DType) -> DType:
    return F64 if dtype is F64 else F32


class Adjoints(Nodes):
    """A graph's nodes, and after them those of its derivatives.

    A short reduction counts as a value of every element in its run, so its gradient is their sum.
    """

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
        # By value. Also by parity for what was picked from it, and by width for a short reduction.
        terms: dict[tuple[int, int | None], list[int]] = {}

        def send(value: int, gradient: int, halved: bool, parity: int | None = None) -> None:
            terms.setdefault((value, halved if self.nodes[value].op == "reduce" else parity), []).append(
                gradient
            )

        for value, gradient in seeds:
            send(value, gradient, self.nodes[gradient].halved)
        for position in sorted(needed, reverse=True):
            node = self.nodes[position]
            dtype, own = computed_in(node.dtype), terms.get((position, None), [])
            sides = {side: terms[position, side] for side in (0, 1) if (position, side) in terms}
            if node.op == "reduce":
                own = [
                    self._run_sum(self.total(x, dtype, bool(side)), bool(side)) for side, x in sides.items()
                ]
            elif sides:
                zero = [self.constant(0, dtype)]
                halves = [self.total(sides.get(parity, zero), dtype, True) for parity in (0, 1)]
                own.append(self.add(Node("interleave", dtype, tuple(halves))))
            if not own or not node.dtype.is_float:
                continue
            gradient = self.total(own, dtype, node.halved)
            if position in targets:
                found[position] = self._gated(node, gradient)
            elif node.op == "reduce":
                for arg, term in self.through(node.code, node.args[0], position, gradient, node.halved):
                    send(arg, term, node.halved)
            else:
                for arg, own_term in zip(node.args, self._of_operands(position, gradient), strict=True):
                    if own_term is not None:
                        send(arg, own_term, node.halved, node.detail if node.op == "pick" else None)
        return found

    def _run_sum(self, x: int, halved: bool) -> int:
        return self.add(Node("reduce", self.nodes[x].dtype, (x,), 0, halved, "sum"))

    def through(
        self, reducer: str, value: int, result: int, gradient: int, halved: bool, sum_of: Any = None
    ) -> list[tuple[int, int]]:
        """The values that a reduction takes, and their gradients. `sum_of` sums a node over the same axes."""
        node, derivative = self.nodes[value], REDUCERS[reducer].derivative
        if derivative is None:
            raise NoDerivative(reducer)
        f, is_of_halves = (
            Functions(self, node.dtype, halved),
            node.op in ("maximum", "minimum") and node.detail,
        )
        elements = [Handle(f, x) for x in (node.args if is_of_halves else [value])]

        def count(condition: Callable[[Handle], Handle]) -> Handle:
            ones = self.total([self.cast(condition(x).position, I32, halved) for x in elements], I32, halved)
            return Handle(f, self.cast((sum_of or self._run_sum)(ones, halved), node.dtype, halved))

        g, y = Handle(f, gradient), Handle(f, result)
        return [(x.position, derivative(f, g, y, x, count).position) for x in elements]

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
        if node.op == "indexed":
            return [None, None]
        derivative = OPERATIONS[node.op].derivative if node.op in OPERATIONS else None
        if derivative is None:
            raise NoDerivative(node.op)
        f = Functions(self, node.dtype, node.halved)
        values = [Handle(f, x) for x in (gradient, position, *node.args)]
        return [None if x is None else x.position for x in derivative(f, *values)]
