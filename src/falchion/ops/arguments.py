"""Reads a call that is given as a function and its arguments, as `explain` and `tune` take one."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from falchion.arrays import READERS, Form, Kind, Layout, Loan, Reading, stream_handle
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.gemm import matmul
from falchion.ops.operator import Operator
from falchion.ops.prologues import hooks
from falchion.ops.request import Request, make_request
from falchion.ops.signature import Signature, read_call

_parameters = functools.cache(inspect.signature)


class Arguments(NamedTuple):
    """A call, as `dispatch` has it once it is read."""

    signature: tuple[Any, ...]
    functions: Any  # The epilogue, or `Hooks`.
    pointers: list[int]
    scalars: list[Any]
    loans: list[Loan]
    stream: int | None
    arrays: Any = None  # Those that `pointers` refers to.

    def request(self) -> Request:
        return make_request(Signature(*self.signature), self.functions)


class Layouts(Kind):
    """Reads a Layout in an array's place. `dispatch` has no such reader, so none is ever launched on."""

    def __init__(self, allocates_any_order: bool = False) -> None:
        self.allocates_any_order = allocates_any_order

    def read(self, array: Any, stream: int | None) -> Reading:
        return 0, (self, array), None

    def layout(self, form: Form, name: str) -> Layout:
        layout: Layout = form[1]
        return layout


_LAYOUTS = Layouts()


def read_arguments(
    function: object, operands: tuple[Any, ...], keywords: dict[str, Any], layouts: Layouts = _LAYOUTS
) -> Arguments:
    """`function` may also be an operator, or a plan's `run`."""
    plan: Any = getattr(function, "__self__", None)
    if hasattr(plan, "_as_function_call") and function == plan.run:
        function, operands, keywords = plan._as_function_call(*operands, **keywords)
    name = getattr(function, "__name__", "")
    if isinstance(function, Operator):
        operator, arrays, given = function, list(operands), _by_name(matmul, (None, None), keywords)
    elif name in DEFINITIONS and function is DEFINITIONS[name].function:
        given = _by_name(function, operands, keywords)
        operator, arrays = DEFINITIONS[name].bind(given)
    else:
        what = repr(name) if name else f"an object of type {type(function).__name__}"
        raise ArgumentError(
            f"got {what} for the function; expected falchion.matmul itself, grouped_matmul, a "
            "convolution or a plan's run, followed by its arguments"
        )
    functions = hooks(given["epilogue"], given["prologue_a"], given["prologue_b"])
    stream = None if given["stream"] is None else stream_handle(given["stream"])
    out = (given["out"],) if isinstance(given["out"], Layout) else given["out"]
    options = (
        given["out_dtype"],
        functions,
        given["args"],
        given["precision"],
        given["config"],
        given["device"],
    )
    readers = READERS | {Layout: layouts.read}
    signature, pointers, scalars, loans = read_call(operator, arrays, out, *options, stream, readers)
    return Arguments(signature, functions, pointers, scalars, loans, stream, arrays)


def _by_name(function: Any, operands: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    try:
        bound = _parameters(function).bind(*operands, **keywords)
    except TypeError as error:
        raise ArgumentTypeError(
            f"got {len(operands)} operands and the keywords {list(keywords)}: {error}; "
            f"expected {function.__name__}'s {list(_parameters(function).parameters)}"
        ) from None
    bound.apply_defaults()
    return bound.arguments


def checked_args(epilogue: Any, args: Any) -> Mapping[str, Any]:
    """For a front end, which reads `args` before any call does."""
    args = {} if args is None else args
    if not isinstance(args, Mapping):
        raise ArgumentTypeError(f"args is of type {type(args).__name__}; expected a dict of names to values")
    if epilogue is None and args:
        raise ArgumentError(f"args has {list(args)}, but there is no epilogue to take them")
    return args
