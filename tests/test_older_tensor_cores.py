"""The sm70 and sm75 families, and fp8 in the sm80 family. A newer GPU runs their instructions too."""

import numpy as np
import pytest
from conv_helpers import KINDS, random_layer
from grouped_helpers import check_list, check_split_k, check_split_m
from helpers import (
    BF16,
    E4M3,
    E5M2,
    assert_close,
    assert_product,
    check_product,
    place,
    random_array,
    sum_error,
    to_numpy,
)
from matmul_helpers import F16, F32, I8, I32, U8, with_sums
from prologue_helpers import quantised, times

import falchion as fl
from falchion import tuner
from falchion.devices import get_target
from falchion.lowering import lower

ORDERS = [("row", "column"), ("column", "row"), ("row", "row"), ("column", "column")]
TILES = [(128, 128, 32), (16, 64, 64), (64, 128, 16), (128, 256, 32), (256, 16, 32), (32, 32, 64)]


def posing_as(capability, kernel_device):
    if kernel_device == "cuda" and get_target("cuda").capability < capability:
        pytest.skip("this GPU lacks the instructions")
    return f"emulator:sm{capability}" if kernel_device == "emulator" else kernel_device


@pytest.fixture(params=["sm70", "sm75"])
def family(request):
    return request.param


@pytest.fixture
def card(family, kernel_device):
    return posing_as(int(family[2:]), kernel_device)


def seeds(card, emulated, real):
    return range(real if card == "cuda" else emulated)


@pytest.mark.parametrize(
    ("device", "types", "expected"),
    [
        ("sm70", (F16, F16), "sm70"),
        ("sm70", (F16, I8), "sm70"),
        ("sm70", (E4M3, E5M2), "sm70"),
        ("sm70", (I8, I8), "simt"),
        ("sm75", (F16, F16), "sm75"),
        ("sm75", (U8, I8), "sm75"),
        ("sm75", (BF16, BF16), "simt"),
        ("sm75", (F32, F32), "simt"),
    ],
)
def test_the_default_family(device, types, expected):
    a, b = (np.zeros((256, 256), dtype) for dtype in types)
    assert fl.explain(fl.matmul, a, b, device=f"emulator:{device}").config.family == expected


def test_newer_gpus_take_them_only_by_name():
    a = np.zeros((256, 256), F16)
    for device, families in {"sm75": {"sm75", "simt"}, "sm80": {"sm80", "simt"}}.items():
        problem, target = fl.explain(fl.matmul, a, a, device="cpu").problem, get_target(f"emulator:{device}")
        assert {x.family for x in tuner.candidates(lower(problem, target))} == families
    with pytest.raises(fl.ConfigError, match="needs sm_75 or later"):
        fl.explain(fl.matmul, a, a, device="emulator:sm70", config=fl.Config(family="sm75"))
    with pytest.raises(fl.ConfigError, match="do not multiply bf16"):
        fl.explain(
            fl.matmul, a.astype(BF16), a.astype(BF16), device="emulator", config=fl.Config(family="sm75")
        )


def test_random_products(family, card):
    """Rows end inside a vector, and the padding beyond them is NaN."""
    for seed in seeds(card, 4, 12):
        rng = np.random.default_rng(seed)
        m, n, k = rng.integers(1, 300, 3)
        a, b = random_array(rng, (m, k), F16), random_array(rng, (k, n), F16)
        layouts = [{"order": order, "pad": "aligned"} for order in (*ORDERS[seed % 4], "row")]
        split = [{"split_k": 1}, {"split_k": 2}, {"stream_k": True}][seed % 3]
        config = fl.Config(
            family=family, tile=TILES[seed % 6], stages=2 + (seed % 3 == 2), swap=False, **split
        )
        check_product(card, a, b, F32, layouts, config=config)


@pytest.mark.parametrize("types", [(I8, U8), (U8, I8), (I8, I8), (U8, U8)], ids=str)
def test_turing_integers(types, kernel_device):
    rng = np.random.default_rng(1)
    a, b = random_array(rng, (75, 201), types[0]), random_array(rng, (201, 90), types[1])
    layouts = [{"order": order, "pad": "aligned"} for order in ("row", "column", "row")]
    config = fl.Config(family="sm75", tile=(64, 64, 64), split_k=1)
    check_product(posing_as(75, kernel_device), a, b, I32, layouts, config=config)


def test_an_epilogue(family, card):
    rng = np.random.default_rng(2)
    a, b, bias, residual = (random_array(rng, x, F16) for x in ((150, 72), (72, 136), (136,), (150, 136)))
    keywords = {"args": {"bias": bias, "residual": residual}, "out_dtype": (F32, F32), "device": card}
    d, sums = fl.matmul(a, b, epilogue=with_sums, config=fl.Config(family=family), **keywords)
    exact, error = a.astype(np.float64) @ b + bias + residual, sum_error(a, b) + 1e-5
    assert_close(d, exact, error)
    assert_close(sums, exact.sum(0), error.sum(0) + 1e-5 * np.abs(exact).sum(0))


def test_quantised_weights(family, card):
    rng = np.random.default_rng(3)
    a, scales = random_array(rng, (13, 384), F16), random_array(rng, (3, 200), F16)
    values, w = quantised(rng, card, "int4", "F", 384, 200)
    keywords = {"prologue_b": times, "args": {"s": fl.blocked(scales, 128, 0)}, "device": card}
    call = place(a, card), w
    keywords["config"] = fl.Config(family=family)
    assert ("TransformingMath" in fl.explain(fl.matmul, *call, **keywords).source) == (family == "sm75")
    expected = (values * scales.repeat(128, 0).astype(F32)).astype(F16)
    assert_product(to_numpy(fl.matmul(*call, **keywords)), a, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_random_convolutions(family, card, kind):
    for seed in seeds(card, 1, 4):
        random_layer(seed + 7, F16, channels=(5, 24, 72)).check(kind, card, config=fl.Config(family=family))


def test_random_groups(family, card):
    config = fl.Config(family=family, tile=(64, 64, 32))
    for seed in seeds(card, 2, 8):
        rng = np.random.default_rng(seed)
        check_split_m(card, rng, config=config)
        check_split_k(card, rng, orders=ORDERS[seed % 2], config=config)
    check_list(card, np.random.default_rng(1), config=config)


@pytest.mark.parametrize(
    ("types", "precision"),
    [((E4M3, E4M3), None), ((E4M3, E5M2), None), ((E5M2, E4M3), "fast_fp8"), ((E5M2, E5M2), None)],
    ids=str,
)
def test_fp8_needs_no_copy_from_ada_on(types, precision, kernel_device):
    rng = np.random.default_rng(4)
    a, b = random_array(rng, (75, 400), types[0]), random_array(rng, (90, 400), types[1]).T
    keywords = {"precision": precision, "config": fl.Config(family="sm80", tile=(64, 64, 64), split_k=1)}
    for capability in (86, 89):
        explanation = fl.explain(fl.matmul, a, b, device=f"emulator:sm{capability}", **keywords)
        assert ("multiplied as f16" in repr(explanation)) == (capability < 89)
    check_product(posing_as(89, kernel_device), a, b, F32, ({}, {"order": "column"}, {}), **keywords)


def test_fp8_groups_and_convolutions(kernel_device):
    card, rng, config = posing_as(89, kernel_device), np.random.default_rng(5), fl.Config(family="sm80")
    check_split_k(card, rng, E4M3, F32, ("row", "column"), config=config)
    random_layer(7, E4M3, channels=(24, 72)).check("fprop", card, config=config)
