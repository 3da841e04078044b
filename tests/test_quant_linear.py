"""`QuantLinear` and `quantize_`. The checkpoints come from AutoGPTQ's and AutoAWQ's own packers."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
from helpers import gpu_torch

import falchion as fl

torch = pytest.importorskip("torch")
ft = pytest.importorskip("falchion.torch")
nn, F = torch.nn, torch.nn.functional
FIXTURES = Path(__file__).parent / "fixtures"


def checkpoint(name, place="cpu"):
    with np.load(FIXTURES / "checkpoints-4bit.npz") as arrays:
        pairs = ((key.partition("."), x) for key, x in arrays.items())
        return {key: torch.from_numpy(x).to(place) for (own, _, key), x in pairs if own == name}


def weight_of(layer):
    """As the layer applies it."""
    eye = torch.eye(layer.in_features, device=layer.qweight.device)
    return (layer(eye) - layer(0 * eye)).T


def small_model(place, dtype=torch.float32):
    layers = nn.Linear(64, 96), nn.GELU(), ft.Linear(96, 33, activation="tanh"), nn.Linear(33, 8, bias=False)
    return nn.Sequential(*layers).to(place, dtype)


@pytest.mark.parametrize("name", ["gptq", "reordered", "awq"])
def test_checkpoints_give_the_weights_that_were_packed(name, place):
    tensors = checkpoint(name, place)
    weight = tensors.pop("weight")
    layer = (ft.QuantLinear.from_awq if name == "awq" else ft.QuantLinear.from_gptq)(**tensors)
    torch.testing.assert_close(weight_of(layer), weight, rtol=0, atol=1e-6)
    x = torch.randn(2, 5, layer.in_features, device=place, dtype=torch.float16)
    expected = F.linear(x.double(), weight.half().double(), tensors["bias"].double())
    torch.testing.assert_close(layer.half()(x).double(), expected, rtol=2e-3, atol=2e-3)
    assert (layer.order is not None) == (name == "reordered")


def test_gptq_without_g_idx_in_its_second_format_and_with_uneven_groups(place):
    tensors = checkpoint("gptq", place)
    qweight, qzeros, scales, weight = (tensors[key] for key in ("qweight", "qzeros", "scales", "weight"))
    second = ft.QuantLinear.from_gptq(qweight, qzeros + 0x11111111, scales, checkpoint_format="gptq_v2")
    torch.testing.assert_close(weight_of(second), weight, rtol=0, atol=1e-6)

    # A shard of a reordered layer has groups of any length.
    tensors = checkpoint("reordered", place)
    shard = ft.QuantLinear.from_gptq(
        tensors["qweight"][:9], tensors["qzeros"], tensors["scales"], tensors["g_idx"][:72]
    )
    torch.testing.assert_close(weight_of(shard), tensors["weight"][:, :72], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"qweight": x["qweight"].long()}, "qweight is torch.int64"),
        (lambda x: {"qweight": checkpoint("awq")["qweight"]}, "expected GPTQ's"),
        (lambda x: {"qzeros": x["qzeros"].repeat(1, 2)}, "4 bits for each"),
        (lambda x: {"g_idx": x["g_idx"] + 1}, "groups from 0 to 2"),
        (lambda x: {"g_idx": None, "qweight": x["qweight"][:18]}, "expected a g_idx"),
        (lambda x: {"bias": x["bias"][1:]}, "bias is"),
    ],
)
def test_bad_checkpoints(change, message):
    tensors = {key: x for key, x in checkpoint("gptq").items() if key != "weight"}
    with pytest.raises(fl.Error, match=message):
        ft.QuantLinear.from_gptq(**tensors | change(tensors))


@pytest.mark.parametrize(("dtype", "steps"), [("int4", 7), ("uint4", 7.5), ("int8", 127), ("e4m3", 8)])
def test_a_layer_is_rounded_to_nearest(dtype, steps, place):
    layer = nn.Linear(101, 24, device=place)
    quantised = ft.QuantLinear.from_linear(layer, dtype, 32)
    assert (weight_of(quantised) - layer.weight).abs().max() <= 0.501 * layer.weight.abs().max() / steps
    assert not list(filter(lambda x: x.requires_grad, quantised.parameters()))
    assert quantised.bfloat16().qweight.dtype is torch.uint8


def test_a_quantised_model_compiles_and_passes_gradients(place):
    model = small_model(place)
    reference = copy.deepcopy(model)
    assert ft.quantize_(model, "uint4", 32) is model and all(
        type(model[i]) is ft.QuantLinear for i in (0, 2, 3)
    )
    for i in (0, 2, 3):
        weights = model[i].weight.dequantize()
        reference[i].weight.data = weights[:, : reference[i].in_features]
    x = torch.randn(3, 7, 64, device=place, requires_grad=True)
    expected = reference(x)
    for run in (model, torch.compile(model, fullgraph=True)):
        torch.testing.assert_close(y := run(x), expected, rtol=1e-4, atol=1e-5)
        gradients = (torch.autograd.grad(z.square().sum(), x, retain_graph=True) for z in (y, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint4", "e4m3"])
def test_repeated_inference_gives_the_bits_of_linear(dtype, place):
    """The layers have one layout, and so share a prepared call."""
    for _ in range(2):
        layer = ft.Linear(64, 24, activation="gelu").to(place, torch.bfloat16)
        layer, x = ft.QuantLinear.from_linear(layer, dtype, 32), torch.randn(2, 3, 64).to(layer.weight)
        assert torch.equal(layer(x), ft.linear(x, layer.weight, layer.bias, "gelu"))
    with pytest.raises(fl.ArgumentError, match=r"x has shape \(2, 3, 63\)"):
        layer(x[..., 1:])


def test_which_layers_are_replaced():
    shared, model = nn.Linear(8, 8), nn.Module()
    model.embedding, model.head = nn.Embedding(5, 8), nn.Linear(8, 5)
    model.head.weight = model.embedding.weight
    model.blocks = nn.ModuleList(
        [nn.Sequential(shared, nn.Linear(8, 8)), nn.Sequential(shared, nn.Linear(8, 8))]
    )
    model.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(1, 3, 8)
    with torch.no_grad():
        expected = model.encoder(x)
        ft.quantize_(model, "int8", skip="1.1")
        torch.testing.assert_close(model.encoder(x), expected, rtol=0, atol=0.05)
    names = [name for name, x in model.named_modules(remove_duplicate=False) if type(x) is ft.QuantLinear]
    assert names == ["blocks.0.0", "blocks.0.1", "blocks.1.0", "encoder.linear1", "encoder.linear2"]
    assert model.blocks[0][0] is model.blocks[1][0]
    for arguments, message in [
        ({"skip": "haed"}, "'haed'"),
        ({"group": 7}, "group is 7"),
        ({"dtype": "nf3"}, "nf3"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            ft.quantize_(model, **arguments)


def test_hooks_adapters_and_models_without_layers_are_not_passed_over(caplog):
    model = nn.ModuleDict({"base": nn.Linear(8, 8), "lora_A": nn.Linear(8, 2), "hooked": nn.Linear(8, 8)})
    model.hooked.register_forward_hook(lambda *call: None)
    with pytest.raises(fl.ArgumentError, match="hooked has a hook"):
        ft.quantize_(model)
    assert type(model.base) is nn.Linear
    ft.quantize_(model, skip="hooked")
    assert [type(x) for x in model.values()] == [ft.QuantLinear, nn.Linear, nn.Linear]
    assert "no nn.Linear" not in caplog.text
    ft.quantize_(nn.Sequential(nn.ReLU()))
    assert "no nn.Linear to replace in Sequential" in caplog.text
    with pytest.raises(fl.ArgumentTypeError, match="dequantize"):
        F.linear(torch.ones(8), model.base.weight)
    with pytest.raises(AttributeError, match="'data' was asked of a QuantLinear's weight"):
        _ = model.base.weight.data


def test_converting_a_layer_leaves_fp8_scales_alone():
    layer, x = nn.Linear(256, 8, dtype=torch.float16), torch.randn(3, 256).half()
    nn.init.normal_(layer.weight, std=0.002)
    layer = ft.QuantLinear.from_linear(layer, "e5m2")
    assert torch.equal(layer(x), layer.half()(x)) and layer.to("meta").scales.dtype is torch.float32


def test_a_checkpoint_loads_into_a_model_quantised_on_the_meta_device():
    saved, x = ft.quantize_(small_model("cpu"), "uint4", 32), torch.randn(3, 64)
    model = ft.quantize_(small_model("meta"), "uint4", 32)
    model.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(model(x), saved(x))


def test_the_state_dict_is_a_stored_format():
    """Version 1, written out by hand. It must load in every later release."""
    state = {
        "qweight": torch.tensor([[0x21, 0xF0], [0x38, 0x07]], dtype=torch.uint8),
        "scales": torch.tensor([[1.0, 0.5], [2.0, 4.0]]),
        "zeros": torch.tensor([[1, 2], [0, 7]], dtype=torch.uint8),
        "order": torch.tensor([3, 0, 1, 2]),
        "bias": torch.tensor([0.25, 0.75]),
        "format": torch.tensor([1, 1, 1, 2, 4]),
    }
    layer = ft.QuantLinear.from_linear(nn.Linear(4, 2), "uint4", 2)
    layer.load_state_dict(state)
    assert weight_of(layer).tolist() == [[1, -1, 6.5, 0], [6, 0, -28, 16]]
    torch.save(layer.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(dict(torch.load(io.BytesIO(file.getvalue()))), state, rtol=0, atol=0)
    for other in ([2, 1, 1, 2, 4], [1, 0, 1, 2, 4]):
        with pytest.raises(fl.ArgumentError, match="format is"):
            layer.load_state_dict(state | {"format": torch.tensor(other)})


def test_a_layer_from_any_scaled_operand():
    pairs, exponents = (
        torch.randint(256, (6, 32), dtype=torch.uint8),
        torch.randint(120, 130, (6, 2), dtype=torch.uint8),
    )
    weight = fl.scaled(fl.packed(pairs, "e2m1", 1), exponents, (1, 32))
    torch.testing.assert_close(weight_of(ft.QuantLinear(weight)), weight.dequantize(), rtol=0, atol=0)
    with pytest.raises(fl.ArgumentError, match="packed along its inputs"):
        ft.QuantLinear(weight.T)


def test_lora_adapters_train_on_it(place):
    peft = pytest.importorskip("peft")
    model = ft.quantize_(small_model(place), group=32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["0", "3"]))
    x, target = torch.randn(16, 64, device=place), torch.randn(16, 8, device=place)
    optimiser, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.03), []
    for _ in range(30):
        optimiser.zero_grad()
        (loss := F.mse_loss(model(x), target)).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.3 * losses[0]
    with pytest.raises(AttributeError):  # A merge must not pass for done.
        model.merge_adapter()


@pytest.mark.gpu
def test_a_quantised_model_runs_in_cuda_graphs():
    gpu_torch()
    model = ft.quantize_(small_model("cuda", torch.bfloat16), "uint4", 32)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    x, graph = torch.randn(4, 64, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(4):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, model(x), rtol=0, atol=0)
        torch.testing.assert_close(compiled(x), y, rtol=0.02, atol=0.02)


def test_a_language_model_compiles_and_generates(place):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).to(place).eval()
    ids = torch.randint(3, 99, (2, 9), device=place)
    with torch.no_grad():
        before = model(ids).logits
        after = ft.quantize_(model, "int8", 32)(ids).logits
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(ids, use_cache=False).logits
    assert 0 < (after - before).norm() < 0.02 * before.norm()
    torch.testing.assert_close(compiled, after)
    assert torch.equal(model.generate(ids, max_new_tokens=2, do_sample=False)[:, 9], after[:, -1].argmax(-1))
