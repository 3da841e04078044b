"""Masks keep bits, sums and scalars keep their precision, and a lossy prologue is reported."""

import numpy as np
import pytest
from helpers import E4M3, E5M2, random_array
from prologue_helpers import stuck_bits

import falchion as fl
from falchion.fusion.recipe import record

# Conversions are the same code in every kernel, so most tests take the one that compiles fastest.
SMALL = fl.Config(family="simt", tile=(16, 64, 8), swap=False, split_k=1)
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def transformed(w, prologue, device="cpu", dtype=np.int8, shape=None, **args):
    """What the prologue makes of `w`, read through a GEMM with the identity."""
    identity = np.eye((shape or w.shape)[0], dtype=dtype)
    return fl.matmul(identity, w, prologue_b=prologue, args=args, out_dtype=np.float32, device=device)


def computed(epilogue, accum, device="cpu", out_dtype=None, **args):
    identity = np.eye(len(accum), dtype=accum.dtype)
    keywords = {"out_dtype": out_dtype, "config": SMALL, "device": device}
    return fl.matmul(identity, accum, epilogue=epilogue, args=args, **keywords)


@pytest.mark.parametrize("other", [np.int8, np.float16])
def test_int8_weights_under_uint8_masks(device, other, rng):
    w, (zeros, ones) = random_array(rng, (32, 48), np.int8), random_array(rng, (2, 1, 48), np.uint8)
    zeros[:, :8] = ones[:, :8] = 0
    got = transformed(w, stuck_bits, device, other, zeros=zeros, ones=ones, enabled=True)
    np.testing.assert_array_equal(got, (w.view(np.uint8) & ~zeros | ones).view(np.int8))


@pytest.mark.parametrize("other", [np.int8, np.float16])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("prologue", "on_bytes"),
    [
        (lambda w, bit: w ^ 0x80, lambda u: u ^ 128),
        (lambda w, bit: w ^ (1 << bit), lambda u: u ^ 128),
        (lambda w, bit: w & ~(1 << bit), lambda u: u & 127),
        (lambda w, bit: ~(w | -128), lambda u: ~u & 127),
        (lambda w, bit: fl.where(w & 1, w | 0xC0, w ^ -1), lambda u: np.where(u & 1, u | 192, ~u)),
        (lambda w, bit: w ^ fl.where(w & 1, 0x81, 0), lambda u: u ^ (u & 1) * 129),
    ],
)
def test_constant_and_scalar_masks(prologue, on_bytes, dtype, other, rng):
    w = random_array(rng, (9, 31), dtype)
    got = transformed(w, prologue, dtype=other, bit=7)
    np.testing.assert_array_equal(got, on_bytes(w.view(np.uint8)).view(dtype))


@pytest.mark.parametrize("other", [np.int8, np.float16])
@pytest.mark.parametrize("mask_type", [np.int16, np.uint32, np.int64])
def test_masks_of_a_wider_type(mask_type, other, rng):
    w, (zeros, ones) = random_array(rng, (9, 31), np.int8), random_array(rng, (2, 31), np.uint8)
    masks = {"zeros": zeros.astype(mask_type), "ones": ones.astype(mask_type)}
    got = transformed(w, stuck_bits, dtype=other, **masks, enabled=True)
    np.testing.assert_array_equal(got, (w.view(np.uint8) & ~zeros | ones).view(np.int8))


def test_packed_weights_are_masked_as_int8(device, rng):
    nibbles = random_array(rng, (16, 24), np.uint8)
    w = np.stack([nibbles << 4, nibbles], 1).view(np.int8).reshape(32, 24) >> 4
    got = transformed(fl.packed(nibbles, "int4", 0), lambda w: w ^ 0x80, device, shape=w.shape)
    np.testing.assert_array_equal(got, w ^ -128)


def test_masks_in_a_convolution_and_in_groups(rng):
    x, w = random_array(rng, (2, 5, 7, 6), np.int8), random_array(rng, (3, 2, 6, 6), np.int8)
    flip = {"prologue_b": record(lambda w: w ^ 0x80), "device": "cpu"}
    for function, operands, keywords in [
        (fl.conv2d, (x, w), {}),
        (fl.grouped_matmul, (x[0, 0], w[0]), {"offsets": [3, 7]}),
    ]:
        expected = function(operands[0], operands[1] ^ -128, **keywords, device="cpu")
        np.testing.assert_array_equal(function(*operands, **keywords, **flip), expected)


def test_every_integer_type_goes_back_by_astype_and_by_its_store(device, rng):
    values = {f"x{i}": random_array(rng, (5, 12), dtype) for i, dtype in enumerate(INTEGERS)}
    mask = random_array(rng, 12, np.int64)

    def epilogue(accum, mask, **values):
        masked = [x ^ mask for x in values.values()]
        return [*masked, *[x.astype(t).astype("i64") for x, t in zip(masked, INTEGERS, strict=True)]]

    types = (*INTEGERS, *[None] * len(INTEGERS))
    results = computed(epilogue, np.zeros((5, 12), np.float32), device, types, mask=mask, **values)
    for got, x in zip(results, [*values.values()] * 2, strict=True):
        np.testing.assert_array_equal(got, x ^ mask.astype(x.dtype))


def test_the_accumulator_under_a_mask(rng):
    w = random_array(rng, (5, 12), np.int8)
    flipped, pairs = computed(lambda x: (x ^ 0x80000000, (x.astype("i8") ^ 0x80)[:, ::2].astype("i8")), w)
    np.testing.assert_array_equal(flipped, w.astype(np.int32) ^ -(2**31), strict=True)
    np.testing.assert_array_equal(pairs, w[:, ::2] ^ -128, strict=True)


@pytest.mark.parametrize(
    ("epilogue", "exact"),
    [
        (lambda x, r: x * 999 >> 8, lambda x, r: x * 999 >> 8),
        (lambda x, r: x * 3 & 0x1FF, lambda x, r: x * 3 & 0x1FF),
        (lambda x, r: x * 3 | r, lambda x, r: x * 3 | r),
        (lambda x, r: fl.where(r > 0, x * 3, r), lambda x, r: np.where(r > 0, x * 3, r)),
        (lambda x, r: fl.where(x > 0, 300, r), lambda x, r: np.where(x > 0, 300, r)),
        (lambda x, r: (r ^ 0x80) + 1, lambda x, r: (r ^ 0x80) + 1),
    ],
)
def test_numbers_still_saturate(epilogue, exact, rng):
    x, r = random_array(rng, (2, 7, 30), np.int8)
    expected = np.clip(exact(x.astype(np.int64), r.astype(np.int64)), -128, 127)
    np.testing.assert_array_equal(computed(epilogue, x, out_dtype=np.int8, r=r), expected)
    np.testing.assert_array_equal(computed(lambda x, r: epilogue(x, r).astype("i8"), x, r=r), expected)


def test_a_value_that_is_widened_on_purpose_stays_wide(rng, caplog):
    w, high = random_array(rng, (9, 20), np.int8), rng.integers(0, 4, (9, 20), np.int32)
    for prologue, expected in [
        (lambda w, high: w & 0xFF, w.view(np.uint8)),
        (lambda w, high: (w & 0xFF) * 0.5, w.view(np.uint8) / 2),
        (lambda w, high: w ^ high << 8, w ^ high << 8),
        (lambda w, high: fl.where(w > 0, 200, w), np.where(w > 0, 200, w.astype(int))),
    ]:
        np.testing.assert_array_equal(transformed(w, prologue, dtype=np.float16, high=high), expected)
    assert not caplog.records


def test_scaling_widened_weights_is_reported(rng, caplog):
    w = random_array(rng, (9, 20), np.int8)
    got = transformed(w, lambda w: (w ^ 0x80).astype("int8") * 0.25, dtype=np.float16)
    np.testing.assert_array_equal(got, (w ^ -128) / 4)
    assert not caplog.records
    transformed(w, lambda w: (w ^ 0x80) * 0.25, dtype=np.float16)
    assert "prologue_b, masks widen int8 to int32" in caplog.text


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_rounding_to_fp8_unasked_is_reported_once(dtype, caplog):
    def run(prologue, rows=4):
        a, b = np.ones((rows, 6), dtype), np.ones((6, 5), dtype)
        fl.matmul(a, b, prologue_a=prologue, args={"s": 0.3}, device="cpu")

    run(lambda x, s: (x * s).astype(dtype))
    run(lambda x, s: (x * s).astype("bf16"))
    run(lambda x, s: fl.where(x > s, -fl.relu(x), 0.5))
    assert not caplog.records
    for rows in (4, 4, 7):
        run(lambda x, s: x * s * 1.125, rows)
    (warning,) = caplog.records
    assert all(word in warning.message for word in ("prologue_a", np.dtype(dtype).name, ".astype"))


def test_integer_sums_are_as_wide_as_their_output(device):
    a = np.full((64, 64), 127, np.int8)

    def sums(accum):
        return fl.sum(accum), fl.sum(accum).astype("f64"), fl.sum(accum * 64, 0), fl.sum(accum), fl.sum(accum)

    types = (np.int64, None, np.int64, np.int16, None)
    whole, real, columns, narrow, default = fl.matmul(a, a, epilogue=sums, out_dtype=types, device=device)
    assert whole == real == 127**2 * 64**3 and narrow == 2**15 - 1
    np.testing.assert_array_equal(columns, np.full(64, 127**2 * 64**3), strict=True)
    np.testing.assert_array_equal(default, whole.astype(np.int32), strict=True)


def test_sums_of_narrow_integers_do_not_wrap():
    a, b, x = np.ones((300, 1), np.float32), np.ones((1, 200), np.float32), np.full((300, 200), 65535, "u2")
    got = fl.matmul(a, b, epilogue=lambda _, x: fl.sum(x), args={"x": x}, out_dtype=np.int64, device="cpu")
    assert got == 65535 * 300 * 200


def test_scalars_beside_f64_are_not_rounded_to_f32(device, rng):
    accum, x = rng.standard_normal((5, 12), np.float32), rng.standard_normal(12)

    def epilogue(accum, x, s, n):
        chosen = fl.where(x > 0, s, 0.7)
        chosen = chosen * fl.where(accum > 9, s, 1)
        return x * s, x * (1 - s), x * chosen, x * (n / 3), s.astype("f64"), x * s.astype("f32"), accum * s

    results = computed(epilogue, accum, device, (np.float64,) * 7, x=x, s=np.float64(0.1), n=2**30 + 1)
    chosen, rounded = np.where(x > 0, 0.1, 0.7), np.float32(0.1)
    expected = x * 0.1, x * (1 - 0.1), x * chosen, x * ((2**30 + 1) / 3), 0.1, x * rounded, accum * rounded
    for got, exact in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, np.broadcast_to(exact, accum.shape))


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 10**400, lambda x: x / -(10**5000), lambda x: x**10**400, lambda x: (x, 10**400)],
)
def test_a_huge_constant_is_named(function):
    for use in (lambda: computed(function, np.ones((2, 3), np.float32)), lambda: record(function)):
        with pytest.raises(fl.ArgumentError, match=r"constant integer of \d+ bits is too large"):
            use()


def test_a_line_of_cuda_may_end_in_a_comment(kernel_device, rng):
    accum = rng.standard_normal((5, 12), np.float32)
    got = computed(lambda x: fl.cuda("x * 2 // note", "f32", x=x) + 1, accum, kernel_device)
    np.testing.assert_array_equal(got, accum * 2 + 1)
