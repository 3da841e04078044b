"""Sums over all of a GEMM's rows, which its epilogue can compute: bias gradients and batch norm's statistics.

Inductor would read the whole result again for them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from falchion.fusion import functions as fl
from falchion.torch.backend.nodes import (
    CAST,
    RESHAPES,
    add_call,
    aten,
    is_pointwise,
    sizes_of,
    value,
)
from falchion.torch.backend.regions import Region, why_unfit
from falchion.torch.fake import same_shape

_MOMENTS = aten.var_mean.correction
_DEEPEST = 3  # Operations between a stored result and its sum.
_MOST_SUMS = 2


def with_sums(region: Region) -> Region:
    """Also computes the casts and views that lead to each sum. Inductor keeps those that have other users."""
    longer, narrow = region, [x for x in region.outputs if value(x).itemsize == 2 and not region.gemm.offsets]
    for chain in (x for output in narrow for x in _chains([output])):
        *steps, total = chain[1:]
        # A variance from sums can cancel. But where it would, a chunk's sum of bf16 squares is exact.
        is_exact = total.target is not _MOMENTS or value(chain[0]).dtype is torch.bfloat16
        if not (is_exact and _is_over_rows(region, total)):
            continue
        # If one sum needs more than the result, as in a norm's gradient, Inductor must read it anyway.
        for step in [x for x in steps if x not in longer.computed]:
            is_cast = step.target is CAST and value(step).dtype is torch.float32
            if not (is_cast or (step.target in RESHAPES and longer.keeps_columns(step))):
                return region
            longer = replace(longer, computed=[*longer.computed, step])
        longer = replace(longer, sums=[*longer.sums, total])
    return longer if len(longer.sums) <= _MOST_SUMS and not why_unfit(longer) else region


def _chains(chain: list[Node]) -> Iterator[list[Node]]:
    """Each short path that extends the chain to a sum."""
    for user in chain[-1].users:
        if user.target in (aten.sum.dim_IntList, _MOMENTS):
            yield [*chain, user]
        elif len(chain) <= _DEEPEST and (is_pointwise(user) or user.target in RESHAPES):
            yield from _chains([*chain, user])


def _channel_axis(region: Region, rank: int) -> int:
    return 1 if region.gemm.geometry else rank - 1


def _is_over_rows(region: Region, node: Node) -> bool:
    source, axes = value(node.args[0]), (*node.args, None)[1]
    is_biased = node.target is not _MOMENTS or node.kwargs.get("correction") == 0
    if not (is_biased and isinstance(axes, list) and source.is_floating_point()) or node.kwargs.get("dtype"):
        return False
    rows = set(range(source.ndim)) - {_channel_axis(region, source.ndim)}
    return {axis % source.ndim for axis in axes} == rows


def evaluate(region: Region, node: Node, x: Any) -> list[Any]:
    rank = 4 if region.gemm.geometry else len(region.rows) + 1
    axes = tuple(axis for axis in range(rank) if axis != _channel_axis(region, rank))
    if node.target is _MOMENTS:
        return [fl.sum(y, axes).astype("f64") for y in (x, x * x)]
    return [fl.sum(x, axes).astype(value(node).dtype)]


def reconnect(region: Region, stored: Node, results: list[Node]) -> None:
    """`stored` is any full result, and `results` are those of `evaluate`."""
    for node in region.sums:
        replacements = {node: results.pop(0)}
        if node.target is _MOMENTS:
            mean, square = replacements[node], results.pop(0)
            sizes = sizes_of(stored)
            del sizes[_channel_axis(region, len(sizes))]
            for size in sizes:
                mean, square = (add_call(aten.div.Tensor, x, size) for x in (mean, square))
            variance = add_call(aten.sub.Tensor, square, add_call(aten.mul.Tensor, mean, mean))
            both: Any = add_call(aten.clamp_min.default, variance, 0), mean
            replacements = {x: add_call(CAST, both[x.args[1]], value(x).dtype) for x in node.users}
        for old, new in replacements.items():
            shape = [1 if same_shape([size], [1]) else -1 for size in value(old).shape]
            old.replace_all_uses_with(add_call(aten.reshape.default, new, shape))
