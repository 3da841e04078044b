"""The graph of the function being traced.

A term that depends on `accum` is *placed*: it knows its node, and the route from its shape back to the
GEMM's. Any other term waits until it meets a placed one. It then takes that route, which the arrays
under it follow with their strides. The result of a short reduction waits too, as if it were such an array.

Routes end at `Builder.space`: the GEMM's shape, with N as two axes if it is folded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from falchion.core.dtypes import I32, I64, DType
from falchion.core.errors import ArgumentError
from falchion.core.fold import MAX_SHORT_REDUCTION, Fold
from falchion.core.graph import Node, Result
from falchion.core.tensor import Tensor
from falchion.fusion.conversions import keeps_low_bits
from falchion.fusion.nodes import Functions, Handle, Nodes
from falchion.fusion.operations import OPERATIONS, REDUCERS, constant_node
from falchion.fusion.parameters import Role
from falchion.fusion.shaping import ShapeRules
from falchion.fusion.views import (
    Route,
    Shape,
    View,
    collapsed,
    coordinates,
    folded,
    half,
    halved_route,
    part_routes,
    prefixed,
    shortest,
    stacked_route,
    steps_along,
    then_reshaped,
)

# An epilogue is unrolled for each of a thread's elements, so its size decides the time to compile.
MAX_NODES = 512
# Steps that repeat will share a node. This bounds the time that a function can run before it is refused.
MAX_STEPS = 8 * MAX_NODES


class Place(NamedTuple):
    result: Result
    route: Route
    # If the term is two values side by side, the other's node. Its route then ends at (2, *space).
    second: int | None = None

    @property
    def nodes(self) -> tuple[int, ...]:
        return (self.result.node,) if self.second is None else (self.result.node, self.second)

    @property
    def routes(self) -> tuple[Route, ...]:
        return part_routes(self.route, len(self.nodes))

    def after(self, shape: Shape, view: View) -> "Place":
        """For a term of `shape`, from which `view` leads to this one's."""
        return self._replace(route=prefixed(shape, view, self.route))

    def is_like(self, other: "Place", shape: Shape) -> bool:
        if (self.result.halved, len(self.nodes)) != (other.result.halved, len(other.nodes)):
            return False
        return self.route == other.route or steps_along(shape, self.route) == steps_along(shape, other.route)


class Read(NamedTuple):
    """One use of an array argument."""

    tensor: Tensor
    route: Route


class Refold(Exception):
    """A step needs the columns in this fold, so the steps before it must be taken again."""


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
    per_run: Place | None = None  # If it waits and has a value for each run of columns, as a short reduction.


class Builder(Nodes):
    is_for_gradient = False  # Whether to keep the rows of `TIE_VARIANTS`.

    def __init__(
        self,
        accumulator: DType,
        shape: Shape,
        gemm_shape: Shape,
        float_type: DType,
        shapes: ShapeRules,
        fold: Fold | None = None,
    ) -> None:
        super().__init__([Node("accum", accumulator, detail=x) for x in range(fold.parts if fold else 1)])
        self.gemm_shape, self.float_type, self.shapes, self.role = gemm_shape, float_type, shapes, shapes.role
        self.fold = fold
        self.reads: dict[Read, int] = {}
        self._emitted: dict[tuple[Term, Route, bool], int] = {}
        self.space, route = folded(gemm_shape, fold)
        self._whole = Place(Result(0), route, *range(1, len(self.nodes))).after(
            shape, View("reshape", gemm_shape)
        )
        self.accum = Term("accum", accumulator, shape, place=self._whole)

    def add(self, node: Node) -> int:
        position = super().add(node)
        if position == MAX_NODES:
            raise too_long(self.role)
        return position

    def space_of(self, result: Result) -> Shape:
        """Where the routes of a value that is not reduced end."""
        space = half(self.space) if result.halved else self.space
        return collapsed(space, (len(space) - 1,)) if result.axes else space

    def combine(self, op: str, dtype: DType, operands: Sequence[Term], code: str = "") -> Term:
        """An elementwise operation."""
        shape = self.shapes.broadcast(op, [operand.shape for operand in operands])
        operands = list(map(self.unreduced, operands))
        if any(x.place and x.place.second is not None for x in operands):
            operands = [self._in_both_halves(x, shape) for x in operands]
        term = Term(op, dtype, shape, tuple(operands), code=code)
        for operand in term.operands:
            term.indexed |= operand.indexed
            if operand.per_run and _same_but_for_leading_ones(operand.shape, shape):
                term.per_run = operand.per_run.after(shape, View("reshape", operand.shape))
        place = self.common_place(op, shape, term.operands)
        return self._place(term, place) if place else term

    def _in_both_halves(self, term: Term, shape: Shape) -> Term:
        """A single value that is broadcast along an axis of two, as that value twice."""
        doubled = [at for at, x in enumerate(term.shape) if (x, shape[at - len(term.shape)]) == (1, 2)]
        if not term.place or term.place.second is not None or len(doubled) != 1:
            return term
        both = self.side_by_side(term.place, term.place.nodes * 2, term.shape, doubled[0])
        return self.reshaped(both, (*term.shape[: doubled[0]], 2, *term.shape[doubled[0] + 1 :]))

    def side_by_side(self, like: Place, nodes: Sequence[int], shape: Shape, axis: int) -> Term:
        """Two values of `shape`, along a new axis."""
        place = Place(replace(like.result, node=nodes[0]), stacked_route(like.route), nodes[1])
        both = Term("view", self.nodes[nodes[0]].dtype, (2, *shape), place=place)
        return self.permuted(both, (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)))

    def common_place(self, op: str, shape: Shape, operands: Sequence[Term]) -> Place | None:
        """That of the placed operands, for a result of `shape`."""
        places = []
        for operand in operands:
            if operand.place:
                if not _same_but_for_leading_ones(operand.shape, shape):
                    raise self.shapes.mismatch(
                        f"{self.role.name} broadcasts to {shape} in {op}, which would repeat elements of "
                        f"{self.role.value}; expected shapes that broadcast to {operand.shape}"
                    )
                places.append(operand.place.after(shape, View("reshape", operand.shape)))
        if any(place.second is not None and place.result.halved for place in places):
            places = [self.as_pairs(place) for place in places]
        if not all(place.is_like(places[0], shape) for place in places[1:]):
            raise self._rearranged(op)
        return places[0] if places else None

    def _rearranged(self, op: str) -> ArgumentError:
        return ArgumentError(
            f"{self.role.name} gives {op} two different arrangements of {self.role.value}; an element can "
            "meet only itself, its neighbour as x[..., 0::2] and x[..., 1::2], its other half after "
            "fl.split, or a reduction of its own columns"
        )

    def as_pairs(self, place: Place) -> Place:
        """A single value of the full width, as its even and odd columns side by side."""
        if place.second is not None or place.result.halved or self.space[-1] % 2:
            return place
        dtype, rank = self.nodes[place.result.node].dtype, len(self.space)
        even, odd = [self.add(Node("pick", dtype, (place.result.node,), x, True)) for x in (0, 1)]
        route = (*then_reshaped(place.route, (*half(self.space), 2)), View("permute", (rank, *range(rank))))
        return Place(Result(even, halved=True), route, odd)

    def unreduced(self, term: Term) -> Term:
        """The term itself, or for a reduction's result the form that can be computed with."""
        if term.op not in REDUCERS:
            return term
        assert term.place
        result, place = term.place.result, term.place
        if not result.axes:
            value = Term("view", self.nodes[result.node].dtype, term.shape, place=place)
        elif result.axes != (-1,) or self.space[-1] > MAX_SHORT_REDUCTION:
            raise ArgumentError(
                f"{self.role.name} computes with the result of fl.{term.op}, which is complete only when the "
                f"kernel ends unless it is over at most {MAX_SHORT_REDUCTION} neighbouring columns; return "
                "it, with at most an .astype, and do the arithmetic before it or after the call"
            )
        elif not self.fold:
            raise Refold(Fold(1, self.space[-1]))
        else:
            dtype = I64 if REDUCERS[term.op].gives_index else self.nodes[result.node].dtype
            nodes = [self.add(Node("reduce", dtype, (x,), 0, result.halved, term.op)) for x in place.nodes]
            steps = [steps_along(term.shape, route) for route in place.routes]
            per_run = place._replace(result=Result(0, axes=(-1,)))
            value = Term(
                "reduce", dtype, term.shape, detail=dict(zip(steps, nodes, strict=True)), per_run=per_run
            )
        return value if value.dtype is term.dtype else self.combine("cast", term.dtype, [value])

    def reshaped(self, term: Term, shape: Shape) -> Term:
        term = _viewed(term, shape, View("reshape", shape), View("reshape", term.shape))
        if self.fold and term.place:
            term.place = term.place._replace(route=shortest(shape, term.place.route))
        return term

    def permuted(self, term: Term, order: Shape) -> Term:
        shape, inverse = tuple([term.shape[x] for x in order]), tuple(map(order.index, range(len(order))))
        return _viewed(term, shape, View("permute", order), View("permute", inverse))

    def sized(self, term: Term) -> Term:
        return self.placed(term, "a value made from fl.index") if term.indexed else term

    def _arrangements(self) -> list[tuple[Shape, Place]]:
        """Accum's shape and place, and those of its pairs and of its halves."""
        full, found = self.accum.shape, [(self.accum.shape, self._whole)]
        if self.fold and self.fold.halves == "outer":
            found.append((half(full), Place(Result(0), (View("reshape", self.space),))))
        if (paired := halved_route(full, self._whole.route)) is not None:
            found.append((half(full), self._whole._replace(result=Result(0, halved=True), route=paired)))
        return found

    def placed(self, term: Term, what: str) -> Term:
        """The term itself if it depends on accum. Otherwise it is broadcast to accum, or to a half of it."""
        if term.place:
            return term
        if term.per_run and not term.indexed:
            whole = (2,) * (term.per_run.second is not None) + self.space
            wide = term.per_run._replace(route=(*term.per_run.route, View("broadcast", whole)))
            first, *second = [self.emit(term, route, wide) for route in wide.routes]
            return replace(term, place=Place(Result(first, axes=(-1,)), term.per_run.route, *second))
        for target, place in self._arrangements():
            shape = (1,) * (len(term.shape) - len(target)) + target
            if all(own in (1, extent) for own, extent in zip(term.shape[::-1], shape[::-1], strict=False)):
                view = Term("view", term.dtype, shape, (term,), View("broadcast", shape), stored=term.stored)
                return self._place(view, place.after(shape, View("reshape", target)))
        raise self.shapes.mismatch(
            f"{what} has shape {term.shape}; expected one that broadcasts to {self.role.value}'s "
            f"{self.accum.shape}"
        )

    def _place(self, term: Term, like: Place) -> Term:
        """Completes a new term."""
        if term.indexed and not any(
            _same_but_for_leading_ones(own, term.shape)
            and like.is_like(place.after(term.shape, View("reshape", own)), term.shape)
            for own, place in self._arrangements()
        ):
            raise ArgumentError(
                f"fl.index counts along {self.role.value}'s axes; use it before reshape or permute"
            )
        first, *second = [self.emit(term, route, like) for route in like.routes]
        term.place = Place(Result(first, halved=like.result.halved), like.route, *second)
        term.indexed, term.per_run = False, None
        return term

    def coordinate(self, shape: Shape, axis: int, route: Route, halved: bool) -> int:
        """The node of each element's position along an axis of `shape`."""
        if not (found := coordinates(shape, axis, route)):
            raise self._rearranged("an index")
        f, terms = Functions(self, I32, halved), []
        for at, (extent, stride) in enumerate(found.axes, -len(found.shape)):
            if extent > 1 and stride:
                terms.append(f.multiply(Handle(f, self.add(Node("index", I32, (), at, halved))), stride))
        terms += [Handle(f, self.constant(found.offset, I32))] * (found.offset > 0 or not terms)
        return int(sum(terms[1:], terms[0]).position)

    def emit(self, term: Term, route: Route, like: Place) -> int:
        """The node of a term that takes one of the routes of a place, or a route that ends as that does."""
        if term.place:
            place = term.place if like.second is None else self.as_pairs(term.place)
            return place.nodes[like.second is not None and route[-1].detail[0]]
        if term.op == "constant":
            return self.add(constant_node(term.detail, term.dtype))
        if term.op == "scalar":
            return self.add(Node("scalar", term.dtype, detail=term.detail))
        key = term, route, like.result.halved
        if key not in self._emitted:
            self._emitted[key] = self._node(term, route, like)
        return self._emitted[key]

    def _node(self, term: Term, route: Route, like: Place) -> int:
        halved = like.result.halved
        if term.op == "view":
            source, view = term.operands[0], term.detail
            pairs = half(self.gemm_shape)
            direct = halved and route == (View("broadcast", pairs),) and term.shape[-1:] == pairs[-1:]
            if view.kind == "pick" and direct:
                # One contiguous read then serves the even and the odd columns.
                whole = self.emit(source, (View("broadcast", self.gemm_shape),), self._whole)
                return self.add(Node("pick", term.dtype, (whole,), view.detail[0], True))
            return self.emit(source, prefixed(source.shape, view, route), like)
        if term.op == "reduce":
            if (position := term.detail.get(steps_along(term.shape, route))) is None:
                raise self._rearranged("a reduction's result")
            return int(position)
        if term.op == "index" and self.fold:
            if term.detail == -1:
                return self.coordinate(route[0].detail, -1, route[1:], halved)
            return self.add(Node("index", I32, (), term.detail - 1, halved))
        onward, detail = prefixed(term.shape, View("broadcast", term.shape), route), term.detail
        args = tuple([self.emit(operand, onward, like) for operand in term.operands])
        if term.op == "input":
            detail = self.reads.setdefault(Read(term.detail, route), len(self.reads))
        elif term.op == "cast" and not term.dtype.is_float:
            detail = int(keeps_low_bits(self.nodes, args[0], term.dtype))
        is_function = term.op in OPERATIONS and OPERATIONS[term.op].is_function
        return self.add(Node(term.op, term.dtype, args, detail, halved, term.code, is_function))


def _viewed(term: Term, shape: Shape, view: View, undo: View) -> Term:
    if term.place is None:
        per_run = term.per_run and term.per_run.after(shape, undo)
        return Term("view", term.dtype, shape, (term,), view, stored=term.stored, per_run=per_run)
    return replace(term, shape=shape, operands=(), place=term.place.after(shape, undo))


def _same_but_for_leading_ones(shape: Shape, longer: Shape) -> bool:
    return (1,) * (len(longer) - len(shape)) + shape == longer


def too_long(role: Role) -> ArgumentError:
    return ArgumentError(f"{role.name} is too long; expected at most {MAX_NODES} operations and constants")
