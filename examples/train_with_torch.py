"""Fits a function with a small PyTorch model whose GEMMs, forward and backward, are all Falchion's."""

import os

import torch

import falchion as fl

device = (
    "cuda" if torch.cuda.is_available() and os.environ.get("FALCHION_DEVICE", "cuda") == "cuda" else "cpu"
)
torch.manual_seed(0)
x = torch.randn(64, 16, device=device)
target = torch.tanh(x @ torch.randn(16, 8, device=device) / 4)

model = fl.torch.MLP(16, 32, 8, device=device)
optimiser = torch.optim.Adam(model.parameters(), 0.03)
losses = []
for _ in range(20):
    with torch.autocast(device, torch.bfloat16):
        loss = torch.nn.functional.mse_loss(model(x).float(), target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

assert losses[-1] < losses[0] / 5
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
