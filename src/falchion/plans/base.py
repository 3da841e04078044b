"""The settings that every plan has, as the CUTLASS Python interface names them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from falchion import tuner
from falchion.core.config import Config
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.lowering import lower
from falchion.plans.enums import MathOperation, OpcodeClass, Swizzle, optional
from falchion.plans.linear_combination import ACTIVATIONS, Function, LinearCombination
from falchion.plans.plan import Plan
from falchion.plans.tiles import TileDescription, describe
from falchion.plans.visitor import Visitor


class OperationBase(Plan):
    """The base of the plans.

    A setting that cannot be honoured is refused when it is made, and the plan stays as it was.
    """

    _swizzles = tuple(Swizzle)

    @property
    def cc(self) -> int:
        """The compute capability that was given, or else the device's."""
        return self._target(self._runner.settings.options).capability

    @property
    def current_cc(self) -> int:
        """The kernel family's capability: 90 for sm90, otherwise the least of 80, `cc` and `kernel_cc`."""
        return min(self._construct().arch, self._runner.settings.options.kernel_cc or 90)

    @staticmethod
    def activations() -> list[Function]:
        return list(ACTIVATIONS.values())

    def swizzling_functors(self) -> list[Swizzle]:
        return list(self._swizzles)

    @property
    def activation(self) -> Function:
        """Set it to a function, a name, or `(either, argument)`. That removes any `epilogue_visitor`."""
        epilogue = self._runner.settings.epilogue
        return epilogue.activation if isinstance(epilogue, LinearCombination) else ACTIVATIONS["identity"]

    @activation.setter
    def activation(self, activation: Any) -> None:
        new = self._linear("identity" if activation is None else activation)
        old = self._runner.settings.epilogue
        if (
            isinstance(old, LinearCombination)
            and old.activation is new.activation
            and None not in (old.argument, new.argument)
        ):
            old.argument = new.argument  # A run-time value, so the checked calls stay valid.
        else:
            self._adopt(replace(self._with(), epilogue=new))

    @property
    def epilogue_visitor(self) -> Visitor | None:
        """What `epilogue.trace` returned. It takes the place of alpha, beta and the activation."""
        return self._runner.settings.epilogue if isinstance(self._runner.settings.epilogue, Visitor) else None

    @epilogue_visitor.setter
    def epilogue_visitor(self, visitor: Visitor | None) -> None:
        if not isinstance(visitor, Visitor | None):
            raise ArgumentTypeError(f"epilogue_visitor is {visitor!r}; expected what epilogue.trace returns")
        if visitor or self.epilogue_visitor:
            self._adopt(replace(self._with(), epilogue=visitor or self._linear("identity")))

    def bind(self, /, **values: Any) -> None:
        """Attaches arrays, scalars and `State`s for every later run. None unbinds a name.

        The prologues and the `epilogue_visitor` take them by name, and C++ finds them all in `p.bound`.
        A `GroupedGemm` also takes a list, with an array or a scalar for each GEMM.
        """
        self._bound._update(values, takes_lists=self._kind == "grouped")

    @property
    def bound(self) -> Mapping[str, Any]:
        """What `bind` was given. After a run, a `State` is its array."""
        return self._bound

    @property
    def prologue_A(self) -> Function | None:
        """A function of A and of bound names, whose result is multiplied in A's place."""
        return self._runner.settings.prologues[0]

    @prologue_A.setter
    def prologue_A(self, function: Function | None) -> None:
        self._set_prologues(function, self.prologue_B)

    @property
    def prologue_B(self) -> Function | None:
        """Likewise for B."""
        return self._runner.settings.prologues[1]

    @prologue_B.setter
    def prologue_B(self, function: Function | None) -> None:
        self._set_prologues(self.prologue_A, function)

    def _set_prologues(self, a: Function | None, b: Function | None) -> None:
        for name, function in (("prologue_A", a), ("prologue_B", b)):
            if function is not None and not callable(function):
                raise ArgumentTypeError(f"{name} is {function!r}; expected a function or None")
        self._adopt(replace(self._with(), prologues=(a, b)))

    @property
    def opclass(self) -> OpcodeClass:
        """Whether tensor cores are used. Setting TensorOp lets them round f32 operands to TF32."""
        simt = self._construct().config.family == "simt"
        return OpcodeClass.Simt if simt else OpcodeClass.TensorOp

    @opclass.setter
    def opclass(self, value: Any) -> None:
        opclass = optional(OpcodeClass, value, "opclass")
        instruction = self._tile and self._tile.math_instruction
        if instruction and instruction.opcode_class is not opclass:  # The tile belongs to the other class.
            self._adopt(self._with(opclass=opclass, tile=TileDescription()))
            self._tile = None
        else:
            self._adopt(self._with(opclass=opclass))

    op_class = opclass

    @property
    def math_operation(self) -> MathOperation:
        return self._runner.settings.options.effective_math_operation

    @math_operation.setter
    def math_operation(self, value: Any) -> None:
        self._adopt(self._with(math_operation=optional(MathOperation, value, "math_operation")))

    @property
    def swizzling_functor(self) -> Swizzle | None:
        """The tile rasterisation, or stream-K: one of `falchion.swizzle`, or None to have it chosen."""
        return self._runner.settings.options.swizzle

    @swizzling_functor.setter
    def swizzling_functor(self, value: Any) -> None:
        if value is not None and value not in self._swizzles:
            names = ", ".join(swizzle.name for swizzle in self._swizzles)
            raise ArgumentError(f"swizzling_functor is {value!r}; expected one of falchion.swizzle's {names}")
        self._adopt(self._with(swizzle=value))

    @property
    def tile_description(self) -> TileDescription | None:
        """Set it to a `TileDescription`, to a dict of the fields to change, or to None to have all chosen."""
        return self._tile

    @tile_description.setter
    def tile_description(self, value: Any) -> None:
        self._set_tile(value)

    def tile_descriptions(self) -> list[TileDescription]:
        """The tiles of the best kernel family that the other settings allow, likely fastest first."""
        settings = self._with_tile(None)
        call, target = self._typical_call(settings), self._target(settings.options)
        best = call.operation(target).config
        wanted = Config(family=best.family, swap=best.swap, split_k=1, stream_k=False)
        lowered = lower(call.problem, target)
        return [
            describe(config, lowered, settings.options.effective_math_operation)
            for config in tuner.candidates(lowered, wanted)
        ]
