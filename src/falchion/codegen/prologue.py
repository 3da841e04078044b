"""The source and the launch of kernels/prologue.cuh: a prologue as a kernel of its own."""

import math
from functools import lru_cache

from falchion.codegen.cpp import before_rounding, block, literal, statement
from falchion.codegen.gemm import config_struct
from falchion.codegen.kernel import Kernel
from falchion.codegen.params import (
    Member,
    ParameterBlock,
    bound_members,
    divisor,
    int32,
    scalar_members,
    strided,
)
from falchion.codegen.program import EntryPoint, Launch, Outline, render
from falchion.core.blocked import any_blocked, blocks_of, stored
from falchion.core.dtypes import DType
from falchion.core.graph import table_member
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import VECTOR_BYTES, Tensor, ceil_div, dense_strides
from falchion.lowering.axes import vector_length
from falchion.lowering.gemm import Gemm

NAME = "falchion_prologue"
THREADS, ROWS_PER_THREAD = 128, 4


def prologue_launch(gemm: Gemm, kernel: Kernel) -> Launch | None:
    """For the pass of a prologue, whose result is dense. None leaves it to the epilogue's own kernel."""
    graph, inputs, (result,) = gemm.epilogue
    run = math.gcd(VECTOR_BYTES // result.dtype.size, gemm.n)
    extents = *result.shape[:-2], ceil_div(gemm.m, ROWS_PER_THREAD), gemm.n // run
    threads = math.prod(extents)
    pairs = zip(result.axes, dense_strides(result.shape), strict=True)
    is_dense = all(extent == 1 or stride == dense for (extent, stride), dense in pairs)
    # That kernel is slow only on blocks. A plan binds values for it, whose header the user may have edited.
    if not any_blocked(inputs) or any(not x.name.startswith(table_member("")) for x in gemm.bound):
        return None
    if gemm.groups or not is_dense or not 0 < threads <= MAX_EXTENT:
        return None
    members: dict[str, Member] = {
        "m": int32(gemm.m),
        "n": int32(gemm.n),
        "threads": int32(threads),
        "extents": [divisor(extent) for extent in extents],
        "result": strided(result, writable=True),
        **{f"in{i}": strided(x) for i, x in enumerate(inputs)},
        **scalar_members(graph),
        **bound_members(gemm.bound),
    }
    params = ParameterBlock(members)
    outline = _outline(kernel, result.dtype, run, tuple([_input_class(x, run) for x in inputs]))
    blocks = ceil_div(threads, THREADS)
    return Launch(NAME, render(outline, params.declaration), params, blocks, THREADS, outline=outline)


def _input_class(x: Tensor, run: int) -> str:
    size = blocks_of(x)[-1]
    repeat = math.gcd(size, run) if x.strides[-1] and size < x.shape[-1] else run
    length = min(run // repeat, VECTOR_BYTES // x.dtype.size)
    is_vector = repeat == size and vector_length(stored(x)) % length == 0
    return f"RunInput<{x.dtype}, {run}, {repeat}, {literal(is_vector)}>"


@lru_cache(maxsize=256)
def _outline(kernel: Kernel, dtype: DType, run: int, classes: tuple[str, ...]) -> Outline:
    graph = kernel.traits.epilogue
    nodes, lines = graph.nodes, []
    for position, node in enumerate(nodes):
        value = None
        if node.op == "input":
            value = f"in{node.detail}[i]"
        elif node.op == "index":
            coordinates = {-1: "at.column + i", -2: "at.row"}
            value = coordinates.get(node.detail, f"at.batch[Config::batch_rank - {-2 - node.detail}]")
        lines.append(statement(nodes, position, value))
    last = before_rounding(nodes, graph.results[0].node, dtype)
    reads = [f"in{i}.read(p.in{i}, at);" for i in range(len(classes))]
    apply = f"FL_DEVICE Wide<{nodes[last].dtype}> apply(const Params& p, const Position& at, int i) const"
    members = [
        *(f"{kind} in{i};" for i, kind in enumerate(classes)),
        *block("FL_DEVICE void read(const Params& p, const Position& at)", reads),
        *block(apply, [*lines, f"return v{last};"]),
    ]
    struct = block("struct Pass", members, "};")
    call = f"prologue_pass<Pass, {dtype}, {run}, {THREADS}, {ROWS_PER_THREAD}>(p);"
    parts = '#include "prologue.cuh"', "\n".join(struct), EntryPoint(NAME, str(THREADS), (call,))
    return Outline((config_struct(kernel),), parts)
