"""The operators' FLOPs, for `FlopCounterMode`. As with PyTorch's own, only the GEMMs count.

A formula is given shapes in the place of tensors.
"""

from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from falchion.torch.conv_ops import CONV2D, CONV2D_BACKWARD, CONV2D_FORWARD
from falchion.torch.fused import FUSED, GEOMETRY, parse_call
from falchion.torch.invoke import invoke
from falchion.torch.linear_ops import LINEAR, LINEAR_BACKWARD, LINEAR_FORWARD, MLP
from falchion.torch.matmul_ops import GROUPED_MATMUL, MATMUL


def _matmul(a: Any, b: Any, *others: Any, out_shape: Any = None) -> Any:
    return 2 * prod(torch.broadcast_shapes(a[:-2], b[:-2])) * prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


def _grouped_matmul(a: Any, b: Any, *others: Any, out_shape: Any = None) -> Any:
    """The offsets are never read on the host, so rows past the last group count too."""
    return 2 * prod(a) * b[-1]


def _linear(x: Any, weight: Any, *others: Any, out_shape: Any = None) -> Any:
    return 2 * prod(x) * weight[0]


def _linear_backward(dz: Any, x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    return sum(2 * prod(dz) * shape[-1] for shape in (x, weight) if shape is not None)


def _mlp(x: Any, w1: Any, b1: Any, w2: Any, *others: Any, out_shape: Any) -> Any:
    return 2 * prod(x[:-1]) * (prod(w1) + prod(w2))


def _convolution(y: Any, weight: Any) -> Any:
    return 2 * prod(y) * prod(weight[1:])


def _conv2d_backward(dz: Any, x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    return sum(_convolution(dz, weight) for gradient in out_shape if gradient is not None)


def _fused(shapes: Any, bools: Any, ints: Any, floats: Any, shape: Any, call: str, out_shape: Any) -> Any:
    (a, b, *_), (operation, _, keywords) = shapes, parse_call(call)
    if operation.endswith("matmul"):
        return _matmul(a, b) if operation == "matmul" else _grouped_matmul(a, b)
    if operation == "conv2d":  # The epilogue's results may have any shape.
        geometry = {name: keywords[name] for name in GEOMETRY if name in keywords}
        a = invoke(operation, *[torch.empty(x, device="meta") for x in (a, b)], **geometry).shape
    return _convolution(a, shape if operation == "conv2d_wgrad" else b)


_FORMULAS: dict[Any, Any] = {
    MATMUL: _matmul,
    GROUPED_MATMUL: _grouped_matmul,
    LINEAR: _linear,
    LINEAR_FORWARD.operator: _linear,
    LINEAR_BACKWARD.operator: _linear_backward,
    MLP: _mlp,
    CONV2D: lambda x, weight, *others, out_shape: _convolution(out_shape, weight),
    CONV2D_FORWARD.operator: lambda x, weight, *others, out_shape: _convolution(out_shape[0], weight),
    CONV2D_BACKWARD.operator: _conv2d_backward,
    FUSED: _fused,
}
for _operator, _formula in _FORMULAS.items():
    register_flop_formula(_operator.overloadpacket)(_formula)
