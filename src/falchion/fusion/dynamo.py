"""Tells whether torch.compile is at work, without ever being the first to import PyTorch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
OLDEST_TORCH = (2, 8)  # For `fl.torch`, and so for any call that stays in a compiled graph.


def constant_to_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing torch: the function is run, not traced."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_dynamo
def is_imported(name: str) -> bool:
    """Tracing would walk through all of `sys.modules`, and fail if anything were imported meanwhile."""
    return sys.modules.get(name) is not None


@constant_to_dynamo
def has_recent_torch() -> bool:
    """PyTorch must have been imported."""
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) >= OLDEST_TORCH


def in_dynamo() -> bool:
    """Whether the caller is being traced."""
    if not is_imported("torch._dynamo"):
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


def in_compiled_call() -> bool:
    """Whether the caller runs somewhere below a compiled function, traced or not."""
    if not is_imported("torch._dynamo") or not has_recent_torch():
        return False
    return bool(sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback())


def untraced(function: Callable[..., Any]) -> Any:
    """The function, to be run outside the graph that is being traced."""
    import torch

    return torch.compiler.disable(function)
