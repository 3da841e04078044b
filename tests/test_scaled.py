"""`fl.scaled` as an operand, against its arithmetic done beforehand in f64."""

import ml_dtypes
import numpy as np
import pytest
from helpers import BF16, E4M3, Strided, assert_close, assert_product, place, program_for, to_numpy
from prologue_helpers import pack
from scaled_helpers import assert_scaled_product, random_scaled

import falchion as fl
from falchion.core.target import TYPICAL


@pytest.fixture
def rng():
    return np.random.default_rng(22)


@pytest.mark.parametrize(
    ("kind", "block", "scales", "zeros"),
    [("uint4", (1, 24), BF16, np.uint8), ("e2m1", (1, 32), "e8m0", None), ("e4m3", (5, 7), np.float32, None)],
)
def test_beside_a_16_bit_operand(kind, block, scales, zeros, device, rng):
    x = rng.standard_normal((9, 100)).astype(BF16)
    w, exact = random_scaled(rng, device, kind, (22, 100), block, scales, zeros)
    assert to_numpy(fl.matmul(x, w.T, device="cpu" if device == "emulator" else device)).dtype == BF16
    out = Strided(device, (9, 22), np.float32)
    fl.matmul(place(x, device), w.T, out=out.array, device=device)
    assert_product(out.read(), x, exact.astype(np.float32).astype(BF16).T)


def test_blocks_that_no_mainloop_scales_lose_no_precision(device, rng):
    a, left = random_scaled(rng, device, "int8", (2, 9, 50), (2, 20), zeros=np.int8)
    b, right = random_scaled(rng, device, "e4m3", (21, 50), (7, 9), BF16)
    got = to_numpy(fl.matmul(a, b.T, out_dtype=np.float32, device=device))
    assert_close(got, left @ right.T, 2.0**-17 * (abs(left) @ abs(right.T)))


def test_the_default_result_of_8_bit_operands_is_bf16(rng):
    a, left = random_scaled(rng, "cpu", "e4m3", (5, 130), (1, 128))
    plain = rng.standard_normal((130, 7)).astype(E4M3)
    got = fl.matmul(a, plain, precision="fast_fp8", device="cpu")
    assert got.dtype == BF16
    assert_scaled_product(got, left, plain.astype(np.float64))


def test_a_prologue_and_an_epilogue_follow_the_scales(rng):
    x, bias = rng.standard_normal((3, 64)).astype(np.float32), rng.standard_normal(6).astype(np.float32)
    w, exact = random_scaled(rng, "cpu", "int4", (6, 64), (1, 32))
    functions = {"prologue_b": lambda w, least: fl.maximum(w, least), "epilogue": lambda d, bias: d + bias}
    got = fl.matmul(x, w.T, **functions, args={"least": -1.0, "bias": bias}, device="cpu")
    np.testing.assert_allclose(got, x @ np.maximum(exact.T, -1) + bias, rtol=1e-5, atol=1e-5)


def test_every_e8m0_scale_and_fp4_value():
    scales = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)[:, None]
    codes = np.arange(16, dtype=np.uint8)
    w = fl.scaled(fl.packed(np.tile(codes[0::2] | codes[1::2] << 4, (256, 1)), "E2M1", 1), scales, (1, 32))
    exact = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales.astype(np.float64)
    np.testing.assert_array_equal(fl.matmul(w, np.eye(16), device="cpu"), exact)


def test_parts_and_transposes():
    values, scales, zeros = np.ones((3, 6, 8), np.int8), np.ones((3, 6, 2), np.float32), np.ones((3, 6, 2))
    w = fl.scaled(values, scales, (1, 4), zeros)
    assert (w.shape, w.values is values, w.scales is scales, w.zeros is zeros) == (
        (3, 6, 8),
        True,
        True,
        True,
    )
    turned = w.mT
    assert (turned.shape, turned.block, turned.mT.shape) == ((3, 8, 6), (4, 1), (3, 6, 8))
    assert (turned.values.shape, turned.scales.shape, turned.zeros.shape) == ((3, 8, 6), (3, 2, 6), (3, 2, 6))
    assert fl.scaled(fl.packed(values[0], "int4", 1), scales[0], (1, 8)).T.shape == (16, 6)
    with pytest.raises(fl.ArgumentError, match=r"\.mT"):
        _ = w.T


VALUES, SCALES = np.ones((8, 6), np.int8), np.ones((2, 6), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VALUES, SCALES, 4), "block of fl.scaled is 4"),
        ((VALUES, SCALES, (0, 1)), "positive extent"),
        ((VALUES, 0.5, (4, 1)), "scales of fl.scaled are a float"),
        ((VALUES, SCALES, (1, 4)), r"b.scales has shape \(2, 6\); expected \(8, 2\)"),
        ((VALUES, SCALES[:, :1], (4, 1)), r"b.scales has shape \(2, 1\)"),
        ((VALUES, SCALES[None], (4, 1)), r"b.scales has shape \(1, 2, 6\)"),
        ((VALUES, SCALES[0], (8, 1)), "b.scales"),
        ((VALUES, SCALES, (4, 1), SCALES.T), r"b.zeros has shape \(6, 2\)"),
        ((VALUES, SCALES.astype(np.uint8), (4, 1)), "b.scales has type uint8"),
        ((VALUES.astype(np.float16), SCALES, (4, 1)), "b.values has type float16"),
        ((VALUES[:, 0], SCALES, (4, 1)), "b.values has shape"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(fl.Error, match=message):
        fl.matmul(np.ones((3, 8), np.float16), fl.scaled(*arguments), device="cpu")


def test_groups(device, rng):
    x, ends = rng.standard_normal((30, 64)).astype(np.float16), [7, 7, 26]
    w, exact = random_scaled(rng, device, "uint4", (3, 24, 64), (1, 32), np.float16, np.uint8)
    got = to_numpy(fl.grouped_matmul(x, w.mT, offsets=ends, out_dtype=np.float32, device=device))
    for begin, end, weights in zip([0, *ends], ends, exact.astype(np.float16), strict=False):
        assert_product(got[begin:end], x[begin:end], weights.T)
    assert not got[26:].any()


def needs_hopper(device):
    if fl.devices.get_target(device).capability != 90:
        pytest.skip("only Hopper scales its accumulators")


@pytest.mark.parametrize(
    ("blocks", "config"),
    [
        (((1, 128), (128, 128)), {"tile": (128, 192, 128), "swap": False, "cluster": (2, 1)}),
        (((1, 128), (1, 128)), {"tile": (256, 64, 128), "swap": False, "stream_k": True}),
        (((1, 128), (128, 128)), {"tile": (64, 16, 128), "swap": True, "split_k": 2}),
        (((3, 64), (48, 256)), {"tile": (64, 96, 64), "swap": False, "schedule": "pingpong"}),
        (((1000, 1000), None), {}),
    ],
    ids=str,
)
def test_fp8_scales_go_on_the_accumulators(blocks, config, kernel_device, rng):
    needs_hopper(kernel_device)
    keywords = {"config": fl.Config(**config), "device": kernel_device}
    for _ in range(6 if kernel_device == "cuda" else 1):
        m, n, k = (int(rng.integers(most // 2, most)) for most in (280, 300, 700))
        orders = rng.choice(["row", "column"], 2)
        a, left = random_scaled(rng, kernel_device, "e4m3", (m, k), blocks[0], order=orders[0])
        b, right = random_scaled(rng, kernel_device, "e5m2", (n, k), blocks[1] or (1, 1), order=orders[1])
        if not blocks[1]:
            right = rng.standard_normal((n, k)).astype(E4M3)
            b, right = place(right.T, kernel_device, order="column", pad="aligned"), right.astype(np.float64)
        b, out = b.T if blocks[1] else b, Strided(kernel_device, (m, n), np.float32, pad="aligned")
        explained = fl.explain(fl.matmul, a, b, out=out.array, **keywords)
        assert not explained.program.copies and "BlockScales" in explained.source
        fl.matmul(a, b, out=out.array, **keywords)
        assert_scaled_product(out.read(), left, right.T)


@pytest.mark.parametrize("swap", [False, True])
def test_grouped_fp8_scales(swap, kernel_device, rng):
    needs_hopper(kernel_device)
    keywords = {"config": fl.Config(swap=swap), "out_dtype": np.float32, "device": kernel_device}
    for _ in range(4 if kernel_device == "cuda" else 1):
        ends = np.sort(rng.integers(0, 150, 4))
        a, left = random_scaled(rng, kernel_device, "e4m3", (160, 300), (1, 128))
        b, right = random_scaled(rng, kernel_device, "e4m3", (4, 200, 300), (128, 128), BF16)
        explained = fl.explain(fl.grouped_matmul, a, b.mT, offsets=ends, **keywords)
        assert "BlockScales" in explained.source and explained.program.workspace_bytes < 1024
        got = to_numpy(fl.grouped_matmul(a, b.mT, offsets=ends, **keywords))
        for begin, end, weights in zip([0, *ends], ends, right, strict=False):
            assert_scaled_product(got[begin:end], left[begin:end], weights.T)
        assert not got[ends[-1] :].any()


@pytest.mark.parametrize("height", [64, 256])
def test_contiguous_scales_of_groups_that_start_anywhere(height, kernel_device, rng):
    """Tiles start at every place in a vector of scales, and the last ones overhang them."""
    needs_hopper(kernel_device)
    ends, config = (
        [1, 70, 71, 332, 600],
        fl.Config(tile=(height, 32, 128), swap=False, schedule="cooperative"),
    )
    a, left = random_scaled(rng, kernel_device, "e4m3", (600, 640), (1, 128), order="column")
    b, right = random_scaled(rng, kernel_device, "e4m3", (5, 32, 640), (128, 128))
    keywords = {"config": config, "out_dtype": np.float32, "device": kernel_device}
    got = to_numpy(fl.grouped_matmul(a, b.mT, offsets=ends, **keywords))
    for begin, end, weights in zip([0, *ends], ends, right, strict=False):
        assert_scaled_product(got[begin:end], left[begin:end], weights.T)
    b, right = random_scaled(rng, kernel_device, "e4m3", (32, 640), (128, 128))
    assert_scaled_product(to_numpy(fl.matmul(a, b.T, **keywords)), left, right.T)


def swiglu(accum):
    gate, up = fl.split(accum, 2, -1)
    return fl.silu(gate) * up


def less_each_runs_maximum(accum):
    runs = fl.reshape(accum, (*accum.shape[:-1], -1, 32))
    return fl.reshape(runs - fl.max(runs, -1, keepdims=True), accum.shape)


@pytest.mark.parametrize(
    ("epilogue", "leading", "n", "rows"),
    [(swiglu, (), 512, 128), (swiglu, (3,), 400, 128), (less_each_runs_maximum, (), 288, 1)],
)
def test_scaled_accumulators_can_be_split_and_reduced(epilogue, leading, n, rows, kernel_device, rng):
    needs_hopper(kernel_device)
    a, left = random_scaled(rng, kernel_device, "e4m3", (70, 256), (1, 128))
    b, right = random_scaled(rng, kernel_device, "e4m3", (*leading, n, 256), (rows, 128))
    function, groups = (fl.grouped_matmul, {"offsets": [9, 40, 70]}) if leading else (fl.matmul, {})
    keywords = {"epilogue": epilogue, "out_dtype": np.float32, **groups}
    explained = fl.explain(function, a, b.mT, **keywords, device=kernel_device)
    assert not explained.program.copies and "BlockScales" in explained.source
    got = to_numpy(function(a, b.mT, **keywords, device=kernel_device))
    expected = function(left, right.swapaxes(-1, -2), **keywords, device="cpu")
    np.testing.assert_allclose(got, expected, atol=2.0**-8 * abs(expected).max())


def test_a_second_kernel_finds_the_scaled_accumulators_in_the_workspace(device, rng):
    a, left = random_scaled(rng, device, "e4m3", (9, 128), (1, 128))
    b, right = random_scaled(rng, device, "e4m3", (200, 128), (128, 128))
    got = fl.matmul(
        a, b.T, epilogue=lambda d: d - fl.max(d, -1, keepdims=True), out_dtype="f32", device=device
    )
    expected = left @ right.T - (left @ right.T).max(-1, keepdims=True)
    np.testing.assert_allclose(to_numpy(got), expected, atol=2.0**-8 * abs(expected).max())


@pytest.mark.parametrize(("leading", "family"), [((), None), ((3,), None), ((), "sm80")])
def test_batches_of_fp8_scales_in_any_family(leading, family, device, rng):
    a, left = random_scaled(rng, device, "e4m3", (2, 3, 20, 256), (1, 128))
    b, right = random_scaled(rng, device, "e4m3", (*leading, 24, 256), (128, 128))
    keywords = {"out_dtype": np.float32, "config": fl.Config(family=family), "device": device}
    assert_scaled_product(to_numpy(fl.matmul(a, b.mT, **keywords)), left, right.swapaxes(-1, -2))


@pytest.mark.parametrize(
    ("kind", "dtype", "block", "scales", "zeros", "config"),
    [
        ("uint4", BF16, (1, 128), BF16, np.uint8, {"tile": (128, 256, 64), "cluster": (2, 1)}),
        ("uint4", np.float16, (1, 64), np.float16, np.uint8, {"tile": (256, 16, 128), "split_k": 2}),
        ("uint4", BF16, (8, 32), BF16, BF16, {"family": "sm80", "tile": (64, 32, 128)}),
        ("int4", np.float16, (1, 128), np.float16, np.float16, {"tile": (64, 16, 128)}),
        ("int4", BF16, (1, 1000), BF16, np.int8, {"tile": (192, 96, 128)}),
        ("uint8", BF16, (1, 128), BF16, np.uint8, {"tile": (64, 16, 128)}),
        ("e2m1", BF16, (1, 32), "e8m0", None, {"tile": (64, 16, 128)}),
        ("e2m1", np.float16, (1, 16), np.float16, None, {"tile": (64, 16, 128)}),
        ("e2m1", np.float16, (1, 32), "e8m0", None, {"tile": (64, 16, 128)}),
        ("e4m3", BF16, (128, 128), np.float32, None, {"tile": (128, 32, 128)}),
    ],
)
def test_weights_are_dequantised_in_the_mainloop(
    kind, dtype, block, scales, zeros, config, kernel_device, rng
):
    needs_hopper(kernel_device)
    keywords = {"config": fl.Config(**config, swap=True, schedule="cooperative"), "device": kernel_device}
    for _ in range(4 if kernel_device == "cuda" else 1):
        m, n, k = int(rng.integers(260, 300)), int(rng.integers(70, 270)), 2 * int(rng.integers(270, 400))
        m = m if config["tile"][1] > 32 else m // 10
        x = rng.standard_normal((m, k)).astype(dtype)
        w, exact = random_scaled(rng, kernel_device, kind, (n, k), block, scales, zeros)
        operands = place(x, kernel_device, pad="aligned"), w.T
        out = Strided(kernel_device, (m, n), np.float32)
        explained = fl.explain(fl.matmul, *operands, out=out.array, **keywords)
        is_paired = scales is dtype or (scales, dtype) == ("e8m0", BF16)
        assert not explained.program.copies and ("Dequantiser" in explained.source) == is_paired
        fl.matmul(*operands, out=out.array, **keywords)
        assert_product(out.read(), x, exact.astype(np.float32).astype(dtype).T)


def test_random_formats_blocks_and_sizes(device, rng):
    """In default configs, dense and grouped, with the scaled operand on either side."""
    for _ in range({"cpu": 40, "emulator": 2, "cuda": 24}[device]):
        kind = rng.choice(["int4", "uint4", "e2m1", "int8", "uint8", "e4m3", "e5m2"])
        dtype, order = (BF16, np.float16)[rng.integers(2)], rng.choice(["row", "column"])
        m, n, k = int(2 ** rng.uniform(0, 9)), int(rng.integers(1, 300)), 2 * int(rng.integers(1, 400))
        block = int(rng.choice([1, 1, 1, 3, 128])), int(rng.choice([16, 32, 64, 128, 128, 50, 1000]))
        types = (
            rng.choice([dtype, dtype, np.float32]),
            rng.choice([None, np.uint8]) if "int" in kind else None,
        )
        x, form = rng.standard_normal((m, k)).astype(dtype), rng.choice(["b", "a", "groups"])
        w, exact = random_scaled(rng, device, kind, (1 + 2 * (form == "groups"), n, k), block, *types, order)
        operand, exact = place(x, device, pad="aligned"), exact.astype(np.float32).astype(dtype)
        keywords, ends = {"out_dtype": np.float32, "device": device}, [m]
        if form == "groups":
            ends = [*sorted(rng.integers(0, m + 1, 2).tolist()), m]
            got = to_numpy(fl.grouped_matmul(operand, w.mT, offsets=ends, **keywords))
        elif form == "a":
            got = to_numpy(fl.matmul(w, place(x.T, device, order="column"), **keywords))[0].T
        else:
            got = to_numpy(fl.matmul(operand, w.mT, **keywords))[0]
        for begin, end, weights in zip([0, *ends], ends, exact, strict=False):
            assert_product(got[begin:end], x[begin:end], weights.T)


def test_a_codebook_is_read_in_the_mainloop(kernel_device, rng):
    x, codebook = rng.standard_normal((7, 192)).astype(BF16), rng.standard_normal(13).astype(np.float32)
    codes, scales = rng.integers(0, 16, (80, 192)), rng.random((80, 3)).astype(np.float32)
    operands = x, fl.packed(pack(codes, 1), "uint4", 1).mT
    keywords = {
        "prologue_b": lambda w, codebook, scales: fl.take(codebook, w) * scales,
        "args": {"codebook": codebook, "scales": fl.blocked(scales.T, 64, 0)},
        "out_dtype": np.float32,
        "device": kernel_device,
    }
    assert "codebook" in fl.explain(fl.matmul, *operands, **keywords).source
    weights = codebook.take(codes, mode="clip") * scales.repeat(64, 1)
    assert_product(fl.matmul(*operands, **keywords), x, weights.astype(BF16).T)


@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_quantised_experts_are_never_widened(tokens):
    x, ends = np.empty((8 * tokens, 2048), BF16), np.zeros(128, np.int32)
    values, scales = np.empty((128, 1536, 1024), np.uint8), np.empty((128, 1536, 16), BF16)
    w = fl.scaled(fl.packed(values, "uint4", 2), scales, (1, 128), np.empty(scales.shape, np.uint8))
    problem = fl.explain(fl.grouped_matmul, x, w.mT, offsets=ends, device="cpu").problem
    assert not program_for(problem, TYPICAL[90]).workspace_bytes
