"""`fl.blocked` and `fl.packed`: an array of any framework, and a note on how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from falchion.arrays import READERS, reader_for
from falchion.arrays.base import Form, Kind, Layout, Reading
from falchion.core.blocked import Encoding
from falchion.core.dtypes import INT8
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.fusion.shaping import axes_of, integers


@dataclass(frozen=True, eq=False)
class Encoded:
    array: Any
    sizes: tuple[int, ...]
    axes: tuple[int, ...]
    nibbles: str | None = None


def blocked(values: Any, size: int | Sequence[int], axis: int | Sequence[int]) -> Encoded:
    """An argument in which each of `values` serves `size` neighbours along `axis`, or a tuple of each.

    It is `numpy.repeat(values, size, axis)`, never stored, and the last block may be short.
    """
    sizes, axes = integers(size, "the size of fl.blocked"), integers(axis, "the axis of fl.blocked")
    if not sizes or len(sizes) != len(axes) or min(sizes) < 1 or max(sizes) > MAX_EXTENT:
        raise ArgumentError(f"fl.blocked got size {size!r} and axis {axis!r}; expected a positive size each")
    return Encoded(values, sizes, axes)


def packed(values: Any, dtype: str, axis: int) -> Encoded:
    """An operand whose bytes each hold two neighbours along `axis`, low nibble first: "int4" or "uint4"."""
    axes = integers(axis, "the axis of fl.packed")
    if not isinstance(dtype, str) or dtype not in ("int4", "uint4") or len(axes) != 1:
        raise ArgumentError(f'fl.packed got {dtype!r} and axis {axis!r}; expected "int4" or "uint4", and one')
    return Encoded(values, (2,), axes, dtype)


class EncodedKind(Kind):
    def read(self, array: Any, stream: int | None) -> Reading:
        kind = type(array.array)
        if kind is Encoded:
            raise ArgumentTypeError("it is packed or blocked twice")
        address, form, loan = (READERS.get(kind) or reader_for(kind))(array.array, stream)
        return address, (self, form, array.sizes, array.axes, array.nibbles), loan

    def framework(self, form: Form) -> Kind:
        kind: Kind = form[1][0]
        return kind

    def layout(self, form: Form, name: str) -> Layout:
        _, inner, sizes, axes, nibbles = form
        layout = self.framework(form).layout(inner, name)
        if nibbles and layout.dtype not in INT8:
            raise ArgumentTypeError(f"{name} is packed in {layout.dtype.numpy}; expected int8 or uint8")
        given = dict(zip(axes_of(axes, layout.shape, f"the axis of {name}"), sizes, strict=True))
        blocks = tuple(given.get(axis, 1) for axis in range(len(layout.shape)))
        return layout._replace(encoding=Encoding(blocks, nibbles))


READERS[Encoded] = EncodedKind().read
