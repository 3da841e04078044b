"""Times GPU work as replays of CUDA graphs, the sides taking turns so that throttling slows all alike."""

import math
import statistics
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import torch

# Long enough to hide the cost of launching a graph, and too short for the clock to differ between sides.
REPLAY_MICROSECONDS = 2000
WARM_UP_ROUNDS = 2

Name = TypeVar("Name")


class Rotating:
    """Each call is `run` on the next of `period` sets of arrays."""

    def __init__(self, run: Callable[[int], Any], period: int) -> None:
        self.run, self.period = run, period
        self.index = -1  # The set of the latest call.
        self.result: Any = None  # What that call returned. A graph's replay writes to it again.

    def __call__(self) -> None:
        self.index = (self.index + 1) % self.period
        self.result = self.run(self.index)


def time_alternating(
    sides: Mapping[Name, Callable[[], object]],
    rounds: int = 15,
    before_replays: Callable[[], None] = lambda: None,
) -> dict[Name, float]:
    """The median microseconds of a call to each side, with all that it puts on the current stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graphs = {name: _capture(call) for name, call in sides.items()}
        before_replays()
        # Nothing waits until the end, so the GPU is never idle between two events.
        turns = list(sides) * (WARM_UP_ROUNDS + rounds)
        events = [_record_event()]
        for name in turns:
            graphs[name][0].replay()
            events.append(_record_event())
        torch.cuda.synchronize()
    samples: dict[Name, list[float]] = {name: [] for name in sides}
    for name, (start, end) in zip(turns, pairwise(events), strict=True):
        samples[name].append(1e3 * start.elapsed_time(end) / graphs[name][1])
    return {name: statistics.median(times[WARM_UP_ROUNDS:]) for name, times in samples.items()}


_streams: dict[int, Any] = {}


def _capture_stream() -> Any:
    """One for each GPU, because cuBLAS keeps a workspace for every stream that it has seen."""
    gpu = torch.cuda.current_device()
    if gpu not in _streams:
        _streams[gpu] = torch.cuda.Stream()
    return _streams[gpu]


def _record_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _capture(call: Callable[[], object]) -> tuple[Any, int]:
    """A graph of whole turns through the side's sets of arrays, and how many calls it holds."""
    if isinstance(call, Rotating):
        call.index = -1  # In step with the other sides, or one could start on what another left in L2.
    call()  # Compiles, and sets up libraries.
    start = _record_event()
    call()
    end = _record_event()
    end.synchronize()
    microseconds = max(1e3 * start.elapsed_time(end), 2)
    period = call.period if isinstance(call, Rotating) else 1
    calls = period * math.ceil(REPLAY_MICROSECONDS / (period * microseconds))
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than timing.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(calls):
            call()
    finally:
        graph.capture_end()
    return graph, calls
