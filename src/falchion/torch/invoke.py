"""The one place where the operators call Falchion: on real tensors to compute, on fake ones to describe."""

import os
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from falchion.ops.definitions import DEFINITIONS
from falchion.torch.fake import fake_results


def invoke(operation: str, *operands: Any, like_cudnn: bool = False, **keywords: Any) -> Any:
    """`fl.<operation>(*operands, **keywords)`, with recipes for functions and offsets as a third operand.

    TF32 follows PyTorch's setting for matmuls, or with `like_cudnn` its setting for convolutions.
    """
    first = operands[0]
    if is_fake(first):
        return fake_results(operation, operands, keywords)
    if "device" not in keywords:
        keywords["device"] = device_of(first)
    if first.dtype is torch.float32 and first.is_cuda and "precision" not in keywords:
        keywords["precision"] = "tf32" if allows_tf32(like_cudnn) else None
    function, names = DEFINITIONS[operation][:2]
    return function(**dict(zip(names, operands, strict=True)), **keywords)


def allows_tf32(like_cudnn: bool) -> bool:
    settings: Any = torch.backends.cudnn if like_cudnn else torch.backends.cuda.matmul
    try:
        return bool((settings.conv if like_cudnn else settings).fp32_precision == "tf32")
    except AttributeError:  # PyTorch 2.8 has only this flag, which later ones may refuse to read.
        return bool(settings.allow_tf32)


def is_fake(x: torch.Tensor) -> bool:
    return type(x) is FakeTensor or x.is_meta


def device_of(x: torch.Tensor) -> str:
    if x.is_cuda:
        return "cuda"
    named = os.environ.get("FALCHION_DEVICE", "")
    return named if named.startswith("emulator") else "cpu"
