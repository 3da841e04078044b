"""The functions of `fl.torch`: each checks its arguments, and calls one operator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, float32
from torch.fx import Proxy

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion import functions as fl
from falchion.fusion.parameters import call_by_name
from falchion.ops.composite import Composite
from falchion.ops.conv import Padding, Pair, rules
from falchion.torch import fp8
from falchion.torch.activations import check_activation
from falchion.torch.checks import check_device, check_layer, check_linear, check_linear_shapes
from falchion.torch.composite import call_composite
from falchion.torch.conv_ops import CONV2D
from falchion.torch.linear_ops import LINEAR, MLP
from falchion.torch.matmul_ops import GROUPED_MATMUL, MATMUL
from falchion.torch.recording import call_fused
from falchion.torch.registry import autocast

Operand = Tensor | Composite
Epilogue = Callable[..., Any] | None
Args = Mapping[str, Any] | None
_OPTIONAL = (Tensor, type(None))


def matmul(a: Operand, b: Operand, *, epilogue: Epilogue = None, args: Args = None) -> Any:
    """`torch.matmul(a, b)`. An epilogue and its `args` are as in `fl.matmul`, and are differentiated too."""
    if isinstance(a, Composite) or isinstance(b, Composite):
        return call_composite("matmul", (a, b), None, None, epilogue, _checked_args(epilogue, args))
    if tracer := _check_tensors({"a": a, "b": b}):
        return _fx_node(tracer, matmul, (a, b), epilogue, args)
    if epilogue is None and not args:
        return MATMUL(a, b)
    check_device(a, b, ("a", "b"))
    return _custom("matmul", autocast(a, b), None, None, epilogue, args, {})


def grouped_matmul(
    a: Operand, b: Operand, offsets: Tensor, *, epilogue: Epilogue = None, args: Args = None
) -> Any:
    """`fl.grouped_matmul(a, b, offsets=offsets)`, with groups that split M or K."""
    if isinstance(a, Composite) or isinstance(b, Composite):
        return call_composite(
            "grouped_matmul", (a, b, offsets), None, None, epilogue, _checked_args(epilogue, args)
        )
    if tracer := _check_tensors({"a": a, "b": b, "offsets": offsets}):
        return _fx_node(tracer, grouped_matmul, (a, b, offsets), epilogue, args)
    if epilogue is None and not args:
        return GROUPED_MATMUL(a, b, offsets)
    check_device(a, b, ("a", "b"))
    return _custom("grouped_matmul", autocast(a, b, offsets), None, None, epilogue, args, {})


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
        _check_tensors({"bias": bias}, ("bias",))
        check_linear_shapes(x.shape, weight, bias)
        return call_composite(
            "matmul", (x, weight.mT), bias, activation, epilogue, _checked_args(epilogue, args)
        )
    if not are_tensors and (tracer := _check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",))):
        return _fx_node(tracer, linear, (x, weight, bias, activation), epilogue, args)
    if epilogue is None and not args:
        return LINEAR(x, weight, bias, activation)
    x, weight, bias = autocast(x, weight, bias)
    check_linear(x, weight, bias)
    return _custom("matmul", (x, weight.t()), bias, activation, epilogue, args, {})


def _linear_in_fp8(x: Any, weight: Any, bias: Any, activation: Any, epilogue: Epilogue, args: Args) -> Any:
    if tracer := _check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        return _fx_node(tracer, linear, (x, weight, bias, activation), epilogue, args, precision="fp8")
    x = fp8.checked_input(x, weight=weight, bias=bias)
    check_linear_shapes(x.shape, weight, bias)
    if not _checked_args(epilogue, args) and epilogue is None:
        return fp8.linear(x, weight, bias, activation, x.dtype)
    # The rest is the epilogue of a GEMM with K = 0, whose gradient is derived.
    empty = x.new_empty(*x.shape[:-1], 0), x.new_empty(0, len(weight))
    return _custom(
        "matmul", empty, fp8.linear(x, weight, bias, None, float32), activation, epilogue, args, {}
    )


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
    if tracer := _check_tensors({"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}, ("b1", "b2")):
        return _fx_node(tracer, mlp, (x, w1, b1, w2, b2, activation), precision=precision)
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
    if tracer := _check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        given = x, weight, bias, stride, padding, dilation, groups, activation
        return _fx_node(tracer, conv2d, given, epilogue, args)
    keywords = rules("fprop", (), None, stride, padding, dilation, groups, "NCHW").keywords
    if epilogue is None and not args:
        sides: Sequence[int] = () if keywords["padding"] == "same" else sum(keywords["padding"], ())
        geometry = keywords["stride"], sides, keywords["dilation"], keywords["groups"]
        if x.dim() == 3:
            return CONV2D(x[None], weight, bias, activation, *geometry)[0]
        return CONV2D(x, weight, bias, activation, *geometry)
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias)
    bias = None if bias is None else bias[:, None, None]
    if x.dim() == 3 and callable(epilogue):
        x, epilogue = x[None], _for_one_image(epilogue)
    return _custom("conv2d", (x, weight), bias, activation, epilogue, args, keywords)


def _for_one_image(epilogue: Callable[..., Any]) -> Epilogue:
    """The kernel runs on a batch of one, whose axis the epilogue must not see."""

    def without_batch(accum: Any, /, **args: Any) -> Any:
        results = call_by_name(epilogue, fl.reshape(accum, accum.shape[1:]), args)
        for result in results if isinstance(results, (tuple, list)) else [results]:
            accum.tape.operand(result)  # Under torch.compile, an index is recorded only once it is used.
        if any(step[0] == "index" for step in accum.tape.steps):
            raise ArgumentError("x has three axes, and the epilogue uses fl.index; expected x[None]")
        return results

    return without_batch


def _check_tensors(tensors: dict[str, Any], optional: tuple[str, ...] = ()) -> Any:
    """Returns torch.fx's tracer, if one of them is its proxy."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor) and not (x is None and name in optional):
            if isinstance(x, Proxy):
                return x.tracer
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}; expected a torch tensor")
    return None


def _fx_node(
    tracer: Any, function: Any, given: Any, epilogue: Epilogue = None, args: Args = None, **keywords: Any
) -> Any:
    """The whole call is one node. A node's arguments cannot hold a function, so its target does."""

    def with_epilogue(*given: Any, args: Args) -> Any:
        return function(*given, epilogue=epilogue, args=args, **keywords)

    if epilogue is None and not args:
        return tracer.create_proxy("call_function", function, given, keywords)
    return tracer.create_proxy("call_function", with_epilogue, given, {"args": args})


def _checked_args(epilogue: Epilogue, args: Args) -> Mapping[str, Any]:
    args = {} if args is None else args
    if not isinstance(args, Mapping):
        raise ArgumentTypeError(f"args is of type {type(args).__name__}; expected a dict of names to values")
    if epilogue is None and args:
        raise ArgumentError(f"args has {list(args)}, but there is no epilogue to take them")
    return args


def _custom(
    operation: str,
    operands: Sequence[Tensor],
    bias: Tensor | None,
    activation: str | None,
    epilogue: Epilogue,
    args: Args,
    keywords: Mapping[str, Any],
) -> Any:
    args = _checked_args(epilogue, args)
    for name, x in args.items():
        if isinstance(x, Tensor):
            check_device(operands[0], x, ("the first operand", f"args[{name!r}]"))
    return call_fused(operation, operands, epilogue, args, keywords, bias=bias, activation=activation)
