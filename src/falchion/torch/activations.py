"""The epilogues of the differentiable operators.

The forward pass stores an activation's slope, which shares most of its arithmetic with the value. The
backward pass then needs little but a multiply, so its epilogue is short enough to hide behind the next tile.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.nn import functional as F

from falchion.core.errors import ArgumentError
from falchion.fusion import derivatives
from falchion.fusion import functions as fl
from falchion.fusion.recipe import Recipe, record

# Each gives its value and its slope.
ACTIVATIONS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "relu": lambda f, z: (fl.relu(z), fl.where(z <= 0, 0.0, 1.0)),
    "gelu": derivatives.gelu,
    "gelu_tanh": derivatives.gelu_tanh,
    "silu": derivatives.silu,
    "sigmoid": derivatives.sigmoid,
    "tanh": derivatives.tanh,
}
# What the derivatives compute with, for traced values.
_FUNCTIONS = SimpleNamespace(
    exp=fl.exp, sigmoid=fl.sigmoid, tanh=fl.tanh, one_plus_erf=lambda x: 1 + fl.erf(x)
)


def check_activation(activation: Any) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ArgumentError(f"activation is {activation!r}; expected None or one of {list(ACTIVATIONS)}")


def value_and_slope(z: Any, activation: str | None) -> tuple[Any, Any]:
    return (z, 1.0) if activation is None else ACTIVATIONS[activation](_FUNCTIONS, z)


def activated(z: Any, activation: str | None) -> Any:
    return value_and_slope(z, activation)[0]


def gated_gradients(dhidden: Any, gate: Any, up: Any, activation: str | None) -> tuple[Any, Any, Any]:
    """For `hidden = activation(gate) * up`: the gradients of gate and up, and hidden itself."""
    value, slope = value_and_slope(gate, activation)
    return dhidden * up * slope, dhidden * value, value * up


def activated_by_torch(z: Any, activation: str | None) -> Any:
    if activation == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return z if activation is None else getattr(F, activation)(z)


@functools.cache
def forward_recipe(has_bias: bool, activation: str | None, with_slope: bool) -> Recipe:
    check_activation(activation)

    def epilogue(accum: Any, bias: Any = None) -> Any:
        z = accum + bias if has_bias else accum
        return value_and_slope(z, activation) if activation and with_slope else (activated(z, activation),)

    return record(epilogue, ["bias"] * has_bias)


@functools.cache
def backward_recipe(names: tuple[str, ...], with_sum: bool) -> Recipe:
    """Gives the gradient before the activation, if there is one, and then its sum over rows.

    `names` may have "slope", and "dy" if that takes the accumulator's place.
    """

    def epilogue(accum: Any, dy: Any = None, slope: Any = None) -> Any:
        dz = accum if dy is None else dy
        if slope is not None:  # ReLU stops even an infinite gradient, as a square root after it gives.
            dz = fl.where(slope == 0, 0.0, dz * slope)
        return [dz] * (dz is not dy) + [fl.sum(dz, 0)] * with_sum

    return record(epilogue, names)
