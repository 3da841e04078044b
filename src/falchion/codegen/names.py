"""A kernel's name, as a profile shows it: `falchion_sm90_gemm_bf16_128x256x64_add_gelu`."""

import zlib
from functools import lru_cache

from falchion.codegen.kernel import Kernel
from falchion.core.graph import Graph
from falchion.lowering.traits import Traits

# A longer fusion is named by its first operations and a checksum of them all.
MOST_OPERATIONS = 6
_UNNAMED = ("cast", "input", "pick", "indexed")


@lru_cache(maxsize=1024)
def kernel_name(kernel: Kernel) -> str:
    traits = kernel.traits
    parts = ["epilogue"]
    if traits.depth:
        types = dict.fromkeys(x.dtype.name for x in (kernel.a, kernel.b))
        parts = [kernel.family, _operation(traits), *types, "x".join(map(str, kernel.tile))]
    if kernel.transform:
        parts += [kernel.transform.nibbles or kernel.transform.source.dtype.name, "prologue"]
    parts += ["scaled"] * bool(traits.scale_depth)
    return "_".join(["falchion", *parts, *fusion_name(traits.epilogue)])


def _operation(traits: Traits) -> str:
    """A convolution that needs no im2col is a plain GEMM, and shares its kernel."""
    if traits.grouped_axis or traits.listed:
        return f"grouped_{traits.grouped_axis or 'list'}"
    if not traits.patches:
        return "gemm"
    is_reversed = any(patches.is_reversed for patches in traits.patches)
    kind = "wgrad" if traits.reduces_over_pixels else "dgrad" if is_reversed else "fprop"
    return f"depthwise_{kind}" if traits.is_depthwise else kind


def fusion_name(graph: Graph) -> list[str]:
    names = [x.code if x.op == "reduce" else x.op for x in graph.nodes if x.args and x.op not in _UNNAMED]
    names += [result.reduction for result in graph.results if result.reduction]
    if len(names) > MOST_OPERATIONS:
        names = [*names[:MOST_OPERATIONS], f"{zlib.crc32(' '.join(names).encode()):08x}"]
    return names + [f"{len(graph.results)}_outputs"] * (len(graph.results) > 1)
