"""Results, as tables and as JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from falchion.cli.bench.workloads import Row
from falchion.core.config import Config

JSON_VERSION = 1


@dataclass(kw_only=True)
class Timed:
    microseconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)  # Microseconds, by name.
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over ours."""
        return _ratio(min(self.peers.values(), default=None), self.microseconds)


@dataclass
class Result(Timed):
    row: Row
    config: Config | None = None
    plain_microseconds: float | None = None  # Ours without the epilogue, or without the scales.
    limit_microseconds: float | None = None
    bound: str | None = None


@dataclass
class ModelResult(Timed):
    name: str
    figures: dict[str, float] = field(default_factory=dict, kw_only=True)  # Any others, by description.


@dataclass
class WholeResult(ModelResult):
    """Its own times are by the wall clock."""

    graph: Timed = field(default_factory=Timed)  # The same step, replayed from a CUDA graph.
    products: int = 0
    taken: int = 0  # How many of the products run on Falchion.
    launches: int = 0  # Of our kernels, in one step.
    fusion_report: list[str] = field(default_factory=list)
    kernels: dict[str, dict[str, float]] | None = None  # Microseconds in one step, by side and name.


@dataclass
class FirstStepResult(ModelResult):
    multiple: float | None = None  # Our time over the peer's.


class Summary(NamedTuple):
    name: str
    rows: int
    compared: int  # The others failed, or have no peer.
    geometric_mean: float
    worst: float
    worst_row: str


def summarise(results: Sequence[Result]) -> list[Summary]:
    """A line for each suite, and where a suite has several types, one for each type."""
    summaries = []
    for suite in dict.fromkeys(result.row.suite for result in results):
        groups = {suite: [result for result in results if result.row.suite == suite]}
        types = dict.fromkeys(result.row.type for result in groups[suite])
        if len(types) > 1:
            groups |= {f"{suite} {t}": [r for r in groups[suite] if r.row.type == t] for t in types}
        wide = [result for result in groups[suite] if result.row.conv and result.row.shape[2] > 3]
        if 0 < len(wide) < len(groups[suite]):
            groups[f"{suite} without 3 channels"] = wide
        for name, group in groups.items():
            summaries += _summary(name, [(result.speedup, str(result.row)) for result in group])
    return summaries


def summarise_models(results: Sequence[ModelResult]) -> list[Summary]:
    whole = [result for result in results if isinstance(result, WholeResult)]
    first = [result for result in results if isinstance(result, FirstStepResult)]
    layers = groupby([result for result in results if " " in result.name], lambda x: x.name.split()[0])
    return [
        *(x for suite, rows in layers for x in _summary(suite, [(row.speedup, row.name) for row in rows])),
        *_summary("models by the wall clock", [(result.speedup, result.name) for result in whole]),
        *_summary("models in a graph", [(result.graph.speedup, result.name) for result in whole]),
        *_summary("first steps' speed-up", [(result.speedup, result.name) for result in first]),
    ]


def _summary(name: str, speedups: Sequence[tuple[float | None, str]]) -> list[Summary]:
    """Empty unless some row was compared."""
    if not (compared := [(speedup, row) for speedup, row in speedups if speedup]):
        return []
    mean = statistics.geometric_mean(speedup for speedup, _ in compared)
    return [Summary(name, len(speedups), len(compared), mean, *min(compared))]


def print_suite(console: Console, results: Sequence[Result]) -> None:
    fused = any(result.plain_microseconds for result in results)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    numbers = ["µs", "TFLOP/s", "of limit", *["/ plain"] * fused, "speed-up", "peer µs"]
    table.add_column(results[0].row.suite, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("peer", overflow="fold")
    table.add_column("config", overflow="fold")
    for result in results:
        time, peer = result.microseconds, min(result.peers, key=result.peers.__getitem__, default="")
        share = _ratio(result.limit_microseconds, time)
        table.add_row(
            str(result.row),
            "FAILED" if result.error else _show(time, ".1f"),
            _show(_ratio(result.row.operations / 1e6, time), ".1f"),
            f"{share:.0%} {str(result.bound)[:3]}" if share else "",
            *[_show(_ratio(time, result.plain_microseconds), ".2f")] * fused,
            _show(result.speedup, ".3f"),
            _show(result.peers.get(peer), ".1f"),
            peer,
            result.config.brief() if result.config else "",
        )
    console.print()
    console.print(table)
    for result in results:
        for note in filter(None, [result.error, *result.notes]):
            console.print(f"{result.row}: {note}", style="red" if result.error else "yellow", soft_wrap=True)
    print_summaries(console, summarise(results))


def print_summaries(console: Console, summaries: Sequence[Summary]) -> None:
    for name, rows, compared, mean, worst, worst_row in summaries:
        partial = "" if compared == rows else f", over only {compared} of {rows} rows"
        line = f"{name}: geometric mean {mean:.3f}, worst {worst:.3f} ({worst_row}){partial}"
        console.print(line, style="bold", soft_wrap=True)


def print_model(console: Console, result: ModelResult) -> None:
    line, notes = f"FAILED: {result.error}" if result.error else _times(result), result.notes
    if isinstance(result, WholeResult) and result.speedup:
        line += f"; in a graph {_times(result.graph) or 'not timed'}"
        line += f"; took {result.taken} of {result.products} products"
        line += f" ({result.taken / result.products:.0%})" if result.products else ""
        notes = notes + result.graph.notes
    if isinstance(result, FirstStepResult) and result.multiple:
        line += f"; {result.multiple:.2f} times Inductor's time"
    line += "".join(f"; {name} {value:.3f}" for name, value in result.figures.items())
    for text, style in [(line, "red" if result.error else "bold"), *((x, "yellow") for x in notes)]:
        if text:
            console.print(f"{result.name}: {text}", style=style, soft_wrap=True)


def _times(timed: Timed) -> str:
    line = "" if timed.microseconds is None else f"{timed.microseconds / 1e3:.3f} ms"
    peers = ", ".join(f"{name} {time / 1e3:.3f} ms" for name, time in timed.peers.items())
    return f"{line}, speed-up {timed.speedup:.3f} ({peers})" if timed.speedup else line


def as_json(results: Sequence[Result], models: Sequence[ModelResult], **more: Any) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        **more,
        "results": [_as_dict(result) for result in results],
        "summaries": [summary._asdict() for summary in summarise(results)],
        "models": [_as_dict(result) for result in models],
        "model_summaries": [summary._asdict() for summary in summarise_models(models)],
    }


def _as_dict(timed: Timed) -> dict[str, Any]:
    graph = {"graph": _as_dict(timed.graph)} if isinstance(timed, WholeResult) else {}
    return asdict(timed) | {"speedup": timed.speedup} | graph


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _show(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
