"""Small models learn with `fl.torch` exactly as they do with PyTorch's own layers."""

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Transformer(nn.Module):
    def __init__(self, ours):
        super().__init__()
        linear = fl.torch.Linear if ours else nn.Linear
        self.matmul = fl.torch.matmul if ours else torch.matmul
        self.words, self.places = nn.Embedding(19, 16), nn.Parameter(torch.randn(6, 16))
        self.norms = nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16)])
        self.qkv, self.mix = linear(16, 48), linear(16, 16)
        self.mlp = (
            fl.torch.MLP(16, 40)
            if ours
            else nn.Sequential(nn.Linear(16, 40), nn.GELU("tanh"), nn.Linear(40, 16))
        )
        self.head = linear(16, 19, bias=False)

    def forward(self, tokens):
        x = self.words(tokens) + self.places
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = self.matmul(q, k.mT) / 8**0.5 + torch.full((6, 6), -torch.inf).triu(1)
        x = x + self.mix(self.matmul(scores.softmax(-1), v).transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(self.norms[1](x))).mT


class Llama(nn.Module):
    """Two blocks. Ours have the norm and the rotary embedding of each head in an epilogue."""

    def __init__(self, ours):
        super().__init__()
        self.ours, self.words, self.norm = ours, nn.Embedding(19, 32), nn.RMSNorm(32)
        self.blocks = nn.ModuleList(
            nn.ModuleList([nn.RMSNorm(32), nn.Linear(32, 96), nn.RMSNorm(32), fl.torch.GatedMLP(32, 56)])
            for _ in range(2)
        )
        self.gains, self.head = nn.Parameter(torch.ones(2, 6, 16)), nn.Linear(32, 19, bias=False)
        self.angles = torch.arange(6)[:, None, None] * 0.5 ** torch.arange(8)

    def forward(self, tokens, target):
        x = self.words(tokens)
        for (first_norm, qkv, second_norm, mlp), gain in zip(self.blocks, self.gains, strict=True):
            args = {"gain": gain, "angles": self.angles * (torch.arange(6) < 4)[:, None]}  # V is not rotated.
            if self.ours:
                heads = fl.torch.linear(first_norm(x), qkv.weight, qkv.bias, epilogue=rotary, args=args)
            else:
                heads = rotary_by_torch(qkv(first_norm(x)), **args)
            attended = F.scaled_dot_product_attention(*heads.transpose(1, 2).chunk(3, 1), is_causal=True)
            x = x + attended.transpose(1, 2).flatten(2)
            h, (gate, up, down) = second_norm(x), [layer.weight for layer in mlp.children()]
            x = x + (mlp(h) if self.ours else (F.silu(h @ gate.T) * (h @ up.T)) @ down.T)
        if self.ours:
            return fl.torch.linear_cross_entropy(self.norm(x), self.head.weight, target)
        return F.cross_entropy(self.head(self.norm(x)).mT, target)


def rotary(accum, gain, angles):
    heads = fl.reshape(accum, (*accum.shape[:2], 6, 16))
    u, v = fl.split(heads * fl.rsqrt(fl.sum(heads * heads, -1, True) / 16 + 1e-6) * gain, 2, -1)
    return fl.concatenate(
        [u * fl.cos(angles) - v * fl.sin(angles), v * fl.cos(angles) + u * fl.sin(angles)], -1
    )


def rotary_by_torch(z, gain, angles):
    halves = (F.rms_norm(z.unflatten(-1, (6, 16)), (16,), eps=1e-6) * gain).chunk(2, -1)
    turned = torch.complex(*halves) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def cnn(ours):
    def conv(*sizes, **keywords):
        if ours:
            return fl.torch.Conv2d(*sizes, **keywords, activation="relu")
        return nn.Sequential(nn.Conv2d(*sizes, **keywords), nn.ReLU())

    return nn.Sequential(
        conv(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        conv(8, 12, (3, 2), stride=2, groups=2),
        nn.Flatten(),
        (fl.torch.Linear if ours else nn.Linear)(12 * 3 * 4, 5),
    )


def sentences():
    tokens = (torch.randint(19, (8, 1)) + 3 * torch.arange(7)) % 19
    return tokens[:, :-1], tokens[:, 1:]


def images():
    labels = torch.randint(5, (8,))
    return torch.randn(8, 3, 7, 8) + 2 * (torch.arange(8) == labels[:, None, None, None]), labels


@pytest.mark.parametrize(
    ("make_model", "make_batch", "device"),
    [
        (Transformer, sentences, "cpu"),
        (cnn, images, "cpu"),
        (Llama, sentences, "cpu"),
        pytest.param(Llama, sentences, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_same_loss_curve(make_model, make_batch, device, monkeypatch):
    monkeypatch.delenv("FALCHION_DEVICE", raising=False)

    def curve(ours):
        torch.manual_seed(0)
        model = make_model(ours)
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(40):
            x, target = make_batch()
            loss = model(x, target) if make_model is Llama else F.cross_entropy(model(x), target)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    with torch.device(device):
        ours, theirs = list(curve(True)), list(curve(False))
    assert theirs[-1] < theirs[0] / 4
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
