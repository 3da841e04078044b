"""A strict libcuda that runs no kernel, beneath the real bindings: two GPUs whose memory is the host's.

It replaces the driver for the whole process, so only a child process may install it.
"""

import ctypes
import itertools
import struct
import subprocess
import threading
from ctypes import c_char_p, c_int, c_uint64
from pathlib import Path
from types import SimpleNamespace

_SHIM = """
extern "C" {
void* (*resolve)(const char*, int, int);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, int*) {
  *function = resolve(name, version, flags);
  return 0;
}
}
"""
INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_SUPPORTED = 1, 201, 400, 801
CAPTURE_UNSUPPORTED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT, RELAXED = 900, 905, 906, 2
# Add a GPU's number for its primary context, and for a green one.
CONTEXT, GREEN_CONTEXT = 0x1000, 0x1010
MEMORY_POOLS_SUPPORTED = 115
# An H100's, by CUdevice_attribute.
_ATTRIBUTES = {13: 1980000, 16: 132, 36: 2619000, 37: 5120, 38: 50 << 20, 75: 9, 76: 0, 97: 227 << 10}
_TYPES = {"q": c_uint64, "i": c_int, "s": c_char_p}


class _Refused(Exception):
    pass


def _put(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def _get(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _entry(parameters, context=True, unsafe_in_capture=False):
    def declare(function):
        function.declaration = parameters, context, unsafe_in_capture
        return function

    return declare


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], 0


class FakeDriver:
    def __init__(self, folder):
        self.folder, self.thread = Path(folder), _Thread()
        self.memory = {}  # Address: (buffer, GPU)
        self.pool = {}  # By CUmemPool_attribute.
        self.version, self.attributes = 13000, {**_ATTRIBUTES, MEMORY_POOLS_SUPPORTED: 1}
        self.capturing, self.blocking = set(), set()  # Of streams.
        self.stream_contexts = {}  # Any other stream belongs to whichever context is current.
        self._captures, self._user_objects, self._owned = {}, {}, {}
        self.tiled_maps, self.im2col_maps, self.captured_sources = [], [], []
        self.launches, self.waits, self.uploads, self.synchronized = [], [], [], []
        self.modules, self.calls, self.launch_status = 0, [], 0
        self.resolved_with = {}  # Each function's latest cuGetProcAddress flags.
        self.clock, self.microseconds = 0.0, lambda launch: 10.0  # The GPU's time, and a launch's.
        self.graphs, self.replays, self.streams = {}, [], set()
        self._handles, self._times = itertools.count(0x100), {}
        self.idle = threading.Event()  # Events complete only while this is set.
        self.idle.set()
        self._events, self._event_contexts, self._functions, self._callbacks = {}, {}, {}, {}
        self._captured_events = set()
        library = f"{folder}/libcuda.so.1"
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(command, input=_SHIM.encode(), check=True)
        self._resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p, c_int, c_int)(self._address_of)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "resolve")
        slot.value = ctypes.cast(self._resolve, ctypes.c_void_p).value

    def _address_of(self, name, version, flags):
        self.resolved_with[name.decode()] = flags
        function = getattr(self, name.decode(), None)
        if function is None or version > self.version:
            return None
        parameters, context, unsafe_in_capture = function.declaration

        def call(*arguments):
            self.calls.append(name.decode())
            if context and not self.thread.contexts:
                return INVALID_CONTEXT
            if unsafe_in_capture and self.capturing and self.thread.capture_mode != RELAXED:
                return CAPTURE_UNSUPPORTED
            try:
                function(*arguments)
            except _Refused as refusal:
                return refusal.args[0]
            return 0

        prototype = ctypes.CFUNCTYPE(c_int, *[_TYPES[letter] for letter in parameters])
        return ctypes.cast(self._callbacks.setdefault(name, prototype(call)), ctypes.c_void_p).value

    @property
    def gpu(self):
        return self.thread.contexts[-1] % 16

    def _require(self, condition, code=INVALID_VALUE):
        if not condition:
            raise _Refused(code)

    def _context_of(self, stream):
        self._require(stream or not self.capturing & self.blocking, CAPTURE_IMPLICIT)
        return self.stream_contexts.get(stream, self.thread.contexts[-1])

    def destroy_capture(self, stream):
        """Ends a capture, and releases what its graph owns."""
        self.capturing.discard(stream)
        for destroy, pointer in self._owned.pop(self._captures.pop(stream, None), []):
            ctypes.CFUNCTYPE(None, c_uint64)(destroy)(pointer)

    def _owner(self, address, size=1):
        for start, (buffer, gpu) in list(self.memory.items()):
            if start <= address and address + size <= start + len(buffer) - 256:
                return gpu
        raise _Refused(INVALID_VALUE)

    cuInit = _entry("i", False)(lambda self, flags: None)
    cuDriverGetVersion = _entry("q", False)(lambda self, to: _put(to, "i", self.version))
    cuDeviceGetCount = _entry("q", False)(lambda self, to: _put(to, "i", 2))
    cuDeviceGet = _entry("qi", False)(lambda self, to, ordinal: _put(to, "i", ordinal))
    cuDeviceGetName = _entry("qii", False)(lambda self, to, size, gpu: _put(to, "5s", b"Fake"))
    cuDeviceGetAttribute = _entry("qii", False)(
        lambda self, to, key, gpu: _put(to, "i", self.attributes[key])
    )
    cuDevicePrimaryCtxRetain = _entry("qi", False)(lambda self, to, gpu: _put(to, "Q", CONTEXT + gpu))
    cuCtxGetCurrent = _entry("q", False)(lambda self, to: _put(to, "Q", [0, *self.thread.contexts][-1]))
    cuCtxGetDevice = _entry("q")(lambda self, to: _put(to, "i", self.gpu))
    cuCtxPushCurrent = _entry("q", False)(lambda self, context: self.thread.contexts.append(context))
    cuCtxSetCurrent = _entry("q", False)(lambda self, context: setattr(self.thread, "contexts", [context]))
    cuCtxPopCurrent = _entry("q")(lambda self, to: _put(to, "Q", self.thread.contexts.pop()))
    cuPointerGetAttribute = _entry("qiq", False)(lambda self, to, key, at: _put(to, "i", self._owner(at)))
    cuMemPoolSetAttribute = _entry("qiq")(
        lambda self, pool, key, at: self.pool.update({key: _get(at, "Q")[0]})
    )
    cuMemPoolGetAttribute = _entry("qiq")(lambda self, pool, key, to: _put(to, "Q", self.pool[key]))
    cuMemAllocFromPoolAsync = _entry("qqqq")(lambda self, to, size, pool, stream: self.cuMemAlloc(to, size))
    cuKernelGetAttribute = _entry("qiqi", False)(lambda self, to, key, kernel, gpu: _put(to, "i", 0))
    cuKernelGetFunction = _entry("qq", True, True)(lambda self, to, kernel: _put(to, "Q", kernel))
    cuStreamGetCtx = _entry("qq")(
        lambda self, stream, to: _put(to, "Q", self.stream_contexts.get(stream, self.thread.contexts[-1]))
    )
    cuEventSynchronize = _entry("q", True, True)(lambda self, event: self.idle.wait())
    cuEventDestroy = _entry("q")(lambda self, event: None)
    cuStreamDestroy = _entry("q")(lambda self, stream: self.streams.remove(stream))
    cuGraphDestroy = _entry("q")(lambda self, graph: self._require(self.graphs.pop(graph, None)))
    cuGraphExecDestroy = cuGraphDestroy

    @_entry("qq", True, True)
    def cuMemPoolCreate(self, to, properties):
        self._require(self.attributes[MEMORY_POOLS_SUPPORTED], NOT_SUPPORTED)
        _put(to, "Q", 1)

    @_entry("qq")
    def cuMemFreeAsync(self, at, stream):
        self._require(self.attributes[MEMORY_POOLS_SUPPORTED], NOT_SUPPORTED)
        self._context_of(stream)
        self._require(self.memory.pop(at, None))

    @_entry("qq")
    def cuStreamIsCapturing(self, stream, to):
        self._context_of(stream)
        _put(to, "i", stream in self.capturing)

    @_entry("qqqqqq")
    def cuStreamGetCaptureInfo(self, stream, status, identifier, graph, dependencies, count):
        self._require(stream in self.capturing)
        capture = self._captures.setdefault(stream, next(self._handles))
        _put(status, "i", 1), _put(identifier, "Q", capture), _put(graph, "Q", capture)

    @_entry("qqqii", False)
    def cuUserObjectCreate(self, to, pointer, destroy, references, flags):
        self._require(references == flags == 1)
        self._user_objects[handle := next(self._handles)] = destroy, pointer
        _put(to, "Q", handle)

    @_entry("qqii", False)
    def cuGraphRetainUserObject(self, graph, handle, references, flags):
        self._require(references == flags == 1 and graph in self._captures.values())
        self._owned.setdefault(graph, []).append(self._user_objects.pop(handle))

    @_entry("qi")
    def cuEventCreate(self, to, flags):
        self._event_contexts[event := next(self._handles)] = self.thread.contexts[-1]
        _put(to, "Q", event)

    @_entry("qqi")
    def cuStreamWaitEvent(self, stream, event, flags):
        self._context_of(stream)
        if event in self._captured_events:  # The stream joins the capture.
            self._require(stream, CAPTURE_IMPLICIT)
            self.capturing.add(stream)
        else:
            self._require(stream not in self.capturing, CAPTURE_ISOLATION)
        self.waits.append((self._events[event], stream))

    @_entry("qq")
    def cuEventRecord(self, event, stream):
        self._require(self._event_contexts[event] == self._context_of(stream), INVALID_HANDLE)
        if stream in self.capturing:
            self._captured_events.add(event)
        self._events[event], self._times[event] = stream, self.clock

    @_entry("qqq")
    def cuEventElapsedTime(self, to, start, end):
        self._require(self.synchronized[-1:] == [self._events[end]])
        _put(to, "f", (self._times[end] - self._times[start]) / 1e3)

    @_entry("qi")
    def cuStreamCreate(self, to, flags):
        self.streams.add(stream := next(self._handles))
        _put(to, "Q", stream)

    @_entry("qi")
    def cuStreamBeginCapture(self, stream, mode):
        self._require(stream and stream not in self.capturing)
        self.capturing.add(stream)
        self._first_captured = len(self.launches)

    @_entry("qq")
    def cuStreamEndCapture(self, stream, to):
        self.destroy_capture(stream)
        self.graphs[graph := next(self._handles)] = self.launches[self._first_captured :]
        _put(to, "Q", graph)

    @_entry("qqq")
    def cuGraphInstantiateWithFlags(self, to, graph, flags):
        self.graphs[runnable := next(self._handles)] = self.graphs[graph]
        _put(to, "Q", runnable)

    @_entry("qq")
    def cuGraphLaunch(self, runnable, stream):
        self.replays.append(self.graphs[runnable])
        self.clock += sum(map(self.microseconds, self.graphs[runnable]))

    @_entry("qiqq")
    def cuMemsetD8Async(self, to, byte, size, stream):
        self._owner(to, size)
        ctypes.memset(to, byte, size)

    @_entry("sqiqq", False)
    def cuGetProcAddress(self, name, to, version, flags, status):
        _put(to, "Q", self._address_of(name, version, flags))
        _put(status, "i", 0)

    @_entry("q", False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.thread.capture_mode,) = self.thread.capture_mode, _get(mode, "i")
        _put(mode, "i", previous)

    @_entry("q", True, True)
    def cuStreamSynchronize(self, stream):
        self._context_of(stream)
        self._require(stream not in self.capturing)
        self.synchronized.append(stream)

    @_entry("qq", True, True)
    def cuMemAlloc(self, to, size):
        buffer = ctypes.create_string_buffer(size + 256)
        address = ctypes.addressof(buffer) + 255 & -256
        self.memory[address] = buffer, self.gpu
        _put(to, "Q", address)

    cuMemHostAlloc = _entry("qqi", True, True)(lambda self, to, size, flags: self.cuMemAlloc(to, size))
    cuMemFreeHost = _entry("q", True, True)(lambda self, at: self._require(self.memory.pop(at, None)))
    cuMemFree = cuMemFreeHost

    @_entry("qqqq")
    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self._owner(to, size)
        if stream in self.capturing:  # A graph reads the source at each replay, so it must be pinned.
            self._owner(source, size)
            self.captured_sources.append(source)
        self.uploads.append(size)
        ctypes.memmove(to, source, size)

    @_entry("qqqq")
    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._owner(source, size)
        ctypes.memmove(to, source, size)

    @_entry("qqqqiqqi", False, True)
    def cuLibraryLoadData(self, to, image, *options):
        self._require(ctypes.string_at(image, 4) == b"\x7fELF")
        self.modules += 1
        _put(to, "Q", self.modules)

    @_entry("qqs", False)
    def cuLibraryGetKernel(self, to, library, name):
        handle = len(self._functions) + 1
        self._functions[handle] = SimpleNamespace(name=name.decode(), shared_limits={})
        _put(to, "Q", handle)

    @_entry("iiqi", False)
    def cuKernelSetAttribute(self, key, value, kernel, gpu):
        self._require(key == 8 and value <= _ATTRIBUTES[97])
        self._functions[kernel].shared_limits[gpu] = value

    @_entry("qiiqqqqqiiii")
    def cuTensorMapEncodeTiled(self, to, element, rank, address, extents, strides, box, steps, *modes):
        self._require(to % 64 == 0 and _get(steps, f"{rank}I") == (1,) * rank)
        sizes = _get(extents, f"{rank}Q"), _get(strides, f"{rank - 1}Q"), _get(box, f"{rank}I")
        self.tiled_maps.append((element, *sizes, *modes))
        self._require(address % 16 == 0 and not any(s % 16 for s in _get(strides, f"{rank - 1}Q")))
        self._require(all(_get(extents, f"{rank}Q")) and all(0 < s <= 256 for s in _get(box, f"{rank}I")))
        _put(to, "QQ", address, 2**64 - 1)

    @_entry("qiiqqqqqiiqiiii")
    def cuTensorMapEncodeIm2col(self, to, element, rank, address, extents, strides, lower, upper, *rest):
        channels, pixels, steps = rest[:3]
        self._require(rank == 4 and address % 16 == 0 and not any(s % 16 for s in _get(strides, "3Q")))
        corners = _get(lower, "2i"), _get(upper, "2i")
        self.im2col_maps.append((_get(extents, "4Q"), *corners, channels, pixels, _get(steps, "4I")))
        _put(to, "QQ", address, 2**64 - 1)

    @_entry("qq")
    def cuTensorMapReplaceAddress(self, tensor_map, address):
        self._require(tensor_map % 64 == 0 and address % 16 == 0)
        _put(tensor_map, "QQ", address, 2**64 - 1)

    @_entry("qqqq")
    def cuLaunchKernelEx(self, config, handle, arguments, extra):
        self._require(not self.launch_status, self.launch_status)
        *sides, shared, stream, attributes, count = _get(config, "7IQQI")
        function, context = self._functions[handle], self._context_of(stream)
        self._require(shared <= function.shared_limits.get(context % 16, 48 << 10))
        # An attribute is an identifier, padding and 64 bytes of value.
        values = [_get(attributes + 72 * index, "I4x3I") for index in range(count)]
        launch = SimpleNamespace(name=function.name, gpu=context % 16, sides=tuple(sides), shared=shared)
        launch.context = context
        launch.stream, launch.attributes = stream, {key: tuple(value) for key, *value in values}
        (launch.block,) = _get(arguments, "Q")
        launch.first_word = _get(launch.block, "Q")[0]  # On sm90, the address in the map of A.
        self.launches.append(launch)
