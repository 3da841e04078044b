"""`matmul` and its operator."""

import math
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

from falchion.core.config import Config
from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT, Matmul
from falchion.core.tensor import Tensor
from falchion.ops.composite import Composite, split_operands
from falchion.ops.dispatch import dispatch
from falchion.ops.operator import Operator, Sizes
from falchion.ops.prologues import Hooks


class _Matmul(Operator):
    name = "matmul"

    def __reduce__(self) -> str:
        return "MATMUL"  # It is told by identity, so a copied plan must have this one too.

    def describe(self, *operands: Tensor) -> tuple[Matmul, tuple[int, ...]]:
        a, b = operands

        def refusal(expected: str) -> ArgumentError:
            shapes = f"a of shape {operands[0].shape} by b of shape {operands[1].shape}"
            return ArgumentError(f"cannot multiply {shapes}; expected {expected}")

        if not a.shape or not b.shape:
            raise refusal("at least one axis each")
        rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
        if not rows:
            a = a.with_axes([(1, 0), *a.axes])
        if not columns:
            b = b.with_axes([*b.axes, (1, 0)])
        (m, k), (b_rows, n) = a.shape[-2:], b.shape[-2:]
        if k != b_rows:
            advice = " (b.T would fit)" if columns and k == n and len(b.shape) == 2 else ""
            raise refusal(f"as many columns in a, {k}, as rows in b, {b_rows}{advice}")
        if max(m, n, k) > MAX_EXTENT:
            raise refusal(f"at most {MAX_EXTENT} rows and columns")
        if len(a.shape) == len(b.shape) == 2:
            return Matmul(a, b), rows + columns
        if any(x != y and 1 not in (x, y) for x, y in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
            raise refusal("leading axes that broadcast together")
        batch = _batch(a.shape, b.shape)
        return Matmul(a.broadcast_to((*batch, m, k)), b.broadcast_to((*batch, k, n))), batch + rows + columns

    def result_shape(self, *shapes: Sizes) -> Sizes:
        a, b = shapes
        return *_batch(a, b), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())

    def flops(self, *shapes: Sizes) -> Any:
        return 2 * math.prod(self.result_shape(*shapes)) * shapes[0][-1]

    def gradient(self, run: Callable[..., Any], side: int, dy: Any, other: Any, shape: Sizes) -> Any:
        ranks = (len(shape), other.ndim) if side == 0 else (other.ndim, len(shape))
        dy = dy[..., None] if ranks[1] == 1 else dy
        dy = dy[..., None, :] if ranks[0] == 1 else dy
        if side == 0:
            a, b = dy, other[None] if other.ndim == 1 else other.mT
        else:
            a, b = other[:, None] if other.ndim == 1 else other.mT, dy
        if len(shape) <= 2:  # The batch joins K, so that it is summed before anything is rounded.
            return run(self.name, as_matrix(a.mT).mT, as_matrix(b)).reshape(shape)
        result = run(self.name, a, b)
        padded = (1,) * (result.ndim - len(shape)) + tuple(shape)
        broadcast = tuple(axis for axis, extent in enumerate(padded) if extent != result.shape[axis])
        return (result.sum(broadcast) if broadcast else result).reshape(shape)


def _batch(a: Sizes, b: Sizes) -> tuple[Any, ...]:
    """A symbolic size is never 1."""
    pairs = zip_longest(a[:-2][::-1], b[:-2][::-1], fillvalue=1)
    return tuple(y if type(x) is int and x == 1 else x for x, y in pairs)[::-1]


def as_matrix(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


MATMUL = _Matmul()


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
    prologue_a: Callable[..., Any] | None = None,
    prologue_b: Callable[..., Any] | None = None,
    args: Mapping[str, Any] | None = None,
    precision: str | None = None,
    config: Config | None = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """`epilogue(a @ b, **args)`, by numpy.matmul's shape rules, as the operands' kind of array.

    out        where the result goes; a tuple for several, in which None means "allocate"
    out_dtype  the result's type; a tuple for several
    epilogue   a function of the accumulator, whose other parameters are looked up in `args`
    prologue_a, prologue_b  likewise functions of the operands, whose results are multiplied in their place
    args       arrays and scalars; new values never cause a compile
    precision  "tf32", "3xtf32" or "fast_fp8"; by default none is lost
    config     a `Config`, whose missing fields are chosen
    device     "cuda", "cuda:N", "cpu", "emulator" or "emulator:smNN"
    stream     by default the current stream of the arrays' framework

    A call on GPU arrays returns once its kernels are queued. No gradients are recorded.
    """
    arrays = [a, b]
    if isinstance(a, Composite) or isinstance(b, Composite):
        args = split_operands(arrays, args)
    if prologue_a is not None or prologue_b is not None:
        functions = Hooks(epilogue, prologue_a, prologue_b)
        return dispatch(MATMUL, arrays, out, out_dtype, functions, args, precision, config, device, stream)
    return dispatch(MATMUL, arrays, out, out_dtype, epilogue, args, precision, config, device, stream)
