"""The operator that runs any product with any recipe. It has no gradient."""

import functools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError
from falchion.fusion.recipe import Recipe
from falchion.torch.product import FUNCTIONS, product
from falchion.torch.registry import define

_HOOKS = ("epilogue", "prologue_a", "prologue_b")
_GEOMETRY = ("stride", "padding", "dilation", "groups", "layout")
_KEYWORDS = {*_HOOKS, *_GEOMETRY, "out_dtype", "precision", "like_cudnn", "device"}


class _Call(NamedTuple):
    operation: str
    tensor_names: tuple[str, ...]  # Of the tensors that follow the operands.
    scalar_names: tuple[str, ...]
    keywords: dict[str, Any]


def call_text(
    operation: str, tensor_names: Sequence[str], scalar_names: Sequence[str], keywords: Mapping[str, Any]
) -> str:
    """All that is constant about a call. As a string it survives Inductor's caches and torch.export."""

    def plain(value: Any) -> Any:
        return value.text if isinstance(value, Recipe) else as_dtype(value, "out_dtype").name

    text = json.dumps([operation, tensor_names, scalar_names, keywords], separators=(",", ":"), default=plain)
    _parsed(text)
    return text


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> _Call:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    operation, tensor_names, scalar_names, given = frozen(json.loads(text))
    if operation not in FUNCTIONS or not given.keys() <= _KEYWORDS:
        raise ArgumentError(
            f"got {operation!r} with the keywords {list(given)}; "
            f"expected one of {list(FUNCTIONS)}, with keywords among {sorted(_KEYWORDS)}"
        )
    keywords = {key: Recipe.parse(x) if x and key in _HOOKS else frozen(x) for key, x in given.items()}
    return _Call(operation, tensor_names, scalar_names, keywords)


def _run(tensors: list[torch.Tensor], scalars: list[Any], shape: list[int], call: str) -> list[torch.Tensor]:
    operation, tensor_names, scalar_names, keywords = _parsed(call)
    count = len(tensors) - len(tensor_names)
    args = dict(zip(tensor_names + scalar_names, tensors[count:] + scalars, strict=True))
    operands = (*tensors[:count], tuple(shape)) if shape else tensors[:count]
    results = product(operation, *operands, args=args, **keywords)
    return list(results) if isinstance(results, tuple) else [results]


FUSED = define("fused(Tensor[] tensors, Scalar[] scalars, SymInt[] shape, str call) -> Tensor[]", _run)


def fused_arguments(
    operation: str,
    operands: Sequence[Any],
    *,
    args: Mapping[str, Any] | None = None,
    shape: Sequence[Any] = (),
    **keywords: Any,
) -> tuple[list[Any], list[Any], list[Any], str]:
    """What `FUSED` takes to compute `fl.<operation>(*operands, args=args, **keywords)`, as a list.

    Functions are recipes, offsets are a third operand, and `shape` is that of a convolution's gradient.
    Tensors, scalars and sizes may be nodes of a graph. Unless the keywords say otherwise, the device
    follows the tensors, and the precision PyTorch's setting for TF32.
    """
    args = args or {}
    tensors = {name: x for name, x in args.items() if isinstance(_value(x), torch.Tensor)}
    scalars = {name: x for name, x in args.items() if name not in tensors}
    text = call_text(operation, list(tensors), list(scalars), keywords)
    return [*operands, *tensors.values()], list(scalars.values()), list(shape), text


def add_node(
    graph: torch.fx.Graph, operation: str, operands: Sequence[Any], **keywords: Any
) -> list[torch.fx.Node]:
    """Adds such a call at the graph's insertion point. Returns a node for each result, with a fake value."""
    arguments = fused_arguments(operation, operands, **keywords)
    values: Any = torch.fx.node.map_arg(arguments, _value)
    with values[0][0].fake_mode:
        results = FUSED(*values)
    key = "val" if "val" in operands[0].meta else "example_value"
    node = graph.call_function(FUSED, arguments)
    items = [graph.call_function(operator.getitem, (node, position)) for position in range(len(results))]
    for each, value in zip((node, *items), (results, *results), strict=True):
        each.meta[key] = value
    return items


def _value(x: Any) -> Any:
    if isinstance(x, torch.fx.Node):
        return x.meta["val"] if "val" in x.meta else x.meta["example_value"]
    return x
