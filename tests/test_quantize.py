"""`fl.quantize` and `dequantize`, against the definitions worked out block by block."""

import itertools

import numpy as np
import pytest
from helpers import BF16, E4M3, E5M2, place, to_numpy
from scaled_helpers import random_scaled, spread

import falchion as fl

MOST = {"e4m3": 448, "e5m2": 57344, "int8": 127, "int4": 7, "uint4": 15}


def stored_parts(x, dtype, block, device):
    """The values, scales and zero points as they lie in memory, turned back if that is the transpose."""
    q = fl.quantize(x, dtype, block, device=device)
    is_turned = block[0] > block[1]
    own = q.mT if is_turned else q
    values = to_numpy(getattr(own.values, "array", own.values))
    if "int4" in dtype:
        values = np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1).astype(np.int8)
        values = (values ^ 8) - 8 if dtype == "int4" else values
    scales = to_numpy(own.scales)
    zeros = np.zeros(scales.shape) if own.zeros is None else to_numpy(own.zeros)
    assert q.block == block and (own.zeros is not None) == (dtype == "uint4")
    return q, [x.swapaxes(-1, -2) if is_turned else x for x in (values, scales, zeros)]


@pytest.mark.parametrize(
    ("dtype", "source", "shape", "block", "order"),
    [
        ("e4m3", BF16, (43, 328), (1, 128), "row"),
        ("e4m3", BF16, (2, 136, 200), (128, 128), "column"),
        ("e4m3", np.float16, (264, 24), (128, 1), "row"),
        ("e5m2", np.float32, (37, 53), (5, 9), "row"),
        ("int8", np.float32, (11, 2304), (1, 5000), "row"),
        ("int8", np.float16, (300, 150), (300, 300), "column"),
        ("int4", BF16, (21, 86), (1, 32), "row"),
        ("uint4", np.float16, (19, 192), (1, 64), "row"),
    ],
)
def test_each_block_has_its_own_range(dtype, source, shape, block, order, device):
    for seed in range(1 if device == "emulator" else 3):
        rng = np.random.default_rng(seed)
        x = (rng.standard_normal(shape) * np.exp(rng.normal(size=shape[-1])) + 0.3).astype(source)
        x[..., : block[0], : block[1]] *= block[0] < 300
        q, (values, scales, zeros) = stored_parts(place(x, device, order=order), dtype, block, device)
        for i, j in itertools.product(*map(range, scales.shape[-2:])):
            own = x[..., i * block[0] :, j * block[1] :][..., : block[0], : block[1]].astype(np.float64)
            low, high = np.minimum(own.min((-1, -2)), 0), np.maximum(own.max((-1, -2)), 0)
            exact = (high - low if dtype == "uint4" else np.maximum(high, -low)) / MOST[dtype]
            slack = 2.0**-22 if scales.dtype == np.float32 else 2.0**-7
            got = scales[..., i, j].astype(np.float64)
            assert ((exact * (1 - 2.0**-22) <= got) & (0 < got) & (got <= exact * (1 + slack) + 1e-7)).all()
        steps, points = spread(scales, block, shape), spread(zeros, block, shape)
        quotients = x.astype(np.float32) / steps.astype(np.float32)
        if dtype in ("e4m3", "e5m2"):
            np.testing.assert_array_equal(values, quotients.astype(E4M3 if dtype == "e4m3" else E5M2))
        else:
            np.testing.assert_array_equal(values, np.minimum(np.rint(quotients) + points, MOST[dtype]))
            assert (abs((values - points) * steps - x.astype(np.float64)) <= 0.5001 * steps).all()
        expected = ((values.astype(np.float64) - points) * steps).astype(np.float32)
        np.testing.assert_array_equal(to_numpy(q.dequantize(device=device)), expected)


@pytest.mark.parametrize("dtype", ["e4m3", "uint4"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_only_its_own_block(dtype, value, device):
    x = np.ones((19, 192), np.float16)
    x[4, 70] = value
    spoilt = ~np.isfinite(fl.quantize(x, dtype, (1, 64), device=device).dequantize(device="cpu"))
    assert spoilt[4, 70] and spoilt.sum() == spoilt[4, 64:128].sum()


def test_dequantising_to_a_16_bit_type(device):
    w, exact = random_scaled(np.random.default_rng(0), device, "uint4", (3, 9, 70), (2, 12), BF16, np.uint8)
    np.testing.assert_array_equal(to_numpy(w.dequantize(BF16, device=device)), exact.astype(BF16))
    np.testing.assert_array_equal(to_numpy(w.mT.dequantize(device=device)), exact.swapaxes(1, 2))


def test_empty_arrays_and_other_spellings(device):
    for dtype, shape in [(E4M3, (0, 8)), ("INT4", (4, 0)), (np.int8, (0, 2, 2))]:
        q = fl.quantize(np.ones(shape, np.float32), dtype, [1, 4], device=device)
        assert q.shape == q.dequantize(device=device).shape == shape


@pytest.mark.parametrize(
    ("x", "dtype", "block", "message"),
    [
        (np.ones((4, 8)), "int3", (1, 4), "dtype is 'int3'"),
        (np.ones((4, 8)), "int8", 4, "block of fl.quantize is 4"),
        (np.ones(8), "int8", (1, 4), r"x has shape \(8,\)"),
        (np.ones((4, 8), np.int32), "int8", (1, 4), "x has type int32"),
        (np.ones((4, 7)), "int4", (1, 4), "even along axis -1"),
        (np.ones((6, 8)), "uint4", (3, 1), "even along axis -2"),
        ([[1.0]], "int8", (1, 4), "x, of type list"),
    ],
)
def test_refusals(x, dtype, block, message):
    with pytest.raises(fl.Error, match=message):
        fl.quantize(x, dtype, block, device="cpu")
