"""Scratch arrays on which candidates are checked and timed, so that the user's own are never written."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from falchion.core.config import Config
from falchion.core.dtypes import BOOL, DType
from falchion.core.tensor import ceil_div, round_up
from falchion.devices.base import Prepared
from falchion.devices.cuda import timing
from falchion.devices.cuda.memory import get_pool

POISON = 0xFF  # NaN in every float type.
MAX_SETS, MAX_ROTATED_BYTES = 256, 2**31
# Random data repeats after this many elements: a prime, so that no two rows or tiles are alike.
PERIOD = 1_000_003
# Of a value and of its array's root mean square. Sums are exact, so this is for the fusion's rounding.
TOLERANCE = 2**-9


class Slot(NamedTuple):
    dtype: DType
    span: tuple[int, int]  # In bytes, from the pointer.
    misalignment: int
    is_output: bool
    contents: NDArray[Any] | None  # The span of an input. None for an operand, which gets random values.

    @property
    def bytes(self) -> int:
        return self.span[1] - self.span[0]


class Rig(ExitStack):
    """Works in the host's memory, for the emulator. `rotation` is how many sets of arrays outgrow L2."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = 0
        self._workspace, self._workspace_bytes = 0, 0
        self._right: list[list[NDArray[Any]]] = []  # Outputs: the reference's, then the latest to agree.

    def load(self, slots: Sequence[Slot], scalars: Sequence[float], rotation: int) -> None:
        self._slots, self._scalars = slots, scalars
        count = min(rotation, MAX_SETS, ceil_div(MAX_ROTATED_BYTES, sum(slot.bytes for slot in slots)))
        inputs = [_random(slot, seed, exact=False) for seed, slot in enumerate(slots)]
        self._sets = [list(map(self._place, slots, inputs)) for _ in range(count)]
        # Sums of small integers are exact in any order, so that right kernels agree even across a threshold.
        self._checked = [
            pointer
            if slot.is_output or slot.contents is not None
            else self._place(slot, _random(slot, seed, exact=True))
            for seed, (slot, pointer) in enumerate(zip(slots, self._sets[0], strict=True))
        ]

    def trust(self, reference: Prepared) -> None:
        self._right = [self._outputs(reference)]

    def why_wrong(self, prepared: Prepared) -> str | None:
        """Whole spans are compared, so a stray write between an output's rows counts too."""
        outputs = self._outputs(prepared)
        if any(all(map(_same_bits, outputs, right)) for right in self._right):
            return None
        if wrong := sum(map(_count_wrong, outputs, self._right[0])):
            return f"{wrong:,} elements are wrong or unwritten"
        self._right[1:] = [outputs]
        return None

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

    def _outputs(self, prepared: Prepared) -> list[NDArray[Any]]:
        self._reserve(prepared.workspace_bytes)
        spans = [
            (pointer + slot.span[0], np.empty(slot.bytes // slot.dtype.size, slot.dtype.numpy))
            for slot, pointer in zip(self._slots, self._checked, strict=True)
            if slot.is_output and slot.bytes
        ]
        for address, array in spans:
            self._poison(address, array.nbytes)
        for slot, pointer in zip(self._slots, self._checked, strict=True):
            if slot.contents is not None and slot.bytes:  # A kernel may have changed a bound state.
                self._write(pointer + slot.span[0], slot.contents)
        if prepared.workspace_bytes:  # Or the last candidate's partial sums could pass for this one's.
            self._poison(self._workspace, prepared.workspace_bytes)
        prepared([*self._checked, self._workspace], self._scalars, self._stream)
        for address, array in spans:
            self._read(array, address)
        return [array for _, array in spans]

    def _reserve(self, size: int) -> None:
        if size > self._workspace_bytes:
            self._workspace_bytes = size + size // 8
            self._workspace = self._allocate(self._workspace_bytes)

    def _place(self, slot: Slot, contents: NDArray[Any] | None) -> int:
        before = round_up(-slot.span[0], 256) + slot.misalignment
        pointer = self._allocate(before + slot.span[1]) + before
        if contents is not None and contents.size:
            self._write(pointer + slot.span[0], contents)
        return pointer

    def _allocate(self, size: int) -> int:
        block = np.empty(size + 256, np.uint8)
        self.callback(lambda: block)
        return round_up(block.ctypes.data, 256)

    def _poison(self, address: int, size: int) -> None:
        ctypes.memset(address, POISON, size)

    def _write(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def _read(self, array: NDArray[Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def _sample(self, sides: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        samples: list[list[float]] = [[] for _ in sides]
        for side, times in list(zip(sides, samples, strict=True)) * rounds:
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

    def _allocate(self, size: int) -> int:
        address = self._pool.allocate(size, self._stream)
        self.callback(self._pool.free, address, self._stream)
        return address

    def _poison(self, address: int, size: int) -> None:
        self._pool.fill(address, POISON, size, self._stream)

    def _write(self, address: int, array: NDArray[Any]) -> None:
        self._pool.upload(address, array.ctypes.data, array.nbytes, self._stream)

    def _read(self, array: NDArray[Any], address: int) -> None:
        self._pool.download(array.ctypes.data, address, array.nbytes, self._stream)
        self._pool.context.synchronize(self._stream)

    def _sample(self, sides: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        return timing.sample_in_turn(self._pool.context, self._stream, sides, rounds)


def _random(slot: Slot, seed: int, exact: bool) -> NDArray[Any] | None:
    """Full mantissas for timing, since the power that a GPU draws, and so its clock, follow the data."""
    if slot.is_output or slot.contents is not None:
        return slot.contents
    count, generator = slot.bytes // slot.dtype.size, np.random.default_rng(seed)
    values = generator.standard_normal(min(count, PERIOD), np.float32)
    if exact or not slot.dtype.is_float:
        values = np.rint(values).clip(-1, 1) if exact else np.rint(32 * values).clip(-127, 127)
        values = np.abs(values) if slot.dtype.numpy.kind == "u" else values
    return np.resize(values.astype(slot.dtype.numpy), count)


def _same_bits(got: NDArray[Any], right: NDArray[Any]) -> bool:
    return np.array_equal(got.view(f"u{got.itemsize}"), right.view(f"u{got.itemsize}"))


def _count_wrong(got: NDArray[Any], right: NDArray[Any]) -> int:
    differs = got.view(f"u{got.itemsize}") != right.view(f"u{got.itemsize}")
    if got.dtype == BOOL.numpy:
        return int(differs.sum())
    with np.errstate(all="ignore"):
        x, y = got[differs].astype(np.float64), right[differs].astype(np.float64)
        if got.dtype.kind in "iu":
            return int((np.abs(x - y) > 1).sum())
        sample = right[:PERIOD].astype(np.float64)
        finite = sample[np.isfinite(sample)]
        typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
        relative = TOLERANCE + float(ml_dtypes.finfo(got.dtype).eps)  # type: ignore[no-untyped-call]
        return int((~np.isclose(x, y, relative, TOLERANCE * typical, equal_nan=True)).sum())
