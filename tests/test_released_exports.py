"""Packages that the release exported give the right results. fixtures/write.py has their plans."""

import json
import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from fixtures import RELEASE, contents

import falchion as fl

PACKAGES = RELEASE / "packages"
pytestmark = pytest.mark.usefixtures("on_the_cpu")
erf = np.vectorize(math.erf)
# The operations that NumPy has no ufunc for.
UNARY = {
    "rsqrt": lambda x: x**-0.5,
    "erf": erf,
    "one_plus_erf": lambda x: 1 + erf(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def load(name):
    return fl.emit.load((PACKAGES / name / "operation.json").read_text())


def integers(*shapes, dtype=np.float32):
    """Small enough that every GEMM here is exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def expected_row(name, *operands):
    if name in UNARY:
        return UNARY[name](operands[0])
    return np.where(*operands) if name == "where" else getattr(np, name)(*operands[: getattr(np, name).nin])


def test_the_packages_use_every_recipe_operation_of_the_release():
    def recipes(stored):
        owner = stored.get("visitor") or stored["activation"]
        return filter(None, [owner.get("recipe"), *stored["prologues"]])

    stored = [json.loads(path.read_text()) for path in PACKAGES.glob("*/operation.json")]
    used = {step[0] for x in stored for text in recipes(x) for step in json.loads(text)["steps"]}
    assert set(contents()["recipe operations"]) <= used


def test_a_package_is_imported():
    program = "import numpy, grouped; print(grouped.run(*[[numpy.ones((2, 2), 'f4')]] * 2)[0].sum())"
    assert float(subprocess.check_output([sys.executable, "-Bc", program], cwd=PACKAGES)) == 8


def test_every_float_operation():
    names = contents()["rows"]["floats"]
    x, y, z = np.random.default_rng(0).integers(-10, 11, (3, len(names), 96)).astype(np.float32) / 4
    got = load("floats")(np.eye(len(names), dtype=np.float32), x, y=y, z=z)
    for name, row, *operands in zip(names, got, *np.float64([x, y, z]), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(row, expected_row(name, *operands), 1e-6, err_msg=name)


def test_every_integer_operation():
    names = contents()["rows"]["integers"]
    rng, shape = np.random.default_rng(0), (len(names), 48)
    x, y = rng.integers(-128, 128, shape, np.int8), rng.integers(0, 20, shape, np.int32)
    got = load("integers")(np.eye(len(names), dtype=np.int8), x, y=y, z=y)
    for name, row, *operands in zip(names, got, x.astype(np.int32), y, strict=True):
        np.testing.assert_array_equal(row, expected_row(name, *operands), err_msg=name)


@pytest.mark.parametrize("beta", [0.0, 33.25])
def test_shapes_types_and_reductions(beta):
    a, b, c, u, v = integers((6, 5), (5, 8), (6, 8), 6, 8)
    got = load("shapes")(a, b, c if beta else c * np.nan, beta=beta, u=u, v=v)
    z = a @ b + np.outer(u, v) + beta * c
    expected = [z.reshape(2, 3, 8).transpose(1, 0, 2), z[:, 0::2] - z[:, 1::2] * z[:, 0::2]]
    expected += [z.view(np.int32) >> 16, np.where(z > 0, z.astype(ml_dtypes.bfloat16).astype("f4"), np.nan)]
    expected += [z.sum(-1, keepdims=True), z.max(0), z.min(-1, keepdims=True)]
    for result, right in zip(got, expected, strict=True):
        np.testing.assert_array_equal(result, right, strict=True)


def test_a_cuda_expression_that_reads_a_bound_scalar(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    a, b = integers((6, 5), (5, 8))
    np.testing.assert_array_equal(load("expression")(a, b), np.where(a @ b > 0, a @ b * 3, (a @ b) ** 2))


def test_prologues_with_bound_scalars_arrays_and_state():
    a, w = integers((5, 16), (16, 3))
    scales, mask = np.repeat([[0.5, 2, 1], [4, 1, 0.25]], 8, axis=0), np.arange(48).reshape(16, 3) % 5
    run, operands = load("bound"), (np.asfortranarray(a, np.float16), w.astype(np.int8))
    np.testing.assert_array_equal(run(*operands, zero=1), (a + 2) @ ((w * mask - 1) * scales))
    np.testing.assert_array_equal(run(*operands, zero=0, enabled=False), a @ (w * mask * scales))


def test_options_and_a_named_activation():
    a, b, c = map(np.asfortranarray, integers((6, 16), (16, 8), (6, 8), dtype=np.float16))
    z = 2 * a @ b - c
    np.testing.assert_array_equal(load("options")(a, b, c, 2, -1), np.where(z > 0, z, z / 4), strict=True)


def test_a_grouped_gemm_with_a_recorded_activation():
    a0, a1, b0, b1 = integers((6, 16), (3, 5), (16, 8), (5, 7))
    for got, z in zip(load("grouped")([a0, a1], [b0, b1]), [a0 @ b0, a1 @ b1], strict=True):
        np.testing.assert_array_equal(got, np.minimum(z, 5))


def test_convolutions():
    torch = pytest.importorskip("torch")
    x, w, dy = map(torch.from_numpy, integers((2, 4, 7, 9), (6, 4, 3, 2), (2, 6, 4, 10)))
    got = [
        load("fprop")(x, w, stride=(2, 1)),
        load("dgrad")(x.shape, dy, w, stride=(2, 1)),
        load("wgrad")(w.shape, dy, x, stride=(2, 1)),
    ]
    y = torch.nn.functional.conv2d(x.requires_grad_(), w.requires_grad_(), stride=(2, 1), padding=1)
    expected = [z.relu() for z in (y, *torch.autograd.grad(y, (x, w), dy))]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
