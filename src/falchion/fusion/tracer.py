"""Runs an epilogue on symbolic values, and joins the graph that it leaves to a call's arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from falchion.core.dtypes import BOOL, F32, I32, I64, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.graph import Graph, Node, Result
from falchion.core.problem import Copy, Problem
from falchion.core.tensor import Tensor, Workspace
from falchion.fusion.builder import CURRENT, Builder, Read, Term, check_converted_once, is_reduced
from falchion.fusion.conversions import keeps_low_bits
from falchion.fusion.functions import identity
from falchion.fusion.parameters import call_by_name
from falchion.fusion.value import Value, as_term
from falchion.fusion.views import Route, Shape, follow

# All of them travel in a kernel's parameter block, which has 4 KB.
MAX_ARGUMENTS = 32
MAX_RESULTS = 16


class ScalarArgument(NamedTuple):
    position: int  # Among the call's scalars.
    python_type: type  # bool, int or float


class Output(NamedTuple):
    shape: Shape
    dtype: DType  # Used unless the caller names another.
    route: Route
    converted: DType | None  # The `astype` of a reduction, which is left to its store.
    is_typed: bool = False  # Whether the function itself settled `dtype`.


@dataclass(frozen=True)
class Trace:
    graph: Graph
    reads: tuple[Read, ...]  # One for each input node.
    results: tuple[Output, ...]
    single: bool  # Whether the function returned one value and no tuple.

    def graph_for(self, dtypes: Sequence[DType]) -> Graph:
        """The graph to run, given the outputs' types."""
        nodes, results = list(self.graph.nodes), list(self.graph.results)
        for at, (result, output, dtype) in enumerate(zip(results, self.results, dtypes, strict=True)):
            check_converted_once(output.converted, dtype)
            source, node = result.node, nodes[result.node]
            if result.reduction == "sum" and node.dtype is I32 and dtype is not I32:
                # Only an int32 output asks for a sum that wraps at 32 bits.
                if node.op == "cast" and np.can_cast(nodes[node.args[0]].dtype.numpy, I32.numpy):
                    source = node.args[0]
                nodes.append(Node("cast", I64, (source,), 0, result.halved))
            elif not result.reduction and keeps_low_bits(nodes, source, dtype):
                nodes.append(Node("cast", dtype, (source,), 1, result.halved))
            else:
                continue
            results[at] = replace(result, node=len(nodes) - 1)
        return self.graph if len(nodes) == len(self.graph.nodes) else _pruned(nodes, results)[0]

    def problem(
        self, a: Tensor, b: Tensor, outputs: Sequence[Tensor], precision: str | None, scratch_bytes: int = 0
    ) -> Problem:
        """`a` and `b` are broadcast to the batch; `outputs` have the shapes of `results`, and any types."""
        workspace = Workspace(scratch_bytes)
        inputs = [follow(read.tensor, read.route, workspace) for read in self.reads]
        stores = [follow(out, r.route, workspace) for out, r in zip(outputs, self.results, strict=True)]
        return Problem(
            a,
            b,
            self.graph_for([out.dtype for out in outputs]),
            tuple(tensor for tensor, _ in inputs),
            tuple(tensor for tensor, _ in stores),
            precision,
            copies_before=tuple(copy for _, copies in inputs for copy in copies),
            copies_after=tuple(Copy(twin, out) for _, copies in stores for out, twin in reversed(copies)),
            scratch_bytes=workspace.used,
        )


def trace(
    fn: Callable[..., Any] | None,
    accumulator: DType,
    default_out: DType,
    shape: Sequence[int],
    product_shape: Sequence[int],
    args: Mapping[str, Tensor | ScalarArgument],
    float_type: DType | None = None,
) -> Trace:
    """`shape` is accum's, which is `product_shape` less the axis of any vector operand."""
    if fn is None and args:
        raise ArgumentError(f"args has {list(args)}, but there is no epilogue to take them")
    if fn is not None and not callable(fn):
        raise ArgumentTypeError(f"epilogue is a {type(fn).__name__}; expected a function, such as fl.relu")
    _check_count(len(args), MAX_ARGUMENTS, "has {} arguments")
    builder = Builder(accumulator, tuple(shape), tuple(product_shape))
    builder.float_type = float_type or builder.float_type
    values = {name: Value(builder, _argument(builder, argument)) for name, argument in args.items()}
    token = CURRENT.set(builder)
    try:
        returned = call_by_name(identity if fn is None else fn, Value(builder, builder.accum), values)
        single = not isinstance(returned, tuple | list)
        items = [returned] if single else returned
        if not items or any(item is None for item in items):
            raise ArgumentTypeError(
                f"the epilogue returned {returned!r}; expected a value or a tuple of them"
            )
        _check_count(len(items), MAX_RESULTS, "returns {} values")
        terms = [builder.placed(as_term(builder, item), "a result of the epilogue") for item in items]
    finally:
        CURRENT.reset(token)
    places = [term.place for term in terms if term.place]
    graph, used = _pruned(list(builder.nodes), [place.result for place in places])
    _check_count(len(used), MAX_ARGUMENTS, "reads arrays in {} ways")
    outputs = [
        Output(
            term.shape,
            _default_type(term, default_out),
            place.route,
            term.detail if is_reduced(term) else None,
            bool(term.stored),
        )
        for term, place in zip(terms, places, strict=True)
    ]
    reads = list(builder.reads)
    return Trace(graph, tuple(reads[position] for position in used), tuple(outputs), single)


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ArgumentError(f"the epilogue {what.format(count)}; expected at most {limit}")


def _argument(builder: Builder, argument: Tensor | ScalarArgument) -> Term:
    if isinstance(argument, Tensor):
        return Term("input", argument.dtype, argument.shape, detail=argument)
    dtype = {bool: BOOL, int: I64, float: builder.float_type}[argument.python_type]
    return Term("scalar", dtype, (), detail=argument.position)


def _default_type(term: Term, default_out: DType) -> DType:
    if term.stored:
        return term.stored
    if term.dtype.is_float:
        return default_out if default_out.is_float else F32
    return term.dtype if default_out.is_float or term.dtype is BOOL else I32


def _pruned(nodes: Sequence[Node], results: Sequence[Result]) -> tuple[Graph, list[int]]:
    """The graph of the nodes that the results need, and the former numbers of its inputs."""
    live = {result.node for result in results}
    for position in reversed(range(len(nodes))):
        if position in live:
            live.update(nodes[position].args)
    moved = {old: new for new, old in enumerate(sorted(live))}
    kept: list[Node] = []
    inputs: list[int] = []
    for node in (nodes[position] for position in moved):
        detail = len(inputs) if node.op == "input" else node.detail
        kept.append(replace(node, args=tuple(moved[arg] for arg in node.args), detail=detail))
        if node.op == "input":
            inputs.append(node.detail)
    return Graph(tuple(kept), tuple(replace(r, node=moved[r.node]) for r in results)), inputs
