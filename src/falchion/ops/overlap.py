"""Whether arrays share memory, decided exactly and from their addresses alone."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from falchion.arrays import Layout
from falchion.core.errors import ArgumentError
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
    if layout.is_empty:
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


class Pair(NamedTuple):
    """An output and another array that it must keep clear of."""

    output_name: str
    other_name: str
    output: Layout
    other: Layout
    may_coincide: bool  # Whether each element is read, if at all, by the thread that then writes it.

    def check(self, distance: int) -> None:
        if not (self.may_coincide and distance == 0) and _share_memory(self.output, self.other, distance):
            raise ArgumentError(
                f"{self.output_name} overlaps {self.other_name}; expected an output to share memory with "
                "nothing, or to be exactly the same view as an array that the epilogue reads"
            )


class Overlaps:
    """Keeps a call's outputs, which are its last slots, clear of its other arrays."""

    def __init__(
        self, problems: Sequence[Problem], names: Sequence[str], layouts: Sequence[Layout], first_output: int
    ) -> None:
        self._names, self._layouts, self._first_output = names, layouts, first_output
        self._spans = [(slot, *x.span) for slot, x in enumerate(layouts) if not x.is_empty]
        self._operands = {slot for problem in problems for slot in problem.slots_read_apart}
        self._users: dict[int, list[Problem]] = defaultdict(list)
        for problem in problems:
            for slot in {tensor.slot for tensor in problem.epilogue.inputs}:
                self._users[slot].append(problem)
        self._passed: Sequence[int] = ()

    def pairs(self) -> list[tuple[int, int, int, int, Pair]]:
        """Two slots, the open interval of distances at which their ranges meet, and the exact test."""
        return [
            (output, other, low - end, high - start, self._pair(output, other))
            for output, start, end in self._spans
            if output >= self._first_output
            for other, low, high in self._spans
            if other < output
        ]

    def sweep(self, pointers: Sequence[int]) -> None:
        """For more arrays than can be checked in pairs: sorting finds those whose ranges meet."""
        pointers = pointers[: len(self._layouts)]
        if pointers == self._passed:
            return
        # The ranges that have begun and not ended: those of inputs, and those of outputs.
        begun: tuple[list[tuple[int, int]], ...] = ([], [])
        ranges = [(pointers[slot] + low, pointers[slot] + high, slot) for slot, low, high in self._spans]
        for low, high, slot in sorted(ranges):
            is_output = slot >= self._first_output
            for others in begun[not is_output :]:
                others[:] = [other for other in others if other[0] > low]
                for earlier, later in (sorted((slot, other)) for _, other in others):
                    self._pair(later, earlier).check(pointers[later] - pointers[earlier])
            begun[is_output].append((high, slot))
        self._passed = pointers

    def _pair(self, output: int, other: int) -> Pair:
        first, second = self._layouts[output], self._layouts[other]
        same = other < self._first_output and other not in self._operands
        same = same and sorted(first.axes) == sorted(second.axes)
        same = same and all(_in_step(problem, output, other) for problem in self._users[other])
        return Pair(self._names[output], self._names[other], first, second, same)


def _in_step(problem: Problem, output: int, other: int) -> bool:
    """Whether the epilogue reads the slot `other` only at the place where it writes the slot `output`."""

    def views(tensors: Sequence[Tensor], slot: int) -> set[object]:
        return {
            (x.dtype, x.offset, *((extent, stride if extent > 1 else 0) for extent, stride in x.axes))
            for x in tensors
            if x.slot == slot
        }

    return views(problem.epilogue.inputs, other) <= views(problem.epilogue.outputs, output)
