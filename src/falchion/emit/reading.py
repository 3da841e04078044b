"""The text of `operation.json` as a plan."""

import base64
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from falchion.arrays import Layout
from falchion.arrays.encoded import blocked
from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentError
from falchion.emit.format import ENUM_OPTIONS, FORMAT, VERSION
from falchion.fusion.recipe import Recipe
from falchion.fusion.views import Shape
from falchion.plans.base import OperationBase
from falchion.plans.bindings import State
from falchion.plans.conv import Conv2d
from falchion.plans.enums import DataType, OpcodeClass, member, optional
from falchion.plans.gemm import Gemm
from falchion.plans.grouped import GroupedGemm
from falchion.plans.linear_combination import Function, with_rank
from falchion.plans.tensors import Declared
from falchion.plans.tiles import MathInstruction, TileDescription, read_tile
from falchion.plans.visitor import Visitor

_NIBBLES = {"int4": DataType.s4, "uint4": DataType.u4}
_SCALARS = ("bool", "int", "float")


def parse(text: str) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(text)
    if content["format"] != FORMAT:
        raise ArgumentError(f"its format is {content['format']!r}")
    if content["version"] != VERSION:
        raise ArgumentError(f"its version is {content['version']!r}, which needs a newer Falchion")
    return content


def make_plan(content: Mapping[str, Any]) -> OperationBase:
    """It starts no GPU: the options were checked at export, and are again by each new kind of run."""
    kind, arrays = content["kind"], content["arrays"]
    keywords: dict[str, Any] = {"element_C": DataType.void}
    keywords |= {f"element_{name}": _NIBBLES.get(x["dtype"], x["dtype"]) for name, x in arrays.items()}
    plan: OperationBase
    if kind in ("gemm", "grouped"):
        keywords |= {f"layout_{name}": x["order"] for name, x in arrays.items() if name != "D"}
        plan = (Gemm if kind == "gemm" else GroupedGemm)(**keywords)
    else:
        plan = Conv2d(kind, **keywords)
    epilogue = (
        _StoredVisitor(**content["visitor"])
        if "visitor" in content
        else plan._linear(_activation(**content["activation"]))
    )
    first, second = (text and Recipe.parse(text) for text in content["prologues"])
    plan._keep(
        replace(plan._with(**_options(content["options"])), epilogue=epilogue, prologues=(first, second))
    )
    plan.bind(**{name: _bound(**value) for name, value in content["bound"].items()})
    return plan


def _options(stored: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: stored[name] for name in ("tf32", "cc", "kernel_cc")}
    options |= {name: optional(enum, stored[name], name) for name, enum in ENUM_OPTIONS.items()}
    tile = dict(stored["tile"])
    if given := tile.get("math_instruction"):
        opclass = member(OpcodeClass, given["opcode_class"], "opcode_class")  # Nothing reads the rest.
        tile["math_instruction"] = MathInstruction(**given | {"opcode_class": opclass})
    return options | {"tile": read_tile(tile, TileDescription())}


def _activation(argument: float | None, name: str | None = None, recipe: str = "") -> Any:
    if name:
        return name if argument is None else (name, argument)
    steps = Recipe.parse(recipe)
    return steps if argument is None else (lambda x, value: steps(x, argument=value), argument)


def _bound(scalar: Any = None, state: Any = None, array: Any = None) -> Any:
    return State(**state) if state else _StoredArray(**array) if array else scalar


class _StoredVisitor(Visitor):
    """It has no examples, and allocates all its outputs."""

    def __init__(
        self, recipe: str, inputs: Mapping[str, str], outputs: Mapping[str, str], ranks: Mapping[str, int]
    ) -> None:
        self.inputs, self.outputs, self.allocated = tuple(inputs), tuple(outputs), tuple(outputs)
        self.examples = dict.fromkeys(inputs)
        self._floats = {name for name, kind in inputs.items() if kind == "float"}
        types = [(name, kind) for name, kind in inputs.items() if kind not in _SCALARS]
        self.declared = {name: Declared(as_dtype(kind, name)) for name, kind in [*types, *outputs.items()]}
        self.fn = _with_ranks(Recipe.parse(recipe), tuple(ranks.get(name) for name in outputs))

    def bind(
        self, C: Any, D: Any, alpha: Any, beta: Any, visitor_args: Any
    ) -> tuple[Any, dict[str, Any], Any]:
        """An output is new, even if an input has its name."""
        variant, args, out = super().bind(C, D, alpha, beta, visitor_args)
        return variant, args, (None,) * len(out)

    def function(
        self, variant: None, shape: Shape, args: Mapping[str, Any], out: tuple[Layout | None, ...]
    ) -> Function:
        return self.fn


def _with_ranks(recipe: Recipe, ranks: tuple[int | None, ...]) -> Function:
    """A reduction keeps its axes, but for leading ones that its example lacked."""

    def epilogue(accum: Any, /, **inputs: Any) -> tuple[Any, ...]:
        values = zip(recipe(accum, **inputs), ranks, strict=True)
        return tuple([value if rank is None else with_rank(value, rank) for value, rank in values])

    return epilogue


class _StoredArray(State):
    """A bound array's contents. Being a `State`, it is put beside the operands at the first run."""

    def __init__(
        self, dtype: str, shape: list[int], order: list[int], blocks: Any, writable: bool, data: str
    ) -> None:
        super().__init__(shape, dtype)
        assert self.dtype
        self._order, self._blocks, self.writable = order, blocks, writable
        bits = np.frombuffer(base64.b64decode(data, validate=True), f"<u{self.dtype.size}")
        self._values = bits.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def layout(self, operands: Mapping[str, Layout]) -> Layout:
        dense = super().layout(operands)
        return Layout.dense(dense.dtype, dense.shape, dense.gpu, self._order)

    def values(self, name: str, layout: Layout) -> np.ndarray[Any, Any]:
        return self._values

    def argument(self, array: Any) -> Any:
        return blocked(array, self._blocks, tuple(range(len(self._blocks)))) if self._blocks else array
