"""A plan's default epilogue, `activation(alpha * accum + beta * C)`."""

import inspect
import struct
from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

from falchion.arrays import Layout
from falchion.core.dtypes import F32, F64, I32, I64, DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion import functions, unless_zero
from falchion.fusion.operations import as_number, check_constant
from falchion.fusion.views import Shape
from falchion.plans.tensors import Declared

Function = Callable[..., Any]
ACTIVATIONS: dict[str, Function] = {
    name: getattr(functions, name)
    for name in ("gelu", "hardswish", "identity", "leaky_relu", "relu", "sigmoid", "silu", "tanh")
}


def _epilogue(activation: Function) -> Function:
    """It refers to few names, because its fingerprint is taken on every run of a list."""

    def linear(accum: Any, alpha: Any, beta: Any, **optional: Any) -> Any:
        total = alpha * accum
        if "C" in optional:
            total = total + beta * unless_zero(beta, optional["C"])
        return activation(total, optional["argument"]) if "argument" in optional else activation(total)

    return linear


def _exact_epilogue(activation: Function, whole: bool) -> Function:
    """Computes in int64 or f64. Float scalars would be rounded to f32, so f64 ones are passed as bits."""

    def linear(accum: Any, alpha: Any, beta: Any, **optional: Any) -> Any:
        # Factors that are known to fit 32 bits multiply in one instruction.
        scales = [x.astype("i32") if whole else x.bitcast("f64") for x in (alpha, beta)]
        wide = "i64" if whole and accum.dtype.kind == "i" else "f64"  # Prologues may have made floats.
        total = scales[0] * accum.astype(wide)
        if "C" in optional:
            total = total + scales[1] * unless_zero(beta, optional["C"]).astype(wide)
        if "argument" in optional:
            return activation(total, optional["argument"].bitcast("f64"))
        return activation(total)

    return linear


def _at_rank(linear: Function, rank: int, accum: Any, **args: Any) -> Any:
    return with_rank(linear(accum, **args), rank)


def with_rank(value: Any, rank: int) -> Any:
    """Adds or removes leading axes of extent 1, to match an output of this rank."""
    shape = (1,) * (rank - value.ndim) + value.shape
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return value if shape == value.shape else functions.reshape(value, shape)


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number + 0.0))[0])  # Adding clears the sign of -0.0.


def read_number(value: Any, name: str) -> float:
    number = as_number(value)
    if number is None:
        raise ArgumentTypeError(f"{name} is of type {type(value).__name__}; expected a number")
    return float(check_constant(number))


def read_activation(given: Any) -> tuple[Function, float | None]:
    """The function, and its argument if it has one."""
    has_argument = isinstance(given, tuple) and len(given) == 2
    named, argument = (
        (given[0], read_number(given[1], "the activation's argument")) if has_argument else (given, None)
    )
    function = ACTIVATIONS.get(named) if isinstance(named, str) else named
    if not callable(function):
        raise ArgumentError(
            f"activation is {given!r}; expected a function, one of {list(ACTIVATIONS)}, or (either, argument)"
        )
    try:
        bound = inspect.signature(function).bind(*range(1 + has_argument))
    except TypeError as error:
        raise ArgumentTypeError(
            f"activation is {given!r}, which does not fit the function: {error}"
        ) from None
    except ValueError:  # NumPy's functions have no signature.
        return function, argument
    if function is functions.leaky_relu and not has_argument:  # So that a later slope finds the same kernel.
        bound.apply_defaults()
        argument = bound.args[1]
    return function, argument


class LinearCombination:
    """alpha, beta and the activation. `declared` has D, and C unless it is void."""

    outputs: tuple[str, ...] = ("D",)
    allocated = outputs  # The outputs that need not be given.

    def __init__(self, accumulator: DType, declared: Mapping[str, Declared], activation: Any) -> None:
        self.activation, self.argument = read_activation(activation)
        self.declared = declared
        c, d = declared.get("C"), declared["D"]
        keeps_integers = self.activation in (functions.identity, functions.relu)
        self._may_be_whole = accumulator is I32 and keeps_integers and not (c and c.dtype.is_float)
        self._needs_f64 = accumulator is not F64 and d.dtype in (I32, I64, F64)
        # The type that a user's activation receives.
        self.float_type = F64 if self._needs_f64 or accumulator is F64 else F32

    @property
    def takes_floats(self) -> bool:
        """Whether `bind` passes on a float alpha and beta as they are, and no other scalar."""
        return not (self._may_be_whole or self._needs_f64) and self.argument is None and "C" in self.declared

    def bind(
        self, C: Any, D: Any, alpha: Any, beta: Any, visitor_args: Any
    ) -> tuple[Any, dict[str, Any], Any]:
        """The epilogue's variant (whether it computes in integers), `args`, and `out`."""
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = read_number(alpha, "alpha"), read_number(beta, "beta")
        if visitor_args is not None:
            raise ArgumentError("visitor_args was given, but the plan has no epilogue_visitor to take them")
        args: dict[str, Any] = {"alpha": alpha, "beta": beta}
        if self.argument is not None:
            args["argument"] = self.argument
        whole = self._may_be_whole and alpha % 1 == beta % 1 == 0 and max(abs(alpha), abs(beta)) < 2**31
        if whole or self._needs_f64:
            args = {name: int(value) if whole else _bits(value) for name, value in args.items()}
        if C is not None and "C" in self.declared:
            args["C"] = C
        elif beta:
            missing = "no C was given" if "C" in self.declared else "element_C is DataType.void"
            raise ArgumentError(f"beta is {beta}, but {missing}; expected a C to scale, or a beta of 0")
        return whole, args, (D,)

    def function(
        self, whole: bool, shape: Shape, args: Mapping[str, Any], out: tuple[Layout | None, ...]
    ) -> Function:
        """The epilogue for `ops`, given what `bind` returned, with Layouts, and the result's shape."""
        c = args["C"].shape if isinstance(args.get("C"), Layout) else ()
        if any(own not in (1, extent) for own, extent in zip_longest(c[::-1], shape[::-1], fillvalue=1)):
            raise ArgumentError(f"C has shape {c}; expected one that broadcasts to the result's {shape}")
        exact = whole or self._needs_f64
        linear = _exact_epilogue(self.activation, whole) if exact else _epilogue(self.activation)
        rank = len(out[0].shape if out[0] else shape)
        return linear if rank == max(len(shape), len(c)) else partial(_at_rank, linear, rank)
