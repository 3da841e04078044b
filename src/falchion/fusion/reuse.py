"""Runs a pure elementwise function once for all the sizes whose extents are equal in the same places."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from falchion.core.dtypes import DType
from falchion.core.memo import Memo
from falchion.core.tensor import Tensor
from falchion.fusion import tracer
from falchion.fusion.builder import Read
from falchion.fusion.fingerprints import fingerprint
from falchion.fusion.parameters import EPILOGUE, Role
from falchion.fusion.tracer import Output, Pretraced, ScalarArgument, Trace
from falchion.fusion.views import Route, Shape, View

MAX_TRACES = 256
_traces: Memo[tuple[Trace, Shape]] = Memo(MAX_TRACES)  # Each with its distinct extents.


def trace(
    fn: Callable[..., Any] | Pretraced | None,
    accumulator: DType,
    default_out: DType,
    shape: Sequence[int],
    gemm_shape: Sequence[int],
    args: Mapping[str, Tensor | ScalarArgument],
    float_type: DType | None = None,
    role: Role = EPILOGUE,
) -> Trace:
    """Gives what `tracer.trace` would."""
    if isinstance(fn, Pretraced):
        return fn.bound(args)
    run = partial(tracer.trace, fn, accumulator, default_out, shape, gemm_shape, args, float_type, role)
    arrays = {x.slot: x for x in args.values() if type(x) is Tensor}
    kinds = [(x.slot, x.dtype) if type(x) is Tensor and arrays[x.slot] is x else x for x in args.values()]
    token = fingerprint(fn)
    if token is None or any(isinstance(x, Tensor) for x in kinds):  # A blocked one, or a slot's second.
        return run()
    labels, shapes = {0: 0, 1: 1}, (shape, gemm_shape, *[x.shape for x in arrays.values()])
    pattern = [tuple([labels.setdefault(extent, len(labels)) for extent in x]) for x in shapes]
    key = token, accumulator, default_out, float_type, role, tuple(args), tuple(kinds), *pattern
    if kept := _traces.get(key):
        return _resized(kept[0], dict(zip(kept[1], labels, strict=True)), arrays, run)
    found = run()
    if found.tape().is_elementwise and not any(result.halved for result in found.graph.results):
        found = replace(found, suits_any_size=True)
        _traces.keep(key, (found, tuple(labels)))
    return found


def _resized(
    old: Trace, extents: Mapping[int, int], arrays: Mapping[int, Tensor], run: Callable[[], Trace]
) -> Trace:
    def resize(shape: Shape) -> Shape:
        return tuple([extents[extent] for extent in shape])

    def route(views: Route) -> Route:
        return tuple([View(kind, resize(shape)) for kind, shape in views])

    reads = [Read(arrays[x.tensor.slot], route(x.route)) for x in old.reads]
    results = [Output(resize(x.shape), x.dtype, route(x.route), x.converted, x.is_typed) for x in old.results]
    return Trace(old.graph, tuple(reads), tuple(results), old.single, lambda: run().tape(), True)
