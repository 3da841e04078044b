"""`fl.scaled` as an operand, against its arithmetic done beforehand in f64."""

import ml_dtypes
import numpy as np
import pytest
from helpers import BF16, E4M3, Strided, assert_close, assert_product, place, to_numpy
from scaled_helpers import random_scaled

import falchion as fl


@pytest.fixture
def rng():
    return np.random.default_rng(22)


def assert_scaled_product(got, a, b):
    """Hopper keeps 14 bits within a K step of fp8, as `helpers.sum_error` says."""
    assert_close(got, a @ b, (a.shape[-1] * 2.0**-23 + 12 * 2.0**-13) * (abs(a) @ abs(b)))


@pytest.mark.parametrize(
    ("kind", "block", "scales", "zeros"),
    [("uint4", (1, 24), BF16, np.uint8), ("e2m1", (1, 32), "e8m0", None), ("e4m3", (5, 7), np.float32, None)],
)
def test_beside_a_16_bit_operand(kind, block, scales, zeros, device, rng):
    x = rng.standard_normal((9, 100)).astype(BF16)
    w, exact = random_scaled(rng, device, kind, (22, 100), block, scales, zeros)
    assert to_numpy(fl.matmul(x, w.T, device="cpu" if device == "emulator" else device)).dtype == BF16
    out = Strided(device, (9, 22), np.float32)
    fl.matmul(place(x, device), w.T, out=out.array, device=device)
    assert_product(out.read(), x, exact.astype(np.float32).astype(BF16).T)


def test_blocks_that_no_mainloop_scales_lose_no_precision(device, rng):
    a, left = random_scaled(rng, device, "int8", (2, 9, 50), (2, 20), zeros=np.int8)
    b, right = random_scaled(rng, device, "e4m3", (21, 50), (7, 9), BF16)
    got = to_numpy(fl.matmul(a, b.T, out_dtype=np.float32, device=device))
    assert_close(got, left @ right.T, 2.0**-17 * (abs(left) @ abs(right.T)))


def test_the_default_result_of_8_bit_operands_is_bf16(rng):
    a, left = random_scaled(rng, "cpu", "e4m3", (5, 130), (1, 128))
    plain = rng.standard_normal((130, 7)).astype(E4M3)
    got = fl.matmul(a, plain, precision="fast_fp8", device="cpu")
    assert got.dtype == BF16
    assert_scaled_product(got, left, plain.astype(np.float64))


def test_a_prologue_and_an_epilogue_follow_the_scales(rng):
    x, bias = rng.standard_normal((3, 64)).astype(np.float32), rng.standard_normal(6).astype(np.float32)
    w, exact = random_scaled(rng, "cpu", "int4", (6, 64), (1, 32))
    functions = {"prologue_b": lambda w, least: fl.maximum(w, least), "epilogue": lambda d, bias: d + bias}
    got = fl.matmul(x, w.T, **functions, args={"least": -1.0, "bias": bias}, device="cpu")
    np.testing.assert_allclose(got, x @ np.maximum(exact.T, -1) + bias, rtol=1e-5, atol=1e-5)


def test_every_e8m0_scale_and_fp4_value():
    scales = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)[:, None]
    codes = np.arange(16, dtype=np.uint8)
    w = fl.scaled(fl.packed(np.tile(codes[0::2] | codes[1::2] << 4, (256, 1)), "E2M1", 1), scales, (1, 32))
    exact = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.astype(np.float64)
    np.testing.assert_array_equal(fl.matmul(w, np.eye(16), device="cpu"), exact)


def test_parts_and_transposes():
    values, scales, zeros = np.ones((3, 6, 8), np.int8), np.ones((3, 6, 2), np.float32), np.ones((3, 6, 2))
    w = fl.scaled(values, scales, (1, 4), zeros)
    assert (w.shape, w.values is values, w.scales is scales, w.zeros is zeros) == (
        (3, 6, 8),
        True,
        True,
        True,
    )
    turned = w.mT
    assert (turned.shape, turned.block, turned.mT.shape) == ((3, 8, 6), (4, 1), (3, 6, 8))
    assert (turned.values.shape, turned.scales.shape, turned.zeros.shape) == ((3, 8, 6), (3, 2, 6), (3, 2, 6))
    assert fl.scaled(fl.packed(values[0], "int4", 1), scales[0], (1, 8)).T.shape == (16, 6)
    with pytest.raises(fl.ArgumentError, match=r"\.mT"):
        _ = w.T


VALUES, SCALES = np.ones((8, 6), np.int8), np.ones((2, 6), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VALUES, SCALES, 4), "block of fl.scaled is 4"),
        ((VALUES, SCALES, (0, 1)), "positive extent"),
        ((VALUES, 0.5, (4, 1)), "scales of fl.scaled are a float"),
        ((VALUES, SCALES, (1, 4)), r"b.scales has shape \(2, 6\); expected \(8, 2\)"),
        ((VALUES, SCALES[:, :1], (4, 1)), r"b.scales has shape \(2, 1\)"),
        ((VALUES, SCALES[None], (4, 1)), r"b.scales has shape \(1, 2, 6\)"),
        ((VALUES, SCALES[0], (8, 1)), "b.scales"),
        ((VALUES, SCALES, (4, 1), SCALES.T), r"b.zeros has shape \(6, 2\)"),
        ((VALUES, SCALES.astype(np.uint8), (4, 1)), "b.scales has type uint8"),
        ((VALUES.astype(np.float16), SCALES, (4, 1)), "b.values has type float16"),
        ((VALUES[:, 0], SCALES, (4, 1)), "b.values has shape"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(fl.Error, match=message):
        fl.matmul(np.ones((3, 8), np.float16), fl.scaled(*arguments), device="cpu")


def test_groups(device, rng):
    x, ends = rng.standard_normal((30, 64)).astype(np.float16), [7, 7, 26]
    w, exact = random_scaled(rng, device, "uint4", (3, 24, 64), (1, 32), np.float16, np.uint8)
    got = to_numpy(fl.grouped_matmul(x, w.mT, offsets=ends, out_dtype=np.float32, device=device))
    for begin, end, weights in zip([0, *ends], ends, exact.astype(np.float16), strict=False):
        assert_product(got[begin:end], x[begin:end], weights.T)
    assert not got[26:].any()
