"""What a device runs: a list of kernel launches."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from falchion.codegen.params import Member, ParameterBlock
from falchion.core.tensor import Tensor


class EntryPoint(NamedTuple):
    name: str
    threads: str  # A C++ constant.
    statements: tuple[str, ...]
    resident: int = 1  # How many CTAs' registers must fit one SM.

    def text(self, macro: str) -> str:
        one, *more = self.statements
        body = "".join(f"\n  {line}" for line in self.statements) + "\n" if more else f" {one} "
        return f"{macro}({self.name}, {self.threads}, {self.resident}) {{{body}}}"


class Outline(NamedTuple):
    """The paragraphs of a source file, before and after the declaration of its parameters."""

    before: tuple[str, ...]
    after: tuple[str | EntryPoint, ...]


@lru_cache(maxsize=1024)
def render(outline: Outline, declaration: str, macro: str = "FL_KERNEL") -> str:
    after = (part if isinstance(part, str) else part.text(macro) for part in outline.after)
    return "\n\n".join(filter(None, ['#include "types.cuh"', *outline.before, declaration, *after])) + "\n"


class Table(NamedTuple):
    """More parameters than a launch can carry. The device fills them in and copies them to `place` first."""

    contents: ParameterBlock
    place: Tensor  # In the workspace.


@dataclass
class Launch:
    """The kernel `name` of `source`, on a one-dimensional grid. One source may hold several kernels.

    Every kernel calls `hw::await_earlier_kernels()` before it touches global memory, so a device may
    start it early (programmatic dependent launch).
    """

    name: str
    source: str
    params: ParameterBlock
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1  # CTAs in a cluster.
    table: Table | None = None
    outline: Outline | None = None  # Of `source`, from which a list's kernel is rendered too.


@dataclass
class Program:
    launches: tuple[Launch, ...]  # In order. Empty if there is nothing to write.
    workspace_bytes: int
    source: str  # Of the main GEMM's kernel.
    copies: tuple[str, ...]  # A sentence on each copy that is made, for `explain`.


def helper_launch(
    header: str, function: str, members: dict[str, Member], blocks: int, threads: int, shared_bytes: int = 0
) -> Launch:
    """A kernel that is one call to `function`, a template of `header` with its arguments."""
    params, name = ParameterBlock(members), f"falchion_{function.partition('<')[0]}"
    outline = Outline((), (f'#include "{header}"', EntryPoint(name, str(threads), (f"{function}(p);",))))
    source = render(outline, params.declaration)
    return Launch(name, source, params, blocks, threads, shared_bytes, outline=outline)
