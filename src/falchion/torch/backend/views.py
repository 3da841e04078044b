"""Shortens the views after a `bmm`, so that `einsum` fuses as the same `matmul` would.

`einsum` always makes a batch, if only of one, and carries each contracted axis along with a size of 1.
"""

import math
from typing import Any

import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.torch.backend.nodes import (
    RESHAPES,
    UNIT_AXES,
    add_call,
    aten,
    axis_order,
    example,
    is_dense,
    is_tensor,
    replace,
    sizes_of,
    value,
)
from falchion.torch.fake import same_shape

_VIEWS = (*RESHAPES, *UNIT_AXES, aten.permute.default)


def shorten_views(gemm: Node) -> Node:
    """At most three remain: one splits rows, one splits columns, and one permutes. Returns the GEMM."""
    chain = [gemm]
    while len(chain[-1].users) == 1 and _is_view_of(user := min(chain[-1].users), chain[-1]):
        chain.append(user)
    # On a GPU, Inductor has made a batch of one into `mm` and `unsqueeze`.
    batched = [x for x in chain[:2] if x.target in (aten.bmm.default, aten.unsqueeze.default)]
    if len(chain) == 1 or not batched or not any(1 in _shape(x) for x in chain):
        return gemm
    last, width = chain[-1], value(gemm).shape[-1]
    order = [*range(value(last).ndim)] if is_dense(last, torch.contiguous_format) else axis_order(last)
    shape = [value(last).shape[axis] for axis in order]
    result = gemm = _without_batch(gemm) if _shape(gemm)[:-2] == [1] else gemm
    with last.graph.inserting_before(last):
        others = iter(_long_sizes(chain))
        sizes = [1 if example(size) == 1 else next(others) for size in shape]
        rows = [i for i in range(1, len(shape)) if same_shape([math.prod(shape[i:])], [width])]
        if rows and value(gemm).ndim <= rows[-1] < len(shape) - 1 and is_concrete_int(width):
            result = add_call(aten.reshape.default, result, [*sizes[: rows[-1]], int(width)])
        if not same_shape(value(result).shape, shape):
            result = add_call(aten.reshape.default, result, sizes)
        if order != sorted(order):
            result = add_call(aten.permute.default, result, [*map(order.index, sorted(order))])
    replace(last, result)
    return gemm


def _long_sizes(chain: list[Any]) -> list[Any]:
    """A node or a number for each of the last view's sizes that is not 1, from the outermost in memory."""
    known = [chain[0], *[x for x in chain if x.target in RESHAPES]][-1]
    first, second = known.args
    sizes = second if known.target in RESHAPES else [*sizes_of(first)[:-1], sizes_of(second)[-1]]
    return [sizes[axis] for axis in axis_order(known) if _shape(known)[axis] != 1]


def _is_view_of(node: Node, source: Node) -> bool:
    """A reshape of a permuted tensor may be a copy."""
    return node.target in _VIEWS and is_tensor(node) and get_node_storage(node) == get_node_storage(source)


def _shape(node: Node) -> list[int]:
    return [example(size) for size in value(node).shape]


def _without_batch(bmm: Node) -> Node:
    operands: Any = bmm.args
    with bmm.graph.inserting_before(bmm):
        mm = add_call(aten.mm.default, *[add_call(aten.squeeze.dim, x, 0) for x in operands])
    mm.meta = bmm.meta | mm.meta
    return mm
