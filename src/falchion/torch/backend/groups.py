"""Chooses the operations that each product's epilogue takes over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from falchion.torch.backend import pointwise
from falchion.torch.backend.nodes import RESHAPES, example, is_view, memory_format, readers, same_shape, value
from falchion.torch.backend.products import TARGETS, Product, as_product

# Well inside an epilogue's own limits: each array takes registers or shared memory from the product.
MAX_OPERATIONS = 64
MAX_ARGUMENTS = 12
MAX_OUTPUTS = 4
# With fewer rows in each matrix of a batch, most of a tile would be idle.
MIN_BATCHED_ROWS = 64


@dataclass
class Group:
    """The product's node and what follows it are *members*. All of them have `shape` or the product's."""

    product: Product
    members: list[Node]
    # What the epilogue computes, in order: the members, and operations on their other inputs.
    computed: list[Node]

    @property
    def view(self) -> Node | None:
        """The member that splits the product's first axis, as `linear` does on a batch of sequences."""
        shape = value(self.product.node).shape
        return next((x for x in self.members if not same_shape(value(x).shape, shape)), None)

    @property
    def shape(self) -> Sequence[int]:
        return tuple(value(self.view or self.product.node).shape)

    @property
    def arguments(self) -> list[tuple[Node, Node]]:
        """Each array that the epilogue reads, with the operation that reads it."""
        operations = [node for node in self.computed[1:] if node.target not in RESHAPES]
        inputs = [(x, node) for node in operations for x in node.all_input_nodes]
        return [(x, node) for x, node in inputs if x not in self.computed and pointwise.constant(x) is None]

    @property
    def outputs(self) -> list[Node]:
        """The members that must be stored. A view is stored as what it views."""
        needed = [x for x in self.members if not set(readers(x)) <= set(self.members)]
        return list(dict.fromkeys(map(base, needed)))


def base(member: Node) -> Node:
    return base(member.all_input_nodes[0]) if member.target in RESHAPES else member


def group_of(product: Product) -> Group:
    """Of the ever longer groups, the last that adds least to what Inductor would have stored."""

    def stored_bytes(group: Group) -> int:
        return sum(value(x).element_size() for x in group.outputs if not is_stored_anyway(x))

    def fits(group: Group) -> bool:
        return len(group.outputs) <= MAX_OUTPUTS and len({x for x, _ in group.arguments}) <= MAX_ARGUMENTS

    groups = [group for group in map(_without_repeats, _growing(product)) if fits(group)]
    best = min(reversed(groups), key=stored_bytes)
    for member in reversed(best.members[1:]):
        if member.target in RESHAPES and member.users.keys().isdisjoint(best.members):
            best.members.remove(member)
            best.computed.remove(member)
    return best


def _growing(product: Product) -> Iterator[Group]:
    node, group = product.node, Group(product, [product.node], [product.node])
    yield group
    # The epilogue cannot wait for what needs its own results, and leaves a later product's to that one.
    unavailable, unseen = set[Node](), set(node.users)
    while unseen and not (node := node.next).is_impure():
        if as_product(node) or not unavailable.isdisjoint(node.all_input_nodes):
            unavailable.add(node)
        elif node in unseen:
            if longer := _joined(group, node):
                yield (group := longer)
                unseen.update(node.users)
            else:
                unavailable.add(node)
        unseen.discard(node)


def _joined(group: Group, node: Node) -> Group | None:
    product = group.product.node
    if node.target in RESHAPES:
        earlier = []
        if not _can_view(group, value(node).shape):
            return None
    else:
        if not pointwise.is_supported(node, product):
            return None
        inputs = node.all_input_nodes
        if not all(same_shape(value(x).shape, value(node).shape) for x in inputs if x in group.members):
            return None
        earlier = [y for x in inputs if x not in group.computed for y in _worth_computing(x, node, product)]
    # Its strides are restored by a memory format, and a view of it is only free in C order.
    if memory_format(node) not in (torch.contiguous_format, group.product.geometry and torch.channels_last):
        return None
    computed = list(dict.fromkeys([*group.computed, *earlier, node]))
    longer = Group(group.product, [*group.members, node], computed)
    return None if len(computed) > MAX_OPERATIONS or _makes_small_batches(longer) else longer


def _without_repeats(group: Group) -> Group:
    """Reads what another kernel computes anyway: two kernels' results for one value may differ.

    Only casts and masks, which are exact, are computed in both.
    """
    kept, private = set(group.members), set(group.members)
    for node in reversed(group.computed):
        if private.issuperset(readers(node)):
            private.add(node)
        is_exact = node.target is pointwise.CAST or value(node).dtype == torch.bool
        if (node in private or is_exact) and not kept.isdisjoint(node.users):
            kept.add(node)
    return Group(group.product, group.members, [node for node in group.computed if node in kept])


def _can_view(group: Group, shape: Sequence[int]) -> bool:
    own = value(group.product.node).shape
    if group.product.geometry or len(shape) < len(own) or not same_shape(shape[1 - len(own) :], own[1:]):
        return False
    return group.view is None or same_shape(shape, own) or same_shape(shape, group.shape)


def _makes_small_batches(group: Group) -> bool:
    """An argument that varies along only some of the split axes keeps them from being joined again."""
    if group.view is None or value(group.product.node).ndim > 2:
        return False
    rows = [example(extent) for extent in group.shape[:-1]]
    for argument, reader in group.arguments:
        own = [example(extent) for extent in value(argument).shape[:-1]]
        if value(reader).ndim > 2 and set(own) - {1} and [1] * (len(rows) - len(own)) + own != rows:
            return bool(rows[-1] < MIN_BATCHED_ROWS)
    return False


def _worth_computing(node: Node, user: Node, product: Node) -> list[Node]:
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
        can_compute = depth < MAX_OPERATIONS and pointwise.is_supported(x, product) and is_full(x)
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
        is_ours = getattr(user.target, "namespace", None) == "falchion"
        if user.op == "output" or user.target in TARGETS or is_ours:
            return True
        if is_view(user) and is_stored_anyway(user):
            return True
    return False
