"""Tries candidates in the cost model's order, a batch at a time: compile, check, time."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from falchion.core.config import Config
from falchion.core.errors import CompileError, ConfigError, KernelError
from falchion.devices.base import Prepared
from falchion.tuner.rig import Rig

# Configs within this factor of the fastest are tied, and the one that the cost model prefers wins.
TIE = 1.02
ROUNDS, FINAL_ROUNDS, FINALISTS = 5, 15, 4
SMALLEST_BATCH, LARGEST_BATCH = 4, 16
_log = logging.getLogger("falchion")


@dataclass(frozen=True, repr=False)
class Tuning:
    """What tuning found. It prints as a table."""

    title: str
    config: Config | None  # None on the cpu device.
    note: str  # How it was found.
    microseconds: dict[Config, float] = field(default_factory=dict)  # The default comes first.
    rejected: dict[Config, str] = field(default_factory=dict)
    buckets: tuple["Tuning", ...] = ()  # With `vary`, those of the smaller sizes.

    def __repr__(self) -> str:
        lines = [*(f"{bucket}\n" for bucket in self.buckets), f"{self.title}: {self.note}"]
        if self.microseconds:
            default, baseline = next(iter(self.microseconds.items()))
            marks = {default: "default", self.config: "chosen"}
            lines.append(f"{'µs':>10}  speed-up           config")
            for config in sorted(self.microseconds, key=self.microseconds.__getitem__):
                taken = self.microseconds[config]
                mark = marks.get(config, "")
                lines.append(f"{taken:10.1f}  {baseline / taken:8.3f}  {mark:7}  {config.brief()}")
        elif self.config:
            lines.append(f"  {self.config.brief()}")
        lines += [f"  rejected  {config.brief()}: {why}" for config, why in self.rejected.items()]
        return "\n".join(lines)


class Trials:
    """Whenever `run` ends, even by an exception, `winner` is the best of the batches that were finished."""

    def __init__(self, rig: Rig, prepare: Callable[[Config], Prepared]) -> None:
        self.microseconds: dict[Config, float] = {}  # In the cost model's order.
        self.rejected: dict[Config, str] = {}
        self._rig, self._prepare = rig, prepare
        self._right: dict[Config, Prepared] = {}
        self._finalists: list[Config] = []

    @property
    def winner(self) -> Config | None:
        times = {config: self.microseconds[config] for config in self._finalists} or self.microseconds
        return next((config for config in times if times[config] <= TIE * min(times.values())), None)

    def run(self, title: str, configs: Sequence[Config], reference: Config, mode: str, budget: float) -> None:
        deadline = time.monotonic() + {"first": 0, "budget": budget, "exhaustive": math.inf}[mode]
        size = 1 if mode == "first" else min(max(cores(), SMALLEST_BATCH), LARGEST_BATCH)
        pool = ThreadPoolExecutor(cores())
        try:
            with _progress(title, len(configs)) as show:
                trusted = pool.submit(self._prepare, reference)
                for start in range(0, len(configs), size):
                    batch = {x: pool.submit(self._prepare, x) for x in configs[start : start + size]}
                    if not start:
                        self._rig.trust(trusted.result())
                    for config, compiling in batch.items():
                        self._check(config, compiling.result)
                    # No compile is running now, and so none delays a launch.
                    self._time([config for config in batch if config in self._right], ROUNDS)
                    show(start + len(batch))
                    if self.microseconds and time.monotonic() >= deadline:
                        break
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if len(self.microseconds) > 1:
            # The fastest of many was partly lucky, so the leaders are timed afresh.
            default, times = next(iter(self.microseconds)), self.microseconds
            leaders = sorted(times, key=times.__getitem__)[:FINALISTS]
            finalists = [config for config in times if config in (default, self.winner, *leaders)]
            self._time(finalists, FINAL_ROUNDS)
            self._finalists = finalists

    def _check(self, config: Config, compiled: Callable[[], Prepared]) -> None:
        try:
            prepared = compiled()
            why = self._rig.why_wrong(prepared)
        except (CompileError, ConfigError) as error:
            why = str(error).partition("\n")[0]
        except KernelError as error:  # CUDA is unusable after a fault, so there is no going on.
            raise KernelError(f"while tuning, {config} faulted: {error}") from error
        if why:
            self.rejected[config] = why
        else:
            self._right[config] = prepared

    def _time(self, configs: list[Config], rounds: int) -> None:
        """The default runs in every batch, and puts them on one scale as the GPU heats up."""
        if configs:
            default = next(iter(self._right))
            times = self._rig.time({config: self._right[config] for config in (default, *configs)}, rounds)
            scale = self.microseconds.get(default, times[default]) / times[default]
            self.microseconds |= {config: scale * taken for config, taken in times.items()}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal or in a notebook, and a line in the log."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("tuning {task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task(title, total=total)

        def show(done: int) -> None:
            bar.update(task, completed=done)
            _log.info("tuning %s: tried %d of %d configs", title, done, total)

        yield show
