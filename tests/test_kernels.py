"""Each code path of the kernels, forced by a config, against NumPy in f64."""

import ml_dtypes
import numpy as np
import pytest

import falchion as fl

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
F16, F32, F64, I8, U8, I32 = np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32


def forced(family, tile, **fields):
    return fl.Config(family=family, tile=tile, **{"cluster": (1, 1), "swap": False} | fields)


def whole(family, tile, **fields):
    return forced(family, tile, **{"split_k": 1, "stream_k": False, "schedule": "cooperative"} | fields)


# Types of a, b and the result; layouts of the three; config; precision.
CASES = [
    (F16, F16, F16, "rcr", whole("sm90", (128, 256, 64), cluster=(2, 1)), None),
    (BF16, BF16, BF16, "rrr", whole("sm90", (128, 192, 64), cluster=(1, 2), schedule="pingpong"), None),
    (F16, F16, F32, "crr", whole("sm90", (256, 128, 64), cluster=(2, 2), band=1), None),
    (BF16, BF16, BF16, "ccc", whole("sm90", (192, 96, 64), swap=True), None),
    (F16, F16, F16, "rcr", whole("sm90", (128, 96, 64), swap=True, schedule="pingpong"), None),
    (F16, F16, F16, "rrc", whole("sm90", (64, 48, 32), stages=2), None),
    (F16, F16, F16, "rrr", whole("sm90", (64, 160, 128), schedule="pingpong", stages=3), None),
    (BF16, BF16, F32, "rcr", whole("sm90", (64, 8, 16), swap=True), None),
    (F16, F16, F16, "rcr", forced("sm90", (128, 128, 64), cluster=(2, 1), split_k=3), None),
    (F16, F16, F16, "crr", forced("sm90", (128, 64, 64), schedule="pingpong", stream_k=True), None),
    (BF16, BF16, BF16, "rcr", forced("sm90", (64, 32, 64), cluster=(1, 2), stream_k=True), None),
    (F32, F32, F32, "rcr", whole("sm90", (128, 128, 32), cluster=(2, 1)), "tf32"),
    (U8, I8, I32, "rrr", whole("sm90", (128, 256, 128)), None),
    (E4M3, E5M2, F32, "rcr", whole("sm90", (256, 64, 128)), None),
    (E4M3, E4M3, BF16, "ccr", whole("sm90", (64, 128, 128), schedule="pingpong"), None),
    (E5M2, E4M3, F32, "rcr", whole("sm90", (128, 128, 128)), "fast_fp8"),
    (BF16, BF16, BF16, "rcr", whole("sm80", (128, 256, 64)), None),
    (F16, F16, F16, "crr", whole("sm80", (128, 128, 32), stages=5), None),
    (F16, F16, F32, "rrc", forced("sm80", (16, 32, 16), stages=2, split_k=5), None),
    (I8, U8, I32, "rcr", forced("sm80", (64, 128, 128), stream_k=True), None),
    (F32, F32, F32, "rrr", whole("sm80", (64, 64, 32)), "tf32"),
    (F32, F32, F32, "ccr", whole("sm80", (128, 64, 16)), "3xtf32"),
    (F64, F64, F64, "rcr", whole("sm80", (128, 128, 16)), None),
    (F64, F64, F64, "crr", forced("sm80", (32, 64, 8), split_k=2), None),
    (F32, F32, F32, "rcr", whole("simt", (128, 128, 16)), None),
    (F32, F32, F32, "crr", forced("simt", (32, 64, 8), split_k=4), None),
    (F16, F16, F16, "rrr", whole("simt", (64, 64, 32)), None),
    (I8, I8, I32, "rcr", whole("simt", (256, 128, 32)), None),
    (F64, F64, F64, "rrc", whole("simt", (64, 32, 8), swap=True), None),
]
# Less than a tile; edges on every side; and, where the device is quick, many tiles for each block.
SHAPES = {"emulator": [(1, 16, 32, 16), (2, 272, 304, 208)]}
SHAPES["cuda"] = [*SHAPES["emulator"], (3, 2064, 1808, 1104)]


def laid_out(values, layout):
    return values if layout == "r" else np.ascontiguousarray(values.swapaxes(1, 2)).swapaxes(1, 2)


def random(rng, dtype, shape):
    if dtype in (I8, U8):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def case_name(case):
    *types, layouts, config, precision = case
    fields = [value for value in config.given().values() if isinstance(value, str | tuple)]
    return "-".join(map(str, [*(np.dtype(t).name for t in types), layouts, *fields, precision]))


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_config(case, kernel_device):
    type_a, type_b, type_out, layouts, config, precision = case
    rng = np.random.default_rng(0)
    for batch, m, n, k in SHAPES[kernel_device]:
        a = laid_out(random(rng, type_a, (batch, m, k)), layouts[0])
        b = laid_out(random(rng, type_b, (batch, k, n)), layouts[1])
        out = laid_out(np.full((batch, m, n), -77 if type_out is I32 else np.nan, type_out), layouts[2])
        fl.matmul(a, b, out=out, config=config, precision=precision, device=kernel_device)

        expected = a.astype(F64) @ b.astype(F64)
        allowed = 0
        if type_out is not I32:
            # What one term can lose: to TF32's rounding, to an fp8 sum's 14 bits, or to a plain sum's.
            per_term = {"tf32": 2**-10, "fast_fp8": 2**-10}.get(
                precision, 2**-12 if a.itemsize == 1 else 2**-20
            )
            per_term *= 2**-29 if type_a is F64 else 1
            magnitudes = np.abs(a.astype(F64)) @ np.abs(b.astype(F64))
            allowed = per_term * magnitudes + float(ml_dtypes.finfo(type_out).eps) / 2 * np.abs(expected)
        wrong = ~(np.abs(out.astype(F64) - expected) <= allowed)
        assert not wrong.any(), f"{wrong.sum()} wrong in {out.shape}, first at {np.argwhere(wrong)[0]}"
