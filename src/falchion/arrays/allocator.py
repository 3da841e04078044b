"""Workspace from the user's allocator."""

from collections.abc import Callable
from typing import Any

from falchion.arrays.base import Memory
from falchion.arrays.streams import StreamHandle
from falchion.core.errors import ArgumentTypeError
from falchion.devices.cuda.context import get_context

ALIGNMENT = 256
Allocate = Callable[[int, int], Any]
# What `set_allocator` was last given.
chosen: Allocate | None = None


def workspace_memory(gpu: int, usual: Memory) -> Memory:
    return usual if chosen is None else _UsersMemory(chosen, gpu, usual)


class _UsersMemory:
    """A captured graph gets the usual memory, which knows how to last as long as the graph does."""

    def __init__(self, allocate: Allocate, gpu: int, usual: Memory) -> None:
        self._allocate, self._context, self._usual = allocate, get_context(gpu), usual
        self._buffers: dict[int, object] = {}

    def allocate(self, size: int, stream: int) -> int:
        if self._context.is_capturing(stream):
            return self._usual.allocate(size, stream)
        with self._context.current():
            buffer = self._allocate(size, StreamHandle(stream))
        address = getattr(buffer, "ptr", None)
        if not isinstance(address, int) or address <= 0 or address % ALIGNMENT:
            raise ArgumentTypeError(
                f"the allocator returned a {type(buffer).__name__} whose ptr is {address!r}; "
                f"expected an object whose ptr is a GPU address aligned to {ALIGNMENT} bytes"
            )
        self._buffers[address] = buffer
        return address

    def free(self, address: int, stream: int) -> None:
        if address not in self._buffers:
            return self._usual.free(address, stream)
        with self._context.current():
            del self._buffers[address]
