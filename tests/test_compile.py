"""Every family compiles for every GPU that it serves, with no spill and no serialised wgmma."""

import functools
import os
import re

import numpy as np
import pytest
from helpers import program_for
from problem_helpers import K, M, N, problem

import falchion as fl
from falchion import tuner
from falchion.arrays import Layout
from falchion.codegen.families import FAMILIES
from falchion.codegen.headers import read_headers
from falchion.core.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U8
from falchion.core.target import typical_target
from falchion.devices.cuda import nvrtc
from falchion.lowering import lower


@functools.cache  # Problems share helper kernels.
def build_log(source, target):
    cubin, log = nvrtc.build(source, read_headers(source), target)
    assert cubin.startswith(b"\x7fELF")
    return log


def assert_compiles_cleanly(problem, capability, config=None):
    if capability not in nvrtc.compiler().capabilities and not os.environ.get("FALCHION_TEST_REQUIRE_SM70"):
        pytest.skip(f"this NVRTC does not compile for sm_{capability}")
    target = typical_target(capability)
    program = program_for(problem, target, config)
    for source in {launch.source for launch in program.launches}:
        log = build_log(source, target)
        assert not re.search(r"C75\d\d|warning", log), log
        local_memory = re.findall(r"(\d+) bytes (?:spill stores|spill loads|stack frame)", log)
        assert local_memory and set(local_memory) == {"0"}, log


def residual_sumsq(accum, r):
    d = accum + r
    return d, fl.sum(d * d, axis=-1)


def gated_with_column_sums(accum, z):
    d = accum * (1 + fl.erf(z) + z * fl.exp(-z * z))
    return d, fl.sum(d, axis=0)


def split_swiglu(accum):
    gate, up = fl.split(accum, 2, -1)
    return accum, fl.silu(gate) * up


def rotary(accum, gain, cos, sin):
    heads = fl.reshape(accum, (M, -1, 128))
    u, v = fl.split(heads * fl.rsqrt(fl.sum(heads * heads, -1, keepdims=True)) * gain, 2, -1)
    return fl.concatenate([u * cos - v * sin, v * cos + u * sin], -1)


def by_blocks(accum):
    blocks = fl.reshape(accum, (M, -1, 128))
    scales = fl.max(abs(blocks), -1, keepdims=True) / 448
    return (blocks / scales).astype("e4m3"), scales


PROBLEMS = {
    "split": problem(epilogue=split_swiglu),
    "rotary": problem(epilogue=rotary, args=[("gain", (128,)), ("cos", (M, 1, 64)), ("sin", (M, 1, 64))]),
    "blocks": problem(epilogue=by_blocks),
    "logsumexp": problem(epilogue=lambda z: (z, fl.logsumexp(z, -1))),
    "sine": problem(epilogue=fl.sin),
    "f16": problem(F16, out=F16, layout="rr"),
    "bf16-transposed": problem(layout="cr"),
    "f32": problem(F32, out=F32, layout="rr"),
    "tf32": problem(F32, out=F32, precision="tf32"),
    "3xtf32": problem(F32, out=F32, precision="3xtf32"),
    "f64": problem(F64, out=F64),
    "int8": problem(U8, I8, out=I32),
    "fp8": problem(E4M3, E5M2, out=E4M3),
    "short": problem(sizes=(16, 4096, 4096)),
    "deep": problem(layout="cr", sizes=(256, 256, 32768)),
    "unaligned": problem(layout="rr", sizes=(4095, 4095, 4095)),
    "bias-gelu": problem(epilogue=lambda accum, bias: fl.gelu(accum + bias), args=[("bias", (N,))]),
    "residual-sumsq": problem(epilogue=residual_sumsq, args=[("r", (M, N))]),
    "column-sums": problem(epilogue=gated_with_column_sums, args=[("z", (M, N))]),
    "swiglu": problem(epilogue=lambda accum: fl.silu(accum[..., 0::2]) * accum[..., 1::2]),
    "division": problem(epilogue=lambda accum, scale: accum / scale, args=[("scale", (M, 1))]),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_hopper_defaults(name):
    assert_compiles_cleanly(PROBLEMS[name], 90)


@pytest.mark.parametrize(
    ("family", "schedule", "tile"),
    [("sm90", schedule, tile) for schedule, tiles in FAMILIES["sm90"].TILES.items() for tile in tiles],
    ids=str,
)
def test_hopper_tiles(family, schedule, tile):
    config = fl.Config(
        family=family, schedule=schedule, tile=(*tile, 64), cluster=(2, 1), split_k=1, swap=False
    )
    assert_compiles_cleanly(problem(), 90, config)


@pytest.mark.parametrize("out", [BF16, E4M3, F32], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (128, 160, 64), "schedule": "pingpong", "split_k": 1},
        {"tile": (192, 192, 64), "schedule": "cooperative", "split_k": 2},
    ],
    ids=str,
)
def test_swapped_stores_and_split_k_in_a_cluster(fields, out):
    assert_compiles_cleanly(problem(out=out), 90, fl.Config(cluster=(1, 1), swap=True, **fields))


@pytest.mark.parametrize("capability", [70, 75, 80, 86, 89, 100, 120], ids="sm{}".format)
@pytest.mark.parametrize("name", ["f16", "f32", "f64", "int8", "fp8", "residual-sumsq"])
def test_other_gpus(name, capability):
    assert_compiles_cleanly(PROBLEMS[name], capability)


def test_a_split_on_ampere():
    assert_compiles_cleanly(PROBLEMS["split"], 80)


@pytest.mark.parametrize("capability", [70, 75], ids="sm{}".format)
def test_a_linear_layer_on_older_tensor_cores(capability):
    assert_compiles_cleanly(problem(F16, out=F16, layout="rc"), capability)


def convolution(kind, side, channels, filters, taps, stride=1, groups=1, dtype=F16, fused=False, nchw=False):
    out = (side - 1) // stride + 1
    shapes = (128, side, side, channels), (filters, taps, taps, channels // groups), (128, out, out, filters)
    x, w, y = (Layout.dense(dtype, shape, order=(0, 3, 1, 2) if nchw else ()) for shape in shapes)
    call = {
        "fprop": (fl.conv2d, x, w),
        "dgrad": (fl.conv2d_dgrad, y, w, x.shape),
        "wgrad": (fl.conv2d_wgrad, y, x, w.shape),
    }[kind]
    keywords = {"stride": stride, "padding": taps // 2, "groups": groups, "device": "cpu"}
    keywords["out"] = {"fprop": y, "dgrad": x, "wgrad": w}[kind]
    if fused:
        keywords["args"] = {"bias": Layout.dense(dtype, (filters,)), "residual": y}
        keywords["epilogue"] = lambda accum, bias, residual: fl.relu(accum + bias + residual)
    return fl.explain(*call, **keywords).problem


LAYERS = {
    "stem": {"side": 224, "channels": 3, "filters": 64, "taps": 7, "stride": 2},
    "narrow": {"side": 56, "channels": 64, "filters": 64, "taps": 3},
    "strided": {"side": 14, "channels": 512, "filters": 512, "taps": 3, "stride": 2},
    "depthwise": {"side": 56, "channels": 128, "filters": 128, "taps": 3, "groups": 128},
    "depthwise-7x7": {"side": 28, "channels": 192, "filters": 192, "taps": 7, "groups": 192},
    "groups": {"side": 28, "channels": 512, "filters": 512, "taps": 3, "stride": 2, "groups": 32},
    "gathered": {"side": 28, "channels": 40, "filters": 256, "taps": 3},
}


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("name", LAYERS)
def test_hopper_convolutions(name, kind):
    assert_compiles_cleanly(convolution(kind, **LAYERS[name], fused=kind == "fprop"), 90)


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("side", "taps", "dtype"),
    [(28, 1, F16), (28, 3, F16), (14, 1, F16), (7, 3, F16), (28, 1, F32), (14, 3, F32)],
)
def test_hopper_convolutions_in_nchw(side, taps, dtype, kind):
    layer = convolution(kind, side, 128, 256, taps, dtype=dtype, fused=kind == "fprop", nchw=True)
    assert_compiles_cleanly(layer._replace(precision="tf32" if dtype is F32 else None), 90)


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("capability", "dtype"), [(70, F16), (75, F16), (80, F16), (86, F32), (89, I8), (80, F64)], ids=str
)
def test_convolutions_on_other_gpus(capability, dtype, kind):
    assert_compiles_cleanly(convolution(kind, **LAYERS["strided"], dtype=dtype), capability)


@pytest.mark.parametrize("name", ["narrow", "gathered", "depthwise"])
def test_transposed_weight_gradients(name):
    side, channels, filters, taps, *groups = LAYERS[name].values()
    x, y = (Layout.dense(F16, (128, side, side, count)) for count in (channels, filters))
    shape = (filters, taps, taps, 1 if groups else channels)
    keywords = {"args": {"z": Layout.dense(F16, (taps, 1, 1))}, "epilogue": lambda accum, z: accum * z}
    plan = fl.explain(
        fl.conv2d_wgrad, y, x, shape, padding=1, groups=channels // shape[3], device="cpu", **keywords
    )
    assert_compiles_cleanly(plan.problem, 90)


@pytest.mark.parametrize(("capability", "dtype"), [(75, F16), (86, F32), (89, I8), (80, F64)], ids=str)
def test_depthwise_on_other_gpus(capability, dtype):
    assert_compiles_cleanly(convolution("fprop", **LAYERS["depthwise"], dtype=dtype), capability)


def grouped(form, dtype=BF16, groups=64, m=32768, n=1408, k=2048, **keywords):
    def matrix(*shape, turned=False):
        order = [*range(len(shape) - 2), -1, -2] if turned else range(len(shape))
        stored = Layout.dense(dtype, [shape[axis] for axis in order])
        return stored._replace(shape=shape, strides=tuple(stored.strides[axis] for axis in order))

    if form == "list":
        sides = [(1024, 768, 896), (517, 1000, 333), (256, 136, 1024)] * 7
        operands = [matrix(m, k) for m, _, k in sides], [matrix(k, n) for _, n, k in sides]
    else:
        keywords["offsets"] = Layout.dense(I32, (groups,))
        weights = matrix(m, k), matrix(groups, k, n, turned=True)
        operands = weights if form == "m" else (matrix(n, m, turned=form == "k"), matrix(m, k))
    return fl.explain(fl.grouped_matmul, *operands, device="cpu", **keywords).problem


@pytest.mark.parametrize(
    "keywords",
    [
        {"form": "m"},
        {"form": "m", "groups": 8, "m": 16384, "n": 14336, "k": 4096},
        {"form": "m", "groups": 128, "m": 2048, "n": 1536},
        {"form": "m", "epilogue": lambda accum: fl.silu(accum[..., 0::2]) * accum[..., 1::2]},
        {"form": "m", "dtype": E4M3},
        {"form": "k"},
        {"form": "list"},
    ],
    ids=["experts", "few", "short", "swiglu", "fp8", "k", "list"],
)
def test_hopper_groups(keywords):
    assert_compiles_cleanly(grouped(**keywords), 90)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("form", ["forward", "decode", "wgrad", "sums"])
def test_gathered_groups(form, capability):
    rows, groups = 512 if form == "decode" else 65536, 8192 if form == "sums" else 128
    x = fl.gathered(Layout.dense(BF16, (8192, 2048)), Layout.dense(I64, (rows,)))
    operands = {
        "wgrad": (x.T, Layout.dense(BF16, (rows, 768))),
        "sums": (Layout.dense(BF16, (1, rows)), x),
    }.get(form, (x, Layout.dense(BF16, (groups, 2048, 1536))))
    explained = fl.explain(fl.grouped_matmul, *operands, offsets=Layout.dense(I32, (groups,)), device="cpu")
    assert_compiles_cleanly(explained.problem, capability)


def test_a_tile_is_trimmed_to_the_experts_width():
    assert tuner.choose(lower(grouped("m", n=1408), typical_target(90))).config.tile[1] == 1408 // 8


@pytest.mark.parametrize("form", ["m", "k", "k-contiguous", "list"])
@pytest.mark.parametrize(("capability", "dtype"), [(80, BF16), (75, F32)], ids=str)
def test_groups_on_other_gpus(capability, dtype, form):
    assert_compiles_cleanly(grouped(form, dtype), capability)


@pytest.mark.parametrize(
    ("bits", "rows", "capability"),
    [(8, 1, 90), (4, 16, 90), (4, 128, 90), (4, 1, 80), (8, 64, 89), (4, 4096, 80)],
)
@pytest.mark.parametrize("hook", [lambda w, s: w * s, lambda w, s: (w - s) * s], ids=["scale", "general"])
def test_quantised_weights(bits, rows, capability, hook):
    w = np.empty((N, K * bits // 8), np.int8).T
    scales = fl.blocked(np.empty((K // 128, N), BF16.numpy), 128, 0)
    a, w = Layout.dense(BF16, (rows, K)), fl.packed(w, "int4", 0) if bits == 4 else w
    explained = fl.explain(fl.matmul, a, w, prologue_b=hook, args={"s": scales}, device="cpu")
    assert_compiles_cleanly(explained.problem, capability)


@pytest.mark.parametrize("groups", [(), (8,)], ids=["dense", "grouped"])
@pytest.mark.parametrize("kind", ["e4m3", "uint4"])
def test_scaled_operands(kind, groups):
    def scaled(*shape, height):
        scales = np.empty((*shape[:-2], shape[-2] // height, shape[-1] // 128), np.float32)
        return fl.scaled(np.empty(shape, E4M3.numpy), scales, (height, 128))

    if kind == "e4m3":
        a, b = scaled(4096, 4096, height=1), scaled(*groups, 4096, 4096, height=128)
    else:
        a, nibbles = Layout.dense(BF16, (64, 4096)), np.empty((*groups, 4096, 2048), np.uint8)
        scales, zeros = (np.empty((*groups, 4096, 32), dtype.numpy) for dtype in (BF16, U8))
        b = fl.scaled(fl.packed(nibbles, kind, -1), scales, (1, 128), zeros)
    function, offsets = (
        (fl.grouped_matmul, {"offsets": Layout.dense(I32, groups)}) if groups else (fl.matmul, {})
    )
    assert_compiles_cleanly(fl.explain(function, a, b.mT, **offsets, device="cpu").problem, 90)
