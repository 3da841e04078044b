"""`cutlass.utils.datatypes`: converts element types between frameworks, and recognises their arrays."""

import importlib
import sys
from typing import Any

import numpy as np

from falchion.core.errors import ArgumentTypeError
from falchion.plans.enums import DataType
from falchion.plans.tensors import DATA_TYPES, element_type


def library_type(inp: Any) -> DataType:
    """The `DataType` of a `DataType`, or of a NumPy, CuPy or torch type."""
    if isinstance(inp, DataType):
        return inp
    dtype = element_type(inp, "the argument of library_type")
    if dtype not in DATA_TYPES:
        raise ArgumentTypeError(f"{dtype.numpy} has no DataType; expected a type that has")
    return DATA_TYPES[dtype]


def numpy_type(inp: Any) -> Any:
    """None for `DataType.void`. bf16 and fp8 are the types of ml_dtypes."""
    return None if inp is DataType.void else element_type(inp, "the argument of numpy_type").numpy.type


def torch_type(inp: Any) -> Any:
    """None for `DataType.void`, and where there is no PyTorch."""
    if inp is DataType.void or not is_torch_available():
        return None
    return getattr(sys.modules["torch"], element_type(inp, "the argument of torch_type").numpy.name)


def _imports(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


def is_numpy_available() -> bool:
    return True


def is_torch_available() -> bool:
    return _imports("torch")


def is_cupy_available() -> bool:
    return _imports("cupy")


def is_numpy_tensor(inp: Any) -> bool:
    return isinstance(inp, np.ndarray)


def is_torch_tensor(inp: Any) -> bool:
    return isinstance(inp, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy_tensor(inp: Any) -> bool:
    return isinstance(inp, getattr(sys.modules.get("cupy"), "ndarray", ()))
