"""What tuning found, kept in the cache as one small JSON file for each problem.

A file is only ever replaced whole, so writers need no lock. A record holds a config and no code: the kernel
is still built from today's headers.
"""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from falchion.core.blocked import Blocked
from falchion.core.config import Config
from falchion.core.convolution import Convolution
from falchion.core.tensor import Tensor
from falchion.devices import cache
from falchion.lowering import Lowered, LoweredList

VERSION = 1
MODES = ("first", "budget", "exhaustive")  # From the least thorough.
# A record is near a problem if their sizes' ratios multiply to at most this.
NEAR = 2.0

Sizes = tuple[int, ...]  # The main GEMM's batch, M, N and K.
_NAME = re.compile(r"[1-9][0-9]*(x[1-9][0-9]*){3}\.json")
_GATHERS = {None: "no", False: "mn", True: "k"}
_log = logging.getLogger("falchion")
_reported: set[str] = set()


class Record(NamedTuple):
    key: dict[str, str]  # All that must be equal for the record to apply.
    sizes: Sizes
    config: Config
    mode: str

    @property
    def path(self) -> Path:
        return _folder_of(self.key) / f"{spell(self.sizes)}.json"

    def is_as_thorough_as(self, mode: str) -> bool:
        return MODES.index(self.mode) >= MODES.index(mode)

    def text(self) -> str:
        fields = {"version": VERSION, **self._asdict(), "config": self.config.given()}
        return "{\n" + ",\n".join(f'  "{name}": {json.dumps(x)}' for name, x in fields.items()) + "\n}\n"


def folder() -> Path:
    return _child(cache.folder(), "records")


@lru_cache(maxsize=256)  # Every new size looks for records, and joining paths is slow.
def _child(parent: Path, name: str) -> Path:
    return parent / name


def spell(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def title(key: dict[str, str], sizes: Sizes) -> str:
    shown = sizes[1:] if sizes[0] == 1 else sizes
    return f"{key['operation']} {spell(shown)} ({key['types']})"


def sizes_of(lowered: Lowered | LoweredList) -> Sizes:
    return (lowered.recorded_as or lowered.main()).sizes


def key_of(lowered: Lowered | LoweredList, wanted: Config) -> dict[str, str]:
    """To spell a field differently is to orphan its stored records."""
    gemm = lowered.recorded_as or lowered.main()
    operands = gemm.a.tensor, gemm.b.tensor.transposed()
    arrays, graph = gemm.epilogue.arrays, gemm.epilogue.graph
    if isinstance(lowered, LoweredList):
        operation, types, prologues = "grouped list", arrays, ""
    else:
        problem = lowered.problem
        operation = f"grouped {problem.groups.axis}" if problem.groups else "matmul"
        if isinstance(conv := problem.operation, Convolution):
            operation, operands = _geometry(conv), conv.operands
        types, graph = problem.epilogue.arrays, problem.epilogue.graph
        prologues = " ".join(
            f"{name}:{x.nibbles or x.source.dtype}:{','.join(node.op for node in x.graph.nodes)}"
            for name, x in zip("ab", problem.prologues, strict=True)
            if x
        )
    results = [result.reduction or "store" for result in graph.results]
    key = {
        "gpu": lowered.target.name,
        "operation": operation,
        "types": " ".join(x.dtype.name for x in (*operands, *types)),
        "layouts": " ".join(map(_order, (*operands, *arrays))),
        "fusion": " ".join([node.op for node in graph.nodes] + results),
        "halves": graph.fold and graph.fold.halves,
        "prologues": prologues,
        "gathered": " ".join(_GATHERS[x.gathers_k] for x in gemm.traits.operands) * gemm.traits.has_gather,
        "scales": " ".join(
            f"{x.name}:{spell(block)}" for x in gemm.operands if (block := x.traits.scale_block)
        ),
        "precision": gemm.precision,
        "given": " ".join(f"{name}={value}" for name, value in sorted(wanted.given().items())),
    }
    return {name: value for name, value in key.items() if value}


def _geometry(conv: Convolution) -> str:
    _, taps, _, stride, dilation = map(spell, zip(*conv.windows, strict=True))
    return f"{conv.kind} filter={taps} stride={stride} dilation={dilation} groups={conv.groups}"


def _order(tensor: Tensor) -> str:
    """Row-major, column-major or strided, and then u if unaligned, which is all one to an array of blocks."""
    for letter, oriented in (("r", tensor), ("c", tensor.transposed())):
        if oriented.has_contiguous_rows:
            return letter if oriented.has_aligned_rows or isinstance(tensor, Blocked) else f"{letter}u"
    return "s"


def _folder_of(key: dict[str, str]) -> Path:
    return _child(folder(), _digest(*key.items()))


@lru_cache(maxsize=256)
def _digest(*key: tuple[str, str]) -> str:
    return hashlib.sha256(json.dumps(dict(key), sort_keys=True).encode()).hexdigest()[:16]


def parse(data: bytes) -> Record:
    """Raises ValueError, with the reason, unless this is a whole record."""
    try:
        fields: dict[str, Any] = json.loads(data)
        if fields["version"] != VERSION:
            raise ValueError(f"it has version {fields['version']!r}, and this release reads {VERSION}")
        record = Record(fields["key"], tuple(fields["sizes"]), Config(**fields["config"]), fields["mode"])
        is_sound = all(isinstance(value, str) for value in record.key.values()) and record.mode in MODES
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"a field is missing or wrong: {error}") from error
    if not is_sound or any(type(x) is not int for x in record.sizes) or not _NAME.fullmatch(record.path.name):
        raise ValueError("its key, sizes or mode are wrong")
    return record


def read(path: Path) -> Record | None:
    try:
        record = parse(path.read_bytes())
        if record.path != path:
            raise ValueError("its name does not match its key and sizes")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        report_skipped(path, error)
        return None
    return record


def report_skipped(path: Path, why: Exception) -> None:
    message = f"Skipping the tuning record {path}: {why}. Tune that problem again, or delete the file."
    if message not in _reported:
        _reported.add(message)
        _log.warning("%s", message)


def write(record: Record) -> None:
    cache.store(record.path, record.text().encode())


def near(lowered: Lowered | LoweredList, wanted: Config) -> Iterator[Record]:
    """The exact record first. Then those for larger sizes, whose tiles cover these as well, nearest first."""
    found, sizes = [], sizes_of(lowered)
    may_have_any = all(sizes) and os.access(folder(), os.F_OK)
    for path in _files(_folder_of(key_of(lowered, wanted))) if may_have_any else ():
        pairs = list(zip(map(int, path.stem.split("x")), sizes, strict=True))
        distance = math.prod(max(pair) / min(pair) for pair in pairs)
        if distance <= NEAR:
            found.append((any(tuned < size for tuned, size in pairs), distance, path))
    return filter(None, (read(path) for *_, path in sorted(found)))


def may_have(key: dict[str, str]) -> bool:
    """False if there is no record with this key, for any sizes."""
    return os.access(_folder_of(key), os.F_OK)


def paths() -> list[Path]:
    return sorted(path for group in folder().glob("[0-9a-f]" * 16) for path in _files(group))


def _files(group: Path) -> list[Path]:
    with suppress(OSError):
        return [group / name for name in os.listdir(group) if _NAME.fullmatch(name)]
    return []
