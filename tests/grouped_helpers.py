"""Checks of each form of grouped GEMM on random groups."""

import itertools

import numpy as np
from helpers import Strided, assert_product, place, random_array

import falchion as fl


def random_ends(rng, total):
    """Some groups are empty, and the last often falls short."""
    ends = np.sort(rng.integers(0, total + 1, rng.integers(1, 6)))
    ends = np.repeat(ends, rng.integers(1, 3, len(ends)))
    return np.concatenate([[0] * rng.integers(2), ends, [total] * rng.integers(2)]).astype(np.int32)


def ranges(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def check_split_m(device, rng, dtype=np.float16, out_dtype=np.float16, orders=("row", "row"), **keywords):
    m, n, k = rng.integers(1, 400), 8 * rng.integers(1, 20), 16 * rng.integers(1, 10)
    ends = random_ends(rng, m)
    a, b = random_array(rng, (m, k), dtype), random_array(rng, (len(ends), k, n), dtype)
    out = Strided(device, (m, n), out_dtype, pad=8)
    operands = (place(x, device, order=order) for x, order in zip((a, b), orders, strict=True))
    fl.grouped_matmul(*operands, offsets=place(ends, device), out=out.array, device=device, **keywords)
    got = out.read()
    for g, rows in enumerate(ranges(ends)):
        assert_product(got[rows], a[rows], b[g], keywords.get("precision"))
    assert not got[ends[-1] :].any()


def check_split_k(device, rng, dtype=np.float16, out_dtype=np.float16, orders=("row", "row"), **keywords):
    """Every other group, and all past the last, is NaN where the type has one."""
    m, n, k = 8 * rng.integers(1, 20), 8 * rng.integers(1, 20), 16 * rng.integers(1, 25)
    ends = random_ends(rng, k)
    for clean in (0, 1):
        a, b = random_array(rng, (m, k), dtype), random_array(rng, (k, n), dtype)
        for own in [*ranges(ends)[1 - clean :: 2], slice(ends[-1], k)] * (dtype is not np.int8):
            a[:, own] = b[own] = np.nan
        out = Strided(device, (len(ends), m, n), out_dtype, pad=8)
        operands = (place(x, device, order=order) for x, order in zip((a, b), orders, strict=True))
        fl.grouped_matmul(*operands, offsets=place(ends, device), out=out.array, device=device, **keywords)
        for got, own in list(zip(out.read(), ranges(ends), strict=True))[clean::2]:
            assert_product(got, a[:, own], b[own], keywords.get("precision"))


def check_list(device, rng, dtype=np.float16, out_dtype=np.float16, **keywords):
    sizes = rng.integers(0, 150, (rng.integers(1, 7), 3))
    sizes[rng.random(sizes.shape) < 0.08] = 0
    a = [random_array(rng, (m, k), dtype) for m, _, k in sizes]
    b = [random_array(rng, (k, n), dtype) for _, n, k in sizes]

    def layout():
        return {
            "order": rng.choice(["row", "row", "column"]),
            "pad": rng.integers(3),
            "shift": rng.integers(2),
        }

    outs = [Strided(device, (m, n), out_dtype, **layout()) for m, n, _ in sizes]
    operands = ([place(x, device, **layout()) for x in side] for side in (a, b))
    fl.grouped_matmul(*operands, out=[out.array for out in outs], device=device, **keywords)
    for out, left, right in zip(outs, a, b, strict=True):
        assert_product(out.read(), left, right, keywords.get("precision"))
