"""What is known of an array, and what each framework has to supply."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from falchion.core.blocked import Blocked, Encoding
from falchion.core.dtypes import DType
from falchion.core.tensor import VECTOR_BYTES, Tensor, reach, round_up
from falchion.devices.cuda.memory import get_pool

# A reading is (address, form, loan). The form is a plain tuple, cheap to make and to hash, that starts
# with the array's Kind and holds everything but the address that a prepared call depends on.
Form: TypeAlias = tuple[Any, ...]
Reading: TypeAlias = "tuple[int, Form, Loan | None]"
# Given the stream, returns a new array and its address.
Allocator: TypeAlias = Callable[[int], tuple[Any, int]]

LOW_BITS = VECTOR_BYTES - 1
# The GPU of an empty array that has no address to tell it by.
ANY_GPU = -1


class Loan(NamedTuple):
    """Memory whose owner knows nothing of our stream. `owner` is held until the kernels are done."""

    owner: object
    stream: int | None = None  # Where its producer's work is queued, if that may be unfinished.


class Layout(NamedTuple):
    """An array without its address. `explain` and `tune` take one in place of an array."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    gpu: int | None = None  # None for the host.
    misalignment: int = 0  # The address modulo VECTOR_BYTES.
    writable: bool = True
    swapped: bool = False  # Whether the byte order is foreign.
    encoding: Encoding | None = None  # The shape and strides are those of what is stored.

    @staticmethod
    def dense(
        dtype: DType, shape: Sequence[int], gpu: int | None = None, order: Sequence[int] = ()
    ) -> "Layout":
        """`order` lists the axes in memory, slowest first. The default is C order."""
        strides, step = [0] * len(shape), dtype.size
        for axis in reversed(order or range(len(shape))):
            strides[axis], step = step, step * shape[axis]
        return Layout(dtype, tuple(shape), tuple(strides), gpu)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis whose stride matters."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]

    @property
    def span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, counted from the address."""
        low, high = (0, 0) if 0 in self.shape else reach(self.shape, self.strides)
        return low, high + self.dtype.size

    @property
    def is_native(self) -> bool:
        """Whether every element is aligned and in the machine's byte order, as kernels need."""
        size = self.dtype.size
        if not (self.swapped or math.gcd(self.misalignment, *self.strides) % size):
            return True
        steps = [self.misalignment, *(stride for _, stride in self.axes)]
        return self.is_empty or not (self.swapped or any(step % size for step in steps))

    def tensor(self, slot: int) -> Tensor:
        strides = tuple(map(self.dtype.size.__rfloordiv__, self.strides))
        tensor = Tensor(slot, self.dtype, self.shape, strides, not self.misalignment)
        return Blocked.of(tensor, self.encoding) if self.encoding else tensor

    def view(self, address: int, owner: object = None) -> np.ndarray[Any, Any]:
        """The elements' bits, as unsigned integers. Making the view touches no memory."""
        bits = np.dtype(f"u{self.dtype.size}")
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": (bits.newbyteorder() if self.swapped else bits).str,
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(_Interface(interface, owner))


class _Interface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


class Memory(Protocol):
    """Scratch memory, aligned to 256 bytes, that is allocated and freed in the order of a stream."""

    def allocate(self, size: int, stream: int) -> int: ...
    def free(self, address: int, stream: int) -> None: ...


class HostMemory:
    def __init__(self) -> None:
        self._blocks: dict[int, object] = {}

    def allocate(self, size: int, stream: int) -> int:
        block = np.empty(size + 256, np.uint8)
        address = round_up(block.ctypes.data, 256)
        self._blocks[address] = block
        return address

    def free(self, address: int, stream: int) -> None:
        del self._blocks[address]


class Kind:
    """A framework's arrays. By default, results are NumPy arrays."""

    # The framework's stream on a GPU, if it has such a thing.
    current_stream: Callable[[int], int] | None = None
    # Turns what an allocator made into the array that is returned, once the call has been queued.
    export: Callable[[Any], Any] | None = None
    # Whether its allocator follows the strides of any dense layout, and not only C order.
    allocates_any_order = False
    # Is shown each array that is about to be written.
    before_write: Callable[[Any, str], None] | None = None
    # Cheap tests of whether the framework may be tracing. If one is true, `refuse_tracing` decides.
    tracing_hints: tuple[Callable[[], object], ...] = ()

    def refuse_tracing(self, name: str) -> None:
        """Raises if the framework is recording a graph, from which the launch would be missing."""

    def read(self, array: Any, stream: int | None) -> Reading:
        raise NotImplementedError

    def read_many(self, arrays: Sequence[Any]) -> tuple[list[int], list[Form]] | None:
        """Their addresses and forms, if all are of this kind, need no loan, and can be read quickly."""
        return None

    def layout(self, form: Form, name: str) -> Layout:
        raise NotImplementedError

    def framework(self, form: Form) -> "Kind":
        """The kind of the array itself, if this one only wraps it."""
        return self

    def workspace(self, gpu: int) -> Memory:
        return get_pool(gpu)

    def lasting(self) -> AbstractContextManager[Any]:
        """Arrays allocated inside it are ordinary ones, whatever mode the caller has put the framework in."""
        return nullcontext()

    def allocator(self, layout: Layout) -> Allocator:
        def allocate(stream: int) -> tuple[Any, int]:
            array = np.empty(layout.shape, layout.dtype.numpy)
            return array, array.ctypes.data

        return allocate
