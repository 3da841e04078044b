"""Seeded random layers of each kind that the backend restructures. Each must keep eager's accuracy."""

import math
import random
from functools import partial

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT, assert_agrees, results
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from falchion.torch import fusion_report
from falchion.torch.backend.algebra import multiply_outer_products
from falchion.torch.backend.losses import join_losses
from falchion.torch.backend.widening import widen_activations

pytestmark = pytest.mark.usefixtures("fresh_torch")


def strict(graph, inputs):
    wrapped = join_losses(graph, lambda logits: True)
    widen_activations(graph)
    return wrapped(STRICT(graph, inputs))


# Each takes a seeded generator and the tokens' axes. It returns a function, its inputs or their shapes
# after x's (*tokens, 40), and what the report must say.
def gated(rng, tokens):
    n, activation = 16 * rng.randint(1, 20), rng.choice([F.silu, F.gelu, torch.sigmoid])
    halves = rng.choice(
        [
            lambda z: z.chunk(2, -1),
            lambda z: z.split([n, n], -1)[::-1],
            lambda z: (z[..., :n], z[..., n:]),
            lambda z: (z[..., 1::2], z[..., ::2]),
        ]
    )

    def layer(x, w, bias, down):
        gate, up = halves(F.linear(x, w, bias))
        return F.linear(activation(gate) * up, down)

    return layer, [(2 * n, 40), (2 * n,), (24, n)], "mul"


def heads(rng, tokens):
    count, width, has_norm = rng.randint(2, 3), rng.choice([32, 64, 128]), rng.random() < 0.5

    def layer(x, w, gain, angles, keys):
        q = F.linear(x, w).view(*x.shape[:-1], count, width)
        if has_norm:
            wide = q.to(torch.promote_types(q.dtype, torch.float32))
            q = gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(q.dtype)
        q = q.transpose(-2, -3)
        turned = torch.cat([-q[..., width // 2 :], q[..., : width // 2]], -1)
        return (q * angles.cos() + turned * angles.sin()).transpose(-2, -3).flatten(-2) @ keys

    return layer, [(count * width, 40), (width,), (tokens[-1], width), (count * width, 8)], "cat"


def adapter(rng, tokens):
    n, scale = rng.randint(9, 70), rng.choice([0.25, 2, -3.5])

    def layer(x, first, w, a, b, last):
        h = F.linear(x, first)
        return F.linear((F.linear(h, w) + F.linear(F.linear(h, a), b) * scale).tanh(), last)

    return layer, [(48, 40), (n, 48), (8, 48), (n, 8), (16, n)], f"48) x (48, {n}) fuses add, tanh"


def widened(rng, tokens):
    n, scale = rng.randint(9, 70), rng.choice([1, 0.3])

    def layer(x, keys, values):
        wide = torch.promote_types(x.dtype, torch.float32)
        scores = (x.to(wide) * scale) @ (keys.to(wide).T * scale)
        return (scores.softmax(-1) @ values.to(wide)).to(x.dtype)

    return layer, [(n, 40), (n, 24)], f"float16 ({torch.Size(tokens).numel()}, 40) x (40, {n}) fuses"


def bias_gradient(rng, tokens):
    n = rng.randint(9, 70)
    return lambda x, w, b, last: F.linear(F.gelu(F.linear(x, w, b)), last), [(n, 40), (n,), (16, n)], "sum"


SPELLED_OUT = [
    lambda z: 0.5 * z * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * torch.pow(z, 3.0)))),
    lambda z: z * 0.5 * (1.0 + (z / math.sqrt(2)).erf()),
    lambda z: z * torch.sigmoid(1.702 * z),
]


def spelled_out(rng, tokens):
    n, activation = rng.randint(9, 70), rng.choice(SPELLED_OUT)
    return lambda x, w, last: F.linear(activation(F.linear(x, w)), last), [(n, 40), (16, n)], "mul"


def batch_norm(rng, tokens):
    k, size, shift = 8 * rng.randint(1, 5), rng.choice([1, 3]), rng.choice([0, 30])

    def layer(x, w, bias, gain):
        images = x.reshape(2, -1, 4, 5).permute(0, 3, 1, 2)
        y = F.conv2d(images, w, bias + shift, padding=size // 2)
        return F.batch_norm(y, None, None, gain, training=True).tanh()

    return layer, [(k, 5, size, size), (k,), (k,)], "batch_norm"


def loss(rng, tokens):
    n, has_bias, returned = rng.randint(9, 300), rng.random() < 0.5, rng.random() < 0.5
    reduction, shifts = rng.choice(["mean", "sum", "none"]), not returned and rng.random() < 0.5
    smoothing, spread = 0 if returned else rng.choice([0, 0.1]), rng.choice([1, 8])
    is_wide = rng.random() < 0.5

    def layer(x, w, bias):
        target = torch.arange(x.numel() // 40, device=x.device).view(x.shape[:-1]) * 7 % n
        target = (target[..., 1:] if shifts else target).flatten()
        logits = F.linear(x * spread, w, bias if has_bias else None)
        rows = (logits[..., :-1, :] if shifts else logits).reshape(-1, n)
        rows = rows if x.dtype is torch.float64 else rows.float()
        value = F.cross_entropy(rows, target, ignore_index=7, reduction=reduction, label_smoothing=smoothing)
        return (value, logits.float() if is_wide and x.itemsize == 2 else logits) if returned else value

    return layer, [(n, 40), (n,)], "cross_entropy"


def rotary_angles(rng, tokens):
    width = 8 * rng.randint(1, 8)

    def layer(x, w, frequencies):
        wide = torch.promote_types(x.dtype, torch.float32)
        positions = torch.arange(x.shape[-2], device=x.device, dtype=wide)
        angles = (frequencies.to(wide)[None, :, None] @ positions[None, None]).mT
        return F.linear(x, w) * torch.cat([angles, angles], -1).cos().to(x.dtype)[0]

    return layer, [(2 * width, 40), (width,)], f"(40, {2 * width}) fuses mul"


def einsum(rng, tokens):
    sizes = {"i": 40, "o": rng.randint(9, 70), "h": rng.randint(2, 3), "d": 32, "u": 1}
    sizes |= dict(zip("bt"[-len(tokens) :], tokens, strict=True))
    weight, result = rng.choice(
        [("oi", "bto"), ("ihd", "bthd"), ("hdi", "bhtd"), ("boi", "bto"), ("oui", "buto")]
    )
    x, weight, result = ("".join(filter(sizes.get, axes)) for axes in ("bti", weight, result))

    def layer(first, second, bias):
        return (torch.einsum(f"{x},{weight}->{result}", first, second) / 4 + bias).tanh()

    return layer, [[sizes[axis] for axis in weight], (sizes[result[-1]],)], "add, tanh"


def dequantised(rng, tokens):
    n, k, group = 16 * rng.randint(1, 6), 256, rng.choice([32, 64, 128, 256])
    kind, rows = rng.choice(["int8", "uint8", "float8_e4m3fn", "nibbles"]), rng.choice([1, 16])
    stored = torch.randint(256, (n, k // 2 if kind == "nibbles" else k), dtype=torch.uint8)
    stored = torch.randn(n, k) * 9 if "float" in kind else stored
    repeats, is_turned = rng.random() < 0.5, rng.random() < 0.5

    def layer(x, first, w, scales, zeros):
        w = torch.stack([w & 15, w >> 4], -1).view(n, k) if kind == "nibbles" else w
        if repeats:
            w = (w.to(x.dtype) - 8) * scales.repeat_interleave(rows, 0).repeat_interleave(group, 1)
        else:
            blocks = w.view(-1, rows, k // group, group).to(x.dtype)
            w = ((blocks - zeros[:, None, :, None]) * scales[:, None, :, None]).view(n, k)
        h = F.linear(x, first) / 512
        return (torch.einsum("...i,oi->...o", h, w) if is_turned else F.linear(h, w)).tanh()

    stored = stored.to(getattr(torch, kind, torch.uint8))
    return layer, [(k, 40), stored, *[(n // rows, k // group)] * 2], "dequantises and fuses tanh"


PATTERNS = [
    gated,
    heads,
    rotary_angles,
    einsum,
    adapter,
    widened,
    dequantised,
    bias_gradient,
    spelled_out,
    batch_norm,
    loss,
]


def check(pattern, seed, device, backend):
    rng = random.Random(f"{pattern.__name__}{seed}")
    tokens, dtype = rng.choice([(rng.randint(70, 200),), (2, rng.randint(64, 90))]), rng.choice(HALF)
    layer, shapes, expected = pattern(rng, tokens)
    dtype = torch.bfloat16 if pattern is batch_norm else dtype
    trains, dynamic = pattern is bias_gradient or rng.random() < 0.6, rng.random() < 0.3
    inputs = [x if torch.is_tensor(x) else torch.randn(x) / x[-1] ** 0.5 for x in shapes]
    inputs = [x.to(device) for x in (torch.randn(*tokens, 40), *inputs)]
    inputs = [x.to(dtype).requires_grad_(trains) if x.itemsize > 1 else x for x in inputs]
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
    with fusion_report() as report:
        ours = results(torch.compile(layer, backend=backend, fullgraph=True), inputs)
    eager, exact = (
        results(layer, inputs),
        results(layer, [x.double() if x.itemsize > 1 else x for x in inputs]),
    )
    for got, theirs, truth in zip(*[[*x, *y] for x, y in (ours, eager, exact)], strict=True):
        assert (got is None) == (truth is None)
        if got is not None:
            assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape)
            bound = 2 * (theirs - truth).abs().max() + torch.finfo(dtype).eps * truth.abs().max()
            assert ((got - truth).abs() <= bound).all()
    is_saved = pattern is dequantised and trains  # For the backward pass, so it is stored anyway.
    assert dynamic or is_saved or any(expected in line.partition("; ")[0] for line in report), report


HALF = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("seed", [0, 5, 7])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_graph_passes(pattern, seed):
    check(pattern, seed, "cpu", strict)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1, 2, 7])  # Only with 7 does `dequantised` reach the prologue.
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_whole_backend(pattern, seed):
    check(pattern, seed, "cuda", ALWAYS)


@pytest.mark.parametrize("device", DEVICES)
def test_returned_logits_get_no_gradient_of_zeros_and_any_size_of_logit_is_right(device):
    def head(x, w, target):
        with torch.autocast(device, torch.bfloat16):
            logits = F.linear(x, w)
            return F.cross_entropy(logits.float(), target), logits

    x, w = torch.randn(12, 8, device=device) * 1e25, torch.randn(13, 8, device=device).repeat(2, 1)  # Ties.
    x, w, target = x.requires_grad_(), w.requires_grad_(), torch.arange(12, device=device)
    compiled = torch.compile(head, backend=ALWAYS)
    gradients, (_, backward) = run_and_get_code(
        lambda: torch.autograd.grad(compiled(x, w, target)[0], (x, w))
    )
    assert "(12, 26), (26, 1)" not in "".join(line for line in backward.splitlines() if "tangents" in line)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(head(x, w, target)[0], (x, w)), rtol=2**-6, atol=0.01
    )
    best = head(x, w, target)[1].argmax(-1)
    assert compiled(x, w, best)[0].item() == pytest.approx(math.log(2))


def head_inputs(tokens, device):
    x, w = (torch.randn(shape, device=device).div(2).bfloat16() for shape in ((*tokens, 16), (24, 16)))
    return x.requires_grad_(), w.requires_grad_(), torch.arange(math.prod(tokens), device=device)


@pytest.mark.parametrize("returned", [lambda x: x, lambda x: x.float(), lambda x: x.float().contiguous()])
def test_a_loss_is_joined_if_a_copy_of_the_logits_is_returned(returned):
    def head(x, w, target):
        logits = F.linear(x, w).contiguous()
        return F.cross_entropy(logits.view(-1, 24).float(), target), returned(logits)

    compiled = torch.compile(head, backend=strict)
    with fusion_report() as report:
        assert_agrees(compiled, head, *head_inputs((3, 4), "cpu"), rtol=2**-6, atol=0.05)
    assert "cross_entropy" in report[0]


def loss_and_logits(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.view(-1, 24).float(), target), logits


@pytest.mark.gpu
def test_returned_logits_in_cuda_graphs():
    compiled = torch.compile(loss_and_logits, backend=partial(ALWAYS, mode="reduce-overhead"))
    for _ in range(4):  # It warms up, records and replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_agrees(compiled, loss_and_logits, *head_inputs((3, 4), "cuda"), rtol=2**-6, atol=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [(), (12,), (3, 4)])
def test_an_update_of_returned_logits_does_not_change_the_gradient_unnoticed(tokens, device):
    inputs = head_inputs(tokens, device)
    compiled = torch.compile(loss_and_logits, backend=ALWAYS)
    assert_agrees(compiled, loss_and_logits, *inputs, rtol=2**-6, atol=0.05)
    loss, logits = compiled(*inputs)
    logits.div_(0.7)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, x: (logits.mul_(2), logits)[1],
        lambda logits, x: (x.mul_(2), logits)[1],
        lambda logits, x: logits.view(10, 8).reshape(-1, 4).reshape(10, 8).flip(0),
        lambda logits, x: logits.to(torch.float8_e4m3fn).float(),
        lambda logits, x: logits[:, ::2].repeat(1, 2),
    ],
)
def test_a_loss_is_not_joined_across_anything_that_changes_the_logits(change):
    def head(x, w, target):
        x = x.clone()
        return F.cross_entropy(change(F.linear(x, w), x).float(), target)

    inputs = torch.randn(10, 16).bfloat16(), torch.randn(8, 16).bfloat16(), torch.arange(10) % 8
    with fusion_report() as report:
        torch.testing.assert_close(
            torch.compile(head, backend=strict)(*inputs), head(*inputs), rtol=2**-6, atol=0
        )
    assert "cross_entropy" not in report[0]


@pytest.mark.parametrize(
    ("tokens", "dynamic", "stores"), [(20, False, True), (40, False, False), (20, True, False)]
)
def test_only_a_batch_that_is_always_short_has_its_logits_stored(tokens, dynamic, stores):
    def head(x, w, target):
        return F.cross_entropy(F.linear(x, w).float(), target)

    x, w = (torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (tokens, 50))
    loss = torch.compile(head, backend=strict, dynamic=dynamic)(x, w, torch.arange(tokens))
    assert any(y.shape == (tokens, 50) for y in loss.grad_fn.saved_tensors) == stores


@pytest.mark.parametrize("activation", SPELLED_OUT)
def test_a_spelled_out_activation_and_its_derivative_are_rounded_once(activation):
    x = torch.linspace(-4, 4, 301).bfloat16().requires_grad_()
    (y,), (dx,) = results(torch.compile(activation, backend=strict), [x])
    (wide_y,), (wide_dx,) = results(lambda x: activation(x.float()).bfloat16(), [x])
    assert torch.equal(y, wide_y) and torch.equal(dx, wide_dx) and not torch.equal(y, activation(x))


def shared_gate(x):
    gate = torch.sigmoid(1.702 * x)
    return x * gate, gate


def frozen_gate(x):
    with torch.no_grad():
        gate = torch.sigmoid(1.702 * x)
    return x * gate


def changed_between(x):
    x = x.clone()
    half = 0.5 * x
    x.data.add_(1)
    return half * torch.tanh(x)


@pytest.mark.parametrize("function", [shared_gate, frozen_gate, changed_between])
def test_what_only_looks_like_an_activation_is_left_as_it_is(function):
    x = torch.linspace(-4, 4, 301).bfloat16().requires_grad_()
    assert_agrees(torch.compile(function, backend=strict), function, x, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("k", "dtype", "reader", "stays"),
    [
        (1, torch.float32, "sin", 0),
        (2, torch.float32, "sin", 1),
        (1, torch.float16, "sin", 1),
        (1, torch.float32, "clone", 1),
    ],
)
def test_only_an_f32_outer_product_of_angles_becomes_a_multiplication(k, dtype, reader, stays):
    def angles(a, b):
        return getattr(torch.bmm(a, b).view(-1), reader)()

    inputs = [torch.randn(shape, dtype=dtype).permute(2, 1, 0) for shape in ((k, 7, 3), (5, k, 3))]
    traced = make_fx(angles, tracing_mode="fake")(*inputs)
    multiply_outer_products(traced.graph)
    traced.recompile()
    assert len(traced.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)) == stays
    assert torch.equal(traced(*inputs), angles(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_rotary_angles_under_checkpointing_with_dynamic_sizes(device):
    def rotated(x, frequencies, positions):
        angles = (frequencies[None, :, None].expand(2, -1, 1) @ positions[:, None]).mT
        return x * torch.cat([angles, angles], -1).cos()

    layer = partial(checkpoint, rotated, use_reentrant=False)
    compiled = torch.compile(
        layer, backend=ALWAYS if device == "cuda" else STRICT, dynamic=True, fullgraph=True
    )
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 2, 9, 10), (5,), (2, 9))
    ]
    assert_agrees(compiled, rotated, *inputs, rtol=1e-4, atol=1e-4)


def updated_input(x, w, b, target):
    h = x * 1.5
    with torch.autocast("cpu", torch.bfloat16):
        logits = F.linear(h, w, b)
        loss = F.cross_entropy(logits, target)
    h += 3
    return loss, logits, h


def updated_unseen(x, w, b, target):
    w = w.bfloat16()
    logits = F.linear(x.detach().bfloat16(), w)
    w.data.mul_(2)
    return F.cross_entropy(logits.float(), target)


def stopped_gradient(x, w, b, target):
    logits = F.linear(x.bfloat16(), w.bfloat16())
    loss = F.cross_entropy(logits.float(), target % 5)
    with torch.no_grad():
        return loss, logits.float()


def old_name_for_mean(x, w, b, target):
    return F.cross_entropy(F.linear(x.bfloat16(), w.bfloat16()).float(), target, reduction="elementwise_mean")


def bias_with_rows(x, w, b, target):
    return F.cross_entropy(F.linear(x.bfloat16(), w.bfloat16(), b[None].bfloat16()).float(), target)


def only_summed(x, w, b, target):
    return F.linear(x.view(3, 4, 16).bfloat16(), w.bfloat16(), b.bfloat16()).relu().sum((0, 1))


@pytest.mark.filterwarnings("ignore:.*elementwise_mean")
@pytest.mark.parametrize(
    "function",
    [updated_input, updated_unseen, stopped_gradient, old_name_for_mean, bias_with_rows, only_summed],
)
def test_corner_cases(function):
    inputs = [
        *[torch.randn(shape, requires_grad=True) for shape in ((12, 16), (24, 16), (24,))],
        torch.arange(12),
    ]
    assert_agrees(torch.compile(function, backend=strict), function, *inputs, rtol=0.03, atol=0.1)
