"""Prologues, `fl.blocked`, `fl.packed` and `fl.cuda`, against the same arithmetic done beforehand."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_product, place, program_for, to_numpy
from prologue_helpers import pack, quantised, times

import falchion as fl
from falchion.core.target import TYPICAL

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def integers(rng, *shape, low=-128, high=128):
    return rng.integers(low, high, shape).astype(np.int8)


def product(a, b):
    return a.astype(np.int64) @ b.astype(np.int64)


@pytest.mark.parametrize("family", ["sm90", "sm80", "simt"])
def test_padding_stays_zero_under_an_or_mask(family, kernel_device, rng):
    if fl.devices.get_target(kernel_device).capability != 90:
        pytest.skip("needs every family")
    a, b, mask = integers(rng, 21, 33), integers(rng, 33, 40), integers(rng, 33, 1)
    before, keywords = b.copy(), {"config": fl.Config(family=family), "device": kernel_device}
    hooks = {"prologue_a": lambda a: a | 3, "prologue_b": lambda b, mask: b | mask}
    d = fl.matmul(a, b, **hooks, args={"mask": mask}, **keywords)
    np.testing.assert_array_equal(d, product(a | 3, b | mask))
    np.testing.assert_array_equal(b, before)

    x, w = integers(rng, 2, 7, 5, 33), integers(rng, 10, 3, 3, 33)
    y = fl.conv2d(x, w, padding=1, **hooks, args={"mask": mask[:, 0]}, **keywords)
    np.testing.assert_array_equal(y, fl.conv2d(x | 3, w | mask[:, 0], padding=1, device="cpu"))


def test_gradients_take_prologues_on_nchw_axes(device, rng):
    x, w, dy = (
        integers(rng, *s, low=-4, high=4).astype(np.float16)
        for s in [(2, 3, 6, 5), (8, 3, 3, 3), (2, 8, 6, 5)]
    )
    scale, geometry = np.arange(8, dtype=np.float16).reshape(8, 1, 1), {"padding": 1, "layout": "NCHW"}
    hook = {"prologue_a": lambda dy, scale: dy * scale, "args": {"scale": scale}, "device": device}
    for function, other, shape in ((fl.conv2d_dgrad, w, x.shape), (fl.conv2d_wgrad, x, w.shape)):
        expected = function(dy * scale, other, shape, **geometry, device="cpu")
        np.testing.assert_array_equal(function(dy, other, shape, **geometry, **hook), expected)


def test_batches_vectors_and_coordinates(device, rng):
    a, b = integers(rng, 3, 20, 9).transpose(0, 2, 1), integers(rng, 20)[::-1]
    d = fl.matmul(
        a,
        b,
        prologue_a=lambda a: fl.where(fl.index(-1) <= fl.index(-2) + fl.index(0), a, 0),
        prologue_b=lambda b, shift: b >> shift,
        epilogue=lambda accum, shift: accum + shift,
        args={"shift": 2},
        device=device,
    )
    lower = np.stack([np.tril(matrix, k) for k, matrix in enumerate(a)])
    np.testing.assert_array_equal(d, product(lower, b >> 2) + 2)


@pytest.mark.parametrize(("kind", "axis"), [("int4", 0), ("uint4", 1)])
def test_packed_operands_and_blocked_arguments(kind, axis, device, rng):
    a = rng.standard_normal((300, 70)).astype(np.float16)
    w = integers(rng, 70, 26, low=-8 * (kind == "int4"), high=8 if kind == "int4" else 16)
    scales, gains = rng.random((3, 26)).astype(np.float16), 2.0 ** rng.integers(-2, 2, (3, 3))
    d = fl.matmul(
        a,
        fl.packed(pack(w, axis), kind, axis),
        prologue_b=lambda w, scales: (w - 3) * scales,
        epilogue=lambda accum, gains: accum * gains,
        args={"scales": fl.blocked(scales, 24, 0), "gains": fl.blocked(gains, (128, 10), (0, 1))},
        out_dtype=np.float32,
        device=device,
    )
    weights = ((w - 3) * np.repeat(scales, 24, 0)[:70].astype(np.float32)).astype(np.float16)
    assert_product((d / gains.repeat(128, 0).repeat(10, 1)[:300, :26]).astype(np.float32), a, weights)


def test_blocks_and_nibbles_in_a_convolution(device, rng):
    x, w, bias = integers(rng, 1, 6, 5, 16), integers(rng, 12, 3, 3, 16, low=-8, high=8), integers(rng, 3)
    fused = {"epilogue": lambda accum, bias: accum + bias, "args": {"bias": fl.blocked(bias, 4, 0)}}
    y = fl.conv2d(x, fl.packed(pack(w, 3), "int4", -1), **fused, device=device)
    np.testing.assert_array_equal(y, fl.conv2d(x, w, device="cpu") + bias.repeat(4))


def test_empty_operands(device):
    d = fl.matmul(
        np.ones((3, 0), np.int8), np.ones((0, 5), np.int8), prologue_b=lambda b: b | 1, device=device
    )
    np.testing.assert_array_equal(d, np.zeros((3, 5), np.int32))


def test_a_changed_closure_is_not_served_stale(rng):
    a, b, masks = integers(rng, 4, 6), integers(rng, 6, 5), [1]
    for masks[0] in (1, 2):
        for hook in (lambda b: b | masks[0], lambda b, mask=masks[0]: b | mask):
            np.testing.assert_array_equal(
                fl.matmul(a, b, prologue_b=hook, device="cpu"), product(a, b | masks[0])
            )


def test_a_line_of_cuda(kernel_device, rng):
    a, b = integers(rng, 9, 32), integers(rng, 32, 16)
    keywords = {
        "prologue_b": lambda b, by: fl.cuda("u8(w) << by | u8(w) >> (8 - by)", "int8", w=b, by=by),
        "epilogue": lambda accum: fl.cuda("fmaf(x, 0.5f, k)", "f32", x=accum, k=2.0),
        "args": {"by": 3},
    }
    rotated = (b.view(np.uint8) << 3 | b.view(np.uint8) >> 5).view(np.int8)
    np.testing.assert_array_equal(
        fl.matmul(a, b, **keywords, device=kernel_device), product(a, rotated) / 2 + 2
    )
    with pytest.raises(fl.DeviceError, match="emulator"):
        fl.matmul(a, b, **keywords, device="cpu")


A, B = np.ones((4, 6), np.int8), np.ones((6, 8), np.int8)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prologue_b": lambda b, mask: b | mask}, "prologue_b needs 'mask'"),
        ({"prologue_b": lambda b, mask: b | mask, "args": {"maks": 1}}, "'maks'.*did you mean 'mask'"),
        ({"prologue_b": lambda b, mask: b | mask, "args": {"mask": A}}, r"mask has shape \(4, 6\)"),
        ({"prologue_a": lambda a: fl.sum(a, 0)}, "prologue_a must return one value for each"),
        ({"prologue_a": lambda a: (a, a)}, "one value for each"),
        ({"prologue_a": lambda a: a * 0.5}, "astype"),
        ({"prologue_a": 3}, "prologue_a is a int"),
        ({"prologue_b": lambda b, s: b | s, "args": {"s": fl.blocked(B, 2, 0)}}, r"'s'.*expected \(3, 8\)"),
        ({"prologue_b": lambda b, s: b | s, "args": {"s": fl.packed(B, "int4", 0)}}, "only operands"),
        ({"prologue_b": lambda b: fl.cuda("int", "i8", int=b)}, "named 'int'"),
        ({"out": fl.blocked(np.ones((2, 8), np.int32), 2, 0)}, "out is"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(fl.Error, match=message):
        fl.matmul(A, B, **keywords, device="cpu")


def test_grouped_gemms(device, rng, monkeypatch):
    a, b, mask = integers(rng, 20, 32), integers(rng, 3, 32, 16, low=-8, high=8), integers(rng, 3, 1, 16)
    keywords = {"prologue_b": lambda b, mask: b ^ mask, "device": device}
    parts, packed = np.split(a, [5, 12]), fl.packed(pack(b, 1), "int4", 1)
    expected = [product(x, w) for x, w in zip(parts, b ^ mask, strict=True)]
    d = fl.grouped_matmul(a, packed, offsets=[5, 12, 20], args={"mask": mask}, **keywords)
    np.testing.assert_array_equal(d, np.concatenate(expected))
    ds = fl.grouped_matmul(parts, list(b), args={"mask": list(mask)}, **keywords)
    np.testing.assert_array_equal(np.concatenate(ds), np.concatenate(expected))

    monkeypatch.setenv("FALCHION_DEVICE", device)
    plan = fl.op.GroupedGemm(element=np.int8, element_C=np.int32, element_D=np.int32)
    plan.prologue_B = lambda b, mask, shift: (b ^ mask) >> shift
    plan.bind(mask=fl.State(like="B", fill=9), shift=1)
    for d, x, w in zip(plan.run(parts, list(b)).D, parts, b, strict=True):
        np.testing.assert_array_equal(d, product(x, (w ^ 9) >> 1))


@pytest.mark.parametrize(
    ("kind", "order", "dtype", "block", "hook", "config"),
    [
        ("int8", "F", BF16, None, times, {}),
        ("int4", "F", BF16, 128, times, {"tile": (128, 16, 128), "split_k": 2}),
        ("uint8", "C", BF16, 32, times, {"tile": (192, 16, 64)}),
        ("int4", "C", np.float16, 256, times, {"tile": (64, 32, 128), "cluster": (1, 2)}),
        ("uint4", "F", np.float16, 64, lambda w, s: (w - 8) * s, {"stream_k": True}),
        ("int8", "F", np.float16, 128, lambda w, s: (w + s) * 0.5, {}),
        ("int8", "F", BF16, None, times, {"family": "sm80"}),
        ("int4", "F", BF16, 128, times, {"family": "sm80", "tile": (128, 16, 128), "split_k": 2}),
        ("uint8", "C", BF16, 32, times, {"family": "sm80", "tile": (32, 64, 64)}),
        ("uint4", "C", np.float16, 64, lambda w, s: (w - 8) * s, {"family": "sm80", "stream_k": True}),
        ("int4", "F", BF16, 128, times, {"tile": (256, 16, 128), "split_k": 1, "stream_k": False}),
        ("int8", "F", np.float16, 16, times, {"tile": (256, 64, 128), "cluster": (2, 1), "split_k": 2}),
        ("int4", "F", BF16, 192, times, {"tile": (192, 16, 64), "split_k": 3}),
    ],
)
def test_weights_are_transformed_in_the_mainloop(kind, order, dtype, block, hook, config, kernel_device, rng):
    capability = fl.devices.get_target(kernel_device).capability
    if capability < 80 or (capability != 90 and "family" not in config):
        pytest.skip("this GPU lacks the family")
    keywords = {"prologue_b": hook, "out_dtype": np.float32, "device": kernel_device}
    keywords["config"] = fl.Config(**config, swap=True, schedule="cooperative") if config else None
    for m, n, k in [(13, 200, 1024), (5, 330, 298 + ("8" in kind))]:
        a = rng.standard_normal((m, k)).astype(dtype)
        x = place(a, kernel_device, pad="aligned")  # A host array would lose its padding on the way to a GPU.
        values, w = quantised(rng, kernel_device, kind, order, k, n)
        scales = rng.standard_normal((-(-k // (block or k)), n)).astype(dtype)
        args = {"s": fl.blocked(scales, block, 0) if block else scales}
        explained = fl.explain(fl.matmul, x, w, args=args, **keywords)
        assert not explained.program.copies and "Transform" in explained.source
        weights = np.float32(hook(values, scales.repeat(block or k, 0)[:k].astype(np.float32))).astype(dtype)
        assert_product(to_numpy(fl.matmul(x, w, args=args, **keywords)), a, weights)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("rows", [1, 128])
def test_memory_bound_weights_are_never_copied_by_default(capability, rows):
    a, w = np.empty((rows, 4096), BF16), np.empty((4096, 4096), np.int8).T
    keywords = {"prologue_b": times, "args": {"s": np.empty(4096, BF16)}, "device": "cpu"}
    problem, target = fl.explain(fl.matmul, a, w, **keywords).problem, TYPICAL[capability]
    assert not program_for(problem, target).copies


@pytest.mark.parametrize("config", [None, fl.Config(family="sm80", tile=(64, 16, 128), swap=True)], ids=str)
def test_what_a_prologue_makes_of_padding_is_not_multiplied(config, kernel_device, rng):
    a, w = rng.standard_normal((2, 3, 33)).astype(np.float16), integers(rng, 33, 90, low=1)
    results = fl.matmul(
        place(a, kernel_device, pad="aligned"),
        place(w, kernel_device, order="column", pad="aligned"),
        prologue_b=lambda w, top: top / w,
        epilogue=lambda accum: (accum, fl.max(accum, axis=-1)),
        args={"top": 4.0},
        out_dtype=(np.float32, None),
        config=config,
        device=kernel_device,
    )
    d, peaks = map(to_numpy, results)
    assert_product(d, a, (np.float32(4) / w).astype(np.float16))
    np.testing.assert_array_equal(peaks, d.max(-1))
