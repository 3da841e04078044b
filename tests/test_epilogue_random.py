"""Random epilogues, arrays and configs, against an evaluation that shares no code with the library."""

import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
from helpers import BF16, E4M3, E5M2, Strided, assert_close, is_integer, place

import falchion as fl
from falchion import tuner
from falchion.devices import get_device
from falchion.lowering import lower

EPSILON = 2.0**-24
OPERAND_TYPES = [np.float16, BF16, np.float32, np.int8, E4M3]
ARRAY_TYPES = [np.float16, BF16, np.float32, np.float32, E5M2, np.int8, np.uint8, np.int16, np.int32]
erf = np.vectorize(math.erf, otypes=[float])

# Ours, the reference, and the steepest slope.
SMOOTH = [
    (fl.tanh, np.tanh, 1),
    (fl.erf, erf, 1.13),
    (fl.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2, 0.25),
    (fl.silu, lambda x: x * (1 + np.tanh(x / 2)) / 2, 1.1),
    (fl.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2, 1.13),
    (lambda x: fl.exp(-abs(x)), lambda x: np.exp(-abs(x)), 1),
    (lambda x: fl.sqrt(abs(x) + 1), lambda x: np.sqrt(abs(x) + 1), 0.5),
    (lambda x: 3 / (abs(x) + 2), lambda x: 3 / (abs(x) + 2), 0.75),
]
INTEGER = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.xor,
    operator.and_,
    operator.floordiv,
    operator.mod,
]


class Known(NamedTuple):
    """A value of the epilogue: how to compute it, what it should be, and how far off it may be."""

    compute: object  # Takes the dictionary of accum and the arguments.
    exact: np.ndarray  # f64 or i32
    error: object = 0.0

    @property
    def is_exact(self):
        return not np.any(self.error)

    def as_float(self):
        if not is_integer(self.exact.dtype):
            return self
        return derive(lambda x: x * 1.0, [self], self.exact.astype(np.float32).astype(float))


def derive(function, operands, exact, error=0.0):
    return Known(lambda given: function(*(x.compute(given) for x in operands)), np.asarray(exact), error)


def rounded(function, operands, exact, error):
    """An operation that is exact in f32 stays so. That lets comparisons and casts follow it."""
    inexact = (exact.astype(np.float32) != exact) | (error > 0)
    return derive(function, operands, exact, error + inexact * (EPSILON * (abs(exact) + error) + 1e-44))


class Generator:
    def __init__(self, seed, device):
        self.rng, self.device, self.args = np.random.default_rng(seed), device, {}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def values(self, shape, dtype):
        """Quarters have exact sums in any order."""
        whole = self.rng.integers(0 if dtype is np.uint8 else -8, 9, shape)
        return np.asarray(whole if is_integer(dtype) else whole / 4).astype(dtype)

    def layout(self, rank):
        odd = [
            {"pad": 3},
            {"step": 2},
            {"shift": 1},
            {"flip": (0,)},
            {"order": self.rng.permutation(rank).tolist()},
        ]
        return self.pick([{}, *[{"pad": "aligned"}] * 3, *odd]) if rank else {}

    def argument(self, shape):
        name = f"x{len(self.args)}"
        if self.chance(0.2):
            self.args[name] = self.pick([0.75, -1.5, 3, True])
            return Known(lambda given: given[name] * 1.0, np.asarray(float(self.args[name])))
        shape = [1 if self.chance(0.35) else extent for extent in shape][self.pick([0, 0, 0, 1, -1, 9]) :]
        values = self.values(shape, self.pick(ARRAY_TYPES))
        self.args[name] = place(values, self.device, **self.layout(values.ndim))
        if is_integer(values.dtype):
            return Known(lambda given: given[name].astype(np.int32), values.astype(np.int32))
        return Known(lambda given: given[name], values.astype(float))

    def index(self, shape):
        axis = self.pick(range(-len(shape), len(shape)))
        return Known(lambda given: fl.index(axis), np.indices(shape, np.int32)[axis])

    def unary(self, x):
        if is_integer(x.exact.dtype):
            function = self.pick([abs, operator.neg, operator.invert, lambda v: v >> 1, lambda v: v << 3])
            return derive(function, [x], function(x.exact))
        if x.is_exact and self.chance(0.4):
            if self.chance(0.5):
                return derive(lambda v: v.astype(BF16), [x], x.exact.astype(BF16).astype(float))
            whole = np.clip(np.rint(x.exact), -(2**31), 2**31 - 1).astype(np.int32)
            return derive(lambda v: v.astype(np.int32), [x], whole)
        function, reference, slope = self.pick(SMOOTH)
        exact = reference(x.exact)
        return derive(function, [x], exact, slope * x.error + 8 * EPSILON * (abs(exact) + 1))

    def binary(self, x, y):
        if is_integer(x.exact.dtype) and is_integer(y.exact.dtype):
            function = self.pick(INTEGER)
            return derive(function, [x, y], function(x.exact, y.exact))
        x, y = x.as_float(), y.as_float()
        if x.is_exact and y.is_exact and self.chance(0.25):
            chosen = np.where(x.exact < y.exact, y.exact, -x.exact)
            return derive(lambda u, v: fl.where(u < v, v, -u), [x, y], chosen)
        if self.chance(0.2):
            ours, reference = self.pick([(fl.maximum, np.maximum), (fl.minimum, np.minimum)])
            return derive(ours, [x, y], reference(x.exact, y.exact), np.maximum(x.error, y.error))
        function = self.pick([operator.add, operator.sub, operator.mul])
        error = x.error + y.error
        if function is operator.mul:
            error = x.error * abs(y.exact) + y.error * abs(x.exact) + x.error * y.error
        return rounded(function, [x, y], np.asarray(function(x.exact, y.exact)), error)

    def grow(self, pool, steps, may_index=True):
        """Adds values to a pool, all of whose members depend on accum and have one shape."""
        shape = pool[0].exact.shape
        for _ in range(steps):
            x = self.pick(pool[-2:])
            if self.chance(0.25):
                pool.append(self.unary(x))
                continue
            if self.chance(0.3):
                y = self.pick(pool)
            elif may_index and self.chance(0.25):
                y = self.index(shape)
            else:
                y = self.argument(shape)
                y = self.binary(y, self.argument(shape)) if self.chance(0.2) else y
            pool.append(self.binary(*self.pick([(x, y), (y, x)])))
        return pool

    def viewed(self, x, function, reference):
        return derive(function, [x], reference(x.exact), reference(np.broadcast_to(x.error, x.exact.shape)))

    def rearranged(self, x):
        for _ in range(self.pick([1, 2, 3])):
            shape = x.exact.shape
            if self.chance(0.5):
                order = tuple(self.rng.permutation(len(shape)).tolist())
                x = self.viewed(x, lambda v, o=order: fl.permute(v, o), lambda v, o=order: v.transpose(o))
            else:
                at = self.pick(range(len(shape)))
                joined = math.prod(shape[at : at + 2])
                part = self.pick([d for d in range(1, joined + 1) if joined % d == 0])
                new = (*shape[:at], *self.pick([(joined,), (part, joined // part)]), *shape[at + 2 :])
                x = self.viewed(x, lambda v, s=new: fl.reshape(v, s), lambda v, s=new: v.reshape(s))
        return x

    def reduced(self, x):
        axes = tuple(axis for axis in range(x.exact.ndim) if self.chance(0.5)) or None
        name, options = self.pick(["sum", "sum", "max", "min"]), {"axis": axes, "keepdims": self.chance(0.5)}
        exact = np.asarray(getattr(np, name)(x.exact, **options)).astype(x.exact.dtype)
        error = np.broadcast_to(x.error, x.exact.shape)
        if name == "sum" and not is_integer(exact.dtype):
            depth = math.sqrt(x.exact.size / exact.size) + 8
            error = error + depth * EPSILON * (abs(x.exact) + error)
        error = (np.sum if name == "sum" else np.max)(error, **options)
        return derive(lambda v: getattr(fl, name)(v, **options), [x], exact, error)

    def results(self, accum):
        pools = [self.grow([accum], self.pick([2, 3, 5]))]
        if accum.exact.shape[-1] % 2 == 0 and self.chance(0.5):
            picks = [lambda v: v[..., 0::2], lambda v: v[..., 1::2]]
            pairs = [self.viewed(self.pick(pools[0]), pick, pick) for pick in picks]
            pools.append(self.grow([self.binary(*pairs)], self.pick([0, 2])))
        results = []
        for pool in [*pools, *(self.pick(pools) for _ in range(self.pick([0, 1, 2])))]:
            x = self.pick(pool[-2:])
            if self.chance(0.4):
                x = self.reduced(x)
            elif self.chance(0.3):
                x = self.grow([self.rearranged(x)], self.pick([0, 1, 2]), may_index=False)[-1]
            results.append(x)
        return results

    def config(self, *operands, **keywords):
        target = get_device(self.device).target
        if target is None:
            return None
        problem = fl.explain(fl.matmul, *operands, **keywords).problem
        configs = tuner.candidates(lower(problem, target), fl.Config(split_k=self.pick([1, 1, 2])))
        family = self.pick([*sorted({config.family for config in configs}), configs[0].family])
        return self.pick([config for config in configs if config.family == family])


def cases(device, count, *marks):
    return [pytest.param(device, seed, marks=marks) for seed in range(count)]


@pytest.mark.parametrize(
    ("device", "seed"), cases("cpu", 150) + cases("emulator", 20) + cases("cuda", 30, pytest.mark.gpu)
)
def test_random_epilogue(device, seed):
    make = Generator(seed, device)
    batch, dtype = make.pick([(), (), (3,), (2, 3)]), make.pick(OPERAND_TYPES)
    m, n, k = make.pick([1, 24, 70, 135]), make.pick([2, 37, 48, 136, 270]), make.pick([9, 80, 144])
    a, b = make.values((*batch, m, k), dtype), make.values((*batch[make.pick([0, 1, 2]) :], k, n), dtype)
    product = a.astype(float) @ b.astype(float)
    accum = Known(lambda given: given["accum"], product.astype(np.int32 if dtype is np.int8 else float))
    with np.errstate(all="ignore"):
        results = make.results(accum)

    def epilogue(accum, **args):
        return [result.compute({"accum": accum, **args}) for result in results]

    outputs = [
        Strided(device, x.exact.shape, make.pick([*ARRAY_TYPES, E4M3]), **make.layout(x.exact.ndim))
        for x in results
    ]
    operands = place(a, device), place(b, device, order=make.pick(["row", "column"]))
    keywords = {"epilogue": epilogue, "args": make.args, "out": tuple(out.array for out in outputs)}
    config = make.config(*operands, device=device, **keywords)
    fl.matmul(*operands, device=device, config=config, **keywords)
    for out, result in zip(outputs, results, strict=True):
        got = out.read()
        assert_close(got, (result if is_integer(got.dtype) else result.as_float()).exact * 1.0, result.error)
