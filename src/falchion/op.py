"""The plans, under the module name that programs for the CUTLASS Python interface use."""

from falchion.plans.base import OperationBase
from falchion.plans.conv import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad
from falchion.plans.gemm import Gemm
from falchion.plans.grouped import GroupedGemm

__all__ = ["Conv2d", "Conv2dDgrad", "Conv2dFprop", "Conv2dWgrad", "Gemm", "GroupedGemm", "OperationBase"]
