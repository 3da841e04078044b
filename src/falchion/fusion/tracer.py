"""Runs a function on values of known shapes and types, and gives the graph that it leaves."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from falchion.core.dtypes import BOOL, F32, F64, I32, I64, DType
from falchion.core.errors import ArgumentError
from falchion.core.fold import Fold
from falchion.core.graph import Graph, Node, Result, ancestors
from falchion.core.problem import Copy, Epilogue, Operation, Problem
from falchion.core.tensor import Tensor, Workspace
from falchion.fusion.builder import Builder, Read, Refold, Term, too_long
from falchion.fusion.conversions import check_converted_once, keeps_low_bits
from falchion.fusion.functions import identity
from falchion.fusion.operations import OPERATIONS, REDUCERS
from falchion.fusion.parameters import EPILOGUE, Role
from falchion.fusion.shaping import ShapeRules
from falchion.fusion.steps import STEPS, as_term
from falchion.fusion.value import Step, Tape
from falchion.fusion.views import Route, Shape, follow, part_routes

# All of them travel in a kernel's parameter block, which has 4 KB.
MAX_ARGUMENTS = 32
MAX_RESULTS = 16
# These steps do no arithmetic on extents: they only compare them with each other, and with 1.
_ELEMENTWISE = frozenset({*OPERATIONS, "astype", "bitcast", "overwrite", "unless_zero", "cuda", "index"})


class ScalarArgument(NamedTuple):
    position: int  # Among the call's scalars.
    python_type: type  # bool, int or float

    def dtype(self, float_type: DType) -> DType:
        return {bool: BOOL, int: I64, float: float_type}[self.python_type]


class Output(NamedTuple):
    shape: Shape
    dtype: DType  # Used unless the caller names another.
    route: Route
    converted: DType | None  # The `astype` of a reduction, which is left to its store.
    is_typed: bool = False  # Whether the function itself settled `dtype`.
    reducer: str = ""  # As written. The graph may have no reduction, if the axes have extent 1.
    parts: int = 1  # 2 if it is two of the graph's results side by side, at which its route then ends.


def stores_of(outputs: Sequence[Output]) -> list[tuple[int, Output]]:
    """For each of a graph's results: its position among `outputs`, and that output with its own route."""
    return [
        (at, x._replace(route=route, parts=1) if x.parts > 1 else x)
        for at, x in enumerate(outputs)
        for route in part_routes(x.route, x.parts)
    ]


@dataclass(frozen=True)
class Trace:
    graph: Graph
    reads: tuple[Read, ...]  # One for each input node.
    results: tuple[Output, ...]
    single: bool  # Whether the function returned one value and no tuple.
    tape: Callable[[], "TypedTape"] = field(compare=False, repr=False)  # A reused trace must run again.
    suits_any_size: bool = field(default=False, compare=False)  # Whether `reuse` may resize it.

    @property
    def terms(self) -> Mapping[str, Term]:
        return self.tape().terms

    def graph_for(self, dtypes: Sequence[DType]) -> Graph:
        """The graph to run, given the outputs' types."""
        nodes, results = list(self.graph.nodes), list(self.graph.results)
        for at, (result, (position, output)) in enumerate(zip(results, stores_of(self.results), strict=True)):
            dtype = dtypes[position]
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
        return (
            self.graph if len(nodes) == len(self.graph.nodes) else pruned(nodes, results, self.graph.fold)[0]
        )

    def problem(
        self, operation: Operation, outputs: Sequence[Tensor], precision: str | None, scratch_bytes: int = 0
    ) -> Problem:
        """`outputs` have the shapes of `results`, and any types."""
        workspace = Workspace(scratch_bytes)
        inputs = [follow(read.tensor, read.route, workspace) for read in self.reads]
        stores = [follow(out, r.route, workspace) for out, r in zip(outputs, self.results, strict=True)]
        graph, views = self.graph_for([out.dtype for out in outputs]), [x for x, _ in stores]
        if len(graph.results) > len(views):
            graph, views = _side_by_side(graph, views, self.results)
        return Problem(
            operation,
            Epilogue(graph, tuple([x for x, _ in inputs]), tuple(views)),
            precision,
            copies_before=tuple(copy for _, copies in inputs for copy in copies),
            copies_after=tuple(Copy(to, out) for _, copies in stores for out, to in reversed(copies)),
            scratch_bytes=workspace.used,
        )


def _side_by_side(
    graph: Graph, views: Sequence[Tensor], outputs: Sequence[Output]
) -> tuple[Graph, list[Tensor]]:
    """A view for each result. Two that fill the even and the odd columns of one array are stored as one."""
    nodes, given, stores = list(graph.nodes), iter(graph.results), list[tuple[Result, Tensor]]()
    for view, output in zip(views, outputs, strict=True):
        own = list(itertools.islice(given, output.parts))
        if len(own) > 1 and own[0].halved and not own[0].axes and view.strides[-1] == 2 * view.strides[0]:
            nodes.append(Node("interleave", nodes[own[0].node].dtype, (own[0].node, own[1].node)))
            whole = view.with_axes([*view.axes[1:-1], (2 * view.shape[-1], view.strides[0])])
            stores.append((Result(len(nodes) - 1), whole))
        else:
            stores += zip(
                own, [follow(view, x, Workspace())[0] for x in part_routes((), len(own))], strict=True
            )
    return Graph(tuple(nodes), tuple([x for x, _ in stores]), graph.fold), [x for _, x in stores]


@dataclass(frozen=True, eq=False)
class Pretraced:
    """An epilogue that is already a graph, as a gradient is. It suits only one set of shapes."""

    graph: Graph
    reads: tuple[tuple[str, Route], ...]  # For each input node, its array's name in `args`.
    results: tuple[Output, ...]

    @property
    def names(self) -> list[str]:
        """Of the arrays that it needs."""
        return list(dict.fromkeys([*[name for name, _ in self.reads], *self.graph.tables]))

    def bound(self, args: Mapping[str, Any]) -> Trace:
        reads = tuple([Read(args[name], route) for name, route in self.reads])
        return Trace(self.graph, reads, self.results, False, _no_tape)


def _no_tape() -> NoReturn:
    raise ArgumentError("a derived epilogue has no steps to read")


class TypedTape(Tape):
    """Types each step as it is recorded, so that an error is raised on the user's own line."""

    def __init__(
        self,
        accumulator: DType,
        shape: Shape,
        gemm_shape: Shape,
        args: Mapping[str, Tensor | ScalarArgument],
        float_type: DType | None,
        role: Role,
    ) -> None:
        float_type = float_type or (F64 if accumulator is F64 else F32)
        self.builder = Builder(accumulator, shape, gemm_shape, float_type, ShapeRules(role, args))
        terms = self.terms = {"%0": self.builder.accum}
        for position, x in enumerate(args.values(), 1):
            terms[f"%{position}"] = (
                Term("input", x.dtype, x.shape, detail=x)
                if isinstance(x, Tensor)
                else Term("scalar", x.dtype(float_type), (), detail=x.position)
            )
        self.is_elementwise = True
        super().__init__(tuple(args), role, self._describe)

    def _describe(self, steps: object, name: str) -> tuple[Shape, str]:
        self.is_elementwise = False
        return self.terms[name].shape, self.terms[name].dtype.name

    def append(self, step: Step) -> str:
        self.is_elementwise &= step[0] in _ELEMENTWISE
        term = self._typed(step)
        name = super().append(step)
        self.terms[name] = term
        return name

    def _typed(self, step: Step) -> Term:
        op, names, detail = step
        operands: list[Any] = [self.terms.get(x, x) for x in names]
        if op not in OPERATIONS:  # Only their constants take a type from the other operands.
            operands = [as_term(self.builder, x) for x in operands]
        try:
            return STEPS[op].make(self.builder, *operands, *detail)
        except Refold as wanted:
            old, (fold,) = self.builder, wanted.args
        self.builder = Builder(
            old.accum.dtype, old.accum.shape, old.gemm_shape, old.float_type, old.shapes, fold
        )
        self.builder.is_for_gradient, self.terms["%0"] = old.is_for_gradient, self.builder.accum
        for position, earlier in enumerate(self.steps, len(self.names) + 1):
            self.terms[f"%{position}"] = self._typed(earlier)
        return self._typed(step)


def trace(
    fn: Callable[..., Any] | None,
    accumulator: DType,
    default_out: DType,
    shape: Sequence[int],
    gemm_shape: Sequence[int],
    args: Mapping[str, Tensor | ScalarArgument],
    float_type: DType | None = None,
    role: Role = EPILOGUE,
    is_for_gradient: bool = False,
) -> Trace:
    """`shape` is accum's, which is `gemm_shape` less the axis of any vector operand."""

    def check_count(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise ArgumentError(f"{role.name} {what.format(count)}; expected at most {limit}")

    if fn is None and args:
        raise ArgumentError(f"args has {list(args)}, but there is no epilogue to take them")
    check_count(len(args), MAX_ARGUMENTS, "has {} arguments")
    tape = TypedTape(accumulator, tuple(shape), tuple(gemm_shape), args, float_type, role)
    results, outputs = list[Result](), []
    tape.builder.is_for_gradient = is_for_gradient
    try:
        returned = tape.run(identity if fn is None else fn)
        builder, single = tape.builder, not isinstance(returned, tuple)
        for x in [returned] if single else returned:
            term = builder.placed(as_term(builder, tape.terms.get(x, x)), f"a result of {role.name}")
            assert term.place
            (result, route, _), nodes = term.place, term.place.nodes
            results += [result, *[replace(result, node=node) for node in nodes[1:]]]
            dtype, reducer = _default_type(term, default_out), term.op if term.op in REDUCERS else ""
            converted = term.detail if reducer else None
            outputs.append(
                Output(term.shape, dtype, route, converted, bool(term.stored), reducer, len(nodes))
            )
    except RecursionError:
        raise too_long(role) from None
    check_count(len(results), MAX_RESULTS, "returns {} values")
    graph, used = pruned(builder.nodes, results, builder.fold)
    check_count(len(used), MAX_ARGUMENTS, "reads arrays with {} access patterns")
    reads = list(builder.reads)
    return Trace(graph, tuple([reads[position] for position in used]), tuple(outputs), single, lambda: tape)


def _default_type(term: Term, default_out: DType) -> DType:
    if term.stored or term.per_run:
        return term.stored or term.dtype
    if term.dtype.is_float:
        return default_out if default_out.is_float else F32
    return term.dtype if default_out.is_float or term.dtype is BOOL else I32


def pruned(nodes: Sequence[Node], results: Sequence[Result], fold: Fold | None) -> tuple[Graph, list[int]]:
    """The graph of the nodes that the results need, and the former numbers of its inputs."""
    live = ancestors(nodes, [result.node for result in results])
    inputs = [nodes[position].detail for position in live if nodes[position].op == "input"]
    if len(live) == len(nodes) and inputs == list(range(len(inputs))):
        return Graph(tuple(nodes), tuple(results), fold), inputs
    moved, numbers = {old: new for new, old in enumerate(live)}, itertools.count()
    kept = [
        replace(
            n, args=tuple(moved[arg] for arg in n.args), detail=next(numbers) if n.op == "input" else n.detail
        )
        for n in (nodes[position] for position in moved)
    ]
    return Graph(tuple(kept), tuple(replace(r, node=moved[r.node]) for r in results), fold), inputs
