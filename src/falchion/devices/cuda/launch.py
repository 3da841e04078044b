"""Prepared launches: all that a repeated call does is patch what has changed and launch."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from falchion.codegen.params import TENSOR_MAP_BYTES, ParameterBlock
from falchion.codegen.program import Launch, Program
from falchion.core.dtypes import BOOL, F32, F64, I64
from falchion.core.stats import COUNTERS
from falchion.core.target import Target
from falchion.core.tensor import WORKSPACE, ceil_div, round_up
from falchion.devices.cuda.context import LEGACY_STREAM, Context
from falchion.devices.cuda.driver import check, entry
from falchion.devices.cuda.tensor_maps import get_encoder

_SCALAR_TYPES: dict[object, Any] = {
    BOOL: ctypes.c_bool,
    I64: ctypes.c_int64,
    F32: ctypes.c_float,
    F64: ctypes.c_double,
}
# A CUlaunchConfig (grid, block, shared memory, stream, attributes), then the address of the one argument.
_HEADER = struct.Struct("7I Q QI Q")
_STREAM_AT, _ARGUMENTS_AT = 32, _HEADER.size - 8
_HEADER_BYTES = TENSOR_MAP_BYTES  # The parameter block follows, and the driver wants its maps aligned.
_ATTRIBUTE = struct.Struct("I4x 3I52x")  # A CUlaunchAttribute: its identifier and value.
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
# A model's layers share a program, and PyTorch gives each the same addresses in every step. Restoring a copy
# of the buffer then saves a driver call for each tensor map.
_MOST_SNAPSHOTS, _MOST_SNAPSHOT_BYTES = 2048, 4096
_snapshots: dict[tuple[object, ...], bytes] = {}  # Not a `Memo`, whose eviction would add 2 µs to a miss.


@functools.cache
def _attributes(cluster: int, starts_early: bool) -> tuple[int, int, object]:
    """Their address and count, and the memory that holds them."""
    packed = _ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1) * (cluster > 1)
    packed += _ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0) * starts_early
    memory = ctypes.create_string_buffer(packed)
    return ctypes.addressof(memory), len(packed) // _ATTRIBUTE.size, memory


def _spread(launch: Launch, target: Target) -> int:
    """A kernel that starts early would crowd onto the few SMs that the last one left idle.

    So a small grid asks for just enough shared memory that no SM can hold more than its share of the CTAs.
    """
    share = ceil_div(launch.blocks, target.sm_count)
    return max(launch.shared_bytes, 0 if share > 8 else target.shared_bytes // (share + 1))


class PreparedProgram:
    """One buffer holds the launch configurations, parameter blocks and tables, as the last call left them."""

    def __init__(self, context: Context, target: Target, program: Program, kernels: list[int]) -> None:
        self.workspace_bytes = program.workspace_bytes
        self._context, self._primary, self._encoder = context, int(context.handle), get_encoder()
        # With no argument types: the bindings, or ctypes given types, would convert them on every call.
        self._launch_kernel = entry("cuLaunchKernelEx")
        self._lock = threading.Lock()
        self._pointers: Sequence[int] = ()
        self._stream = LEGACY_STREAM
        self._identity = object()  # For its snapshots' keys, which must not keep it alive.
        self._launches: list[tuple[Any, ...]] = []  # The arguments of each, already converted.
        self._stream_words: list[int] = []
        self._scalar_fields: list[tuple[Any, int]] = []
        self._pointer_fields: list[tuple[int, int, int]] = []  # The word in the buffer, slot and offset.
        self._maps: list[tuple[int, int, int, int, int, Any]] = []  # Its address too, and `Encoder.describe`.
        self._kept: dict[bytes, int] = {}  # Where graphs read their tables from.

        # Tables lie together at the end of the workspace, so one copy moves them all.
        tables = [launch.table for launch in program.launches if launch.table]
        self._tables_offset = tables[0].place.offset if tables else program.workspace_bytes
        self._tables_bytes = program.workspace_bytes - self._tables_offset
        sizes = [_HEADER_BYTES + round_up(len(x.params.template), _HEADER_BYTES) for x in program.launches]
        at = round_up(self._tables_bytes, _HEADER_BYTES)
        memory = bytearray(at + sum(sizes) + _HEADER_BYTES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._address = round_up(address, _HEADER_BYTES)
        buffer = memoryview(memory)[self._address - address :][: at + sum(sizes)]
        self._buffer, self._words = buffer, buffer.cast("q")

        for contents, place in tables:
            self._fill(buffer, place.offset - self._tables_offset, contents)
        starts_early = target.has_clusters
        for launch, kernel, size in zip(program.launches, kernels, sizes, strict=True):
            header = self._address + at
            sides = launch.blocks, 1, 1, launch.threads, 1, 1
            shared = _spread(launch, target) if starts_early else launch.shared_bytes
            attributes = _attributes(launch.cluster, starts_early)[:2]
            _HEADER.pack_into(buffer, at, *sides, shared, LEGACY_STREAM, *attributes, header + _HEADER_BYTES)
            self._fill(buffer, at + _HEADER_BYTES, launch.params)
            arguments = header, kernel, header + _ARGUMENTS_AT, None
            self._launches.append(tuple(map(ctypes.c_void_p.from_param, arguments)))
            self._stream_words.append((at + _STREAM_AT) // 8)
            at += size

    def _fill(self, buffer: memoryview, block: int, params: ParameterBlock) -> None:
        buffer[block : block + len(params.template)] = params.template
        for at, scalar in params.scalars:
            field = _SCALAR_TYPES[scalar.dtype].from_address(self._address + block + at)
            self._scalar_fields.append((field, scalar.position))
        for at, pointer in params.pointers:
            self._pointer_fields.append(((block + at) // 8, pointer.tensor.slot, pointer.tensor.offset))
        for at, declared in params.maps:
            tensor, (mask, description) = declared.tensor, self._encoder.describe(declared)
            word, address = (block + at) // 8, self._address + block + at
            self._maps.append((word, tensor.slot, tensor.offset, address, mask, description))

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        cuda = self._context.cuda
        failed, current = cuda.cuCtxGetCurrent()
        switched = (failed or int(current) != self._primary) and self._context.enter()
        try:
            with self._lock:  # The driver has copied the parameters by the time that a launch returns.
                if stream != self._stream:
                    self._move_to(stream)
                if pointers != self._pointers:
                    self._point_at(pointers)
                for field, position in self._scalar_fields:
                    field.value = scalars[position]
                if self._tables_bytes:
                    self._upload(pointers[WORKSPACE], stream)
                for arguments in self._launches:
                    if status := self._launch_kernel(*arguments):
                        check((cuda.CUresult(status),), "launching a kernel")
                    COUNTERS.launches += 1
        finally:
            if switched:
                cuda.cuCtxPopCurrent()

    def _point_at(self, pointers: Sequence[int]) -> None:
        previous, self._pointers = self._pointers, ()  # In case this is interrupted.
        if len(self._buffer) > _MOST_SNAPSHOT_BYTES:
            self._patch(previous, pointers)
        elif snapshot := _snapshots.get(key := (self._identity, self._stream, *pointers)):
            self._buffer[:] = snapshot
        else:
            self._patch(previous, pointers)
            if len(_snapshots) >= _MOST_SNAPSHOTS:
                _snapshots.clear()
            _snapshots[key] = self._buffer.tobytes()
        self._pointers = pointers[:]

    def _patch(self, previous: Sequence[int], pointers: Sequence[int]) -> None:
        words = self._words
        for word, slot, offset in self._pointer_fields:
            words[word] = pointers[slot] + offset
        replace_address = self._encoder.replace_address
        for word, slot, offset, address, mask, description in self._maps:
            pointer = pointers[slot]
            if not previous:
                self._encoder.encode(address, description, pointer + offset)
            elif previous[slot] == pointer:
                continue
            elif status := replace_address(address, pointer + offset):
                check((status,), "moving a tensor map")
            if mask:
                words[word + 1] &= mask

    def _move_to(self, stream: int) -> None:
        if stream != LEGACY_STREAM:
            self._context.check_stream(stream)
        self._stream = -1  # In case this is interrupted.
        for word in self._stream_words:
            self._words[word] = stream
        self._stream = stream

    def _upload(self, workspace: int, stream: int) -> None:
        """The driver reads pageable memory at once. A graph reads at each replay, so it gets a copy."""
        cuda, source, size = self._context.cuda, self._address, self._tables_bytes
        if int(check(cuda.cuStreamIsCapturing(stream), "querying a stream")):
            tables = ctypes.string_at(source, size)
            if tables not in self._kept:
                # A graph may be replayed at any time, so this must outlive the call and the caller's context.
                with self._context.current(self._context.handle):
                    result = cuda.cuMemHostAlloc(size, cuda.CU_MEMHOSTALLOC_PORTABLE)
                kept = int(check(result, "allocating a graph's tables"))
                ctypes.memmove(kept, source, size)
                self._kept[tables] = kept
            source = self._kept[tables]
        result = cuda.cuMemcpyHtoDAsync(workspace + self._tables_offset, source, size, stream)
        check(result, "copying a list's tables")

    def free_captured_tables(self) -> None:
        """Only for a caller that owns every graph that captured this, and will never replay them again."""
        with self._context.current(self._context.handle):
            while self._kept:
                check(self._context.cuda.cuMemFreeHost(self._kept.popitem()[1]), "freeing a graph's tables")
