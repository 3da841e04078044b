"""Scratch arrays on which candidates are checked and timed, so that the user's own are never written."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from falchion.core.config import Config
from falchion.core.dtypes import DType
from falchion.core.errors import DeviceError
from falchion.core.tensor import ceil_div, round_up
from falchion.devices.base import Prepared
from falchion.devices.cuda import timing
from falchion.devices.cuda.launch import PreparedProgram
from falchion.devices.cuda.memory import get_pool
from falchion.tuner.answer import Answer

FLOAT_POISON = 0xFF  # NaN in every float type.
INTEGER_POISON = 0xA5  # Far from zero and from the values at which results saturate.
MAX_SETS, MAX_ROTATED_BYTES = 256, 2**31
# Random data repeats after this many elements: a prime, so that no two rows or tiles are alike.
PERIOD = 1_000_003


class Slot(NamedTuple):
    dtype: DType
    span: tuple[int, int]  # In bytes, from the pointer.
    misalignment: int
    is_output: bool
    contents: NDArray[Any] | None  # The span of an input. None for an operand, which gets random values.
    is_packed: bool  # Whether each byte is two values.

    @property
    def bytes(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def elements(self) -> int:
        return self.bytes // self.dtype.size

    @property
    def is_random(self) -> bool:
        return not self.is_output and self.contents is None


class Rig(ExitStack):
    """Works in the host's memory, for the emulator."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = 0
        self._workspace, self._workspace_bytes = 0, 0
        self._comparers = self.enter_context(ThreadPoolExecutor())

    def load(self, slots: Sequence[Slot], scalars: Sequence[float], rotation: int, has_floats: bool) -> None:
        """`rotation` is how many sets of arrays outgrow L2, and `has_floats` whether the kernel uses any."""
        self._slots, self._scalars, self._has_floats = slots, scalars, has_floats
        count = min(rotation, MAX_SETS, ceil_div(MAX_ROTATED_BYTES, sum(slot.bytes for slot in slots)))
        values = [_random(slot, seed) if slot.is_random else slot.contents for seed, slot in enumerate(slots)]
        self._sets = [list(map(self._place, slots, values)) for _ in range(count)]
        self._checked = [
            self._place(slot, _small_integers(slot, seed)) if slot.is_random else pointer
            for seed, (slot, pointer) in enumerate(zip(slots, self._sets[0], strict=True))
        ]
        # Every candidate's outputs are read into the same arrays: touching new pages costs as much as a copy.
        self._outputs = [
            (slot, pointer + slot.span[0], np.empty(slot.elements, slot.dtype.numpy))
            for slot, pointer in zip(slots, self._checked, strict=True)
            if slot.is_output and slot.bytes
        ]

    def trust(self, reference: Prepared) -> None:
        self._answers = [Answer(got.copy(), self._has_floats) for got in self._run_poisoned(reference)]

    def why_wrong(self, prepared: Prepared) -> str | None:
        """Whole spans are compared, so a stray write between an output's rows counts too."""
        pairs = zip(self._answers, self._run_poisoned(prepared), strict=True)
        wrong = sum(answer.count_wrong(got, self._comparers) for answer, got in pairs)
        return f"{wrong:,} elements are wrong or unwritten" if wrong else None

    def time(self, candidates: Mapping[Config, Prepared], rounds: int) -> dict[Config, float]:
        """The median microseconds of a call. The candidates take turns, so throttling slows them alike."""
        for prepared in candidates.values():
            self._reserve(prepared.workspace_bytes)
        sides = [partial(self._run_every_set, prepared) for prepared in candidates.values()]
        return {
            config: statistics.median(samples) / len(self._sets)
            for config, samples in zip(candidates, self._sample(sides, rounds), strict=True)
        }

    def _run_every_set(self, prepared: Prepared) -> None:
        for pointers in self._sets:
            prepared([*pointers, self._workspace], self._scalars, self._stream)

    def _run_poisoned(self, prepared: Prepared) -> list[NDArray[Any]]:
        """The outputs, which the next run overwrites."""
        self._reserve(prepared.workspace_bytes)
        for slot, address, _ in self._outputs:
            self._fill(address, FLOAT_POISON if slot.dtype.is_float else INTEGER_POISON, slot.bytes)
        for slot, pointer in zip(self._slots, self._checked, strict=True):
            if slot.contents is not None and slot.bytes:  # A kernel may have changed a bound state.
                self._write(pointer + slot.span[0], slot.contents)
        if prepared.workspace_bytes:  # Or the last candidate's accumulators could pass for this one's.
            self._fill(self._workspace, FLOAT_POISON, prepared.workspace_bytes)
        prepared([*self._checked, self._workspace], self._scalars, self._stream)
        for _, address, got in self._outputs:
            self._read(got, address)
        return [got for _, _, got in self._outputs]

    def _reserve(self, size: int) -> None:
        if size > self._workspace_bytes:
            self._workspace_bytes = size + size // 8
            self._workspace = self._allocate(self._workspace_bytes)

    def _place(self, slot: Slot, values: NDArray[Any] | None) -> int:
        """A pointer to new memory for the slot, which `values` fill by repeating."""
        before = round_up(-slot.span[0], 256) + slot.misalignment
        pointer = self._allocate(before + slot.span[1]) + before
        if values is not None and values.size:
            data = values.reshape(-1).view(np.uint8)
            for done in range(0, slot.bytes, data.size):
                self._write(pointer + slot.span[0] + done, data[: slot.bytes - done])
        return pointer

    def _allocate(self, size: int) -> int:
        try:
            block = np.empty(size + 256, np.uint8)
        except (MemoryError, ValueError) as error:  # The second is for sizes past 2**63.
            raise DeviceError(f"the host is out of memory for a scratch array of {size:,} bytes") from error
        self.callback(lambda: block)
        return round_up(block.ctypes.data, 256)

    def _fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def _write(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def _read(self, array: NDArray[Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def _sample(self, sides: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        samples: list[list[float]] = [[] for _ in sides]
        for _ in range(rounds):
            for side, times in zip(sides, samples, strict=True):
                start = time.perf_counter()
                side()
                times.append(1e6 * (time.perf_counter() - start))
        return samples


class GpuRig(Rig):
    """Works on a stream of its own."""

    def __init__(self, gpu: int) -> None:
        super().__init__()
        self._pool = get_pool(gpu)
        self._stream = self.enter_context(timing.new_stream(self._pool.context))

    def time(self, candidates: Mapping[Config, Prepared], rounds: int) -> dict[Config, float]:
        try:
            return super().time(candidates, rounds)
        finally:
            self._pool.context.synchronize(self._stream)  # After Ctrl-C a replay may still be running.
            for prepared in candidates.values():
                assert isinstance(prepared, PreparedProgram)
                prepared.free_captured_tables()

    def _allocate(self, size: int) -> int:
        address = self._pool.allocate(size, self._stream)
        self.callback(self._pool.free, address, self._stream)
        return address

    def _fill(self, address: int, byte: int, size: int) -> None:
        self._pool.fill(address, byte, size, self._stream)

    def _write(self, address: int, array: NDArray[Any]) -> None:
        self._pool.upload(address, array.ctypes.data, array.nbytes, self._stream)

    def _read(self, array: NDArray[Any], address: int) -> None:
        self._pool.download(array.ctypes.data, address, array.nbytes, self._stream)
        self._pool.context.synchronize(self._stream)

    def _sample(self, sides: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        return timing.sample_in_turn(self._pool.context, self._stream, sides, rounds)


def _random(slot: Slot, seed: int) -> NDArray[Any]:
    """Full mantissas for timing, since the power that a GPU draws, and so its clock, follow the data."""
    values = _normal(slot, seed)
    return _stored(values if slot.dtype.is_float else np.rint(32 * values).clip(-127, 127), slot.dtype)


def _small_integers(slot: Slot, seed: int) -> NDArray[Any]:
    """They accumulate exactly in any order, so that correct kernels agree even across a threshold."""
    values = np.rint(_normal(slot, seed)).clip(-1, 1)
    if slot.is_packed:
        nibbles = (values % 16).astype(np.uint8)
        return np.asarray(nibbles | nibbles[::-1] << 4)
    return _stored(values, slot.dtype)


def _normal(slot: Slot, seed: int) -> NDArray[Any]:
    return np.random.default_rng(seed).standard_normal(min(slot.elements, PERIOD), np.float32)


def _stored(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    return (np.abs(values) if dtype.numpy.kind == "u" else values).astype(dtype.numpy)
