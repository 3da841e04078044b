"""Reverse mode. A call's tangent is a linear primitive with only a transpose: the derived backward pass."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from falchion.arrays.encoded import swapped
from falchion.core.errors import ArgumentError
from falchion.fusion.backward import Pass
from falchion.fusion.gradient import ACCUM, dy_name
from falchion.fusion.recipe import Recipe, record
from falchion.fusion.tracer import Pretraced
from falchion.jax.calls import CALL, Call
from falchion.jax.scatter import JaxScatter
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.dispatch import MAX_PREPARED_CALLS
from falchion.ops.gemm import MATMUL
from falchion.ops.gradients import GradientPlan, as_argument, empty_shapes


@functools.lru_cache(maxsize=MAX_PREPARED_CALLS)
class _Plan(GradientPlan):
    """The gradient of a call on arrays like `forms`, for those at the positions `wanted`."""

    def __init__(self, call: Call, forms: tuple[Any, ...], wanted: tuple[int, ...]) -> None:
        name = call.operator.name
        if isinstance(call.epilogue, Pretraced) or name in ("conv2d_dgrad", "conv2d_wgrad"):
            raise ArgumentError(
                "a second derivative was asked for through an epilogue or a convolution; expected only "
                "fl.jax.matmul and grouped_matmul with no epilogue to have one"
            )
        if any(forms[at].dtype.itemsize == 1 for at in wanted):
            raise ArgumentError(
                f"fl.jax.{name} was asked for the gradient of an fp8 array, which would be rounded to fp8 "
                "with no scale, and so mostly to zero; expected 16 bits or more, or jax.lax.stop_gradient"
            )
        self.call, self.forms = call, forms
        recipe: Recipe = call.epilogue or record(lambda accum: accum)
        request = replace(call, epilogue=recipe).read(call.layouts(forms)).request()
        super().__init__(request, recipe, call.names, wanted)

    def __repr__(self) -> str:
        return repr(self.call)

    def run(self, step: Pass, arrays: Mapping[str, Any]) -> list[Any]:
        """Without the GEMM, it runs as one with K = 0."""
        names = tuple(step.epilogue.names)
        read = [as_argument(name, arrays[name]) for name in names]
        call = replace(self.call, epilogue=step.epilogue, names=names)
        if step.reruns_gemm:
            return call(*[arrays[x] for x in self.operands], *read)
        offsets = [arrays["%offsets"]] if self.gradient.splits_m else []
        shapes = empty_shapes(self.gradient.gemm_shape, offsets)
        dtype = self.gradient.accum_gradient_type.numpy
        empties = [jnp.zeros_like(arrays["%dy"], dtype, shape) for shape in shapes]
        operator = call.operator if offsets else MATMUL
        return replace(call, operator=operator, precision=None, transposed=(False, False))(
            *empties, *offsets, *read
        )

    def gradients(self, arrays: dict[str, Any], given: tuple[int, ...]) -> list[Any]:
        """`arrays` are the call's, what was saved, and the gradients of the results at `given`."""
        backward, gradient = self.backward(given), self.gradient
        arrays["%dy"] = arrays[dy_name(given[0])]
        forms = dict(zip(self.names, self.forms, strict=True))
        forms[ACCUM] = jax.ShapeDtypeStruct(gradient.shape, gradient.accum_gradient_type.numpy)
        if not math.prod(gradient.shape):
            return [None] * len(self.wanted)
        for step in backward.passes:
            arrays.update(zip(step.outputs, self.run(step, arrays), strict=True))
        found: dict[str, Any] = {}
        for name in sorted(gradient.wanted):  # Accum is the first.
            shape, dtype = forms[name].shape, forms[name].dtype
            total = self.total(backward, name, shape, arrays | found, JaxScatter())
            found[name] = (
                jnp.zeros_like(arrays["%dy"], dtype, shape) if total is None else total.astype(dtype)
            )
        return [
            found[self.names[at]] if at > 1 else self._of_operand(at, found[ACCUM], arrays)
            for at in self.wanted
        ]

    def _of_operand(self, side: int, dz: Any, arrays: Mapping[str, Any]) -> Any:
        call, offsets = self.call, [arrays[name] for name in self.operands[2:]]
        own = _View(self.forms[side], call.transposed[side])
        other = _View(arrays[self.operands[1 - side]], call.transposed[1 - side])

        def run(name: str, a: Any, b: Any, shape: Any = (), **keywords: Any) -> _View:
            _, operands, _, bind = DEFINITIONS[name]
            given = dict(zip(operands, (a, b, *offsets, shape), strict=False), out=None, args=None)
            a, b = (b.mT, a.mT) if own.is_transposed else (a, b)  # So that the result needs no transposing.
            precision = call.precision if dz.dtype == other.array.dtype else None
            transposed = a.is_transposed, b.is_transposed
            gemm = Call(bind(given | keywords)[0], None, (), (), precision, transposed, call.host_device)
            return _View(gemm(a.array, b.array, *offsets)[0], own.is_transposed)

        result = call.operator.gradient(run, side, _View(dz), other, own.shape)
        return (result.mT if own.is_transposed else result).dense().astype(own.array.dtype)


@dataclass(frozen=True)
class _View:
    """What an operator's gradient needs of an array. The kernel reads a transpose with no copy."""

    array: Any
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return swapped(self.array.shape) if self.is_transposed else tuple(self.array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "_View":
        return _View(self.array, not self.is_transposed)

    def dense(self) -> Any:
        return self.array.mT if self.is_transposed else self.array

    def reshape(self, *shape: Any) -> "_View":
        return self if shape == (self.shape,) else _View(self.dense().reshape(*shape))

    def sum(self, axes: Any) -> "_View":
        return _View(self.dense().sum(axes))

    def __getitem__(self, key: Any) -> "_View":
        return _View(self.dense()[key])


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    forms = tuple([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])
    wanted = tuple([at for at, x in enumerate(tangents) if not isinstance(x, ad.Zero) and _is_float(x)])
    plan = _Plan(call, forms, wanted) if wanted else None
    saved = plan.gradient.saved if plan else ()
    named = dict(zip(plan.names, arrays, strict=True)) if plan else {}
    results = plan.run(Pass(plan.forward, (), True), named) if plan and saved else call(*arrays)
    count = len(results) - len(saved)
    outputs = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[:count]]
    floats = tuple([at for at in range(count) if _is_float(results[at])])
    if plan and floats:
        named.update(zip(saved, results[count:], strict=True))
        named = {name: named[name] for name in plan.to_keep()}
        avals = tuple([outputs[at].aval for at in floats])
        given = [*named.values(), *[tangents[at] for at in wanted]]
        linear = TANGENT.bind(*given, plan=plan, names=tuple(named), floats=floats, avals=avals)
        for at, x in zip(floats, linear, strict=True):
            outputs[at] = x
    return results[:count], outputs


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _transpose(dys: Sequence[Any], *given: Any, plan: Any, names: Any, floats: Any, avals: Any) -> list[Any]:
    present = {at: dy for at, dy in zip(floats, dys, strict=True) if not isinstance(dy, ad.Zero)}
    arrays = dict(zip(names, given, strict=False)) | {dy_name(at): dy for at, dy in present.items()}
    gradients = plan.gradients(arrays, tuple(present)) if present else [None] * len(plan.wanted)
    return [None] * len(names) + gradients


def _refuse(*_: Any, **__: Any) -> Any:
    raise ArgumentError("fl.jax has no forward-mode derivatives; expected jax.grad, jax.vjp or jax.jacrev")


TANGENT = Primitive("falchion_tangent")
TANGENT.multiple_results = True
TANGENT.def_abstract_eval(lambda *_, avals, **__: avals)
TANGENT.def_impl(_refuse)
mlir.register_lowering(TANGENT, _refuse)
batching.primitive_batchers[TANGENT] = _refuse
ad.primitive_transposes[TANGENT] = _transpose
ad.primitive_jvps[CALL] = _jvp
