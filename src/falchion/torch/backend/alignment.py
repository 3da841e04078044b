"""Gives aligned rows to a GEMM's operand of odd width, such as the gradient of a vocabulary's logits.

Each GEMM would otherwise copy it. Inductor instead has the kernel that computes it write the padded rows.
"""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.codegen.copies import aligned_pitch
from falchion.core.tensor import VECTOR_BYTES
from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.nodes import (
    RESHAPES,
    add_call,
    aten,
    base,
    erase_if_unused,
    is_dense,
    is_pointwise,
    value,
)
from falchion.torch.fake import same_shape
from falchion.torch.realign import realigned
from falchion.torch.registry import define


def _padded_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, (aligned_pitch(int(x.shape[1]), x.itemsize), 1))


def _aligned(x: torch.Tensor) -> torch.Tensor:
    copy = realigned(x)
    return _padded_like(x).copy_(x) if copy is x else copy


ALIGNED = define("aligned(Tensor matrix) -> Tensor", _aligned, fake=_padded_like)


@register_lowering(ALIGNED, type_promotion_kind=None)
def _lower(matrix: Any) -> Any:
    node = V.graph.current_node
    if _is_computed_by_inductor(node.all_input_nodes[0]):
        # A buffer of its own, since Inductor may update the matrix in place before the last GEMM has run.
        return ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(matrix), value(node).stride())
    return fallback_handler(ALIGNED, add_to_fallback_set=False)(matrix)  # Our copy is faster than its own.


def align_operands(graph: Graph) -> None:
    readers: dict[Node, list[tuple[Node, int]]] = {}
    for call in graph.find_nodes(op="call_function", target=DIRECT):
        for side, operand in enumerate(_tensors(call)[:2]):
            readers.setdefault(_views(operand)[0], []).append((call, side))
    for matrix, calls in readers.items():
        if _is_misaligned(matrix) and (len(calls) > 1 or _is_computed_by_inductor(matrix)):
            _redirect(matrix, calls)


def _tensors(call: Node) -> Any:
    return call.args[0]


def _views(node: Any) -> list[Node]:
    """A matrix, then the views that make `node` of it and that padded rows allow."""
    if node.target is aten.permute.default:
        return [*_views(node.args[0]), node]
    if node.target in RESHAPES and (source := value(node.args[0])).ndim == 2 < value(node).ndim:
        if same_shape(source.shape[1:], value(node).shape[-1:]) and is_dense(
            node.args[0], torch.contiguous_format
        ):
            return [*_views(node.args[0]), node]
    return [node]


def _is_misaligned(node: Node) -> bool:
    x = value(node)
    if x.ndim != 2 or not is_concrete_int(x.shape[1]) or not is_dense(node, torch.contiguous_format):
        return False
    return int(x.shape[1]) > 1 and int(x.shape[1]) * x.itemsize % VECTOR_BYTES != 0


def _is_computed_by_inductor(node: Node) -> bool:
    """If so, padding it costs nothing."""
    return is_pointwise(base(node))


def _redirect(matrix: Node, calls: list[tuple[Node, int]]) -> None:
    sums = [user for user in matrix.users if user.target is aten.sum.dim_IntList]  # A bias's gradient.
    with matrix.graph.inserting_before(min([*sums, *[call for call, _ in calls]])):
        aligned = add_call(ALIGNED, matrix)
    for user in sums:
        user.replace_input_with(matrix, aligned)
    for call, side in calls:
        tensors = list(_tensors(call))
        old, tensors[side] = tensors[side], aligned
        with matrix.graph.inserting_before(call):
            for view in _views(old)[1:]:
                tensors[side] = add_call(view.target, tensors[side], *view.args[1:])
        call.update_arg(0, tensors)
        erase_if_unused(old)
