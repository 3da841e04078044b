"""Finds how a mixture of experts moves its rows: a gather before a grouped GEMM, and a scatter after it."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils.checkpoint import CheckpointPolicy

from falchion.core.tensor import VECTOR_BYTES
from falchion.torch.backend import pointwise
from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.gemms import as_gemm
from falchion.torch.backend.nodes import (
    CAST,
    FLOATS,
    RESHAPES,
    add_call,
    aten,
    erase_if_unused,
    example,
    is_dense,
    is_pointwise,
    is_tensor,
    readers,
    sizes_of,
    value,
)
from falchion.torch.fake import same_shape
from falchion.torch.stored_calls import call_text, parse_call

# Gathering slows a GEMM by a few percent. If each element is multiplied more often, a copy costs less.
MOST_REUSES = 2048
# Inductor unrolls only sums of under 8 terms. As reductions, sums of gathered rows are several times slower.
MOST_UNROLLED = 16
_IOTA = torch.ops.prims.iota.default
_INDICES = (torch.int32, torch.int64)


def plan_moves(joint: Graph) -> None:
    """Runs on the joint graph, because after partitioning a saved index's origin is unknown."""
    if not any(map(_grouped_operands, joint.nodes)):
        return
    for node in list(joint.nodes):
        if not node._erased and (scatter := _as_scatter(node)):
            _gather_instead(node, *scatter)
    for node in joint.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _unroll(node)
    for node in filter(_grouped_operands, joint.nodes):
        for moved in (*_gather_of(node, 0), *_gather_of(node, 1)):
            # A weight gradient gathers for itself, so that no gathered copy is saved for it.
            moved.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
            moved.meta.setdefault("ac_graph_id", 0)


def gather_in_load(call: Node) -> bool:
    """Gives our grouped GEMM an `fl.gathered` operand in place of a copy, if it has such an operand."""
    for side in (0, 1) if _grouped_operands(call) else ():
        if chain := _gather_of(call, side):
            args: Any = call.args
            tensors, (operation, names, keywords) = list(args[0]), parse_call(args[5])
            with call.graph.inserting_before(call):
                tensors.insert(3, _rows_of(chain))
            tensors[side] = chain[0].args[0]
            key = f"{'ab'[side]}.{'columns' if chain[-1].target is aten.permute.default else 'rows'}"
            call.args = tensors, *args[1:5], call_text(operation, (key, *names), keywords)
            erase_if_unused(chain[-1])
            return True
    return False


def _grouped_operands(node: Node) -> Sequence[Node]:
    """A, B and the offsets, if it is a plain grouped GEMM."""
    args: Any = node.args
    if node.target is DIRECT:
        return args[0][:3] if parse_call(args[5])[0] == "grouped_matmul" else ()
    gemm = as_gemm(node)
    return (*gemm.operands, gemm.offsets) if gemm and gemm.offsets and not gemm.why_not() else ()


def _gather_of(gemm: Node, side: int) -> list[Node]:
    """The nodes that make an operand: `x[rows]`, masks of whole rows, and perhaps a transpose.

    Empty unless a loader can gather it, and that saves a copy and pays.
    """
    a, b, _ = operands = _grouped_operands(gemm)
    chain: list[Any] = [operands[side]]
    is_turned = chain[0].target is aten.permute.default and list(chain[0].args[1]) == [1, 0]
    # The index must run along the axis that the groups split.
    if value(chain[0]).ndim != 2 or is_turned != (side == 0 and value(b).ndim == 2):
        return []
    if example(value(a).shape[0] if side else value(b).shape[-1]) > MOST_REUSES:
        return []
    chain[:0] = chain[0].args[:is_turned]
    while chain[0].target is aten.where.self:
        mask, *choices = chain[0].args
        kept = [x for x in choices if pointwise.constant(x) != 0]
        if len(kept) != 1 or not same_shape(value(mask).shape, (value(chain[0]).shape[0], 1)):
            return []
        chain[:0] = kept
    if chain[0].target is not aten.index.Tensor or len(chain[0].args[1]) != 1:
        return []
    x, (rows,) = chain[0].args
    if not (is_tensor(x) and _is_index(rows, x) and is_dense(x, torch.contiguous_format)):
        return []
    first, last = value(chain[0]), value(chain[-1 - is_turned])
    is_alike = first.dtype == last.dtype and same_shape(first.shape, last.shape)
    has_vectors = first.itemsize == 2 and example(first.shape[-1]) * first.itemsize % VECTOR_BYTES == 0
    return chain if is_alike and has_vectors and _feeds_only_groups(chain[0]) else []


def _feeds_only_groups(node: Node) -> bool:
    moves = aten.where.self, aten.permute.default
    return all(
        _feeds_only_groups(user) if user.target in moves else node in _grouped_operands(user)[:2]
        for user in readers(node)
    )


def _rows_of(chain: list[Any]) -> Any:
    """A masked row gets the number -1, which reads as zeros."""
    x, (rows,) = chain[0].args
    # Indexing the row numbers keeps PyTorch's meaning of a negative index, and its check for a bad one.
    rows = add_call(aten.index.Tensor, _row_numbers(x, torch.int32), [rows])
    for node in chain:
        if node.target is aten.where.self:
            choices = [rows if y in chain else _new(aten.full.default, rows, [], -1) for y in node.args[1:]]
            rows = add_call(aten.where.self, add_call(aten.squeeze.dim, node.args[0], 1), *choices)
    return rows


def _is_index(index: Node, x: Node) -> bool:
    vector = value(index)
    return (
        is_tensor(index)
        and vector.ndim == 1
        and vector.dtype in _INDICES
        and vector.device == value(x).device
    )


def _as_scatter(node: Node) -> tuple[Node, Node, Node, bool] | None:
    """The base, the index along its first axis, the values, and whether they are added."""
    args: Any = node.args
    if node.target is aten.index_put.default and len(args[1]) == 1:
        found = args[0], args[1][0], args[2], bool(args[3:] and args[3])
    elif node.target in (aten.index_add.default, aten.scatter.src) and args[1] == 0:
        found = args[0], args[2], args[3], node.target is aten.index_add.default
    else:
        return None
    base, index, values, _ = found
    if node.kwargs or not (is_tensor(base) and is_tensor(values) and _is_index(index, base)):
        return None
    return found if same_shape(value(values).shape, (*value(index).shape, *value(base).shape[1:])) else None


def _gather_instead(node: Node, base: Node, index: Node, values: Node, adds: bool) -> None:
    """A permutation divided by k sends k values to each row. Gathering them needs no atomics and no zeros."""
    order, k = _uncast(index), 1
    if adds and order.target is aten.div.Tensor_mode and order.kwargs.get("rounding_mode"):
        order, k = _uncast(order.args[0]), order.args[1]
    if not (
        value(node).ndim == 2 and value(node).is_floating_point() and is_dense(node, torch.contiguous_format)
    ):
        return
    if type(k) is not int or not _permutes(order):
        return
    if not same_shape([k * value(base).shape[0]], value(order).shape):
        return
    with node.graph.inserting_before(node):
        rows = add_call(aten.view.default, _inverse(order), [-1, k])
        result = add_call(aten.sum.dim_IntList, add_call(aten.index.Tensor, values, [rows]), [1])
        if adds and pointwise.constant(base) != 0:
            result = add_call(aten.add.Tensor, base, result)
        _replace(node, result)


def _uncast(index: Any) -> Any:
    while isinstance(index, Node) and index.target is CAST and value(index).dtype in _INDICES:
        if value(index.args[0]).dtype not in _INDICES:
            break
        index = index.args[0]
    return index


def _permutes(index: Any) -> bool:
    """Whether the vector is sure to have each of its positions once."""
    if not isinstance(index, Node) or value(index).ndim != 1:
        return False
    if index.target is operator.getitem and index.args[1] == 1:
        return index.all_input_nodes[0].target in (aten.sort.default, aten.sort.stable)
    return _inverted(index) is not None


def _inverted(index: Node) -> Node | None:
    """The permutation that this is the inverse of, by `index[order] = arange(n)`."""
    if not (scatter := _as_scatter(index)) or scatter[3] or value(index).dtype not in _INDICES:
        return None
    order, numbers = _uncast(scatter[1]), scatter[2]
    counts = numbers.target is _IOTA and (numbers.kwargs["start"], numbers.kwargs["step"]) == (0, 1)
    return (
        order if counts and _permutes(order) and same_shape(value(index).shape, value(order).shape) else None
    )


def _inverse(order: Node) -> Node:
    if known := _inverted(order):
        return known
    blank = _new(aten.full.default, order, sizes_of(order), 0)
    return add_call(aten.index_put.default, blank, [order], _row_numbers(order, value(order).dtype))


def _unroll(node: Node) -> None:
    """Makes the sum of each token's k gathered rows pointwise, which also lets it fuse with what follows."""
    x, axes, *keeps = node.args
    if not isinstance(x, Node) or not is_tensor(x) or axes not in ([1], [-2]) or any(keeps) or node.kwargs:
        return
    if value(x).ndim != 3 or value(x).dtype not in FLOATS or not is_dense(node, torch.contiguous_format):
        return
    k, moved = value(x).shape[1], _moves_into(x, value(x).shape)
    if not (moved and is_concrete_int(k) and 0 < int(k) <= MOST_UNROLLED):
        return

    def choice(y: Node, i: int) -> Node:
        """`y[:, i]`, broadcasting as y does."""
        args: Any = y.args
        if y not in moved:
            has_axis = isinstance(value(y), torch.Tensor) and value(y).ndim >= 2
            return add_call(aten.select.int, y, -2, i * (example(value(y).shape[-2]) > 1)) if has_axis else y
        if is_pointwise(y):
            return add_call(y.target, *map_arg(args, lambda z: choice(z, i)))
        source, (rows,) = args[0].args if y.target in RESHAPES else args
        rows = add_call(aten.reshape.default, rows, [-1, int(k)])
        return add_call(aten.index.Tensor, source, [add_call(aten.select.int, rows, 1, i)])

    with node.graph.inserting_before(node):
        wide = torch.promote_types(value(x).dtype, torch.float32)
        terms = [add_call(CAST, choice(x, i), wide) for i in range(int(k))]
        _replace(node, add_call(CAST, reduce(partial(add_call, aten.add.Tensor), terms), value(x).dtype))


def _moves_into(node: Node, shape: Sequence[Any], depth: int = 4) -> set[Node]:
    """The gathers of a matrix's rows that have this shape, and the products and casts from them to `node`."""
    if not (depth and is_tensor(node) and same_shape(value(node).shape, shape)):
        return set()
    if node.target in (CAST, aten.mul.Tensor):
        earlier = {y for x in node.all_input_nodes for y in _moves_into(x, shape, depth - 1)}
        return earlier and earlier | {node}
    gather: Any = node.args[0] if node.target in RESHAPES else node
    if gather.target is not aten.index.Tensor or len(gather.args[1]) != 1:
        return set()
    source, rows = value(gather.args[0]), value(gather.args[1][0])
    takes_rows = source.ndim == 2 and rows.dtype in _INDICES and same_shape(source.shape[1:], shape[2:])
    return {node} if takes_rows else set()


def _replace(old: Node, new: Node) -> None:
    if not is_dense(new, torch.contiguous_format):
        new = add_call(aten.clone.default, new, memory_format=torch.contiguous_format)
    old.replace_all_uses_with(new)
    erase_if_unused(old)


def _row_numbers(x: Node, dtype: torch.dtype) -> Node:
    """`arange(len(x))`."""
    return _new(_IOTA, x, sizes_of(x)[0], start=0, step=1, dtype=dtype, requires_grad=False)


def _new(factory: Any, like: Node, *args: Any, **keywords: Any) -> Node:
    keywords = {"dtype": value(like).dtype, "device": value(like).device} | keywords
    node = like.graph.call_function(factory, args, keywords)
    with value(like).fake_mode:
        node.meta["val"] = factory(*map_arg(args, value), **keywords)
    return node
