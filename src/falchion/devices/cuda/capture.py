"""Keeps what a captured call allocated for as long as its CUDA graph can be replayed."""

import ctypes
import threading
from ctypes import byref, c_int, c_uint64, c_void_p

from falchion.devices.cuda import driver
from falchion.devices.cuda.context import Context
from falchion.devices.cuda.driver import check

# The driver reports a graph's end by calling a C function, from any thread and even during exit, where a
# Python callback is unsafe. So the function releases one of CPython's raw locks, which needs no interpreter.
_new_lock = ctypes.CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, c_void_p).value
_held: dict[int, list[object]] = {}  # By the capture's identifier.


def hold_for_graph(context: Context, owner: object, stream: int) -> None:
    """If `stream` is capturing, holds `owner` until the graph and every instance of it are destroyed."""
    if not context.is_capturing(stream):
        return
    cuda, doing, capture, graph = context.cuda, "giving memory to a graph", c_uint64(), c_void_p()
    describe = driver.entry("cuStreamGetCaptureInfo", *[c_void_p] * 6)
    with context.current():
        check((describe(stream, byref(c_int()), byref(capture), byref(graph), None, None),), doing)
        if (owners := _held.setdefault(capture.value, new := list[object]())) is new:
            _acquire(lock := _new_lock(), 1)
            no_sync = int(cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
            token = check(cuda.cuUserObjectCreate(lock, cuda.CUhostFn(_RELEASE), 1, no_sync), doing)
            move = int(cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
            check(cuda.cuGraphRetainUserObject(graph.value, token, 1, move), doing)
            threading.Thread(target=_outlast, args=(lock, capture.value), daemon=True).start()
        owners.append(owner)


def _outlast(lock: int, capture: int) -> None:
    _acquire(lock, 1)
    del _held[capture]
