"""A product copies an operand whose rows are not aligned. One that two products read is copied once."""

import functools
from dataclasses import replace

import torch

from falchion.core.problem import Copy, Problem
from falchion.core.tensor import VECTOR_BYTES, Tensor, round_up
from falchion.ops.dispatch import dispatch
from falchion.ops.request import Request
from falchion.ops.signature import Product
from falchion.torch.product import device_of, is_fake

_CACHE_LINE_BYTES = 128


class _CopyRequest(Request):
    @functools.cached_property
    def problem(self) -> Problem:
        return replace(super().problem, copies_before=(Copy(*self.tensors[:2]),))


class _CopyRules:
    """An empty product, before which the first operand is copied to the second."""

    operands: tuple[str, ...] = ("source", "destination")
    request = _CopyRequest

    def product(self, *operands: Tensor) -> Product:
        empty = operands[0].with_axes([(0, 1), (0, 1)])
        return Product(empty, empty, (0, 0))


_COPY = _CopyRules()


def realigned(matrix: torch.Tensor) -> torch.Tensor:
    size = matrix.element_size()
    if is_fake(matrix) or matrix.stride(1) != 1 or not matrix.stride(0) * size % VECTOR_BYTES:
        return matrix
    rows, columns = matrix.shape
    if columns * size < _CACHE_LINE_BYTES:
        return matrix
    twin = matrix.new_empty_strided((rows, columns), (round_up(columns * size, _CACHE_LINE_BYTES) // size, 1))
    dispatch(_COPY, [matrix, twin], None, None, None, None, None, None, device_of(matrix), None)
    return twin
