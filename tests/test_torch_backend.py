"""The torch.compile backend against eager PyTorch. Most tests run the rewritten graph without Inductor."""

import logging
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT, assert_agrees, fused, randn, results, rewritten
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import falchion as fl
from falchion.cli.bench.resnet import resnet
from falchion.torch import fusion_report

pytestmark = pytest.mark.usefixtures("fresh_torch", "exact_cudnn")


def test_an_epilogue_reaches_through_the_views_of_linear():
    def block(x, w, b, position, gate):
        return F.gelu(F.linear(x, w, b) + position) * gate

    inputs = randn(3, 70, 24), randn(40, 24), randn(40), randn(70, 40), randn(3, 1, 40)
    assert fused(block, *inputs) == ["matmul fuses bias, add, gelu, mul"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.einsum("bti,oi->bto", x, w),
        lambda x, w: torch.einsum("bti,oi->bot", x, w).mT,
        lambda x, w: torch.einsum("bti,boi->bto", x, w.expand(3, -1, -1)),
        # As Inductor rewrites a batch of one on a GPU.
        lambda x, w: (x.flatten(0, 1) @ w.T)[None],
        lambda x, w: (x.flatten(0, 1) @ w.T)[None].view(3, -1, 1, w.shape[0]).mT.squeeze(-1),
    ],
)
def test_an_epilogue_reaches_through_the_views_of_einsum(product, dynamic):
    inputs = randn(3, 10, 24), randn(16, 24), randn(16)
    with torch._dynamo.config.patch(assume_static_by_default=not dynamic):
        assert fused(lambda x, w, b: (product(x, w) + b).relu(), *inputs) == ["matmul fuses add, relu"]


def test_a_view_after_bmm_may_have_a_size_that_depends_on_data():
    def function(a, b, count):
        rows = count.item()
        torch._check(rows >= 1)
        return torch.bmm(a, b).view(1, rows, -1).relu()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert fused(function, randn(1, 8, 6), randn(1, 6, 5), torch.tensor(4)) == ["matmul fuses nothing"]


def test_short_sequences_are_not_made_a_batch_of_gemms():
    inputs = randn(30, 4, 24), randn(24, 40), randn(30, 4, 40), randn(4, 40)
    assert fused(lambda x, w, r, position: x @ w + r + position, *inputs) == ["matmul fuses add"]


def test_arguments_on_both_sides_of_a_view():
    def function(a, b, rows, whole, other):
        early = (a @ b) * rows + whole
        return early, early.view(3, 5, 24).relu() - other

    inputs = randn(15, 20), randn(20, 24), randn(15, 1), randn(24, 15).T, randn(3, 5, 24)
    assert fused(function, *inputs) == ["matmul fuses mul, add, relu, sub, with 2 outputs"]


def test_batched_gemms_with_a_mask():
    def scores(q, k, mask):
        return (q @ k.mT / 3).masked_fill(mask, -torch.inf)

    inputs = randn(2, 3, 10, 24), randn(2, 3, 18, 24), randn(2, 1, 10, 18) > 0
    assert fused(scores, *inputs) == ["matmul fuses div, masked_fill"]


@pytest.mark.parametrize(("beta", "expected"), [(0.5, "bias"), (0, "nothing")])
def test_alpha_and_beta(beta, expected):
    c = randn(3, 1, 18)
    c[0, 0, 0] = torch.nan
    report = fused(lambda *x: torch.baddbmm(*x, beta=beta, alpha=-2), c, randn(3, 10, 24), randn(3, 24, 18))
    assert report == [f"matmul fuses {expected}"]


@pytest.mark.parametrize("beta", [2, 0])
@pytest.mark.parametrize(("function", "batch"), [(torch.addmm, ()), (torch.baddbmm, (3,))])
def test_an_alpha_of_zero_drops_nan(function, batch, beta):
    c, a, b = randn(18), randn(*batch, 10, 24), randn(*batch, 24, 18)
    a[..., 1, 2], b[..., 3, 4] = torch.nan, torch.inf
    result = torch.compile(lambda *x: function(*x, alpha=0, beta=beta).exp(), backend=STRICT)(c, a, b)
    torch.testing.assert_close(result, (beta * c).exp().expand(*batch, 10, 18))


@pytest.mark.parametrize("device", DEVICES)
def test_a_guarded_root_and_its_gradient_under_inductor(device):
    """The first element's accumulator is 1 - 2**-10, which bf16 rounds to 1."""

    def function(x, w):
        y = x @ w
        return torch.where(y >= 1, (y - 1).sqrt(), 0)

    x = torch.tensor([[1, -(2**-10)], [5, 0], [0.5, 0]], dtype=torch.bfloat16, device=device)
    w = torch.ones(2, 8, dtype=torch.bfloat16, device=device)
    compiled = torch.compile(function, backend=ALWAYS, fullgraph=True)
    assert compiled(x, w)[:, 0].tolist() == [0, 2, 0]
    assert_agrees(compiled, function, x.requires_grad_(), w)


def test_the_later_of_two_gemms_joins_them():
    inputs = randn(10, 24), randn(24, 18), randn(24, 18)
    report = fused(lambda x, w1, w2: F.silu(x @ w1) * (x @ w2), *inputs)
    assert report == ["matmul fuses silu", "matmul fuses mul"]


def test_an_epilogue_does_not_wait_for_its_own_results():
    def centred(a, b):
        y = (a @ b).tanh()
        return y - y.mean(0, keepdim=True)

    assert fused(centred, randn(10, 24), randn(24, 18)) == ["matmul fuses tanh"]


def test_what_would_repeat_elements_of_the_gemm_is_left():
    inputs = randn(10, 24), randn(24, 18), randn(2, 10, 18)
    assert fused(lambda a, b, c: (a @ b).relu() + c, *inputs) == ["matmul fuses relu"]


def test_an_input_that_is_changed_is_read_at_the_right_time():
    def function(a, b, c):
        y = a @ b + c
        c.mul_(2)
        return y * c

    a, b, c = randn(10, 24), randn(24, 18), randn(10, 18)
    ours, theirs = c.clone(), c.clone()
    result = torch.compile(function, backend=STRICT)(a, b, ours)
    torch.testing.assert_close((result, ours), (function(a, b, theirs), theirs), rtol=1e-4, atol=1e-4)


def test_the_backward_pass_fuses_an_activations_derivative():
    model = nn.Sequential(nn.Linear(24, 40), nn.GELU("tanh"), nn.Linear(40, 18))
    report = fused(model, randn(3, 7, 24, grad=True))
    assert report[:2] == ["matmul fuses bias, gelu, with 2 outputs", "matmul fuses bias"]
    assert len(report) == 6 and "gelu_backward" in report[2]


def small_integers(*shape, dtype):
    """Their sums are exact in f32, so both sides round the same number."""
    return torch.randint(-9, 10, shape).to(dtype)


def test_values_are_rounded_where_they_are_cast_stored_or_compared():
    def stored(a, b):
        y = a @ b
        return y, y.float() - 0.5

    a, b = small_integers(20, 300, dtype=torch.bfloat16), small_integers(300, 18, dtype=torch.bfloat16)
    c = a @ b
    assert not torch.equal(c.float(), a.float() @ b.float())
    exact = {"rtol": 0, "atol": 0}
    assert fused(lambda a, b, c: a @ b == c, a, b, c, **exact) == ["matmul fuses eq"]
    assert fused(stored, a, b, **exact) == ["matmul fuses cast, sub, with 2 outputs"]
    report = fused(lambda a, b: (a @ b).bfloat16().float() + 1, a.float(), b.float(), **exact)
    assert report == ["matmul fuses cast, add"]


def test_a_wider_copy_is_not_stored_for_a_reduction():
    a, b = small_integers(20, 8, dtype=torch.float16), small_integers(8, 18, dtype=torch.float16)
    assert fused(lambda a, b: (a @ b).relu().float().sum(1), a, b) == ["matmul fuses relu"]


def test_integers_and_wider_floats_are_left_to_pytorch():
    a, b = randn(10, 24), randn(24, 18)
    assert fused(lambda a, b: (a @ b).abs().int(), a, b) == ["matmul fuses abs"]
    assert fused(lambda a, b: (a @ b).double() + 0.1, a, b) == ["matmul fuses nothing"]
    (line,) = fused(lambda a, b: a @ b, a.long(), b.long())
    assert line == "matmul is left to PyTorch: its operands are not floats of one type"


def test_3d_convolutions_are_left_to_pytorch():
    report = fused(nn.Conv3d(4, 6, 3), randn(2, 4, 5, 7, 4))
    assert len(report) == 2 and all("is left to PyTorch" in line for line in report)


def test_sizes_that_depend_on_data_are_left_to_pytorch():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (line,) = fused(lambda a, b: (a[a[:, 0] > 0] @ b).relu(), randn(10, 24), randn(24, 18))
    assert "depend on data" in line


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 16, (3, 2), (2, 1), (1, 0), bias=False)
        self.second = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=2)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(16, 24)
        for array in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(array, 0.5, 2)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        y = (self.second(y) + y).relu()
        return y, y.flatten(1) * 2, self.head(F.max_pool2d(y, 2).mean((2, 3)))


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_fuse_batch_norm_and_keep_eagers_strides(order):
    model, x = Residual().eval().to(memory_format=order), randn(3, 8, 9, 7).to(memory_format=order)
    with torch.no_grad():
        assert fused(model, x) == [
            "conv2d fuses batch_norm, relu",
            "conv2d fuses bias, add, relu",
            "matmul fuses bias",
        ]
    report = fused(model.train(), x.requires_grad_())
    assert [line.split()[0] for line in report if "grad" in line] == ["conv2d_dgrad", "conv2d_wgrad"] * 2
    assert not any("PyTorch" in line for line in report)


def test_a_resnet_leaves_inductor_nothing_but_its_pooling():
    def compiler(graph, example_inputs):
        compiled = rewritten(graph, example_inputs)
        left.update(
            str(node.meta.get("original_aten", node.target)) for node in graph.graph.nodes if node.args
        )
        return compiled

    left, order = Counter(), torch.channels_last
    model = resnet((2, 1), 8, 10).requires_grad_(False).to(memory_format=order)
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    fused(model, randn(2, 3, 32, 24).to(memory_format=order), backend=backend)
    assert left["falchion.direct.default"] == 13
    assert not any(name in target for target in left for name in ("clone", "relu", "add", "convolution"))


@pytest.mark.parametrize("kind", ["linear", "conv2d"])
def test_one_graph_serves_every_size(kind):
    if kind == "linear":
        model = nn.Sequential(nn.Linear(24, 40), nn.SiLU(), nn.Linear(40, 18), nn.Tanh())
        shapes = [(3, 7, 24), (5, 2, 24), (2, 130, 24)]
    else:
        model = nn.Sequential(nn.Conv2d(8, 6, 3, 2), nn.ReLU(), nn.Conv2d(6, 4, 1), nn.Flatten())
        shapes = [(3, 8, 9, 7), (2, 8, 12, 17), (5, 8, 6, 6)]
    counter = CompileCounterWithBackend(STRICT)
    compiled = torch.compile(model, backend=counter, dynamic=True)
    with fusion_report() as report:
        for shape in shapes:
            assert_agrees(compiled, model, randn(*shape, grad=True), rtol=1e-4, atol=1e-4)
    assert (counter.frame_count, len(report)) == (1, 6)
    assert not any("PyTorch" in line for line in report)


UNARY = [
    *[torch.relu, torch.tanh, torch.sigmoid, torch.abs, torch.neg, torch.erf, torch.floor, torch.round],
    *[F.gelu, F.silu, F.hardswish, F.leaky_relu, F.relu6, F.softplus, F.elu],
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: 0.3 - x / 7,
    lambda x: x.clamp(-0.5, 1) ** 2,
    lambda x: (x * x + 1).rsqrt() + (x.abs() + 1).log() * (-x.abs()).exp(),
    lambda x: x * ((x > 0.1) & ~(x >= 1)),
    lambda x: x.float().double(),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x.transpose(-1, -2),
    lambda x: x.flatten(0, -2),
    lambda x: x.unflatten(0, (2, -1)) if x.shape[0] % 2 == 0 else x[None],
]
BINARY = [
    *[torch.add, torch.mul, torch.maximum, torch.minimum],
    lambda x, y: torch.sub(y, x, alpha=2),
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x < y - 0.01, x, 0.25),
]


def random_program(generator):
    """Steps that each add a value, made from earlier ones, to a list that starts with the inputs."""
    dtype, steps = torch.float64, []

    def new(shape):
        order = list(range(len(shape)))
        if generator.random() < 0.3:
            generator.shuffle(order)
        stored = torch.randn([shape[axis] for axis in order], dtype=dtype)
        inputs.append(stored.permute([order.index(axis) for axis in range(len(shape))]))
        return "input", len(inputs) - 1

    def add(function, *operands):
        steps.append((function, operands))
        values.append(function(*[(inputs if kind == "input" else values)[at] for kind, at in operands]))

    inputs, values = [], []
    add(lambda x: x, new(generator.sample([2, 3, 4, 6, 9], generator.randint(2, 4))))
    for step in range(generator.randint(4, 9)):
        at = max(min(step, 1), len(values) - generator.choice([1, 1, 1, 2, 3]))
        x, shape, choice = ("value", at), values[at].shape, generator.random()
        if step == 0 or choice < 0.2:
            n = generator.choice([1, 5, 6])
            if len(shape) == 4 and generator.random() < 0.7:
                add(lambda *x: F.conv2d(*x, padding=1), x, new((n, shape[1], 3, 2)), new((n,)))
            elif generator.random() < 0.6:
                add(F.linear, x, new((n, shape[-1])), new((n,)))
            else:
                add(torch.matmul, x, new((*shape[:-2], shape[-1], n)))
        elif choice < 0.6:
            add(generator.choice(UNARY), x)
        else:
            peers = [("value", other) for other, y in enumerate(values) if y.shape == shape and other != at]
            own = [
                generator.choice([1, extent, extent]) for extent in shape[generator.randint(0, len(shape)) :]
            ]
            other = generator.choice(peers) if peers and generator.random() < 0.5 else new(own)
            add(generator.choice(BINARY), *generator.sample([x, other], 2))
    returned = {len(values) - 1, *generator.sample(range(1, len(values)), 2)}

    def program(*inputs):
        values = []
        for function, operands in steps:
            values.append(function(*[(inputs if kind == "input" else values)[at] for kind, at in operands]))
        return [values[at] for at in sorted(returned)]

    return program, inputs


@pytest.mark.parametrize("seed", [*range(18), 237])  # In 237 a dynamic size turns out to be fixed.
def test_random_graphs(seed):
    torch.manual_seed(seed)
    program, inputs = random_program(random.Random(seed))
    inputs = [x.requires_grad_(seed % 3 == 0) for x in inputs]
    with torch._dynamo.config.patch(assume_static_by_default=seed % 4 != 1):
        assert any("fuses" in line for line in fused(program, *inputs, rtol=1e-6, atol=1e-6))


def test_the_logger_gives_the_report(caplog):
    with caplog.at_level(logging.INFO, "falchion"):
        torch.compile(lambda a, b: (a @ b).relu(), backend=STRICT)(randn(10, 24), randn(24, 18))
    assert "torch.compile: matmul float32 (10, 24) x (24, 18) fuses relu" in caplog.messages


@pytest.mark.gpu
def test_each_kind_of_gemm_follows_its_own_tf32_setting_as_it_runs():
    """TF32 drops the last bit of 1 + 2**-20."""
    x, w = torch.full((2, 8, 8, 8), 1 + 2**-20, device="cuda"), torch.eye(8, device="cuda")
    compiled = torch.compile(lambda x, w: (F.conv2d(x, w[..., None, None]), x @ w), backend=ALWAYS)
    assert [torch.equal(y, x) for y in compiled(x, w)] == [True, True]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert [torch.equal(y, x) for y in compiled(x, w)] == [False, True]


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_trains_under_inductor(device):
    layers = (
        nn.Conv2d(8, 16, 3, 2, bias=False),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 4 * 3, 24, bias=False),
    )
    model = nn.Sequential(*layers).to(device)
    compiled = torch.compile(model, backend=ALWAYS, fullgraph=True)
    launches = fl.stats().launches
    with fusion_report() as report:
        assert_agrees(compiled, model, randn(3, 8, 9, 7, device=device, grad=True), rtol=1e-3, atol=1e-3)
    assert len(report) == 6 and not any("PyTorch" in line for line in report)
    assert device == "cpu" or fl.stats().launches >= launches + 6


@pytest.mark.parametrize("device", DEVICES)
def test_dynamic_shapes_and_tuning_under_inductor(device, tmp_path, monkeypatch):
    def block(x, w, b, r):
        return F.gelu(F.linear(x, w, b) + r, approximate="tanh")

    counter = CompileCounterWithBackend(ALWAYS)
    compiled = torch.compile(block, backend=counter, dynamic=True)
    w, b = (randn(*shape, dtype=torch.bfloat16, device=device) for shape in ((72, 40), (72,)))
    for rows in (3, 7), (5, 130):
        x, r = (randn(*rows, width, dtype=torch.bfloat16, device=device) for width in (40, 72))
        expected = block(*(array.double() for array in (x, w, b, r)))
        torch.testing.assert_close(compiled(x, w, b, r).double(), expected, rtol=2**-8, atol=1e-4)
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    with fl.tuning(mode="first") as tunings:
        torch.testing.assert_close(compiled(x, w, b, r).double(), expected, rtol=2**-8, atol=1e-4)
    assert (counter.frame_count, len(tunings)) == (1, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_reads_and_writes_a_changed_input_in_order(device):
    def step(a, b, cache, rows):
        y = a @ b + cache
        cache.index_put_((rows,), y[:2])
        a.mul_(2)
        return y, (a @ b) * cache

    inputs = [x.to(device) for x in (randn(10, 24), randn(24, 18), randn(10, 18), torch.tensor([1, 3]))]
    copies = [x.clone() for x in inputs]
    ours = torch.compile(step, backend=ALWAYS, fullgraph=True)(*copies)
    torch.testing.assert_close((ours, copies), (step(*inputs), inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
def test_training_in_inductors_cuda_graphs():
    """The bias's gradient needs workspace, which must come from the graph's pool and go back to it."""
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), fl.torch.Linear(40, 16, activation="silu")).cuda()
    options = {"triton.cudagraphs": True, "falchion.offload": "always"}
    compiled = torch.compile(model, backend="falchion", options=options, fullgraph=True)
    for _ in range(4):  # A warm-up, the capture, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        x = randn(300, 24, device="cuda")
        launches = fl.stats().launches
        ours = tree_leaves(results(compiled, [x]))
        launched = fl.stats().launches - launches
        torch.testing.assert_close(ours, tree_leaves(results(model, [x])), rtol=1e-3, atol=1e-3)
        del ours
    assert launched == 0


def test_pytorchs_caches_serve_the_backend_and_keep_it_apart_from_inductor(tmp_path, monkeypatch):
    def run(backend):
        """Whether the compiled graph came from the cache, and how many of our GEMMs it ran."""
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        with fl.tuning() as tunings:
            torch.compile(lambda a, b: a @ b, backend=backend)(randn(30, 24), randn(24, 18))
        return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"], len(tunings)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert [run(backend) for backend in ("inductor", "falchion", "falchion")] == [(0, 0), (0, 1), (1, 1)]
    with fusion_report() as report:
        assert run("falchion") == (0, 1) and len(report) == 1


def test_inductors_cache_serves_batch_invariant_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for hits in 0, 1:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        compiled = torch.compile(
            lambda a, b: a @ b, backend="falchion", options={"falchion.batch_invariant": True}
        )
        compiled(randn(30, 24), randn(24, 18))
        assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == hits


def test_the_entry_point_registers_the_backend_once(tmp_path):
    (tmp_path / "some-1.dist-info").mkdir()
    (tmp_path / "some-1.dist-info" / "METADATA").write_text("Name: some\nVersion: 1\n")
    declared = (
        (Path(__file__).parent.parent / "pyproject.toml").read_text().split("[project.entry-points.")[1]
    )
    (tmp_path / "some-1.dist-info" / "entry_points.txt").write_text(
        "[" + declared.split("\n\n")[0].replace('"', "")
    )
    script = "import torch; print(torch._dynamo.lookup_backend('falchion').__module__)"
    script = f"import sys; sys.path.append({str(tmp_path)!r}); {script}"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "falchion.torch.backend"
    )
