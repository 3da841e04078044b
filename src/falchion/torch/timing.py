"""Captures PyTorch work in CUDA graphs, for the library's timer to replay."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from falchion.devices.cuda.context import get_context
from falchion.devices.cuda.timing import time_in_turn

# Long enough to hide the cost of launching a graph, and too short for the clock to differ between sides.
REPLAY_MICROSECONDS = 2000
WARM_UP_ROUNDS = 2

Name = TypeVar("Name")


class Rotating:
    """Each call makes the next of `calls`, which do the same work on different arrays."""

    def __init__(self, calls: Sequence[Callable[[], Any]]) -> None:
        self.calls = calls
        self.index = -1  # Of the latest call.
        self.result: Any = None  # What that call returned. A graph's replay writes to it again.

    def __call__(self) -> None:
        self.index = (self.index + 1) % len(self.calls)
        self.result = self.calls[self.index]()


def time_alternating(
    sides: Mapping[Name, Callable[[], object]],
    rounds: int = 15,
    before_replays: Callable[[], None] = lambda: None,
) -> dict[Name, float]:
    """The median microseconds of a call to each side, with all that it puts on the current stream."""
    gpu = torch.cuda.current_device()
    timer = functools.partial(time_in_turn, get_context(gpu), _capture_stream(gpu).cuda_stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(gpu)):
        graphs = [_capture(side, timer) for side in sides.values()]
        before_replays()
        samples = timer([graph.replay for graph, _ in graphs], WARM_UP_ROUNDS + rounds)
    return {
        name: statistics.median(times[WARM_UP_ROUNDS:]) / calls
        for name, times, (_, calls) in zip(sides, samples, graphs, strict=True)
    }


@functools.cache
def _capture_stream(gpu: int) -> Any:
    """One per GPU, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(gpu)


def _capture(side: Callable[[], object], timer: Callable[..., list[list[float]]]) -> tuple[Any, int]:
    """A graph of whole turns through the side's sets of arrays, and how many calls it holds.

    PyTorch must do the capture, so that its allocator keeps the memory that the graph uses.
    """
    period = 1
    if isinstance(side, Rotating):
        # In step with the other sides, or one could start on what another left in L2.
        side.index, period = -1, len(side.calls)
    side()  # Compiles, and sets up libraries.
    ((microseconds,),) = timer([side], 1)
    calls = period * math.ceil(REPLAY_MICROSECONDS / (period * max(microseconds, 2)))
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than timing.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # A data loader may be pinning memory meanwhile.
    try:
        for _ in range(calls):
            side()
    finally:
        graph.capture_end()
    return graph, calls
