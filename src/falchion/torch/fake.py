"""The results of a call on fake tensors, whose sizes may be symbolic.

The real call's checks and tracer run on examples of the sizes, and give the types and the order in memory.
The tracer's shape rules then run on the symbols.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from falchion.arrays import Layout
from falchion.arrays.encoded import Encoded, Note
from falchion.core.convolution import CHANNELS_FIRST, CHANNELS_LAST
from falchion.core.dtypes import as_dtype
from falchion.core.errors import Error
from falchion.core.tensor import VECTOR_BYTES, dense_strides
from falchion.fusion.shaping import ShapeRules
from falchion.ops.arguments import Layouts, read_arguments
from falchion.ops.conv import Conv2dRules
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.gathered import GatheredRows, with_rows
from falchion.ops.operator import Operator
from falchion.ops.request import Request

Shape = tuple[Any, ...]
# Stands for a size that depends on data, and so has no example.
_UNKNOWN_SIZE = 16
_LIKE_TORCH = Layouts(allocates_any_order=True)


class Invocation:
    """`fl.<operation>(*operands, **keywords)`, with recipes for functions and offsets as a third operand.

    `notes` are pairs of a packed or blocked array's name, as "b" or "args.s", and the fields of its `Note`.
    """

    def __init__(self, operation: str, *operands: Any, notes: Sequence[Any] = (), **keywords: Any) -> None:
        self.operation, self.operands, self.keywords = operation, operands, keywords
        self._notes = {name: Note(*fields) for name, fields in notes}

    @property
    def shapes(self) -> list[Any]:
        """Those that the operands read as. An operand may be given as its shape."""
        pairs = zip(DEFINITIONS[self.operation].operands, self.operands, strict=True)
        shapes = {name: getattr(x, "shape", x) for name, x in pairs}
        noted = [self._notes[name].shape_of(x) if name in self._notes else x for name, x in shapes.items()]
        picked = with_rows(noted, self.keywords.get("args") or {})
        return [x.shape_from(x.x) if isinstance(x, GatheredRows) else x for x in picked]

    def by_name(self) -> dict[str, Any]:
        _, names, own, _ = DEFINITIONS[self.operation]
        given = dict(zip(names, self.operands, strict=True)) | self.keywords
        for name, note in self._notes.items():
            if name in names:
                given[name] = Encoded(given[name], note)
            elif (key := name.removeprefix("args.")) in given.get("args", ()):
                given["args"] = given["args"] | {key: Encoded(given["args"][key], note)}
        return given | {"layout": given.get("layout") or "NCHW"} if "layout" in own else given

    def operator(self) -> Operator:
        function, _, _, bind = DEFINITIONS[self.operation]
        return bind({**(function.__kwdefaults__ or {}), **self._examples(None)})[0]

    def request(self, gpu: int | None = None) -> Request:
        """Checks and traces the call on examples of its tensors' sizes."""
        given = self._examples(gpu) | {"device": "cpu" if gpu is None else "cuda"}
        return read_arguments(DEFINITIONS[self.operation].function, (), given, _LIKE_TORCH).request()

    def _examples(self, gpu: int | None) -> dict[str, Any]:
        args = (given := self.by_name()).get("args") or {}
        given |= {name: example_of(given[name], name, gpu) for name in DEFINITIONS[self.operation].operands}
        return given | {"args": {name: example_of(x, f"args[{name!r}]", gpu) for name, x in args.items()}}


def fake_results(invocation: Invocation) -> list[Any]:
    operation, operands, keywords = invocation.operation, invocation.operands, invocation.keywords
    request, args = invocation.request(), keywords.get("args") or {}
    operator, layouts = request.signature.operator, [request.layouts[slot] for slot in request.output_slots]
    accum = tuple(operator.result_shape(*invocation.shapes))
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
    return results


def example_of(x: Any, name: str = "", gpu: int | None = None) -> Any:
    """Takes the place of a tensor or a symbol, without fixing any size."""
    if isinstance(x, Encoded):
        stored = example_of(x.array, name, gpu)
        return x.note.applied_to(stored, name) if isinstance(stored, Layout) else stored
    if isinstance(x, torch.Tensor):
        strides = tuple(stride * x.itemsize for stride in example_of(x.stride()))
        misalignment = example_of(x.storage_offset()) * x.itemsize % VECTOR_BYTES
        return Layout(as_dtype(x.dtype, name), example_of(x.shape), strides, gpu, misalignment)
    if isinstance(x, tuple | list) and not isinstance(x, Layout):
        return tuple(map(example_of, x))
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x.node.pytype(_UNKNOWN_SIZE if x.node.hint is None else x.node.hint)
    return x


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For every size that the graph may be given. It adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in pairs)


def _agree(shape: Shape, example: Shape) -> bool:
    unknown = [isinstance(size, torch.SymInt) and size.node.hint is None for size in shape]
    pairs = zip(unknown, example_of(shape), example, strict=False)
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
