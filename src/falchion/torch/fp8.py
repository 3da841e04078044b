"""`precision="fp8"`: the layers' forward and backward GEMMs on block-scaled e4m3.

Every operand has its scales along the K of its GEMM: one for each 128 of the first operand, and one for each
128 x 128 of the second, which is a weight or a saved input. An MLP's epilogues quantise its hidden values. A
weight's gradient has the tokens as its K, so its operands take a pass each.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from falchion.core.errors import ArgumentError, ArgumentTypeError
from falchion.core.quantisation import FORMATS
from falchion.fusion import functions as fl
from falchion.ops.composite import split_operands
from falchion.ops.gemm import as_matrix
from falchion.ops.scaled import Scaled
from falchion.torch.activations import activated, gated_gradients, value_and_slope
from falchion.torch.checks import check_device
from falchion.torch.gradients import ACTIVATION_BACKWARD, check_first_order
from falchion.torch.quantisation_ops import QUANTIZE
from falchion.torch.recording import call_fused
from falchion.torch.registry import autocast

BLOCK = 128
_LARGEST = FORMATS["e4m3"].most
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def is_fp8(precision: Any) -> bool:
    if precision is not None and not (isinstance(precision, str) and precision.lower() == "fp8"):
        raise ArgumentError(f'precision is {precision!r}; expected None or "fp8"')
    return precision is not None


def checked_input(x: Tensor, **parameters: Any) -> Any:
    """As autocast converts it. The parameters keep their types, since they are quantised as they are."""
    for name, tensor in {"x": x, **parameters}.items():
        if tensor is not None:
            check_device(x, tensor, ("x", name))
            if tensor.dtype not in _TYPES:
                raise ArgumentTypeError(
                    f'{name} has type {tensor.dtype}; expected bf16, f16 or f32 with precision="fp8"'
                )
    return autocast(x)[0]


def _rows(x: Tensor, height: int = 1) -> Scaled:
    """Quantised in blocks of `height` rows by 128 columns."""
    values, scales = QUANTIZE(x.detach(), "e4m3", (height, BLOCK))
    return Scaled(values, scales, (height, BLOCK), None)


def _weights(w: Tensor) -> Scaled:
    return _rows(w, BLOCK)


def _saved(x: Tensor, is_wanted: bool) -> tuple[Any, Any]:
    """What a weight's gradient needs of its input, in half of the memory."""
    return tuple(QUANTIZE(x.detach().T, "e4m3", (BLOCK, BLOCK))) if is_wanted else (None, None)


def _weight_gradient(dz: Tensor, values: Any, scales: Any, weight: Tensor) -> Any:
    if values is None:
        return None
    return _gemm(_rows(dz.T), Scaled(values, scales, (BLOCK, BLOCK), None), weight.dtype)[0]


def _quantised_in_epilogue(value: Any, n: int) -> tuple[Any, Any]:
    """The values and the scales. Those are transposed, as the next mainloop reads them fastest."""
    runs = fl.reshape(value, (-1, n // BLOCK, BLOCK))
    scales = fl.maximum(fl.max(fl.abs(runs), -1, keepdims=True) * (1 / _LARGEST), 2.0**-126)
    values = fl.reshape(runs * (1 / scales), (-1, n))
    return values.astype("e4m3"), fl.permute(fl.reshape(scales.astype("f32"), (-1, n // BLOCK)), (1, 0))


def _gemm(
    a: Scaled,
    b: Scaled,
    dtype: torch.dtype,
    epilogue: Callable[..., Any] = lambda accum: [accum],
    quantises: int = 0,
    **args: Any,
) -> list[Any]:
    """`epilogue(a @ b.T + bias, **others)`. Its last `quantises` results are scaled operands."""
    n, name, operands, bias = b.shape[0], _TYPES[dtype], [a, b.mT], args.pop("bias", None)
    fused = 0 if n % BLOCK or not a.shape[0] * n else quantises
    n = int(n) if fused else 0

    def whole(accum: Any, /, **values: Any) -> Any:
        results = epilogue(accum, **values)
        stored = [x.astype(name) for x in results[: len(results) - fused]]
        return (*stored, *[part for x in results[len(stored) :] for part in _quantised_in_epilogue(x, n)])

    results = list(call_fused("matmul", operands, whole, split_operands(operands, args), {}, bias=bias))
    first = len(results) - quantises - fused
    if not fused:
        return results[:first] + [_rows(x) for x in results[first:]]
    pairs = zip(results[first::2], results[first + 1 :: 2], strict=True)
    return results[:first] + [Scaled(values, scales.T, (1, BLOCK), None) for values, scales in pairs]


def _needs(ctx: Any, trains: bool) -> list[bool]:
    """In a forward pass, PyTorch asks for gradients even under `no_grad`."""
    return [trains and needed for needed in ctx.needs_input_grad]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, activation: Any, dtype: Any, trains: bool) -> Any:
        needs = _needs(ctx, trains)
        count = 1 + (activation is not None and any(needs))
        y, *slope = _gemm(
            _rows(x), _weights(w), dtype, lambda z: value_and_slope(z, activation)[:count], bias=bias
        )
        ctx.save_for_backward(w, *_saved(x, needs[1]), slope[0] if slope else None)
        ctx.dtype = x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("linear")
        (w, values, scales, slope), needs = ctx.saved_tensors, ctx.needs_input_grad
        dz, dbias = ACTIVATION_BACKWARD(dy, slope, needs[2]) if slope is not None or needs[2] else (dy, None)
        dz = dy if slope is None else dz
        dx = _gemm(_rows(dz), _weights(w.T), ctx.dtype)[0] if needs[0] else None
        return dx, _weight_gradient(dz, values, scales, w), dbias, None, None, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, activation: Any, trains: bool
    ) -> Any:
        needs = _needs(ctx, trains)
        keeps_hidden, keeps_slope = needs[3], activation is not None and any(needs[:3])

        def epilogue(z: Any) -> Any:
            hidden, slope = value_and_slope(z, activation)
            return [hidden] * keeps_hidden + [slope] * keeps_slope + [hidden]

        *stored, hidden = _gemm(_rows(x), _weights(w1), x.dtype, epilogue, 1, bias=b1)
        inputs = *_saved(x, needs[1]), *_saved(stored[0] if stored else x, keeps_hidden)
        ctx.save_for_backward(w1, w2, stored[-1] if keeps_slope else None, *inputs)
        return _gemm(hidden, _weights(w2), x.dtype, bias=b2)[0]

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("mlp")
        (w1, w2, slope, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad
        dx = dw1 = db1 = None
        for_x, is_stored = needs[0], needs[1] or needs[2]

        def epilogue(dhidden: Any, slope: Any = None) -> Any:
            dz = dhidden if slope is None else fl.where(slope == 0, 0.0, dhidden * slope)
            return [dz] * (is_stored + for_x)

        if for_x or is_stored:
            args = {} if slope is None else {"slope": slope}
            dz = _gemm(_rows(dy), _weights(w2.T), dy.dtype, epilogue, int(for_x), **args)
            dx = _gemm(dz[-1], _weights(w1.T), dy.dtype)[0] if for_x else None
            dw1 = _weight_gradient(dz[0], inputs[0], inputs[1], w1)
            db1 = ACTIVATION_BACKWARD(dz[0], None, True)[1] if needs[2] else None
        db2 = ACTIVATION_BACKWARD(dy, None, True)[1] if needs[4] else None
        return dx, dw1, db1, _weight_gradient(dy, inputs[2], inputs[3], w2), db2, None, None


class _GatedMlp(torch.autograd.Function):
    """As in gated.py, the backward epilogue recomputes the hidden values."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: Any, trains: bool
    ) -> Any:
        needs, rows = _needs(ctx, trains), _rows(x)
        keeps_up = any(needs)

        def epilogue(up: Any, gate: Any) -> Any:
            return [up] * keeps_up + [activated(gate, activation) * up]

        (gate,) = _gemm(rows, _weights(w_gate), x.dtype)
        *up, hidden = _gemm(rows, _weights(w_up), x.dtype, epilogue, 1, gate=gate)
        ctx.save_for_backward(w_gate, w_up, w_down, gate, *up, *_saved(x, needs[1] or needs[2]))
        ctx.activation = activation
        return _gemm(hidden, _weights(w_down), x.dtype)[0]

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        check_first_order("gated_mlp")
        (w_gate, w_up, w_down, gate, up, values, scales), activation = ctx.saved_tensors, ctx.activation
        for_x, for_gate, for_up, for_down = ctx.needs_input_grad[:4]

        def epilogue(dhidden: Any, gate: Any, up: Any) -> Any:
            return gated_gradients(dhidden, gate, up, activation)[: 3 if for_down else 2]

        # Quantising here too would take seven outputs, whose staging leaves room only for small tiles.
        dgate, dup, *hidden = _gemm(_rows(dy), _weights(w_down.T), dy.dtype, epilogue, gate=gate, up=up)
        dw_down = _weight_gradient(dy, *_saved(hidden[0], True), w_down) if for_down else None
        del hidden
        dx = None
        if for_x:
            (dx,) = _gemm(_rows(dgate), _weights(w_gate.T), dy.dtype)
            (dx,) = _gemm(_rows(dup), _weights(w_up.T), dy.dtype, _plus, earlier=dx)
        dw_gate = _weight_gradient(dgate, values, scales, w_gate) if for_gate else None
        dw_up = _weight_gradient(dup, values, scales, w_up) if for_up else None
        return dx, dw_gate, dw_up, dw_down, None, None


def _plus(accum: Any, earlier: Any) -> Any:
    return [accum + earlier]


def _on_tokens(function: Any, x: Tensor, *others: Any) -> Any:
    y = function.apply(as_matrix(x), *others, torch.is_grad_enabled())
    return y.view(*x.shape[:-1], y.shape[1])


def linear(x: Tensor, weight: Tensor, bias: Any, activation: str | None, dtype: torch.dtype) -> Any:
    return _on_tokens(_Linear, x, weight, bias, activation, dtype)


def mlp(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, b2: Any, activation: str | None) -> Any:
    return _on_tokens(_Mlp, x, w1, b1, w2, b2, activation)


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, activation: str | None) -> Any:
    return _on_tokens(_GatedMlp, x, w_gate, w_up, w_down, activation)
