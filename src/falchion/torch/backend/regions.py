"""Chooses the operations that each GEMM's epilogue takes over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch.fx import Node

from falchion.torch.backend import columns, pointwise
from falchion.torch.backend.gemms import TARGETS, GemmNode, as_gemm
from falchion.torch.backend.nodes import (
    CAST,
    RESHAPES,
    base,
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
    nodes: list[Node]  # The GEMM's, and those that depend on it.
    # What the epilogue computes, in order: `nodes`, and operations that make their other inputs.
    computed: list[Node]
    sums: list[Node] = field(default_factory=list)  # Over all the rows, of what is computed.
    stop: tuple[Node, str] | None = None  # The first operation that was not fused, and why.

    def has_own_rows(self, node: Node) -> bool:
        """Whether all its axes but the last are the GEMM's."""
        return same_shape(value(node).shape[:-1], value(self.gemm.node).shape[:-1])

    def _splits_rows(self, reshape: Node) -> bool:
        source, shape = reshape.all_input_nodes[0], value(reshape).shape
        kept = value(source).shape[1:]
        return (
            self.has_own_rows(source) and len(shape) > len(kept) + 1 and same_shape(shape[-len(kept) :], kept)
        )

    @cached_property
    def view(self) -> Node | None:
        """The node that splits the GEMM's first axis, as `linear` does on a batch of sequences."""
        return next((x for x in self.computed if x.target in RESHAPES and self._splits_rows(x)), None)

    @property
    def rows(self) -> Sequence[int]:
        """The axes before the columns, as the epilogue sees them."""
        return tuple(value(self.view or self.gemm.node).shape[:-1])

    def keeps_columns(self, reshape: Node) -> bool:
        """Whether it only splits or merges rows, and in the region's one way. The epilogue then skips it."""
        if self.gemm.geometry or self.gemm.offsets:
            return False
        if not self.view and self._splits_rows(reshape):
            return True
        sides = reshape, reshape.all_input_nodes[0]
        return all(self.has_own_rows(x) or same_shape(value(x).shape[:-1], self.rows) for x in sides)

    @property
    def rearranges(self) -> bool:
        reshapes = [x for x in self.nodes if x.target in RESHAPES]
        return any(x.target in columns.TARGETS for x in self.nodes) or not all(
            map(self.keeps_columns, reshapes)
        )

    @property
    def arguments(self) -> list[tuple[Node, Node]]:
        """Each array that the epilogue reads, with the operation that reads it."""
        operations = [node for node in self.computed[1:] if not is_view(node)]
        inputs = [(x, node) for node in operations for x in node.all_input_nodes]
        return [(x, node) for x, node in inputs if x not in self.computed and pointwise.constant(x) is None]

    @property
    def outputs(self) -> list[Node]:
        """The nodes that must be stored. A view is stored as what it views."""
        needed = [x for x in self.nodes if not set(readers(x)) <= set(self.nodes)]
        return list(dict.fromkeys(map(base, needed)))


def region_of(gemm: GemmNode, batch_invariant: bool, rearranging: bool = False) -> Region:
    """The region that stores the fewest bytes beyond what Inductor would. Of equals, the longest.

    What is fused decides what is rounded, so with `batch_invariant` the number of rows has no say.
    With `rearranging` it may take the operations of `columns`.
    """

    def stored_bytes(region: Region) -> int:
        return sum(bytes_of(x) for x in region.outputs if not is_stored_anyway(x))

    refusals: dict[Node, str] = {}
    regions = []
    for region in map(_without_repeats, _growing(gemm, refusals, rearranging)):
        misfit = why_unfit(region, batch_invariant)
        regions += [] if misfit else [region]
        refusals[region.nodes[-1]] = misfit or "would make the GEMM store more bytes"
    best = min(reversed(regions), key=stored_bytes)
    kept = set(best.nodes)
    for node in reversed(best.nodes):
        if is_view(node) and kept.isdisjoint(node.users):
            kept.remove(node)
    computed = [x for x in best.computed if x in kept or not is_view(x)]
    best = Region(gemm, [x for x in best.nodes if x in kept], computed)
    best.stop = _stop(best.nodes[-1], best, refusals)
    return best


def bytes_of(node: Node) -> int:
    return int(example(value(node).numel()) * value(node).itemsize)


def why_unfit(region: Region, batch_invariant: bool = False) -> str | None:
    if not batch_invariant and _makes_small_batches(region):
        return "would split the GEMM into a batch of short ones"
    if len(region.outputs) > MAX_OUTPUTS or len({x for x, _ in region.arguments}) > MAX_ARGUMENTS:
        return f"would pass the limit of {MAX_ARGUMENTS} arrays read or {MAX_OUTPUTS} written"
    if region.rearranges and any(len(readers(x)) < len(x.users) for x in region.nodes):
        return "rearranges a result whose sizes are read"
    if not all(memory_format(x) for x in region.outputs if region.has_own_rows(x)):
        return "has another order in memory"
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
        if _reads_memory(user):
            return user, _IN_MEMORY
        if user.target in RESHAPES:
            found = _stop(user, region, refusals)
            if not found:
                continue
            if found[1] == _IN_MEMORY or region.keeps_columns(user):
                return found
        return user, refusals.get(user, "is or follows a random operation, a mutation or an assertion")
    return None


def _growing(gemm: GemmNode, refusals: dict[Node, str], rearranging: bool) -> Iterator[Region]:
    node, region = gemm.node, Region(gemm, [gemm.node], [gemm.node])
    yield region
    # A node cannot join if it depends on an unfused user of this region, or on a later GEMM.
    unavailable, unseen = set[Node](), set(node.users)
    while unseen and not (node := node.next).is_impure():
        if as_gemm(node) or not unavailable.isdisjoint(node.all_input_nodes):
            unavailable.add(node)
            refusals[node] = "also reads a value that is computed later"
        elif node in unseen:
            if isinstance(longer := _joined(region, node, rearranging), Region):
                yield (region := longer)
                unseen.update(node.users)
            else:
                unavailable.add(node)
                refusals[node] = longer
        unseen.discard(node)


def _joined(region: Region, node: Node, rearranging: bool) -> Region | str:
    """The region with one more node, or the reason that it cannot join."""
    gemm, inputs, earlier = region.gemm.node, node.all_input_nodes, []
    if node.target in RESHAPES:
        if not (region.keeps_columns(node) or (rearranging and _regroups_columns(region, node))):
            return "regroups the result's columns"
    elif rearranging and node.target in columns.TARGETS:
        if not (columns.is_supported(node, gemm) and set(inputs) <= set(region.nodes)):
            return "rearranges the result" if is_view(node) else "is not pointwise"
    else:
        if reason := pointwise.why_unsupported(node, gemm):
            return reason
        shape, shapes = value(node).shape, [value(x).shape for x in inputs if x in region.nodes]
        reduced = [x for x in shapes if rearranging and same_shape(x, (*shape[:-1], 1))]
        if not 0 < sum(same_shape(x, shape) for x in shapes) >= len(shapes) - len(reduced):
            return "broadcasts the result"
        earlier = [y for x in inputs if x not in region.computed for y in _worth_computing(x, node, gemm)]
    # Eager's strides are restored by a memory format or a permutation, and a reshape is free only in C order.
    if not (rearranging and (node.target in columns.TARGETS or region.rearranges)):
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


def _regroups_columns(region: Region, reshape: Node) -> bool:
    shape, rows = value(reshape).shape, region.rows
    has_rows = region.has_own_rows(reshape) or (
        len(shape) > len(rows) and same_shape(shape[: len(rows)], rows)
    )
    return has_rows and not region.gemm.offsets and columns.fixed((*rows, *shape[len(rows) :])) is not None


def _makes_small_batches(region: Region) -> bool:
    """An argument that is broadcast along only some of the split axes forces a batched GEMM."""
    if region.view is None or value(region.gemm.node).ndim > 2:
        return False
    rows = [example(extent) for extent in region.rows]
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
    return any(
        _reads_memory(x) or x.op == "output" or (is_view(x) and is_stored_anyway(x)) for x in node.users
    )


def _reads_memory(node: Node) -> bool:
    is_ours = getattr(node.target, "namespace", None) == "falchion"
    return is_ours or node.target in TARGETS or "scaled_dot_product" in str(node.target)
