"""The gradients that are derived for custom epilogues: kinks, what is saved, PyTorch's tools and refusals."""

import math
import operator
from functools import partial

import pytest

import falchion as fl
from falchion.fusion.operations import OPERATIONS, Rule

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch._dynamo.utils import counters  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
ON_CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tensors(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def exact(inputs):
    return [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in inputs]


def gradients(function, inputs):
    """The results, and the gradients for weights on them that every float type holds."""
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    dys = [(torch.arange(y.numel()) % 7 / 4 - 0.5).reshape(y.shape).to(y) for y in results]
    return *results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], dys)


def check(ours, reference, inputs, tolerance=1e-11):
    for one, other in zip(gradients(ours, inputs), gradients(reference, exact(inputs)), strict=True):
        scale = other.abs().max().item() if other.numel() else 0
        torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=tolerance * scale)


def unary(ours, theirs):
    return lambda x, y: ours(x), lambda x, y: theirs(x)


SAME_NAMES = (
    "floor ceil trunc exp log sin cos sqrt rsqrt erf tanh sigmoid silu gelu hardswish relu leaky_relu"
)
DERIVATIVES = {
    "add": (operator.add,) * 2,
    "subtract": (operator.sub,) * 2,
    "multiply": (operator.mul,) * 2,
    "divide": (operator.truediv,) * 2,
    "remainder": (operator.mod,) * 2,
    "power": (operator.pow,) * 2,
    "floor_divide": (operator.floordiv, partial(torch.div, rounding_mode="floor")),
    "maximum": (fl.maximum, torch.maximum),
    "minimum": (fl.minimum, torch.minimum),
    "clamp_min": (fl.clip, torch.clamp),
    "clamp_max": (lambda x, y: fl.clip(x, max=y), lambda x, y: x.clamp(max=y)),
    "where": (lambda x, y: fl.where(x, y, x), lambda x, y: torch.where(x != 0, y, x)),
    "negative": unary(operator.neg, operator.neg),
    "absolute": unary(abs, abs),
    "rint": unary(fl.round, torch.round),
    "one_plus_erf": unary(lambda x: 1 + fl.erf(x), lambda x: 1 + x.erf()),
    "gelu_tanh": unary(partial(fl.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    **{
        name: unary(getattr(fl, name), getattr(F, name, None) or getattr(torch, name))
        for name in SAME_NAMES.split()
    },
    "clip": unary(lambda x: fl.clip(x, -1, 3), lambda x: x.clamp(-1, 3)),
    "relu and clip": unary(lambda x: fl.relu(x) + fl.clip(x, 0), lambda x: x.relu() + x.clamp(0)),
    "root of relu": unary(lambda x: fl.relu(x) ** 0.5, lambda x: x.relu() ** 0.5),
    "cube": unary(lambda x: x**3, lambda x: x**3),
    "two to the power": unary(lambda x: 2.0**x, lambda x: 2.0**x),
    "astype": unary(lambda x: x.astype("f16") * x.astype("i32"), lambda x: x.half() * x.round().int()),
}


def test_every_operation_on_floats_is_covered():
    others = Rule.COMPARE, Rule.BITS, Rule.SHIFT
    assert {name for name, row in OPERATIONS.items() if row.rule not in others} <= set(DERIVATIVES)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_at_kinks_ties_and_poles(name):
    ours, theirs = DERIVATIVES[name]
    # PyTorch has no one answer for a NaN in these two.
    values = [-4, -3, -1, -0.3, 0, 0.7, 1, 2, 3, 20] + [math.nan] * (name not in ("astype", "hardswish"))
    x, y = (
        v.clone().requires_grad_() for v in torch.meshgrid([torch.tensor(values).double()] * 2, indexing="ij")
    )
    z = fl.torch.matmul(
        x.detach()[:, :0], x.detach()[:0], epilogue=lambda z, x, y: ours(x, y), args={"x": x, "y": y}
    )
    got = torch.autograd.grad(z.sum(), (x, y))
    expected = torch.autograd.grad(theirs(x, y).sum(), (x, y), materialize_grads=True)
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("device", ON_CPU_AND_GPU)
def test_a_table_gets_the_gradients_of_its_look_ups(device):
    def ours(x, w, table):
        epilogue = lambda z, t: fl.take(t, (3 * z).astype("i32")) * fl.sin(z) + t  # noqa: E731
        return fl.torch.linear(x, w, epilogue=epilogue, args={"t": table})

    def theirs(x, w, table):
        z = F.linear(x, w)
        return table[(3 * z).round().long().clamp(0, 5)] * z.sin() + table

    inputs = tensors((2, 10, 3), (6, 3), (6,), device=device)
    check(ours, theirs, inputs)
    check(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, inputs)


def swiglu(z):
    return fl.silu(z[..., 0::2]) * z[..., 1::2]


def torch_swiglu(z):
    return F.silu(z[..., 0::2]) * z[..., 1::2]


@pytest.mark.parametrize(
    ("epilogue", "dtype", "size"),
    [
        (lambda z, r: 2 * z + r, torch.bfloat16, 0),
        (lambda z, r: fl.sum(fl.exp(z + r), -1), torch.bfloat16, 2),  # Only r.
        (lambda z, r: fl.gelu(z + r), torch.bfloat16, 2),
        (lambda z, r: swiglu(z + r), torch.bfloat16, 2),
        (lambda z, r: (z + r, fl.sum((z + r) ** 2, -1)), torch.bfloat16, 2),
        (lambda z, r: (fl.gelu(z) + r, fl.tanh(z), fl.exp(z)), torch.bfloat16, 4),
        (lambda z, r: fl.gelu(z) + r, torch.float16, 4),
        (lambda z, r: fl.gelu(z[..., 0::2]) + r[..., 0::2], torch.float32, 4),
    ],
)
def test_bytes_saved_for_each_accumulator(epilogue, dtype, size):
    x, w, b, r = tensors((10, 3), (8, 3), (8,), (10, 8), dtype=dtype)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        fl.torch.linear(x, w.detach(), b, epilogue=epilogue, args={"r": r})
    assert sum(t.nbytes for t in saved if len(t) == 10 and t.shape[-1] != 3) == size * 80
    assert any(t is x for t in saved) == (size == 2 and any(t is r for t in saved))


def test_a_residual_takes_the_gradient_without_a_copy():
    x, w, r = tensors((10, 3), (8, 3), (10, 8))
    y = fl.torch.linear(x, w, epilogue=lambda z, r: fl.gelu(z) + r, args={"r": r})
    dy = torch.randn_like(y)
    dw, dr = torch.autograd.grad(y, (w, r), dy)
    assert dr.data_ptr() == dy.data_ptr() and dw.is_contiguous()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("shapes", [[(5, 4), (5, 4)], [(5, 4), (1, 5, 4)], [(1, 5, 4), (1, 5, 4)]])
@pytest.mark.parametrize("is_inside", [False, True])
def test_equal_gradients_accumulate_apart(is_inside, shapes, backend):
    def function(tanh, z, p, q):
        return tanh(z + p + q) if is_inside else tanh(z) + p + q

    def ours(a, b, p, q):
        args = {"p": p, "q": q}
        return fl.torch.matmul(a, b, epilogue=lambda z, p, q: function(fl.tanh, z, p, q), args=args)

    ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    inputs = tensors((5, 3), (3, 4), *shapes)
    a, b, p, q = expected = exact(inputs)
    for _ in range(2):
        ours(*inputs).square().sum().backward()
        function(torch.tanh, a @ b, p, q).square().sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], [x.grad for x in expected])


def test_a_residual_does_not_accumulate_into_the_given_gradient():
    a, b, r = tensors((5, 3), (3, 4), (5, 4))
    dy = torch.ones_like(r)
    for _ in range(3):
        fl.torch.matmul(a, b, epilogue=lambda z, r: z + r, args={"r": r}).backward(dy)
    assert (dy == 1).all() and (r.grad == 3).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_kink_is_placed_by_the_unrounded_accumulator(dtype):
    a = torch.tensor([[1, 2**-12], [1, -(2**-12)], [1, 0]], dtype=dtype, requires_grad=True)
    for epilogue in (lambda z: fl.relu(z - 1), lambda z: (z, fl.max(z))[::-1]):
        y = fl.torch.matmul(a, torch.ones(2, 1, dtype=dtype), epilogue=epilogue)
        (da,) = torch.autograd.grad((y[0] if isinstance(y, tuple) else y).sum(), a)
        assert da[:, 0].tolist() == [1, 0, 0]


def test_a_slope_that_f16_cannot_hold():
    a, b = torch.ones(1, 1, dtype=torch.float16, requires_grad=True), torch.ones(1, 1, dtype=torch.float16)
    y = fl.torch.matmul(a, b, epilogue=lambda z: z * z * 2.0**-30)
    assert torch.autograd.grad(y, a, b * 2**15)[0].item() == 2**-14


@pytest.mark.parametrize(
    "types", [(torch.int8,) * 2, (torch.bfloat16, torch.int8), (torch.float8_e4m3fn,) * 2]
)
def test_scales_of_quantised_operands(types):
    a, b = (torch.randint(-4, 5, shape).to(t) for shape, t in zip([(6, 16), (16, 8)], types, strict=True))

    def ours(rows, columns):
        args = {"r": rows, "c": columns}
        return fl.torch.matmul(
            a, b, epilogue=lambda z, r, c: fl.tanh(z * r * c * 0.1).astype("f32"), args=args
        )

    inputs = tensors((6, 1), (8,), dtype=torch.float32)
    check(ours, lambda r, c: (a.double() @ b.double() * r * c * 0.1).tanh(), inputs, 1e-5)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 3), (5, 0, 3), (5, 4, 0)])
def test_empty_gemms(m, n, k):
    def ours(x, w, b, s):
        return fl.torch.linear(x, w, b, epilogue=lambda z, s: (swiglu(z) * s, fl.sum(z, 0)), args={"s": s})

    def reference(x, w, b, s):
        return torch_swiglu(F.linear(x, w, b)) * s, F.linear(x, w, b).sum(0)

    check(ours, reference, tensors((m, k), (n, k), (n,), ()))


def test_more_gradients_than_one_kernel_stores():
    def ours(a, b, *terms):
        args = {f"x{at}": x for at, x in enumerate(terms)}
        return fl.torch.matmul(
            a, b, epilogue=lambda z, **args: fl.tanh(math.prod(args.values()) * z), args=args
        )

    check(ours, lambda a, b, *x: (math.prod(x) * (a @ b)).tanh(), tensors((5, 3), (3, 4), *[(4,)] * 20))


def test_more_arrays_than_one_kernel_reads():
    def epilogue(z, **args):
        return z * math.prod(args.values()), z * args["x0"]

    a, b = tensors((5, 3), (3, 4))
    args = {f"x{at}": torch.full((4,), 2.0) for at in range(32)}
    first, second = fl.torch.matmul(a, b, epilogue=epilogue, args=args)
    torch.testing.assert_close(
        torch.autograd.grad(second.sum(), a, retain_graph=True)[0], 2 * b.sum(1).expand(5, 3)
    )
    with pytest.raises(fl.Error, match="gradient reads 33 arrays; expected at most 32"):
        first.sum().backward()


def test_one_image():
    def ours(x, w, b):
        return fl.torch.conv2d(x, w, b, padding="same", epilogue=lambda z: (fl.gelu(z), fl.max(z, (1, 2))))

    def reference(x, w, b):
        return F.gelu(z := F.conv2d(x, w, b, padding="same")), z.amax((1, 2))

    check(ours, reference, tensors((3, 5, 6), (4, 3, 3, 3), (4,)))


def model(image, filters, gain, w, b, experts, shift):
    """Each operation, and each way of saving."""
    y = fl.torch.conv2d(image, filters, epilogue=lambda z, g: fl.gelu(z * g), args={"g": gain})
    y = fl.torch.linear(y.permute(0, 2, 3, 1).flatten(0, 2), w, b, epilogue=swiglu)
    ends = torch.arange(1, 3, device=y.device) * 9
    y = fl.torch.grouped_matmul(
        y, experts, ends, epilogue=lambda z, s, k: k * z + s, args={"s": shift, "k": 2}
    )
    return y, *fl.torch.matmul(y, w.mT, epilogue=lambda z: (fl.sum(fl.tanh(z), -1), fl.max(z, 0)))


def torch_model(image, filters, gain, w, b, experts, shift):
    y = F.gelu(F.conv2d(image, filters) * gain)
    y = torch_swiglu(F.linear(y.permute(0, 2, 3, 1).flatten(0, 2), w, b))
    y = F.pad((2 * y[:18].view(2, 9, -1) @ experts + shift).flatten(0, 1), (0, 0, 0, len(y) - 18))
    return y, (y @ w.mT).tanh().sum(-1), (y @ w.mT).amax(0)


def model_inputs(batch=2, **keywords):
    shapes = (batch, 3, 5, 6), (8, 3, 3, 3), (8, 1, 1), (12, 8), (12,), (2, 6, 8), (2, 1, 8)
    return [(x.detach() / 4).requires_grad_() for x in tensors(*shapes, **keywords)]


@pytest.mark.parametrize("place", ON_CPU_AND_GPU)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "falchion"])
def test_compiled(backend, place):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for batch in (2, 3, 5):  # The second makes the batch dynamic.
        with torch.compiler.set_stance("fail_on_recompile" if batch == 5 else "default"):
            check(compiled, torch_model, model_inputs(batch, device=place))


@pytest.mark.parametrize("functions", [(fl.tanh, torch.tanh), (fl.identity, torch.clone)])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_data(functions):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def ours(mask, x, w, b):
        return fl.torch.linear(x[mask], w, b, epilogue=functions[0])

    def reference(mask, x, w, b):
        return functions[1](F.linear(x[mask], w, b))

    for rows in (3, 1, 0):
        mask = torch.arange(6) < rows
        check(partial(ours, mask), partial(reference, mask), tensors((6, 3), (4, 3), (4,)))


@pytest.mark.parametrize(
    "functions",
    [
        (lambda z: fl.sum(fl.tanh(z)), lambda z: z.tanh().sum()),
        (lambda z: (2 * z, fl.max(z)), lambda z: (2 * z, z.amax())),
    ],
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_reduction_over_a_size_that_depends_on_data(functions):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def ours(mask, a, b):
        return fl.torch.matmul(a[mask], b, epilogue=functions[0])

    def reference(mask, a, b):
        return functions[1](a[mask] @ b)

    for rows in (3, 1):
        mask = torch.arange(6) < rows
        check(partial(ours, mask), partial(reference, mask), tensors((6, 3), (3,)))


def test_an_upgrade_does_not_reuse_a_cached_backward_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hits = []
    for release in ("1.0", "1.0", "2.0"):
        monkeypatch.setattr("falchion.torch.stored_calls.__version__", release)
        torch.compiler.reset()
        counters.clear()
        layer = torch.compile(lambda a, b: fl.torch.matmul(a, b, epilogue=fl.tanh), fullgraph=True)
        check(layer, lambda a, b: (a @ b).tanh(), tensors((5, 3), (3, 4)))
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


def test_a_backward_pass_of_another_version_is_refused():
    with pytest.raises(fl.Error, match="another release of Falchion, in version 0"):
        fl.torch.fused_passes.FUSED_BACKWARD([torch.ones(1)], [], [], [], [], "[0]")


@pytest.mark.parametrize("place", ON_CPU_AND_GPU)
def test_offsets_on_the_host(place):
    def ours(a, b, s):
        return fl.torch.grouped_matmul(a, b, torch.tensor([3, 6]), epilogue=lambda z, s: z * s, args={"s": s})

    def reference(a, b, s):
        return (a.view(2, 3, 5) @ b).view(6, 4) * torch.cat([s[0, :3], s[1, 3:]])

    check(ours, reference, tensors((6, 5), (2, 5, 4), (2, 6, 1), device=place))


@pytest.mark.parametrize("place", ON_CPU_AND_GPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_extreme_of_an_inexact_value_is_found_again(dtype, place):
    """Three kernels compute the value, and must round it alike."""

    def epilogue(z):
        return fl.max(fl.hardswish(fl.silu(z)), -1), fl.min(fl.sigmoid(fl.exp(fl.gelu(z, "tanh"))), 0)

    def reference(a, b):
        z = a @ b / 8
        return F.hardswish(F.silu(z)).amax(-1), F.gelu(z, approximate="tanh").exp().sigmoid().amin(0)

    inputs = tensors((20, 16), (16, 24), dtype=dtype, device=place)
    check(lambda a, b: fl.torch.matmul(a / 8, b, epilogue=epilogue), reference, inputs, 1e-4)


@pytest.mark.parametrize("place", ON_CPU_AND_GPU)
@pytest.mark.parametrize("backend", [None, "inductor", "falchion"])
def test_autocast(backend, place):
    def ours(x, w, b, gain):
        with torch.autocast(place, torch.bfloat16):
            y = fl.torch.linear(x, w, b, epilogue=lambda z, g: swiglu(z) * g, args={"g": gain})
        assert y.dtype is torch.bfloat16
        return y

    inputs = tensors((2, 40, 32), (48, 32), (48,), (24,), dtype=torch.float32, device=place)
    ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    check(ours, lambda x, w, b, gain: torch_swiglu(F.linear(x, w, b)) * gain, inputs, 2**-6)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_checkpointing(backend):
    def ours(*inputs):
        return checkpoint(model, *inputs, use_reentrant=False)

    check(
        torch.compile(ours, backend=backend, fullgraph=True) if backend else ours, torch_model, model_inputs()
    )


def test_flops_and_selective_checkpointing():
    def flops(epilogue, policy):
        layer = partial(fl.torch.linear, epilogue=epilogue)
        contexts = partial(create_selective_checkpoint_contexts, policy)
        y = checkpoint(layer, *tensors((5, 3), (4, 3)), use_reentrant=False, context_fn=contexts)
        with FlopCounterMode(display=False) as counter:
            y.sum().backward()
        return counter.get_total_flops() / (2 * 5 * 4 * 3)

    saved = [torch.ops.falchion.fused.default, torch.ops.falchion.fused_forward.default]
    assert (flops(fl.tanh, saved), flops(fl.tanh, [])) == (2, 3)
    assert flops(lambda z: fl.sum(z * z), saved) == 3  # The GEMM runs again.


def test_vmap():
    def ours(x, w):
        return torch.vmap(lambda x: fl.torch.linear(x, w, epilogue=swiglu))(x)

    check(ours, lambda x, w: torch_swiglu(x @ w.T), tensors((2, 5, 3), (4, 3)))


def truncated(z):
    return fl.bitcast(fl.bitcast(z, "i32") & -65536, "f32")


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("function", "message"), [(truncated, r"fl\.bitcast"), (lambda z: z.astype("e4m3"), "rounded to fp8")]
)
def test_only_a_backward_pass_that_runs_is_refused(function, message, backend):
    def layer(a, b):
        return fl.torch.matmul(a, b, epilogue=lambda z: (function(z), fl.tanh(z), z > 0))

    a, b = tensors((5, 3), (3, 4), dtype=torch.float32)
    refused, _, mask = (torch.compile(layer, backend=backend, fullgraph=True) if backend else layer)(a, b)
    assert not mask.requires_grad
    with pytest.raises(fl.Error, match=message):
        refused.float().sum().backward()
    check(lambda a, b: layer(a, b)[1], lambda a, b: (a @ b).tanh(), (a, b), 1e-5)


def test_cuda_is_refused_only_on_a_path_that_needs_a_gradient(kernel_device, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)

    def layer(a, b, s):
        return fl.torch.matmul(a, b, epilogue=lambda z, s: z * fl.cuda("2 * s", "f32", s=s), args={"s": s})

    a, b, s = tensors(
        (5, 3), (3, 4), (4,), dtype=torch.float32, device=kernel_device.replace("emulator", "cpu")
    )
    with pytest.raises(fl.Error, match=r"through fl\.cuda, which has no derivative"):
        layer(a, b, s).sum().backward()
    check(layer, lambda a, b, s: a @ b * 2 * s, (a, b, s.detach()), 1e-5)


def test_other_refusals():
    a, b = tensors((5, 16), (16, 4), dtype=torch.bfloat16)
    with pytest.raises(fl.Error, match="create_graph"):
        torch.autograd.grad(fl.torch.matmul(a, b, epilogue=fl.tanh).sum(), a, create_graph=True)
    with pytest.raises(fl.Error, match="no scale"):
        fl.torch.matmul(a, b.to(torch.float8_e4m3fn), epilogue=fl.tanh).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layers_of_many_tiles(dtype):
    def ours(x, w, b, gain, r):
        def epilogue(z, gain, r):
            y = swiglu(z) * gain + r
            return y, fl.sum(y * y * 2**-4, -1)  # Or the gain's gradient would overflow f16.

        return fl.torch.linear(x * 2**-4, w, b, epilogue=epilogue, args={"gain": gain, "r": r})

    def reference(x, w, b, gain, r):
        y = torch_swiglu(F.linear(x * 2**-4, w, b)) * gain + r
        return y, (y * y * 2**-4).sum(-1)

    shapes = (2, 700, 520), (1200, 520), (1200,), (600,), (2, 700, 600)
    check(ours, reference, tensors(*shapes, dtype=dtype, device="cuda"), 2**-6)

    def gated(x, w, b):
        return fl.torch.linear(x * 2**-4, w, b, epilogue=swiglu)

    inputs = tensors(*shapes[:3], dtype=dtype, device="cuda")
    check(gated, lambda x, w, b: torch_swiglu(F.linear(x * 2**-4, w, b)), inputs, 2**-6)
