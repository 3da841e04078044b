"""One row as sides to time, over enough sets of arrays to defeat L2, and the check of their results."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from falchion.cli.bench.calls import Arrays, make_call, with_cudnn
from falchion.cli.bench.timing import Rotating
from falchion.cli.bench.workloads import Row
from falchion.core.config import Config
from falchion.core.errors import Error

MAX_SETS = 1024  # Too few to outgrow L2 only if the inputs are under a few hundred kilobytes.
PEER_ROUNDOFF = 2**-5  # PyTorch rounds partial accumulators, and values between its kernels, to 16 bits.
_ACTIVATION_ROUNDOFF = 2**-10  # The hardware's tanh is good to 2**-11.
_PRODUCT_ROUNDOFF = {"e4m3": 2**-8, "tf32": 2**-9}  # What tensor cores drop of a product or a short sum.
_ACCUMULATOR_ROUNDOFF = {"int8": 0, "f64": 2**-53}  # The others accumulate in f32.


class WrongResult(Error, RuntimeError):
    """A result differs from the reference by more than rounding explains."""


class Case:
    """Holds enough sets of random arrays that none is still in L2 when its turn comes again."""

    def __init__(self, row: Row, device: str = "cuda", sets: int | None = None) -> None:
        arrays = Arrays(row, device)
        first = make_call(row, arrays)
        read_bytes = sum(array.nbytes for array in first.inputs) - first.unread_bytes
        if sets is None:
            l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            sets = min(1 + math.ceil(2 * l2_bytes / read_bytes), MAX_SETS)
        calls = [first, *(make_call(row, arrays) for _ in range(sets - 1))]
        self.row, self.calls = row, calls
        self.outputs = [as_tuple(call.ours.keywords["out"]) for call in calls]
        self.traffic_bytes = read_bytes + sum(array.nbytes for array in self.outputs[0])
        self.peers = {
            name: Rotating([partial(call.peers[name], *call.inputs) for call in calls])
            for name in first.peers
        }

    def ours(self, config: Config | None = None) -> Rotating:
        """Every config writes to `outputs`."""
        return Rotating([partial(call.ours, config=config) for call in self.calls])

    def compiled_peer(self) -> Rotating:
        """torch.compile of the eager peer. Its first call takes up to half a minute."""
        reset_compiler()
        mode = "max-autotune-no-cudagraphs"  # The timer puts it in a graph.
        compiled: Callable[..., Any] = torch.compile(
            self.calls[0].eager, mode=mode, dynamic=False, fullgraph=True
        )
        compiled = partial(with_cudnn, compiled, tf32=self.row.type == "tf32") if self.row.conv else compiled
        return Rotating([partial(compiled, *call.inputs) for call in self.calls])

    def check(self, config: Config | None = None) -> None:
        """Runs `config` once into poisoned outputs. Raises WrongResult unless every element is right."""
        side = self.ours(config)
        poison(self.outputs[0])
        side()
        self.verify(side)

    def verify(self, side: Rotating, is_peer: bool = False) -> None:
        """Raises WrongResult unless the side's latest results are right."""
        call, row = self.calls[side.index], self.row
        expected = call.eager(*(array.double() for array in call.inputs))
        roundoff = (
            _ACTIVATION_ROUNDOFF if row.epilogue and not row.conv else _PRODUCT_ROUNDOFF.get(row.type, 0)
        )
        if is_peer and self.outputs[0][0].itemsize == 2:
            roundoff = PEER_ROUNDOFF
        # Tensor cores truncate as they accumulate, so the error grows with K and not with its root.
        sum_error = (call.terms + 256) * _ACCUMULATOR_ROUNDOFF.get(row.type, 2**-24)
        for position, pair in enumerate(zip(as_tuple(side.result), as_tuple(expected), strict=True)):
            compare(f"result {position}", *pair, relative=roundoff, of_typical=sum_error + 2 * roundoff)


make_case = Case  # The name that the first release's manual gave to scripts.


def reset_compiler() -> None:
    """Modules and partials share one count of compiles, and past its limit silently run uncompiled."""
    torch.compiler.reset()
    # Inductor's cache key tells whether this was ever set, so set it alike in every process.
    torch.set_float32_matmul_precision("highest")


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else torch.iinfo(output.dtype).min)


def compare(name: str, actual: Tensor, expected: Tensor, relative: float, of_typical: float) -> None:
    """An element may be off by a share of its own size, and by a share of the typical element's."""
    if actual.shape != expected.shape:
        raise WrongResult(f"{name} has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}")
    if actual.is_floating_point():
        relative += torch.finfo(actual.dtype).eps / 2
    typical = float(torch.linalg.vector_norm(expected)) / math.sqrt(expected.numel())
    allowed = expected.abs().mul_(relative).add_(of_typical * typical)
    wrong = ~((actual - expected).abs_() <= allowed)  # So that NaN is wrong.
    if wrong.any():
        first = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
        raise WrongResult(
            f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} elements; "
            f"{list(first)} is {float(actual[first]):.6g}, not {float(expected[first]):.6g}"
        )


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_microseconds(run: Callable[[], object], calls: int, *, wait: bool) -> float:
    """Per call, starting with an idle GPU. `wait` includes the time until the GPU has finished."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if wait:
        synchronize()
    return 1e6 * (time.perf_counter() - start) / calls
