"""Decides which 16-bit values are rounded. Each is rounded for all of its readers, or for none.

Rounding costs instructions, so a value stays in f32 if it only leads smoothly to one rounded result.
"""

from collections.abc import Iterable

from torch._inductor import config
from torch.fx import Graph, Node

from falchion.torch.backend.nodes import CAST, is_pointwise, is_view, value
from falchion.torch.backend.pointwise import JUMPS
from falchion.torch.backend.regions import Region, is_stored_anyway

# Inductor's mark, in a node's meta, for an operation that it must round as eager PyTorch does.
_AS_EAGER = "low_precision_pointwise_barrier"


def mark_sensitive(graph: Graph) -> None:
    """Marks the values that must be eager's, whether Inductor or an epilogue computes them.

    These are the inputs of a comparison or a `floor`, and what a backward graph computes again:
    that must agree with the masks that the forward graph saved.
    """
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if is_backward and node.meta.get("partitioner_tag") != "is_backward":
            node.meta[_AS_EAGER] = True
        for x in node.all_input_nodes if node.target in JUMPS else ():
            _mark(x, stop_at_stored=True)


def mark_arguments(arguments: Iterable[Node]) -> None:
    """Our kernel reads them rounded, from memory, so their readers in Inductor's kernels must too."""
    for node in arguments:
        _mark(node, stop_at_stored=False)


def _mark(node: Node, stop_at_stored: bool) -> None:
    """Also marks the pointwise operations that lead to it: Inductor rounds a marked node's inputs."""
    waiting = [node]
    while waiting:
        if _AS_EAGER not in (node := waiting.pop()).meta:
            node.meta[_AS_EAGER] = True
            if is_view(node) or (is_pointwise(node) and not (stop_at_stored and is_stored_anyway(node))):
                waiting += node.all_input_nodes


def rounded_in(region: Region) -> set[Node]:
    """The values that the epilogue rounds to their types."""
    if config.emulate_precision_casts:
        return set(region.computed)
    rounded, outputs = set(), region.outputs
    # For each value, the nearest stores and narrowing casts that it leads to.
    ends: dict[Node, set[Node]] = {}
    for node in reversed(region.computed):
        reached = {end for user in node.users for end in ends.get(user, ())}
        if node in outputs or len(reached) > 1 or _AS_EAGER in node.meta:
            rounded.add(node)
        narrows = node.target is CAST and value(node).itemsize < value(node.args[0]).itemsize
        ends[node] = {node} if narrows or node in outputs else reached
    return rounded
