"""A size that the process has not met repeats no work that depends on no size, and gets the same answers."""

import collections
import random
import sys

import numpy as np
import pytest

import falchion as fl
from falchion import devices, fusion, tuner
from falchion.arrays import Layout
from falchion.codegen.kernel import Kernel
from falchion.codegen.rows import ResizableProgram
from falchion.core.dtypes import BF16, E4M3, F32, I8, I32
from falchion.core.errors import ArgumentError
from falchion.core.target import TYPICAL
from falchion.core.tensor import Tensor, dense_strides
from falchion.fusion import tracer
from falchion.lowering import lower
from falchion.ops import resizing
from falchion.ops.arguments import read_arguments
from falchion.ops.signature import Signature
from falchion.tuner import cost, ranking, records, search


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


EPILOGUES = [
    *[None] * 6,
    lambda x, column: fl.gelu(x + column),
    lambda x, row, full, scalar: scalar * x * row + full,
    lambda x, full: (x + full, fl.relu(x)),
    lambda x, full: (x, fl.sum(x * full, 0)),
    lambda x: x / x.shape[0],
    lambda x: x[..., 0::2] * x[..., 1::2],
    lambda x: fl.where(fl.index(-2) > fl.index(-1), x, 0),
]
CONFIGS = [
    *[{}] * 12,
    {"split_k": 3},
    {"stream_k": True},
    {"swap": True},
    {"family": "sm80"},
    {"schedule": "pingpong"},
    {"tile": (192, 64, 32), "cluster": (1, 2)},
]


def call_with_rows(seed, rows):
    """For one seed, only the rows differ. Some other extents are among the rows that the test tries."""
    random_ = random.Random(seed)
    choice = random_.choice

    def array(dtype, *shape):
        order = choice(["dense"] * 24 + ["padded", "shifted", "columns", "repeated", "reversed"])
        dense = Layout.dense(dtype, (*shape[:-1], shape[-1] + 24 * (order == "padded")))
        first, *strides = dense.strides
        if order == "columns" and strides:
            first, strides[-1] = dtype.size, 2**33
        first *= {"repeated": 0, "reversed": -1}.get(order, 1)
        return Layout(dtype, shape, (first, *strides), None, dtype.size * (order == "shifted"))

    dtype, other, precision = choice(
        [*[(BF16, BF16, None)] * 4, (E4M3, E4M3, None), (I8, BF16, None), (F32, F32, "tf32")]
    )
    n, k = choice([200, 256, 1000, 4096, 77]), choice([64, 256, 1024, 4096, 100])
    keywords = {"precision": precision, "config": fl.Config(**choice(CONFIGS)), "device": "emulator"}
    function, shape, a = fl.matmul, (rows, n), array(dtype, rows, k)
    match choice(["matmul"] * 5 + ["grouped", "grouped", "grouped k", "batched", "vector", "conv2d"]):
        case "matmul":
            b = choice([array(other, k, n), Layout.dense(other, (k, n), order=(1, 0))])
        case "grouped":
            groups = choice([3, 8, 60, 200])
            function, b, keywords["offsets"] = (
                fl.grouped_matmul,
                array(other, groups, k, n),
                array(I32, groups),
            )
        case "grouped k":
            function, b, keywords["offsets"] = fl.grouped_matmul, array(other, k, n), array(I32, 3)
            shape = (3, rows, n)
        case "batched":
            a, b, shape = array(dtype, rows, 5, k), array(other, *choice([(), (rows,)]), k, n), (rows, 5, n)
        case "vector":
            b, shape = array(other, k), (rows,)
        case "conv2d":
            function, a, b = fl.conv2d, array(dtype, rows, 9, 7, 64), array(other, n, 3, 3, 64)
            shape, keywords["stride"] = (rows, 4, 3, n), 2
    epilogue = keywords["epilogue"] = choice(EPILOGUES)
    args = {
        "column": array(F32, shape[-1]),
        "row": array(F32, *shape[:-1], 1),
        "full": array(BF16, *shape),
        "scalar": 2.0,
    }
    names = epilogue.__code__.co_varnames[1 : epilogue.__code__.co_argcount] if epilogue else ()
    keywords["args"] = {name: args[name] for name in names}
    if epilogue not in EPILOGUES[8:] and random_.random() < 0.6:
        keywords["out"] = array(BF16, *shape)
    return read_arguments(function, (a, b), keywords)


def all_that_runs(request, program):
    launches = [
        (vars(x) | {"params": None}, x.params.template, x.params.scalars, x.params.pointers, x.params.maps)
        for x in program.launches
    ]
    names = "problem operation layouts names kinds device output_slots single staged".split()
    return [getattr(request, x) for x in names], request.pairs(), launches, vars(program) | {"launches": None}


def test_a_resized_call_equals_one_that_is_prepared_afresh(monkeypatch):
    def fresh(given):
        request = given.request()
        return all_that_runs(request, request.generate()[1])

    def resized(given):
        request = resizing.request_for(Signature(*given.signature), given.functions)
        return all_that_runs(request, resizing.program_for(request))

    def outcome(prepare, given):
        try:
            return prepare(given)
        except fl.Error as error:
            return repr(error)

    used = collections.Counter()
    for kind in (resizing._Template, ResizableProgram):

        def counted(self, *arguments, method=kind.resized):
            used[type(self)] += bool(found := method(self, *arguments))
            return found

        monkeypatch.setattr(kind, "resized", counted)
    monkeypatch.setattr(devices, "get_target", lambda name: TYPICAL[90])
    for seed in range(40):
        generator, sizes = random.Random(seed), [0, 1, 2, 3, 8, 127, 128, 129, 192, 200, 256, 1000, 1024]
        for top in (64 * generator.randrange(3, 64), 64 * 2 ** generator.randrange(2, 26)):
            sizes += [top + 1, top, top - 32, top - 63, top - 64, *generator.sample(range(top - 63, top), 3)]
        generator.shuffle(sizes)
        for rows in sizes:
            given = call_with_rows(seed, rows)
            assert outcome(resized, given) == outcome(fresh, given), (seed, rows)
    assert used[resizing._Template] > 500 and used[ResizableProgram] > 60


def test_a_record_that_appears_later_is_found_by_the_next_new_size(monkeypatch, tmp_path):
    def prepared(m):
        operands = Layout.dense(BF16, (m, 1024)), Layout.dense(BF16, (1024, 512))
        given = read_arguments(fl.matmul, operands, {"device": "emulator"})
        request = resizing.request_for(Signature(*given.signature), None)
        return request, resizing.program_for(request).launches[0].name

    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    request, default = prepared(300)
    assert prepared(301)[1] == default
    config = tuner.candidates(request.lowered, fl.Config(family="sm80"))[0]
    records.write(
        records.Record(records.key_of(request.lowered, fl.Config()), (1, 302, 512, 1024), config, "first")
    )
    assert "sm80" in prepared(302)[1] and "sm80" not in default


def test_each_m_that_shares_a_program_writes_its_own_rows(device):
    generator = np.random.default_rng(0)
    a, b, residual = (generator.integers(-3, 4, x).astype("f2") for x in [(320, 72), (72, 136), (320, 136)])
    for m in (290, 320, 289, 301, 319):
        out, config = np.full((321, 136), np.nan, "f2"), fl.Config(split_k=1, stream_k=False)
        fused = {"epilogue": lambda x, y: x + y, "args": {"y": residual[:m]}}
        fl.matmul(a[:m], b, out=out[:m], config=config, device=device, **fused)
        np.testing.assert_array_equal(out[:m], a[:m].astype("f4") @ b + residual[:m])
        assert np.isnan(out[m:]).all()
