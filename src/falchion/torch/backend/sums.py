"""Sums over all of a GEMM's rows, which its epilogue can compute: bias gradients and batch norm's statistics.

Inductor would read the whole result again for them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from falchion.fusion import functions as fl
from falchion.torch.backend import pointwise
from falchion.torch.backend.gemms import as_gemm
from falchion.torch.backend.nodes import (
    CAST,
    RESHAPES,
    add_call,
    aten,
    erase_if_unused,
    is_pointwise,
    is_tensor,
    sizes_of,
    value,
)
from falchion.torch.backend.regions import Region, is_stored_anyway, why_unfit
from falchion.torch.fake import same_shape

_MOMENTS = aten.var_mean.correction
_DEEPEST = 4  # Operations between a stored result and its sum.
_MOST_SUMS = 2


def with_sums(region: Region) -> Region:
    """Also computes the operations that lead to each sum. Inductor still runs those that have other users."""
    for node in sorted({y for x in region.outputs for y in _sums_of(x, _DEEPEST)}):
        chain = _chain(region, node) if not region.gemm.offsets and len(region.sums) < _MOST_SUMS else None
        if chain is not None:
            longer = replace(region, computed=[*region.computed, *chain], sums=[*region.sums, node])
            if _is_over_rows(longer, node) and not why_unfit(longer):
                region = longer
    return region


def _sums_of(node: Node, depth: int) -> list[Node]:
    sums = [user for user in node.users if user.target in (aten.sum.dim_IntList, _MOMENTS)]
    further = [user for user in node.users if depth and (is_pointwise(user) or user.target in RESHAPES)]
    return sums + [x for user in further for x in _sums_of(user, depth - 1)]


def _channel_axis(region: Region, rank: int) -> int:
    return 1 if region.gemm.geometry else rank - 1


def _is_over_rows(region: Region, node: Node) -> bool:
    source, axes = value(node.args[0]), (*node.args, None)[1]
    if node.target is _MOMENTS and node.kwargs.get("correction") != 0:
        return False
    # In wider types a variance needs Welford's method, and a sum saves less than it costs.
    if value(region.gemm.node).itemsize != 2 or not isinstance(axes, list) or node.kwargs.get("dtype"):
        return False
    rows = set(range(source.ndim)) - {_channel_axis(region, source.ndim)}
    return source.dtype != torch.bool and {axis % source.ndim for axis in axes} == rows


def _chain(region: Region, total: Node) -> list[Node] | None:
    """The operations that the epilogue must add to compute a sum's input, or None if it cannot."""
    gemm, chain, arrays = region.gemm.node, list[Node](), set[Node]()
    later, node = {gemm}, gemm  # What depends on this GEMM or a later one.
    while (node := node.next) is not total:
        if node.is_impure():
            return None
        later |= {node} if as_gemm(node) or not later.isdisjoint(node.all_input_nodes) else set()

    def visit(x: Node, depth: int) -> bool:
        if x in region.computed or x in chain or not is_tensor(x) or pointwise.constant(x) is not None:
            return True
        if x.target in RESHAPES:
            can_compute = x in later and replace(region, computed=[*region.computed, *chain]).keeps_columns(x)
        else:  # A comparison that is computed twice may have two results.
            can_compute = x.target not in pointwise.JUMPS and not pointwise.why_unsupported(x, gemm)
        is_full = same_shape([value(x).numel()], [value(gemm).numel()])
        if not (can_compute and is_full and depth) or (x not in later and is_stored_anyway(x)):
            arrays.update([x] * is_full)
            return x not in later
        return all(visit(y, depth - 1) for y in x.all_input_nodes) and not chain.append(x)  # type: ignore[func-returns-value]

    # A further array costs about what the sum would have cost Inductor.
    return chain if visit(total.all_input_nodes[0], 2 * _DEEPEST) and len(arrays) <= 1 else None


def evaluate(region: Region, node: Node, x: Any) -> list[Any]:
    rank = 4 if region.gemm.geometry else len(region.rows) + 1
    axes = tuple(axis for axis in range(rank) if axis != _channel_axis(region, rank))
    if node.target is _MOMENTS:
        # A variance from sums can cancel. But where it would, a chunk's sum is exact, and the rest is in f64.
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
            erase_if_unused(old)
