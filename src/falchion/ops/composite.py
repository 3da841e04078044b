"""Operands that are made of several arrays. One takes the operand's slot, and the others travel in `args`."""

from collections.abc import Mapping
from typing import Any

# Their keys in `args`. No function can have a parameter of such a name.
SCALING = ("scales", "zeros")
PARTS = frozenset(f"{operand}.{part}" for operand in "ab" for part in (*SCALING, "rows", "columns"))


class Composite:
    def split(self) -> tuple[Any, dict[str, Any]]:
        """What takes the operand's slot, and the other arrays by name."""
        raise NotImplementedError


def split_operands(arrays: list[Any], args: Any) -> Any:
    """Replaces any composite among the first two arrays, and returns `args` with its parts at the end."""
    for side in (0, 1):
        if isinstance(arrays[side], Composite) and (args is None or isinstance(args, Mapping)):
            arrays[side], parts = arrays[side].split()
            args = {**(args or {}), **{f"{'ab'[side]}.{name}": x for name, x in parts.items()}}
    return args


def scaling_of(args: Mapping[Any, Any], name: str) -> dict[str, Any]:
    """Empty unless the operand with this name is scaled."""
    return {part: args[f"{name}.{part}"] for part in SCALING if f"{name}.{part}" in args}
