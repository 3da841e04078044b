"""`epilogue.trace`: an epilogue whose inputs and outputs all have names."""

import dis
import inspect
import operator
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from falchion import fusion
from falchion.arrays import Layout
from falchion.core.dtypes import F32, F64, I32
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.fusion.operations import as_number
from falchion.fusion.shaping import integers
from falchion.fusion.value import Value
from falchion.fusion.views import Shape
from falchion.plans.linear_combination import Function, with_rank
from falchion.plans.tensors import Declared, Tensor, element_type

_OTHER_NUMBERS = (int, np.generic)


def reduction(reduce: Function, x: Any, dim: Any) -> Any:
    """A traced reduction is deferred, because its output's shape decides the axes."""
    return partial(reduce, x, axis=dim) if isinstance(x, Value) else reduce(x, dim)


def as_values(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, (tuple, list)) else [returned]


def _by_keyword(fn: Function, accum: Any, /, **inputs: Any) -> Any:
    return fn(accum=accum, **inputs)


def _fitted(fn: Function, shapes: tuple[Shape | None, ...]) -> Function:
    """`fn`, with each result made to fit an output of that shape. It has a fingerprint if `fn` has."""

    def fitted(accum: Any, /, **inputs: Any) -> Any:
        return _fit(fn(accum, **inputs), shapes)

    return fitted


def _fit(returned: Any, shapes: tuple[Shape | None, ...]) -> tuple[Any, ...]:
    results = []
    for value, shape in zip(as_values(returned), shapes, strict=True):
        if isinstance(value, partial):
            rank = value.args[0].ndim
            padded = (1,) * rank + (shape or ())
            value = value(axis=[axis for axis in range(-rank, 0) if padded[axis] == 1], keepdims=True)
        results.append(
            with_rank(value, len(shape)) if shape is not None and isinstance(value, Value) else value
        )
    return tuple(results)


def _meant_axes(pending: Any, shape: Shape) -> list[int]:
    """The axes to reduce at any size. Where the example has extent 1, only `dim` can tell."""
    whole, dim = pending.args[0].shape, pending.keywords["axis"]
    rank, padded = len(whole), (1,) * len(whole) + shape
    named = range(rank) if dim is None else [axis % rank for axis in integers(dim, "dim")]
    return [a for a in range(-rank, 0) if padded[a] == 1 and (whole[a] > 1 or a + rank in named)]


class Visitor:
    """What `trace` returns. Calling it calls the function, which gives a reference result."""

    allocated: tuple[str, ...] = ("D",)  # The outputs that need not be given.

    def __init__(self, fn: Function, example_tensors: Mapping[str, Any]) -> None:
        if not callable(fn) or not isinstance(example_tensors, Mapping):
            raise ArgumentTypeError("trace takes a function, and a dict from names to example tensors")
        body = getattr(fn, "forward", fn)  # An `nn.Module`'s, whose first parameter may have any name.
        parameters = dict(inspect.signature(body).parameters)
        first = next(iter(parameters), None)
        if not first or ("accum" not in parameters and body is fn):
            raise ArgumentError(
                f"the epilogue's parameters are {list(parameters)}; expected accum among them"
            )
        self._given, self.fn = (
            fn,
            fn if first == "accum" or "accum" not in parameters else partial(_by_keyword, fn),
        )
        del parameters["accum" if "accum" in parameters else first]
        required = ["accum", *(name for name, p in parameters.items() if p.default is p.empty)]
        if missing := [name for name in required if name not in example_tensors]:
            raise ArgumentError(f"example_tensors lacks {missing}; expected every parameter of the epilogue")
        examples = {name: _read_example(name, example) for name, example in example_tensors.items()}
        accum = examples.pop("accum")
        if not isinstance(accum, Tensor) or len(accum.shape) not in (2, 3, 4):
            raise ArgumentError(
                f"the example of accum is {accum!r}; expected a shape (m, n) or (l, m, n), or a convolution's"
            )
        self.shape = accum.shape
        given = element_type(accum.element, "accum")
        self.accumulator = F64 if given is F64 else F32 if given.is_float else I32
        self.inputs = tuple(name for name in examples if name in parameters)
        self._floats = {name for name in self.inputs if isinstance(examples[name], float)}
        tensors = {name: x for name, x in examples.items() if isinstance(x, Tensor)}
        self.declared = {name: Declared(element_type(x.element, name)) for name, x in tensors.items()}
        self.examples: dict[str, Any] = examples | {
            name: self.declared[name]._replace(order=x.layout).stand_in(x.shape)
            for name, x in tensors.items()
        }

        self.outputs: tuple[str, ...]  # Tracing finds them.
        args: dict[str, Any] = {
            name: x.tensor(slot) if isinstance(x, Layout) else fusion.ScalarArgument(slot, type(x))
            for slot, (name, x) in enumerate((name, self.examples[name]) for name in self.inputs)
        }
        types, shapes = (self.accumulator, self.accumulator), (self.shape, self.shape)
        results = fusion.trace(self._naming, *types, *shapes, args).results
        for name, result in zip(self.return_names, results, strict=True):
            if result.shape != tensors[name].shape:
                raise ArgumentError(
                    f"the example of {name} has shape {tensors[name].shape}; expected {result.shape}"
                )

    @property
    def return_names(self) -> tuple[str, ...]:
        return self.outputs

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._given(*args, **keywords)

    def _naming(self, accum: Any, /, **inputs: Any) -> Any:
        try:
            returned, variables = _call_keeping_locals(self._given, partial(self.fn, accum, **inputs))
        except (TypeError, AttributeError) as error:
            if "partial" not in str(error):  # A deferred reduction is a `partial`.
                raise
            raise ArgumentError(
                "the epilogue computes with the result of sum or max, which is complete only when the kernel "
                "ends; return it as it is, and do the arithmetic before it or after the run"
            ) from error
        values = as_values(returned)
        self.outputs = tuple(self._name_of(values, position, variables) for position in range(len(values)))
        results = _fit(returned, tuple(self.examples[name].shape for name in self.outputs))
        self.reduced_axes = {
            name: _meant_axes(value, self.examples[name].shape)
            for name, value in zip(self.outputs, values, strict=True)
            if isinstance(value, partial)
        }
        self._fits_as_it_is = all(map(operator.is_, results, values))
        return results

    def _name_of(self, values: Sequence[Any], position: int, variables: Mapping[str, Any]) -> str:
        value = values[position]
        places = [at for at, other in enumerate(values) if other is value]
        if value is None:
            raise ArgumentTypeError("the epilogue returned None; expected its outputs, as in `return D, F`")
        holders = [name for name, held in variables.items() if held is value]
        spare = [name for name in self.declared if name not in self.inputs]
        names = [name for name in holders if name in spare]
        names = names if len(names) >= len(places) else [name for name in holders if name in self.declared]
        # A lambda or a module may not name its result. A single spare example then names it.
        if not names and len(values) == 1 and (not holders or hasattr(self._given, "forward")):
            names = spare
        if len(names) > len(places):
            raise ArgumentError(
                f"a result of the epilogue could be any of {names}; expected one name for each"
            )
        if not names:
            what = f"has no example tensor under {holders}" if holders else "is not a variable"
            raise ArgumentError(
                f"a result of the epilogue {what}; expected it to return variables that example_tensors names"
            )
        if len(names) < len(places):
            raise ArgumentError(f"the epilogue returns {names} more than once; expected each variable once")
        return names[places.index(position)]

    def with_defaults(self, visitor_args: Any, bound: Mapping[str, Any]) -> Any:
        """Bound values fill in for inputs that `visitor_args` lacks."""
        if not isinstance(visitor_args, Mapping | None):
            return visitor_args
        return {**{name: bound[name] for name in self.inputs if name in bound}, **(visitor_args or {})}

    def bind(
        self, C: Any, D: Any, alpha: Any, beta: Any, visitor_args: Any
    ) -> tuple[Any, dict[str, Any], Any]:
        """As `LinearCombination.bind`. `run`'s C and D stand in for missing entries of those names."""
        if type(visitor_args) is not dict and not isinstance(visitor_args, Mapping | None):
            raise ArgumentTypeError(f"visitor_args is of type {type(visitor_args).__name__}; expected a dict")
        given = {"C": C, "D": D, **(visitor_args or {})}
        args = {}
        for name in self.inputs:
            value = given.get(name)
            if isinstance(value, _OTHER_NUMBERS):
                value = float(value) if name in self._floats else as_number(value)
            args[name] = value
        out = tuple([given.get(name) for name in self.outputs])
        return None, args, out

    def function(
        self, variant: None, shape: Shape, args: Mapping[str, Any], out: tuple[Layout | None, ...]
    ) -> Function:
        given = [*args.items(), *zip(self.outputs, out, strict=True)]
        ranks = [(_rank(x), _rank(self.examples[name])) for name, x in given if x is not None]
        # The bare function's fingerprint is quicker to take.
        if self._fits_as_it_is and len(shape) == len(self.shape) and all(own == its for own, its in ranks):
            return self.fn
        return _fitted(self.fn, tuple(layout.shape if layout else None for layout in out))


def _rank(value: Any) -> int:
    return len(value.shape) if isinstance(value, Layout) else 0


def _read_example(name: str, example: Any) -> Any:
    number = as_number(example)
    if number is not None:
        return number
    try:
        return Tensor(example)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ArgumentTypeError(
            f"the example of {name} is a {type(example).__name__}; expected an array, a Tensor or a float"
        ) from error


def _call_keeping_locals(fn: Function, call: Function) -> tuple[Any, dict[str, Any]]:
    """Also returns `fn`'s local variables, which its frame keeps for as long as it is referenced.

    They are in the order of their last mention, and so in that of the return statement.
    """
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    frames: list[FrameType] = []
    debugger = sys.gettrace()

    def catch(frame: FrameType, event: Any, argument: Any) -> Any:
        local = debugger(frame, event, argument) if debugger else None
        if code is None or frame.f_code is code:
            frames.append(frame)
        sys.settrace(debugger if frames else catch)  # coverage.py's tracer installs itself when it is called.
        return local

    sys.settrace(catch)
    try:
        returned = call()
    finally:
        if sys.gettrace() is catch:
            sys.settrace(debugger)
    variables = dict(frames[0].f_locals) if frames else {}
    for step in dis.get_instructions(frames[0].f_code) if frames else ():
        if step.offset < frames[0].f_lasti and step.opcode in (*dis.haslocal, *dis.hasfree):
            for name in filter(variables.__contains__, as_values(step.argval)):
                variables[name] = variables.pop(name)
    return returned, variables
