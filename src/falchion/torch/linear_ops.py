"""The operators `linear` and `mlp`, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from falchion.core.tensor import VECTOR_BYTES
from falchion.ops.gemm import as_matrix
from falchion.torch.activations import backward_recipe, forward_recipe
from falchion.torch.checks import check_linear
from falchion.torch.fake import Invocation
from falchion.torch.gradients import activation_backward, before_activation, check_first_order, kept
from falchion.torch.realign import realigned
from falchion.torch.registry import Shortcut, is_watched
from falchion.torch.sites import CallSite, JointSite


@CallSite
def _layer(x: Tensor, weight: Tensor, bias: Any, with_slope: bool, activation: str | None) -> Invocation:
    check_linear(x, weight, bias)
    recipe = forward_recipe(bias is not None, activation, with_slope)
    return Invocation("matmul", x, weight.t(), epilogue=recipe, args=None if bias is None else {"bias": bias})


@CallSite
def _input_gradient(dz: Tensor, weight: Tensor, slope: Any, with_sum: bool) -> Invocation:
    args = {} if slope is None else {"slope": as_matrix(slope)}
    recipe = backward_recipe(tuple(args), with_sum)
    types = (dz.dtype,) * len(recipe.results)
    return Invocation("matmul", as_matrix(dz), weight, epilogue=recipe, args=args, out_dtype=types)


@CallSite
def _weight_gradient(dz: Tensor, x: Tensor) -> Invocation:
    return Invocation("matmul", as_matrix(dz).t(), as_matrix(x))


_both_gradients = JointSite(("dz", "x", "weight", "slope", "with_sum"), _input_gradient, _weight_gradient)


def _forward(
    x: Tensor, weight: Tensor, bias: Any, with_slope: bool, activation: str | None
) -> tuple[Any, Any]:
    results = _layer((x, weight, bias), with_slope, activation)
    return results[0], results[1] if with_slope else None


def _backward(dz: Tensor, x: Any, weight: Any, slope: Any, with_sum: bool) -> tuple[Any, Any, Any]:
    """dx if the weight is given, and the weight's gradient if x is.

    If x came from an activation with this slope, dx goes on through it, and is summed for its bias.
    """
    if weight is None:
        return None, None if x is None else _weight_gradient((dz, x))[0], None
    shape = dz.shape
    if x is None:
        results, dweight = _input_gradient((dz, weight, slope), with_sum), None
    else:
        if type(dz) is Tensor and (shape[-1] * dz.itemsize % VECTOR_BYTES or not dz.is_contiguous()):
            dz = realigned(as_matrix(dz))
        *results, dweight = _both_gradients((dz, x, weight, slope), with_sum)
    dx = results[0] if len(shape) == 2 else results[0].view(*shape[:-1], weight.shape[1])
    return dx, dweight, results[1] if with_sum else None


LINEAR_FORWARD = Shortcut(
    "linear_forward(Tensor x, Tensor weight, Tensor? bias, bool with_slope, str? activation) "
    "-> (Tensor, Tensor)",
    _forward,
)
LINEAR_BACKWARD = Shortcut(
    "linear_backward(Tensor dz, Tensor? x, Tensor? weight, Tensor? slope, bool with_sum) "
    "-> (Tensor, Tensor, Tensor)",
    _backward,
)


def _gradients(dz: Tensor, x: Any, weight: Any, slope: Any = None, with_sum: bool = False) -> Any:
    if x is None and weight is None:
        return None, None, None
    return LINEAR_BACKWARD.below_autograd(dz, x, weight, slope, with_sum)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, activation: str | None) -> Any:
        y, slope = LINEAR_FORWARD.below_autograd(x, weight, bias, activation is not None, activation)
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None, slope)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (x, weight, slope), with_sum = ctx.saved_tensors, ctx.needs_input_grad[2]
        if torch.is_grad_enabled() or is_watched((dy, x, weight, slope)):
            check_first_order("linear")
            dz, dbias = before_activation(dy, slope, with_sum)
            dx, dweight, _ = _gradients(dz, x, weight)
        else:  # The same kernels. Every Python call here is slow, as autograd's thread has cold caches.
            dz, dbias = (
                activation_backward(dy, slope, with_sum) if with_sum or slope is not None else (dy, None)
            )
            dx, dweight, _ = _backward(dy if slope is None else dz, x, weight, None, False)
        return dx, dweight, dbias, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, activation: str | None) -> Any:
        needs = ctx.needs_input_grad
        hidden, slope = LINEAR_FORWARD.below_autograd(
            x, w1, b1, activation is not None and any(needs[:3]), activation
        )
        y, _ = LINEAR_FORWARD.below_autograd(hidden, w2, b2, False, None)
        first = kept(x, needs[1]), kept(w1, needs[0])
        ctx.save_for_backward(*first, kept(w2, any(needs[:3])), kept(hidden, needs[3]), slope)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("mlp")
        (x, w1, w2, hidden, slope), needs = ctx.saved_tensors, ctx.needs_input_grad
        dz, dw2, db1 = _gradients(dy, hidden, w2, slope, needs[2])
        dx, dw1, _ = _gradients(dz, x, w1)
        _, db2 = before_activation(dy, None, needs[4])
        return dx, dw1, db1, dw2, db2, None


def _linear(x: Tensor, weight: Tensor, bias: Any, activation: str | None) -> Any:
    return _layer((x, weight, bias), False, activation)[0]


def _mlp(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, activation: str | None) -> Any:
    return _linear(_linear(x, w1, b1, activation), w2, b2, None)


LINEAR = Shortcut(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor", _linear, _Linear
)
MLP = Shortcut(
    "mlp(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, str? activation) -> Tensor", _mlp, _Mlp
)
