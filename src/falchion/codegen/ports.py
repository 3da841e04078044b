"""Decides how an epilogue reads and writes each of its arrays."""

import math
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from falchion.core.blocked import Blocked
from falchion.core.dtypes import DType
from falchion.core.graph import Result
from falchion.core.problem import Problem
from falchion.core.tensor import VECTOR_BYTES, Tensor, round_up

CHUNK_ROWS = 16
# A chunk's row is one swizzled box at most, and all arrays' rows together should leave room for the stages.
MAX_ROW_BYTES, MAX_STAGED_ROW_BYTES = 128, 384


class Way(Enum):
    """docs/architecture.md describes each; kernels/epilogue/ has their classes."""

    READ_PER_ROW = auto()
    READ_PER_COLUMN = auto()
    READ_STAGED = auto()
    READ_DIRECT = auto()
    WRITE_VECTORS = auto()
    WRITE_ELEMENTS = auto()
    WRITE_DIRECT = auto()
    WRITE_REDUCED = auto()


# The ways that pass through a warp's staging area.
STAGED = (Way.READ_STAGED, Way.WRITE_VECTORS, Way.WRITE_ELEMENTS)


class Port(NamedTuple):
    way: Way
    dtype: DType
    halved: bool

    def columns(self, chunk_columns: int) -> int:
        return chunk_columns >> self.halved

    def row_bytes(self, chunk_columns: int) -> int:
        """Of a chunk in the staging area."""
        return self.columns(chunk_columns) * self.dtype.size if self.way in STAGED else 0

    def fitted(self, chunk_columns: int) -> "Port":
        """Rows narrower than a vector are not worth staging."""
        if 0 < self.row_bytes(chunk_columns) < VECTOR_BYTES:
            return self._replace(way=Way.READ_DIRECT if self.way is Way.READ_STAGED else Way.WRITE_DIRECT)
        return self


def _input_way(tensor: Tensor, is_aligned: bool) -> Way:
    if tensor.strides[-1] == 0:
        return Way.READ_PER_ROW
    if tensor.strides[-2] == 0:
        return Way.READ_PER_COLUMN
    return Way.READ_STAGED if is_aligned and not isinstance(tensor, Blocked) else Way.READ_DIRECT


def _output_way(tensor: Tensor, is_aligned: bool, result: Result) -> Way:
    if result.reduction:
        return Way.WRITE_REDUCED if {-1, -2} & set(result.axes) else Way.WRITE_DIRECT
    if is_aligned and tensor.shape[-1] * tensor.dtype.size % VECTOR_BYTES == 0:
        return Way.WRITE_VECTORS
    return Way.WRITE_ELEMENTS if tensor.has_contiguous_rows and tensor.shape[-1] > 1 else Way.WRITE_DIRECT


def find_ports(problem: Problem) -> tuple[Port, ...]:
    """One for each input node, then one for each result."""
    graph, gaps = problem.epilogue, problem.gaps(1)

    def is_aligned(tensor: Tensor) -> bool:
        """Whether every chunk's rows start on a vector."""
        return tensor.has_aligned_rows and not (gaps and gaps.channels * tensor.dtype.size % VECTOR_BYTES)

    ports = []
    for node in graph.nodes:
        if node.op == "input":
            tensor = problem.inputs[node.detail]
            ports.append(Port(_input_way(tensor, is_aligned(tensor)), tensor.dtype, node.halved))
    for tensor, result in zip(problem.outputs, graph.results, strict=True):
        dtype = graph.nodes[result.node].dtype if result.reduction else tensor.dtype
        ports.append(Port(_output_way(tensor, is_aligned(tensor), result), dtype, result.halved))
    if problem.forms:
        ports = [port._replace(way=Way(way)) for port, way in zip(ports, problem.forms.ways, strict=True)]
    return tuple(ports)


@lru_cache(maxsize=1024)
def choose_chunk_columns(ports: tuple[Port, ...], run: int, spare_registers: int) -> int:
    """The widest chunk that divides a run of columns, fits the registers and stages in a single box."""
    columns = math.gcd(64, run)
    # One output takes over the registers of the sums.
    live = [port for port in ports if port.way is not Way.READ_PER_ROW][:-1]
    while columns > 16 and (
        any(port.row_bytes(columns) > MAX_ROW_BYTES for port in ports)
        or sum(port.row_bytes(columns) for port in ports) > MAX_STAGED_ROW_BYTES
        or sum(port.columns(columns) // 2 * max(4, port.dtype.size) // 4 for port in live) > spare_registers
    ):
        columns //= 2
    return columns


class Staging(NamedTuple):
    """One warp's shared memory for the epilogue."""

    offsets: tuple[int, ...]  # For each port.
    bytes: int


class Buffers(NamedTuple):
    """How many chunks of each array with aligned rows a warp's staging area holds."""

    loads: int = 1
    stores: int = 1


@lru_cache(maxsize=1024)
def lay_out_staging(ports: tuple[Port, ...], chunk_columns: int, buffers: Buffers) -> Staging:
    counts = {Way.READ_STAGED: buffers.loads, Way.WRITE_VECTORS: buffers.stores}
    offsets, used = [0] * len(ports), 0
    sizes = [CHUNK_ROWS * port.row_bytes(chunk_columns) for port in ports]
    # The sizes are powers of two, so with the largest first each starts on its swizzle's period.
    for i in sorted(range(len(ports)), key=lambda i: -sizes[i]):
        offsets[i] = used
        used += sizes[i] * counts.get(ports[i].way, 1)
    return Staging(tuple(offsets), round_up(used, 1024))
