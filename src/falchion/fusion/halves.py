"""The steps that cut a value in two along an axis, and that put two side by side."""

import math
from dataclasses import replace
from typing import Any

from falchion.core.errors import ArgumentError
from falchion.core.fold import Fold
from falchion.fusion.builder import Builder, Place, Refold, Term
from falchion.fusion.views import Shape, View, collapsed, prefixed, reduced_route, shortest, then_reshaped


def split(builder: Builder, term: Term, axis: Any, part: int) -> Term:
    term = builder.sized(builder.unreduced(term))
    shape, at = builder.shapes.split(term.shape, axis, part)
    both = builder.reshaped(term, (*shape[:at], 2, *shape[at:]))
    if both.place is None:
        both = builder.permuted(both, (at, *range(at), *range(at + 1, len(shape) + 1)))
        return Term("view", term.dtype, shape, (both,), View("part", (part,)), stored=term.stored)
    place = builder.as_pairs(both.place)
    followed = reduced_route(both.shape, (at,), place.route)
    if place.second is None or not followed or followed[0] != (-1 - len(builder.space),):
        _fold_in_halves(builder, both, at)
        raise ArgumentError(
            f"fl.split cannot halve axis {axis!r} of shape {term.shape}; expected the columns of "
            f"{builder.role.value}, or an axis that fl.reshape made from them, and one way of halving them"
        )
    route = then_reshaped(followed[1], builder.space_of(place.result))
    route = prefixed(shape, View("reshape", collapsed(both.shape, (at,))), route)
    half = Place(replace(place.result, node=place.nodes[part]), shortest(shape, route))
    return Term("half", term.dtype, shape, place=half, stored=term.stored)


def _fold_in_halves(builder: Builder, both: Term, at: int) -> None:
    """Asks for the fold whose halves are that axis of `both`, if there is one."""
    (*rows, n), place, fold = builder.gemm_shape, both.place, builder.fold
    if not place or place.second is not None or place.result.halved or (fold and fold.halves):
        return
    rank = len(both.shape)
    for distance in {math.prod(both.shape[i:j]) for j in range(rank + 1) for i in range(j + 1)}:
        if distance and n % (2 * distance) == 0:
            runs = n // (2 * distance)
            route = shortest(both.shape, then_reshaped(place.route, (*rows, runs, 2, distance)))
            if (followed := reduced_route(both.shape, (at,), route)) and followed[0] == (-2,):
                width = math.gcd(distance, fold.width if fold else 0)
                outer = Fold(distance // width, width, "outer")
                raise Refold(Fold(runs, distance, "inner") if runs > 1 else outer)


def join(op: str, builder: Builder, first: Term, second: Term, axis: Any) -> Term:
    """`op` is "stack" or "concatenate". The two have one type."""
    terms = [builder.sized(builder.unreduced(x)) for x in (first, second)]
    placed = [x for x in terms if x.place]
    if not placed or any(x.place and x.place.second is not None for x in placed):
        raise ArgumentError(
            f"fl.{op} needs a value that is made from {builder.role.value} element by element, and has not "
            "been joined already; after fl.split, that is either half, and a reduction's result is not one"
        )
    own: Shape = placed[0].shape
    shape, at = getattr(builder.shapes, op)(own, axis)
    if first.shape != second.shape and first.shape and second.shape:
        raise ArgumentError(
            f"fl.{op} was given the shapes {first.shape} and {second.shape}; expected one shape"
        )
    place = builder.common_place(op, own, terms)
    assert place
    nodes = [builder.emit(x, prefixed(x.shape, View("broadcast", own), place.route), place) for x in terms]
    both = builder.side_by_side(place, nodes, own, at)
    return replace(builder.reshaped(both, shape), stored=first.stored and second.stored)
