"""What a device runs: a list of kernel launches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from falchion.codegen.params import Member, ParameterBlock
from falchion.core.tensor import Tensor


class Table(NamedTuple):
    """More parameters than a launch can carry. The device fills them in and copies them to `place` first."""

    contents: ParameterBlock
    place: Tensor  # In the workspace.


@dataclass(frozen=True)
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
    cluster: int = 1  # Blocks in a cluster.
    table: Table | None = None


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...]  # In order. Empty if there is nothing to write.
    workspace_bytes: int
    source: str  # Of the product's own kernel.
    copies: tuple[str, ...]  # A sentence on each copy that is made, for `explain`.


def helper_launch(
    header: str,
    function: str,
    members: Mapping[str, Member],
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
) -> Launch:
    """A kernel that is one call to `function`, a template of `header` with its arguments."""
    params = ParameterBlock(members)
    name = f"falchion_{function.partition('<')[0]}"
    kernel = f"FL_KERNEL({name}, {threads}, 1) {{ {function}(p); }}"
    source = f'#include "types.cuh"\n\n{params.declaration}\n\n#include "{header}"\n\n{kernel}\n'
    return Launch(name, source, params, blocks, threads, shared_bytes)
