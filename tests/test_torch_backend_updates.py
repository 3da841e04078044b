"""Seeded random programs that update tensors in place around their GEMMs, under Inductor.

The backend changes what is stored and when it is read, and so which buffers Inductor may overwrite.
"""

import random

import pytest
import torch
from backend_helpers import ALWAYS, results
from torch._inductor.codegen.cpp import CppScheduling
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("fresh_torch")


def updated(x, y, rows):
    x = x.clone()
    x[rows] = y[:2] * 2
    return x


# Each takes two square matrices and the numbers of two rows.
POINTWISE = [
    lambda x, y, rows: x * y.sigmoid(),
    lambda x, y, rows: x.T.cos() + 1,
    lambda x, y, rows: x.clone(),
    lambda x, y, rows: torch.cat([x[:2], y[2:]]),
    lambda x, y, rows: F.pad(x[:, 1:], (1, 0)),
    lambda x, y, rows: (x.sin() * torch.stack([y] * 4)).mean(0),
]
GEMMS = [
    lambda x, y, rows: x @ y / 2,
    lambda x, y, rows: (x.T @ y[None].unbind()[0]).tanh(),
    lambda x, y, rows: x @ y.T / 2 + x.tanh(),
    lambda x, y, rows: torch.einsum("ik,jk->ij", x, y).tanh(),
]
UPDATES = [
    updated,
    lambda x, y, rows: x.index_put([rows], y[:2] + 1, accumulate=True),
    lambda x, y, rows: x.slice_scatter(y[:2] + 1, 0, 1, 3),
    lambda x, y, rows: x.index_add(1, rows, y[:, :2] * 2),
]


def check(seed, device):
    rng = random.Random(seed)
    kinds = [*rng.sample([POINTWISE, GEMMS, UPDATES], 3)] * 4
    steps = [(rng.choice(kind), *(rng.randint(i // 2, i + 2) for _ in "xy")) for i, kind in enumerate(kinds)]
    returned, side, trains = rng.sample(range(3, 14), 4), rng.choice([16, 13]), seed % 2 == 1

    def program(rows, *values):
        values = list(values)
        for step, x, y in steps:
            values.append(step(values[x], values[y], rows))
        if not trains:
            values[0][rows] = values[-1][:2]
        return [values[at] * 1 for at in returned], sum(values[-3:])

    def run(function):
        torch.manual_seed(seed)
        matrices = [torch.randn(side, side, device=device).div(2).requires_grad_(trains) for _ in range(3)]
        return results(function, [torch.tensor([1, 3], device=device), *matrices]), matrices

    torch.testing.assert_close(
        run(torch.compile(program, backend=ALWAYS)), run(program), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("seed", range(2))
def test_on_the_cpu(seed, monkeypatch):
    # This fusion, in Inductor's C++ code generator, can move a read past a scatter.
    monkeypatch.setattr(CppScheduling, "_can_fuse_nodes_with_compatible_ranges", lambda *nodes: False)
    check(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_on_a_gpu(seed):
    check(seed, "cuda")
