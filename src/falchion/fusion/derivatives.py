"""The derivatives in the table of operations, with PyTorch's values at kinks, ties and NaN.

Each takes `f`, which has a method for each row of the table, the result's gradient `g`, the result `y` and
the operands. It gives each operand's gradient, or None for zero.
"""

import math
from collections.abc import Callable
from typing import Any

Derivative = Callable[..., tuple[Any, ...]]
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def flat(f: Any, g: Any, y: Any, *operands: Any) -> tuple[Any, ...]:
    return (None,) * len(operands)


def add(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return g, g


def subtract(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return g, -g


def multiply(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return g * b, g * a


def negative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (-g,)


def absolute(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g * f.where(x > 0, 1, f.where(x < 0, -1, 0)),)


def divide(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return g / b, -(g * (y / b))


def remainder(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return g, -(g * (a // b))


def power(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return f.where(b == 0, 0, g * (b * a ** (b - 1))), g * f.where((a == 0) & (b >= 0), 0, y * f.log(a))


def maximum(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    shared = f.where(a == b, g * 0.5, g)
    return f.where(a < b, 0, shared), f.where(a > b, 0, shared)


def minimum(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return maximum(f, g, y, b, a)


def clamp_min(f: Any, g: Any, y: Any, x: Any, bound: Any) -> tuple[Any, ...]:
    return f.where(x >= bound, g, 0), f.where(x < bound, g, 0)


def clamp_max(f: Any, g: Any, y: Any, x: Any, bound: Any) -> tuple[Any, ...]:
    return f.where(x <= bound, g, 0), f.where(x > bound, g, 0)


def relu(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (f.where(x <= 0, 0, g),)


def where(f: Any, g: Any, y: Any, condition: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return None, f.where(condition, g, 0), f.where(condition, 0, g)


def exp(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g * y,)


def log(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g / x,)


def sin(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g * f.cos(x),)


def cos(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (-g * f.sin(x),)


def sqrt(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g / (2 * y),)


def rsqrt(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (-0.5 * g * (y * y * y),)


def erf(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (g * (_ERF_SLOPE * f.exp(-(x * x))),)


def hardswish(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (f.where(x <= -3, 0, f.where(x < 3, g * (x * (1 / 3) + 0.5), g)),)


# These give an activation's value and its slope, which share most of their arithmetic. The layers of
# `fl.torch` store both. In the table, the value `y` is already known.


def tanh(f: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    y = f.tanh(x) if y is None else y
    return y, 1 - y * y


def sigmoid(f: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    y = f.sigmoid(x) if y is None else y
    return y, y - y * y


def silu(f: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    gate = f.sigmoid(x)
    y = x * gate if y is None else y
    return y, gate + (y - y * gate)


def gelu(f: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    gate = 0.5 * f.one_plus_erf(x * math.sqrt(0.5))
    y = x * gate if y is None else y
    return y, gate + x * f.exp(-0.5 * (x * x)) * (2 * math.pi) ** -0.5


def gelu_tanh(f: Any, x: Any, y: Any = None) -> tuple[Any, Any]:
    linear = math.sqrt(8 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    gate = f.sigmoid(x * (square * cubic + linear))
    y = x * gate if y is None else y
    return y, gate + (y - y * gate) * (square * (3 * cubic) + linear)


def by_slope(activation: Callable[..., tuple[Any, Any]]) -> Derivative:
    return lambda f, g, y, x: (g * activation(f, x, y)[1],)


def sum_of(f: Any, g: Any, y: Any, x: Any, total: Any) -> Any:
    return g


def extreme_of(f: Any, g: Any, y: Any, x: Any, total: Any) -> Any:
    """As in `torch.amax`, equal elements share the gradient."""
    return g / total(lambda element: element == y) * f.where(x == y, 1, 0)


def logsumexp_of(f: Any, g: Any, y: Any, x: Any, total: Any) -> Any:
    return g * f.exp(x - y)
