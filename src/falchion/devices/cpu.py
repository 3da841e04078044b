"""Evaluates a problem with NumPy, so that programs run on any machine and need no compiler."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from falchion.core.blocked import blocks_of, stored
from falchion.core.convolution import CHANNELS_FIRST, Convolution, Window
from falchion.core.errors import DeviceError
from falchion.core.gathered import Gathered
from falchion.core.problem import Groups, Matmul, Problem, ProblemList
from falchion.core.quantisation import Quantisation
from falchion.core.target import Target
from falchion.core.tensor import Tensor
from falchion.devices import edits
from falchion.devices.base import Prepared
from falchion.devices.cpu_quantisation import quantised
from falchion.fusion import convert, evaluate


class CpuDevice:
    name = "cpu"
    target: Target | None = None

    def prepare(self, problem: Problem | ProblemList | Quantisation, program: object) -> Prepared:
        edits.report(self.name, None)
        if isinstance(problem, Quantisation):
            return CpuQuantisation(problem)
        return CpuList(problem) if isinstance(problem, ProblemList) else CpuCall(problem)


class CpuQuantisation:
    workspace_bytes = 0

    def __init__(self, problem: Quantisation) -> None:
        self._problem = problem

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        source, outputs = self._problem.source, self._problem[1:4]
        results = quantised(self._problem, _view(source, pointers)) if source.elements else []
        for tensor, result in zip(outputs, results, strict=False):
            if tensor:
                _view(tensor, pointers)[...] = convert(result, tensor.dtype)


class CpuList:
    def __init__(self, problem: ProblemList) -> None:
        self._calls = list(zip(map(CpuCall, problem.problems), problem.scalars, strict=True))
        self.workspace_bytes = max(call.workspace_bytes for call, _ in self._calls)

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        for call, positions in self._calls:
            call(pointers, [scalars[position] for position in positions], stream)


class CpuCall:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.workspace_bytes = problem.scratch_bytes
        self._passes = [
            CpuCall(Problem.of_prologue(x)._replace(bound=problem.bound)) for x in problem.prologues if x
        ]
        if any(node.op == "cuda" for node in problem.epilogue.graph.nodes):
            raise DeviceError(f"a function uses fl.cuda, but {edits.NO_CPP}")

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        problem = self.problem
        operation, groups, (graph, _, outputs) = problem.operation, problem.groups, problem.epilogue
        splits_m = groups is not None and groups.axis == "m"

        def read(tensor: Tensor) -> NDArray[Any]:
            """With extent 1 where it repeats, so that a broadcast is never converted in full."""
            if isinstance(tensor, Gathered):
                return _gathered(tensor, pointers)
            axes = [(extent if stride else min(extent, 1), stride) for extent, stride in stored(tensor).axes]
            values = _view(stored(tensor).with_axes(axes), pointers)
            for axis, block in enumerate(blocks_of(tensor)):
                if block > 1 and tensor.strides[axis]:
                    values = values.take(np.arange(tensor.shape[axis]) // block, axis)
            return values

        def write(tensor: Tensor, values: NDArray[Any]) -> None:
            if splits_m and tensor in outputs:  # The groups share one matrix.
                tensor = tensor.with_axes([(1, 0), *tensor.axes[1:]])
            _view(tensor, pointers)[...] = convert(values, tensor.dtype)

        for source, staged in problem.copies_before:
            write(staged, read(source))
        for prologue in self._passes:
            prologue(pointers, scalars, stream)
        if isinstance(operation, Convolution):
            exact = _convolve(operation, *(_view(x, pointers) for x in operation.operands))
        elif groups:
            ends = _view(groups.offsets, pointers)
            exact = _grouped_matmul(operation, groups, read(operation.a), read(operation.b), ends)
        else:
            exact = _matmul(operation.k, read(operation.a), read(operation.b))
        accum, inputs = _rounded(problem, exact), [read(tensor) for tensor in problem.epilogue.inputs]
        bound = {x.name: _view(x.value, pointers) for x in problem.bound if isinstance(x.value, Tensor)}
        if splits_m:
            owners = np.searchsorted(ends, np.arange(operation.shape[-2]), side="right")
            results = evaluate(graph, accum[:1], [_own_rows(x, owners) for x in inputs], scalars, bound)
            is_owned = (owners < len(ends)).reshape(-1, *[1] * (-1 - graph.row_axis))
            results = [np.where(is_owned, x, np.zeros((), x.dtype)) for x in results]
        else:
            results = evaluate(graph, accum, inputs, scalars, bound)
        # A result may be a view of an input that an earlier output overwrites.
        results[1:] = [result.copy() for result in results[1:]]
        for tensor, result in zip(outputs, results, strict=True):
            write(tensor, result)
        for staged, destination in problem.copies_after:
            write(destination, read(staged))


def _view(tensor: Tensor, pointers: Sequence[int]) -> NDArray[Any]:
    if not tensor.elements:
        return np.empty(tensor.shape, tensor.dtype.numpy)
    low, high = tensor.span
    memory = memoryview((ctypes.c_char * (high - low)).from_address(pointers[tensor.slot] + low))
    strides = [stride * tensor.dtype.size for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype.numpy, memory, tensor.offset - low, strides)


def _gathered(x: Gathered, pointers: Sequence[int]) -> NDArray[Any]:
    """With extent 1 on any batch axes."""
    index, matrix = _view(x.index, pointers), _view(x.stored.with_axes(x.stored.axes[-2:]), pointers)
    values, inside = np.zeros(x.shape[-2:], matrix.dtype), (index >= 0) & (index < x.extent)
    values.swapaxes(0, x.axis)[inside] = matrix.swapaxes(0, x.axis)[index[inside]]
    return values.reshape((1,) * (len(x.shape) - 2) + values.shape)


def _matmul(k: int, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        a = np.broadcast_to(a.astype(np.float64), (*a.shape[:-1], k))
        b = np.broadcast_to(b.astype(np.float64), (*b.shape[:-2], k, b.shape[-1]))
        return np.asarray(a @ b)


def _grouped_matmul(
    matmul: Matmul, groups: Groups, a: NDArray[Any], b: NDArray[Any], ends: NDArray[Any]
) -> NDArray[Any]:
    a, b = np.broadcast_to(a, matmul.a.shape), np.broadcast_to(b, matmul.b.shape)
    result = np.zeros((1, *matmul.shape[1:]) if groups.axis == "m" else matmul.shape)
    with np.errstate(all="ignore"):
        for g, own in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
            if groups.axis == "m":
                result[0, own] = a[g, own].astype(np.float64) @ b[g].astype(np.float64)
            else:
                result[g] = a[g, :, own].astype(np.float64) @ b[g, own].astype(np.float64)
    return result


def _own_rows(array: NDArray[Any], owners: NDArray[Any]) -> NDArray[Any]:
    """A batch of one, in which each row comes from the matrix of the group that owns it."""
    if len(array) <= 1:
        return array
    rows = np.broadcast_to(array, (len(array), len(owners), *array.shape[2:]))
    return np.expand_dims(rows[np.minimum(owners, len(array) - 1), np.arange(len(owners))], 0)


def _meeting(window: Window, tap: int, extent: int) -> tuple[slice, slice]:
    """The positions at which a tap lies inside the image, and the image's elements there."""
    start = window.first + tap * window.dilation
    first = max(0, -(start // window.stride))
    end = max(first, min(window.positions, -((start - extent) // window.stride)))
    elements = slice(start + first * window.stride, max(0, start + end * window.stride), window.stride)
    return slice(first, end), elements


def _convolve(conv: Convolution, first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """One matmul for each tap, over the pixels at which it lies inside the image."""
    result, groups = np.zeros(conv.result), conv.groups
    a, b = first.astype(np.float64), second.astype(np.float64)
    x, w, y = {"fprop": (a, b, result), "dgrad": (result, b, a), "wgrad": (b, result, a)}[conv.kind]
    filters, channels = w.shape[0] // groups, w.shape[3]
    x, y = x.reshape(*x.shape[:3], groups, channels), y.reshape(*y.shape[:3], groups, filters)
    w = w.reshape(groups, filters, *w.shape[1:])
    with np.errstate(all="ignore"):
        for r, s in itertools.product(range(w.shape[2]), range(w.shape[3])):
            (p, rows), (q, columns) = map(_meeting, conv.windows, (r, s), x.shape[1:3])
            image, tap, output = x[:, rows, columns], w[:, :, r, s], y[:, p, q]
            if conv.kind == "fprop":
                output += np.einsum("npqgc,gkc->npqgk", image, tap, optimize=True)
            elif conv.kind == "dgrad":
                image += np.einsum("npqgk,gkc->npqgc", output, tap, optimize=True)
            else:
                tap += np.einsum("npqgk,npqgc->gkc", output, image, optimize=True)
    return result.transpose(CHANNELS_FIRST) if conv.channels_first else result


def _rounded(problem: Problem, exact: NDArray[Any]) -> NDArray[Any]:
    """Accumulation is in f64, which is exact for 8-bit integers too, and rounds once. Integers wrap."""
    with np.errstate(all="ignore"):
        exact = exact if problem.accumulator.is_float else exact.astype(np.int64)
        return np.broadcast_to(exact.astype(problem.accumulator.numpy), problem.operation.shape)
