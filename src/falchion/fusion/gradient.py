"""Chooses what an epilogue's forward kernel saves for its backward pass.

Arrays have names here. Those of `args` keep theirs, and all others start with "%".
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from falchion.core.dtypes import BF16, F32, FP8, DType
from falchion.core.graph import Result
from falchion.fusion.adjoints import Adjoints, NoDerivative, computed_in
from falchion.fusion.tracer import MAX_RESULTS, Output, Pretraced, Trace, pruned, stores_of
from falchion.fusion.views import (
    Shape,
    View,
    collapsed,
    folded,
    half,
    prefixed,
)

ACCUM = "%accum"
# An array that a kernel writes: one result, or the two halves of accum or of its gradient.
Store = tuple[tuple[Result, ...], DType]


def dy_name(result: int) -> str:
    return f"%dy{result}"


@dataclass
class Gradient:
    """The backward pass needs one of these, and the first that will do stores the least.

    - Nothing, if no derivative depends on accum.
    - The GEMM's operands, to run it again, if the results are all reductions.
    - The derivatives that depend on accum (slopes), if they take fewer bytes than it does.
    - The accumulators. They are never rounded, which could move them across a kink.
    """

    trace: Trace
    names: Mapping[int, str]  # Of the arguments, by slot.
    wanted: Collection[str]  # The arrays that need a gradient.
    shape: Shape  # The accumulator's, as the epilogue sees it.
    gemm_shape: Shape
    accum_gradient_type: DType
    splits_m: bool  # Whether groups do. No kernel can then sum over rows.

    def __post_init__(self) -> None:
        graph = self.trace.graph
        self.reads = [(self.names[read.tensor.slot], read.route) for read in self.trace.reads]
        leaves = {at: node for at, node in enumerate(graph.nodes) if node.op in ("accum", "input")}
        named = {at: ACCUM if x.op == "accum" else self.reads[x.detail][0] for at, x in leaves.items()}
        named |= {at: node.code for at, node in enumerate(graph.nodes) if node.op == "take"}
        self.targets = {at: name for at, name in named.items() if name in self.wanted}
        self.adjoints = adjoints = Adjoints(graph.nodes)
        self.space, self.route = folded(self.gemm_shape, graph.fold)
        self.parts, self.stores = graph.fold.parts if graph.fold else 1, stores_of(self.trace.results)
        used = [node for node in graph.nodes if node.op == "accum"][:1]
        self.accum = [adjoints.add(replace(node, detail=part)) for node in used for part in range(self.parts)]
        # For each of the graph's results that has a derivative, the slope with respect to each target.
        self.slopes: dict[int, dict[int, int]] = {}
        for index, (result, (_, output)) in enumerate(zip(graph.results, self.stores, strict=True)):
            with contextlib.suppress(NoDerivative):  # It matters only if that result gets a gradient.
                if output.dtype.is_float and output.dtype not in FP8:
                    one = adjoints.constant(1, computed_in(graph.nodes[result.node].dtype))
                    self.slopes[index] = adjoints.backward([(result.node, one)], self.targets)
        lacking = {position for index, (position, _) in enumerate(self.stores) if index not in self.slopes}
        self.differentiable = tuple([at for at in range(len(self.trace.results)) if at not in lacking])
        self.saved, self.saves_slopes = self._choose_saved()

    def _choose_saved(self) -> tuple[dict[str, Store], bool]:
        """By name, each array to store. Also whether they are slopes."""
        nodes, graph = self.adjoints.nodes, self.trace.graph
        from_accum = self.adjoints.dependents(self.accum)
        slopes = sorted({x for own in self.slopes.values() for x in own.values() if x in from_accum})
        # The choice must hold for any size, so it counts reductions over an extent of 1 too.
        reducers = [output.reducer for _, output in self.stores]
        nonlinear = {graph.results[index].node for index in self.nonlinear(self.slopes, reducers)}
        if not slopes and from_accum.isdisjoint(nonlinear):
            return {}, False
        if all(reducers) or len(graph.results) + self.parts > MAX_RESULTS:
            return {}, False
        # bf16 has f32's range. In f16 a slope could overflow or vanish where the gradient itself would not.
        narrow = {F32: BF16} if self.accum_gradient_type is BF16 else {}
        types = {x: narrow.get(nodes[x].dtype, nodes[x].dtype) for x in slopes}
        size = sum(dtype.size / (1 + nodes[x].halved) / self.parts for x, dtype in types.items())
        # A slope is for one element, or for one of a pair.
        has_slopes = not (
            nonlinear or graph.has_short_reduction or (graph.fold and any(x.halved for x in nodes))
        )
        accum = self.accumulators()
        if size < accum[1].size and has_slopes and len(graph.results) + len(slopes) <= MAX_RESULTS:
            stores = [((Result(x, halved=nodes[x].halved),), dtype) for x, dtype in types.items()]
            return {f"%slope{index}": store for index, store in enumerate(stores)}, True
        return {ACCUM: accum}, False

    def accumulators(self) -> Store:
        return tuple(map(Result, self.accum)), self.adjoints.nodes[self.accum[0]].dtype

    def nonlinear(self, given: Collection[int], reducers: Sequence[str | None]) -> list[int]:
        """The results among those that reduce something which needs a gradient, and are no sum."""
        return [at for at in given if reducers[at] not in (None, "", "sum") and self.slopes.get(at)]

    def shape_of(self, result: Result) -> Shape:
        shape = half(self.space) if result.halved else self.space
        return collapsed(shape, tuple([axis % len(shape) for axis in result.axes]))

    def _saved_output(self, results: Sequence[Result], dtype: DType) -> Output:
        if len(results) > 1:
            route = prefixed(self.shape, View("reshape", self.gemm_shape), self.route)
            return Output(self.shape, dtype, route, None, parts=2)
        shape = half(self.shape) if results[0].halved or self.parts > 1 else self.shape
        return Output(shape, dtype, prefixed(shape, View("reshape", self.shape_of(results[0])), ()), None)

    def forward(self) -> Pretraced:
        """The epilogue, with `saved` after its own results."""
        results = [*self.trace.graph.results, *[x for own, _ in self.saved.values() for x in own]]
        graph, used = pruned(self.adjoints.nodes, results, self.trace.graph.fold)
        outputs = (*self.trace.results, *[self._saved_output(*store) for store in self.saved.values()])
        return Pretraced(graph, tuple([self.reads[at] for at in used]), outputs)
