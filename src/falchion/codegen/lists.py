"""Runs a list of GEMMs as one: launches of the same kernel become the entries of a table.

The kernel's half is kernels/schedule/list.cuh.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from falchion.codegen.params import (
    MAX_PARAMETER_BYTES,
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    ParameterBlock,
    Pointer,
    Scalar,
    int32,
)
from falchion.codegen.program import Launch, Program, Table, render
from falchion.core.dtypes import I32, U8
from falchion.core.errors import ConfigError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import WORKSPACE, Tensor, Workspace

_MAP_ALIGNMENT = 128  # What cuda.h has asked of a map in memory since CUDA 13.
# How many entries a list's table has room for in the parameters. There are few sizes, as each is a kernel.
CAPACITIES = (4, 32)
_IN_PARAMETERS = """\
struct Params {{
  i32 first_blocks[{capacity}];
  ::Params entries[{capacity}];
}};
static_assert(offsetof(Params, entries) == {start});
static_assert(sizeof(Params) == {size});
#define FL_TABLE_IN_PARAMETERS"""
_HEADER = """\
#include "hw/{header}.cuh"

{entry}

namespace listed {{
{params}
}}  // namespace listed

#include "schedule/list.cuh\""""


class _Entry(NamedTuple):
    launch: Launch
    workspace_offset: int = 0
    scalars: tuple[int, ...] = ()  # The call's number for each of the launch's scalars, if they differ.


# The launches of one kernel, each with its program's number.
_Round = list[tuple[int, Launch]]


def merged(programs: Sequence[Program], scalars: Sequence[tuple[int, ...]]) -> Program:
    """Each program keeps its own order, and gets a part of the workspace to itself."""
    workspace = Workspace()
    offsets = [workspace.allocate(U8, (program.workspace_bytes,)).offset for program in programs]

    def join(alike: _Round) -> Iterator[Launch]:
        entries = [_Entry(launch, offsets[i], scalars[i]) for i, launch in alike]
        capacity = next((n for n in CAPACITIES if len(entries) <= n <= _most_entries(entries[0].launch)), 0)
        yield _in_parameters(entries, capacity) if capacity else _in_memory(entries, workspace)

    launches, source = _by_rounds(programs, join)
    copies = dict.fromkeys(f"in some GEMMs, {copy}" for program in programs for copy in program.copies)
    return Program(tuple(launches), workspace.used, source, tuple(copies))


def side_by_side(programs: Sequence[Program], most: int) -> tuple[list[Launch], str]:
    """For programs that share their workspace and scalars. One launch runs `most` of them at most."""

    def join(alike: _Round) -> Iterator[Launch]:
        count = min(most, _most_entries(alike[0][1]))
        for first in range(0, len(alike), count):
            entries = [_Entry(launch) for _, launch in alike[first : first + count]]
            yield _in_parameters(entries, len(entries)) if len(entries) > 1 else entries[0].launch

    return _by_rounds(programs, join)


def _by_rounds(
    programs: Sequence[Program], join: Callable[[_Round], Iterator[Launch]]
) -> tuple[list[Launch], str]:
    """The joined rounds, by how long after the GEMM they run, and the first GEMM's source."""
    rounds: dict[tuple[int, str, str], _Round] = defaultdict(list)
    for i, program in enumerate(programs):
        main = next((at for at, x in enumerate(program.launches) if x.source == program.source), 0)
        for turn, launch in enumerate(program.launches, -main):
            rounds[turn, launch.name, launch.source].append((i, launch))
    launches, source, mains = [], "", {program.source for program in programs}
    for (_, _, kernel), alike in sorted(rounds.items(), key=lambda item: item[0][0]):
        joined = list(join(alike))
        launches += joined
        if not source and kernel in mains:
            source = joined[0].source
    return launches, source


def _most_entries(launch: Launch) -> int:
    """That fit in the parameters, with room to spare for each one's blocks and padding."""
    return max(1, MAX_PARAMETER_BYTES // (len(launch.params.template) + TENSOR_MAP_BYTES))


class _Table:
    def __init__(self, entries: Sequence[_Entry], capacity: int, map_alignment: int) -> None:
        self._first = entries[0].launch
        *firsts, self.blocks = itertools.accumulate((entry.launch.blocks for entry in entries), initial=0)
        if self.blocks > MAX_EXTENT:
            raise ConfigError(f"the list needs {self.blocks} CTAs; expected at most {MAX_EXTENT}")
        unused = capacity - len(entries)
        first_blocks = int32((*firsts, *[self.blocks] * unused))
        self.contents = ParameterBlock({"first_blocks": first_blocks}, map_alignment)
        self.contents.paths = dict(self.contents.paths)  # The layout's own are shared.
        starts = []
        for entry, first_block in zip(entries, firsts, strict=True):
            own = {"first_block": int32(first_block), "blocks": int32(entry.launch.blocks)}
            self.entry = ParameterBlock({**entry.launch.params.members, **own}, map_alignment)
            starts.append(_append(self.contents, self.entry, entry))
        self.contents.template += bytes(unused * len(self.entry.template))
        self.start = starts[0]

    def launch(self, params: ParameterBlock, declaration: str, table: Table | None = None) -> Launch:
        header = "tma" if self.entry.maps else "thread"
        header = _HEADER.format(entry=self.entry.declaration, params=declaration, header=header)
        assert self._first.outline
        source = render(self._first.outline, header, "FL_LISTED_KERNEL")
        return replace(self._first, source=source, params=params, blocks=self.blocks, table=table)


def _in_parameters(entries: Sequence[_Entry], capacity: int) -> Launch:
    table = _Table(entries, capacity, TENSOR_MAP_ALIGNMENT)
    size = len(table.contents.template)
    declaration = _IN_PARAMETERS.format(capacity=capacity, start=table.start, size=size)
    return table.launch(table.contents, declaration)


def _in_memory(entries: Sequence[_Entry], workspace: Workspace) -> Launch:
    table = _Table(entries, len(entries), _MAP_ALIGNMENT)
    place = workspace.allocate(U8, (len(table.contents.template),))
    index = Tensor(WORKSPACE, I32, (len(entries),), (1,), offset=place.offset)
    rows = place.sliced(0, table.start, 1)
    params = ParameterBlock(
        {"first_blocks": Pointer(index), "table": Pointer(rows), "entries": int32(len(entries))}
    )
    acquires = "".join(f" hw::acquire_tensor_map(entry + {at}); " for at, _ in table.entry.maps)
    declaration = f"{params.declaration}\nFL_DEVICE void acquire_maps(const u8* entry) {{{acquires}}}"
    return table.launch(params, declaration, Table(table.contents, place))


def _append(table: ParameterBlock, block: ParameterBlock, entry: _Entry) -> int:
    """Returns the entry's offset. Only the first can need padding, so the entries form an array."""

    def moved(tensor: Tensor) -> Tensor:
        shift = entry.workspace_offset if tensor.slot == WORKSPACE else 0
        return replace(tensor, offset=tensor.offset + shift) if shift else tensor

    def renumbered(scalar: Scalar) -> Scalar:
        return scalar._replace(position=entry.scalars[scalar.position]) if entry.scalars else scalar

    table.template += bytes(-len(table.template) % block.alignment)
    start = len(table.template)
    table.template += block.template
    table.scalars += [(start + at, renumbered(x)) for at, x in block.scalars]
    table.pointers += [(start + at, x._replace(tensor=moved(x.tensor))) for at, x in block.pointers]
    table.maps += [(start + at, replace(x, tensor=moved(x.tensor))) for at, x in block.maps]
    table.paths |= {start + at: block.paths[at] for at, _ in [*block.pointers, *block.maps]}
    return start
