"""Measures rows beside their peers."""

import io
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import redirect_stderr, suppress
from functools import partial
from typing import Any

import torch

import falchion as fl
from falchion.cli.bench.cases import Case, WrongResult, as_tuple, poison
from falchion.cli.bench.report import Result, Timed
from falchion.cli.bench.timing import Rotating, time_alternating
from falchion.cli.bench.workloads import Row, hardware_limit
from falchion.core.target import Target
from falchion.devices import get_target
from falchion.devices.cuda import nvrtc


def compile_ahead(calls: Iterable[partial[Any]]) -> None:
    """Fills the cache on every core. What fails here fails again, and is reported, when it is measured."""
    sources: set[str] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for call in calls:
            with suppress(fl.Error):
                found = fl.explain(call.func, *call.args, **call.keywords)
                if found.program and (target := get_target(found.device)):
                    for source in {launch.source for launch in found.program.launches} - sources:
                        sources.add(source)
                        pool.submit(nvrtc.compile_cubin, source, target)


def our_calls(rows: Sequence[Row], config: fl.Config | None) -> Iterator[partial[Any]]:
    """Those that measuring the rows will make."""
    for row in rows:
        with suppress(fl.Error, torch.cuda.OutOfMemoryError):
            (call,) = Case(row, sets=1).calls
            yield from filter(None, [partial(call.ours, config=config), call.plain])


def compile_peers_ahead(rows: Sequence[Row]) -> None:
    """Fills torch.compile's cache from several processes.

    They share the GPU, but Inductor ranks its candidates by their fastest run, which sharing leaves alone.
    """
    fused = [row for row in rows if row.epilogue]
    if len(fused) > 1:
        workers = min(len(fused), os.cpu_count() or 1)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            wait([pool.submit(_compile_peer, row) for row in fused])


def _compile_peer(row: Row) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other cores have rows of their own.
    with redirect_stderr(io.StringIO()):  # Inductor lists every candidate that it times.
        Case(row, sets=1).compiled_peer()()
    torch.cuda.synchronize()


def measure(row: Row, config: fl.Config | None, target: Target, torch_compile: bool = False) -> Result:
    """A row that is refused, faults or comes out wrong has `error` set, and no time."""
    result = Result(row)
    try:
        case = Case(row)
        ours, first = case.ours(config), case.calls[0].ours
        ours()
        explanation = fl.explain(first.func, *first.args, **first.keywords, config=config)
        result.config = explanation.config
        if explanation.reason.startswith("Tuned"):
            result.notes.append("the config is a tuned one, not the default")
        peers = case.peers | ({"compiled": case.compiled_peer()} if torch_compile and row.epilogue else {})
        plain_calls = [call.plain for call in case.calls if call.plain]
        plain = {"plain": Rotating(plain_calls)} if plain_calls else {}
        result.plain_microseconds = time_and_verify(result, ours, peers, case.verify, **plain).get("plain")
        if limit := hardware_limit(row, case.traffic_bytes, target):
            result.limit_microseconds, result.bound = limit
    except (fl.Error, RuntimeError) as error:  # PyTorch's are RuntimeErrors.
        result.error = f"{type(error).__name__}: {error}"
    return result


def time_and_verify(
    result: Timed,
    ours: Rotating,
    peers: dict[str, Rotating],
    verify: Callable[[Rotating, bool], None],
    **others: Rotating,
) -> dict[str, float]:
    """Fills in `result`, or raises WrongResult. A peer that fails gets a note. Returns every side's time."""
    torch.cuda.synchronize()  # So that a fault of ours is not blamed on a peer.
    working = {}
    for name, peer in peers.items():
        try:
            peer()
            working[name] = peer
        except (RuntimeError, ValueError) as error:
            result.notes.append(f"{name} cannot run it: {str(error).strip().partition(chr(10))[0]}")

    def poison_results() -> None:
        """So that what is checked is what the timed replays wrote."""
        poison([array for side in (ours, *working.values()) for array in as_tuple(side.result)])

    times = time_alternating({"ours": ours, **working, **others}, before_replays=poison_results)
    verify(ours, False)
    for name, peer in working.items():
        try:
            verify(peer, True)
        except WrongResult as error:
            result.notes.append(f"{name} is timed, but its {error}")
    result.microseconds, result.peers = times["ours"], {name: times[name] for name in working}
    return times


def release_memory() -> bool:
    """Frees what the last row used. Returns whether CUDA still works, which after a fault it does not."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
