"""`set_allocator`."""

from falchion.arrays import allocator
from falchion.core.errors import ArgumentTypeError
from falchion.ops.dispatch import forget_calls


def set_allocator(allocate: allocator.Allocate | None) -> None:
    """Takes all later GPU workspace from `allocate(size, stream)`. None restores the default.

    It is called with the call's GPU current, and returns an object whose `ptr` is the address of `size` bytes
    that are ready for use on `stream`, an integer handle that also speaks the CUDA stream protocol. The
    object is dropped as soon as the kernels are queued, so its memory must be freed in that stream's order.
    """
    if allocate is not None and not callable(allocate):
        raise ArgumentTypeError(
            f"allocate is {allocate!r}; expected a function of a size and a stream, or None"
        )
    allocator.chosen = allocate
    forget_calls()
