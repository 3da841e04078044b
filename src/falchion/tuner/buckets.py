"""A problem at smaller sizes of one dimension, on the same memory."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from falchion.core.convolution import Convolution
from falchion.core.errors import ArgumentError
from falchion.core.problem import Matmul, Problem, ProblemList
from falchion.core.tensor import Tensor
from falchion.lowering.matmul import gemm_of


def buckets(problem: Problem | ProblemList, vary: Any) -> list[Problem | ProblemList]:
    """The problem at each power of two in the range, and at its end: so every size has a near record."""
    if vary is None:
        return [problem]
    if isinstance(problem, ProblemList) or problem.groups:
        raise ArgumentError("vary cannot shrink groups; tune each size instead")
    if isinstance(conv := problem.operation, Convolution):
        extents, batch_is_k = {"batch": conv.operands[0].shape[0]}, conv.kind == "wgrad"
    elif problem.epilogue.graph.fold:  # Its runs of columns are fixed.
        extents, batch_is_k = {"m": problem.operation.shape[-2], "k": problem.operation.k}, False
    else:
        gemm = gemm_of(problem)  # In which a batch that shares B has become rows.
        matmul = Matmul(gemm.a.tensor, gemm.b.tensor.transposed())
        problem = problem._replace(operation=matmul, epilogue=gemm.epilogue)
        extents, batch_is_k = {"m": gemm.m, "n": gemm.n, "k": gemm.k}, False
    name, low, high = _read_range(vary, extents)
    if problem.copies_before or problem.copies_after:
        raise ArgumentError("vary cannot shrink an epilogue whose arrays are copied; tune each size instead")
    sizes = sorted({high} | {2**power for power in range(32) if low <= 2**power <= high})
    sides = (0, 1) if name == "k" or batch_is_k else (1,) if name == "n" else (0,)
    if any(problem.prologues[side] for side in sides):
        raise ArgumentError("vary cannot shrink an operand that has a prologue; tune each size instead")
    if name == "n" and any(node.halved for node in problem.epilogue.graph.nodes):
        sizes = [size for size in sizes if size % 2 == 0] or [extents[name]]
    return [_shrunk(problem, name, extents[name], size) for size in sizes]


def _read_range(vary: Any, extents: dict[str, int]) -> tuple[str, int, int]:
    if not isinstance(vary, Mapping) or len(vary) != 1 or next(iter(vary)) not in extents:
        name, extent = next(iter(extents.items()))
        example = {name: (1, extent)}
        raise ArgumentError(f"vary is {vary!r}; expected one of {list(extents)}, as in {example}")
    ((name, ends),) = vary.items()
    if not isinstance(ends, tuple | list) or [isinstance(end, Integral) for end in ends] != [True, True]:
        raise ArgumentError(f"vary[{name!r}] is {ends!r}; expected two integers, the least and the most")
    low, high = map(int, ends)
    if not 1 <= low <= high <= extents[name]:
        raise ArgumentError(
            f"vary[{name!r}] is {ends!r}; expected a range within 1 to {extents[name]}, which the arrays "
            "have: give arrays of the largest size"
        )
    return name, low, high


def _shrunk(problem: Problem, name: str, old: int, new: int) -> Problem:
    def shrink(tensor: Tensor, axis: int) -> Tensor:
        """A reduced axis keeps its one element, and a halved one stays half."""
        shape = list(tensor.shape)
        shape[axis] = max(1, shape[axis] * new // old)
        return replace(tensor, shape=tuple(shape))

    operation, axis = problem.operation, {"batch": 0, "m": problem.epilogue.graph.row_axis, "n": -1}.get(name)
    a, b = operation.operands
    if isinstance(operation, Matmul):
        a = a if name == "n" else shrink(a, -2 if name == "m" else -1)
        operation = Matmul(a, b if name == "m" else shrink(b, -1 if name == "n" else -2))
    elif operation.kind == "wgrad":
        operation, axis = operation._replace(operands=(shrink(a, 0), shrink(b, 0))), None
    else:
        operation = operation._replace(operands=(shrink(a, 0), b), result=(new, *operation.result[1:]))
    epilogue = (
        problem.epilogue if axis is None else problem.epilogue.mapped(lambda array: shrink(array, axis))
    )
    return problem._replace(operation=operation, epilogue=epilogue)
