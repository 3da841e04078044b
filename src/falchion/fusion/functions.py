"""What epilogues are written with. Each takes traced values, numbers, or real NumPy and PyTorch arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from falchion.core.errors import ArgumentError
from falchion.fusion import eager
from falchion.fusion.value import Value, on_current_tape, type_name, view

__all__ = [
    "abs",
    "argmax",
    "argmin",
    "bitcast",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "cuda",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hardswish",
    "identity",
    "index",
    "leaky_relu",
    "log",
    "logsumexp",
    "max",
    "maximum",
    "min",
    "minimum",
    "permute",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "shifted_logsumexp",
    "sigmoid",
    "silu",
    "sin",
    "split",
    "sqrt",
    "stack",
    "sum",
    "take",
    "tanh",
    "trunc",
    "where",
]

Axes = int | Sequence[int] | None


def elementwise(op: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Value):
            return Value(op, operands)
    return eager.apply(op, operands)


def _unary(name: str, doc: str, op: str = "") -> Callable[[Any], Any]:
    """The public function for a row of `OPERATIONS`, which has the same name unless `op` is given."""

    def function(x: Any) -> Any:
        return elementwise(op or name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _reduce(reduction: str, x: Any, axis: Axes, keepdims: bool) -> Any:
    if isinstance(x, Value):
        return Value(reduction, (x,), axis, keepdims)
    return eager.reduce(reduction, x, axis, keepdims)


abs = _unary("abs", "The magnitude.", "absolute")
round = _unary("round", "The nearest whole number, with ties to even.", "rint")
floor = _unary("floor", "Rounds down.")
ceil = _unary("ceil", "Rounds up.")
trunc = _unary("trunc", "Rounds toward zero.")
exp = _unary("exp", "e to the power of `x`.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine of an angle in radians, however large.")
cos = _unary("cos", "The cosine of an angle in radians, however large.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
erf = _unary("erf", "The error function.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")
hardswish = _unary("hardswish", "`x * clip(x + 3, 0, 6) / 6`.")


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` is not zero, and `y` elsewhere."""
    return elementwise("where", condition, x, y)


def maximum(x: Any, y: Any) -> Any:
    """The greater of each two elements, or NaN if either is."""
    return elementwise("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The lesser of each two elements, or NaN if either is."""
    return elementwise("minimum", x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`x` limited to a range, of which either end may be None. NaN stays NaN."""
    x = x if min is None else elementwise("clamp_min", x, min)
    return x if max is None else elementwise("clamp_max", x, max)


def identity(x: Any) -> Any:
    """No activation."""
    return x


def relu(x: Any) -> Any:
    """`maximum(x, 0)`, but with a derivative of zero at zero."""
    return elementwise("relu", x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return where(elementwise("greater", x, 0), x, elementwise("multiply", x, negative_slope))


def gelu(x: Any, approximate: str = "none") -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` the tanh form, as in PyTorch."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate is {approximate!r}; expected "none" or "tanh"')
    return elementwise("gelu" if approximate == "none" else "gelu_tanh", x)


def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    return x.bitcast(dtype) if isinstance(x, Value) else eager.bitcast(x, dtype)


def take(table: Any, i: Any) -> Any:
    """`table[i]`, for a vector in `args` and integers, which are clamped to its ends."""
    if isinstance(table, Value) or isinstance(i, Value):
        return Value("take", (table, i))
    return eager.take(table, i)


def index(axis: int) -> Any:
    """Each element's coordinate along an axis of `accum`, as int32. Beside paired columns it counts pairs."""
    return on_current_tape("index", (), axis)


def cuda(expression: str, dtype: Any, /, **inputs: Any) -> Any:
    """A CUDA C++ expression of type `dtype`, computed for each element. It names `inputs` and `p.bound`.

    Narrow floats arrive as float. The text is compiled as it is: it is code, and must be trusted as such.
    """
    return on_current_tape(
        "cuda", tuple(inputs.values()), expression, type_name(dtype, "fl.cuda"), tuple(inputs)
    )


def reshape(x: Any, new_shape: Sequence[int]) -> Any:
    """The same elements in C order under a new shape, of which one extent may be -1."""
    if isinstance(x, Value):
        return view(x, "reshape", new_shape)
    return eager.on_host(lambda array: np.reshape(array, new_shape), x)


def permute(x: Any, indices: Sequence[int]) -> Any:
    """Axis `i` of the result is axis `indices[i]` of `x`."""
    if isinstance(x, Value):
        return view(x, "permute", indices)
    return eager.on_host(lambda array: np.transpose(array, indices), x)


def split(x: Any, sections: int, axis: int = 0) -> tuple[Any, Any]:
    """The two halves of an axis: of the columns, or of an axis that `reshape` made from them."""
    if not isinstance(sections, int) or sections != 2:
        raise ArgumentError(
            f"fl.split was asked for {sections!r} sections; expected 2, as in fl.split(x, 2, -1)"
        )
    if isinstance(x, Value):
        return view(x, "split", axis, 0), view(x, "split", axis, 1)
    return eager.split(x, axis, 0), eager.split(x, axis, 1)


def _join(op: str, values: Sequence[Any], axis: int) -> Any:
    if not isinstance(values, (tuple, list)) or len(values) != 2:
        raise ArgumentError(f"fl.{op} takes a list of two values, as in fl.{op}([u, v], -1)")
    if isinstance(values[0], Value) or isinstance(values[1], Value):
        return Value(op, tuple(values), axis)
    return eager.join(op, values, axis)


def concatenate(values: Sequence[Any], axis: int = 0) -> Any:
    """Two values of one shape, end to end along an axis. Either may be a number."""
    return _join("concatenate", values, axis)


def stack(values: Sequence[Any], axis: int = 0) -> Any:
    """Two values of one shape, along a new axis. Either may be a number."""
    return _join("stack", values, axis)


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The sum along some axes, or all.

    An epilogue can return any reduction, and compute with one over at most 256 neighbouring columns.
    """
    return _reduce("sum", x, axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The greatest element along some axes, or all."""
    return _reduce("max", x, axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The least element along some axes, or all."""
    return _reduce("min", x, axis, keepdims)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` along some axes, or all. It never overflows."""
    return _reduce("logsumexp", x, axis, keepdims)


def shifted_logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """`logsumexp(x - max(x))`. With `max`, it gives a softmax that is accurate however large x is."""
    return _reduce("shifted_logsumexp", x, axis, keepdims)


def argmax(x: Any, axis: int, keepdims: bool = False) -> Any:
    """Where along one axis the greatest element is, as int64: the first of equals, or the first NaN."""
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Any, axis: int, keepdims: bool = False) -> Any:
    """Where along one axis the least element is, as int64: the first of equals, or the first NaN."""
    return _reduce("argmin", x, axis, keepdims)


def unless_zero(scalar: Any, array: Any) -> Any:
    """`array`, but zero while `scalar` is. If both come straight from `args`, it is then not even read."""
    if isinstance(scalar, Value) and isinstance(array, Value):
        return Value("unless_zero", (scalar, array))
    return where(scalar, array, 0)
