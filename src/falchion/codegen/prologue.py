"""The source and the launch of kernels/prologue.cuh: a prologue as a kernel of its own."""

import math
from functools import lru_cache

from falchion.codegen.gemm import config_struct
from falchion.codegen.kernel import Kernel
from falchion.codegen.params import (
    Member,
    ParameterBlock,
    bound_member,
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
from falchion.fusion import cpp_expression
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
    }
    if gemm.bound:
        members["bound"] = {bound.name: bound_member(bound) for bound in gemm.bound}
    params = ParameterBlock(members)
    outline = _outline(kernel, result.dtype, run, tuple([_input_class(x, run) for x in inputs]))
    blocks = ceil_div(threads, THREADS)
    return Launch(NAME, render(outline, params.declaration), params, blocks, THREADS, outline=outline)


def _input_class(x: Tensor, run: int) -> str:
    block = blocks_of(x)[-1]
    repeat = math.gcd(block, run) if x.strides[-1] and block < x.shape[-1] else run
    length = min(run // repeat, VECTOR_BYTES // x.dtype.size)
    is_vector = repeat == block and vector_length(stored(x)) % length == 0
    return f"RunInput<{x.dtype}, {run}, {repeat}, {str(is_vector).lower()}>"


@lru_cache(maxsize=256)
def _outline(kernel: Kernel, dtype: DType, run: int, classes: tuple[str, ...]) -> Outline:
    graph = kernel.traits.epilogue
    nodes, last, lines = graph.nodes, graph.results[0].node, []
    for position, node in enumerate(nodes):
        if node.op == "input":
            value = f"in{node.detail}[i]"
        elif node.op == "scalar":
            value = f"p.{node.scalar_name}"
        elif node.op == "index":
            coordinates = {-1: "at.column + i", -2: "at.row"}
            value = coordinates.get(node.detail, f"at.batch[Config::batch_rank - {-2 - node.detail}]")
        else:
            value = cpp_expression(nodes, node)
        lines.append(f"    [[maybe_unused]] const Wide<{node.dtype}> v{position} = {value};")
    if nodes[last].op == "cast" and nodes[last].dtype is dtype and dtype.is_float:
        last = nodes[last].args[0]  # The store rounds to that type anyway.
    struct = [
        "struct Pass {",
        *(f"  {kind} in{i};" for i, kind in enumerate(classes)),
        "  FL_DEVICE void read(const Params& p, const Position& at) {",
        *(f"    in{i}.read(p.in{i}, at);" for i in range(len(classes))),
        "  }",
        f"  FL_DEVICE Wide<{nodes[last].dtype}> apply(const Params& p, const Position& at, int i) const {{",
        *lines,
        f"    return v{last};",
        "  }",
        "};",
    ]
    call = f"prologue_pass<Pass, {dtype}, {run}, {THREADS}, {ROWS_PER_THREAD}>(p);"
    parts = '#include "prologue.cuh"', "\n".join(struct), EntryPoint(NAME, str(THREADS), (call,))
    return Outline((config_struct(kernel),), parts)
