"""Tells, without running it, whether a function would trace as it did before.

A fingerprint holds the function's code and everything that the code can reach. Only what is immutable and
known to be pure has one: a stale result is far worse than tracing again.
"""

import builtins
import dis
import math
import operator
import struct
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial, reduce
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from falchion.core.dtypes import DTYPES, DType
from falchion.fusion import functions
from falchion.fusion.recipe import Recipe
from falchion.fusion.tracer import Pretraced
from falchion.fusion.value import Value

_PURE_BUILTINS = (
    "abs all any bool dict enumerate float int isinstance len list map max min pow range reversed round "
    "slice sorted str sum tuple zip TypeError ValueError"
)
_PURE = [
    *(getattr(functions, name) for name in [*functions.__all__, "unless_zero"]),
    *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
    *(value for name, value in vars(math).items() if callable(value) and not name.startswith("_")),
    *(value for value in vars(np).values() if isinstance(value, np.ufunc)),
    *(dtype.numpy.type for dtype in DTYPES),
    *(dtype.numpy for dtype in DTYPES),
    *(operator.add, operator.mul, partial, reduce, Value),
]
_PURE_IDS = frozenset(map(id, _PURE))  # The list keeps them alive, so their ids are theirs alone.
_PLAIN_TYPES = frozenset({int, bool, str, type(None), DType, Pretraced})
_NUMPY_SCALARS = frozenset(dtype.numpy.type for dtype in DTYPES)
_FOREIGN_DTYPES = frozenset({("torch", "dtype"), ("jax", "_ScalarMeta")})
# These reach or change state that no name leads to.
_OPAQUE_INSTRUCTIONS = frozenset(
    {"IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR"}
)
_float_bits = struct.Struct("d").pack


class _Opaque(Exception):
    """Something that the function can reach may change unseen."""


class _Reference(NamedTuple):
    """A name and the attributes read from it, as in `fl.gelu`."""

    name: str
    cell: int | None  # Its place in the closure, or None for a global.
    attributes: tuple[str, ...]


def fingerprint(fn: Any) -> Hashable | None:
    """Equal for two calls only if `fn` would trace the same. None means that only tracing can tell."""
    try:
        return _token(fn, ())
    except (_Opaque, RecursionError):
        return None


def _token(value: Any, callers: tuple[FunctionType, ...]) -> Hashable:
    if id(value) in _PURE_IDS:
        return id(value)
    kind: Any = type(value)
    if kind is FunctionType:
        return _function_token(value, callers)
    if kind is Recipe:
        return kind, value.text
    if kind in _PLAIN_TYPES:
        return kind, value
    if kind is float:
        return _float_bits(value)
    if kind is tuple:
        return kind, *[_token(item, callers) for item in value]
    if kind in _NUMPY_SCALARS:
        return kind, value.tobytes()
    if kind is partial:
        parts = value.func, value.args, tuple(value.keywords.items()), tuple(vars(value).items())
        return kind, _token(parts, callers)
    if (kind.__module__.partition(".")[0], kind.__name__) in _FOREIGN_DTYPES:
        return kind, value
    raise _Opaque


def _function_token(fn: FunctionType, callers: tuple[FunctionType, ...]) -> Hashable:
    if fn in callers:
        return FunctionType, callers.index(fn)
    callers += (fn,)
    code = fn.__code__
    references = _references(code)
    if references is None:
        raise _Opaque
    tokens: list[Hashable] = [code]
    for name, cell, attributes in references:
        try:
            if cell is not None:
                value = fn.__closure__[cell].cell_contents  # type: ignore[index]
            else:
                value = fn.__globals__[name] if name in fn.__globals__ else vars(builtins)[name]
            for attribute in attributes:
                # A module or an object may change freely, if all that is read of it is a stored value.
                if attribute not in getattr(value, "__dict__", ()):
                    break
                value = getattr(value, attribute)
        except (AttributeError, KeyError, ValueError):  # The name is not bound.
            raise _Opaque from None
        tokens.append(_token(value, callers))
    if fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__:
        parts = fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items()), tuple(fn.__dict__.items())
        tokens.append(_token(parts, callers))
    return tuple(tokens)


@lru_cache(maxsize=1024)
def _references(code: CodeType) -> tuple[_Reference, ...] | None:
    """Everything outside itself that the code names, or None if it can reach more than that."""
    found: list[_Reference] = []
    follows = False  # Whether the last instruction left the value of found[-1] on the stack.
    for op, name in _instructions(code):
        reads_attribute = op in ("LOAD_ATTR", "LOAD_METHOD")
        free = op.endswith("_DEREF") and name in code.co_freevars
        if (
            op in _OPAQUE_INSTRUCTIONS
            or (reads_attribute and name[0] == "_")
            or (free and op != "LOAD_DEREF")
        ):
            return None
        if free or op == "LOAD_GLOBAL":
            found.append(_Reference(name, code.co_freevars.index(name) if free else None, ()))
            follows = True
        elif reads_attribute and follows:
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, name))
        else:
            follows = False
    return tuple(dict.fromkeys(found))


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Those of nested functions and comprehensions too."""
    yield from ((i.opname, i.argval) for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
