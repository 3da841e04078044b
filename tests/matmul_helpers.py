"""Every pairing of operand types, random layouts, and an epilogue with a reduction."""

import itertools

import numpy as np
from helpers import BF16, E4M3, E5M2

import falchion as fl

F16, F32, F64, I8, U8, I32 = np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32
BYTES = [I8, U8, E4M3, E5M2]
PAIRINGS = [
    *((dtype, dtype, dtype, None) for dtype in (F16, BF16, F32, F64)),
    (F32, F32, F32, "tf32"),
    (F32, F32, F32, "3xtf32"),
    (E4M3, E4M3, BF16, "fast_fp8"),
    *((a, b, I32, None) for a, b in itertools.product([I8, U8], repeat=2)),
    *((a, b, BF16, None) for a, b in itertools.product([E4M3, E5M2], repeat=2)),
    *((a, b, b, None) for a, b in itertools.product(BYTES, [F16, BF16])),
    *((a, b, a, None) for a, b in itertools.product([F16, BF16], BYTES)),
]


def random_layout(rng, rank):
    return {
        "order": rng.permutation(rank).tolist() if rng.random() < 0.3 else ["row", "column"][rng.integers(2)],
        "pad": ["aligned", "aligned", 0, 3][rng.integers(4)],
        "step": 2 if rng.random() < 0.15 else 1,
        "flip": [axis for axis in range(rank) if rng.random() < 0.08],
        "shift": int(rng.random() < 0.2),
    }


def with_sums(accum, bias, residual):
    d = accum + bias + residual
    return d, fl.sum(d, axis=0)
