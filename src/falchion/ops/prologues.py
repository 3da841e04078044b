"""A call's functions: shares its arguments out among them, and traces the prologues."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from falchion import fusion
from falchion.core.blocked import Blocked, stored
from falchion.core.dtypes import F32, F64, FP8, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError, did_you_mean
from falchion.core.gathered import Gathered
from falchion.core.graph import Graph, table_member
from falchion.core.problem import Copy, Operation, Problem
from falchion.core.prologue import Bound, Prologue, arriving_type, check_identifier
from falchion.core.tensor import Tensor, Workspace
from falchion.fusion.conversions import is_exact_in, is_widened_by_accident
from falchion.fusion.parameters import Role, named_parameters
from falchion.fusion.tracer import MAX_ARGUMENTS
from falchion.fusion.views import follow
from falchion.ops.composite import PARTS, scaling_of
from falchion.ops.names import FUNCTION_NAMES, Names
from falchion.ops.scaling import check_scaled, dequantising

Argument = Tensor | fusion.ScalarArgument


class Hooks(NamedTuple):
    """Goes to `dispatch` in the epilogue's place, so that a call without prologues pays nothing for them."""

    epilogue: Any
    prologue_a: Any = None
    prologue_b: Any = None
    names: Names = FUNCTION_NAMES

    def fingerprint(self) -> object:
        prints = tuple([hook is not None and fusion.fingerprint(hook) for hook in self[:3]])
        return None if None in prints else (prints, self.names)


def names_of(functions: Any) -> Names:
    return functions.names if type(functions) is Hooks else FUNCTION_NAMES


def hooks(epilogue: Any, prologue_a: Any, prologue_b: Any) -> Any:
    return epilogue if prologue_a is None and prologue_b is None else Hooks(epilogue, prologue_a, prologue_b)


class BoundName(NamedTuple):
    """The key in `args` of what a plan has bound. No function needs to take it."""

    name: str
    writable: bool = False

    def __repr__(self) -> str:
        return repr(self.name)


def covering(args: Mapping[str, Argument], shape: Sequence[int], names: Names) -> dict[str, Argument]:
    return {
        name: value.covering(shape, names.argument(name)) if isinstance(value, Blocked) else value
        for name, value in args.items()
    }


@functools.lru_cache(maxsize=1024)
def _warn_once(keyword: str, graph: Graph, own: DType, implied: DType | None) -> None:
    """`implied` is the type that the result is rounded to, unless the function chose one."""
    nodes, log = graph.nodes, logging.getLogger("falchion")
    if implied in FP8 and not is_exact_in(nodes, graph.results[0].node, implied):
        log.warning(
            "The result of %s is rounded to %s, which has 3 or 4 significant bits and a narrow range. Scale "
            'in the epilogue, or end with .astype("bf16") for precision or .astype("%s") to accept this.',
            *(keyword, implied.numpy, implied),
        )
    floats = [node.args[0] for node in nodes if node.op == "cast" and node.dtype.is_float]
    if wide := [nodes[at].dtype for at in floats if is_widened_by_accident(nodes, at, own)]:
        log.warning(
            "In %s, masks widen %s to %s, as in NumPy, and that value becomes a float. "
            'Add .astype("%s") after the masks to keep its low bits.',
            *(keyword, own.numpy, wide[0].numpy, own.numpy),
        )


class Tracing:
    """`operands` are as the GEMM sees them. `epilogue` and `epilogue_args` are still to be traced."""

    def __init__(
        self,
        given: Any,
        operands: Sequence[Tensor],
        args: Mapping[Any, Argument],
        for_matrix: Callable[[dict[str, Argument]], dict[str, Argument]] = dict,
    ) -> None:
        """`for_matrix` gives the arguments as the prologue of an operand with two axes is to see them."""
        self._for_matrix = for_matrix
        self._hooks = given if type(given) is Hooks else Hooks(given)
        for name, value in args.items():
            if isinstance(value, Blocked) and value.nibbles:
                raise ArgumentError(
                    f"{self._hooks.names.entry(name)} is packed; expected only operands to be"
                )
        self._bound = {key.name: value for key, value in args.items() if type(key) is BoundName}
        if len(self._bound) > MAX_ARGUMENTS:
            raise ArgumentError(f"{len(self._bound)} values are bound; expected at most {MAX_ARGUMENTS}")
        self._args = {key: x for key, x in args.items() if type(key) is not BoundName and key not in PARTS}
        self._scaling = scaling_of(args, "a"), scaling_of(args, "b")
        # 8-bit operands with scales are multiplied in f32, unless the mainloop can scale its accumulators.
        self.scales_accum = any(self._scaling) and all(x.dtype.size == 1 for x in operands[:2])
        self._float = F64 if any(x.dtype is F64 for x in operands) else F32
        self.bound = tuple(self._bound_value(key, x) for key, x in args.items() if type(key) is BoundName)
        self.epilogue, self.epilogue_args = self._hooks.epilogue, self._args
        if any(hook is not None for hook in self._hooks[1:3]):
            self._check_all_taken()
            self.epilogue_args = self._taken(self.epilogue, self._args)

        self.taken: set[object] = set(self.epilogue_args)  # The keys of `args` that some function is given.
        self._keys = {getattr(key, "name", key): key for key in args}
        self.workspace, self.operands = Workspace(), list(operands)
        self.copies: list[Copy] = []
        prologues: list[Prologue | None] = [None, None]
        for side, (hook, operand) in enumerate(zip(self._hooks[1:3], operands, strict=False)):
            if isinstance(operand, Blocked) and not operand.nibbles:
                raise ArgumentError(f"operand {'ab'[side]} is blocked; expected only arguments to be")
            if hook is not None or isinstance(operand, Blocked) or self._scaling[side] or self.scales_accum:
                other = F32 if self.scales_accum else operands[1 - side].dtype
                prologue = prologues[side] = self._prologue(side, hook, operand, other)
                rank = len(operand.shape)
                self.operands[side] = prologue.result.with_axes(prologue.result.axes[-rank:] if rank else [])
        self.prologues = prologues[0], prologues[1]

    def problem(
        self, epilogue: fusion.Trace, operation: Operation, outputs: Sequence[Tensor], precision: str | None
    ) -> Problem:
        if self.scales_accum and all(x.dtype is F32 for x in operation.operands):
            precision = "3xtf32"
        problem = epilogue.problem(operation, outputs, precision, self.workspace.used)
        copies = (*self.copies, *problem.copies_before)
        graphs, args = [epilogue.graph, *[x.graph for x in self.prologues if x]], self._args | self._bound
        tables = {name: args[name] for graph in graphs for name in graph.tables}
        bound = [Bound(table_member(name), x, False) for name, x in tables.items() if isinstance(x, Tensor)]
        return problem._replace(prologues=self.prologues, bound=(*self.bound, *bound), copies_before=copies)

    def _bound_value(self, key: BoundName, value: Argument) -> Bound:
        check_identifier(key.name, "a bound value")
        if isinstance(value, Tensor):
            return Bound(key.name, stored(value), key.writable)
        return Bound(key.name, (value.dtype(self._float), value.position), False)

    @staticmethod
    def _taken(hook: Any, args: Mapping[str, Argument]) -> dict[str, Argument]:
        named, takes_any = named_parameters(hook)
        return {name: x for name, x in args.items() if takes_any or any(p.name == name for p in named)}

    def _check_all_taken(self) -> None:
        known = [p.name for hook in self._hooks[:3] for p in named_parameters(hook)[0]]
        for name in self._args:
            if not any(name in self._taken(hook, self._args) for hook in self._hooks[:3]):
                raise ArgumentError(
                    f"args has {name!r}, but the prologues and the epilogue take {known}"
                    + did_you_mean(name, known)
                )

    def _prologue(self, side: int, hook: Any, operand: Tensor, other: DType) -> Prologue:
        keyword = self._hooks.names.prologue(side)
        if isinstance(operand, Gathered):  # A prologue's pass cannot gather.
            self.copies.append(Copy(operand, self.workspace.allocate(operand.dtype, operand.shape)))
            operand = self.copies[-1].destination
        if hook is not None and not callable(hook):
            raise ArgumentTypeError(f"{keyword} is a {type(hook).__name__}; expected a function")
        args = self._taken(hook, self._args | self._bound)
        for p in named_parameters(hook)[0]:
            if p.name not in args and p.default is p.empty:
                raise ArgumentError(
                    f"{keyword} needs {p.name!r}, which is neither bound nor in args"
                    + did_you_mean(p.name, self._bound or self._args)
                )
        self.taken |= {self._keys[name] for name in args}
        own, shape = arriving_type(operand), operand.shape
        # Narrow weights are widened to meet the other operand.
        dtype = other if own.size == 1 and other.is_float and other.size > 1 else own
        matrix = (1,) * (2 - len(shape)) + shape
        name, parts, role = "ab"[side], self._scaling[side], Role(keyword, "the operand")
        is_scaling = hook is None and self.scales_accum and "zeros" not in parts
        if parts:
            check_scaled(name, operand, parts)
            hook = dequantising(name, parts, dtype, hook, role)
            args |= {f"{name}.{part}": x for part, x in parts.items()}
        args = covering(self._for_matrix(args) if len(shape) == 2 else args, shape, self._hooks.names)
        trace = fusion.trace(hook, own, dtype, shape, matrix, args, self._float, role)
        output, graph = trace.results[0], trace.graph
        moves = any(view.kind != "reshape" for view in output.route) or output.shape != shape or graph.fold
        if (
            not trace.single
            or output.parts > 1
            or moves
            or graph.results[0].reduction
            or any(n.halved for n in graph.nodes)
        ):
            raise ArgumentError(f"{keyword} must return one value for each element of its operand, {shape}")
        if not output.is_typed and graph.nodes[graph.results[0].node].dtype.is_float and not dtype.is_float:
            raise ArgumentTypeError(
                f"{keyword} makes floats of {own.numpy}, and the other operand is {other.numpy}; "
                "expected a final .astype to say what type is multiplied"
            )

        dtype = output.dtype if output.is_typed else dtype
        last = graph.results[0].node
        # Masked weights go back to their own type before they are widened to meet the other operand.
        is_masked = not output.is_typed and is_widened_by_accident(graph.nodes, last, own)
        graph = trace.graph_for([own if is_masked else dtype])
        _warn_once(keyword, graph, own, None if output.is_typed else dtype)

        source = operand.broadcast_to(matrix)
        # The result keeps the operand's order in memory.
        order = sorted(range(len(matrix)), key=lambda i: (matrix[i] > 1, -abs(source.strides[i] or 2**62)))
        dense = self.workspace.allocate(dtype, [matrix[i] for i in order])
        result = replace(dense.permuted([order.index(axis) for axis in range(len(order))]), shape=matrix)
        inputs = [follow(read.tensor, read.route, self.workspace) for read in trace.reads]
        self.copies += [copy for _, copies in inputs for copy in copies]
        return Prologue(source, graph, tuple(tensor for tensor, _ in inputs), result, is_scaling=is_scaling)
