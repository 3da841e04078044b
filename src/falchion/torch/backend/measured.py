"""Times a GEMM on Falchion and on PyTorch, on random tensors of the graph's example sizes."""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from falchion.core.target import Target
from falchion.core.version import __version__
from falchion.torch.backend.gemms import GemmNode
from falchion.torch.backend.nodes import example, value
from falchion.torch.fused import invocation_of
from falchion.torch.timing import Rotating, time_alternating
from falchion.tuner.verdicts import Verdict, recorded

# Of tensors, to take turns so that none stays in L2.
_MOST_SETS = 16
_ROUNDS = 5


def verdict(gemm: GemmNode, call: Node, target: Target) -> Verdict:
    """`call` is our node for it. PyTorch's time is the GEMM's alone."""
    is_gradient = gemm.node.target is operator.getitem
    peer = gemm.node.all_input_nodes[0] if is_gradient else gemm.node
    arguments = peer.args
    if is_gradient:  # Only this one of the backward convolution's gradients.
        arguments = (*arguments[:-1], [position == gemm.node.args[1] for position in range(3)])
    sides = [(call.target, call.args, {}), (peer.target, arguments, peer.kwargs)]
    site, invocation = invocation_of(call)
    key = {
        "gpu": target.name,
        "versions": f"falchion {__version__}, torch {torch.__version__}",
        "precision": str(site.setting(invocation.operands[0])),
        "ours": repr(map_arg(call.args, _layout)),
        "theirs": f"{peer.target}{map_arg((arguments, dict(peer.kwargs)), _layout)}",
    }
    return recorded(key, partial(_measure, gemm, sides, target))


def _layout(node: Node) -> Any:
    x = value(node)
    if not isinstance(x, torch.Tensor):
        return example(x)
    return x.dtype, tuple(map(example, x.shape)), tuple(map(example, x.stride()))


def equal_groups(gemm: GemmNode) -> list[int]:
    """Their offsets. Unless groups are whole rows, PyTorch may need them to start on aligned addresses."""
    a, count = value(gemm.operands[0]), example(value(gemm.offsets).shape[0])
    extent = example(a.shape[0 if gemm.splits_m else -1])
    step = 1 if gemm.splits_m and example(a.stride(1)) == 1 else 16
    return [(group + 1) * extent // count // step * step for group in range(count)]


def _measure(gemm: GemmNode, sides: list[Any], target: Target) -> Verdict:
    device = value(gemm.node).device
    operand_bytes = sum(example(value(x).numel()) * value(x).itemsize for x in gemm.operands)
    count = min(math.ceil(2 * target.l2_bytes / operand_bytes), _MOST_SETS)
    nodes: list[Node] = []
    map_arg([side[1:] for side in sides], nodes.append)
    layouts = {node: _layout(node) for node in nodes}

    def random(node: Node) -> Any:
        if not isinstance(layouts[node], tuple):
            return layouts[node]
        dtype, shape, strides = layouts[node]
        if node is gemm.offsets:
            return torch.tensor(equal_groups(gemm), dtype=dtype, device=device)
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        memory = torch.empty(span, dtype=dtype, device=device)
        memory = memory.normal_(generator=generator) if dtype.is_floating_point else memory.fill_(1)
        return memory.as_strided(shape, strides)

    with unset_fake_temporarily(), _disable_current_modes(), torch.cuda.device(device), torch.no_grad():
        generator = torch.Generator(device).manual_seed(0)  # The user's own sequence must not change.
        sets = [{node: random(node) for node in layouts} for _ in range(count)]

        def rotating(function: Any, args: Any, kwargs: Any) -> Rotating:
            given: Any = [map_arg((args, kwargs), tensors.__getitem__) for tensors in sets]
            return Rotating([partial(function, *args, **kwargs) for args, kwargs in given])

        with torch.autocast("cuda", enabled=False):
            times = time_alternating(dict(enumerate(rotating(*side) for side in sides)), _ROUNDS)
    return Verdict(*times.values())
