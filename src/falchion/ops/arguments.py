"""Reads a call that is given as a function and its arguments, as `explain` and `tune` take one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from falchion.arrays import READERS, Layout, Loan, stream_handle
from falchion.arrays.foreign import ForeignKind
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.ops import conv, grouped, lists
from falchion.ops.gemm import MATMUL, matmul
from falchion.ops.prologues import hooks
from falchion.ops.request import Request, make_request
from falchion.ops.signature import Operator, Signature, read_call

_CONVOLUTIONS: dict[object, str] = {
    conv.conv2d: "fprop",
    conv.conv2d_dgrad: "dgrad",
    conv.conv2d_wgrad: "wgrad",
}
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "layout": None}
_KEYWORDS = ("out", "out_dtype", "epilogue", "args", "precision", "config", "device", "stream")
_PROLOGUES = ("prologue_a", "prologue_b")


class Arguments(NamedTuple):
    """A call, as `dispatch` has it once it is read."""

    signature: tuple[Any, ...]
    functions: Any  # The epilogue, or `Hooks`.
    pointers: list[int]
    scalars: list[Any]
    loans: list[Loan]
    stream: int | None
    arrays: object = None  # Keeps alive what `pointers` refers to.

    def request(self) -> Request:
        return make_request(Signature(*self.signature), self.functions)


class _Placeholder:
    """A Layout in the place of an array. Only this module makes them, so none is ever launched on."""

    kind = ForeignKind()

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


READERS[_Placeholder] = lambda array, stream: (0, (array.kind, array.layout), None)


def _with_placeholders(value: Any) -> Any:
    if isinstance(value, Layout):
        return _Placeholder(value)
    if isinstance(value, Mapping):
        return {name: _with_placeholders(item) for name, item in value.items()}
    return tuple(map(_with_placeholders, value)) if isinstance(value, tuple) else value


def read_arguments(function: object, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    """`function` may also be a function's shape rules, or a plan's `run`."""
    plan: Any = getattr(function, "__self__", None)
    if hasattr(plan, "_as_function_call") and function == plan.run:
        function, operands, keywords = plan._as_function_call(*operands, **keywords)
    operator: Operator
    if function is matmul or function is MATMUL:
        operator = MATMUL
    elif isinstance(function, conv.Conv2dRules | lists.ListRules):
        operator = function
    elif function is grouped.grouped_matmul:
        if len(operands) != 2:
            raise ArgumentTypeError(f"got {len(operands)} operands; expected a and b, and then keywords")
        keywords = dict(keywords)
        own = [keywords.pop(name, None) for name in ("offsets", "out", "args")]
        operator, arrays, keywords["out"], keywords["args"] = grouped.flattened(*operands, *own)
        operands = tuple(arrays)
    elif callable(function) and function in _CONVOLUTIONS:
        kind, keywords = _CONVOLUTIONS[function], dict(keywords)
        geometry = [keywords.pop(name, default) for name, default in _GEOMETRY.items()]
        shape = keywords.pop({"dgrad": "x_shape", "wgrad": "w_shape"}.get(kind, ""), None)
        if kind != "fprop" and len(operands) == 3:
            shape, operands = operands[-1], operands[:-1]
        operator = conv.rules(kind, operands, shape, *geometry)
    else:
        name = getattr(function, "__name__", None)
        given = repr(name) if name else f"an object of type {type(function).__name__}"
        raise ArgumentError(
            f"got {given} for the function; expected falchion.matmul itself, grouped_matmul, a "
            "convolution or a plan's run, followed by its arguments"
        )
    if len(operands) != len(operator.operands) or not keywords.keys() <= {*_KEYWORDS, *_PROLOGUES}:
        raise ArgumentTypeError(
            f"got {len(operands)} operands and the keywords {list(keywords)}; "
            f"expected {' and '.join(operator.operands)}, and keywords among {[*_KEYWORDS, *_PROLOGUES]}"
        )
    values = {name: keywords.get(name) for name in _KEYWORDS}
    values["epilogue"] = hooks(values["epilogue"], *map(keywords.get, _PROLOGUES))
    values["out"], values["args"] = _with_placeholders((values["out"], values["args"]))
    values["stream"] = None if values["stream"] is None else stream_handle(values["stream"])
    signature, pointers, scalars, loans = read_call(operator, list(_with_placeholders(operands)), **values)
    return Arguments(signature, values["epilogue"], pointers, scalars, loans, values["stream"], keywords)
