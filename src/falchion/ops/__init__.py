"""The operations: each checks its arguments, describes a Problem and dispatches it."""

from falchion.ops.dispatch import reload
from falchion.ops.gemm import matmul
from falchion.ops.inspection import Explanation, explain, prepare, waiter

__all__ = ["Explanation", "explain", "matmul", "prepare", "reload", "waiter"]
