"""The source and the launches of a GEMM's own kernels."""

from dataclasses import replace
from functools import lru_cache

from falchion.codegen.cpp import struct_source
from falchion.codegen.epilogue import FusionWriter, epilogue_members, tma_output_class
from falchion.codegen.gather import gathered_member
from falchion.codegen.kernel import Kernel
from falchion.codegen.names import kernel_name
from falchion.codegen.params import Member, ParameterBlock, Pointer, bound_members, divisor, int32, strided
from falchion.codegen.program import EntryPoint, Launch, Outline, render
from falchion.codegen.schedule import packed_schedule
from falchion.codegen.staging import CHUNK_ROWS
from falchion.codegen.transform import stored_type, transform_members, transform_source
from falchion.core.gathered import Gathered
from falchion.core.tensor import Tensor, Workspace, ceil_div
from falchion.lowering.gemm import Gemm
from falchion.lowering.traits import Access

# Split-K's reduction kernel, which stream-K has too.
_REDUCE = "falchion_finish"
# A user's older copy of a header lacks these names, and would store one group's results over the next's.
_CAN_SPLIT_N = "static_assert(group_tile_side && sizeof(&column_end));"


def gemm_launches(
    gemm: Gemm, kernel: Kernel, operands: list[Tensor], outputs: list[Tensor], workspace: Workspace
) -> list[Launch]:
    """`operands` are as the mainloop reads them, with aligned rows."""
    (schedule, schedule_member), accumulator = packed_schedule(gemm, kernel), kernel.accumulator
    partials = workspace.allocate(accumulator, (schedule.partial_buffers, *kernel.tile[:2]))
    members: dict[str, Member] = {}
    for side, x in enumerate(operands if gemm.k else ()):
        members["ab"[side]] = _operand_member(gemm, kernel, side, x)
    members |= {
        "m": int32(gemm.m),
        "n": int32(gemm.n),
        "schedule": schedule_member,
        "partials": Pointer(partials, writable=True),
        **epilogue_members(kernel, gemm.epilogue.inputs, outputs),
        **_optional_members(gemm, kernel),
    }
    if kernel.most_cluster_slices:
        members["cluster_slices"] = int32(schedule.cluster_slices)
    params = ParameterBlock(members)
    ragged_k = bool(kernel.transform and gemm.k % kernel.tile[2])
    outline = _outline(kernel, ragged_k, kernel.has_ragged_rows(*operands))
    source = render(outline, params.declaration)

    def launch(name: str, blocks: int, threads: int, shared_bytes: int, cluster: int = 1) -> Launch:
        return Launch(name, source, params, blocks, threads, shared_bytes, cluster, outline=outline)

    chunks, staging_bytes = schedule.split_chunks, kernel.staging.bytes
    if not gemm.k:
        warps = _warps_of_pass(kernel)
        return [launch(kernel_name(kernel), ceil_div(chunks, warps), 32 * warps, warps * staging_bytes)]
    name, threads = kernel_name(kernel), kernel.threads.total
    cluster = schedule.cluster_slices or kernel.cluster_size
    launches = [launch(name, schedule.blocks, threads, kernel.shared_bytes, cluster)]
    if chunks and not schedule.cluster_slices:
        sums_bytes = CHUNK_ROWS * kernel.unit_columns * accumulator.size
        launches.append(launch(_REDUCE, chunks, kernel.chunk_columns // 8 * 32, staging_bytes + sums_bytes))
    return launches


def _operand_member(gemm: Gemm, kernel: Kernel, side: int, tensor: Tensor) -> Member:
    if isinstance(tensor, Gathered):
        return gathered_member(tensor)
    if side and kernel.loads_halves:
        axis = -1 if kernel.b.mn_major else -2
        shape = list(tensor.shape)
        shape[axis] //= 2
        halves = [replace(tensor.sliced(axis, first, 1), shape=tuple(shape)) for first in (0, shape[axis])]
        return [kernel.loader_member(gemm, side, half) for half in halves]
    return kernel.loader_member(gemm, side, tensor)


def _optional_members(gemm: Gemm, kernel: Kernel) -> dict[str, Member]:
    members: dict[str, Member] = {}
    traits = kernel.traits
    if traits.is_depthwise or kernel.transform:
        members["k"] = int32(gemm.k)
    if kernel.transform and gemm.transform:
        members |= transform_members(gemm.transform)
    members |= {
        f"{name}_scales": strided(x.scales) for name, x in zip("ab", gemm.operands, strict=True) if x.scales
    }
    if gaps := traits.gaps(0) or traits.gaps(1):
        members["gaps"] = {"pitch": divisor(gaps.pitch or 0), "channels": int32(gaps.channels)}
    if fold := traits.epilogue.fold:
        members["fold"] = {
            "pitch": divisor(traits.epilogue.pitch),
            "runs": int32(fold.runs),
            "width": int32(fold.width),
        }
    return members | bound_members(gemm.bound)


def _warps_of_pass(kernel: Kernel) -> int:
    return min(8, kernel.target.shared_bytes // max(1, kernel.staging.bytes))


def _is_light(kernel: Kernel) -> bool:
    """Whether a pass fits 80 registers. Unbounded, ptxas leaves too few warps to hide DRAM's latency."""
    graph, wide = kernel.traits.epilogue, [x for x in kernel.arrays if x.access is not Access.READ_PER_ROW]
    is_staged = all(x.access in (Access.READ_STAGED, Access.WRITE_VECTORS) for x in wide)
    is_short = (
        len(graph.nodes) <= 24 and sum(node.is_function for node in graph.nodes) == 1 and not graph.fold
    )
    return is_staged and is_short and sum(x.dtype.size for x in wide) <= 4


@lru_cache(maxsize=1024)
def _outline(kernel: Kernel, ragged_k: bool, ragged_rows: bool) -> Outline:
    is_grouped = kernel.traits.grouped_axis
    header, scheduler = ("groups", "GroupScheduler") if is_grouped else ("tiles", "TileScheduler")
    parts: list[str | EntryPoint] = [
        "\n".join(f"#define FL_BOUND_{name}" for name in kernel.traits.bound),
        f'#include "epilogue/epilogue.cuh"\n#include "schedule/{header}.cuh"',
        _CAN_SPLIT_N * (kernel.traits.grouped_axis == "n"),
        FusionWriter(kernel).source(),
    ]
    unit = f", {kernel.unit_columns}, {kernel.epilogue_class}" * bool(kernel.traits.epilogue.fold)
    if kernel.traits.depth:
        includes, statements = kernel.mainloop(scheduler)
        includes = '#include "load/gathered_async.cuh"\n' * kernel.has_gather + includes
        includes = '#include "load/halves.cuh"\n' * kernel.loads_halves + includes
        if kernel.transform:
            includes += f"\n{transform_source(kernel.transform, kernel.tile[2])}"
        resident = kernel.threads.resident if kernel.is_persistent else 1
        parts += [includes, EntryPoint(kernel_name(kernel), "Config::threads", tuple(statements), resident)]
        finish = EntryPoint(
            _REDUCE, "finish_threads", (f"finish_cut_tiles<TileScheduler, Fusion{unit}>(p);",)
        )
        parts += ['#include "epilogue/finish.cuh"', finish] if kernel.has_split_tiles else []
    else:
        warps = _warps_of_pass(kernel)
        call = f"epilogue_alone<{scheduler}, Fusion, {warps}{unit}>(p);"
        entry = EntryPoint(kernel_name(kernel), f"32 * {warps}", (call,), 3 if _is_light(kernel) else 1)
        parts += ['#include "epilogue/alone.cuh"', entry]
    return Outline((config_struct(kernel, ragged_k, ragged_rows),), tuple(parts))


def config_struct(kernel: Kernel, ragged_k: bool = False, ragged_rows: bool = False) -> str:
    traits, (tile_m, tile_n, tile_k) = kernel.traits, kernel.tile
    types = {"A": kernel.a.dtype, "B": kernel.b.dtype, "Sum": kernel.accumulator}
    types["StoredA"] = stored_type(kernel.transform) if kernel.transform else kernel.a.dtype
    values: dict[str, int] = {
        "a_mn_major": kernel.a.mn_major and not kernel.a.is_transposed,
        "b_mn_major": kernel.b.mn_major and not kernel.b.is_transposed,
        "a_widest_box": kernel.widest_box(0),
        "b_widest_box": kernel.widest_box(1),
        "a_packing": kernel.a_packing,
        "batch_rank": traits.batch_rank,
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_k": tile_k,
        "stages": kernel.stages,
        "cluster_m": kernel.cluster[0],
        "cluster_n": kernel.cluster[1],
        "threads": kernel.threads.total,
        "shared_bytes": kernel.shared_bytes,
        "has_whole_tiles": kernel.has_whole_tiles,
        "has_cut_tiles": kernel.has_split_tiles,
        "chunk_columns": kernel.chunk_columns,
        "staging_bytes": kernel.staging.bytes,
        "load_buffers": kernel.buffers.loads,
        "store_buffers": kernel.buffers.stores,
        "tma_outputs": sum(bool(tma_output_class(kernel, array)) for array in kernel.arrays),
        "rolls_epilogue": kernel.rolls_epilogue,
        "row_gaps": bool(traits.gaps(0)),
        "column_gaps": bool(traits.gaps(1)),
        "groups_split_m": traits.grouped_axis == "m",
        "groups_split_n": traits.grouped_axis == "n",
        **({"groups_split_k": traits.grouped_axis == "k"} if kernel.has_gather else {}),
        **({"ragged_k": ragged_k} if kernel.transform else {}),
        **(_fold_constants(kernel) if traits.epilogue.fold else {}),
        **kernel.constants(ragged_rows),
    }
    return struct_source("Config", types, values)


def _fold_constants(kernel: Kernel) -> dict[str, int]:
    graph = kernel.traits.epilogue
    has_inner_halves = kernel.halves > 1 and not kernel.loads_halves
    return {
        "halves": kernel.halves,
        "half_distance": graph.pitch if has_inner_halves else kernel.tile[1] // 2,
        "run_chunks": graph.pitch // kernel.chunk_columns if graph.has_short_reduction else 1,
    }
