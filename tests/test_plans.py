"""`Gemm`: its constructor, `run`, alpha and beta, and activations."""

import copy
import inspect
import logging
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from fake_driver import FakeDriver
from helpers import (
    BF16,
    E4M3,
    Interface,
    Strided,
    assert_close,
    assert_linear,
    assert_product,
    f64,
    gpu_torch,
    place,
    random_array,
    sum_error,
    to_numpy,
)

import falchion as fl
from falchion import fusion

ROW, COLUMN = fl.LayoutType.RowMajor, fl.LayoutType.ColumnMajor
M, N, K = 72, 136, 96
RNG = np.random.default_rng(0)
A, B, C = (random_array(RNG, shape, np.float16) for shape in [(M, K), (K, N), (M, N)])
# With one tile for every size, tests share their kernels.
TILE = {
    "threadblock_shape": [64, 64, 64],
    "cluster_shape": [1, 1, 1],
    "kernel_schedule": "TmaWarpSpecializedCooperative",
}

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def half_plan(**keywords):
    plan = fl.Gemm(**{"element": np.float16, "layout": ROW} | keywords)
    if plan.cc == 90:
        plan.tile_description = TILE
    return plan


def test_the_first_program(where):
    size = 128 if where == "emulator" else 1024
    plan = fl.op.Gemm(element=np.float16, layout=fl.LayoutType.RowMajor)
    a, b, c, d = [np.ones((size, size), dtype=np.float16) for _ in range(4)]
    plan.run(a, b, c, d)
    assert (d == size).all() and (c == 1).all()


def test_names_and_signatures():
    import falchion.epilogue
    import falchion.op
    import falchion.swizzle
    from falchion.epilogue import relu

    assert (falchion.op.Gemm, falchion.op.OperationBase, relu) == (fl.Gemm, fl.OperationBase, fl.relu)
    assert issubclass(fl.Gemm, fl.OperationBase)
    tiles = "tile_description alignment_A alignment_B alignment_C"
    signatures = {
        fl.Gemm: "A B C D alpha=1.0 beta=0.0 element_accumulator element layout element_A element_B "
        "element_C element_D layout_A layout_B layout_C cc kernel_cc",
        half_plan().run: "A B C D alpha beta sync=True print_module=False visitor_args stream",
        half_plan().construct: tiles,
        half_plan().compile: tiles + " print_module=False",
        fl.Tensor: "tensor element shape layout_tag is_constant=False stride",
    }
    for function, expected in signatures.items():
        parameters = inspect.signature(function).parameters.values()
        assert " ".join(f"{p.name}={p.default}".removesuffix("=None") for p in parameters) == expected
    enums = [fl.DataType, fl.LayoutType, fl.OpcodeClass, fl.MathOperation, fl.KernelScheduleType]
    enums += [fl.EpilogueScheduleType, fl.TileSchedulerType]
    assert [len(enum) for enum in enums] == [13, 5, 2, 4, 12, 4, 3]
    swizzles = falchion.swizzle.get_swizzling_functors()
    assert len(swizzles) == 9 and all(getattr(falchion.swizzle, x.name) is x for x in swizzles)


def test_alpha_and_beta_change_without_a_trace_or_a_compile(where, monkeypatch):
    plan, traces = half_plan(), []
    a, b, c = (place(x, where) for x in (A, B, C))
    for step, (alpha, beta) in enumerate([(1.0, 0.0), (2, -1), (np.float32(0.5), 0), (0, 0.25), (-1.5, 0.0)]):
        d = Strided(where, (M, N), np.float16)
        assert plan.run(a, b, c, d.array, alpha, beta).D is d.array
        assert_linear(d.read(), A, B, C, float(alpha), beta)
        if not step:
            before = fl.stats()
            monkeypatch.setattr(fusion, "trace", lambda *given: traces.append(given))
    assert (traces, fl.stats().compiles, fl.stats().cache_hits) == ([], before.compiles, before.cache_hits)


def test_arrays_and_scalars_of_the_constructor_are_defaults():
    d, other = np.full((M, N), np.nan, np.float16), np.full((M, N), np.nan, np.float16)
    plan = fl.Gemm(A, B, C, d, 2.0, 0.5)
    assert plan.run().D is d
    plan.run(B=-B, D=other, beta=0.0)
    assert_linear(d, A, B, C, 2, 0.5)
    assert_linear(other, A, -B, C, 2, 0)


def test_c_is_not_read_while_beta_is_zero(where):
    d = Strided(where, (M, N), np.float16)
    half_plan().run(place(A, where), place(B, where), place(np.full_like(C, np.nan), where), d.array)
    assert_product(d.read(), A, B)


def test_c_is_not_checked_while_beta_is_zero(caplog):
    both = np.zeros((M + 1, N), np.float16)
    plan, d = half_plan(), both[1:]
    bad = {"C has shape": C[:5], "C has type float32": C.astype(np.float32), "C, of type str": "none"}
    bad |= {"D overlaps C": both[:-1], "no C was given": None}
    for message, c in bad.items():
        for _ in range(2):
            d[...] = np.nan
            plan.run(A, B, c, d)
            assert_product(d, A, B)
            with pytest.raises(fl.Error, match=message):
                plan.run(A, B, c, d, beta=1)
    plan.run(A, B, np.asfortranarray(C), d)
    assert not caplog.records
    plan.run(A, B, np.asfortranarray(C), d, beta=1)
    assert [message[:16] for message in caplog.messages] == ["C is ColumnMajor"]


def test_a_void_c():
    plan = half_plan(element_C=fl.DataType.void)
    assert_linear(plan.run(A, B, alpha=3).D, A, B, C, 3, 0)
    assert (
        len(plan.construct().problem.epilogue.inputs),
        len(half_plan().construct().problem.epilogue.inputs),
    ) == (0, 1)
    with pytest.raises(fl.ArgumentError, match=r"element_C is DataType\.void"):
        plan.run(A, B, C, beta=1)


def test_a_bias_is_scaled_by_beta_and_d_is_allocated(where):
    result = half_plan(element_D=fl.DataType.f32).run(
        place(A, where), place(B, where), place(C[:1], where), beta=0.5
    )
    assert (result.D.shape, result.D.dtype) == ((M, N), np.float32)
    assert_linear(result.D, A, B, C[:1], 1, 0.5)


def test_d_may_be_c(where):
    d = Strided(where, (M, N), np.float16, C)
    half_plan().run(place(A, where), place(B, where), d.array, d.array, 0.5, 2)
    assert_linear(d.read(), A, B, C, 0.5, 2)


@pytest.mark.parametrize(
    "batches",
    [((3,), (3,), (3,), (3,)), ((3,), (), (), (3,)), ((1,), (3,), (1,), (3,)), ((2, 3), (2, 3), (), (2, 3)),
     ((), (), (1,), ()), ((1,), (), (), ()), ((), (), (), (1,))],
)  # fmt: skip
def test_batches(where, batches):
    shapes = [(*batch, *x.shape) for batch, x in zip(batches, (A, B, C, C), strict=True)]
    a, b, c = (random_array(RNG, shape, np.float16) for shape in shapes[:3])
    d = Strided(where, shapes[3], np.float16)
    half_plan().run(place(a, where), place(b, where), place(c, where), d.array, 1.5, -0.5)
    # D may have a batch axis of one that the operands lack, or lack one that they have.
    shape = (*np.broadcast_shapes(*batches[:3]), M, N)
    assert_linear(d.read().reshape(shape), a, b, c, 1.5, -0.5)


def test_vectors_and_empty_axes():
    plan = half_plan()
    assert_product(plan.run(A, B[:, 0]).D, A, B[:, 0])
    assert plan.run(A[:0], B, C[:0], beta=1).D.shape == (0, N)
    assert (plan.run(A[:, :0], B[:0], C, beta=-1).D == -C).all()


def test_strides_decide_and_a_contradiction_is_reported_once(caplog):
    plan, b = half_plan(layout_A=COLUMN), np.asfortranarray(B)
    with caplog.at_level(logging.WARNING, "falchion"):
        for a in (np.asfortranarray(A), A[:1], A, A[:40], A[::2]):
            plan.activation = "identity"
            assert_product(plan.run(a, B).D, a, B)
        assert [(r.name, r.getMessage()[:52]) for r in caplog.records] == [
            ("falchion", "A is RowMajor, but the plan declares it ColumnMajor.")
        ]
        assert_product(fl.Gemm(element=np.float16).run(A, b).D, A, B)
        assert_product(fl.Gemm(A, b, layout=ROW).run().D, A, B)
        assert len(caplog.records) == 1


@pytest.mark.parametrize("name", "ABCD")
def test_an_array_of_another_type_is_named(name):
    arrays = {"A": A, "B": B, "C": C, "D": np.empty_like(C)}
    plan = half_plan(beta=1)
    plan.run(**arrays)
    arrays[name] = arrays[name].astype(BF16)
    with pytest.raises(fl.ArgumentTypeError, match=f"^{name} has type bfloat16; expected float16"):
        plan.run(**arrays)
    with pytest.raises(fl.ArgumentTypeError, match=f"^{name} has type bfloat16; .* element_{name}"):
        fl.Gemm(**arrays, **{f"element_{name}": np.float16})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"B": None}, "B is missing"),
        ({"B": B.T}, r"\(72, 96\) by b of shape \(136, 96\)"),
        ({"A": [[1.0]]}, "A, of type list, cannot be read"),
        ({"D": np.empty((N, M), np.float16)}, r"^D has shape \(136, 72\); expected \(72, 136\)"),
        ({"D": np.broadcast_to(C, C.shape)}, "^D is read-only"),
        ({"D": 1.0}, "D, of type float, cannot be read"),
        ({"C": np.stack([C, C]), "beta": 1}, "C has shape"),
        ({"alpha": "1"}, "alpha is of type str"),
        ({"alpha": 10**400}, "integer of 1329 bits is too large"),
        ({"visitor_args": {}}, "no epilogue_visitor"),
        ({"stream": "default"}, "stream is of type str"),
    ],
)
def test_bad_runs_are_refused(keywords, message):
    with pytest.raises(fl.Error, match=message):
        half_plan().run(**{"A": A, "B": B, "C": C} | keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"element": None}, "the type of A is not known"),
        ({"element": np.complex64}, "element has type complex64"),
        ({"element_B": np.float32}, "cannot multiply"),
        ({"element_D": fl.DataType.void}, "only C can be left out"),
        ({"element_accumulator": np.float64}, "element_accumulator is float64; expected float32"),
        ({"element_accumulator": fl.DataType.s32}, "element_accumulator is int32"),
        ({"layout": fl.LayoutType.TensorNHWC}, "for convolutions"),
        ({"layout_B": "diagonal"}, "layout_B is 'diagonal'"),
        ({"beta": None}, "beta is of type NoneType"),
        ({"cc": 9.0}, "cc is 9.0"),
        ({"cc": 81}, "compute capability is 81"),
        ({"cc": 86, "kernel_cc": 90}, "do not run on sm_86"),
    ],
)
def test_bad_plans_are_refused(keywords, message):
    with pytest.raises(fl.Error, match=message):
        fl.Gemm(**{"element": np.float16} | keywords)


def test_torch_tensors_on_the_host_get_the_result_by_their_strides():
    torch = pytest.importorskip("torch")
    a, w = torch.from_numpy(A).bfloat16(), torch.from_numpy(B).T.contiguous().bfloat16()
    for element in (fl.DataType.bf16, torch.bfloat16, BF16, "bf16"):
        d = torch.full((M, N), math.nan, dtype=torch.bfloat16)
        fl.Gemm(element=element, layout=ROW, layout_B=COLUMN).run(a, w.T, d, d)
        assert_product(to_numpy(d), to_numpy(a), to_numpy(w).T)
    assert isinstance(fl.Gemm(a, w.T).run().D, torch.Tensor)


def test_a_narrow_accumulator_is_met_with_the_wide_sum(where):
    ones = np.ones((8, 4104), np.float16)  # A sum in f16 would stop at 2048.
    d = half_plan(element_accumulator=np.float16).run(ones, ones.T.copy(), ones[:, :8].copy()).D
    assert (d == 4104).all()


def test_default_output_types():
    for a, b, d in [(np.int8, np.uint8, np.int32), (E4M3, E4M3, BF16), (np.int8, np.float16, np.float16)]:
        x, y = random_array(RNG, (5, 16), a), random_array(RNG, (16, 3), b)
        got = fl.Gemm(element_A=a, element_B=b).run(x, y).D
        assert got.dtype == d
        assert_product(got, x, y)


def test_f64_scalars_keep_their_precision():
    a, b, c = map(f64, (A, B, C))
    got = fl.Gemm(a, b, c).run(alpha=1 / 3, beta=0.1).D
    assert_close(got, (a @ b) / 3 + 0.1 * c, sum_error(a, b) + 2.0**-50)


def integer_case():
    """Its accumulators and its C have more bits than f32 holds."""
    a = RNG.integers(100, 128, (24, 2048), np.int8)
    b = RNG.integers(100, 128, (40, 2048), np.int8).T * np.where(np.arange(40) % 2, 1, -1).astype(np.int8)
    return a, b, random_array(RNG, (24, 40), np.int32) // 4, a.astype(object) @ b.astype(object)


def saturated(exact, dtype):
    return np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def test_whole_scalars_keep_integer_sums_exact_and_saturate(where):
    a, b, c, product = integer_case()
    plan = fl.Gemm(element=np.int8, element_C=np.int32, element_D=fl.DataType.s32)
    huge = 2**31 - 1
    plan.run(a, b, c)
    before = fl.stats()
    for alpha, beta in [(1.0, 0.0), (3, -1), (-81.0, 2), (huge, huge)]:
        got = plan.run(a, b, c, alpha=alpha, beta=beta).D
        assert (got == saturated(int(alpha) * product + int(beta) * c.astype(object), np.int32)).all()
    # These cancel to a small number from terms with more bits than f64 holds.
    near = (product - 1).astype(np.int32)
    assert (plan.run(a, b, near, alpha=huge - 2, beta=2 - huge).D == huge - 2).all()
    assert (fl.stats().compiles, fl.stats().cache_hits) == (before.compiles, before.cache_hits)


def test_an_int32_result_never_passes_through_f32(where):
    a, b, c, product = integer_case()
    plan, product = fl.Gemm(element=np.int8, element_C=np.int32, element_D=np.int32), f64(product)
    plan.activation = ("leaky_relu", 0.3)
    for alpha, beta in [(0.7, 0.1), (1, 0), (1, -0.0), (1e12, 1)]:
        total = alpha * product + beta * f64(c)
        assert_close(
            plan.run(a, b, c, alpha=alpha, beta=beta).D, np.where(total > 0, total, 0.3 * total), 1e-5
        )


def test_narrow_integer_results():
    a, b, _, product = integer_case()
    plan, c = fl.Gemm(element=fl.DataType.s8), random_array(RNG, product.shape, np.int8)
    assert (plan.run(a, b, c, beta=1).D == saturated(product + c, np.int8)).all()
    assert_close(plan.run(a, b, c, alpha=2.0**-19, beta=0.5).D, f64(product) * 2.0**-19 + c / 2, 1e-4)
    plan.activation = fl.epilogue.relu
    assert (plan.run(a, b, c, alpha=0, beta=1).D == np.maximum(c, 0)).all()


REFERENCES = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "identity": lambda x: x,
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
TOTAL = 0.25 * (f64(A) @ f64(B)) + f64(C)
# No activation's slope is above 2.
ACTIVATION_ERROR = sum_error(A, B) / 2 + 1e-5


@pytest.mark.parametrize("name", REFERENCES)
def test_activations(name):
    plan, function = half_plan(alpha=0.25, beta=1), getattr(fl.epilogue, name)
    assert [x.__name__ for x in plan.activations()] == list(REFERENCES)
    assert plan.activations() == fl.epilogue.get_activations() and plan.activation is fl.epilogue.identity
    for given in (function, name):
        plan.activation = given
        assert plan.activation is function
        assert_close(plan.run(A, B, C).D, REFERENCES[name](TOTAL), ACTIVATION_ERROR)
    assert_close(function(TOTAL), REFERENCES[name](TOTAL), 1e-12)


def test_a_slope_is_honoured_and_changes_without_a_trace(where, monkeypatch):
    plan = half_plan(alpha=0.25, beta=1)
    plan.activation = fl.epilogue.leaky_relu
    plan.run(A, B, C)
    before = fl.stats()
    monkeypatch.setattr(fusion, "trace", None)
    for slope in (0.5, 0, -1):
        plan.activation = ("leaky_relu", slope)
        assert_close(plan.run(A, B, C).D, np.where(TOTAL > 0, TOTAL, slope * TOTAL), ACTIVATION_ERROR)
    assert (fl.stats().compiles, fl.stats().cache_hits) == (before.compiles, before.cache_hits)


def test_any_function_is_an_activation_and_is_never_stale():
    plan, limit = half_plan(alpha=0.25, beta=1), 0
    plan.activation = lambda x: fl.clip(x, -limit, limit)
    for limit in (1.0, 2.0):
        assert_close(plan.run(A, B, C).D, np.clip(TOTAL, -limit, limit), ACTIVATION_ERROR)


@pytest.mark.parametrize("given", ["swish", 3, ("relu", 0.5), ("leaky_relu", "steep"), fl.epilogue.maximum])
def test_a_bad_activation_is_refused_and_changes_nothing(given):
    plan = half_plan()
    plan.activation = "tanh"
    with pytest.raises(fl.Error, match="activation"):
        plan.activation = given
    assert plan.activation is fl.tanh


def test_print_module_and_the_operation_of_a_run(where, capsys):
    plan = half_plan()
    assert plan.operation is None
    result = plan.run(A, B, C, print_module=True, sync=False)
    assert (result.sync(), result.sync()) == (None, None)
    assert_product(result.D, A, B)
    assert "FL_KERNEL" in plan.operation.rt_module.emit() in capsys.readouterr().out


def test_a_copied_plan_runs_with_settings_of_its_own():
    plan = half_plan()
    plan.compile()
    other = copy.deepcopy(plan)
    other.activation = lambda x: -x
    assert_product(other.run(A, B).D, -A, B)
    assert_product(plan.run(A, B).D, A, B)


@pytest.mark.parametrize("method", ["run", "tune"])
def test_a_refusal_has_the_plans_names(method):
    wrong = np.empty((M, N + 1), np.float16)
    with pytest.raises(fl.ArgumentError, match=r"^D has shape"):
        getattr(fl.Gemm(element=np.float16), method)(A, B, D=wrong)
    with pytest.raises(fl.ArgumentError, match=r"^D\[1\] has shape"):
        getattr(fl.GroupedGemm(element=np.float16), method)([A, A], [B, B], D=[C.copy(), wrong])


@pytest.mark.parametrize("is_list", [False, True])
def test_a_visitors_arrays_and_scalars_keep_their_own_names(is_list):
    def visitor(accum, prologue_add, count):
        D = accum + prologue_add
        out = accum * count
        return D, out

    plan = (fl.GroupedGemm if is_list else fl.Gemm)(element=np.float16)
    examples = {"accum": C, "prologue_add": C, "count": 1, "D": C, "out": C}
    plan.epilogue_visitor = fl.epilogue.trace(visitor, examples)
    wrap, index = (lambda x: [x], r"\[0\]") if is_list else (lambda x: x, "")
    shared = np.zeros((M + 1, N), np.float16)

    def run(**changes):
        given = {"prologue_add": C, "D": C.copy(), "out": C.copy()} | changes
        count = given.pop("count", 1)
        plan.run(wrap(A), wrap(B), visitor_args={k: wrap(x) for k, x in given.items()} | {"count": count})

    with pytest.raises(fl.ArgumentError, match=rf"^out{index} overlaps prologue_add{index};"):
        run(prologue_add=shared[:-1], out=shared[1:])
    with pytest.raises(fl.ArgumentError, match=r"^count is \d+; expected an integer that fits"):
        run(count=2**70)


def test_a_refused_prologue_has_the_plans_name():
    plan = half_plan()
    plan.prologue_B = lambda b: fl.sum(b)
    with pytest.raises(fl.ArgumentError, match=r"^prologue_B must return one value for each element"):
        plan.run(A, B)


@pytest.mark.gpu
def test_torch_streams_and_graphs(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cuda")
    torch, plan = gpu_torch(), half_plan()
    a, b, c, d = (torch.from_numpy(x).cuda() for x in (A, B, C, np.full_like(C, np.nan)))
    plan.run(a, b, c, d)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        result = plan.run(a, b, c, d, 2, 1, sync=False)
    assert not side.query()
    result.sync()
    assert side.query()
    assert_linear(d, A, B, C, 2, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.run(a, b, c, d, 1, -1)
    a.neg_()
    graph.replay()
    assert_linear(d, -A, B, C, 1, -1)


@pytest.mark.parametrize("setting", ["activation", "prologue_B", "epilogue_visitor"])
@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_repeated_run_follows_what_the_users_function_reads(setting, has_fingerprint):
    scale, held = 1.0, [1.0]
    function = (lambda accum: accum * scale) if has_fingerprint else (lambda accum: accum * held[0])
    assert (fusion.fingerprint(function) is not None) == has_fingerprint
    plan = fl.Gemm(element=np.float16)
    if setting == "epilogue_visitor":
        function = fl.epilogue.trace(function, {"accum": C, "D": C})
    setattr(plan, setting, function)
    for scale in [1.0, 2.0, 2.0, 1.0, -4.0]:
        held[0] = scale
        assert_product(plan.run(A, B, D=np.full_like(C, np.nan)).D, A, B * np.float16(scale))


def test_a_repeated_run_reads_each_array_once():
    class Counted:
        reads = 0

        def __dlpack_device__(self):
            return A.__dlpack_device__()

        def __dlpack__(self, **keywords):
            Counted.reads += 1
            return A.__dlpack__()

    plan = fl.Gemm(element=np.float16)
    plan.run(Counted(), B)
    Counted.reads = 0
    assert_product(plan.run(Counted(), B).D, A, B)
    assert Counted.reads == 1


def waits_for_the_stream_that_it_ran_on(driver):
    plan = fl.Gemm(element=np.float16, layout=ROW)
    assert not driver.modules
    plan.tile_description = TILE
    plan.compile()
    loaded = driver.modules
    a, b, c, d = (place(x, "cuda") for x in (A, B, C, C))
    driver.synchronized.clear()
    result = plan.run(a, b, c, d, sync=False, stream=64)
    assert (driver.launches[-1].stream, driver.synchronized, driver.modules) == (64, [], loaded)
    result.sync()
    result.sync()
    plan.run(*(Interface(x, 128) for x in (a, b, c, d)))
    assert (driver.launches[-1].stream, driver.synchronized) == (128, [64, 128])
    driver.capturing.add(64)
    plan.run(a, b, c, d, stream=64)
    assert (len(driver.launches), driver.synchronized) == (3, [64, 128])


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl"), reason="a real driver could be found in the fake's place"
)
def test_sync_as_a_fake_driver_sees_it(tmp_path):
    environment = {**os.environ, "FALCHION_DEVICE": ""}
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    waits_for_the_stream_that_it_ran_on(FakeDriver(sys.argv[1]))


def test_a_repeated_run_follows_its_arrays_and_scalars_and_is_still_checked(where):
    plan, generator = fl.Gemm(element=np.float32), np.random.default_rng(0)
    for alpha, beta in (1.0, 0.0), (2.0, 0.5), (-1.0, 3.0):
        a, b, c = (generator.integers(-4, 5, (8, 8)).astype(np.float32) for _ in "abc")
        d = np.full((8, 8), np.nan, np.float32)
        assert plan.run(a, b, c, d, alpha, beta).D is d
        np.testing.assert_array_equal(d, alpha * a @ b + beta * c)
    assert len(plan._runner._plain_runs) == 1
    with pytest.raises(fl.ArgumentError, match="overlap"):
        plan.run(a, b, c, a, 1.0, 1.0)
