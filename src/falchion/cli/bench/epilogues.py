"""The fused suite's epilogues, each as Falchion takes it and as PyTorch would be written."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import falchion as fl


@dataclass(frozen=True)
class Fusion:
    ours: Callable[..., Any]
    # Takes a, b and the arguments. It is the eager peer, what torch.compile is given, and in f64 the
    # reference. Each is a function of its own because torch.compile limits the variants of one function.
    eager: Callable[..., Any]
    cublaslt: Callable[..., Any] | None  # Likewise, with as much as cuBLASLt can fuse.
    # Shapes, by their axes; h is half of n. Results with one axis are f32 reductions.
    arguments: dict[str, str]
    results: tuple[str, ...]


def _bias_gelu(accum: Any, bias: Any) -> Any:
    return fl.gelu(accum + bias, approximate="tanh")


def _bias_gelu_eager(a: Tensor, b: Tensor, bias: Tensor) -> Any:
    return functional.gelu(a @ b + bias, approximate="tanh")


def _bias_gelu_cublaslt(a: Tensor, b: Tensor, bias: Tensor) -> Any:
    return torch._addmm_activation(bias, a, b, use_gelu=True)


def _bias_gelu_saved(accum: Any, bias: Any) -> Any:
    z = accum + bias
    return z, fl.gelu(z)


def _bias_gelu_saved_eager(a: Tensor, b: Tensor, bias: Tensor) -> Any:
    z = a @ b + bias
    return z, functional.gelu(z)


def _bias_gelu_saved_cublaslt(a: Tensor, b: Tensor, bias: Tensor) -> Any:
    z = torch.addmm(bias, a, b)
    return z, functional.gelu(z)


def _gelu_backward_dbias(accum: Any, z: Any) -> Any:
    cdf = 0.5 + 0.5 * fl.erf(z * math.sqrt(0.5))
    density = fl.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    d = accum * (cdf + z * density)
    return d, fl.sum(d, axis=0)


def _gelu_backward_dbias_eager(a: Tensor, b: Tensor, z: Tensor) -> Any:
    d = torch.ops.aten.gelu_backward(a @ b, z)
    return d, d.sum(0)


def _residual_sumsq(accum: Any, r: Any) -> Any:
    d = accum + r
    return d, fl.sum(d * d, axis=-1)


def _residual_sumsq_eager(a: Tensor, b: Tensor, r: Tensor) -> Any:
    d = a @ b + r
    return d, (d * d).sum(-1)


def _residual_sumsq_cublaslt(a: Tensor, b: Tensor, r: Tensor) -> Any:
    d = torch.addmm(r, a, b)
    return d, torch.linalg.vector_norm(d, dim=-1, dtype=torch.float32).square()


def _swiglu(accum: Any) -> Any:
    return fl.silu(accum[..., 0::2]) * accum[..., 1::2]


def _swiglu_eager(a: Tensor, b: Tensor) -> Any:
    z = a @ b
    return functional.silu(z[:, 0::2]) * z[:, 1::2]


EPILOGUES = {
    "bias_gelu": Fusion(_bias_gelu, _bias_gelu_eager, _bias_gelu_cublaslt, {"bias": "n"}, ("mn",)),
    "bias_gelu_saved": Fusion(
        _bias_gelu_saved, _bias_gelu_saved_eager, _bias_gelu_saved_cublaslt, {"bias": "n"}, ("mn", "mn")
    ),
    "gelu_backward_dbias": Fusion(
        _gelu_backward_dbias, _gelu_backward_dbias_eager, None, {"z": "mn"}, ("mn", "n")
    ),
    "residual_sumsq": Fusion(
        _residual_sumsq, _residual_sumsq_eager, _residual_sumsq_cublaslt, {"r": "mn"}, ("mn", "m")
    ),
    "swiglu": Fusion(_swiglu, _swiglu_eager, None, {}, ("mh",)),
}
