"""The plans, under the module name that programs for the CUTLASS Python interface use."""

from falchion.plans.base import OperationBase
from falchion.plans.gemm import Gemm

__all__ = ["Gemm", "OperationBase"]
