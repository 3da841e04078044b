"""The symbolic array that a traced function computes with."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from falchion.core.dtypes import BOOL, DTYPES, F32, F64, DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion import shaping
from falchion.fusion.builder import CURRENT, Builder, Term, check_converted_once, constant, is_reduced
from falchion.fusion.operations import (
    OPERATIONS,
    Number,
    check_bitcast,
    check_constant,
    common_type,
    types_of,
)

# Larger powers of a float would gather too many rounding errors as products.
MAX_MULTIPLIED_POWER = 8
_SCALAR_TYPES = {dtype.numpy.type: float if dtype.is_float else int for dtype in DTYPES} | {np.bool_: bool}


class _MissingAttribute(ArgumentTypeError, AttributeError):
    """An AttributeError too, for the sake of `hasattr`."""


class Value(NDArrayOperatorsMixin):
    """Stands for a whole array. It is immutable: `x += 1` rebinds `x`."""

    def __init__(self, builder: Builder, term: Term) -> None:
        self._builder, self.term = builder, term

    @property
    def builder(self) -> Builder:
        if self._builder is not CURRENT.get():
            raise ArgumentError("a traced value was kept and used outside the epilogue call that made it")
        return self._builder

    @property
    def shape(self) -> tuple[int, ...]:
        return self.term.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.term.dtype.numpy

    def astype(self, dtype: Any) -> "Value":
        """Rounds to nearest even, and integers saturate. As the last step it sets the output's type."""
        target = as_dtype(dtype, "the target of astype")
        if is_reduced(self.term):
            check_converted_once(self.term.detail, target)
            return Value(self.builder, replace(self.term, dtype=target, stored=target, detail=target))
        return Value(self.builder, replace(_as_type(self.builder, self.term, target), stored=target))

    def bitcast(self, dtype: Any) -> "Value":
        """The same bits as another type of the same size."""
        target = as_dtype(dtype, "the target of bitcast")
        check_bitcast(self.term.dtype, target)
        term = self.builder.combine("bitcast", target, [self.term])
        return Value(self.builder, replace(term, stored=target))

    def __getitem__(self, key: Any) -> "Value":
        return Value(self.builder, shaping.subscript(self.builder, self.term, key))

    def __setitem__(self, *_: Any) -> NoReturn:
        raise ArgumentTypeError(
            "the epilogue assigns to a part of a traced value; use fl.where(mask, new, x)"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingAttribute(
            f"the epilogue uses .{name} of a traced value, which has only .shape, .ndim, .dtype, .astype and "
            ".bitcast; expected Falchion's functions, such as fl.sum(x, axis), fl.clip and fl.permute"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Python's operators arrive here too."""
        name = ufunc.__name__
        in_place = list(options) == ["out"] and options["out"][0] is inputs[0]
        if name == "positive":
            return self
        if name not in OPERATIONS or method != "__call__" or (options and not in_place):
            _refuse_foreign(f"NumPy's {name}")
        # NumPy wraps a scalar that is on the left of a comparison.
        return apply(
            self.builder, name, [x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs]
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse_foreign("a function that needs a real array")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse_foreign(f"PyTorch's {function.__name__}")

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "the epilogue uses a traced value in if, while, and, or, not, min() or max(), but it has no "
            "content while the function is traced; use fl.where(condition, x, y), &, |, ~ or fl.maximum"
        )

    def __float__(self, *_: Any) -> NoReturn:
        _refuse_foreign("a function that needs a Python number")

    __int__ = __index__ = __round__ = __trunc__ = __float__

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(
            "the epilogue iterates over a traced value; use whole-array operations or fl.sum"
        )

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"


def _refuse_foreign(function: str) -> NoReturn:
    raise ArgumentTypeError(
        f"the epilogue gives a traced value to {function}; expected operators and Falchion's own functions, "
        "such as fl.exp and fl.where"
    )


def as_number(x: Any) -> Number | None:
    """A Python or NumPy scalar as a plain Python one."""
    if type(x) in _SCALAR_TYPES:
        return _SCALAR_TYPES[type(x)](x)
    for kind, others in ((bool, ()), (int, np.integer), (float, np.floating)):
        if isinstance(x, (kind, others)):
            return kind(x)
    return None


def as_operand(x: Any) -> Term | Number:
    if isinstance(x, Value) and x.builder:  # Reading it refuses a value of another trace.
        return x.term
    number = as_number(x)
    if number is not None:
        return check_constant(number)
    if hasattr(x, "shape") or hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__"):
        raise ArgumentTypeError(
            f"the epilogue uses an array ({type(x).__name__}) that it captured; make it a parameter and pass "
            'it in args, as in epilogue=lambda accum, bias: accum + bias, args={"bias": bias}'
        )
    raise ArgumentTypeError(f"the epilogue has a {type(x).__name__} where a traced value or a number belongs")


def as_term(builder: Builder, x: Any) -> Term:
    operand = as_operand(x)
    if isinstance(operand, Term):
        return operand
    return constant(operand, common_type([operand], builder.float_type))


def apply(builder: Builder, op: str, given: list[Any]) -> Value:
    """A row of the table."""
    operands = [as_operand(x) for x in given]
    kinds = [operand.dtype if isinstance(operand, Term) else operand for operand in operands]
    cheaper = _cheaper_form(builder, op, given, operands)
    if cheaper is not None:
        return cheaper
    types, result = types_of(op, kinds, builder.float_type)
    terms = [_as_type(builder, operand, dtype) for operand, dtype in zip(operands, types, strict=True)]
    return Value(builder, builder.combine(op, result, terms))


def _as_type(builder: Builder, operand: Term | Number, dtype: DType) -> Term:
    if not isinstance(operand, Term):
        return constant(operand, dtype)
    if dtype is F64 and operand.dtype is F32 and (wide := _in_f64(operand, {})):
        return wide
    return operand if operand.dtype is dtype else builder.combine("cast", dtype, [operand])


def _in_f64(term: Term, done: dict[Term, Term | None]) -> Term | None:
    """An f32 value made from scalars and constants alone, which were never meant to be f32."""
    if not term.dtype.is_float:
        return term if term.dtype is BOOL or not term.shape else None
    if term.stored or term.place or term.op not in (*OPERATIONS, "constant", "scalar", "cast"):
        return None
    if term not in done:
        operands = [x for operand in term.operands if (x := _in_f64(operand, done))]
        whole = len(operands) == len(term.operands)
        done[term] = replace(term, dtype=F64, operands=tuple(operands)) if whole else None
    return done[term]


def _cheaper_form(builder: Builder, op: str, given: list[Any], operands: list[Term | Number]) -> Value | None:
    """Rewrites that a compiler may not make, for expressions that are common in epilogues."""
    first, last = operands[0], operands[-1]
    if op == "power":
        return _power(builder, given[0], first, last)
    if op == "divide" and not isinstance(last, Term):
        mantissa, exponent = math.frexp(last)
        if abs(mantissa) == 0.5 and abs(exponent) < 126:
            return apply(builder, "multiply", [given[0], 1 / last])
    if op == "add":
        # Adding 1 discards erf's relative accuracy near zero, which is a third of its cost.
        for one, term in ((first, last), (last, first)):
            if one == 1 and isinstance(term, Term) and term.op == "erf" and term.operands:
                return Value(builder, builder.combine("one_plus_erf", term.dtype, term.operands))
    return None


def _power(builder: Builder, x: Any, base: Term | Number, exponent: Term | Number) -> Value | None:
    kinds = [operand.dtype if isinstance(operand, Term) else operand for operand in (base, exponent)]
    dtype = common_type(kinds, builder.float_type)
    if not dtype.is_float and (isinstance(exponent, Term) or exponent < 0):
        raise ArgumentTypeError(
            "the epilogue raises an integer to a traced or negative integer power; "
            "expected a float on either side, or 1 << n for a power of two"
        )
    if isinstance(exponent, Term):
        return None
    x = Value(builder, replace(_as_type(builder, base, dtype), stored=None))
    if exponent in (0.5, -0.5):
        return apply(builder, "sqrt" if exponent > 0 else "rsqrt", [x])
    if exponent == 0:
        return apply(builder, "where", [True, 1, x])
    if exponent in (-1, -2):
        return apply(builder, "divide", [1, x**-exponent])
    if dtype.is_float and exponent not in range(1, MAX_MULTIPLIED_POWER + 1):
        return None
    product: Value = x
    for bit in bin(int(exponent))[3:]:
        product = product * product * x if bit == "1" else product * product
    return product
