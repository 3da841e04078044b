"""The operators of `fl.torch`, run eagerly, against PyTorch's own in f64."""

import subprocess
import sys
from functools import partial

import pytest

import falchion as fl

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
ENDS = (3, 3, 9)

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture
def where(kernel_device, monkeypatch):
    """The torch device on which tensors run that device's kernels."""
    monkeypatch.setenv("FALCHION_DEVICE", kernel_device)
    return "cuda" if kernel_device == "cuda" else "cpu"


def tensors(*shapes, dtype=torch.float64, device="cpu"):
    return [shape and torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def linear(x, w, b=None, activation=None):
    return ACTIVATIONS[activation](F.linear(x, w, b))


def mlp(x, w1, b1, w2, b2, activation="gelu_tanh"):
    return F.linear(linear(x, w1, b1, activation), w2, b2)


def conv2d(x, w, b=None, activation=None, **geometry):
    return ACTIVATIONS[activation](F.conv2d(x, w, b, **geometry))


def grouped(a, b):
    spans = [slice(*span) for span in zip((0, *ENDS), ENDS, strict=False)]
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    rows = torch.cat([a[span] @ matrix for span, matrix in zip(spans, b, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - ENDS[-1]))


def our_grouped(a, b):
    return fl.torch.grouped_matmul(a, b, torch.tensor(ENDS, device=a.device))


def check(ours, reference, inputs, tolerance=1e-11, **keywords):
    """The result and every gradient, each element to within `tolerance` of its tensor's largest."""
    exact = [x if x is None else x.detach().cpu().double().requires_grad_(x.requires_grad) for x in inputs]
    y, expected = ours(*inputs, **keywords), reference(*exact, **keywords)
    assert y.dtype == inputs[0].dtype and y.device == inputs[0].device
    dy = torch.randn(y.shape).to(y.dtype)
    wanted = [[x for x in side if x is not None and x.requires_grad] for side in (inputs, exact)]
    got = y, *torch.autograd.grad(y, wanted[0], dy.to(y.device))
    for one, other in zip(
        got, (expected, *torch.autograd.grad(expected, wanted[1], dy.double())), strict=True
    ):
        scale = other.abs().max().item() if other.numel() else 0
        torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=tolerance * scale)
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs, **keywords), y)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    check(fl.torch.linear, linear, tensors((2, 3, 7), (5, 7), (5,)), activation=activation)
    check(fl.torch.mlp, mlp, tensors((2, 3, 7), (9, 7), (9,), (5, 9), (5,)), activation=activation)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (1,)])
def test_few_rows(rows):
    check(fl.torch.linear, linear, tensors((*rows, 7), (5, 7), (5,)), activation="silu")
    check(fl.torch.mlp, mlp, tensors((*rows, 7), (9, 7), None, (5, 9), None))


@pytest.mark.parametrize("position", range(5))
def test_one_gradient_alone(position):
    def only(inputs):
        return [x.requires_grad_(at == position % len(inputs)) for at, x in enumerate(inputs)]

    check(fl.torch.mlp, mlp, only(tensors((3, 7), (9, 7), (9,), (5, 9), (5,))))
    check(fl.torch.linear, linear, only(tensors((3, 7), (5, 7), (5,))), activation="tanh")
    check(fl.torch.conv2d, conv2d, only(tensors((2, 3, 5, 6), (4, 3, 2, 3), (4,))), activation="tanh")


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5), (5, 4)),
        ((5,), (5,)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5,)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((6, 1, 3, 5), (2, 5, 4)),
    ],
)
def test_matmul(shapes):
    check(fl.torch.matmul, torch.matmul, tensors(*shapes))
    assert torch.autograd.gradgradcheck(fl.torch.matmul, tensors(*shapes), fast_mode=True)


@pytest.mark.parametrize("shapes", [((11, 5), (3, 5, 4)), ((5, 11), (11, 4))])
def test_grouped_matmul(shapes):
    check(our_grouped, grouped, tensors(*shapes))
    assert torch.autograd.gradgradcheck(our_grouped, tensors(*shapes), fast_mode=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        (((2, 4, 7, 8), (6, 4, 3, 2), (6,)), {"stride": (2, 1), "padding": [1, 2], "activation": "gelu"}),
        (((2, 4, 7, 8), (6, 2, 3, 2), None), {"groups": 2, "dilation": (2, 3), "padding": "same"}),
        (((4, 7, 8), (6, 4, 1, 1), (6,)), {"padding": "valid"}),
        (((0, 4, 7, 8), (4, 1, 3, 3), (4,)), {"groups": 4}),
    ],
)
def test_conv2d(shapes, keywords):
    check(fl.torch.conv2d, conv2d, tensors(*shapes), **keywords)


def test_relu_stops_an_infinite_gradient():
    x, one = torch.tensor([[-1.0], [4.0]], requires_grad=True), torch.ones(1, 1)
    for y in (
        fl.torch.linear(x, one, None, "relu"),
        fl.torch.mlp(x, one, None, one, None, "relu"),
        fl.torch.conv2d(x[None], one[None, None], activation="relu"),
    ):
        assert torch.autograd.grad(y.sqrt().sum(), x)[0].tolist() == [[0], [0.25]]


@pytest.mark.parametrize("position", range(2))
@pytest.mark.parametrize(
    ("ours", "reference", "shapes"),
    [
        (fl.torch.linear, linear, ((2, 3, 7), (5, 7))),
        (fl.torch.mlp, mlp, ((3, 7), (9, 7), None, (5, 9), None)),
        (fl.torch.matmul, torch.matmul, ((2, 3, 7), (7, 5))),
        (our_grouped, grouped, ((11, 5), (3, 5, 4))),
    ],
)
def test_an_operand_is_not_saved_for_a_frozen_partners_gradient(ours, reference, shapes, position):
    inputs = [x if x is None else x.requires_grad_(at == position) for at, x in enumerate(tensors(*shapes))]
    learned = inputs[position]
    expected = torch.autograd.grad(reference(*inputs).sum(), learned)
    y = ours(*inputs)
    learned.detach().zero_()
    y.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), learned), expected)


def test_the_kernels(where):
    """bf16 keeps 8 bits, and a gradient is rounded up to four times on its way."""
    make = partial(tensors, dtype=torch.bfloat16, device=where)
    x, w1, b1, w2, b2 = make((2, 75, 64), (136, 64), (136,), (40, 136), (40,))
    check(fl.torch.mlp, mlp, [x, (w1 / 8).detach().requires_grad_(), b1, w2, b2], 2**-6)
    check(fl.torch.linear, linear, make((150, 64), (137, 64)), 2**-8)  # Its dy has unaligned rows.


@pytest.mark.gpu
def test_the_other_kernels():
    make = partial(tensors, dtype=torch.bfloat16, device="cuda")
    x, w, b = make((2, 16, 9, 11), (24, 16, 3, 3), (24,))
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    check(fl.torch.conv2d, conv2d, [x, w, b], 2**-6, padding=1, activation="silu")
    check(our_grouped, grouped, make((11, 16), (3, 16, 24)), 2**-8)


def test_an_unaligned_gradient_is_copied_once(where):
    x, w, dy = tensors((150, 64), (137, 64), (150, 137), dtype=torch.bfloat16, device=where)
    launches = []
    for wanted in ([x], [w], [x, w]):
        y = fl.torch.linear(*[t if any(t is u for u in wanted) else t.detach() for t in (x, w)])
        before = fl.stats()["launches"]
        torch.autograd.grad(y, wanted, dy.detach())
        launches.append(fl.stats()["launches"] - before)
    assert launches[2] == launches[0] + launches[1] - 1


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_repeated_backward_passes_read_each_tensor_anew(activation, where):
    """In the first, one tensor has every role. Later ones have other addresses, strides and alignments."""
    make = partial(tensors, dtype=torch.bfloat16, device=where)
    (same,) = make((16, 16))
    torch.autograd.grad(fl.torch.linear(same, same, None, activation), same, same.detach())
    for view in [lambda x: x[:16], lambda x: x[:16].T, lambda x: x.flatten()[1:257].view(16, 16)] * 2:
        (x,), (w1, w2, b) = make((17, 16)), make((16, 16), (16, 16), (16,))
        x = view(x.detach() / 4).requires_grad_()
        check(fl.torch.linear, linear, [x, w1], 2**-6, activation=activation)
        check(fl.torch.mlp, mlp, [x, w1, b, w2, None], 2**-6, activation=activation)


@pytest.mark.parametrize("shape", [(6, 16), (2, 3, 16)])
@pytest.mark.parametrize("loss", [torch.sum, torch.linalg.vector_norm])  # One's gradient is expanded.
def test_a_repeated_backward_pass_is_not_prepared_again(shape, loss, monkeypatch):
    x, w = tensors(shape, (8, 16))
    expected = torch.autograd.grad(loss(F.linear(x, w)), (x, w))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss(fl.torch.linear(x, w)), (x, w)), expected)
        monkeypatch.setattr("falchion.torch.sites.JointSite.prepare", None)


def test_a_repeated_backward_pass_heeds_a_change_of_device(monkeypatch):
    launches = []
    for device in ["cpu", "cpu", "emulator", "emulator", "cpu"]:
        monkeypatch.setenv("FALCHION_DEVICE", device)
        before = fl.stats().launches
        check(fl.torch.linear, linear, tensors((24, 16), (8, 16), dtype=torch.bfloat16), 2**-8)
        launches.append(fl.stats().launches - before)
    assert launches == [0, 0, 4, 4, 0]


OPERATORS = {
    "matmul": lambda: tensors((2, 3, 5), (5, 4)),
    "grouped_matmul": lambda: [*tensors((11, 5), (3, 5, 4)), torch.tensor(ENDS)],
    "linear": lambda: [*tensors((2, 3, 5), (4, 5), (4,)), "gelu"],
    "mlp": lambda: [*tensors((2, 3, 5), (6, 5), (6,), (4, 6), (4,)), "silu"],
    "conv2d": lambda: [*tensors((2, 3, 5, 6), (4, 3, 2, 3), (4,)), "tanh", (2, 1), (1, 1, 0, 0), (1, 1), 1],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck_and_gradcheck(name):
    operator = getattr(torch.ops.falchion, name).default
    torch.library.opcheck(operator, tuple(OPERATORS[name]()))
    assert torch.autograd.gradcheck(operator, OPERATORS[name](), fast_mode=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operators_themselves_follow_autocast(name):
    """An exported program calls them directly."""
    operator, given = getattr(torch.ops.falchion, name).default, OPERATORS[name]()

    def run(dtype):
        return operator(*[x.to(dtype) if getattr(x, "requires_grad", False) else x for x in given])

    with torch.autocast("cpu", torch.float16):
        y = run(torch.float32)
    torch.testing.assert_close(y, run(torch.float16), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast(place):
    x, w, b = tensors((150, 64), (136, 64), (136,), dtype=torch.float32, device=place)
    with torch.autocast(place, torch.bfloat16):
        y = fl.torch.linear(x, w, b)
    assert torch.equal(y, fl.torch.linear(x.bfloat16(), w.bfloat16(), b.bfloat16()))
    assert y.dtype == torch.bfloat16
    (db,) = torch.autograd.grad(y, b, torch.ones_like(y))
    assert db.dtype == torch.float32 and (db == 150).all()
    with torch.autocast("cpu"):
        assert fl.torch.matmul(*tensors((3, 4), (4, 5))).dtype == torch.float64


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    inputs = tensors((2, 75, 64), (136, 64), (136,), (40, 136), (40,), dtype=torch.bfloat16, device="cuda")
    dy = torch.randn(2, 75, 40, dtype=torch.bfloat16, device="cuda")

    def step():
        y = fl.torch.mlp(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    inputs[0].detach().normal_()
    graph.replay()
    for got, expected in zip(captured, step(), strict=True):
        assert torch.equal(got, expected)


@pytest.mark.gpu
def test_tf32_only_when_pytorch_is_told(request):
    a, b = tensors((150, 64), (64, 136), dtype=torch.float32, device="cuda")
    settings = torch.backends.cuda.matmul  # monkeypatch would try to delete the setting, and leave it on.
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    for setting, precision in (("ieee", None), ("tf32", "tf32")):
        settings.fp32_precision = setting
        assert torch.equal(fl.torch.matmul(a, b), fl.matmul(a, b, precision=precision))


def test_a_custom_epilogue():
    x, w, b, r = tensors((2, 3, 7), (6, 7), (6,), (3, 6))
    for k in (2.0, 3.0):
        y, total = fl.torch.linear(
            x,
            w,
            b,
            "relu",
            epilogue=lambda z, r, s, k=k: (z * k + r * s, fl.sum(z, -1)),
            args={"s": 5, "r": r},
        )
        z = linear(x, w, b, "relu")
        torch.testing.assert_close((y, total), (z * k + r * 5, z.sum(-1)))
    for columns in (6, 4):
        y = fl.torch.matmul(x, w.T[:, :columns], epilogue=lambda z: z / z.shape[-1])
        torch.testing.assert_close(y, x @ w.T[:, :columns] / columns)
    x, w, b = tensors((2, 3, 5, 6), (4, 3, 2, 3), (4,))
    torch.testing.assert_close(fl.torch.conv2d(x, w, b, 2, epilogue=fl.exp), F.conv2d(x, w, b, 2).exp())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_gradients_that_cannot_be_given():
    x, w, b = tensors((3, 7), (6, 7), (6,))
    image, filters = tensors((2, 3, 5, 6), (4, 3, 2, 3))
    for y in fl.torch.linear(x, w, b), fl.torch.mlp(x, w, b, w.T, None), fl.torch.conv2d(image, filters):
        with pytest.raises(fl.Error, match="create_graph"):
            torch.autograd.grad(y.sum(), [w, filters], create_graph=True, allow_unused=True)
    x, w = x.detach(), w.detach()
    for function in (lambda x: fl.torch.linear(x, w), lambda x: fl.torch.linear(x, w, epilogue=fl.exp)):
        with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            function(torch.autograd.forward_ad.make_dual(x, x))
        with pytest.raises(RuntimeError):
            torch.func.jvp(function, (x,), (x,))
        with pytest.raises(RuntimeError):
            torch.func.grad(lambda x, function=function: function(x).sum())(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: fl.torch.linear(x, w.T), r"expected \(\.\.\., inputs\)"),
        (lambda x, w: fl.torch.linear(x, w, w[0, :1]), r"bias has shape \(1,\); expected \(6,\)"),
        (lambda x, w: fl.torch.linear(x, w.float()), "one floating type"),
        (lambda x, w: fl.torch.linear(x, w.to("meta")), "one device"),
        (lambda x, w: fl.torch.linear(x, w, activation="swish"), "activation is 'swish'"),
        (lambda x, w: fl.torch.linear(x, w, args={"s": 1}), "no epilogue"),
        (lambda x, w: fl.torch.linear(x, w, epilogue=lambda z, bias: z, args={"bais": 1}), "did you mean"),
        (lambda x, w: fl.torch.linear(x, w, epilogue=lambda z, s: z, args={"s": [1]}), "tensor or a number"),
        (lambda x, w: fl.torch.linear(x, w, epilogue=lambda z: z + w), "captured"),
        (lambda x, w: fl.torch.matmul(x, w.detach().numpy()), "b is a ndarray"),
        (lambda x, w: fl.torch.matmul(x, w), "cannot multiply"),
        (lambda x, w: fl.torch.conv2d(x, w), "four axes"),
        (lambda x, w: fl.torch.conv2d(x, w, stride=0), "stride is 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(fl.Error, match=message):
        call(*tensors((3, 7), (6, 7)))


def test_modules_load_pytorchs_state():
    nn, image = torch.nn, torch.randn(2, 4, 7, 8)
    geometry = {"stride": 2, "padding": (1, 2), "groups": 2, "padding_mode": "reflect"}
    layers = nn.ModuleDict({"fc1": nn.Linear(8, 9), "relu": nn.ReLU(), "fc2": nn.Linear(9, 3)})
    for ours, theirs, reference in [
        (fl.torch.Linear(8, 5, bias=False), nn.Linear(8, 5, bias=False), None),
        (fl.torch.Conv2d(4, 6, (3, 2), **geometry), nn.Conv2d(4, 6, (3, 2), **geometry), None),
        (fl.torch.MLP(8, 9, 3, activation="relu"), layers, nn.Sequential(*layers.values())),
    ]:
        ours.load_state_dict(theirs.state_dict())
        with torch.inference_mode():
            torch.testing.assert_close(ours(image), (reference or theirs)(image))


class Adapted(fl.torch.Linear):
    def forward(self, input):
        return super().forward(input) + 1


@pytest.mark.parametrize("name", ["fc1", "fc2"])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        lambda layer: layer.register_forward_hook(lambda _, inputs, y: y * 2),
        lambda layer: layer.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
        lambda layer: layer.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)),
        lambda layer: setattr(layer, "__class__", Adapted),
        lambda layer: setattr(layer, "forward", torch.tanh),
        lambda layer: setattr(layer, "activation", "relu"),
    ],
)
def test_an_mlp_heeds_changes_to_its_layers(change, name):
    model, (x,) = fl.torch.MLP(7, 7).double(), tensors((3, 7))
    assert "Mlp" in model(x).grad_fn.name()
    change(getattr(model, name))
    between = torch.nn.Identity() if model.fc1.activation else torch.nn.GELU("tanh")
    check(model, torch.nn.Sequential(model.fc1, between, model.fc2), [x])


def test_torch_is_imported_late_and_cpu_tensors_run_without_a_warning():
    script = """
import sys, falchion as fl
assert "torch" not in sys.modules
layer = fl.torch.Linear(3, 4)
layer(layer.weight).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Falchion" not in done.stderr
