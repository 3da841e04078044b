"""The graph of the epilogue being traced.

A term that depends on `accum` is *placed*: it knows its node, and the route from its shape back to the
product's. Any other term waits until it meets a placed one. It then takes that route, which the arrays
under it follow with their strides.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from falchion.core.dtypes import F32, F64, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Node, Result
from falchion.core.tensor import Tensor
from falchion.fusion.conversions import keeps_low_bits
from falchion.fusion.operations import Number, constant_node
from falchion.fusion.views import Route, Shape, Step, half, halved_route, prefixed

# An epilogue is unrolled for each of a thread's elements, so its size decides the time to compile.
MAX_NODES = 512
# Waiting terms and recorded steps are not nodes yet, and those that repeat will share one. This bounds the
# time that a function can spend on making them before it is refused.
MAX_STEPS = 8 * MAX_NODES


class Place(NamedTuple):
    result: Result
    route: Route


class Read(NamedTuple):
    """One use of an array argument."""

    tensor: Tensor
    route: Route


@dataclass(frozen=True, eq=False)
class Term:
    op: str  # As in `Node`, or "view" for a change of shape that still waits.
    dtype: DType
    shape: Shape
    operands: tuple["Term", ...] = ()
    detail: Any = 0  # As in `Node`, but a number, a Tensor, a view's Step or a reduction's `astype`.
    place: Place | None = None
    indexed: bool = False  # Whether it waits and holds an `index`, whose extents are not yet known.
    stored: DType | None = None  # The type to store it in, where that is settled.
    code: str = ""


class Builder:
    def __init__(self, accumulator: DType, shape: Shape, product_shape: Shape) -> None:
        self.float_type = F64 if accumulator is F64 else F32
        self.product_shape = product_shape
        self.nodes: dict[Node, int] = {}
        self.reads: dict[Read, int] = {}
        self._emitted: dict[tuple[Term, Route, bool], int] = {}
        self._steps = 0
        route = prefixed(shape, Step("reshape", product_shape), ())
        place = Place(Result(self.add(Node("accum", accumulator))), route)
        self.accum = Term("accum", accumulator, shape, place=place)

    def add(self, node: Node) -> int:
        position = self.nodes.setdefault(node, len(self.nodes))
        if position == MAX_NODES:
            raise too_long()
        return position

    def combine(self, op: str, dtype: DType, operands: Sequence[Term], code: str = "") -> Term:
        """An elementwise operation."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise too_long()
        shapes = " and ".join(str(term.shape) for term in operands if term.op != "constant")
        try:
            shape = np.broadcast_shapes(*(term.shape for term in operands))
        except ValueError:
            raise ArgumentError(
                f"the epilogue gives {op} the shapes {shapes}, which do not broadcast"
            ) from None
        indexed = any(term.indexed for term in operands)
        term = Term(op, dtype, shape, tuple(operands), indexed=indexed, code=code)
        ways = set()
        for operand in operands:
            if place := check_unreduced(operand).place:
                if not _same_but_for_leading_ones(operand.shape, shape):
                    raise ArgumentError(
                        f"the epilogue gives {op} the shapes {shapes}, which would repeat elements of accum; "
                        f"expected shapes that broadcast to {operand.shape}"
                    )
                ways.add((prefixed(shape, Step("reshape", operand.shape), place.route), place.result.halved))
        if len(ways) > 1:
            raise ArgumentError(
                f"the epilogue gives {op} two different arrangements of accum; an element can meet only "
                "itself or, as accum[..., 0::2] and accum[..., 1::2], its neighbour"
            )
        return self._place(term, *ways.pop()) if ways else term

    def placed(self, term: Term, what: str) -> Term:
        """The term itself if it depends on accum. Otherwise it is broadcast to accum, or to accum's pairs."""
        if term.place:
            return term
        assert self.accum.place
        full, route = self.accum.shape, self.accum.place.route
        choices = [(full, route, False)]
        if (paired := halved_route(full, route)) is not None:
            choices.append((half(full), paired, True))
        for target, route, halved in choices:
            shape = (1,) * (len(term.shape) - len(target)) + target
            if all(own in (1, extent) for own, extent in zip(term.shape[::-1], shape[::-1], strict=False)):
                view = Term("view", term.dtype, shape, (term,), Step("broadcast", shape), stored=term.stored)
                return self._place(view, prefixed(shape, Step("reshape", target), route), halved)
        raise ArgumentError(f"{what} has shape {term.shape}; expected one that broadcasts to accum's {full}")

    def _place(self, term: Term, route: Route, halved: bool) -> Term:
        if term.indexed:
            own = half(self.accum.shape) if halved else self.accum.shape
            if not _same_but_for_leading_ones(own, term.shape) or any(s.kind == "permute" for s in route):
                raise ArgumentError("fl.index counts along accum's axes; use it before reshape or permute")
        try:
            node = self._emit(term, route, halved)
        except RecursionError:
            raise too_long() from None
        return replace(term, place=Place(Result(node, halved=halved), route), indexed=False)

    def _emit(self, term: Term, route: Route, halved: bool) -> int:
        if term.place:
            return term.place.result.node
        if term.op == "constant":
            return self.add(constant_node(term.detail, term.dtype))
        if term.op == "scalar":
            return self.add(Node(term.op, term.dtype, detail=term.detail))
        key = term, route, halved
        if key in self._emitted:
            return self._emitted[key]
        if term.op == "view":
            source, step = term.operands[0], term.detail
            pairs = half(self.product_shape)
            direct = halved and route == (Step("broadcast", pairs),) and term.shape[-1:] == pairs[-1:]
            if step.kind == "pick" and direct:
                # One contiguous read then serves the even and the odd columns.
                whole = self._emit(source, (Step("broadcast", self.product_shape),), False)
                position = self.add(Node("pick", term.dtype, (whole,), step.detail[0], True))
            else:
                position = self._emit(source, prefixed(source.shape, step, route), halved)
        else:
            onward, args, detail = prefixed(term.shape, Step("broadcast", term.shape), route), [], term.detail
            for operand in term.operands:
                args.append(self._emit(operand, onward, halved))
            if term.op == "input":
                detail = self.reads.setdefault(Read(term.detail, route), len(self.reads))
            elif term.op == "cast" and not term.dtype.is_float:
                detail = int(keeps_low_bits(list(self.nodes), args[0], term.dtype))
            position = self.add(Node(term.op, term.dtype, tuple(args), detail, halved, term.code))
        self._emitted[key] = position
        return position


# The builder of the trace that this thread is running.
CURRENT: ContextVar[Builder | None] = ContextVar("builder", default=None)


def constant(number: Number, dtype: DType) -> Term:
    return Term("constant", dtype, (), detail=number)


def is_reduced(term: Term) -> bool:
    return term.op in ("sum", "max", "min")


def check_unreduced(term: Term) -> Term:
    if is_reduced(term):
        raise ArgumentError(
            f"the epilogue computes with the result of fl.{term.op}, which is complete only when the kernel "
            "ends; return it, with at most an .astype, and do the arithmetic before it or after the call"
        )
    return term


def check_converted_once(first: DType | None, second: DType) -> None:
    if first and first is not second:
        raise ArgumentTypeError(
            f"a reduction is converted to {first.numpy} by astype and then to {second.numpy}; "
            "expected one type, since it is converted only as it is stored"
        )


def _same_but_for_leading_ones(shape: Shape, longer: Shape) -> bool:
    return (1,) * (len(longer) - len(shape)) + shape == longer


def too_long() -> ArgumentError:
    return ArgumentError(f"the epilogue is too long; expected at most {MAX_NODES} operations and constants")
