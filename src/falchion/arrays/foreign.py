"""Arrays that are known only by a protocol, DLPack or the CUDA array interface, and JAX's."""

import sys
from typing import Any

import numpy as np

from falchion.arrays import dlpack
from falchion.arrays.base import ANY_GPU, LOW_BITS, Allocator, Form, Kind, Layout, Loan, Reading
from falchion.arrays.streams import PROTOCOL_LEGACY_STREAM, stream_handle
from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.devices.cuda.capture import hold_for_graph
from falchion.devices.cuda.context import LEGACY_STREAM, get_context, gpu_of
from falchion.devices.cuda.memory import get_pool


class DeviceArray:
    """A result on the GPU, for any framework's `from_dlpack` or `asarray` to take without a copy."""

    def __init__(self, address: int, layout: Layout, stream: int, owner: object = None) -> None:
        assert layout.gpu is not None
        self.shape, self.dtype = layout.shape, layout.dtype.numpy
        self._address, self._layout, self._gpu = address, layout, layout.gpu
        self._stream, self._owner = stream, owner

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self._gpu}')"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the values, because the address is valid only while this array lives."""
        pool, data = get_pool(self._gpu), np.empty(self._layout.nbytes, np.uint8)
        if data.size:
            pool.download(data.ctypes.data, self._address, data.size, self._stream)
            pool.context.synchronize(self._stream)
        return _uploaded, (data, self._layout, self._gpu)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.type.__module__ != "numpy":
            raise AttributeError(f"the CUDA array interface has no name for {self.dtype}; use DLPack")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "data": (0 if self._layout.is_empty else self._address, False),
            "stream": self._stream or PROTOCOL_LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray can be shared, but not copied or moved")
        if stream != -1:
            get_context(self._gpu).order(self._stream, stream_handle(stream or LEGACY_STREAM))
        return dlpack.make_capsule(self._address, self._layout, self)


def _uploaded(data: np.ndarray[Any, Any], layout: Layout, gpu: int) -> Any:
    array, address = ForeignKind().allocator(layout)(LEGACY_STREAM)
    if data.size:
        get_pool(gpu).upload(address, data.ctypes.data, data.size, LEGACY_STREAM)
        get_context(gpu).synchronize(LEGACY_STREAM)
    return array


def _read_dlpack(array: Any, stream: int | None) -> tuple[int, Layout, Loan]:
    """The producer makes `stream` wait for the array."""
    on_gpu = array.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    consumer = (stream or PROTOCOL_LEGACY_STREAM) if on_gpu else None
    try:
        capsule = array.__dlpack__(stream=consumer, max_version=dlpack.VERSION)
    except TypeError:  # A producer from before DLPack 1.
        capsule = array.__dlpack__(stream=consumer)
    address, layout = dlpack.read_capsule(capsule)
    return address, layout, Loan(capsule, None if consumer is None else stream_handle(consumer))


def _read_interface(array: Any, interface: dict[str, Any]) -> tuple[int, Layout, Loan]:
    if interface.get("mask") is not None:
        raise ArgumentError("it has a mask")
    address, read_only = interface["data"]
    numpy_dtype = np.dtype(interface["typestr"])
    layout = Layout.dense(as_dtype(numpy_dtype, "it"), interface["shape"])
    layout = layout._replace(
        strides=tuple(interface.get("strides") or layout.strides),
        gpu=ANY_GPU if layout.is_empty else gpu_of(address),
        misalignment=address & LOW_BITS,
        writable=not read_only,
        swapped=not numpy_dtype.isnative,
    )
    stream = interface.get("stream")
    return address, layout, Loan(array, None if stream is None else stream_handle(stream))


class ForeignKind(Kind):
    def read(self, array: Any, stream: int | None) -> Reading:
        if stream is None and type(array) is DeviceArray:
            # The legacy stream, DLPack's default, cannot wait for a stream that is being captured.
            stream = array._stream if get_context(array._gpu).is_capturing(array._stream) else None
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            address, layout, loan = _read_dlpack(array, stream)
        elif interface := getattr(array, "__cuda_array_interface__", None):
            address, layout, loan = _read_interface(array, interface)
        else:
            raise ArgumentTypeError("it has neither __dlpack__ nor __cuda_array_interface__")
        if not address and not layout.is_empty:
            raise ArgumentError("its address is null")
        return address, (self, layout), loan

    def layout(self, form: Form, name: str) -> Layout:
        layout: Layout = form[1]
        return layout

    def allocator(self, layout: Layout) -> Allocator:
        if layout.gpu is None:
            return super().allocator(layout)
        pool = get_pool(layout.gpu)

        def allocate(stream: int) -> tuple[Any, int]:
            block = pool.allocate_lasting(layout.nbytes, stream)
            return DeviceArray(block.address, layout, stream, block), block.address

        return allocate


class JaxKind(ForeignKind):
    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def read(self, array: Any, stream: int | None) -> Reading:
        address, form, loan = super().read(array, stream)
        # The setting decides which types a result may have, and can change between calls.
        return address, (*form, self._jax.config.jax_enable_x64), loan

    def layout(self, form: Form, name: str) -> Layout:
        return super().layout(form, name)._replace(writable=False)

    def allocator(self, layout: Layout) -> Allocator:
        jax, dtype = self._jax, layout.dtype.numpy
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ArgumentTypeError(f"a result has type {dtype}, which JAX has only with jax_enable_x64")
        if layout.gpu is None:
            return super().allocator(layout)
        device = next(d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == layout.gpu)
        context = get_context(layout.gpu)

        def allocate(stream: int) -> tuple[Any, int]:
            # The memory is JAX's own: JAX lets go of an array as soon as its last reader is queued, which
            # is safe only if the memory is then reused in the order of JAX's stream.
            blank = jax.numpy.empty(layout.shape, dtype, device=device)
            if layout.is_empty:
                return blank, 0
            address, _, loan = _read_dlpack(blank, stream)
            hold_for_graph(context, loan, stream)
            return DeviceArray(address, layout, stream, loan), address

        return allocate

    def export(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self._jax.device_put(array, self._jax.local_devices(backend="cpu")[0])
        return self._jax.dlpack.from_dlpack(array) if isinstance(array, DeviceArray) else array
