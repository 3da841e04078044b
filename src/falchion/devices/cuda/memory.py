"""Stream-ordered GPU memory for workspace, staged host arrays and results that no framework owns."""

import functools

from falchion.devices.cuda.context import LEGACY_STREAM, get_context
from falchion.devices.cuda.driver import check

# Free memory beyond this goes back to the driver whenever a stream is waited for.
RETAINED_BYTES = 512 * 2**20


class Pool:
    """In a captured stream, allocating and freeing become nodes of the graph, which then owns the memory."""

    def __init__(self, ordinal: int) -> None:
        self.context = get_context(ordinal)
        cuda = self._cuda = self.context.cuda
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        with self.context.current():
            self._handle = check(cuda.cuMemPoolCreate(properties), "making a memory pool")
        self.retain(RETAINED_BYTES)

    def retain(self, size: int) -> None:
        cuda = self._cuda
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self.context.current():
            check(cuda.cuMemPoolSetAttribute(self._handle, threshold, cuda.cuuint64_t(size)), "sizing a pool")

    def reserved_bytes(self) -> int:
        reserved = self._cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        with self.context.current():
            return int(check(self._cuda.cuMemPoolGetAttribute(self._handle, reserved), "measuring a pool"))

    def allocate(self, size: int, stream: int) -> int:
        with self.context.current():
            result = self._cuda.cuMemAllocFromPoolAsync(max(size, 1), self._handle, stream)
            return int(check(result, f"allocating {size} bytes"))

    def allocate_lasting(self, size: int, stream: int) -> int:
        """Memory that outlives the call, and so stays outside a graph that is being captured."""
        if not self.context.is_capturing(stream):
            return self.allocate(size, stream)
        with self.context.current():
            return int(check(self._cuda.cuMemAlloc(max(size, 1)), f"allocating {size} bytes"))

    def free(self, address: int, stream: int = LEGACY_STREAM) -> None:
        with self.context.current():
            check(self._cuda.cuMemFreeAsync(address, stream), "freeing memory")

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        with self.context.current():
            check(self._cuda.cuMemsetD8Async(address, byte, size, stream), "filling memory")

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Pageable memory has been read when this returns; pinned memory may not have been."""
        with self.context.current():
            check(self._cuda.cuMemcpyHtoDAsync(address, host_address, size, stream), "copying to the GPU")

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        with self.context.current():
            check(self._cuda.cuMemcpyDtoHAsync(host_address, address, size, stream), "copying from the GPU")


@functools.cache
def get_pool(ordinal: int) -> Pool:
    return Pool(ordinal)
