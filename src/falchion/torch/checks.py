"""What the operators ask of their tensors, beyond what a plain call does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT

INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def exceeds(size: Any, most: int = MAX_EXTENT) -> bool:
    """False for a size that is being traced. A guard on it would narrow an export's dynamic range."""
    return not isinstance(size, Tensor) and statically_known_true(size > most)


def check_device(a: Tensor, b: Tensor, names: tuple[str, str]) -> None:
    if a.device != b.device:
        raise ArgumentError(
            f"{names[0]} is on {a.device} and {names[1]} is on {b.device}; expected one device"
        )


def check_layer(x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int | None = None) -> None:
    """`outputs` is the length of the bias, if that is not the weight's."""
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_device(x, tensor, ("x", name))
            if tensor.dtype != x.dtype or not x.is_floating_point():
                raise ArgumentTypeError(
                    f"x has type {x.dtype} and {name} has type {tensor.dtype}; expected one floating type"
                )
    _check_bias(bias, weight.shape[:1] if outputs is None else (outputs,))


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_linear_shapes(x.shape, weight, None)
    check_layer(x, weight, bias)


def check_linear_shapes(x: Sequence[int], weight: Any, bias: Tensor | None) -> None:
    if len(weight.shape) != 2 or tuple(x[-1:]) != tuple(weight.shape[1:]):
        raise ArgumentError(
            f"x has shape {tuple(x)} and weight has shape {tuple(weight.shape)}; "
            "expected (..., inputs) and (outputs, inputs)"
        )
    _check_bias(bias, weight.shape[:1])


def _check_bias(bias: Tensor | None, shape: Sequence[int]) -> None:
    if bias is not None and tuple(bias.shape) != tuple(shape):
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; expected {tuple(shape)}")
