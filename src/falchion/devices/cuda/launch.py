"""Prepared launches: all that a repeated call does is patch what has changed and launch."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from falchion.codegen.params import TENSOR_MAP_BYTES, Im2colMap, ParameterBlock, TensorMap
from falchion.codegen.program import Launch, Program
from falchion.core.dtypes import BOOL, F32, F64, I64
from falchion.core.stats import COUNTERS
from falchion.core.tensor import WORKSPACE, round_up
from falchion.devices.cuda.context import LEGACY_STREAM, Context
from falchion.devices.cuda.driver import check

L2_PROMOTION_BYTES = 128
# TMA only moves bits, so one type of each size serves all.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "FLOAT64"}
_SCALAR_TYPES: dict[object, Any] = {
    BOOL: ctypes.c_bool,
    I64: ctypes.c_int64,
    F32: ctypes.c_float,
    F64: ctypes.c_double,
}
# Drivers up to this version set a bit in the map of a small tensor that lets TMA touch memory past its end.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = 13010, 131072, 1 << 21


class _MapField:
    """A tensor map, edited in place inside a parameter block."""

    def __init__(self, cuda: Any, declared: TensorMap, at: int) -> None:
        self._cuda, self._declared, self._at = cuda, declared, at
        self._map: Any = None
        self.slot, self.offset, self.address = declared.tensor.slot, declared.tensor.offset, 0
        low, high = declared.tensor.span
        version = check(cuda.cuDriverGetVersion(), "reading the driver's version")
        faulty = version <= _LAST_FAULTY_DRIVER and high - low < _SMALL_TENSOR_BYTES
        self._faulty_word = ctypes.c_uint64.from_address(at + 8) if faulty else None

    def point_at(self, address: int) -> None:
        if self._map is None:
            self._encode(address)
        else:
            result = self._cuda.cuTensorMapReplaceAddress(self._map, address)
            if result[0]:
                check(result, "moving a tensor map")
        if self._faulty_word is not None:
            self._faulty_word.value &= ~_FAULTY_BIT
        self.address = address

    def _encode(self, address: int) -> None:
        cuda, declared = self._cuda, self._declared
        element = "TFLOAT32" if declared.round_to_tf32 else _MAP_TYPES[declared.tensor.dtype.size]
        swizzle = "NONE" if declared.swizzle_bytes == 16 else f"{declared.swizzle_bytes}B"
        box: list[Any]
        if isinstance(declared, Im2colMap):
            encode, steps = cuda.cuTensorMapEncodeIm2col, declared.traversal_strides
            box = [list(declared.lower_corner), list(declared.upper_corner), declared.box[1], declared.box[0]]
        else:
            encode, steps = cuda.cuTensorMapEncodeTiled, (1,) * len(declared.extents)
            box = [[cuda.cuuint32_t(extent) for extent in declared.box_extents]]
        result = encode(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(declared.extents),
            address,
            [cuda.cuuint64_t(extent) for extent in declared.extents],
            [cuda.cuuint64_t(stride) for stride in declared.byte_strides],
            *box,
            [cuda.cuuint32_t(step) for step in steps],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{L2_PROMOTION_BYTES}B"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded = check(result, f"encoding {declared}")
        ctypes.memmove(self._at, encoded.getPtr(), TENSOR_MAP_BYTES)
        self._map = cuda.CUtensorMap(_ptr=self._at)


def _launch_config(cuda: Any, launch: Launch, starts_early: bool) -> Any:
    attributes = []
    if launch.cluster > 1:
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = cluster.value.clusterDim
        sides.x, sides.y, sides.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if starts_early:
        early = cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Blocks:
    """One thread's parameter blocks and launch configurations, as its last call left them."""

    def __init__(self, cuda: Any, program: Program, functions: Sequence[Any], starts_early: bool) -> None:
        self.pointers: Sequence[int] = ()
        self.stream = LEGACY_STREAM
        self.maps: list[_MapField] = []
        self.pointer_fields: list[tuple[ctypes.c_uint64, int, int]] = []
        self.scalar_fields: list[tuple[Any, int]] = []
        self.launches: list[tuple[Any, Any, int]] = []
        self.tables: tuple[int, int, int] | None = None  # Host address, offset in the workspace, bytes.
        self._memory: list[object] = []
        for launch, function in zip(program.launches, functions, strict=True):
            arguments = ctypes.c_void_p(self._allocate(len(launch.params.template)))
            self._fill(cuda, launch.params, arguments.value or 0)
            self._memory.append(arguments)
            config = _launch_config(cuda, launch, starts_early)
            self.launches.append((config, function, ctypes.addressof(arguments)))
        if tables := [launch.table for launch in program.launches if launch.table]:
            # They lie together at the end of the workspace, so one copy moves them all.
            start = tables[0].place.offset
            size = program.workspace_bytes - start
            self.tables = self._allocate(size), start, size
            for contents, place in tables:
                self._fill(cuda, contents, self.tables[0] + place.offset - start)

    def _allocate(self, size: int) -> int:
        memory = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
        self._memory.append(memory)
        return round_up(ctypes.addressof(memory), TENSOR_MAP_BYTES)  # The driver wants maps aligned.

    def _fill(self, cuda: Any, params: ParameterBlock, block: int) -> None:
        ctypes.memmove(block, bytes(params.template), len(params.template))
        self.maps += [_MapField(cuda, declared, block + at) for at, declared in params.maps]
        self.pointer_fields += [
            (ctypes.c_uint64.from_address(block + at), pointer.tensor.slot, pointer.tensor.offset)
            for at, pointer in params.pointers
        ]
        self.scalar_fields += [
            (_SCALAR_TYPES[scalar.dtype].from_address(block + at), scalar.position)
            for at, scalar in params.scalars
        ]

    def point_at(self, pointers: Sequence[int]) -> None:
        self.pointers = ()  # In case this is interrupted.
        for field, slot, offset in self.pointer_fields:
            field.value = pointers[slot] + offset
        for tensor_map in self.maps:
            address = pointers[tensor_map.slot] + tensor_map.offset
            if address != tensor_map.address:
                tensor_map.point_at(address)
        self.pointers = pointers[:]


class PreparedProgram:
    def __init__(self, context: Context, program: Program, functions: list[Any], starts_early: bool) -> None:
        self.workspace_bytes = program.workspace_bytes
        self._cuda, self._context, self._context_id = context.cuda, context.handle, int(context.handle)
        self._recipe = context.cuda, program, functions, starts_early
        self._relaxed = context.current  # It allows allocating while a graph is captured.
        self._kept: dict[bytes, int] = {}  # Where graphs read their tables from.
        self._thread = threading.local()

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        cuda = self._cuda
        failed, current = cuda.cuCtxGetCurrent()
        switched = failed or int(current) != self._context_id
        if switched:
            check(cuda.cuCtxPushCurrent(self._context), "switching contexts")
        try:
            try:
                blocks = self._thread.blocks
            except AttributeError:
                blocks = self._thread.blocks = _Blocks(*self._recipe)
            if pointers != blocks.pointers:
                blocks.point_at(pointers)
            if stream != blocks.stream:
                for config, _, _ in blocks.launches:
                    config.hStream = stream
                blocks.stream = stream
            for field, position in blocks.scalar_fields:
                field.value = scalars[position]
            if blocks.tables:
                self._upload(blocks.tables, pointers[WORKSPACE], stream)
            for config, function, arguments in blocks.launches:
                result = cuda.cuLaunchKernelEx(config, function, arguments, 0)
                if result[0]:
                    check(result, "launching a kernel")
                COUNTERS.launches += 1
        finally:
            if switched:
                cuda.cuCtxPopCurrent()

    def _upload(self, place: tuple[int, int, int], workspace: int, stream: int) -> None:
        """The driver reads pageable memory at once. A graph reads at each replay, so it gets a copy."""
        cuda, (source, offset, size) = self._cuda, place
        if int(check(cuda.cuStreamIsCapturing(stream), "querying a stream")):
            tables = ctypes.string_at(source, size)
            if tables not in self._kept:
                with self._relaxed():  # It outlives the call: a graph may be replayed at any time.
                    kept = int(check(cuda.cuMemHostAlloc(size, 0), "allocating a graph's tables"))
                ctypes.memmove(kept, source, size)
                self._kept[tables] = kept
            source = self._kept[tables]
        check(cuda.cuMemcpyHtoDAsync(workspace + offset, source, size, stream), "copying a list's tables")

    def free_captured_tables(self) -> None:
        """Only for a caller that owns every graph that captured this, and will never replay them again."""
        with self._relaxed():
            while self._kept:
                check(self._cuda.cuMemFreeHost(self._kept.popitem()[1]), "freeing a graph's tables")
