"""What every plan does with its settings: builds a kernel from them, runs it and tunes it."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from falchion import devices, ops
from falchion.arrays import Layout, stream_handle
from falchion.core.dtypes import DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import accumulator_type
from falchion.core.target import Target, typical_target
from falchion.ops.operator import Operator
from falchion.plans.bindings import Bindings
from falchion.plans.calls import PlanCall, Settings
from falchion.plans.environment import DEFAULT_CAPABILITY, plan_device
from falchion.plans.linear_combination import LinearCombination, read_number
from falchion.plans.operation import PlanOperation, RunResult
from falchion.plans.options import Options
from falchion.plans.runner import FunctionCall, Inputs, Runner
from falchion.plans.tensors import Declared, element_type, layout_of
from falchion.plans.tiles import TileDescription, read_tile
from falchion.plans.visitor import Visitor
from falchion.tuner.trials import Tuning

# Of A, B and C, in elements. None means the widest alignment that a kernel can use.
Alignments = tuple[int | None, int | None, int | None]
NATURAL: Alignments = (None, None, None)


class Origin(NamedTuple):
    """A snapshot of the plan that made an operation, for `emit`."""

    kind: str
    declared: Mapping[str, Declared]
    settings: Settings
    bound: Bindings


class Plan:
    """`OperationBase` adds the public settings. A subclass supplies `_typical_layouts`."""

    _kind: str  # "gemm", "grouped", or a convolution's.
    _runner_type: type[Runner] = Runner

    def __init__(
        self,
        rules: Operator,
        declared: Mapping[str, Declared],
        arrays: tuple[Any, Any, Any, Any],
        *,
        alpha: Any,
        beta: Any,
        element_accumulator: Any,
        tf32: bool,
        cc: int | None,
        kernel_cc: int | None,
    ) -> None:
        self._declared = declared
        self.A, self.B, self.C, self.D = arrays
        self.alpha, self.beta = read_number(alpha, "alpha"), read_number(beta, "beta")
        a, b = declared["A"].dtype, declared["B"].dtype
        self._accumulator = accumulator_type(a, b)
        if element_accumulator is not None:
            _check_accumulator(element_type(element_accumulator, "element_accumulator"), self._accumulator)
        for name, value in (("cc", cc), ("kernel_cc", kernel_cc)):
            if value is not None and (type(value) is not int or value < 70):
                raise ArgumentError(
                    f"{name} is {value!r}; expected a compute capability from 70 on, such as 90"
                )
        self._tile: TileDescription | None = None  # The user's own object, which they may go on changing.
        self._warned: set[str] = set()
        self._bound = Bindings()
        options = Options(a, b, tf32, cc, kernel_cc)
        self._adopt(Settings(rules, (declared["A"], declared["B"]), options, self._linear("identity")))

    def __copy__(self) -> "Plan":
        """The copy has its own settings and bindings. It shares arrays and functions."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _tile=copy.deepcopy(self._tile))
        other._warned, other._bound, settings = set(self._warned), self._bound._copy(), self._runner.settings
        if isinstance(settings.epilogue, LinearCombination):  # Its argument is changed in place.
            settings = replace(settings, epilogue=copy.copy(settings.epilogue))
        other._keep(settings)
        other._runner.latest = self._runner.latest
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self), memo))
        other._runner.latest = self._runner.latest
        return other

    def _typical_layouts(self, alignments: Alignments, shape: tuple[int, ...] | None) -> dict[str, Layout]:
        """A layout for each declared array, to build a kernel without arrays. `shape` is D's, if known."""
        raise NotImplementedError

    def _linear(self, activation: Any) -> LinearCombination:
        return LinearCombination(self._accumulator, self._declared, activation)

    def _adopt(self, settings: Settings) -> None:
        """Validates the settings and keeps them. With no option set, this does not initialise CUDA."""
        options = settings.options
        if options != Options(options.a, options.b, options.tf32):
            self._operation(settings)
        self._keep(settings)

    def _keep(self, settings: Settings) -> None:
        self._runner = self._runner_type(settings, self._warned, self._bound)

    def _current(self) -> Runner:
        if self._tile is not None and self._tile != self._runner.settings.options.tile:
            self._set_tile(self._tile)
        return self._runner

    def _with(self, **changes: Any) -> Settings:
        """The settings with other options."""
        settings = (self._runner if "tile" in changes else self._current()).settings
        return replace(settings, options=replace(settings.options, **changes))

    def _with_tile(self, tile: TileDescription | None) -> Settings:
        return self._with(tile=copy.deepcopy(tile) or TileDescription())

    def _set_tile(self, value: Any) -> None:
        tile = read_tile(value, self._tile)
        self._adopt(self._with_tile(tile))
        self._tile = tile

    def _device(self) -> str | None:
        """Where the plan's kernels would run, or None if on the CPU."""
        return plan_device(None if self.A is None else layout_of(self.A, "A")[1].gpu)

    def _target(self, options: Options) -> Target:
        device = self._device()
        target = devices.get_target(device) if device else None
        if target and options.cc in (None, target.capability):
            return target
        return typical_target(options.cc or DEFAULT_CAPABILITY)

    def _typical_call(self, settings: Settings, alignments: Alignments = NATURAL) -> PlanCall:
        """The call on `_typical_layouts`. It leaves out prologues, whose arrays would not fit them."""
        epilogue = settings.epilogue
        shape, examples = (
            (epilogue.shape, epilogue.examples) if isinstance(epilogue, Visitor) else (None, None)
        )
        layouts = self._typical_layouts(alignments, shape)
        beta = self.beta if "C" in layouts else 0.0
        variant, args, out = epilogue.bind(layouts.get("C"), layouts["D"], self.alpha, beta, examples)
        args, settings = args | self._bound._stand_ins(layouts), replace(settings, prologues=(None, None))
        return PlanCall(settings, (layouts["A"], layouts["B"]), variant, args, out, device="cpu")

    def _operation(self, settings: Settings, alignments: Alignments = NATURAL) -> PlanOperation:
        return self._operation_of(self._typical_call(settings, alignments), settings)

    def _operation_of(self, call: PlanCall, settings: Settings) -> PlanOperation:
        operation = call.operation(self._target(settings.options))
        settings = replace(settings, epilogue=copy.copy(settings.epilogue))  # Its argument may be changed.
        operation.origin = Origin(self._kind, self._declared, settings, self._bound._copy())
        return operation

    def _construct(self, tile: Any = None, alignments: Alignments = NATURAL) -> PlanOperation:
        settings = self._with() if tile is None else self._with_tile(read_tile(tile, self._tile))
        return self._operation(settings, alignments)

    def _compile(self, tile: Any, alignments: Alignments, print_module: bool) -> PlanOperation:
        operation, device = self._construct(tile, alignments), self._device()
        if print_module:
            print(operation.emit())
        if device and devices.get_target(device) == operation.target:
            devices.get_device(device).prepare(operation.problem, operation.program)
        elif self._runner.settings.options.cc:
            from falchion.devices.cuda.nvrtc import compile_cubin

            for source in {launch.source for launch in operation.program.launches}:
                compile_cubin(source, operation.target)
        if tile is not None:
            self._set_tile(tile)
        self._runner.latest = operation
        return operation

    def _inputs(
        self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any, visitor_args: Any, stream: Any
    ) -> Inputs:
        given = (
            self.A if A is None else A,
            self.B if B is None else B,
            self.C if C is None else C,
            self.D if D is None else D,
            self.alpha if alpha is None else alpha,
            self.beta if beta is None else beta,
            visitor_args,
            None if stream is None else stream_handle(stream),
            None,
        )
        return tuple.__new__(Inputs, given)  # In half the time of the constructor.

    def _run(self, runner: Runner, inputs: Inputs, sync: bool, print_module: bool) -> RunResult:
        result = runner.run(inputs)
        self._runner.latest = runner.latest
        if print_module:
            print(self._source(runner, inputs))
        if sync:
            result.sync()
        return result

    def _source(self, runner: Runner, inputs: Inputs) -> str:
        """Of the kernel that has just run."""
        return (self.operation or self._construct()).emit()

    def _as_function_call(self, /, *arguments: Any, **keywords: Any) -> FunctionCall:
        """For `explain` and `tune` of `run`. A copy reads the arguments, so this plan gets no `State`."""
        reader: Any = copy.copy(self)
        calls: list[FunctionCall] = []
        reader._run = lambda runner, inputs, *_: calls.append(runner.function_call(inputs))
        reader.run(*arguments, **keywords)
        return calls[0]

    def _tune(self, runner: Runner, given: tuple[Any, ...], how: dict[str, Any]) -> Tuning:
        """`given` is A, B, C, D, alpha, beta and visitor_args."""
        inputs = self._inputs(*(*given, how.pop("stream", None)))
        with self._bound._undone_on_error():
            function, operands, keywords = runner.function_call(inputs)
            return ops.tune(function, *operands, **keywords, **how)

    @property
    def operation(self) -> PlanOperation | None:
        """The kernel of the last `compile` or `run`, or None if there has been none with these settings."""
        latest = self._runner.latest
        return self._operation_of(latest, self._runner.settings) if isinstance(latest, PlanCall) else latest


def _check_accumulator(wanted: DType, actual: DType) -> None:
    """Our accumulator also satisfies a narrower request. An integer one is exact, so it satisfies any."""
    if actual.is_float and (not wanted.is_float or wanted.size > actual.size):
        raise ArgumentTypeError(
            f"element_accumulator is {wanted.numpy}; expected {actual.numpy}, "
            "in which these operands are accumulated, or a narrower float"
        )
