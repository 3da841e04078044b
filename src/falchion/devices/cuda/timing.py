"""Times launches as replays of CUDA graphs between events, with nothing but the driver."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from falchion.devices.cuda.context import Context
from falchion.devices.cuda.driver import check, require_timing

# Long enough to hide the cost of launching a graph, and too short for the clock to differ between sides.
REPLAY_MICROSECONDS = 1000
MAX_REPEATS = 100
_DOING = "timing kernels"


@contextmanager
def new_stream(context: Context) -> Iterator[int]:
    """A non-blocking stream, so that capturing it disturbs no other thread.

    It is in the primary context even for a caller in a green one: a tuning record serves the whole GPU.
    """
    require_timing()
    cuda = context.cuda
    with context.current(context.handle):
        stream = check(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)), _DOING)
        try:
            yield int(stream)
        finally:
            cuda.cuStreamSynchronize(stream)
            cuda.cuStreamDestroy(stream)


def time_in_turn(
    context: Context, stream: int, sides: Sequence[Callable[[], object]], rounds: int
) -> list[list[float]]:
    """For each side, which queues work on `stream`, the GPU's microseconds in each round.

    The sides alternate, so that throttling slows all alike. Nothing waits until the end, so the GPU is never
    idle between two events if the sides launch graphs.
    """
    cuda = context.cuda
    with context.current(), ExitStack() as cleanup:

        def mark() -> Any:
            event = check(cuda.cuEventCreate(0), _DOING)
            cleanup.callback(cuda.cuEventDestroy, event)
            check(cuda.cuEventRecord(event, stream), _DOING)
            return event

        events = [mark()]
        for side in [*sides] * rounds:
            side()
            events.append(mark())
        check(cuda.cuStreamSynchronize(stream), _DOING)
        times = [1e3 * check(cuda.cuEventElapsedTime(*pair), _DOING) for pair in pairwise(events)]
    return [times[index :: len(sides)] for index in range(len(sides))]


def sample_in_turn(
    context: Context, stream: int, sides: Sequence[Callable[[], None]], rounds: int
) -> list[list[float]]:
    """As `time_in_turn`, but each side is first captured in a graph, which hides the host's time."""
    cuda = context.cuda
    with context.current(), ExitStack() as cleanup:

        def capture(side: Callable[[], None], repeats: int) -> Callable[[], object]:
            relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            check(cuda.cuStreamBeginCapture(stream, relaxed), _DOING)
            try:
                for _ in range(repeats):
                    side()
            finally:
                ended = cuda.cuStreamEndCapture(stream)
            graph = check(ended, _DOING)
            cleanup.callback(cuda.cuGraphDestroy, graph)
            runnable = check(cuda.cuGraphInstantiate(graph, 0), _DOING)
            cleanup.callback(cuda.cuGraphExecDestroy, runnable)
            return lambda: check(cuda.cuGraphLaunch(runnable, stream), _DOING)

        # Every graph has as many launches, so that starting one weighs on all alike.
        once = time_in_turn(context, stream, [capture(sides[0], 1)], 2)[0][1]
        repeats = min(math.ceil(REPLAY_MICROSECONDS / max(once, 1)), MAX_REPEATS)
        graphs = [capture(side, repeats) for side in sides]
        samples = time_in_turn(context, stream, graphs, 1 + rounds)  # The first round uploads the graphs.
    return [[time / repeats for time in times[1:]] for times in samples]
