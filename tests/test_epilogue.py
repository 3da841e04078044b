"""Epilogues from end to end: inputs, outputs, pairs, reductions and views, in every kind of kernel."""

import numpy as np
import pytest
import torch
from helpers import BF16, Strided, assert_close, place, random_array, sum_error, to_numpy

import falchion as fl
from falchion import fusion, tuner
from falchion.devices import get_device
from falchion.lowering import lower

ROUNDING = 2.0**-23


def operands(rng, m, n, k, batch=()):
    """f16 operands, their exact product, and a bound on the accumulator's error."""
    a, b = random_array(rng, (*batch, m, k), np.float16), random_array(rng, (k, n), np.float16)
    return a, b, a.astype(float) @ b.astype(float), sum_error(a, b)


def integer_operands(rng, m, n, k, batch=()):
    a, b = random_array(rng, (*batch, m, k), np.int8), random_array(rng, (n, k), np.int8).T
    return a, b, a.astype(np.int32) @ b.astype(np.int32)


def spread(device, a, b, **keywords):
    """A config for each kind of kernel. The GPU also tries each of sm90's tiles."""
    problem = fl.explain(fl.matmul, a, b, device=device, **keywords).problem
    target, kinds = get_device(device).target, {}
    for config in tuner.candidates(lower(problem, target), fl.Config(split_k=1)):
        kinds.setdefault((config.family, config.schedule, config.swap), config)
        if device == "cuda" and config.family == "sm90" and not config.swap:
            kinds.setdefault((config.schedule, config.tile), config)
    return list(dict.fromkeys(kinds.values()))


def test_c_is_not_read_while_beta_is_zero(device, rng):
    a, b, exact, error = operands(rng, 70, 136, 64)

    def epilogue(accum, beta, c):
        return accum + beta * fusion.unless_zero(beta, c)

    def run(beta, c):
        return fl.matmul(a, b, epilogue=epilogue, args={"beta": beta, "c": c}, device=device)

    c = random_array(rng, exact.shape, np.float16)
    assert_close(run(0.0, np.full_like(c, np.nan)), exact, error)
    compiles = fl.stats().compiles
    assert_close(run(0.5, c), exact + 0.5 * c.astype(float), error + ROUNDING * abs(c.astype(float)))
    assert fl.stats().compiles == compiles


def test_row_and_column_ramps_under_every_config(kernel_device, rng):
    a, b, exact, error = operands(rng, 70, 136, 64)
    rows, columns = np.arange(1, 71, dtype=np.float32)[:, None], np.arange(136, dtype=np.float32) * 3

    def epilogue(accum, rows, columns):
        d = accum * rows + columns
        return d, fl.max(d, axis=1), fl.sum(fl.index(0) * 1000 + fl.index(1), axis=0)

    expected = exact * rows + columns
    bound = error * rows + ROUNDING * abs(expected)
    keywords = {"epilogue": epilogue, "args": {"rows": rows, "columns": columns}}
    configs = spread(kernel_device, a, b, **keywords)
    assert len({config.family for config in configs}) > 1
    for config in configs:
        out = Strided(kernel_device, exact.shape, np.float32)
        _, greatest, count = fl.matmul(
            a, b, out=(out.array, None, None), config=config, device=kernel_device, **keywords
        )
        assert_close(out.read(), expected, bound)
        np.testing.assert_array_equal(greatest, out.read().max(1), err_msg=str(config))
        np.testing.assert_array_equal(count, 1000 * sum(range(70)) + 70 * np.arange(136), err_msg=str(config))


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("split_k", [1, 4])
def test_the_epilogue_follows_the_whole_sum(device, rng, split_k, order):
    # Whole numbers keep so long a sum exact; a bound on its rounding would hide a bias added twice.
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in [(24, 8192), (8192, 40)])
    bias = rng.integers(-300, 300, 40).astype(np.float16)
    out = Strided(device, (24, 40), np.float32, order=order)
    keywords = {"epilogue": lambda accum, bias: fl.relu(accum + bias), "args": {"bias": bias}}
    fl.matmul(a, b, out=out.array, config=fl.Config(split_k=split_k), device=device, **keywords)
    np.testing.assert_array_equal(out.read(), np.maximum(a.astype(float) @ b.astype(float) + bias, 0))


def test_scalars_and_device_scalars_are_run_time_values(device, rng):
    def epilogue(accum, big, flag, scale, on_device):
        return fl.where(flag, accum + big, -accum).astype(np.int64), accum * scale + on_device

    compiles = []
    for m, big, flag, scale in [(20, 2**40 + 1, True, 0.5), (23, -(2**62), True, -2.0), (21, 7, False, 4.0)]:
        a, b, exact = integer_operands(rng, m, 40, 32)
        on_device = place(np.array(scale * 3, np.float32), device)
        args = {"big": big, "flag": flag, "scale": scale, "on_device": on_device}
        whole, scaled = fl.matmul(a, b, epilogue=epilogue, args=args, device=device)
        np.testing.assert_array_equal(whole, exact.astype(np.int64) + big if flag else -exact)
        np.testing.assert_array_equal(scaled, (exact + 3) * scale)
        compiles.append(fl.stats().compiles)
    assert len(set(compiles)) == 1


def test_an_input_may_be_the_output(device, rng):
    a, b, exact = integer_operands(rng, 70, 136, 32)
    before = rng.integers(-999, 999, exact.shape).astype(np.int32)
    d = Strided(device, exact.shape, np.int32, before)
    keywords = {"epilogue": lambda accum, d: (accum + d, d), "args": {"d": d.array}}
    _, old = fl.matmul(a, b, out=(d.array, None), device=device, **keywords)
    np.testing.assert_array_equal(d.read(), exact + before)
    np.testing.assert_array_equal(to_numpy(old), before)


def test_pairs(device, rng):
    a, b, exact = integer_operands(rng, 70, 276, 32, batch=(2,))
    shapes = {"bias": (276,), "narrow": (70, 138), "wide": (70, 552), "row": (70, 1)}
    args = {name: rng.integers(-99, 99, shape).astype(np.int16) for name, shape in shapes.items()}

    def epilogue(accum, bias, narrow, wide, row, index=fl.index, total=fl.sum):
        z = accum + bias + row + wide[:, 1::2]
        gated = z[..., 0::2] * narrow - accum[..., 1::2] + bias[0::2] * row
        return gated, z, total(gated, axis=-1), total(gated, axis=-2), narrow, (z + index(-1))[..., 1::2]

    results = fl.matmul(a, b, epilogue=epilogue, args=args, device=device)
    expected = epilogue(exact, **args, index=lambda axis: np.arange(276), total=np.sum)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, np.broadcast_to(reference, result.shape).astype(np.int32))
    assert results[4].shape == (2, 70, 138)


def test_index_counts_pairs_beside_pairs(device, rng):
    a, b, exact = integer_operands(rng, 20, 140, 32, batch=(2, 3))

    def epilogue(accum):
        return accum[..., 0::2] + fl.index(-1), fl.index(3)[..., 1::2], fl.index(0) * 10 + fl.index(-3)

    pairs, odd, batch = fl.matmul(a, b, epilogue=epilogue, device=device)
    np.testing.assert_array_equal(pairs, exact[..., 0::2] + np.arange(70))
    where = np.indices(exact.shape)
    np.testing.assert_array_equal(odd, where[3][..., 1::2])
    np.testing.assert_array_equal(batch, where[0] * 10 + where[1])


AXES = [None, -1, -2, 0, (1, 2), (0, 3), (2, 3)]


def test_reductions_over_any_axes_mask_the_edges(device, rng):
    a, b, exact = integer_operands(rng, 70, 137, 32, batch=(2, 3))

    def epilogue(accum, library=fl):
        # Padding is zero, and so would win each max and min, and add to each sum.
        d = abs(accum) + 1
        return [library.sum(d, axis) for axis in AXES] + [library.max(-d, -1), library.min(d, (0, 2))]

    results = fl.matmul(a, b, epilogue=epilogue, device=device)
    for result, reference in zip(results, epilogue(exact, np), strict=True):
        np.testing.assert_array_equal(result, np.asarray(reference).astype(np.int32), strict=True)


def test_float_reductions_see_unrounded_values_and_nan_and_repeat_exactly(device, rng):
    a, b, exact, error = operands(rng, 150, 300, 64)
    r = np.zeros(exact.shape, BF16)
    r[149, 299] = np.nan

    def epilogue(accum, r):
        return accum, fl.sum(accum, -1), fl.max(accum + r, 0), fl.min(accum + r, 1).astype(np.float16)

    first, second = (fl.matmul(a, b, epilogue=epilogue, args={"r": r}, device=device) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    _, total, greatest, least = first
    assert (total.dtype, greatest.dtype, least.dtype) == (np.float32, np.float32, np.float16)
    assert_close(total, exact.sum(-1), (error + 16 * ROUNDING * abs(exact)).sum(-1))
    assert np.isnan(greatest[-1]) and np.isnan(least[-1])
    assert_close(greatest[:-1], exact.max(0)[:-1], error.max(0)[:-1])
    assert_close(least[:-1], exact.min(1)[:-1], error.max(1)[:-1])


@pytest.mark.parametrize(("m", "n", "k"), [(5, 8, 0), (0, 8, 16), (5, 0, 16)])
def test_empty_axes(device, rng, m, n, k):
    a, b, exact = integer_operands(rng, m, n, k)

    def epilogue(accum, library=fl):
        return accum + 2, library.sum(accum + 2, axis=0), library.sum(accum + 2)

    outputs = [Strided(device, np.shape(x), np.int32) for x in epilogue(exact, np)]
    fl.matmul(a, b, epilogue=epilogue, out=tuple(out.array for out in outputs), device=device)
    for out, reference in zip(outputs, epilogue(exact, np), strict=True):
        np.testing.assert_array_equal(out.read(), reference)


@pytest.mark.parametrize("shapes", [((32,), (3, 32, 10)), ((3, 10, 32), (32,))])
def test_a_vector_operand_drops_its_axis_from_accum(device, rng, shapes):
    a, b = (random_array(rng, shape, np.int8) for shape in shapes)
    bias = np.arange(30, dtype=np.int32).reshape(3, 10)

    def epilogue(accum, bias):
        assert accum.shape == (3, 10)
        return accum + bias, fl.index(0) * 100 + fl.index(1), fl.sum(accum, axis=1), fl.max(accum, axis=0)

    exact = a.astype(np.int32) @ b.astype(np.int32)
    expected = exact + bias, np.arange(3)[:, None] * 100 + np.arange(10), exact.sum(1), exact.max(0)
    results = fl.matmul(a, b, epilogue=epilogue, args={"bias": bias}, device=device)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference.astype(np.int32), strict=True)


def test_views_become_strides(device, rng):
    a, b, exact = integer_operands(rng, 20, 48, 32, batch=(6,))
    shapes = {"bias": (2, 1, 3, 48), "turned": (48, 20), "flat": (20,)}
    args = {name: rng.integers(-99, 99, shape).astype(np.int32) for name, shape in shapes.items()}

    def epilogue(accum, bias, turned, flat):
        d = fl.permute(fl.reshape(accum, (2, 3, 20, 48)), (0, 2, 1, 3)) + bias
        e = fl.permute(accum + fl.permute(turned, (1, 0)) + flat[:, None], (2, 0, 1))
        return d, e, fl.sum(e, axis=0), fl.permute(fl.max(d, axis=(0, 2)), (1, 0)), d[..., 1::2]

    results = fl.matmul(a, b, epilogue=epilogue, args=args, device=device)
    d = exact.reshape(2, 3, 20, 48).transpose(0, 2, 1, 3) + args["bias"]
    e = (exact + args["turned"].T + args["flat"][:, None]).transpose(2, 0, 1)
    for result, reference in zip(results, [d, e, e.sum(0), d.max((0, 2)).T, d[..., 1::2]], strict=True):
        np.testing.assert_array_equal(result, reference.astype(np.int32), strict=True)


def test_only_views_that_strides_cannot_follow_are_copied(device, rng):
    a, b, exact = integer_operands(rng, 20, 48, 32)
    scale = np.arange(1, 5, dtype=np.int32)[:, None]

    def heads(accum, scale):
        return fl.reshape(fl.permute(fl.reshape(accum, (20, 4, 12)) * scale, (1, 0, 2)), (80, 12))

    problem = fl.explain(fl.matmul, a, b, epilogue=heads, args={"scale": scale}, device=device).problem
    assert [copy.destination.shape for copy in problem.copies_before] == [(1, 4, 12)]
    assert len(problem.copies_after) == 1
    out = Strided(device, (80, 12), np.int32, order="column")
    fl.matmul(a, b, epilogue=heads, args={"scale": scale}, out=out.array, device=device)
    np.testing.assert_array_equal(
        out.read(), (exact.reshape(20, 4, 12) * scale).swapaxes(0, 1).reshape(80, 12)
    )

    turned = fl.explain(fl.matmul, a, b, epilogue=lambda x: fl.permute(x, (1, 0)), device=device).problem
    assert turned.epilogue.outputs[0].strides == (1, 20) and not turned.scratch_bytes


def test_the_backward_pass_of_gelu(device, rng):
    a, b, exact, error = operands(rng, 70, 136, 64)
    z = random_array(rng, exact.shape, BF16)

    def epilogue(accum, z):
        d = accum * (0.5 * (1 + fl.erf(z * 0.5**0.5)) + z * fl.exp(-0.5 * z**2) / np.sqrt(2 * np.pi))
        return d.astype(np.float32), fl.sum(d, axis=0)

    d, dbias = fl.matmul(a, b, epilogue=epilogue, args={"z": z}, device=device)
    expected = torch.ops.aten.gelu_backward(
        torch.from_numpy(exact), torch.from_numpy(z.astype(float))
    ).numpy()
    bound = 1.2 * error + 4 * ROUNDING * abs(exact)
    assert_close(d, expected, bound)
    assert_close(dbias, expected.sum(0), (bound + 8 * ROUNDING * abs(expected)).sum(0))


def test_a_sum_over_many_rows_takes_two_launches_and_adds_in_f64_if_it_is_stored_so(device, rng):
    a = rng.integers(900, 1000, (12_811, 1)).astype(np.float16)
    b = rng.choice([1, -1, 0.5], (1, 27)).astype(np.float16)
    operands, keywords = (place(a, device), place(b, device)), {"out_dtype": "f64", "device": device}

    def squares(accum):
        return fl.sum(accum * accum, 0)  # Sixteen of these add up exactly in f32, and all of them do not.

    assert (
        to_numpy(fl.matmul(*operands, epilogue=squares, **keywords)) == ((a.astype(float) @ b) ** 2).sum(0)
    ).all()
    if device != "cpu":
        launches = fl.explain(fl.matmul, *operands, epilogue=squares, **keywords).program.launches
        assert [launch.name for launch in launches[-2:]] == ["falchion_reduce"] * 2
