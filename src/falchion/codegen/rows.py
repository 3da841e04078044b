"""Makes a plain Hopper matmul's program serve every M that needs the same tiles, without generating it again.

M then reaches only a few constants and the arrays' shapes. tests/test_new_sizes.py compares the result with
`generate`'s, so a new parameter that depends on M must be added here, or refused by `suits`.
"""

import struct
from typing import Any, TypeVar

from falchion.codegen.families import Sm90
from falchion.codegen.params import Pointer, TensorMap
from falchion.codegen.program import Program
from falchion.core.config import Config
from falchion.core.problem import Matmul
from falchion.core.tensor import WORKSPACE, Tensor
from falchion.lowering import Lowered
from falchion.lowering.traits import MAX_TMA_STRIDE_BYTES

# Every tile's height is a multiple of this. Values of M that round up to the same multiple share a program.
ROW_GRANULE = 64
# Up to here, the choice of kernel can change with every row.
FEWEST_ROWS = 128
_CONSTANTS = ("m", "a.extent", "schedule.total")
_INT = struct.Struct("<i")

T = TypeVar("T")


def _copy(original: T, **changes: Any) -> T:
    """`dataclasses.replace` takes several times as long."""
    copy = object.__new__(type(original))
    copy.__dict__ = original.__dict__ | changes
    return copy


def suits(lowered: Lowered, config: Config, program: Program) -> bool:
    """Whether it is one GEMM that TMA loads from row-major arrays, and no count of groups comes near M."""
    gemm = lowered.main()
    if config.family != Sm90.family or config.swap or not isinstance(lowered.problem.operation, Matmul):
        return False
    if (
        program.copies
        or gemm.traits.b.suits_words
        or gemm.transform
        or not gemm.k
        or gemm.m <= max(FEWEST_ROWS, 4 * gemm.extents.batch)
    ):
        return False
    if gemm.extents.grouped_axis == "k" or len({id(launch.params) for launch in program.launches}) != 1:
        return False
    arrays = gemm.a.tensor, *gemm.epilogue.arrays
    is_row_major = all(x.strides[-1] in (0, 1) for x in arrays) and gemm.traits.a.k_major.are_readable
    return is_row_major and all(2 * (x.span[1] - x.span[0]) < MAX_TMA_STRIDE_BYTES for x in arrays)


class ResizableProgram:
    """No extent of the GEMM's arrays may equal `m` by chance."""

    def __init__(self, program: Program, m: int) -> None:
        self._program, self._m, self._params = program, m, program.launches[0].params
        offsets = {path: at for at, path in self._params.paths.items()}
        self._constants = [offsets[path] for path in _CONSTANTS if path in offsets]
        # The map of A's last box is blank for some values of M.
        self._whole, self._edge = offsets["a.map"], offsets.get("a.edge_map")
        self._maps = [(at, x) for at, x in self._params.maps if at != self._edge]

    def resized(self, m: int) -> Program:
        def tensor(x: Tensor) -> Tensor:
            shape = x.shape
            return x.viewed((*shape[:-2], m, shape[-1]), x.strides)

        def has_rows(x: Tensor) -> bool:
            return x.shape[-2:-1] == (self._m,) and x.slot != WORKSPACE

        program = self._program
        params = _copy(self._params, template=self._params.template[:], members={}, maps=[])
        for at in self._constants:
            _INT.pack_into(params.template, at, m)
        params.pointers = [
            (at, Pointer(tensor(x.tensor), x.writable) if has_rows(x.tensor) else x)
            for at, x in params.pointers
        ]
        for at, x in self._maps:
            x = TensorMap(tensor(x.tensor), x.box, x.round_to_tf32) if has_rows(x.tensor) else x
            params.maps.append((at, x))
            if at == self._whole and self._edge and m % x.box[0]:
                params.maps.append(
                    (self._edge, TensorMap(x.tensor, (m % x.box[0], x.box[1]), x.round_to_tf32))
                )
        launches = [_copy(launch, params=params) for launch in program.launches]
        return Program(tuple(launches), program.workspace_bytes, program.source, program.copies)
