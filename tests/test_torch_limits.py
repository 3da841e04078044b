"""Oversized calls of the layers are refused in the user's own names and shapes."""

import re

import pytest

import falchion as fl
from falchion.core.problem import MAX_EXTENT

torch = pytest.importorskip("torch")
ft = pytest.importorskip("falchion.torch")


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def gated_mlp(precision, tokens=8, hidden=8, inner=8, outputs=8):
    x, w_gate, w_down = meta(2, tokens // 2, hidden), meta(inner, hidden), meta(outputs, inner)
    ft.gated_mlp(x, w_gate, w_gate, w_down, precision=precision).sum().backward()


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize(
    ("size", "most", "counted"),
    [
        ("tokens", MAX_EXTENT, "tokens"),
        ("hidden", MAX_EXTENT, "columns in x"),
        ("outputs", MAX_EXTENT, "columns in x, and rows in w_down"),
        ("inner", MAX_EXTENT // 2, "rows in w_gate and w_up together"),
    ],
)
def test_gated_mlp(precision, size, most, counted):
    gated_mlp(precision, **{size: most})
    with pytest.raises(fl.ArgumentError, match=rf"^x has shape .* w_down .*at most {MAX_EXTENT} {counted}"):
        gated_mlp(precision, **{size: most + 2})


@pytest.mark.parametrize(
    ("x", "weight", "keywords", "expected"),
    [
        ((8, 2**30), (8, 8, 1), {}, "a padded length of at most"),
        ((1, 8, 9), (8, 8, 3), {"padding": "same", "dilation": 2**29}, "a padded length of at most"),
        ((2**20, 8, 2**11), (8, 8, 1), {"stride": 2}, "positions over the batch"),
        ((2**20, 8, 1), (8, 8, 1), {"padding": 2**10}, "positions over the batch"),
        ((1, 8, 2**23), (8, 8, 2**23), {}, "elements in a filter"),
        ((1, 8, 0), (8, 8, 1), {"padding": 1}, "of at least 1"),
        ((1, 8, 9), (5, 4, 1), {"groups": 2}, "a multiple of groups=2 filters"),
    ],
)
def test_conv1d(x, weight, keywords, expected):
    shapes = re.escape(f"x has shape {x} and weight has shape {weight}")
    with pytest.raises(fl.ArgumentError, match=f"^{shapes}; expected .*{expected}"):
        ft.conv1d(meta(*x), meta(*weight), **keywords)


LAYERS = {
    "gated_mlp": lambda x, w: ft.gated_mlp(x, w, w, w),
    "moe": lambda x, w: ft.moe(x, w[None], w[None, :, :4], x.new_zeros(x.shape[0], 2).long(), x[:, :2]),
    "conv1d": lambda x, w: ft.conv1d(x[:, :, None].expand(-1, -1, 4), w[:, :, None], padding="same"),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_limits_leave_an_exported_batch_unbounded(name, strict):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return LAYERS[name](x, w)

    x, w, dynamic = torch.randn(5, 8), torch.randn(8, 8), ({0: torch.export.Dim("batch")}, None)
    program = torch.export.export(Layer(), (x, w), dynamic_shapes=dynamic, strict=strict)
    torch.testing.assert_close(program.module()(x[:3], w), Layer()(x[:3], w))
