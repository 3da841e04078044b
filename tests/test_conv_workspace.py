"""Aligned 16-bit channels-last convolutions need no workspace, unless K is cut."""

import numpy as np
import pytest
from conv_helpers import KINDS, NCHW_MEMORY, Layer
from helpers import BF16, Strided, assert_close, place, random_array

import falchion as fl

WHOLE = fl.Config(split_k=1, stream_k=False)


def scaled(accum, z):
    return fl.relu(accum * z)


def random_call(rng, kind):
    """The function with its operands, and its keywords."""
    taps, stride, dilation = (
        rng.choice(among, 2).tolist() for among in ([1, 1, 2, 3, 7], [1, 1, 2, 9], [1, 2])
    )
    padding = (rng.integers(0, 4, (2, 2)) * rng.integers(2)).tolist()
    groups, (c, k) = int(rng.choice([1, 1, 2, 5])), (8 * rng.choice([1, 2, 3, 5, 8, 9, 32], 2)).tolist()
    if rng.random() < 0.25:
        groups, c, k = c, 1, 1
    least = [(r - 1) * d + 1 - sum(p) for r, d, p in zip(taps, dilation, padding, strict=True)]
    size = [max(1, extent) + int(rng.choice([0, 1, 6, 27])) for extent in least]
    out = [(extent - low) // step + 1 for extent, low, step in zip(size, least, stride, strict=True)]
    images, dtype = int(rng.choice([1, 3, 16])), (np.float16, BF16)[rng.integers(2)]
    shapes = (images, *size, groups * c), (groups * k, *taps, c), (images, *out, groups * k)
    x, w, y = (np.empty(shape, dtype) for shape in shapes)
    call, result = {
        "fprop": ((fl.conv2d, x, w), y),
        "dgrad": ((fl.conv2d_dgrad, y, w, x.shape), x),
        "wgrad": ((fl.conv2d_wgrad, y, x, w.shape), w),
    }[kind]
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if rng.random() < 0.6:
        z = np.empty([extent if rng.integers(2) else 1 for extent in result.shape], dtype)
        keywords |= {"epilogue": scaled, "args": {"z": z}}
    return call, keywords


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("device", "calls"), [("emulator", 60), ("emulator:sm80", 20)])
def test_no_workspace(device, calls, kind):
    for seed in range(calls):
        call, keywords = random_call(np.random.default_rng(seed), kind)
        plan = fl.explain(*call, **keywords, config=WHOLE, device=device)
        assert plan.program.workspace_bytes == 0, (seed, plan)


@pytest.mark.parametrize(
    ("fields", "out"),
    [({}, {}), ({"swap": True}, {}), ({"split_k": 3}, {}), ({"family": "sm80"}, {}), ({}, NCHW_MEMORY)],
    ids=["whole", "swapped", "cut", "sm80", "transposed"],
)
def test_wgrad_skips_the_gaps_that_tma_boxes_leave_between_taps(kernel_device, fields, out):
    config = fl.Config(**WHOLE.given() | {"family": "sm90", "tile": (64, 64, 64), "swap": False} | fields)
    for channels, groups in ((8, 1), (24, 2), (104, 1), (13, 1), (4, 1)):
        layer = Layer(
            (3, 9, 7, groups * channels), (48, 3, 2, channels), stride=(2, 1), padding=1, groups=groups
        )
        layer.check("wgrad", kernel_device, ({}, {}, out), config=config)


def test_gaps_between_taps_do_not_misalign_a_narrow_array(kernel_device):
    """Its rows start on 16 bytes, but its taps do not."""
    layer = Layer((3, 9, 7, 24), (48, 3, 2, 24), padding=1)
    z = random_array(layer.rng, (48, 3, 2, 24), np.int8)
    out, args = Strided(kernel_device, z.shape, np.float32), {"z": place(z, kernel_device)}
    layer.call("wgrad", kernel_device, out=out.array, epilogue=scaled, args=args, config=WHOLE)
    assert_close(out.read(), np.maximum(layer.exact["wgrad"] * z, 0), layer.error["wgrad"] * 128)


@pytest.mark.parametrize(
    ("channels", "groups", "z_shape", "config"),
    [(32, 2, (32,), WHOLE), (24, 2, (48, 1, 2, 1), fl.Config(split_k=2)), (1, 48, (3, 1, 1), WHOLE)],
)
def test_wgrad_with_arrays_that_vary_along_part_of_a_filter(kernel_device, channels, groups, z_shape, config):
    layer = Layer((3, 9, 7, groups * channels), (48, 3, 2, channels), padding=1, groups=groups)
    z, out = (
        random_array(layer.rng, z_shape, np.float16),
        Strided(kernel_device, (48, 3, 2, channels), np.float16),
    )
    args = {"z": place(z, kernel_device)}
    layer.call("wgrad", kernel_device, out=out.array, epilogue=scaled, args=args, config=config)
    assert_close(out.read(), np.maximum(layer.exact["wgrad"] * z, 0), layer.error["wgrad"] * np.abs(z) + 1e-5)


def test_a_transposed_wgrad_names_the_operand_that_it_copies():
    layer, out = (
        Layer((2, 5, 6, 16), (8, 3, 3, 16)),
        Strided("emulator", (8, 3, 3, 16), np.float16, **NCHW_MEMORY),
    )
    plan = layer.call("wgrad", "emulator", (NCHW_MEMORY, {}), function=fl.explain, out=out.array)
    assert plan.copies == ("dy is copied: its channels are not its contiguous axis",)
    plan = layer.call("wgrad", "emulator", function=fl.explain, out=out.array, prologue_a=lambda dy: 2 * dy)
    assert plan.copies == ("dy is copied: its prologue runs as a pass of its own",)


def test_a_depthwise_wgrad_names_the_operand_that_it_copies():
    layer = Layer((2, 5, 6, 16), (16, 3, 3, 1), groups=16)
    for name, layouts in {"dy": (NCHW_MEMORY, {}), "x": ({}, NCHW_MEMORY)}.items():
        plan = layer.call("wgrad", "emulator", layouts, function=fl.explain)
        assert plan.copies == (f"{name} is copied: its channels are not its contiguous axis",)


@pytest.mark.parametrize("kind", ["fprop", "dgrad"])
@pytest.mark.parametrize("tile", [None, (16, 16, 16)])
def test_depthwise_weights_are_read_where_they_lie(kernel_device, kind, tile):
    layer = Layer((2, 9, 8, 72), (72, 7, 5, 1), groups=72, padding=3)  # More taps than one step holds.
    config = fl.Config(**WHOLE.given(), tile=tile)
    for weights in ({}, {"shift": 1}, {"flip": (0, 1), "step": 2}, {"order": (1, 2, 3, 0)}):
        plan = layer.call(kind, kernel_device, ({}, weights), function=fl.explain, config=config)
        assert plan.program.workspace_bytes == 0
        layer.check(kind, kernel_device, ({}, weights, {}), config=config)
