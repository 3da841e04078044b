"""Expert layers that are written in PyTorch, in many ways, through the backend and against eager f64."""

import random
from dataclasses import dataclass

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT
from helpers import gpu_torch
from torch.nn import functional as F

from falchion.torch import fusion_report
from falchion.torch.backend import experts

pytestmark = pytest.mark.usefixtures("on_the_cpu")
WAYS = {
    "gather": ["index", "index_select", "negative", "kept"],
    "mask": ["none", "fill", "where", "ones"],
    "combine": ["inverse", "argsort", "weighted", "index_add", "onto_x", "assign", "any_rows"],
}


def grouped(a, b, ends):
    if a.dtype is not torch.float64:
        return torch._grouped_mm(a, b, ends)
    return torch.cat([rows @ w for rows, w in zip(a.tensor_split(ends.tolist()), b, strict=False)])


@dataclass
class Layer:
    gather: str = "index"
    mask: str = "fill"
    combine: str = "inverse"

    def __call__(self, x, w_gate_up, w_down, weights, choices):
        (tokens, k), keys, order = choices.shape, *choices.flatten().sort(stable=True)
        ends = torch.searchsorted(keys, torch.arange(len(w_down), device=x.device), right=True).int()
        rows, shares = order // k, weights.flatten()[order, None]
        picked = x.index_select(0, rows) if self.gather == "index_select" else x[rows]
        picked = x[rows - tokens] if self.gather == "negative" else picked
        if self.mask in ("fill", "ones"):
            picked = picked.masked_fill(shares < 0.2, self.mask == "ones")
        elif self.mask == "where":
            picked = torch.where(shares >= 0.2, picked, 0)
        gate, up = grouped(picked, w_gate_up.mT, ends).chunk(2, -1)
        results = grouped(F.silu(gate) * up, w_down.mT, ends)
        results = results + picked if self.gather == "kept" else results

        places = order.argsort()
        if self.combine == "inverse":
            places = torch.empty_like(order)
            places[order] = torch.arange(len(order), device=x.device)
        if self.combine == "weighted":
            return (results[places.view(tokens, k)] * weights[..., None]).sum(-2)
        results = results * shares
        if self.combine == "index_add":
            return torch.zeros_like(x).index_add(0, rows, results)
        if self.combine in ("onto_x", "any_rows"):
            base = x if self.combine == "onto_x" else torch.zeros_like(x)
            return base.index_put((keys if self.combine == "any_rows" else rows,), results, accumulate=True)
        if self.combine == "assign":
            return torch.zeros_like(results).index_put((order,), results).view(tokens, k, -1).sum(1)
        return results[places].view(tokens, k, -1).sum(1)


def check(layer, compiled, device, tokens=24, k=2):
    hidden, inner, count = 32, 16, 5
    given = [torch.randn(tokens, hidden), torch.randn(count, 2 * inner, hidden) / hidden**0.5]
    given += [torch.randn(count, hidden, inner) / inner**0.5, torch.rand(tokens, k)]
    given = [t.to(device, torch.bfloat16) for t in given]
    choices, dy = torch.randint(count, (tokens, k), device=device), torch.randn_like(given[0])

    def run(function, dtype):
        leaves = [t.to(dtype).detach().requires_grad_() for t in given]
        y = function(*leaves, choices)
        return y.detach(), *torch.autograd.grad(y, leaves, dy.to(dtype))

    for got, exact in zip(run(compiled, torch.bfloat16), run(layer, torch.float64), strict=True):
        assert got.dtype is torch.bfloat16
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=2**-5 * float(exact.abs().max()))


@pytest.mark.parametrize("seed", range(7))
def test_random_layers(seed, monkeypatch):
    rng, left = random.Random(seed), []
    torch.manual_seed(seed)
    torch._dynamo.reset()
    layer = Layer(
        *(ways[(seed + at * (seed // 2)) % len(ways)] for at, ways in enumerate([*WAYS.values()][:2])),
        WAYS["combine"][seed],
    )
    plan = experts.plan_moves

    def plan_and_count(joint):
        plan(joint)
        scatters = [x for x in joint.nodes if str(x.target).startswith(("aten.index_put", "aten.index_add"))]
        left.extend(x for x in scatters if x.meta["val"].ndim == 2)

    monkeypatch.setattr(experts, "plan_moves", plan_and_count)
    with fusion_report() as report:
        check(layer, torch.compile(layer, backend=STRICT, fullgraph=True), "cpu", k=rng.choice([1, 2, 3, 8]))
    gathers = sum("gathers rows" in line for line in report)
    assert gathers >= 2 if layer.gather != "kept" and layer.mask != "ones" else gathers <= 2, (layer, report)
    # Only a scatter by what is known to be a permutation can become a gather.
    assert len(left) == (layer.gather == "negative") + (layer.combine in ("any_rows", "weighted")), layer


@pytest.mark.parametrize("device", DEVICES)
def test_dynamic_sizes(device):
    if device == "cuda":
        gpu_torch()
    torch.manual_seed(0)
    torch._dynamo.reset()
    compiled = torch.compile(Layer(), backend=ALWAYS if device == "cuda" else STRICT, fullgraph=True)
    with fusion_report() as report:
        for tokens in (24, 40):
            check(Layer(), compiled, device, tokens, 8)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(Layer(), compiled, device, 56, 8)
    assert sum("gathers rows" in line for line in report) == 4, report
