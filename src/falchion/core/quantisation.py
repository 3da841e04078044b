"""What `fl.quantize` computes."""

from typing import NamedTuple

from falchion.core.dtypes import E4M3, E5M2, F32, HALF, I8, U8, DType
from falchion.core.errors import ArgumentError
from falchion.core.tensor import Tensor


class Format(NamedTuple):
    """A type that values are quantised to."""

    name: str
    stored: DType
    least: int
    most: int

    @property
    def packing(self) -> int:
        """How many values a stored element holds."""
        return 2 if self.name.endswith("int4") else 1

    @property
    def has_zeros(self) -> bool:
        return self.least == 0

    def scale_type(self, source: DType) -> DType:
        """A mainloop dequantises integers fastest with scales of the activations' type."""
        return source if source in HALF and not self.stored.is_float else F32


FORMATS = {
    x.name: x
    for x in (
        Format("e4m3", E4M3, -448, 448),
        Format("e5m2", E5M2, -57344, 57344),
        Format("int8", I8, -127, 127),
        Format("int4", U8, -7, 7),
        Format("uint4", U8, 0, 15),
    )
}
_OTHER_NAMES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "i8": "int8"}


def format_of(dtype: object) -> Format:
    """Reads a name, or a NumPy or torch type."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.").lower()
    if (name := _OTHER_NAMES.get(name, name)) not in FORMATS:
        raise ArgumentError(f"dtype is {dtype!r}; expected one of {list(FORMATS)}")
    return FORMATS[name]


class Quantisation(NamedTuple):
    """All the arrays have the same leading axes. `values` is row-major, and packed along its rows."""

    source: Tensor
    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: Format
    block: tuple[int, ...]  # No larger than the source.
