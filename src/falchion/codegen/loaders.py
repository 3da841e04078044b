"""The loader of each operand, from kernels/load/, and its parameters."""

import math
from collections.abc import Mapping
from dataclasses import replace

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.params import (
    GroupMap,
    Im2colMap,
    Member,
    Pointer,
    TensorMap,
    divisor,
    int32,
    int64,
    strided,
)
from falchion.core.convolution import Filters, Patches, Window
from falchion.core.dtypes import F32
from falchion.core.tensor import Tensor, round_up


def loader_header(blueprint: Blueprint) -> str:
    kind = "convolution" if any(blueprint.problem.views) else "matrix"
    kind = "groups" if blueprint.problem.groups_split("k") else kind
    return f"load/{kind}_{'tma' if blueprint.is_sm90 else 'async'}.cuh"


def loader_type(blueprint: Blueprint, side: int) -> str:
    way, view, name = "Tma" if blueprint.is_sm90 else "Async", blueprint.problem.views[side], "ab"[side]
    kind = "Patch" if isinstance(view, Patches) else "Filter" if view else "Matrix"
    kind = "Group" if blueprint.problem.groups_split("k") else kind
    source = f", decltype(Params::{name})" if view or blueprint.is_sm90 else ""
    return f"{way}{kind}Loader<Operand{name.upper()}{source}>"


def loader_member(blueprint: Blueprint, tensor: Tensor, side: int) -> Member:
    """`tensor` is as the mainloop reads it, with aligned rows."""
    view = blueprint.problem.views[side]
    if isinstance(view, Patches):
        return _patches(blueprint, tensor, view, side)
    members: dict[str, Member] = {}
    if blueprint.is_sm90:
        kind = GroupMap if blueprint.problem.groups_split("k") else TensorMap
        whole = kind(tensor, _box(blueprint, tensor, side), round_to_tf32=tensor.dtype is F32)
        members["map"] = whole
        if has_edge_map(blueprint, side):
            members["edge_map"] = replace(whole, box=(tensor.shape[-2] % whole.box[0], whole.box[1]))
        members["extent"] = int32((blueprint.problem.m, blueprint.problem.n)[side])
    else:
        members |= {**strided(tensor), "rows": int32(tensor.shape[-2]), "columns": int32(tensor.shape[-1])}
    if isinstance(view, Filters):
        _, down, across, _, channels = view.tensor.shape
        members["taps"] = [divisor(x) for x in (down, across, round_up(channels, blueprint.tile[2]))]
    return members


def has_edge_map(blueprint: Blueprint, side: int) -> bool:
    """Not for groups that split M, whose tiles start anywhere, nor in a list, whose table it would double."""
    problem = blueprint.problem
    is_plain = not (problem.views[side] or problem.forms or (problem.groups_split("m") and not side))
    return blueprint.is_sm90 and is_plain and not (blueprint.a, blueprint.b)[side].mn_major


def widest_box(blueprint: Blueprint, side: int) -> int:
    """In bytes. TMA fills a box from one tap, so a weight gradient's must divide a tap's columns."""
    view = blueprint.problem.views[side]
    if blueprint.is_sm90 and isinstance(view, Patches) and view.pitch:
        return math.gcd(128, view.pitch * (blueprint.a, blueprint.b)[side].dtype.size)
    return 128


def _box(blueprint: Blueprint, tensor: Tensor, side: int) -> tuple[int, int]:
    """One of SharedTile's boxes, less the rows that the cluster's other blocks fetch."""
    rows, columns, widest = blueprint.tile[side], blueprint.tile[2], widest_box(blueprint, side)
    columns //= 1 if side else blueprint.a_packing
    if (blueprint.a, blueprint.b)[side].mn_major:
        rows, columns = columns, rows
    return rows // blueprint.cluster[1 - side], math.gcd(widest // tensor.dtype.size, columns)


def _window(window: Window) -> Mapping[str, Member]:
    return {
        "lowest": int32(window.lowest),
        "stride": int32(window.stride),
        "dilation": int32(window.dilation),
        "first_tap": int32(window.first - window.lowest),
    }


def _patches(blueprint: Blueprint, image: Tensor, patches: Patches, side: int) -> Member:
    down, across = patches.windows
    pitch = 1 if patches.depthwise else patches.pitch or round_up(patches.channels, blueprint.tile[2])
    members: dict[str, Member] = {
        "positions": [divisor(extent) for extent in (image.shape[0], down.positions, across.positions)],
        "taps": [divisor(extent) for extent in (down.taps, across.taps, pitch)],
        "windows": [_window(down), _window(across)],
    }
    if not blueprint.is_sm90:
        return {
            "data": Pointer(image),
            "strides": int64(image.strides),
            "extents": int32(image.shape),
            **members,
        }
    # Im2col has no axis to spare for groups, so they lie side by side among the channels.
    groups, group_step = image.shape[3], image.strides[3] * (image.shape[3] > 1)
    flat = image.with_axes([*image.axes[:3], ((groups - 1) * group_step + patches.channels, 1)])
    tensor_map = Im2colMap(flat, _box(blueprint, image, side), image.dtype is F32, patches.windows)
    return {"map": tensor_map, "group_step": int32(group_step), **members}
