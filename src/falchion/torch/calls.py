"""What the functions of `fl.torch` share: their tensor checks, torch.fx, and calls with a user's epilogue."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Proxy

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion import functions as fl
from falchion.fusion.parameters import call_by_name
from falchion.ops.arguments import checked_args
from falchion.torch.checks import check_device
from falchion.torch.recording import call_fused

Epilogue = Callable[..., Any] | None
Args = Mapping[str, Any] | None


def check_tensors(tensors: dict[str, Any], optional: tuple[str, ...] = ()) -> Any:
    """Returns torch.fx's tracer, if one of them is its proxy."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor) and not (x is None and name in optional):
            if isinstance(x, Proxy):
                return x.tracer
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}; expected a torch tensor")
    return None


def fx_node(
    tracer: Any, function: Any, given: Any, epilogue: Epilogue = None, args: Args = None, **keywords: Any
) -> Any:
    """The whole call is one node. A node's arguments cannot hold a function, so its target does."""

    def with_epilogue(*given: Any, args: Args) -> Any:
        return function(*given, epilogue=epilogue, args=args, **keywords)

    if epilogue is None and not args:
        return tracer.create_proxy("call_function", function, given, keywords)
    return tracer.create_proxy("call_function", with_epilogue, given, {"args": args})


def call_with_epilogue(
    operation: str,
    operands: Sequence[Tensor],
    bias: Tensor | None,
    activation: str | None,
    epilogue: Epilogue,
    args: Args,
    keywords: Mapping[str, Any],
) -> Any:
    args = checked_args(epilogue, args)
    for name, x in args.items():
        if isinstance(x, Tensor):
            check_device(operands[0], x, ("the first operand", f"args[{name!r}]"))
    return call_fused(operation, operands, epilogue, args, keywords, bias=bias, activation=activation)


def call_convolution(
    operation: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    epilogue: Epilogue,
    args: Args,
    keywords: Mapping[str, Any],
) -> Any:
    """On NCHW images. One image runs as a batch of one, whose axis the epilogue must not see."""
    bias = None if bias is None else bias[:, None, None]
    if x.dim() == 3 and callable(epilogue):
        x, epilogue = x[None], _without_batch(epilogue)
    return call_with_epilogue(operation, (x, weight), bias, activation, epilogue, args, keywords)


def _without_batch(epilogue: Callable[..., Any]) -> Epilogue:
    def without_batch(accum: Any, /, **args: Any) -> Any:
        refusal = "x has three axes, and the epilogue uses fl.index; expected x[None]"
        return on_reshaped(epilogue, accum, accum.shape[1:], args, refusal)

    return without_batch


def on_reshaped(epilogue: Any, accum: Any, shape: Sequence[int], args: Any, refusal: str) -> Any:
    """Runs it on accum in this shape. `fl.index` would count along the kernel's axes, so it is refused."""
    results = call_by_name(epilogue, fl.reshape(accum, shape), args)
    for result in results if isinstance(results, (tuple, list)) else [results]:
        accum.tape.operand(result)  # Under torch.compile, an index is recorded only once it is used.
    if any(step[0] == "index" for step in accum.tape.steps):
        raise ArgumentError(refusal)
    return results
