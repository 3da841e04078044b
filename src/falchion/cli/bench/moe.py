"""A mixture-of-experts layer, beside the same layer on `torch._grouped_mm` under `torch.compile`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import falchion.torch as ft
from falchion.cli.bench.models import Workload, random_array, with_gradients

# Tokens, hidden size, inner size, experts and choices for each token.
Shape = tuple[int, int, int, int, int]


def by_pytorch(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, *, experts: Tensor) -> Tensor:
    keys, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(len(w_down), device=x.device), right=True, out_int32=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], w_gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, w_down.mT, ends)
    return (results[rows].view(*experts.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def by_falchion(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, *, experts: Tensor) -> Tensor:
    return ft.moe(x, w_gate_up, w_down, experts, weights)


def by_loop(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, *, experts: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(w_gate_up.unbind(), w_down.unbind(), strict=True)):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ first.T).chunk(2, -1)
        y.index_add_(0, tokens, (functional.silu(gate) * up) @ second.T * weights[tokens, choices, None])
    return y


def _layer(device: str, shape: Shape) -> tuple[list[Tensor], Tensor]:
    """The differentiable inputs, and the choices of a router with random logits."""
    tokens, hidden, inner, count, k = shape
    w_gate_up = random_array(device, count, 2 * inner, hidden, terms=hidden)
    w_down = random_array(device, count, hidden, inner, terms=inner)
    logits, experts = torch.randn(tokens, count, device=device).topk(k)
    return [random_array(device, tokens, hidden), w_gate_up, w_down, logits.softmax(-1)], experts


def _workload(
    inputs: list[Tensor], experts: Tensor, step: Callable[[Any], Any] = lambda layer: layer
) -> Workload:
    # By default Inductor makes the sum over 8 choices a reduction, which is several times slower.
    options: Any = {"unroll_reductions_threshold": experts.shape[1] + 1}
    compiled = torch.compile(by_pytorch, dynamic=False, fullgraph=True, options=options)
    ours, peer, loop = (step(partial(layer, experts=experts)) for layer in (by_falchion, compiled, by_loop))
    # The weights alone are many times L2, so one set of inputs will do. Each side rounds four times to bf16.
    return Workload(lambda: inputs, ours, {"compiled": peer}, loop, 2**-4)


def forward(device: str, shape: Shape) -> Workload:
    (x, w_gate_up, w_down, weights), experts = _layer(device, shape)
    keys, order = experts.flatten().sort()
    ends = torch.searchsorted(keys, torch.arange(len(w_down), device=device), right=True)
    picked, h = x[order // experts.shape[1]], random_array(device, len(order), w_down.shape[2])

    def products() -> object:
        """On rows that are already gathered, with no epilogue."""
        return ft.grouped_matmul(picked, w_gate_up.mT, ends), ft.grouped_matmul(h, w_down.mT, ends)

    return _workload([x, w_gate_up, w_down, weights], experts)._replace(parts={"its two GEMMs": products})


def forward_backward(device: str, shape: Shape) -> Workload:
    inputs, experts = _layer(device, shape)
    workload = _workload([torch.randn_like(inputs[0]), *inputs], experts, with_gradients)
    ours, peer = (
        _kept_bytes(step, workload.new_inputs()) for step in (workload.ours, *workload.peers.values())
    )
    return workload._replace(figures={"memory kept for backward, over the peer's": ours / peer})


def _kept_bytes(step: Callable[..., Any], inputs: Sequence[Tensor]) -> int:
    """Of all that autograd saves, other than the experts' weights."""
    kept: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        step(*inputs)
    return sum(kept.values()) - sum(kept.get(w.data_ptr(), 0) for w in inputs[2:4])
