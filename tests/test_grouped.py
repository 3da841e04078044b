"""`grouped_matmul` and `GroupedGemm`, against a loop of reference GEMMs."""

import ml_dtypes
import numpy as np
import pytest
from grouped_helpers import check_list, check_split_k, check_split_m, ranges
from helpers import Strided, assert_product, gpu_torch, place, random_array, runnable, to_numpy

import falchion as fl
from falchion.devices import get_device

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SM90 = fl.Config(family="sm90", tile=(64, 64, 64), cluster=(1, 1), schedule="cooperative", swap=False)
CONFIGS = {
    "sm90": SM90,
    "cluster": fl.Config(family="sm90", tile=(64, 64, 64), cluster=(2, 2), schedule="pingpong", band=2),
    "trimmed": fl.Config(family="sm90", tile=(128, 48, 64), cluster=(1, 2), schedule="pingpong", swap=False),
    "sm80": fl.Config(family="sm80", tile=(32, 64, 64), swap=False),
    "simt": fl.Config(family="simt", tile=(32, 64, 32), swap=False),
}
TYPES = [
    (np.int8, np.int32, None),
    (E4M3, np.float32, None),
    (np.float32, np.float32, None),
    (np.float32, np.float32, "tf32"),
    (np.float64, np.float64, None),
]


@pytest.fixture
def rng():
    return np.random.default_rng(8)


FORMS = pytest.mark.parametrize("check", [check_split_m, check_split_k, check_list], ids=["m", "k", "list"])


@FORMS
@pytest.mark.parametrize("name", CONFIGS)
def test_random_groups_in_every_family(kernel_device, rng, name, check):
    for _ in range(2 if check is check_list else 6):
        check(kernel_device, rng, config=runnable(CONFIGS[name], kernel_device))


@pytest.mark.parametrize(
    "config",
    [
        fl.Config(family="sm90", tile=(64, 16, 64), cluster=(2, 2), schedule="pingpong", swap=True, band=2),
        fl.Config(family="sm80", tile=(64, 16, 64), swap=True),
    ],
    ids=lambda config: config.family,
)
def test_random_groups_with_swapped_operands(kernel_device, rng, config):
    runnable(config, kernel_device)
    for _ in range(4):
        check_split_m(kernel_device, rng, config=config)


@pytest.mark.parametrize("order", ["row", "column"])
def test_swapped_groups_keep_to_their_own_rows_of_every_array(kernel_device, rng, order):
    """In column order the tokens are contiguous, and a group may start inside a vector."""
    ends, shape = np.array([3, 3, 26, 37], np.int32), (48, 72)
    a, b = random_array(rng, (48, 32), np.float16), random_array(rng, (4, 32, 72), np.float16)
    bias, c = random_array(rng, (4, 1, 72), np.float16), random_array(rng, shape, np.float16)
    outs = Strided(kernel_device, shape, np.float32, order=order), Strided(kernel_device, (48,), np.float32)
    fl.grouped_matmul(
        place(a, kernel_device, order=order),
        place(b, kernel_device),
        offsets=place(ends, kernel_device),
        out=tuple(out.array for out in outs),
        epilogue=lambda accum, bias, c: (accum + bias + c, fl.max(accum, axis=-1)),
        args={"bias": place(bias, kernel_device), "c": place(c, kernel_device, order=order)},
        config=fl.Config(swap=True),
        device=kernel_device,
    )
    expected = np.zeros(shape), np.zeros(48)
    for g, rows in enumerate(ranges(ends)):
        accum = a[rows].astype(np.float64) @ b[g]
        expected[0][rows], expected[1][rows] = accum + bias[g] + c[rows], accum.max(axis=-1)
    for out, exact in zip(outs, expected, strict=True):
        np.testing.assert_allclose(out.read(), exact, atol=1e-4)


@pytest.mark.parametrize("name", ["sm90", "sm80", "simt"])
def test_a_group_may_start_inside_a_vector_of_a_column_major_a(kernel_device, rng, name):
    a, b = random_array(rng, (64, 32), np.float16), random_array(rng, (2, 32, 64), np.float16)
    ends, out = np.array([3, 64], np.int32), Strided(kernel_device, (64, 64), np.float16)
    operands = place(a, kernel_device, order="column"), place(b, kernel_device)
    keywords = {"config": runnable(CONFIGS[name], kernel_device), "device": kernel_device}
    fl.grouped_matmul(*operands, offsets=place(ends, kernel_device), out=out.array, **keywords)
    for g, rows in enumerate(ranges(ends)):
        assert_product(out.read()[rows], a[rows], b[g])


@FORMS
def test_random_groups_on_the_cpu(rng, check):
    for _ in range(20):
        check("cpu", rng)


@pytest.mark.parametrize("name", ["sm90", "sm80"])
@pytest.mark.parametrize("orders", [("row", "column"), ("column", "row"), ("column", "column")], ids="-".join)
def test_nan_neighbours_in_the_other_layouts(kernel_device, rng, name, orders):
    for _ in range(4):
        check_split_k(kernel_device, rng, orders=orders, config=runnable(CONFIGS[name], kernel_device))


@FORMS
@pytest.mark.parametrize(("dtype", "out_dtype", "precision"), TYPES)
def test_types(kernel_device, rng, check, dtype, out_dtype, precision):
    check(kernel_device, rng, dtype, out_dtype, precision=precision)


@pytest.mark.parametrize("swap", [None, True])
def test_a_list_with_narrow_weights(kernel_device, rng, swap):
    a, b = random_array(rng, (16, 256), np.float16), random_array(rng, (200, 256), np.int8).T
    keywords = {"config": fl.Config(swap=swap), "out_dtype": "f32", "device": kernel_device}
    assert_product(fl.grouped_matmul([a, a], [b, b], **keywords)[1], a, b)


def test_nothing_to_sum(device):
    a, b = place(np.ones((224, 0), BF16), device), place(np.ones((4, 0, 256), BF16), device)
    out = Strided(device, (224, 256), BF16)
    fl.grouped_matmul(a, b, offsets=[3, 3, 101, 200], out=out.array, device=device)
    assert not out.read().any()
    dw = fl.grouped_matmul(a, place(np.ones((0, 256), BF16), device), offsets=[0, 0], device=device)
    assert dw.shape == (2, 224, 256) and not to_numpy(dw).any()
    ones = [np.ones(shape, np.float16) for shape in ((300, 0), (8, 8), (0, 300), (8, 8))]
    empty, small = fl.grouped_matmul(ones[:2], ones[2:], device=device)
    assert empty.shape == (300, 300) and not empty.any() and (small == 8).all()
    assert fl.grouped_matmul([], [], device=device) == []


def scaled_swiglu(accum, bias, weight):
    d = accum + bias
    y = fl.silu(d[..., 0::2]) * d[..., 1::2] * weight
    return y, fl.sum(y * y, axis=-1)


def test_arguments_by_group_and_by_row(device, rng):
    ends = np.array([7, 7, 90, 141], np.int64)
    shapes = (150, 32), (4, 32, 96), (4, 1, 96), (150, 1)
    a, b, bias, weight = (random_array(rng, shape, np.float16) for shape in shapes)
    y, sums = fl.grouped_matmul(
        place(a, device),
        place(b, device),
        offsets=place(ends, device, step=2),
        epilogue=scaled_swiglu,
        args={"bias": place(bias, device), "weight": place(weight, device)},
        device=device,
    )
    expected = np.zeros((150, 48))
    for g, rows in enumerate(ranges(ends)):
        d = a[rows].astype(np.float64) @ b[g] + bias[g]
        expected[rows] = d[:, 0::2] / (1 + np.exp(-d[:, 0::2])) * d[:, 1::2] * weight[rows]
    np.testing.assert_allclose(to_numpy(y), expected, rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(to_numpy(sums), (expected**2).sum(-1), rtol=2e-3)


@pytest.mark.parametrize("axis", ["m", "k"])
def test_prologues_with_arguments_by_group(device, rng, axis):
    ends, (x, dy) = [7, 7, 45, 70], rng.integers(-4, 5, (2, 80, 32)).astype(np.float16)
    w = rng.integers(-4, 5, (4, 32, 24)).astype(np.float16)
    shift, scales = rng.integers(-2, 3, (4, 1, 1)).astype("f4"), rng.integers(1, 4, (4, 1, 2)).astype("f4")
    plain, scaled = (lambda v, shift: v + shift), (lambda v, scales: v * scales)
    operands, (first, second) = ((x, w), (scaled, plain)) if axis == "m" else ((x.T, dy), (plain, scaled))
    args = {"shift": shift, "scales": fl.blocked(scales, 16, -1)}
    got = fl.grouped_matmul(
        *operands,
        offsets=ends,
        prologue_a=first,
        prologue_b=second,
        args=args,
        out_dtype="f32",
        device=device,
    )
    for g, own in enumerate(ranges(ends)):
        if axis == "m":
            np.testing.assert_array_equal(got[own], x[own] * scales[g].repeat(16) @ (w[g] + shift[g]))
        else:
            np.testing.assert_array_equal(got[g], (x[own].T + shift[g]) @ (dy[own] * scales[g].repeat(16)))


def test_weight_gradients_accumulate_in_place(device, rng):
    ends, (x, dy) = [5, 5, 78], random_array(rng, (2, 80, 40), np.float16)
    before = random_array(rng, (3, 40, 40), np.float32)
    dw = place(before, device)
    keywords = {"out": dw, "epilogue": lambda accum, dw: accum + dw, "args": {"dw": dw}, "device": device}
    fl.grouped_matmul(place(x.T, device, order="column"), place(dy, device), offsets=ends, **keywords)
    expected = before + [x[own].T.astype(np.float64) @ dy[own] for own in ranges(ends)]
    np.testing.assert_allclose(to_numpy(dw), expected, atol=1e-3)


def test_a_list_with_arguments_of_its_own(device, rng):
    sizes, scales = [(20, 40, 16), (70, 8, 96), (1, 24, 8)], [0.5, 2.0, -3.0]
    a, b, bias = (
        [random_array(rng, shape, np.float16) for shape in shapes]
        for shapes in zip(*[((m, k), (k, n), (n,)) for m, n, k in sizes], strict=True)
    )

    def epilogue(accum, scale, bias, shift):
        d = scale * accum + bias + shift
        return d, fl.max(d, axis=0)

    args = {"scale": scales, "bias": bias, "shift": 1.5}
    ds, tops = fl.grouped_matmul(a, b, epilogue=epilogue, args=args, out_dtype=("f32", None), device=device)
    for i, scale in enumerate(scales):
        expected = scale * (a[i].astype(np.float64) @ b[i]) + bias[i] + 1.5
        np.testing.assert_allclose(ds[i], expected, atol=1e-3)
        np.testing.assert_allclose(tops[i], expected.max(0), atol=1e-3)


@pytest.mark.parametrize("keyword", ["epilogue", "prologue_a"])
def test_a_list_follows_each_gemms_own_constants(device, keyword, rng):
    """Every call has the same two graphs. Only which GEMM has which changes."""
    a = [rng.integers(-4, 5, (m, 16)).astype(np.float16) for m in (2, 3, 5)]
    b, scale = rng.integers(-4, 5, (16, 24)).astype(np.float16), {2: 2.0, 3: 3.0, 5: 2.0}
    keywords = {keyword: lambda x: x * scale[x.shape[0]], "device": device}
    for change in ({}, {5: 3.0}, {2: 3.0, 3: 2.0}):
        scale.update(change)
        for x, got in zip(a, fl.grouped_matmul(a, [b] * 3, **keywords), strict=True):
            np.testing.assert_array_equal(got, scale[len(x)] * x.astype(np.float64) @ b)


def test_a_long_list_of_tensors_is_read_as_a_short_one_is(device, rng):
    torch = gpu_torch() if device == "cuda" else pytest.importorskip("torch")
    a = [random_array(rng, (9 + i, 16), np.float32) for i in range(6)]
    b = [random_array(rng, (16, 24), np.float32) for _ in a]
    x, w = ([torch.from_numpy(m).to("cuda" if device == "cuda" else "cpu") for m in side] for side in (a, b))
    for change in (None, torch.nn.Parameter, lambda m: m.T.contiguous().T, lambda m: torch._neg_view(-m)):
        w[3] = change(w[3]) if change else w[3]
        for got, left, right in zip(fl.grouped_matmul(x, w, device=device), a, b, strict=True):
            assert_product(to_numpy(got), left, right)
    with pytest.raises(fl.ArgumentTypeError, match=r"a\[5\]"):
        fl.grouped_matmul([*x[:5], x[5].to_sparse()], w, device=device)


def test_the_source_of_a_list_is_not_an_empty_products_reduction():
    a, b = ([np.ones(shape, np.float16) for shape in x] for x in ([(0, 64), (8, 8)], [(64, 8), (8, 8)]))
    plan = fl.explain(fl.grouped_matmul, a, b, epilogue=lambda x: fl.sum(x, axis=0), device="emulator")
    assert "falchion_sm90" in plan.source


def test_the_maps_of_a_table_are_aligned_to_their_size():
    a = [np.ones((64, 64), np.float16)] * 33
    (launch,) = fl.explain(fl.grouped_matmul, a, a, config=SM90, device="emulator").program.launches
    contents, place = launch.table
    assert {(place.offset + at) % 128 for at, _ in contents.maps} == {0}


@pytest.mark.parametrize("count", [1, 4, 5, 32, 33, 1000])  # Their tables lie in different places.
def test_many_products_are_one_launch(kernel_device, rng, count):
    sizes = rng.integers(1, 4, (count, 3)) * [3, 8, 8]
    a = [random_array(rng, (m, k), np.float16) for m, _, k in sizes]
    b = [random_array(rng, (k, n), np.float16) for _, n, k in sizes]
    config, before = runnable(CONFIGS["sm90"], kernel_device), fl.stats()["launches"]
    results = fl.grouped_matmul(a, b, config=config, device=kernel_device)
    assert fl.stats()["launches"] == before + 1
    for got, left, right in zip(results, a, b, strict=True):
        assert_product(got, left, right)


@pytest.mark.parametrize(
    "config", [{"family": "sm90", "swap": True}, {"family": "sm80", "swap": False}], ids=str
)
def test_a_tile_is_found_among_many_groups(kernel_device, rng, config):
    """A warp searches 32 groups at a time. One run of empty ones is longer."""
    if kernel_device == "cuda" and fl.devices.get_target("cuda").capability != 90:
        pytest.skip("it names Hopper's family")
    ends = np.cumsum(rng.integers(0, 3, 170) * (np.arange(170) // 40 != 1), dtype=np.int32)
    a, b = random_array(rng, (ends.max() + 3, 16), np.float16), random_array(rng, (170, 16, 24), np.float16)
    out = Strided(kernel_device, (len(a), 24), np.float16, pad=8)
    keywords = {"offsets": place(ends, kernel_device), "out": out.array, "config": fl.Config(**config)}
    fl.grouped_matmul(a, b, **keywords, device=kernel_device)
    got = out.read()
    for g, rows in enumerate(ranges(ends)):
        assert_product(got[rows], a[rows], b[g])
    assert not got[ends.max() :].any()


@pytest.mark.parametrize("name", ["sm90", "sm80"])
@pytest.mark.parametrize("b_shape", [(40, 96, 64), (96, 64)], ids=["m", "k"])
def test_the_device_clamps_bad_offsets(rng, name, b_shape):
    """The emulator checks every access. It is called directly, since `grouped_matmul` would refuse."""
    a, b = random_array(rng, (96, 96), np.float16), random_array(rng, b_shape, np.float16)
    bad = np.array([-5, 50, 20, *rng.integers(-9, 90, 36), 2**31 - 1], np.int32)
    clamped = np.maximum.accumulate(bad.clip(0, 96))
    keywords = {"offsets": clamped, "config": CONFIGS[name], "device": "emulator"}
    expected, plan = fl.grouped_matmul(a, b, **keywords), fl.explain(fl.grouped_matmul, a, b, **keywords)
    prepared = get_device("emulator").prepare(plan.problem, plan.program)
    got, workspace = np.full_like(expected, np.nan), np.empty(prepared.workspace_bytes + 256, np.uint8)
    aligned = workspace[-workspace.ctypes.data % 256 :]
    prepared([x.ctypes.data for x in (a, b, bad, got, aligned)], [], 0)
    np.testing.assert_array_equal(got, expected)


X, W, Y = np.ones((8, 8), np.float16), np.ones((2, 8, 8), np.float16), np.ones((8, 8), np.float16)
REFUSALS = {
    r"offsets\[1\] is 3; expected 5 to 8": (X, W, {"offsets": [5, 3]}),
    r"offsets\[1\] is 9": (X, X, {"offsets": [5, 9]}),
    r"offsets\[0\] is -1": (X, W, {"offsets": np.array([-1, 3], ">i4")}),
    "int32 or int64": (X, W, {"offsets": [1.0, 2.0]}),
    r"\(3, K, N\)": (X, W, {"offsets": [1, 2, 3]}),
    "with 1 to 2147479552 groups": (X, X, {"offsets": []}),
    "or offsets": (X, W, {}),
    "reduces over rows": (X, W, {"offsets": [1, 2], "epilogue": lambda x: fl.sum(x, axis=0)}),
    "first axis of 2": (X, W, {"offsets": [1, 2], "epilogue": lambda x, y: x + y, "args": {"y": X[:, None]}}),
    "take no offsets": (X, W, {"offsets": [1, 2], "config": fl.Config(split_k=2)}),
    "expected at most 10000": ([X] * 10_001, [X] * 10_001, {}),
    "b has 1 entries; expected 2": ([X, X], [X], {}),
    r"args\['y'\] has 1 entries": ([X, X], [X, X], {"epilogue": lambda x, y: x + y, "args": {"y": [X]}}),
    r"args\['y'\]\[1\], of type str": (
        [X, X],
        [X, X],
        {"epilogue": lambda x, y: x + y, "args": {"y": [X, ""]}},
    ),
    r"a\[1\] and b\[1\]: cannot": ([X, X], [X, X[:4]], {}),
    r"a\[1\] has type float32": ([X, X.astype("f4")], [X, X], {}),
    r"out\[1\] overlaps out\[0\]": ([X, X], [X, X], {"out": [Y, Y]}),
    r"out\[0\] overlaps b\[1\]": ([X, X], [X, Y], {"out": [Y, W[0]]}),
    r"out\[0\] overlaps b\[0\]": ([X, X], [Y, X], {"out": [Y, W[0]], "prologue_b": lambda b: 2 * b}),
    r"out\[0\] overlaps args\['y'\]": (
        [X, X],
        [X, X],
        {"out": [Y, W[0]], "prologue_b": lambda b, y: b * y, "args": {"y": Y}},
    ),
    r"out\[1\] overlaps args\['y'\]": (
        [X, X],
        [X, X],
        {"out": [W[0], Y], "epilogue": lambda x, y: x + y, "args": {"y": Y}},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_launch_nothing(message):
    (a, b, keywords), before = REFUSALS[message], fl.stats()["launches"]
    with pytest.raises(fl.Error, match=message):
        fl.grouped_matmul(a, b, device="emulator", **keywords)
    assert fl.stats()["launches"] == before


def test_the_plan(device, rng, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    sizes = [(24, 40, 16), (72, 8, 96)]
    A, B, C = (
        [random_array(rng, shape, np.float16) for shape in shapes]
        for shapes in zip(*[((m, k), (k, n), (m, n)) for m, n, k in sizes], strict=True)
    )
    plan = fl.op.GroupedGemm(element=np.float16, layout=fl.LayoutType.RowMajor)
    for a, b, d in zip(A, B, plan.run(A, B).D, strict=True):
        assert_product(d, a, b)
    plan.activation = "relu"
    assert "FL_LISTED_KERNEL" in plan.construct().rt_module.emit()
    D = [c.copy() for c in C]
    plan.run(A, B, D, D, 0.5, 2.0)
    for a, b, c, d in zip(A, B, C, D, strict=True):
        expected = np.maximum(0.5 * (a.astype(np.float64) @ b) + 2.0 * c, 0)
        np.testing.assert_allclose(d, expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(fl.ArgumentError, match="C has 1 entries"):
        plan.run(A, B, C[:1], D)
    with pytest.raises(fl.ArgumentTypeError, match="as declared"):
        plan.run([a.astype(np.float32) for a in A], B)


def test_the_plan_binds_a_value_for_each_product(device, rng, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    A, B, masks = (
        [random_array(rng, shape, np.int8) for shape in shapes]
        for shapes in ([(9, 32), (20, 48)], [(32, 16), (48, 32)], [(32, 16), (48, 32)])
    )
    plan = fl.GroupedGemm(element=np.int8, element_C=np.int32, element_D=np.int32)
    plan.prologue_B = lambda b, mask, shift: (b ^ mask) >> shift
    plan.bind(mask=masks, shift=(1, np.int32(2)))
    for d, a, b, mask, shift in zip(plan.run(A, B).D, A, B, masks, (1, 2), strict=True):
        assert_product(d, a, (b ^ mask) >> shift)
    for refused, message in [
        (lambda: plan.run(A[:1], B[:1]), "mask has 2 entries; expected 1"),
        (lambda: plan.run(A, B, D=[np.empty((9, 16), np.int32)] * 2), r"D\[1\] has shape"),
        (lambda: plan.bind(mask=[masks[0], fl.State(like="B")]), r"mask\[1\], of type State"),
        (lambda: fl.emit.pytorch(plan.construct(), "x", 90, jit=True), "mask is bound to a list"),
    ]:
        with pytest.raises(fl.Error, match=message):
            refused()


def test_a_list_in_visitor_args_takes_a_bound_arrays_place(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")
    plan, x = fl.GroupedGemm(element=np.float32), np.ones((8, 8), np.float32)
    plan.epilogue_visitor = fl.epilogue.trace(
        lambda accum, bias: accum + bias, {"accum": x, "bias": x, "D": x}
    )
    plan.bind(bias=100 * x)
    np.testing.assert_array_equal(plan.run([x, x], [x, x]).D, [108 * x, 108 * x])
    result = plan.run([x, x], [x, x], visitor_args={"bias": [x, 2 * x]})
    np.testing.assert_array_equal(result.D, [9 * x, 10 * x])


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_and_its_own_list(rng):
    torch = gpu_torch()
    a, b = random_array(rng, (200, 64), np.float16), random_array(rng, (3, 64, 72), np.float16)
    x, w = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    ends, graph = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d, listed = fl.grouped_matmul(x, w, offsets=ends), fl.grouped_matmul([x, x[:50]], [w[0], w[1]])
    fl.grouped_matmul([x, x[50:100]], [w[2], w[2]])  # The same signature, with other addresses.
    for new in ([5, 5, 131], [77, 199, 200]):
        ends.copy_(torch.tensor(new))
        graph.replay()
        for g, rows in enumerate(ranges(new)):
            assert_product(to_numpy(d)[rows], a[rows], b[g])
        assert_product(to_numpy(listed[1]), a[:50], b[1])
