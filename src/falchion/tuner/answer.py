"""Compares a candidate's output with the reference kernel's, element by element."""

from concurrent.futures import Executor
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# Of a value and of its array's root mean square. Accumulators are exact, so it is for the epilogue.
TOLERANCE = 2**-9
# Arrays are compared this many elements at a time, so that cores share the work and temporaries stay small.
PIECE = 2**20


class Answer:
    """The reference's values of one output. If no float took part in them, they must be met exactly."""

    def __init__(self, right: NDArray[Any], has_floats: bool) -> None:
        self._right, self._has_floats = right, has_floats
        self._typical = _root_mean_square(right[:PIECE])
        # For each piece, the last other values that were close enough. Most candidates repeat them.
        self._accepted: dict[int, NDArray[Any]] = {}

    def count_wrong(self, got: NDArray[Any], pool: Executor) -> int:
        starts = range(0, got.size, PIECE)
        return sum(pool.map(lambda start: self._count_in_piece(got[start : start + PIECE], start), starts))

    def _count_in_piece(self, got: NDArray[Any], start: int) -> int:
        right = self._right[start : start + PIECE]
        if _same_bits(got, self._accepted.get(start, right)):
            return 0
        differs = _bits(got) != _bits(right)
        wrong = int(np.count_nonzero(~self._is_close(got[differs], right[differs])))
        if not wrong:
            self._accepted[start] = got.copy()
        return wrong

    def _is_close(self, got: NDArray[Any], right: NDArray[Any]) -> NDArray[np.bool_]:
        if not self._has_floats or got.dtype.kind == "b":
            return np.zeros(got.size, bool)
        with np.errstate(all="ignore"):
            x, y = got.astype(np.float64), right.astype(np.float64)
            if got.dtype.kind in "iu":
                return np.abs(x - y) <= 1
            relative = TOLERANCE + float(ml_dtypes.finfo(got.dtype).eps)  # type: ignore[no-untyped-call]
            return np.isclose(x, y, relative, TOLERANCE * self._typical, equal_nan=True)


def _root_mean_square(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(f"u{values.itemsize}")


def _same_bits(one: NDArray[Any], other: NDArray[Any]) -> bool:
    word = "u8" if one.nbytes % 8 == 0 else "u1"
    return np.array_equal(one.view(word), other.view(word))
