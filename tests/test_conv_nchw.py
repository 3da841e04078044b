"""Convolutions whose arrays are NCHW in memory, as PyTorch's are by default."""

import numpy as np
import pytest
from conv_helpers import KINDS, NCHW_MEMORY, Layer
from helpers import BF16, Strided, assert_close, place, random_array, to_numpy

import falchion as fl

ALL_NCHW = (NCHW_MEMORY,) * 3
TYPES = [(np.float16, None), (np.float32, "tf32")]


def explain(layer, kind, device="emulator", **keywords):
    out = Strided(device, layer.exact[kind].shape, layer.out_dtype, **NCHW_MEMORY).array
    return layer.call(kind, device, ALL_NCHW[:2], fl.explain, out=out, **keywords)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "precision"), TYPES)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_1x1_convolution_copies_no_image(device, kind, dtype, precision, groups):
    layer = Layer((3, 10, 20, 40 * groups), (72 * groups, 1, 1, 40), dtype, precision, groups=groups)
    layer.check(kind, device, ALL_NCHW)
    copied = {copy.split()[0] for copy in explain(layer, kind).copies}
    assert copied <= ({"w"} if precision and kind == "dgrad" else set())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fields",
    [
        {"family": "sm90", "swap": False, "tile": (128, 32, 64), "cluster": (2, 1), "split_k": 1},
        {"family": "sm90", "swap": True, "schedule": "pingpong", "cluster": (1, 2), "split_k": 2},
        {"family": "sm80", "stream_k": True},
        {"family": "simt"},
    ],
    ids=str,
)
def test_a_1x1_convolution_in_each_family(kernel_device, kind, fields):
    Layer((3, 9, 16, 72), (136, 1, 1, 72)).check(kind, kernel_device, ALL_NCHW, config=fl.Config(**fields))


@pytest.mark.parametrize("family", ["sm90", "sm80", "simt"])
@pytest.mark.parametrize("size", [(7, 7), (5, 6), (6, 14), (5, 8)], ids=str)  # Runs of 1, 2, 4 and 8.
def test_results_are_stored_along_pixels(kernel_device, family, size):
    layer = Layer((5, *size, 24), (40, 3, 3, 24), padding=1)
    config = fl.Config(family=family, swap=True, split_k=1, stream_k=False)
    layer.check("fprop", kernel_device, ALL_NCHW, config=config)
    assert "CoalescedOutput" in explain(layer, "fprop", config=config).source


@pytest.mark.parametrize("shape", [(16, 64, 14, 14), (8, 320, 64, 64), (2, 160, 17, 17)], ids=str)
def test_the_default_config_stores_along_pixels(shape):
    x, w = np.empty(shape, np.float16), np.empty((shape[1], shape[1], 3, 3), np.float16)
    plan = fl.explain(fl.conv2d, x, w, padding=1, layout="NCHW", device="emulator")
    assert "DirectOutput" not in plan.source


def block(accum, bias, residual, gate):
    y = (accum + bias + residual) * gate
    return y, fl.sum(y, axis=(0, 1, 2)), fl.max(y)


@pytest.mark.parametrize("kind", ["fprop", "dgrad"])
@pytest.mark.parametrize(
    ("size", "taps", "fields"),
    [
        ((9, 8), 1, {}),
        ((9, 8), 1, {"swap": False}),
        ((7, 7), 1, {"swap": True}),
        ((5, 8), 3, {"swap": True, "split_k": 1}),
        ((6, 14), 3, {"swap": True, "split_k": 2}),
    ],
    ids=str,
)
def test_epilogues(kernel_device, kind, size, taps, fields):
    layer = Layer((3, *size, 24), (40, taps, taps, 24), padding=taps // 2)
    shape = layer.exact[kind].shape
    shapes = {"bias": shape[3:], "residual": shape, "gate": (3, 1, 1, shape[3])}
    given = {name: random_array(layer.rng, x, np.float16) for name, x in shapes.items()}
    args = given | {"residual": place(given["residual"], kernel_device, **NCHW_MEMORY)}
    outs = [Strided(kernel_device, shape, np.float32, **NCHW_MEMORY)]
    outs += [Strided(kernel_device, x, np.float32) for x in (shape[3:], ())]
    keywords = {"args": args, "out": tuple(x.array for x in outs), "config": fl.Config(**fields)}
    layer.call(kind, kernel_device, ALL_NCHW[:2], epilogue=block, **keywords)
    exact = (layer.exact[kind] + given["bias"] + given["residual"]) * given["gate"]
    error = (layer.error[kind] + 1e-5) * np.abs(given["gate"])
    assert_close(outs[0].read(), exact, error)
    assert_close(outs[1].read(), exact.sum((0, 1, 2)), (error + 1e-5 * np.abs(exact)).sum((0, 1, 2)))
    assert_close(outs[2].read(), exact.max(), error.max())


@pytest.mark.parametrize(("taps", "padding"), [(1, 0), (2, 0), (3, 1)])
def test_a_strided_dgrad_adds_to_its_output(device, taps, padding):
    layer = Layer((2, 10, 8, 24), (16, taps, taps, 24), stride=2, padding=padding)
    before = random_array(layer.rng, layer.exact["dgrad"].shape, np.float32)
    out = Strided(device, before.shape, np.float32, before, **NCHW_MEMORY)
    keywords = {"epilogue": lambda accum, dx: accum + dx, "args": {"dx": out.array}, "out": out.array}
    layer.call("dgrad", device, ALL_NCHW[:2], **keywords)
    assert_close(out.read(), layer.exact["dgrad"] + before, layer.error["dgrad"])


@pytest.mark.parametrize(
    ("size", "channels", "dtype"),
    [((7, 7), 136, BF16), ((14, 14), 100, np.float16), ((9, 8), 70, np.float32), ((12, 12), 96, np.int8)],
)
def test_large_images_are_transposed_in_vectors(kernel_device, size, channels, dtype):
    """The strided dgrad transposes the other way."""
    layer = Layer((14, *size, channels), (16, 1, 2, channels), dtype, stride=(1, 2))
    for kind in ("fprop", "dgrad"):
        layer.check(kind, kernel_device, ALL_NCHW)
        copies = [x.source for x in explain(layer, kind).program.launches if x.name == "falchion_copy_tiles"]
        assert any("true, 1, 1>" not in source for source in copies)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype"),
    [((1, 3, 4, 264), (40, 3, 3, 264), np.float16), ((6, 32, 36, 12), (8, 1, 2, 12), np.float32)],
    ids=["taps", "channels"],
)
def test_a_transposition_with_a_short_side(kernel_device, x_shape, w_shape, dtype):
    layer = Layer(x_shape, w_shape, dtype)
    layer.check("fprop", kernel_device, ALL_NCHW)
    sources = "".join(x.source for x in explain(layer, "fprop").program.launches)
    assert "16, 256, true" in sources or "256, 16, true" in sources


@pytest.mark.parametrize("taps", [1, 2, 3])
def test_a_strided_dgrad_runs_on_stages_that_fill_shared_memory(kernel_device, taps):
    """The first release tuned such configs."""
    layer = Layer((2, 10, 8, 40), (64, taps, taps, 40), stride=2)
    config = fl.Config(family="sm90", tile=(128, 32, 64), stages=11, split_k=1, stream_k=False, swap=False)
    layer.check("dgrad", kernel_device, ALL_NCHW, config=config)


def test_a_1x1_wgrad_runs_on_the_first_releases_stream_k_stages(kernel_device):
    layer = Layer((3, 8, 24, 24), (64, 1, 1, 24))
    before = random_array(layer.rng, layer.exact["wgrad"].shape, np.float16)
    config = fl.Config(family="sm90", tile=(192, 192, 64), stages=4, stream_k=True, swap=False)
    keywords = {"epilogue": lambda accum, dw: accum + dw, "args": {"dw": before}, "config": config}
    got = to_numpy(layer.call("wgrad", kernel_device, ALL_NCHW[:2], **keywords))
    assert_close(got, layer.exact["wgrad"] + before, layer.error["wgrad"] + 1e-6)


def test_the_phases_of_a_dgrad_share_one_copy_of_w(device):
    layer = Layer((2, 9, 8, 48), (32, 3, 3, 24), stride=2, padding=1, groups=2)
    layer.check("dgrad", device, ({}, NCHW_MEMORY, {}))
    plan = layer.call("dgrad", "emulator", ({}, NCHW_MEMORY), fl.explain)
    assert sum(x.name == "falchion_copy_tiles" for x in plan.program.launches) == 1


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(device, seed):
    rng = np.random.default_rng(seed)
    images, height, width, channels, filters = rng.integers((1, 4, 1, 1, 1), (5, 20, 5, 80, 80)).tolist()
    taps, groups = int(rng.choice([1, 1, 3])), int(rng.choice([1, 1, 3]))
    shapes = (images, height, 4 * width, groups * channels), (groups * filters, taps, taps, channels)
    layer = Layer(*shapes, *TYPES[seed % 2], seed, padding=taps // 2, groups=groups)
    choices = [NCHW_MEMORY, NCHW_MEMORY, NCHW_MEMORY | {"pad": "aligned"}, NCHW_MEMORY | {"shift": 4}, {}]
    for kind in KINDS:
        layer.check(kind, device, [choices[i] for i in rng.integers(len(choices), size=3)])
