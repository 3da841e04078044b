"""What a device runs: a list of kernel launches."""

from dataclasses import dataclass

from falchion.codegen.params import ParameterBlock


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


@dataclass(frozen=True)
class Program:
    launches: tuple[Launch, ...]  # In order. Empty if there is nothing to write.
    workspace_bytes: int
    source: str  # Of the product's own kernel.
    copies: tuple[str, ...]  # A sentence on each copy that is made, for `explain`.
