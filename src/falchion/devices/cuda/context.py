"""A GPU's primary context, which every framework shares, and the ordering of its streams."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from falchion.devices.cuda import driver
from falchion.devices.cuda.driver import check

# Handles are integers. The driver also knows the legacy stream as 1, which DLPack requires.
LEGACY_STREAM = 0
_GetPointerAttribute = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)


class Context:
    def __init__(self, ordinal: int) -> None:
        self.cuda = driver.start()
        doing = f"opening GPU {ordinal}"
        gpu = check(self.cuda.cuDeviceGet(ordinal), doing)
        self.handle = check(self.cuda.cuDevicePrimaryCtxRetain(gpu), doing)
        self._waiter = ThreadPoolExecutor(1, "falchion")  # Its thread starts with its first task.

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's context, and lets it load and allocate while a graph is captured."""
        cuda, doing = driver.start(), "switching contexts"
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cuda.cuCtxPushCurrent(self.handle), doing)
        try:
            mode = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
            try:
                yield
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            cuda.cuCtxPopCurrent()

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(int(check(self.cuda.cuStreamIsCapturing(stream), "querying a stream")))

    def synchronize(self, stream: int) -> None:
        with self.current():
            check(self.cuda.cuStreamSynchronize(stream), "waiting for a stream")

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that is now in `earlier`."""
        if earlier != later:
            with self.current():
                event = self._record(earlier)
                waited = self.cuda.cuStreamWaitEvent(later, event, 0)
                self.cuda.cuEventDestroy(event)
                check(waited, "ordering two streams")

    def keep_alive(self, owner: object, stream: int) -> None:
        """Holds `owner` until the work now in `stream` is done. A graph's arrays are its user's to hold."""
        if not self.is_capturing(stream):
            with self.current():
                self._waiter.submit(self._outlast, self._record(stream), owner)

    def _record(self, stream: int) -> object:
        flags = self.cuda.CUevent_flags
        sleeping = int(flags.CU_EVENT_DISABLE_TIMING) | int(flags.CU_EVENT_BLOCKING_SYNC)
        event = check(self.cuda.cuEventCreate(sleeping), "making an event")
        check(self.cuda.cuEventRecord(event, stream), "recording an event")
        return event

    def _outlast(self, event: object, owner: object) -> None:
        with self.current():
            self.cuda.cuEventSynchronize(event)
            self.cuda.cuEventDestroy(event)


@functools.cache
def get_context(ordinal: int) -> Context:
    return Context(ordinal)


def gpu_of(address: int) -> int:
    """The GPU that holds an address."""
    cuda, doing, ordinal = driver.start(), "finding an array's GPU", ctypes.c_int()
    # The driver is called directly, because cuda-bindings 13.3 answers 0 for this attribute on any GPU.
    entry, _ = check(cuda.cuGetProcAddress(b"cuPointerGetAttribute", 12000, 0), doing)
    attribute = int(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    check((_GetPointerAttribute(entry)(ctypes.byref(ordinal), attribute, address),), doing)
    return ordinal.value
