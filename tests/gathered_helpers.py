"""Checks of grouped GEMMs with a gathered operand, some of whose row numbers are out of range."""

import numpy as np
from grouped_helpers import random_ends, ranges
from helpers import Strided, assert_product, place, random_array

import falchion as fl


def random_gather(rng, device, count, width, dtype=np.float16, index=np.int32, **layout):
    """An operand, and what it reads as. Rows repeat, some are outside, and those left out are NaN."""
    x = random_array(rng, (rng.integers(2, 90), width), dtype)
    limits = np.iinfo(index)
    outside = [-1, len(x), limits.min, limits.max, *[2**32] * (limits.bits > 32)]
    rows = np.where(rng.random(count) < 0.1, rng.choice(outside, count), rng.integers(1, len(x), count))
    if np.dtype(dtype).kind != "i":
        x[0] = np.nan
    values = np.stack([x[row] if 0 <= row < len(x) else np.zeros(width, dtype) for row in rows])
    layout = layout or {"pad": "aligned"}
    return fl.gathered(place(x, device, **layout), place(rows.astype(index), device, step=2)), values


def run(function, device, shape, *operands, copies=(), out_dtype=np.float32, **keywords):
    out = Strided(device, shape, out_dtype, pad="aligned")
    keywords |= {"out": out.array, "device": device}
    if device != "cpu":
        assert [text[0] for text in fl.explain(function, *operands, **keywords).copies] == list(copies)
    function(*operands, **keywords)
    return out.read()


def check_along_m(device, rng, config):
    m, n, k = rng.integers(2, 300), 8 * rng.integers(1, 14), 8 * rng.integers(17, 50) + 3
    (a, values), ends = random_gather(rng, device, m, k), random_ends(rng, m)
    b = random_array(rng, (len(ends), k, n), np.float16)
    weights = place(b, device, order="column", pad="aligned")
    got = run(fl.grouped_matmul, device, (m, n), a, weights, offsets=place(ends, device), config=config)
    for g, rows in enumerate(ranges(ends)):
        assert_product(got[rows], values[rows], b[g])
    assert not got[ends[-1] :].any()


def check_along_k(device, rng, config):
    """Every other group of b is NaN, and so is what follows the last."""
    m, n, k, clean = 8 * rng.integers(1, 20), 8 * rng.integers(1, 14), rng.integers(130, 500), rng.integers(2)
    (a, values), ends = random_gather(rng, device, k, m, index=np.int64), random_ends(rng, k)
    b = random_array(rng, (k, n), np.float16)
    for own in [*ranges(ends)[1 - clean :: 2], slice(ends[-1], k)]:
        b[own] = np.nan
    keywords = {"offsets": place(ends, device), "config": config}
    got = run(fl.grouped_matmul, device, (len(ends), m, n), a.T, place(b, device), **keywords)
    for part, own in list(zip(got, ranges(ends), strict=True))[clean::2]:
        assert_product(part, values[own].T, b[own])


def check_row_sums(device, rng, width, dtype):
    ends = np.cumsum(rng.integers(0, 20, 50)).astype(np.int32)
    b, values = random_gather(rng, device, ends[-1] + 5, width, dtype)
    a = random_array(rng, (1, len(values)), dtype)
    operands, offsets = (place(a, device), b), place(ends, device)
    got = run(fl.grouped_matmul, device, (50, 1, width), *operands, offsets=offsets, out_dtype=dtype)
    for part, own in zip(got, ranges(ends), strict=True):
        assert_product(part, a[:, own], values[own])
    if device != "cpu":
        assert "sum_rows" in fl.explain(fl.grouped_matmul, *operands, offsets=offsets, device=device).source
