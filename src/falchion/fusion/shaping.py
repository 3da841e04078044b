"""The shape of each step's result. The tracer runs these rules on ints, and fake tensors on SymInts."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.operations import REDUCERS
from falchion.fusion.parameters import EPILOGUE, Role
from falchion.fusion.views import Shape, collapsed

SUBSCRIPTS: dict[str, Any] = {
    ":": slice(None),
    "...": ...,
    "None": None,
    "::2": slice(None, None, 2),
    "0::2": slice(0, None, 2),
    "1::2": slice(1, None, 2),
}
_REARRANGING = ("reshape", "permute", "subscript", "split", "stack", "concatenate")


def integers(given: Any, what: str) -> Shape:
    try:  # Dynamo traces this, and in PyTorch 2.8 it cannot trace `tuple | list`.
        return tuple(map(operator.index, given if isinstance(given, (tuple, list)) else [given]))
    except TypeError:
        raise ArgumentTypeError(f"{what} is {given!r}; expected an integer or a tuple of them") from None


def axes_of(given: Any, shape: Shape, what: str) -> Shape:
    """Distinct axes, counted from the front."""
    axes, rank = integers(given, what), len(shape)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ArgumentError(f"{what} is {given!r}; expected distinct axes of the shape {shape}")
    return tuple(axis % rank for axis in axes)


def axis_of(given: Any, shape: Shape, what: str) -> int:
    if given is None or isinstance(given, tuple | list):
        raise ArgumentError(f"{what} is {given!r}; expected one axis of the shape {shape}")
    return axes_of(given, shape, what)[0]


def _surely(condition: Any) -> bool:
    """False for a symbolic one, which adds no guard: such sizes have been checked on examples."""
    return condition is True


class ShapeRules(NamedTuple):
    role: Role = EPILOGUE
    args: Mapping[str, Any] = {}  # For messages.
    holds: Callable[[Any], bool] = bool  # Decides a comparison of sizes that a shape depends on.

    def after(self, op: str, operands: Sequence[Any], detail: Sequence[Any]) -> Shape:
        """For any step. An operand is a shape or a number."""
        shape = self.broadcast(op, [x for x in operands[op == "take" :] if isinstance(x, tuple)])
        if op in REDUCERS:
            return self.reduce(op, shape, *detail)[0]
        return getattr(self, op)(shape, *detail)[0] if op in _REARRANGING else shape

    def mismatch(self, message: str) -> ArgumentError:
        listed = [f"{name} has shape {x.shape}" for name, x in self.args.items() if hasattr(x, "shape")]
        return ArgumentError(f"{message} ({', '.join(listed)})" if listed else message)

    def broadcast(self, op: str, shapes: Sequence[Shape]) -> Shape:
        result: Shape = ()
        for shape in shapes:
            longer, shorter = (result, shape) if len(result) >= len(shape) else (shape, result)
            extents = list(longer)
            for axis, other in enumerate(shorter, -len(shorter)):
                if self.holds(extents[axis] == 1):
                    extents[axis] = other
                elif _surely(extents[axis] != other) and other != 1:
                    listed = " and ".join(str(shape) for shape in shapes if shape)
                    raise self.mismatch(
                        f"{self.role.name} gives {op} the shapes {listed}, which do not broadcast"
                    )
            result = tuple(extents)
        return result

    def reshape(self, shape: Shape, new_shape: Any) -> tuple[Shape, None]:
        given, elements = integers(new_shape, "the new shape"), math.prod(shape)
        new = given
        if given.count(-1) == 1 and 0 not in given:
            new = tuple(elements // -math.prod(given) if extent == -1 else extent for extent in given)
        if _surely(math.prod(new) != elements) or any(_surely(extent < 0) for extent in new):
            raise ArgumentError(f"{self.role.name} cannot reshape {shape} to {new_shape!r}")
        return new, None

    def permute(self, shape: Shape, indices: Any) -> tuple[Shape, Shape]:
        """The new shape, and the order of the axes."""
        order = axes_of(indices, shape, "the order of fl.permute")
        if len(order) != len(shape):
            raise ArgumentError(f"the order of fl.permute is {indices!r}; expected every axis of {shape}")
        return tuple(shape[axis] for axis in order), order

    def subscript(self, shape: Shape, *names: str) -> tuple[Shape, int | None]:
        """The new shape, and 0 or 1 if it has the even or the odd columns."""
        items = [SUBSCRIPTS[name] for name in names]
        unnamed = len(shape) - sum(isinstance(item, slice) for item in items)
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * unnamed
        slices = [item for item in items if item is not None]
        if unnamed < 0 or ... in items or any(item.step for item in slices[:-1]):
            raise ArgumentError(
                f"{self.role.name} indexes a value of shape {shape} with [{', '.join(names)}]; "
                "expected only :, ... and None, and on the last axis 0::2 or 1::2"
            )
        parity = (slices[-1].start or 0) if slices and slices[-1].step else None
        if parity is not None and _surely(shape[-1] % 2 != 0):
            raise ArgumentError(
                f"{self.role.name} pairs the columns of shape {shape}; expected an even number"
            )
        extents = iter(shape)
        return tuple([1 if item is None else next(extents) // (item.step or 1) for item in items]), parity

    def split(self, shape: Shape, axis: Any, part: int) -> tuple[Shape, int]:
        """These three give the new shape, and the axis counted from the front."""
        at = axis_of(axis, shape, "the axis of fl.split")
        if _surely(shape[at] % 2 != 0) or part not in (0, 1):
            raise ArgumentError(
                f"fl.split cannot halve axis {axis!r} of shape {shape}; expected an even extent"
            )
        return (*shape[:at], shape[at] // 2, *shape[at + 1 :]), at

    def stack(self, shape: Shape, axis: Any) -> tuple[Shape, int]:
        at = axis_of(axis, (*shape, 2), "the axis of fl.stack")
        return (*shape[:at], 2, *shape[at:]), at

    def concatenate(self, shape: Shape, axis: Any) -> tuple[Shape, int]:
        at = axis_of(axis, shape, "the axis of fl.concatenate")
        return (*shape[:at], 2 * shape[at], *shape[at + 1 :]), at

    def reduce(self, reduction: str, shape: Shape, axis: Any, keepdims: bool) -> tuple[Shape, Shape]:
        """The new shape, and the reduced axes."""
        what = f"the axis of fl.{reduction}"
        axis = axis_of(axis, shape, what) if REDUCERS[reduction].gives_index else axis
        axes = tuple(range(len(shape))) if axis is None else axes_of(axis, shape, what)
        if not axes and axis is not None:
            raise ArgumentError(f"{what} is {axis!r}; expected at least one axis, or None for all")
        needs_element = REDUCERS[reduction].combine.identity is None or REDUCERS[reduction].is_shifted
        if needs_element and any(_surely(shape[at] == 0) for at in axes):
            raise ArgumentError(
                f"fl.{reduction} is taken over an empty axis of shape {shape}, which has none"
            )
        kept = tuple(extent for at, extent in enumerate(shape) if at not in axes)
        return collapsed(shape, axes) if keepdims else kept, axes
