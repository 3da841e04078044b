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


@pytest.mark.parametrize(("make_model", "make_batch"), [(Transformer, sentences), (cnn, images)])
def test_the_same_loss_curve(make_model, make_batch, monkeypatch):
    monkeypatch.delenv("FALCHION_DEVICE", raising=False)

    def curve(ours):
        torch.manual_seed(0)
        model = make_model(ours)
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(40):
            x, target = make_batch()
            loss = F.cross_entropy(model(x), target)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours, theirs = list(curve(True)), list(curve(False))
    assert theirs[-1] < theirs[0] / 4
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
