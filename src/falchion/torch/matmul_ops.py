"""The operators `matmul` and `grouped_matmul`. Their gradients are calls of themselves, to any order."""

from typing import Any

import torch
from torch import Tensor

from falchion.torch.checks import check_device
from falchion.torch.gradients import as_matrix, kept
from falchion.torch.invoke import invoke
from falchion.torch.registry import below_autograd, define


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Any:
        ctx.save_for_backward(*map(kept, (a, b), ctx.needs_input_grad[::-1]))
        ctx.shapes = a.shape, b.shape
        with below_autograd():
            return MATMUL(a, b)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (a, b), da, db = ctx.saved_tensors, None, None
        a_shape, b_shape = ctx.shapes
        dy = dy.unsqueeze(-1) if len(b_shape) == 1 else dy
        dy = dy.unsqueeze(-2) if len(a_shape) == 1 else dy
        if b is not None:
            da = _summed_matmul(dy, b.unsqueeze(0) if b.dim() == 1 else b.mT, a_shape)
        if a is not None:
            db = _summed_matmul(a.unsqueeze(1) if a.dim() == 1 else a.mT, dy, b_shape)
        return da, db


def _summed_matmul(a: Tensor, b: Tensor, shape: torch.Size) -> Any:
    """`a @ b`, summed over the axes along which an operand of this shape was broadcast."""
    if len(shape) <= 2:  # The batch joins K, so that it is summed before anything is rounded.
        return MATMUL(as_matrix(a.mT).mT, as_matrix(b)).view(shape)
    return MATMUL(a, b).sum_to_size(shape)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Any:
        ctx.save_for_backward(*map(kept, (a, b), ctx.needs_input_grad[1::-1]), offsets)
        with below_autograd():
            return GROUPED_MATMUL(a, b, offsets)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (a, b, offsets), da, db = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            da = GROUPED_MATMUL(dy, b.mT, offsets) if b.dim() == 3 else GROUPED_MATMUL(b, dy.mT, offsets).mT
        if ctx.needs_input_grad[1]:
            db = GROUPED_MATMUL(a.mT, dy, offsets)
        return da, db, None


def _matmul(a: Tensor, b: Tensor) -> Any:
    check_device(a, b, ("a", "b"))
    return invoke("matmul", a, b)


def _grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Any:
    check_device(a, b, ("a", "b"))
    check_device(a, offsets, ("a", "offsets"))
    return invoke("grouped_matmul", a, b, offsets)


MATMUL = define("matmul(Tensor a, Tensor b) -> Tensor", _matmul, _Matmul.apply)
GROUPED_MATMUL = define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets) -> Tensor", _grouped_matmul, _GroupedMatmul.apply
)
