"""Whether arrays share memory, decided exactly and from their addresses alone."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from falchion.arrays import Layout
from falchion.core.errors import ArgumentError
from falchion.core.memo import cached_property
from falchion.core.problem import Problem
from falchion.core.tensor import Tensor

_ORIGIN = 2**60  # Where stand-ins pretend to be. They are never read.
_MAX_WORK: Any = 10**6  # Overlap is NP-complete; strides that take longer than this count as overlap.


@functools.lru_cache(maxsize=1024)
def _share_memory(first: Layout, second: Layout, distance: int) -> bool:
    """`distance` is the first's address less the second's."""
    try:
        views = first.view(_ORIGIN + distance), second.view(_ORIGIN)
        return bool(np.shares_memory(*views, max_work=_MAX_WORK))
    except RuntimeError:  # NumPy's TooHardError
        return True


def overlaps_itself(layout: Layout) -> bool:
    if layout.is_empty or _is_in_c_order(layout):
        return False
    # Two elements that collide differ first along some axis, and can be slid until one has index 0 there.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    reach = layout.dtype.size  # Of the axes so far.
    for extent, stride in sorted(layout.axes, key=lambda axis: abs(axis[1])):
        if abs(stride) < reach:
            rest = Layout(layout.dtype, (extent - 1, *shape), (stride, *strides))
            if _share_memory(rest, Layout(layout.dtype, shape, strides), stride):
                return True
        shape, strides, reach = (extent, *shape), (stride, *strides), reach + (extent - 1) * abs(stride)
    return False


def _is_in_c_order(layout: Layout) -> bool:
    """Whether each axis steps over the whole of the later ones."""
    reach = layout.dtype.size
    for extent, stride in zip(layout.shape[::-1], layout.strides[::-1]):  # noqa: B905
        if stride < reach:
            return False
        reach = extent * stride
    return True


# An output's slot and another's, the open interval of distances at which their ranges meet, and whether they
# may coincide: whether each element is read, if at all, by the thread that then writes it.
Pair = tuple[int, int, int, int, bool]


def check_apart(
    names: Sequence[str], layouts: Sequence[Layout], output: int, other: int, distance: int
) -> None:
    if _share_memory(layouts[output], layouts[other], distance):
        raise ArgumentError(
            f"{names[output]} overlaps {names[other]}; expected an output to share memory with "
            "nothing, or to be exactly the same view as an array that the epilogue reads"
        )


class Overlaps:
    """Keeps a call's outputs, which are its last slots, clear of its other arrays."""

    def __init__(
        self, problems: Sequence[Problem], names: Sequence[str], layouts: Sequence[Layout], arguments: range
    ) -> None:
        """`arguments` are the slots between the operands and the outputs."""
        self._problems, self._names, self._layouts, self._arguments = problems, names, layouts, arguments
        self._spans = [(slot, *x.span) for slot, x in enumerate(layouts) if 0 not in x.shape]
        self._passed: Sequence[int] = ()

    def pairs(self) -> tuple[Pair, ...]:
        pairs = []
        for position, (output, start, end) in enumerate(self._spans):
            for other, low, high in self._spans[:position] if output >= self._arguments.stop else ():
                pairs.append((output, other, low - end, high - start, self._may_coincide(output, other)))
        return tuple(pairs)

    def sweep(self, pointers: Sequence[int]) -> None:
        """For more arrays than can be checked in pairs: sorting finds those whose ranges meet."""
        pointers = pointers[: len(self._layouts)]
        if pointers == self._passed:
            return
        # The ranges that have begun and not ended: those of inputs, and those of outputs.
        begun: tuple[list[tuple[int, int]], ...] = ([], [])
        ranges = [(pointers[slot] + low, pointers[slot] + high, slot) for slot, low, high in self._spans]
        for low, high, slot in sorted(ranges):
            is_output = slot >= self._arguments.stop
            for others in begun[not is_output :]:
                others[:] = [other for other in others if other[0] > low]
                for earlier, later in (sorted((slot, other)) for _, other in others):
                    distance = pointers[later] - pointers[earlier]
                    if distance or not self._may_coincide(later, earlier):
                        check_apart(self._names, self._layouts, later, earlier, distance)
            begun[is_output].append((high, slot))
        self._passed = pointers

    def _may_coincide(self, output: int, other: int) -> bool:
        if other not in self._arguments:
            return False
        if (
            sorted(self._layouts[output].axes) != sorted(self._layouts[other].axes)
            or other in self._read_apart
        ):
            return False
        return all(_in_step(problem, output, other) for problem in self._users[other])

    @cached_property
    def _read_apart(self) -> set[int]:
        return {slot for problem in self._problems for slot in problem.slots_read_apart}

    @cached_property
    def _users(self) -> dict[int, list[Problem]]:
        """By slot, the problems whose epilogues read it."""
        users = defaultdict(list)
        for problem in self._problems:
            for slot in {tensor.slot for tensor in problem.epilogue.inputs}:
                users[slot].append(problem)
        return users


def _in_step(problem: Problem, output: int, other: int) -> bool:
    """Whether the epilogue reads the slot `other` only at the place where it writes the slot `output`."""

    def views(tensors: Sequence[Tensor], slot: int) -> set[object]:
        return {
            (x.dtype, x.offset, *((extent, stride if extent > 1 else 0) for extent, stride in x.axes))
            for x in tensors
            if x.slot == slot
        }

    return views(problem.epilogue.inputs, other) <= views(problem.epilogue.outputs, output)
