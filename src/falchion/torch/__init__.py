"""Falchion's kernels as PyTorch operators and modules. Importing this imports torch."""

from falchion.torch.backend import fusion_report

__all__ = ["fusion_report"]
