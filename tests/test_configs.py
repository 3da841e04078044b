"""A config is honoured or refused with the reason, and the choice of one is sound on every GPU."""

import numpy as np
import pytest
from helpers import assert_product, program_for, random_array
from problem_helpers import dense, problem

import falchion as fl
from falchion import tuner
from falchion.arrays import Layout
from falchion.codegen.families import FAMILIES, Sm80
from falchion.codegen.params import divisor
from falchion.core import config as config_module
from falchion.core.dtypes import BF16, E4M3, F16, F32, F64, I8, I32
from falchion.core.target import TYPICAL
from falchion.devices import get_target
from falchion.devices.cuda import nvrtc
from falchion.devices.cuda.context import get_context
from falchion.devices.cuda.driver import check
from falchion.lowering import lower
from falchion.tuner import ranking

HOPPER = TYPICAL[90]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"family": "sm60"}, "family is 'sm60'"),
        ({"tile": (128, 128)}, "3 positive integers"),
        ({"tile": (128, 0, 64)}, "a side of tile is 0"),
        ({"stages": 2.0}, "stages is 2.0"),
        ({"stages": np.array(2.5)}, "stages is"),
        ({"split_k": True}, "split_k is True"),
        ({"swap": 1}, "swap is 1"),
    ],
)
def test_malformed_fields(fields, message):
    with pytest.raises(fl.ConfigError, match=message):
        fl.Config(**fields)


@pytest.mark.parametrize(
    ("capability", "dtype", "fields", "message"),
    [
        (100, F16, {"family": "sm90"}, "needs a Hopper GPU"),
        (75, F16, {"family": "sm80"}, "needs sm_80"),
        (90, F32, {"family": "sm90"}, "would round f32"),
        (90, F64, {"family": "sm90"}, "no f64 mode"),
        (80, F16, {"cluster": (2, 1)}, "only sm90 has clusters"),
        (90, F16, {"cluster": (4, 4)}, "at most 8 CTAs"),
        (90, F16, {"tile": (64, 8, 64), "cluster": (2, 1)}, "multiple of 8"),
        (90, F16, {"tile": (128, 256, 64), "schedule": "pingpong"}, "need 256 registers"),
        (90, F16, {"tile": (192, 256, 64), "schedule": "cooperative"}, "at most 200"),
        (90, I8, {"tile": (64, 40, 128)}, "multiples of 16"),
        (90, E4M3, {"tile": (64, 64, 256)}, "every 128 of K"),
        (90, F16, {"split_k": 2, "stream_k": True}, "choose one"),
        (90, F16, {"stages": 1}, "expected 2 to 32"),
    ],
)
def test_refusals_say_why(capability, dtype, fields, message):
    with pytest.raises(fl.ConfigError, match=message):
        tuner.choose(lower(problem(dtype), TYPICAL[capability]), fl.Config(**fields))


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "family"),
    [
        (70, F16, None, "sm70"),
        (70, I8, None, "simt"),
        (75, I8, None, "sm75"),
        (86, BF16, None, "sm80"),
        (90, BF16, None, "sm90"),
        (90, F32, None, "simt"),
        (90, F32, "tf32", "sm90"),
        (90, F32, "3xtf32", "sm80"),
        (90, F64, None, "sm80"),
        (100, E4M3, None, "sm80"),
        (120, F16, None, "sm80"),
    ],
)
def test_the_best_family_is_chosen_and_fits(capability, dtype, precision, family):
    target, posed = TYPICAL[capability], problem(dtype, out=I32, precision=precision)
    config = tuner.choose(lower(posed, target)).config
    assert config.family == family
    assert None not in vars(config).values()
    launches = program_for(posed, target, config).launches
    assert max(launch.shared_bytes for launch in launches) <= target.shared_bytes


def test_a_new_family_needs_only_its_class_and_its_name(monkeypatch):
    assert tuple(FAMILIES) == config_module.FAMILY_NAMES
    monkeypatch.setitem(FAMILIES, "sm100", type("Sm100", (Sm80,), {"family": "sm100"}))
    monkeypatch.setattr(config_module, "FAMILY_NAMES", tuple(FAMILIES))
    a, wanted = np.zeros((256, 256), np.float16), fl.Config(family="sm100")
    found = fl.explain(fl.matmul, a, a, config=wanted, device="emulator:sm100")
    assert (
        found.program.launches[0].name.startswith("falchion_sm100_") and "mainloop/sm100.cuh" in found.source
    )


def test_a_tile_is_found_in_whichever_family_has_it():
    choice = tuner.choose(lower(problem(), HOPPER), fl.Config(tile=(32, 64, 32), stages=3))
    assert (choice.config.family, choice.config.tile, choice.config.stages) == ("sm80", (32, 64, 32), 3)
    assert choice.reason.startswith("Not sm90")


@pytest.mark.parametrize("sizes", [(1, 4096, 4096), (48, 2048, 16384), (200, 200, 50000)])
def test_few_tiles_still_fill_the_gpu(sizes):
    posed = problem(sizes=sizes)
    launch = program_for(posed, HOPPER).launches[0]
    assert launch.blocks >= 64


@pytest.mark.parametrize(
    ("k", "whole", "split"), [(3880, {(2, 2), (4, 1), (1, 4)}, {(2, 2)}), (3904, set(), {(2, 2), (4, 2)})]
)
def test_large_clusters_depend_on_whether_rows_cross_cache_lines(k, whole, split):
    a, b = Layout.dense(F16, (992, k)), Layout.dense(F16, (k, 576))
    found = tuner.candidates(lower(fl.explain(fl.matmul, a, b, device="cpu").problem, HOPPER))
    large = [x for x in found if x.cluster[0] * x.cluster[1] > 2]
    assert {x.cluster for x in large if x.split_k == 1} == whole
    assert {x.cluster for x in large if x.split_k > 1} == split


def clusters_that_fit(launch, target):
    """How many of this kernel's clusters the driver says can be resident at once."""
    context = get_context(0)
    cuda, doing = context.cuda, "asking for the occupancy"
    cluster, config = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
    cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = cluster.value.clusterDim
    sides.x, sides.y, sides.z = launch.cluster, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [cluster], 1
    shared_limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with context.current():
        module = check(cuda.cuModuleLoadData(nvrtc.compile_cubin(launch.source, target)), doing)
        kernel = check(cuda.cuModuleGetFunction(module, launch.name.encode()), doing)
        check(cuda.cuFuncSetAttribute(kernel, shared_limit, launch.shared_bytes), doing)
        return check(cuda.cuOccupancyMaxActiveClusters(kernel, config), doing)


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(2, 1), (2, 2), (4, 2), (1, 6)], ids=str)
def test_no_more_clusters_are_launched_than_can_run_at_once(cluster):
    """One too many would wait for another to end, and double a persistent kernel's time."""
    target = get_target("cuda")
    if target.capability != 90:
        pytest.skip("needs a Hopper GPU")
    config = tuner.choose(lower(problem(), target), fl.Config(tile=(192, 128, 64), cluster=cluster)).config
    launch = program_for(problem(), target, config).launches[0]
    fit = clusters_that_fit(launch, target)
    assert 2 * fit // 3 <= launch.blocks // launch.cluster <= fit


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("cut", [{"split_k": 1}, {"split_k": 4}, {"stream_k": True}], ids=str)
def test_a_new_m_needs_no_new_kernel(swap, cut):
    config = tuner.choose(lower(problem(), HOPPER), fl.Config(swap=swap, **{"stream_k": False} | cut)).config
    fused = {"epilogue": lambda accum, bias: accum + bias, "args": [("bias", (512,))]}
    posed = [problem(sizes=(m, 512, 256), **fused) for m in (1, 2, 7, 64, 129, 4096)]
    assert len({program_for(each, HOPPER, config).source for each in posed}) == 1


def test_division_by_multiplying_is_exact():
    rng = np.random.default_rng(0)
    for value in [1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1, *map(int, rng.integers(1, 2**31, 50))]:
        by = divisor(value)
        last_multiple = (2**31 - 1) // value * value
        assert by.multiplier < 2**32
        for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
            assert n * by.multiplier >> by.shift == n // value


def test_reshaping_agrees_with_numpy():
    whole = np.arange(2 * 6 * 4 * 3, dtype=np.int32).reshape(2, 6, 4, 3)
    for order in [(0, 1, 2, 3), (1, 0, 2, 3), (0, 1, 3, 2), (2, 3, 0, 1)]:
        view, tensor = whole.transpose(order), dense(0, I32, whole.shape).permuted(order)
        for shape in [(144,), (12, 12), (2, 3, 24), (6, 1, 2, 12), (4, 3, 12), (12, 3, 4)]:
            expected, got = view.reshape(shape), tensor.reshaped(shape)
            assert (got is not None) == np.shares_memory(expected, whole)
            if got:
                strided = np.lib.stride_tricks.as_strided(whole, shape, [4 * s for s in got.strides])
                assert np.array_equal(strided, expected)


def test_3xtf32_keeps_the_largest_numbers_and_infinities(kernel_device):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (24, 40), np.float32), random_array(rng, (40, 56), np.float32) / 16
    a[3, 5], a[7, 9] = np.finfo(np.float32).min, np.inf
    got = fl.matmul(a, b, precision="3xtf32", device=kernel_device)
    assert np.array_equal(got[7], np.inf * np.sign(b[9]))
    assert_product(got[:7], a[:7], b, "3xtf32")


def test_kernel_names_tell_the_operation_tile_and_fusion_apart():
    def name(function, *shapes, **keywords):
        operands = [np.zeros(x, np.float16) for x in shapes[:2]]
        config = fl.Config(tile=keywords.pop("tile", (128, 64, 64)), swap=False)
        found = fl.explain(function, *operands, *shapes[2:], config=config, device="emulator", **keywords)
        return found.program.launches[0].name.removeprefix("falchion_sm90_")

    a, b, x, w, y = (256, 64), (64, 128), (2, 9, 9, 64), (64, 3, 3, 64), (2, 7, 7, 64)
    assert name(fl.matmul, a, b, tile=(64, 128, 64)) == "gemm_f16_64x128x64"
    assert name(fl.matmul, a, b, epilogue=lambda y: fl.gelu(y + 1)) == "gemm_f16_128x64x64_add_gelu"
    assert name(fl.matmul, a, b, epilogue=lambda y: (y, fl.sum(y, 0))) == "gemm_f16_128x64x64_sum_2_outputs"
    assert name(fl.grouped_matmul, a, (2, *b), offsets=[9, 256]) == "grouped_m_f16_128x64x64"
    assert name(fl.conv2d, x, w) == "fprop_f16_128x64x64"
    assert name(fl.conv2d_dgrad, y, w, x) == "dgrad_f16_128x64x64"
    assert name(fl.conv2d_wgrad, y, x, w) == "wgrad_f16_128x64x64"
    long = [lambda y, last=last: last(((y + 1) * 3 + 2) * 5 * y + y - 1) for last in (fl.exp, fl.tanh)]
    assert len({name(fl.matmul, a, b, epilogue=epilogue) for epilogue in long}) == 2


@pytest.mark.parametrize("family", ["sm90", "sm80", "simt"])
def test_a_gemm_that_is_too_large_for_split_k_loses_no_candidate(family, monkeypatch):
    columns = ranking.MOST_SPLIT_ACCUMULATORS * HOPPER.sm_count // 512 + 8
    lowered = lower(problem(sizes=(512, columns, 8192)), HOPPER)
    found = tuner.candidates(lowered, fl.Config(family=family))
    monkeypatch.setattr(ranking, "MOST_SPLIT_ACCUMULATORS", np.inf)
    assert found == tuner.candidates(lowered, fl.Config(family=family))
