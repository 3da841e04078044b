"""Writes the kernels of an epilogue's backward pass, from what its `Gradient` has saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from falchion.core.dtypes import F32, FP8, DType
from falchion.core.errors import ArgumentError
from falchion.core.graph import Node, Result
from falchion.core.tensor import Tensor
from falchion.fusion.adjoints import Adjoints, computed_in
from falchion.fusion.gradient import ACCUM, Gradient, Store, dy_name
from falchion.fusion.nodes import Functions, Handle
from falchion.fusion.operations import REDUCERS
from falchion.fusion.tracer import MAX_ARGUMENTS, MAX_RESULTS, Output, Pretraced, pruned
from falchion.fusion.views import (
    Route,
    Shape,
    View,
    part_routes,
    strided_views,
)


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


def backward_of(plan: Gradient, given: Sequence[int]) -> Backward:
    """For when the function's results at these positions get a gradient."""
    return _Writer(plan).backward([index for index, (at, _) in enumerate(plan.stores) if at in given])


class _Writer:
    """Writes the passes of one backward pass."""

    def __init__(self, plan: Gradient) -> None:
        self.plan, self.trace = plan, plan.trace
        self.adjoints = Adjoints(plan.adjoints.nodes)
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

    def run(self, outputs: Mapping[str, Store]) -> None:
        plan, nodes = self.plan, list(self.adjoints.nodes)
        for at, route in zip(plan.accum, part_routes(plan.route, plan.parts), strict=False):
            if self.has_accum:
                nodes[at] = self.read(ACCUM, nodes[at].dtype, plan.gemm_shape, route, False)
        for first in range(0, len(outputs), MAX_RESULTS):
            names = tuple(outputs)[first : first + MAX_RESULTS]
            graph, used = pruned(
                nodes, [x for name in names for x in outputs[name][0]], self.trace.graph.fold
            )
            if len(used) > MAX_ARGUMENTS:
                raise ArgumentError(
                    f"the epilogue's gradient reads {len(used)} arrays; expected at most {MAX_ARGUMENTS}"
                )
            results = [
                Output(plan.gemm_shape, dtype, plan.route, None, parts=2)
                if len(own) > 1
                else Output(plan.shape_of(own[0]), dtype, (), None)
                for own, dtype in map(outputs.__getitem__, names)
            ]
            epilogue = Pretraced(graph, tuple([self.reads[at] for at in used]), tuple(results))
            self.passes.append(Pass(epilogue, names, any(node.op == "accum" for node in graph.nodes)))

    def seeds(self, given: Sequence[int]) -> dict[int, int]:
        """For each of those results of the graph, its gradient at every element that goes into it."""
        seeds = {}
        for index in given:
            result, (position, output) = self.trace.graph.results[index], self.plan.stores[index]
            if output.dtype in FP8:
                raise ArgumentError(
                    f"a gradient was asked for through a result of type {output.dtype.numpy}, and has been "
                    "rounded to fp8 with no scale; expected a type of 16 bits or more, or a detached result"
                )
            dtype = computed_in(self.adjoints.nodes[result.node].dtype)
            seed = self.value(
                self.read(dy_name(position), output.dtype, output.shape, output.route, result.halved), dtype
            )
            if result.axes and not result.reduction:  # Only the first column of each run is stored.
                others = self.adjoints.constant(0, dtype)
                seed = self.adjoints.apply(
                    "where", dtype, False, self.adjoints.is_first_column(), seed, others
                )
            seeds[index] = seed
        return seeds

    def through_reductions(self, seeds: Mapping[int, int]) -> list[tuple[int, int]]:
        """Pairs of a value and its gradient. For any reduction but a sum, a pass first finds its result."""
        plan, adjoints, results = self.plan, self.adjoints, self.trace.graph.results
        nonlinear = plan.nonlinear(seeds, [result.reduction for result in results])
        compared = {results[at].node for at in nonlinear if REDUCERS[str(results[at].reduction)].selects}
        if not self.has_accum and adjoints.dependents(plan.accum) & compared:
            # Two GEMMs may split K differently, so all that compares values reads those of one.
            self.run({ACCUM: plan.accumulators()})
            self.has_accum = True
        pairs = [(results[at].node, seed) for at, seed in seeds.items() if at not in nonlinear]
        for at in nonlinear:
            result = results[at]

            def total(node: int, _: bool, like: Result = result) -> int:
                return self.reduced(replace(like, node=node, reduction="sum"))

            y = self.reduced(result)
            pairs += adjoints.through(str(result.reduction), result.node, y, seeds[at], result.halved, total)
        return pairs

    def reduced(self, result: Result) -> int:
        """Runs a pass for a reduction, and gives its result as later passes read it."""
        name, dtype = f"%reduced{len(self.passes)}", self.adjoints.nodes[result.node].dtype
        self.run({name: ((result,), dtype)})
        return self.adjoints.add(self.read(name, dtype, self.plan.shape_of(result), (), result.halved))

    def from_slopes(self, seeds: Mapping[int, int]) -> dict[int, int]:
        plan, adjoints, nodes = self.plan, self.adjoints, self.adjoints.nodes
        stored, terms = {}, dict[int, list[int]]()
        for name, ((slope_result,), dtype) in plan.saved.items():
            at, shape = slope_result.node, plan.shape_of(slope_result)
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
                yield Result(gradient), self.plan.accum_gradient_type, self.plan.gemm_shape, self.plan.route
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
            gradients = self.adjoints.backward(self.through_reductions(seeds), plan.targets)
        whole = {
            (Result(seeds[index]), output.dtype): dy_name(position)
            for index, (position, output) in enumerate(plan.stores)
            if index in seeds
            and not results[index].reduction
            and self.is_in_order(output.shape, output.route)
        }
        outputs: dict[Store, str] = {}
        parts: dict[str, list[Part]] = {}
        aliases = {}
        for name in sorted(plan.wanted):  # Accum is the first.
            if name == ACCUM and plan.parts > 1 and plan.accum:
                halves = [gradients.get(at, self.adjoints.constant(0, F32)) for at in plan.accum]
                outputs[tuple(map(Result, halves)), plan.accum_gradient_type] = "%halves"
                parts[name] = [Part("%halves", ())]
                continue
            uses = list(self.uses(name, gradients))
            looked_up = [at for at in gradients if plan.targets[at] == name and nodes[at].op == "take"]
            if len(uses) == 1 and self.is_in_order(*uses[0][2:]) and uses[0][:2] in whole and not looked_up:
                aliases[name] = whole[uses[0][:2]]
                continue
            whole |= {use[:2]: ACCUM for use in uses if name == ACCUM}
            parts[name] = []
            for at in looked_up:
                pair = [
                    ((Result(x, halved=nodes[at].halved),), nodes[x].dtype)
                    for x in (gradients[at], *nodes[at].args)
                ]
                values, index = [outputs.setdefault(x, f"%part{len(outputs)}") for x in pair]
                parts[name].append(Part(values, (), index))
            for result, dtype, shape, route in uses:
                views = strided_views(shape, route)
                view, rows = views[0][0], self.trace.graph.row_axis
                axes = [
                    at for at, (n, stride) in enumerate(view.axes, -len(view.shape)) if n > 1 and not stride
                ]
                summed = tuple([axis for axis in axes if not (plan.splits_m and axis == rows)])
                result = replace(result, reduction="sum" if summed else None, axes=summed)
                if ((result,), plan.accum_gradient_type) in outputs and len(summed) < len(axes):
                    dtype = plan.accum_gradient_type  # A bias for each group is summed from accum's gradient.
                elif len(uses) > 1 or len(views) > 1 or len(summed) < len(axes):
                    dtype = self.adjoints.nodes[result.node].dtype  # More sums follow, so it is not rounded.
                parts[name].append(
                    Part(outputs.setdefault(((result,), dtype), f"%part{len(outputs)}"), views)
                )
        self.run({name: output for output, name in outputs.items()})
        return Backward(tuple(self.passes), parts, aliases)
