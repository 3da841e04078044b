"""The functions of `fl.jax`: each records its epilogue, and binds the primitive."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from falchion.core.dtypes import as_dtype
from falchion.core.errors import ArgumentTypeError
from falchion.fusion.recipe import record
from falchion.fusion.value import Value
from falchion.jax.calls import Call
from falchion.ops.arguments import checked_args
from falchion.ops.conv import Padding, Pair, rules
from falchion.ops.gemm import MATMUL
from falchion.ops.grouped import GROUPED_MATMUL
from falchion.ops.operator import Operator

Epilogue = Callable[..., Any] | None
Args = Mapping[str, Any] | None


def matmul(
    a: Any, b: Any, *, epilogue: Epilogue = None, args: Args = None, precision: str | None = None
) -> Any:
    """`fl.matmul(a, b)`. Gradients reach the operands and every float array in `args`."""
    return _call(MATMUL, (a, b), epilogue, args, precision)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    epilogue: Epilogue = None,
    args: Args = None,
    precision: str | None = None,
) -> Any:
    """`fl.grouped_matmul(a, b, offsets=offsets)`, with groups that split M or K."""
    offsets = jnp.asarray(offsets) if isinstance(offsets, list | tuple) else offsets
    return _call(GROUPED_MATMUL, (a, b, offsets), epilogue, args, precision)


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    layout: str = "NHWC",
    epilogue: Epilogue = None,
    args: Args = None,
    precision: str | None = None,
) -> Any:
    """`fl.conv2d(x, w)`: by default x is NHWC, and w is (filters, height, width, channels in a group)."""
    padding = str(padding).lower() if str(padding) in ("SAME", "VALID") else padding  # As JAX spells them.
    operator = rules("fprop", (), None, stride, padding, dilation, groups, layout)
    return _call(operator, (x, w), epilogue, args, precision)


def _call(operator: Operator, operands: Any, epilogue: Epilogue, args: Args, precision: Any) -> Any:
    args = checked_args(epilogue, args)
    if not isinstance(precision, str | None):
        raise ArgumentTypeError(f"precision is {precision!r}; expected None or a name, such as 'tf32'")
    args = {name: x.item() if isinstance(x, np.generic) else x for name, x in args.items()}
    scalars = {name: x for name, x in args.items() if isinstance(x, int | float)}
    named = {name: _array(x, f"args[{name!r}]") for name, x in args.items() if name not in scalars}
    operands = [_array(x, name) for x, name in zip(operands, operator.operands, strict=True)]
    recipe = None
    if epilogue is not None:
        plain = Call(operator, precision=precision)
        accum = plain.read(plain.layouts(operands)).request().trace.tape().builder.accum
        examples = {name: (x.shape, as_dtype(x.dtype, f"args[{name!r}]")) for name, x in named.items()}
        kinds = {name: next(t for t in (bool, int, float) if isinstance(x, t)) for name, x in scalars.items()}
        try:
            recipe = record(epilogue, {**examples, **kinds}, (accum.shape, accum.dtype))
        except TypeError as error:
            if Value.__module__ not in str(error):  # JAX names the type that it refuses.
                raise
            raise ArgumentTypeError(
                "the epilogue calls a function of JAX; expected Falchion's, such as fl.tanh for jnp.tanh"
            ) from error
    constants = tuple([(name, repr(x), x) for name, x in scalars.items()])
    results = Call(operator, recipe, tuple(named), constants, precision)(
        *_alike([*operands, *named.values()])
    )
    return results[0] if recipe is None or recipe.single else tuple(results)


def _array(x: Any, name: str) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}; expected a JAX or NumPy array")
    return jnp.asarray(x)


def _alike(arrays: list[Any]) -> list[Any]:
    """Under `shard_map` all must vary over the same axes, so that a shared array's gradient is summed."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    lacking = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, lacking, strict=True)
    ]
