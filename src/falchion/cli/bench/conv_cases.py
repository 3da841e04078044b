"""A convolution's row, on channels-last tensors, beside cuDNN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import falchion as fl
from falchion.cli.bench.cases import Case
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row

# The operands and the result of each kind.
_ARRAYS = {"fprop": "xwy", "dgrad": "ywx", "wgrad": "yxw"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "fprop": fl.conv2d,
    "dgrad": fl.conv2d_dgrad,
    "wgrad": fl.conv2d_wgrad,
}


def _bias_residual_relu(accum: Any, bias: Any, residual: Any) -> Any:
    return fl.relu(accum + bias + residual)


def _convolve(row: Row, a: Tensor, b: Tensor, result: Tensor) -> Tensor:
    """`result` lends its shape and layout."""
    stride, padding = ([value] * 2 for value in row.shape[-2:])
    if row.conv == "fprop":
        return functional.conv2d(a, b, None, stride, padding)
    wanted = [row.conv == "dgrad", row.conv == "wgrad", False]
    x, w = (result, b) if wanted[0] else (b, result)
    backward = torch.ops.aten.convolution_backward
    gradients: tuple[Tensor, ...] = backward(a, x, w, None, stride, padding, [1, 1], False, [0, 0], 1, wanted)
    return gradients[wanted.index(True)]


def _eager(row: Row, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return functional.conv2d(x, w, bias.flatten(), *row.shape[-2:]).add_(residual).relu_()


def _cudnn_fused(row: Row, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    stride, padding = ([value] * 2 for value in row.shape[-2:])
    return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias.flatten(), stride, padding, [1, 1], 1)


def _benchmarked(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return function(*arrays)


class ConvCase(Case):
    def __init__(self, row: Row, device: str, sets: int | None) -> None:
        super().__init__(row, device, sets)
        _, side, _, _, taps, stride, _ = row.shape
        if taps < stride and row.conv != "dgrad":  # The filter skips pixels, which are never read.
            x = self.inputs[0][row.conv == "wgrad"]
            self.traffic_bytes -= x.nbytes - x.nbytes * min(side, row.output_side * taps) ** 2 // side**2

    def plain(self) -> Rotating:
        outputs = [self._new_output("mn") for _ in self.inputs]
        return self._rotating(lambda i: fl.conv2d(*self.inputs[i][:2], out=outputs[i], **self._geometry))

    @functools.cached_property
    def peers(self) -> dict[str, Rotating]:
        ways: dict[str, Callable[..., Tensor]] = {"cuDNN": self._reference()}
        if self.row.epilogue:
            ways["cuDNN fused"] = functools.partial(_cudnn_fused, self.row)
        return {name: self._peer(way) for name, way in ways.items()}

    def _peer(self, function: Callable[..., Any]) -> Rotating:
        return super()._peer(functools.partial(_benchmarked, function))

    def _reference(self, exact: bool = False) -> Callable[..., Any]:
        if self.row.epilogue:
            return functools.partial(_eager, self.row)
        result = self.outputs[0][0]
        return functools.partial(_convolve, self.row, result=result.double() if exact else result)

    @property
    def _function(self) -> Callable[..., Any]:
        return _FUNCTIONS[str(self.row.conv)]

    @property
    def _geometry(self) -> dict[str, Any]:
        return {"stride": self.row.shape[-2], "padding": self.row.shape[-1]}

    @property
    def _terms(self) -> int:
        """In each sum, at most."""
        w, y = self._shape("w"), self._shape("y")
        return {"fprop": math.prod(w[1:]), "dgrad": math.prod(w) // w[1], "wgrad": math.prod(y) // y[1]}[
            str(self.row.conv)
        ]

    def _call(self, function: Callable[..., Any], index: int, config: fl.Config | None) -> Any:
        (a, b, *arguments), (out,) = self.inputs[index], self.outputs[index]
        keywords = self._geometry
        if arguments:
            keywords |= {
                "epilogue": _bias_residual_relu,
                "args": dict(zip(("bias", "residual"), arguments, strict=True)),
            }
        return function(a, b, *[out.shape] * (self.row.conv != "fprop"), out=out, config=config, **keywords)

    def _shape(self, axes: str) -> tuple[int, ...]:
        batch, side, channels, filters, taps = self.row.shape[:5]
        return {
            "x": (batch, channels, side, side),
            "w": (filters, channels, taps, taps),
            "y": (batch, filters, self.row.output_side, self.row.output_side),
            "bias": (filters, 1, 1),
        }[axes]

    def _new_inputs(self) -> tuple[Tensor, ...]:
        names = _ARRAYS[str(self.row.conv)][:2] + "y" * bool(self.row.epilogue)
        a, b, *residual = (self._random(name).contiguous(memory_format=torch.channels_last) for name in names)
        b /= math.sqrt(self._terms)  # Sums near 1, well within f16.
        return (a, b, self._random("bias"), *residual) if residual else (a, b)

    def _new_output(self, axes: str) -> Tensor:
        shape = self._shape(_ARRAYS[str(self.row.conv)][2])
        return torch.empty(
            shape, dtype=self._type.result, device=self.device, memory_format=torch.channels_last
        )
