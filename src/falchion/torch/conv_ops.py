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
from falchion.torch.fake import Invocation
from falchion.torch.gradients import before_activation, check_first_order
from falchion.torch.registry import Shortcut
from falchion.torch.sites import CallSite

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, int groups"


def operator_of(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Operator:
    sides = (tuple(padding[:2]), tuple(padding[2:])) if padding else "same"
    return rules("fprop", (), None, tuple(stride), sides, tuple(dilation), groups, "NCHW")


@CallSite
def _layer(
    x: Tensor, weight: Tensor, bias: Any, with_slope: bool, activation: Any, operator: Any
) -> Invocation:
    check_layer(x, weight, bias)
    recipe = forward_recipe(bias is not None, activation, with_slope)
    args = None if bias is None else {"bias": bias[:, None, None]}
    return Invocation("conv2d", x, weight, epilogue=recipe, args=args, **operator.keywords)


@CallSite
def _gradient(dz: Tensor, other: Tensor, side: int, shape: Sequence[int], operator: Operator) -> Any:
    return operator.gradient(Invocation, side, dz, other, shape)


def _forward(
    x: Tensor, weight: Tensor, bias: Any, with_slope: bool, activation: str | None, *geometry: Any
) -> tuple[Any, Any]:
    results = _layer((x, weight, bias), with_slope, activation, operator_of(*geometry))
    return results[0], results[1] if with_slope else None


def _backward(
    dz: Tensor, x: Tensor, weight: Tensor, with_dx: bool, with_dweight: bool, *geometry: Any
) -> tuple[Any, Any]:
    operator = operator_of(*geometry)
    return (
        _gradient((dz, weight), 0, x.shape, operator)[0] if with_dx else None,
        _gradient((dz, x), 1, weight.shape, operator)[0] if with_dweight else None,
    )


CONV2D_FORWARD = Shortcut(
    f"conv2d_forward(Tensor x, Tensor weight, Tensor? bias, bool with_slope, str? activation, {_GEOMETRY}) "
    "-> (Tensor, Tensor)",
    _forward,
)
CONV2D_BACKWARD = Shortcut(
    f"conv2d_backward(Tensor dz, Tensor x, Tensor weight, bool with_dx, bool with_dweight, {_GEOMETRY}) "
    "-> (Tensor, Tensor)",
    _backward,
)


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, activation: str | None, *geometry: Any
    ) -> Any:
        y, slope = CONV2D_FORWARD.below_autograd(
            x, weight, bias, activation is not None, activation, *geometry
        )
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
        dx, dweight = CONV2D_BACKWARD.below_autograd(
            dz.permute(CHANNELS_FIRST), x, weight, *needs[:2], *ctx.geometry
        )
        return dx, dweight, dbias, None, None, None, None, None


CONV2D = Shortcut(
    f"conv2d(Tensor x, Tensor weight, Tensor? bias, str? activation, {_GEOMETRY}) -> Tensor",
    lambda x, weight, bias, *others: _forward(x, weight, bias, False, *others)[0],
    _Conv2d,
)
