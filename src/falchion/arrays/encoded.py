"""`fl.blocked` and `fl.packed`: an array of any framework, and a note on how to read it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from falchion.arrays import READERS, reader_for
from falchion.arrays.base import Form, Kind, Layout, Reading
from falchion.core.blocked import NIBBLES, Encoding
from falchion.core.dtypes import INT8
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.fusion.shaping import axes_of, integers

T = TypeVar("T")


def swapped(axes: Sequence[T]) -> tuple[T, ...]:
    """With the last two exchanged."""
    return (*axes[:-2], *axes[-2:][::-1])


class Note(NamedTuple):
    """How to read an array. Compiled programs store it as a list."""

    sizes: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()  # As they are stored.
    nibbles: str | None = None
    is_transposed: bool = False  # Not every framework can exchange two axes without a copy.

    def shape_of(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        """As the array reads, with whole blocks."""
        shape = list(stored)
        for size, axis in zip(self.sizes, axes_of(self.axes, tuple(shape), "the axis"), strict=True):
            shape[axis] = shape[axis] * size
        return swapped(shape) if self.is_transposed else tuple(shape)

    def applied_to(self, layout: Layout, name: str) -> Layout:
        if self.nibbles and layout.dtype not in INT8:
            raise ArgumentTypeError(f"{name} is packed in {layout.dtype.numpy}; expected int8 or uint8")
        given = dict(zip(axes_of(self.axes, layout.shape, f"the axis of {name}"), self.sizes, strict=True))
        blocks = tuple(given.get(axis, 1) for axis in range(len(layout.shape)))
        if self.is_transposed:
            layout = layout._replace(shape=swapped(layout.shape), strides=swapped(layout.strides))
            blocks = swapped(blocks)
        return layout._replace(encoding=Encoding(blocks, self.nibbles)) if given else layout


class Encoded:
    def __init__(self, array: Any, note: Note) -> None:
        self.array, self.note = array, note

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.note.shape_of(self.array.shape)

    @property
    def T(self) -> "Encoded":
        if len(self.shape) > 2:
            raise ArgumentError(f".T would reverse all the axes of {self.shape}; expected .mT")
        return self.mT

    @property
    def mT(self) -> "Encoded":
        sizes, axes, nibbles, is_transposed = self.note
        return Encoded(self.array, Note(sizes, axes, nibbles, not is_transposed))


def bare(x: Any) -> Any:
    """The array as it is stored, if it is packed or blocked."""
    return x.array if isinstance(x, Encoded) else x


def as_bytes(array: Any) -> Any:
    """e8m0 and pairs of fp4 are read as uint8, in which most checkpoints store them."""
    name = str(getattr(array, "dtype", ""))
    if name in ("torch.float8_e8m0fnu", "torch.float4_e2m1fn_x2"):
        import torch

        return array.view(torch.uint8)
    return array.view("uint8") if name == "float8_e8m0fnu" else array


def blocked(values: Any, size: int | Sequence[int], axis: int | Sequence[int]) -> Encoded:
    """An argument in which each of `values` serves `size` neighbours along `axis`, or a tuple of each.

    It is `numpy.repeat(values, size, axis)`, never stored, and the last block may be short.
    """
    sizes, axes = integers(size, "the size of fl.blocked"), integers(axis, "the axis of fl.blocked")
    if not sizes or len(sizes) != len(axes) or min(sizes) < 1:
        raise ArgumentError(f"fl.blocked got size {size!r} and axis {axis!r}; expected a positive size each")
    if max(sizes) > MAX_EXTENT:
        raise ArgumentError(f"fl.blocked got size {size!r}; expected at most {MAX_EXTENT}")
    return Encoded(values, Note(sizes, axes))


def packed(values: Any, dtype: str, axis: int) -> Encoded:
    """An operand whose bytes each hold two neighbours along `axis`, low nibble first.

    dtype  "int4", "uint4" or "e2m1", which is fp4
    """
    axes = integers(axis, "the axis of fl.packed")
    if not isinstance(dtype, str) or dtype.lower() not in NIBBLES or len(axes) != 1:
        raise ArgumentError(
            f"fl.packed got {dtype!r} and axis {axis!r}; expected one of {list(NIBBLES)}, and one axis"
        )
    return Encoded(as_bytes(values), Note((2,), axes, dtype.lower()))


class EncodedKind(Kind):
    def read(self, array: Any, stream: int | None) -> Reading:
        kind = type(array.array)
        if kind is Encoded:
            raise ArgumentTypeError("it is packed or blocked twice")
        address, form, loan = (READERS.get(kind) or reader_for(kind))(array.array, stream)
        return address, (self, form, array.note), loan

    def framework(self, form: Form) -> Kind:
        kind: Kind = form[1][0]
        return kind

    def layout(self, form: Form, name: str) -> Layout:
        note: Note = form[2]
        return note.applied_to(self.framework(form).layout(form[1], name), name)


READERS[Encoded] = EncodedKind().read
