"""What Inductor keeps in memory: values that it would compute again for each reader, or overwrite."""

import operator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import convert_shape_to_inductor, get_donated_idxs
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.nodes import (
    SINES,
    add_call,
    base,
    example,
    is_inlined,
    is_pointwise,
    is_tensor,
    is_view,
    value,
)
from falchion.torch.registry import define

_MANY_READERS = 4

STORED = define("stored(Tensor x) -> Tensor", torch.clone)


@register_lowering(STORED, type_promotion_kind=None)
def _lower(x: Any) -> Any:
    node = V.graph.current_node
    (source,) = node.all_input_nodes
    # Inductor may update either tensor in place, so they share a buffer only if nothing else sees the source.
    if len(source.users) > 1 or not is_inlined(source):
        x = ir.ExternKernel.copy_input(x)
    x.realize()
    return ir.ExternKernel.require_exact_strides(x, convert_shape_to_inductor(value(node).stride()))


def store_tables(graph: Graph) -> None:
    """Stores a costly value that is broadcast, such as the rotary sines that all the heads read."""
    for node in [x for x in graph.nodes if x.target in SINES]:
        while len(node.users) == 1 and is_pointwise(user := min(node.users)) and _size(user) == _size(node):
            node = user
        if is_tensor(node) and any(_largest_reader(x) >= _MANY_READERS * _size(node) for x in node.users):
            _store(node)


def store_operands(graph: Graph) -> None:
    """Inductor would write a copy for each view that our calls read, as for Q, K and V or a transpose."""
    calls = graph.find_nodes(op="call_function", target=DIRECT)
    for node in dict.fromkeys(base(x) for call in calls for x in call.all_input_nodes):
        if is_inlined(node) and is_tensor(node):
            _store(node)


def protect_shared_inputs(graph: Graph) -> None:
    """Inductor overwrites a saved tensor after its last read, even if a view of it was saved too.

    Our calls make that likelier to matter, since an epilogue's arguments are computed before its GEMM.
    """
    inputs, donated = graph.find_nodes(op="placeholder"), get_donated_idxs()
    if donated and any(x.name.startswith("tangents") for x in inputs):
        storages = [get_node_storage(x) for x in inputs]
        shared = {at for at, storage in enumerate(storages) if storages.count(storage) > 1}
        donated[:] = [at for at in donated if at not in shared]


def refresh_views(graph: Graph) -> None:
    """Inductor finds a tensor's views by their fake storage, and updates it in place if none is read later.

    Its own refresh can miss a view whose source was replaced, since it compares arguments by `id`.
    """
    for node in graph.nodes:
        if node.target is operator.getitem and is_view(node.args[0]):
            node.meta["val"] = value(node.args[0])[node.args[1]]
        elif is_view(node) and is_tensor(source := node.args[0]) and not node.meta.get("unbacked_bindings"):
            if get_node_storage(node) != get_node_storage(source):
                args, keywords = map_arg((node.args, node.kwargs), value)
                with value(source).fake_mode:
                    node.meta["val"] = node.target(*args, **keywords)


def _store(node: Node) -> None:
    with node.graph.inserting_before(node.next):
        stored = add_call(STORED, node)
    node.replace_all_uses_with(stored, lambda user: user is not stored)


def _size(node: Node) -> int:
    return int(example(value(node).numel())) if is_tensor(node) else 0


def _largest_reader(node: Node) -> int:
    if is_view(node):
        return max(map(_largest_reader, node.users), default=0)
    return _size(node) if is_pointwise(node) else 0
