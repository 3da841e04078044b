"""A mixture-of-experts layer, as a program over grouped GEMMs, gathered operands and epilogues.

Each choice of an expert by a token is a row. Sorted by expert, the rows are the groups of every GEMM here.
Dropped choices sort past the last offset, where every result is zero.
"""

from typing import Any

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.fusion import functions as fl
from falchion.ops.gathered import gathered
from falchion.ops.scaled import Scaled
from falchion.torch.activations import activated, check_activation, gated_gradients
from falchion.torch.checks import INTEGER_TYPES, check_device, exceeds
from falchion.torch.functional import grouped_matmul, matmul
from falchion.torch.gradients import check_first_order
from falchion.torch.registry import autocast
from falchion.torch.sorting import Sorted, sort_by_key


def moe(
    x: Tensor,
    w_gate_up: Tensor | Scaled,
    w_down: Tensor | Scaled,
    experts: Tensor,
    weights: Tensor,
    activation: str | None = "silu",
) -> Tensor:
    """For each token, the weighted sum of its experts' `(activation(x @ gate.T) * (x @ up.T)) @ down.T`.

    x          (T, H)
    w_gate_up  (E, 2F, H), gates first
    w_down     (E, H, F); either of the two may be `fl.scaled`
    experts    (T, k) integers, the router's choices; a number outside 0 to E - 1 adds nothing
    weights    (T, k) floats

    It never waits for the GPU, uses no atomics, and keeps only x and the pre-activations for backward.
    """
    check_activation(activation)
    _check_kinds(x, w_gate_up, w_down, experts, weights)
    x, w_gate_up, w_down = autocast(x, w_gate_up, w_down)
    _check_layer(x, w_gate_up, w_down, experts, weights)
    given = x, w_gate_up, w_down, weights
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in given):
        y: Tensor = _Layer.apply(*given, experts, activation)  # type: ignore[no-untyped-call]
    else:
        routes = sort_by_key(experts, weights, w_down.shape[0])
        y, _ = _forward(x, w_gate_up, w_down, routes, activation, keeps_z=False)
    return y.squeeze(1)  # Inside a Function, a view could not be modified in place.


def _combine(results: Tensor, rows: Tensor) -> Any:
    """The sum of each token's rows, as (T, 1, H)."""
    tokens, k = rows.shape
    if not tokens:
        return results.new_empty(0, 1, results.shape[1])
    ones, ends = results.new_ones(1, 1), torch.arange(k, k * tokens + 1, k, device=rows.device)
    return grouped_matmul(ones.expand(1, k * tokens), gathered(results, rows.flatten()), ends)


def _forward(
    x: Tensor, w_gate_up: Any, w_down: Any, routes: Sorted, activation: str | None, keeps_z: bool
) -> tuple[Tensor, Any]:
    """The result, and z, the pre-activations. The router's weights go on the narrowest array, h."""

    def gated(z: Any, weights: Any) -> Any:
        gate, up = fl.split(z, 2, -1)
        return activated(gate, activation) * up * weights

    picked, ends, args = gathered(x, routes.tokens), routes.ends, {"weights": routes.values[:, None]}
    if keeps_z:
        h, z = grouped_matmul(
            picked, w_gate_up.mT, ends, epilogue=lambda z, weights: (gated(z, weights), z), args=args
        )
    else:
        h, z = grouped_matmul(picked, w_gate_up.mT, ends, epilogue=gated, args=args), None
    return _combine(grouped_matmul(h, w_down.mT, ends), routes.places), z


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_gate_up: Any, w_down: Any, weights: Tensor, experts: Tensor, activation: Any
    ) -> Tensor:
        routes = sort_by_key(experts, weights, w_down.shape[0])
        y, z = _forward(x, w_gate_up, w_down, routes, activation, keeps_z=True)
        ctx.activation = activation
        ctx.scaled = [w if isinstance(w, Scaled) else None for w in (w_gate_up, w_down)]
        dense = [None if isinstance(w, Scaled) else w for w in (w_gate_up, w_down)]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, z, *dense, *routes)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        check_first_order("moe")
        x, z, *dense, tokens, weights, rows, ends = ctx.saved_tensors
        w_gate_up, w_down = [scaled if w is None else w for w, scaled in zip(dense, ctx.scaled, strict=True)]
        activation, wanted = ctx.activation, ctx.needs_input_grad

        def before_gate(zero: Any, dh: Any, z: Any, weights: Any) -> Any:
            """The gradients of z and of the router's weights, and h again for that of w_down."""
            dh, (gate, up) = zero + dh, fl.split(z, 2, -1)
            dgate, dup, h = gated_gradients(dh * weights, gate, up, activation)
            return fl.concatenate([dgate, dup], -1), fl.sum(dh * h, -1), *[h * weights] * wanted[2]

        # A strided dy is copied before the gather, which makes it k times larger.
        picked = gathered(dy.squeeze(1).contiguous(), tokens)
        args = {"dh": grouped_matmul(picked, w_down, ends), "z": z, "weights": weights[:, None]}
        # As that GEMM's epilogue this would stall its mainloop. With K = 0 it runs alone, at memory speed.
        dz, dweights, *h = matmul(z[:, :0], z[:0, : z.shape[1] // 2], epilogue=before_gate, args=args)
        dw_down = grouped_matmul(picked.T, h[0], ends) if h else None
        del args, h
        dw_gate_up = grouped_matmul(dz.T, gathered(x, tokens), ends) if wanted[1] else None
        dx = _combine(grouped_matmul(dz, w_gate_up, ends), rows).squeeze(1) if wanted[0] else None
        dweights = dweights.index_select(0, rows.flatten()).view(rows.shape) if wanted[3] else None
        return dx, dw_gate_up, dw_down, dweights, None, None


def _check_kinds(x: Any, w_gate_up: Any, w_down: Any, experts: Any, weights: Any) -> None:
    given = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "experts": experts, "weights": weights}
    for name, t in given.items():
        if isinstance(t, Tensor):
            check_device(x, t, ("x", name))
        elif not (isinstance(t, Scaled) and name.startswith("w_")):
            raise ArgumentTypeError(f"{name} is a {type(t).__name__}; expected a torch tensor")
    if experts.dtype not in INTEGER_TYPES:
        raise ArgumentTypeError(f"experts has type {experts.dtype}; expected integers")
    for name in ("x", "weights"):
        if not given[name].is_floating_point() or given[name].dtype.itemsize < 2:
            raise ArgumentTypeError(
                f"{name} has type {given[name].dtype}; expected floats of 16 bits or more"
            )


def _check_layer(x: Tensor, w_gate_up: Any, w_down: Any, experts: Tensor, weights: Tensor) -> None:
    for name, w in (("w_gate_up", w_gate_up), ("w_down", w_down)):
        if isinstance(w, Tensor) and w.dtype != x.dtype:
            raise ArgumentTypeError(f"x has type {x.dtype} and {name} has type {w.dtype}; expected one type")
    first, second = tuple(w_gate_up.shape), tuple(w_down.shape)
    has_ranks = x.dim() == 2 and len(second) == 3 and second[0] > 0 and second[2] > 0
    if not has_ranks or second[1] != x.shape[1] or first != (second[0], 2 * second[2], second[1]):
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, w_gate_up {first} and w_down {second}; "
            "expected (T, H), (E, 2F, H) and (E, H, F), with E and F at least 1"
        )
    has_choices = experts.dim() == 2 and experts.shape[0] == x.shape[0] and experts.shape[1] > 0
    if not has_choices or experts.shape != weights.shape:
        raise ArgumentError(
            f"experts has shape {tuple(experts.shape)} and weights {tuple(weights.shape)}; "
            f"expected ({x.shape[0]}, k) for both, with at least one choice for each token of x"
        )
    if exceeds(second[0]):
        raise ArgumentError(f"the weights have {second[0]} experts; expected at most {MAX_EXTENT}")
    if exceeds(experts.numel()):
        raise ArgumentError(f"experts has {experts.numel()} choices in all; expected at most {MAX_EXTENT}")
