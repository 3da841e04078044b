"""A small problem for each operation in each family, which is quick enough for the sanitizers:

compute-sanitizer --tool racecheck --report-api-errors no python -m pytest tests/test_every_kernel.py
"""

import numpy as np
import pytest
from conv_helpers import KINDS, NCHW_MEMORY, Layer
from gathered_helpers import check_along_k, check_along_m, check_row_sums, random_gather
from grouped_helpers import check_list, check_split_k, check_split_m
from helpers import (
    Strided,
    assert_close,
    assert_product,
    check_product,
    place,
    random_array,
    runnable,
    sum_error,
    to_numpy,
)
from matmul_helpers import with_sums
from prologue_helpers import quantised, times

import falchion as fl
from falchion.devices import get_device
from falchion.ops.dispatch import dispatch
from falchion.ops.sorting import Sort

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
WHOLE = {"cluster": (1, 1), "schedule": "cooperative", "swap": False}
CONFIGS = {
    "cooperative": WHOLE | {"family": "sm90", "tile": (128, 64, 64)},
    "pingpong": WHOLE | {"family": "sm90", "tile": (64, 128, 64), "schedule": "pingpong", "cluster": (2, 1)},
    "sm80": WHOLE | {"family": "sm80", "tile": (64, 64, 32)},
    "sm75": WHOLE | {"family": "sm75", "tile": (64, 64, 32)},
    "sm70": WHOLE | {"family": "sm70", "tile": (64, 64, 32)},
    "simt": WHOLE | {"family": "simt", "tile": (32, 64, 32)},
}


@pytest.fixture(params=CONFIGS)
def fields(request):
    fields = CONFIGS[request.param]
    runnable(fl.Config(**fields), DEVICE)
    return fields


@pytest.mark.parametrize(
    "cut", [{"split_k": 1, "stream_k": False}, {"split_k": 2}, {"stream_k": True}], ids=str
)
def test_fused_product(fields, cut, rng):
    a, b, bias, residual = (
        random_array(rng, x, np.float16) for x in ((150, 200), (200, 136), (136,), (150, 136))
    )
    out = Strided(DEVICE, (150, 136), np.float32), Strided(DEVICE, (136,), np.float32)
    keywords = {"args": {"bias": bias, "residual": residual}, "out": tuple(x.array for x in out)}
    fl.matmul(a, b, epilogue=with_sums, config=fl.Config(**fields, **cut), device=DEVICE, **keywords)
    exact, error = a.astype(np.float64) @ b + bias + residual, sum_error(a, b) + 1e-5
    assert_close(out[0].read(), exact, error)
    assert_close(out[1].read(), exact.sum(0), error.sum(0) + 1e-5 * np.abs(exact).sum(0))


@pytest.mark.parametrize("split", [{"split_k": 1, "stream_k": False}, {"split_k": 3}], ids=str)
def test_swapped_product(fields, split, rng):
    a, b = random_array(rng, (70, 384), np.float16), random_array(rng, (384, 136), np.float16)
    check_product(DEVICE, a, b, np.float16, config=fl.Config(**fields | {"swap": True}, **split))


@pytest.mark.parametrize("cluster", [(2, 2), (4, 2)], ids=str)
def test_many_slices_in_large_clusters(cluster, rng):
    config = fl.Config(family="sm90", tile=(64, 64, 64), cluster=cluster, split_k=17)
    runnable(config, DEVICE)
    a, b = random_array(rng, (200, 2176), np.float16), random_array(rng, (2176, 72), np.float16)
    check_product(DEVICE, a, b, np.float16, config=config)


@pytest.mark.parametrize("split_k", [1, 2])
def test_halves_and_a_short_reduction(fields, split_k, rng):
    def epilogue(accum, bias):
        first, second = fl.split(accum + bias, 2, -1)
        runs = fl.reshape(first - second, (150, -1, 16))
        return runs - fl.max(runs, -1, True), fl.argmax(first, -1), fl.logsumexp(second, -1)

    a, b, bias = (rng.integers(-2, 3, x).astype(np.float16) for x in ((150, 200), (160, 200), (160,)))
    config = fl.Config(**fields, split_k=split_k)
    got = fl.matmul(a, b.T, epilogue=epilogue, args={"bias": bias}, config=config, device=DEVICE)
    first, second = np.split(a.astype(np.float64) @ b.T + bias, 2, -1)
    runs = (first - second).reshape(150, -1, 16)
    np.testing.assert_array_equal(got[0], runs - runs.max(-1, keepdims=True))
    np.testing.assert_array_equal(got[1], first.argmax(-1))
    np.testing.assert_allclose(got[2], np.logaddexp.reduce(second, -1), rtol=1e-6)


def test_rows_that_start_on_4_bytes(fields, rng):
    a, b = random_array(rng, (70, 202), np.float16), random_array(rng, (202, 138), np.float16)
    check_product(DEVICE, a, b, np.float16, config=fl.Config(**fields))


def test_copied_operands(fields, rng):
    a, b = random_array(rng, (70, 99), np.float16), random_array(rng, (99, 45), np.float16)
    check_product(DEVICE, a, b, np.float16, ({"shift": 1}, {"step": 2}, {}), config=fl.Config(**fields))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("channels", [3, 24])
def test_convolution(fields, kind, channels):
    layer = Layer((2, 9, 11, channels), (40, 3, 3, channels), stride=2, padding=1)
    layer.check(kind, DEVICE, config=fl.Config(**fields))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "taps"), [((9, 8), 1), ((7, 7), 1), ((18, 20), 3)], ids=str)
def test_nchw_convolution(fields, kind, size, taps):
    layer = Layer((3, *size, 72), (40, taps, taps, 72), padding=taps // 2)
    config = fl.Config(**fields | {"swap": kind != "wgrad"})
    layer.check(kind, DEVICE, (NCHW_MEMORY,) * 3, config=config)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)], ids=str)
def test_wgrad_with_a_halo(cluster):
    if not get_device(DEVICE).target.has_wgmma:
        pytest.skip("this GPU lacks the family")
    config = fl.Config(tile=(64, 192, 64), cluster=cluster, swap=False)
    Layer((2, 8, 16, 56), (72, 3, 3, 56), padding=1).check("wgrad", DEVICE, config=config)


@pytest.mark.parametrize("taps", [1, 3])
def test_tf32_wgrad(fields, taps):
    if fields["family"] in ("sm75", "sm70"):
        pytest.skip("the family lacks TF32")
    layer = Layer((2, 9, 11, 24), (40, taps, taps, 24), np.float32, "tf32", padding=taps // 2)
    layer.check("wgrad", DEVICE, config=fl.Config(**fields | {"tile": (*fields["tile"][:2], 32)}))


@pytest.mark.parametrize("kind", KINDS)
def test_depthwise_convolution(kind):
    layer = Layer((2, 9, 8, 24), (24, 3, 3, 1), groups=24, padding=1)
    layer.check(kind, DEVICE, config=fl.Config(family="simt"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("group", "dtype", "precision"), [(1, np.float32, None), (4, np.float16, None), (16, np.float32, "tf32")]
)
def test_direct_convolution(kind, group, dtype, precision):
    layer = Layer(
        (3, 19, 21, 48), (48, 3, 3, group), dtype, precision, groups=48 // group, stride=2, padding=1
    )
    layer.check(kind, DEVICE, config=fl.Config(split_k=2, family="direct") if kind == "wgrad" else None)


@pytest.mark.parametrize("kind", KINDS)
def test_direct_convolution_with_odd_channels_a_nan_and_a_residual(kind):
    """The NaN makes fprop and dgrad compute each group again."""
    layer = Layer((2, 9, 19, 21), (21, 3, 3, 1), groups=21, padding=1)
    exact, image = layer.exact[kind], layer.operands[kind][0]
    image[1, 4, 5, 20] = np.nan
    residual = random_array(layer.rng, exact.shape, np.float16)
    args = {"residual": place(residual, DEVICE, pad="aligned")}
    got = to_numpy(layer.call(kind, DEVICE, epilogue=lambda accum, residual: accum + residual, args=args))
    others = np.s_[:20] if kind == "wgrad" else np.s_[..., :20]
    assert_close(got[others], (exact + residual)[others], layer.error[kind][others] + 1e-6)
    assert np.isnan(got).sum() == 9


@pytest.mark.parametrize("check", [check_split_m, check_split_k, check_list], ids=["m", "k", "list"])
def test_groups(fields, check, rng):
    check(DEVICE, rng, config=fl.Config(**fields))


def test_swapped_groups(fields, rng):
    check_split_m(DEVICE, rng, config=fl.Config(**fields | {"swap": True}))


@pytest.mark.parametrize("check", [check_along_m, check_along_k], ids=["m", "k"])
def test_gathered_groups_with_bad_rows(fields, check, rng):
    check(DEVICE, rng, fl.Config(**fields))


def test_the_sums_and_the_copy_of_gathered_bad_rows(rng):
    check_row_sums(DEVICE, rng, 72, np.float16)
    (a, values), b = random_gather(rng, DEVICE, 70, 48, shift=1), random_array(rng, (48, 40), np.float16)
    assert_product(to_numpy(fl.matmul(a, b, device=DEVICE)), values, b)


def test_the_sort_of_bad_keys(rng):
    keys, values = rng.integers(-3, 12, (3000, 3)), rng.random((3000, 3), np.float32)
    keys[::7] -= 2**40
    arrays = [place(x, DEVICE) for x in (keys, values)]
    results = [*map(to_numpy, dispatch(Sort(9), arrays, None, None, None, None, None, None, DEVICE, None))]
    order = np.where((keys >= 0) & (keys < 9), keys, 9).argsort(None, kind="stable")
    assert (results[0] == order // 3).all() and (results[1] == values.ravel()[order]).all()


def test_a_long_list(fields, rng):
    a, b = ([random_array(rng, shape, np.float16) for _ in range(33)] for shape in ((9, 16), (16, 24)))
    results = fl.grouped_matmul(a, b, config=fl.Config(**fields), device=DEVICE)
    for got, left, right in zip(results, a, b, strict=True):
        assert_product(got, left, right)


def test_quantised_weights(fields, rng):
    """The mainloop transforms them in a cooperative sm90 or sm80 kernel, and a pass does in the others."""
    a, scales = random_array(rng, (13, 640), np.float16), random_array(rng, (5, 200), np.float16)
    values, w = quantised(rng, DEVICE, "int4", "F", 640, 200)
    config = fl.Config(family=fields["family"], schedule=fields["schedule"])
    keywords = {"prologue_b": times, "args": {"s": fl.blocked(scales, 128, 0)}, "config": config}
    got = fl.matmul(place(a, DEVICE), w, device=DEVICE, **keywords)
    assert_product(to_numpy(got), a, (values * scales.repeat(128, 0).astype(np.float32)).astype(np.float16))
