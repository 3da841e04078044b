"""Decides how an epilogue reads and writes each of its arrays: the classes in kernels/epilogue/."""

from typing import NamedTuple

from falchion.core.dtypes import DType
from falchion.core.graph import Result
from falchion.core.problem import Problem
from falchion.core.tensor import VECTOR_BYTES, Tensor

CHUNK_ROWS = 16
# The kinds that pass through a warp's staging area.
STAGED = ("StagedInput", "VectorOutput", "ElementOutput")


class Port(NamedTuple):
    kind: str
    dtype: DType
    halved: bool

    def columns(self, chunk_columns: int) -> int:
        return chunk_columns >> self.halved

    def row_bytes(self, chunk_columns: int) -> int:
        """Of a chunk in the staging area."""
        return self.columns(chunk_columns) * self.dtype.size if self.kind in STAGED else 0

    def fitted(self, chunk_columns: int) -> "Port":
        """Rows narrower than a vector are not worth staging."""
        if 0 < self.row_bytes(chunk_columns) < VECTOR_BYTES:
            return self._replace(kind="DirectInput" if self.kind == "StagedInput" else "DirectOutput")
        return self


def _input_kind(tensor: Tensor) -> str:
    if tensor.strides[-1] == 0:
        return "PerRowInput"
    if tensor.strides[-2] == 0:
        return "PerColumnInput"
    return "StagedInput" if tensor.has_aligned_rows else "DirectInput"


def _output_kind(tensor: Tensor, result: Result) -> str:
    if result.reduction:
        return "ReducedOutput" if {-1, -2} & set(result.axes) else "DirectOutput"
    if tensor.has_aligned_rows and tensor.shape[-1] * tensor.dtype.size % VECTOR_BYTES == 0:
        return "VectorOutput"
    return "ElementOutput" if tensor.has_contiguous_rows else "DirectOutput"


def find_ports(problem: Problem) -> tuple[Port, ...]:
    """One for each input node, then one for each result."""
    graph = problem.epilogue
    inputs = [(problem.inputs[node.detail], node) for node in graph.nodes if node.op == "input"]
    outputs = zip(problem.outputs, graph.results, strict=True)
    return (
        *(Port(_input_kind(tensor), tensor.dtype, node.halved) for tensor, node in inputs),
        *(
            Port(
                _output_kind(tensor, r), graph.nodes[r.node].dtype if r.reduction else tensor.dtype, r.halved
            )
            for tensor, r in outputs
        ),
    )


def choose_chunk_columns(ports: tuple[Port, ...], warp_columns: int, spare_registers: int) -> int:
    """The widest chunk that divides the warp's columns, fits its registers and stages in a single box."""
    columns = min(64, warp_columns & -warp_columns)
    # The first output takes over the registers of the sums.
    live = [port for port in ports if port.kind != "PerRowInput"][:-1]
    while columns > 16 and (
        any(port.row_bytes(columns) > 128 for port in ports)
        or sum(port.row_bytes(columns) for port in ports) > 384
        or sum(port.columns(columns) // 2 * max(4, port.dtype.size) // 4 for port in live) > spare_registers
    ):
        columns //= 2
    return columns


class Staging(NamedTuple):
    """One warp's shared memory for the epilogue."""

    offsets: tuple[int, ...]  # For each port.
    bytes: int


def lay_out_staging(ports: tuple[Port, ...], chunk_columns: int, store_buffers: int) -> Staging:
    offsets, used = [0] * len(ports), 0
    sizes = [CHUNK_ROWS * port.row_bytes(chunk_columns) for port in ports]
    # The sizes are powers of two, so with the largest first each starts on its swizzle's period.
    for i in sorted(range(len(ports)), key=lambda i: -sizes[i]):
        offsets[i] = used
        used += sizes[i] * (store_buffers if ports[i].kind == "VectorOutput" else 1)
    return Staging(tuple(offsets), used + -used % 1024)
