"""`conv1d` and `conv_transpose2d`, which run on the kernels of `conv2d` and its gradients."""

from typing import Any

from torch import Tensor

from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import ceil_div, round_up
from falchion.fusion import functions as fl
from falchion.fusion.shaping import integers
from falchion.ops.conv import Pair
from falchion.ops.conv_transpose import ConvTranspose2dRules
from falchion.torch.activations import check_activation
from falchion.torch.calls import Args, Epilogue, call_convolution, check_tensors, fx_node, on_reshaped
from falchion.torch.checks import check_layer, exceeds
from falchion.torch.functional import conv2d
from falchion.torch.registry import autocast


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    *,
    epilogue: Epilogue = None,
    args: Args = None,
) -> Any:
    """`torch.nn.functional.conv1d`, and then an activation and an epilogue as in `linear`.

    `padding` may also be a pair, (before, after), as a causal convolution needs.
    """
    if tracer := check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        given = x, weight, bias, stride, padding, dilation, groups, activation
        return fx_node(tracer, conv1d, given, epilogue, args)
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ArgumentError(
            f"padding is {padding!r}; expected 'same', 'valid', an integer or (before, after)"
        )
    sides = padding if isinstance(padding, str) else (0, _read_integers(padding, "padding", 0, 2))
    (stride,), (dilation,) = _read_integers(stride, "stride", 1), _read_integers(dilation, "dilation", 1)
    if expected := _expected_shapes(x, weight, sides, stride, dilation, groups):
        shapes = f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}"
        raise ArgumentError(f"{shapes}; expected {expected}")
    geometry = (1, stride), sides, (1, dilation), groups
    images = x[None, :, None] if x.dim() == 2 else x[:, :, None]
    if not callable(epilogue):
        y = conv2d(images, weight[:, :, None], bias, *geometry, activation, epilogue=epilogue, args=args)
        return y[0, :, 0] if x.dim() == 2 else y[:, :, 0]
    vectors = tuple([name for name in args or () if _is_vector(args, name)])
    epilogue = _for_sequences(epilogue, (*x.shape[:-2], weight.shape[0]), vectors)
    return conv2d(images, weight[:, :, None], bias, *geometry, activation, epilogue=epilogue, args=args)


def _expected_shapes(
    x: Tensor, weight: Tensor, sides: Any, stride: int, dilation: int, groups: Any
) -> str | None:
    """What was expected, if the shapes do not fit. The messages of `conv2d` would speak of images."""
    if x.dim() not in (2, 3) or weight.dim() != 3:
        return "(batch, channels, length) or (channels, length), and (filters, channels, taps)"
    batch, (channels, length) = x.shape[0] if x.dim() == 3 else 1, x.shape[-2:]
    filters, per_group, taps = weight.shape
    if isinstance(groups, int) and groups > 0:
        if channels != groups * per_group:
            return f"{groups * per_group} channels in x, not {channels}"
        if filters % groups:
            return f"a multiple of groups={groups} filters, not {filters}"
    if length == 0 or taps == 0:
        return "a length and a number of taps of at least 1"
    reach = (taps - 1) * dilation + 1
    if sides == "same":
        padded = (ceil_div(length, stride) - 1) * stride + reach
    else:
        padded = length if sides == "valid" else length + sides[1][0] + sides[1][-1]
        if padded < reach:
            return "a padded length that holds the filter"
    if exceeds(padded, MAX_EXTENT // 2) or exceeds(length, MAX_EXTENT // 2):
        return f"a padded length of at most {MAX_EXTENT // 2}"
    if exceeds(batch * length) or exceeds(batch * ((padded - reach) // stride + 1)):
        return f"at most {MAX_EXTENT} positions over the batch, in x and in the result"
    if exceeds(taps * round_up(channels, 256)) or exceeds(taps * round_up(filters, 256)):
        return f"at most {MAX_EXTENT} elements in a filter"
    return None


def _read_integers(given: Any, name: str, least: int, most_values: int = 1) -> tuple[int, ...]:
    values = integers(given, name)
    if not 1 <= len(values) <= most_values or min(values) < least:
        count = "one integer or two" if most_values == 2 else "one integer"
        raise ArgumentError(f"{name} is {given!r}; expected {count}, of at least {least}")
    return values


def _is_vector(args: Any, name: str) -> bool:
    x = args[name] if isinstance(args, dict) else None
    return isinstance(x, Tensor) and x.dim() == 1 and len(x) > 1


def _for_sequences(epilogue: Any, leading: tuple[int, ...], vectors: tuple[str, ...]) -> Epilogue:
    """The kernel runs on images of one row, whose height the epilogue must not see."""

    def without_height(accum: Any, /, **args: Any) -> Any:
        length = accum.shape[-1] if 0 in leading else -1
        refusal = "the epilogue of conv1d uses fl.index; expected the indices in args"
        results = on_reshaped(epilogue, accum, (*leading, length), args, refusal)
        tables = [step[1][0] for step in accum.tape.steps if step[0] == "take"]
        for name in vectors:
            if args[name].name not in tables:
                raise ArgumentError(
                    f"args[{name!r}] has one axis; expected the shape (filters, 1) for a value per channel, "
                    "or (1, length) for one per position"
                )
        return results

    return without_height


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    activation: str | None = None,
    *,
    epilogue: Epilogue = None,
    args: Args = None,
) -> Any:
    """`torch.nn.functional.conv_transpose2d`, and then an activation and an epilogue as in `linear`."""
    check_activation(activation)
    if tracer := check_tensors({"x": x, "weight": weight, "bias": bias}, ("bias",)):
        given = x, weight, bias, stride, padding, output_padding, groups, dilation, activation
        return fx_node(tracer, conv_transpose2d, given, epilogue, args)
    keywords = ConvTranspose2dRules(stride, padding, dilation, groups, "NCHW", output_padding).keywords
    x, weight, bias = autocast(x, weight, bias)
    check_layer(x, weight, bias, weight.shape[1] * keywords["groups"] if weight.dim() > 1 else None)
    if epilogue is None and not args:
        images = x[None] if x.dim() == 3 else x
        y = call_convolution(
            "conv_transpose2d", images, weight, bias, activation, fl.identity, None, keywords
        )
        return y[0] if x.dim() == 3 else y
    return call_convolution("conv_transpose2d", x, weight, bias, activation, epilogue, args, keywords)
