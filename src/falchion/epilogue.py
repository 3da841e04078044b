"""Activations and traced epilogues for plans, as the CUTLASS Python interface names them.

Every function also takes real NumPy and PyTorch arrays, so an epilogue can serve as its own reference.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from falchion.fusion import functions
from falchion.fusion.functions import exp as exp
from falchion.fusion.functions import gelu as gelu
from falchion.fusion.functions import hardswish as hardswish
from falchion.fusion.functions import identity as identity
from falchion.fusion.functions import leaky_relu as leaky_relu
from falchion.fusion.functions import maximum as maximum
from falchion.fusion.functions import minimum as minimum
from falchion.fusion.functions import permute as permute
from falchion.fusion.functions import relu as relu
from falchion.fusion.functions import reshape as reshape
from falchion.fusion.functions import sigmoid as sigmoid
from falchion.fusion.functions import silu as silu
from falchion.fusion.functions import tanh as tanh
from falchion.plans.linear_combination import ACTIVATIONS
from falchion.plans.visitor import Visitor, reduction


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


if not TYPE_CHECKING:  # Type checkers go by the imports.
    _OWN = (__name__, functions.__name__)
    __all__ = [name for name, x in globals().items() if getattr(x, "__module__", None) in _OWN]
