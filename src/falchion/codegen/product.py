"""The source and the launches of the product's own kernels."""

from collections.abc import Sequence

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.epilogue import EpilogueWriter
from falchion.codegen.loaders import loader_header, loader_member, loader_type, widest_box
from falchion.codegen.params import Member, ParameterBlock, Pointer, bound_member, divisor, int32
from falchion.codegen.program import Launch
from falchion.codegen.schedule import Schedule, make_schedule
from falchion.codegen.transform import stored_type, transform_members, transform_source
from falchion.codegen.wgmma import wgmma_variant
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace, ceil_div

_SM90 = """\
#include "{header}"
#include "hw/wgmma.cuh"
{variant}
#include "mainloop/sm90.cuh"
{transform}
FL_KERNEL(falchion_sm90, Config::threads, 1) {{
  using Epilogue = WarpEpilogue<Fusion, sm90::strips, 64, Config::tile_n>;
  sm90::run<{scheduler}, {loaders}, Epilogue{transform_type}>(p);
}}
"""

_MULTISTAGE = """\
#include "{header}"
#include "mainloop/{family}.cuh"
{transform}
FL_KERNEL(falchion_{family}, Config::threads, 1) {{
  using Math = multistage::{math}<Config::A, Config::B{transform_type}>;
  using Epilogue = WarpEpilogue<Fusion, multistage::strips, 16, multistage::warp_columns>;
  multistage::run<Math, {scheduler}, {loaders}, Epilogue>(p);
}}
"""

_DEPTHWISE = """\
#include "mainloop/depthwise.cuh"

FL_KERNEL(falchion_simt, Config::threads, 1) {{
  using Epilogue = WarpEpilogue<Fusion, multistage::strips, 16, multistage::warp_columns>;
  depthwise::run<{over_pixels}, TileScheduler, Epilogue>(p);
}}
"""

_FINISH = """\
#include "epilogue/finish.cuh"

FL_KERNEL(falchion_finish, finish_threads, 1) { finish_cut_tiles<TileScheduler, Fusion>(p); }
"""

_ALONE = """\
#include "epilogue/alone.cuh"

FL_KERNEL(falchion_epilogue, 32 * {warps}, 1) {{ epilogue_alone<{scheduler}, Fusion, {warps}>(p); }}
"""


def product_launches(
    blueprint: Blueprint, a: Tensor, b: Tensor, outputs: Sequence[Tensor], workspace: Workspace
) -> list[Launch]:
    """`a` and `b` are as the mainloop reads them, with aligned rows."""
    problem, schedule = blueprint.problem, make_schedule(blueprint)
    epilogue = EpilogueWriter(blueprint, outputs)
    partials = workspace.allocate(problem.accumulator, (schedule.partial_buffers, *blueprint.tile[:2]))
    params = ParameterBlock(_members(blueprint, a, b, schedule, partials, epilogue))
    declarations = [
        '#include "types.cuh"',
        _config_struct(blueprint, epilogue.tma_outputs),
        params.declaration,
        "\n".join(f"#define FL_BOUND_{bound.name}" for bound in problem.bound),
        f'#include "epilogue/epilogue.cuh"\n#include "{schedule.header}"',
        epilogue.source(),
    ]

    if not problem.k:
        warps = min(8, blueprint.target.shared_bytes // max(1, blueprint.staging.bytes))
        source = _paragraphs(*declarations, _ALONE.format(warps=warps, scheduler=schedule.scheduler))
        blocks, shared_bytes = ceil_div(schedule.cut_chunks, warps), warps * blueprint.staging.bytes
        return [Launch("falchion_epilogue", source, params, blocks, 32 * warps, shared_bytes)]
    finish = _FINISH if blueprint.has_cut_tiles else ""
    source = _paragraphs(*declarations, _mainloop(blueprint, schedule), finish)
    name, threads = f"falchion_{blueprint.family}", blueprint.threads.total
    launches = [
        Launch(name, source, params, schedule.blocks, threads, blueprint.shared_bytes, blueprint.cluster_size)
    ]
    if schedule.cut_chunks:
        threads = blueprint.chunk_columns // 8 * 32
        shared_bytes = blueprint.staging.bytes + threads * 4 * problem.accumulator.size
        launches.append(Launch("falchion_finish", source, params, schedule.cut_chunks, threads, shared_bytes))
    return launches


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _members(
    blueprint: Blueprint, a: Tensor, b: Tensor, schedule: Schedule, partials: Tensor, epilogue: EpilogueWriter
) -> dict[str, Member]:
    problem = blueprint.problem
    members: dict[str, Member] = {}
    if problem.k:
        members |= {"a": loader_member(blueprint, a, 0), "b": loader_member(blueprint, b, 1)}
    members |= {
        "m": int32(problem.m),
        "n": int32(problem.n),
        "schedule": schedule.members(),
        "partials": Pointer(partials, writable=True),
        **epilogue.members,
    }
    if problem.is_depthwise or blueprint.transform:
        members["k"] = int32(problem.k)
    if blueprint.transform:
        members |= transform_members(blueprint.transform)
    if gaps := problem.gaps(0) or problem.gaps(1):
        members["gaps"] = {"pitch": divisor(gaps.pitch or 0), "channels": int32(gaps.channels)}
    if problem.bound:
        members["bound"] = {bound.name: bound_member(bound) for bound in problem.bound}
    return members


def _mainloop(blueprint: Blueprint, schedule: Schedule) -> str:
    if blueprint.problem.is_depthwise:
        return _DEPTHWISE.format(over_pixels=str(bool(blueprint.problem.patches[0].pitch)).lower())
    parts = {
        "header": loader_header(blueprint),
        "scheduler": schedule.scheduler,
        "loaders": f"{loader_type(blueprint, 0)}, {loader_type(blueprint, 1)}",
        "transform": "",
        "transform_type": "",
    }
    math = "TensorCoreMath" if blueprint.family == "sm80" else "ScalarMath"
    if blueprint.transform:
        struct, math = transform_source(blueprint.transform, blueprint.tile[2]), "TransformingMath"
        parts["transform"] = f'#include "mainloop/transform.cuh"\n\n{struct}\n'
        parts["transform_type"] = ", Transform"
    if blueprint.is_sm90:
        return _SM90.format(**parts, variant=wgmma_variant(blueprint))
    return _MULTISTAGE.format(**parts, family=blueprint.family, math=math)


def _config_struct(blueprint: Blueprint, tma_outputs: int) -> str:
    problem, threads = blueprint.problem, blueprint.threads
    tile_m, tile_n, tile_k = blueprint.tile
    types = {"A": blueprint.a.dtype, "B": blueprint.b.dtype, "Sum": problem.accumulator}
    types["StoredA"] = stored_type(blueprint.transform) if blueprint.transform else blueprint.a.dtype
    values: dict[str, int] = {
        "a_mn_major": blueprint.a.mn_major,
        "b_mn_major": blueprint.b.mn_major,
        "a_widest_box": widest_box(blueprint, 0),
        "b_widest_box": widest_box(blueprint, 1),
        "a_packing": blueprint.a_packing,
        "batch_rank": len(problem.batch),
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_k": tile_k,
        "stages": blueprint.stages,
        "cluster_m": blueprint.cluster[0],
        "cluster_n": blueprint.cluster[1],
        "threads": threads.total,
        "shared_bytes": blueprint.shared_bytes,
        "has_whole_tiles": blueprint.has_whole_tiles,
        "has_cut_tiles": blueprint.has_cut_tiles,
        "chunk_columns": blueprint.chunk_columns,
        "staging_bytes": blueprint.staging.bytes,
        "load_buffers": blueprint.buffers.loads,
        "store_buffers": blueprint.buffers.stores,
        "tma_outputs": tma_outputs,
        "rolls_epilogue": blueprint.rolls_epilogue,
        "row_gaps": bool(problem.gaps(0)),
        "column_gaps": bool(problem.gaps(1)),
        "groups_split_m": problem.groups_split("m"),
    }
    if blueprint.transform:
        values["ragged_k"] = problem.k % tile_k > 0
    if problem.groups:  # What a step's start along K must be a multiple of.
        values["k_alignment"] = 1 if blueprint.is_sm90 else VECTOR_BYTES // blueprint.a.dtype.size
    if blueprint.is_sm90:
        values |= {
            "pingpong": blueprint.pingpong,
            "promotes": blueprint.promotes,
            "consumers": threads.multiplying_warps // 4,
            "consumer_registers": threads.registers,
        }
    else:
        values |= {
            "warps_m": tile_m // threads.warp_rows,
            "warps_n": tile_n // threads.warp_columns,
            "triple_tf32": problem.precision == "3xtf32",
            "ragged_rows": bool(problem.forms)
            or problem.groups_split("k")
            or bool(blueprint.a.stored.shape[-1] * types["StoredA"].size % VECTOR_BYTES)
            or bool(blueprint.b.stored.shape[-1] * types["B"].size % VECTOR_BYTES),
        }
    lines = [f"using {name} = {dtype};" for name, dtype in types.items()]
    lines += [f"static constexpr {type(v).__name__} {name} = {str(v).lower()};" for name, v in values.items()]
    return "\n".join(["struct Config {", *(f"  {line}" for line in lines), "};"])
