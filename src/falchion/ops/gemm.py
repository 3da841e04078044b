"""`matmul` and its shape rules."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

from falchion.core.config import Config
from falchion.core.errors import ArgumentError
from falchion.core.problem import MAX_EXTENT, Matmul
from falchion.core.tensor import Tensor
from falchion.ops.dispatch import dispatch
from falchion.ops.prologues import Hooks


class _Matmul:
    operands: tuple[str, ...] = ("a", "b")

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
        pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
        if any(x != y and 1 not in (x, y) for x, y in pairs):
            raise refusal("leading axes that broadcast together")
        batch = tuple(y if x == 1 else x for x, y in pairs)
        return Matmul(a.broadcast_to((*batch, m, k)), b.broadcast_to((*batch, k, n))), batch + rows + columns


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
    if prologue_a is not None or prologue_b is not None:
        return dispatch(
            MATMUL,
            [a, b],
            out,
            out_dtype,
            Hooks(epilogue, prologue_a, prologue_b),
            args,
            precision,
            config,
            device,
            stream,
        )
    return dispatch(MATMUL, [a, b], out, out_dtype, epilogue, args, precision, config, device, stream)
