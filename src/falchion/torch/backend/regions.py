"""Chooses the operations that each GEMM's epilogue takes over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from falchion.torch.backend import pointwise
from falchion.torch.backend.gemms import TARGETS, GemmNode, as_gemm
from falchion.torch.backend.nodes import (
    CAST,
    RESHAPES,
    example,
    is_view,
    memory_format,
    readers,
    value,
)
from falchion.torch.fake import same_shape

# Well inside an epilogue's own limits: each array takes registers or shared memory from the GEMM.
MAX_OPERATIONS = 64
MAX_ARGUMENTS = 12
MAX_OUTPUTS = 4
# With fewer rows in each matrix of a batch, most of a tile would be idle.
MIN_BATCHED_ROWS = 64
_IN_MEMORY = "needs it in memory"


@dataclass
class Region:
    """The part of a graph that one fused kernel replaces."""

    gemm: GemmNode
    nodes: list[Node]  # The GEMM's, and those that depend on it. Each has `shape` or the GEMM's shape.
    # What the epilogue computes, in order: `nodes`, and operations that make their other inputs.
    computed: list[Node]
    stop: tuple[Node, str] | None = None  # The first operation that was not fused, and why.

    @property
    def view(self) -> Node | None:
        """The node that splits the GEMM's first axis, as `linear` does on a batch of sequences."""
        shape = value(self.gemm.node).shape
        return next((x for x in self.nodes if not same_shape(value(x).shape, shape)), None)

    @property
    def shape(self) -> Sequence[int]:
        return tuple(value(self.view or self.gemm.node).shape)

    @property
    def arguments(self) -> list[tuple[Node, Node]]:
        """Each array that the epilogue reads, with the operation that reads it."""
        operations = [node for node in self.computed[1:] if node.target not in RESHAPES]
        inputs = [(x, node) for node in operations for x in node.all_input_nodes]
        return [(x, node) for x, node in inputs if x not in self.computed and pointwise.constant(x) is None]

    @property
    def outputs(self) -> list[Node]:
        """The nodes that must be stored. A view is stored as what it views."""
        needed = [x for x in self.nodes if not set(readers(x)) <= set(self.nodes)]
        return list(dict.fromkeys(map(base, needed)))


def base(node: Node) -> Node:
    return base(node.all_input_nodes[0]) if node.target in RESHAPES else node


def region_of(gemm: GemmNode, batch_invariant: bool) -> Region:
    """The region that stores the fewest bytes beyond what Inductor would. Of equals, the longest.

    What is fused decides what is rounded, so with `batch_invariant` the number of rows has no say.
    """

    def stored_bytes(region: Region) -> int:
        return sum(value(x).element_size() for x in region.outputs if not is_stored_anyway(x))

    refusals: dict[Node, str] = {}
    regions = []
    for region in map(_without_repeats, _growing(gemm, refusals)):
        misfit = _why_unfit(region)
        if not batch_invariant and _makes_small_batches(region):
            misfit = "would split the GEMM into a batch of short ones"
        regions += [] if misfit else [region]
        refusals[region.nodes[-1]] = misfit or "would make the GEMM store more bytes"
    best = min(reversed(regions), key=stored_bytes)
    for node in reversed(best.nodes[1:]):
        if node.target in RESHAPES and node.users.keys().isdisjoint(best.nodes):
            best.nodes.remove(node)
            best.computed.remove(node)
    best.stop = _stop(best.nodes[-1], best, refusals)
    return best


def _why_unfit(region: Region) -> str | None:
    if len(region.outputs) > MAX_OUTPUTS or len({x for x, _ in region.arguments}) > MAX_ARGUMENTS:
        return f"would pass the limit of {MAX_ARGUMENTS} arrays read or {MAX_OUTPUTS} written"
    if region.gemm.splits_m:
        zeros = {region.gemm.node}
        for node in region.nodes[1:]:
            zeros |= {node} if pointwise.keeps_zero(node, zeros) else set()
        if not zeros.issuperset(region.outputs):
            return "would not leave rows past the last offset zero"
    return None


def _stop(node: Node, region: Region, refusals: dict[Node, str]) -> tuple[Node, str] | None:
    """Looks through the views that could have been fused."""
    for user in sorted(readers(node)):
        if user.op == "output" or user in region.nodes:
            continue
        if user.target in TARGETS or _is_ours(user):
            return user, _IN_MEMORY
        if user.target in RESHAPES:
            found = _stop(user, region, refusals)
            if not found:
                continue
            if found[1] == _IN_MEMORY or _can_view(region, value(user).shape):
                return found
        return user, refusals.get(user, "is or follows a random operation, a mutation or an assertion")
    return None


def _growing(gemm: GemmNode, refusals: dict[Node, str]) -> Iterator[Region]:
    node, region = gemm.node, Region(gemm, [gemm.node], [gemm.node])
    yield region
    # A node cannot join if it depends on an unfused user of this region, or on a later GEMM.
    unavailable, unseen = set[Node](), set(node.users)
    while unseen and not (node := node.next).is_impure():
        if as_gemm(node) or not unavailable.isdisjoint(node.all_input_nodes):
            unavailable.add(node)
            refusals[node] = "also reads a value that is computed later"
        elif node in unseen:
            if isinstance(longer := _joined(region, node), Region):
                yield (region := longer)
                unseen.update(node.users)
            else:
                unavailable.add(node)
                refusals[node] = longer
        unseen.discard(node)


def _joined(region: Region, node: Node) -> Region | str:
    """The region with one more node, or the reason that it cannot join."""
    gemm = region.gemm.node
    if node.target in RESHAPES:
        earlier = []
        if not _can_view(region, value(node).shape):
            return "regroups the result's columns"
    else:
        if reason := pointwise.why_unsupported(node, gemm):
            return reason
        inputs = node.all_input_nodes
        if not all(same_shape(value(x).shape, value(node).shape) for x in inputs if x in region.nodes):
            return "broadcasts the result"
        earlier = [y for x in inputs if x not in region.computed for y in _worth_computing(x, node, gemm)]
    # Eager's strides are restored by a memory format, and a reshape is free only in C order.
    if memory_format(node) not in (torch.contiguous_format, region.gemm.geometry and torch.channels_last):
        return "has another order in memory"
    computed = list(dict.fromkeys([*region.computed, *earlier, node]))
    if len(computed) > MAX_OPERATIONS:
        return f"would pass the limit of {MAX_OPERATIONS} operations"
    return Region(region.gemm, [*region.nodes, node], computed)


def _without_repeats(region: Region) -> Region:
    """Loads a value that another kernel also computes, since two computations of it may differ.

    Only casts and masks, which are exact, are recomputed.
    """
    kept, private = set(region.nodes), set(region.nodes)
    for node in reversed(region.computed):
        if private.issuperset(readers(node)):
            private.add(node)
        is_exact = node.target is CAST or value(node).dtype == torch.bool
        if (node in private or is_exact) and not kept.isdisjoint(node.users):
            kept.add(node)
    return Region(region.gemm, region.nodes, [node for node in region.computed if node in kept])


def _can_view(region: Region, shape: Sequence[int]) -> bool:
    own = value(region.gemm.node).shape
    if (
        region.gemm.geometry
        or region.gemm.offsets
        or len(shape) < len(own)
        or not same_shape(shape[1 - len(own) :], own[1:])
    ):
        return False
    return region.view is None or same_shape(shape, own) or same_shape(shape, region.shape)


def _makes_small_batches(region: Region) -> bool:
    """An argument that is broadcast along only some of the split axes forces a batched GEMM."""
    if region.view is None or value(region.gemm.node).ndim > 2:
        return False
    rows = [example(extent) for extent in region.shape[:-1]]
    for argument, reader in region.arguments:
        own = [example(extent) for extent in value(argument).shape[:-1]]
        if value(reader).ndim > 2 and set(own) - {1} and [1] * (len(rows) - len(own)) + own != rows:
            return bool(rows[-1] < MIN_BATCHED_ROWS)
    return False


def _worth_computing(node: Node, user: Node, gemm: Node) -> list[Node]:
    """The operations that make `node`, if it is cheaper to run them in the epilogue than to read it.

    An activation's derivative is the usual case: it would be stored in f32 only to be read once.
    """
    operations: list[Node] = []
    sources: set[Node] = set()

    def is_full(x: Node) -> bool:
        return same_shape(value(x).shape, value(user).shape)

    def visit(x: Node, depth: int) -> None:
        if x in operations or pointwise.constant(x) is not None:
            return
        can_compute = depth < MAX_OPERATIONS and not pointwise.why_unsupported(x, gemm) and is_full(x)
        if not can_compute or is_stored_anyway(x):
            sources.add(x)
            return
        for source in x.all_input_nodes:
            visit(source, depth + 1)
        operations.append(x)

    visit(node, 0)
    sizes = [value(x).element_size() for x in sources if is_full(x)]
    is_cheaper = sum(sizes) <= value(node).element_size() or len(sizes) == len(node.users) == 1
    return operations if is_cheaper else []


def is_stored_anyway(node: Node) -> bool:
    """Whether a user needs it in memory, whatever Inductor fuses."""
    for user in node.users:
        if user.op == "output" or user.target in TARGETS or _is_ours(user):
            return True
        if is_view(user) and is_stored_anyway(user):
            return True
    return False


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "falchion"
