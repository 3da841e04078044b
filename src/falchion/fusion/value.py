"""The proxy that a user's function computes with, and the tape that records its steps.

torch.compile traces this module along with that function, and so guards whatever the function reads.
Hence the plain Python: no ufunc stands behind an operator, and a step holds only strings and numbers.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.builder import MAX_STEPS, too_long
from falchion.fusion.dynamo import constant_to_dynamo, in_compiled_call, in_dynamo
from falchion.fusion.operations import OPERATIONS, as_number, check_constant
from falchion.fusion.parameters import EPILOGUE, Role, call_by_name
from falchion.fusion.shaping import SUBSCRIPTS

# (operation, operands, detail). An operand is a number, or "%n" for the nth value: accum, the arguments,
# and then one for each step.
Step = tuple[str, tuple[Any, ...], tuple[Any, ...]]
# Given the steps so far and one of their values, its shape and the name of its type.
Describe = Callable[[Sequence[Step], str], tuple[tuple[int, ...], str]]

# The tape of the function that this thread is running.
_CURRENT: ContextVar["Tape | None"] = ContextVar("tape", default=None)


class Tape:
    """Records one run of a function. `tracer.TypedTape` also types each step as it is made."""

    def __init__(self, names: Sequence[str], role: Role = EPILOGUE, describe: Describe | None = None) -> None:
        self.names, self.role, self.describe = names, role, describe
        self.steps: list[Step] = []
        self.is_open = True

    def run(self, fn: Any) -> Any:
        """Calls `fn`, and gives what it returns as an operand or a tuple of them."""
        if not callable(fn):
            raise ArgumentTypeError(
                f"{self.role.name} is a {type(fn).__name__}; expected a function, such as fl.relu"
            )
        if in_dynamo():  # It cannot trace a ContextVar.
            return self._run(fn)
        token = _CURRENT.set(self)
        try:
            return self._run(fn)
        finally:
            _CURRENT.reset(token)
            self.is_open = False

    def _run(self, fn: Any) -> Any:
        given = [Value("", ()) for _ in range(len(self.names) + 1)]
        for position, value in enumerate(given):
            value.tape, value.name = self, f"%{position}"
        args = {name: given[position + 1] for position, name in enumerate(self.names)}
        returned = call_by_name(fn, given[0], args, self.role)
        is_single = not isinstance(returned, (tuple, list))
        if returned is None or (not is_single and len(returned) == 0):
            raise ArgumentTypeError(
                f"{self.role.name} returned {returned!r}; expected a value or a tuple of them"
            )
        return self.operand(returned) if is_single else tuple([self.operand(x) for x in returned])

    def operand(self, x: Any) -> Any:
        """How a step refers to `x`, which is recorded first if it has not been."""
        if not isinstance(x, Value):
            return check_constant(x) if isinstance(x, (int, float)) else self._number(x)
        if x.tape is None:
            op, operands, detail = x.step
            x.name = self.append((op, tuple([self.operand(operand) for operand in operands]), detail))
            x.tape = self
        if x.tape is not self or not self.is_open:
            raise ArgumentError("a traced value was kept and used outside the call that made it")
        if not x.name:
            raise ArgumentError(
                f"{self.role.name} uses a value after out= changed another view of it; "
                "expected an assignment, as in x = fl.maximum(x, 0)"
            )
        return x.name

    def append(self, step: Step) -> str:
        if len(self.steps) >= MAX_STEPS:
            raise too_long(self.role)
        self.steps.append(step)
        return f"%{len(self.names) + len(self.steps)}"

    def _number(self, x: Any) -> Any:
        number = as_number(x[()] if type(x) is np.ndarray and not x.ndim else x)
        if number is not None:
            return number
        if hasattr(x, "shape") or hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__"):
            raise ArgumentTypeError(
                f"{self.role.name} uses an array ({type(x).__name__}) that it captured; make it a parameter "
                'and pass it in args, as in lambda x, bias: x + bias with args={"bias": bias}'
            )
        raise ArgumentTypeError(
            f"{self.role.name} has a {type(x).__name__} where a value or a number belongs"
        )


class _MissingAttribute(ArgumentTypeError, AttributeError):
    """An AttributeError too, for the sake of `hasattr`."""


class Value:
    """Stands for a whole array. `x += 1` rebinds `x`: only a ufunc's `out=` changes a value."""

    def __init__(self, op: str, operands: Sequence[Any], *detail: Any) -> None:
        """Records a step on its operands' tape. Under torch.compile, `fl.index` has none until it is used."""
        self.step = op, operands, detail
        self.tape: Tape | None = None
        self.name = ""
        self.aliases: list[Value] = []  # The values that would share its memory in NumPy.
        for operand in operands:
            if isinstance(operand, Value) and operand.tape is not None:
                operand.tape.operand(self)
                break

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._read("shape"))

    @property
    def ndim(self) -> int:
        return int(self._read("ndim"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self._read("dtype"), "a value").numpy

    def _read(self, attribute: str) -> Any:
        """The steps that follow may depend on the answer, so a step checks it when they are replayed."""
        if self.tape is None or self.tape.describe is None:
            raise ArgumentError(
                f"{_who(self)} reads .{attribute} of a value, which is unknown while it is recorded for "
                "arrays that are not yet given; expected a constant, or a scalar in args"
            )
        shape, dtype = self.tape.describe(self.tape.steps, self.tape.operand(self))
        answer = shape if attribute == "shape" else len(shape) if attribute == "ndim" else dtype
        Value("expect", (self,), attribute, answer)
        return answer

    def astype(self, dtype: Any) -> "Value":
        """Rounds to nearest even, and integers saturate. As the last step it sets the output's type."""
        return Value("astype", (self,), type_name(dtype, "the target of astype"))

    def bitcast(self, dtype: Any) -> "Value":
        """The same bits as another type of the same size."""
        return Value("bitcast", (self,), type_name(dtype, "the target of bitcast"))

    def __getitem__(self, key: Any) -> "Value":
        items = key if isinstance(key, tuple) else (key,)
        return view(self, "subscript", *[_subscript_name(self, item) for item in items])

    def __pos__(self) -> "Value":
        copy = Value("", ())
        copy.step, copy.tape, copy.name = self.step, self.tape, self.name
        return copy

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Value":
        (out, *_), name = options.pop("out", [None]), ufunc.__name__
        if name not in (*OPERATIONS, "positive") or method != "__call__" or options:
            _refuse(self, f"NumPy's {name}")
        result = +inputs[0] if name == "positive" else Value(name, inputs)
        if out is None:
            return result
        if not isinstance(out, Value) or out.tape is None or not any(out is x for x in inputs):
            _refuse(self, f"NumPy's {name} with an out= that is none of its operands")
        result = Value("overwrite", (out, result))
        for alias in out.aliases:
            alias.name = ""
        out.name = result.name
        return out

    def __setitem__(self, *_: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"{_who(self)} assigns to a part of a traced value; use fl.where(mask, new, x)"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingAttribute(
            f"{_who(self)} uses .{name} of a traced value, which has only .shape, .ndim, .dtype, .astype and "
            ".bitcast; expected Falchion's functions, such as fl.sum(x, axis), fl.clip and fl.permute"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(self, "a function that needs a real array")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(None, f"PyTorch's {function.__name__}")

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            f"{_who(self)} uses a traced value in if, while, and, or, not, min() or max(), but it has no "
            "content while the function is traced; use fl.where(condition, x, y), &, |, ~ or fl.maximum"
        )

    def __float__(self, *_: Any) -> NoReturn:
        _refuse(self, "a function that needs a Python number")

    __int__ = __index__ = __round__ = __trunc__ = __float__

    def __matmul__(self, _: Any) -> NoReturn:
        _refuse(self, "matmul or divmod")

    __rmatmul__ = __divmod__ = __rdivmod__ = __matmul__

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(
            f"{_who(self)} iterates over a traced value; use whole-array operations or fl.sum"
        )

    def __repr__(self) -> str:
        if self.tape is None or self.tape.describe is None or not self.name:
            return "<traced value>"
        shape, dtype = self.tape.describe(self.tape.steps, self.name)
        return f"<traced {dtype} of shape {shape}>"


def view(x: Value, op: str, *detail: Any) -> Value:
    result = Value(op, (x,), *detail)
    x.aliases = result.aliases = x.aliases or [x]
    x.aliases.append(result)
    return result


def on_current_tape(op: str, operands: Sequence[Any], *detail: Any) -> Value:
    """A step that may have no traced operand to find the tape by."""
    value = Value(op, operands, *detail)
    if not in_dynamo():
        tape = _CURRENT.get()
        if tape is not None:
            tape.operand(value)
        elif not in_compiled_call():  # After a graph break, parts of its recording run as plain Python.
            raise ArgumentError(f"fl.{op} was called outside an epilogue or a prologue")
    return value


@constant_to_dynamo
def type_name(dtype: Any, what: str) -> str:
    return as_dtype(dtype, what).name


def _who(x: Value | None) -> str:
    tape = _CURRENT.get() if x is None else vars(x).get("tape")
    return EPILOGUE.name if tape is None else tape.role.name


def _refuse(x: Value | None, function: str) -> NoReturn:
    raise ArgumentTypeError(
        f"{_who(x)} gives a traced value to {function}; expected operators and Falchion's own functions, "
        "such as fl.exp and fl.where"
    )


def _subscript_name(x: Value, item: Any) -> str:
    for name, known in SUBSCRIPTS.items():
        if isinstance(item, slice) and isinstance(known, slice):
            if (item.start, item.stop, item.step) == (known.start, known.stop, known.step):
                return name
        elif item is known:
            return name
    raise ArgumentError(
        f"{_who(x)} indexes a value with {item!r}; "
        "expected only :, ... and None, and on the last axis 0::2 or 1::2"
    )


def _operator(op: str, reflected: bool) -> Callable[..., Value]:
    def method(self: Value, *other: Any) -> Value:
        return Value(op, (*other, self) if reflected else (self, *other))

    return method


for _op, _row in OPERATIONS.items():
    if _row.operator:
        setattr(Value, f"__{_row.operator}__", _operator(_op, False))
    if hasattr(int, f"__r{_row.operator}__"):
        setattr(Value, f"__r{_row.operator}__", _operator(_op, True))
