"""GEMMs with a scaled operand. Gradients reach the other operand, the bias and an epilogue's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from falchion.arrays.encoded import Encoded
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.ops.composite import PARTS, scaling_of, split_operands
from falchion.ops.scaled import Scaled
from falchion.torch.checks import check_device
from falchion.torch.fused import FUSED
from falchion.torch.gradients import check_first_order
from falchion.torch.quantisation_ops import dequantized
from falchion.torch.recording import call_fused
from falchion.torch.registry import REFUSE, autocast, define
from falchion.torch.stored_calls import SCHEMA, call_text, run_fused, site_of

_FROZEN = "the parts of a scaled operand, and an fp8 operand, have no gradient; expected requires_grad=False"


def _identity(accum: Any) -> Any:
    return accum


def call_scaled(
    operation: str,
    given: Sequence[Any],
    bias: Tensor | None,
    activation: str | None,
    epilogue: Any,
    args: Mapping[str, Any],
) -> Any:
    """`given` are the operands and any offsets. One operand or both are `Scaled`."""
    operands = [x if isinstance(x, Scaled) else autocast(x)[0] for x in given]
    parts = split_operands(operands, {})
    arrays: list[Any] = [x.array if isinstance(x, Encoded) else x for x in (*operands, *parts.values())]
    for name, x in zip(("a", "b", "offsets")[: len(operands)] + tuple(parts), arrays, strict=True):
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}; expected a torch tensor")
        if name != "offsets":
            check_device(arrays[0], x, ("a", name))
    tensors = [x for x in (*arrays, bias, *args.values()) if isinstance(x, Tensor)]
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        function = _identity if epilogue is None else epilogue
        return call_fused(operation, operands, function, {**args, **parts}, {}, (), bias, activation)

    is_last = epilogue is None and activation is None
    keywords = {} if is_last else {"out_dtype": "f32"}
    product = call_fused(operation, operands, _identity, parts, keywords, (), bias, operator=SCALED_PRODUCT)
    if is_last:
        return product
    # The rest is the epilogue of a GEMM with K = 0, whose gradient is derived.
    floats = [x.dtype for x in arrays[:2] if x.itemsize > 1]
    dtype, (a, b) = floats[0] if floats else torch.bfloat16, [x.shape for x in operands[:2]]
    shapes = (*a[:-1], 0), (*b[:-2], 0, b[-1]) if len(b) > 1 else (0,)
    empty = [product.new_empty(shape, dtype=dtype) for shape in shapes]
    function = _identity if epilogue is None else epilogue
    return call_fused(operation, [*empty, *operands[2:]], function, args, {}, (), product, activation)


class _Product(torch.autograd.Function):
    """The tensors are the operands, any offsets, any bias, and the scaled operands' parts."""

    @staticmethod
    def forward(ctx: Any, call: str, *tensors: Tensor) -> Any:
        ctx.call, ctx.forms = call, [(x.shape, x.dtype) for x in tensors]
        ctx.save_for_backward(
            *[x.new_empty(0) if x.requires_grad else x for x in tensors]
        )  # None needs those.
        with torch._C._AutoDispatchBelowAutograd():
            return FUSED(list(tensors), [], [], [], [], call)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        check_first_order("linear or matmul with a scaled operand")
        invocation = site_of(ctx.call).describe(*ctx.saved_tensors, (), 0, 0)
        given, count = invocation.by_name(), len(invocation.operands)
        names = [*("a", "b", "offsets")[:count], *given["args"]]

        def run(name: str, a: Tensor, b: Tensor) -> Any:
            return FUSED([a, b, *invocation.operands[2:]], [], [], [], [], call_text(name, (), {}))[0]

        def gradient(name: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
            if refusal:
                return REFUSE(dy, shape, refusal)
            if name not in ("a", "b"):
                return dy.sum_to_size(shape).to(dtype)
            other = "b" if name == "a" else "a"
            wide = dequantized(given[other], scaling_of(given["args"], other), dtype)
            return invocation.operator().gradient(run, "ab".index(name), dy.to(dtype), wide, shape)

        wanted = list(zip(names, ctx.forms, ctx.needs_input_grad[1:], strict=True))
        refusal = _FROZEN * any(on and (name in PARTS or form[1].itemsize == 1) for name, form, on in wanted)
        return None, *[gradient(name, *form) if is_wanted else None for name, form, is_wanted in wanted]


SCALED_PRODUCT = define(
    f"scaled_product{SCHEMA}",
    run_fused,
    lambda tensors, *others: [_Product.apply(others[-1], *tensors)],  # type: ignore[no-untyped-call]
    autocasts=False,
)


def check_scaled_linear(x: Any, weight: Any, bias: Tensor | None) -> None:
    if len(weight.shape) != 2 or tuple(x.shape[-1:]) != tuple(weight.shape[1:]):
        raise ArgumentError(
            f"x has shape {tuple(x.shape)} and weight has shape {tuple(weight.shape)}; "
            "expected (..., inputs) and (outputs, inputs)"
        )
    if bias is not None and tuple(bias.shape) != tuple(weight.shape[:1]):
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; expected {tuple(weight.shape[:1])}")
