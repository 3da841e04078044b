"""`vmap`: one call for the whole batch, if the epilogue cannot tell, and otherwise one for each sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from falchion.fusion.operations import OPERATIONS
from falchion.fusion.recipe import Recipe
from falchion.jax.calls import CALL, Call

_POINTWISE = {*OPERATIONS, "astype", "bitcast", "overwrite", "cuda"} - {"take"}


def _batched(given: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[int]]:
    is_mapped = [axis is not None for axis in axes]
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(given, axes, strict=True)]
    # What would be refused for one sample might pass, and mean something else, with the batch's axis.
    sample = [jax.ShapeDtypeStruct(x.shape[on:], x.dtype) for x, on in zip(arrays, is_mapped, strict=True)]
    call.read(call.layouts(sample)).request()
    is_pointwise = call.epilogue is None or (
        isinstance(call.epilogue, Recipe) and all(step[0] in _POINTWISE for step in call.epilogue.steps)
    )
    at_once = {"matmul": _as_batch_axis, "conv2d": _as_more_images}.get(call.operator.name)
    results = at_once(call, arrays, is_mapped) if at_once and is_pointwise else None
    if results is None:

        def one_sample(own: Sequence[Any]) -> list[Any]:
            return call(*[whole if x is None else x for x, whole in zip(own, arrays, strict=True)])

        results = jax.lax.map(
            one_sample, [x if on else None for x, on in zip(arrays, is_mapped, strict=True)]
        )
    return results, [0] * len(results)


def _as_batch_axis(call: Call, arrays: list[Any], is_mapped: list[bool]) -> list[Any] | None:
    ranks = [x.ndim - on for x, on in zip(arrays, is_mapped, strict=True)]
    # w @ x is x @ w.T, whose rows are the samples.
    if ranks[:2] == [2, 1] and is_mapped[:2] == [False, True]:
        swapped = replace(call, transposed=(False, not call.transposed[0]))
        return _as_batch_axis(swapped, [arrays[1], arrays[0], *arrays[2:]], [True, False, *is_mapped[2:]])
    are_rows = ranks[:2] == [1, 2] and is_mapped[:2] == [True, False]
    if not any(is_mapped[:2]) or (1 in ranks[:2] and not are_rows):
        return None
    rank = 1 if are_rows else max(ranks[:2])
    pairs = zip(arrays, ranks, is_mapped, strict=True)
    return call(*[jnp.expand_dims(x, range(1, 1 + rank - own)) if on else x for x, own, on in pairs])


def _as_more_images(call: Call, arrays: list[Any], is_mapped: list[bool]) -> list[Any] | None:
    x, w, *args = arrays
    if any(is_mapped[1:]) or any(arg.ndim == 4 and len(arg) > 1 for arg in args):
        return None
    results = call(x.reshape(len(x) * x.shape[1], *x.shape[2:]), w, *args)
    return [y.reshape(*x.shape[:2], *y.shape[1:]) for y in results]


batching.primitive_batchers[CALL] = _batched
