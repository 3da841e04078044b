"""Random scaled operands, each with the f64 array that it reads as."""

import ml_dtypes
import numpy as np
from helpers import E4M3, E5M2, assert_close, place
from prologue_helpers import pack

import falchion as fl

_RANGES = {"int4": (-8, 8), "uint4": (0, 16), "e2m1": (0, 16), "int8": (-128, 128), "uint8": (0, 256)}


def spread(blocks, block, shape):
    repeated = blocks.astype(np.float64).repeat(block[0], -2).repeat(block[1], -1)
    return repeated[..., : shape[-2], : shape[-1]]


def random_scaled(rng, device, kind, shape, block, scales=np.float32, zeros=None, order="row"):
    """4-bit values are packed along the last axis. `order` is that of the scales and the zero points."""
    if kind in _RANGES:
        stored = values = rng.integers(*_RANGES[kind], shape).astype(np.uint8 if kind == "uint8" else np.int8)
        if "8" not in kind:
            stored = pack(values, -1)
        if kind == "e2m1":
            values = values.view(ml_dtypes.float4_e2m1fn)
    else:
        stored = values = rng.standard_normal(shape).astype({"e4m3": E4M3, "e5m2": E5M2}[kind])
    operand = place(stored, device, pad="aligned")
    operand = operand if stored.shape == shape else fl.packed(operand, kind, -1)

    counts = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    if scales == "e8m0":
        factors = rng.integers(120, 130, counts).astype(np.uint8)
        multipliers = factors.view(ml_dtypes.float8_e8m0fnu)
    else:
        factors = multipliers = (rng.uniform(0.02, 1, counts) * rng.choice([-1, 1], counts)).astype(scales)
    points = np.zeros(counts) if zeros is None else rng.integers(0, 16, counts).astype(zeros)
    exact = (values.astype(np.float64) - spread(points, block, shape)) * spread(multipliers, block, shape)
    given = None if zeros is None else place(points, device, order=order)
    return fl.scaled(operand, place(factors, device, order=order), block, given), exact


def assert_scaled_product(got, a, b):
    """Hopper keeps 14 bits within a K step of fp8, as `helpers.sum_error` says."""
    assert_close(got, a @ b, (a.shape[-1] * 2.0**-23 + 12 * 2.0**-13) * (abs(a) @ abs(b)))
