"""NumPy and CuPy arrays."""

import sys
from contextlib import nullcontext
from typing import Any

from falchion.arrays.base import LOW_BITS, Allocator, Form, Kind, Layout, Reading
from falchion.arrays.streams import StreamHandle, stream_handle
from falchion.core.dtypes import as_dtype
from falchion.devices.cuda.capture import hold_for_graph
from falchion.devices.cuda.context import get_context


class NumpyKind(Kind):
    def read(self, array: Any, stream: int | None) -> Reading:
        address = array.ctypes.data
        form = self, array.dtype, array.shape, array.strides, None, address & LOW_BITS, array.flags.writeable
        return address, form, None

    def layout(self, form: Form, name: str) -> Layout:
        _, dtype, *rest = form
        return Layout(as_dtype(dtype, name), *rest)._replace(swapped=not dtype.isnative)


class CupyKind(NumpyKind):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def read(self, array: Any, stream: int | None) -> Reading:
        data = array.data
        form = self, array.dtype, array.shape, array.strides, data.device_id, data.ptr & LOW_BITS
        return data.ptr, form, None

    def current_stream(self, gpu: int) -> int:
        return stream_handle(self._cupy.cuda.get_current_stream(gpu).ptr)

    def allocator(self, layout: Layout) -> Allocator:
        cupy, gpu, shape, dtype = self._cupy, layout.gpu, layout.shape, layout.dtype.numpy
        cuda = cupy.cuda

        def allocate(stream: int) -> tuple[Any, int]:
            # Leaving a Device would put the primary context in the place of the caller's.
            with nullcontext() if cuda.runtime.getDevice() == gpu else cuda.Device(gpu):
                # CuPy's pool reuses memory in the order of the stream that was current at the allocation.
                current = cuda.get_current_stream()
                if stream != stream_handle(current.ptr):
                    # Not `with`: leaving it forgets a stream that the caller made current by `use`.
                    self._as_stream(stream).use()
                try:
                    array = cupy.empty(shape, dtype)
                finally:
                    current.use()
            hold_for_graph(get_context(gpu), array.data, stream)  # The pool knows nothing of graphs.
            return array, array.data.ptr

        return allocate

    def _as_stream(self, stream: int) -> Any:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(StreamHandle(stream))
        return cuda.ExternalStream(stream)
