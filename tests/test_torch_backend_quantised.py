"""A model's own dequantisation as a prologue. Multiplying by a permutation shows each weight's bits."""

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT, assert_agrees, fused, on_fakes
from torch.nn import functional as F

from falchion.core.target import TYPICAL
from falchion.torch import fusion_report
from falchion.torch.backend import offload

pytestmark = pytest.mark.usefixtures("fresh_torch")

N, K, HALF = 96, 256, torch.bfloat16


class Parts:
    def __init__(self, device):
        with torch.device(device):
            self.w = torch.randint(-128, 128, (N, K), dtype=torch.int8)
            self.q = torch.randint(256, (N, K // 2), dtype=torch.uint8)
            self.e4m3 = torch.randn(N, K).to(torch.float8_e4m3fn)
            self.rows, self.groups, self.zeros = (torch.randn(N, n, dtype=HALF) for n in (1, 4, 4))
            self.blocks, self.order = torch.randn(3, 2), torch.randperm(K)
            self.x = torch.eye(K, dtype=HALF)[self.order]

    def unpacked(self, order=1, shift=4):
        return torch.stack([self.q & 15, self.q >> shift][::order], -1).view(N, K)


TAKEN = {
    "cast": lambda p: p.w.to(HALF),
    "fp8": lambda p: p.e4m3.to(HALF),
    "rows": lambda p: p.w.to(HALF) * p.rows,
    "promoted": lambda p: p.rows * p.w,
    "in f32": lambda p: (p.w.float() / (p.rows.float().abs() + 1)).to(HALF),
    "turned": lambda p: (p.w.T.to(HALF) * p.rows.T).T,
    "tensor": lambda p: (p.e4m3.float() * p.blocks[0, 0]).to(HALF),
    "blocks": lambda p: (p.e4m3.float().view(3, 32, 2, 128) * p.blocks[:, None, :, None]).view(N, K).to(HALF),
    "flat groups": lambda p: (p.w.view(-1, 64) * p.groups.view(-1, 1) + p.zeros.view(-1, 1)).view(N, K),
    "nibbles": lambda p: (p.unpacked().to(HALF) - 8) * p.groups.repeat_interleave(64, 1),
    "cast last": lambda p: p.w * p.blocks.repeat_interleave(32, 0).repeat_interleave(128, 1).to(HALF),
    "computed": lambda p: p.w * (p.rows * p.zeros[:, :1] * 3),
    "zeros": lambda p: ((p.unpacked().view(N, 4, 64) - p.zeros[..., None]) * p.groups[..., None]).view(N, K),
}
LEFT = {
    "tiled scales": lambda p: (p.w.view(N, 64, 4) * p.groups[:, None]).view(N, K),
    "blocks across rows": lambda p: (p.w.view(-1, 384) * p.rows[:64]).view(N, K),
    "high nibble first": lambda p: p.unpacked(order=-1).to(HALF),
    "another shift": lambda p: p.unpacked(shift=3).to(HALF),
    "halves": lambda p: torch.cat([p.q & 15, p.q >> 4], -1).to(HALF),
    "signed nibbles": lambda p: torch.stack([p.w[:, ::2] & 15, p.w[:, ::2] >> 4], -1).view(N, K).to(HALF),
    "wrapping": lambda p: (p.w - 100).to(HALF),
    "reordered": lambda p: p.w.to(HALF).view(N, 4, 64).mT.reshape(N, K),
    "transposed as another shape": lambda p: p.w.to(HALF).view(K, N).T.reshape(K, N).T.reshape(N, K),
}


def compiled_on(weight, parts, backend):
    with fusion_report() as report:
        y = torch.compile(lambda p: F.linear(p.x, weight(p)), backend=backend, fullgraph=True)(parts)
    assert torch.equal(y, weight(parts).T[parts.order])
    return report[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TAKEN)
def test_the_weight_has_eagers_bits(name, device):
    backend = ALWAYS if device == "cuda" or name in ("zeros", "computed") else STRICT
    assert "dequantises" in compiled_on(TAKEN[name], Parts(device), backend)


@pytest.mark.parametrize("name", LEFT)
def test_what_only_looks_like_it_is_left(name):
    assert "dequantises" not in compiled_on(LEFT[name], Parts("cpu"), STRICT)


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_operand_and_experts(device):
    def layers(p, x, ends):
        experts = p.w.view(3, 32, K).to(HALF) * p.rows.view(3, 32, 1)
        return (p.e4m3.to(HALF) * p.rows) @ x.T, torch._grouped_mm(x, experts.mT, ends)

    p, ends = Parts(device), torch.tensor([16, 16, 48], dtype=torch.int32, device=device)
    compiled = torch.compile(layers, backend=ALWAYS if device == "cuda" else STRICT)
    with fusion_report() as report:
        first, grouped = compiled(p, p.x[:48], ends)
    weight = (p.w * p.rows).T[p.order]
    assert torch.equal(first, (p.e4m3.to(HALF) * p.rows)[:, p.order[:48]])
    assert torch.equal(grouped, torch.cat([weight[:16, :32], weight[16:48, 64:]]))
    assert ["dequantises" in line for line in report] == [True, True]


def test_a_batch_of_weights():
    def scores(x, keys, scales):
        return x @ (keys * scales).mT

    p = Parts("cpu")
    inputs = p.x[:30].view(3, 10, K), p.w.view(3, 32, K), p.rows.view(3, 32, 1)
    assert fused(scores, *inputs, rtol=0, atol=0) == ["matmul dequantises and fuses nothing"]


def test_an_operand_may_come_from_an_operation_that_is_not_pointwise():
    def scattered(x, rows, updates):
        return x.index_put([rows], updates) @ x.T

    x, rows = Parts("cpu").x, torch.arange(6).view(2, 3)
    assert fused(scattered, x, rows, x[-6:].view(2, 3, K) * 2) == ["matmul fuses nothing"]


def test_a_weight_that_is_needed_elsewhere_is_stored():
    def layer(x, w, scales):
        return F.linear(x, w * scales)

    p = Parts("cpu")
    with fusion_report() as report:
        inputs = p.x.requires_grad_(), p.w, p.rows
        assert_agrees(torch.compile(layer, backend=STRICT), layer, *inputs, rtol=2**-7, atol=0.01)
    assert not any("dequantises" in line for line in report)


@pytest.mark.parametrize(
    ("tokens", "scales", "taken"), [(16, (4096, 1), True), (16, (1, 4096), False), (16384, (4096, 1), False)]
)
def test_it_is_taken_only_in_the_mainloop_and_where_it_pays(tokens, scales, taken, monkeypatch):
    def layer(x, w, scales):
        weight = aten.mul(torch.ops.prims.convert_element_type(w, HALF), scales)
        return aten.mm(x, aten.permute(weight, [1, 0]))

    aten = torch.ops.aten
    monkeypatch.setattr(offload.devices, "get_target", lambda device: TYPICAL[90])
    monkeypatch.setattr(offload, "compile_ahead", lambda call: None)
    specs = ((tokens, 4096), HALF), ((4096, 4096), torch.int8), (scales, HALF)
    (line,), targets = on_fakes(layer, *specs, device="cuda:0")
    assert ("dequantises" in line, aten.mul.Tensor not in targets) == (taken, taken)
