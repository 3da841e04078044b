"""Modules. They derive from PyTorch's, for their state dicts and for tools that look for those classes."""

from typing import Any

import torch
from torch import Tensor

from falchion.torch.activations import activated_by_torch, check_activation
from falchion.torch.fp8 import is_fp8
from falchion.torch.functional import conv2d, linear, mlp


class _Activated(torch.nn.Module):
    """Adds the keyword `activation` to a layer of PyTorch's."""

    def __init__(
        self, *args: Any, activation: str | None = None, device: Any = None, **keywords: Any
    ) -> None:
        check_activation(activation)
        # nn.utils.skip_init looks for `device` in the signature. It may also come by position.
        super().__init__(*args, **keywords, **({} if device is None else {"device": device}))
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class Linear(_Activated, torch.nn.Linear):
    """`torch.nn.Linear`, and then an activation. `precision` is as in `linear`."""

    precision: str | None = None

    def __init__(
        self,
        *args: Any,
        activation: str | None = None,
        device: Any = None,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(*args, activation=activation, device=device, **keywords)
        self.precision = "fp8" if is_fp8(precision) else None

    def forward(self, input: Tensor) -> Any:
        return linear(input, self.weight, self.bias, self.activation, precision=self.precision)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", precision={self.precision}" if self.precision else "")


class Conv2d(_Activated, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, and then an activation."""

    def forward(self, input: Tensor) -> Any:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            input, padding = torch.nn.functional.pad(input, sides, self.padding_mode), 0
        return conv2d(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups, self.activation
        )


class MLP(torch.nn.Module):
    """`fc2(activation(fc1(x)))`, computed by `mlp` unless a layer has been replaced or given a hook."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = "gelu_tanh",
        precision: str | None = None,
    ) -> None:
        check_activation(activation)
        super().__init__()
        self.activation = activation  # Not fc1's: an adapter on fc1 must be added before it.
        out_features = in_features if out_features is None else out_features
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype, precision=precision)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype, precision=precision)

    def forward(self, input: Tensor) -> Any:
        first, second = self.fc1, self.fc2
        own = getattr(first, "activation", None)  # If fc1 has been given one, it replaces the MLP's.
        if not is_plain_linear(first):
            return second(first(input) if own else activated_by_torch(first(input), self.activation))
        activation, precision = own or self.activation, first.precision
        if is_plain_linear(second) and second.activation is None and second.precision == precision:
            return mlp(
                input, first.weight, first.bias, second.weight, second.bias, activation, precision=precision
            )
        return second(linear(input, first.weight, first.bias, activation, precision=precision))

    def extra_repr(self) -> str:
        return f"activation={self.activation}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "activation" not in state:  # Older pickles have it in fc1.
            self.activation, self.fc1.activation = getattr(self.fc1, "activation", None), None


def is_plain_linear(layer: Linear) -> bool:
    """Adapters, pruning and sharding act when a layer is called, so using only its weight skips them."""
    return type(layer) is Linear and not has_hooks(layer)


def has_hooks(layer: torch.nn.Module) -> bool:
    return "forward" in layer.__dict__ or bool(
        layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    )
