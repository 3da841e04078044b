"""dgrad at large strides: patches that do not overlap, and phases that no tap reaches."""

import numpy as np
import pytest
from conv_helpers import NCHW_MEMORY, Layer, random_layouts
from helpers import BF16, E4M3, Strided, assert_close, place, random_array

import falchion as fl

NO_SPLIT = fl.Config(split_k=1, stream_k=False)
# x's shape, w's shape, the geometry, and the launches without an epilogue.
CASES = {
    "tiled": ((2, 64, 96, 8), (24, 32, 32, 8), {"stride": 32}, 1),
    "2x2": ((3, 6, 10, 40), (24, 2, 2, 40), {"stride": 2}, 1),
    "rgb": ((2, 32, 48, 3), (24, 16, 16, 3), {"stride": 16}, 1),
    "one-row": ((2, 3, 96, 8), (24, 1, 32, 8), {"stride": (1, 32)}, 1),
    "groups": ((2, 16, 18, 24), (48, 8, 6, 8), {"stride": (8, 6), "groups": 3}, 1),
    "leftover": ((2, 37, 41, 8), (24, 16, 12, 8), {"stride": (16, 12)}, 2),
    "gaps": ((2, 70, 131, 8), (24, 3, 3, 8), {"stride": 64}, 2),
    "dilated": ((2, 30, 41, 8), (24, 3, 2, 8), {"stride": (12, 16), "dilation": (5, 7)}, 2),
    "padded": ((2, 29, 40, 8), (24, 16, 16, 8), {"stride": 16, "padding": ((2, 1), (5, 3))}, 2),
    "padded-gaps": ((2, 29, 40, 8), (24, 3, 3, 8), {"stride": 16, "padding": 1}, 3),
    "depthwise": ((2, 24, 32, 8), (8, 12, 16, 1), {"stride": (12, 16), "groups": 8}, 2),
    "1x1": ((2, 130, 70, 8), (24, 1, 1, 8), {"stride": 64}, 2),
    "1x1-depthwise": ((2, 30, 41, 8), (8, 1, 1, 1), {"stride": (12, 20), "groups": 8}, 2),
    "overlapping-rows": ((2, 5, 300, 8), (24, 3, 2, 8), {"stride": (1, 140), "padding": 1}, 2),
    "overlapping-rgb": ((2, 90, 7, 3), (24, 2, 3, 3), {"stride": (40, 1)}, 5),
    "only-padding": ((2, 20, 21, 8), (24, 1, 1, 8), {"stride": 64, "padding": 3}, 2),
}


def layer_of(name, dtype=np.float16):
    x_shape, w_shape, geometry, _ = CASES[name]
    return Layer(x_shape, w_shape, dtype, **geometry)


@pytest.mark.parametrize("name", CASES)
def test_launches_do_not_grow_with_the_stride(name):
    plan = layer_of(name).call("dgrad", "emulator", function=fl.explain, config=NO_SPLIT)
    assert len(plan.program.launches) == CASES[name][-1]


@pytest.mark.parametrize("name", ["2x2", "rgb"])
def test_small_patches_are_stored_by_tma(name):
    assert (
        "PixelTmaOutput"
        in layer_of(name).call("dgrad", "emulator", function=fl.explain, config=NO_SPLIT).source
    )


@pytest.mark.parametrize("name", CASES)
def test_values(device, name):
    layer_of(name).check("dgrad", device)


@pytest.mark.parametrize("name", ["tiled", "rgb", "groups", "padded", "1x1"])
def test_nchw_memory(device, name):
    layer = layer_of(name)
    layer.check("dgrad", device, (NCHW_MEMORY,) * 3)
    plan = layer.call("dgrad", "emulator", (NCHW_MEMORY,) * 2, function=fl.explain, config=NO_SPLIT)
    assert len(plan.program.launches) <= CASES[name][-1] + 2


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64, np.int8, E4M3])
def test_types(device, dtype):
    layer_of("groups", dtype).check("dgrad", device)


@pytest.mark.parametrize(
    "fields", [{"family": "sm80"}, {"split_k": 2}, {"tile": (64, 64, 32), "cluster": (2, 2)}], ids=str
)
def test_configs(kernel_device, fields):
    layer = Layer((5, 24, 30, 16), (272, 4, 6, 8), stride=(4, 6), groups=2)
    layer.check("dgrad", kernel_device, config=fl.Config(**fields))


@pytest.mark.parametrize("has_residual", [False, True], ids=["bias", "in-place"])
@pytest.mark.parametrize("name", ["2x2", "rgb", "leftover", "padded", "1x1", "overlapping-rows"])
def test_the_epilogue_runs_once_on_every_pixel(device, name, has_residual):
    layer = layer_of(name)
    exact = layer.exact["dgrad"]
    bias, residual = (random_array(layer.rng, shape, np.float16) for shape in (exact.shape[-1:], exact.shape))
    out = Strided(device, exact.shape, np.float16, residual)
    args = {"bias": place(bias, device), "residual": out.array if has_residual else 0.0}
    keywords = {"epilogue": lambda accum, bias, residual: accum + bias + residual, "args": args}
    layer.call("dgrad", device, out=out.array, **keywords)
    assert_close(out.read(), exact + bias + residual * has_residual, layer.error["dgrad"] + 1e-5)
    if device != "cpu":
        plan = layer.call("dgrad", device, function=fl.explain, out=out.array, config=NO_SPLIT, **keywords)
        assert len(plan.program.launches) <= 3


EPILOGUES = {
    "sums": lambda xp, accum: (accum, xp.sum(accum + 1, (0, 2, 3))),
    "pairs": lambda xp, accum: (accum[..., 0::2] - accum[..., 1::2] + 1,),
    "index": lambda xp, accum: (accum + (fl.index(2) if xp is fl else np.indices(accum.shape)[2]),),
}


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("name", ["groups", "1x1"])
def test_epilogues_that_are_not_elementwise(device, name, epilogue, layout):
    layer, function = layer_of(name, np.float64), EPILOGUES[epilogue]
    order = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    dy, w, exact = (x.transpose(order) for x in (*layer.operands["dgrad"], layer.exact["dgrad"]))
    keywords = {"layout": layout, "device": device, **layer.geometry}
    results = fl.conv2d_dgrad(dy, w, exact.shape, epilogue=lambda accum: function(fl, accum), **keywords)
    for got, expected in zip(results, function(np, exact), strict=True):
        assert_close(got, expected, 1e-9)


def test_prologues_and_mixed_types(device):
    layer = layer_of("leftover", np.int8)
    dy, w = layer.operands["dgrad"]
    keywords = {"device": device, "out_dtype": np.float32, **layer.geometry}
    exact = layer.exact["dgrad"]
    for operands in ((dy, w.astype(np.float16)), (np.asfortranarray(dy, np.float16), w)):
        got = fl.conv2d_dgrad(*operands, exact.shape, prologue_a=lambda x: x // 1, **keywords)
        assert_close(got, exact, 0)


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_and_layouts(device, seed):
    rng = np.random.default_rng(seed)
    taps, dilation = rng.integers(1, 7, 2), rng.choice([1, 1, 2], 2)
    reach = (taps - 1) * dilation + 1
    stride = reach + rng.choice([0, 0, 1, 9, 30], 2)
    padding = (rng.integers(0, 4, (2, 2)) * rng.integers(2)).tolist()
    size = reach + stride * rng.integers(0, 3, 2) + rng.choice([0, 0, 5], 2)
    groups, (c, k) = int(rng.choice([1, 1, 2])), rng.choice([1, 3, 8, 24], 2).tolist()
    geometry = {
        "stride": stride.tolist(),
        "dilation": dilation.tolist(),
        "padding": padding,
        "groups": groups,
    }
    layer = Layer((2, *size.tolist(), groups * c), (groups * k, *taps.tolist(), c), seed=seed, **geometry)
    layer.check("dgrad", device, random_layouts(rng))
