"""`run`: checks each new combination of arrays against the plan once, and calls `ops`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from falchion import ops
from falchion.arrays import READERS, Layout, reader_for
from falchion.core.config import Config
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.ops.dispatch import dispatch
from falchion.plans.bindings import Bindings
from falchion.plans.calls import PlanCall, Settings
from falchion.plans.environment import logger
from falchion.plans.linear_combination import LinearCombination
from falchion.plans.operation import Operation, Result, waiter
from falchion.plans.tensors import NOT_ARRAYS, Declared, layout_of, order_of
from falchion.plans.visitor import Visitor

MAX_CALLS = 1024
FunctionCall = tuple[Any, tuple[Any, ...], dict[str, Any]]  # A function of `ops`, operands and keywords.


class Inputs(NamedTuple):
    """The arguments of one run, with the plan's defaults filled in."""

    A: Any
    B: Any
    C: Any
    D: Any
    alpha: Any
    beta: Any
    visitor_args: Any
    stream: int | None
    named: Any = None  # Values that replace bound ones for this run alone.


class _Checked(NamedTuple):
    call: PlanCall
    config: Config | None
    gpu: int | None  # None if all arrays are on the host, so that the call itself waits.
    current_stream: Any  # The getter of a framework that has streams and an array in the call, if any.
    warnings: dict[str, str]  # Not logged yet, by the array's name.


class Runner:
    """Caches the checked calls. A plan makes a new runner whenever a setting changes, so none is stale."""

    def __init__(self, settings: Settings, warned: set[str], bound: Bindings) -> None:
        self.settings, self._warned, self._bound = settings, warned, bound
        self.latest: PlanCall | Operation | None = None
        self._checked: dict[object, _Checked] = {}
        # Which of several configs is taken depends on the device.
        self._asks_device = len(settings.options.configs(column_major=False)) > 1
        outputs = settings.epilogue.outputs
        self.main_output = outputs.index("D") if "D" in outputs else 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Checked calls hold closures and device handles, so a pickle or a copy starts without them."""
        return type(self), (self.settings, self._warned, self._bound)

    def bind(self, inputs: Inputs) -> tuple[Any, dict[Any, Any], tuple[Any, ...]]:
        """As `LinearCombination.bind`, with the plan's bound values too."""
        A, B, C, D, alpha, beta, visitor_args, stream, named = inputs
        epilogue, bindings = self.settings.epilogue, self._bound
        if not bindings._given and not named:
            return epilogue.bind(C, D, alpha, beta, visitor_args)
        bound = bindings._arguments(A, B, stream)
        if named:
            bound = bound | {bindings._key(name): value for name, value in named.items()}
        if isinstance(epilogue, Visitor):
            visitor_args = epilogue.with_defaults(visitor_args, bindings)
        variant, args, out = epilogue.bind(C, D, alpha, beta, visitor_args)
        return variant, args | bound, out

    def run(self, inputs: Inputs) -> Result:
        """Written flat, as each function call here is a few percent of a run's host time."""
        A, B, _, _, _, beta, _, stream, _ = inputs
        if self._bound._args is None and self._bound._given:
            with self._bound._undone_on_error():
                self._bound._arguments(A, B, stream)
                return self.run(inputs)
        variant, args, out = self.bind(inputs)
        rules = self.settings.rules
        try:
            call, config, gpu, current_stream, warnings = self.checked(A, B, variant, args, out, stream)
            results = dispatch(
                rules, [A, B], out, call.out_dtype, call.epilogue, args, call.precision, config, None, stream
            )
        except (ArgumentError, ArgumentTypeError) as error:
            if self._ignores_c(args, beta):  # Nothing was launched.
                return self.run(inputs._replace(C=None))
            error.args = (_renamed(str(error), self.settings.epilogue.outputs),)
            raise

        self.latest = call
        if warnings:
            self.warn(warnings, reads_c=bool(beta))
        wait = waiter(gpu, current_stream, stream)
        if gpu is not None and not wait:
            wait = ops.waiter(rules, A, B, out=out, args=args, **call.keywords)
        return Result(results[self.main_output] if type(results) is tuple else results, results, wait)

    def function_call(self, inputs: Inputs) -> FunctionCall:
        """What `run` would ask of `ops`."""
        variant, args, out = self.bind(inputs)
        try:
            with self.users_names(inputs):
                call = self.checked(inputs.A, inputs.B, variant, args, out, inputs.stream).call
                call.problem  # noqa: B018 (It raises what `run` would.)
        except (ArgumentError, ArgumentTypeError):
            if self._ignores_c(args, inputs.beta):
                return self.function_call(inputs._replace(C=None))
            raise
        return self.settings.rules, inputs[:2], dict(call.keywords, out=out, args=args, stream=inputs.stream)

    def _ignores_c(self, args: dict[Any, Any], beta: Any) -> bool:
        """While beta is 0, a call that was refused is tried again without C."""
        return isinstance(self.settings.epilogue, LinearCombination) and "C" in args and not beta

    def checked(self, A: Any, B: Any, variant: Any, args: Any, out: Any, stream: int | None) -> _Checked:
        """`_check`, once for each combination of layouts."""
        key = [variant, self._asks_device and os.environ.get("FALCHION_DEVICE"), *args]
        try:
            for x in (A, B, *args.values(), *out):
                kind = type(x)
                key.append(
                    kind if kind in NOT_ARRAYS else (READERS.get(kind) or reader_for(kind))(x, stream)[1]
                )
            checked = self._checked.get(tuple(key))
        except (TypeError, ValueError, RuntimeError, BufferError, KeyError):
            checked = None  # `_check` will name the array that cannot be read.
        if checked is None:
            if len(self._checked) >= MAX_CALLS:
                self._checked.clear()
            checked = self._checked[tuple(key)] = self._check((A, B), variant, args, out, stream)
        return checked

    def _check(self, operands: Any, variant: Any, args: Any, out: Any, stream: int | None) -> _Checked:
        epilogue, on_gpu, warnings = self.settings.epilogue, [], {}

        def read(name: str, array: Any, declared: Declared | None) -> Layout:
            if array is None:
                where = "to run or to the plan" if name in "AB" and name not in args else "in visitor_args"
                raise ArgumentError(f"{name} is missing; expected it to be given {where}")
            kind, layout = layout_of(array, getattr(name, "name", name), stream)
            if layout.gpu is not None:
                on_gpu.append((max(layout.gpu, 0), kind.current_stream, layout.is_empty))
            if declared and layout.dtype is not declared.dtype:
                raise ArgumentTypeError(
                    f"{name} has type {layout.dtype.numpy}; expected {declared.dtype.numpy}, as declared"
                )
            order = order_of(layout)
            if order and declared and declared.order and order is not declared.order:
                warnings[name] = f"{name} is {order.name}, but the plan declares it {declared.order.name}."
            return layout

        a, b = (read(*entry) for entry in zip("AB", operands, self.settings.operands, strict=True))
        self._bound._check_shapes({"A": a, "B": b})
        layouts = {
            name: x if x is not None and type(x) in NOT_ARRAYS else read(name, x, epilogue.declared.get(name))
            for name, x in args.items()
        }
        outputs = tuple(
            None if x is None and name in epilogue.allocated else read(name, x, epilogue.declared[name])
            for name, x in zip(epilogue.outputs, out, strict=True)
        )
        call = PlanCall(self.settings, (a, b), variant, layouts, outputs)
        # An empty array has no memory, so its GPU counts only if no other array has one.
        gpu = min(on_gpu, key=lambda entry: entry[2])[0] if on_gpu else None
        current_stream = next((entry[1] for entry in on_gpu if entry[1]), None)
        return _Checked(call, call.config, gpu, current_stream, warnings)

    def warn(self, warnings: dict[str, str], reads_c: bool) -> None:
        for name in [name for name in list(warnings) if reads_c or name != "C"]:
            message = warnings.pop(name, None)
            if message and name not in self._warned:
                self._warned.add(name)
                logger.warning("%s Its strides decide: it is not reinterpreted.", message)

    def _output_names(self, inputs: Inputs) -> Sequence[str]:
        """In the order of the `out` that `ops` is given."""
        return self.settings.epilogue.outputs

    @contextmanager
    def users_names(self, inputs: Inputs) -> Iterator[None]:
        """Puts the plan's names into errors from `ops`."""
        try:
            yield
        except (ArgumentError, ArgumentTypeError) as error:
            error.args = (_renamed(str(error), self._output_names(inputs)),)
            raise


def _renamed(message: str, outputs: Sequence[str]) -> str:
    """A message of `ops`, with the names that the plan's user knows."""
    message = message.replace("prologue_a", "prologue_A").replace("prologue_b", "prologue_B")
    message = re.sub(r"args\['(\w+)'\]", r"\1", message)
    return re.sub(r"^out\b(?!\[)|\bout\[(\d+)\]", lambda match: outputs[int(match[1] or 0)], message)
