"""Encodes tensor maps for the emulator, and refuses what the driver or the hardware would."""

import struct

from falchion.codegen.params import Im2colMap, TensorMap
from falchion.core.dtypes import F32
from falchion.core.tensor import VECTOR_BYTES

_MOST_AXES = 5
_SIGNATURE = 0x70616D54
# `TensorMap` in runtime/tma.cpp.
_ENCODING = struct.Struct(f"Q{_MOST_AXES}Q{_MOST_AXES}Q6i6bH")


def broken_limit(tensor_map: TensorMap, address: int) -> str | None:
    """The first of TMA's limits that the map breaks, if any."""
    extents, strides, box = tensor_map.extents, tensor_map.byte_strides, tensor_map.box
    limits = {
        f"has rank {len(extents)}; expected 3 to 5": 3 <= len(extents) <= _MOST_AXES,
        f"has extents {extents}; expected 1 to 2**32": all(1 <= extent <= 2**32 for extent in extents),
        "has rows that are not contiguous": tensor_map.tensor.has_contiguous_rows,
        f"has byte strides {strides}; expected multiples of 16 from 0 to below 2**40": all(
            0 <= stride < 2**40 and stride % VECTOR_BYTES == 0 for stride in strides
        ),
        f"has a box of {box}; expected sides of 1 to 256": all(1 <= side <= 256 for side in box),
        f"has a box {tensor_map.depth} deep; expected 1 to 256": 1 <= tensor_map.depth <= 256,
        f"has box rows of {tensor_map.swizzle_bytes} bytes; expected 16, 32, 64 or 128": (
            tensor_map.swizzle_bytes in (16, 32, 64, 128)
        ),
        f"rounds {tensor_map.tensor.dtype} to TF32": tensor_map.tensor.dtype is F32
        or not tensor_map.round_to_tf32,
        f"starts at {address:#x}; expected a multiple of 16": address % VECTOR_BYTES == 0,
    }
    if isinstance(tensor_map, Im2colMap):
        corners, steps = tensor_map.lower_corner + tensor_map.upper_corner, tensor_map.traversal_strides
        limits |= {
            f"has rank {len(extents)}; expected 4 in im2col mode": len(extents) == 4,
            f"has corners {corners}; expected -128 to 127": all(-128 <= corner <= 127 for corner in corners),
            f"has traversal strides {steps}; expected 1 to 8": all(1 <= step <= 8 for step in steps),
        }
    return next((fault for fault, kept in limits.items() if not kept), None)


def encode(tensor_map: TensorMap, address: int, array: int) -> bytes:
    """`array` is the position of the map's tensor among the launch's arrays."""
    unused = [0] * (_MOST_AXES - len(tensor_map.extents))
    im2col: tuple[int, ...] = (0,) * 6
    if isinstance(tensor_map, Im2colMap):
        im2col = tensor_map.lower_corner + tensor_map.upper_corner + tensor_map.traversal_strides[1:3]
    return _ENCODING.pack(
        address,
        *tensor_map.extents,
        *unused,
        tensor_map.tensor.dtype.size,
        *tensor_map.byte_strides,
        *unused,
        _SIGNATURE,
        array,
        len(tensor_map.extents),
        tensor_map.box[0],
        tensor_map.swizzle_bytes,
        tensor_map.round_to_tf32,
        *im2col,
        tensor_map.depth,
    )
