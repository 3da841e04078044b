"""Random differentiable epilogues, against PyTorch's autograd in f64.

Inputs are multiples of a quarter, so accumulators are exact in any order and often meet a kink or a tie.
"""

import math
import operator
import random
from functools import partial
from typing import NamedTuple

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
F = torch.nn.functional

# Ours, and PyTorch's. These keep a value exact.
KINKED = [
    (fl.relu, F.relu),
    (abs, abs),
    (operator.neg, operator.neg),
    (partial(fl.leaky_relu, negative_slope=0.25), partial(F.leaky_relu, negative_slope=0.25)),
    (lambda x: fl.clip(x, -0.5, 1), lambda x: x.clamp(-0.5, 1)),
    (lambda x: x + fl.floor(x), lambda x: x + x.floor()),
    (lambda x: x % 0.75, lambda x: x % 0.75),
    (lambda x: x**2, lambda x: x**2),
]
SMOOTH = [
    (fl.tanh, torch.tanh),
    (fl.erf, torch.erf),
    (fl.sin, torch.sin),
    (fl.cos, torch.cos),
    (fl.sigmoid, torch.sigmoid),
    (fl.silu, F.silu),
    (fl.gelu, F.gelu),
    (partial(fl.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    (lambda x: fl.exp(-x * x), lambda x: (-x * x).exp()),
    (lambda x: fl.log(x * x + 1), lambda x: (x * x + 1).log()),
    (lambda x: fl.sqrt(x * x + 1), lambda x: (x * x + 1).sqrt()),
    (lambda x: fl.rsqrt(x * x + 1), lambda x: (x * x + 1).rsqrt()),
]
ARITHMETIC = [(function, function) for function in (operator.add, operator.sub, operator.mul, operator.mul)]
SELECTIONS = [
    (fl.maximum, torch.maximum),
    (fl.minimum, torch.minimum),
    (fl.clip, lambda x, y: x.clamp(min=y)),
    (lambda x, y: fl.where(x < y, y, -x), lambda x, y: torch.where(x < y, y, -x)),
]
INEXACT = [
    (lambda x, y: x / (y * y + 1),) * 2,
    (lambda x, y: (x * x + 1) ** fl.tanh(y), lambda x, y: (x * x + 1) ** y.tanh()),
]


class Known(NamedTuple):
    compute: object  # Takes the dictionary of accum and the arguments.
    reference: object
    bits: float  # Roughly how many it needs. Only a value that f32 holds exactly may meet a kink.


def derive(functions, *operands, bits=None):
    ours, theirs = functions
    bits = sum(x.bits for x in operands) if bits is None else bits
    references = [x.reference for x in operands]
    return Known(lambda given: ours(*[x.compute(given) for x in operands]), theirs(*references), bits)


class Generator:
    def __init__(self, seed):
        self.rng, self.args, self.leaves = random.Random(seed), {}, {}
        self.pick, self.owners = self.rng.choice, None
        torch.manual_seed(seed)

    def chance(self, probability):
        return self.rng.random() < probability

    def leaf(self, name, *shape):
        self.leaves[name] = (torch.randint(-4, 5, shape).double() / 4).requires_grad_(self.chance(0.75))
        return self.leaves[name]

    def argument(self, shape, is_rearranged):
        name = f"x{len(self.args)}"
        if self.chance(0.1):
            self.args[name] = self.pick([0.75, -1.5, 2])
            return Known(lambda given: given[name] * 1.0, torch.tensor(self.args[name]).double(), 3)
        own = [1 if self.chance(0.35) else extent for extent in shape][self.pick([0, 0, 0, 1, -1, 9]) :]
        rank = len(own)
        if self.owners is not None and not is_rearranged and rank == 2 and self.chance(0.6):
            x = self.args[name] = self.leaf(name, 4, *own)
            rows = x.expand(4, shape[0], -1)[self.owners, torch.arange(shape[0])]
            return Known(operator.itemgetter(name), rows, 3)
        if self.chance(0.15) and rank > 1 and self.owners is None:  # It is stored in another shape.
            self.args[name] = self.leaf(name, *own[::-1])
            order = tuple(range(rank))[::-1]
            return Known(lambda given: fl.permute(given[name], order), self.args[name].permute(order), 3)
        if self.chance(0.1) and rank == 2:  # Only half of it is used.
            parity, self.args[name] = self.pick([0, 1]), self.leaf(name, own[0], 2 * own[1])
            return Known(lambda given: given[name][:, parity::2], self.args[name][:, parity::2], 3)
        stored = (math.prod(own), 1) if rank in (1, 3) else own  # These ranks have meanings of their own.
        x = self.args[name] = self.leaf(name, *stored)
        return Known(lambda given: fl.reshape(given[name], own) if own else given[name], x.reshape(own), 3)

    def grow(self, pool, steps, is_rearranged=False):
        """Adds values to a pool, all of whose members depend on accum and have one shape."""
        shape, used = pool[0].reference.shape, []
        for _ in range(steps):
            x = self.pick(pool[-2:])
            if self.chance(0.35):
                is_kinked = x.bits < 12 and self.chance(0.6)
                function = self.pick(KINKED if is_kinked else SMOOTH)
                pool.append(derive(function, x, bits=2 * x.bits if is_kinked else math.inf))
                continue
            if self.chance(0.3):
                y = self.pick(pool + used)
            elif not is_rearranged and self.chance(0.15):
                axis = self.rng.randrange(-len(shape), 0)
                count = torch.arange(shape[axis]).double().reshape(-1, *[1] * (-1 - axis))
                y = Known(lambda given, axis=axis: fl.index(axis) % 4 * 0.5, count % 4 * 0.5, 3)
            else:
                y = self.argument(shape, is_rearranged)
                y = derive(self.pick(SMOOTH), y, bits=math.inf) if self.chance(0.1) else y
                used.append(y)
            x, y = self.pick([(x, y), (y, x)])
            if self.chance(0.15):
                pool.append(derive(self.pick(INEXACT), x, y, bits=math.inf))
            else:
                pool.append(derive(self.pick(ARITHMETIC + SELECTIONS * (x.bits + y.bits < 24)), x, y))
        return pool

    def rearranged(self, x):
        for _ in range(self.pick([1, 2, 3])):
            shape = x.reference.shape
            if self.chance(0.4):
                order = tuple(self.rng.sample(range(len(shape)), len(shape)))
                x = derive(
                    [partial(lambda f, o, v: f(v, o), f, order) for f in (fl.permute, torch.permute)], x
                )
            else:
                at = self.rng.randrange(len(shape))
                joined = math.prod(shape[at : at + 2])
                part = self.pick([d for d in range(1, joined + 1) if joined % d == 0])
                new = (*shape[:at], *self.pick([(joined,), (part, joined // part)]), *shape[at + 2 :])
                x = derive([partial(lambda f, s, v: f(v, s), f, new) for f in (fl.reshape, torch.reshape)], x)
        return x

    def reduced(self, x):
        rank, keep = x.reference.ndim, self.chance(0.5)
        axes = tuple(axis for axis in range(rank) if self.chance(0.5)) or tuple(range(rank))
        return self.reduction(x, axes if self.owners is None else (1,), keep)

    def reduction(self, x, axes, keep):
        extremes = [(fl.max, torch.amax), (fl.min, torch.amin)] * (x.bits < 24)
        ours, theirs = self.pick([(fl.sum, torch.sum), (fl.logsumexp, torch.logsumexp), *extremes])
        bits = math.inf if ours is fl.logsumexp else x.bits + 4
        return derive((lambda v: ours(v, axes, keep), lambda v: theirs(v, axes, keep)), x, bits=bits)

    def folded(self, x):
        """Values from the runs of columns of x, and from their halves."""
        *rows, n = x.reference.shape
        width, results = self.pick([d for d in range(1, n + 1) if n % d == 0]), []
        if is_reshaped := width < n or self.chance(0.3):
            shape = (*rows, n // width, width)
            x = derive((lambda v: fl.reshape(v, shape), lambda v: v.reshape(shape)), x)

        def grown(x):
            return (
                x
                if is_reshaped and self.owners is not None
                else self.grow([x], self.pick([0, 1, 2]), is_reshaped)[-1]
            )

        def with_short_reductions(x):
            for _ in range(self.pick([0, 1, 1, 2])):
                short = derive(self.pick(SMOOTH), self.reduction(x, (-1,), True), bits=math.inf)
                results.extend([short] * self.chance(0.3))
                x = grown(derive(self.pick(ARITHMETIC), x, short))
            return x

        x = with_short_reductions(grown(x))
        if width % 2 == 0 and self.chance(0.6):
            u, v = (
                grown(derive((lambda v, p=p: fl.split(v, 2, -1)[p], lambda v, p=p: v.chunk(2, -1)[p]), x))
                for p in (0, 1)
            )
            if self.chance(0.5):
                x = derive(self.pick(ARITHMETIC), u, v)
            else:
                joined = derive((lambda *uv: fl.concatenate(uv, -1), lambda *uv: torch.cat(uv, -1)), v, u)
                x = derive(self.pick(ARITHMETIC), x, joined) if self.chance(0.5) else joined
            x = with_short_reductions(x)
        elif self.chance(0.3):
            axis = self.pick([-1, -2] if x.reference.ndim > 2 else [-1])
            ours, theirs = self.pick([(fl.concatenate, torch.cat), (fl.stack, torch.stack)])
            x = derive((lambda *uv: ours(uv, axis), lambda *uv: theirs(uv, axis)), x, grown(x))
        results.append(self.reduced(x) if self.chance(0.3) else x)
        return [self.owned(x) for x in results]

    def owned(self, x):
        """Rows past the last offset are zero."""
        if self.owners is None:
            return x
        return x._replace(reference=torch.where(self.is_owned, x.reference.movedim(0, -1), 0).movedim(-1, 0))

    def results(self, accum):
        pools = [self.grow([accum], self.pick([1, 2, 3, 5]))]
        if self.leaves["b"].ndim > 1 and self.chance(0.45):
            return self.folded(pools[0][-1])
        if accum.reference.shape[-1] % 2 == 0 and self.leaves["b"].ndim > 1 and self.chance(0.5):
            picks = [(lambda v: v[..., 0::2],) * 2, (lambda v: v[..., 1::2],) * 2]
            pairs = [derive(pick, self.pick(pools[0])) for pick in picks]
            pair = derive(self.pick(ARITHMETIC), *pairs) if self.chance(0.8) else self.pick(pairs)
            pools = [*pools[: self.pick([0, 1])], self.grow([pair], self.pick([0, 2]))]
        results = []
        for pool in [*pools, *(self.pick(pools) for _ in range(self.pick([0, 0, 1, 2])))]:
            x = self.pick(pool[-2:])
            if self.chance(0.35):
                x = self.owned(self.reduced(x))
            elif (x := self.owned(x)) and self.chance(0.35):
                x = self.rearranged(x)
                x = x if self.owners is not None else self.grow([x], self.pick([0, 1, 2]), True)[-1]
            results.append(x)
        return results

    def call(self):
        """Our call, given its tensors by name, and the reference for accum."""
        m, n, k = self.pick([1, 6, 24, 70]), self.pick([2, 7, 12, 72, 96]), self.pick([3, 16])
        kind = self.pick(["matmul", "linear", "conv2d", "groups of M", "groups of K"])
        if kind == "matmul":
            first = self.pick([(m, k), (m, k), (3, m, k), (2, 1, m, k), (k,)])
            second = self.pick([(k, n), (k, n), (3, k, n), (k,) if len(first) > 1 else (k, n)])
            return lambda x: partial(fl.torch.matmul, x["a"], x["b"]), self.leaf("a", *first) @ self.leaf(
                "b", *second
            )
        if kind == "linear":
            z = F.linear(
                self.leaf("a", *self.pick([(), (2,)]), m, k), self.leaf("b", n, k), self.leaf("bias", n)
            )
            name = self.pick([None, "relu"])
            return lambda x: partial(
                fl.torch.linear, x["a"], x["b"], x["bias"], name
            ), z.relu() if name else z
        if kind == "conv2d":
            geometry = self.pick([1, 2]), self.pick([0, 1]), 1, self.pick([1, 2])
            image, filters = (
                self.leaf("a", 2, 4, 5, self.pick([3, 6])),
                self.leaf("b", 6, 4 // geometry[3], 3, 3),
            )
            z, order = F.conv2d(image, filters, self.leaf("bias", 6), *geometry), self.pick(ORDERS)
            return lambda x: partial(
                fl.torch.conv2d, x["a"].contiguous(memory_format=order), x["b"], x["bias"], *geometry
            ), z
        total = m if kind == "groups of M" else k
        ends = torch.tensor(sorted(self.rng.randint(total // 4, total) for _ in range(4)))
        owners, a = torch.bucketize(torch.arange(total), ends, right=True), self.leaf("a", m, k)
        if kind == "groups of M":
            self.owners, self.is_owned = owners.clamp(max=3), owners < 4
            z = (a[:, None] @ self.leaf("b", 4, n, k).mT[self.owners])[:, 0]
        else:
            z = (a * (owners == torch.arange(4)[:, None, None])) @ self.leaf("b", n, k).mT
        return lambda x: partial(fl.torch.grouped_matmul, x["a"], x["b"].mT, ends.to(x["a"].device)), z


ORDERS = torch.contiguous_format, torch.channels_last
# Of a gradient's largest element. bf16 rounds a slope, accum's gradient and the gradient itself.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2**-6}


def cases(device, seeds, *marks):
    return [pytest.param(device, seed, marks=marks) for seed in seeds]


@pytest.mark.parametrize(
    ("device", "seed"),
    cases("cpu", range(400)) + cases("emulator", range(9)) + cases("cuda", range(30), pytest.mark.gpu),
)
def test_random_gradients(device, seed, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    make, dtype, place = Generator(seed), list(TOLERANCES)[seed % 3], "cuda" if device == "cuda" else "cpu"
    call, accum = make.call()
    results = make.results(Known(operator.itemgetter("accum"), accum, 8))
    leaves = make.leaves
    wanted = [name for name, x in leaves.items() if x.requires_grad]
    ours = {name: x.detach().to(place, dtype).requires_grad_(x.requires_grad) for name, x in leaves.items()}

    def epilogue(accum, **args):
        return [result.compute({"accum": accum, **args}) for result in results]

    got = call(ours)(epilogue=epilogue, args={name: ours.get(name, x) for name, x in make.args.items()})

    def assert_close(one, other):
        scale = max(other.abs().max().item(), 1)
        torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=TOLERANCES[dtype] * scale)

    for y, result in zip(got, results, strict=True):
        assert_close(y, result.reference)
    used = [at for at, x in enumerate(results) if x.reference.requires_grad and (not at or make.chance(0.8))]
    if not used:
        return
    dys = [torch.randn(got[at].shape).to(got[at].dtype) for at in used]
    gradients = torch.autograd.grad(
        [got[at] for at in used], [ours[x] for x in wanted], [x.to(place) for x in dys]
    )
    expected = torch.autograd.grad(
        [results[at].reference for at in used],
        [leaves[x] for x in wanted],
        [x.double() for x in dys],
        materialize_grads=True,
    )
    for one, other in zip(gradients, expected, strict=True):
        assert_close(one, other)
