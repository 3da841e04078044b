"""Registers operators. `torch.library.custom_op` would cost more host time than the launches do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C
from torch._C import DispatchKey, DispatchKeySet
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from falchion.core.errors import ArgumentError

_LIBRARY = torch.library.Library("falchion", "DEF")
# Inductor must keep the strides that it traced with, since those of a convolution's result follow from them.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, str, list, tuple})
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
_INNER = "a gradient was asked for through an inner operator, which has none; expected a function of fl.torch"
FP8_REFUSAL = (
    "fl.torch.{} was asked for the gradient of a {} tensor, which would be rounded to fp8 with no scale, "
    "and so mostly to zero; expected a type of 16 bits or more, or requires_grad=False"
)


def autocast(*args: Any) -> Sequence[Any]:
    """With the tensors converted as `torch.autocast` asks on the first one's device."""
    device = "cuda" if args[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return args
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in _AUTOCAST_TYPES else x for x in args]


def define(
    schema: str,
    kernel: Callable[..., Any],
    differentiable: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    autocasts: bool = True,
) -> Any:
    """Returns the operator. A kernel that computes only through call sites is its own fake kernel.

    `differentiable` runs in the kernel's place if a gradient may be wanted. Without it, wanting one raises.
    An operator that has it is one that users call, and so by default also follows autocast.
    """
    name = _LIBRARY.define(schema, tags=_TAGS)
    operator = getattr(torch.ops.falchion, name).default

    def autograd(*args: Any) -> Any:
        # Tangents count too: PyTorch would take the lack of one for zero.
        if (torch.is_grad_enabled() and _C._any_requires_grad(*args)) or _has_tangent(args):
            if differentiable is None:
                return without_gradient(operator, args)
            for x in args:
                if getattr(x, "requires_grad", False) and x.itemsize == 1:
                    return without_gradient(operator, args, FP8_REFUSAL.format(name, x.dtype))
            return differentiable(*args)
        with _C._AutoDispatchBelowAutograd():
            return operator(*args)

    def with_autocast(*args: Any) -> Any:
        converted = autocast(*args)
        with _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return operator(*converted)

    for key in ("AutocastCPU", "AutocastCUDA") if differentiable and autocasts else ():
        _LIBRARY.impl(name, with_autocast, key)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(operator, fake or kernel, lib=_LIBRARY)
    return operator


class Shortcut:
    """Calls an operator's kernel directly where nothing would notice, which saves half of the host's time."""

    def __init__(self, schema: str, kernel: Callable[..., Any], function: Any = None) -> None:
        """`function` is its `torch.autograd.Function`, unless only other such functions call it."""
        self.operator = define(schema, kernel, function and function.apply)
        self._kernel: Any = kernel
        # Below the Python wrapper that serves torch.func, which `is_watched` has ruled out.
        self._differentiable: Any = function and super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling() or is_watched(args):
            return self.operator(*args)
        given = autocast(*args) if _C._is_any_autocast_enabled() else args
        if not (torch.is_grad_enabled() and _C._any_requires_grad(*given)):
            return self._kernel(*given)
        if given[0].itemsize == 1 or given[1].itemsize == 1:  # The operator refuses an fp8 gradient.
            return self.operator(*args)
        return self._differentiable(*given)

    def below_autograd(self, *args: Any) -> Any:
        """As a forward or a backward pass calls it."""
        if not is_watched(args):
            return self._kernel(*args)
        with _C._AutoDispatchBelowAutograd():
            return self.operator(*args)


def is_watched(args: Sequence[Any]) -> Any:
    """Whether a tensor subclass, a mode, a transform, a tracer or a profiler expects to see operators."""
    return (
        not _ORDINARY.issuperset(map(type, args))
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._are_functorch_transforms_active()
        or _profiler_enabled()
        or _C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def _has_tangent(args: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
        for x in tree_leaves(args)
    )


def without_gradient(operator: Any, args: Sequence[Any], reason: str = "") -> Any:
    with _C._AutoDispatchBelowAutograd():
        results, structure = tree_flatten(operator(*args))
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    return tree_unflatten(_NoGradient.apply(results, reason, *tensors), structure)  # type: ignore[no-untyped-call]


class _NoGradient(torch.autograd.Function):
    """The refusal is an operator, so that torch.compile can trace a backward pass that is never run."""

    @staticmethod
    def forward(ctx: Any, results: list[Any], reason: str, *inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.reason, ctx.shapes = reason, [x.shape for x in inputs]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        given = [grad for grad in grads if grad is not None]
        wanted = zip(ctx.shapes, ctx.needs_input_grad[2:], strict=True)
        refusals = [REFUSE(given[0], shape, ctx.reason) if on and given else None for shape, on in wanted]
        return None, None, *refusals


def _refuse(grad: torch.Tensor, shape: Sequence[int], reason: str = "") -> torch.Tensor:
    raise ArgumentError(reason or _INNER)


REFUSE = define(
    'no_gradient(Tensor grad, SymInt[] shape, str reason="") -> Tensor',
    _refuse,
    fake=lambda grad, shape, *reason: grad.new_empty(shape),
)
