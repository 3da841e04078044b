"""Our time and a framework's for the same work, kept beside the tuning records, to be measured once."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from falchion.devices import cache
from falchion.tuner import records

VERSION = 1


class Verdict(NamedTuple):
    ours: float  # In microseconds.
    theirs: float


def folder() -> Path:
    return records.folder() / "verdicts"


def paths() -> list[Path]:
    return sorted(folder().glob("*.json"))


def recorded(key: Mapping[str, str], measure: Callable[[], Verdict]) -> Verdict:
    """`key` is all that the times depend on. A damaged record is measured again."""
    path = folder() / f"{cache.digest([json.dumps(key, sort_keys=True)])[:16]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(path.read_bytes())
        verdict = Verdict(*[float(fields[name]) for name in Verdict._fields])
        if (fields["version"], fields["key"]) == (VERSION, key) and all(time > 0 for time in verdict):
            return verdict
    verdict = measure()
    try:
        cache.store(
            path, json.dumps({"version": VERSION, "key": key, **verdict._asdict()}, indent=2).encode()
        )
    except OSError as error:
        logging.getLogger("falchion").warning(
            "A timing is not recorded. %s", cache.describe_write_failure(error)
        )
    return verdict
