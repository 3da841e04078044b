"""The launch of kernels/quantise.cuh."""

import math

from falchion.codegen.cpp import struct_source
from falchion.codegen.params import Member, ParameterBlock, divisor, int32, strided
from falchion.codegen.program import EntryPoint, Launch, Outline, Program, render
from falchion.core.quantisation import Quantisation
from falchion.core.tensor import VECTOR_BYTES, Tensor, ceil_div
from falchion.lowering.axes import vector_length, with_leading_axis

THREADS, WARP = 256, 32
SIDE = 8  # Of the square of elements that a thread holds.
NAME = "falchion_quantize"


def quantisation_program(problem: Quantisation) -> Program:
    if not problem.source.elements:
        return Program((), 0, "", ())
    named = {name: with_leading_axis(x) for name, x in problem._asdict().items() if isinstance(x, Tensor)}
    source, form, (height, width) = named["source"], problem.format, problem.block
    (*batch, m, n), row_blocks = source.shape, height == 1
    across = min(THREADS, 1 << (ceil_div(width, SIDE) - 1).bit_length())
    down = 1 if row_blocks else THREADS // across
    across = THREADS if row_blocks and across > WARP else across
    height = SIDE if row_blocks else height

    def has_vectors(x: Tensor, block: int) -> bool:
        length = min(SIDE, VECTOR_BYTES // x.dtype.size)
        return not (block % SIDE or x.shape[-1] % SIDE or vector_length(x) % length)

    load_axis = 1 if has_vectors(source, width) else 0 if has_vectors(source.transposed(), height) else -1
    counts = ceil_div(m, height), ceil_div(n, width)
    teams = math.prod((*batch, *counts))
    members: dict[str, Member] = {
        **{name: strided(x, writable=x is not source) for name, x in named.items()},
        "batch": [divisor(extent) for extent in batch],
        "inner": divisor(counts[bool(load_axis)]),
        "outer": divisor(counts[not load_axis]),
        "teams": int32(teams),
        "m": int32(m),
        "n": int32(n),
        "height": int32(height),
        "width": int32(width),
    }
    types = {"Source": source.dtype, "Value": form.stored, "Scale": problem.scales.dtype}
    constants = {
        "least": form.least,
        "most": form.most,
        "packing": form.packing,
        "batch_rank": len(batch),
        "threads": THREADS,
        "across": across,
        "down": down,
        "row_blocks": row_blocks,
        "fits": width <= SIDE * across and height <= SIDE * down,
        "load_axis": load_axis,
        "stores_runs": not (width % SIDE or n % SIDE),
    }
    entry = EntryPoint(NAME, "Config::threads", ("quantisation::run(p);",))
    outline = Outline((struct_source("Config", types, constants),), ('#include "quantise.cuh"', entry))
    params = ParameterBlock(members)
    text, blocks = render(outline, params.declaration), ceil_div(teams * across * down, THREADS)
    shared_bytes = 4 * 2 * SIDE * THREADS // WARP  # For each warp's ranges.
    return Program((Launch(NAME, text, params, blocks, THREADS, shared_bytes),), 0, text, ())
