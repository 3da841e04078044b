"""GEMMs with a scaled or a gathered operand. Gradients reach all but the parts of a scaled one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from falchion.arrays.encoded import bare
from falchion.core.errors import ArgumentTypeError
from falchion.fusion import functions as fl
from falchion.ops.arguments import checked_args
from falchion.ops.composite import PARTS, scaling_of, split_operands
from falchion.ops.gathered import GatheredRows, with_rows
from falchion.torch.checks import check_device
from falchion.torch.fused import FUSED
from falchion.torch.gradients import check_first_order
from falchion.torch.quantisation_ops import dequantized
from falchion.torch.recording import call_fused
from falchion.torch.registry import REFUSE, autocast, define
from falchion.torch.sorting import sort_by_key
from falchion.torch.stored_calls import SCHEMA, call_text, run_fused, site_of

_FROZEN = "the parts of a scaled operand, and an fp8 operand, have no gradient; expected requires_grad=False"


def _autocast(x: Any) -> Any:
    if isinstance(x, GatheredRows):
        was_list = isinstance(x.rows, np.ndarray) and isinstance(x.x, Tensor)
        rows = torch.as_tensor(x.rows, device=x.x.device) if was_list else x.rows
        return GatheredRows(_autocast(x.x), rows, x.is_transposed)
    return autocast(x)[0] if isinstance(x, Tensor) else x


def call_composite(
    operation: str,
    given: Sequence[Any],
    bias: Tensor | None,
    activation: str | None,
    epilogue: Any,
    args: Mapping[str, Any] | None,
) -> Any:
    """`given` are the operands and any offsets. One operand or both are `Composite`."""
    args, function = checked_args(epilogue, args), fl.identity if epilogue is None else epilogue
    operands = [_autocast(x) for x in given]
    parts = split_operands(operands, {})
    arrays = [bare(x) for x in (*operands, *parts.values())]
    for name, x in zip(("a", "b", "offsets")[: len(operands)] + tuple(parts), arrays, strict=True):
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}; expected a torch tensor")
        if name != "offsets":
            check_device(arrays[0], x, ("a", name))
    tensors = [x for x in (*arrays, bias, *args.values()) if isinstance(x, Tensor)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return call_fused(operation, operands, function, {**args, **parts}, {}, (), bias, activation)

    is_gemm_alone = epilogue is None and activation is None
    keywords = {} if is_gemm_alone or arrays[0].itemsize > 2 else {"out_dtype": "f32"}
    product = call_fused(
        operation, operands, fl.identity, parts, keywords, (), bias, operator=COMPOSITE_PRODUCT
    )
    if is_gemm_alone:
        return product
    # The rest is the epilogue of a GEMM with K = 0, whose gradient is derived.
    floats = [x.dtype for x in arrays[:2] if x.itemsize > 1]
    dtype, (a, b) = floats[0] if floats else torch.bfloat16, [x.shape for x in given[:2]]
    shapes = (*a[:-1], 0), (*b[:-2], 0, b[-1]) if len(b) > 1 else (0,)
    empty = [product.new_empty(shape, dtype=dtype) for shape in shapes]
    # If groups split K, they are now all empty.
    offsets = [ends * 0 if len(b) == 2 else ends for ends in operands[2:]]
    return call_fused(operation, [*empty, *offsets], function, args, {}, (), product, activation)


class _Product(torch.autograd.Function):
    """The tensors are the operands, any offsets, any bias, and the composite operands' parts."""

    @staticmethod
    def forward(ctx: Any, call: str, *tensors: Tensor) -> Any:
        ctx.call, ctx.forms = call, [(x.shape, x.dtype) for x in tensors]
        # An operand that has a gradient is needed only for the other's.
        needed = [
            not x.requires_grad or (at < 2 and tensors[1 - at].requires_grad) for at, x in enumerate(tensors)
        ]
        ctx.save_for_backward(*[x if on else x.new_empty(0) for x, on in zip(tensors, needed, strict=True)])
        with torch._C._AutoDispatchBelowAutograd():
            return FUSED(list(tensors), [], [], [], [], call)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        check_first_order("linear or matmul with a scaled or a gathered operand")
        invocation = site_of(ctx.call).describe(*ctx.saved_tensors, (), 0, 0)
        given, count = invocation.by_name(), len(invocation.operands)
        names = [*("a", "b", "offsets")[:count], *given["args"]]

        a, b = with_rows((given["a"], given["b"]), given["args"])

        def run(name: str, *operands: Any) -> Any:
            return _gemm(name, *operands, *invocation.operands[2:])

        def gradient(name: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
            if is_refused:
                return REFUSE(dy, shape, _FROZEN)
            if name not in ("a", "b"):
                return dy.sum_to_size(shape).to(dtype)
            side, own, other = (0, a, b) if name == "a" else (1, b, a)
            if parts := scaling_of(given["args"], "ba"[side]):
                other = dequantized(other, parts, dtype)
            if not isinstance(own, GatheredRows):
                return invocation.operator().gradient(run, side, dy.to(dtype), other, shape)
            dense = invocation.operator().gradient(run, side, dy.to(dtype), other, own.shape_from(shape))
            return _sums_by_row(dense.mT if own.is_transposed else dense, own.rows, shape[0])

        wanted = list(zip(names, ctx.forms, ctx.needs_input_grad[1:], strict=True))
        is_refused = any(on and (name in PARTS or form[1].itemsize == 1) for name, form, on in wanted)
        return None, *[gradient(name, *form) if is_wanted else None for name, form, is_wanted in wanted]


def _gemm(operation: str, *given: Any) -> Any:
    operands = list(given)
    parts = split_operands(operands, {})
    return FUSED([*operands, *parts.values()], [], [], [], [], call_text(operation, tuple(parts), {}))[0]


def _sums_by_row(values: Tensor, rows: Tensor, count: int) -> Any:
    """The gradient of a gather. Sorting in place of atomics gives the same bits on every run."""
    if not count:
        return values[:0]
    order, _, _, ends = sort_by_key(rows[:, None], rows[:, None], count)
    ones = values.new_ones(1, 1).expand(1, order.shape[0])
    return _gemm("grouped_matmul", ones, GatheredRows(values, order), ends).squeeze(1)


COMPOSITE_PRODUCT = define(
    f"composite_product{SCHEMA}",
    run_fused,
    lambda tensors, *others: [_Product.apply(others[-1], *tensors)],  # type: ignore[no-untyped-call]
    autocasts=False,
)
