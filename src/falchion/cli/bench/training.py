"""Layers that train through epilogues, beside the faster of eager PyTorch and `torch.compile`."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import falchion as fl
import falchion.torch as ft
from falchion.cli.bench.models import Workload, random_array, with_gradients

Shape = tuple[int, int, int]


def _workload(new_inputs: Any, ours: Any, eager: Any, step: Any = with_gradients) -> Workload:
    peers = {"eager": step(eager), "compiled": step(torch.compile(eager, dynamic=False, fullgraph=True))}
    # Every side rounds its hidden values, and their gradients, to bf16.
    return Workload(new_inputs, step(ours), peers, step(eager), 2**-4, relative=2**-6)


def _gated(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def gated(device: str, shape: Shape) -> Workload:
    (tokens, hidden, inner), random = shape, partial(random_array, device)

    def new_inputs() -> list[Tensor]:
        weights = [random(inner, hidden, terms=hidden) for _ in range(2)]
        return [random(tokens, hidden), random(tokens, hidden), *weights, random(hidden, inner, terms=inner)]

    return _workload(new_inputs, ft.gated_mlp, _gated)


def fp8(device: str, shape: Shape) -> Workload:
    """The gated MLP, beside our own in bf16. fp8's rounding is about 7% of a typical result."""
    in_bf16, ours = gated(device, shape), with_gradients(partial(ft.gated_mlp, precision="fp8"))
    return in_bf16._replace(ours=ours, peers={"our bf16": in_bf16.ours}, tolerance=0.6, relative=0.2)


def _cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def cross_entropy(device: str, shape: Shape) -> Workload:
    tokens, hidden, words = shape
    x, weight = random_array(device, tokens, hidden), random_array(device, words, hidden, terms=hidden)
    inputs = [torch.ones((), device=device), x, weight]
    target = torch.randint(words, (tokens,), device=device)

    def step(loss: Callable[..., Tensor]) -> Any:
        return with_gradients(partial(loss, target=target))

    # The weight alone is many times L2, so one set of inputs will do.
    workload = _workload(lambda: inputs, ft.linear_cross_entropy, _cross_entropy, step)
    dlogits = F.linear(x, weight).softmax(-1).div_(tokens)

    def gemms() -> object:
        """On whole matrices, with no epilogue."""
        return ft.linear(x, weight), ft.matmul(dlogits, weight), ft.matmul(dlogits.T, x)

    workload = workload._replace(parts={"its three GEMMs": gemms})
    if not x.is_cuda:
        return workload
    ours, *peers = (_peak_bytes(partial(f, *inputs)) for f in (workload.ours, *workload.peers.values()))
    return workload._replace(figures={"peak memory over the smaller peer's": ours / min(peers)})


def _peak_bytes(step: Callable[[], object]) -> int:
    """Beyond the inputs, and with the gradients."""
    step()
    gc.collect()  # Compiling leaves cycles, which must not be freed during the step.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _custom(x: Tensor, w1: Tensor, bias: Tensor, w2: Tensor) -> Tensor:
    z = F.linear(x, w1, bias)
    return F.linear(z * torch.sigmoid(1.702 * z), w2)


def _custom_by_falchion(x: Tensor, w1: Tensor, bias: Tensor, w2: Tensor) -> Any:
    return ft.linear(ft.linear(x, w1, bias, epilogue=lambda z: z * fl.sigmoid(1.702 * z)), w2)


def derived(device: str, shape: Shape) -> Workload:
    """Two linear layers. The first has CLIP's activation as a custom epilogue."""
    (tokens, hidden, inner), random = shape, partial(random_array, device)

    def new_inputs() -> list[Tensor]:
        weights = random(inner, hidden, terms=hidden), random(inner), random(hidden, inner, terms=inner)
        return [random(tokens, hidden), random(tokens, hidden), *weights]

    return _workload(new_inputs, _custom_by_falchion, _custom)


HEAD = 128


def _norm_and_rotate(accum: Any, gain: Any, rotates: Any, cos: Any, sin: Any) -> Any:
    """As in examples/qkv.py."""
    heads = fl.reshape(accum, (accum.shape[0], -1, HEAD))
    normed = heads * fl.rsqrt(fl.sum(heads * heads, -1, keepdims=True) / HEAD + 1e-6) * gain
    u, v = fl.split(normed, 2, -1)
    return fl.where(rotates, fl.concatenate([u * cos - v * sin, v * cos + u * sin], -1), heads)


def _qkv(x: Tensor, weight: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, rotates: Tensor) -> Tensor:
    heads = F.linear(x, weight).unflatten(-1, (-1, HEAD))
    u, v = (F.rms_norm(heads.float(), (HEAD,), eps=1e-6) * gain).chunk(2, -1)
    return torch.where(rotates, torch.cat([u * cos - v * sin, v * cos + u * sin], -1).to(x.dtype), heads)


def qkv(device: str, shape: Shape) -> Workload:
    """Forward only. The heads of Q and K, all but the last sixth, get a norm and a rotary embedding."""
    (tokens, hidden, width), random = shape, partial(random_array, device)
    heads = width // HEAD
    rotates = (torch.arange(heads, device=device) < heads - heads // 6)[:, None]

    def new_inputs() -> list[Tensor]:
        angles = 9 * random(tokens, 1, HEAD // 2)
        gain = 1 + random(heads, HEAD, terms=100)
        return [random(tokens, hidden), random(width, hidden, terms=hidden), gain, angles.cos(), angles.sin()]

    def ours(x: Tensor, weight: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, rotates: Tensor) -> Any:
        args = {"gain": gain, "rotates": rotates, "cos": cos, "sin": sin}
        return ft.linear(x, weight, epilogue=_norm_and_rotate, args=args)

    x, weight, *_ = new_inputs()
    workload = _workload(new_inputs, ours, _qkv, lambda layer: partial(layer, rotates=rotates))
    return workload._replace(parts={"the plain GEMM": partial(ft.linear, x, weight)})
