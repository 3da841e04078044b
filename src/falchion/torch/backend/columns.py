"""The ATen operations that rearrange or reduce a result's columns, as gated activations and heads need.

Each is replayed on the tracer, which refuses those that a kernel cannot do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.core.fold import MAX_SHORT_REDUCTION
from falchion.fusion import functions as fl
from falchion.torch.backend.nodes import aten, value
from falchion.torch.fake import same_shape

REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim)
TARGETS = (aten.slice.Tensor, aten.cat.default, aten.permute.default, *REDUCTIONS)


def is_supported(node: Node, gemm: Node) -> bool:
    """Whether it is one of `TARGETS`, and acts on the last axis alone or leaves it alone."""
    args: Any = node.args
    source = value(node.all_input_nodes[0])
    last = (-1, source.ndim - 1)
    if node.target not in TARGETS or node.kwargs or not source.ndim or not is_concrete_int(source.shape[-1]):
        return False
    if node.target is aten.permute.default:
        return source.ndim > value(gemm).ndim and args[1][-1] in last
    if node.target is aten.slice.Tensor:
        return _half(node) is not None
    if node.target is aten.cat.default:
        parts = [value(x) for x in args[0]]
        is_alike = all(x.dtype == source.dtype and same_shape(x.shape, source.shape) for x in parts)
        return len(parts) == 2 and is_alike and len(args) == 2 and args[1] in last
    is_short = 1 < int(source.shape[-1]) <= MAX_SHORT_REDUCTION and source.is_floating_point()
    return is_short and len(args) == 3 and args[2] and args[1] in [[axis] for axis in last]


def _half(node: Node) -> tuple[int, int] | None:
    """Which half of the columns a slice takes, and its step."""
    args: Any = node.args
    source, axis, *bounds = args
    shape = value(source).shape
    if axis not in (-1, len(shape) - 1) or len(bounds) < 2 or len(node.all_input_nodes) > 1:
        return None
    n = int(shape[-1])
    halves = [range(n // 2), range(n // 2, n), range(0, n, 2), range(1, n, 2)]
    taken = range(n)[slice(*bounds)]
    return (halves.index(taken) % 2, 1 + halves.index(taken) // 2) if taken in halves and n % 2 == 0 else None


def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    args: Any = node.args
    if node.target is aten.cat.default:
        return fl.concatenate([values[x] for x in args[0]], -1)
    x = values[args[0]]
    if node.target is aten.permute.default:
        return fl.permute(x, tuple(args[1]))
    if node.target is aten.slice.Tensor:
        part, step = _half(node) or (0, 0)
        return fl.split(x, 2, -1)[part] if step == 1 else x[..., part::2]
    total = fl.sum(x, -1, keepdims=True)
    return total * (1 / int(value(args[0]).shape[-1])) if node.target is aten.mean.dim else total


def fixed(shape: Sequence[Any]) -> tuple[int, ...] | None:
    """As `fl.reshape` takes it. A recipe holds no symbols, so there is room for only one dynamic size."""
    sizes = tuple(int(size) if is_concrete_int(size) else -1 for size in shape)
    return sizes if sizes.count(-1) <= 1 else None
