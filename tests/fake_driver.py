"""A strict libcuda that runs no kernel, beneath the real bindings: two GPUs whose memory is the host's.

It replaces the driver for the whole process, so only a child process may install it.
"""

import ctypes
import itertools
import struct
import subprocess
import threading
from ctypes import c_char_p, c_int, c_uint64
from types import SimpleNamespace

_SHIM = """
extern "C" {
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  *function = resolve(name);
  return 0;
}
}
"""
INVALID_VALUE, INVALID_CONTEXT, CAPTURE_UNSUPPORTED, RELAXED, CONTEXT = 1, 201, 900, 2, 0x1000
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
        self.thread = _Thread()
        self.memory = {}  # Address: (buffer, GPU)
        self.pool = {}  # By CUmemPool_attribute.
        self.capturing = set()
        self.im2col_maps, self.captured_sources = [], []
        self.launches, self.waits, self.uploads, self.synchronized = [], [], [], []
        self.modules = 0
        self.clock, self.microseconds = 0.0, lambda launch: 10.0  # The GPU's time, and a launch's.
        self.graphs, self.replays, self.streams = {}, [], set()
        self._handles, self._times = itertools.count(0x100), {}
        self.idle = threading.Event()  # Events complete only while this is set.
        self.idle.set()
        self._events, self._functions, self._callbacks = {}, {}, {}
        library = f"{folder}/libcuda.so.1"
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(command, input=_SHIM.encode(), check=True)
        self._resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(self._address_of)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "resolve")
        slot.value = ctypes.cast(self._resolve, ctypes.c_void_p).value

    def _address_of(self, name):
        function = getattr(self, name.decode(), None)
        if function is None:
            return None
        parameters, context, unsafe_in_capture = function.declaration

        def call(*arguments):
            if context and not self.thread.contexts:
                return INVALID_CONTEXT
            if unsafe_in_capture and self.capturing and self.thread.capture_mode != RELAXED:
                return CAPTURE_UNSUPPORTED
            try:
                function(*arguments)
            except _Refused:
                return INVALID_VALUE
            return 0

        prototype = ctypes.CFUNCTYPE(c_int, *[_TYPES[letter] for letter in parameters])
        return ctypes.cast(self._callbacks.setdefault(name, prototype(call)), ctypes.c_void_p).value

    @property
    def gpu(self):
        return self.thread.contexts[-1] - CONTEXT

    def _require(self, condition):
        if not condition:
            raise _Refused

    def _owner(self, address, size=1):
        for start, (buffer, gpu) in list(self.memory.items()):
            if start <= address and address + size <= start + len(buffer) - 256:
                return gpu
        raise _Refused

    cuInit = _entry("i", False)(lambda self, flags: None)
    cuDriverGetVersion = _entry("q", False)(lambda self, to: _put(to, "i", 13000))
    cuDeviceGetCount = _entry("q", False)(lambda self, to: _put(to, "i", 2))
    cuDeviceGet = _entry("qi", False)(lambda self, to, ordinal: _put(to, "i", ordinal))
    cuDeviceGetName = _entry("qii", False)(lambda self, to, size, gpu: _put(to, "5s", b"Fake"))
    cuDeviceGetAttribute = _entry("qii", False)(lambda self, to, key, gpu: _put(to, "i", _ATTRIBUTES[key]))
    cuDevicePrimaryCtxRetain = _entry("qi", False)(lambda self, to, gpu: _put(to, "Q", CONTEXT + gpu))
    cuCtxGetCurrent = _entry("q", False)(lambda self, to: _put(to, "Q", [0, *self.thread.contexts][-1]))
    cuCtxPushCurrent = _entry("q", False)(lambda self, context: self.thread.contexts.append(context))
    cuCtxSetCurrent = _entry("q", False)(lambda self, context: setattr(self.thread, "contexts", [context]))
    cuCtxPopCurrent = _entry("q")(lambda self, to: _put(to, "Q", self.thread.contexts.pop()))
    cuPointerGetAttribute = _entry("qiq", False)(lambda self, to, key, at: _put(to, "i", self._owner(at)))
    cuMemPoolCreate = _entry("qq", True, True)(lambda self, to, properties: _put(to, "Q", 1))
    cuMemPoolSetAttribute = _entry("qiq")(
        lambda self, pool, key, at: self.pool.update({key: _get(at, "Q")[0]})
    )
    cuMemPoolGetAttribute = _entry("qiq")(lambda self, pool, key, to: _put(to, "Q", self.pool[key]))
    cuMemAllocFromPoolAsync = _entry("qqqq")(lambda self, to, size, pool, stream: self.cuMemAlloc(to, size))
    cuMemFreeAsync = _entry("qq")(lambda self, at, stream: self._require(self.memory.pop(at, None)))
    cuFuncGetAttribute = _entry("qiq")(lambda self, to, key, function: _put(to, "i", 0))
    cuStreamIsCapturing = _entry("qq")(lambda self, stream, to: _put(to, "i", stream in self.capturing))
    cuEventCreate = _entry("qi")(lambda self, to, flags: _put(to, "Q", next(self._handles)))
    cuEventSynchronize = _entry("q", True, True)(lambda self, event: self.idle.wait())
    cuEventDestroy = _entry("q")(lambda self, event: None)
    cuStreamWaitEvent = _entry("qqi")(lambda self, to, event, _: self.waits.append((self._events[event], to)))

    cuStreamDestroy = _entry("q")(lambda self, stream: self.streams.remove(stream))
    cuGraphDestroy = _entry("q")(lambda self, graph: self._require(self.graphs.pop(graph, None)))
    cuGraphExecDestroy = cuGraphDestroy

    @_entry("qq")
    def cuEventRecord(self, event, stream):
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
        self.capturing.remove(stream)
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
        _put(to, "Q", self._address_of(name))
        _put(status, "i", 0)

    @_entry("q", False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.thread.capture_mode,) = self.thread.capture_mode, _get(mode, "i")
        _put(mode, "i", previous)

    @_entry("q")
    def cuStreamSynchronize(self, stream):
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

    @_entry("qq", True, True)
    def cuModuleLoadData(self, to, image):
        self._require(ctypes.string_at(image, 4) == b"\x7fELF")
        self.modules += 1
        _put(to, "Q", self.modules)

    @_entry("qqs")
    def cuModuleGetFunction(self, to, module, name):
        handle = len(self._functions) + 1
        self._functions[handle] = SimpleNamespace(name=name.decode(), gpu=self.gpu, shared_limit=48 << 10)
        _put(to, "Q", handle)

    @_entry("qii")
    def cuFuncSetAttribute(self, function, key, value):
        self._require(key == 8 and value <= _ATTRIBUTES[97])
        self._functions[function].shared_limit = value

    @_entry("qiiqqqqqiiii")
    def cuTensorMapEncodeTiled(self, to, element, rank, address, extents, strides, box, *_):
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
        *sides, shared, stream, attributes, count = _get(config, "7IQQI")
        function = self._functions[handle]
        self._require(function.gpu == self.gpu and shared <= function.shared_limit)
        # An attribute is an identifier, padding and 64 bytes of value.
        values = [_get(attributes + 72 * index, "I4x3I") for index in range(count)]
        launch = SimpleNamespace(name=function.name, gpu=self.gpu, sides=tuple(sides), shared=shared)
        launch.stream, launch.attributes = stream, {key: tuple(value) for key, *value in values}
        (launch.block,) = _get(arguments, "Q")
        launch.first_word = _get(launch.block, "Q")[0]  # On sm90, the address in the map of A.
        self.launches.append(launch)
