"""Writes down what a function does to its values, knowing nothing of their shapes or types.

torch.compile traces this module along with the user's function, and so guards whatever that function reads.
Hence the plain Python: no ufunc stands behind an operator, and a step holds only strings and numbers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.builder import CURRENT, MAX_STEPS, too_long
from falchion.fusion.dynamo import constant_to_dynamo, in_compiled_call, in_dynamo
from falchion.fusion.operations import OPERATIONS, check_constant
from falchion.fusion.value import Value, as_operand

# (operation, operands, detail). An operand is a number, or "%n" for the nth value: accum, the arguments,
# and then one for each step.
Step = tuple[str, tuple[Any, ...], tuple[Any, ...]]
# Given the steps so far and one of their values, its shape and the name of its type.
Describe = Callable[[tuple[Step, ...], str], tuple[tuple[int, ...], str]]

SUBSCRIPTS: dict[str, Any] = {
    ":": slice(None),
    "...": ...,
    "None": None,
    "::2": slice(None, None, 2),
    "0::2": slice(0, None, 2),
    "1::2": slice(1, None, 2),
}
_RECORDING = ContextVar("recording", default=False)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = _RECORDING.set(True)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def is_recording() -> bool:
    """For the functions that may have no operand to tell by."""
    # After a graph break, parts of a recording that torch.compile began run as plain Python.
    return in_dynamo() or (CURRENT.get() is None and (_RECORDING.get() or in_compiled_call()))


class Tape:
    def __init__(self, names: Sequence[str], describe: Describe | None) -> None:
        self.describe, self._first = describe, len(names) + 1
        self.steps: list[Step] = []
        self.accum = self._given(0)
        self.args = {name: self._given(position + 1) for position, name in enumerate(names)}

    def _given(self, position: int) -> "Symbol":
        symbol = Symbol("", ())
        symbol.tape, symbol.name = self, f"%{position}"
        return symbol

    def operand(self, x: Any) -> Any:
        """How a step refers to `x`, which is written down first if it has not been."""
        if not isinstance(x, Symbol):
            return check_constant(x) if isinstance(x, (int, float)) else as_operand(x)
        if x.tape is None:
            if len(self.steps) >= MAX_STEPS:
                raise too_long()
            self.steps.append((x.op, tuple([self.operand(operand) for operand in x.operands]), x.detail))
            x.tape, x.name = self, f"%{self._first + len(self.steps) - 1}"
        if x.tape is not self:
            raise ArgumentError("a traced value was kept and used outside the epilogue call that made it")
        return x.name

    def results(self, returned: Any) -> Any:
        """One operand, or a tuple of them."""
        if isinstance(returned, (tuple, list)):
            return tuple([self.operand(x) for x in returned])
        return self.operand(returned)


class Symbol:
    """Has the interface of `Value`. One made from `fl.index` alone has no tape until it meets another."""

    def __init__(self, op: str, operands: Sequence[Any], *detail: Any) -> None:
        self.op, self.operands, self.detail = op, operands, detail
        self.tape: Tape | None = None
        self.name = ""
        for operand in operands:
            if isinstance(operand, Symbol) and operand.tape is not None:
                operand.tape.operand(self)

    def _described(self, attribute: str) -> Any:
        """The steps that follow may depend on the answer, so a step checks that it still holds."""
        if self.tape is None or self.tape.describe is None:
            raise ArgumentError(
                f"the epilogue reads .{attribute} of a value, which is unknown while it is recorded for "
                "arrays that are not yet given; expected a constant, or a scalar in args"
            )
        shape, dtype = self.tape.describe(tuple(self.tape.steps), self.name)
        answer = shape if attribute == "shape" else len(shape) if attribute == "ndim" else dtype
        Symbol("expect", (self,), attribute, answer)
        return answer

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._described("shape"))

    @property
    def ndim(self) -> int:
        return int(self._described("ndim"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self._described("dtype"), "a value").numpy

    def astype(self, dtype: Any) -> "Symbol":
        return Symbol("astype", (self,), type_name(dtype))

    def bitcast(self, dtype: Any) -> "Symbol":
        return Symbol("bitcast", (self,), type_name(dtype))

    def __getitem__(self, key: Any) -> "Symbol":
        items = key if isinstance(key, tuple) else (key,)
        return Symbol("subscript", (self,), *[_subscript_name(item) for item in items])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.positive:
            return self
        if ufunc.__name__ not in OPERATIONS or method != "__call__" or options:
            raise ArgumentTypeError(
                f"the epilogue gives a traced value to NumPy's {ufunc.__name__}; expected operators and "
                "Falchion's own functions, such as fl.exp and fl.where"
            )
        return Symbol(ufunc.__name__, [x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs])

    def __pos__(self) -> "Symbol":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        Value.__getattr__(self, name)  # type: ignore[arg-type]


@constant_to_dynamo
def type_name(dtype: Any) -> str:
    return as_dtype(dtype, "the epilogue's type").name


def _subscript_name(item: Any) -> str:
    for name, known in SUBSCRIPTS.items():
        if isinstance(item, slice) and isinstance(known, slice):
            if (item.start, item.stop, item.step) == (known.start, known.stop, known.step):
                return name
        elif item is known:
            return name
    raise ArgumentError(
        f"the epilogue indexes a value with {item!r}; "
        "expected only :, ... and None, and on the last axis 0::2 or 1::2"
    )


def _operator(op: str, reflected: bool) -> Callable[..., Symbol]:
    def method(self: Symbol, *other: Any) -> Symbol:
        return Symbol(op, (*other, self) if reflected else (self, *other))

    return method


def _define_operators() -> None:
    arithmetic = (
        "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power "
        "and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift"
    )
    others = (
        "neg:negative abs:absolute invert:invert "
        "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal"
    )
    for prefix, pairs in (("", f"{arithmetic} {others}"), ("r", arithmetic), ("i", arithmetic)):
        for name, op in (pair.split(":") for pair in pairs.split()):
            setattr(Symbol, f"__{prefix}{name}__", _operator(op, prefix == "r"))
    for refusal in ("setitem", "array", "bool", "float", "int", "index", "round", "trunc", "iter"):
        setattr(Symbol, f"__{refusal}__", vars(Value)[f"__{refusal}__"])


_define_operators()
