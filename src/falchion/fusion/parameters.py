"""A user's function takes accum or an operand first. Its other parameters are looked up by name."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import FunctionType
from typing import Any, NamedTuple

from falchion.core.errors import ArgumentError, ArgumentTypeError, did_you_mean
from falchion.fusion.dynamo import in_dynamo


class Role(NamedTuple):
    """What messages call a user's function, and its first parameter."""

    name: str
    value: str


EPILOGUE = Role("the epilogue", "accum")


def named_parameters(fn: Any) -> tuple[list[Parameter], bool]:
    """Those that are looked up by name, and whether any other name will do as well."""
    try:
        body = getattr(fn, "forward", fn)  # An `nn.Module`'s own signature takes any name.
        return _after_the_first(list(inspect.signature(body).parameters.values()))
    except (TypeError, ValueError):
        return [], False


def _after_the_first(parameters: Sequence[Parameter]) -> tuple[list[Parameter], bool]:
    named = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters[1:])


def call_by_name(fn: Callable[..., Any], accum: Any, values: dict[str, Any], role: Role = EPILOGUE) -> Any:
    """Gives `accum` to the first parameter, and the others their values by name."""
    if in_dynamo():  # It cannot trace `inspect`. Python's own errors will do.
        return fn(accum, **values)
    if type(fn) is FunctionType and not fn.__dict__ and not fn.__code__.co_posonlyargcount:
        own = fn.__code__.co_varnames[: fn.__code__.co_argcount]
        if own and set(own[1:]) == values.keys() and not fn.__code__.co_kwonlyargcount:
            return fn(accum, **values)  # The usual case, without the cost of `inspect`.
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return fn(accum, **values)
    if not parameters or parameters[0].kind > Parameter.VAR_POSITIONAL:
        raise ArgumentTypeError(
            f"{role.name} has no positional parameter; expected the first to take {role.value}"
        )
    named, takes_any = _after_the_first(parameters)
    first, names = parameters[0].name, [p.name for p in named]
    for name in values:
        if name not in names and (name == first or not takes_any):
            raise ArgumentError(
                f"args has {name!r}, but after {first!r} {role.name} takes {names}"
                + did_you_mean(name, [other for other in names if other not in values])
            )
    missing = [p.name for p in named if p.name not in values and p.default is p.empty]
    if missing:
        raise ArgumentError(f"{role.name} needs {missing}, but args has {list(values)}")
    positional = [values.pop(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]
    return fn(accum, *positional, **values)
