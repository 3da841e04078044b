"""An operation as the text of `operation.json`."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from falchion.arrays import READERS, Layout
from falchion.codegen.edits import survey
from falchion.core.dtypes import DType
from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.target import typical_target
from falchion.devices.cuda.context import LEGACY_STREAM
from falchion.devices.cuda.memory import get_pool
from falchion.emit.format import ENUM_OPTIONS, FORMAT, VERSION
from falchion.fusion.operations import as_number
from falchion.fusion.parameters import Role, named_parameters
from falchion.fusion.recipe import Example, record
from falchion.plans.bindings import State, slowest_first
from falchion.plans.environment import logger
from falchion.plans.linear_combination import ACTIVATIONS, Function, LinearCombination
from falchion.plans.operation import PlanOperation
from falchion.plans.options import Options
from falchion.plans.plan import Origin
from falchion.plans.tensors import layout_of
from falchion.plans.visitor import Visitor, as_values


def describe(op: Any, cc: Any) -> str:
    if not isinstance(op, PlanOperation):
        raise ArgumentTypeError(f"op is {op!r}; expected what a plan's construct or compile returns")
    if type(cc) is not int:
        raise ArgumentTypeError(f"cc is {cc!r}; expected a compute capability, such as plan.cc")
    origin: Origin = op.origin
    options, epilogue = origin.settings.options, origin.settings.epilogue
    options.choose(op.problem, op.target if cc == op.target.capability else typical_target(cc), False)
    for path in survey().edits:
        logger.warning("%s is not exported: it counts wherever FALCHION_KERNEL_PATH names its folder.", path)

    content: dict[str, Any] = {"format": FORMAT, "version": VERSION, "kind": origin.kind}
    content["arrays"] = {
        name: {"dtype": x.nibbles or x.dtype.name, "order": x.order} for name, x in origin.declared.items()
    }
    content["options"] = _options(options)
    examples: dict[str, Any] = {name: _example(origin, name) for name in origin.bound}
    if isinstance(epilogue, Visitor):
        content["visitor"] = _visitor(epilogue)
        examples = {name: _sizeless(epilogue.examples[name]) for name in epilogue.inputs} | examples
    else:
        content["activation"] = _activation(epilogue)
    content["prologues"] = [
        fn and _prologue(fn, f"prologue_{name}", origin.declared[name].dtype, examples)
        for name, fn in zip("AB", origin.settings.prologues, strict=True)
    ]
    content["bound"] = {name: _bound(origin, name) for name in origin.bound}
    return json.dumps(content, indent=1, default=lambda member: member.name) + "\n"


def _options(options: Options) -> dict[str, Any]:
    tile = asdict(options.tile)
    return {name: getattr(options, name) for name in ("tf32", "cc", "kernel_cc", *ENUM_OPTIONS)} | {
        "tile": {name: value for name, value in tile.items() if value is not None}
    }


def _recorded(fn: Function, what: str, first: DType, args: Mapping[str, Example | None]) -> str:
    """Types are known and sizes are not, so `fn` may read only the first. None is an unknown argument."""
    known = {name: example for name, example in args.items() if example}
    accum = ((1, 1), first) if len(known) == len(args) else None
    recipe = record(fn, known if accum else list(args), accum, Role(what, "its input"))
    if any(op == "expect" and detail[0] != "dtype" for op, _, detail in recipe.steps):
        raise ArgumentError(
            f"{what} reads the shape of a value, which an export cannot know; expected a bound scalar instead"
        )
    return recipe.text


def _activation(linear: LinearCombination) -> dict[str, Any]:
    fn = linear.activation
    name = next((name for name, known in ACTIVATIONS.items() if known is fn), None)
    if name:
        return {"name": name, "argument": linear.argument}
    args: dict[str, Any] = {} if linear.argument is None else {"argument": float}
    recipe = _recorded(lambda x, **given: fn(x, *given.values()), "the activation", linear.float_type, args)
    return {"recipe": recipe, "argument": linear.argument}


def _prologue(fn: Function, what: str, dtype: DType, examples: Mapping[str, Example | None]) -> str:
    named, takes_any = named_parameters(fn)
    names = [p.name for p in named if p.name in examples or p.default is p.empty]
    if takes_any:
        names += [name for name, example in examples.items() if example]
    return _recorded(fn, what, dtype, {name: examples.get(name) for name in names})


def _sizeless(value: Any) -> Example:
    return ((1, 1), value.dtype) if isinstance(value, Layout) else type(value)


def _example(origin: Origin, name: str) -> Example:
    value = origin.bound[name]
    if isinstance(value, list):
        raise ArgumentError(f"{name} is bound to a list; expected it to be left unbound, and given to run")
    if isinstance(value, State):
        return (1, 1), value.dtype or origin.declared[value.like or ""].dtype
    return _sizeless(layout_of(value, name)[1] if as_number(value) is None else value)


def _visitor(visitor: Visitor) -> dict[str, Any]:
    """Its recipe has the axes of each reduction, which a plan takes from the outputs that it is given."""

    def settled(accum: Any, /, **inputs: Any) -> tuple[Any, ...]:
        values = as_values(visitor.fn(accum, **inputs))
        return tuple(
            value(axis=visitor.reduced_axes[name], keepdims=True) if name in visitor.reduced_axes else value
            for name, value in zip(visitor.outputs, values, strict=True)
        )

    examples = {name: visitor.examples[name] for name in visitor.inputs}
    args = {name: (x.shape, x.dtype) if isinstance(x, Layout) else type(x) for name, x in examples.items()}
    return {
        "recipe": record(settled, args, (visitor.shape, visitor.accumulator)).text,
        "inputs": {
            name: x.dtype.name if isinstance(x, Layout) else type(x).__name__ for name, x in examples.items()
        },
        "outputs": {name: visitor.declared[name].dtype.name for name in visitor.outputs},
        "ranks": {name: len(visitor.examples[name].shape) for name in visitor.reduced_axes},
    }


def _bound(origin: Origin, name: str) -> dict[str, Any]:
    value = origin.bound[name]
    if as_number(value) is not None:
        return {"scalar": value}
    if isinstance(value, State):
        dtype = value.dtype and value.dtype.name
        return {"state": {"shape": value.shape, "dtype": dtype, "like": value.like, "fill": value.fill}}
    layout = layout_of(value, name)[1]
    order = slowest_first(layout.strides)
    data = _elements(value, name).transpose(order).astype(f"<u{layout.dtype.size}").tobytes()
    array: dict[str, Any] = {"dtype": layout.dtype.name, "shape": layout.shape, "order": order}
    array |= {
        "blocks": layout.encoding and layout.encoding.blocks,
        "writable": origin.bound._key(name).writable,
    }
    return {"array": array | {"data": base64.b64encode(data).decode()}}


def _elements(array: Any, name: str) -> np.ndarray[Any, Any]:
    """Their bits, on the host, once the work that is queued on the array is done."""
    kind, layout = layout_of(array, name)
    address, _, loan = READERS[type(array)](array, None)
    if layout.is_empty:
        return np.empty(layout.shape, np.uint8)
    if layout.gpu is None:
        return layout.view(address, (array, loan))
    stream = kind.current_stream(layout.gpu) if kind.current_stream else loan and loan.stream
    pool, (low, high) = get_pool(layout.gpu), layout.span
    host = np.empty(high - low, np.uint8)
    pool.download(host.ctypes.data, address + low, host.size, stream or LEGACY_STREAM)
    pool.context.synchronize(stream or LEGACY_STREAM)
    return layout.view(host.ctypes.data - low, host)
