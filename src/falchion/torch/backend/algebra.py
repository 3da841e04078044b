"""Rewrites that come before the choice of regions, and let them fuse more."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.torch.backend.gemms import GemmNode, as_gemm
from falchion.torch.backend.nodes import (
    CAST,
    HALF_FLOATS,
    RESHAPES,
    SINES,
    UNIT_AXES,
    add_call,
    aten,
    example,
    is_pointwise,
    is_view,
    readers,
    replace,
    value,
)
from falchion.torch.backend.regions import is_stored_anyway
from falchion.torch.backend.views import shorten_views
from falchion.torch.fake import same_shape

_WITH_FACTOR: dict[Any, Any] = {aten.mm.default: aten.addmm, aten.bmm.default: aten.baddbmm}
_COPIES = (*RESHAPES, *UNIT_AXES, aten.permute.default, aten.expand.default, aten.clone.default)
# A GEMM with so many times the K of another has the time to read that one's result.
_MUCH_LONGER = 4


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node._erased:
            continue
        if node.target in (aten.split.Tensor, aten.split_with_sizes.default):
            _slice_halves(node)
        elif node.target in _WITH_FACTOR and (gemm := as_gemm(node)) and not gemm.why_not():
            _take_operands(shorten_views(node))
    for node in list(graph.nodes):
        if (gemm := as_gemm(node)) and gemm.function == "matmul" and not gemm.why_not():
            _follow_short_gemm(gemm)


def multiply_outer_products(joint: Graph) -> None:
    """Rotary angles, an f32 `bmm` with a K of 1, become a multiplication, as they do in newer PyTorch.

    As a GEMM's result they are read transposed, which makes Triton slow to compile their sines.
    """
    for node in joint.find_nodes(op="call_function", target=aten.bmm.default):
        a, b = node.args
        if value(node).dtype is torch.float32 and same_shape(value(a).shape[-1:], [1]) and _are_angles(node):
            with joint.inserting_before(node):
                product = add_call(aten.mul.Tensor, a, b)
                product.meta = node.meta | product.meta  # Checkpointing's tags.
                replace(node, add_call(aten.clone.default, product, memory_format=torch.contiguous_format))


def _are_angles(node: Node) -> bool:
    """Any other product may be returned, and Inductor would then make `x * 1` an alias of x."""
    return all(
        x.target in SINES
        or ((is_view(x) or x.target in (aten.clone.default, aten.cat.default)) and _are_angles(x))
        for x in readers(node)
    )


def _slice_halves(node: Node) -> None:
    """Turns a split into two slices, since each node of a region must be one tensor."""
    x: Any = node.args[0]
    shapes = [part.shape for part in value(node)]
    if len(shapes) != 2 or not same_shape(*shapes) or not is_concrete_int(width := shapes[0][-1]):
        return
    if same_shape([2 * width], value(x).shape[-1:]) and width:
        for user in list(node.users):
            start = int(width) if user.args[1] else 0
            with node.graph.inserting_before(user):
                replace(user, add_call(aten.slice.Tensor, x, -1, start, start + int(width)))


def _take_operands(node: Node) -> None:
    """`(x * 2) @ y` becomes an `addmm` with an alpha of 2 if x is in memory, as in an adapter's gradients.

    `x.float() @ y.float()` likewise reads x and y. Products of 16-bit floats are exact in f32.
    """
    wide, sides = value(node).dtype, [_stripped(x) for x in node.args]
    types = {value(x).dtype for x, _, _ in sides}
    is_narrow = wide is torch.float32 and len(types) == 1 and types <= set(HALF_FLOATS)
    if not is_narrow:
        kept: list[Any] = [(x, [], 1) for x in node.args]
        sides = [new if _is_only_scaled(*new, wide) else old for new, old in zip(sides, kept, strict=True)]
    alpha = math.prod(factor for _, _, factor in sides)
    if not (is_narrow or alpha != 1) or not 1e-30 < abs(alpha) < 1e30:
        return
    with node.graph.inserting_before(node):
        operands = []
        for x, views, _ in sides:
            for view in views:
                x = add_call(view.target, x, *view.args[1:], **view.kwargs)
            operands.append(x)
        nothing, target = add_call(aten.new_empty.default, x, [1]), _WITH_FACTOR[node.target]
        arguments = (nothing, *operands, wide) if is_narrow else (nothing, *operands)
        new = node.graph.call_function(
            target.dtype if is_narrow else target.default, arguments, {"beta": 0, "alpha": alpha}
        )
    replace(node, new)


def _stripped(node: Any) -> tuple[Any, list[Node], float]:
    """An operand as a tensor, the views and copies that follow it, and a factor. A widening is dropped."""
    views: list[Node] = []
    factor = 1
    while node.target in _COPIES or _is_scale(node):
        if node.target in _COPIES:
            views.insert(0, node)
        else:
            factor *= node.args[1]
        node = node.args[0]
    if (
        node.target is CAST
        and value(node).dtype is torch.float32
        and value(node.args[0]).dtype in HALF_FLOATS
    ):
        node = node.args[0]
    return node, views, factor


def _is_scale(node: Node) -> bool:
    is_by_number = node.target in (aten.mul.Tensor, aten.mul.Scalar) and type(node.args[1]) in (int, float)
    return is_by_number and value(node.args[0]).dtype == value(node).dtype


def _is_only_scaled(x: Node, views: list[Node], factor: float, dtype: torch.dtype) -> bool:
    is_copied = any(view.target is aten.clone.default for view in views)
    return (
        factor != 1
        and value(x).dtype == dtype
        and value(x).is_contiguous()
        and not is_copied
        and is_stored_anyway(x)
    )


def _follow_short_gemm(gemm: GemmNode) -> None:
    """Where two GEMMs meet, the later one reads the other's result. So the one with the long K goes last."""
    moved = [gemm.node]
    while len(moved[-1].users) == 1 and (user := next(iter(moved[-1].users))).target in RESHAPES:
        moved.append(user)
    meeting = min(moved[-1].users, default=None)
    if not meeting or not is_pointwise(meeting):
        return
    others = [as_gemm(_source(x)) for x in meeting.all_input_nodes if x is not moved[-1]]
    if not any(x and x.node > gemm.node and _MUCH_LONGER * _depth(x) <= _depth(gemm) for x in others):
        return
    node = gemm.node
    while (node := node.next) is not meeting:
        if node.is_impure():
            return
    for node in moved:
        meeting.prepend(node)


def _source(node: Node) -> Node:
    """Looks through views and scales."""
    while (node.target in RESHAPES or is_pointwise(node)) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node


def _depth(gemm: GemmNode) -> float:
    k = example(value(gemm.operands[0]).shape[-1])
    return float(k if gemm.function == "matmul" and k else "inf")
