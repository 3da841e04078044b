"""A kernel's parameters, declared once: the C++ struct and the packed bytes both come from here."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from falchion.core.blocked import Blocked
from falchion.core.convolution import PixelRows, Window
from falchion.core.dtypes import I32, I64, U32, DType
from falchion.core.graph import Graph
from falchion.core.prologue import Bound
from falchion.core.tensor import Tensor, ceil_div

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
MAX_PARAMETER_BYTES = 32764  # From CUDA 12.1 on.


class Constant(NamedTuple):
    """A number, or an array of them, that is known when the call is prepared."""

    dtype: DType
    value: int | tuple[int, ...]


class Scalar(NamedTuple):
    """The call's scalar number `position`, patched in at each launch."""

    dtype: DType
    position: int


class Pointer(NamedTuple):
    """The address of a tensor's first element, patched in at each launch."""

    tensor: Tensor
    writable: bool = False


@dataclass(frozen=True)
class TensorMap:
    """A tiled TMA descriptor. The driver encodes it; its address is patched in at each launch."""

    tensor: Tensor  # With aligned rows.
    box: tuple[int, int]  # Rows and columns; one along every other axis. With none, the map stays blank.
    round_to_tf32: bool = False

    # As the driver takes them: innermost axis first.
    @property
    def extents(self) -> tuple[int, ...]:
        return self.tensor.shape[::-1]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """Of every axis but the innermost."""
        outer = reversed(self.tensor.axes[:-1])
        return tuple(stride * self.tensor.dtype.size if extent > 1 else 0 for extent, stride in outer)

    @property
    def box_extents(self) -> tuple[int, ...]:
        return (*self.box[::-1], *[1] * (len(self.extents) - 2))

    @property
    def swizzle_bytes(self) -> int:
        """The width of a box's rows: 32, 64 or 128, or 16 for no swizzle."""
        return self.box[1] * self.tensor.dtype.size


@dataclass(frozen=True)
class Im2colMap(TensorMap):
    """Of an NHWC image. A box's rows are successive positions of the windows, all at one tap."""

    windows: tuple[Window, ...] = ()

    # As the driver takes them: width, then height.
    @property
    def lower_corner(self) -> tuple[int, ...]:
        return tuple(window.lowest for window in reversed(self.windows))

    @property
    def upper_corner(self) -> tuple[int, ...]:
        return tuple(map(upper_corner, reversed(self.windows), self.extents[1:3]))

    @property
    def traversal_strides(self) -> tuple[int, ...]:
        return (1, *(window.stride for window in reversed(self.windows)), 1)


@dataclass(frozen=True)
class GroupMap(TensorMap):
    """Of one matrix. Its outer axis is the row from which rows are counted: see load/groups_tma.cuh."""

    @property
    def extents(self) -> tuple[int, ...]:
        rows, columns = self.tensor.shape[-2:]
        return columns, rows, rows

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return super().byte_strides[:1] * 2


def upper_corner(window: Window, extent: int) -> int:
    """Where the last patch starts, counted from the image's last element."""
    return window.lowest + (window.positions - 1) * window.stride - (extent - 1)


Member: TypeAlias = (
    "Constant | Scalar | Pointer | TensorMap | Mapping[str, Member] | list[Mapping[str, Member]]"
)


def int32(value: int | tuple[int, ...]) -> Constant:
    return Constant(I32, value)


def int64(value: int | tuple[int, ...]) -> Constant:
    return Constant(I64, value)


def divisor(value: int) -> Mapping[str, Member]:
    """What `divide` in divide.cuh needs: n // value is n * multiplier >> shift for every n below 2**31."""
    shift = 31 + (value - 1).bit_length()
    return {
        "value": int32(value),
        "multiplier": Constant(U32, ceil_div(2**shift, value)),
        "shift": int32(shift),
    }


def strided(tensor: Tensor, writable: bool = False) -> dict[str, Member]:
    """What `address_of` in schedule/work.cuh needs. The stride of a size-1 axis could be anything."""
    *batch, row, column = (stride if extent > 1 else 0 for extent, stride in tensor.axes)
    rows: dict[str, Member] = {"row_stride": int64(row)}
    if isinstance(tensor, PixelRows):
        extents, strides = zip(*tensor.pixel_axes, strict=True)
        rows = {"pixel_strides": int64(strides), "pixels": [divisor(extent) for extent in extents]}
    if isinstance(tensor, Blocked):
        rows["blocks"] = [divisor(block) for block in tensor.blocks]
    return {
        "data": Pointer(tensor, writable),
        "batch_strides": int64(tuple(batch)),
        **rows,
        "column_stride": int64(column),
    }


def scalar_members(graph: Graph) -> dict[str, Member]:
    return {n.scalar_name: Scalar(n.dtype, n.detail) for n in graph.nodes if n.op == "scalar"}


def bound_member(bound: Bound) -> Member:
    """What an edited header finds in `p.bound`."""
    if not isinstance(bound.value, Tensor):
        return Scalar(*bound.value)
    tensor = bound.value
    axes = {"shape": int64(tensor.shape), "strides": int64(tensor.strides)} if tensor.shape else {}
    return {"data": Pointer(tensor, bound.writable), "size": int64(tensor.elements), **axes}


def _alignment(member: Member, of_maps: int) -> int:
    if isinstance(member, list):
        return _alignment(member[0], of_maps)
    if isinstance(member, Mapping):
        return max(_alignment(x, of_maps) for x in member.values())
    if isinstance(member, TensorMap):
        return of_maps
    return 8 if isinstance(member, Pointer) else member.dtype.size


class ParameterBlock:
    """Lays out `members` as C++ does. A mapping is a nested struct, and a list is an array of them."""

    def __init__(self, members: Mapping[str, Member], map_alignment: int = TENSOR_MAP_ALIGNMENT) -> None:
        self.members, self._map_alignment = members, map_alignment
        self.template = bytearray()  # The block's bytes, with the constants in place.
        # What a device fills in, each with its byte offset in the block.
        self.scalars: list[tuple[int, Scalar]] = []
        self.pointers: list[tuple[int, Pointer]] = []
        self.maps: list[tuple[int, TensorMap]] = []
        self._offsets: dict[str, int] = {}
        body = self._add_struct(members, "")
        self.paths = {at: path for path, at in self._offsets.items()}  # Each member's name, by its offset.
        self.declaration = "\n".join(
            [
                "struct Params {",
                *body,
                "};",
                *(f"static_assert(offsetof(Params, {path}) == {at});" for path, at in self._offsets.items()),
                f"static_assert(sizeof(Params) == {len(self.template)});",
            ]
        )

    def align(self, member: Member) -> int:
        self.template += bytes(-len(self.template) % _alignment(member, self._map_alignment))
        return len(self.template)

    def _add_struct(self, members: Mapping[str, Member], prefix: str) -> list[str]:
        self.align(members)
        lines = []
        for name, member in members.items():
            if isinstance(member, Mapping):
                lines += ["struct {", *self._add_struct(member, f"{prefix}{name}."), f"}} {name};"]
            elif isinstance(member, list):
                bodies = [self._add_struct(item, f"{prefix}{name}[{i}].") for i, item in enumerate(member)]
                lines += ["struct {", *bodies[0], f"}} {name}[{len(member)}];"]
            else:
                self._offsets[prefix + name] = self.align(member)
                lines.append(self._add_value(name, member))
        self.align(members)
        return [f"  {line}" for line in lines]

    def _add_value(self, name: str, member: Constant | Scalar | Pointer | TensorMap) -> str:
        at = len(self.template)
        if isinstance(member, TensorMap):
            if all(member.box):
                self.maps.append((at, member))
            self.template += bytes(TENSOR_MAP_BYTES)
            stricter = self._map_alignment > TENSOR_MAP_ALIGNMENT
            return f"alignas({self._map_alignment}) " * stricter + f"TensorMap {name};"
        if isinstance(member, Pointer):
            self.pointers.append((at, member))
            self.template += bytes(struct.calcsize("Q"))
            return f"{'' if member.writable else 'const '}{member.tensor.dtype}* {name};"
        if isinstance(member, Scalar):
            self.scalars.append((at, member))
            self.template += bytes(member.dtype.size)
            return f"{member.dtype} {name};"
        self.template += np.array(member.value, member.dtype.numpy).tobytes()
        return f"{member.dtype} {name}{f'[{len(member.value)}]' if isinstance(member.value, tuple) else ''};"
