"""The operations: each checks its arguments, describes a Problem and dispatches it."""

from falchion.ops.allocator import set_allocator
from falchion.ops.conv import conv2d, conv2d_dgrad, conv2d_wgrad
from falchion.ops.dispatch import reload
from falchion.ops.gemm import matmul
from falchion.ops.grouped import grouped_matmul
from falchion.ops.inspection import Explanation, explain, stream_of
from falchion.ops.tuning import tune, tuning

__all__ = [
    "Explanation",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "explain",
    "grouped_matmul",
    "matmul",
    "reload",
    "set_allocator",
    "stream_of",
    "tune",
    "tuning",
]
