"""Split-K on Hopper: in one launch through a cluster's shared memory, or with a reduction kernel."""

import numpy as np
import pytest
from conv_helpers import KINDS, Layer
from helpers import BF16, E4M3, Strided, assert_product, check_product, program_for, random_array, to_numpy
from prologue_helpers import quantised, times

import falchion as fl
from falchion import tuner
from falchion.arrays import Layout
from falchion.core import dtypes
from falchion.core.target import TYPICAL
from falchion.devices import get_target
from falchion.lowering import lower

IN_CLUSTER = {"family": "sm90", "cluster": (1, 1), "schedule": "cooperative"}


@pytest.fixture
def hopper(kernel_device, monkeypatch):
    """The emulator's usual few SMs would hold only the smallest clusters."""
    if get_target(kernel_device).capability != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("falchion.devices.emulator.device.SM_COUNT", 132)
    fl.reload()
    yield kernel_device
    fl.reload()


def launches(function, *operands, **keywords):
    """Each kernel's name and cluster size."""
    program = fl.explain(function, *operands, **keywords).program
    return [(launch.name.split("_")[1], launch.cluster) for launch in program.launches]


@pytest.mark.parametrize(
    ("dtype", "tile", "swap"),
    [
        (BF16, (128, 80, 64), False),
        (BF16, (64, 8, 64), True),
        (np.float16, (256, 128, 64), False),
        (np.int8, (192, 32, 128), False),
        (E4M3, (64, 64, 128), True),
    ],
)
def test_any_number_of_slices_and_any_sizes(hopper, dtype, tile, swap):
    rng, out_dtype = np.random.default_rng(tile), np.int32 if dtype == np.int8 else np.float32
    for slices in range(2, 9):
        m, n = (int(rng.integers(1, 3 * side // 2)) for side in (tile[1::-1] if swap else tile[:2]))
        k = tile[2] * slices * int(rng.integers(1, 3)) - 16 * int(rng.integers(3))
        a, b = random_array(rng, (m, k), dtype), random_array(rng, (8 * -(-n // 8), k), dtype).T
        config = fl.Config(**IN_CLUSTER, tile=tile, swap=swap, split_k=slices)
        found = launches(fl.matmul, a, b, out_dtype=out_dtype, config=config, device=hopper)
        assert found == [("sm90", slices)] or (tile[0] == 256 and slices > 4)
        check_product(hopper, a, b, out_dtype, ({}, {"order": "column"}, {}), config=config)


def gated(accum, bias, residual):
    x = accum + bias + residual
    return x, fl.silu(x[..., 0::2]) * x[..., 1::2], fl.sum(x, 0), fl.max(x, 1)


@pytest.mark.parametrize("slices", [2, 3, 8])
def test_the_reduction_kernel_gives_the_same_bits(hopper, slices):
    rng, shapes = np.random.default_rng(slices), ((150, 1536), (1536, 208), (208,), (150, 208))
    a, b, bias, residual = (random_array(rng, shape, np.float16) for shape in shapes)

    def run(schedule):
        out = [Strided(hopper, shape, np.float32) for shape in ((150, 208), (150, 104), (208,), (150,))]
        config = fl.Config(**IN_CLUSTER | {"schedule": schedule}, tile=(128, 64, 64), split_k=slices)
        keywords = {"epilogue": gated, "args": {"bias": bias, "residual": residual}, "config": config}
        keywords |= {"out": tuple(x.array for x in out), "device": hopper}
        fl.matmul(a, b, **keywords)
        return launches(fl.matmul, a, b, **keywords)[:2], [x.read() for x in out]

    (in_cluster, got), (in_two, expected) = run("cooperative"), run("pingpong")
    assert in_cluster == [("sm90", slices), ("reduce", 1)] and in_two == [("sm90", 1), ("finish", 1)]
    assert all(
        np.isfinite(x).all() and x.tobytes() == y.tobytes() for x, y in zip(got, expected, strict=True)
    )


@pytest.mark.parametrize(("kind", "precision"), [*((kind, None) for kind in KINDS), ("wgrad", "tf32")])
def test_convolutions(hopper, kind, precision):
    layer = Layer(
        (3, 9, 11, 24), (40, 3, 3, 24), np.float32 if precision else np.float16, precision, padding=1
    )
    config = fl.Config(**IN_CLUSTER, split_k=3)
    assert layer.call(kind, hopper, function=fl.explain, config=config).program.launches[-1].cluster == 3
    layer.check(kind, hopper, config=config)


@pytest.mark.parametrize("tile", [(128, 16, 128), (256, 64, 128)], ids=str)
def test_quantised_weights(hopper, tile):
    rng = np.random.default_rng(0)
    a, scales = random_array(rng, (13, 768), np.float16), random_array(rng, (6, 200), np.float16)
    values, w = quantised(rng, hopper, "int4", "F", 768, 200)
    config = fl.Config(**IN_CLUSTER, tile=tile, swap=True, split_k=3)
    keywords = {"prologue_b": times, "args": {"s": fl.blocked(scales, 128, 0)}, "config": config}
    assert launches(fl.matmul, a, w, device=hopper, **keywords) == [("sm90", 3)]
    got = to_numpy(fl.matmul(a, w, device=hopper, **keywords))
    assert_product(got, a, (values * scales.repeat(128, 0).astype(np.float32)).astype(np.float16))


@pytest.mark.parametrize(("slices", "most_tiles"), [(2, 66), (3, 37), (4, 30), (8, 15), (9, 0)])
def test_only_clusters_that_all_run_at_once_replace_the_workspace(slices, most_tiles):
    config = fl.Config(**IN_CLUSTER, tile=(64, 64, 64), swap=False, split_k=slices)
    for tiles in filter(None, (most_tiles, most_tiles + 1)):
        a, b = (Layout.dense(dtypes.F16, shape) for shape in ((64 * tiles, 4608), (4608, 64)))
        program = program_for(fl.explain(fl.matmul, a, b, device="cpu").problem, TYPICAL[90], config)
        found = program.launches[0].cluster, len(program.launches), program.workspace_bytes > 0
        assert found == ((slices, 1, False) if tiles == most_tiles else (1, 2, True))


@pytest.mark.parametrize(("cluster", "slices"), [((2, 2), 16), ((4, 2), 17), ((2, 2), 33)], ids=str)
def test_the_reduction_kernel_adds_many_slices_of_large_clusters(hopper, cluster, slices):
    """It loads 16 slices of a small tile at a time. Some of each cluster's tiles are outside the result."""
    rng, k = np.random.default_rng(slices), 64 * slices - 24
    a, b = random_array(rng, (k, 136), BF16).T, random_array(rng, (k, 40), BF16)
    config = fl.Config(family="sm90", tile=(64, 64, 64), cluster=cluster, swap=False, split_k=slices)
    assert [name for name, _ in launches(fl.matmul, a, b, config=config, device=hopper)] == ["sm90", "finish"]
    check_product(hopper, a, b, np.float32, config=config)


def weight_gradient_configs(m, n, k, **wanted):
    a, b = Layout(dtypes.BF16, (m, k), (2, 2 * m)), Layout.dense(dtypes.BF16, (k, n))
    lowered = lower(fl.explain(fl.matmul, a, b, device="cpu").problem, TYPICAL[90])
    return tuner.candidates(lowered, fl.Config(family="sm90", **wanted))


@pytest.mark.parametrize("shape", [(256, 256, 51200), (384, 256, 16384), (512, 128, 40000)], ids=str)
def test_a_small_result_with_a_long_k_is_split_among_large_clusters(shape):
    configs = weight_gradient_configs(*shape)
    best = configs[0]
    assert best.cluster in ((2, 2), (4, 2)) and best.split_k > 1
    assert len(set(configs)) == len(configs)
    for field in ("cluster", "tile", "schedule", "split_k"):
        assert best in weight_gradient_configs(*shape, **{field: getattr(best, field)})


@pytest.mark.parametrize(
    "wanted", [{"split_k": 1}, {"split_k": 5}, {"stream_k": True}, {"cluster": (1, 1)}], ids=str
)
def test_large_clusters_leave_a_given_field_alone(wanted):
    for config in weight_gradient_configs(256, 256, 32768, **wanted):
        assert wanted.items() <= config.given().items()
