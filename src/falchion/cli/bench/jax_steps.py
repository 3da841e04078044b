"""`fl.jax` beside XLA, jitted and by the wall clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import falchion as fl

_ROUNDS = 15


def _our_mlp(x: Any, w1: Any, bias: Any, w2: Any) -> Any:
    hidden = fl.jax.matmul(x, w1, epilogue=lambda z, b: fl.gelu(z + b, "tanh"), args={"b": bias})
    return fl.jax.matmul(hidden, w2)


def _their_mlp(x: Any, w1: Any, bias: Any, w2: Any) -> Any:
    return jax.nn.gelu(x @ w1 + bias, approximate=True) @ w2


def mlp(tokens: int, hidden: int, inner: int) -> list[float]:
    """The microseconds of a forward and backward pass in bf16: ours, then XLA's."""

    def training(layers: Callable[..., Any]) -> Callable[..., Any]:
        def step(dy: Any, *inputs: Any) -> Any:
            y, pull = jax.vjp(layers, *inputs)
            return y, *pull(dy)

        return step

    dy, x, w1, bias, w2 = _random(*[(tokens, hidden)] * 2, (hidden, inner), (inner,), (inner, hidden))
    inputs = dy, x, w1 / hidden**0.5, bias, w2 / inner**0.5
    return _checked_times(training(_our_mlp), training(_their_mlp), inputs, calls=20)


def small_matmul(side: int) -> list[float]:
    return _checked_times(fl.jax.matmul, jnp.dot, _random((side, side), (side, side)), calls=200)


def _random(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]


def _checked_times(ours: Any, theirs: Any, inputs: Sequence[Any], calls: int) -> list[float]:
    if jax.default_backend() != "gpu":
        raise fl.DeviceError("JAX cannot use the GPU.\nFix: pip install jax[cuda13]")
    sides = jax.jit(ours), jax.jit(theirs)

    def microseconds(side: Any) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = side(*inputs)
        jax.block_until_ready(results)
        return 1e6 * (time.perf_counter() - start) / calls

    rounds = [[microseconds(side) for side in sides] for _ in range(1 + _ROUNDS)][1:]  # The first compiles.
    with jax.default_matmul_precision("highest"):
        expected = theirs(*[x.astype(jnp.float32) for x in inputs])
    for got, exact in zip(*map(jax.tree.leaves, (sides[0](*inputs), expected)), strict=True):
        allowed = 2**-8 * abs(exact) + 2**-5 * jnp.sqrt((exact**2).mean())
        if not (abs(got - exact) <= allowed).all():
            raise RuntimeError(f"a result of shape {got.shape} is wrong")
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
