"""What a traced function can do to shapes: reshape, permute, pair columns and reduce."""

import math
import operator
from dataclasses import replace
from typing import Any

from falchion.core.dtypes import I32, I64, U32, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Node, Result
from falchion.fusion.builder import Builder, Place, Term, check_unreduced
from falchion.fusion.views import Shape, Step, collapsed, half, halved_route, prefixed, reduced_route


def integers(given: Any, what: str) -> Shape:
    try:
        return tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        raise ArgumentTypeError(f"{what} is {given!r}; expected an integer or a tuple of them") from None


def axes_of(given: Any, shape: Shape, what: str) -> Shape:
    """Distinct axes, counted from the front."""
    axes, rank = integers(given, what), len(shape)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ArgumentError(f"{what} is {given!r}; expected distinct axes of the shape {shape}")
    return tuple(axis % rank for axis in axes)


def index(builder: Builder, axis: Any) -> Term:
    shape, product = builder.accum.shape, builder.product_shape
    what = "the axis of fl.index"
    if len(integers(axis, what)) != 1:
        raise ArgumentError(f"{what} is {axis!r}; expected one axis")
    (own,) = axes_of(axis, shape, what)
    # The product has the axis of extent 1 that a vector operand leaves out of accum.
    if own == len(shape) - 1 and shape != product[: len(shape)]:
        own += 1
    return Term("index", I32, (1,) * len(shape), detail=own - len(product), indexed=True)


def reshape(builder: Builder, term: Term, new_shape: Any) -> Term:
    term = _sized(builder, term)
    shape, elements = integers(new_shape, "the new shape"), math.prod(term.shape)
    if shape.count(-1) == 1 and 0 not in shape:
        shape = tuple(elements // -math.prod(shape) if extent == -1 else extent for extent in shape)
    if math.prod(shape) != elements or min(shape, default=0) < 0:
        raise ArgumentError(f"the epilogue cannot reshape {term.shape} to {new_shape!r}")
    return _view(term, shape, Step("reshape", shape), Step("reshape", term.shape))


def permute(builder: Builder, term: Term, indices: Any) -> Term:
    term = _sized(builder, term)
    order = axes_of(indices, term.shape, "the order of fl.permute")
    if len(order) != len(term.shape):
        raise ArgumentError(f"the order of fl.permute is {indices!r}; expected every axis of {term.shape}")
    inverse = tuple(order.index(axis) for axis in range(len(order)))
    shape = tuple(term.shape[axis] for axis in order)
    return _view(term, shape, Step("permute", order), Step("permute", inverse))


def subscript(builder: Builder, term: Term, key: Any) -> Term:
    """`:`, `...` and None anywhere, and `0::2` or `1::2` on the last axis."""
    term = _sized(builder, term)
    refusal = ArgumentError(
        f"the epilogue indexes a value of shape {term.shape} with {key!r}; "
        "expected only :, ... and None, and on the last axis 0::2 or 1::2"
    )
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is None or item is ... or isinstance(item, slice) for item in items):
        raise refusal
    unnamed = len(term.shape) - sum(isinstance(item, slice) for item in items)
    if unnamed < 0 or items.count(...) > 1:
        raise refusal
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * unnamed
    for axis, item in enumerate(item for item in items if item is not None):
        if item != slice(None):
            if axis < len(term.shape) - 1 or item not in [slice(start, None, 2) for start in (None, 0, 1)]:
                raise refusal
            term = _pick(builder, term, int(item.start or 0))
    extents = iter(term.shape)
    shape = tuple(1 if item is None else next(extents) for item in items)
    return term if shape == term.shape else reshape(builder, term, shape)


def _pick(builder: Builder, term: Term, parity: int) -> Term:
    if term.shape[-1] % 2:
        raise ArgumentError(f"the epilogue pairs the columns of shape {term.shape}; expected an even number")
    shape, place = half(term.shape), check_unreduced(term).place
    if place is None:
        return Term("view", term.dtype, shape, (term,), Step("pick", (parity,)), stored=term.stored)
    route = halved_route(term.shape, place.route)
    if route is None or place.result.halved:
        raise ArgumentError(
            f"the epilogue takes every other element along the last axis of shape {term.shape}; "
            "expected neighbouring columns of the product there, which can be paired once"
        )
    node = builder.add(Node("pick", term.dtype, (place.result.node,), parity, True))
    return Term("pick", term.dtype, shape, place=Place(Result(node, halved=True), route), stored=term.stored)


def reduction_type(dtype: DType, float_type: DType) -> DType:
    if dtype.is_float:
        return dtype if dtype.size == 8 else float_type
    return I64 if dtype in (U32, I64) else I32


def reduced_axes(reduction: str, shape: Shape, axis: Any) -> Shape:
    what = f"the axis of fl.{reduction}"
    axes = tuple(range(len(shape))) if axis is None else axes_of(axis, shape, what)
    if not axes and axis is not None:
        raise ArgumentError(f"{what} is {axis!r}; expected at least one axis, or None for all")
    if reduction != "sum" and any(shape[axis] == 0 for axis in axes):
        raise ArgumentError(f"fl.{reduction} is taken over an empty axis of shape {shape}, which has none")
    return axes


def reduce(builder: Builder, reduction: str, term: Term, axis: Any, keepdims: bool) -> Term:
    what = f"the value given to fl.{reduction}"
    dtype = reduction_type(check_unreduced(term).dtype, builder.float_type)
    whole = builder.placed(term, what)
    if whole.shape != term.shape and not term.indexed:
        raise ArgumentError(f"{what} has shape {term.shape}; expected accum's {builder.accum.shape}")
    axes = reduced_axes(reduction, whole.shape, axis)
    place = (whole if whole.dtype is dtype else builder.combine("cast", dtype, [whole])).place
    assert place
    followed = reduced_route(whole.shape, axes, place.route)
    if followed is None:
        raise ArgumentError(
            f"fl.{reduction} over axis {axis!r} of shape {whole.shape} takes part of an axis of accum "
            f"{builder.accum.shape}; expected whole axes"
        )
    product_axes, route = followed
    kept = collapsed(whole.shape, axes)
    shape = kept if keepdims else tuple(extent for at, extent in enumerate(kept) if at not in axes)
    result = replace(place.result, reduction=reduction if product_axes else None, axes=product_axes)
    stored = dtype if dtype.is_float or reduction == "sum" else term.dtype
    place = Place(result, prefixed(shape, Step("reshape", kept), route))
    return Term(reduction, stored, shape, detail=None, place=place, stored=stored)


def _sized(builder: Builder, term: Term) -> Term:
    return builder.placed(term, "a value made from fl.index") if term.indexed else term


def _view(term: Term, shape: Shape, step: Step, undo: Step) -> Term:
    if term.place is None:
        return Term("view", term.dtype, shape, (term,), step, stored=term.stored)
    place = term.place._replace(route=prefixed(shape, undo, term.place.route))
    return replace(term, shape=shape, operands=(), place=place)
