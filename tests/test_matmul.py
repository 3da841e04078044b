"""Plain GEMMs of every shape, layout and type, held against an f64 reference."""

import itertools

import numpy as np
import pytest
from helpers import (
    BF16,
    E4M3,
    E5M2,
    Buffer,
    Strided,
    assert_close,
    assert_product,
    check_product,
    gpu_torch,
    is_integer,
    place,
    random_array,
    sum_error,
    to_numpy,
)
from matmul_helpers import F16, F32, F64, I8, I32, PAIRINGS, U8, random_layout

import falchion as fl
from falchion import tuner
from falchion.devices import get_target
from falchion.lowering import lower

ALIGNED = ({"pad": "aligned"},) * 3
# One config, so that tests of shapes share their kernels.
SMALL = fl.Config(tile=(64, 64, 64), cluster=(1, 1), split_k=1, stream_k=False, swap=False)


def operands(a_shape, b_shape, a_type=F16, b_type=None, seed=0):
    rng = np.random.default_rng(seed)
    return random_array(rng, a_shape, a_type), random_array(rng, b_shape, b_type or a_type)


def test_the_reference_notices_one_wrong_element():
    a, b = operands((9, 40), (40, 7))
    got = (a.astype(F64) @ b.astype(F64)).astype(F16)
    assert_product(got, a, b)
    got[8, 6] *= 1 + 2**-8
    with pytest.raises(AssertionError, match="1 of 63"):
        assert_product(got, a, b)


def test_a_weight_that_needs_transposing(device):
    a, w = operands((8, 32), (48, 32))
    with pytest.raises(fl.ArgumentError, match=r"\(8, 32\).*\(48, 32\).*b\.T"):
        fl.matmul(a, w, device=device)
    assert_product(fl.matmul(a, w.T, device=device), a, w.T)


@pytest.mark.parametrize("step", [1, 2])
def test_int8_views_equal_their_copies(device, step):
    a, b = operands((3, 16), (16, 5), I8)
    check_product(device, a, b, I32, ({"step": step}, {"order": "column"}, {}))


def test_strides_of_unit_axes_are_ignored(device):
    a, b = operands((12, 256, 1), (12, 1, 8))
    buffer = Buffer(a.nbytes, device)
    view = buffer.view(F16, a.shape, (512, 2, -12346))
    view[...] = a
    assert_product(to_numpy(fl.matmul(buffer.expose(view), place(b, device), device=device)), a, b)


@pytest.mark.parametrize("orders", list(itertools.product(["row", "column"], repeat=2)), ids="-".join)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(I8, I32), (E4M3, BF16)])
def test_8_bit_types_in_every_layout(device, dtype, out_dtype, orders):
    a, b = operands((48, 64), (64, 80), dtype)
    check_product(device, a, b, out_dtype, [{"order": order} for order in (*orders, "row")])


@pytest.mark.parametrize(("m", "n", "k"), [(1, 105, 107), (32, 2, 768), (77, 1, 40), (1, 1, 1)])
def test_small_and_odd_sizes(device, m, n, k):
    check_product(device, *operands((m, k), (k, n)), F16)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((24,), (24,)),
        ((24,), (24, 40)),
        ((9, 24), (24,)),
        ((24,), (3, 24, 40)),
        ((2, 3, 9, 24), (24,)),
        ((3, 9, 24), (24, 40)),
        ((9, 24), (3, 24, 40)),
        ((2, 1, 9, 24), (3, 24, 40)),
        ((2, 1, 2, 1, 2, 9, 24), (1, 2, 1, 2, 1, 24, 40)),
    ],
    ids=str,
)
def test_numpy_shape_rules(device, a_shape, b_shape):
    a, b = operands(a_shape, b_shape)
    assert_product(to_numpy(fl.matmul(place(a, device), place(b, device), device=device, config=SMALL)), a, b)


def test_a_batch_of_dot_products_keeps_its_axes(device):
    a, b = operands((4, 1, 128), (4, 128, 1), I8)
    assert_product(fl.matmul(a, b, device=device), a, b)


def test_broadcast_operands(device):
    row, column = operands((1, 24), (24, 1))
    a, b = np.broadcast_to(row, (9, 24)), np.broadcast_to(column, (24, 40))
    assert_product(fl.matmul(a, b, device=device, config=SMALL), a, b)


@pytest.mark.parametrize(("batch", "m", "n", "k"), [(2, 0, 8, 8), (2, 8, 0, 8), (2, 5, 8, 0), (0, 5, 8, 8)])
def test_empty_axes_still_run_the_epilogue(device, batch, m, n, k):
    a, b = operands((batch, m, k), (k, n))
    check_product(device, a, b, F16, config=SMALL)
    bias = np.arange(n, dtype=F32)
    got = fl.matmul(a, b, epilogue=lambda x, bias: x + bias, args={"bias": bias}, device=device, config=SMALL)
    np.testing.assert_array_equal(got, np.broadcast_to(bias, (batch, m, n)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_batches_than_a_grid_side(device):
    a, b = operands((65536, 16, 8), (65536, 8, 16), F32)
    assert_product(fl.matmul(a, b, device=device), a, b)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    torch = gpu_torch()
    a, b = operands((65537, 16), (16, 32768))
    out = torch.full((65537, 32768), torch.nan, dtype=torch.float16, device="cuda")
    fl.matmul(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda(), out=out)
    rows = [0, 32768, 65535, 65536]
    assert_product(to_numpy(out[rows]), a[rows], b)
    assert not any(part.isnan().any() for part in out.split(8192))


def test_f32_keeps_every_bit(device):
    a = np.full((40, 24), 1 + 2.0**-12, F32)
    np.testing.assert_array_equal(fl.matmul(a, np.eye(24, dtype=F32), device=device), a)


@pytest.mark.gpu
def test_fp8_sums_are_promoted():
    torch = gpu_torch()
    a, w = (torch.rand(64, 16384, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("torch has no fp8 GEMM on this GPU")
    one, exact = torch.ones((), device="cuda"), a.double() @ w.double().T
    theirs = torch._scaled_mm(a, w.T, one, one, out_dtype=torch.float32, use_fast_accum=False)
    ours = fl.matmul(a, w.T, out_dtype=torch.float32)
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_bf16_sums_in_f32_and_types_have_many_names(device):
    torch = pytest.importorskip("torch")
    a, b = np.ones((8, 1000), BF16), np.ones((1000, 8), BF16)  # A bf16 sum would stop at 256.
    for name in [None, "bf16", "bfloat16", BF16, np.dtype(BF16), torch.bfloat16]:
        got = fl.matmul(a, b, out_dtype=name, device=device)
        assert got.dtype == BF16 and (got == 1000).all()


def type_name(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(("a_type", "b_type", "default", "precision"), PAIRINGS, ids=type_name)
def test_every_pairing_of_types(device, a_type, b_type, default, precision):
    a, b = operands((48, 160), (160, 80), a_type, b_type)
    arrays = place(a, device), place(b, device, order="column")
    config = fl.Config(split_k=1, stream_k=False, swap=False)
    got = to_numpy(fl.matmul(*arrays, precision=precision, device=device, config=config))
    assert got.dtype == default
    assert_product(got, a, b, precision)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [*((F16, t) for t in (BF16, F32, F64, E4M3, E5M2, I8, U8, I32)), (I8, I8), (I8, F32), (I8, np.int64)],
    ids=type_name,
)
def test_output_types_round_and_saturate(device, dtype, out_dtype):
    a, b = operands((33, 48), (48, 24), dtype)
    check_product(device, a if is_integer(dtype) else a * 32, b, out_dtype, ALIGNED)


def test_ties_round_to_even(device):
    a, b = np.arange(-8, 8, dtype=F16)[:, None] + F16(0.5), np.ones((1, 16), F16)
    np.testing.assert_array_equal(fl.matmul(a, b, out_dtype=I8, device=device), np.rint(a @ b))


def test_split_k_gives_the_same_bits_each_time(kernel_device):
    a, b = operands((24, 2048), (2048, 40))
    first, second = (check_product(kernel_device, a, b, F32, config=fl.Config(split_k=4)) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_out_may_be_c(device):
    a, b = operands((70, 64), (64, 136))
    c = random_array(np.random.default_rng(1), (70, 136), F16)
    out = Strided(device, c.shape, F16, c, pad=8)
    keywords = {"epilogue": lambda accum, c: accum - c, "args": {"c": out.array}, "out": out.array}
    fl.matmul(place(a, device), place(b, device), device=device, **keywords)
    exact = a.astype(F64) @ b.astype(F64) - c
    assert_close(out.read(), exact, sum_error(a, b) + 2.0**-24 * np.abs(exact))


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_types_and_configs(device, seed):
    rng = np.random.default_rng(seed)
    # The mixed pairings are many, and would crowd out the rest.
    a_type, b_type, default, precision = PAIRINGS[rng.integers(15 if seed % 4 else len(PAIRINGS))]
    m, n, k = (int(rng.choice([1, *rng.integers(2, limit, 7)])) for limit in (280, 280, 600))
    batch = rng.integers(2, 4, rng.choice([0, 0, 1, 2]))
    a_batch, b_batch = (np.where(rng.random(batch.size) < 0.3, 1, batch).tolist() for _ in range(2))
    a, b = operands((*a_batch, m, k), (*b_batch, k, n), a_type, b_type, seed)
    out_dtype = F32 if rng.random() < 0.3 else default
    layouts = [random_layout(rng, a.ndim) for _ in range(3)]
    config, target = None, get_target(device)
    if target:
        out = Strided(device, (a.astype(bool) @ b.astype(bool)).shape, out_dtype, **layouts[2]).array
        arrays = place(a, device, **layouts[0]), place(b, device, **layouts[1])
        problem = fl.explain(fl.matmul, *arrays, out=out, precision=precision, device=device).problem
        configs = tuner.candidates(lower(problem, target))
        config = configs[rng.integers(len(configs))]
    print(a.dtype, a.shape, b.dtype, b.shape, out_dtype, precision, layouts, config)
    check_product(device, a, b, out_dtype, layouts, precision=precision, config=config)
