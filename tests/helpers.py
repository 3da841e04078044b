"""Strided arrays with guard bands, on any device, and an independent reference to hold results against."""

import ml_dtypes
import numpy as np
import pytest

import falchion as fl
from falchion import codegen, tuner
from falchion.arrays import Layout, dlpack
from falchion.core.dtypes import as_dtype
from falchion.devices import get_device
from falchion.devices.cuda.memory import get_pool
from falchion.lowering import lower

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
POISON = 0xFF  # Bytes of it are NaN in every float type.
GUARD_BYTES = 256


def gpu_torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


def f64(array):
    return np.asarray(array).astype(np.float64)


def runnable(config, device):
    """`config`, unless the test must be skipped because the device lacks its family."""
    needed = {"sm90": [90], "sm80": range(80, 200), "sm75": range(75, 200)}.get(config.family)
    target = get_device(device).target
    if target and needed and target.capability not in needed:
        pytest.skip("this GPU lacks the family")
    return config


def is_integer(dtype):
    return np.dtype(dtype).kind in "iu"


def random_array(rng, shape, dtype):
    if is_integer(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


class Buffer:
    """Poisoned memory with guard bands, on the host and, for a cuda device, on the GPU too."""

    def __init__(self, size, device):
        block = np.full(size + 2 * GUARD_BYTES + 256, POISON, np.uint8)
        self.bytes = block[-block.ctypes.data % 256 :][: size + 2 * GUARD_BYTES]
        self.gpu = int(device[5:] or 0) if device.startswith("cuda") else None
        if self.gpu is not None:
            self.pool = get_pool(self.gpu)
            self.address = self.pool.allocate(self.bytes.size, 0)

    def __del__(self):
        if hasattr(self, "address"):  # After a kernel's fault, the allocation fails.
            self.pool.free(self.address)

    def view(self, dtype, shape, strides=None, offset=0):
        """`strides` and `offset` are in bytes."""
        return np.ndarray(shape, dtype, self.bytes, GUARD_BYTES + offset, strides)

    def expose(self, view):
        """What to call with: `view` itself, or the same view of a fresh copy of the buffer on the GPU."""
        if self.gpu is None:
            return view
        self.pool.upload(self.address, self.bytes.ctypes.data, self.bytes.size, 0)
        self.pool.context.synchronize(0)
        layout = Layout(as_dtype(view.dtype, "view"), view.shape, view.strides, self.gpu)
        return GpuView(self, self.address + view.ctypes.data - self.bytes.ctypes.data, layout)

    def fetch(self):
        if self.gpu is not None:
            self.pool.download(self.bytes.ctypes.data, self.address, self.bytes.size, 0)
            self.pool.context.synchronize(0)


class GpuView:
    """A DLPack array with any strides, negative ones too, whose contents are ready."""

    def __init__(self, buffer, address, layout):
        self.buffer, self.address, self.layout = buffer, address, layout

    def __dlpack_device__(self):
        return dlpack.CUDA, self.layout.gpu

    def __dlpack__(self, stream=None):
        return dlpack.make_capsule(self.address, self.layout, self.buffer)


class Interface:
    """A GpuView that has only the CUDA array interface."""

    def __init__(self, view, stream=None, read_only=False):
        self.view = view
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": view.layout.shape,
            "strides": view.layout.strides,
            "typestr": view.layout.dtype.numpy.str,
            "data": (view.address, read_only),
            "stream": stream,
        }


def layout_of(shape, order="row", pad=0, step=1, flip=(), shift=0):
    """Strides and an offset, in elements, and the size that they need.

    order  "row", "column" (the last two axes exchanged), or the axes from outermost to innermost
    pad    unused elements after each innermost run; "aligned" fills it to a multiple of 16
    step   the innermost stride
    flip   the axes that run backwards
    shift  elements before the first, which misalign it
    """
    axes = list(range(len(shape))) if isinstance(order, str) else list(order)
    if order == "column":
        axes[-2:] = axes[-2:][::-1]
    strides, size = [0] * len(shape), step
    for axis in reversed(axes):
        strides[axis], size = size, size * max(shape[axis], 1)
        if axis == axes[-1]:
            size += -size % 16 if pad == "aligned" else pad
    for axis in flip:
        shift += max(shape[axis] - 1, 0) * strides[axis]
        strides[axis] *= -1
    return strides, shift, size + shift


class Strided:
    """An array in a Buffer of its own. `array` is what to call with."""

    def __init__(self, device, shape, dtype, values=None, **layout):
        strides, offset, size = layout_of(shape, **layout)
        item = np.dtype(dtype).itemsize
        self.buffer = Buffer(size * item, device)
        self.view = self.buffer.view(dtype, shape, [stride * item for stride in strides], offset * item)
        if values is not None:
            self.view[...] = values
        self.array = self.buffer.expose(self.view)

    def read(self):
        """The elements, once every other byte is known to be untouched."""
        self.buffer.fetch()
        values = self.view.copy()
        bits = self.view.view(f"u{self.view.itemsize}")
        bits[...] = np.iinfo(bits.dtype).max
        assert (self.buffer.bytes == POISON).all(), "memory outside the array was written"
        self.view[...] = values
        return values


def place(values, device, **layout):
    return Strided(device, values.shape, values.dtype, values, **layout).array


def to_numpy(array):
    """A result of any kind, on the host."""
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "detach"):
        import torch

        dtype = as_dtype(array.dtype, "array").numpy
        bits = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return bits.view(dtype).reshape(array.shape)
    if hasattr(array, "get"):
        return array.get()
    if hasattr(array, "__array__"):
        return np.asarray(array)
    capsule = array.__dlpack__(stream=1)
    address, layout = dlpack.read_capsule(capsule)
    values, pool = np.empty(layout.shape, layout.dtype.numpy), get_pool(layout.gpu)
    if values.size:
        pool.download(values.ctypes.data, address, values.nbytes, 0)
        pool.context.synchronize(0)
    return values


def sum_error(a, b, precision=None):
    """A bound on each sum's error: half a unit of the accumulator for each addition, and twice that for
    tensor cores, which truncate. Hopper keeps 14 bits within the 128 products of an fp8 partial sum."""
    k = a.shape[-1]
    unit = k * 2.0 ** (-52 if a.dtype == np.float64 else -23)
    if a.dtype in (E4M3, E5M2) and b.dtype in (E4M3, E5M2):
        unit += 2.0**-13 * (4 + (k if precision == "fast_fp8" else min(k, 128)) / 16)
    unit += {"tf32": 2.0**-10 + 2.0**-22, "3xtf32": 2.0**-20}.get(precision, 0)
    return unit * (np.abs(a.astype(np.float64)) @ np.abs(b.astype(np.float64)))


def assert_close(got, exact, error):
    """`got` is a number within `error` of `exact`, converted to its type with rounding and saturation."""
    assert got.shape == np.shape(exact)
    if is_integer(got.dtype):
        limits = np.iinfo(got.dtype)
        low, high = (np.clip(np.rint(exact + sign * error), limits.min, limits.max) for sign in (-1, 1))
    else:
        largest = 448 if got.dtype == E4M3 else np.inf
        with np.errstate(over="ignore"):
            ends = (np.clip(exact + sign * error, -largest, largest) for sign in (-1, 1))
            low, high = (np.asarray(end).astype(got.dtype).astype(np.float64) for end in ends)
    values = got.astype(np.float64)
    wrong = ~((low <= values) & (values <= high))
    first = tuple(np.argwhere(wrong)[0]) if wrong.any() else None
    assert first is None, (
        f"{wrong.sum()} of {wrong.size} are wrong; {first} is {got[first]}, not {exact[first]}"
    )


def assert_product(got, a, b, precision=None):
    exact = np.asarray(a.astype(np.float64) @ b.astype(np.float64))
    integers = is_integer(a.dtype) and is_integer(b.dtype)
    if integers and not is_integer(got.dtype) and got.dtype != np.float64:
        exact = exact.astype(np.float32).astype(np.float64)
    assert_close(got, exact, 0 if integers else sum_error(a, b, precision))


def assert_linear(got, a, b, c, alpha, beta, activation=lambda x: x):
    product, added = alpha * (f64(a) @ f64(b)), beta * f64(c)
    error = abs(alpha) * sum_error(a, b) + 2.0**-22 * (abs(product) + abs(added))
    assert_close(to_numpy(got), activation(product + added), error)


def check_product(device, a, b, out_dtype, layouts=({}, {}, {}), **keywords):
    """Multiplies strided copies of `a` and `b` into a poisoned output, and checks every byte near it."""
    out = Strided(device, np.matmul(a.astype(bool), b.astype(bool)).shape, out_dtype, **layouts[2])
    operands = place(a, device, **layouts[0]), place(b, device, **layouts[1])
    assert fl.matmul(*operands, out=out.array, device=device, **keywords) is out.array
    got = out.read()
    assert_product(got, a, b, keywords.get("precision"))
    return got


def program_for(problem, target, wanted=None):
    lowered = lower(problem, target)
    return codegen.generate(lowered, tuner.choose(lowered, wanted).config)
