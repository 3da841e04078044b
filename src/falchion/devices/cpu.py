"""Evaluates a problem with NumPy, so that programs run on any machine and need no compiler."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from falchion.core.config import Config
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.core.tensor import Tensor
from falchion.fusion import convert, evaluate


class CpuDevice:
    name = "cpu"
    target: Target | None = None

    def prepare(self, problem: Problem, config: Config | None) -> "CpuCall":
        return CpuCall(problem)


class CpuCall:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.workspace_bytes = problem.scratch_bytes

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        problem = self.problem

        def read(tensor: Tensor) -> NDArray[Any]:
            """With extent 1 where it repeats, so that a broadcast is never converted in full."""
            axes = [(extent if stride else min(extent, 1), stride) for extent, stride in tensor.axes]
            return _view(tensor.with_axes(axes), pointers)

        def write(tensor: Tensor, values: NDArray[Any]) -> None:
            _view(tensor, pointers)[...] = convert(values, tensor.dtype)

        for source, twin in problem.copies_before:
            write(twin, read(source))
        accum = _product(problem, read(problem.a), read(problem.b))
        results = evaluate(problem.epilogue, accum, [read(tensor) for tensor in problem.inputs], scalars)
        # A result may be a view of an input that an earlier output overwrites.
        results[1:] = [result.copy() for result in results[1:]]
        for tensor, result in zip(problem.outputs, results, strict=True):
            write(tensor, result)
        for twin, destination in problem.copies_after:
            write(destination, read(twin))


def _view(tensor: Tensor, pointers: Sequence[int]) -> NDArray[Any]:
    if not tensor.elements:
        return np.empty(tensor.shape, tensor.dtype.numpy)
    low, high = tensor.span
    memory = memoryview((ctypes.c_char * (high - low)).from_address(pointers[tensor.slot] + low))
    strides = [stride * tensor.dtype.size for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, tensor.offset - low, strides)


def _product(problem: Problem, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Sums in f64, which is exact for 8-bit integers too, and rounds once. Integer sums then wrap."""
    with np.errstate(all="ignore"):
        a = np.broadcast_to(a.astype(np.float64), (*a.shape[:-1], problem.k))
        b = np.broadcast_to(b.astype(np.float64), (*b.shape[:-2], problem.k, b.shape[-1]))
        sums = a @ b if problem.accumulator.is_float else (a @ b).astype(np.int64)
        return np.broadcast_to(sums.astype(problem.accumulator.numpy), (*problem.batch, problem.m, problem.n))
