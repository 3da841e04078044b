"""What a kernel does at a GEMM's edges and from chunk to chunk. Small integers keep every sum exact."""

import numpy as np
import pytest
from helpers import Strided, assert_close, place

import falchion as fl
from falchion.codegen import sequence
from falchion.devices import get_target

F16, F32 = np.float16, np.float32
ROWS, COLUMNS = {"pad": "aligned"}, {"pad": "aligned", "order": "column"}


@pytest.fixture
def hopper(kernel_device):
    if get_target(kernel_device).capability != 90:
        pytest.skip("needs sm90")
    return kernel_device


def integers(rng, *shape, dtype=F16):
    return rng.integers(-3, 4, shape).astype(dtype)


def forced(tile, **fields):
    plain = {"family": "sm90", "cluster": (1, 1), "schedule": "cooperative", "swap": False}
    return fl.Config(tile=tile, **plain | {"split_k": 1, "stream_k": False} | fields)


def constant(plan, name):
    """A member of the generated struct `Config`."""
    return plan.source.split(f" {name} = ")[1].split(";")[0].split(",")[0]


@pytest.mark.parametrize(
    ("config", "layouts"),
    [
        (forced((64, 64, 64), cluster=(2, 2)), (ROWS, COLUMNS)),
        (forced((128, 128, 32), cluster=(2, 2), split_k=2), (COLUMNS, ROWS)),
        (forced((64, 96, 128), cluster=(1, 4), schedule="pingpong", swap=True), (ROWS, COLUMNS)),
        (forced((64, 96, 64), cluster=(4, 1)), (COLUMNS, ROWS)),
    ],
    ids=["k-major", "mn-major", "swapped", "four along m"],
)
def test_rows_that_tma_leaves_out_reach_no_result(hopper, rng, config, layouts):
    def epilogue(accum):
        return accum, fl.sum(accum, axis=-1), fl.max(accum, axis=-2)

    # The edge lies in a tile's first share of a multicast, between two, in the last, and after a whole tile.
    for m, n in [(5, 7), (32, 48), (61, 125), (128, 192), (133, 200), (225, 65)]:
        a, b = integers(rng, 2, m, 136), integers(rng, 2, 136, n)
        exact = a.astype(float) @ b.astype(float)
        expected = exact, exact.sum(-1), exact.max(-2)
        outs = [Strided(hopper, x.shape, F32, shift=1) for x in expected]
        operands = [place(x, hopper, **layout) for x, layout in zip((a, b), layouts, strict=True)]
        fl.matmul(
            *operands, epilogue=epilogue, out=tuple(x.array for x in outs), config=config, device=hopper
        )
        for out, values in zip(outs, expected, strict=True):
            np.testing.assert_array_equal(out.read(), values)


@pytest.mark.parametrize(
    ("config", "buffers"),
    [
        (forced((128, 256, 64), stages=2), "4"),
        (forced((128, 256, 64), stages=3), "2"),
        (forced((128, 96, 64), stages=2, schedule="pingpong"), "4"),
        (forced((128, 96, 64), stages=2, schedule="pingpong", stream_k=True), "6"),
    ],
    ids=["every chunk", "a ring", "two strips", "cp.async"],
)
def test_staged_inputs_have_several_buffers(hopper, rng, config, buffers):
    def epilogue(accum, c, gate):
        return accum * gate + c

    a, b = integers(rng, 3, 300, 72), integers(rng, 3, 72, 488)
    c, gate = integers(rng, 3, 300, 488), integers(rng, 300, 488, dtype=np.int8)
    out = Strided(hopper, c.shape, F16, c, **ROWS)
    args = {"c": out.array, "gate": place(gate, hopper, **ROWS)}
    keywords = {"epilogue": epilogue, "args": args, "out": out.array, "config": config, "device": hopper}
    operands = place(a, hopper), place(b, hopper)
    assert constant(fl.explain(fl.matmul, *operands, **keywords), "load_buffers") == buffers
    fl.matmul(*operands, **keywords)
    np.testing.assert_array_equal(out.read(), a.astype(float) @ b.astype(float) * gate + c)


def test_teams_share_the_tiles_of_a_long_epilogue(hopper, rng):
    def epilogue(accum, z):
        return accum * fl.exp(z) + fl.tanh(z), fl.sum(accum * z, axis=0)

    m = 300 if hopper == "emulator" else 9000  # Several tiles for each team.
    a, b, z = (integers(rng, *shape) for shape in [(m, 136), (136, 1160), (m, 1160)])
    out, sums = Strided(hopper, z.shape, F16, **ROWS), Strided(hopper, (1160,), F32)
    config = forced((128, 128, 64), schedule="pingpong", cluster=(1, 2))
    keywords = {"epilogue": epilogue, "args": {"z": place(z, hopper)}, "config": config, "device": hopper}
    operands, keywords["out"] = (place(a, hopper), place(b, hopper)), (out.array, sums.array)
    assert constant(fl.explain(fl.matmul, *operands, **keywords), "consumers") == "4"
    fl.matmul(*operands, **keywords)
    exact, z = a.astype(F32) @ b.astype(F32), z.astype(float)
    assert_close(out.read(), exact * np.exp(z) + np.tanh(z), 2.0**-8)
    np.testing.assert_array_equal(sums.read(), (exact * z).sum(0))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(128, 128, 64), (128, 192, 64), (64, 256, 64)], ids=str)
@pytest.mark.parametrize("stages", [None, 4])
def test_a_refill_never_overtakes_the_read_of_its_buffer(tile, stages, rng):
    """Only a busy SM delays a read from shared memory for that long."""
    if get_target("cuda").capability != 90:
        pytest.skip("needs sm90")
    a, b, c = integers(rng, 8192, 256), integers(rng, 256, 3072), integers(rng, 8192, 3072)
    keywords = {"config": forced(tile, stages=stages, schedule="pingpong"), "device": "cuda"}
    got = fl.matmul(a, b, epilogue=lambda accum, c: accum + c, args={"c": c}, **keywords)
    np.testing.assert_array_equal(got, a.astype(F32) @ b.astype(F32) + c)


@pytest.mark.parametrize(
    "config",
    [forced((128, 128, 64), stages=3, schedule="pingpong"), forced((128, 64, 32), family="sm80")],
    ids=["sm90", "sm80"],
)
def test_a_rolled_epilogue_takes_each_chunks_own_sums_and_inputs(hopper, rng, config):
    def epilogue(accum, c, bias):
        return accum + c * fl.tanh(bias) + fl.exp(c), fl.sum(accum, axis=0)

    a, b, c, bias = (integers(rng, *shape) for shape in [(200, 40), (40, 248), (200, 248), (248,)])
    out, sums = Strided(hopper, c.shape, F32), Strided(hopper, bias.shape, F32)
    args = {"c": place(c, hopper), "bias": place(bias, hopper)}
    keywords = {"epilogue": epilogue, "args": args, "out": (out.array, sums.array), "config": config}
    operands = place(a, hopper), place(b, hopper)
    assert constant(fl.explain(fl.matmul, *operands, device=hopper, **keywords), "rolls_epilogue") == "true"
    fl.matmul(*operands, device=hopper, **keywords)
    a, b, c, bias = (x.astype(float) for x in (a, b, c, bias))
    assert_close(out.read(), a @ b + c * np.tanh(bias) + np.exp(c), 2.0**-8)
    np.testing.assert_array_equal(sums.read(), (a @ b).sum(0))


def test_a_large_pass_has_wide_chunks(kernel_device, rng, monkeypatch):
    monkeypatch.setattr(sequence, "LARGE_PASS", 1)
    a, b, scale = integers(rng, 37, 200), integers(rng, 200, 24), integers(rng, 200)
    out = Strided(kernel_device, (37, 24), F32)
    args = {"scale": place(scale, kernel_device)}
    keywords = {"prologue_a": lambda a, scale: a * scale + fl.index(0), "args": args, "out": out.array}
    operands = place(a, kernel_device), place(b, kernel_device)
    first = fl.explain(fl.matmul, *operands, device=kernel_device, **keywords).program.launches[0]
    assert (first.name.split("_")[1], constant(first, "chunk_columns")) == ("epilogue", "64")
    fl.matmul(*operands, device=kernel_device, **keywords)
    np.testing.assert_array_equal(out.read(), (a * scale + np.arange(37)[:, None]) @ b.astype(float))


@pytest.mark.parametrize(
    ("block", "tile"), [(16, (64, 16, 128)), (64, (256, 16, 128)), (192, (256, 16, 128))]
)
def test_a_transform_fetches_its_scales_in_windows(hopper, rng, block, tile):
    """K spans several windows and ends within one, and the second part of it starts at an odd step."""
    a, w = integers(rng, 11, 1680), integers(rng, 1680, 304, dtype=np.int8)
    scales, out = integers(rng, -(-1680 // block), 304), Strided(hopper, (11, 304), F32)
    keywords = {
        "prologue_b": lambda w, scales: w * scales,
        "args": {"scales": fl.blocked(place(scales, hopper), block, 0)},
        "config": forced(tile, swap=True, split_k=2),
        "out": out.array,
    }
    operands = place(a, hopper), place(w, hopper)
    plan = fl.explain(fl.matmul, *operands, device=hopper, **keywords)
    assert "struct Transform" in plan.source and int(constant(plan, "consumers")) == tile[0] // 64
    fl.matmul(*operands, device=hopper, **keywords)
    np.testing.assert_array_equal(out.read(), a.astype(float) @ (w * scales.repeat(block, 0)[:1680]))


@pytest.mark.parametrize("channels", [20, 56])
@pytest.mark.parametrize(("swap", "gaps"), [(False, "column_gaps"), (True, "row_gaps")])
def test_wgrad_skips_the_gaps_between_taps(hopper, rng, channels, swap, gaps):
    x, dy, dw = (
        integers(rng, 2, 7, 6, channels),
        integers(rng, 2, 5, 5, 24),
        integers(rng, 24, 3, 2, channels),
    )
    out = Strided(hopper, dw.shape, F16, dw)
    keywords = {"epilogue": lambda accum, dw: accum - dw, "args": {"dw": out.array}, "out": out.array}
    keywords |= {"config": forced((128, 128, 64), swap=swap), "device": hopper}
    operands = place(dy, hopper), place(x, hopper), dw.shape
    assert constant(fl.explain(fl.conv2d_wgrad, *operands, **keywords), gaps) == "true"
    fl.conv2d_wgrad(*operands, **keywords)
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 2), (1, 2))
    np.testing.assert_array_equal(out.read(), np.einsum("npqk,npqcrs->krsc", dy.astype(float), patches) - dw)
