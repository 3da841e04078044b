"""The context that a GPU's work runs in, and the ordering of its streams."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_void_p
from typing import Any

from falchion.core.errors import ArgumentError
from falchion.devices.cuda import driver
from falchion.devices.cuda.driver import check

# Handles are integers. The driver also knows the legacy stream as 1, which DLPack requires.
# Every context has its own legacy stream, and the handle means that of the thread's current context.
LEGACY_STREAM = 0
_NOT_SUPPORTED, _CAPTURE_IMPLICIT = 801, 906
_QUERYING = "querying a stream"


class Context:
    """The caller's context if that is on this GPU, as a green context may be, or else the primary one."""

    def __init__(self, ordinal: int) -> None:
        self.cuda, self.ordinal = driver.start(), ordinal
        doing = f"opening GPU {ordinal}"
        gpu = check(self.cuda.cuDeviceGet(ordinal), doing)
        self.handle = check(self.cuda.cuDevicePrimaryCtxRetain(gpu), doing)
        self._waiter = ThreadPoolExecutor(1, "falchion")  # Its thread starts with its first task.

    def enter(self) -> bool:
        """Pushes the primary context unless the thread has one on this GPU. Returns whether it did."""
        failed, gpu = self.cuda.cuCtxGetDevice()
        if not failed and int(gpu) == self.ordinal:
            return False
        check(self.cuda.cuCtxPushCurrent(self.handle), "switching contexts")
        return True

    @contextlib.contextmanager
    def current(self, handle: object = None) -> Iterator[None]:
        """Enters this context, or `handle`, and allows loading and allocating during graph capture."""
        cuda, doing = driver.start(), "switching contexts"
        if handle is not None:
            check(cuda.cuCtxPushCurrent(handle), doing)
        pushed = handle is not None or self.enter()
        try:
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
            try:
                yield
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            if pushed:
                cuda.cuCtxPopCurrent()

    def call(self, doing: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """One checked call to the driver, in this context."""
        with self.current():
            return check(function(*arguments), doing)

    def _context_of(self, stream: int) -> Any:
        """Needs a current context, and gives that where an early driver cannot name a green stream's."""
        result = self.cuda.cuStreamGetCtx(stream)
        return check(self.cuda.cuCtxGetCurrent() if result[0] == _NOT_SUPPORTED else result, _QUERYING)

    def check_stream(self, stream: int) -> None:
        """A kernel runs in its stream's context, so the driver would launch it on the wrong GPU."""
        if int(owner := self._context_of(stream)) != int(self.handle):
            with self.current(owner):
                gpu = int(check(self.cuda.cuCtxGetDevice(), _QUERYING))
            if gpu != self.ordinal:
                raise ArgumentError(f"stream is on cuda:{gpu}; expected the call's GPU, cuda:{self.ordinal}")

    def is_capturing(self, stream: int) -> bool:
        if stream == LEGACY_STREAM:
            return False
        pushed = self.enter()  # `current` would take longer than the query.
        result = self.cuda.cuStreamIsCapturing(stream)
        if pushed:
            self.cuda.cuCtxPopCurrent()
        return bool(int(check(result, _QUERYING)))

    def is_barred(self, stream: int) -> bool:
        """While a blocking stream is captured, any use of the legacy stream ruins the capture."""
        with self.current():
            return stream == LEGACY_STREAM and self.cuda.cuStreamIsCapturing(stream)[0] == _CAPTURE_IMPLICIT

    def synchronize(self, stream: int) -> None:
        self.call("waiting for a stream", self.cuda.cuStreamSynchronize, stream)

    def order(self, earlier: int, later: int) -> bool:
        """Makes the stream `later` wait for the work that is now in `earlier`. Returns whether it could.

        A capturing stream cannot wait for work outside its graph, so there the host waits in its place.
        """
        if earlier == later:
            return True
        if (self.is_capturing(later) or self.is_barred(later)) and not self.is_capturing(earlier):
            if not self.is_barred(earlier):  # Or else the capturing stream is blocking, and waits anyway.
                self.synchronize(earlier)
            return False
        with self.current():
            event = self._record(earlier)
            waited = self.cuda.cuStreamWaitEvent(later, event, 0)
            self.cuda.cuEventDestroy(event)
            check(waited, "ordering two streams")
        return True

    def keep_alive(self, owner: object, stream: int) -> None:
        """Holds `owner` until the work now in `stream` is done. A graph's inputs are its user's to hold."""
        if not self.is_capturing(stream):
            with self.current():
                self._waiter.submit(self._outlast, self._record(stream), owner)

    def _record(self, stream: int) -> object:
        cuda, flags = self.cuda, self.cuda.CUevent_flags
        sleeping = int(flags.CU_EVENT_DISABLE_TIMING) | int(flags.CU_EVENT_BLOCKING_SYNC)
        # An event must belong to the same context as the stream that records it.
        with self.current(self._context_of(stream)):
            event = check(cuda.cuEventCreate(sleeping), "making an event")
            check(cuda.cuEventRecord(event, stream), "recording an event")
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
    attribute = int(driver.start().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    # The driver is called directly, because cuda-bindings 13.3 answers 0 for this attribute on any GPU.
    get_attribute, ordinal = driver.entry("cuPointerGetAttribute", c_void_p, c_int, c_void_p), c_int()
    check((get_attribute(ctypes.byref(ordinal), attribute, address),), "finding an array's GPU")
    return ordinal.value
