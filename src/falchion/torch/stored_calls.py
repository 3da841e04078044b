"""A call with any recipe, as operators take it: tensors, scalars, and text for all that is constant."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from falchion.core.config import Config
from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.version import __version__
from falchion.fusion.dynamo import in_dynamo
from falchion.fusion.recipe import Recipe
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.signature import INT64, too_large
from falchion.torch.fake import Invocation
from falchion.torch.sites import CallSite

_HOOKS = ("epilogue", "prologue_a", "prologue_b")
_KEYWORDS = (*_HOOKS, "out_dtype", "precision", "like_cudnn", "device", "config", "notes")


# The operator has a list for each, since torch.export cannot save one of mixed scalars.
_KINDS: Any = (torch.Tensor, (bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat))


def sorted_args(args: Mapping[str, Any]) -> tuple[tuple[str, ...], list[list[Any]]]:
    """The tensors, bools, ints and floats, and their names in that order."""
    groups: list[dict[str, Any]] = [{} for _ in _KINDS]
    for name, given in args.items():
        x = given.item() if isinstance(given, np.generic) else given
        fitting = [group for group, kind in zip(groups, _KINDS, strict=True) if isinstance(value_of(x), kind)]
        if not fitting:
            raise ArgumentTypeError(f"args[{name!r}] is a {type(x).__name__}; expected a tensor or a number")
        if not in_dynamo() and type(x) is int and x not in INT64:
            raise too_large(f"args[{name!r}]", x)
        fitting[0][name] = x
    return tuple([name for group in groups for name in group]), [list(group.values()) for group in groups]


def call_text(operation: str, names: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """All that is constant about a call. As a string it survives Inductor's caches and torch.export.

    It ends with the release, which nothing reads. That puts the release in the key of PyTorch's cache of
    backward graphs, so that an upgrade does not reuse a gradient that another release derived.
    """

    def plain(value: Any) -> Any:
        return value.text if isinstance(value, Recipe) else as_dtype(value, "out_dtype").name

    text = json.dumps([operation, names, keywords, __version__], separators=(",", ":"), default=plain)
    parse_call(text)
    return text


@functools.lru_cache(maxsize=4096)
def parse_call(text: str) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    operation, names, given, *_ = frozen(json.loads(text))
    if operation not in DEFINITIONS or not given.keys() <= {*_KEYWORDS, *DEFINITIONS[operation].keywords}:
        raise ArgumentError(
            f"got {operation!r} with the keywords {list(given)}; "
            f"expected one of {list(DEFINITIONS)}, with its own keywords or those among {list(_KEYWORDS)}"
        )
    keywords = {key: Recipe.parse(x) if x and key in _HOOKS else frozen(x) for key, x in given.items()}
    return operation, names, keywords


@functools.lru_cache(maxsize=4096)
def site_of(call: str) -> CallSite:
    """Its constants are a gradient's shape, and how many of the scalars are bools and how many ints."""
    operation, names, given = parse_call(call)
    keywords = {name: value for name, value in given.items() if name != "like_cudnn"}
    if "config" in keywords:
        keywords["config"] = Config(**keywords["config"])

    def describe(*given: Any, scalars: Sequence[Any] = ()) -> Invocation:
        *tensors, shape, _, _ = given
        values = [*tensors, *scalars]
        count = len(values) - len(names)
        args = dict(zip(names, values[count:], strict=True))
        return Invocation(operation, *values[:count], *[shape] * bool(shape), args=args, **keywords)

    return CallSite(describe, given.get("like_cudnn", False))


def run_fused(
    tensors: list[Any], bools: list[bool], ints: list[int], floats: list[float], shape: list[int], call: str
) -> list[torch.Tensor]:
    return site_of(call)(tensors, tuple(shape), len(bools), len(ints), scalars=[*bools, *ints, *floats])


SCHEMA = (
    "(Tensor[] tensors, bool[] bools, SymInt[] ints, float[] floats, SymInt[] shape, str call) -> Tensor[]"
)


def value_of(x: Any) -> Any:
    return x.meta["val"] if isinstance(x, torch.fx.Node) else x
