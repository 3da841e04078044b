"""The results of a call on fake tensors, whose sizes may be symbolic.

The real call's checks and tracer run on examples of the sizes, and give the types and the order in memory.
The tracer's shape rules then run on the symbols.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from falchion.arrays import Layout
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST
from falchion.core.dtypes import as_dtype
from falchion.core.errors import Error
from falchion.core.tensor import dense_strides
from falchion.fusion.shaping import ShapeRules
from falchion.ops.arguments import Layouts, read_arguments
from falchion.ops.conv import Conv2dRules
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.operator import Operator
from falchion.ops.request import Request

Shape = tuple[Any, ...]
# Stands for a size that depends on data, and so has no example.
_UNKNOWN_SIZE = 16
_LIKE_TORCH = Layouts(allocates_any_order=True)


def _by_name(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    _, names, own, _ = DEFINITIONS[operation]
    given = {name: _example(x, name) for name, x in zip(names, operands, strict=True)} | dict(keywords)
    return given | {"layout": given.get("layout") or "NCHW"} if "layout" in own else given


def operator_for(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Operator:
    function, _, _, bind = DEFINITIONS[operation]
    return bind({**(function.__kwdefaults__ or {}), **_by_name(operation, operands, keywords)})[0]


def request_for(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Request:
    """Checks and traces a call on examples of its tensors' sizes."""
    args = {name: _example(x, f"args[{name!r}]") for name, x in (keywords.get("args") or {}).items()}
    given = _by_name(operation, operands, keywords) | {"args": args, "device": "cpu"}
    return read_arguments(DEFINITIONS[operation].function, (), given, _LIKE_TORCH).request()


def fake_results(operation: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    request, args = request_for(operation, operands, keywords), keywords.get("args") or {}
    operator, layouts = request.signature.operator, [request.layouts[slot] for slot in request.output_slots]
    accum = tuple(operator.result_shape(*[getattr(x, "shape", x) for x in operands]))
    for x in operands[:2] if isinstance(operator, Conv2dRules) and operator.layout == "NCHW" else ():
        guard_or_false(x.shape[2] * x.shape[3] == 1)  # One pixel has no say in the result's order in memory.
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


def _example(x: Any, name: str = "") -> Any:
    """Takes the place of a tensor or a symbol, without fixing any size."""
    if isinstance(x, torch.Tensor):
        strides = tuple(stride * x.itemsize for stride in _example(x.stride()))
        return Layout(as_dtype(x.dtype, name), _example(x.shape), strides)
    if isinstance(x, tuple | list) and not isinstance(x, Layout):
        return tuple(map(_example, x))
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x.node.pytype(_UNKNOWN_SIZE if x.node.hint is None else x.node.hint)
    return x


def _agree(shape: Shape, example: Shape) -> bool:
    unknown = [isinstance(size, torch.SymInt) and size.node.hint is None for size in shape]
    pairs = zip(unknown, _example(shape), example, strict=False)
    return len(shape) == len(example) and all(free or one == other for free, one, other in pairs)


def _result_shapes(recipe: Any, accum: Shape, args: Mapping[str, Shape]) -> list[Shape] | None:
    """Right for whatever is made from accum. The tracer broadcasts other values to it first."""
    if recipe is None:
        return [accum]
    with contextlib.suppress(Error):
        rules = ShapeRules(holds=guard_or_false)
        shapes = recipe.replay([accum, *[args[name] for name in recipe.names]], rules.after)
        return [x if isinstance(x, tuple) else () for x in ([shapes] if recipe.single else shapes)]
    return None
