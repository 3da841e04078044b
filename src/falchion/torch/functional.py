"""The functions of `fl.torch`: each checks its arguments, and calls one operator."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, float32

from falchion.ops.arguments import checked_args
from falchion.ops.composite import Composite
from falchion.ops.conv import Padding, Pair, rules
from falchion.torch import fp8
from falchion.torch.activations import check_activation
from falchion.torch.calls import Args, Epilogue, call_convolution, call_with_epilogue, check_tensors, fx_node
from falchion.torch.checks import check_device, check_layer, check_linear, check_linear_shapes
from falchion.torch.composite import call_composite
from falchion.torch.conv_ops import CONV2D
from falchion.torch.linear_ops import LINEAR, MLP
from falchion.torch.matmul_ops import GROUPED_MATMUL, MATMUL
from falchion.torch.registry import autocast

Operand = Tensor | Composite
_OPTIONAL = (Tensor, type(None))


def matmul(a: Operand, b: Operand, *, epilogue: Epilogue = None, args: Args = None) -> Any:
    """`torch.matmul(a, b)`. An epilogue and its `args` are as in `fl.matmul`, and are differentiated too."""
    if isinstance(a, Composite) or isinstance(b, Composite):
        return call_composite("matmul", (a, b), None, None, epilogue, args)
    if tracer := check_tensors({"a": a, "b": b}):
        return fx_node(tracer, matmul, (a, b), epilogue, args)
    if epilogue is None and not args:
        return MATMUL(a, b)
    check_device(a, b, ("a", "b"))
    return call_with_epilogue("matmul", autocast(a, b), None, None, epilogue, args, {})


def grouped_matmul(
    a: Operand, b: Operand, offsets: Tensor, *, epilogue: Epilogue = None, args: Args = None
) -> Any:
    """`fl.grouped_matmul(a, b, offsets=offsets)`, with groups that split M or K."""
    if isinstance(a, Composite) or isinstance(b, Composite):
        return call_composite("grouped_matmul", (a, b, offsets), None, None, epilogue, args)
    if tracer := check_tensors({"a": a, "b": b, "offsets": offsets}):
        return fx_node(tracer, grouped_matmul, (a, b, offsets), epilogue, args)
    if epilogue is None and not args:
        return GROUPED_MATMUL(a, b, offsets)
    check_device(a, b, ("a", "b"))
    return call_with_epilogue("grouped_matmul", autocast(a, b, offsets), None, None, epilogue, args, {})


def linear(
    x: Any,
    weight: Any,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    epilogue: Epilogue = None,
    args: Args = None,
    precision: str | None = None,
) -> Any:
    """`activation(x @ weight.T + bias)`, in one kernel. An epilogue is given that.

    activation  "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None
    precision   "fp8" multiplies in block-scaled fp8, for the gradients too
    """
    if activation is not None:
        check_activation(activation)
    if precision is not None and fp8.is_fp8(precision):
        return _linear_in_fp8(x, weight, bias, activation, epilogue, args)
    are_tensors = isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(bias, _OPTIONAL)
    if not are_tensors and (isinstance(x, Composite) or isinstance(weight, Composite)):
        check_tensors({"bias": bias}, ("bias",))
        check_linear_shapes(x.shape, weight, bias)
        return call_composite("matmul", (x, weight.mT), bias, activation, epilogue, args)
    if not are_tensors and (tracer := check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",))):
        return fx_node(tracer, linear, (x, weight, bias, activation), epilogue, args)
    if epilogue is None and not args:
        return LINEAR(x, weight, bias, activation)
    x, weight, bias = autocast(x, weight, bias)
    check_linear(x, weight, bias)
    return call_with_epilogue("matmul", (x, weight.t()), bias, activation, epilogue, args, {})


def _linear_in_fp8(x: Any, weight: Any, bias: Any, activation: Any, epilogue: Epilogue, args: Args) -> Any:
    if tracer := check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        return fx_node(tracer, linear, (x, weight, bias, activation), epilogue, args, precision="fp8")
    x = fp8.checked_input(x, weight=weight, bias=bias)
    check_linear_shapes(x.shape, weight, bias)
    if not checked_args(epilogue, args) and epilogue is None:
        return fp8.linear(x, weight, bias, activation, x.dtype)
    # The rest is the epilogue of a GEMM with K = 0, whose gradient is derived.
    empty = x.new_empty(*x.shape[:-1], 0), x.new_empty(0, len(weight))
    accum = fp8.linear(x, weight, bias, None, float32)
    return call_with_epilogue("matmul", empty, accum, activation, epilogue, args, {})


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str | None = "gelu_tanh",
    *,
    precision: str | None = None,
) -> Any:
    """`linear(linear(x, w1, b1, activation), w2, b2)`, both with the `precision`.

    The activation's backward and b1's gradient are fused into the GEMM that gives the hidden gradient.
    """
    check_activation(activation)
    if tracer := check_tensors({"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}, ("b1", "b2")):
        return fx_node(tracer, mlp, (x, w1, b1, w2, b2, activation), precision=precision)
    if precision is not None and fp8.is_fp8(precision):
        x = fp8.checked_input(x, w1=w1, b1=b1, w2=w2, b2=b2)
        check_linear_shapes(x.shape, w1, b1)
        check_linear_shapes((*x.shape[:-1], len(w1)), w2, b2)
        return fp8.mlp(x, w1, b1, w2, b2, activation)
    return MLP(x, w1, b1, w2, b2, activation)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    *,
    epilogue: Epilogue = None,
    args: Args = None,
) -> Any:
    """`torch.nn.functional.conv2d`, and then an activation and an epilogue as in `linear`."""
    check_activation(activation)
    if tracer := check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        given = x, weight, bias, stride, padding, dilation, groups, activation
        return fx_node(tracer, conv2d, given, epilogue, args)
    keywords = rules("fprop", (), None, stride, padding, dilation, groups, "NCHW").keywords
    if epilogue is None and not args:
        sides: Sequence[int] = () if keywords["padding"] == "same" else sum(keywords["padding"], ())
        geometry = keywords["stride"], sides, keywords["dilation"], keywords["groups"]
        if x.dim() == 3:
            return CONV2D(x[None], weight, bias, activation, *geometry)[0]
        return CONV2D(x, weight, bias, activation, *geometry)
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias)
    return call_convolution("conv2d", x, weight, bias, activation, epilogue, args, keywords)
