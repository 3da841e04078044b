"""The one interface that cuda, emulator and cpu share."""

from collections.abc import Callable, Sequence
from typing import Protocol

from falchion.codegen.program import Program
from falchion.core.problem import Problem, ProblemList
from falchion.core.target import Target


class Prepared(Protocol):
    """A problem that is ready to run, from any thread."""

    workspace_bytes: int

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        """`pointers` has one address for each slot; last is the workspace's, aligned to 256 bytes."""


class Guarded:
    """Shows the pointers to `check`, which may raise, before anything is launched."""

    def __init__(self, prepared: Prepared, check: Callable[[Sequence[int]], None]) -> None:
        self._prepared, self._check, self.workspace_bytes = prepared, check, prepared.workspace_bytes

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        self._check(pointers)
        self._prepared(pointers, scalars, stream)


class Device(Protocol):
    name: str  # As the `device` keyword spells it.

    @property
    def target(self) -> Target | None:
        """None where no kernel runs, and so no config is chosen."""

    def prepare(self, problem: Problem | ProblemList, program: Program | None) -> Prepared:
        """Compiles and loads the program. A device with no target gets none, and evaluates the problem."""
