"""`fl.gathered` operands, against products of matrices that NumPy has gathered."""

import numpy as np
import pytest
from gathered_helpers import check_along_k, check_along_m, check_row_sums, random_gather, run
from helpers import BF16, E4M3, Strided, assert_product, place, random_array, runnable

import falchion as fl

CONFIGS = {
    "sm90": fl.Config(family="sm90", tile=(128, 48, 64), cluster=(2, 1), schedule="cooperative", swap=False),
    "swapped": fl.Config(family="sm90", tile=(64, 16, 128), cluster=(1, 1), schedule="pingpong", swap=True),
    "sm80": fl.Config(family="sm80", tile=(32, 64, 64), swap=False),
    "sm75": fl.Config(family="sm75", tile=(32, 64, 32), swap=False),
    "simt": fl.Config(family="simt", tile=(32, 64, 32), swap=False),
}


@pytest.fixture
def rng():
    return np.random.default_rng(23)


def rounds(device):
    return 20 if device == "cuda" else 3


@pytest.mark.parametrize("check", [check_along_m, check_along_k], ids=["m", "k"])
@pytest.mark.parametrize("name", CONFIGS)
def test_random_groups_in_every_family(kernel_device, rng, name, check):
    for _ in range(rounds(kernel_device)):
        check(kernel_device, rng, runnable(CONFIGS[name], kernel_device))


@pytest.mark.parametrize("options", [{}, {"split_k": 3}, {"stream_k": True}], ids=str)
def test_both_operands_of_a_matmul(kernel_device, rng, options):
    for _ in range(rounds(kernel_device) // 2):
        m, n, k = rng.integers(130, 200), 8 * rng.integers(9, 17), 8 * rng.integers(30, 60)
        (a, left), (b, right) = (random_gather(rng, kernel_device, *x, BF16) for x in ((m, k), (k, n)))
        config = fl.Config(tile=(128, 128, 64), swap=False, **options)
        assert_product(run(fl.matmul, kernel_device, (m, n), a, b, config=config), left, right)


@pytest.mark.parametrize(
    ("dtype", "precision", "copies"),
    [(np.int8, None, "b"), (E4M3, None, "b"), (np.float32, "tf32", "b"), (np.float64, None, "")],
)
def test_types(device, rng, dtype, precision, copies):
    """Hopper reads only 16-bit operands with M or N contiguous, as gathering along K needs."""
    if device == "cuda":
        runnable(CONFIGS["sm90"], device)
    (a, left), (b, right) = (random_gather(rng, device, *x, dtype) for x in ((70, 48), (48, 40)))
    out_dtype = {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    keywords = {"precision": precision, "out_dtype": out_dtype, "config": fl.Config(swap=False)}
    assert_product(run(fl.matmul, device, (70, 40), a, b, copies=copies, **keywords), left, right, precision)


@pytest.mark.parametrize("layout", [{"order": "column"}, {"shift": 1}, {"flip": [0]}], ids=str)
def test_a_matrix_in_any_layout_is_copied(device, rng, layout):
    (a, values), b = random_gather(rng, device, 70, 48, **layout), random_array(rng, (48, 40), np.float16)
    assert_product(run(fl.matmul, device, (70, 40), a, place(b, device), copies="a"), values, b)


@pytest.mark.parametrize("count", [1, 30])
def test_a_batch_shares_a_gathered_matrix(device, rng, count):
    (a, values), b = random_gather(rng, device, count, 48), random_array(rng, (48, 40), np.float16)
    repeated = Strided(device, b.shape, b.dtype, b)
    batch = repeated.buffer.expose(np.broadcast_to(repeated.view, (3, 48, 40)))
    assert_product(run(fl.matmul, device, (3, count, 40), a, batch), np.stack([values] * 3), b)


def test_a_prologue_sees_the_gathered_rows(device, rng):
    (a, values), b = random_gather(rng, device, 70, 48), random_array(rng, (48, 40), np.float16)
    shift = rng.integers(-2, 3, (70, 1)).astype(np.float16)
    keywords = {"prologue_a": lambda a, shift: fl.maximum(a, shift), "args": {"shift": place(shift, device)}}
    got = run(
        fl.matmul, device, (70, 40), a, place(b, device), copies="aa", config=CONFIGS["simt"], **keywords
    )
    assert_product(got, np.maximum(values, shift), b)


@pytest.mark.parametrize(("width", "dtype"), [(72, BF16), (13, np.float32)])
def test_weighted_sums_of_a_few_rows_need_no_gemm(device, rng, width, dtype):
    check_row_sums(device, rng, width, dtype)


def test_nothing_to_gather(device):
    x, b, none = np.ones((5, 16), np.float16), np.ones((16, 8), np.float16), np.zeros(0, np.int32)
    assert fl.matmul(fl.gathered(x, none), b, device=device).shape == (0, 8)
    assert not fl.matmul(fl.gathered(x, none).T, b[:0], device=device).any()
    assert not fl.matmul(fl.gathered(x[:0], np.arange(3)), b, device=device).any()


def test_new_rows_and_new_sizes_are_read(rng):
    """The stored matrix has as many rows as the index at first, which must not tie the two together."""
    b = random_array(rng, (16, 8), np.float32)
    for stored, count in ((20, 20), (20, 31), (25, 25), (31, 20), (31, 20)):
        x, rows = random_array(rng, (stored, 16), np.float32), rng.integers(0, stored, count)
        assert_product(fl.matmul(fl.gathered(x, rows), b, device="cpu"), x[rows], b)


X, ROWS = np.ones((4, 8), np.float32), np.arange(4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.gathered(X, ROWS.astype(np.float32)), "rows of a have type float32; expected int32"),
        (lambda: fl.gathered(X, ROWS > 1), "rows of a have type bool"),
        (lambda: fl.gathered(X, ROWS[None]), r"rows of shape \(1, 4\)"),
        (lambda: fl.gathered(X[None], ROWS), r"x of shape \(1, 4, 8\)"),
        (lambda: fl.gathered(X, 3), "rows is of type int"),
        (lambda: fl.gathered(fl.gathered(X, ROWS), ROWS), "x is of type"),
        (lambda: fl.gathered(X, ROWS).T, r"a of shape \(8, 4\) by b of shape \(8, 4\)"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(fl.Error, match=message):
        fl.matmul(make(), X.T, device="cpu")
