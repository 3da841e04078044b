"""ResNet-50 for inference, with each batch norm folded into its convolution's weights and bias."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def _conv(channels: int, filters: int, taps: int, stride: int = 1, gain: float = 2**0.5) -> nn.Conv2d:
    """Random weights under which activations keep their size, so that f16 holds them at any depth."""
    layer = nn.Conv2d(channels, filters, taps, stride, taps // 2)
    nn.init.normal_(layer.weight, std=gain / (channels * taps**2) ** 0.5)
    return layer


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.middle = _conv(channels, width, 1), _conv(width, width, 3, stride)
        self.widen = _conv(width, 4 * width, 1, gain=0.5)
        self.shortcut = None if channels == 4 * width else _conv(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Any:
        y = self.widen(self.middle(self.narrow(x).relu()).relu())
        return (y + (x if self.shortcut is None else self.shortcut(x))).relu()


def resnet(depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> nn.Module:
    layers: list[nn.Module] = [_conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
