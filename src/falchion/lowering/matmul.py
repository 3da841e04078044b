"""Lowers a matmul, a grouped one, and the elementwise passes that go with any problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from falchion.core.convolution import Window
from falchion.core.gathered import Gathered
from falchion.core.problem import Copy, Epilogue, Matmul, Problem
from falchion.core.prologue import Prologue
from falchion.core.target import Target
from falchion.core.tensor import Tensor
from falchion.lowering.axes import join_axis, memory_order, merge_axes, with_leading_axis
from falchion.lowering.direct import Direct
from falchion.lowering.gemm import Gemm, Operand

# The columns of a warp's chunk.
ROW = 64


class PadRows(NamedTuple):
    """Copies an NHWC image to (N, H, a row of pixels of `channels`), starting `left` pixels early."""

    source: Tensor
    destination: Tensor
    left: int
    channels: int


class FoldRows(NamedTuple):
    """Adds (N, H, positions, taps by channels) up into the pixels that the taps meet. Both are dense."""

    rows: Tensor
    image: Tensor
    window: Window


Helper = Copy | PadRows | FoldRows | Gemm  # A Gemm here has K = 0.


@dataclass
class Lowered:
    """In order: the problem's copies in and its prologues, `before`, `gemms`, `after`, its copies out."""

    problem: Problem
    target: Target
    gemms: Sequence[Gemm]  # They may run side by side. The config is chosen for the first.
    workspace_bytes: int
    before: Sequence[Helper] = ()
    after: Sequence[Helper] = ()
    notes: Sequence[str] = ()  # A sentence on each copy among those.
    recorded_as: Gemm | None = None  # What tuning records describe, if not `main()`.
    # The same problem for the direct family, where that can run it. Its `direct` takes the place of GEMMs.
    alternative: "Lowered | None" = None
    direct: Direct | None = None
    when_swapped: "Lowered | None" = None  # For a config that asks for a swap which this one would refuse.

    def for_swap(self, swap: bool | None) -> "Lowered":
        return (swap and self.when_swapped) or self

    def main(self, swap: bool | None = False) -> Gemm:
        return self.for_swap(swap).gemms[0].oriented(swap)


def gemm_of(problem: Problem) -> Gemm:
    """A matmul with as few batch axes as can be, but at least one."""
    assert isinstance(problem.operation, Matmul)
    (a, b, groups), epilogue = problem.operation, problem.epilogue
    if groups:  # Its one batch axis is the group. Groups of no K at all are a plain batch.
        groups = None if groups.axis == "k" and not a.shape[-1] else groups
    elif len(a.shape) > 2 and not epilogue.depends_on_axes:
        b, *rest = merge_axes([b, a, *epilogue.arrays], len(a.shape) - 2)
        # Matrices that share one B are just more rows.
        if (
            b.strides[-3] == 0
            and not isinstance(a, Gathered)
            and (taller := join_axis(rest, len(b.shape) - 3))
        ):
            b, rest = b.with_axes(b.axes[:-3] + b.axes[-2:]), taller
        a, epilogue = rest[0], epilogue.on(rest[1:])
    if len(a.shape) == 2:
        a, b, epilogue = with_leading_axis(a), with_leading_axis(b), epilogue.mapped(with_leading_axis)
    n = b.shape[-1]
    if epilogue.graph.fold:
        a, b, epilogue, n = with_runs_as_batch(a, b, epilogue)
    (*batch, m, k), (first, second) = a.shape, problem.prologues
    operands = Operand("a", a, first), Operand("b", b.transposed(), second and second.transposed())
    return Gemm(tuple(batch), m, n, k, *operands, epilogue, problem.precision, problem.bound, groups)


def with_runs_as_batch(a: Tensor, b: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor, Epilogue, int]:
    """The runs of columns become the last batch axis, along which A and B have extent 1. Also gives N."""
    graph, n, rank = epilogue.graph, b.shape[-1], len(a.shape)
    assert graph.fold
    if not a.shape[-1]:  # With no accumulators, each run can be padded.
        nodes = tuple([replace(x, detail=0) if x.op == "accum" else x for x in graph.nodes])
        fold = graph.fold._replace(halves="")
        graph = replace(graph, nodes=nodes, fold=fold)
        n = fold.runs * graph.pitch if n else 0
    epilogue = epilogue.mapped(lambda x: x.permuted((*range(rank - 2), rank - 1, rank - 2, rank)))
    epilogue = epilogue._replace(graph=graph.with_axes_moved({-3: -2, -2: -3}))
    return with_axis_of_runs(a), with_axis_of_runs(b), epilogue, n


def with_axis_of_runs(x: Tensor) -> Tensor:
    rank = len(x.shape)
    return with_leading_axis(x).permuted((*range(1, rank - 1), 0, rank - 1, rank))


def prologue_pass(problem: Problem, prologue: Prologue) -> Gemm:
    """For a prologue that the mainloop does not run."""
    if prologue.offsets:
        return gemm_of(Problem.of_prologue(prologue)._replace(bound=problem.bound))
    # Unlike an epilogue's, its axes can be reordered even if it has coordinates or blocks.
    ordered = prologue.permuted(memory_order(prologue.result))
    return pass_of(Problem.of_prologue(ordered)._replace(bound=problem.bound))


def pass_of(problem: Problem) -> Gemm:
    """A problem with K = 0, with its axes in the first output's order in memory, and as few as can be."""
    epilogue, (a, b) = problem.epilogue, problem.operation.operands
    if epilogue.is_elementwise:
        order = memory_order(epilogue.outputs[0])
        arrays = _flattened([x.permuted(order) for x in epilogue.arrays])
        if arrays[0].shape[-1] >= min(b.shape[-1], ROW // 4):  # Or most of each chunk would be unused.
            matmul = Matmul.empty(arrays[0].shape, a.dtype, b.dtype)
            problem = problem._replace(operation=matmul, epilogue=epilogue.on(arrays))
    return gemm_of(problem)


def _flattened(tensors: list[Tensor]) -> list[Tensor]:
    """With as few axes as their strides allow, but at least two."""
    rank, elements = len(tensors[0].shape), tensors[0].elements
    merged = merge_axes(tensors, rank)
    if len(merged[0].shape) > 1:
        return merged
    if elements % ROW:
        return merge_axes(tensors, rank - 1)
    return [x.with_axes([(elements // ROW, ROW * x.strides[0]), (ROW, x.strides[0])]) for x in merged]
