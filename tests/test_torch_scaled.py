"""Scaled operands in `fl.torch` and under `torch.compile`, against PyTorch on the dequantised weights."""

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
ft = pytest.importorskip("falchion.torch")
F = torch.nn.functional


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def gradients(function, leaves):
    y = function(*leaves)
    weights = torch.linspace(-1, 1, y.numel(), device=y.device, dtype=y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, leaves, weights)]


def test_plain_calls_stay_in_the_graph(place):
    def products(x, w, ends):
        fp8 = fl.matmul(fl.quantize(x, "e4m3", (1, 128)), fl.quantize(w[0], "e4m3", (128, 128)).T)
        int4 = fl.quantize(w, "uint4", (1, 64))
        again = fl.scaled(int4.values, int4.scales, (1, 64), int4.zeros)
        grouped = fl.grouped_matmul(
            x, again.mT, offsets=ends, epilogue=lambda d, s: d * s / d.shape[1], args={"s": 2.0}
        )
        return fp8, grouped, int4.mT.dequantize("bf16"), fl.quantize(x, "int8", (32, 1)).dequantize()

    w, function = torch.randn(3, 40, 256, device=place).bfloat16(), compiled(products, dynamic=True)
    for rows in (50, 70):
        given = torch.randn(rows, 256, device=place).bfloat16(), w, torch.tensor([9, 9, 44], device=place)
        torch.testing.assert_close(function(*given), products(*given), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("fused", ["nothing", "activation", "epilogue"])
def test_gradients_reach_all_but_the_weight(fused, wrap, place):
    w = fl.quantize(torch.randn(24, 96, device=place), "uint4", (1, 32))
    leaves = [torch.randn(shape, device=place, requires_grad=True) for shape in [(2, 5, 96), (24,), (5, 24)]]

    def ours(x, bias, gain):
        if fused == "epilogue":
            return ft.linear(x, w, bias, epilogue=lambda d, gain: fl.tanh(d / 9) * gain, args={"gain": gain})
        return ft.linear(x, w, bias, "silu" if fused == "activation" else None) * gain

    def reference(x, bias, gain):
        d = F.linear(x, w.dequantize(), bias)
        return {"nothing": d, "activation": F.silu(d), "epilogue": torch.tanh(d / 9)}[fused] * gain

    expected = gradients(reference, leaves)
    torch.testing.assert_close(gradients(wrap(ours), leaves), expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(wrap(ours)(*leaves), expected[0], rtol=1e-4, atol=1e-4)


def test_grouped_and_left_operands_have_gradients(place):
    w, ends = (
        fl.quantize(torch.randn(3, 24, 32, device=place), "int8", (8, 16)),
        torch.tensor([4, 4, 11], device=place),
    )
    x = torch.randn(11, 32, device=place, requires_grad=True)
    for function in (lambda x, w: ft.grouped_matmul(x, w.mT, ends), lambda x, w: ft.matmul(w, x.T)):
        ours, expected = (gradients(lambda x, w=w, f=function: f(x, w), [x]) for w in (w, w.dequantize()))
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def test_scales_have_no_gradient_and_say_so():
    values, scales = torch.ones(4, 8, dtype=torch.int8), torch.ones(4, 1, requires_grad=True)
    y = ft.linear(torch.ones(2, 8), fl.scaled(values, scales, (1, 8)))
    with pytest.raises(fl.ArgumentError, match="have no gradient"):
        y.sum().backward()
    with pytest.raises(fl.ArgumentError, match=r"weight has shape \(4, 8\)"):
        ft.linear(torch.ones(2, 4), fl.scaled(values, scales, (1, 8)))


def test_torch_types_for_fp4_and_e8m0():
    pairs = torch.tensor([[0x21, 0xF8]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    w = fl.scaled(fl.packed(pairs, "e2m1", 1), torch.tensor([[4.0]]).to(torch.float8_e8m0fnu), (1, 32))
    assert w.dequantize(device="cpu").tolist() == [[2, 4, 0, -24]]
