"""Random pointwise graphs after a GEMM or a convolution, against eager PyTorch and f64.

The backend may leave a narrow float unrounded, but then for all of its readers. So the references are
the graph with each subset of its values rounded: all of them gives eager's result, and none gives f64's.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from falchion.torch.backend.options import Options
from falchion.torch.backend.rewrite import FuseEpilogues

FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
TYPES = FLOATS | {name: getattr(torch, name) for name in ("bool", "int8", "uint8", "int32", "int64")}
SHAPE = 2, 7, 3, 5
SPECIAL = [0, 1, -1, 0.5, 2, 3, -2.5, 1, 100, 255, math.inf, math.nan]
NUMBERS = [1, 0, -1, 0.5, 2, 3, 0.1, 1.001, 1024, 257, 70000, 2**40, 1e-9, 1e30, math.inf, True]


def _operations(module, names):
    return {name: getattr(module, name) for name in names.split()}


# Not correctly rounded. On the CPU, even PyTorch's sqrt may be off by one bit.
INEXACT = {
    **_operations(torch, "erf exp log rsqrt sigmoid sqrt tanh"),
    **_operations(F, "gelu silu softplus hardswish"),
    **{f"pow {n}": partial(torch.pow, exponent=n) for n in (0, 2, 3, -1, -2, 0.5, -0.5, 1.5)},
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
UNARY = {
    **INEXACT,
    **_operations(torch, "abs neg reciprocal relu ceil floor round trunc"),
    **_operations(F, "leaky_relu hardtanh"),
}
COMPARISONS = _operations(operator, "eq ne lt le gt ge")
BINARY = {
    **_operations(torch, "add sub mul div maximum minimum clamp_min clamp_max"),
    "rsub": lambda x, y: y - x,
    "add alpha": partial(torch.add, alpha=-2),
    "sub alpha": partial(torch.sub, alpha=4),
}
LOGIC = {f"{kind}_{name}": None for kind in ("logical", "bitwise") for name in ("and", "or", "not")}
LOGIC = _operations(torch, " ".join(LOGIC))
OPERATIONS = UNARY | BINARY | COMPARISONS | LOGIC | {"where": torch.where}
OPERATIONS |= {name: partial(torch.Tensor.to, dtype=dtype) for name, dtype in FLOATS.items()}

# Each takes a (2, 4, 3, 5), w (7, 4) and c, which broadcasts to SHAPE.
GEMMS = {
    "conv2d": lambda a, w, c: F.conv2d(a, w[:, :, None, None]),
    "matmul": lambda a, w, c: w.expand(2, 7, 4) @ a.flatten(2),
    "linear": lambda a, w, c: F.linear(a.flatten(2).mT.contiguous(), w, c[0, :, 0, 0].contiguous()),
    "addmm": lambda a, w, c: torch.addmm(c[0].flatten(1), w, a[0].flatten(1), alpha=-1, beta=0.5),
    "baddbmm": lambda a, w, c: torch.baddbmm(c.flatten(2), w.expand(2, 7, 4), a.flatten(2), beta=0),
}


@dataclass
class Program:
    """An operand is a number, "%n" for the nth value, or the type and rank of a further input."""

    gemm: str
    dtype: str
    steps: list
    results: list

    def inputs(self):
        """Accumulators are exact in f32, and many are a little off a number where 16-bit rounding matters."""
        generator, dtype = torch.Generator().manual_seed(0), FLOATS[self.dtype]

        def pick(choices, *shape):
            positions = torch.randint(len(choices), shape, generator=generator)
            return torch.tensor(choices, dtype=torch.float64)[positions]

        a = pick([0, 0, 1, -1], 2, 4, 3, 5) * torch.tensor([0, 2**-10, 2**-13, 2**-7]).view(4, 1, 1)
        a[:, 0] = torch.tensor(SPECIAL * 3)[:30].view(2, 3, 5)
        w = pick([1, 1, -1, 0.5, 0], 7, 4)
        w[:, 0] = torch.tensor([1, 1, 1, -1, 0.5, 2, 1.375])
        tensors = [x.to(dtype) for x in (a, w, pick([0, 0, 0, 1, -0.5], *SHAPE))]
        shape = GEMMS[self.gemm](*tensors).shape
        for name, rank in [x for _, *operands in self.steps for x in operands if isinstance(x, tuple)]:
            own = shape[max(len(shape) - rank, 0) :]
            if name in FLOATS:
                choices = [*SPECIAL, 0.3, -1.7, 1 + 2**-7, 1 - 2**-8] if rank else [1, -2.5, 0.75]
            else:
                choices = [0, 1] if name == "bool" else [0, 1, 3, 100, 127, -128, 257, 2**24 + 1]
            tensors.append(
                pick(choices, *own).to(TYPES[name] if name in FLOATS else torch.int64).to(TYPES[name])
            )
        return tensors

    def values(self, inputs, first=None, apply=lambda name, operands: OPERATIONS[name](*operands)):
        values, others = [GEMMS[self.gemm](*inputs[:3]) if first is None else first], iter(inputs[3:])

        def read(x):
            return values[int(x[1:])] if isinstance(x, str) else next(others) if isinstance(x, tuple) else x

        for name, *operands in self.steps:
            values.append(apply(name, [read(x) for x in operands]))
        return values

    def run(self, *inputs):
        values = self.values(inputs)
        return [values[position] for position in self.results]


@st.composite
def programs(draw):
    steps, is_mask = [], [False]
    arrays = st.tuples(st.sampled_from(list(TYPES)), st.sampled_from([4, 1, 0]))

    def earlier(mask=False):
        names = [f"%{position}" for position, kind in enumerate(is_mask) if kind == mask]
        return draw(st.sampled_from(names[::-1])) if names else ("bool", 4)

    def other():
        kind = draw(st.integers(0, 4))
        return draw(st.sampled_from(NUMBERS)) if kind < 2 else earlier() if kind < 4 else draw(arrays)

    for _ in range(draw(st.integers(1, 7))):
        table = draw(st.sampled_from([BINARY, UNARY, COMPARISONS, ["where"], BINARY, UNARY, LOGIC, FLOATS]))
        name = draw(st.sampled_from(list(table)))
        first = draw(arrays) if draw(st.integers(0, 5)) == 5 else earlier()
        if table is LOGIC:
            operands = [earlier(True) for _ in range(1 if name.endswith("not") else 2)]
        elif name == "where":
            operands = [earlier(True), first, other()]
        elif name in ("maximum", "minimum"):
            operands = [first, earlier()]
        else:
            operands = [first, other()] if table in (BINARY, COMPARISONS) else [first]
        steps.append((name, *operands))
        is_mask.append(table in (COMPARISONS, LOGIC))
    read = {x for _, *operands in steps for x in operands}
    results = {position for position in range(len(is_mask)) if f"%{position}" not in read}
    results |= draw(st.sets(st.integers(0, len(steps)), max_size=1))
    dtype = draw(st.sampled_from(["bf16", "f16", "bf16", "f32", "f64"]))
    return Program(draw(st.sampled_from(list(GEMMS))), dtype, steps, sorted(results))


def references(program, inputs, wide):
    """Each result, computed in `wide`, with a first axis over the subsets. The last has all rounded."""
    operand_lists = []
    eager = program.values(inputs, apply=lambda name, x: (operand_lists.append(x), OPERATIONS[name](*x))[1])
    subsets, position = torch.arange(2 ** len(eager)).view(-1, *[1] * eager[0].ndim), 0

    def maybe_rounded(x):
        dtype = eager[position].dtype
        chosen = (subsets >> position) % 2 == 1
        return torch.where(chosen, x.to(dtype).to(x.dtype), x) if dtype.is_floating_point else x.to(dtype)

    def apply(name, operands):
        nonlocal position
        originals, position = operand_lists[position], position + 1
        dtype = torch.result_type(*originals) if name in COMPARISONS else eager[position].dtype
        compute = torch.float64 if dtype == torch.float64 else wide

        def widened(x, original):
            if not torch.is_tensor(x):
                return (
                    torch.tensor(float(x), dtype=torch.float64).to(dtype).item() if name in COMPARISONS else x
                )
            is_converted = not original.is_floating_point() or (
                name in COMPARISONS and original.dtype != dtype
            )
            return (x.to(dtype) if is_converted else x).to(compute)

        if dtype.is_floating_point:
            start = name == "where"
            operands[start:] = map(widened, operands[start:], originals[start:])
        return maybe_rounded(operands[0] if name in FLOATS else OPERATIONS[name](*operands))

    exact = GEMMS[program.gemm](*[x.double() for x in inputs[:3]])
    values = program.values(inputs, maybe_rounded(exact.to(wide)), apply)
    return [values[at].to(eager[at].dtype) for at in program.results]


def check(program, compile, emulate=False):
    inputs = program.inputs()
    try:
        eager = program.run(*inputs)
    except (RuntimeError, TypeError):  # PyTorch refuses these types, or a number too large for them.
        assume(False)
    with torch._inductor.config.patch(emulate_precision_casts=emulate):
        results = compile(program.run, inputs)(*inputs)
    is_inexact = any(name in INEXACT for name, *_ in program.steps)
    wide = [references(program, inputs, dtype) for dtype in (torch.float32, torch.float64)]
    for ours, theirs, *others in zip(results, eager, *wide, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        others = [x.reshape(-1, ours.numel()) for x in (theirs, *others)]
        allowed = torch.cat([x[-1:] if emulate else x for x in others]).double()
        epsilon = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        rtol, atol = (max(epsilon, 1e-5), 1e-6) if is_inexact else (0, 0)
        agrees = torch.isclose(
            ours.double().flatten().expand_as(allowed), allowed, rtol, atol, equal_nan=True
        ).any(0)
        assert agrees.all(), f"got {ours.flatten()[~agrees]}; eager gives {theirs.flatten()[~agrees]}"


def traced(function, inputs):
    return make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)


def with_our_pass(function, inputs):
    """What is not fused runs eagerly, which spares Inductor's compile."""
    module = traced(function, inputs)
    FuseEpilogues(Options())(module.graph)
    module.graph.lint()
    module.recompile()
    return module


def with_inductor(function, inputs):
    torch._dynamo.reset()
    return torch.compile(function, backend="falchion", fullgraph=True)


def examples(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=checks
    )


GUARDED_ROOT = Program(
    "matmul", "bf16", [("ge", "%0", 1), ("sub", "%0", 1), ("sqrt", "%2"), ("where", "%1", "%3", 0)], [4]
)
CANCELLATION = Program("linear", "bf16", [("sub", "%0", 1), ("mul", "%1", 1024)], [2])
INTEGER_GATE = Program("matmul", "f32", [("tanh", ("int8", 4)), ("add", "%1", 1), ("mul", "%0", "%2")], [3])


@examples(100)
@given(programs(), st.booleans())
@example(GUARDED_ROOT, False)
@example(CANCELLATION, True)
@example(INTEGER_GATE, False)
def test_the_graph_pass(program, emulate):
    check(program, with_our_pass, emulate)


@examples(3)
@given(programs(), st.booleans())
@example(GUARDED_ROOT, False)
@example(CANCELLATION, True)
def test_the_whole_backend(program, emulate):
    check(program, with_inductor, emulate)
