"""Stream-ordered GPU memory for workspace, staged host arrays and results that no framework owns."""

import contextlib
import functools
import weakref

from falchion.devices.cuda.capture import hold_for_graph
from falchion.devices.cuda.context import LEGACY_STREAM, get_context
from falchion.devices.cuda.driver import check

# Free memory beyond this goes back to the driver whenever a stream is waited for.
RETAINED_BYTES = 512 * 2**20


class Block:
    """Memory that is freed when the last reference to this is dropped."""

    def __init__(self, pool: "Pool", address: int) -> None:
        self.address = address
        weakref.finalize(self, pool.free_dropped, address).atexit = False


class Pool:
    """The plain allocator, for a GPU without memory pools, such as a vGPU. Freeing waits for the stream."""

    def __init__(self, ordinal: int) -> None:
        self.context = get_context(ordinal)
        self._cuda, self._call = self.context.cuda, self.context.call
        self._dropped: list[int] = []

    def retain(self, size: int) -> None:
        """Sets how much free memory is kept between calls, if any can be."""

    def reserved_bytes(self) -> int:
        return 0

    def allocate(self, size: int, stream: int) -> int:
        return int(self._call(f"allocating {size} bytes", self._cuda.cuMemAlloc, max(size, 1)))

    def free(self, address: int, stream: int = LEGACY_STREAM) -> None:
        if self.context.is_capturing(stream):
            return hold_for_graph(self.context, Block(self, address), stream)
        self.context.synchronize(stream)
        self._call("freeing memory", self._cuda.cuMemFree, address)

    def allocate_lasting(self, size: int, stream: int) -> Block:
        """Memory that outlives the call. Under capture it is allocated outside the graph, which holds it."""
        if not self.context.is_capturing(stream):
            return Block(self, self.allocate(size, stream))
        block = Block(self, Pool.allocate(self, size, stream))
        hold_for_graph(self.context, block, stream)
        return block

    def free_dropped(self, address: int) -> None:
        """Frees on the legacy stream. While a capture bars that, it is put off until the next drop."""
        self._dropped.append(address)
        if not self.context.is_barred(LEGACY_STREAM):
            with contextlib.suppress(IndexError):  # Any thread may take the last one.
                while True:
                    self.free(self._dropped.pop())

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        self._call("filling memory", self._cuda.cuMemsetD8Async, address, byte, size, stream)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Pageable memory has been read when this returns; pinned memory may not have been."""
        self._call("copying to the GPU", self._cuda.cuMemcpyHtoDAsync, address, host_address, size, stream)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        self._call("copying from the GPU", self._cuda.cuMemcpyDtoHAsync, host_address, address, size, stream)


class StreamOrderedPool(Pool):
    """In a captured stream, allocating and freeing become nodes of the graph, which then owns the memory."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        cuda = self._cuda
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._handle = self._call("making a memory pool", cuda.cuMemPoolCreate, properties)
        self.retain(RETAINED_BYTES)

    def retain(self, size: int) -> None:
        cuda = self._cuda
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call(
            "sizing a pool", cuda.cuMemPoolSetAttribute, self._handle, threshold, cuda.cuuint64_t(size)
        )

    def reserved_bytes(self) -> int:
        reserved = self._cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(self._call("measuring a pool", self._cuda.cuMemPoolGetAttribute, self._handle, reserved))

    def allocate(self, size: int, stream: int) -> int:
        allocate = self._cuda.cuMemAllocFromPoolAsync
        return int(self._call(f"allocating {size} bytes", allocate, max(size, 1), self._handle, stream))

    def free(self, address: int, stream: int = LEGACY_STREAM) -> None:
        self._call("freeing memory", self._cuda.cuMemFreeAsync, address, stream)


@functools.cache
def get_pool(ordinal: int) -> Pool:
    cuda = get_context(ordinal).cuda
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    has_pools = check(cuda.cuDeviceGetAttribute(attribute, ordinal), f"querying GPU {ordinal}")
    return StreamOrderedPool(ordinal) if has_pools else Pool(ordinal)
