"""Each kind of row as one set of random arrays, with our call on them and PyTorch's equivalents."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import falchion as fl
from falchion.cli.bench.epilogues import EPILOGUES
from falchion.cli.bench.workloads import Row

_BLOCK = 128  # Of the values that share a scale.
# The types of the operands and of the result.
_DTYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "f16": (torch.float16, torch.float16),
    "e4m3": (torch.float8_e4m3fn, torch.bfloat16),
    "int8": (torch.int8, torch.int32),
    "tf32": (torch.float32, torch.float32),
    "f32": (torch.float32, torch.float32),
    "f64": (torch.float64, torch.float64),
}


class RowCall(NamedTuple):
    ours: partial[Any]  # It has `out`.
    inputs: tuple[Tensor, ...]  # As PyTorch takes them, with any prologue already applied.
    eager: Callable[..., Any]  # Takes the inputs. In f64 it is the reference.
    peers: dict[str, Callable[..., Any]]  # Likewise. One that refuses the row raises when it is called.
    terms: int  # The most products that go into one accumulator.
    plain: partial[Any] | None = None  # Ours without the epilogue, or without the scales.
    unread_bytes: int = 0  # How much less than `inputs` our call must read.


class Arrays:
    """Makes a row's arrays, from one seeded generator."""

    def __init__(self, row: Row, device: str) -> None:
        self.device, (self.dtype, self.result_dtype) = device, _DTYPES[row.type]
        self.seeded: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def random(self, *shape: int) -> Tensor:
        if self.dtype is torch.int8:
            return torch.randint(-128, 128, shape, dtype=self.dtype, **self.seeded)
        drawn = torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype
        return torch.randn(shape, dtype=drawn, **self.seeded).to(self.dtype)

    def matrix(self, order: str, *shape: int) -> Tensor:
        return self.random(*shape) if order == "r" else self.random(*shape[:-2], shape[-1], shape[-2]).mT

    def result(self, *shape: int) -> Tensor:
        """A vector is a reduction's, and so is f32."""
        dtype = self.result_dtype if len(shape) > 1 else torch.float32
        return torch.empty(shape, dtype=dtype, device=self.device)


def make_call(row: Row, new: Arrays) -> RowCall:
    if row.conv:
        return (_masked if row.suite == "prologue.masks" else _convolution)(row, new)
    if row.suite.startswith("prologue."):
        return _quantised(row, new)
    call = (_grouped if row.suite.endswith("grouped") else _fused if row.epilogue else _gemm)(row, new)
    if row.suite.startswith("fp8."):
        return _with_block_scales(call, new)
    return _with_4_bit_weights(call) if row.suite.startswith("int4.") else call


def _gemm(row: Row, new: Arrays) -> RowCall:
    *batch, m, n, k = row.shape
    a, b = new.matrix(row.layout[0], *batch, m, k), new.matrix(row.layout[1], *batch, k, n)
    out = new.result(*batch, m, n)
    ours = partial(fl.matmul, a, b, out=out, precision="tf32" if row.type == "tf32" else None)
    return RowCall(ours, (a, b), torch.matmul, _gemm_peers(row, out), k)


def _gemm_peers(row: Row, out: Tensor) -> dict[str, Callable[..., Any]]:
    """Each writes to its own array like `out`."""
    peers: dict[str, Callable[..., Any]]
    if row.type == "int8":
        peers = {"_int_mm": torch._int_mm}
    elif row.type == "e4m3":
        one = torch.ones((), device=out.device)
        peers = {"_scaled_mm": partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=out.dtype)}
    else:
        peers = {name: partial(_blas, name.lower(), row.type == "tf32") for name in ("cuBLAS", "cuBLASLt")}
    return {name: partial(peer, out=torch.empty_like(out)) for name, peer in peers.items()}


def _blas(library: str, tf32: bool, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    precision = torch.get_float32_matmul_precision()
    preferred = torch.backends.cuda.preferred_blas_library()
    try:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cuda.preferred_blas_library(library)
        return torch.mm(a, b, out=out) if a.ndim == 2 else torch.bmm(a, b, out=out)
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cuda.preferred_blas_library(preferred)


def _fused(row: Row, new: Arrays) -> RowCall:
    (m, n, k), epilogue, plain = row.shape, EPILOGUES[str(row.epilogue)], _gemm(row, new).ours
    a, b = plain.args
    b /= math.sqrt(k)  # Keeps accumulators near 1, where activations are nonlinear and a bias matters.
    shapes = {"mn": (m, n), "mh": (m, n // 2), "m": (m,), "n": (n,)}
    args = {name: new.random(*shapes[axes]) for name, axes in epilogue.arguments.items()}
    outs = tuple(new.result(*shapes[axes]) for axes in epilogue.results)
    ours = partial(plain, epilogue=epilogue.ours, args=args, out=outs if len(outs) > 1 else outs[0])
    peers = {"eager": epilogue.eager} | ({"cuBLASLt": epilogue.cublaslt} if epilogue.cublaslt else {})
    return RowCall(ours, (a, b, *args.values()), epilogue.eager, peers, k, plain)


def _grouped(row: Row, new: Arrays) -> RowCall:
    """The rows are split unevenly among the groups."""
    groups, m, n, k = row.shape
    a, b = new.matrix(row.layout[0], m, k), new.matrix(row.layout[1], groups, k, n)
    shares = (0.25 + torch.rand(groups, **new.seeded)).cumsum(0)
    ends = (shares / shares[-1] * m).round().int()
    ours = partial(fl.grouped_matmul, a, b, offsets=ends, out=new.result(m, n))
    peers = {"_grouped_mm": lambda a, b, ends: torch._grouped_mm(a, b, offs=ends)}
    return RowCall(ours, (a, b, ends), _group_by_group, peers, k)


def _group_by_group(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    ranges = itertools.pairwise([0, *map(int, ends.tolist())])
    return torch.cat([a[begin:end] @ matrix for (begin, end), matrix in zip(ranges, b, strict=True)])


def _with_block_scales(call: RowCall, new: Arrays) -> RowCall:
    """The scales are in the order that `_scaled_mm` needs, and a weight's are shared by 128 columns."""
    (a, b, *ends), out = call.inputs, call.ours.keywords["out"]
    m, (*groups, k, n) = len(a), b.shape
    a_scales = (0.5 + torch.rand((k // _BLOCK, m), **new.seeded)).T
    b_scales = (0.5 + torch.rand((*groups, n // _BLOCK, k // _BLOCK), **new.seeded)).mT
    operands = fl.scaled(a, a_scales, (1, _BLOCK)), fl.scaled(b, b_scales, (_BLOCK, _BLOCK))

    def eager(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *ends: Tensor) -> Any:
        a_scales, b_scales = (x.repeat_interleave(_BLOCK, -1) for x in (a_scales, b_scales))
        return call.eager(a * a_scales, b * b_scales.repeat_interleave(_BLOCK, -2), *ends)

    peers: Any = {"_scaled_mm": partial(torch._scaled_mm, out_dtype=out.dtype, out=torch.empty_like(out))}
    ours = partial(call.ours.func, *operands, **call.ours.keywords)
    plain = partial(call.ours, out=torch.empty_like(out))
    return RowCall(ours, (a, b, a_scales, b_scales, *ends), eager, {} if ends else peers, k, plain)


def _with_4_bit_weights(call: RowCall) -> RowCall:
    """The peers get the weights dequantised. Our own bf16 kernel is the peer of a grouped row."""
    (a, b, *ends), function, keywords = call.inputs, call.ours.func, call.ours.keywords
    weights = fl.quantize(b.mT, "uint4", (1, _BLOCK))
    b, spare = weights.dequantize(b.dtype).mT, torch.empty_like(keywords["out"])
    unquantised = {"our bf16": lambda a, b, ends: function(a, b, offsets=ends, out=spare)}
    stored_bytes = b.numel() // 2 + weights.scales.nbytes + weights.zeros.nbytes
    return call._replace(
        ours=partial(function, a, weights.mT, **keywords),
        inputs=(a, b, *ends),
        peers=unquantised if ends else call.peers,
        unread_bytes=b.nbytes - stored_bytes,
    )


def _quantised(row: Row, new: Arrays) -> RowCall:
    """int8 weights with a scale per column, or int4 with one per block. The peers get them dequantised."""
    (m, n, k), bits = row.shape, 4 if row.suite.endswith("int4") else 8
    block, limit = _BLOCK if bits == 4 else k, 2 ** (bits - 1)
    w = torch.randint(-limit, limit, (n, k), dtype=torch.int8, **new.seeded)
    scales = ((torch.rand((n, math.ceil(k / block)), **new.seeded) + 1) / limit).to(new.dtype)
    stored: tuple[Any, Any] = w.T, scales.T
    if bits == 4:
        stored = fl.packed((w[:, 0::2] & 15 | w[:, 1::2] << 4).T, "int4", 0), fl.blocked(scales.T, block, 0)
    a, b, out = new.random(m, k), (w * scales.repeat_interleave(block, 1)[:, :k]).T, new.result(m, n)
    ours = partial(fl.matmul, a, stored[0], prologue_b=lambda w, s: w * s, args={"s": stored[1]}, out=out)
    return RowCall(
        ours, (a, b), torch.matmul, _gemm_peers(row, out), k, unread_bytes=n * k * (16 - bits) // 8
    )


def _convolution(row: Row, new: Arrays) -> RowCall:
    batch, side, channels, filters, taps, stride, padding = row.shape
    x, w = (batch, channels, *row.in_2d(side)), (filters, channels // row.groups, *row.in_2d(taps))
    y = batch, filters, *row.in_2d(row.output_side)
    kinds: dict[Any, tuple[Any, ...]] = {  # The function, its operands, its result and its terms.
        "fprop": (fl.conv2d, x, w, y, channels // row.groups * taps**row.axes),
        "dgrad": (fl.conv2d_dgrad, y, w, x, filters // row.groups * taps**row.axes),
        "wgrad": (fl.conv2d_wgrad, y, x, w, batch * row.output_side**row.axes),
    }
    function, first, second, result, terms = kinds[row.conv]
    order, tf32 = torch.channels_last if row.layout == "nhwc" else torch.contiguous_format, row.type == "tf32"
    a, b = (new.random(*shape).contiguous(memory_format=order) for shape in (first, second))
    out = torch.empty_like(new.result(*result), memory_format=order)
    b /= math.sqrt(terms)  # Keeps results near 1, well within f16.
    operands = (a, b) if row.conv == "fprop" else (a, b, result)
    geometry = {"stride": row.in_2d(stride), "padding": row.in_2d(padding, 0), "groups": row.groups}
    plain = partial(function, *operands, **geometry, out=out)
    plain = partial(plain, precision="tf32") if tf32 else plain
    unread_bytes = 0
    if taps < stride and row.conv != "dgrad":  # The filter skips pixels of x.
        unread_bytes = batch * channels * (side**2 - min(side, row.output_side * taps) ** 2) * a.itemsize
    if not row.epilogue:
        eager = partial(_convolve, row, out)
        cudnn = partial(with_cudnn, eager, tf32=tf32)
        return RowCall(plain, (a, b), eager, {"cuDNN": cudnn}, terms, None, unread_bytes)
    args = {"bias": new.random(filters, 1, 1), "residual": new.random(*y).contiguous(memory_format=order)}
    ours = partial(plain, epilogue=_bias_residual_relu, args=args, out=torch.empty_like(out))
    eager = partial(_eager_block, row)
    peers: Any = {"cuDNN": partial(with_cudnn, eager), "cuDNN fused": partial(with_cudnn, _fused_block, row)}
    return RowCall(ours, (a, b, *args.values()), eager, peers, terms, plain, unread_bytes)


def _masked(row: Row, new: Arrays) -> RowCall:
    """Two bit masks on the weights' mantissas, under a flag. The peer is our convolution without them."""
    call = _convolution(row, new)
    (x, w), plain = call.inputs, call.ours
    bits = w.view(torch.int16)
    zeros, ones = (torch.empty_like(bits).random_(128, generator=new.seeded["generator"]) for _ in range(2))
    unmasked = partial(fl.conv2d, **plain.keywords)
    return call._replace(
        ours=partial(plain, prologue_b=_stuck_bits, args={"zeros": zeros, "ones": ones, "enabled": True}),
        inputs=(x, ((bits & ~zeros) | ones).view(w.dtype)),
        peers={"unmasked": partial(unmasked, out=torch.empty_like(plain.keywords["out"]))},
    )


def _stuck_bits(w: Any, zeros: Any, ones: Any, enabled: Any) -> Any:
    bits = w.bitcast("i16")
    return fl.where(enabled, (bits & ~zeros) | ones, bits).bitcast(w.dtype)


def _bias_residual_relu(accum: Any, bias: Any, residual: Any) -> Any:
    return fl.relu(accum + bias + residual)


def _convolve(row: Row, result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`result` gives only its shape and layout."""
    stride, padding = row.in_2d(row.shape[-2]), row.in_2d(row.shape[-1], 0)
    if row.conv == "fprop":
        return functional.conv2d(a, b, None, stride, padding, groups=row.groups)
    wanted = [row.conv == "dgrad", row.conv == "wgrad", False]
    x, w = (result.to(a.dtype), b) if wanted[0] else (b, result.to(a.dtype))
    backward = torch.ops.aten.convolution_backward
    gradients: tuple[Tensor, ...] = backward(
        a, x, w, None, stride, padding, [1, 1], False, [0, 0], row.groups, wanted
    )
    return gradients[wanted.index(True)]


def _eager_block(row: Row, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return functional.conv2d(x, w, bias.flatten(), *row.shape[-2:]).add_(residual).relu_()


def _fused_block(row: Row, x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    stride, padding = ([value] * 2 for value in row.shape[-2:])
    return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias.flatten(), stride, padding, [1, 1], 1)


def with_cudnn(
    function: Callable[..., Any], *arguments: Any, benchmark: bool = True, tf32: bool = False
) -> Any:
    """Calls `function` with cuDNN choosing its kernels by timing them."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=tf32):
        return function(*arguments)
