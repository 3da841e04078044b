"""Connects a custom epilogue's derived gradient to autograd."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import _C, Tensor

from falchion.core.errors import ArgumentError
from falchion.fusion.gradient import ACCUM, dy_name
from falchion.ops.definitions import DEFINITIONS
from falchion.torch.fake import same_shape
from falchion.torch.fused_passes import FUSED_BACKWARD, FUSED_FORWARD, Request, plan_for
from falchion.torch.fused_plan import Plan
from falchion.torch.gradients import check_first_order
from falchion.torch.registry import FP8_REFUSAL, REFUSE, without_gradient
from falchion.torch.stored_calls import call_text, parse_call

_DIFFERENTIABLE = ("matmul", "grouped_matmul", "conv2d", "conv_transpose2d")


def with_gradient(fused: Any, tensors: list[Tensor], *others: Any) -> Any:
    """Runs the operator `fused` on these arguments, where a gradient may be wanted."""
    operation, _, keywords = parse_call(others[-1])
    is_usual = keywords.get("epilogue") and keywords.keys() <= {"epilogue", *DEFINITIONS[operation].keywords}
    if operation not in _DIFFERENTIABLE or not is_usual:
        return without_gradient(fused, (tensors, *others))
    for x in tensors:
        if x.requires_grad and x.itemsize == 1:
            return without_gradient(fused, (tensors, *others), FP8_REFUSAL.format(operation, x.dtype))
    return list(_Fused.apply(fused, others, *tensors))  # type: ignore[no-untyped-call]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Any, others: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        bools, ints, floats, _, call = others
        wanted = [at for at, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        plan = plan_for(tensors, bools, ints, call, wanted)
        saved, count = plan.gradient.saved, len(plan.gradient.trace.results)
        with _C._AutoDispatchBelowAutograd():
            results = FUSED_FORWARD(tensors, *others, wanted) if saved else fused(tensors, *others)

        arrays = dict(zip((*plan.names, *saved), (*tensors, *results[count:]), strict=True))
        ctx.names = plan.to_keep()
        ctx.save_for_backward(*[arrays[name] for name in ctx.names])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x in results[:count] if not x.is_floating_point()])
        ctx.fused, ctx.plan, ctx.wanted, ctx.scalars = fused, plan, wanted, (bools, ints, floats)
        ctx.dtypes, ctx.shapes = [x.dtype for x in tensors], [x.shape for x in tensors]
        ctx.is_column_major = tensors[1].ndim > 1 and tensors[1].stride(-2) == 1
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Any, ...]:
        plan, gradients = ctx.plan, dict[int, Tensor]()
        check_first_order(f"{plan.operation} with a custom epilogue")
        given = tuple([at for at, dy in enumerate(dys) if dy is not None])
        if given:
            arrays = {dy_name(at): dys[at] for at in given} | dict(
                zip(ctx.names, ctx.saved_tensors, strict=True)
            )
            gradients = _gradients(ctx, given, arrays)
        return None, None, *map(gradients.get, range(len(ctx.shapes)))


def _gradients(ctx: Any, given: tuple[int, ...], arrays: dict[str, Tensor]) -> dict[int, Tensor]:
    plan: Plan = ctx.plan
    first = dy_name(given[0])
    try:
        backward = plan.backward(given)
    except ArgumentError as error:  # An operator raises it, so that this can be traced and never run.
        return {at: REFUSE(arrays[first], ctx.shapes[at], str(error)) for at in ctx.wanted}

    found, inputs = dict(arrays), plan.inputs_of(backward)
    if backward.parts:
        names = [name for name in arrays if name in inputs or name == first]
        dtypes, ranks = [str(x).removeprefix("torch.") for x in ctx.dtypes], [len(x) for x in ctx.shapes]
        accum_dtype = plan.gradient.accum_gradient_type.numpy.name
        request = Request(plan.call, dtypes, ranks, ctx.wanted, given, names, [*backward.parts], accum_dtype)
        sizes = [size for shape in ctx.shapes for size in shape]
        results = FUSED_BACKWARD([arrays[x] for x in names], *ctx.scalars, sizes, request.text)
        found.update(zip(backward.parts, results, strict=True))
    shapes = dict(zip(plan.names, ctx.shapes, strict=True))
    shapes[ACCUM] = plan.operator.result_shape(*ctx.shapes[: len(plan.operands)])
    # Autograd may keep a gradient as `.grad` and add to it. It sees that a tensor is in use elsewhere, but
    # not that its memory is. So only one argument goes without a copy, and it gets no needless view.
    taken = set()
    for name, source in backward.aliases.items():
        x = found[source].clone() if source in taken else found[source]
        found[name] = x if same_shape(x.shape, shapes[name]) else x.reshape(shapes[name])
        if name != ACCUM:
            taken.add(source)
    return {
        at: found[plan.names[at]] if at > 1 else _operand_gradient(ctx, at, found[ACCUM], arrays)
        for at in ctx.wanted
    }


def _operand_gradient(ctx: Any, side: int, dz: Tensor, arrays: dict[str, Tensor]) -> Any:
    plan: Plan = ctx.plan
    offsets = [arrays[name] for name in plan.operands[2:]]

    def run(name: str, a: Tensor, b: Tensor, shape: Sequence[Any] = (), **keywords: Any) -> Any:
        text = _text(name, tuple(keywords.items()))
        if (
            side == 1 and ctx.is_column_major and b.ndim == 2
        ):  # A weight's gradient takes the weight's layout.
            return ctx.fused([b.mT, a.mT, *offsets], [], [], [], [], text)[0].mT
        return ctx.fused([a, b, *offsets], [], [], [], list(shape), text)[0]

    return plan.operator.gradient(run, side, dz, arrays[plan.operands[1 - side]], ctx.shapes[side])


@functools.lru_cache(maxsize=4096)
def _text(operation: str, keywords: tuple[Any, ...]) -> str:
    return call_text(operation, (), dict(keywords))
