"""Passes that are an epilogue with no product: a prologue's, or one that could not run with its sums."""

from dataclasses import replace

from falchion.codegen.axes import merge_axes, simplified
from falchion.core.problem import Problem, pass_of, stand_in
from falchion.core.prologue import Prologue
from falchion.core.tensor import Tensor

# The columns of a warp's chunk.
ROW = 64


def prepass(problem: Problem, prologue: Prologue) -> Problem:
    """The pass that stores the prologue's result."""
    if prologue.offsets:
        return replace(pass_of(prologue), bound=problem.bound)
    # Unlike an epilogue's, its axes can be reordered even if it has coordinates or blocks.
    ordered = prologue.permuted(_memory_order(prologue.result))
    return flattened(replace(pass_of(ordered), bound=problem.bound))


def flattened(problem: Problem) -> Problem:
    """The same pass with its axes in the first output's order in memory, and as few as the strides allow."""
    if not problem.is_elementwise:
        return simplified(problem)
    order, count = _memory_order(problem.outputs[0]), len(problem.inputs)
    tensors = _merged([x.permuted(order) for x in problem.inputs + problem.outputs])
    *batch, m, n = tensors[0].shape
    if n < min(problem.n, ROW // 4):  # Most of each chunk would be unused.
        return simplified(problem)
    a, b = stand_in(problem.a, (*batch, m, 0)), stand_in(problem.b, (*batch, 0, n))
    inputs, outputs = tuple(tensors[:count]), tuple(tensors[count:])
    return simplified(replace(problem, a=a, b=b, inputs=inputs, outputs=outputs))


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(len(tensor.shape)), key=lambda i: (tensor.shape[i] > 1, -abs(tensor.strides[i])))


def _merged(tensors: list[Tensor]) -> list[Tensor]:
    """With as few axes as their strides allow, but at least two."""
    rank, elements = len(tensors[0].shape), tensors[0].elements
    merged = merge_axes(tensors, rank)
    if len(merged[0].shape) > 1:
        return merged
    if elements % ROW:
        return merge_axes(tensors, rank - 1)
    return [x.with_axes([(elements // ROW, ROW * x.strides[0]), (ROW, x.strides[0])]) for x in merged]
