"""How an epilogue that splits or reduces runs of columns, such as attention heads, sees the N axis."""

from dataclasses import replace
from typing import Literal, NamedTuple

from falchion.core.tensor import Tensor

# The widest run whose reduction can be computed with. A warp holds that many accumulators of a row at most.
MAX_SHORT_REDUCTION = 256


class Fold(NamedTuple):
    """N as two axes, `runs` of `width` columns. The epilogue's values and arrays all have both.

    With `halves` there are two accumulators for each element. N is then (2, runs, width) if they are the
    "outer" halves of all of it, and (runs, 2, width) if they are the "inner" halves of each run.
    """

    runs: int
    width: int
    halves: Literal["", "inner", "outer"] = ""

    @property
    def parts(self) -> int:
        return 2 if self.halves else 1

    @property
    def columns(self) -> tuple[int, ...]:
        runs, width, halves = self
        return {"": (runs, width), "inner": (runs, 2, width), "outer": (2, runs, width)}[halves]

    def part_of(self, accumulators: Tensor, part: int) -> Tensor:
        *rows, (_, stride) = accumulators.axes
        pitch = self.width * (1 + (self.halves == "inner"))
        first = part * self.width * (1 if self.halves == "inner" else self.runs)
        moved = replace(accumulators, offset=accumulators.offset + first * stride * accumulators.dtype.size)
        return moved.with_axes([*rows, (self.runs, pitch * stride), (self.width, stride)])
