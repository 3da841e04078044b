"""With `Config(split_k=1, stream_k=False)`, a row of the result has the same bits whatever M is."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import BF16, E4M3, assert_product, place, random_array, to_numpy
from problem_helpers import problem
from prologue_helpers import quantised, times

import falchion as fl
from falchion import tuner
from falchion.core.target import TYPICAL
from falchion.lowering import lower
from falchion.tuner import records

INVARIANT = fl.Config(split_k=1, stream_k=False)


def products(accum, bias, rows):
    """Sums of products, which a compiler could fuse in several ways."""
    return 0.3 * accum + 0.7 * rows - bias * 1.1 + fl.silu(bias) + fl.gelu(accum * rows)


def row_sums(accum, bias, rows):
    x = accum + bias + rows
    return x, fl.sum(x * x, axis=1), fl.sum(fl.gelu(x), axis=1)


def affine(w, s):
    return w * s * 0.7 + s * 1.3


# The operands' type, the weights' if it differs, and keywords.
CASES = {
    "bf16": (BF16, None, {}),
    "f16": (np.float16, None, {}),
    "fp8": (E4M3, None, {}),
    "fast_fp8": (E4M3, None, {"precision": "fast_fp8"}),
    "tf32": (np.float32, None, {"precision": "tf32"}),
    "3xtf32": (np.float32, None, {"precision": "3xtf32"}),
    "f32": (np.float32, None, {}),
    "f64": (np.float64, None, {}),
    "products": (BF16, None, {"epilogue": products}),
    "row_sums": (BF16, None, {"epilogue": row_sums}),
    "int8": (BF16, "int8", {}),
    "int4": (np.float16, "int4", {"prologue_b": times}),
    "affine": (BF16, "uint4", {"prologue_b": affine}),
}


class Case:
    def __init__(self, name, device, m, n, k):
        (dtype, weights, self.keywords), rng = CASES[name], np.random.default_rng(0)
        self.device, self.a, self.args = device, random_array(rng, (m, k), dtype), {}
        self.a[1] = -0.0
        if weights:
            self.values, self.b = quantised(rng, device, weights, "F", k, n)
        else:
            self.values = random_array(rng, (k, n), dtype)
            self.b = place(self.values, device, order="column")
        if "prologue_b" in self.keywords:
            self.args = {"s": fl.blocked(random_array(rng, (-(-k // 128), n), dtype), 128, 0)}
        if "epilogue" in self.keywords:
            self.args = {"bias": random_array(rng, (n,), dtype), "rows": random_array(rng, (m, n), dtype)}

    def call(self, rows, config=INVARIANT, explain=False):
        args = {name: x[rows] if name == "rows" else x for name, x in self.args.items()}
        count = 3 if self.keywords.get("epilogue") is row_sums else 1
        out_dtype = ("f64" if self.a.dtype == np.float64 else "f32",) * count
        keywords = self.keywords | {
            "args": args,
            "out_dtype": out_dtype,
            "config": config,
            "device": self.device,
        }
        if explain:
            return fl.explain(fl.matmul, self.a[rows], self.b, **keywords)
        results = fl.matmul(place(self.a[rows], self.device), self.b, **keywords)
        return [to_numpy(x) for x in (results if isinstance(results, tuple) else [results])]


def assert_same_bits(got, expected, rows, note):
    for x, y in zip(got, expected, strict=True):
        assert np.isfinite(x).all() and x.tobytes() == y[rows].tobytes(), note


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_rows_keep_their_bits_as_the_chosen_kernel_changes(name):
    case = Case(name, "cuda", 1400, 2048, 1056)
    batches = [slice(first, first + m) for first, m in enumerate([1400, 700, 321, 130, 40, 7, 1])]
    assert len({case.call(rows, explain=True).config for rows in batches}) > 1
    with ThreadPoolExecutor() as pool:
        whole, *parts = pool.map(case.call, batches)
    for rows, part in zip(batches[1:], parts, strict=True):
        assert_same_bits(part, whole, rows, rows)
    if not case.args:
        assert_product(whole[0], case.a, case.values, case.keywords.get("precision"))


@pytest.mark.parametrize("name", CASES)
def test_candidates_of_all_kinds_agree(kernel_device, name):
    """So neither the cost model nor tuning can change a row. K is no multiple of a step."""
    case, rows = Case(name, kernel_device, 70, 208, 288), slice(3, 12)
    expected, rng = case.call(slice(None)), np.random.default_rng(1)
    posed = case.call(rows, explain=True).problem
    kinds = {}
    for config in rng.permutation(
        tuner.candidates(lower(posed, fl.devices.get_target(kernel_device)), INVARIANT)
    ):
        kinds.setdefault((config.family, config.swap, config.tile[2], config.schedule), config)
    for config in kinds.values():
        assert_same_bits(case.call(rows, config), expected, rows, config)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_row_sums_are_chunked_alike_for_every_m(capability):
    def chunks(m, n):
        fused = {"epilogue": row_sums, "args": [("bias", (n,)), ("rows", (m, n))]}
        lowered = lower(problem(sizes=(m, n, 512), **fused), TYPICAL[capability])
        kernels = [x.kernel for _, ranking in tuner.ranking.rankings(lowered, INVARIANT) for x in ranking]
        return {(kernel.family, kernel.config.swap, kernel.chunk_columns) for kernel in kernels}

    for n in (1000, 1001):
        assert len(set().union(*(chunks(m, n) for m in (1, 2, 64, 129, 5000)))) == 1


def test_a_record_that_rounds_otherwise_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    lowered = lower(problem(), TYPICAL[90])
    for family, is_taken in (("sm90", True), ("simt", False)):
        config = tuner.candidates(lowered, replace(INVARIANT, family=family))[-1]
        records.write(
            records.Record(records.key_of(lowered, INVARIANT), records.sizes_of(lowered), config, "first")
        )
        assert (tuner.choose(lowered, INVARIANT).config == config) == is_taken
