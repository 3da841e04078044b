"""Rewrites `fl.torch`'s operators as PyTorch's, before autograd, so that the backend sees inside them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional as F

from falchion.torch.activations import activated_by_torch
from falchion.torch.backend.nodes import FLOATS, example, traced
from falchion.torch.conv_ops import CONV2D
from falchion.torch.linear_ops import LINEAR, MLP
from falchion.torch.matmul_ops import MATMUL


def _linear(x: Any, weight: Any, bias: Any, activation: str | None) -> Any:
    return activated_by_torch(F.linear(x, weight, bias), activation)


def _mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, activation: str | None) -> Any:
    return F.linear(_linear(x, w1, b1, activation), w2, b2)


def _conv2d(x: Any, weight: Any, bias: Any, activation: Any, stride: Any, padding: Any, *others: Any) -> Any:
    return activated_by_torch(F.conv2d(x, weight, bias, stride, padding[::2] or "same", *others), activation)


_EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    MATMUL.operator: torch.matmul,
    LINEAR.operator: _linear,
    MLP.operator: _mlp,
    CONV2D.operator: _conv2d,
}


def inline_operators(root: GraphModule) -> None:
    for module in root.modules():  # Checkpointed regions are graphs of their own.
        if isinstance(module, GraphModule) and (nodes := list(filter(_has_equivalent, module.graph.nodes))):
            for node in nodes:
                _inline(node)
            module.recompile()


def _has_equivalent(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _EQUIVALENTS or node.kwargs:
        return False
    tensors: list[Any] = [traced(x) for x in (node, *node.all_input_nodes)]
    if not all(type(x) is FakeTensor and x.dtype in FLOATS for x in tensors):
        return False
    # PyTorch's operators refuse or mishandle some sizes that are zero or depend on data.
    if not all(example(size) for x in tensors for size in x.shape):
        return False
    if node.target is not CONV2D.operator:
        return True
    # PyTorch pads both sides alike, and its f32 convolutions would use TF32 where ours do not.
    arguments: Any = node.args
    stride, padding = arguments[4:6]
    has_padding = len(padding) == 4 and padding[::2] == padding[1::2] if padding else set(stride) == {1}
    return has_padding and not (tensors[0].is_cuda and tensors[0].dtype is torch.float32)


def _inline(node: Node) -> None:
    tracer, eager = GraphAppendingTracer(node.graph), traced(node)
    order = torch.contiguous_format if eager.is_contiguous() else torch.channels_last
    with node.graph.inserting_before(node):
        arguments = [Proxy(x, tracer) if isinstance(x, Node) else x for x in node.args]
        result = _EQUIVALENTS[node.target](*arguments).contiguous(memory_format=order).node
    result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
