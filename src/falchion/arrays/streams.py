"""Every framework's streams, as the driver's integer handles."""

from typing import Any

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.devices.cuda.context import LEGACY_STREAM

# What DLPack and the CUDA array interface call the legacy stream: they forbid 0.
PROTOCOL_LEGACY_STREAM = 1


class StreamHandle(int):
    """A handle that speaks the CUDA stream protocol."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


def stream_handle(stream: Any) -> int:
    """Reads an integer, a CUstream, or a torch, CuPy or cuda.core stream."""
    if type(stream) is int:
        handle = stream
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
        handle = stream.ptr
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    else:
        raise ArgumentTypeError(
            f"stream is of type {type(stream).__name__}; expected an integer handle, a CUstream, "
            "or a torch, CuPy or cuda.core stream"
        )
    if not 0 <= handle < 2**63:
        raise ArgumentError(f"stream is {handle}; expected the handle of a CUDA stream")
    return LEGACY_STREAM if handle == PROTOCOL_LEGACY_STREAM else int(handle)
