"""Says what became of each GEMM."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger("falchion")
# Not per thread, since autograd compiles a backward graph on a thread of its own.
_reports: dict[int, list[str]] = {}


@contextmanager
def fusion_report() -> Iterator[list[str]]:
    """Yields a list, which gains a line for each GEMM in the graphs that the backend compiles inside it.

    A model is compiled at its first call, and its backward pass at the first `backward`.
    """
    lines: list[str] = []
    _reports[id(lines)] = lines
    try:
        yield lines
    finally:
        del _reports[id(lines)]


def is_wanted() -> bool:
    return bool(_reports) or _log.isEnabledFor(logging.INFO)


def add(line: str) -> None:
    _log.info("torch.compile: %s", line)
    for lines in list(_reports.values()):
        lines.append(line)
