"""Questions about the nodes of a graph, and edits. None adds a guard, so none causes a recompile."""

from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int

aten = torch.ops.aten
HALF_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (*HALF_FLOATS, torch.float32, torch.float64)
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
UNIT_AXES = (aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
SINES = (aten.sin.default, aten.cos.default)
_INLINED = (aten.cat.default, aten.constant_pad_nd.default, aten.embedding.default, aten.index.Tensor)
_AXES_FROM_INNERMOST = {torch.channels_last: (1, 3, 2, 0)}


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that the node gives."""
    return node.meta.get("val")


def traced(node: Any) -> Any:
    """The same in Dynamo's graph, or None for anything else."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def example(size: Any) -> Any:
    """What a size was when the graph was traced, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_tensor(node: Node) -> bool:
    """Whether it is a strided tensor whose sizes do not depend on data."""
    tensor = value(node)
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        return False
    return None not in map(example, (*tensor.shape, *tensor.stride()))


def is_dense(node: Node, order: torch.memory_format) -> bool:
    """False if a size that depends on data leaves it unknown."""
    tensor = value(node)
    step: int | None = 1
    for axis in _AXES_FROM_INNERMOST.get(order, reversed(range(tensor.ndim))):
        extent = example(tensor.shape[axis])
        if extent != 1 and (step is None or example(tensor.stride(axis)) != step):
            return False
        step = None if step is None or extent is None else step * extent
    return True


def memory_format(node: Node) -> torch.memory_format | None:
    if is_dense(node, torch.contiguous_format):
        return torch.contiguous_format
    return torch.channels_last if value(node).ndim == 4 and is_dense(node, torch.channels_last) else None


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def base(node: Node) -> Node:
    return base(node.all_input_nodes[0]) if is_view(node) else node


def readers(node: Node) -> list[Node]:
    """The users that need more than its sizes."""
    return [user for user in node.users if user.target is not aten.sym_size.int]


def is_pointwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_inlined(node: Node) -> bool:
    """Whether it is a new tensor that Inductor may compute inside its readers."""
    return is_pointwise(node) or node.target in _INLINED


def add_call(target: Any, tensor: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the insertion point, with its fake value."""
    node = tensor.graph.call_function(target, (tensor, *args), kwargs)
    with value(tensor).fake_mode:
        node.meta["val"] = target(*map_arg(node.args, value), **kwargs)
    return node


def sizes_of(node: Node) -> list[Any]:
    """Inductor refuses a node for a size that has turned out to be fixed."""
    return [
        example(size) if is_concrete_int(size) else add_call(aten.sym_size.int, node, axis)
        for axis, size in enumerate(value(node).shape)
    ]


def axis_order(node: Node) -> list[int]:
    """Its axes, from the outermost in memory."""
    return sorted(range(value(node).ndim), key=lambda axis: -example(value(node).stride(axis)))


def replace(old: Node, new: Node) -> None:
    new.meta = old.meta | new.meta
    old.replace_all_uses_with(new)
    erase_if_unused(old)


def erase_if_unused(node: Node) -> None:
    """Erases its dead inputs too, which would otherwise count as users of other nodes."""
    if not (node.users or node._erased or node.is_impure()):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            erase_if_unused(source)
