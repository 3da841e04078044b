"""A layer that dequantises its weight in PyTorch, under our backend and under Inductor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from falchion.cli.bench.models import Workload, random_array

Shape = tuple[int, int, int]
GROUP = 128


def _workload(new_inputs: Callable[[], list[Tensor]], layer: Callable[..., Tensor]) -> Workload:
    compiled = partial(torch.compile, layer, dynamic=False, fullgraph=True)
    # Both sides round the weight to bf16.
    return Workload(new_inputs, compiled(backend="falchion"), {"compiled": compiled()}, layer, 2**-6)


def int8(device: str, shape: Shape) -> Workload:
    """With a scale for each output."""
    (m, n, k), random = shape, partial(random_array, device)

    def new_inputs() -> list[Tensor]:
        weight = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
        return [random(m, k), weight, 1 + random(n, 1, terms=100)]

    return _workload(new_inputs, lambda x, weight, scales: F.linear(x, weight.to(x.dtype) * scales))


def uint4(device: str, shape: Shape) -> Workload:
    """With a scale and a zero point for each group."""
    (m, n, k), random = shape, partial(random_array, device)

    def new_inputs() -> list[Tensor]:
        pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
        zeros = torch.randint(16, (n, k // GROUP, 1), device=device).bfloat16()
        return [random(m, k), pairs, 1 + random(*zeros.shape, terms=100), zeros]

    def layer(x: Tensor, pairs: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        groups = torch.stack([pairs & 15, pairs >> 4], -1).view(n, -1, GROUP)
        return F.linear(x, ((groups.to(x.dtype) - zeros) * scales).view(n, k))

    return _workload(new_inputs, layer)
