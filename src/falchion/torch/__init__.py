"""Falchion's kernels as PyTorch operators and modules. Importing this imports torch."""

import torch.distributed as _distributed

from falchion.torch.backend import fusion_report
from falchion.torch.functional import conv2d, grouped_matmul, linear, matmul, mlp
from falchion.torch.modules import MLP, Conv2d, Linear

if _distributed.is_available():
    from falchion.torch import sharding  # noqa: F401

__all__ = ["MLP", "Conv2d", "Linear", "conv2d", "fusion_report", "grouped_matmul", "linear", "matmul", "mlp"]
