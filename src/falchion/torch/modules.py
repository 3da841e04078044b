"""Modules. They derive from PyTorch's, for their state dicts and for tools that look for those classes."""

from typing import Any

import torch
from torch import Tensor

from falchion.torch.activations import check_activation
from falchion.torch.functional import conv2d, linear, mlp


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, and then an activation."""

    def __init__(self, *args: Any, activation: str | None = None, **keywords: Any) -> None:
        check_activation(activation)
        super().__init__(*args, **keywords)
        self.activation = activation

    def forward(self, input: Tensor) -> Any:
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, and then an activation."""

    def __init__(self, *args: Any, activation: str | None = None, **keywords: Any) -> None:
        check_activation(activation)
        super().__init__(*args, **keywords)
        self.activation = activation

    def forward(self, input: Tensor) -> Any:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            input, padding = torch.nn.functional.pad(input, sides, self.padding_mode), 0
        return conv2d(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups, self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"  # type: ignore[no-untyped-call]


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
    ) -> None:
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype, activation=activation)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Any:
        first, second = self.fc1, self.fc2
        if _is_plain(first) and _is_plain(second) and second.activation is None:
            return mlp(input, first.weight, first.bias, second.weight, second.bias, first.activation)
        return second(first(input))


def _is_plain(layer: Linear) -> bool:
    """Adapters, pruning and sharding all act when a layer is called, so its weight alone would mislead."""
    if type(layer) is not Linear or "forward" in layer.__dict__:
        return False
    return not (
        layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    )
