"""Hopper's wgrad of 64 channels, whose three taps across share one load of each block of pixels."""

import numpy as np
import pytest
from conv_helpers import NCHW_MEMORY, Layer
from helpers import BF16, to_numpy

import falchion as fl

TILE = {"family": "sm90", "tile": (64, 192, 64), "swap": False}


def has_halo(layer, config, layouts=({}, {})):
    return "TmaBlockLoader" in layer.call("wgrad", "emulator", layouts, fl.explain, config=config).source


@pytest.mark.parametrize(
    "fields",
    [
        {"cluster": (1, 1), "split_k": 1, "stream_k": False},
        {"cluster": (2, 2), "split_k": 2, "schedule": "pingpong"},
        {"tile": (128, 192, 64), "cluster": (1, 2), "stream_k": True},
        {"tile": (192, 96, 64), "cluster": (1, 2), "swap": True},
    ],
    ids=str,
)
def test_configs(kernel_device, fields):
    layer, config = Layer((3, 16, 24, 64), (136, 3, 3, 64), BF16, padding=1), fl.Config(**TILE | fields)
    layer.check("wgrad", kernel_device, config=config)
    assert has_halo(layer, config)


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry(kernel_device, seed):
    rng = np.random.default_rng(seed)
    images, down, across, taps, dilation = rng.integers(1, 4, 5).tolist()
    padding, channels = rng.integers(0, 3, (2, 2)).tolist(), int(rng.choice([48, 56, 64]))
    size = 8 * down + (taps - 1) * dilation - sum(padding[0]), 8 * across + 2 - sum(padding[1])
    shapes = (images, *size, channels), (int(rng.integers(2, 100)), taps, 3, channels)
    layer = Layer(*shapes, seed=seed, padding=padding, dilation=(dilation, 1))
    layouts = [({"pad": "aligned"}, {}, {}), (NCHW_MEMORY,) * 3][seed % 2]
    layer.check("wgrad", kernel_device, layouts, config=fl.Config(**TILE))
    assert has_halo(layer, fl.Config(**TILE), layouts[:2])


@pytest.mark.parametrize(("size", "stride"), [((12, 16), 1), ((16, 16), 2)])
def test_other_images_use_im2col(kernel_device, size, stride):
    layer = Layer((2, *size, 64), (64, 3, 3, 64), stride=stride, padding=1)
    layer.check("wgrad", kernel_device, config=fl.Config(**TILE))
    assert not has_halo(layer, fl.Config(**TILE))


def test_a_nan_in_x_reaches_only_the_taps_that_read_it(kernel_device):
    layer = Layer((2, 8, 8, 64), (64, 3, 3, 64), padding=1)
    layer.operands["wgrad"][1][1, 0, 7, 5] = np.nan
    expected = np.zeros((64, 3, 3, 64), bool)
    expected[:, :2, 1:, 5] = True
    got = to_numpy(layer.call("wgrad", kernel_device, config=fl.Config(**TILE)))
    assert (np.isnan(got) == expected).all()
