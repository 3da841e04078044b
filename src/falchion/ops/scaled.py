"""`fl.scaled` and `fl.quantize`: values with a scale, and perhaps a zero point, for each block."""

from collections.abc import Sequence
from typing import Any

from falchion.arrays.encoded import Encoded, Note, as_bytes, packed, swapped
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.core.quantisation import format_of
from falchion.fusion.shaping import integers
from falchion.ops.composite import Composite
from falchion.ops.dispatch import run_operator
from falchion.ops.quantisation import DEQUANTIZE, Quantize


class Scaled(Composite):
    """An operand that reads as `(values - zeros) * scales`. `fl.scaled` and `fl.quantize` make one."""

    def __init__(
        self, values: Any, scales: Any, block: tuple[int, ...], zeros: Any, is_transposed: bool = False
    ) -> None:
        self._parts, self._block, self._is_transposed = (values, scales, zeros), block, is_transposed

    def _part(self, position: int) -> Any:
        x = self._parts[position]
        if x is None or not self._is_transposed:
            return x
        return x.mT if isinstance(x, Encoded) else x.swapaxes(-1, -2)

    @property
    def values(self) -> Any:
        return self._part(0)

    @property
    def scales(self) -> Any:
        return self._part(1)

    @property
    def zeros(self) -> Any:
        return self._part(2)

    @property
    def block(self) -> tuple[int, ...]:
        return swapped(self._block) if self._is_transposed else self._block

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self._parts[0].shape)
        return swapped(shape) if self._is_transposed else shape

    @property
    def mT(self) -> "Scaled":
        values, scales, zeros = self._parts
        return Scaled(values, scales, self._block, zeros, not self._is_transposed)

    @property
    def T(self) -> "Scaled":
        if len(getattr(self._parts[1], "shape", ())) > 2:
            raise ArgumentError(f".T would reverse all the axes of {self.shape}; expected .mT")
        return self.mT

    def split(self) -> tuple[Any, dict[str, Any]]:
        (values, scales, zeros), note = self._parts, Note(self._block, (-2, -1), None, self._is_transposed)
        if self._is_transposed:
            values = values.mT if isinstance(values, Encoded) else Encoded(values, Note((), (), None, True))
        parts = {"scales": Encoded(scales if getattr(scales, "itemsize", 0) > 1 else as_bytes(scales), note)}
        return values, parts if zeros is None else {**parts, "zeros": Encoded(zeros, note)}

    def dequantize(self, dtype: Any = "f32", *, device: str | None = None, stream: Any = None) -> Any:
        """The array that it reads as."""
        values, parts = self.split()
        args = {f"a.{name}": x for name, x in parts.items()}
        return run_operator(DEQUANTIZE, [values], device, stream, dtype=dtype, args=args)

    def __repr__(self) -> str:
        return f"Scaled(shape={self.shape}, block={self.block})"


def block_of(block: Any, function: str) -> tuple[int, ...]:
    extents = integers(block, f"the block of fl.{function}")
    if len(extents) != 2 or min(extents) < 1:
        raise ArgumentError(
            f"the block of fl.{function} is {block!r}; expected a positive extent for each of the last two "
            "axes, such as (1, 128)"
        )
    if max(extents) > MAX_EXTENT:
        raise ArgumentError(
            f"the block of fl.{function} is {block!r}; expected at most {MAX_EXTENT} each way"
        )
    return extents


def scaled(values: Any, scales: Any, block: Sequence[int], zeros: Any = None) -> Scaled:
    """An operand that reads as `(values - zeros) * scales`.

    values  fp8, int8, uint8 or `fl.packed`
    scales  floats, one for each block; with fp4 or fp8 values also e8m0, or its bits as uint8
    block   its extents on the last two axes; the last block of each may be short
    zeros   likewise one for each block
    """
    for name, x in (("values", values), ("scales", scales), ("zeros", zeros)):
        if isinstance(x, (Composite, int, float, list, tuple)) or (x is None and name != "zeros"):
            raise ArgumentTypeError(f"the {name} of fl.scaled are a {type(x).__name__}; expected an array")
    return Scaled(values, scales, block_of(block, "scaled"), zeros)


def quantize(
    x: Any, dtype: Any, block: Sequence[int], *, device: str | None = None, stream: Any = None
) -> Scaled:
    """A scaled operand that reads as nearly `x`, made by one kernel. No gradients are recorded.

    dtype  "e4m3", "e5m2", "int8" or "int4", which are symmetric, or "uint4", which has zero points
    block  the extents, on the last two axes, of what shares a scale
    """
    form, extents = format_of(dtype), block_of(block, "quantize")
    operator = Quantize(form.name, extents)
    values, scales, *zeros = run_operator(operator, [x], device, stream)
    values = packed(values, form.name, -1) if form.packing == 2 else values
    return Scaled(
        values, scales, (min(extents), max(extents)), zeros[0] if zeros else None, operator.is_turned
    )
