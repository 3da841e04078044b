"""`fl.quantize` with NumPy, by the rules of kernels/quantise.cuh."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from falchion.core.quantisation import Quantisation
from falchion.fusion import convert


def quantised(problem: Quantisation, source: NDArray[Any]) -> list[NDArray[Any]]:
    """The values, the scales and the zero points."""
    form, x = problem.format, source.astype(np.float32)

    def reach(y: NDArray[Any]) -> NDArray[Any]:
        for axis in (-1, -2):
            y = np.maximum.reduceat(y, np.arange(0, y.shape[axis], problem.block[axis]), axis)
        return np.asarray(np.maximum(y, 0))

    def spread(y: NDArray[Any]) -> NDArray[Any]:
        for axis in (-2, -1):
            y = y.take(np.arange(x.shape[axis]) // problem.block[axis], axis)
        return y

    with np.errstate(all="ignore"):
        above, below = reach(x), reach(-x)
        extent = above + below if form.has_zeros else np.maximum(above, below)
        exact = np.maximum(extent / np.float32(form.most), np.float32(2.0**-126))
        scales = convert(exact, problem.scales.dtype)
        scales.view(f"u{scales.itemsize}")[scales < exact] += 1
        wide = scales.astype(np.float32)
        zeros, values = np.rint(below / wide) * form.has_zeros, x / spread(wide)
        if not form.stored.is_float:
            values = (
                np.nan_to_num(np.rint(values) + spread(zeros)).clip(form.least, form.most).astype(np.int8)
            )
    if form.packing == 2:
        values = (values[..., 0::2] & 15 | values[..., 1::2] << 4).view(np.uint8)
    return [values, scales, zeros]
