"""Plans an epilogue's backward pass: what the forward kernel saves, and the kernels that use it.

Arrays have names here. Those of `args` keep theirs, and all others start with "%".
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from falchion.core.dtypes import BF16, F32, FP8, I32, DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Graph, Node, Result
from falchion.core.tensor import Tensor
from falchion.fusion.adjoints import Adjoints, Functions, Handle, NoDerivative, computed_in
from falchion.fusion.operations import REDUCERS
from falchion.fusion.tracer import MAX_ARGUMENTS, MAX_RESULTS, Output, Pretraced, Trace, pruned
from falchion.fusion.views import Route, Shape, View, collapsed, half, prefixed, strided_views

ACCUM = "%accum"


def dy_name(result: int) -> str:
    return f"%dy{result}"


class Pass(NamedTuple):
    """One kernel. Its results have the GEMM's axes, of extent 1 where they are reduced."""

    epilogue: Pretraced
    outputs: tuple[str, ...]
    reruns_gemm: bool  # Otherwise it is elementwise.


class Part(NamedTuple):
    """An array's gradient from one use of it."""

    output: str  # Of a pass.
    views: tuple[tuple[Tensor, Shape], ...]  # What `strided_views` gives for that use.
    indices: str = ""  # For a table, the output that says which of its elements each value belongs to.


class Backward(NamedTuple):
    passes: tuple[Pass, ...]
    parts: Mapping[str, Sequence[Part]]  # For each array. A gradient is their sum, and may have none.
    # Gradients that need no kernel: they have the elements of a result's gradient, or of accum's.
    aliases: Mapping[str, str]

    @property
    def reads(self) -> set[str]:
        return {name for each in self.passes for name in each.epilogue.names}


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
        self.accum = [at for at, name in named.items() if name == ACCUM]
        self.adjoints = adjoints = Adjoints(graph)
        # For each result that has a derivative, the slope with respect to each target.
        self.slopes: dict[int, dict[int, int]] = {}
        for index, (result, output) in enumerate(zip(graph.results, self.trace.results, strict=True)):
            with contextlib.suppress(NoDerivative):  # It matters only if that result gets a gradient.
                if output.dtype.is_float and output.dtype not in FP8:
                    one = adjoints.constant(1, computed_in(graph.nodes[result.node].dtype))
                    self.slopes[index] = adjoints.backward([(result.node, one)], self.targets)
        self.saved, self.saves_slopes = self._choose_saved()

    def _choose_saved(self) -> tuple[dict[str, tuple[int, DType]], bool]:
        """By name, each node to store and its type. Also whether they are slopes."""
        nodes, results = self.adjoints.nodes, self.trace.graph.results
        from_accum = self.adjoints.dependents(self.accum)
        slopes = sorted({x for own in self.slopes.values() for x in own.values() if x in from_accum})
        # The choice must hold for any size, so it counts reductions over an extent of 1 too.
        reducers = [output.reducer for output in self.trace.results]
        extremes = {results[index].node for index in self.extremes(self.slopes, reducers)}
        if not slopes and from_accum.isdisjoint(extremes):
            return {}, False
        if all(reducers) or len(results) == MAX_RESULTS:
            return {}, False
        # bf16 has f32's range. In f16 a slope could overflow or vanish where the gradient itself would not.
        narrow = {F32: BF16} if self.accum_gradient_type is BF16 else {}
        types = {x: narrow.get(nodes[x].dtype, nodes[x].dtype) for x in slopes}
        size = sum(dtype.size / (1 + nodes[x].halved) for x, dtype in types.items())
        accumulator = nodes[self.accum[0]].dtype
        if size < accumulator.size and not extremes and len(results) + len(slopes) <= MAX_RESULTS:
            return {f"%slope{index}": saved for index, saved in enumerate(types.items())}, True
        return {ACCUM: (self.accum[0], accumulator)}, False

    def extremes(self, given: Collection[int], reducers: Sequence[str | None]) -> list[int]:
        """The results among those that are a max or a min of something that needs a gradient."""
        return [at for at in given if (x := reducers[at]) and REDUCERS[x].selects and self.slopes.get(at)]

    def shape_of(self, result: Result) -> Shape:
        shape = half(self.gemm_shape) if result.halved else self.gemm_shape
        return collapsed(shape, tuple([axis % len(shape) for axis in result.axes]))

    def _saved_output(self, node: int, dtype: DType) -> tuple[Result, Output]:
        result = Result(node, halved=self.adjoints.nodes[node].halved)
        shape = half(self.shape) if result.halved else self.shape
        return result, Output(shape, dtype, prefixed(shape, View("reshape", self.shape_of(result)), ()), None)

    def forward(self) -> Pretraced:
        """The epilogue, with `saved` after its own results."""
        more = [self._saved_output(*saved) for saved in self.saved.values()]
        graph, used = pruned(self.adjoints.nodes, [*self.trace.graph.results, *[x for x, _ in more]])
        outputs = (*self.trace.results, *[x for _, x in more])
        return Pretraced(graph, tuple([self.reads[at] for at in used]), outputs)

    def backward(self, given: Sequence[int]) -> Backward:
        """For when the results at these positions get a gradient."""
        return _Writer(self).backward(given)


class _Writer:
    """Writes the passes of one backward pass."""

    def __init__(self, plan: Gradient) -> None:
        self.plan, self.trace = plan, plan.trace
        self.adjoints = Adjoints(Graph(tuple(plan.adjoints.nodes), ()))
        self.reads = list(plan.reads)
        self.passes: list[Pass] = []
        self.has_accum = ACCUM in plan.saved

    def read(self, name: str, dtype: DType, shape: Shape, route: Route, halved: bool) -> Node:
        """The array may be given in any shape that has these elements."""
        whole = self.plan.shape_of(Result(0, halved=halved))
        self.reads.append((name, (View("reshape", shape), *route, View("broadcast", whole))))
        return Node("input", dtype, (), len(self.reads) - 1, halved)

    def value(self, node: Node, dtype: DType) -> int:
        return self.adjoints.cast(self.adjoints.add(node), dtype, node.halved)

    def run(self, outputs: Mapping[str, tuple[Result, DType]]) -> None:
        plan, nodes = self.plan, list(self.adjoints.nodes)
        for at in plan.accum if self.has_accum else ():
            nodes[at] = self.read(ACCUM, nodes[at].dtype, plan.gemm_shape, (), False)
        for first in range(0, len(outputs), MAX_RESULTS):
            names = tuple(outputs)[first : first + MAX_RESULTS]
            graph, used = pruned(nodes, [outputs[name][0] for name in names])
            if len(used) > MAX_ARGUMENTS:
                raise ArgumentError(
                    f"the epilogue's gradient reads {len(used)} arrays; expected at most {MAX_ARGUMENTS}"
                )
            results = [Output(plan.shape_of(outputs[name][0]), outputs[name][1], (), None) for name in names]
            epilogue = Pretraced(graph, tuple([self.reads[at] for at in used]), tuple(results))
            self.passes.append(Pass(epilogue, names, graph.nodes[0].op == "accum"))

    def seeds(self, given: Sequence[int]) -> dict[int, int]:
        """For each of those results, the gradient of the value that it stores or reduces."""
        seeds = {}
        for index in given:
            result, output = self.trace.graph.results[index], self.trace.results[index]
            if output.dtype in FP8:
                raise ArgumentError(
                    f"a gradient was asked for through a result of type {output.dtype.numpy}, and has been "
                    "rounded to fp8 with no scale; expected a type of 16 bits or more, or a detached result"
                )
            dy = self.read(dy_name(index), output.dtype, output.shape, output.route, result.halved)
            seeds[index] = self.value(dy, computed_in(self.adjoints.nodes[result.node].dtype))
        extremes = self.plan.extremes(given, [result.reduction for result in self.trace.graph.results])
        for index, (is_tied, count) in self.ties(extremes).items():
            f = count.functions
            seeds[index] = f.multiply(f.divide(Handle(f, seeds[index]), count), is_tied).position
        return seeds

    def ties(self, extremes: Sequence[int]) -> dict[int, tuple[Handle, Handle]]:
        """As in `torch.amax`, equal elements share the gradient. Gives 1 for each, and how many they are."""
        plan, adjoints = self.plan, self.adjoints
        results = {index: self.trace.graph.results[index] for index in extremes}
        types = {index: adjoints.nodes[result.node].dtype for index, result in results.items()}
        if not self.has_accum and adjoints.dependents(plan.accum) & {x.node for x in results.values()}:
            # Two GEMMs may split K differently, so all that compares values reads those of one.
            self.run({ACCUM: (Result(plan.accum[0]), adjoints.nodes[plan.accum[0]].dtype)})
            self.has_accum = True
        self.run({f"%extreme{index}": (result, types[index]) for index, result in results.items()})
        counts, found = {}, {}
        for index, result in results.items():
            dtype, halved, shape = types[index], result.halved, plan.shape_of(result)
            extreme = self.value(self.read(f"%extreme{index}", dtype, shape, (), halved), dtype)
            is_tied = adjoints.apply("equal", dtype, halved, result.node, extreme)
            counts[f"%ties{index}"] = (
                Result(adjoints.cast(is_tied, I32, halved), "sum", result.axes, halved),
                I32,
            )
            count = self.value(self.read(f"%ties{index}", I32, shape, (), halved), dtype)
            f = Functions(adjoints, dtype, halved)
            found[index] = Handle(f, adjoints.cast(is_tied, dtype, halved)), Handle(f, count)
        self.run(counts)
        return found

    def from_slopes(self, seeds: Mapping[int, int]) -> dict[int, int]:
        plan, adjoints, nodes = self.plan, self.adjoints, self.adjoints.nodes
        stored, terms = {}, dict[int, list[int]]()
        for name, (at, dtype) in plan.saved.items():
            shape = plan.shape_of(Result(at, halved=nodes[at].halved))
            stored[at] = self.value(self.read(name, dtype, shape, (), nodes[at].halved), nodes[at].dtype)
        for index, seed in seeds.items():
            result = self.trace.graph.results[index]
            if index not in plan.slopes:
                adjoints.backward([(result.node, seed)], plan.targets)  # This raises the reason.
            for target, slope in plan.slopes[index].items():
                dtype, halved = nodes[slope].dtype, nodes[target].halved
                dy = adjoints.cast(seed, dtype, result.halved)
                dy = dy if halved == result.halved else adjoints.add(Node("interleave", dtype, (dy, dy)))
                if slope != adjoints.constant(1, dtype):
                    f = Functions(adjoints, dtype, halved)
                    factor: Any = Handle(f, stored.get(slope, slope))
                    # ReLU and `where` stop even an infinite gradient.
                    dy = f.where(factor == 0, 0, Handle(f, dy) * factor).position
                terms.setdefault(target, []).append(dy)
        return {at: adjoints.total(own, nodes[own[0]].dtype, nodes[at].halved) for at, own in terms.items()}

    def uses(self, name: str, gradients: Mapping[int, int]) -> Iterator[tuple[Result, DType, Shape, Route]]:
        """For each use of an array: its gradient, and the array's type, shape and route."""
        for at, gradient in sorted(gradients.items()):
            node = self.adjoints.nodes[at]
            if self.plan.targets[at] == name == ACCUM:
                yield Result(gradient), self.plan.accum_gradient_type, self.plan.gemm_shape, ()
            elif self.plan.targets[at] == name and node.op == "input":
                tensor, route = self.trace.reads[node.detail]
                yield Result(gradient, halved=node.halved), tensor.dtype, tensor.shape, route

    def is_in_order(self, shape: Shape, route: Route) -> bool:
        """Whether an array has one element for each accumulator, in the same order."""
        is_whole = math.prod(shape) == math.prod(self.plan.gemm_shape) and not self.plan.splits_m
        return is_whole and all(view.kind in ("reshape", "broadcast") for view in route)

    def backward(self, given: Sequence[int]) -> Backward:
        plan, results, nodes = self.plan, self.trace.graph.results, self.adjoints.nodes
        seeds = self.seeds(given)
        if plan.saves_slopes:
            gradients = self.from_slopes(seeds)
        else:
            gradients = self.adjoints.backward([(results[i].node, x) for i, x in seeds.items()], plan.targets)
        whole = {
            (Result(seeds[index]), output.dtype): dy_name(index)
            for index, output in enumerate(self.trace.results)
            if index in seeds
            and not results[index].reduction
            and self.is_in_order(output.shape, output.route)
        }
        outputs: dict[tuple[Result, DType], str] = {}
        parts: dict[str, list[Part]] = {}
        aliases = {}
        for name in sorted(plan.wanted):  # Accum is the first.
            uses = list(self.uses(name, gradients))
            looked_up = [at for at in gradients if plan.targets[at] == name and nodes[at].op == "take"]
            if len(uses) == 1 and self.is_in_order(*uses[0][2:]) and uses[0][:2] in whole and not looked_up:
                aliases[name] = whole[uses[0][:2]]
                continue
            whole |= {use[:2]: ACCUM for use in uses if name == ACCUM}
            parts[name] = []
            for at in looked_up:
                pair = [
                    (Result(x, halved=nodes[at].halved), nodes[x].dtype)
                    for x in (gradients[at], *nodes[at].args)
                ]
                values, index = [outputs.setdefault(x, f"%part{len(outputs)}") for x in pair]
                parts[name].append(Part(values, (), index))
            for result, dtype, shape, route in uses:
                views = strided_views(shape, route)
                axes = [
                    at
                    for at, (n, stride) in enumerate(views[0][0].axes, -len(views[0][0].shape))
                    if n > 1 and not stride
                ]
                summed = tuple([axis for axis in axes if not (plan.splits_m and axis == -2)])
                result = replace(result, reduction="sum" if summed else None, axes=summed)
                if (result, plan.accum_gradient_type) in outputs and len(summed) < len(axes):
                    dtype = plan.accum_gradient_type  # A bias for each group is summed from accum's gradient.
                elif len(uses) > 1 or len(views) > 1 or len(summed) < len(axes):
                    dtype = self.adjoints.nodes[result.node].dtype  # More sums follow, so it is not rounded.
                parts[name].append(Part(outputs.setdefault((result, dtype), f"%part{len(outputs)}"), views))
        self.run({name: output for output, name in outputs.items()})
        return Backward(tuple(self.passes), parts, aliases)
