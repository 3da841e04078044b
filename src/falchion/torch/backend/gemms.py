"""Finds the matmuls and convolutions of an ATen graph."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from falchion.torch.backend.nodes import FLOATS, aten, example, is_tensor, memory_format, value

_PLAIN = (aten.mm.default, aten.bmm.default)
_WITH_BIAS = (aten.addmm.default, aten.baddbmm.default)
TARGETS = (*_PLAIN, *_WITH_BIAS, aten.convolution.default, aten.convolution_backward.default)


@dataclass(frozen=True)
class GemmNode:
    """`node = alpha * function(*operands) + beta * bias`."""

    node: Node
    function: str  # Its name in Falchion.
    operands: tuple[Node, Node]
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    geometry: dict[str, Any] = field(default_factory=dict)  # A convolution's keywords.
    like: Node | None = None  # What a convolution's gradient takes its shape from.
    transposed: bool = False

    def why_not(self) -> str | None:
        """The reason to leave it to PyTorch."""
        tensors = [self.node, *self.operands, *filter(None, [self.bias, self.like])]
        if not all(map(is_tensor, tensors)):
            return "a tensor is sparse, or has sizes that depend on data"
        result = value(self.node)
        if result.device.type not in ("cpu", "cuda"):
            return f"it is on {result.device.type}"
        if result.dtype not in FLOATS or any(value(x).dtype != result.dtype for x in self.operands):
            return "its operands are not floats of the result's type"
        if any(0 in map(example, value(x).shape) for x in tensors):
            return "it is empty"
        if self.geometry and (self.transposed or result.ndim != 4):
            return "it is transposed, or not two-dimensional"
        numbers = [self.alpha, self.beta]
        for setting in self.geometry.values():
            numbers += setting if isinstance(setting, list) else [setting]
        if any(isinstance(number, Node) for number in numbers):
            return "a stride, padding, dilation or factor is dynamic"
        return None if memory_format(self.node) else "its result is not dense"


def as_gemm(node: Node) -> GemmNode | None:
    args: Any = node.args
    if node.target in _PLAIN:
        return GemmNode(node, "matmul", args)
    if node.target in _WITH_BIAS:
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        return GemmNode(node, "matmul", args[1:], None if beta == 0 else args[0], alpha, beta)
    if node.target is aten.convolution.default:
        return GemmNode(node, "conv2d", args[:2], args[2], geometry=_geometry(args[3:]), transposed=args[6])
    if (
        node.target is operator.getitem
        and args[0].target is aten.convolution_backward.default
        and args[1] < 2
    ):
        dy, x, w, _, *settings = args[0].args
        function, other, like = ("conv2d_wgrad", x, w) if args[1] else ("conv2d_dgrad", w, x)
        geometry = _geometry(settings)
        return GemmNode(node, function, (dy, other), geometry=geometry, like=like, transposed=settings[3])
    return None


def _geometry(settings: Any) -> dict[str, Any]:
    stride, padding, dilation, _, _, groups = settings[:6]
    return {"stride": list(stride), "padding": list(padding), "dilation": list(dilation), "groups": groups}
