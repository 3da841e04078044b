"""How users spell types and shapes, in every command and in workload files."""

import re
from contextlib import suppress

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError

TYPES = ("bf16", "f16", "e4m3", "int8", "tf32", "f32", "f64")
LAYOUTS = ("rc", "rr", "cr", "cc")
_ALIASES = {"fp8": "e4m3", "fp16": "f16", "half": "f16", "fp32": "f32", "fp64": "f64", "double": "f64"}
_SIZE = re.compile(r"([1-9][0-9]{0,9})(?:\.\.([1-9][0-9]{0,9}))?")
_SEPARATOR = re.compile("[x\N{MULTIPLICATION SIGN}*,;]")

Range = tuple[int, int]  # The smallest and the largest size.


def type_name(text: str) -> str:
    """The name that `TYPES` has for it. What is no type is left for the caller to refuse."""
    name = _ALIASES.get(text.lower(), text.lower())
    with suppress(ArgumentTypeError):
        name = as_dtype(name, "type").name
    return "int8" if name in ("i8", "s8") else name


def ranges(shape: str) -> list[Range]:
    """The sizes of a shape such as 1..64x128x256. Empty if it is not a shape."""
    shape = shape.lower().strip("()[] ")
    # One kind of separator throughout, so that 4,096x64 is not read as three sizes.
    separator = _SEPARATOR.search(shape)
    sizes = [_SIZE.fullmatch(part.strip()) for part in shape.split(separator[0] if separator else None)]
    return [(int(size[1]), int(size[2] or size[1])) for size in sizes if size] if all(sizes) else []


def sizes(shape: str) -> tuple[int, ...]:
    """Those of a shape that may have no range."""
    found = ranges(shape)
    if not found or any(low != high for low, high in found):
        raise ArgumentError(f"{shape!r} is not a shape; expected fixed sizes with x between them")
    return tuple(size for size, _ in found)
