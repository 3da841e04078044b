"""Falchion's kernels as PyTorch operators and modules. Importing this imports torch."""

import torch as _torch

from falchion.fusion import dynamo as _dynamo

if not _dynamo.has_recent_torch():
    raise ImportError(
        f"falchion.torch needs PyTorch {'.'.join(map(str, _dynamo.OLDEST_TORCH))} or later, and this is "
        f"{_torch.__version__}; fl.matmul and the other plain calls do take this version's tensors"
    )

from falchion.torch import flops  # noqa: F401
from falchion.torch.backend import fusion_report
from falchion.torch.convolutions import conv1d, conv_transpose2d
from falchion.torch.cross_entropy import linear_cross_entropy
from falchion.torch.experts import moe
from falchion.torch.functional import conv2d, grouped_matmul, linear, matmul, mlp
from falchion.torch.gated import GatedMLP, gated_mlp
from falchion.torch.huggingface import transformers_experts
from falchion.torch.modules import MLP, Conv2d, Linear
from falchion.torch.quant_linear import QuantLinear, quantize_

if _torch.distributed.is_available():
    from falchion.torch import sharding  # noqa: F401

__all__ = [
    "MLP",
    "Conv2d",
    "GatedMLP",
    "Linear",
    "QuantLinear",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "fusion_report",
    "gated_mlp",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "mlp",
    "moe",
    "quantize_",
    "transformers_experts",
]
