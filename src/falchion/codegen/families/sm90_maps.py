"""The tensor maps and other parameters of Hopper's TMA loaders."""

import math

from falchion.codegen.halo import block_members, halo_side
from falchion.codegen.kernel import Kernel
from falchion.codegen.operands import filter_members, patch_members
from falchion.codegen.params import GroupMap, Im2colMap, Member, TensorMap, int32
from falchion.core.dtypes import F32, DType
from falchion.core.tensor import Tensor
from falchion.lowering.gemm import Gemm


def tma_member(gemm: Gemm, kernel: Kernel, side: int, tensor: Tensor) -> Member:
    operand, box, rounds = gemm.operands[side], _box(kernel, side, tensor.dtype), tensor.dtype is F32
    if halo_side(kernel) is not None:
        return block_members(gemm, kernel, side, tensor, box[1])
    if patches := operand.patches:
        # Im2col has no axis to spare for groups, so they lie side by side among the channels.
        groups, group_step = tensor.shape[3], tensor.strides[3] * (tensor.shape[3] > 1)
        flat = tensor.with_axes([*tensor.axes[:3], ((groups - 1) * group_step + patches.channels, 1)])
        tensor_map, step = Im2colMap(flat, box, rounds, patches.windows), int32(group_step)
        return {"map": tensor_map, "group_step": step, **patch_members(patches, kernel.tile[2])}
    kind = GroupMap if kernel.traits.grouped_axis == "k" else TensorMap
    members: dict[str, Member] = {"map": kind(tensor, box, rounds)}
    if kernel.has_edge_map(side):
        members["edge_map"] = kind(tensor, (tensor.shape[-2] % box[0], box[1]), rounds)
    members["extent"] = int32(gemm.n // (1 + kernel.loads_halves) if side else gemm.m)
    return members | filter_members(operand, kernel.tile[2])


def _box(kernel: Kernel, side: int, dtype: DType) -> tuple[int, int]:
    """One of SharedTile's boxes, less the rows that the cluster's other CTAs fetch."""
    rows, columns = kernel.loaded_extent(side), kernel.tile[2] // (1 if side else kernel.a_packing)
    if kernel.operands[side].mn_major:
        rows, columns = columns, rows
    return rows // kernel.cluster[1 - side], math.gcd(kernel.widest_box(side) // dtype.size, columns)
