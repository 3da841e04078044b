"""Runs a list of products as one: launches of the same kernel become the entries of a table.

The kernel's half is kernels/schedule/list.cuh.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from falchion.codegen.params import ParameterBlock, Pointer, int32
from falchion.codegen.ports import Way, find_ports
from falchion.codegen.program import Launch, Program, Table
from falchion.core.dtypes import I32, U8
from falchion.core.errors import ConfigError
from falchion.core.problem import MAX_EXTENT, Forms, Problem
from falchion.core.tensor import WORKSPACE, Tensor, Workspace

_CONTIGUOUS_WRITES = {Way.WRITE_VECTORS, Way.WRITE_ELEMENTS}
_MAP_ALIGNMENT = 128  # What cuda.h has asked of a map in memory since CUDA 13.
_HEADER = """\
#include "hw/{header}.cuh"

{entry}

namespace listed {{
{params}
FL_DEVICE void acquire_maps(const u8* entry) {{{acquires}}}
}}  // namespace listed

#include "schedule/list.cuh\""""


def common_forms(problems: Sequence[Problem]) -> Forms:
    """Forms that serve all of these problems, which have one epilogue, so that they share a kernel."""
    filled = [problem for problem in problems if problem.m and problem.n] or problems
    ways = []
    for ports in zip(*map(find_ports, filled), strict=True):
        used = {port.way for port in ports}
        direct = Way.READ_DIRECT if ports[0].way.name.startswith("READ") else Way.WRITE_DIRECT
        ways.append(
            ports[0].way if len(used) == 1 else Way.WRITE_ELEMENTS if used == _CONTIGUOUS_WRITES else direct
        )
    a, b = [problem.a for problem in filled], [problem.b.transposed() for problem in filled]
    return Forms((_mostly_mn_major(a), _mostly_mn_major(b)), tuple(ways))


def _mostly_mn_major(operands: Sequence[Tensor]) -> bool:
    votes = (x.elements * (x.transposed().has_contiguous_rows - x.has_contiguous_rows) for x in operands)
    return sum(votes) > 0


class _Entry(NamedTuple):
    launch: Launch
    workspace_offset: int
    scalars: tuple[int, ...]  # The call's number for each of the launch's scalars.


def merged(programs: Sequence[Program], scalars: Sequence[tuple[int, ...]]) -> Program:
    """Each program keeps its own order, and gets a part of the workspace to itself."""
    workspace = Workspace()
    rounds: dict[tuple[int, str, str], list[_Entry]] = defaultdict(list)
    for program, positions in zip(programs, scalars, strict=True):
        offset = workspace.allocate(U8, (program.workspace_bytes,)).offset
        product = next((i for i, x in enumerate(program.launches) if x.source == program.source), 0)
        for turn, launch in enumerate(program.launches, -product):
            rounds[turn, launch.name, launch.source].append(_Entry(launch, offset, positions))
    launches = {key: _listed(rounds[key], workspace) for key in sorted(rounds, key=lambda key: key[0])}
    source = next((launch.source for key, launch in launches.items() if key[0] == 0), "")
    copies = dict.fromkeys(f"in some products, {copy}" for program in programs for copy in program.copies)
    return Program(tuple(launches.values()), workspace.used, source, tuple(copies))


def _listed(entries: Sequence[_Entry], workspace: Workspace) -> Launch:
    *first_blocks, blocks = itertools.accumulate((entry.launch.blocks for entry in entries), initial=0)
    if blocks > MAX_EXTENT:
        raise ConfigError(f"the list needs {blocks} blocks; expected at most {MAX_EXTENT}")
    contents = ParameterBlock({"first_blocks": int32(tuple(first_blocks))}, _MAP_ALIGNMENT)
    starts = []
    for entry, first_block in zip(entries, first_blocks, strict=True):
        own = {"first_block": int32(first_block), "blocks": int32(entry.launch.blocks)}
        block = ParameterBlock({**entry.launch.params.members, **own}, _MAP_ALIGNMENT)
        starts.append(_append(contents, block, entry))

    place = workspace.allocate(U8, (len(contents.template),))
    index = Tensor(WORKSPACE, I32, (len(entries),), (1,), offset=place.offset)
    table = place.sliced(0, starts[0], 1)
    params = ParameterBlock(
        {"first_blocks": Pointer(index), "table": Pointer(table), "entries": int32(len(entries))}
    )
    acquires = "".join(f" hw::acquire_tensor_map(entry + {at}); " for at, _ in block.maps)
    header = _HEADER.format(
        entry=block.declaration,
        params=params.declaration,
        acquires=acquires,
        header="tma" if block.maps else "thread",
    )
    first = entries[0].launch
    source = first.source.replace(first.params.declaration, header).replace("FL_KERNEL(", "FL_LISTED_KERNEL(")
    return replace(first, source=source, params=params, blocks=blocks, table=Table(contents, place))


def _append(table: ParameterBlock, block: ParameterBlock, entry: _Entry) -> int:
    """Returns the entry's offset. Only the first can need padding, so the entries form an array."""

    def moved(tensor: Tensor) -> Tensor:
        shift = entry.workspace_offset if tensor.slot == WORKSPACE else 0
        return replace(tensor, offset=tensor.offset + shift) if shift else tensor

    start = table.align(block.members)
    table.template += block.template
    table.scalars += [(start + at, x._replace(position=entry.scalars[x.position])) for at, x in block.scalars]
    table.pointers += [(start + at, x._replace(tensor=moved(x.tensor))) for at, x in block.pointers]
    table.maps += [(start + at, replace(x, tensor=moved(x.tensor))) for at, x in block.maps]
    table.paths |= {start + at: block.paths[at] for at, _ in [*block.pointers, *block.maps]}
    return start
