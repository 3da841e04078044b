"""A problem at smaller sizes of one dimension, on the same memory."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from falchion.codegen.axes import simplified, with_arrays
from falchion.core.errors import ArgumentError
from falchion.core.problem import Problem
from falchion.core.tensor import Tensor


def buckets(problem: Problem, vary: Any) -> list[Problem]:
    """The problem at each power of two in the range, and at its end: so every size has a near record."""
    if vary is None:
        return [problem]
    if problem.groups or problem.members:
        raise ArgumentError("vary cannot shrink groups; tune each size instead")
    if conv := problem.convolution:
        extents = {"batch": conv.operands[0].shape[0]}
    else:
        problem = simplified(problem)
        extents = {"m": problem.m, "n": problem.n, "k": problem.k}
    name, low, high = _read_range(vary, extents)
    if problem.copies_before or problem.copies_after:
        raise ArgumentError("vary cannot shrink an epilogue whose arrays are copied; tune each size instead")
    sizes = sorted({high} | {2**power for power in range(32) if low <= 2**power <= high})
    cuts_both = name == "k" or (conv and conv.kind == "wgrad")
    cut_sides = (0, 1) if cuts_both else (1,) if name == "n" else (0,)
    if any(problem.prologues[side] for side in cut_sides):
        raise ArgumentError(
            "vary would cut an operand that has a prologue; expected each size to be tuned apart"
        )
    if name == "n" and any(node.halved for node in problem.epilogue.nodes):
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
    def cut(tensor: Tensor, axis: int) -> Tensor:
        """A reduced axis keeps its one element, and a halved one stays half."""
        shape = list(tensor.shape)
        shape[axis] = max(1, shape[axis] * new // old)
        return replace(tensor, shape=tuple(shape))

    a, b, conv = problem.a, problem.b, problem.convolution
    if conv:
        first, second = conv.operands
        if conv.kind == "wgrad":
            conv = replace(conv, operands=(cut(first, 0), cut(second, 0)))
        else:
            conv = replace(conv, operands=(cut(first, 0), second), shape=(new, *conv.shape[1:]))
        problem, name = replace(problem, convolution=conv), "k" if conv.kind == "wgrad" else name
    if name == "k":
        return replace(problem, a=cut(a, -1), b=cut(b, -2))
    axis = {"batch": 0, "m": -2, "n": -1}[name]
    problem = with_arrays(problem, lambda array: cut(array, axis))
    return replace(problem, a=a if name == "n" else cut(a, axis), b=b if name == "m" else cut(b, axis))
