"""`torch.export` programs and state dicts that were saved with the release load, and give PyTorch's results.

fixtures/write.py has the functions that were exported, under the same names as their references here.
"""

import pytest
from fixtures import RELEASE, contents

import falchion as fl

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def grouped(x, experts, ends):
    return torch.cat([rows @ w for rows, w in zip(x.tensor_split(ends[:-1].tolist()), experts, strict=True)])


def conv_gradients(dy, image, filters):
    geometry = {"padding": 1, "groups": 2}
    return (
        torch.nn.grad.conv2d_input(image.shape, filters, dy, **geometry),
        torch.nn.grad.conv2d_weight(image, filters.shape, dy, **geometry),
    )


def custom_epilogues(x, w, bias, image, filters, experts, ends):
    z = 0.5 * x @ w.T + bias
    return (
        z[:, 0::2] * z[:, 1::2].sigmoid(),
        z.sum(-1),
        F.linear(x, w, bias).relu() ** 2,
        -F.conv2d(image, filters, bias, (2, 1), 1, (1, 2), 2),
        grouped(x, experts, ends).tanh(),
    )


def plain_calls(x, w, bias, image, filters, experts, ends):
    return x @ w.T, *conv_gradients(F.conv2d(image, filters, padding=1, groups=2), image, filters)


def layers(x, w, bias, image, filters, experts, ends):
    z = F.linear(x, w, bias)
    return (
        x @ w.T,
        *(z.relu(), F.gelu(z), F.gelu(z, approximate="tanh"), F.silu(z), z.sigmoid(), z.tanh()),
        F.silu(z) @ w,
        F.conv2d(image, filters, bias, (2, 1), (1, 2), (1, 2), 2).relu(),
        F.conv2d(image, filters, padding=1, groups=2),
        grouped(x, experts, ends),
    )


def inner_operators(x, w, bias, image, filters, experts, ends):
    y, z = F.linear(x, w, bias).sigmoid(), F.conv2d(image, filters, bias, padding=1, groups=2).tanh()
    slope, dx = y * (1 - y), y @ w * x
    return (
        *(y, slope, z, 1 - z * z),
        *(y * slope, (y * slope).sum(0)),
        *(dx, y.T @ x, dx.sum(0)),
        *conv_gradients(z, image, filters),
    )


@pytest.mark.skipif(
    torch.__version__ < contents()["torch"], reason="PyTorch loads no program from a later one"
)
@pytest.mark.parametrize("reference", [custom_epilogues, plain_calls, layers, inner_operators])
def test_an_exported_program(reference):
    import falchion.torch  # noqa: F401 (it registers the operators)

    program = torch.export.load(RELEASE / "programs" / f"{reference.__name__}.pt2")
    inputs, _ = program.example_inputs
    expected = reference(*(x.double() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(program.module()(*inputs), expected, rtol=1e-5, atol=1e-4, check_dtype=False)


def test_state_dicts():
    saved = torch.load(RELEASE / "state_dicts.pt")
    modules = {
        "Linear": fl.torch.Linear(12, 6),
        "Conv2d": fl.torch.Conv2d(4, 6, 3),
        "MLP": fl.torch.MLP(12, 8),
    }
    for name, module in modules.items():
        module.load_state_dict(saved[name])
    x, (w1, b1, w2, b2) = torch.randn(5, 12), saved["MLP"].values()
    torch.testing.assert_close(
        modules["MLP"](x), F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)
    )
