"""Finds the matmuls, grouped GEMMs and convolutions of an ATen graph."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from falchion.torch.backend.nodes import FLOATS, aten, example, is_tensor, memory_format, value
from falchion.torch.matmul_ops import GROUPED_MATMUL

_PLAIN = (aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
_WITH_BIAS = (aten.addmm.default, aten.baddbmm.default, aten.addmm.dtype, aten.baddbmm.dtype)
_GROUPED = (aten._grouped_mm.default, GROUPED_MATMUL.operator)
TARGETS = (*_PLAIN, *_WITH_BIAS, *_GROUPED, aten.convolution.default, aten.convolution_backward.default)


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
    offsets: Node | None = None
    refusal: str | None = None  # What Falchion lacks for it.

    @property
    def is_ours(self) -> bool:
        return self.node.target is GROUPED_MATMUL.operator

    @property
    def is_1d(self) -> bool:
        """Such a convolution runs on images of one row."""
        return bool(self.geometry) and value(self.node).ndim == 3

    @property
    def splits_m(self) -> bool:
        """If so, our kernel stores zero in rows past the last offset, whatever the epilogue is."""
        return bool(self.offsets) and value(self.node).ndim == 2

    def why_not(self) -> str | None:
        """The reason that Falchion cannot run it."""
        tensors = [self.node, *self.operands, *filter(None, [self.bias, self.like, self.offsets])]
        if self.refusal:
            return self.refusal
        if not all(map(is_tensor, tensors)):
            return "a tensor is sparse, or has sizes that depend on data"
        result = value(self.node)
        if result.device.type not in ("cpu", "cuda"):
            return f"it is on {result.device.type}"
        types = {value(x).dtype for x in self.operands}
        if len(types) > 1 or not {result.dtype, *types} <= set(FLOATS):
            return "its operands are not floats of one type"
        if any(0 in map(example, value(x).shape) for x in tensors):
            return "it is empty"
        numbers = [self.alpha, self.beta]
        for setting in self.geometry.values():
            numbers += setting if isinstance(setting, list) else [setting]
        if any(isinstance(number, Node) for number in numbers):
            return "a stride, padding, dilation or factor is dynamic"
        return None if memory_format(self.node) else "its result is not dense"


def as_gemm(node: Node) -> GemmNode | None:
    args: Any = node.args
    if node.target in _PLAIN:
        return GemmNode(node, "matmul", args[:2])
    if node.target in _WITH_BIAS:
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        return GemmNode(node, "matmul", args[1:3], None if beta == 0 else args[0], alpha, beta)
    if node.target is aten.convolution.default:
        keywords = _convolution(args[0], *args[3:])
        if not args[6]:
            del keywords["geometry"]["output_padding"]
        return GemmNode(node, "conv_transpose2d" if args[6] else "conv2d", args[:2], args[2], **keywords)
    if node.target in _GROUPED:
        return _grouped(node, *args, **node.kwargs)
    if (
        node.target is operator.getitem
        and args[0].target is aten.convolution_backward.default
        and args[1] < 2
    ):
        return _convolution_gradient(node, args[1], *args[0].args[:10])
    return None


def _convolution_gradient(
    node: Node, side: int, dy: Node, x: Node, w: Node, _: Any, *settings: Any
) -> GemmNode:
    keywords, is_transposed = _convolution(dy, *settings), settings[3]
    extras = keywords["geometry"].pop("output_padding")
    pairs = zip(extras, keywords["geometry"]["stride"], strict=True)
    if is_transposed and not all(type(a) is type(b) is int and a < b for a, b in pairs):
        keywords["refusal"] = "its output padding is not less than its stride"
    if side:
        return GemmNode(node, "conv2d_wgrad", (x, dy) if is_transposed else (dy, x), like=w, **keywords)
    if is_transposed:
        return GemmNode(node, "conv2d", (dy, w), **keywords)
    return GemmNode(node, "conv2d_dgrad", (dy, w), like=x, **keywords)


def _convolution(
    first: Node, stride: Any, padding: Any, dilation: Any, _: bool, output_padding: Any, groups: Any
) -> dict[str, Any]:
    axes = value(first).ndim - 2

    def in_2d(sizes: Any, neutral: int) -> list[Any]:
        return [sizes[0] if axes > 1 else neutral, sizes[-1]]

    geometry = {
        "stride": in_2d(stride, 1),
        "padding": in_2d(padding, 0),
        "dilation": in_2d(dilation, 1),
        "output_padding": in_2d(output_padding, 0),
        "groups": groups,
    }
    return {"geometry": geometry, "refusal": f"it is a {axes}-D convolution" if axes > 2 else None}


def _grouped(
    node: Node, a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> GemmNode:
    refusal = "it has a bias" if bias else "its groups split N" if offs and value(a).ndim == 3 else None
    return GemmNode(node, "grouped_matmul" if offs else "matmul", (a, b), offsets=offs, refusal=refusal)


def drop_unused_gradients(node: Node) -> None:
    """So that PyTorch's backward convolution does not also compute those that were taken from it."""
    if node.target is aten.convolution_backward.default and not node._erased:
        wanted = {user.args[1] for user in node.users}
        node.update_arg(10, [position in wanted for position in range(3)])
