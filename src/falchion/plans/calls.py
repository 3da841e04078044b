"""Turns a plan's settings and one set of array layouts into a call of `ops`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from falchion import devices, ops
from falchion.arrays import Layout
from falchion.core.config import Config
from falchion.core.convolution import Convolution
from falchion.core.errors import ArgumentError, ConfigError
from falchion.core.problem import Problem, ProblemList
from falchion.core.target import Target
from falchion.fusion.parameters import named_parameters
from falchion.ops.lists import ListRules
from falchion.ops.names import Names
from falchion.ops.operator import Operator
from falchion.ops.prologues import BoundName, Hooks
from falchion.ops.signature import RETRACE, Signature, functions_key
from falchion.plans.enums import LayoutType, MathOperation
from falchion.plans.linear_combination import Function, LinearCombination
from falchion.plans.operation import PlanOperation
from falchion.plans.options import Options
from falchion.plans.tensors import Declared, order_of
from falchion.plans.visitor import Visitor


@dataclass(frozen=True)
class _PlanNames(Names):
    outputs: tuple[str, ...]
    is_list: bool

    def argument(self, name: str) -> str:
        return name

    def output(self, index: int, count: int) -> str:
        output, gemm = divmod(index, count // len(self.outputs))
        return f"{self.outputs[output]}[{gemm}]" if self.is_list else self.outputs[output]

    def prologue(self, side: int) -> str:
        return f"prologue_{'AB'[side]}"


@dataclass(frozen=True)
class Settings:
    rules: Operator  # The shape rules of `matmul`, of a convolution or of a list of GEMMs.
    operands: tuple[Declared, Declared]
    options: Options
    epilogue: LinearCombination | Visitor
    prologues: tuple[Function | None, Function | None] = (None, None)

    @property
    def names(self) -> Names:
        return _PlanNames(tuple(self.epilogue.outputs), isinstance(self.rules, ListRules))


class _HashedOnce(Signature):
    """Every run looks it up, and hashing a tuple visits all that is in it."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class PlanCall:
    """Each array is given as its Layout. `device` is None for the default device."""

    def __init__(
        self,
        settings: Settings,
        operands: tuple[Layout, Layout],
        variant: Any,
        args: Mapping[Any, Any],
        out: tuple[Layout | None, ...],
        device: str | None = None,
    ) -> None:
        self._options, epilogue = settings.options, settings.epilogue
        operation, shape = settings.rules.describe(*(x.tensor(0).shape_only() for x in operands))
        if self._options.math_operation is MathOperation.multiply_add_saturate:
            _refuse_overflow(self._options, operation.k)
        own = {name: x for name, x in args.items() if type(name) is not BoundName}
        bound = {x.name for x in args if type(x) is BoundName}
        reserved = tuple(sorted(own.keys() - bound)) if isinstance(epilogue, LinearCombination) else ()
        prologue_a, prologue_b = [_prologue(*x, reserved) for x in zip("AB", settings.prologues, strict=True)]
        self.epilogue = Hooks(
            epilogue.function(variant, shape, own, out), prologue_a, prologue_b, settings.names
        )
        self.precision = self._options.precision
        self.out_dtype = tuple(epilogue.declared[name].dtype for name in epilogue.outputs)
        orders = [order for layout in out if layout and (order := order_of(layout))]
        self._column_major = orders[:1] == [LayoutType.ColumnMajor] and not isinstance(operation, Convolution)
        keywords = {"out": out, "out_dtype": self.out_dtype, "epilogue": self.epilogue, "args": args}
        self._explain = partial(
            ops.explain, settings.rules, *operands, **keywords, precision=self.precision, device=device
        )

    @cached_property
    def _explanation(self) -> ops.Explanation:
        return self._explain()

    @property
    def problem(self) -> Problem | ProblemList:
        return self._explanation.problem

    @cached_property
    def config(self) -> Config | None:
        """The value for the `config` keyword."""
        configs = self._options.configs(self._column_major)
        if len(configs) == 1 and not self._options.kernel_cc:
            return configs[0] if configs[0].given() else None
        target = devices.get_target(self._explanation.device)
        return self._options.choose(self.problem, target, self._column_major)[0] if target else None

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The call's keywords, except for the arrays and the stream."""
        return {name: getattr(self, name) for name in ("out_dtype", "epilogue", "precision", "config")}

    def signature(self, given: Signature) -> Signature:
        """That of this call, given one with its arrays and only the user's own functions."""
        epilogue = RETRACE if given.epilogue is RETRACE else functions_key(self.epilogue)
        own = given._replace(out_dtype=self.out_dtype, precision=self.precision, config=self.config)
        return _HashedOnce(*own._replace(epilogue=epilogue))

    def operation(self, target: Target) -> PlanOperation:
        """The kernel for the call's device or, if that is the cpu, for `target`."""
        target = devices.get_target(self._explanation.device) or target
        config = self._options.choose(self.problem, target, self._column_major)[1]
        return PlanOperation(self.problem, config, target, self._options.effective_math_operation)


def _prologue(side: str, prologue: Any, reserved: tuple[str, ...]) -> Any:
    """Keeps the epilogue's own alpha, beta and C from a prologue: alpha may hold the bits of a number."""
    for parameter in named_parameters(prologue)[0]:
        if parameter.name in reserved:
            raise ArgumentError(
                f"prologue_{side} takes {parameter.name!r}, which is not bound; expected it to be bound or "
                "renamed, as the plan's epilogue has a value of that name"
            )
    if not (reserved and named_parameters(prologue)[1]):
        return prologue
    return lambda operand, /, **args: prologue(
        operand, **{k: x for k, x in args.items() if k not in reserved}
    )


def _refuse_overflow(options: Options, k: int) -> None:
    """Integer accumulators wrap, which equals saturating only while they cannot overflow."""
    largest = 1
    for dtype in (options.a, options.b):
        largest *= 255 if dtype.numpy.kind == "u" else 128
    if k * largest >= 2**31:
        raise ConfigError(
            f"K is {k}, at which accumulators may wrap; "
            f"multiply_add_saturate takes up to {(2**31 - 1) // largest}"
        )
