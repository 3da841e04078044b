"""Lowers a list of matmuls so that they can share one kernel."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from falchion.core.blocked import stored
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph
from falchion.core.problem import ProblemList
from falchion.core.target import Target
from falchion.core.tensor import Tensor
from falchion.lowering.folds import why_not_fused
from falchion.lowering.gemm import Gemm, Operand
from falchion.lowering.matmul import gemm_of
from falchion.lowering.traits import Access, ListLayout, array_traits


class LoweredList:
    recorded_as = None

    def __init__(self, problem: ProblemList, target: Target) -> None:
        self.problem, self.target = problem, target
        for each in problem.problems:
            if each.epilogue.graph.fold and (why := why_not_fused(each)):
                raise ArgumentError(
                    f"a list of GEMMs must run its epilogue in their own kernel, and cannot because {why}; "
                    "expected offsets, or a call for each GEMM"
                )
        self._gemms = list(map(gemm_of, problem.problems))
        self._oriented: dict[bool, list[Gemm]] = {}

    def gemms(self, swap: bool | None = False) -> list[Gemm]:
        """One for each matmul. Those with the same epilogue have one layout."""
        if bool(swap) not in self._oriented:
            gemms = [gemm.oriented(swap) for gemm in self._gemms]
            alike: dict[Graph, list[Gemm]] = defaultdict(list)
            for gemm in gemms:
                alike[gemm.epilogue.graph].append(gemm)
            layouts = {graph: _common_layout(same) for graph, same in alike.items()}
            self._oriented[bool(swap)] = [replace(x, listed=layouts[x.epilogue.graph]) for x in gemms]
        return self._oriented[bool(swap)]

    def main(self, swap: bool | None = False) -> Gemm:
        """What the config is chosen for: the GEMM at the median of the work, repeated to make it up."""

        def work(gemm: Gemm) -> int:
            return max(1, gemm.m * gemm.n) * gemm.k

        ranked = sorted(self.gemms(swap), key=work)
        totals = list(itertools.accumulate(map(work, ranked)))
        middle = next(x for x, total in zip(ranked, totals, strict=True) if 2 * total >= totals[-1])
        count = max(1, totals[-1] // max(1, work(middle)))

        def repeated(tensor: Tensor) -> Tensor:
            return stored(tensor).with_axes([(count, 16 * tensor.elements), *tensor.axes[1:]])

        a, b = (Operand(x.name, repeated(x.tensor)) for x in (middle.a, middle.b))
        return replace(
            middle, batch=(count, *middle.batch[1:]), a=a, b=b, epilogue=middle.epilogue.mapped(repeated)
        )


def _common_layout(gemms: Sequence[Gemm]) -> ListLayout:
    filled = [gemm for gemm in gemms if gemm.m and gemm.n] or gemms
    by_array = zip(*(array_traits(gemm.epilogue, 0) for gemm in filled), strict=True)
    accesses = tuple(_common_access({x.access for x in arrays}) for arrays in by_array)
    a, b = [gemm.a.tensor for gemm in filled], [gemm.b.tensor for gemm in filled]
    return ListLayout((_mostly_mn_major(a), _mostly_mn_major(b)), accesses)


def _common_access(used: set[Access]) -> Access:
    if len(used) == 1:
        return used.pop()
    if used == {Access.WRITE_VECTORS, Access.WRITE_ELEMENTS}:
        return Access.WRITE_ELEMENTS
    return Access.READ_DIRECT if used.pop().name.startswith("READ") else Access.WRITE_DIRECT


def _mostly_mn_major(operands: Sequence[Tensor]) -> bool:
    votes = (x.elements * (x.transposed().has_contiguous_rows - x.has_contiguous_rows) for x in operands)
    return sum(votes) > 0
