"""A prologue as a pass of its own, which is an epilogue with no product."""

from dataclasses import replace

from falchion.codegen.axes import merge_axes, simplified
from falchion.core.blocked import any_blocked
from falchion.core.problem import Problem, pass_of
from falchion.core.prologue import Prologue

# The columns of a warp's chunk.
ROW = 64


def prepass(problem: Problem, prologue: Prologue) -> Problem:
    """Its axes are in the operand's order in memory, and as few as the arrays' strides allow."""
    if prologue.offsets:
        return replace(pass_of(prologue), bound=problem.bound)
    result = prologue.result
    order = sorted(range(len(result.shape)), key=lambda i: (result.shape[i] > 1, -result.strides[i]))
    prologue = prologue.permuted(order)
    tensors = [prologue.source, prologue.result, *prologue.inputs]
    if not any_blocked(tensors) and not any(node.op == "index" for node in prologue.graph.nodes):
        merged = merge_axes(tensors, len(order))
        if len(merged[0].shape) == 1 and result.elements % ROW == 0:
            merged = [
                x.with_axes([(result.elements // ROW, ROW * x.strides[0]), (ROW, x.strides[0])])
                for x in merged
            ]
        elif len(merged[0].shape) == 1:
            merged = merge_axes(tensors, len(order) - 1)
        prologue = Prologue(merged[0], prologue.graph, tuple(merged[2:]), merged[1])
    return simplified(replace(pass_of(prologue), bound=problem.bound))
