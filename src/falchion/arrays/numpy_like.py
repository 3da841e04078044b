"""NumPy and CuPy arrays."""

import sys
from typing import Any

from falchion.arrays.base import LOW_BITS, Allocator, Form, Kind, Layout, Reading
from falchion.arrays.streams import StreamHandle, stream_handle
from falchion.core.dtypes import as_dtype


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
        cuda, gpu = self._cupy.cuda, layout.gpu
        assert gpu is not None

        def allocate(stream: int) -> tuple[Any, int]:
            # CuPy's pool reuses memory in the order of the stream that was current when it was allocated.
            with cuda.Device(gpu), self._as_stream(gpu, stream):
                array = self._cupy.empty(layout.shape, layout.dtype.numpy)
            return array, array.data.ptr

        return allocate

    def _as_stream(self, gpu: int, stream: int) -> Any:
        cuda = self._cupy.cuda
        if stream == self.current_stream(gpu):
            return cuda.get_current_stream(gpu)
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(StreamHandle(stream))
        return cuda.ExternalStream(stream)
