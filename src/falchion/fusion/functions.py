"""What epilogues are written with. Each takes traced values, numbers, or real NumPy and PyTorch arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError
from falchion.core.prologue import check_identifier
from falchion.fusion import eager, shaping
from falchion.fusion.builder import CURRENT
from falchion.fusion.symbol import Symbol, is_recording, type_name
from falchion.fusion.value import Value, apply, as_term

__all__ = [
    "abs",
    "bitcast",
    "ceil",
    "clip",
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
    "max",
    "maximum",
    "min",
    "minimum",
    "permute",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "sigmoid",
    "silu",
    "sqrt",
    "sum",
    "tanh",
    "trunc",
    "where",
]

Axes = int | Sequence[int] | None


def elementwise(op: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Value):
            return apply(operand.builder, op, list(operands))
        if isinstance(operand, Symbol):
            return Symbol(op, operands)
    return eager.apply(op, operands)


def _reduce(reduction: str, x: Any, axis: Axes, keepdims: bool) -> Any:
    if isinstance(x, Value):
        return Value(x.builder, shaping.reduce(x.builder, reduction, x.term, axis, keepdims))
    if isinstance(x, Symbol):
        return Symbol(reduction, (x,), axis, keepdims)
    return eager.reduce(reduction, x, axis, keepdims)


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
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def abs(x: Any) -> Any:
    """The magnitude."""
    return elementwise("absolute", x)


def round(x: Any) -> Any:
    """The nearest whole number, with ties to even."""
    return elementwise("rint", x)


def floor(x: Any) -> Any:
    """Rounds down."""
    return elementwise("floor", x)


def ceil(x: Any) -> Any:
    """Rounds up."""
    return elementwise("ceil", x)


def trunc(x: Any) -> Any:
    """Rounds toward zero."""
    return elementwise("trunc", x)


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return elementwise("exp", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return elementwise("log", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return elementwise("sqrt", x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return elementwise("rsqrt", x)


def erf(x: Any) -> Any:
    """The error function."""
    return elementwise("erf", x)


def identity(x: Any) -> Any:
    """No activation."""
    return x


def relu(x: Any) -> Any:
    """`maximum(x, 0)`."""
    return maximum(x, 0)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return where(elementwise("greater", x, 0), x, elementwise("multiply", x, negative_slope))


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return elementwise("tanh", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return elementwise("sigmoid", x)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return elementwise("silu", x)


def hardswish(x: Any) -> Any:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return elementwise("hardswish", x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` the tanh form, as in PyTorch."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate is {approximate!r}; expected "none" or "tanh"')
    return elementwise("gelu" if approximate == "none" else "gelu_tanh", x)


def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    return x.bitcast(dtype) if isinstance(x, (Value, Symbol)) else eager.bitcast(x, dtype)


def index(axis: int) -> Any:
    """Each element's coordinate along an axis of `accum`, as int32. Beside paired columns it counts pairs."""
    if is_recording():
        return Symbol("index", (), axis)
    builder = CURRENT.get()
    if builder is None:
        raise ArgumentError("fl.index was called outside an epilogue, where there are no elements to count")
    return Value(builder, shaping.index(builder, axis))


def cuda(expression: str, dtype: Any, /, **inputs: Any) -> Any:
    """A CUDA C++ expression of type `dtype`, computed for each element. It names `inputs` and `p.bound`.

    Narrow floats arrive as float. The text is compiled as it is: it is code, and must be trusted as such.
    """
    if is_recording():
        return Symbol("cuda", tuple(inputs.values()), expression, type_name(dtype), tuple(inputs))
    builder = CURRENT.get()
    if builder is None:
        raise ArgumentError("fl.cuda was called outside an epilogue or a prologue, where no kernel runs it")
    if not isinstance(expression, str) or not expression.strip() or len(expression.splitlines()) > 1:
        raise ArgumentError(f"the expression of fl.cuda is {expression!r}; expected one line of C++")
    for name in inputs:
        check_identifier(name, "an input of fl.cuda")
    terms = {name: as_term(builder, x) for name, x in inputs.items()}
    parameters = ", ".join(f"Wide<{term.dtype}> {name}" for name, term in terms.items())
    end = "\n" if "//" in expression else ""  # A comment would hide the rest of the line.
    code, target = f"[&]({parameters}) {{ return {expression.strip()}{end}; }}", as_dtype(dtype, "fl.cuda")
    return Value(builder, builder.combine("cuda", target, list(terms.values()), code))


def reshape(x: Any, new_shape: Sequence[int]) -> Any:
    """The same elements in C order under a new shape, of which one extent may be -1."""
    if isinstance(x, Value):
        return Value(x.builder, shaping.reshape(x.builder, x.term, new_shape))
    if isinstance(x, Symbol):
        return Symbol("reshape", (x,), new_shape)
    return eager.on_host(lambda array: np.reshape(array, new_shape), x)


def permute(x: Any, indices: Sequence[int]) -> Any:
    """Axis `i` of the result is axis `indices[i]` of `x`."""
    if isinstance(x, Value):
        return Value(x.builder, shaping.permute(x.builder, x.term, indices))
    if isinstance(x, Symbol):
        return Symbol("permute", (x,), indices)
    return eager.on_host(lambda array: np.transpose(array, indices), x)


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The sum along some axes, or all. An epilogue can return it, but not compute with it."""
    return _reduce("sum", x, axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The greatest element along some axes, or all. An epilogue can return it, but not compute with it."""
    return _reduce("max", x, axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Any:
    """The least element along some axes, or all. An epilogue can return it, but not compute with it."""
    return _reduce("min", x, axis, keepdims)


def unless_zero(scalar: Any, array: Any) -> Any:
    """`array`, but zero while `scalar` is. If both come straight from `args`, it is then not even read."""
    if isinstance(scalar, Symbol) and isinstance(array, Symbol):
        return Symbol("unless_zero", (scalar, array))
    traced = isinstance(scalar, Value) and isinstance(array, Value)
    if traced and scalar.term.op == "scalar" and array.term.op == "input" and not array.term.operands:
        return Value(array.builder, replace(array.term, operands=(scalar.term,)))
    return where(scalar, array, 0)
