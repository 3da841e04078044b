"""Makes a prologue of a model's own dequantisation, such as `w.to(bf16) * scales`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from falchion.arrays.encoded import Note, swapped
from falchion.fusion.recipe import record
from falchion.torch.backend import pointwise
from falchion.torch.backend.nodes import (
    CAST,
    HALF_FLOATS,
    RESHAPES,
    UNIT_AXES,
    add_call,
    aten,
    base,
    is_inlined,
    is_tensor,
    value,
)
from falchion.torch.backend.regions import Region

_BYTES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_SAME_ORDER = (*RESHAPES, *UNIT_AXES, aten.clone.default)
_MOST_OPERATIONS = 8


@dataclass(frozen=True)
class Part:
    """A stored tensor. Reshaped to `shape` and read by `note`, it broadcasts against the operand."""

    node: Node
    shape: tuple[int, ...]
    note: Note
    dtype: torch.dtype | None = None  # If it is cast first.

    def reshaped(self) -> Node:
        node = add_call(CAST, self.node, self.dtype) if self.dtype else self.node
        return add_call(aten.reshape.default, node, self.shape)


@dataclass(frozen=True)
class Step:
    node: Node
    source: Node  # The input that comes from the values.
    factors: dict[Node, Part]  # The other inputs: scales and zero points.


@dataclass(frozen=True)
class Quantised:
    side: int
    values: Part
    steps: list[Step]  # From the operand back to the values.

    @property
    def arguments(self) -> list[Node]:
        return [x for step in self.steps for x in step.factors]

    def call_parts(self) -> tuple[Node, dict[str, Node], dict[str, Any]]:
        """The call's operand, and its further arguments and keywords."""
        letter = "ab"[self.side]
        reads = {(step.node, x): part for step in self.steps for x, part in step.factors.items()}
        names = {read: f"w{position}" for position, read in enumerate(reads)}
        parts = {names[read]: part for read, part in reads.items()}

        def prologue(result: Any, /, **args: Any) -> Any:
            """Every value is rounded to its type, as in eager."""
            for step in reversed(self.steps):
                values = {x: pointwise.constant(x) for x in step.node.all_input_nodes}
                values |= {x: args[names[step.node, x]] for x in step.factors} | {step.source: result}
                result = pointwise.evaluate(step.node, values).astype(value(step.node).dtype)
            return result

        notes = [(letter, self.values.note), *[(f"args.{name}", x.note) for name, x in parts.items()]]
        keywords = {f"prologue_{letter}": record(prologue, list(parts)), "notes": notes}
        return self.values.reshaped(), {name: x.reshaped() for name, x in parts.items()}, keywords


def quantised_operand(region: Region) -> Quantised | None:
    gemm = region.gemm
    if gemm.geometry or value(gemm.operands[0]).dtype not in HALF_FLOATS:
        return None
    # The region's view is applied to A, and to a batch of B.
    sides = (1, 0) if not region.view else (1,) if value(gemm.node).ndim == 2 else ()
    return next(filter(None, (_traced_back(gemm.operands[side], side, gemm.node) for side in sides)), None)


def _traced_back(node: Any, side: int, gemm: Node) -> Quantised | None:
    """Only if nothing else reads what is computed on the way, so that it need never be stored."""
    if not _is_static(node) or len(set(gemm.all_input_nodes)) < 2:
        return None
    # Each node's elements, in C order, are those of the operand with this shape, or of its transpose.
    shape, is_transposed = _shape(node), False
    steps: list[Step] = []
    while value(node).dtype not in _BYTES:
        inputs = [x for x in node.all_input_nodes if pointwise.constant(x) is None]
        if len(node.users) > 1 or len(steps) == _MOST_OPERATIONS or not all(map(_is_static, inputs)):
            return None
        sources = [x for x in inputs if value(_repeated(x, node)[0]).numel() == math.prod(shape)]
        if len(sources) != 1:
            return None
        if node.target is aten.permute.default:
            order = [axis for axis, size in zip(node.args[1], _shape(node), strict=True) if size > 1]
            if order != sorted(order):
                if tuple(order) != swapped(sorted(order)) or _long_axes(_shape(node))[-2:] != shape[-2:]:
                    return None
                shape, is_transposed = swapped(shape), not is_transposed
        elif node.target not in (*_SAME_ORDER, aten.expand.default):  # `matmul` expands to the same shape.
            if not _is_supported(node, sources[0], gemm):
                return None
            others = {x: _factor(x, node, shape, is_transposed) for x in inputs if x not in sources}
            factors = {x: part for x, part in others.items() if part}
            if len(factors) < len(others):
                return None
            steps.append(Step(node, sources[0], factors))
        node = sources[0]
    values = _stored_values(node, shape, is_transposed)
    return Quantised(side, values, steps) if values else None


def _is_static(node: Node) -> bool:
    return is_tensor(node) and all(map(is_concrete_int, value(node).shape))


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(int, value(node).shape))


def _long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)


def _is_supported(node: Node, source: Node, gemm: Node) -> bool:
    if not value(node).is_floating_point() or value(node).dtype is torch.float64:
        return False
    is_widening = node.target is CAST and value(source).dtype in _BYTES  # An epilogue reads no fp8.
    return is_widening or not pointwise.why_unsupported(node, gemm)


def _stored_values(node: Node, shape: tuple[int, ...], is_transposed: bool) -> Part | None:
    """None if they are computed, since they would still take a kernel."""
    if (pairs := _packed(node)) and shape[-1] % 2 == 0:
        values = Part(pairs, (*shape[:-1], shape[-1] // 2), Note((2,), (-1,), "uint4", is_transposed))
    else:
        values = Part(node, shape, Note(is_transposed=is_transposed))
    return None if is_inlined(base(values.node)) else values


def _packed(node: Any) -> Node | None:
    """q, if the node is `torch.stack([q & 15, q >> 4], -1)` of a uint8 q, in any shape."""
    while node.target in RESHAPES:
        node = node.args[0]
    if node.target is not aten.cat.default or value(node).dtype is not torch.uint8 or len(node.args[0]) != 2:
        return None
    if any(_shape(x) != (*_shape(node)[:-1], 1) for x in node.args[0]):
        return None
    low, high = (x.args[0] if x.target is aten.unsqueeze.default else x for x in node.args[0])
    high = _input_of(high, aten.bitwise_and, 15) or high
    shifted = _input_of(high, aten.__rshift__, 4) or _input_of(high, aten.bitwise_right_shift, 4)
    return shifted if shifted is _input_of(low, aten.bitwise_and, 15) else None


def _input_of(node: Any, operation: Any, number: int) -> Any:
    is_match = getattr(node.target, "overloadpacket", None) is operation and node.args[1:] == (number,)
    return node.args[0] if is_match else None


def _repeated(node: Any, reader: Node) -> tuple[Node, tuple[int, ...]]:
    """What is broadcast to make an input, and to what shape. Looks through `repeat_interleave` and a cast."""
    source = node.args[0] if node.target is CAST else node
    while source.target in _SAME_ORDER:
        source = source.args[0]
    if source.target is aten.expand.default and value(node).numel() == value(reader).numel():
        return source.args[0], _shape(source)
    return node, _shape(reader)


def _factor(node: Node, reader: Node, shape: Sequence[int], is_transposed: bool) -> Part | None:
    """None unless each of its elements serves one block of the operand."""
    source, full = _repeated(node, reader)
    own = (1,) * (len(full) - value(source).ndim) + _shape(source)
    axes = [(size > 1, extent) for size, extent in zip(own, full, strict=True) if extent > 1]
    # From the outermost, the runs of axes along which it varies and those along which it is the same.
    runs = [(varies, math.prod(x for _, x in run)) for varies, run in itertools.groupby(axes, lambda x: x[0])]

    def take(varies: bool, most: int) -> int:
        if not runs or runs[-1][0] != varies:
            return 1
        taken = math.gcd(extent := runs.pop()[1], most)
        runs.extend([(varies, extent // taken)] if extent > taken else [])
        return taken

    counts, blocks = list(shape), dict[int, int]()
    for axis in reversed(range(len(shape))):
        block = take(False, shape[axis])
        counts[axis] = take(True, shape[axis] // block)
        if block * counts[axis] != shape[axis]:
            return None
        blocks |= {axis - len(shape): block} if block > 1 < counts[axis] else {}
    note, dtype = Note(tuple(blocks.values()), tuple(blocks), None, is_transposed), value(node).dtype
    return Part(source, tuple(counts), note, None if dtype == value(source).dtype else dtype)
