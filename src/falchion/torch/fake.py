"""The results of a call on fake tensors, whose sizes may be symbolic.

The real call's checks and tracer run on examples of the sizes, and give the types and the order in memory.
The tracer's shape rules then run on the symbols.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from falchion import ops
from falchion.arrays import READERS
from falchion.arrays.pytorch import TorchKind
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST
from falchion.core.errors import Error
from falchion.core.tensor import dense_strides
from falchion.fusion.shaping import ShapeRules
from falchion.ops.arguments import read_arguments
from falchion.ops.request import Request

Shape = tuple[Any, ...]
# Stands for a size that depends on data, and so has no example.
_UNKNOWN_SIZE = 16


class Example(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Operand:
    """`read_arguments` would take an Example apart, as it does any tuple."""

    kind = TorchKind()

    def __init__(self, example: Example) -> None:
        self.form = (self.kind, *example, torch.device("cpu"), 0, True)


READERS[_Operand] = lambda operand, stream: (0, operand.form, None)


def request_for(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Request:
    """Checks and traces a call that has Examples for tensors."""

    def readable(x: Any) -> Any:
        return _Operand(x) if isinstance(x, Example) else x

    arrays = tuple(map(readable, operands))
    args = {name: readable(x) for name, x in (keywords.get("args") or {}).items()}
    given = {**keywords, "args": args, "device": "cpu"}
    if operation == "grouped_matmul":
        arrays, given["offsets"] = arrays[:2], arrays[2]
    elif operation != "matmul":
        given["layout"] = given.get("layout") or "NCHW"
    return read_arguments(getattr(ops, operation), arrays, given).request()


def fake_results(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    args = keywords.get("args") or {}
    examples = {**keywords, "args": {name: _example(x) for name, x in args.items()}}
    request = request_for(operation, _example(operands), examples)
    layouts = [request.layouts[slot] for slot in request.output_slots]
    accum = _accum_shape(operation, operands, request.signature.operator)
    given = {name: tuple(getattr(x, "shape", ())) for name, x in args.items()}
    if operation == "grouped_matmul" and len(accum) == 2:  # The epilogue sees one group's matrix.
        given = {name: shape[1:] if len(shape) == 3 else shape for name, shape in given.items()}
    shapes = _result_shapes(keywords.get("epilogue"), accum, given)
    home = next((x for x in operands if isinstance(x, torch.Tensor) and x.is_cuda), operands[0])
    results = []
    for position, layout in enumerate(layouts):
        shape = shapes[position] if shapes else None
        if shape is None or not _agree(shape, layout.shape):
            # Only the tracer can tell, so its answer is made to hold by fixing the sizes.
            for size in accum:
                int(size)
            shape = layout.shape
        strides = dense_strides(shape)
        if layout.strides != tuple(layout.dtype.size * stride for stride in dense_strides(layout.shape)):
            channels_last = dense_strides([shape[axis] for axis in CHANNELS_LAST])
            strides = tuple(channels_last[axis] for axis in CHANNELS_FIRST)
        results.append(home.new_empty_strided(shape, strides, dtype=getattr(torch, layout.dtype.numpy.name)))
    return results[0] if request.single else tuple(results)


def _example(x: Any) -> Any:
    """Takes the place of a tensor or a symbol, without fixing any size."""
    if isinstance(x, torch.Tensor):
        return Example(x.dtype, _example(x.shape), _example(x.stride()))
    if isinstance(x, tuple | list):
        return tuple(map(_example, x))
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x.node.pytype(_UNKNOWN_SIZE if x.node.hint is None else x.node.hint)
    return x


def _agree(shape: Shape, example: Shape) -> bool:
    unknown = [isinstance(size, torch.SymInt) and size.node.hint is None for size in shape]
    pairs = zip(unknown, _example(shape), example, strict=False)
    return len(shape) == len(example) and all(free or one == other for free, one, other in pairs)


def _accum_shape(operation: str, operands: Sequence[Any], rules: Any) -> Shape:
    a, b = operands[0].shape, operands[1].shape
    if operation == "matmul":
        return *torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())
    if operation == "grouped_matmul":
        return *(operands[2].shape if len(b) == 2 else ()), a[0], b[-1]
    if rules.layout == "NCHW":
        a, b = ([shape[axis] for axis in CHANNELS_LAST] for shape in (a, b))
    for shape in (a, b):  # An operand with one pixel has no say in the result's order in memory.
        guard_or_false(shape[1] * shape[2] == 1)
    if operation != "conv2d":
        return tuple(operands[2])
    geometry, extents = rules.keywords, []
    for axis in range(2):
        span = a[1 + axis] - 1
        if geometry["padding"] != "same":
            span += sum(geometry["padding"][axis]) - (b[1 + axis] - 1) * geometry["dilation"][axis]
        extents.append(span // geometry["stride"][axis] + 1)
    return tuple(rules.ordered((a[0], *extents, b[0])))


def _result_shapes(recipe: Any, accum: Shape, args: Mapping[str, Shape]) -> list[Shape] | None:
    """Right for whatever is made from accum. The tracer broadcasts other values to it first."""
    if recipe is None:
        return [accum]
    with contextlib.suppress(Error):
        rules = ShapeRules(holds=guard_or_false)
        shapes = recipe.replay([accum, *[args[name] for name in recipe.names]], rules.after)
        return [x if isinstance(x, tuple) else () for x in ([shapes] if recipe.single else shapes)]
    return None
