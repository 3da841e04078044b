"""A GEMM copies an operand whose rows are unaligned. If two GEMMs read it, it is copied once, here."""

import functools
from typing import Any

import torch

from falchion import devices
from falchion.codegen.copies import repack
from falchion.codegen.program import Program
from falchion.core.dtypes import as_dtype
from falchion.core.tensor import VECTOR_BYTES, Tensor, Workspace
from falchion.devices.base import Prepared
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.torch.sites import device_of, is_fake, is_lazy


def realigned(matrix: torch.Tensor) -> torch.Tensor:
    row_stride, column_stride = matrix.stride()
    if is_fake(matrix) or column_stride != 1 or not row_stride * matrix.itemsize % VECTOR_BYTES:
        return matrix
    device: Any = devices.get_device(str(matrix.device) if matrix.is_cuda else device_of(matrix))
    if device.target is None or min(matrix.shape) <= 1 or is_lazy(matrix):
        return matrix
    copy, strides = _prepared(device, matrix.dtype, tuple(matrix.shape), row_stride)
    # The workspace holds nothing but the aligned copy.
    memory = matrix.new_empty(copy.workspace_bytes // matrix.itemsize)
    stream = torch.cuda.current_stream(matrix.device).cuda_stream if matrix.is_cuda else 0
    copy([matrix.data_ptr(), memory.data_ptr()], [], stream)
    return memory.as_strided(matrix.shape, strides)


@functools.lru_cache(maxsize=MAX_PREPARED_CALLS)
def _prepared(
    device: Any, torch_dtype: torch.dtype, shape: tuple[int, ...], row_stride: int
) -> tuple[Prepared, tuple[int, ...]]:
    dtype, workspace = as_dtype(torch_dtype, "a gradient"), Workspace()
    source = Tensor(0, dtype, shape, (row_stride, 1), slot_aligned=False)
    aligned, launch = repack(source, dtype, workspace)
    return device.load(Program((launch,), workspace.used, "", ())), aligned.strides
