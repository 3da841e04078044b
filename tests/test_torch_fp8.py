"""`precision="fp8"`, against PyTorch's own layers around a GEMM that rounds its operands by blocks."""

import functools

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
ft = pytest.importorskip("falchion.torch")
from falchion.torch.gated import GatedMLP, gated_mlp  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def rounded(x, height=1):
    """To e4m3, with a scale for each `height` x 128."""
    m, n = x.shape
    blocks = (
        F.pad(x.float(), (0, -n % 128, 0, -m % height)).unflatten(1, (-1, 128)).unflatten(0, (-1, height))
    )
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).clamp(2.0**-126)
    return ((blocks / scales).to(torch.float8_e4m3fn).double() * scales).flatten(2).flatten(0, 1)[:m, :n]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (rounded(x) @ rounded(w, 128).T).float()

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return rounded(dy) @ rounded(w, 128), rounded(dy.T) @ rounded(x.T, 128).T


def layer(x, w, bias=0):
    return Product.apply(x.flatten(0, -2), w).unflatten(0, x.shape[:-1]) + bias


def gate(accum, other):
    return fl.tanh(accum) * other


# Ours, the reference, and the shapes of all but x, for the sizes H and F.
LAYERS = {
    "linear": (ft.linear, layer, ["FH"]),
    "linear with all": (
        lambda x, w, b, other, **keywords: ft.linear(
            x, w, b, "silu", epilogue=gate, args={"other": other}, **keywords
        ),
        lambda x, w, b, other: F.silu(layer(x, w, b)).tanh() * other,
        ["FH", "F", "F"],
    ),
    "linear with gelu": (
        functools.partial(ft.linear, activation="gelu"),
        lambda x, w, b: F.gelu(layer(x, w, b)),
        ["FH", "F"],
    ),
    "mlp": (
        ft.mlp,
        lambda x, w1, b1, w2, b2: layer(F.gelu(layer(x, w1, b1), approximate="tanh"), w2, b2),
        ["FH", "F", "HF", "H"],
    ),
    "gated": (
        gated_mlp,
        lambda x, gate, up, down: layer(F.silu(layer(x, gate)) * layer(x, up), down),
        ["FH", "FH", "HF"],
    ),
}


def leaves_for(name, place, tokens, hidden, inner):
    """Tokens differ widely in size, so that a scale in the wrong place shows."""
    sizes = {"H": hidden, "F": inner}
    shapes = [[sizes[axis] for axis in axes] for axes in LAYERS[name][2]]
    x = torch.randn(*tokens, hidden) * torch.rand(*tokens, 1) * 2
    return [leaf.to(place).requires_grad_() for leaf in (x, *(torch.randn(s) / s[-1] ** 0.5 for s in shapes))]


def results(function, leaves):
    y = function(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], dy)]


def assert_alike(got, expected, share=0.01):
    """Rounding to e4m3 moves a result by about 4%. Here only the values near a tie may differ."""
    for own, other in zip(got, expected, strict=True):
        error, typical = (own - other).detach().abs(), other.detach().square().mean().sqrt()
        assert own.shape == other.shape and error.square().mean().sqrt() <= share * typical
        assert (error <= 25 * share * (typical + other.abs())).all()


@pytest.mark.parametrize("sizes", [((3, 50), 136, 256), ((37,), 50, 140)], ids=["whole blocks", "ragged"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_result_and_every_gradient(name, sizes, place):
    (ours, reference, _), leaves = LAYERS[name], leaves_for(name, place, *sizes)
    ours, share = functools.partial(ours, precision="fp8"), 0.01 if place == "cuda" else 0.002
    assert_alike(got := results(ours, leaves), results(reference, leaves), share)
    with torch.no_grad():
        assert_alike([ours(*leaves)], got[:1], share)


def test_the_kernels_quantise_in_their_epilogues(monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", "emulator")
    torch.manual_seed(22)
    leaves, before = leaves_for("gated", "cpu", (20,), 32, 256), fl.stats().launches
    with torch.no_grad():
        assert_alike([gated_mlp(*leaves, precision="fp8")], [LAYERS["gated"][1](*leaves)])
    assert fl.stats().launches - before == 3 + 4  # The GEMMs, and a pass for x and for each weight.


@pytest.mark.parametrize("name", ["linear with gelu", "mlp", "gated"])
def test_any_one_leaf_may_train_alone(name, place):
    ours, leaves = functools.partial(LAYERS[name][0], precision="fp8"), leaves_for(name, place, (9,), 24, 128)
    y, *gradients = results(ours, leaves)
    for at, gradient in enumerate(gradients):
        alone = [x.detach().requires_grad_(i == at) for i, x in enumerate(leaves)]
        assert_alike(results(ours, alone), [y, gradient], 0.002)


@pytest.mark.parametrize("name", ["linear with all", "mlp", "gated"])
def test_it_compiles_for_any_number_of_tokens(name, place):
    def ours(*leaves):
        return LAYERS[name][0](*leaves, precision="fp8")

    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    for position, tokens in enumerate((6, 11)):
        leaves = leaves_for(name, place, (2, tokens), 16, 128)
        torch._dynamo.mark_dynamic(leaves[0], 1)
        with torch._dynamo.config.patch(error_on_recompile=bool(position)):
            torch.testing.assert_close(results(compiled, leaves), results(ours, leaves))


@pytest.mark.parametrize("name", LAYERS)
def test_no_tokens(name, place):
    y, *gradients = results(
        functools.partial(LAYERS[name][0], precision="fp8"), leaves_for(name, place, (0,), 16, 128)
    )
    assert not len(y) and not any(x.any() for x in gradients)


def test_modules_take_f32_weights_beside_16_bit_activations(place):
    model = nn.Sequential(
        ft.Linear(8, 16, precision="FP8"), ft.MLP(16, 128, precision="fp8"), GatedMLP(16, 24, precision="fp8")
    ).to(place)
    x = torch.randn(5, 8, device=place)
    with torch.autocast(place, torch.bfloat16):
        y = model(x)
    assert y.dtype is torch.bfloat16 and torch.equal(y, model(x.bfloat16()))
    assert torch.equal(y, torch.fx.symbolic_trace(model)(x.bfloat16())) and "precision=fp8" in repr(model)
    y.sum().backward()
    gradient = model[0].weight.grad
    assert gradient.dtype is torch.float32 and not torch.equal(gradient, gradient.bfloat16().float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ft.linear(x, x, precision="fp4"), "precision is 'fp4'"),
        (lambda x: ft.Linear(3, 3, precision=True), "precision is True"),
        (lambda x: ft.linear(x, x.double(), precision="fp8"), "weight has type torch.float64"),
        (lambda x: ft.linear(x, x.T, precision="fp8"), r"weight has shape \(4, 2\)"),
        (lambda x: ft.linear(x, fl.quantize(x, "int8", (1, 4)), precision="fp8"), "weight is a Scaled"),
        (lambda x: ft.mlp(x, x, x[0], x.T, None, precision="fp8"), r"bias has shape \(4,\)"),
        (lambda x: gated_mlp(x, x, x, x, precision="fp8"), r"w_down \(2, 4\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fl.Error, match=message):
        call(torch.ones(2, 4))


class LanguageModel(nn.Module):
    """It predicts a token from the two before."""

    def __init__(self, precision):
        super().__init__()
        self.words, self.norm = nn.Embedding(32, 32), nn.RMSNorm(64)
        self.gated, self.mlp = GatedMLP(64, 128, precision=precision), ft.MLP(64, 128, precision=precision)
        self.head = ft.Linear(64, 32, precision=precision)

    def forward(self, pairs):
        x = self.words(pairs).flatten(1)
        x = x + self.gated(x)
        return self.head(self.norm(x + self.mlp(x)))


def test_a_small_model_trains_to_within_two_percent_of_bf16(place):
    chances = (3 * (torch.randn(32, 1, 32) + torch.randn(1, 32, 32)).abs()).softmax(-1).to(place)

    def loss_of(model, pairs):
        with torch.autocast(place, torch.bfloat16):
            return F.cross_entropy(model(pairs).float(), chances[pairs[:, 0], pairs[:, 1]])

    def trained(precision):
        torch.manual_seed(0)
        model, every = LanguageModel(precision).to(place), torch.cartesian_prod(*[torch.arange(32)] * 2)
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 120)
        for _ in range(120):
            optimiser.zero_grad()
            loss_of(model, torch.randint(32, (128, 2)).to(place)).backward()
            optimiser.step()
            schedule.step()
        return loss_of(model, every.to(place)).item()

    bf16, fp8 = trained(None), trained("fp8")
    print(f"loss in bf16 {bf16:.4f}, in fp8 {fp8:.4f}")
    assert fp8 != bf16 and abs(fp8 / bf16 - 1) < 0.02
    assert bf16 < 0.6 * torch.tensor(32.0).log()  # It has learned: guessing would score log 32.
