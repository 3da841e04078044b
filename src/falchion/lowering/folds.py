"""Lowers a problem whose epilogue folds its columns, for a split or for reductions over runs of them."""

from collections.abc import Callable
from dataclasses import replace

from falchion.core.convolution import CHANNELS_FIRST, Convolution
from falchion.core.dtypes import F64, FP8, U8
from falchion.core.fold import MAX_SHORT_REDUCTION
from falchion.core.graph import Graph
from falchion.core.problem import Epilogue, Matmul, Problem
from falchion.core.tensor import VECTOR_BYTES, WORKSPACE, Tensor, Workspace
from falchion.lowering.matmul import Lowered, gemm_of


def why_not_fused(problem: Problem) -> str | None:
    """Why the GEMM's own kernel cannot run the folded epilogue."""
    graph, operation = problem.epilogue.graph, problem.operation
    assert graph.fold
    (runs, width, halves), (a, b) = graph.fold, operation.operands
    if isinstance(operation, Convolution):
        return "it splits or reduces a part of a convolution's result"
    if not operation.k:
        return None
    if any(problem.prologues) or a.dtype.size != b.dtype.size or type(b) is not Tensor:
        return "an operand is converted or gathered as it is loaded"
    if a.dtype is F64 or problem.precision == "3xtf32":
        return "f64 and 3xtf32 leave too few registers"
    if runs > 1 and graph.pitch != width:
        return f"its runs have {width} columns, and {graph.pitch} would suit the tiles"
    widest = MAX_SHORT_REDUCTION // (1 + (a.dtype in FP8))  # Promotion takes as many registers again.
    if (halves == "inner" or graph.has_short_reduction) and graph.fold.parts * graph.pitch > widest:
        return f"it combines columns that lie more than {widest} apart"
    if halves == "outer" and problem.groups and problem.groups.axis == "k":
        return "groups that split K cannot load the halves of b side by side"
    if halves == "outer" and b.strides[-2] != 1 and runs * width % VECTOR_BYTES:
        return "the second half of b is not aligned"
    return None


def deferred(problem: Problem, why: str, lower: Callable[[Problem], Lowered]) -> Lowered:
    """The GEMM only stores its accumulators, and the epilogue is a second kernel."""
    graph, operation, groups = problem.epilogue.graph, problem.operation, problem.groups
    assert graph.fold
    # A lone prologue's result goes last, where it takes no room if the mainloop runs the prologue.
    prologues = [x.result.span for x in problem.prologues if x]
    goes_last = isinstance(operation, Matmul) and prologues == [(0, problem.scratch_bytes)]
    workspace, shape = Workspace(0 if goes_last else problem.scratch_bytes), operation.shape
    if isinstance(operation, Convolution):
        stored = workspace.allocate(problem.accumulator, operation.result)
        stored = stored.permuted(CHANNELS_FIRST) if operation.channels_first else stored
    else:  # Groups that split M share one matrix.
        stored = workspace.allocate(problem.accumulator, shape[bool(groups and groups.axis == "m") :])
        stored = stored.broadcast_to(shape)
    if goes_last:
        problem = _with_operands_at(problem, workspace.allocate(U8, (problem.scratch_bytes,)).offset)
    storing = Epilogue(Graph.identity(stored.dtype), (), (stored,))
    lowered = lower(problem._replace(epilogue=storing, scratch_bytes=workspace.used))

    halves = [graph.fold.part_of(stored, part) for part in range(graph.fold.parts)]
    matmul = Matmul.empty(shape)._replace(groups=groups if groups and groups.axis == "m" else None)
    second = gemm_of(Problem(matmul, problem.epilogue.reading(halves), bound=problem.bound))
    note = f"the accumulators are copied: the epilogue runs as a second kernel, because {why}"
    for each in filter(None, (lowered, lowered.alternative, lowered.when_swapped)):
        each.after, each.notes = [*each.after, second], [*each.notes, note]
    return lowered


def _with_operands_at(problem: Problem, start: int) -> Problem:
    def moved(x: Tensor) -> Tensor:
        return replace(x, offset=start + x.offset) if x.slot == WORKSPACE else x

    matmul = problem.operation
    assert isinstance(matmul, Matmul)
    first, second = (x and replace(x, result=moved(x.result)) for x in problem.prologues)
    return problem._replace(
        operation=matmul._replace(a=moved(matmul.a), b=moved(matmul.b)), prologues=(first, second)
    )
