"""The launches of kernels/sort.cuh."""

from falchion.codegen.params import Member, Pointer, divisor, int32
from falchion.codegen.program import Program, helper_launch
from falchion.core.dtypes import I32
from falchion.core.tensor import Tensor, Workspace, ceil_div

WARPS, ROUNDS = 16, 8
CTA_KEYS = 32 * WARPS * ROUNDS
# Each warp has a counter for every bucket in shared memory, and each CTA reads the counts of all the others.
MAX_COUNT, MAX_KEYS = 1024, 1024 * CTA_KEYS


def sorting_program(keys: Tensor, values: Tensor, *results: Tensor) -> Program:
    """All the arrays are dense."""
    written = dict(zip(("tokens", "sorted_values", "places", "ends"), results, strict=True))
    ends = written["ends"]
    workspace, blocks, buckets = Workspace(), ceil_div(keys.elements, CTA_KEYS), ends.elements + 1
    written["table"] = workspace.allocate(I32, (blocks, buckets))
    members: dict[str, Member] = {
        "keys": Pointer(keys),
        "values": Pointer(values),
        **{name: Pointer(x, writable=True) for name, x in written.items()},
        "choices": divisor(keys.shape[1]),
        "n": int32(keys.elements),
        "count": int32(ends.elements),
    }
    sizes = blocks, 32 * WARPS, (8 + 2 * WARPS) * buckets
    names = ["count_keys"] * (blocks > 1) + ["sort_keys"]
    launches = tuple(helper_launch("sort.cuh", f"{x}<{WARPS}, {ROUNDS}>", members, *sizes) for x in names)
    return Program(launches, workspace.used, launches[-1].source, ())
