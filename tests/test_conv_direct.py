"""The direct family, for depthwise layers and narrow groups, against PyTorch in f64."""

import numpy as np
import pytest
from conv_helpers import KINDS, NCHW_MEMORY, Layer, random_layouts, reference
from helpers import BF16, Strided, assert_close, place, random_array, to_numpy

import falchion as fl
from falchion import tuner
from falchion.devices import get_target
from falchion.lowering import lower
from falchion.tuner import records

DIRECT = fl.Config(family="direct")


def narrow(size, channels, taps, group=1, dtype=np.float16, **keywords):
    keywords = {"padding": taps // 2, "groups": channels // group} | keywords
    return Layer((*size, channels), (channels, taps, taps, group), dtype, **keywords)


def random_narrow_layer(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.float16, BF16, np.float32)[seed % 3]
    group = int(rng.choice([1, 1, 1, 2, 4, 8, 16]))
    precision = "tf32" if dtype == np.float32 and group > 1 else None
    taps, stride = (tuple(rng.integers(1, top, 2).tolist()) for top in (4 if group == 16 else 8, 3))
    dilation = tuple(1 if step > 1 else int(rng.integers(1, 3)) for step in stride)
    padding = tuple(map(tuple, rng.integers(0, 5, (2, 2)).tolist()))
    least = [max(1, (r - 1) * d + 1 - sum(p)) for r, d, p in zip(taps, dilation, padding, strict=True)]
    size = [int(extent + rng.integers(0, 36)) for extent in least]
    groups = int(rng.integers(2, 2 + 80 // group))
    shapes = (int(rng.integers(1, 4)), *size, groups * group), (groups * group, *taps, group)
    return Layer(
        *shapes, dtype, precision, seed, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


@pytest.mark.parametrize("seed", range(15))
def test_random_geometry_and_layouts(kernel_device, seed):
    layer = random_narrow_layer(seed)
    for kind in KINDS:
        layer.check(kind, kernel_device, random_layouts(layer.rng), config=DIRECT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("group", "taps", "dtype"), [(1, 7, BF16), (1, 5, np.float32), (4, 3, np.float16)])
def test_it_is_the_default_and_copies_nothing(kind, group, taps, dtype):
    layer = narrow((2, 12, 9), 48, taps, group, dtype, stride=2)
    plan = layer.call(kind, "emulator", function=fl.explain)
    assert (plan.config.family, plan.copies) == ("direct", ())
    assert None not in vars(plan.config).values()
    assert len(plan.program.launches) == 1 + (kind == "wgrad")
    assert layer.call(kind, "emulator", function=fl.explain, config=plan.config).source == plan.source


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("group", "dtype"), [(1, BF16), (1, np.float32), (4, np.float16), (2, np.float32), (8, BF16)]
)
def test_nan_and_infinity_reach_only_the_results_that_read_them(kernel_device, kind, stride, group, dtype):
    layer = narrow(
        (2, 10, 13), 24, 3, group, dtype, stride=stride, precision="tf32" if dtype == np.float32 else None
    )
    clean = to_numpy(layer.call(kind, kernel_device, config=DIRECT, out_dtype=np.float32))
    (x, w), (dy, _) = layer.operands["fprop"], layer.operands["dgrad"]
    image = dy if kind == "dgrad" else x
    image[0, -1, -1, 1] = image[1, 0, 3, 22] = np.nan
    image[1, 3, 2, 8] = np.inf
    expected = reference(x, w, dy, **layer.geometry)[kind]
    got = to_numpy(layer.call(kind, kernel_device, config=DIRECT, out_dtype=np.float32))
    np.testing.assert_array_equal(got, np.where(np.isfinite(expected), clean, expected))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("group", "stride", "memory"), [(1, 1, {}), (8, 2, {}), (1, 2, NCHW_MEMORY)])
def test_a_residual_in_place_and_a_second_output(kernel_device, kind, group, stride, memory):
    layer = narrow((2, 17, 19), 40, 3, group, stride=stride)
    exact = layer.exact[kind]
    bias, residual = (random_array(layer.rng, shape, np.float16) for shape in (exact.shape[-1:], exact.shape))
    first = Strided(kernel_device, exact.shape, np.float16, residual, **memory)
    second = Strided(kernel_device, exact.shape, np.float32)
    keywords = {
        "epilogue": lambda accum, bias, residual: (fl.relu(accum + bias + residual), 2 * accum),
        "args": {"bias": place(bias, kernel_device), "residual": first.array},
    }
    layer.call(kind, kernel_device, out=(first.array, second.array), config=DIRECT, **keywords)
    assert_close(first.read(), np.maximum(exact + bias + residual, 0), layer.error[kind] + 1e-5)
    assert_close(second.read(), 2 * exact, 2 * layer.error[kind])


# With how many kernels each takes in fprop.
EPILOGUES = {
    "per-image": (lambda xp, accum, z: (accum * z,), 1),
    "pairs": (lambda xp, accum, z: ((accum * z)[..., 0::2] - accum[..., 1::2],), 1),
    "channel-sums": (lambda xp, accum, z: (accum, xp.sum(accum * z, (0, 1, 2))), 2),
    "largest": (lambda xp, accum, z: (xp.max(accum + z),), 2),
    "pooled": (lambda xp, accum, z: (xp.sum(accum + z, (1, 2)),), 3),
}


@pytest.mark.parametrize(
    ("kind", "stride", "group"), [("fprop", 1, 4), ("fprop", 2, 1), ("dgrad", 2, 4), ("wgrad", 1, 4)]
)
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(kernel_device, name, kind, stride, group):
    # In f32, a warp can take as few as 8 channels.
    dtype, tile = (np.float16, None) if group > 1 else (np.float32, (4, 32, 4))
    layer, (function, kernels) = narrow((3, 9, 19), 40, 3, group, dtype, stride=stride), EPILOGUES[name]
    exact = layer.exact[kind]
    z = layer.rng.standard_normal((exact.shape[0], 1, 1, exact.shape[3])).astype(np.float32)
    expected = function(np, exact, z)
    keywords = {"epilogue": lambda accum, z: function(fl, accum, z), "args": {"z": z}}
    keywords["config"] = fl.Config(family="direct", tile=tile)
    keywords["out_dtype"] = (np.float32,) * len(expected)
    for got, wanted in zip(layer.call(kind, kernel_device, **keywords), expected, strict=True):
        terms = exact.size // np.size(wanted)
        assert_close(to_numpy(got), np.asarray(wanted), terms * 5 * layer.error[kind].max())
    if kind == "fprop":
        assert (
            len(layer.call(kind, kernel_device, function=fl.explain, **keywords).program.launches) == kernels
        )


@pytest.mark.parametrize("device", ["emulator:sm70", "emulator:sm75", "emulator:sm86"])
def test_older_gpus(device):
    layer = narrow((2, 15, 18), 21, 5, stride=(1, 2))
    for kind in KINDS:
        layer.check(kind, device, config=DIRECT)


@pytest.mark.parametrize("tile", [(8, 16, 2), (6, 64, 6)], ids=str)
def test_tiles_and_stages(kernel_device, tile):
    layer = narrow((5, 27, 35), 80, 3, 16, stride=(2, 1))
    for kind in KINDS:
        config = fl.Config(family="direct", tile=tile, stages=3, split_k=2 if kind == "wgrad" else None)
        layer.check(kind, kernel_device, config=config)


@pytest.mark.parametrize("group", [4, 16])
def test_tf32(kernel_device, group):
    layer = narrow((2, 9, 27), 48, 3, group, np.float32, stride=(2, 1), precision="tf32")
    for kind in KINDS:
        layer.check(kind, kernel_device, config=DIRECT)


def test_a_prologue(kernel_device):
    layer = narrow((2, 6, 7), 16, 3)
    got = layer.call("fprop", kernel_device, prologue_a=lambda x: -x, config=DIRECT)
    assert_close(to_numpy(got), -layer.exact["fprop"], layer.error["fprop"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_also_runs_an_empty_batch(kernel_device, kind):
    layer = narrow((2, 6, 7), 16, 3)
    config = layer.call(kind, kernel_device, function=fl.explain).config
    a, b = layer.operands[kind]
    layer.operands[kind] = a[:0], b[:0] if kind == "wgrad" else b
    layer.exact[kind] = 0 * layer.exact[kind] if kind == "wgrad" else layer.exact[kind][:0]
    np.testing.assert_array_equal(to_numpy(layer.call(kind, kernel_device, config=config)), layer.exact[kind])


def test_a_record_serves_its_own_layer_and_not_a_wider_one(tmp_path, monkeypatch):
    narrower, wider = (Layer((2, 6, 7, 32), (filters, 3, 3, 16), groups=2) for filters in (32, 64))
    lowered = lower(narrower.call("fprop", "emulator", function=fl.explain).problem, get_target("emulator"))
    config, default = (
        tuner.candidates(lowered, DIRECT)[-1],
        wider.call("fprop", "emulator", function=fl.explain),
    )
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    records.write(
        records.Record(records.key_of(lowered, fl.Config()), records.sizes_of(lowered), config, "first")
    )
    assert tuner.choose(lowered).config == config
    assert tuner.choose(lower(default.problem, lowered.target)).config == default.config


def test_tuning_keeps_a_batch_invariant_layer_in_one_family():
    problem = narrow((2, 6, 7), 16, 3, 4).call("fprop", "emulator", function=fl.explain).problem
    configs = tuner.candidates(lower(problem, get_target("emulator")), fl.Config(split_k=1, stream_k=False))
    assert {config.family for config in configs} == {"direct"}


def test_configs_of_a_gemm_still_run_one():
    layer = narrow((2, 6, 7), 16, 3)
    for fields in ({"family": "simt"}, {"tile": (64, 64, 32)}, {"split_k": 2}, {"stream_k": True}):
        plan = layer.call("fprop", "emulator", function=fl.explain, config=fl.Config(**fields))
        assert plan.config.family == "simt"


@pytest.mark.parametrize(
    ("group", "dtype", "fields", "message"),
    [
        (3, np.float16, {}, "only convolutions with narrow groups"),
        (1, np.float64, {}, "only convolutions with narrow groups"),
        (4, np.float32, {}, "takes groups only in"),
        (1, np.float16, {"swap": True}, "swap is True; expected False"),
        (1, np.float16, {"tile": (8, 48, 4)}, "16, 32 or 64 channels"),
        (1, np.float16, {"tile": (8, 32, 3)}, "must divide"),
        (1, np.float16, {"tile": (64, 64, 64)}, "registers"),
        (1, np.float16, {"tile": (14, 64, 7), "stages": 8}, "shared memory"),
        (1, np.float16, {"tile": (12, 32, 4)}, "1, 2 or 4 times"),
        (1, np.float16, {"tile": (4, 32, 4)}, "needs 16 channels"),
    ],
)
def test_refusals(group, dtype, fields, message):
    with pytest.raises(fl.ConfigError, match=message):
        narrow((1, 5, 5), 24, 3, group, dtype).call(
            "fprop", "emulator", config=fl.Config(family="direct", **fields)
        )
