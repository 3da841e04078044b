"""Turns what a call computes into the GEMMs that kernels run. No config is involved yet."""

from falchion.core.convolution import Convolution
from falchion.core.problem import Problem, ProblemList
from falchion.core.target import Target
from falchion.lowering.convolution import lower_convolution
from falchion.lowering.lists import LoweredList
from falchion.lowering.matmul import Lowered, gemm_of

__all__ = ["Lowered", "LoweredList", "lower"]


def lower(problem: Problem | ProblemList, target: Target) -> Lowered | LoweredList:
    if isinstance(problem, ProblemList):
        return LoweredList(problem, target)
    if isinstance(problem.operation, Convolution):
        return lower_convolution(problem, problem.operation, target)
    return Lowered(problem, target, [gemm_of(problem)], problem.scratch_bytes)
