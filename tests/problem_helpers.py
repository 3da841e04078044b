"""GEMM problems with no arrays behind them, to lower for any GPU."""

from falchion import fusion
from falchion.core.dtypes import BF16
from falchion.core.problem import Matmul, accumulator_type
from falchion.core.tensor import Tensor, dense_strides

M, N, K = 4096, 3072, 2048


def dense(slot, dtype, shape):
    return Tensor(slot, dtype, shape, dense_strides(shape))


def problem(a=BF16, b=None, out=BF16, layout="rc", precision=None, epilogue=None, args=(), sizes=(M, N, K)):
    (m, n, k), b = sizes, b or a
    left = dense(0, a, (m, k)) if layout[0] == "r" else dense(0, a, (k, m)).transposed()
    right = dense(1, b, (k, n)) if layout[1] == "r" else dense(1, b, (n, k)).transposed()
    tensors = {name: dense(2 + i, BF16, shape) for i, (name, shape) in enumerate(args)}
    trace = fusion.trace(epilogue, accumulator_type(a, b), out, (m, n), (m, n), tensors)
    outputs = [dense(2 + len(args) + i, r.dtype, r.shape) for i, r in enumerate(trace.results)]
    return trace.problem(Matmul(left, right), outputs, precision)
