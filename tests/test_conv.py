"""The three convolutions against PyTorch in f64, element by element, into poisoned outputs."""

import numpy as np
import pytest
from conv_helpers import FUNCTIONS, KINDS, NCHW_MEMORY, Layer, random_layer, random_layouts, reference, torch
from helpers import BF16, E4M3, Strided, assert_close, place, random_array, to_numpy

import falchion as fl

# One kernel for many sizes.
SM90 = fl.Config(
    family="sm90",
    tile=(64, 64, 64),
    cluster=(1, 1),
    schedule="cooperative",
    split_k=1,
    stream_k=False,
    swap=False,
)


@pytest.mark.parametrize("seed", range(6))
def test_random_geometry_and_layouts(device, seed):
    layer = random_layer(seed, np.float16)
    for kind in KINDS:
        layer.check(kind, device, random_layouts(layer.rng))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["sm90", "sm80"])
def test_random_geometry_on_one_tile(kernel_device, family, kind):
    config = fl.Config(**SM90.given() | {"family": family, "tile": (64, 64, 32)})
    for seed in range(100, 125):
        random_layer(seed, np.float16, channels=(32, 64, 96)).check(kind, kernel_device, config=config)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (BF16, None),
        (np.float32, None),
        (np.float32, "tf32"),
        (np.float64, None),
        (np.int8, None),
        (E4M3, None),
    ],
)
def test_types(device, dtype, precision):
    layer = Layer((2, 7, 6, 48), (32, 3, 2, 48), dtype, precision, padding=((1, 0), (2, 1)))
    for kind in KINDS:
        layer.check(kind, device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (128, 128, 64), "cluster": (2, 2)},
        {"tile": (64, 192, 128), "schedule": "pingpong", "split_k": 3},
        {"swap": True, "stream_k": True, "cluster": (2, 1)},
        {"family": "simt", "tile": (32, 64, 16), "split_k": 2},
    ],
    ids=str,
)
def test_configs(kernel_device, kind, fields):
    layer = Layer((3, 9, 11, 64), (136, 3, 3, 64), padding=1)
    layer.check(kind, kernel_device, config=fl.Config(**SM90.given() | fields))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((2, 20, 18, 3), (16, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((2, 6, 5, 1), (8, 3, 3, 1), {"padding": 1}),
        ((5, 1, 1, 16), (8, 1, 1, 16), {}),
        ((2, 7, 8, 16), (8, 1, 1, 16), {"stride": 2}),
        ((1, 3, 300, 8), (8, 1, 2, 8), {"stride": (1, 9), "dilation": (1, 260)}),
        ((2, 9, 8, 70), (70, 3, 3, 1), {"groups": 70, "padding": 1}),
        ((2, 9, 8, 7), (7, 5, 4, 1), {"groups": 7, "stride": 2, "padding": 2}),
        ((2, 5, 6, 4), (8, 3, 3, 1), {"groups": 4}),
    ],
    ids=[
        "stem",
        "one-channel",
        "one-pixel",
        "shortcut",
        "beyond-tma",
        "depthwise",
        "depthwise-strided",
        "multiplier",
    ],
)
def test_special_shapes(device, x_shape, w_shape, geometry):
    layer = Layer(x_shape, w_shape, **geometry)
    for kind in KINDS:
        layer.check(kind, device)


def bias_residual_relu(accum, bias, residual):
    return fl.relu(accum + bias + residual)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", [{}, NCHW_MEMORY], ids=["nhwc", "nchw"])
def test_bias_residual_and_relu(device, kind, memory):
    layer = Layer((2, 9, 7, 64), (72, 3, 3, 64), stride=2, padding=1)
    exact = layer.exact[kind]
    bias, residual = (random_array(layer.rng, shape, np.float16) for shape in (exact.shape[-1:], exact.shape))
    # The residual is updated in place.
    out = Strided(device, exact.shape, np.float16, residual, **memory)
    args = {"bias": place(bias, device), "residual": out.array}
    layer.call(kind, device, out=out.array, epilogue=bias_residual_relu, args=args, config=SM90)
    assert_close(out.read(), np.maximum(exact + bias + residual, 0), layer.error[kind] + 1e-5)


# Each with the axis of channels, as NumPy and as Falchion would have it.
EPILOGUES = {
    "per-image": lambda xp, accum, z, axis: (accum * z,),
    "channel-sums": lambda xp, accum, z, axis: (accum, xp.sum(accum * z, tuple({0, 1, 2, 3} - {axis}))),
    "largest": lambda xp, accum, z, axis: (xp.max(accum + z),),
    "pooled": lambda xp, accum, z, axis: (xp.sum(accum + z, (1, 2)),),
    "pairs": lambda xp, accum, z, axis: ((accum * z)[..., 0::2] - accum[..., 1::2],),
    "index": lambda xp, accum, z, axis: (
        accum + z * (fl.index(2) if xp is fl else np.indices(accum.shape)[2]),
    ),
}


@pytest.mark.parametrize(
    ("kind", "layout"), [("fprop", "NHWC"), ("fprop", "NCHW"), ("dgrad", "NHWC"), ("wgrad", "NCHW")]
)
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_see_the_results_own_axes(device, name, kind, layout):
    layer = Layer((3, 5, 8, 8), (12, 3, 2, 4), np.float64, stride=(1, 2), padding=((1, 1), (0, 0)), groups=2)
    order = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    exact, axis, function = layer.exact[kind].transpose(order), order.index(3), EPILOGUES[name]
    z = layer.rng.standard_normal([n if at in (0, axis) else 1 for at, n in enumerate(exact.shape)])
    operands = [a.transpose(order) for a in layer.operands[kind]] + [exact.shape] * (kind != "fprop")
    keywords = {"layout": layout, "device": device, "args": {"z": z}, **layer.geometry}
    results = FUNCTIONS[kind](*operands, epilogue=lambda accum, z: function(fl, accum, z, axis), **keywords)
    for got, expected in zip(results, function(np, exact, z, axis), strict=True):
        assert_close(got, np.asarray(expected), 1e-11)


def test_int8_results_saturate(device):
    layer = Layer((2, 6, 5, 16), (16, 3, 3, 16), np.int8, padding=1)
    got = layer.call("fprop", device, epilogue=lambda accum: accum / 256, out_dtype=np.int8)
    assert_close(to_numpy(got), layer.exact["fprop"] / 256, 0)
    assert {-128, 127} < set(to_numpy(got).flat)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 2), (48, 2)])
def test_a_nan_reaches_only_the_results_that_read_it(device, channels, groups):
    x, w = np.ones((1, 9, 9, channels), np.float16), np.ones((16, 3, 3, channels // groups), np.float16)
    x[0, 4, 5, -1] = x[0, 7, 2, channels // 2] = np.nan
    got = fl.conv2d(x, w, stride=2, padding=1, groups=groups, device=device)
    np.testing.assert_array_equal(got, reference(x, w, None, 2, 1, 1, groups)["fprop"])


@pytest.mark.parametrize("channels", [3, 32])
def test_a_nan_in_dy_reaches_only_the_pixels_that_it_came_from(device, channels):
    x, w = np.ones((1, 9, 11, channels), np.float16), np.ones((16, 3, 3, channels), np.float16)
    dy = np.ones((1, 5, 6, 16), np.float16)
    dy[0, 2, 3, -1] = dy[0, 4, 0, 0] = np.nan
    got = fl.conv2d_dgrad(dy, w, x.shape, stride=2, padding=1, device=device)
    np.testing.assert_array_equal(got, reference(x, w, dy, 2, 1)["dgrad"])


@pytest.mark.parametrize(
    ("fields", "kernels"),
    [
        ({}, ["sm90"]),
        ({"tile": (128, 96, 64), "schedule": "pingpong", "cluster": (2, 1)}, ["sm90"]),
        ({"split_k": 2}, ["sm90", "finish"]),
        ({"family": "sm80"}, ["sm80"]),
    ],
    ids=str,
)
def test_a_strided_dgrad_runs_its_classes_of_pixels_side_by_side(kernel_device, fields, kernels):
    config = fl.Config(**SM90.given() | fields)
    for stride in (2, 3):
        layer = Layer((5, 13, 10, 88), (72, 4, 3, 88), stride=stride, padding=1)
        plan = layer.call("dgrad", kernel_device, function=fl.explain, config=config)
        assert [launch.name.split("_")[1] for launch in plan.program.launches] == kernels
        layer.check("dgrad", kernel_device, config=config)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
@pytest.mark.parametrize("memory", [{}, NCHW_MEMORY], ids=["nhwc", "nchw"])
def test_dgrad_folds_runs_of_few_channels(kernel_device, dtype, memory):
    geometry = {"stride": (2, 3), "dilation": (2, 1), "padding": ((2, 0), (3, 1))}
    layer = Layer((2, 8, 16, 3), (24, 3, 14, 3), dtype, **geometry)
    launches = layer.call("dgrad", kernel_device, function=fl.explain).program.launches
    assert "falchion_fold_rows" in [launch.name for launch in launches]
    layer.check("dgrad", kernel_device, ({}, memory, memory))


@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize("w_last", [False, True])
def test_torch_tensors_are_nchw_in_any_memory_order(device, x_last, w_last):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(2, 4, 5, 7, generator=generator), torch.randn(6, 4, 3, 3, generator=generator)
    expected = torch.nn.functional.conv2d(x.double(), w.double(), padding="same")
    x, w = (
        a.contiguous(memory_format=torch.channels_last) if last else a
        for a, last in ((x, x_last), (w, w_last))
    )
    y = fl.conv2d(x, w, padding="same", device=device)
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=2e-5)
    assert y.is_contiguous(memory_format=torch.channels_last if x_last or w_last else torch.contiguous_format)


def test_named_paddings():
    x, w = (np.random.default_rng(0).standard_normal(shape) for shape in ((1, 8, 7, 2), (3, 3, 4, 2)))
    for padding, sides in (("same", ((0, 1), (1, 2))), ("valid", 0), ([2, [0, 1]], ((2, 2), (0, 1)))):
        got = fl.conv2d(x, w, stride=[2, 2], padding=padding, device="cpu")
        assert_close(got, reference(x, w, None, 2, sides)["fprop"], 1e-13)


def test_no_images_and_no_channels(device):
    x, w = np.ones((0, 4, 4, 8), np.float16), np.ones((8, 3, 3, 8), np.float16)
    y = fl.conv2d(x, w, device=device)
    assert y.shape == (0, 2, 2, 8)
    np.testing.assert_array_equal(fl.conv2d_wgrad(y, x, w.shape, device=device), np.zeros(w.shape))
    y = fl.conv2d(w[..., :0], w[..., :0], epilogue=lambda accum: accum + 1, device=device)
    np.testing.assert_array_equal(y, np.ones((8, 1, 1, 8)))


X, W = np.ones((2, 5, 7, 4), np.float32), np.ones((6, 3, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("operands", "keywords", "message"),
    [
        (
            (X, W[..., :3]),
            {},
            r"\(2, 5, 7, 4\).*\(6, 3, 3, 3\), read as NHWC and KRSC; expected 3 channels in x",
        ),
        ((X, W), {"layout": "NCHW"}, "read as NCHW and KCRS"),
        ((X, W[..., :1]), {"groups": 4}, "multiple of groups=4"),
        ((X, W), {"dilation": 3}, "not empty, but the filter spans 7 of a padded height of 5"),
        ((X[0], W), {}, "four axes"),
        ((X, W), {"out": np.ones((2, 5, 7, 6), np.float32)}, r"expected \(2, 3, 5, 6\), read as NHWC"),
        ((X, W.astype(np.float16)), {}, "x of type float32 by w of type float16"),
        ((X, W), {"stride": 0}, "stride is 0"),
        ((X, W), {"stride": 1.5}, "stride is 1.5"),
        ((X, W), {"padding": (1, 1, 1, 1)}, "padding is"),
        ((X, W), {"padding": -1}, "padding is -1"),
        ((X, W), {"layout": "nhwc"}, "layout is 'nhwc'"),
        ((torch.ones(2, 4, 5, 7), W), {}, "settle it"),
        (
            (torch.ones(2, 4, 5, 8), torch.ones(6, 4, 3, 3)),
            {"epilogue": lambda accum, b: accum + b, "args": {"b": torch.ones(6)}},
            r"\(6, 1, 1\)",
        ),
        ((X, W, (2, 5, 7, 4)), {}, r"expected dy to have shape \(2, 3, 5, 6\)"),
    ],
)
def test_bad_input_is_refused(operands, keywords, message):
    with pytest.raises(fl.Error, match=message):
        (fl.conv2d if len(operands) == 2 else fl.conv2d_dgrad)(*operands, device="cpu", **keywords)


def test_explain_shows_copies_and_the_family():
    layer = Layer((2, 9, 9, 64), (64, 3, 3, 64), stride=2, padding=1)
    for kind in KINDS:
        plan = layer.call(kind, "emulator", function=fl.explain, config=fl.Config(split_k=1, stream_k=False))
        assert (plan.config.family, plan.copies, plan.program.workspace_bytes) == ("sm90", (), 0)
        assert "TmaPatchLoader" in plan.source and repr(plan).startswith(kind)
    plan = layer.call("dgrad", "emulator", (NCHW_MEMORY, {}), function=fl.explain)
    assert plan.copies == ("dy is copied: its channels are not its contiguous axis",)
    plan = Layer((1, 20, 20, 8), (8, 2, 2, 8), stride=9).call("fprop", "emulator", function=fl.explain)
    assert plan.config.family == "sm80" and "strides up to 8" in plan.reason


@pytest.mark.parametrize("kind", KINDS)
def test_an_8_bit_operand_with_a_16_bit_one(device, kind):
    layer = Layer((2, 6, 7, 3), (16, 3, 3, 3), np.int8, padding=1)
    first, second = layer.operands[kind]
    layer.operands[kind], layer.out_dtype = (first.astype(np.float16), second), np.float32
    layer.check(kind, device)  # Sums of integers below 2**24 are exact.


@pytest.mark.parametrize("device", ["emulator:sm75", "emulator:sm80"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_depthwise_on_older_gpus_and_cut_along_k(device, dtype):
    layer = Layer((2, 8, 9, 21), (21, 5, 5, 1), dtype, groups=21, padding=2, dilation=(2, 1))
    for kind in KINDS:
        layer.check(
            kind, device, config=fl.Config(tile=(32, 32, 32 // layer.operands[kind][0].itemsize), split_k=2)
        )


@pytest.mark.parametrize(
    ("channels", "fields"),
    [
        (96, {}),
        (48, {"tile": (128, 128, 64), "cluster": (2, 1)}),
        (16, {"swap": True}),
    ],
)
def test_wgrad_needs_no_workspace_for_multiples_of_16_channels(kernel_device, channels, fields):
    layer = Layer((3, 9, 7, 2 * channels), (80, 3, 2, channels), stride=(2, 1), padding=1, groups=2)
    config = fl.Config(**SM90.given() | fields)
    assert layer.call("wgrad", kernel_device, function=fl.explain, config=config).program.workspace_bytes == 0
    layer.check("wgrad", kernel_device, config=config)


@pytest.mark.parametrize("scalar", [np.array, torch.tensor])
def test_a_stride_in_a_0_d_array_is_read_on_every_call(scalar):
    stride = scalar(1)
    assert fl.conv2d(X, W, stride=stride, device="cpu").shape == (2, 3, 5, 6)
    stride += 1
    assert fl.conv2d(X, W, stride=stride, device="cpu").shape == (2, 2, 3, 6)
