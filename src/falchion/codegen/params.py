"""A kernel's parameters, declared once: the C++ struct and the packed bytes both come from here."""

import dataclasses
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from falchion.core.blocked import Blocked
from falchion.core.convolution import Window
from falchion.core.dtypes import I32, I64, DType
from falchion.core.graph import Graph
from falchion.core.prologue import Bound
from falchion.core.tensor import Tensor, ceil_div
from falchion.lowering.im2col import PixelColumns, PixelRows

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
MAX_PARAMETER_BYTES = 32764  # From CUDA 12.1 on.


class Constant(NamedTuple):
    """A number, or an array of them, that is known when the call is prepared."""

    dtype: DType
    value: int | tuple[int, ...]


class Divisor(NamedTuple):
    """What `divide` in divide.cuh needs: n // value is n * multiplier >> shift for every n below 2**31."""

    value: int
    multiplier: int
    shift: int


class Scalar(NamedTuple):
    """The call's scalar number `position`, patched in at each launch."""

    dtype: DType
    position: int


class Pointer(NamedTuple):
    """The address of a tensor's first element, patched in at each launch."""

    tensor: Tensor
    writable: bool = False


@dataclass(unsafe_hash=True)
class TensorMap:
    """A tiled TMA descriptor. The driver encodes it; its address is patched in at each launch."""

    tensor: Tensor  # With aligned rows.
    box: tuple[int, int]  # Rows and columns; with none, the map stays blank.
    round_to_tf32: bool = False
    depth: int = dataclasses.field(default=1, kw_only=True)  # The box's extent along the next axis.

    # As the driver takes them: innermost axis first.
    @property
    def extents(self) -> tuple[int, ...]:
        return self.tensor.shape[::-1]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """Of every axis but the innermost."""
        tensor = self.tensor
        shape, strides, size = tensor.shape, tensor.strides, tensor.dtype.size
        return tuple([strides[i] * size if shape[i] > 1 else 0 for i in range(len(shape) - 2, -1, -1)])

    @property
    def swizzle_bytes(self) -> int:
        """The width of a box's rows: 32, 64 or 128, or 16 for no swizzle."""
        return self.box[1] * self.tensor.dtype.size


@dataclass(unsafe_hash=True)
class Im2colMap(TensorMap):
    """Of an NHWC image. A box's rows are successive positions of the windows, all at one tap."""

    windows: tuple[Window, ...] = ()

    # As the driver takes them: width, then height.
    @property
    def lower_corner(self) -> tuple[int, ...]:
        return tuple(window.lowest for window in reversed(self.windows))

    @property
    def upper_corner(self) -> tuple[int, ...]:
        return tuple(map(Window.upper_corner, reversed(self.windows), self.extents[1:3]))

    @property
    def traversal_strides(self) -> tuple[int, ...]:
        return (1, *(window.stride for window in reversed(self.windows)), 1)


@dataclass(unsafe_hash=True)
class GroupMap(TensorMap):
    """Of one matrix. Its outer axis is the row from which rows are counted: see load/groups_tma.cuh."""

    @property
    def extents(self) -> tuple[int, ...]:
        rows, columns = self.tensor.shape[-2:]
        return columns, rows, rows

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return super().byte_strides[:1] * 2


class Packed(NamedTuple):
    """A member that has been taken apart in advance, so that many blocks can share the work."""

    field: "_Field"
    values: tuple[int, ...]
    patched: tuple[Any, ...]

    @staticmethod
    def of(member: "Member") -> "Packed":
        values: list[int] = []
        patched: list[Any] = []
        return Packed(_field(member, values, patched), tuple(values), tuple(patched))


Member: TypeAlias = (
    "Constant | Divisor | Scalar | Pointer | TensorMap | Packed | Mapping[str, Member] | list[Member]"
)


# These caches are small, since entries that live long bring on full garbage collections.
int32 = lru_cache(maxsize=128)(partial(Constant, I32))
int64 = lru_cache(maxsize=128)(partial(Constant, I64))


@lru_cache(maxsize=128)
def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, ceil_div(2**shift, value), shift)


def strided(tensor: Tensor, writable: bool = False) -> dict[str, Member]:
    """What `address_of` in schedule/work.cuh needs. The stride of a size-1 axis could be anything."""
    *batch, row, column = [stride if extent > 1 else 0 for extent, stride in tensor.axes]
    rows: dict[str, Member] = {"row_stride": int64(row)}
    if isinstance(tensor, PixelRows):
        extents, strides = zip(*tensor.pixel_axes, strict=True)
        rows = {"pixel_strides": int64(strides), "pixels": [divisor(extent) for extent in extents]}
    if isinstance(tensor, Blocked):
        rows["blocks"] = [divisor(block) for block in tensor.blocks]
    columns: Member = int64(column)
    if isinstance(tensor, PixelColumns):
        (_, image), (pixels, pixel) = tensor.pixel_axes
        columns = {"image_stride": int64(image), "pixel_stride": int64(pixel), "pixels": divisor(pixels)}
    return {
        "data": Pointer(tensor, writable),
        "batch_strides": int64(tuple(batch)),
        **rows,
        "column_stride": columns,
    }


def scalar_members(graph: Graph) -> dict[str, Member]:
    return {n.scalar_name: Scalar(n.dtype, n.detail) for n in graph.nodes if n.op == "scalar"}


def bound_members(bound: Sequence[Bound]) -> dict[str, Member]:
    """What an edited header finds in `p.bound`."""
    return {"bound": {x.name: _bound_member(x) for x in bound}} if bound else {}


def _bound_member(bound: Bound) -> Member:
    if not isinstance(bound.value, Tensor):
        return Scalar(*bound.value)
    tensor = bound.value
    axes = {"shape": int64(tensor.shape), "strides": int64(tensor.strides)} if tensor.shape else {}
    return {"data": Pointer(tensor, bound.writable), "size": int64(tensor.elements), **axes}


# A member without its values: its C++ type or a struct's (name, field) pairs, the `struct` module's code for
# one element, and an array's length. The code of what a device fills in is padding.
_Field: TypeAlias = tuple[Any, str, int | None]
_INT, _LONG = ("i32", "i", None), ("i64", "q", None)
_TENSOR_MAP = "TensorMap", f"{TENSOR_MAP_BYTES}x", None
_DIVISOR = (("value", _INT), ("multiplier", ("u32", "I", None)), ("shift", _INT)), "", None


def _field(member: Any, values: list[int], patched: list[Any]) -> _Field:
    """Also collects the constants' values, and the members that a device fills in."""
    kind = type(member)
    if kind is dict:
        fields: list[tuple[str, _Field]] = []
        for name, x in member.items():  # The commonest members are spared a call.
            if type(x) is Constant and type(x.value) is int:
                values.append(x.value)
                fields.append((name, _INT if x.dtype is I32 else _LONG))
            elif type(x) is TensorMap:
                patched.append(x)
                fields.append((name, _TENSOR_MAP))
            else:
                fields.append((name, _field(x, values, patched)))
        return tuple(fields), "", None
    if isinstance(member, TensorMap):
        patched.append(member)
        return _TENSOR_MAP
    if kind is Divisor:
        values += member
        return _DIVISOR
    if kind is Packed:
        values += member.values
        patched += member.patched
        return member.field  # type: ignore[no-any-return]
    if kind is Constant:
        field = _INT if member.dtype is I32 else _LONG
        if type(member.value) is not tuple:
            values.append(member.value)
            return field
        values += member.value
        return field[0], field[1], len(member.value)
    if kind is list:
        items = [_field(x, values, patched) for x in member]
        return items[0][0], items[0][1], len(items)
    patched.append(member)
    if kind is Pointer:
        return f"{'' if member.writable else 'const '}{member.tensor.dtype.name}*", "8x", None
    return member.dtype.name, f"{member.dtype.size}x", None


class _Layout:
    """Lays a struct out as C++ does."""

    def __init__(self, root: _Field, map_alignment: int) -> None:
        self._map_alignment, self._codes, self._size = map_alignment, "<", 0
        self.paths: dict[int, str] = {}  # Each member's name, by its offset.
        self.patched: list[int] = []  # The offsets of what a device fills in.
        body = self._add_struct(root, "")
        self.alignment, self.packer = self._alignment(root), struct.Struct(self._codes)
        offsets = [f"static_assert(offsetof(Params, {path}) == {at});" for at, path in self.paths.items()]
        size = f"static_assert(sizeof(Params) == {self._size});"
        self.declaration = "\n".join(["struct Params {", *body, "};", *offsets, size])

    def _alignment(self, field: _Field) -> int:
        if not field[1]:
            return max(self._alignment(inner) for _, inner in field[0])
        return self._map_alignment if field[0] == "TensorMap" else struct.calcsize(field[1])

    def _align(self, field: _Field) -> None:
        self._append("x" * (-self._size % self._alignment(field)))

    def _append(self, codes: str) -> None:
        self._codes += codes
        self._size += struct.calcsize("<" + codes)

    def _add_struct(self, whole: _Field, prefix: str) -> list[str]:
        self._align(whole)
        lines = []
        for name, field in whole[0]:
            kind, code, count = field
            declarator = name if count is None else f"{name}[{count}]"
            if not code:
                items = [name] if count is None else [f"{name}[{i}]" for i in range(count)]
                bodies = [self._add_struct(field, f"{prefix}{item}.") for item in items]
                lines += ["struct {", *bodies[0], f"}} {declarator};"]
                continue
            self._align(field)
            self.paths[self._size] = prefix + name
            self.patched += [self._size] * code.endswith("x")
            self._append(code if count is None else f"{count}{code}")
            is_stricter = kind == "TensorMap" and self._map_alignment > TENSOR_MAP_ALIGNMENT
            lines.append(f"alignas({self._map_alignment}) " * is_stricter + f"{kind} {declarator};")
        self._align(whole)
        return [f"  {line}" for line in lines]


_layout = lru_cache(maxsize=1024)(_Layout)


class ParameterBlock:
    """The struct `Params` and its bytes. A mapping is a nested struct, and a list is an array of them."""

    def __init__(self, members: Mapping[str, Member], map_alignment: int = TENSOR_MAP_ALIGNMENT) -> None:
        values: list[int] = []
        patched: list[Any] = []
        layout = _layout(_field(members, values, patched), map_alignment)
        self.members, self.alignment = members, layout.alignment
        self.declaration, self.paths = layout.declaration, layout.paths
        self.template = bytearray(layout.packer.pack(*values))  # With the constants in place.
        # What a device fills in, each with its byte offset in the block.
        self.scalars: list[tuple[int, Scalar]] = []
        self.pointers: list[tuple[int, Pointer]] = []
        self.maps: list[tuple[int, TensorMap]] = []
        for place in zip(layout.patched, patched, strict=True):
            if type(member := place[1]) is Pointer:
                self.pointers.append(place)
            elif type(member) is Scalar:
                self.scalars.append(place)
            elif all(member.box):
                self.maps.append(place)
