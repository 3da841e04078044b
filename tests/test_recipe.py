"""A recipe traces exactly as the function that it was recorded from."""

import json
import math
import pickle

import numpy as np
import pytest

import falchion as fl
from falchion.core.dtypes import F16, F32, I32
from falchion.core.tensor import Tensor
from falchion.fusion import ScalarArgument, fingerprint, trace, unless_zero
from falchion.fusion.recipe import Recipe, record

ARGS = {"r": Tensor(2, F16, (6, 8), (8, 1)), "n": Tensor(3, I32, (8,), (1,)), "s": ScalarArgument(0, float)}
EXAMPLES = {"r": ((6, 8), np.float16), "n": ((8,), "int32"), "s": float}


def in_place(x, r, n, s):
    x += r
    x *= np.float32(0.1)
    return x


FUNCTIONS = {
    "arithmetic": lambda x, r, n, s: (2 - x) * r / (1 + s) - 3 / x + x**2 + 2**x - -abs(+x) % 3 + 7 // x,
    "comparisons": lambda x, r, n, s: (x < r, x <= 1, 1 < x, x >= s, x == r, x != 2, np.float32(2) > x),
    "bits": lambda x, r, n, s: ((x.bitcast("int32") & ~n | 1 << n) ^ n >> 2, fl.bitcast(x, np.uint32)),
    "activations": lambda x, r, n, s: (fl.gelu(x, "tanh"), fl.leaky_relu(x, s), fl.clip(x, -1, r), np.exp(x)),
    "rewrites": lambda x, r, n, s: (1 + fl.erf(x / 2)) * x**-0.5 * fl.sqrt(2),
    "odd numbers": lambda x, r, n, s: (fl.where(x > 0, -math.inf, -0.0), x + math.nan, n + True, 1),
    "astype": lambda x, r, n, s: [x.astype(np.int8), fl.sum(x, 0).astype("bf16")],
    "pairs": lambda x, r, n, s: (fl.silu(x[..., ::2]) * x[:, 1::2] + r[:, 0::2])[None],
    "reductions": lambda x, r, n, s: (fl.sum(x), fl.max(x, (0,), keepdims=True), fl.min(x + r, np.int64(-1))),
    "index": lambda x, r, n, s: (fl.where(fl.index(0) + 1 > fl.index(-1), x, 0), fl.index(1)),
    "views": lambda x, r, n, s: fl.permute(fl.reshape(x + r, [2, 3, -1]), (1, 0, 2)),
    "unless_zero": lambda x, r, n, s: x + s * unless_zero(s, r),
    "cuda": lambda x, r, n, s: fl.cuda("a * b", np.float32, a=x, b=2.0) + fl.cuda("1", "int32"),
    "attributes": lambda x, r, n, s: (x / x[:, ::2].shape[-1] * x.ndim).astype(r.dtype),
    "one in a tuple": lambda x, r, n, s: (x,),
    "in place": in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_text_traces_as_the_function_does(name):
    recipe = record(FUNCTIONS[name], EXAMPLES, ((6, 8), np.float32))
    json.loads(recipe.text, parse_constant=pytest.fail)
    again = Recipe.parse(json.dumps(json.loads(recipe.text), indent=1))
    assert len({recipe, again, pickle.loads(pickle.dumps(recipe))}) == 1
    traces = [trace(fn, F32, F16, (6, 8), (6, 8), ARGS) for fn in (FUNCTIONS[name], again)]
    assert traces[0] == traces[1]


def test_serves_as_epilogue_and_prologue():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape) for shape in ((5, 7), (7, 3), 3))
    d = fl.matmul(
        a,
        b,
        prologue_b=record(lambda w, accum: w * accum, ["accum"]),
        epilogue=record(lambda x, bias, shift=1: fl.relu(x + bias) + shift, ["bias"]),
        args={"accum": 2.0, "bias": bias},
        device="cpu",
    )
    np.testing.assert_allclose(d, np.maximum(a @ (2 * b) + bias, 0) + 1, rtol=1e-12)


def test_fingerprint_follows_the_steps():
    prints = [fingerprint(record(lambda x, k=k: x * k)) for k in (1, 1, 1.0, True, 0.0, -0.0)]
    assert prints[0] == prints[1] and len(set(prints)) == 5 and None not in prints


def test_a_shape_that_was_read_is_never_stale():
    def mean(x):
        return fl.sum(x / x.shape[-1], -1)

    with pytest.raises(fl.ArgumentError, match=r"reads \.shape"):
        record(mean)
    with pytest.raises(fl.ArgumentError, match=r"now \(2, 5\); expected \(2, 4\)"):
        fl.matmul(np.ones((2, 3)), np.ones((3, 5)), epilogue=record(mean, (), ((2, 4), "f64")), device="cpu")


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x + np.ones(3), "captured"),
        (lambda x: x if x > 0 else 0, "fl.where"),
        (lambda x: math.exp(x), "Python number"),
        (lambda x: np.tan(x), "NumPy's tan"),
        (lambda x: x.sum(), r"uses \.sum"),
        (lambda x: x[1:], "indexes"),
        (lambda x: None, "returned None"),
        (lambda x, bias: x, "needs"),
        (lambda x: fl.sum(x, x), "where a number belongs"),
        ("relu", "expected a function"),
    ],
)
def test_refuses_what_the_tracer_does(fn, message):
    with pytest.raises(fl.Error, match=message):
        record(fn)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"args": ["a b"]},
        {"args": ["a", "a"]},
        {"steps": [["eval", ["%0"], []]]},
        {"steps": [["add", ["%0"], []]]},
        {"steps": [["exp", ["%1"], []]]},
        {"steps": [["subscript", ["%0"], ["1:"]]]},
        {"steps": 3},
        {"results": "%-1"},
    ],
)
def test_parse_refuses(change):
    with pytest.raises(fl.ArgumentError, match="not a recipe"):
        Recipe.parse(json.dumps(json.loads(record(fl.exp).text) | change))
