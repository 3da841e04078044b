"""The operator `conv2d`, with its gradients. Padding is top, bottom, left and right, or empty for "same"."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST
from falchion.ops.conv import rules
from falchion.ops.operator import Operator
from falchion.torch.activations import forward_recipe
from falchion.torch.checks import check_layer
from falchion.torch.gradients import before_activation, check_first_order
from falchion.torch.invoke import invoke
from falchion.torch.registry import Inner, define

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, int groups"


def operator_of(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Operator:
    sides = (tuple(padding[:2]), tuple(padding[2:])) if padding else "same"
    return rules("fprop", (), None, tuple(stride), sides, tuple(dilation), groups, "NCHW")


def _forward(
    x: Tensor, weight: Tensor, bias: Any, with_slope: bool, activation: str | None, *geometry: Any
) -> tuple[Any, Any]:
    check_layer(x, weight, bias)
    recipe = forward_recipe(bias is not None, activation, with_slope)
    args = None if bias is None else {"bias": bias[:, None, None]}
    results = invoke("conv2d", x, weight, epilogue=recipe, args=args, **operator_of(*geometry).keywords)
    return results[0], results[1] if with_slope else None


def _backward(
    dz: Tensor, x: Tensor, weight: Tensor, with_dx: bool, with_dweight: bool, *geometry: Any
) -> tuple[Any, Any]:
    gradient = operator_of(*geometry).gradient
    return (
        gradient(invoke, 0, dz, weight, x.shape) if with_dx else None,
        gradient(invoke, 1, dz, x, weight.shape) if with_dweight else None,
    )


CONV2D_FORWARD = Inner(
    f"conv2d_forward(Tensor x, Tensor weight, Tensor? bias, bool with_slope, str? activation, {_GEOMETRY}) "
    "-> (Tensor, Tensor)",
    _forward,
)
CONV2D_BACKWARD = Inner(
    f"conv2d_backward(Tensor dz, Tensor x, Tensor weight, bool with_dx, bool with_dweight, {_GEOMETRY}) "
    "-> (Tensor, Tensor)",
    _backward,
)


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, activation: str | None, *geometry: Any
    ) -> Any:
        y, slope = CONV2D_FORWARD(x, weight, bias, activation is not None, activation, *geometry)
        ctx.save_for_backward(x, weight, slope)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("conv2d")
        (x, weight, slope), needs = ctx.saved_tensors, ctx.needs_input_grad
        # All three kernels read it with channels last, so any copy is made once.
        dy = dy.permute(CHANNELS_LAST).contiguous()
        slope = None if slope is None else slope.permute(CHANNELS_LAST)
        dz, dbias = before_activation(dy, slope, needs[2])
        dx, dweight = CONV2D_BACKWARD(dz.permute(CHANNELS_FIRST), x, weight, *needs[:2], *ctx.geometry)
        return dx, dweight, dbias, None, None, None, None, None


CONV2D = define(
    f"conv2d(Tensor x, Tensor weight, Tensor? bias, str? activation, {_GEOMETRY}) -> Tensor",
    lambda x, weight, bias, *others: _forward(x, weight, bias, False, *others)[0],
    _Conv2d.apply,
)
