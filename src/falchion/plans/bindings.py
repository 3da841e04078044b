"""`plan.bind`: parameters that stay with a plan, and the `State` that it allocates for its kernels."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from falchion.arrays import Kind, Layout
from falchion.arrays.foreign import ForeignKind
from falchion.core.dtypes import DType
from falchion.core.errors import ArgumentError, ArgumentTypeError, Error, did_you_mean
from falchion.core.prologue import arriving_type, check_identifier
from falchion.devices.cuda.context import LEGACY_STREAM
from falchion.devices.cuda.memory import get_pool
from falchion.fusion import convert
from falchion.fusion.operations import as_number
from falchion.fusion.shaping import integers
from falchion.ops.prologues import BoundName
from falchion.plans.tensors import element_type, layout_of

_lock = threading.Lock()  # Global, because a plan that held a lock could not be copied.


class State:
    """An array that a plan allocates at its first run and keeps, and that its kernels may write.

    `like` is "A" or "B", for that operand's shape, type and order in memory. Otherwise give `shape` and
    `dtype`; `shape=()` makes a flag or a counter. Every element starts as `fill`.
    """

    writable = True

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        dtype: Any = None,
        *,
        like: str | None = None,
        fill: float = 0,
    ) -> None:
        if like not in (None, "A", "B") or (like is None) == (shape is None) or (not like and dtype is None):
            raise ArgumentError(
                f"fl.State got like={like!r}, shape={shape!r} and dtype={dtype!r}; "
                'expected like="A" or like="B", or else a shape and a dtype'
            )
        self.like, self.shape = like, None if shape is None else integers(shape, "the shape of fl.State")
        self.dtype: DType | None = None if dtype is None else element_type(dtype, "the dtype of fl.State")
        self.fill = as_number(fill)
        if self.fill is None or min(self.shape or (), default=0) < 0:
            raise ArgumentError(
                f"fl.State got shape={shape!r} and fill={fill!r}; expected sizes and a number"
            )

    def layout(self, operands: Mapping[str, Layout]) -> Layout:
        """Dense, and on the operands' GPU if they have one."""
        gpu = next((max(x.gpu, 0) for x in operands.values() if x.gpu is not None), None)
        if self.like is None:
            assert self.dtype and self.shape is not None
            return Layout.dense(self.dtype, self.shape, gpu)
        model = operands[self.like].tensor(0)
        dtype = self.dtype or arriving_type(model)
        return Layout.dense(dtype, model.shape, gpu, slowest_first(model.strides))

    def values(self, name: str, layout: Layout) -> np.ndarray[Any, Any]:
        """The array's initial contents."""
        fill = convert(np.array(self.fill), layout.dtype)
        if not layout.dtype.is_float and fill != self.fill:
            raise ArgumentTypeError(f"{name} has fill={self.fill}; expected a value of {layout.dtype.numpy}")
        return np.full(layout.shape, fill)

    def argument(self, array: Any) -> Any:
        """The array, as `args` takes it."""
        return array


class _NotBound(Error, KeyError):
    __str__ = Exception.__str__


class Bindings(Mapping[str, Any]):
    """`plan.bound`: each value by its name. A `State` is its array, from the first run on."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        self._args: dict[Any, Any] | None = None

    def __getitem__(self, name: str) -> Any:
        if name not in self._given:
            raise _NotBound(f"{name!r} is not bound" + did_you_mean(name, self._given))
        return self._arrays.get(name, self._given[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _update(self, values: Mapping[str, Any], takes_lists: bool) -> None:
        checked: dict[str, Any] = {}
        for name, value in values.items():
            check_identifier(name, "a bound value")
            if takes_lists and isinstance(value, list | tuple) and value:
                checked[name] = [_number_or_array(x, f"{name}[{i}]") for i, x in enumerate(value)]
            else:
                checked[name] = value if isinstance(value, State | None) else _number_or_array(value, name)
        with _lock:
            self._given = {name: x for name, x in (self._given | checked).items() if x is not None}
            self._arrays = {name: x for name, x in self._arrays.items() if name not in checked}
            self._args = None

    def _arguments(self, A: Any, B: Any, stream: int | None) -> dict[Any, Any]:
        """For `args`. Any state that has no array yet is allocated."""
        if (args := self._args) is not None:
            return args
        with _lock:
            for name, state in self._given.items():
                if isinstance(state, State) and name not in self._arrays:
                    self._arrays[name] = state.argument(_allocate(name, state, A, B, stream))
            self._args = {self._key(name): self[name] for name in self._given}
            return self._args

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Drops the states that a refused call allocated: they may be shaped like the wrong operand."""
        known = set(self._arrays)
        try:
            yield
        except Error:
            with _lock:
                self._arrays = {name: x for name, x in self._arrays.items() if name in known}
                self._args = None
            raise

    def _key(self, name: str) -> BoundName:
        given = self._given.get(name)
        return BoundName(name, isinstance(given, State) and given.writable)

    def _copy(self) -> "Bindings":
        """Later calls of `bind` do not affect the copy. The arrays are shared."""
        other = Bindings()
        other._given = {name: list(x) if type(x) is list else x for name, x in self._given.items()}
        other._arrays = dict(self._arrays)
        return other

    def _check_shapes(self, operands: Mapping[str, Layout]) -> None:
        for name, array in self._arrays.items():
            state = self._given[name]
            if state.like and (wanted := state.layout(operands).shape) != (shape := tuple(array.shape)):
                raise ArgumentError(
                    f"{name} was made like {state.like} with shape {shape}, and {state.like} now has shape "
                    f"{wanted}; expected the same, or a new State to be bound"
                )

    def _stand_ins(self, operands: Mapping[str, Layout]) -> dict[Any, Any]:
        """Layouts for `args`, to build a kernel without running it."""
        args = {}
        for name, value in self._given.items():
            if isinstance(value, State):
                args[BoundName(name, True)] = value.layout(operands)
            else:
                value = value[0] if isinstance(value, list) else value
                is_array = as_number(value) is None
                args[BoundName(name)] = layout_of(value, name)[1]._replace(gpu=None) if is_array else value
        return args


def _number_or_array(value: Any, name: str) -> Any:
    if (number := as_number(value)) is not None:
        return number
    layout_of(value, name)  # Refuses anything else.
    return value


def slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _allocate(name: str, state: State, A: Any, B: Any, stream: int | None) -> Any:
    """Allocates the kind of array that a result would be. JAX arrays are immutable, so ours replace them."""
    read = {"A": layout_of(A, "A", stream), "B": layout_of(B, "B", stream)}
    layout = state.layout({operand: x for operand, (_, x) in read.items()})
    kind: Kind = next((kind for kind, x in read.values() if x.gpu is not None), read["A"][0])
    if isinstance(kind, ForeignKind):
        kind, layout = ForeignKind(), Layout.dense(layout.dtype, layout.shape, layout.gpu)
    order = slowest_first(layout.strides)
    values = state.values(name, layout).view(f"u{layout.dtype.size}")
    if stream is None and kind.current_stream and layout.gpu is not None:
        stream = kind.current_stream(layout.gpu)
    stream = stream or LEGACY_STREAM
    pool = None if layout.gpu is None else get_pool(layout.gpu)
    if pool and pool.context.is_capturing(stream):
        raise ArgumentError(
            f"{name} would be filled by every replay; expected a run before the graph's capture"
        )

    with kind.lasting():
        if isinstance(kind, ForeignKind) or kind.allocates_any_order:
            array, address = kind.allocator(layout)(stream)
        else:
            dense = Layout.dense(layout.dtype, [layout.shape[axis] for axis in order], layout.gpu)
            array, address = kind.allocator(dense)(stream)
            array = array.transpose(np.argsort(order).tolist())
    if pool and values.size:
        values = np.ascontiguousarray(values.transpose(order))
        pool.upload(address, values.ctypes.data, values.nbytes, stream)
        pool.context.synchronize(stream)  # The next run may be on another stream.
    elif values.size:
        layout.view(address)[...] = values
    return array
