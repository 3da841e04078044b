"""Reads and allocates the arrays of each framework. None is imported: an array's type shows which it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from falchion.arrays.base import Form as Form
from falchion.arrays.base import Kind as Kind
from falchion.arrays.base import Layout as Layout
from falchion.arrays.base import Loan as Loan
from falchion.arrays.base import Reading as Reading
from falchion.arrays.foreign import DeviceArray as DeviceArray
from falchion.arrays.foreign import ForeignKind, JaxKind
from falchion.arrays.numpy_like import CupyKind, NumpyKind
from falchion.arrays.pytorch import TorchKind
from falchion.arrays.streams import stream_handle as stream_handle
from falchion.core.errors import ArgumentTypeError

# By a base class's package and name.
_KINDS: dict[tuple[str, str], Callable[[], Kind]] = {
    ("numpy", "ndarray"): NumpyKind,
    ("torch", "Tensor"): TorchKind,
    ("cupy", "ndarray"): CupyKind,
    ("jax", "Array"): JaxKind,
    ("jaxlib", "ArrayImpl"): JaxKind,
}
_REFUSED = {
    ("numpy", "MaskedArray"): "it has a mask",
    ("jax", "Tracer"): "it has no memory inside jax.jit, grad or vmap, where the functions of fl.jax work",
}

READERS: dict[type, Callable[[Any, int | None], Reading]] = {}


def reader_for(array_type: type) -> Callable[[Any, int | None], Reading]:
    """Fills READERS, which callers in a hurry try first."""
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in array_type.__mro__]
    for base in _REFUSED.keys() & bases:
        raise ArgumentTypeError(_REFUSED[base])
    kind = next((_KINDS[base] for base in bases if base in _KINDS), ForeignKind)
    READERS[array_type] = _instance(kind).read
    return READERS[array_type]


def kind_of(array: Any) -> Kind | None:
    """None until `reader_for` has accepted the array's type."""
    return getattr(READERS.get(type(array)), "__self__", None)


def read_many(arrays: Sequence[Any]) -> tuple[list[int], list[Form]] | None:
    """See `Kind.read_many`."""
    kind = kind_of(arrays[0])
    return kind.read_many(arrays) if kind else None


@functools.cache
def _instance(kind: Callable[[], Kind]) -> Kind:
    return kind()
