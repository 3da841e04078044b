"""Graphs evaluated with NumPy, by the rules that kernels follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from falchion.core.dtypes import BOOL, E4M3, F32, F64, DType, as_dtype
from falchion.core.graph import Graph, Node, table_member
from falchion.fusion.operations import OPERATIONS, REDUCERS, Array, constant_value

_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(E4M3.numpy)


def convert(x: Array, dtype: DType) -> Array:
    """As `convert` in convert.cuh does."""
    source = as_dtype(x.dtype, "an array")
    if source is dtype:
        return x
    with np.errstate(all="ignore"):
        if dtype.is_float or dtype is BOOL:
            wide = x if dtype is BOOL else x.astype(np.float64 if dtype is F64 else np.float32)
            return np.asarray(np.clip(wide, -448, 448) if dtype is E4M3 else wide, dtype.numpy)
        limits = np.iinfo(dtype.numpy)
        if not source.is_float:
            return np.asarray(np.clip(x.astype(np.int64), limits.min, limits.max), dtype.numpy)
        # The highest int64 is not a float, so the upper limit is applied among integers.
        whole = np.maximum(np.rint(np.nan_to_num(x.astype(np.float64))), limits.min)
        return np.where(whole >= limits.max, limits.max, whole.astype(dtype.numpy))


def compute(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    """A row of the table, on operands that have the types its rule asks for."""
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float64) if x.dtype == F32.numpy else x for x in operands]
        return np.asarray(OPERATIONS[op].numpy(*wide), dtype.numpy)


def reduce(reduction: str, x: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    """Integer sums wrap, and float sums are in f64. An `indexed` node's value is a pair of arrays."""
    if REDUCERS[reduction].gives_index:
        x, index = x
        best = REDUCERS[reduction].combine.reduce(x, axes, keepdims=True)
        return np.asarray(
            index.astype(np.int64).min(axes, keepdims=keepdims, initial=2**31, where=(x == best) | (x != x))
        )
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
        if REDUCERS[reduction].is_shifted:
            wide = wide - wide.max(axes, keepdims=True)
        total = np.asarray(REDUCERS[reduction].combine.reduce(wide, axes, keepdims=keepdims))
        return total if x.dtype.kind == "f" else total.astype(x.dtype)


def evaluate(
    graph: Graph, accum: Array, inputs: Sequence[Array], scalars: Sequence[float], bound: Mapping[str, Array]
) -> list[Array]:
    """Each result, with the rank of `accum`, in its node's type or that of `reduce`. Inputs broadcast."""
    values: dict[int, Any] = {}
    halves = [accum]
    if fold := graph.fold:
        accum = accum.reshape(*accum.shape[:-1], *fold.columns)
        halves = list(np.moveaxis(accum, -2 if fold.halves == "inner" else -3, 0)) if fold.halves else [accum]
        accum = halves[0]

    def shape(halved: bool) -> tuple[int, ...]:
        return (*accum.shape[:-1], accum.shape[-1] // 2) if halved else accum.shape

    def whole(x: Any, halved: bool) -> Any:
        return x if isinstance(x, list) else np.broadcast_to(x, shape(halved))

    def value_of(node: Node, operands: list[Array]) -> Any:
        match node.op:
            case "accum":
                return halves[node.detail]
            case "indexed":
                return [whole(x, node.halved) for x in operands]
            case "reduce":
                return convert(reduce(node.code, whole(operands[0], node.halved), (-1,), True), node.dtype)
            case "input":
                return np.zeros((), node.dtype.numpy) if operands and not operands[0] else inputs[node.detail]
            case "scalar":
                return convert(
                    np.array(scalars[node.detail], None if node.dtype.is_float else np.int64), node.dtype
                )
            case "constant":
                return constant_value(node)
            case "index":
                count = np.arange(shape(node.halved)[node.detail], dtype=node.dtype.numpy)
                return count.reshape(len(count), *[1] * (-1 - node.detail))
            case "take":
                return np.take(bound[table_member(node.code)], operands[0], mode="clip")
            case "pick":
                return np.broadcast_to(operands[0], accum.shape)[..., node.detail :: 2]
            case "interleave":
                return np.stack([whole(x, True) for x in operands], -1).reshape(accum.shape)
            case "nibble":
                nibble = (operands[0] >> operands[1] % 2 * 4 & 15).astype(np.int8)
                if node.dtype is E4M3:
                    return _FP4[nibble]
                return (nibble ^ 8) - 8 if node.detail else nibble
            case "cast":
                x = operands[0]
                return x.astype(node.dtype.numpy) if node.detail else convert(x, node.dtype)
            case "bitcast":
                return operands[0].view(node.dtype.numpy)
        return compute(node.op, operands, node.dtype)

    # A value may be as large as the result, so each is dropped after its last use.
    last_use = {arg: position for position, node in enumerate(graph.nodes) for arg in node.args}
    last_use.update((result.node, -1) for result in graph.results)
    for position, node in enumerate(graph.nodes):
        values[position] = value_of(node, [values[arg] for arg in node.args])
        for arg in set(node.args):
            if last_use[arg] == position:
                del values[arg]

    results = []
    for result in graph.results:
        value = whole(values[result.node], result.halved)
        if result.reduction:
            value = reduce(result.reduction, value, result.axes, True)
        results.append(value[..., :1] if result.axes and not result.reduction else value)
    return results
