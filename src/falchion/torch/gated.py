"""The gated MLP of Llama and its relatives. All its elementwise work is in the GEMMs' epilogues."""

import math
from typing import Any

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.fusion import functions as fl
from falchion.ops.gemm import as_matrix
from falchion.torch import fp8
from falchion.torch.activations import (
    activated,
    activated_by_torch,
    check_activation,
    gated_gradients,
)
from falchion.torch.calls import check_tensors, fx_node
from falchion.torch.checks import check_device, exceeds
from falchion.torch.functional import linear, matmul
from falchion.torch.gradients import check_first_order, kept
from falchion.torch.modules import Linear, is_plain_linear
from falchion.torch.registry import autocast

# From this many tokens for each of x's columns, it pays to copy w_gate and w_up into one matrix.
JOINING_TOKENS = 8


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: str | None = "silu",
    *,
    precision: str | None = None,
) -> Any:
    """`(activation(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T`: SwiGLU by default, and GEGLU with "gelu"."""
    check_activation(activation)
    if tracer := check_tensors({"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}):
        return fx_node(tracer, gated_mlp, (x, w_gate, w_up, w_down, activation), precision=precision)
    if fp8.is_fp8(precision):
        x = fp8.checked_input(x, w_gate=w_gate, w_up=w_up, w_down=w_down)
        _check_shapes(x, w_gate, w_up, w_down)
        return fp8.gated_mlp(x, w_gate, w_up, w_down, activation)
    x, w_gate, w_up, w_down = autocast(x, w_gate, w_up, w_down)
    _check(x, w_gate, w_up, w_down)
    if torch.is_grad_enabled() and (x.requires_grad or w_gate.requires_grad or w_up.requires_grad):
        return _GatedMlp.apply(x, w_gate, w_up, w_down, activation)  # type: ignore[no-untyped-call]
    gate = linear(x, w_gate, activation=activation)
    return linear(linear(x, w_up, epilogue=_times, args={"gate": gate}), w_down)


def _check(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> None:
    for name, w in (("w_gate", w_gate), ("w_up", w_up), ("w_down", w_down)):
        check_device(x, w, ("x", name))
        if w.dtype != x.dtype or not x.is_floating_point() or x.itemsize == 1:
            raise ArgumentTypeError(
                f"x has type {x.dtype} and {name} has type {w.dtype}; "
                "expected one floating type of 16 bits or more"
            )
    _check_shapes(x, w_gate, w_up, w_down)


def _check_shapes(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> None:
    fits = w_gate.dim() == 2 and x.shape[-1:] == w_gate.shape[1:] and w_up.shape == w_gate.shape
    if not fits or w_down.shape[1:] != w_gate.shape[:1]:
        expected = "(..., H), (inner, H), (inner, H) and (outputs, inner)"
    elif exceeds(math.prod(x.shape[:-1])):
        expected = f"at most {MAX_EXTENT} tokens"
    elif exceeds(x.shape[-1]) or exceeds(w_down.shape[0]):
        expected = f"at most {MAX_EXTENT} columns in x, and rows in w_down"
    elif exceeds(2 * w_gate.shape[0]):  # In training they may be one GEMM's N.
        expected = f"at most {MAX_EXTENT} rows in w_gate and w_up together"
    else:
        return
    raise ArgumentError(
        f"x has shape {tuple(x.shape)}, w_gate {tuple(w_gate.shape)}, w_up {tuple(w_up.shape)} and "
        f"w_down {tuple(w_down.shape)}; expected {expected}"
    )


def _times(up: Any, gate: Any) -> Any:
    return up * gate


def _plus(accum: Any, earlier: Any) -> Any:
    return accum + earlier


class _GatedMlp(torch.autograd.Function):
    """Saves only `gate` and `up`. The backward epilogue computes the hidden values again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: Any) -> Any:
        def joined(accum: Any) -> Any:
            gate, up = fl.split(accum, 2, -1)
            return accum, activated(gate, activation) * up

        def second(up: Any, gate: Any) -> Any:
            return up, activated(gate, activation) * up

        ctx.activation, ctx.joins = activation, bool(x.numel() >= JOINING_TOKENS * x.shape[-1] ** 2 > 0)
        if ctx.joins:
            both, hidden = linear(x, torch.cat([w_gate, w_up]), epilogue=joined)
            gate, up = both.chunk(2, -1)
        else:
            gate = linear(x, w_gate)
            up, hidden = linear(x, w_up, epilogue=second, args={"gate": gate})
        ctx.save_for_backward(kept(x, any(ctx.needs_input_grad[1:3])), w_gate, w_up, w_down, gate, up)
        return linear(hidden, w_down)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("gated_mlp")
        x, w_gate, w_up, w_down, gate, up = ctx.saved_tensors
        for_x, for_gate, for_up, for_down = ctx.needs_input_grad[:4]
        activation, inner, dx = ctx.activation, w_up.shape[0], None

        def epilogue(dhidden: Any, gate: Any, up: Any) -> Any:
            dgate, dup, hidden = gated_gradients(dhidden, gate, up, activation)
            dboth = fl.concatenate([dgate, dup], -1)
            return (dboth, hidden) if for_down else (dboth,)

        results = matmul(dy, w_down, epilogue=epilogue, args={"gate": gate, "up": up})
        dboth, dw_down = results[0], _weight_gradient(dy, results[1]) if for_down else None
        results = None  # Frees the hidden values.
        dgate, dup = dboth[..., :inner], dboth[..., inner:]
        if for_x and ctx.joins:
            dx = matmul(dboth, torch.cat([w_gate, w_up]))
        elif for_x:
            dx = matmul(dup, w_up, epilogue=_plus, args={"earlier": matmul(dgate, w_gate)})
        if for_gate and for_up:
            dw = _weight_gradient(dboth, x)
            return dx, dw[:inner], dw[inner:], dw_down, None
        dw_gate = _weight_gradient(dgate, x) if for_gate else None
        return dx, dw_gate, _weight_gradient(dup, x) if for_up else None, dw_down, None


def _weight_gradient(dy: Tensor, x: Tensor) -> Any:
    return matmul(as_matrix(dy).T, as_matrix(x))


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, which loads a Llama MLP's state dict.

    It calls `gated_mlp`, unless a layer has been replaced or given a hook.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        *,
        activation: str | None = "silu",
        precision: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activation(activation)
        super().__init__()
        self.activation = activation
        self.gate_proj = Linear(hidden, inner, False, device, dtype, precision=precision)
        self.up_proj = Linear(hidden, inner, False, device, dtype, precision=precision)
        self.down_proj = Linear(inner, hidden, False, device, dtype, precision=precision)

    def forward(self, input: Tensor) -> Any:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        are_plain = all(is_plain_linear(x) and x.bias is None and x.activation is None for x in layers)
        if are_plain and gate.precision == up.precision == down.precision:
            return gated_mlp(
                input, gate.weight, up.weight, down.weight, self.activation, precision=up.precision
            )
        return down(activated_by_torch(gate(input), self.activation) * up(input))

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
