"""Gives aligned rows to a GEMM's operand of odd width, such as the gradient of a vocabulary's logits.

Each GEMM would otherwise copy it. Inductor instead has the kernel that computes it write the padded rows.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.core.tensor import VECTOR_BYTES, round_up
from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.nodes import (
    add_call,
    aten,
    erase_if_unused,
    is_dense,
    is_pointwise,
    is_view,
    value,
)
from falchion.torch.registry import define

# TMA is fastest on rows that start on a cache line.
_LINE_BYTES = 128


def _pitch(width: int, dtype: torch.dtype) -> int:
    row_bytes = width * dtype.itemsize
    return round_up(row_bytes, _LINE_BYTES if row_bytes > 2 * _LINE_BYTES else VECTOR_BYTES) // dtype.itemsize


def _padded_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, (_pitch(int(x.shape[1]), x.dtype), 1))


ALIGNED = define("aligned(Tensor matrix) -> Tensor", lambda x: _padded_like(x).copy_(x), fake=_padded_like)


@register_lowering(ALIGNED, type_promotion_kind=None)
def _lower(matrix: Any) -> Any:
    return ir.ExternKernel.require_exact_strides(matrix, value(V.graph.current_node).stride())


def align_operands(graph: Graph) -> None:
    readers: dict[Node, list[tuple[Node, int]]] = {}
    for call in graph.find_nodes(op="call_function", target=DIRECT):
        for side, operand in enumerate(_tensors(call)[:2]):
            readers.setdefault(_untransposed(operand)[0], []).append((call, side))
    for matrix, calls in readers.items():
        if _is_misaligned(matrix) and (len(calls) > 1 or _is_computed_by_inductor(matrix)):
            _redirect(matrix, calls)


def _tensors(call: Node) -> Any:
    return call.args[0]


def _untransposed(node: Any, is_transposed: bool = False) -> tuple[Node, bool]:
    if node.target is aten.permute.default and list(node.args[1]) == [1, 0]:
        return _untransposed(node.args[0], not is_transposed)
    return node, is_transposed


def _is_misaligned(node: Node) -> bool:
    x = value(node)
    if x.ndim != 2 or not is_concrete_int(x.shape[1]) or not is_dense(node, torch.contiguous_format):
        return False
    return int(x.shape[1]) > 1 and int(x.shape[1]) * x.itemsize % VECTOR_BYTES != 0


def _is_computed_by_inductor(node: Node) -> bool:
    """If so, padding it costs nothing."""
    if is_view(node):
        return _is_computed_by_inductor(node.all_input_nodes[0])
    return is_pointwise(node)


def _redirect(matrix: Node, calls: Collection[tuple[Node, int]]) -> None:
    graph = matrix.graph
    first = min(call for call, _ in calls)
    sums = [user for user in matrix.users if user.target is aten.sum.dim_IntList]  # A bias's gradient.
    with graph.inserting_before(min([first, *sums])):
        aligned = add_call(ALIGNED, matrix)
        transposed = add_call(aten.permute.default, aligned, [1, 0])
    for user in sums:
        user.replace_input_with(matrix, aligned)
    for call, side in calls:
        tensors = list(_tensors(call))
        old, tensors[side] = tensors[side], transposed if _untransposed(tensors[side])[1] else aligned
        call.update_arg(0, tensors)
        erase_if_unused(old)
    erase_if_unused(transposed)
