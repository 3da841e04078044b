"""`fl.jax` against JAX's own operations, under jit, grad and vmap."""

import os
import subprocess
import sys

import numpy as np
import pytest

import falchion as fl

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


@pytest.fixture
def home(where):
    if where == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    with jax.default_device(jax.devices("gpu" if where == "cuda" else "cpu")[0]):
        yield where


@pytest.fixture
def cpu(on_the_cpu):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def arrays(*shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [jax.device_put(rng.standard_normal(shape).astype(dtype)) for shape in shapes]


def with_gradients(function):
    def both(*inputs):
        results, pull = jax.vjp(function, *inputs)
        leaves, tree = jax.tree.flatten(results)
        weights = [np.cos(np.arange(y.size) * 1.7).reshape(y.shape).astype(y.dtype) for y in leaves]
        return results, pull(tree.unflatten(weights))

    return both


def assert_agree(ours, theirs, inputs, tolerance=2e-4):
    got = jax.tree.leaves(jax.jit(with_gradients(ours))(*inputs))
    with jax.default_device(jax.devices("cpu")[0]):  # There f32 is exact, and XLA compiles quickly.
        expected = jax.jit(with_gradients(theirs))(*[np.asarray(x, np.float32) for x in inputs])
    expected = jax.tree.leaves(expected)
    assert [x.shape for x in got] == [x.shape for x in expected]
    assert [x.dtype for x in got[-len(inputs) :]] == [x.dtype for x in inputs]
    for one, other in zip(got, expected, strict=True):
        scale = tolerance * max(1e-30, np.abs(np.asarray(other)).max(initial=0))
        np.testing.assert_allclose(np.asarray(one, np.float32), other, rtol=0, atol=scale)


def kernels(function, *inputs):
    text = str(jax.make_jaxpr(function)(*inputs))
    return text.count("falchion["), "scan" in text, "transpose[" in text


# Each is written once, for `fl` and for `jnp`. The shapes are of its arguments, for an (m, n) result.
EPILOGUES = {
    "bias": (lambda np, z, u: np.tanh(z + u), lambda m, n: [(n,)]),
    "residual": (lambda np, z, u, v: z * u + v, lambda m, n: [(m, 1), (m, n)]),
    "two results": (lambda np, z, u: (z * u, np.sum(z * z, axis=-1)), lambda m, n: [()]),
    "only a maximum": (lambda np, z, u: np.max(z + u, axis=0), lambda m, n: [(m, n)]),
    "pairs": (lambda np, z, u: np.tanh(z[..., 0::2]) * z[..., 1::2] * u[..., 1::2], lambda m, n: [(n,)]),
    "a transposed argument": (
        lambda np, z, u: z * (fl.permute(u, (1, 0)) if np is fl else u.T),
        lambda m, n: [(n, m)],
    ),
    "a table": (lambda np, z, u: z * np.take(u, (z > 0).astype("int32")), lambda m, n: [(2,)]),
}


def fused(function, epilogue, count):
    """A function of the two operands and the epilogue's arrays."""
    names = "uv"[:count]
    return lambda a, b, *args: function(
        a, b, epilogue=lambda z, **named: epilogue(fl, z, **named), args=dict(zip(names, args, strict=True))
    )


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name, home):
    if home == "emulator" and name not in ("bias", "two results"):
        pytest.skip("the emulator's kernels are those of PyTorch's gradients")
    epilogue, shapes = EPILOGUES[name]
    m, k, n = np.random.default_rng(len(name)).integers(3, 40, 3) * [1, 1, 2]
    inputs = arrays((m, k), (k, n), *shapes(m, n))
    ours = fused(fl.jax.matmul, epilogue, len(inputs) - 2)
    assert_agree(ours, lambda a, b, *args: epilogue(jnp, a @ b, *args), inputs)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 7)),
        ((4, 5), (5,)),
        ((2, 4, 5), (5, 7)),
        ((3, 1, 4, 5), (2, 5, 7)),
        ((0, 5), (5, 7)),
    ],
    ids=str,
)
def test_shapes(shapes, cpu):
    assert_agree(fl.jax.matmul, jnp.matmul, arrays(*shapes))


def test_a_bf16_mlp_needs_no_transposes(home):
    def ours(x, w1, b1, w2):
        return fl.jax.matmul(fl.jax.matmul(x, w1, epilogue=lambda z, b: fl.silu(z + b), args={"b": b1}), w2)

    inputs = arrays((3, 24, 32), (32, 72), (72,), (72, 40), dtype=jnp.bfloat16)
    assert_agree(ours, lambda x, w1, b1, w2: jax.nn.silu(x @ w1 + b1) @ w2, inputs, 2**-6)
    assert kernels(with_gradients(ours), *inputs) == (7, False, False)
    assert kernels(jax.grad(lambda w2: ours(*inputs[:3], w2).sum()), inputs[3])[0] == 3


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_random_convolutions(layout, home):
    for seed in range(1 if home == "emulator" else 3):
        rng = np.random.default_rng(seed)
        stride, dilation, taps = (tuple(rng.integers(1, top, 2).tolist()) for top in (3, 3, 4))
        groups, padding = seed % 2 + 1, "SAME" if seed == 2 else ((1, 2), (0, 1))
        x, w, bias = arrays((2, 9, 8, 6 * groups), (4 * groups, *taps, 6), (4 * groups,), seed=seed)
        if layout == "NCHW":
            x, w, bias = x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2), bias[:, None, None]
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        axes = layout, "OHWI" if layout == "NHWC" else "OIHW", layout
        theirs = stride, padding, None, dilation, axes, groups
        assert_agree(
            lambda x, w, u, g=geometry: fl.jax.conv2d(
                x, w, **g, layout=layout, epilogue=lambda z, u: fl.tanh(z + u), args={"u": u}
            ),
            lambda x, w, u, t=theirs: jnp.tanh(lax.conv_general_dilated(x, w, *t) + u),
            [x, w, bias],
        )


@pytest.mark.parametrize("bias", [(10,), (3, 1, 10), (3, 21, 1)], ids=str)
def test_groups_that_split_m(bias, home):
    if home == "emulator" and bias != (3, 1, 10):
        pytest.skip("one suffices")
    ends, group = np.int32([6, 6, 19]), np.repeat([0, 2, 2], [6, 13, 2])

    def theirs(a, b, u):
        own = jnp.broadcast_to(u, (3, 21, 10))[group, np.arange(21)]
        return jnp.where(
            np.arange(21)[:, None] < 19, jnp.tanh(jnp.einsum("mk,mkn->mn", a, b[group]) + own), 0
        )

    ours = fused(lambda a, b, **named: fl.jax.grouped_matmul(a, b, ends, **named), EPILOGUES["bias"][0], 1)
    assert_agree(ours, theirs, arrays((21, 8), (3, 8, 10), bias))


def test_groups_that_split_k(home):
    def theirs(a, b):
        return jnp.stack([a[:, :5] @ b[:5], a[:, 5:11] @ b[5:11]])

    assert_agree(lambda a, b: fl.jax.grouped_matmul(a, b, [5, 11]), theirs, arrays((7, 12), (12, 9)))


@pytest.mark.parametrize(
    ("name", "shapes", "axes", "is_one_call"),
    [
        ("bias", [(6, 8), (8, 10), (10,)], (0, None, None), True),
        ("bias", [(10, 8), (8, 6), (6, 10)], (None, 1, 0), True),
        ("bias", [(4, 6, 8), (6, 2, 8, 10), (10, 6)], (1, 0, 1), True),
        ("bias", [(6, 8), (6, 8, 10), (10,)], (0, 0, None), False),
        ("bias", [(4, 8), (8, 10), (6, 10)], (None, None, 0), False),
        ("only a maximum", [(6, 4, 8), (8, 10), (4, 10)], (0, None, None), False),
    ],
    ids=str,
)
def test_vmap(name, shapes, axes, is_one_call, cpu):
    epilogue, inputs = EPILOGUES[name][0], arrays(*shapes)
    sides = fused(fl.jax.matmul, epilogue, 1), lambda a, b, u: epilogue(jnp, a @ b, u)
    assert_agree(*[jax.vmap(side, axes) for side in sides], inputs)
    assert kernels(jax.vmap(sides[0], axes), *inputs)[:2] == (1, not is_one_call)
    gradients = [jax.grad(lambda *x, f=side: f(*x).sum(), (0, 1, 2)) for side in sides]
    each = [jax.jit(jax.vmap(gradient, axes))(*inputs) for gradient in gradients]
    for got, expected in zip(*each, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_vmap_of_a_convolution(cpu):
    inputs, axes = arrays((3, 2, 6, 5, 4), (7, 3, 3, 4)), ("NHWC", "OHWI", "NHWC")
    ours = jax.vmap(fl.jax.conv2d, (0, None))
    theirs = jax.vmap(
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, axes), (0, None)
    )
    assert_agree(ours, theirs, inputs)
    assert kernels(ours, *inputs)[:2] == (1, False)


def test_scan_checkpoint_and_second_derivatives(cpu):
    def network(layer):
        return lambda x, ws: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, ws)[0]

    ours = network(lambda x, w: fl.jax.matmul(x, w, epilogue=fl.tanh))
    assert_agree(ours, network(lambda x, w: jnp.tanh(x @ w)), arrays((5, 6), (3, 6, 6)))
    sides = [jax.grad(lambda a, b, f=f: (f(a, b) ** 2).sum(), 1) for f in (fl.jax.matmul, jnp.matmul)]
    assert_agree(*sides, arrays((5, 6), (6, 7)))


def test_eager_calls_follow_scalars_and_closures(cpu):
    a, b, gain = np.arange(6, dtype=np.int8).reshape(2, 3), np.ones((3, 4), np.int8), [1]
    for gain[0], scale in ((1, 2), (1, 2.0), (3, 2.0)):
        got = fl.jax.matmul(a, b, epilogue=lambda z, s: z * s * gain[0], args={"s": scale})
        np.testing.assert_array_equal(got, a @ b * scale * gain[0])
        assert isinstance(got, jax.Array) and got.dtype == (np.int32 if type(scale) is int else np.float32)
    for zero in (0.0, -0.0):
        got = fl.jax.matmul(a, b, epilogue=lambda z, s: z * s, args={"s": zero})
        assert np.signbit(got).all() == np.signbit(zero)


@pytest.mark.gpu
def test_replays_follow_their_buffers():
    """XLA captures these calls in a CUDA graph, with split-K's workspace, and runs it on other arrays."""
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")

    def network(x, ws):
        def layer(x, w):
            return fl.jax.matmul(x, w, epilogue=fl.tanh), None

        for w in ws:
            x = layer(x, w)[0]
        return lax.scan(layer, x, ws)[0]

    jitted, runs = jax.jit(network), []
    for seed in range(20):
        x, ws = arrays((5, 1024), (6, 1024, 1024), seed=seed)
        runs.append((x, ws := jax.device_put(np.asarray(ws) / 32), jitted(x, ws)))
    for x, ws, got in runs:
        for w in [*np.asarray(ws, np.float64)] * 2:
            x = np.tanh(np.asarray(x) @ w)
        np.testing.assert_allclose(got, x, atol=1e-4)


def test_a_shared_weight_under_shard_map():
    script = """
import jax, numpy as np, falchion as fl
jax.config.update("jax_num_cpu_devices", 2)
P, rng = jax.sharding.PartitionSpec, np.random.default_rng(0)
mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
x, w, b = (rng.standard_normal(shape, np.float32) for shape in ((8, 5), (5, 6), (6,)))
layer = lambda x, w, b: fl.jax.matmul(x, w, epilogue=lambda z, b: fl.tanh(z + b), args={"b": b})
sharded = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
sides = sharded, lambda x, w, b: jax.numpy.tanh(x @ w + b)
got, expected = (jax.jit(jax.grad(lambda *v: (f(*v) ** 2).sum(), (0, 1, 2)))(x, w, b) for f in sides)
for one, other in zip(got, expected):
    np.testing.assert_allclose(one, other, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: fl.jax.matmul(a, a), "cannot multiply a of shape"),
        (lambda a, b: fl.jax.matmul(a, [1.0]), "b is a list"),
        (lambda a, b: fl.jax.matmul(a, b, epilogue=jax.nn.relu), "calls a function of JAX"),
        (
            lambda a, b: jax.vmap(
                lambda x: fl.jax.matmul(x, b, epilogue=lambda z, u: z + u, args={"u": b[:4]})
            )(a),
            "would repeat elements of accum",
        ),
        (lambda a, b: fl.jax.matmul(a, b, args={"u": a}), "there is no epilogue"),
        (lambda a, b: fl.jax.matmul(a, b, epilogue=lambda z: z + b[0]), "uses an array"),
        (lambda a, b: fl.jax.matmul(a, b, precision=lax.Precision.HIGH), "precision is"),
        (lambda a, b: jax.jvp(fl.jax.matmul, (a, b), (a, b))[1], "no forward-mode"),
        (lambda a, b: jax.vjp(fl.jax.matmul, *[x.astype(jnp.float8_e4m3fn) for x in (a, b)])[0], "fp8 array"),
        (
            lambda a, b: jax.grad(
                lambda a: jax.grad(lambda a: fl.jax.matmul(a, b, epilogue=fl.tanh).sum())(a).sum()
            )(a),
            "a second derivative",
        ),
    ],
)
def test_refusals(call, message, cpu):
    with pytest.raises(fl.Error, match=message):
        jax.jit(call)(*arrays((4, 5), (5, 6)))
