"""A size that the process has not met repeats no work that depends on no size, and gets the same answers."""

import collections
import random
import sys

import numpy as np
import pytest

import falchion as fl
from falchion import fusion, tuner
from falchion.arrays import Layout
from falchion.codegen.kernel import Kernel
from falchion.core.dtypes import BF16, F32, I8
from falchion.core.errors import ArgumentError
from falchion.core.target import TYPICAL
from falchion.core.tensor import Tensor, dense_strides
from falchion.fusion import tracer
from falchion.lowering import lower
from falchion.tuner import cost, ranking, search


def bias_gelu(x, bias):
    return fl.gelu(x + bias)


def matmul(m):
    a, b, bias = (Layout.dense(BF16, shape) for shape in [(m, 4096), (4096, 4096), (4096,)])
    return fl.explain(fl.matmul, a, b, epilogue=bias_gelu, args={"bias": bias}, device="emulator")


def calls_made(function):
    counts = collections.Counter()
    sys.setprofile(lambda frame, event, _: counts.update([frame.f_code] * (event == "call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return counts


def test_a_new_m_traces_nothing_builds_no_kernel_and_generates_no_source():
    matmul(3001)
    later = calls_made(lambda: matmul(3002))
    assert matmul(3001).source is matmul(3002).source
    for function in (bias_gelu, Kernel.__init__):
        assert not later[function.__code__]
    assert not [code for code in later if code.co_name in ("_config_struct", "_add_struct", "digest")]


def test_a_nearby_m_ranks_nothing():
    first, later = (lower(matmul(m).problem, TYPICAL[90]) for m in (3001, 3002))
    search._defaults.clear()
    assert calls_made(lambda: tuner.choose(first))[cost.CostModel.estimate.__code__]
    assert not calls_made(lambda: tuner.choose(later))[cost.CostModel.estimate.__code__]


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("dtype", [BF16, I8])
def test_a_kept_choice_is_the_best_of_a_fresh_ranking(dtype, column_major):
    generator = random.Random(0)
    for m in [0, 1, 17, 18, 121, 127, 128, 257, 288, 2**31 - 2**12, *generator.sample(range(1, 700), 60)]:
        a = Layout(dtype, (m, 1000), (dtype.size, 8192)) if column_major else Layout.dense(dtype, (m, 1024))
        b = Layout.dense(BF16, (a.shape[1], generator.choice([136, 776])))
        lowered = lower(fl.explain(fl.matmul, a, b, device="cpu").problem, TYPICAL[90])
        best, _ = next(ranking.rankings(lowered, fl.Config()))
        assert tuner.choose(lowered)[:2] == (best.config, best.seconds)


FUNCTIONS = [
    lambda x, y: fl.relu(x + y),
    lambda x, y: (x, y * 2),
    lambda x, y: fl.where(fl.index(0) > fl.index(1), x, y),
    lambda x, y: x / x.shape[0] + y,
    lambda x, y: x[..., 0::2] * y,
    lambda x, y: fl.sum(x * y, 0),
    lambda x, y: fl.reshape(x + y, (2, -1)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_reused_trace_equals_a_fresh_one(function):
    def outcome(trace, shape, own):
        args = {"y": Tensor(2, BF16, own, dense_strides(own))}
        try:
            found = trace(function, F32, BF16, shape, shape, args)
        except ArgumentError as error:
            return str(error)
        return found, [term.shape for term in found.terms.values()]

    generator = np.random.default_rng(0)
    for _ in range(200):
        m, n, other = map(int, generator.choice([0, 1, 2, 3, 4, 6, 8], 3))
        own = [(n,), (m, 1), (m, n), (m, n // 2), (other,), ()][generator.integers(6)]
        assert outcome(fusion.trace, (m, n), own) == outcome(tracer.trace, (m, n), own)
