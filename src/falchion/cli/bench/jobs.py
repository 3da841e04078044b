"""Prepares jobs all at once, each in its own process, then gives each a turn alone on the GPU."""

import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, cast


class Job(NamedTuple):
    """`function` is a generator. It yields a dictionary of figures once prepared, and more in its turn."""

    function: str  # As "module:name", so that it is imported after `environment` is set.
    arguments: tuple[Any, ...] = ()
    environment: Mapping[str, str] = {}


def run_in_turn(jobs: Sequence[Job], timeout: float) -> Generator[dict[str, Any], None, None]:
    """Each job's figures, with "error" if it failed. `timeout` is for the preparation, and for each turn."""
    with ExitStack() as stack:
        workers = [stack.enter_context(_Worker(job)) for job in jobs]
        deadline = time.monotonic() + timeout
        for worker in workers:
            worker.receive(deadline)
        for worker in workers:
            with suppress(OSError):  # It has ended, which `receive` reports.
                worker.pipe.send("go")
            deadline = time.monotonic() + timeout
            while not worker.pipe.closed:
                worker.receive(deadline)
            yield worker.figures


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.figures: dict[str, Any] = {}
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, other_end))
        self.process.start()
        other_end.close()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def receive(self, deadline: float) -> None:
        """Takes one message, and stops the process if that was its last."""
        message: dict[str, Any] | None = {"error": "it timed out; --job-timeout allows it longer"}
        try:
            if self.pipe.poll(max(0, deadline - time.monotonic())):
                message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            message = {"error": f"its process ended with status {self.process.exitcode}"}
        self.figures |= message or {}
        if message is None or "error" in message:
            self.stop()

    def stop(self) -> None:
        """Ends its compile workers too. The next job's timing must not overlap a slow exit."""
        if not self.pipe.closed:
            with suppress(ProcessLookupError):
                os.killpg(cast(int, self.process.pid), signal.SIGKILL)
            self.process.kill()  # In case it has no group yet.
            self.process.join(30)
            self.pipe.close()


def _serve(job: Job, pipe: Any) -> None:
    os.setsid()
    os.dup2(2, 1)  # The command's stdout may be JSON.
    os.environ.update(job.environment)
    try:
        stages = pkgutil.resolve_name(job.function)(*job.arguments)
        pipe.send(next(stages))
        pipe.recv()
        for figures in stages:
            pipe.send(figures)
        pipe.send(None)
    except Exception as error:  # PyTorch's compilers raise every kind.
        traceback.print_exc()
        pipe.send({"error": f"{type(error).__name__}: {error}"})
