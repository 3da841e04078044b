"""Falchion's kernels as JAX functions, under `jit`, `grad` and `vmap`. Importing this imports JAX."""

from falchion.jax import batching, gradients  # noqa: F401
from falchion.jax.functions import conv2d, grouped_matmul, matmul

__all__ = ["conv2d", "grouped_matmul", "matmul"]
