"""TF32 weight gradients on Hopper, whose kernel transposes both operands' tiles in shared memory."""

import numpy as np
import pytest
from conv_helpers import NCHW_MEMORY, Layer, random_layer, random_layouts

import falchion as fl


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (64, 96, 32), "cluster": (1, 1), "split_k": 1, "stream_k": False},
        {"tile": (128, 256, 32), "cluster": (1, 2), "split_k": 2},
        {"tile": (192, 64, 32), "cluster": (2, 1), "stream_k": True, "swap": True},
        {"tile": (64, 32, 32), "schedule": "pingpong", "stages": 2, "split_k": 1},
    ],
    ids=str,
)
def test_configs(kernel_device, taps, fields):
    layer = Layer((3, 9, 11, 72), (136, taps, taps, 72), np.float32, "tf32", padding=taps // 2)
    config = fl.Config(family="sm90", **fields)
    layer.check("wgrad", kernel_device, config=config)
    assert not layer.call("wgrad", "emulator", function=fl.explain, config=config).copies


@pytest.mark.parametrize(("channels", "taps", "family"), [(64, 3, "sm90"), (3, 7, "sm90"), (8, 3, "sm80")])
def test_the_default_family(device, channels, taps, family):
    layer = Layer((2, 12, 10, channels), (40, taps, taps, channels), np.float32, "tf32", stride=2, padding=1)
    layer.check("wgrad", device, (NCHW_MEMORY,) * 3)
    assert layer.call("wgrad", "emulator", function=fl.explain).config.family == family


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_geometry_and_layouts(device, seed):
    layer = random_layer(seed, np.float32, "tf32", channels=(16, 20, 32, 50, 64))
    layer.check("wgrad", device, random_layouts(layer.rng))


def test_unaligned_taps_can_be_swapped_into_kcrs_filters(kernel_device):
    """As in the first release."""
    layer = Layer((2, 6, 7, 18), (24, 3, 2, 18), np.float32, "tf32")
    for config in None, fl.Config(swap=True):
        layer.check("wgrad", kernel_device, (NCHW_MEMORY,) * 3, config=config)


def test_a_tile_that_cannot_be_transposed_is_refused():
    layer = Layer((2, 6, 6, 32), (32, 3, 3, 32), np.float32, "tf32")
    with pytest.raises(fl.ConfigError, match="a TF32 weight gradient takes a K of 32"):
        layer.call("wgrad", "emulator", config=fl.Config(family="sm90", tile=(64, 48, 32), swap=False))
