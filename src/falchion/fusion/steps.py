"""What each kind of step makes of its operands: its type rule, and its place in the graph."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from falchion.core.blocked import Blocked
from falchion.core.dtypes import BOOL, F32, F64, I32, I64, DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Node, Result
from falchion.core.prologue import check_identifier
from falchion.fusion import halves, reductions
from falchion.fusion.builder import Builder, Place, Term
from falchion.fusion.conversions import check_converted_once
from falchion.fusion.operations import (
    OPERATIONS,
    REDUCERS,
    TIE_VARIANTS,
    Number,
    check_bitcast,
    check_take,
    common_type,
    partial_type,
    types_of,
)
from falchion.fusion.shaping import axes_of, integers
from falchion.fusion.views import View, half, halved_route

# Larger powers of a float would gather too many rounding errors as products.
MAX_MULTIPLIED_POWER = 8
Operand = Term | Number


def as_term(builder: Builder, x: Operand) -> Term:
    return x if isinstance(x, Term) else _cast(builder, x, common_type([x], builder.float_type))


def _kinds(*operands: Operand) -> list[DType | Number]:
    return [x.dtype if isinstance(x, Term) else x for x in operands]


def _cast(builder: Builder, x: Operand, dtype: DType) -> Term:
    if not isinstance(x, Term):
        return Term("constant", dtype, (), detail=x)
    if x.dtype is dtype:
        return x
    wide = x.dtype is F32 and dtype is F64 and _in_f64(builder, x, {})
    return wide or builder.combine("cast", dtype, [x])


def _in_f64(builder: Builder, term: Term, done: dict[Term, Term | None]) -> Term | None:
    """The f64 form of an f32 value that only scalars and constants went into, or else None."""
    if not term.dtype.is_float:
        return term if term.dtype is BOOL or not term.shape else None
    if term.op in ("constant", "scalar") and not term.stored:
        return replace(term, dtype=F64)
    if term.stored or not term.operands or (term.op not in OPERATIONS and term.op != "cast"):
        return None
    if term not in done:
        operands = [wide for x in term.operands if (wide := _in_f64(builder, x, done))]
        done[term] = builder.combine(term.op, F64, operands) if len(operands) == len(term.operands) else None
    return done[term]


def _elementwise(op: str, builder: Builder, *operands: Operand) -> Term:
    """A row of `OPERATIONS`, or a cheaper form that a compiler may not find."""
    if op in TIE_VARIANTS and not builder.is_for_gradient:
        plain, *further = TIE_VARIANTS[op]
        return _elementwise(plain, builder, *operands, *further)
    first, last = operands[0], operands[-1]
    if op == "power" and (power := _power(builder, first, last)):
        return power
    if op == "divide" and not isinstance(last, Term):
        mantissa, exponent = math.frexp(last)
        if abs(mantissa) == 0.5 and abs(exponent) < 126:
            return _elementwise("multiply", builder, first, 1 / last)
    if op == "add":
        # Adding 1 discards erf's relative accuracy near zero, which is a third of its cost.
        for number, term in ((first, last), (last, first)):
            if not isinstance(number, Term) and (erf := _erf_times(number, term)):
                shifted = builder.combine("one_plus_erf", erf.dtype, erf.operands)
                return shifted if number == 1 else _elementwise("multiply", builder, shifted, number)
    types, result = types_of(op, _kinds(*operands), builder.float_type)
    return builder.combine(op, result, [_cast(builder, x, t) for x, t in zip(operands, types, strict=True)])


def _erf_times(number: float, term: Operand) -> Term | None:
    """The erf of which `term` is that multiple."""
    if not isinstance(term, Term) or not term.operands or not 0 < abs(number) <= 1:
        return None
    if term.op == "multiply":
        factor, other = term.operands if term.operands[0].op == "constant" else term.operands[::-1]
        return _erf_times(1, other) if factor.op == "constant" and factor.detail == number else None
    return term if term.op == "erf" and number == 1 else None


def _power(builder: Builder, base: Operand, exponent: Operand) -> Term | None:
    dtype = common_type(_kinds(base, exponent), builder.float_type)
    if not dtype.is_float and (isinstance(exponent, Term) or exponent < 0):
        raise ArgumentTypeError(
            f"{builder.role.name} raises an integer to a traced or negative integer power; "
            "expected a float on either side, or 1 << n for a power of two"
        )
    if isinstance(exponent, Term):
        return None
    x = product = replace(_cast(builder, base, dtype), stored=None)
    if exponent in (0.5, -0.5):
        return _elementwise("sqrt" if exponent > 0 else "rsqrt", builder, x)
    if exponent == 0:
        return _elementwise("where", builder, True, 1, x)
    if exponent in (-1, -2):
        return _elementwise("divide", builder, 1, _elementwise("power", builder, x, -exponent))
    if dtype.is_float and exponent not in range(1, MAX_MULTIPLIED_POWER + 1):
        return None
    for bit in bin(int(exponent))[3:]:
        product = _elementwise("multiply", builder, product, product)
        product = _elementwise("multiply", builder, product, x) if bit == "1" else product
    return product


def _astype(builder: Builder, term: Term, dtype: str) -> Term:
    target = as_dtype(dtype, "the target of astype")
    if term.op in REDUCERS:
        check_converted_once(term.detail, target)
        return replace(term, dtype=target, stored=target, detail=target)
    return replace(_cast(builder, term, target), stored=target)


def _bitcast(builder: Builder, term: Term, dtype: str) -> Term:
    target = as_dtype(dtype, "the target of bitcast")
    check_bitcast(term.dtype, target)
    return replace(builder.combine("bitcast", target, [term]), stored=target)


def _overwrite(builder: Builder, old: Term, new: Term) -> Term:
    """A ufunc's `out=`, which keeps its type as in NumPy. Narrow floats are still computed in f32."""
    if old.dtype.is_float and new.dtype.is_float:
        return new
    if not old.dtype.is_float and not np.can_cast(new.dtype.numpy, old.dtype.numpy):
        raise ArgumentTypeError(
            f"{builder.role.name} writes {new.dtype.numpy} to an out= of {old.dtype.numpy}; "
            "expected an assignment, as in x = fl.maximum(x, y)"
        )
    return _cast(builder, new, old.dtype)


def _unless_zero(builder: Builder, scalar: Term, array: Term) -> Term:
    if scalar.op == "scalar" and array.op == "input" and not array.operands:
        return replace(array, operands=(scalar,))
    return _elementwise("where", builder, scalar, array, 0)


def _take(builder: Builder, table: Term, index: Term) -> Term:
    if table.op != "input" or table.operands or isinstance(table.detail, Blocked):
        raise ArgumentError(
            "the table of fl.take is computed or blocked; expected a vector straight from args"
        )
    check_take(table.shape, index.dtype)
    name = next(name for name, x in builder.shapes.args.items() if x is table.detail)
    return builder.combine("take", table.dtype, [index], name)


def _cuda(builder: Builder, *given: Any) -> Term:
    *terms, expression, dtype, names = given
    if not isinstance(expression, str) or not expression.strip() or len(expression.splitlines()) > 1:
        raise ArgumentError(f"the expression of fl.cuda is {expression!r}; expected one line of C++")
    for name in names:
        check_identifier(name, "an input of fl.cuda")
    parameters = ", ".join(f"Wide<{term.dtype}> {name}" for name, term in zip(names, terms, strict=True))
    end = "\n" if "//" in expression else ""  # A comment would hide the rest of the line.
    code = f"[&]({parameters}) {{ return {expression.strip()}{end}; }}"
    return builder.combine("cuda", as_dtype(dtype, "fl.cuda"), terms, code)


def _expect(builder: Builder, term: Term, attribute: str, recorded: Any) -> Term:
    actual = {"shape": term.shape, "ndim": len(term.shape), "dtype": term.dtype.name}[attribute]
    if actual != recorded:
        raise ArgumentError(
            f"{builder.role.name} read .{attribute} of a value when it was recorded, and it is now {actual}; "
            f"expected {recorded}, as it was then"
        )
    return term


def _index(builder: Builder, axis: Any) -> Term:
    shape, gemm, what = builder.accum.shape, builder.gemm_shape, "the axis of fl.index"
    if len(integers(axis, what)) != 1:
        raise ArgumentError(f"{what} is {axis!r}; expected one axis")
    (own,) = axes_of(axis, shape, what)
    # The GEMM has the axis of extent 1 that a vector operand leaves out of accum.
    if own == len(shape) - 1 and shape != gemm[: len(shape)]:
        own += 1
    return Term("index", I32, (1,) * len(shape), detail=own - len(gemm), indexed=True)


def _reshape(builder: Builder, term: Term, new_shape: Any) -> Term:
    term = builder.sized(term)
    return builder.reshaped(term, builder.shapes.reshape(term.shape, new_shape)[0])


def _permute(builder: Builder, term: Term, indices: Any) -> Term:
    term = builder.sized(term)
    return builder.permuted(term, builder.shapes.permute(term.shape, indices)[1])


def _subscript(builder: Builder, term: Term, *names: str) -> Term:
    term = builder.sized(term)
    shape, parity = builder.shapes.subscript(term.shape, *names)
    term = term if parity is None else _pick(builder, term, parity)
    return term if shape == term.shape else _reshape(builder, term, shape)


def _pick(builder: Builder, term: Term, parity: int) -> Term:
    term = builder.unreduced(term)
    shape, place = half(term.shape), term.place
    if place is None:
        return Term("view", term.dtype, shape, (term,), View("pick", (parity,)), stored=term.stored)
    route = halved_route(term.shape, place.route)
    if route is None or place.result.halved:
        raise ArgumentError(
            f"{builder.role.name} takes every other element along the last axis of shape {term.shape}; "
            "expected neighbouring columns of the GEMM there, which can be paired once"
        )
    first, *second = [builder.add(Node("pick", term.dtype, (x,), parity, True)) for x in place.nodes]
    place = Place(Result(first, halved=True), route, *second)
    return Term("pick", term.dtype, shape, place=place, stored=term.stored)


def _join(op: str, builder: Builder, first: Term, second: Term, axis: Any) -> Term:
    dtype = first.dtype
    if second.dtype is not dtype:
        dtype = common_type(_kinds(first, second), builder.float_type)
    return halves.join(op, builder, _cast(builder, first, dtype), _cast(builder, second, dtype), axis)


def _reduce(reduction: str, builder: Builder, term: Term, axis: Any, keepdims: bool) -> Term:
    what, reducer, term = f"the value given to fl.{reduction}", REDUCERS[reduction], builder.unreduced(term)
    state = partial_type(reduction, term.dtype, builder.float_type)
    whole = builder.placed(_cast(builder, term, state) if term.per_run else term, what)
    if whole.shape != term.shape and not term.indexed:
        raise ArgumentError(
            f"{what} has shape {term.shape}; expected {builder.role.value}'s {builder.accum.shape}"
        )
    stored = (
        I64 if reducer.gives_index else term.dtype if reducer.selects and not term.dtype.is_float else state
    )
    return reductions.reduce(reduction, builder, _cast(builder, whole, state), stored, axis, keepdims)


class StepRule(NamedTuple):
    make: Callable[..., Term]  # Takes the builder, the operands and then the detail.
    operands: int | None = 1  # None for any number.
    details: int | None = 0


# Recipes store these names and the order of their details, so neither may change.
STEPS = {
    **{op: StepRule(functools.partial(_elementwise, op), row.arity) for op, row in OPERATIONS.items()},
    **{op: StepRule(functools.partial(_reduce, op), details=2) for op in REDUCERS},
    "astype": StepRule(_astype, details=1),
    "bitcast": StepRule(_bitcast, details=1),
    "reshape": StepRule(_reshape, details=1),
    "permute": StepRule(_permute, details=1),
    "subscript": StepRule(_subscript, details=None),
    "split": StepRule(halves.split, details=2),
    **{op: StepRule(functools.partial(_join, op), 2, 1) for op in ("stack", "concatenate")},
    "index": StepRule(_index, 0, 1),
    "overwrite": StepRule(_overwrite, 2),
    "unless_zero": StepRule(_unless_zero, 2),
    "take": StepRule(_take, 2),
    "cuda": StepRule(_cuda, None, 3),
    "expect": StepRule(_expect, details=2),
}
