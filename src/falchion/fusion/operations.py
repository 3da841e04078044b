"""The tables of elementwise operations and of reducers, with their types, C++, NumPy and derivatives."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from falchion.core.dtypes import BOOL, DTYPES, F64, I32, I64, U32, DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Node
from falchion.fusion import derivatives as d
from falchion.fusion.derivatives import Derivative

Array = NDArray[Any]
Number = bool | int | float
_SCALAR_TYPES = {dtype.numpy.type: float if dtype.is_float else int for dtype in DTYPES} | {np.bool_: bool}


class Rule(Enum):
    """What an operation does with the common type of its operands."""

    ANY = auto()  # Computes in it.
    NUMBER = auto()  # Likewise, but bool counts as i32.
    FLOAT = auto()  # Makes it a float.
    BITS = auto()  # Refuses a float.
    SHIFT = auto()  # Refuses a float, and bool counts as i32.
    COMPARE = auto()  # Computes in it and gives bool.
    SELECT = auto()  # Takes the first operand as bool, and gives the common type of the others.


@dataclass(frozen=True)
class Elementwise:
    rule: Rule
    numpy: Callable[..., Any]  # Floats are given as f64, and the result is rounded once.
    # {0} is the first operand, {T} the result's type, {f} C's suffix for it and {p} CUDA's prefix.
    cpp: str
    integer_cpp: str | None = None  # For integers and bool, where that differs.
    operator: str = ""  # Python's, as "sub" stands for `__sub__`.
    derivative: Derivative | None = None  # For floats.
    is_function: bool = False  # Its cost: many instructions rather than one or two.

    @property
    def arity(self) -> int:
        return sum(f"{{{position}}}" in self.cpp for position in range(3))


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.flat), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array) -> Any:
    return x * (_each(math.erfc, -math.sqrt(0.5) * x) / 2)


def _gelu_tanh(x: Array) -> Any:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _function(
    numpy: Callable[..., Any], cpp: str, derivative: Derivative, operator: str = "", rule: Rule = Rule.FLOAT
) -> Elementwise:
    return Elementwise(rule, numpy, cpp, operator=operator, derivative=derivative, is_function=True)


def _rounding(ufunc: np.ufunc) -> Elementwise:
    cpp = ufunc.__name__ + "{f}({0})"
    return Elementwise(Rule.ANY, lambda x: ufunc(x) if x.dtype.kind == "f" else x, cpp, "{0}", "", d.flat)


def _arithmetic(ufunc: np.ufunc, operator: str, derivative: Derivative, rule: Rule = Rule.ANY) -> Elementwise:
    cpp = f"__{{p}}{operator}_rn({{0}}, {{1}})", f"math::wrapping_{ufunc.__name__}({{0}}, {{1}})"
    return Elementwise(rule, ufunc, *cpp, operator, derivative)


def _extreme(ufunc: np.ufunc, derivative: Derivative) -> Elementwise:
    return Elementwise(Rule.ANY, ufunc, f"math::{ufunc.__name__}({{0}}, {{1}})", derivative=derivative)


# Where NumPy has a ufunc, its name is used, so that calls such as np.exp find their row.
OPERATIONS: dict[str, Elementwise] = {
    "add": _arithmetic(np.add, "add", d.add),
    "subtract": _arithmetic(np.subtract, "sub", d.subtract, Rule.NUMBER),
    "multiply": _arithmetic(np.multiply, "mul", d.multiply),
    "negative": Elementwise(
        Rule.NUMBER, np.negative, "(-{0})", "math::wrapping_negate({0})", "neg", d.negative
    ),
    "absolute": Elementwise(
        Rule.ANY, np.absolute, "fabs{f}({0})", "math::wrapping_abs({0})", "abs", d.absolute
    ),
    "divide": _function(np.divide, "math::divide({0}, {1})", d.divide, "truediv"),
    "floor_divide": _function(
        np.floor_divide, "math::floor_divide({0}, {1})", d.flat, "floordiv", Rule.NUMBER
    ),
    "remainder": _function(np.remainder, "math::remainder({0}, {1})", d.remainder, "mod", Rule.NUMBER),
    "power": _function(np.float_power, "pow{f}({0}, {1})", d.power, "pow"),
    "maximum": _extreme(np.maximum, d.maximum),
    "minimum": _extreme(np.minimum, d.minimum),
    "clamp_min": _extreme(np.maximum, d.clamp_min),
    "clamp_max": _extreme(np.minimum, d.clamp_max),
    "relu": Elementwise(
        Rule.NUMBER, lambda x: np.maximum(x, 0), "math::maximum({0}, {T}(0))", derivative=d.relu
    ),
    "equal": Elementwise(Rule.COMPARE, np.equal, "({0} == {1})", operator="eq"),
    "not_equal": Elementwise(Rule.COMPARE, np.not_equal, "({0} != {1})", operator="ne"),
    "less": Elementwise(Rule.COMPARE, np.less, "({0} < {1})", operator="lt"),
    "less_equal": Elementwise(Rule.COMPARE, np.less_equal, "({0} <= {1})", operator="le"),
    "greater": Elementwise(Rule.COMPARE, np.greater, "({0} > {1})", operator="gt"),
    "greater_equal": Elementwise(Rule.COMPARE, np.greater_equal, "({0} >= {1})", operator="ge"),
    "where": Elementwise(Rule.SELECT, np.where, "({0} ? {1} : {2})", derivative=d.where),
    "bitwise_and": Elementwise(Rule.BITS, np.bitwise_and, "{T}({0} & {1})", operator="and"),
    "bitwise_or": Elementwise(Rule.BITS, np.bitwise_or, "{T}({0} | {1})", operator="or"),
    "bitwise_xor": Elementwise(Rule.BITS, np.bitwise_xor, "{T}({0} ^ {1})", operator="xor"),
    "invert": Elementwise(Rule.BITS, np.invert, "math::invert({0})", operator="invert"),
    "left_shift": Elementwise(Rule.SHIFT, np.left_shift, "math::shift_left({0}, {1})", operator="lshift"),
    "right_shift": Elementwise(Rule.SHIFT, np.right_shift, "math::shift_right({0}, {1})", operator="rshift"),
    **{ufunc.__name__: _rounding(ufunc) for ufunc in (np.rint, np.floor, np.ceil, np.trunc)},
    "exp": _function(np.exp, "exp{f}({0})", d.exp),
    "log": _function(np.log, "log{f}({0})", d.log),
    "sin": _function(np.sin, "math::sin({0})", d.sin),
    "cos": _function(np.cos, "math::cos({0})", d.cos),
    "sqrt": _function(np.sqrt, "math::sqrt({0})", d.sqrt),
    "rsqrt": _function(lambda x: 1 / np.sqrt(x), "math::rsqrt({0})", d.rsqrt),
    "erf": _function(lambda x: _each(math.erf, x), "math::erf({0})", d.erf),
    "one_plus_erf": _function(lambda x: _each(math.erfc, -x), "math::one_plus_erf({0})", d.erf),
    "tanh": _function(np.tanh, "tanh{f}({0})", d.by_slope(d.tanh)),
    "sigmoid": _function(_sigmoid, "math::sigmoid({0})", d.by_slope(d.sigmoid)),
    "silu": _function(lambda x: x * _sigmoid(x), "math::silu({0})", d.by_slope(d.silu)),
    "gelu": _function(_gelu, "math::gelu({0})", d.by_slope(d.gelu)),
    "gelu_tanh": _function(_gelu_tanh, "math::gelu_tanh({0})", d.by_slope(d.gelu_tanh)),
    "hardswish": Elementwise(
        Rule.FLOAT, lambda x: x * (np.clip(x + 3, 0, 6) / 6), "math::hardswish({0})", derivative=d.hardswish
    ),
}
# These differ from another row, given any further operands, only in their derivative at a tie. Unless a
# trace is to be differentiated it has that row instead, so that the two share nodes and kernels.
TIE_VARIANTS: dict[str, tuple[Any, ...]] = {
    "relu": ("maximum", 0),
    "clamp_min": ("maximum",),
    "clamp_max": ("minimum",),
}


class Reducer(NamedTuple):
    combine: np.ufunc  # Of two partial results. If it has no identity, an empty axis is refused.
    cpp: str  # The same, as a struct of reducers.cuh.
    selects: bool  # Whether the result is one of the elements, so that an integer keeps its type.
    # Takes `f`, the result's gradient, the result, an element, and a function that sums over the elements.
    derivative: Callable[..., Any] | None = None
    state: int = 1  # A partial result's size, in elements.
    is_shifted: bool = False  # Whether the greatest element is first subtracted from each.

    @property
    def gives_index(self) -> bool:
        return self.selects and self.state > 1


REDUCERS = {
    "sum": Reducer(np.add, "SumOf", False, d.sum_of),
    "max": Reducer(np.maximum, "MaxOf", True, d.extreme_of),
    "min": Reducer(np.minimum, "MinOf", True, d.extreme_of),
    "logsumexp": Reducer(np.logaddexp, "LogSumExpOf", False, d.logsumexp_of, state=2),
    "shifted_logsumexp": Reducer(np.logaddexp, "ShiftedLogSumExpOf", False, state=2, is_shifted=True),
    "argmax": Reducer(np.maximum, "ArgMaxOf", True, state=2),
    "argmin": Reducer(np.minimum, "ArgMinOf", True, state=2),
}


def partial_type(reduction: str, dtype: DType, float_type: DType) -> DType:
    """The type of a reduction's partial results, given its operand's."""
    if dtype.is_float or REDUCERS[reduction].combine is np.logaddexp:
        return dtype if dtype is F64 else float_type
    return I64 if dtype in (U32, I64) else I32


def as_number(x: Any) -> Number | None:
    """A Python or NumPy scalar as a plain Python one."""
    if type(x) in _SCALAR_TYPES:
        return _SCALAR_TYPES[type(x)](x)
    for kind, others in ((bool, ()), (int, np.integer), (float, np.floating)):
        if isinstance(x, (kind, others)):
            return kind(x)
    return None


def common_type(operands: Sequence[DType | Number], float_type: DType) -> DType:
    """The type that holds every operand. A Python number widens it only if its kind or size demands that."""
    strong = [operand for operand in operands if isinstance(operand, DType)]
    if any(dtype.is_float for dtype in strong) or any(isinstance(operand, float) for operand in operands):
        return F64 if F64 in strong else float_type
    common = functools.reduce(_promoted, strong, BOOL)
    for number in operands:
        if isinstance(number, int) and not isinstance(number, bool):
            holders = [dtype for dtype in (common, I32, I64) if _holds(dtype, number)]
            if not holders:
                raise ArgumentError(f"the constant {number} is too large; expected one that fits int64")
            common = _promoted(common, holders[0])
    return common


@functools.cache
def _promoted(first: DType, second: DType) -> DType:
    return as_dtype(np.result_type(first.numpy, second.numpy), "an operand")


def _holds(dtype: DType, number: int) -> bool:
    return dtype is not BOOL and np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max


def types_of(op: str, operands: Sequence[DType | Number], float_type: DType) -> tuple[list[DType], DType]:
    """The type that each operand is converted to, and the result's."""
    rule = OPERATIONS[op].rule
    if rule is Rule.SELECT:
        common = common_type(operands[1:], float_type)
        return [BOOL, common, common], common
    common = common_type([*operands, 0.0] if rule is Rule.FLOAT else operands, float_type)
    if common.is_float and rule in (Rule.BITS, Rule.SHIFT):
        raise ArgumentTypeError(
            f"{op} was given a float; expected integers or bool (fl.bitcast gives a float's bits, "
            "and comparisons need brackets: (x > 0) & (x < 1))"
        )
    if common is BOOL and rule in (Rule.NUMBER, Rule.SHIFT):
        common = I32
    return [common] * len(operands), BOOL if rule is Rule.COMPARE else common


def check_bitcast(source: DType, target: DType) -> None:
    if source.size != target.size or BOOL in (source, target):
        raise ArgumentTypeError(
            f"cannot bitcast {source.numpy} to {target.numpy}; expected two number types of one size"
        )


def check_take(table: Sequence[int], index: DType) -> None:
    """`table` is its shape."""
    if len(table) != 1 or not table[0]:
        raise ArgumentError(f"the table of fl.take has shape {table}; expected a vector that is not empty")
    if index.is_float or index is BOOL:
        raise ArgumentTypeError(
            f'the index of fl.take has type {index.numpy}; expected integers, as .astype("i32") gives'
        )


def check_constant(number: Number) -> Number:
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise ArgumentError(
            f"a constant integer of {number.bit_length()} bits is too large; expected one that fits float64"
        )
    return number


def constant_node(number: Number, dtype: DType) -> Node:
    return _constant_node(number, math.copysign(1, number), dtype)


@functools.lru_cache(maxsize=1024, typed=True)
def _constant_node(number: Number, sign: float, dtype: DType) -> Node:
    """`sign` keeps -0.0 apart from 0.0 in the cache."""
    with np.errstate(over="ignore"):
        bits = np.array(number, dtype.numpy).view(f"u{dtype.size}")
    return Node("constant", dtype, detail=int(bits))


def constant_value(node: Node) -> Array:
    return np.array(node.detail, f"u{node.dtype.size}").view(node.dtype.numpy)
