"""`run`: checks each new combination of arrays against the plan once, and launches it."""

from typing import Any, NamedTuple

from falchion import ops
from falchion.arrays import READERS, Layout
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.dynamo import in_dynamo, untraced
from falchion.ops.dispatch import launch
from falchion.ops.prologues import Hooks, hooks
from falchion.ops.signature import Signature, device_variable, read_call
from falchion.plans.bindings import Bindings
from falchion.plans.calls import PlanCall, Settings
from falchion.plans.enums import INTERLEAVED
from falchion.plans.environment import logger
from falchion.plans.linear_combination import ACTIVATIONS, LinearCombination
from falchion.plans.operation import PlanOperation, RunResult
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
    signature: Signature  # Of the call of `ops`.
    gpu: int | None  # None if all arrays are on the host, so that the call itself waits.
    current_stream: Any  # The getter of a framework that has streams and an array in the call, if any.
    warnings: dict[str, str]  # Not logged yet, by the array's name.
    alias: object  # For the signature, whose config is slow to hash.


class Runner:
    """Caches the checked calls. A plan makes a new runner whenever a setting changes, so none is stale."""

    def __init__(self, settings: Settings, warned: set[str], bound: Bindings) -> None:
        self.settings, self._warned, self._bound = settings, warned, bound
        self.latest: PlanCall | PlanOperation | None = None
        self._checked: dict[object, _Checked] = {}
        epilogue = settings.epilogue
        own = epilogue.fn if isinstance(epilogue, Visitor) else epilogue.activation
        # Fingerprinted on every run, as what they read may change. A named activation cannot.
        self._users_functions = hooks(None if own in ACTIVATIONS.values() else own, *settings.prologues)
        is_plain = isinstance(epilogue, LinearCombination) and epilogue.takes_floats
        self._is_plain = is_plain and self._users_functions is None
        self._plain_runs: dict[object, _Checked] = {}  # By the forms of A, B, C and D.
        self.main_output = epilogue.outputs.index("D") if "D" in epilogue.outputs else 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Checked calls hold closures and device handles, so a pickle or a copy starts without them."""
        return type(self), (self.settings, self._warned, self._bound)

    def bind(self, inputs: Inputs) -> tuple[Any, dict[Any, Any], tuple[Any, ...]]:
        """As `LinearCombination.bind`, with the plan's bound values too."""
        A, B, C, D, alpha, beta, visitor_args, stream, named = inputs
        epilogue, bindings = self.settings.epilogue, self._bound
        bound = bindings._arguments(A, B, stream)
        if named:
            bound = bound | {bindings._key(name): value for name, value in named.items()}
        if isinstance(epilogue, Visitor):
            visitor_args = epilogue.with_defaults(visitor_args, bindings)
        variant, args, out = epilogue.bind(C, D, alpha, beta, visitor_args)
        return variant, args | bound, out

    def run(self, inputs: Inputs) -> RunResult:
        """Written flat, as each function call here is a few percent of a run's host time."""
        if in_dynamo():  # As in `dispatch`.
            return untraced(self.run)(inputs)  # type: ignore[no-any-return]
        A, B, C, D, alpha, beta, visitor_args, stream, named = inputs
        is_plain = self._is_plain and type(alpha) is type(beta) is float and visitor_args is None
        if not self._bound._given and not named:
            if is_plain and self._plain_runs and (result := self._run_again(A, B, C, D, alpha, beta, stream)):
                return result
            variant, args, out = self.settings.epilogue.bind(C, D, alpha, beta, visitor_args)
        elif self._bound._args is None:
            with self._bound._undone_on_error():
                self._bound._arguments(A, B, stream)
                return self.run(inputs)
        else:
            variant, args, out = self.bind(inputs)
        arrays = [A, B]
        try:
            checked, pointers, scalars, loans = self.read(arrays, variant, args, out, stream)
            call, signature, gpu, current_stream, warnings, alias = checked
            results = launch(signature, call.epilogue, arrays, pointers, scalars, loans, stream, alias)
        except (ArgumentError, ArgumentTypeError):
            if self._ignores_c(args, beta):  # Nothing was launched.
                return self.run(inputs._replace(C=None))
            raise

        self.latest = call
        if warnings:
            self.warn(warnings, reads_c=bool(beta))
        elif is_plain and list(args) == ["alpha", "beta", "C"] and D is not None and not loans:
            if current_stream or gpu is None:
                self._plain_runs[(*signature.forms, device_variable())] = checked
        if stream is None and current_stream:
            stream = current_stream(gpu)
        elif stream is None and gpu is not None:
            stream = ops.stream_of(self.settings.rules, A, B, out=out, args=args, **call.keywords)
        return RunResult(
            results[self.main_output] if type(results) is tuple else results, results, gpu, stream
        )

    def _run_again(
        self, A: Any, B: Any, C: Any, D: Any, alpha: float, beta: float, stream: Any
    ) -> RunResult | None:
        """The usual run, with no `args` to build and read. None leaves it to `run`, to check or to refuse."""
        try:
            a, b = READERS[type(A)](A, stream), READERS[type(B)](B, stream)
            c, d = READERS[type(C)](C, stream), READERS[type(D)](D, stream)
            checked = self._plain_runs[a[1], b[1], c[1], d[1], device_variable()]
        except (LookupError, TypeError, ValueError, RuntimeError, BufferError):
            return None
        if a[2] or b[2] or c[2] or d[2]:
            return None
        call, signature, gpu, current_stream, _, alias = checked
        pointers = [a[0], b[0], c[0], d[0]]
        try:
            results = launch(
                signature, call.epilogue, [A, B, C, D], pointers, [alpha, beta], [], stream, alias
            )
        except ArgumentError:  # Nothing was launched.
            return None
        self.latest = call
        return RunResult(
            D, results, gpu, current_stream(gpu) if stream is None and current_stream else stream
        )

    def function_call(self, inputs: Inputs) -> FunctionCall:
        """What `run` would ask of `ops`."""
        variant, args, out = self.bind(inputs)
        try:
            call = self.read([inputs.A, inputs.B], variant, args, out, inputs.stream)[0].call
            call.problem  # noqa: B018 (It raises what `run` would.)
        except (ArgumentError, ArgumentTypeError):
            if self._ignores_c(args, inputs.beta):
                return self.function_call(inputs._replace(C=None))
            raise
        return self.settings.rules, inputs[:2], dict(call.keywords, out=out, args=args, stream=inputs.stream)

    def _ignores_c(self, args: dict[Any, Any], beta: Any) -> bool:
        """While beta is 0, a call that was refused is tried again without C."""
        return isinstance(self.settings.epilogue, LinearCombination) and "C" in args and not beta

    def read(
        self, arrays: list[Any], variant: Any, args: Any, out: Any, stream: int | None
    ) -> tuple[_Checked, list[int], list[Any], list[Any]]:
        """As `read_call`, with the checked call in place of the signature."""
        rules, functions = self.settings.rules, self._users_functions
        try:
            # Given the settings, the user's arrays and functions and the variant decide the whole call.
            # The variant takes `out_dtype`'s place in the key.
            key, pointers, scalars, loans = read_call(
                rules, arrays, out, variant, functions, args, None, None, None, stream
            )
        except (ArgumentError, ArgumentTypeError):
            # Each of these raises it with the plan's names, which would cost a good run time to pass.
            self._check(arrays[:2], variant, args, out, stream)
            named = Hooks(None, names=self.settings.names)
            read_call(rules, arrays[:2], out, variant, named, args, None, None, None, stream)
            raise
        checked = self._checked.get(key)
        if checked is None:
            if len(self._checked) >= MAX_CALLS:
                self._checked.clear()
                self._plain_runs.clear()
            call, gpu, current_stream, warnings = self._check(arrays[:2], variant, args, out, stream)
            signature = call.signature(Signature(*key))
            checked = self._checked[key] = _Checked(call, signature, gpu, current_stream, warnings, object())
        return checked, pointers, scalars, loans

    def _check(self, operands: Any, variant: Any, args: Any, out: Any, stream: int | None) -> tuple[Any, ...]:
        """The fields of `_Checked` but the signature and its alias."""
        epilogue, on_gpu, warnings = self.settings.epilogue, [], {}

        def read(name: str, array: Any, declared: Declared | None) -> Layout:
            if array is None:
                where = "to run or to the plan" if name in "AB" and name not in args else "in visitor_args"
                raise ArgumentError(f"{name} is missing; expected it to be given {where}")
            kind, layout = layout_of(array, getattr(name, "name", name), stream)
            if layout.gpu is not None:
                on_gpu.append((max(layout.gpu, 0), kind.current_stream, layout.is_empty))
            if declared and layout.dtype is not declared.dtype and not (declared.nibbles and layout.encoding):
                raise ArgumentTypeError(
                    f"{name} has type {layout.dtype.numpy}; expected {declared.dtype.numpy}, as declared"
                )
            order = order_of(layout)
            if order and declared and declared.order not in (None, order, *INTERLEAVED):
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
        return call, gpu, current_stream, warnings

    def warn(self, warnings: dict[str, str], reads_c: bool) -> None:
        for name in [name for name in list(warnings) if reads_c or name != "C"]:
            message = warnings.pop(name, None)
            if message and name not in self._warned:
                self._warned.add(name)
                logger.warning("%s Its strides decide: it is not reinterpreted.", message)
