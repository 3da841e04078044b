"""Encodes TMA descriptors in place. The bindings would take an object for every extent and stride."""

import functools
import struct
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

from falchion.codegen.params import Im2colMap, TensorMap
from falchion.core.dtypes import DType
from falchion.core.tensor import Tensor
from falchion.devices.cuda import driver

# The values of cuda.h's enums. TMA only moves bits, so one type of each size serves all.
_TYPES, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 8}, 11  # UINT8, UINT16, UINT32 and FLOAT64.
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_128B, _ZERO_FILL = 0, 2, 0
# These pack a C array, and are indexed by its length.
_LONGS, _INTS = ([struct.Struct(code * count).pack for count in range(6)] for code in "Qi")
_UNIT_STRIDES = _INTS[5](1, 1, 1, 1, 1)
# Drivers up to this version set a bit in the map of a small tensor that lets TMA touch memory past its end.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = (13, 1), 131072, 1 << 21


class Encoder:
    def __init__(self) -> None:
        tensor, modes = (c_void_p, c_int, c_int, c_void_p, c_char_p, c_char_p), (c_char_p, *[c_int] * 4)
        self._tiled = driver.entry("cuTensorMapEncodeTiled", *tensor, c_char_p, *modes)
        self._im2col = driver.entry("cuTensorMapEncodeIm2col", *tensor, *[c_char_p] * 2, c_int, c_int, *modes)
        self.replace_address = driver.entry("cuTensorMapReplaceAddress", c_void_p, c_void_p)
        self._is_faulty = driver.cuda_version() <= _LAST_FAULTY_DRIVER
        # Weights serve every size, and an operand may have two maps.
        self._sizes: Any = functools.lru_cache(maxsize=32)(self._pack_sizes)

    def describe(self, declared: TensorMap) -> tuple[int, tuple[Any, ...]]:
        """A mask, and what `encode` needs: only numbers and bytes, which the garbage collector ignores.

        The mask has the bits to keep of the map's second 64-bit word after each write, or is 0 for all.
        """
        tensor = declared.tensor
        mask, rank, sizes = self._sizes(type(declared), tensor.dtype, tensor.shape, tensor.strides)
        element = _TFLOAT32 if declared.round_to_tf32 else _TYPES[tensor.dtype.size]
        modes = _NO_INTERLEAVE, _SWIZZLES[declared.swizzle_bytes], _L2_PROMOTION_128B, _ZERO_FILL
        rows, columns = declared.box
        if isinstance(declared, Im2colMap):
            corners = _INTS[2](*declared.lower_corner), _INTS[2](*declared.upper_corner)
            box = *corners, columns, rows, _INTS[rank](*declared.traversal_strides)
            return mask, (True, element, rank, sizes + box + modes)
        sides = _INTS[5](columns, rows, declared.depth, 1, 1)
        return mask, (False, element, rank, (*sizes, sides, _UNIT_STRIDES, *modes))

    def _pack_sizes(
        self, kind: type[TensorMap], dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[int, int, tuple[bytes, bytes]]:
        """The mask, the rank, and the extents and strides."""
        declared = kind(Tensor(0, dtype, shape, strides), (0, 0))
        extents, (low, high) = declared.extents, declared.tensor.span
        mask, rank = ~_FAULTY_BIT if self._is_faulty and high - low < _SMALL_TENSOR_BYTES else 0, len(extents)
        return mask, rank, (_LONGS[rank](*extents), _LONGS[rank - 1](*declared.byte_strides))

    def encode(self, at: int, description: tuple[Any, ...], address: int) -> None:
        is_im2col, element, rank, rest = description
        if status := (self._im2col if is_im2col else self._tiled)(at, element, rank, address, *rest):
            driver.check((status,), "encoding a tensor map")


get_encoder = functools.cache(Encoder)
