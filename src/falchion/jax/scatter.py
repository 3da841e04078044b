"""The steps of `Scatter`, on JAX's arrays."""

from typing import Any

import jax.numpy as jnp

from falchion.core.tensor import Tensor
from falchion.fusion.recipe import record
from falchion.fusion.views import Shape
from falchion.jax.calls import Call
from falchion.ops.grouped import GROUPED_MATMUL
from falchion.ops.scatter import Scatter


class JaxScatter(Scatter):
    def placed(self, x: Any, view: Tensor, shape: Shape) -> Any:
        indices = jnp.indices(x.shape[len(shape) - 1 :])
        at = sum((i * stride for i, stride in zip(indices, view.strides, strict=True)), view.offset)
        return jnp.zeros_like(x, shape=shape).at[..., at].set(x, unique_indices=True)

    def sums_by_index(self, x: Any, index: Any, size: int) -> Any:
        """XLA's scatter would add with atomics, in another order on every run."""
        return self.masked(x, index.astype(int).clip(0, size - 1) == jnp.arange(size)[:, None]).sum(1)

    def column_sums(self, x: Any, offsets: Any) -> Any:
        unrounded = record(lambda accum: accum.astype(jnp.promote_types(x.dtype, "float32")))
        return Call(GROUPED_MATMUL, unrounded)(jnp.ones_like(x, shape=(1, len(x))), x, offsets)[0]

    def is_before(self, x: Any, offsets: Any) -> Any:
        return jnp.arange(len(x)) < offsets[:, None]

    def masked(self, x: Any, mask: Any) -> Any:
        return jnp.where(mask, x, 0)
