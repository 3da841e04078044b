"""PyTorch tensors, read directly: their exports are slow, and refuse some types and all gradients."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from operator import attrgetter
from typing import Any

from falchion.arrays.base import LOW_BITS, Allocator, Form, Kind, Layout, Loan, Memory, Reading
from falchion.core.dtypes import DType, as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.devices.cuda.context import LEGACY_STREAM

_DTYPE, _SHAPE, _DEVICE = map(attrgetter, ("dtype", "shape", "device"))
_DTYPES: dict[object, DType] = {}  # By PyTorch's own.


class TorchKind(Kind):
    allocates_any_order = True

    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        self._increment_versions = torch._C._increment_version
        # torch.cuda.current_stream takes longer than a launch.
        self.current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
        # What Inductor allocates with. It skips the dispatcher, and so takes half the time.
        self._empty_here: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        # torch.jit.trace needs no hint: its extents are new tensors each time, and match no prepared call.
        self.tracing_hints = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack

    def refuse_tracing(self, name: str) -> None:
        torch, keys = self._torch, self._torch._C._TorchDispatchModeKey
        modes = [torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)]
        if torch.jit.is_tracing():
            tracer = "torch.jit.trace"
        elif any(modes) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
            tracer = "make_fx, torch.export or a fake tensor mode"
        else:
            return
        raise ArgumentError(
            f"{name} is being traced by {tracer}, which cannot record this call; "
            "expected an operator of falchion.torch"
        )

    def read(self, array: Any, stream: int | None) -> Reading:
        if array.is_neg():
            return self._read_negated(array)
        address = array.data_ptr()
        low_bits = address & LOW_BITS if address else None
        return address, (self, array.dtype, array.shape, array.stride(), array.device, low_bits, True), None

    def read_many(self, arrays: Sequence[Any]) -> tuple[list[int], list[Form]] | None:
        """The forms that `read` gives, in half the time, since the loops are all in C."""
        tensor = self._torch.Tensor
        if not set(map(type, arrays)) <= {tensor, self._torch.nn.Parameter}:
            return None
        try:
            addresses, strides = list(map(tensor.data_ptr, arrays)), list(map(tensor.stride, arrays))
            low_bits = [address & LOW_BITS if address else None for address in addresses]
            dtypes, shapes, devices = map(_DTYPE, arrays), map(_SHAPE, arrays), map(_DEVICE, arrays)
            forms: list[Form] = list(
                zip(repeat(self), dtypes, shapes, strides, devices, low_bits, repeat(True))
            )
        except RuntimeError:  # `read` will say which array it was.
            return None
        return None if any(map(tensor.is_neg, arrays)) else (addresses, forms)

    def _read_negated(self, array: Any) -> Reading:
        """The memory holds the values' negatives, so a copy is read instead. It cannot serve as `out`."""
        copy = array.detach().resolve_neg()
        address, form, _ = self.read(copy, None)
        stream = self.current_stream(copy.device.index) if copy.is_cuda else None
        return address, (*form[:-1], False), Loan(copy, stream)

    def layout(self, form: Form, name: str) -> Layout:
        _, torch_dtype, shape, strides, device, low_bits, writable = form
        if low_bits is None or self._torch._C._is_tracing():
            self.refuse_tracing(name)
        place = device.type
        if place != "cpu" and (place != "cuda" or self._torch.version.hip):
            raise ArgumentError(f"{name} is on the device {device}; expected the CPU or an NVIDIA GPU")
        if low_bits is None and 0 not in shape:
            raise ArgumentTypeError(f"{name} is a tensor with no memory of its own; expected a dense tensor")
        dtype = _DTYPES.get(torch_dtype) or _DTYPES.setdefault(torch_dtype, as_dtype(torch_dtype, name))
        strides = tuple(map(dtype.size.__mul__, strides))
        gpu = device.index if place == "cuda" else None
        return Layout(dtype, tuple(shape), strides, gpu, low_bits or 0, writable)

    def before_write(self, array: Any, name: str) -> None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ArgumentError(f"{name} needs gradients, which are not recorded; expected a detached tensor")
        self._increment_versions((array,))  # So that autograd notices if it had saved the old values.

    def workspace(self, gpu: int) -> Memory:
        return _CachingAllocator(self._torch._C, gpu)

    def lasting(self) -> AbstractContextManager[Any]:
        mode: AbstractContextManager[Any] = self._torch.inference_mode(False)
        return mode

    def allocator(self, layout: Layout) -> Allocator:
        torch, gpu, shape = self._torch, layout.gpu, tuple(layout.shape)
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        dtype = getattr(torch, layout.dtype.numpy.name)
        strides = tuple(stride // layout.dtype.size for stride in layout.strides)
        empty_here, current_gpu, current_stream = self._empty_here, self._current_gpu, self.current_stream

        def allocate(stream: int) -> tuple[Any, int]:
            if gpu is not None and empty_here and gpu == current_gpu() and stream == current_stream(gpu):
                array = empty_here(shape, strides, dtype)
            else:
                # Memory is reused in the order of the stream that was current when it was allocated.
                # Under a functorch transform or a fake mode, a new tensor would have no memory.
                with (
                    self._on_stream(gpu, stream),
                    torch._C._DisableFuncTorch(),
                    torch._C._DisableTorchDispatch(),
                ):
                    array = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return array, array.data_ptr()

        return allocate

    def _on_stream(self, gpu: int | None, stream: int) -> Any:
        if gpu is None:
            return nullcontext()
        cuda, is_legacy = self._torch.cuda, stream == LEGACY_STREAM
        return cuda.stream(cuda.default_stream(gpu) if is_legacy else cuda.ExternalStream(stream, gpu))


class _CachingAllocator:
    """torch.cuda.caching_allocator_alloc, less its argument parsing. A captured graph keeps what it uses."""

    def __init__(self, native: Any, gpu: int) -> None:
        self._native, self._gpu = native, gpu

    def allocate(self, size: int, stream: int) -> int:
        previous = self._native._cuda_exchangeDevice(self._gpu)
        try:
            address: int = self._native._cuda_cudaCachingAllocator_raw_alloc(size, stream)
            return address
        finally:
            self._native._cuda_maybeExchangeDevice(previous)

    def free(self, address: int, stream: int) -> None:
        self._native._cuda_cudaCachingAllocator_raw_delete(address)
