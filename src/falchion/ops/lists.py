"""Lists of GEMMs. They are flattened into one call, whose arrays each have a slot as usual."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from falchion import fusion
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.memo import cached_property
from falchion.core.problem import Matmul, Operation, ProblemList, check_precision
from falchion.core.tensor import Tensor
from falchion.devices.base import Guarded, Prepared
from falchion.fusion.tracer import Output
from falchion.ops.gemm import MATMUL
from falchion.ops.operator import Operator
from falchion.ops.overlap import Pair
from falchion.ops.prologues import Tracing
from falchion.ops.request import Request

# A list's first call takes a few milliseconds of the host's time for each.
MAX_GEMMS = 10_000


class _Item(NamedTuple):
    """The key in `args` of one GEMM's own value."""

    gemm: int  # First, or the key would equal a BoundName: tuples take 0 for False.
    name: str


class _ListRequest(Request):
    """Its results are the first of each GEMM, then the second, and so on."""

    def _trace(self, epilogue: Any) -> tuple[Sequence[Output], bool]:
        count = len(self.signature.operator.operands) // 2
        if not count:
            raise ArgumentError("a and b are empty lists, which run nothing; expected at least one GEMM")
        shared, own = self._shared_and_own(count)
        self._traced: list[tuple[Tracing, Operation, fusion.Trace, tuple[int, ...]]] = []
        for i in range(count):
            args = shared | own[i]
            # Each GEMM numbers its scalars from 0, so that all can have the same kernel.
            scalars = {name: x for name, x in args.items() if isinstance(x, fusion.ScalarArgument)}
            args |= {name: x._replace(position=at) for at, (name, x) in enumerate(scalars.items())}
            self._trace_prologues(epilogue, self.tensors[i : 2 * count : count], args)
            self.operation, self.shape = self._described(i, count)
            self._trace_epilogue(self.hooks.epilogue_args)
            self._traced.append(
                (self.hooks, self.operation, self.trace, tuple(x.position for x in scalars.values()))
            )

        traces = [trace for _, _, trace, _ in self._traced]
        results = len(traces[0].results)
        if any(len(trace.results) != results for trace in traces):
            raise ArgumentError("the epilogue's number of results varies; expected one for all the GEMMs")
        self._spread_outputs(count, results)
        return [trace.results[r] for r in range(results) for trace in traces], False

    def _shared_and_own(self, count: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The arguments that all the GEMMs share, and each one's own."""
        shared: dict[str, Any] = {}
        own: list[dict[str, Any]] = [{} for _ in range(count)]
        for key, value in self._arguments().items():
            if isinstance(key, _Item):
                own[key.gemm][key.name] = value
            else:
                shared[key] = value
        return shared, own

    def _described(self, i: int, count: int) -> tuple[Matmul, tuple[int, ...]]:
        for first in (0, count):
            name, tensor, dtype = self.names[first + i], self.tensors[first + i], self.tensors[first].dtype
            if len(tensor.shape) != 2:
                raise ArgumentError(f"{name} has shape {tensor.shape}; expected a matrix")
            if tensor.dtype is not dtype:
                raise ArgumentTypeError(
                    f"{name} has type {tensor.dtype.numpy}; expected {self.names[first]}'s {dtype.numpy}"
                )
        a, b = self.hooks.operands
        check_precision(self.signature.precision, a.dtype, b.dtype)
        try:
            return MATMUL.describe(a, b)
        except ArgumentError as error:
            raise ArgumentError(f"a[{i}] and b[{i}]: {error}") from None

    def _spread_outputs(self, count: int, results: int) -> None:
        """Gives `out_dtype` an entry for each result of each GEMM, as `out` has."""
        dtypes = self.signature.out_dtype
        dtypes = dtypes if isinstance(dtypes, tuple) else () if dtypes is None else (dtypes,)
        for keyword, entries in (("out", len(self.signature.out) // count), ("out_dtype", len(dtypes))):
            if entries not in (0, results):
                raise ArgumentError(
                    f"{keyword} has {entries} entries; expected {results}, one for each result"
                )
        self.signature = self.signature._replace(out_dtype=tuple(x for x in dtypes for _ in range(count)))

    @cached_property
    def problem(self) -> ProblemList:
        count, problems = len(self._traced), []
        for i, (hooks, operation, trace, _) in enumerate(self._traced):
            outputs = [self.tensors[slot] for slot in self.output_slots[i::count]]
            problems.append(hooks.problem(trace, operation, outputs, self.signature.precision))
        return ProblemList(tuple(problems), tuple(scalars for *_, scalars in self._traced))

    def pairs(self) -> tuple[Pair, ...]:
        return ()

    def guarded(self, prepared: Prepared) -> Prepared:
        if self.first_output == self.given:
            return prepared
        return Guarded(prepared, self._overlaps().sweep)


class ListRules(Operator):
    request = _ListRequest

    def __init__(self, count: int) -> None:
        self.operands = tuple(f"{name}[{i}]" for name in "ab" for i in range(count))

    def describe(self, *operands: Tensor) -> tuple[Matmul, tuple[int, ...]]:
        """Of one pair."""
        return MATMUL.describe(*operands)


# A signature tells rules apart by identity.
list_rules = functools.lru_cache(maxsize=256)(ListRules)


@functools.lru_cache(maxsize=256)
def _items(name: str, count: int) -> list[_Item]:
    return [_Item(index, name) for index in range(count)]


def checked_list(value: Any, name: str, count: int | None = None) -> Any:
    if not isinstance(value, list | tuple):
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; expected a list of matrices")
    if count not in (None, len(value)):
        raise ArgumentError(f"{name} has {len(value)} entries; expected {count}, one for each GEMM")
    return value


def flattened(a: Any, b: Any, out: Any, args: Any) -> tuple[ListRules, list[Any], Any, Any]:
    if not isinstance(a, list | tuple):
        raise ArgumentTypeError(f"a is of type {type(a).__name__}; expected a list of matrices, or offsets")
    count = len(a)
    if count > MAX_GEMMS:
        raise ArgumentError(f"a has {count} entries; expected at most {MAX_GEMMS}, or else offsets")
    arrays = [*a, *checked_list(b, "b", count)]
    if out is not None:
        several = isinstance(out, tuple) and all(x is None or isinstance(x, list) for x in out)
        each = [
            [None] * count if x is None else checked_list(x, "out", count)
            for x in (out if several else [out])
        ]
        out = tuple(itertools.chain.from_iterable(each))
    if isinstance(args, Mapping):
        given, args = args, {}
        for name, value in given.items():
            if isinstance(value, list | tuple):
                args.update(
                    zip(_items(name, count), checked_list(value, f"args[{name!r}]", count), strict=True)
                )
            else:
                args[name] = value
    return list_rules(count), arrays, out, args


def regrouped(results: tuple[Any, ...], count: int) -> Any:
    """A list of the GEMMs' results, or a tuple of such lists if each has several."""
    if len(results) == count:
        return list(results)
    return tuple(list(results[first : first + count]) for first in range(0, len(results), count))
