"""Lowers a product of block-scaled fp8 operands to a GEMM that scales its accumulators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from falchion.core.blocked import Blocked, Encoding
from falchion.core.dtypes import F32, FP8
from falchion.core.problem import MAX_EXTENT, Copy, Epilogue, Matmul, Problem
from falchion.core.prologue import Prologue
from falchion.core.target import MAX_TMA_BATCH_AXES, Target
from falchion.core.tensor import WORKSPACE, Tensor, Workspace
from falchion.lowering.axes import merge_axes, with_leading_axis
from falchion.lowering.folds import why_not_fused
from falchion.lowering.gemm import Gemm, Operand
from falchion.lowering.matmul import Lowered, with_axis_of_runs, with_runs_as_batch
from falchion.lowering.traits import ScaleBlock

# The depth of one fp8 MMA, and so of the shortest K step.
FEWEST_K = 32


def lower_scaled(problem: Problem, target: Target) -> Lowered | None:
    """None if the operands must be dequantised instead, or the epilogue must be a second kernel."""
    matmul, (first, second) = problem.operation, problem.prologues
    if not (target.has_wgmma and isinstance(matmul, Matmul) and first and second and matmul.k):
        return None
    if not (_suits(first, matmul.a) and _suits(second.transposed(), matmul.b.transposed())):
        return None
    fold = problem.epilogue.graph.fold
    if (matmul.groups and matmul.groups.axis == "k") or len(matmul.shape) + bool(
        fold
    ) > 2 + MAX_TMA_BATCH_AXES:
        return None

    # The dequantised operands are never stored, so they need no workspace unless other arrays follow them.
    is_shared = any(x.slot == WORKSPACE for x in problem.epilogue.arrays) or problem.copies_before
    workspace = Workspace(problem.scratch_bytes if is_shared else 0)
    copies: list[Copy] = []
    a = _operand("a", first, matmul.a.shape, workspace, copies)
    b = _operand("b", second.transposed(), matmul.b.transposed().shape, workspace, copies)
    stored = matmul._replace(a=a.tensor, b=b.tensor.transposed())
    problem = problem._replace(operation=stored, prologues=(None, None), precision=None)
    epilogue = problem.epilogue
    if fold and why_not_fused(problem):
        return None
    if len(matmul.shape) > 2 and not (matmul.groups or fold):
        a, b, epilogue = _as_matrices(a, b, epilogue)
    if len(a.tensor.shape) == 2:
        a, b, epilogue = *_mapped(with_leading_axis, a, b), epilogue.mapped(with_leading_axis)
    if fold:
        epilogue = with_runs_as_batch(a.tensor, b.tensor.transposed(), epilogue)[2]
        a, b = _mapped(with_axis_of_runs, a, b)
    *batch, m, k = a.tensor.shape
    gemm = Gemm(tuple(batch), m, matmul.shape[-1], k, a, b, epilogue, None, problem.bound, matmul.groups)
    notes = ["an operand's scales are copied: they are applied as f32"] * bool(copies)
    return Lowered(problem, target, [gemm], workspace.used, before=copies, notes=notes)


def _suits(prologue: Prologue, operand: Tensor) -> bool:
    """Both have K last."""
    source = prologue.source
    is_whole = source.shape[-2:] == operand.shape[-2:] and not prologue.offsets
    if not (prologue.is_scaling and type(source) is Tensor and source.dtype in FP8 and is_whole):
        return False
    return all(
        x.dtype.is_float and ScaleBlock.of(x).depth >= FEWEST_K and x.span[1] - x.span[0] < MAX_EXTENT
        for x in prologue.inputs
    )


def _operand(
    name: str, prologue: Prologue, shape: tuple[int, ...], workspace: Workspace, copies: list[Copy]
) -> Operand:
    if not prologue.inputs:
        return Operand(name, prologue.source.broadcast_to(shape))
    (scales,) = prologue.inputs
    assert isinstance(scales, Blocked)
    if scales.dtype is not F32:
        wide = workspace.allocate(F32, scales.stored.transposed().shape).transposed()
        copies += [Copy(scales.stored, wide)]
        scales = replace(Blocked.of(wide, Encoding(scales.blocks)), shape=scales.shape)
    return Operand(name, prologue.source.broadcast_to(shape), scales=scales.broadcast_to(shape))


def _mapped(view: Callable[[Any], Any], a: Operand, b: Operand) -> tuple[Operand, Operand]:
    a, b = (Operand(x.name, view(x.tensor), scales=x.scales and view(x.scales)) for x in (a, b))
    return a, b


def _as_matrices(a: Operand, b: Operand, epilogue: Epilogue) -> tuple[Operand, Operand, Epilogue]:
    """Matrices that share one B are just more rows, if each row has its own scales."""
    shared = all(x is None or not any(x.strides[:-2]) for x in (b.tensor, b.scales))
    if not shared or epilogue.depends_on_axes or (a.scales and a.scales.blocks[-2] > 1):
        return a, b, epilogue
    arrays = [a.tensor, *epilogue.arrays, *([a.scales.stored] if a.scales else [])]
    values, *arrays = merge_axes(arrays, len(a.tensor.shape) - 1)
    if len(values.shape) > 2:
        return a, b, epilogue

    def matrix(x: Blocked | None, shape: tuple[int, ...], strides: tuple[int, ...]) -> Blocked | None:
        return x and replace(x, shape=shape, strides=strides, blocks=x.blocks[-2:])

    weights = b.tensor.with_axes(b.tensor.axes[-2:])
    return (
        Operand(a.name, values, scales=matrix(a.scales, values.shape, arrays[-1].strides)),
        Operand(b.name, weights, scales=matrix(b.scales, weights.shape, (b.scales or weights).strides[-2:])),
        epilogue.on(arrays[: len(epilogue.arrays)]),
    )
