"""Falchion's kernels as PyTorch operators and modules. Importing this imports torch."""
