"""Encodes TMA descriptors in place. The bindings would take an object for every extent and stride."""

import functools
from array import array
from ctypes import c_char_p, c_int, c_void_p

from falchion.codegen.params import Im2colMap, TensorMap
from falchion.core.tensor import Tensor
from falchion.devices.cuda import driver

# The values of cuda.h's enums. TMA only moves bits, so one type of each size serves all.
_TYPES, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 8}, 11  # UINT8, UINT16, UINT32 and FLOAT64.
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_128B, _ZERO_FILL = 0, 2, 0
_UNIT_STRIDES = array("I", [1] * 5).tobytes()
# Drivers up to this version set a bit in the map of a small tensor that lets TMA touch memory past its end.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = (13, 1), 131072, 1 << 21


class Encoder:
    def __init__(self) -> None:
        tensor, modes = (c_void_p, c_int, c_int, c_void_p, c_char_p, c_char_p), (c_char_p, *[c_int] * 4)
        self._tiled = driver.entry("cuTensorMapEncodeTiled", *tensor, c_char_p, *modes)
        self._im2col = driver.entry("cuTensorMapEncodeIm2col", *tensor, *[c_char_p] * 2, c_int, c_int, *modes)
        self.replace_address = driver.entry("cuTensorMapReplaceAddress", c_void_p, c_void_p)
        self._is_faulty = driver.cuda_version() <= _LAST_FAULTY_DRIVER

    def mask(self, tensor: Tensor) -> int:
        """The bits to keep of a map's second 64-bit word after each write by the driver, or 0 for all."""
        is_small = self._is_faulty and tensor.span[1] - tensor.span[0] < _SMALL_TENSOR_BYTES
        return ~_FAULTY_BIT if is_small else 0

    def encode(self, at: int, declared: TensorMap, address: int) -> None:
        element = _TFLOAT32 if declared.round_to_tf32 else _TYPES[declared.tensor.dtype.size]
        extents, strides = array("Q", declared.extents), array("Q", declared.byte_strides)
        tensor = at, element, len(extents), address, extents.tobytes(), strides.tobytes()
        modes = _NO_INTERLEAVE, _SWIZZLES[declared.swizzle_bytes], _L2_PROMOTION_128B, _ZERO_FILL
        if isinstance(declared, Im2colMap):
            corners = [array("i", x).tobytes() for x in (declared.lower_corner, declared.upper_corner)]
            steps, (pixels, channels) = array("I", declared.traversal_strides).tobytes(), declared.box
            status = self._im2col(*tensor, *corners, channels, pixels, steps, *modes)
        else:
            status = self._tiled(*tensor, array("I", declared.box_extents).tobytes(), _UNIT_STRIDES, *modes)
        if status:
            driver.check((status,), f"encoding {declared}")


get_encoder = functools.cache(Encoder)
