"""What the backward passes of `linear`, `mlp` and `conv2d` share."""

from typing import Any

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError
from falchion.ops.gemm import as_matrix
from falchion.torch.activations import backward_recipe
from falchion.torch.fake import Invocation
from falchion.torch.registry import Shortcut
from falchion.torch.sites import CallSite

# Up to this many elements a sum is bound by the host, and PyTorch's takes one launch where ours takes two.
_SMALL = 2**20


def kept(x: Tensor, wanted: bool) -> Any:
    """What to save for backward. The input of a frozen weight is not needed, and may be freed."""
    return x if wanted else None


def check_first_order(name: str) -> None:
    if torch.is_grad_enabled():
        raise ArgumentError(
            f"the gradient of fl.torch.{name} cannot itself be differentiated; expected create_graph=False"
        )


@CallSite
def _epilogue_alone(a: Tensor, b: Tensor, dy: Tensor, slope: Tensor | None, with_sum: bool) -> Invocation:
    args = {"dy": as_matrix(dy)} if slope is None else {"dy": as_matrix(dy), "slope": as_matrix(slope)}
    recipe = backward_recipe(tuple(args), with_sum)
    types = (dy.dtype,) * len(recipe.results)
    # A GEMM with K = 0 runs only its epilogue.
    return Invocation(
        "matmul", args["dy"][:, :0], args["dy"][:0], epilogue=recipe, args=args, out_dtype=types
    )


def activation_backward(dy: Tensor, slope: Tensor | None, with_sum: bool) -> tuple[Any, Any]:
    """`dy * slope` if there is a slope, and its sum over all axes but the last: the bias's gradient."""
    if slope is None and type(dy) is Tensor and dy.numel() <= _SMALL and dy.itemsize > 1 and dy.ndim > 1:
        return None, dy.sum(0 if dy.ndim == 2 else tuple(range(dy.ndim - 1)))
    results = _epilogue_alone((dy, dy, dy, slope), with_sum)
    return None if slope is None else results[0].view(dy.shape), results[-1] if with_sum else None


ACTIVATION_BACKWARD = Shortcut(
    "activation_backward(Tensor dy, Tensor? slope, bool with_sum) -> (Tensor, Tensor)", activation_backward
)


def before_activation(dy: Tensor, slope: Tensor | None, with_sum: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of the GEMM's result and of the bias."""
    if slope is None and not with_sum:
        return dy, None
    dz, dbias = ACTIVATION_BACKWARD.below_autograd(dy, slope, with_sum)
    return dy if slope is None else dz, dbias
