"""Buffers and launches for kernels/reduce.cuh, which completes an epilogue's reductions."""

import math

from falchion.codegen.params import Member, Pointer, divisor, int32, int64
from falchion.codegen.program import Launch, helper_launch
from falchion.codegen.staging import CHUNK_ROWS
from falchion.core.dtypes import F32, F64, DType
from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor, Workspace, ceil_div
from falchion.fusion.operations import REDUCERS
from falchion.lowering.gemm import Gemm

THREADS = 1024
# A thread's terms, beyond which a sum over rows is worth a further launch to spread it over more SMs.
_MOST_TERMS = 24
_SPREAD_CTAS = 256


class _Pairs(Tensor):
    """Partial results of two elements each. The strides reach the first, and the span covers both."""

    @property
    def span(self) -> tuple[int, int]:
        low, high = super().span
        return low, high + self.dtype.size * (high > low)


def reduction(
    gemm: Gemm, index: int, chunk_columns: int, workspace: Workspace
) -> tuple[Tensor, list[Launch]]:
    """Where the epilogue stores each chunk's part of a result, and the launches that combine the parts."""
    result, out = gemm.epilogue.graph.results[index], gemm.epilogue.outputs[index]
    assert result.reduction
    batch, n = gemm.batch, gemm.n
    if fold := gemm.epilogue.graph.fold:
        batch, n = (*batch[:-1], fold.runs), fold.width
    chunks = (*batch, ceil_div(gemm.m, CHUNK_ROWS), ceil_div(n, chunk_columns))
    axes = range(-len(chunks), 0)
    reduced, kept = [a for a in axes if a in result.axes], [a for a in axes if a not in result.axes]
    dtype = gemm.epilogue.graph.nodes[result.node].dtype
    shape = [chunks[a] for a in reduced] + [out.shape[a] for a in kept]
    state = REDUCERS[result.reduction].state
    terms = workspace.allocate(dtype, [*shape, 2] if state > 1 else shape)
    count = math.prod(chunks[axis] for axis in reduced)
    stored = terms.permuted([(reduced + kept).index(axis) for axis in axes])
    launches, keeps_rows = [], -2 not in result.axes
    if result.reduction == "sum" and not keeps_rows and (ways := _ways(out.elements, count)) > 1:
        sums = workspace.allocate(_sum_type(dtype, out), [ways * out.elements])
        launches.append(reduce_launch("sum", terms, ceil_div(count, ways), sums))
        terms, count = sums, ways
    launches.append(reduce_launch(result.reduction, terms, count, out, keeps_rows=keeps_rows))
    return _Pairs(**vars(stored)) if state > 1 else stored, launches


def _ways(results: int, terms: int) -> int:
    """How many partial sums a first launch leaves for each result. 1 means that there is no such launch."""
    width = _block_width(results, terms, 32)
    is_long = terms > _MOST_TERMS * THREADS // width and 4 * ceil_div(results, width) <= _SPREAD_CTAS
    return min(_SPREAD_CTAS * 32 // results, terms // _MOST_TERMS) if is_long else 1


def _sum_type(terms: DType, out: Tensor) -> DType:
    return F64 if terms is F32 and out.dtype is F64 else terms


def reduce_launch(
    reducer: str, terms: Tensor, count: int, out: Tensor, narrowest: int = 32, keeps_rows: bool = False
) -> Launch:
    """`terms` is dense, and has up to `count` values for each element of `out`."""
    if out.elements > MAX_EXTENT:
        raise ArgumentError(f"a reduction has {out.elements} results; expected at most {MAX_EXTENT}")
    # The width decides the order of the terms, which for a row's own result must not depend on M.
    width = _block_width(MAX_EXTENT if keeps_rows else out.elements, count, narrowest)
    dtype, state = _sum_type(terms.dtype, out) if reducer == "sum" else terms.dtype, REDUCERS[reducer].state
    members: dict[str, Member] = {
        "partials": Pointer(terms),
        "out": Pointer(out, writable=True),
        "strides": int64(out.strides),
        "size": int64(terms.elements // state),
        "extents": [divisor(extent) for extent in out.shape],
        "results": int32(out.elements),
        "width": int32(width),
    }
    stored = f", {terms.dtype}" if dtype is not terms.dtype else ""
    call = f"reduce<{REDUCERS[reducer].cpp}<{dtype}>, {out.dtype}, {THREADS}{stored}>"
    blocks = ceil_div(out.elements, width)
    return helper_launch("reduce.cuh", call, members, blocks, THREADS, THREADS * dtype.size * state)


def _block_width(results: int, terms: int, narrowest: int) -> int:
    """A warp's worth of results keeps loads coalesced; more if there are too few terms to share out."""
    width = THREADS
    while width > 1 and (width >= 2 * results or (width > narrowest and THREADS // width * 8 < terms)):
        width //= 2
    return width
