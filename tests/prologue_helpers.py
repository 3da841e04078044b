"""Quantised weights, and the prologue that scales them."""

import numpy as np
from helpers import place

import falchion as fl


def pack(values, axis):
    even, odd = (np.take(values, range(first, values.shape[axis], 2), axis) for first in (0, 1))
    return (even & 15 | odd << 4).astype(np.uint8)


def quantised(rng, device, kind, order, k, n):
    """The values, and the operand that holds them with aligned rows."""
    low, high = {"int4": (-8, 8), "uint4": (0, 16), "int8": (-128, 128), "uint8": (0, 256)}[kind]
    values = rng.integers(low, high, (k, n)).astype(np.uint8 if kind == "uint8" else np.int8)
    stored = pack(values, 0) if "4" in kind else values
    operand = place(stored, device, order={"C": "row", "F": "column"}[order], pad="aligned")
    return values, fl.packed(operand, kind, 0) if "4" in kind else operand


def times(w, s):
    return w * s


def stuck_bits(w, zeros, ones, enabled):
    return fl.where(enabled, (w & ~zeros) | ones, w)
