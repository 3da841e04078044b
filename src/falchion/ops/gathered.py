"""`fl.gathered`: an operand whose rows are picked in the load."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from falchion.core.dtypes import I32, I64
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.gathered import Gathered
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import Tensor
from falchion.ops.composite import Composite

# An index's key in `args` says which operand it is for, and whether that is transposed.
INDEX_KEYS = {"a.rows": (0, False), "a.columns": (0, True), "b.rows": (1, False), "b.columns": (1, True)}


class GatheredRows(Composite):
    """An operand that reads as `x[rows]`, or as its transpose. `fl.gathered` makes one."""

    ndim = 2

    def __init__(self, x: Any, rows: Any, is_transposed: bool = False) -> None:
        self.x, self.rows, self.is_transposed = x, rows, is_transposed

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.shape_from(self.x.shape)

    def shape_from(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        """If x had this shape. `rows` too may be given as its shape."""
        shape = *getattr(self.rows, "shape", self.rows), *stored[1:]
        return shape[::-1] if self.is_transposed else shape

    @property
    def mT(self) -> "GatheredRows":
        return GatheredRows(self.x, self.rows, not self.is_transposed)

    T = mT

    def split(self) -> tuple[Any, dict[str, Any]]:
        return self.x, {"columns" if self.is_transposed else "rows": self.rows}

    def __repr__(self) -> str:
        return f"GatheredRows(shape={self.shape})"


def gathered(x: Any, rows: Any) -> GatheredRows:
    """An operand that reads as `x[rows]` for a matrix x, and is never stored. Its `.T` gathers along K.

    `rows` is a vector of int32 or int64, and may repeat a row. One outside x, or negative, reads as zeros.
    """
    if type(rows) in (list, tuple):
        try:
            rows = np.array(rows, None if rows else np.int64)
        except ValueError as error:
            raise ArgumentError(f"rows cannot be read: {error}; expected a list of integers") from None
    for name, array in (("x", x), ("rows", rows)):
        if array is None or isinstance(array, (Composite, int, float, np.generic, slice)):
            raise ArgumentTypeError(f"{name} is of type {type(array).__name__}; expected an array")
    return GatheredRows(x, rows)


def with_rows(operands: Sequence[Any], args: Mapping[str, Any]) -> list[Any]:
    """Puts the gathered operands together again, which `split_operands` took apart."""
    found = list(operands)
    for key, (side, is_transposed) in INDEX_KEYS.items():
        if key in args:
            found[side] = GatheredRows(found[side], args[key], is_transposed)
    return found


def with_indices(operands: Sequence[Tensor], args: dict[Any, Any]) -> list[Tensor]:
    """The operands as they read. Their indices are taken out of `args`."""
    found = list(operands)
    for key in [key for key in INDEX_KEYS if key in args]:
        (side, is_transposed), index = INDEX_KEYS[key], args.pop(key)
        x, name = found[side], "ab"[side]
        if type(x) is not Tensor or type(index) is not Tensor:
            raise ArgumentTypeError(f"{name} is gathered, and packed or blocked too; expected plain arrays")
        if index.dtype not in (I32, I64):
            raise ArgumentTypeError(
                f"the rows of {name} have type {index.dtype.numpy}; expected int32 or int64"
            )
        if len(x.shape) != 2 or len(index.shape) != 1 or x.shape[0] > MAX_EXTENT:
            raise ArgumentError(
                f"{name} gathers rows of shape {index.shape} from x of shape {x.shape}; "
                f"expected a vector, and a matrix of at most {MAX_EXTENT} rows"
            )
        fields: dict[str, Any] = vars(x) | {"shape": (*index.shape, x.shape[1])}
        rows = Gathered(**fields, index=index, axis=-2, extent=x.shape[0])
        found[side] = rows.transposed() if is_transposed else rows
    return found
