"""Rewrites a problem's axes without moving any data."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from falchion.core.blocked import any_blocked
from falchion.core.convolution import PixelRows
from falchion.core.errors import ConfigError
from falchion.core.graph import Graph
from falchion.core.problem import MAX_EXTENT, Problem
from falchion.core.tensor import Tensor


def _joined(tensor: Tensor, axis: int) -> Tensor | None:
    """With `axis` and the next as one, if the strides allow it."""
    (outer, outer_stride), (inner, inner_stride) = tensor.axes[axis : axis + 2]
    if outer * inner > MAX_EXTENT or (outer > 1 and inner > 1 and outer_stride != inner * inner_stride):
        return None
    joined = (outer * inner, outer_stride if inner == 1 and outer > 1 else inner_stride)
    return tensor.with_axes([*tensor.axes[:axis], joined, *tensor.axes[axis + 2 :]])


def _all_joined(tensors: Sequence[Tensor], axis: int) -> list[Tensor] | None:
    joined = [result for tensor in tensors if (result := _joined(tensor, axis))]
    return joined if len(joined) == len(tensors) else None


def merge_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Joins as many of the first `count` axes, which the tensors share, as all their strides allow."""
    merged = list(tensors)
    for axis in reversed(range(count - 1)):
        merged = _all_joined(merged, axis) or merged
    return merged


def with_leading_axis(tensor: Tensor) -> Tensor:
    return tensor.broadcast_to((1, *tensor.shape))


def with_arrays(problem: Problem, change: Callable[[Tensor], Tensor]) -> Problem:
    """With each array of the epilogue changed."""
    return replace(
        problem, inputs=tuple(map(change, problem.inputs)), outputs=tuple(map(change, problem.outputs))
    )


def _mapped(problem: Problem, change: Callable[[Tensor], Tensor]) -> Problem:
    return replace(with_arrays(problem, change), a=change(problem.a), b=change(problem.b))


def simplified(problem: Problem) -> Problem:
    """The same problem with as few batch axes as can be, but at least one."""
    graph = problem.epilogue
    if problem.groups:  # Its one batch axis is the group. Groups of no K at all are a plain batch.
        return replace(problem, groups=None) if problem.groups_split("k") and not problem.k else problem
    # Coordinates, blocks and reductions mean the axes as the user gave them.
    has_coordinates = any(node.op == "index" for node in graph.nodes) or any_blocked(problem.inputs)
    if not has_coordinates and not any(r.reduction for r in graph.results):
        b, *rest = merge_axes([problem.b, problem.a, *problem.inputs, *problem.outputs], len(problem.batch))
        # Matrices that share one B are just more rows.
        if len(b.shape) > 2 and b.strides[-3] == 0 and (taller := _all_joined(rest, len(b.shape) - 3)):
            b, rest = b.with_axes(b.axes[:-3] + b.axes[-2:]), taller
        split = 1 + len(problem.inputs)
        problem = replace(problem, a=rest[0], b=b, inputs=tuple(rest[1:split]), outputs=tuple(rest[split:]))
    return problem if problem.batch else _mapped(problem, with_leading_axis)


def why_not_swapped(problem: Problem) -> str | None:
    if any(node.halved for node in problem.epilogue.nodes):
        return "an epilogue that pairs neighbouring columns"
    if any(isinstance(array, PixelRows) for array in problem.inputs + problem.outputs):
        return "an epilogue on pixels that are not evenly spaced"
    if problem.groups_split("m"):
        return "groups that split M"
    return "a depthwise convolution" if problem.is_depthwise else None


def swapped(problem: Problem) -> Problem:
    """The same problem as the product of B's transpose and A's."""
    graph = problem.epilogue
    if why := why_not_swapped(problem):
        raise ConfigError(f"swap=True cannot run {why}")
    other = {-1: -2, -2: -1}
    nodes = [replace(n, detail=other.get(n.detail, n.detail)) if n.op == "index" else n for n in graph.nodes]
    results = [replace(r, axes=tuple(other.get(axis, axis) for axis in r.axes)) for r in graph.results]
    turned = _mapped(problem, Tensor.transposed)
    graph, views = Graph(tuple(nodes), tuple(results)), (problem.views[1], problem.views[0])
    b, a = (prologue and prologue.transposed() for prologue in problem.prologues)
    return replace(turned, a=turned.b, b=turned.a, epilogue=graph, prologues=(a, b), views=views)
