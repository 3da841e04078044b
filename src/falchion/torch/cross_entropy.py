"""A language model's head and loss, computed a chunk of tokens at a time.

A chunk's GEMM stores its logits and their softmax statistics. A pass turns the logits into their gradient in
place, and two more GEMMs take that to x and the weight. So the forward pass makes the gradients, and the
backward pass only scales them.
"""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.problem import MAX_EXTENT
from falchion.core.tensor import ceil_div, round_up
from falchion.fusion import functions as fl
from falchion.ops.gemm import as_matrix, matmul
from falchion.torch.calls import check_tensors, fx_node
from falchion.torch.checks import INTEGER_TYPES, check_device, check_linear, exceeds
from falchion.torch.gradients import check_first_order
from falchion.torch.registry import define
from falchion.torch.sites import device_of, gpu_precision

# Each chunk reads, adds to and rounds the weight's gradient, so there are few,
MOST_CHUNKS = 4
# and if the batch allows, they are long enough to hide that traffic.
FEWEST_TOKENS = 1024
_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target, ...)`, a chunk of tokens at a time.

    target   class indices, with x's leading axes. One that is out of range gives a loss of NaN
    softcap  replaces each logit z by `softcap * tanh(z / softcap)`
    """
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction is {reduction!r}; expected one of {list(_REDUCTIONS)}")
    if not isinstance(ignore_index, numbers.Integral):
        raise ArgumentTypeError(f"ignore_index is {ignore_index!r}; expected an int")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= label_smoothing <= 1):
        raise ArgumentError(f"label_smoothing is {label_smoothing!r}; expected a number from 0 to 1")
    if softcap is not None and not (isinstance(softcap, numbers.Real) and 0 < softcap < math.inf):
        raise ArgumentError(f"softcap is {softcap!r}; expected None or a positive number")
    given = x, weight, bias, target, int(ignore_index), reduction, float(label_smoothing), float(softcap or 0)
    if tracer := check_tensors({"x": x, "weight": weight, "target": target, "bias": bias}, ("bias",)):
        return fx_node(tracer, LINEAR_CROSS_ENTROPY, given)
    return LINEAR_CROSS_ENTROPY(*given)


def _capped(z: Any, softcap: Any) -> Any:
    return z if softcap is None else softcap * fl.tanh(z / softcap)


def logits_epilogue(dtype: torch.dtype, accum: Any, bias: Any = None, softcap: Any = None) -> Any:
    """The logits, then `top` and `rest` of each row, such that `log_softmax(z)` is `z - top - rest`.

    Their sum is the logsumexp, in which a large `top` would absorb `rest`.
    """
    logits = (accum if bias is None else accum + bias).astype(dtype)
    z = _capped(logits, softcap)
    return logits, fl.max(z, -1), fl.shifted_logsumexp(z, -1)


def _logits_gradient(
    with_sum: bool,
    _: Any,
    z: Any,
    top: Any,
    rest: Any,
    target: Any,
    scale: Any,
    softcap: Any = None,
    smoothing: Any = None,
) -> Any:
    if softcap is not None:
        tanh = fl.tanh(z / softcap)
        z, scale = softcap * tanh, scale * (1 - tanh * tanh)
    wanted = fl.where(fl.index(-1) == target, 1.0, 0.0)
    if smoothing is not None:
        wanted = wanted * (1 - smoothing) + smoothing / z.shape[-1]
    d = (fl.exp(z - top - rest) - wanted) * scale
    return (d, fl.sum(d, 0)) if with_sum else (d,)


def _gemm(a: Tensor, b: Tensor, out: Any, epilogue: Any = None, **args: Any) -> None:
    precision = gpu_precision(a) if a.is_cuda else None
    matmul(a, b, out=out, epilogue=epilogue, args=args, precision=precision, device=device_of(a))


def _elementwise(z: Tensor, epilogue: Any, *sums: Tensor, **args: Any) -> None:
    """In place. A GEMM with K = 0 runs only its epilogue."""
    _gemm(z[:, :0], z[:0], (z, *sums), epilogue, z=z, **args)


def _mean_gaps(z: Tensor, top: Tensor, out: Tensor, **capping: float) -> None:
    """Each row's mean of `top - z`. A mean of large logits, taken before `top` is known, would cancel."""

    def epilogue(_: Any, z: Any, top: Any, softcap: Any = None) -> Any:
        return fl.sum((top - _capped(z, softcap)) * (1 / z.shape[-1]), -1)

    _gemm(z[:, :0], z[:0], out, epilogue, z=z, top=top[:, None], **capping)


def long_chunks(tokens: int, hidden: int) -> int:
    """How many chunks the batch has room for, if each is to hide its update of the weight's gradient."""
    return tokens // max(1, min(hidden, FEWEST_TOKENS))


def _chunk_tokens(tokens: int, hidden: int) -> int:
    step = ceil_div(tokens, max(2, min(MOST_CHUNKS, long_chunks(tokens, hidden))))
    return round_up(step, 128) if step > FEWEST_TOKENS else step  # Whole tiles.


def _add_weight_gradient(dweight: Tensor, dlogits: Tensor, x: Tensor, is_first: bool, **factor: Any) -> None:
    def epilogue(accum: Any, earlier: Any = None, factor: Any = None) -> Any:
        total = accum if earlier is None else accum + earlier
        return total if factor is None else total * factor

    _gemm(dlogits.T, x, dweight, epilogue, **({} if is_first else {"earlier": dweight}), **factor)


def _by_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    target: Tensor,
    scale: Tensor,
    wanted: Sequence[bool],
    defers: bool,
    smoothing: float,
    softcap: float,
) -> tuple[Tensor, ...]:
    """Each token's loss, and the wanted gradients of `(losses * scale).sum()`. The others are empty.

    If it `defers`, the weight's lacks the last chunk's part, and that chunk's dlogits are the last result.
    """
    losses, dx, dweight, dbias, nothing = _allocate(x, weight, bias, target, scale, wanted)
    tokens, words, step = len(x), len(weight), _chunk_tokens(*x.shape)
    if not tokens:
        return losses, dx, dweight.zero_(), dbias.zero_(), nothing
    capping = {"softcap": softcap} if softcap else {}
    options = capping | ({"smoothing": smoothing} if smoothing else {})
    forward, biased = partial(logits_epilogue, x.dtype), capping | ({} if bias is None else {"bias": bias})

    buffer = x.new_empty(step, round_up(words, 64))[:, :words]  # Rows begin on cache lines.
    top, rest, mean_gaps = (scale.new_empty(tokens) for _ in range(3))
    picked = x.new_empty(tokens, 1)
    by_token = {"top": top, "rest": rest, "target": target.int(), "scale": scale}
    dbias_parts = dbias.new_empty(ceil_div(tokens, step), len(dbias))
    for start, dbias_part in zip(range(0, tokens, step), dbias_parts, strict=True):
        rows, logits = slice(start, start + step), buffer[: tokens - start]
        _gemm(x[rows], weight.T, (logits, top[rows], rest[rows]), forward, **biased)
        torch.gather(logits, 1, target[rows, None], out=picked[rows])
        if smoothing:
            _mean_gaps(logits, top[rows], mean_gaps[rows], **capping)
        if any(wanted):
            by_row = {name: column[rows, None] for name, column in by_token.items()}
            backward = partial(_logits_gradient, wanted[2])
            _elementwise(logits, backward, *[dbias_part] * wanted[2], **by_row, **options)
        if wanted[0]:
            _gemm(logits, weight, dx[rows])
        if wanted[1] and not (defers and rows.stop >= tokens):
            _add_weight_gradient(dweight, logits, x[rows], not start)

    _mean_gaps(picked, top, losses, **capping)
    if smoothing:
        losses.mul_(1 - smoothing).add_(mean_gaps, alpha=smoothing)
    losses += rest
    torch.sum(dbias_parts, 0, out=dbias)
    return losses, dx, dweight, dbias, logits if defers else nothing


def _allocate(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, scale: Tensor, wanted: Sequence[bool], *_: Any
) -> tuple[Tensor, ...]:
    dx, dweight = x.new_empty(x.shape if wanted[0] else 0), x.new_empty(weight.shape if wanted[1] else 0)
    dbias = scale.new_empty(weight.shape[0] if wanted[2] else 0)
    return scale.new_empty(scale.shape), dx, dweight, dbias, x.new_empty(0)


BY_CHUNKS = define(
    "cross_entropy_chunks(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor scale, bool[] wanted, "
    "bool defers, float smoothing, float softcap) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _by_chunks,
    fake=_allocate,
)


def _check(x: Tensor, weight: Tensor, bias: Any, target: Tensor) -> None:
    check_linear(x, weight, bias)
    check_device(x, target, ("x", "target"))
    if target.dtype not in INTEGER_TYPES:
        raise ArgumentTypeError(f"target has type {target.dtype}; expected class indices, as integers")
    if x.itemsize == 1:
        raise ArgumentTypeError(f"x has type {x.dtype}; expected a type of 16 bits or more")
    if target.shape != x.shape[:-1]:
        raise ArgumentError(f"target has shape {tuple(target.shape)}; expected {tuple(x.shape[:-1])}")
    if weight.shape[0] == 0:
        raise ArgumentError(f"weight has shape {tuple(weight.shape)}; expected at least one class")
    for name, count, what in (("weight", weight.shape[0], "classes"), ("x", target.numel(), "tokens")):
        if exceeds(count):
            raise ArgumentError(f"{name} has {count} {what}; expected at most {MAX_EXTENT}")


class _Call(NamedTuple):
    """The operator's arguments."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    reduction: str
    smoothing: float
    softcap: float

    def run(
        self, wanted: Sequence[bool], dloss: Any = None, defers: bool = False
    ) -> tuple[Tensor, Any, Tensor]:
        """The loss, the wanted gradients of x, weight and bias times `dloss`, and any deferred dlogits."""
        x, weight, bias, target, ignore_index, reduction, *options = self
        _check(x, weight, bias, target)
        target = target.long()
        counts, classes = target != ignore_index, target.clamp(0, weight.shape[0] - 1)
        ones = counts.to(torch.promote_types(x.dtype, torch.float32))
        divisor = ones.sum() if reduction == "mean" else 1
        ones = ones.where(classes == target, math.nan)
        scale = torch.where(counts, (ones if dloss is None else ones * dloss) / divisor, 0)
        with torch._C._AutoDispatchBelowAutograd():
            losses, dx, dweight, dbias, dlogits = BY_CHUNKS(
                as_matrix(x), weight, bias, classes.flatten(), scale.flatten(), wanted, defers, *options
            )
        losses = torch.where(counts, losses.view(target.shape) * ones, 0)
        gradients = (
            dx.view(x.shape) if wanted[0] else None,
            dweight if wanted[1] else None,
            dbias if wanted[2] else None,
        )
        return losses if reduction == "none" else losses.sum() / divisor, gradients, dlogits


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        call = _Call(*given)
        # Gradients are left to backward if each token has its own dloss, or if f16 needs loss scaling.
        is_early = call.reduction != "none" and call.x.dtype is not torch.float16
        wanted = [is_early and on for on in ctx.needs_input_grad[:3]]
        # The last chunk's GEMM can scale the weight's gradient, which saves a pass over it.
        defers = wanted[1] and _is_eager(call.x) and call.x.numel() > 0
        loss, gradients, dlogits = call.run(wanted, defers=defers)
        ctx.save_for_backward(call.x, call.weight, call.bias, call.target)
        ctx.options, ctx.early, ctx.deferred = given[4:], gradients if is_early else None, None
        if defers:
            x = as_matrix(call.x)
            ctx.deferred = dlogits, x[-len(dlogits) :].clone(), len(dlogits) == len(x)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Any) -> Any:
        check_first_order("linear_cross_entropy")
        # The forward pass's gradients are scaled in place, so a second backward pass recomputes them.
        early, deferred, ctx.early, ctx.deferred = ctx.early, ctx.deferred, None, None
        if not early:
            _, gradients, _ = _Call(*ctx.saved_tensors, *ctx.options).run(ctx.needs_input_grad[:3], dloss)
        elif deferred:
            dx, dweight, dbias = early
            _add_weight_gradient(dweight, *deferred, factor=dloss)
            gradients = _scaled(dx, dloss), dweight, _scaled(dbias, dloss)
        else:
            gradients = [_scaled(gradient, dloss) for gradient in early]
        return *gradients, None, None, None, None, None


def _is_eager(x: Tensor) -> bool:
    """Whether a plain call may take it, since no tracer or FLOP counter waits for an operator."""
    return type(x) in (Tensor, torch.nn.Parameter) and not (x.is_meta or torch._C._len_torch_dispatch_stack())


def _scaled(gradient: Any, factor: Tensor) -> Any:
    """`mul_` would round the factor to the gradient's type."""
    if gradient is None:
        return None
    if not _is_eager(gradient):
        return (gradient.to(factor.dtype) * factor).to(gradient.dtype)
    _elementwise(as_matrix(gradient), lambda _, z, factor: (z * factor,), factor=factor)
    return gradient


LINEAR_CROSS_ENTROPY = define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "str reduction, float smoothing, float softcap) -> Tensor",
    lambda *given: _Call(*given).run([False] * 3)[0],
    _LinearCrossEntropy.apply,
)
