"""The operators that run a derived gradient's kernels.

They plan on real sizes, so a compiled graph with dynamic shapes holds nothing that depends on them.
"""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST
from falchion.core.errors import ArgumentError
from falchion.fusion.backward import Pass
from falchion.fusion.gradient import ACCUM
from falchion.fusion.recipe import record
from falchion.fusion.tracer import Pretraced
from falchion.fusion.views import View
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.ops.gradients import as_argument, empty_shapes
from falchion.torch.fake import Invocation, fake_results
from falchion.torch.fused_plan import Plan, plan_of
from falchion.torch.registry import define
from falchion.torch.scatter import TorchScatter
from falchion.torch.sites import CallSite
from falchion.torch.stored_calls import run_fused

_SCALARS = "bool[] bools, SymInt[] ints, float[] floats"
# Of a `Request`. Raise it with any change to its fields, or to which arrays a forward pass saves.
REQUEST_VERSION = 1


def _arguments(plan: Plan, epilogue: Pretraced, arrays: Sequence[Tensor], scalars: Sequence[Any]) -> Any:
    args = {name: as_argument(name, x) for name, x in zip(epilogue.names, arrays, strict=True)}
    return {"epilogue": epilogue, "args": args | dict(zip(plan.scalar_names, scalars, strict=True))}


@CallSite
def _with_gemm(*given: Any, scalars: Sequence[Any] = ()) -> Invocation:
    *tensors, plan, epilogue = given
    operands, arrays = tensors[: len(plan.operands)], tensors[len(plan.operands) :]
    keywords = plan.operator.keywords | _arguments(plan, epilogue, arrays, scalars)
    return Invocation(plan.operation, *operands, **keywords)


@CallSite
def _without_gemm(*given: Any, scalars: Sequence[Any] = ()) -> Invocation:
    """Any float tensor can stand for the empty operands."""
    like, _, *tensors, plan, epilogue, shape = given
    offsets = [tensors.pop(0)] if plan.gradient.splits_m else []
    a, b = map(like.new_empty, empty_shapes(shape, offsets))
    keywords = _arguments(plan, epilogue, tensors, scalars)
    return Invocation(plan.operation if offsets else "matmul", a, b, *offsets, precision=None, **keywords)


@functools.lru_cache(maxsize=MAX_PREPARED_CALLS)
def _channels_last(epilogue: Pretraced) -> Pretraced | None:
    """With channels as the columns, as they are in memory. Pairs and folds of the width prevent that."""
    if epilogue.graph.fold or any(node.halved for node in epilogue.graph.nodes):
        return None
    graph = epilogue.graph.with_axes_moved({old - 4: new - 4 for new, old in enumerate(CHANNELS_LAST)})
    reads = [(name, (*route, View("permute", CHANNELS_LAST))) for name, route in epilogue.reads]
    results = [x._replace(shape=tuple([x.shape[axis] for axis in CHANNELS_LAST])) for x in epilogue.results]
    return replace(epilogue, graph=graph, reads=tuple(reads), results=tuple(results))


def _run(plan: Plan, step: Pass, arrays: Mapping[str, Tensor], scalars: Sequence[Any], like: Tensor) -> Any:
    read, shape = [arrays[name] for name in step.epilogue.names], plan.gradient.gemm_shape
    if step.reruns_gemm:
        return _with_gemm([*[arrays[x] for x in plan.operands], *read], plan, step.epilogue, scalars=scalars)
    tensors = [like, like, *[arrays["%offsets"] for _ in range(plan.gradient.splits_m)], *read]
    if plan.is_nchw and (turned := _channels_last(step.epilogue)):
        shape = tuple([shape[axis] for axis in CHANNELS_LAST])
        return [
            x.permute(CHANNELS_FIRST) for x in _without_gemm(tensors, plan, turned, shape, scalars=scalars)
        ]
    return _without_gemm(tensors, plan, step.epilogue, shape, scalars=scalars)


def plan_for(tensors: Sequence[Tensor], bools: Any, ints: Any, call: str, wanted: Sequence[int]) -> Plan:
    return plan_of(call, [(x.dtype, x.shape) for x in tensors], len(bools), len(ints), tuple(wanted))


def run_forward(
    tensors: list[Tensor], bools: Any, ints: Any, floats: Any, shape: Any, call: str, wanted: list[int]
) -> list[Tensor]:
    """The results, and then what is saved for the gradients of the tensors at the positions `wanted`."""
    plan = plan_for(tensors, bools, ints, call, wanted)
    arrays, step = dict(zip(plan.names, tensors, strict=True)), Pass(plan.forward, (), True)
    return list(_run(plan, step, arrays, [*bools, *ints, *floats], tensors[0]))


def _fake_forward(
    tensors: list[Tensor], bools: Any, ints: Any, floats: Any, shape: Any, call: str, wanted: list[int]
) -> list[Tensor]:
    results, plan = (
        run_fused(tensors, bools, ints, floats, shape, call),
        plan_for(tensors, bools, ints, call, wanted),
    )
    saved = [(x.shape != plan.gradient.shape, x.dtype.name) for x in plan.forward.results[len(results) :]]
    recipe = record(lambda z: [(z[..., 0::2] if is_half else z).astype(dtype) for is_half, dtype in saved])
    operands = tensors[: len(plan.operands)]
    return results + fake_results(
        Invocation(plan.operation, *operands, epilogue=recipe, **plan.operator.keywords)
    )


class Request(NamedTuple):
    """All that is constant about a backward pass."""

    call: str
    dtypes: Sequence[str]  # Of the forward call's tensors, which it may not have been given.
    ranks: Sequence[int]
    wanted: Sequence[int]  # The positions of those that need a gradient.
    given: Sequence[int]  # The results that have a gradient.
    names: Sequence[str]  # Of its own tensors. The first is a result's gradient.
    targets: Sequence[str]  # The arrays whose gradients it returns.
    accum_dtype: str

    @property
    def text(self) -> str:
        return json.dumps([REQUEST_VERSION, *self], separators=(",", ":"))

    def forms(self, shapes: Sequence[Any]) -> list[Any]:
        return [(getattr(torch, name), shape) for name, shape in zip(self.dtypes, shapes, strict=True)]


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Request:
    version, *fields = json.loads(text)
    if version != REQUEST_VERSION:
        raise ArgumentError(
            f"a backward pass was traced by another release of Falchion, in version {version!r} of its "
            f"format; expected version {REQUEST_VERSION}: empty PyTorch's compile cache, or trace it again"
        )
    return Request._make(tuple(x) if isinstance(x, list) else x for x in fields)


def parse_request(text: str, sizes: Sequence[Any]) -> tuple[Request, list[tuple[Any, ...]]]:
    """Also the shapes of the forward call's tensors."""
    request, rest = _parsed(text), iter(sizes)
    return request, [tuple(itertools.islice(rest, rank)) for rank in request.ranks]


def _planned(bools: Any, ints: Any, sizes: Any, text: str) -> tuple[Request, Plan, dict[str, Any]]:
    """With the type and shape of each array."""
    request, shapes = parse_request(text, sizes)
    forms = request.forms(shapes)
    plan = plan_of(request.call, forms, len(bools), len(ints), request.wanted)
    accum = getattr(torch, request.accum_dtype), plan.operator.result_shape(*shapes[: len(plan.operands)])
    return request, plan, dict(zip(plan.names, forms, strict=True)) | {ACCUM: accum}


def _order(plan: Plan, shape: Sequence[Any]) -> torch.memory_format:
    return torch.channels_last if plan.is_nchw and len(shape) == 4 else torch.contiguous_format


def _fake_backward(tensors: list[Tensor], bools: Any, ints: Any, floats: Any, sizes: Any, text: str) -> Any:
    request, plan, forms = _planned(bools, ints, sizes, text)
    return [
        torch.empty(shape, dtype=dtype, device=tensors[0].device, memory_format=_order(plan, shape))
        for dtype, shape in map(forms.__getitem__, request.targets)
    ]


def run_backward(tensors: list[Tensor], bools: Any, ints: Any, floats: Any, sizes: Any, text: str) -> Any:
    request, plan, forms = _planned(bools, ints, sizes, text)
    if not math.prod(plan.gradient.shape):
        return [x.zero_() for x in _fake_backward(tensors, bools, ints, floats, sizes, text)]
    arrays, backward = dict(zip(request.names, tensors, strict=True)), plan.backward(request.given)
    for step in backward.passes:
        results = _run(plan, step, arrays, [*bools, *ints, *floats], tensors[0])
        arrays.update(zip(step.outputs, results, strict=True))
    gradients: dict[str, Tensor] = {}
    for name in request.targets:
        dtype, shape = forms[name]
        total = plan.total(backward, name, shape, arrays | gradients, TorchScatter())
        if total is None:
            total = tensors[0].new_zeros(shape, dtype=dtype)
        elif name in backward.aliases:  # A size that depends on data has turned out to be 1.
            total = total.clone()
        total = total.to(dtype).contiguous(memory_format=_order(plan, shape))
        # An operator's results must not share memory.
        is_shared = any(x.data_ptr() == total.data_ptr() for x in gradients.values())
        gradients[name] = total.clone() if is_shared else total
    return list(gradients.values())


FUSED_FORWARD = define(
    f"fused_forward(Tensor[] tensors, {_SCALARS}, SymInt[] shape, str call, int[] wanted) -> Tensor[]",
    run_forward,
    fake=_fake_forward,
)
FUSED_BACKWARD = define(
    f"fused_backward(Tensor[] tensors, {_SCALARS}, SymInt[] sizes, str request) -> Tensor[]",
    run_backward,
    fake=_fake_backward,
)
