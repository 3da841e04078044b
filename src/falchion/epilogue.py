"""Activations and traced epilogues for plans, as the CUTLASS Python interface names them.

Every function also takes real NumPy and PyTorch arrays, so an epilogue can serve as its own reference.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from falchion.fusion import functions
from falchion.fusion.functions import (
    exp,
    gelu,
    hardswish,
    identity,
    leaky_relu,
    maximum,
    minimum,
    permute,
    relu,
    reshape,
    sigmoid,
    silu,
    tanh,
)
from falchion.plans.linear_combination import ACTIVATIONS
from falchion.plans.visitor import Visitor, reduction

__all__ = [
    "exp",
    "gelu",
    "get_activations",
    "hardswish",
    "identity",
    "leaky_relu",
    "max",
    "maximum",
    "minimum",
    "multiply_add",
    "permute",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "sum",
    "tanh",
    "trace",
]


def get_activations() -> list[Callable[..., Any]]:
    """The activations that have names."""
    return list(ACTIVATIONS.values())


def trace(fn: Callable[..., Any], example_tensors: Mapping[str, Any]) -> Visitor:
    """An epilogue for `plan.epilogue_visitor`.

    `fn`'s first parameter is `accum`. `example_tensors` maps every parameter, and every variable that `fn`
    returns, to an array, a `Tensor` or a number.
    """
    return Visitor(fn, example_tensors)


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`."""
    return x * y + z


def sum(x: Any, dim: int | Sequence[int] | None = None) -> Any:
    """The sum along `dim`. Under `trace` it is an output, whose shape settles the axes instead."""
    return reduction(functions.sum, x, dim)


def max(x: Any, dim: int | Sequence[int] | None = None) -> Any:
    """The greatest along `dim`. Under `trace` it is an output, whose shape settles the axes instead."""
    return reduction(functions.max, x, dim)
