"""The steps that reduce. `Builder.unreduced` makes a short one's result a value to compute with."""

import math
from dataclasses import replace
from typing import Any, NoReturn

from falchion.core.dtypes import BOOL, I32, I64, DType
from falchion.core.errors import ArgumentError
from falchion.core.fold import Fold
from falchion.core.graph import Node
from falchion.core.problem import MAX_EXTENT
from falchion.fusion.builder import Builder, Place, Refold, Term
from falchion.fusion.nodes import Functions, Handle
from falchion.fusion.operations import REDUCERS
from falchion.fusion.views import Shape, View, collapsed, prefixed, reduced_route, shortest, then_reshaped


def reduce(name: str, builder: Builder, whole: Term, stored: DType, axis: Any, keepdims: bool) -> Term:
    """`whole` is placed, and has the type of the partial results."""
    place, reducer = whole.place, REDUCERS[name]
    assert place
    shape, axes = builder.shapes.reduce(name, whole.shape, axis, keepdims)
    gemm_axes, route = reduced_route(whole.shape, axes, place.route) or _fold_finer(
        builder, name, whole, axes
    )
    f = Functions(builder, whole.dtype, place.result.halved)
    values, indices = [Handle(f, x) for x in place.nodes], []
    if reducer.gives_index:
        if whole.shape[axes[0]] > MAX_EXTENT:
            raise ArgumentError(
                f"fl.{name} is over {whole.shape[axes[0]]} values; expected at most {MAX_EXTENT}"
            )
        indices = [builder.coordinate(whole.shape, axes[0], x, f.halved) for x in place.routes]
    if place.result.axes:  # A short reduction's result, which every column of its run holds.
        gemm_axes = (*gemm_axes, -1)
        if not reducer.selects:
            is_first = Handle(f, builder.is_first_column())
            values = [f.where(is_first, x, reducer.combine.identity) for x in values]
    if place.second is not None and -1 - len(builder.space) in gemm_axes:
        values, indices = _both_halves(name, f, values, indices)
        gemm_axes = gemm_axes[1:]
        kept = collapsed(builder.space_of(place.result), tuple([x % len(builder.space) for x in gemm_axes]))
        route = then_reshaped(route, kept)
    if reducer.is_shifted and not gemm_axes:  # Each element is its own maximum.
        values = [f.subtract(x, x) for x in values]
    nodes = [x.position for x in values]
    for at, index in enumerate(indices):
        pair = Node("indexed", f.dtype, (nodes[at], index), 0, f.halved)
        nodes[at] = builder.add(pair) if gemm_axes else builder.cast(index, I64, f.halved)
    result = replace(place.result, node=nodes[0], reduction=name if gemm_axes else None, axes=gemm_axes)
    route = prefixed(shape, View("reshape", collapsed(whole.shape, axes)), route)
    return Term(name, stored, shape, detail=None, place=Place(result, route, *nodes[1:]), stored=stored)


def _both_halves(
    name: str, f: Functions, values: list[Any], indices: list[int]
) -> tuple[list[Any], list[int]]:
    """Reduces the two values that one thread holds of a split or joined axis."""
    (a, b), builder = values, f.nodes
    if name == "sum":
        return [a + b], []
    if name == "logsumexp":
        return [f.maximum(a, b) + f.log(1 + f.exp(f.where(a == b, 0, -abs(a - b))))], []
    if REDUCERS[name].is_shifted:
        raise ArgumentError(
            f"fl.{name} covers both halves of an axis that the epilogue splits or joins; "
            "expected it to take each half apart"
        )
    op = REDUCERS[name].combine.__name__
    best: Any = Handle(f, builder.add(Node(op, f.dtype, (a.position, b.position), 1, f.halved)))
    if indices:
        is_first = builder.apply("bitwise_or", BOOL, f.halved, (best == a).position, (a != a).position)
        indices = [builder.apply("where", I32, f.halved, is_first, *indices)]
    return [best], indices


def _fold_finer(builder: Builder, name: str, whole: Term, axes: Shape) -> NoReturn:
    """The axes take a part of the GEMM's. Asks for the fold in which they are whole, if there is one."""
    place, fold = whole.place, builder.fold or Fold(1, builder.gemm_shape[-1])
    assert place
    *rows, columns = (2,) * (place.second is not None) + builder.space_of(place.result)
    runs = {math.prod(whole.shape[i:j]) for j in range(len(whole.shape) + 1) for i in range(j)}
    for width in sorted({math.gcd(columns, run) for run in runs} - {0}, reverse=True):
        route = shortest(whole.shape, then_reshaped(place.route, (*rows, columns // width, width)))
        if fold.runs == 1 and not place.result.axes and reduced_route(whole.shape, axes, route):
            raise Refold(fold._replace(runs=columns // width, width=width << place.result.halved))
    raise ArgumentError(
        f"fl.{name} over the axes {axes} of shape {whole.shape} takes part of an axis of "
        f"{builder.role.value} {builder.accum.shape}; expected whole axes, or runs of columns that have one "
        "width throughout"
    )
