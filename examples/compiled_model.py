"""A residual MLP under torch.compile, with its biases, activation and residual fused into the GEMMs."""

import torch
from torch import nn

import falchion.torch


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = Block(48).to(device), torch.randn(3, 20, 48, device=device)

with torch.no_grad(), falchion.torch.fusion_report() as report:
    y = torch.compile(model, backend="falchion")(x)

print("\n".join(report))
torch.testing.assert_close(y, model(x))
