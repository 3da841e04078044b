"""What Falchion's and PyTorch's kernels are expected to take on Hopper, where both have been measured."""

from falchion.core.convolution import Convolution
from falchion.core.dtypes import F32, F64
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.ops.request import Request
from falchion.tuner.verdicts import Verdict


def is_known(target: Target) -> bool:
    return target.has_wgmma


def verdict(request: Request, target: Target) -> Verdict:
    """PyTorch's time is the GEMM's alone."""
    choice, problem = request.generate()[0], request.problem
    assert choice and isinstance(problem, Problem)
    ours, operation = 1e6 * choice.seconds, problem.operation
    dtype = operation.operands[0].dtype
    speedup = 1.0
    if isinstance(operation, Convolution) and operation.groups > 1:
        speedup = 0.35
    elif isinstance(operation, Convolution) and operation.kind == "wgrad" and problem.precision:
        speedup = 0.6
    elif dtype in (F32, F64) and not problem.precision:
        speedup = 0.92
    return Verdict(ours, ours * speedup)
