"""`gated_mlp` and `linear_cross_entropy`, against PyTorch's autograd in f64."""

import math
from functools import partial

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("fresh_torch"),
]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
# For each element, as a share of the largest. Every stage rounds to the tensors' type.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
ACTIVATIONS = {
    None: lambda z: z,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    **{name: getattr(F, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
}


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    values = [torch.randn(shape) / (math.sqrt(shape[-1]) if at else 1) for at, shape in enumerate(shapes)]
    return [x.to("cuda" if device == "cuda" else "cpu", dtype).requires_grad_() for x in values]


def with_gradients(function, inputs):
    y = function(*inputs)
    dy = (torch.arange(y.numel()) % 7 / 4 - 0.625).reshape(y.shape).to(y)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)


def check(ours, reference, inputs, dtype=None):
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    for got, expected in zip(with_gradients(ours, inputs), with_gradients(reference, exact), strict=True):
        largest = expected.nan_to_num().abs().max().item() if expected.numel() else 0
        allowed = TOLERANCES[dtype or inputs[0].dtype] * largest
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=allowed, equal_nan=True)


def gated(x, w_gate, w_up, w_down, activation="silu"):
    return F.linear(ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def gated_inputs(rows=(3, 7), hidden=16, inner=40, **keywords):
    return leaves((*rows, hidden), (inner, hidden), (inner, hidden), (hidden + 8, inner), **keywords)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp_with_each_activation(activation):
    ours, theirs = (partial(x, activation=activation) for x in (fl.torch.gated_mlp, gated))
    inputs = gated_inputs()
    check(ours, theirs, inputs)
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("rows", [(3, 7), (150,)], ids=["apart", "joined"])
def test_gated_mlp_in_kernels(rows, kernel_device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    check(fl.torch.gated_mlp, gated, gated_inputs(rows, dtype=torch.bfloat16, device=kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "sizes", [((5, 811), 520, 1416), ((1,), 256, 1000), ((700,), 77, 131), ((5000,), 256, 704)]
)
def test_gated_mlp_at_size(sizes, dtype):
    check(fl.torch.gated_mlp, gated, gated_inputs(*sizes, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("rows", [(), (0,), (2, 1, 3), (2, 70)])
@pytest.mark.parametrize("wanted", ["1000", "0100", "0010", "0001", "1111"])
def test_gated_mlp_with_frozen_tensors(wanted, rows):
    inputs = [x.requires_grad_(on == "1") for x, on in zip(gated_inputs(rows), wanted, strict=True)]
    check(fl.torch.gated_mlp, gated, inputs)


def test_the_module_loads_a_llama_mlp_and_calls_hooked_layers():
    x, *weights = gated_inputs(hidden=16, inner=24)
    weights[2] = weights[2][:16]
    module = fl.torch.GatedMLP(16, 24, activation="gelu", dtype=torch.float64)
    names = [f"{name}_proj.weight" for name in ("gate", "up", "down")]
    module.load_state_dict(dict(zip(names, weights, strict=True)))
    torch.testing.assert_close(module(x), gated(x, *weights, "gelu"))
    torch.testing.assert_close(torch.fx.symbolic_trace(module)(x), module(x))
    module.up_proj.register_forward_hook(lambda layer, x, y: 2 * y)
    torch.testing.assert_close(module(x), 2 * gated(x, *weights, "gelu"))


def cross_entropy(x, weight, target, bias=None, softcap=None, rounded_to=torch.float64, **keywords):
    z = F.linear(x, weight, bias)
    z = z + (z.to(rounded_to) - z).detach().nan_to_num()
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    loss = F.cross_entropy(z.reshape(-1, len(weight)), target.flatten().long(), **keywords)
    return loss.reshape(target.shape) if keywords.get("reduction") == "none" else loss


def loss_inputs(rows=(5, 7), hidden=8, words=83, **keywords):
    inputs = leaves((*rows, hidden), (words, hidden), (words,), **keywords)
    target = torch.randint(words, rows, device=inputs[0].device)
    return inputs, target.masked_fill(torch.rand(rows, device=target.device) < 0.2, -100)


def check_loss(inputs, target, wrap=lambda f: f, dtype=None, **options):
    def given(function, **more):
        return lambda x, weight, bias=None: function(x, weight, target, bias, **options, **more)

    reference = given(cross_entropy, rounded_to=dtype or inputs[0].dtype)
    check(wrap(given(fl.torch.linear_cross_entropy)), reference, inputs, dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 1.5, "label_smoothing": 1}])
def test_the_loss_and_its_gradients(options, reduction):
    inputs, target = loss_inputs()
    check_loss(inputs, target, reduction=reduction, **options)
    check_loss(inputs[:2], target.abs().int() % 5, ignore_index=3, reduction=reduction, **options)


def test_the_loss_in_kernels(kernel_device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    check_loss(*loss_inputs(dtype=torch.bfloat16, device=kernel_device), softcap=2, label_smoothing=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("sizes", [((3, 1500), 264, 5003), ((70,), 1032, 32000)])
def test_the_loss_at_size_gives_the_same_bits_again(sizes, dtype):
    inputs, target = loss_inputs(*sizes, dtype=dtype, device="cuda")
    check_loss(inputs[:2], target, reduction="sum")
    check_loss(inputs, target, reduction="none", softcap=3.0, label_smoothing=0.2)
    runs = [
        with_gradients(lambda x, w, b: fl.torch.linear_cross_entropy(x, w, target, b), inputs) for _ in "12"
    ]
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_the_loss_holds_a_quarter_of_the_logits():
    (x, weight, _), target = loss_inputs((8192,), 128, 50257, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fl.torch.linear_cross_entropy(x, weight, target).backward()
    assert torch.cuda.max_memory_allocated() - before < 0.33 * 8192 * 50257 * 2


@pytest.mark.parametrize("tokens", [2, 3, 15, 16, 33])
def test_no_batch_is_held_whole(tokens, monkeypatch):
    heights = []

    def matmul(a, b, **keywords):
        heights.extend([len(a)] if b.shape == (8, 83) else [])
        return fl.matmul(a, b, **keywords)

    monkeypatch.setattr("falchion.torch.cross_entropy.matmul", matmul)
    check_loss(*loss_inputs((tokens,)), reduction="sum")
    assert sum(heights) == tokens and max(heights) <= (tokens + 1) // 2


@pytest.mark.parametrize("power", [7, 20, 45, 110])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_huge_logits_with_ties_and_masked_words(device, dtype, power):
    check_huge_logits(device, dtype, power)


def test_huge_logits_in_kernels(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    check_huge_logits("cpu", torch.bfloat16, 110)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"softcap": 2.0**30}], ids=str)
def test_equal_logits_of_any_size_lose_the_logarithm_of_their_number(options, dtype, where):
    like = {"dtype": dtype, "device": "cuda" if where == "cuda" else "cpu"}
    x, weight, target = torch.zeros(4, 8, **like), torch.zeros(150, 8, **like), torch.arange(4)
    for logit in (1.2345678e7, -1.2345e30, 3e38):
        bias = torch.full((150,), logit, **like)
        loss = fl.torch.linear_cross_entropy(x, weight, target.to(x.device), bias, **options)
        assert loss.item() == pytest.approx(math.log(150), rel=1e-6)


def check_huge_logits(device, dtype, power):
    (x, weight, bias), _ = loss_inputs((6, 6), dtype=dtype, device=device)
    with torch.no_grad():  # Small integers make the sums exact, and each word has a double.
        x.copy_(x.round() * 2.0**power), weight.copy_(weight.mul(3).round())
        weight[35:70] = weight[:35]
        bias.zero_()[70:] = -math.inf
    logits = F.linear(x.double(), weight.double(), bias.double())
    # The loss of a best word is the logarithm of the number of ties, which a wrong word's would hide.
    for target in (logits.argmax(-1), torch.randint(70, (6, 6), device=x.device)):
        ours, theirs = (partial(f, target=target) for f in (fl.torch.linear_cross_entropy, cross_entropy))
        check(partial(ours, bias=bias.detach()), partial(theirs, bias=bias.detach().double()), [x, weight])


@pytest.mark.parametrize("rows", [(), (0,), (1,)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_few_tokens_and_none_that_count(rows, reduction):
    inputs, target = loss_inputs(rows)
    check_loss(inputs, target.abs() % 83, reduction=reduction)
    check_loss(inputs, torch.full_like(target, -100), reduction=reduction)


@pytest.mark.parametrize("wanted", ["100", "010", "001"])
def test_the_loss_with_frozen_tensors(wanted):
    inputs, target = loss_inputs()
    check_loss([x.requires_grad_(on == "1") for x, on in zip(inputs, wanted, strict=True)], target)


@pytest.mark.parametrize("wrong", [83, -1, 2**32 + 5])
def test_a_target_out_of_range_gives_nan(wrong):
    (x, weight, _), target = loss_inputs()
    target[1, 2] = wrong
    losses = fl.torch.linear_cross_entropy(x, weight, target, reduction="none")
    assert torch.equal(losses.isnan(), target == wrong)
    loss = fl.torch.linear_cross_entropy(x, weight, target)
    assert loss.isnan() and torch.autograd.grad(loss, weight)[0].isnan().all()


def test_losses_can_be_masked_in_place():
    inputs, target = loss_inputs()

    def masked(loss):
        return lambda x, weight, bias: loss(x, weight, target, bias, reduction="none").mul_(target % 2)

    check(masked(fl.torch.linear_cross_entropy), masked(cross_entropy), inputs)


def test_a_masked_word_makes_a_smoothed_loss_infinite():
    (x, weight, bias), target = loss_inputs()
    bias = bias.detach().index_fill(0, torch.tensor([82]), -math.inf)
    assert (
        fl.torch.linear_cross_entropy(x, weight, target.clamp(max=9), bias, label_smoothing=0.6) == math.inf
    )


def test_a_second_backward_pass_gives_the_gradient_again():
    (x, weight, _), target = loss_inputs()
    loss = fl.torch.linear_cross_entropy(x, weight, target)
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    expected = torch.autograd.grad(4 * cross_entropy(x, weight, target), (x, weight))
    torch.testing.assert_close((x.grad, weight.grad), expected)


@pytest.mark.parametrize(("reduction", "gemms"), [("mean", 3), ("none", 4)])
def test_the_count_of_gemms(reduction, gemms):
    (x, weight, _), target = loss_inputs()
    with FlopCounterMode(display=False) as counter:
        fl.torch.linear_cross_entropy(x, weight, target, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == gemms * 2 * target.numel() * weight.numel()


def test_loss_scaling_comes_before_f16_can_underflow():
    (x, weight, _), target = loss_inputs((2048,), words=4000, dtype=torch.float16)
    (got,) = torch.autograd.grad(fl.torch.linear_cross_entropy(x, weight, target) * 2**16, weight)
    (expected,) = torch.autograd.grad(cross_entropy(x.double(), weight.double(), target) * 2**16, weight)
    rare = ~torch.isin(torch.arange(4000), target)  # Their gradients are sums of tiny probabilities.
    torch.testing.assert_close(
        got[rare], expected[rare], rtol=0, atol=2**-8 * expected[rare].abs().max().item()
    )


TOOLS = {
    "checkpoint": lambda f: partial(checkpoint, f, use_reentrant=False),
    "compile": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "dynamic": partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_under_pytorchs_tools(tool):
    layer = TOOLS[tool](fl.torch.gated_mlp)
    check(layer, gated, gated_inputs())
    check(layer, gated, gated_inputs((2, 70)))
    check_loss(*loss_inputs(), wrap=TOOLS[tool], label_smoothing=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "falchion"])
def test_compiled_on_the_gpu(backend):
    compiled = partial(torch.compile, fullgraph=True, backend=backend)
    check(compiled(fl.torch.gated_mlp), gated, gated_inputs((200,), 64, dtype=torch.bfloat16, device="cuda"))
    check_loss(*loss_inputs((200,), 32, dtype=torch.bfloat16, device="cuda"), wrap=compiled)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_under_autocast(device):
    wrap = torch.autocast(device, torch.bfloat16)
    inputs = gated_inputs(dtype=torch.float32, device=device)
    check(wrap(fl.torch.gated_mlp), gated, inputs, torch.bfloat16)
    assert wrap(fl.torch.gated_mlp)(*inputs).dtype is torch.bfloat16
    check_loss(*loss_inputs(dtype=torch.float32, device=device), wrap=wrap, dtype=torch.bfloat16)


def test_bad_input_is_named():
    (x, w_gate, w_up, w_down), ((y, weight, bias), target) = gated_inputs(), loss_inputs()
    loss = partial(fl.torch.linear_cross_entropy, y, weight)
    for call, message in [
        (lambda: fl.torch.gated_mlp(x, w_gate, w_up[1:], w_down), r"w_up \(39, 16\)"),
        (lambda: fl.torch.gated_mlp(x, w_gate, w_up, w_down.T), r"w_down \(40, 24\)"),
        (lambda: fl.torch.gated_mlp(x, w_gate, w_up.float(), w_down), "w_up has type torch.float32"),
        (lambda: fl.torch.gated_mlp(x, w_gate, w_up, w_down, "swiglu"), "activation is 'swiglu'"),
        (lambda: loss(target.T), r"target has shape \(7, 5\); expected \(5, 7\)"),
        (lambda: loss(target.double()), "target has type torch.float64"),
        (lambda: loss(target.tolist()), "target is a list"),
        (lambda: loss(target, bias[1:]), "bias has shape"),
        (lambda: loss(target, reduction="Mean"), "reduction is 'Mean'"),
        (lambda: loss(target, ignore_index=None), "ignore_index is None"),
        (lambda: loss(target, label_smoothing=1.5), "label_smoothing is 1.5"),
        (lambda: loss(target, softcap=0), "softcap is 0"),
        (lambda: torch.autograd.grad(loss(target), y, create_graph=True), "cannot itself be differentiated"),
    ]:
        with pytest.raises(fl.Error, match=message):
            call()
