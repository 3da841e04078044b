"""The graph of the function being traced.

A term that depends on `accum` is *placed*: it knows its node, and the route from its shape back to the
GEMM's. Any other term waits until it meets a placed one. It then takes that route, which the arrays
under it follow with their strides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from falchion.core.dtypes import DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Node, Result
from falchion.core.tensor import Tensor
from falchion.fusion.conversions import keeps_low_bits
from falchion.fusion.operations import OPERATIONS, REDUCERS, constant_node
from falchion.fusion.parameters import Role
from falchion.fusion.shaping import ShapeRules
from falchion.fusion.views import Route, Shape, View, half, halved_route, prefixed

# An epilogue is unrolled for each of a thread's elements, so its size decides the time to compile.
MAX_NODES = 512
# Steps that repeat will share a node. This bounds the time that a function can run before it is refused.
MAX_STEPS = 8 * MAX_NODES


class Place(NamedTuple):
    result: Result
    route: Route


class Read(NamedTuple):
    """One use of an array argument."""

    tensor: Tensor
    route: Route


@dataclass(eq=False, slots=True)
class Term:
    """A value with its type and shape."""

    op: str  # As in `Node`, a reducer, or "view" for a change of shape that still waits.
    dtype: DType
    shape: Shape
    operands: tuple["Term", ...] = ()
    detail: Any = 0  # As in `Node`, or a constant's number, a Tensor, a View or a reduction's `astype`.
    place: Place | None = None
    indexed: bool = False  # Whether it waits and holds an `index`, whose extents are not yet known.
    stored: DType | None = None  # The type to store it in, where that is settled.
    code: str = ""


class Builder:
    is_for_gradient = False  # Whether to keep the rows of `TIE_VARIANTS`.

    def __init__(
        self, accumulator: DType, shape: Shape, gemm_shape: Shape, float_type: DType, shapes: ShapeRules
    ) -> None:
        self.gemm_shape, self.float_type, self.shapes, self.role = gemm_shape, float_type, shapes, shapes.role
        self.nodes: dict[Node, int] = {Node("accum", accumulator): 0}
        self.reads: dict[Read, int] = {}
        self._emitted: dict[tuple[Term, Route, bool], int] = {}
        self._route = prefixed(shape, View("reshape", gemm_shape), ())
        self.accum = Term("accum", accumulator, shape, place=Place(Result(0), self._route))

    def add(self, node: Node) -> int:
        position = self.nodes.setdefault(node, len(self.nodes))
        if position == MAX_NODES:
            raise too_long(self.role)
        return position

    def combine(self, op: str, dtype: DType, operands: Sequence[Term], code: str = "") -> Term:
        """An elementwise operation."""
        shape = self.shapes.broadcast(op, [operand.shape for operand in operands])
        term, routes = Term(op, dtype, shape, tuple(operands), code=code), set()
        for operand in operands:
            term.indexed |= operand.indexed
            if place := self.unreduced(operand).place:
                if not _same_but_for_leading_ones(operand.shape, shape):
                    raise self.shapes.mismatch(
                        f"{self.role.name} broadcasts to {shape} in {op}, which would repeat elements of "
                        f"{self.role.value}; expected shapes that broadcast to {operand.shape}"
                    )
                route = prefixed(shape, View("reshape", operand.shape), place.route)
                routes.add((route, place.result.halved))
        if len(routes) > 1:
            raise ArgumentError(
                f"{self.role.name} gives {op} two different arrangements of {self.role.value}; an element "
                "can meet only itself or, as x[..., 0::2] and x[..., 1::2], its neighbour"
            )
        return self._place(term, *routes.pop()) if routes else term

    def unreduced(self, term: Term) -> Term:
        if term.op in REDUCERS:
            raise ArgumentError(
                f"{self.role.name} computes with the result of fl.{term.op}, which is complete only when the "
                "kernel ends; return it, with at most an .astype, and do the arithmetic before it or after "
                "the call"
            )
        return term

    def placed(self, term: Term, what: str) -> Term:
        """The term itself if it depends on accum. Otherwise it is broadcast to accum, or to accum's pairs."""
        if term.place:
            return term
        full = self.accum.shape
        choices = [(full, self._route, False)]
        if (paired := halved_route(full, self._route)) is not None:
            choices.append((half(full), paired, True))
        for target, route, halved in choices:
            shape = (1,) * (len(term.shape) - len(target)) + target
            if all(own in (1, extent) for own, extent in zip(term.shape[::-1], shape[::-1], strict=False)):
                view = Term("view", term.dtype, shape, (term,), View("broadcast", shape), stored=term.stored)
                return self._place(view, prefixed(shape, View("reshape", target), route), halved)
        raise self.shapes.mismatch(
            f"{what} has shape {term.shape}; expected one that broadcasts to {self.role.value}'s {full}"
        )

    def _place(self, term: Term, route: Route, halved: bool) -> Term:
        """Completes a new term."""
        if term.indexed:
            own = half(self.accum.shape) if halved else self.accum.shape
            if not _same_but_for_leading_ones(own, term.shape) or any(v.kind == "permute" for v in route):
                raise ArgumentError(
                    f"fl.index counts along {self.role.value}'s axes; use it before reshape or permute"
                )
        term.place, term.indexed = Place(Result(self._emit(term, route, halved), halved=halved), route), False
        return term

    def _emit(self, term: Term, route: Route, halved: bool) -> int:
        if term.place:
            return term.place.result.node
        if term.op == "constant":
            return self.add(constant_node(term.detail, term.dtype))
        if term.op == "scalar":
            return self.add(Node("scalar", term.dtype, detail=term.detail))
        key = term, route, halved
        if key in self._emitted:
            return self._emitted[key]
        if term.op == "view":
            source, view = term.operands[0], term.detail
            pairs = half(self.gemm_shape)
            direct = halved and route == (View("broadcast", pairs),) and term.shape[-1:] == pairs[-1:]
            if view.kind == "pick" and direct:
                # One contiguous read then serves the even and the odd columns.
                whole = self._emit(source, (View("broadcast", self.gemm_shape),), False)
                position = self.add(Node("pick", term.dtype, (whole,), view.detail[0], True))
            else:
                position = self._emit(source, prefixed(source.shape, view, route), halved)
        else:
            onward, args, detail = prefixed(term.shape, View("broadcast", term.shape), route), [], term.detail
            for operand in term.operands:
                args.append(self._emit(operand, onward, halved))
            if term.op == "input":
                detail = self.reads.setdefault(Read(term.detail, route), len(self.reads))
            elif term.op == "cast" and not term.dtype.is_float:
                detail = int(keeps_low_bits(list(self.nodes), args[0], term.dtype))
            is_function = term.op in OPERATIONS and OPERATIONS[term.op].is_function
            position = self.add(
                Node(term.op, term.dtype, tuple(args), detail, halved, term.code, is_function)
            )
        self._emitted[key] = position
        return position


def _same_but_for_leading_ones(shape: Shape, longer: Shape) -> bool:
    return (1,) * (len(longer) - len(shape)) + shape == longer


def too_long(role: Role) -> ArgumentError:
    return ArgumentError(f"{role.name} is too long; expected at most {MAX_NODES} operations and constants")
