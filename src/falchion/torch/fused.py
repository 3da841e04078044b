"""The operator that runs any GEMM or convolution with any recipe."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from falchion.core.errors import ArgumentError
from falchion.torch.fake import Invocation
from falchion.torch.fused_autograd import with_gradient
from falchion.torch.registry import define
from falchion.torch.sites import CallSite
from falchion.torch.stored_calls import SCHEMA, call_text, run_fused, site_of, sorted_args, value_of

FUSED: Any = define(f"fused{SCHEMA}", run_fused, lambda *args: with_gradient(FUSED, *args), autocasts=False)


def _each_sample(info: Any, axes: Any, tensors: list[Any], *others: Any) -> tuple[list[Any], int]:
    """One call for each sample of `vmap`, since the epilogue must see a sample's own axes."""
    if not info.batch_size:
        raise ArgumentError("vmap was given an empty batch; a custom epilogue needs at least one sample")
    pairs = list(zip(tensors, axes[0], strict=True))
    samples = [
        FUSED([x if axis is None else x.select(axis, sample) for x, axis in pairs], *others)
        for sample in range(info.batch_size)
    ]
    return [torch.stack(results) for results in zip(*samples, strict=True)], 0


torch.library.register_vmap(FUSED, _each_sample)


def fused_arguments(
    operation: str,
    operands: Sequence[Any],
    *,
    args: Mapping[str, Any] | None = None,
    shape: Sequence[Any] = (),
    **keywords: Any,
) -> tuple[Any, ...]:
    """What `FUSED` takes to compute `fl.<operation>(*operands, args=args, **keywords)`, as a list.

    Functions are recipes, offsets are a third operand, and `shape` is that of a convolution's gradient.
    Tensors, scalars and sizes may be nodes of a graph. Unless the keywords say otherwise, the device
    follows the tensors, and the precision PyTorch's setting for TF32.
    """
    names, (tensors, *scalars) = sorted_args(args or {})
    return [*operands, *tensors], *scalars, list(shape), call_text(operation, names, keywords)


def add_node(
    graph: torch.fx.Graph, operation: str, operands: Sequence[Any], target: Any = FUSED, **keywords: Any
) -> list[torch.fx.Node]:
    """Adds such a call at the graph's insertion point. Returns a node for each result, with a fake value."""
    arguments = fused_arguments(operation, operands, **keywords)
    values: Any = torch.fx.node.map_arg(arguments, value_of)
    with values[0][0].fake_mode:
        results = target(*values)
    node = graph.call_function(target, arguments)
    items = [graph.call_function(operator.getitem, (node, position)) for position in range(len(results))]
    for each, value in zip((node, *items), (results, *results), strict=True):
        each.meta["val"] = value
    return items


def invocation_of(node: torch.fx.Node) -> tuple[CallSite, Invocation]:
    """What such a node calls, on its fake values."""
    values: Any = torch.fx.node.map_arg(node.args, value_of)
    tensors, bools, ints, floats, shape, call = values[:6]
    site = site_of(call)
    return site, site.describe(
        *tensors, tuple(shape), len(bools), len(ints), scalars=[*bools, *ints, *floats]
    )
