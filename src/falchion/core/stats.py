"""Counters of what this process has done."""

from dataclasses import dataclass, replace


@dataclass
class Stats:
    compiles: int = 0  # Binaries that a compiler built.
    cache_hits: int = 0  # Binaries read from the cache instead.
    launches: int = 0  # Kernels launched, helper kernels included.

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])


COUNTERS = Stats()


def stats() -> Stats:
    """A snapshot of the counters: `stats().compiles` or `stats()["compiles"]`."""
    return replace(COUNTERS)
