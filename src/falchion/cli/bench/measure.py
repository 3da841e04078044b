"""Measures rows beside their peers."""

import io
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import redirect_stderr, suppress
from dataclasses import replace

import torch

from falchion.cli.bench.cases import Case, WrongResult, as_tuple, make_case, poison
from falchion.cli.bench.report import Result
from falchion.cli.bench.timing import Rotating, time_alternating
from falchion.cli.bench.workloads import Row, hardware_limit
from falchion.core.config import Config
from falchion.core.errors import Error
from falchion.core.target import Target
from falchion.devices.cuda import nvrtc

_OURS, _PLAIN = "ours", "plain"


def compile_ahead(rows: Sequence[Row], config: Config | None, target: Target) -> None:
    """Fills the cache on every core. What fails here fails again, and is reported, when it is measured."""
    jobs = [(row, config) for row in rows]
    jobs += [(replace(row, epilogue=None), None) for row in rows if row.epilogue]
    sources = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for row, wanted in dict.fromkeys(jobs):
            with suppress(Error, torch.cuda.OutOfMemoryError):
                for launch in make_case(row, sets=1).explain(wanted).program.launches:
                    if launch.source not in sources:
                        sources.add(launch.source)
                        pool.submit(nvrtc.compile_cubin, launch.source, target)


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
        make_case(row, sets=1).compiled_peer()()
    torch.cuda.synchronize()


def measure(row: Row, config: Config | None, target: Target, torch_compile: bool = False) -> Result:
    """A row that is refused, faults or comes out wrong has `error` set, and no time."""
    try:
        return _measure(make_case(row), config, target, torch_compile)
    except (Error, RuntimeError) as error:  # PyTorch's are RuntimeErrors.
        return Result(row, error=f"{type(error).__name__}: {error}")


def release_memory() -> bool:
    """Frees what the last row used. Returns whether CUDA still works, which after a fault it does not."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _measure(case: Case, config: Config | None, target: Target, torch_compile: bool) -> Result:
    ours = case.ours(config)
    ours()
    explanation = case.explain(config)
    result = Result(case.row, config=explanation.config)
    if explanation.reason.startswith("Tuned"):
        result.notes.append("the config is a tuned one, not the default")
    torch.cuda.synchronize()  # So that a fault of ours is not put down to a peer.
    peers = _working_peers(case, torch_compile, result.notes)
    sides = {_OURS: ours, **peers} | ({_PLAIN: case.plain()} if case.row.epilogue else {})

    def poison_results() -> None:
        """So that what is checked is what the timed replays wrote."""
        for outputs in case.outputs + [as_tuple(peer.result) for peer in peers.values()]:
            poison(outputs)

    times = time_alternating(sides, before_replays=poison_results)
    try:
        case.verify(ours)
    except WrongResult as error:
        return replace(result, error=f"WrongResult: {error}")
    for name, peer in peers.items():
        try:
            case.verify(peer, is_peer=True)
        except WrongResult as error:
            result.notes.append(f"{name} is timed, but its {error}")
    result.microseconds, result.plain_microseconds = times[_OURS], times.get(_PLAIN)
    result.peers = {name: times[name] for name in peers}
    if limit := hardware_limit(case.row, case.traffic_bytes, target):
        result.limit_microseconds, result.bound = limit
    return result


def _working_peers(case: Case, torch_compile: bool, notes: list[str]) -> dict[str, Rotating]:
    peers = dict(case.peers)
    if torch_compile and case.row.epilogue:
        peers["compiled"] = case.compiled_peer()
    return drop_failing(peers, notes)


def drop_failing(peers: dict[str, Rotating], notes: list[str]) -> dict[str, Rotating]:
    """Calls each peer once. One that raises is left out, with a note."""
    for name in list(peers):
        try:
            peers[name]()
        except (RuntimeError, ValueError) as error:
            notes.append(f"{name} cannot run it: {str(error).strip().partition(chr(10))[0]}")
            del peers[name]
    return peers
