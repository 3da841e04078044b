"""Every operation, on ordinary and special values, against PyTorch and NumPy."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import falchion as fl
from falchion.fusion.operations import OPERATIONS

# The operations are the same code in every kernel, so these tests take the one that compiles fastest.
SMALL = fl.Config(family="simt", tile=(16, 64, 8), swap=False, split_k=1)
SPECIAL = [0.0, 1e-42, 1e-30, 0.1, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 7, 20, 88, 100, 1e10, 1e30, 3e38, np.inf]
SPECIAL = np.array([*SPECIAL, *np.negative(SPECIAL), np.nan], np.float32)


def apply_all(functions, x, y, device):
    """Each function of two matrices, as the outputs of one kernel."""
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    a, b = np.zeros((x.shape[0], 1), dtype), np.zeros((1, x.shape[1]), dtype)

    def epilogue(accum, x, y):
        return [function(x, y) for function in functions]

    return fl.matmul(a, b, epilogue=epilogue, args={"x": x, "y": y}, config=SMALL, device=device)


def all_pairs(values):
    return [np.ascontiguousarray(grid) for grid in np.meshgrid(values, values)]


def float_pairs(dtype):
    """All pairs of special values, and below them random ones of every scale."""
    rng = np.random.default_rng(0)
    shape = (400, len(SPECIAL))
    scales = np.repeat([3, 1, 0.01, 30], 100)[:, None]
    return [np.vstack([g, rng.normal(size=shape) * scales]).astype(dtype) for g in all_pairs(SPECIAL)]


def gelu_reference(x):
    # PyTorch's formula, arranged so that it stays accurate for negative x.
    return x * (torch.erfc(-x * 0.5**0.5) / 2)


# Ours, PyTorch's, the relative error in units of the type's epsilon, and the absolute error as a multiple of
# epsilon * min(|x|, 1), which is what rounding leaves of a formula such as x * (1 + erf(x)).
FLOAT_GROUPS = {
    "arithmetic": {
        "add": (operator.add, torch.add, 0.5, 0),
        "subtract": (operator.sub, torch.sub, 0.5, 0),
        "multiply": (operator.mul, torch.mul, 0.5, 0),
        "divide": (operator.truediv, torch.div, 1, 0),
        "power": (operator.pow, torch.pow, 4, 0),
        "sin": (lambda x, y: fl.sin(x), lambda x, y: x.sin(), 2, 0),
        "cos": (lambda x, y: fl.cos(x), lambda x, y: x.cos(), 2, 0),
        "negative": (lambda x, y: -x, lambda x, y: -x, 0, 0),
        "absolute": (lambda x, y: fl.abs(x), lambda x, y: x.abs(), 0, 0),
        "rint": (lambda x, y: fl.round(x), lambda x, y: x.round(), 0, 0),
        "floor": (lambda x, y: fl.floor(x), lambda x, y: x.floor(), 0, 0),
        "ceil": (lambda x, y: fl.ceil(x), lambda x, y: x.ceil(), 0, 0),
        "trunc": (lambda x, y: fl.trunc(x), lambda x, y: x.trunc(), 0, 0),
    },
    "selections": {
        "maximum": (fl.maximum, torch.maximum, 0, 0),
        "minimum": (fl.minimum, torch.minimum, 0, 0),
        "where": (lambda x, y: fl.where(x, y, 3), lambda x, y: torch.where(x != 0, y, 3), 0, 0),
        "clamp_min": (fl.clip, torch.clamp, 0, 0),
        "clamp_max": (lambda x, y: fl.clip(x, -1, y), lambda x, y: x.clamp(min=-1).clamp(max=y), 0, 0),
        "relu": (lambda x, y: fl.relu(x), lambda x, y: F.relu(x), 0, 0),
    },
    "rewritten": {
        "normal": (lambda x, y: x * (0.5 + 0.5 * fl.erf(x)), lambda x, y: x * torch.erfc(-x) / 2, 1, 1.5),
    },
    "functions": {
        "exp": (lambda x, y: fl.exp(x), lambda x, y: x.exp(), 2.5, 0),
        "log": (lambda x, y: fl.log(x), lambda x, y: x.log(), 2, 0),
        "sqrt": (lambda x, y: fl.sqrt(x), lambda x, y: x.sqrt(), 2, 0),
        "rsqrt": (lambda x, y: fl.rsqrt(x), lambda x, y: x.rsqrt(), 2.5, 0),
        "erf": (lambda x, y: fl.erf(x), lambda x, y: x.erf(), 3, 0),
        "one_plus_erf": (lambda x, y: x * (1 + fl.erf(x)), lambda x, y: x * torch.erfc(-x), 1, 2.5),
        "tanh": (lambda x, y: fl.tanh(x), lambda x, y: x.tanh(), 3, 0),
        "sigmoid": (lambda x, y: fl.sigmoid(x), lambda x, y: x.sigmoid(), 3, 0.5),
        "silu": (lambda x, y: fl.silu(x), lambda x, y: F.silu(x), 3, 1),
        "gelu": (lambda x, y: fl.gelu(x), lambda x, y: gelu_reference(x), 1, 1.5),
        "gelu_tanh": (lambda x, y: fl.gelu(x, "tanh"), lambda x, y: F.gelu(x, approximate="tanh"), 3, 1),
        "hardswish": (lambda x, y: fl.hardswish(x), lambda x, y: F.hardswish(x), 3, 0),
        "leaky_relu": (lambda x, y: fl.leaky_relu(x, 0.2), lambda x, y: F.leaky_relu(x, 0.2), 1, 0),
        "cube": (lambda x, y: x**3, lambda x, y: x**3, 1.5, 0),
        "zeroth power": (lambda x, y: x**0, lambda x, y: x**0, 0, 0),
        "quarter": (lambda x, y: x / -4, lambda x, y: x / -4, 0, 0),
    },
}
# NumPy is the reference for these, which must agree exactly.
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
DIVISIONS = ["floor_divide", "remainder"]
INTEGER_OPERATIONS = [
    *("add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "less", *DIVISIONS),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"),
]


def ufuncs(names):
    return [lambda x, y, f=ufunc: f(*[x, y][: f.nin]) for ufunc in map(vars(np).get, names)]


def test_the_whole_table_is_covered():
    covered = {*itertools.chain(*FLOAT_GROUPS.values()), *COMPARISONS, *INTEGER_OPERATIONS}
    assert set(OPERATIONS) <= covered


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("group", FLOAT_GROUPS)
def test_float_operations(device, group, dtype):
    x, y = float_pairs(dtype)
    rows, limits, size = FLOAT_GROUPS[group], np.finfo(dtype), np.minimum(abs(x), 1)
    results = apply_all([row[0] for row in rows.values()], x, y, device)
    for (name, (_, reference, relative, absolute)), result in zip(rows.items(), results, strict=True):
        exact = reference(torch.from_numpy(x).double(), torch.from_numpy(y).double()).numpy()
        with np.errstate(all="ignore"):
            rounded = exact.astype(dtype)
            # In f64 the reference has errors of its own.
            bound = limits.eps * (1 if dtype is np.float32 else 2) * (relative * abs(exact) + absolute * size)
            close = abs(result - exact) <= bound + 2 * limits.smallest_subnormal
        same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
        wrong = ~(same | (close & np.isfinite(rounded)))
        assert result.dtype == dtype
        assert not wrong.any(), (name, x[wrong], y[wrong], result[wrong], exact[wrong])


def test_a_gaussian_loses_little_more_than_rounding_its_square_does(device):
    x = np.float32([*np.linspace(-10, 10, 996), np.inf, -3e38, 1e-30, np.nan]).reshape(20, 50)
    forms = {
        -0.5: lambda x, y: fl.exp(-0.5 * x * x),
        -0.75: lambda x, y: fl.exp(-(x**2) * 0.75),
        -0.25: lambda x, y: fl.exp(-((x / 2) * (x / 2))),
        0.125: lambda x, y: fl.exp(-x * -x / 8),  # This is no Gaussian.
    }
    for factor, got in zip(forms, apply_all(list(forms.values()), x, x, device), strict=True):
        with np.errstate(all="ignore"):
            power = factor * x.astype(np.float64) ** 2
            exact = np.exp(power)
            is_close = abs(got - exact) <= 2**-23 * (3 + 1.5 * abs(power)) * exact
        assert (is_close | (got == exact) | (np.isnan(x) & np.isnan(got))).all()


def test_division_and_square_root_are_correctly_rounded(device):
    """Quantisation rounds a quotient to an integer, so its last bit decides ties."""
    x, y = np.random.default_rng(1).normal(size=(2, 300, 200)).astype(np.float32)
    x[:20], x[20] = np.arange(4000).reshape(20, 200) * 1.5, -0.0
    y[:20] = 3
    quotient, root = apply_all([operator.truediv, lambda x, y: fl.sqrt(abs(x))], x, y, device)
    np.testing.assert_array_equal(quotient.view(np.int32), (x / y).view(np.int32))
    np.testing.assert_array_equal(root, np.sqrt(abs(x)))


def test_sine_and_cosine_of_every_size_of_angle(device):
    x = np.random.default_rng(3).integers(0, 0x7F800000, (200, 64), np.int32).view(np.float32)
    x[0] = np.arange(64) * (np.pi / 2)
    x[1, 0] = 16367173 * 2.0**72  # No f32 is nearer to a multiple of pi / 2.
    functions = [lambda x, y: fl.sin(-x), lambda x, y: fl.cos(x)]
    sine, cosine = apply_all(functions, x, x, device)
    np.testing.assert_allclose(sine, np.sin(-x.astype(np.float64)), rtol=2**-22, atol=0)
    np.testing.assert_allclose(cosine, np.cos(x.astype(np.float64)), rtol=2**-22, atol=0)


def test_take_clamps_its_index_in_an_epilogue_and_a_prologue(device):
    rng = np.random.default_rng(4)
    x, w = rng.integers(-3, 4, (9, 32)).astype(np.float16), rng.integers(-3, 19, (32, 24)).astype(np.int8)
    codes, table = rng.integers(-4, 5, 16).astype(np.float16), rng.normal(size=100).astype(np.float32)[::-2]
    got = fl.matmul(
        x,
        w,
        prologue_b=lambda w, codes: fl.take(codes, w),
        epilogue=lambda z, table: fl.take(table, z.astype("i64") << 40 >> 40).astype("f32"),
        args={"codes": codes, "table": table},
        device=device,
    )
    exact = x.astype(int) @ codes[w.clip(0, 15)].astype(int)
    assert exact.min() < 0 and exact.max() > 49
    np.testing.assert_array_equal(got, table[exact.clip(0, 49)])
    np.testing.assert_array_equal(fl.take(table, exact), got)


@pytest.mark.parametrize("groups", [1, 8])
def test_take_after_a_convolution(device, groups):
    rng = np.random.default_rng(5)
    x, w = (rng.integers(-2, 3, s).astype(np.float16) for s in [(2, 8, 5, 6), (8, 8 // groups, 3, 3)])
    fusion = {"epilogue": lambda z, t: fl.take(t, z.astype("i32")), "args": {"t": x[0, :, 0, 0]}}
    got = fl.conv2d(x, w, groups=groups, layout="NCHW", device=device, **fusion)
    exact = F.conv2d(*(torch.from_numpy(v).double() for v in (x, w)), groups=groups).long().numpy()
    np.testing.assert_array_equal(got, x[0, :, 0, 0][exact.clip(0, 7)])


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda z, t, m: fl.take(t, z), "has type float32; expected integers"),
        (lambda z, t, m: fl.take(t * 2, 1), "straight from args"),
        (lambda z, t, m: fl.take(m, 1), r"shape \(2, 2\); expected a vector"),
    ],
)
def test_take_refuses(epilogue, message):
    m = np.ones((2, 2), np.float32)
    with pytest.raises(fl.Error, match=message):
        fl.matmul(m, m, epilogue=epilogue, args={"t": m[0], "m": m}, device="cpu")


def test_float_comparisons_and_floor_division(device):
    x, y = float_pairs(np.float32)
    functions = ufuncs(COMPARISONS + DIVISIONS)
    for function, result in zip(functions, apply_all(functions, x, y, device), strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64), y.astype(np.float64)).astype(result.dtype)
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_integer_operations(device, dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.bits - 1, limits.bits]
    x, y = all_pairs(np.array([*edges, *range(-7, 8), 33, 100]).astype(dtype))
    functions = ufuncs(INTEGER_OPERATIONS)
    results = apply_all(functions, x, y, device)
    for name, function, result in zip(INTEGER_OPERATIONS, functions, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, function(x, y), err_msg=name, strict=True)


def test_bool_operations(device):
    x, y = all_pairs(np.array([False, True]))
    functions = ufuncs(["add", "multiply", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"])
    *results, difference = apply_all([*functions, operator.sub], x, y, device)
    for function, result in zip(functions, results, strict=True):
        np.testing.assert_array_equal(result, function(x, y), strict=True)
    np.testing.assert_array_equal(difference, x.astype(np.int32) - y, strict=True)


def test_constants_are_exact(device):
    x, y = all_pairs(np.array([0, 1], np.int32))
    floats = [0.1, -0.0, 1e-45, 3.4028235e38, -np.inf, 1e300, np.float16(0.1), ml_dtypes.bfloat16(-3)]
    integers = [-(2**31), 2**31, -(2**63), 2**63 - 1, np.uint8(200)]
    constants = [*floats, *integers, True]
    results = apply_all([lambda x, y, c=c: fl.where(x, c, c) for c in constants], x, y, device)
    dtypes = [np.float32] * len(floats) + [np.int32, np.int64, np.int64, np.int64, np.int32, np.bool_]
    for constant, dtype, result in zip(constants, dtypes, results, strict=True):
        with np.errstate(over="ignore"):
            assert result.tobytes() == np.full(x.shape, constant, dtype).tobytes(), constant


def saturated(x, dtype):
    limits = np.iinfo(dtype)

    def one(value):
        return 0 if value != value else round(min(max(value, limits.min), limits.max))

    return np.array([[one(value) for value in row] for row in x.tolist()], dtype)


def test_casts_round_to_even_and_saturate(device):
    x = float_pairs(np.float32)[0][38:200]
    x[1, :12] = [127.5, -128.5, 255.5, 447, 465, 57344, 61440, 65519, 65520, 2**31, 2**32, 2**63]
    y = saturated(x, np.int64)
    integers = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64]
    floats = [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn, torch.bool]
    functions = [lambda x, y, t=t: x.astype(t) for t in integers]
    functions += [lambda x, y, t=t: x.astype(t).astype(np.float32) for t in floats]
    functions += [lambda x, y, t=t: y.astype(t) for t in integers[:-1]]
    results = iter(apply_all(functions, x, y, device))
    for dtype in integers:
        np.testing.assert_array_equal(next(results), saturated(x, dtype), strict=True)
    for dtype in floats:
        source = torch.from_numpy(np.clip(x, -448, 448) if dtype is torch.float8_e4m3fn else x)
        np.testing.assert_array_equal(next(results), source.to(dtype).float().numpy(), err_msg=str(dtype))
    for dtype in integers[:-1]:
        np.testing.assert_array_equal(next(results), saturated(y, dtype), strict=True)


def test_bitcast(device):
    x = np.random.default_rng(2).normal(size=(8, 32)).astype(np.float32)
    y = np.arange(256, dtype=np.uint8).reshape(x.shape)
    functions = [
        lambda x, y: fl.bitcast(x, np.uint32),
        lambda x, y: fl.bitcast(fl.bitcast(x, np.int32) & -65536, np.float32),
        lambda x, y: x.astype(np.float16).bitcast(np.int16),
        lambda x, y: fl.bitcast(y, "e4m3") * 2,
    ]
    expected = [
        x.view(np.uint32),
        (x.view(np.int32) & -65536).view(np.float32),
        x.astype(np.float16).view(np.int16),
        y.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * 2,
    ]
    for result, reference in zip(apply_all(functions, x, y, device), expected, strict=True):
        np.testing.assert_array_equal(result, reference, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gelu", "hardswish", "leaky_relu", "relu", "sigmoid", "silu", "tanh"])
def test_activations_take_real_arrays(name, dtype):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(dtype).T
    torch.testing.assert_close(getattr(fl, name)(x), getattr(F, name)(x))
    result = getattr(fl, name)(x.half().numpy())
    torch.testing.assert_close(torch.from_numpy(result), getattr(F, name)(x.half()))


def test_shape_functions_take_real_arrays():
    x = torch.arange(24.0).reshape(2, 3, 4)
    assert torch.equal(fl.permute(fl.reshape(x, (6, -1)), (1, 0)), x.reshape(6, 4).T)
    assert torch.equal(fl.sum(x, axis=(0, 2), keepdims=True), x.sum((0, 2), keepdim=True))
    assert torch.equal(fl.max(x), x.max())
    assert torch.equal(fl.bitcast(x, torch.int32), x.view(torch.int32))
    np.testing.assert_array_equal(fl.min(x.numpy(), axis=1), x.numpy().min(1), strict=True)
    assert fl.sqrt(2) == 2**0.5
    assert fl.bitcast(np.array([1], ">f4"), "i32").tolist() == [0x3F800000]
    with pytest.raises(fl.ArgumentError, match=r"\(2,3,4\) \(5,\)"):
        fl.maximum(x, np.ones(5))
