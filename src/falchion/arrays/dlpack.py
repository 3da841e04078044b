"""DLPack capsules, read and made. A capsule is never consumed: holding it keeps its memory alive."""

import ctypes
from typing import Any

from falchion.arrays.base import LOW_BITS, Layout
from falchion.core import dtypes
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.tensor import dense_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
_READ_ONLY, _IS_COPY = 1, 2
_CODES = {
    **dict.fromkeys((dtypes.I8, dtypes.I16, dtypes.I32, dtypes.I64), 0),
    **dict.fromkeys((dtypes.U8, dtypes.U16, dtypes.U32), 1),
    **dict.fromkeys((dtypes.F16, dtypes.F32, dtypes.F64), 2),
    dtypes.BF16: 4,
    dtypes.BOOL: 6,
    dtypes.E4M3: 10,
    dtypes.E5M2: 12,
}
_DTYPES = {(code, 8 * dtype.size, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: those of ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor inside, and its flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major == VERSION[0]:
            return managed.tensor, managed.flags
    raise ArgumentTypeError(f"its capsule is not an unused one of DLPack {VERSION[0]} or earlier")


def address_of(capsule: object) -> int:
    tensor, _ = _open(capsule)
    return int(tensor.data + tensor.byte_offset)


def read_capsule(capsule: object) -> tuple[int, Layout]:
    tensor, flags = _open(capsule)
    if tensor.device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise ArgumentError(f"it is on a DLPack device of type {tensor.device_type}, not the CPU or CUDA")
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise ArgumentTypeError(
            f"its DLPack type, code {tensor.code} of {tensor.bits} bits, is not supported"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    strides = tuple(step * dtype.size for step in steps)
    address = tensor.data + tensor.byte_offset
    gpu = tensor.device_id if tensor.device_type in (CUDA, CUDA_MANAGED) else None
    writable = not flags & (_READ_ONLY | _IS_COPY)
    return address, Layout(dtype, shape, strides, gpu, address & LOW_BITS, writable)


def make_capsule(address: int, layout: Layout, owner: object) -> Any:
    """NumPy makes it and we relabel it: a deleter written in Python is unsafe at exit and under errors."""
    capsule = layout.view(address, owner).__dlpack__()
    tensor, _ = _open(capsule)
    tensor.code = _CODES[layout.dtype]
    if layout.gpu is not None:
        tensor.device_type, tensor.device_id = CUDA, layout.gpu
    return capsule
