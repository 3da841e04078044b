"""One kernel launch: checks it against the GPU's limits, fills in its parameters and runs it."""

import ctypes
import os
import struct
import threading
from collections.abc import Sequence

import numpy as np

from falchion.codegen.params import MAX_PARAMETER_BYTES, ParameterBlock
from falchion.codegen.program import Launch
from falchion.core.errors import ArgumentError, KernelError
from falchion.core.stats import COUNTERS
from falchion.core.target import Target
from falchion.core.tensor import Tensor
from falchion.devices.emulator import tensor_maps
from falchion.devices.emulator.compiler import Compiler, load_kernels, load_runtime


class _Array(ctypes.Structure):
    """`Array` in runtime/machine.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("low", ctypes.c_size_t),
        ("high", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    """`Launch` in runtime/machine.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("params", ctypes.c_char_p),
        ("arrays", ctypes.POINTER(_Array)),
        ("seed", ctypes.c_uint64),
        ("params_bytes", ctypes.c_int),
        ("array_count", ctypes.c_int),
        ("capability", ctypes.c_int),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("cluster", ctypes.c_int),
    )


# The runtime holds one machine, so a process loads it once and its threads take turns.
_lock = threading.Lock()
_runtime: ctypes.CDLL | None = None
if hasattr(os, "register_at_fork"):  # A child must not inherit a launch that is half done.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _loaded_runtime(compiler: Compiler) -> ctypes.CDLL:
    global _runtime
    with _lock:
        if _runtime is None:
            _runtime = load_runtime(compiler)
            _runtime.fl_emulator_launch.restype = ctypes.c_char_p
        return _runtime


class EmulatedLaunch:
    """Called with the pointers and scalars of `Prepared`."""

    def __init__(self, launch: Launch, target: Target, compiler: Compiler) -> None:
        _check_limits(launch, target)
        self._launch, self._capability = launch, target.capability
        self._run = _loaded_runtime(compiler).fl_emulator_launch
        library = load_kernels(compiler, launch.source, target.capability)
        try:
            self._kernel = ctypes.addressof(ctypes.c_char.in_dll(library, f"fl_kernel_{launch.name}"))
        except ValueError:
            raise KernelError(f"the source has no kernel {launch.name}") from None

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float]) -> None:
        launch = self._launch
        arrays: list[_Array] = []
        params = self._fill_in(launch.params, pointers, scalars, arrays)
        if launch.table:
            table, place = self._fill_in(launch.table.contents, pointers, scalars, arrays), launch.table.place
            ctypes.memmove(pointers[place.slot] + place.offset, table, len(table))
        request = _Launch(
            kernel=self._kernel,
            params=params,
            arrays=(_Array * len(arrays))(*arrays),
            seed=_seed(),
            params_bytes=len(params),
            array_count=len(arrays),
            capability=self._capability,
            blocks=launch.blocks,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            cluster=launch.cluster,
        )
        with _lock:
            COUNTERS.launches += 1
            fault = self._run(ctypes.byref(request))
        if fault:
            raise KernelError(f"kernel {launch.name}: {fault.decode(errors='replace')}")

    def _fill_in(
        self, block: ParameterBlock, pointers: Sequence[int], scalars: Sequence[float], arrays: list[_Array]
    ) -> bytes:
        """The block's bytes. Appends the memory that it lets the kernel touch to `arrays`."""
        params = bytearray(block.template)

        def put(at: int, value: bytes) -> None:
            params[at : at + len(value)] = value

        def admit(at: int, tensor: Tensor, writable: bool) -> int:
            low, high = (pointers[tensor.slot] + end for end in tensor.span)
            arrays.append(_Array(f"p.{block.paths[at]}".encode(), low, high, writable))
            return pointers[tensor.slot] + tensor.offset

        for at, scalar in block.scalars:
            with np.errstate(over="ignore"):
                put(at, np.array(scalars[scalar.position]).astype(scalar.dtype.numpy).tobytes())
        for at, pointer in block.pointers:
            put(at, struct.pack("Q", admit(at, pointer.tensor, pointer.writable) % 2**64))
        for at, tensor_map in block.maps:
            # Only TMA may write through a map, and it stays within the map by construction.
            address = admit(at, tensor_map.tensor, writable=False)
            if fault := tensor_maps.broken_limit(tensor_map, address):
                raise KernelError(f"kernel {self._launch.name}: the tensor map p.{block.paths[at]} {fault}")
            put(at, tensor_maps.encode(tensor_map, address, len(arrays) - 1))
        return bytes(params)


def _check_limits(launch: Launch, target: Target) -> None:
    limits = {
        "blocks": (launch.blocks, 1, 2**31 - 1),
        "threads in a block": (launch.threads, 1, 1024),
        "bytes of shared memory": (launch.shared_bytes, 0, target.shared_bytes),
        "blocks in a cluster": (launch.cluster, 1, 8 if target.has_clusters else 1),
        "bytes of parameters": (len(launch.params.template), 0, MAX_PARAMETER_BYTES),
    }
    for what, (value, least, most) in limits.items():
        if not least <= value <= most:
            allowed = f"sm{target.capability} allows {least} to {most}"
            raise KernelError(f"kernel {launch.name} asks for {value} {what}; {allowed}")
    if launch.blocks % launch.cluster:
        raise KernelError(f"kernel {launch.name} has {launch.blocks} blocks in clusters of {launch.cluster}")


def _seed() -> int:
    text = os.environ.get("FALCHION_EMULATOR_SEED") or "0"
    try:
        return int(text) % 2**64
    except ValueError:
        raise ArgumentError(f"FALCHION_EMULATOR_SEED is {text!r}; expected an integer") from None
