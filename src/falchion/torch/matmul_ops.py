"""The operators `matmul` and `grouped_matmul`. Their gradients are calls of themselves, to any order."""

from typing import Any

import torch
from torch import Tensor

from falchion.ops import gemm, grouped
from falchion.ops.operator import Operator
from falchion.torch.checks import check_device
from falchion.torch.fake import Invocation
from falchion.torch.gradients import kept
from falchion.torch.registry import Shortcut
from falchion.torch.sites import CallSite


def _define(operator: Operator) -> Shortcut:
    @CallSite
    def site(*operands: Tensor) -> Invocation:
        for name, x in zip(operator.operands[1:], operands[1:], strict=True):
            check_device(operands[0], x, ("a", name))
        return Invocation(operator.name, *operands)

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, a: Tensor, b: Tensor, *offsets: Tensor) -> Any:
            ctx.save_for_backward(*map(kept, (b, a), ctx.needs_input_grad), *offsets)
            ctx.shapes = a.shape, b.shape
            return _SHORTCUTS[operator.name].below_autograd(a, b, *offsets)

        @staticmethod
        def backward(ctx: Any, dy: Any) -> Any:
            b, a, *offsets = ctx.saved_tensors

            def run(name: str, *operands: Tensor) -> Any:
                return _SHORTCUTS[name](*operands, *offsets)

            gradients = [
                None if other is None else operator.gradient(run, side, dy, other, ctx.shapes[side])
                for side, other in enumerate((b, a))
            ]
            return *gradients, *[None for _ in offsets]

    schema = f"{operator.name}({', '.join(f'Tensor {name}' for name in operator.operands)}) -> Tensor"
    return Shortcut(schema, lambda *operands: site(operands)[0], Differentiable)


_SHORTCUTS = {operator.name: _define(operator) for operator in (gemm.MATMUL, grouped.GROUPED_MATMUL)}
MATMUL, GROUPED_MATMUL = _SHORTCUTS.values()
