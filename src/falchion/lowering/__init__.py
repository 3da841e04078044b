"""Turns what a call computes into the GEMMs that kernels run. No config is involved yet."""

from typing import cast

from falchion.core.convolution import Convolution
from falchion.core.problem import Problem, ProblemList
from falchion.core.target import Target
from falchion.lowering.convolution import lower_convolution
from falchion.lowering.folds import deferred, why_not_fused
from falchion.lowering.lists import LoweredList
from falchion.lowering.matmul import Lowered, gemm_of
from falchion.lowering.scaled import lower_scaled

__all__ = ["Lowered", "LoweredList", "lower"]


def lower(problem: Problem | ProblemList, target: Target, family: str | None = None) -> Lowered | LoweredList:
    """`family` is the one that the call's config names, if any."""
    if isinstance(problem, ProblemList):
        return LoweredList(problem, target)
    if family in (None, "sm90") and (scaled := lower_scaled(problem, target)):
        return scaled
    if problem.epilogue.graph.fold and (why := why_not_fused(problem)):
        return deferred(problem, why, lambda storing: cast(Lowered, lower(storing, target, family)))
    if isinstance(problem.operation, Convolution):
        return lower_convolution(problem, problem.operation, target)
    return Lowered(problem, target, [gemm_of(problem)], problem.scratch_bytes)
