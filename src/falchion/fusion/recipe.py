"""An epilogue or a prologue as text, to be kept in a compiled graph or a file and run in another process."""

import functools
import inspect
import json
import keyword
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.tensor import Tensor, dense_strides
from falchion.fusion.parameters import EPILOGUE, Role
from falchion.fusion.shaping import SUBSCRIPTS
from falchion.fusion.steps import STEPS
from falchion.fusion.tracer import ScalarArgument, TypedTape
from falchion.fusion.value import Step, Tape, on_current_tape

VERSION = 1
# An array's shape and type, or for a scalar bool, int or float.
Example = tuple[Sequence[int], Any] | type


@dataclass(frozen=True)
class Recipe:
    """Serves wherever a function does. `record`, `of` and `parse` make one."""

    text: str
    names: tuple[str, ...] = field(compare=False, repr=False)  # Of the parameters after the first.
    steps: tuple[Step, ...] = field(compare=False, repr=False)
    results: Any = field(compare=False, repr=False)  # An operand, or a tuple of them.

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(text: str) -> "Recipe":
        """Runs no Python of the text's choosing. A `cuda` step is C++, and must be trusted as code is."""
        try:
            content = json.loads(text)
            if content["version"] != VERSION:
                raise ValueError(f"its version is {content['version']!r}, and only {VERSION} is known")
            names, steps, results = (_decoded(content[key]) for key in ("args", "steps", "results"))
            _check(names, steps, results)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ArgumentError(f"the text is not a recipe that can be run: {error}") from None
        return Recipe(_as_text(names, steps, results), names, steps, results)

    @staticmethod
    def of(names: Sequence[str], steps: Sequence[Step], results: Any) -> "Recipe":
        return Recipe.parse(_as_text(names, steps, results))

    @property
    def single(self) -> bool:
        """Whether it returns one value and no tuple."""
        return not isinstance(self.results, tuple)

    @property
    def __signature__(self) -> inspect.Signature:
        first = "accum"
        while first in self.names:
            first += "_"
        named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in self.names]
        return inspect.Signature([inspect.Parameter(first, inspect.Parameter.POSITIONAL_ONLY), *named])

    def __call__(self, accum: Any, /, **args: Any) -> Any:
        values = [accum, *[args[name] for name in self.names]]
        return self.replay(values, lambda op, operands, detail: on_current_tape(op, operands, *detail))

    def replay(self, given: Sequence[Any], run: Callable[[str, list[Any], tuple[Any, ...]], Any]) -> Any:
        """The results, given accum and the arguments, if `run(op, operands, detail)` takes each step."""
        values = list(given)

        def read(operand: Any) -> Any:
            return values[int(operand[1:])] if isinstance(operand, str) else operand

        for op, operands, detail in self.steps:
            values.append(run(op, [read(operand) for operand in operands], detail))
        return read(self.results) if self.single else tuple([read(operand) for operand in self.results])


def record(
    fn: Callable[..., Any],
    args: Iterable[str] | Mapping[str, Example] = (),
    accum: tuple[Sequence[int], Any] | None = None,
    role: Role = EPILOGUE,
) -> Recipe:
    """What `fn` does now, with its closure and globals as they are, when it is given the arguments `args`.

    A function that reads `.shape`, `.ndim` or `.dtype` needs examples: `accum`, and `args` as a mapping.
    Its recipe then refuses any call in which the answers would be different.
    """
    tape = Tape(tuple(args), role)
    if accum is not None:
        tape.describe = functools.partial(_described, dict(args), accum, role)  # type: ignore[arg-type]
    results = tape.run(fn)
    return Recipe.of(tape.names, tape.steps, results)


def _described(
    args: Mapping[str, Example], accum: Any, role: Role, steps: Sequence[Step], value: str
) -> tuple[tuple[int, ...], str]:
    """Steps are typed only on demand, since the examples' sizes may be placeholders that do not suit them."""
    given = {
        name: ScalarArgument(slot, x)
        if isinstance(x, type)
        else Tensor(slot, as_dtype(x[1], name), tuple(x[0]), dense_strides(x[0]))
        for slot, (name, x) in enumerate(args.items())
    }
    shape = tuple(accum[0])
    tape = TypedTape(as_dtype(accum[1], "accum"), shape, (1,) * (2 - len(shape)) + shape, given, None, role)
    for step in steps:
        tape.append(step)
    return tape.terms[value].shape, tape.terms[value].dtype.name


def _as_text(names: Sequence[str], steps: Sequence[Step], results: Any) -> str:
    content = {"version": VERSION, "args": names, "steps": _encoded(steps), "results": _encoded(results)}
    try:
        return json.dumps(content, separators=(",", ":"), default=lambda x: x.item())
    except AttributeError as error:
        raise ArgumentTypeError(f"the epilogue has {error.obj!r} where a number belongs") from None


def _encoded(x: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(x, tuple | list):
        return [_encoded(item) for item in x]
    return {"float": str(float(x))} if isinstance(x, float) and not math.isfinite(x) else x


def _decoded(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decoded, x))
    return float(x["float"]) if isinstance(x, dict) else x


def _check(names: Any, steps: Any, results: Any) -> None:
    plain = [name for name in names if str.isidentifier(name) and not keyword.iskeyword(name)]
    if names != tuple(dict.fromkeys(plain)):
        raise ValueError(f"the names {names!r} are not distinct identifiers")
    known = {f"%{position}" for position in range(len(names) + 1)}

    def check_operands(operands: Sequence[Any]) -> None:
        for operand in operands:
            if not isinstance(operand, int | float) and operand not in known:
                raise ValueError(f"{operand!r} is neither a number nor an earlier value")

    for op, operands, detail in steps:
        if op not in STEPS:
            raise ValueError(f"{op!r} is not an operation")
        for given, count in zip((operands, detail), STEPS[op][1:], strict=True):
            if not isinstance(given, tuple) or count not in (None, len(given)):
                raise ValueError(f"{op} cannot take {given!r}")
        if op == "subscript" and not SUBSCRIPTS.keys() >= set(detail):
            raise ValueError(f"{detail!r} is not a subscript")
        check_operands(operands)
        known.add(f"%{len(known)}")
    check_operands(results if isinstance(results, tuple) else [results])
