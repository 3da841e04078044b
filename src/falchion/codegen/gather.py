"""The parameters of `fl.gathered` operands, and the launches of kernels/gather.cuh."""

import math

from falchion.codegen.params import Member, Pointer, divisor, int32, int64
from falchion.codegen.program import Launch, helper_launch
from falchion.core.gathered import Gathered
from falchion.core.problem import accumulator_type
from falchion.core.tensor import Tensor, ceil_div
from falchion.lowering.axes import vector_length
from falchion.lowering.gemm import Gemm

THREADS = 256
# In a sum of rows, a lane has this many vectors of each of this many rows in flight.
RUNS, ROWS_AT_ONCE = 2, 2


def _index_member(x: Gathered) -> Member:
    """For kernels/row_index.cuh."""
    sizes = {"count": int32(x.index.elements), "extent": int32(x.extent)}
    return {"data": Pointer(x.index), "stride": int64(x.index.strides[0]), **sizes}


def gathered_member(x: Gathered) -> Member:
    """For `GatherLoader`. The index picks among the contiguous rows of `x`."""
    layout = {"row_stride": int64(x.strides[-2]), "columns": int32(x.shape[-1])}
    return {"data": Pointer(x.stored), **layout, "index": _index_member(x)}


def gather_launch(source: Gathered, destination: Tensor) -> Launch:
    """A copy of one matrix, with at least one element."""
    members: dict[str, Member] = {
        "from": Pointer(source.stored),
        "to": Pointer(destination, writable=True),
        "from_strides": int64(source.strides[-2:]),
        "to_strides": int64(destination.strides[-2:]),
        "elements": int64(source.elements),
        "columns": int32(source.shape[-1]),
        "index": _index_member(source),
    }
    call = f"gather<{source.dtype}, {destination.dtype}, {source.axis + 2}, {THREADS}>"
    return helper_launch("gather.cuh", call, members, ceil_div(source.elements, THREADS), THREADS)


def sum_rows_launch(gemm: Gemm) -> Launch:
    """For a GEMM that `sums_rows`."""
    weights, rows, (out,) = gemm.a.tensor, gemm.b.tensor.transposed(), gemm.epilogue.outputs
    assert gemm.groups and isinstance(rows, Gathered)
    run = math.gcd(vector_length(rows.stored), vector_length(out))
    parts = ceil_div(gemm.n // run, 32 * RUNS)
    items = gemm.batch[0] * parts
    members: dict[str, Member] = {
        "from": Pointer(rows.stored),
        "to": Pointer(out, writable=True),
        "weights": Pointer(weights),
        "offsets": Pointer(gemm.groups.offsets),
        "from_strides": int64(rows.strides[-2:]),
        "to_strides": int64((out.strides[0], out.strides[-1] * run)),
        "weights_stride": int64(weights.strides[-1]),
        "offsets_stride": int64(gemm.groups.offsets.strides[0]),
        "index": _index_member(rows),
        "runs": int32(gemm.n // run),
        "parts": divisor(parts),
        "items": int32(items),
    }
    accumulator = accumulator_type(rows.dtype, rows.dtype)
    call = f"sum_rows<{rows.dtype}, {accumulator}, {out.dtype}, {run}, {RUNS}, {ROWS_AT_ONCE}, {THREADS}>"
    return helper_launch("gather.cuh", call, members, ceil_div(32 * items, THREADS), THREADS)
