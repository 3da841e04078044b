"""`fl.torch` under the tools that work on any PyTorch model, against PyTorch's own layers."""

import copy
import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import falchion as fl

pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
ACTIVATIONS = {
    None: nn.Identity(),
    "relu": nn.ReLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
}
OFFSETS = torch.tensor([4, 11])


def tensors(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def both_mlps(activation="gelu_tanh"):
    ours, theirs = fl.torch.MLP(7, 9, 5, activation=activation).double(), nn.Sequential()
    for name, layer in (("fc1", nn.Linear(7, 9)), ("act", ACTIVATIONS[activation]), ("fc2", nn.Linear(9, 5))):
        theirs.add_module(name, layer.double())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_same_training(ours, theirs):
    (x,) = tensors((3, 7))

    def run(model):
        y, learned = model(x), [p for p in model.parameters() if p.requires_grad]
        return y, torch.autograd.grad(y.square().sum(), [x, *learned])

    torch.testing.assert_close(run(ours), run(theirs))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        torch.manual_seed(1)
        self.base = base
        self.down, self.up = map(nn.Parameter, tensors((base.in_features, 2), (2, base.out_features)))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("names", [["fc1"], ["fc2"], ["fc1", "fc2"]], ids="+".join)
def test_an_adapter_is_added_before_an_mlps_activation(names, activation):
    models = both_mlps(activation)
    for model in models:
        for name in names:
            setattr(model, name, LowRank(getattr(model, name)))
    assert_same_training(*models)


@pytest.mark.filterwarnings("ignore")
def test_pefts_lora_trains_and_merges():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["fc1", "fc2"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours, theirs = map(adapted, both_mlps())
    assert_same_training(ours, theirs)
    (x,) = tensors((3, 7))
    merged = ours.merge_and_unload()(x)
    torch.testing.assert_close(merged, theirs(x))
    assert "Mlp" in merged.grad_fn.name()


def test_an_mlp_that_was_pickled_with_the_activation_in_fc1():
    old, theirs = both_mlps("silu")
    del old.activation
    old.fc1.activation = "silu"
    ours = pickle.loads(pickle.dumps(old))
    assert_same_training(ours, theirs)
    ours.fc1, theirs.fc1 = LowRank(ours.fc1), LowRank(theirs.fc1)
    assert_same_training(ours, theirs)


@pytest.mark.parametrize("hooked", [False, True])
def test_an_activation_given_to_fc1_replaces_the_mlps(hooked):
    ours, theirs = both_mlps()
    ours.fc1.activation, theirs.act = "tanh", nn.Tanh()
    if hooked:
        ours.fc1.register_forward_hook(lambda *_: None)
    assert_same_training(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "sizes"), [(fl.torch.Linear, (16, 24)), (fl.torch.Conv2d, (4, 6, 3)), (fl.torch.MLP, (4, 6))]
)
def test_skip_init(kind, sizes):
    state = torch.get_rng_state()
    layer = nn.utils.skip_init(kind, *sizes, activation="relu", dtype=torch.float64)
    assert torch.equal(state, torch.get_rng_state()) and layer.activation == "relu"
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("cpu", torch.float64)}


def test_a_device_by_position():
    assert fl.torch.Linear(16, 24, True, "meta").weight.is_meta


def grouped(a, b):
    if b.dim() == 2:
        return torch.stack([a[:, :4] @ b[:4], a[:, 4:] @ b[4:]])
    return torch.cat([a[:4] @ b[0], a[4:] @ b[1]])


# Ours, PyTorch's, and the shapes of their inputs.
CASES = {
    "matmul": (fl.torch.matmul, torch.matmul, [(6, 1, 3, 5), (2, 5, 4)]),
    "vector": (fl.torch.matmul, lambda a, b: (a @ b[:, None])[..., 0], [(3, 5), (5,)]),
    "groups of M": (partial(fl.torch.grouped_matmul, offsets=OFFSETS), grouped, [(11, 5), (2, 5, 4)]),
    "groups of K": (partial(fl.torch.grouped_matmul, offsets=OFFSETS), grouped, [(5, 11), (11, 4)]),
    "linear": (
        partial(fl.torch.linear, activation="tanh"),
        lambda *x: F.linear(*x).tanh(),
        [(2, 4, 16), (24, 16), (24,)],
    ),
    "conv2d": (
        partial(fl.torch.conv2d, stride=2, padding=1),
        partial(F.conv2d, stride=2, padding=1),
        [(2, 3, 7, 9), (4, 3, 2, 3), (4,)],
    ),
    "one image": (fl.torch.conv2d, F.conv2d, [(3, 7, 9), (4, 3, 2, 3), (4,)]),
    "mlp": (
        lambda x, w1, w2: fl.torch.mlp(x, w1, None, w2, None, "relu"),
        lambda x, w1, w2: F.linear(F.linear(x, w1).relu(), w2),
        [(2, 3, 7), (9, 7), (5, 9)],
    ),
}
WITH_EPILOGUE = [name for name in CASES if name != "mlp"]


def flops(function, inputs):
    """Of the forward pass, and of both passes."""
    with FlopCounterMode(display=False) as counter:
        y = function(*inputs)
        forward = counter.get_total_flops()
        if y.requires_grad:
            y.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("learned", [(), (0,), (1,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_flops_are_counted_as_pytorchs_are(name, learned):
    ours, theirs, shapes = CASES[name]
    inputs = [x.requires_grad_(at in learned) for at, x in enumerate(tensors(*shapes))]
    assert flops(ours, inputs) == flops(theirs, inputs) > (0, 0)
    if name in WITH_EPILOGUE and not learned:
        assert flops(partial(ours, epilogue=lambda z: fl.sum(z, -1)), inputs) == flops(theirs, inputs)


def test_the_flops_of_a_convolutions_gradients_in_a_compiled_graph():
    from falchion.torch.fused import FUSED, fused_arguments

    x, w, dy = torch.randn(2, 4, 7, 9), torch.randn(6, 2, 2, 3), torch.randn(2, 6, 6, 7)
    for operation, other, like in (("conv2d_dgrad", w, x), ("conv2d_wgrad", x, w)):
        arguments = fused_arguments(operation, (dy, other), shape=like.shape, groups=2)
        assert flops(lambda *x: FUSED(*x)[0], arguments) == flops(partial(F.conv2d, groups=2), (x, w))


@pytest.mark.parametrize("name", CASES)
def test_selective_checkpointing_saves_the_operators_that_the_manual_lists(name):
    manual = (Path(__file__).parent.parent / "docs/pytorch.md").read_text()
    names = re.search(r"^GEMMS = (.*)", manual, re.MULTILINE)[1].strip('"').split()
    saved = [getattr(torch.ops.falchion, each).default for each in names]
    ours, theirs, shapes = CASES[name]
    inputs = tensors(*shapes)

    def gradients(policy):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        y = checkpoint(lambda *x: ours(*x).sin(), *inputs, use_reentrant=False, context_fn=contexts)
        with FlopCounterMode(display=False) as counter:
            y.sum().backward()
        return counter.get_total_flops()

    forward, both = flops(theirs, tensors(*shapes))
    assert gradients(saved) == both - forward
    expected = torch.autograd.grad(theirs(*inputs).sin().sum(), inputs)
    torch.testing.assert_close([x.grad for x in inputs], expected)
    assert gradients([]) == both


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", ["matmul", "groups of M", "linear", "conv2d", "mlp"])
def test_fp8_tensors_have_no_gradient(name, backend):
    ours, _, shapes = CASES[name]
    inputs = [torch.randn(shape).to(torch.float8_e4m3fn) for shape in shapes]
    if name == "mlp":  # The hidden layer is in bf16.
        inputs[2] = inputs[2].bfloat16()
    expected = ours(*inputs)
    inputs[1].requires_grad_()
    y = (torch.compile(ours, backend=backend, fullgraph=True) if backend else ours)(*inputs)
    assert torch.equal(y.float(), expected.float())
    with pytest.raises(fl.Error, match=r"gradient of a torch\.float8_e4m3fn tensor.*no scale"):
        y.float().sum().backward()


def test_a_frozen_fp8_operand_lets_a_gradient_through():
    x, w = torch.randn(3, 16).bfloat16().requires_grad_(), torch.randn(16, 8).to(torch.float8_e4m3fn)
    fl.torch.matmul(x, w).sum().backward()
    torch.testing.assert_close(x.grad, w.double().sum(1).expand(3, 16).bfloat16())


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = fl.torch.Conv2d(3, 8, 3, padding=1, padding_mode="reflect", activation="relu")
        self.mlp, self.head = fl.torch.MLP(8, 9), fl.torch.Linear(8, 6, activation="tanh")

    def forward(self, x, offsets):
        y = self.head(self.mlp(self.conv(x).flatten(2).mT))
        return fl.torch.grouped_matmul(fl.torch.matmul(y.mT, y)[0], y.mT, offsets)


def test_symbolic_trace():
    model, inputs = Everything(), (torch.randn(2, 3, 5, 4), torch.tensor([2, 6]))
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    assert torch.equal(traced(*inputs), model(*inputs))

    def gate(x, w, r):
        y, total = fl.torch.linear(x, w, epilogue=lambda z, r: (z * r, fl.sum(z, 0)), args={"r": r + 1})
        return y - total

    x, w, r = tensors((3, 7), (5, 7), (5,))
    traced = copy.deepcopy(torch.fx.symbolic_trace(gate))
    torch.testing.assert_close(traced(x, w, r), x @ w.T * (r + 1) - (x @ w.T).sum(0))


@pytest.mark.parametrize("name", WITH_EPILOGUE)
@pytest.mark.parametrize("batched", ["operand", "argument"])
def test_vmap_with_a_custom_epilogue(name, batched):
    ours, theirs, shapes = CASES[name]

    def epilogue(z, r):
        return z * r, fl.sum(z, z.ndim - 1)

    first, *others = tensors((*shapes[0], 3) if batched == "operand" else shapes[0], *shapes[1:])
    (r,) = tensors((3,) if batched == "argument" else ())
    axes = (-1, None) if batched == "operand" else (None, 0)
    got = torch.vmap(lambda x, r: ours(x, *others, epilogue=epilogue, args={"r": r}), axes)(first, r)
    expected = torch.vmap(lambda x, r: ((z := theirs(x, *others)) * r, z.sum(-1)), axes)(first, r)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_an_epilogue_sees_the_axes_of_one_image(backend):
    def layer(x, w, b, r):
        def epilogue(z, r):
            return z * r / z.shape[0], fl.max(z, (1, 2))

        return fl.torch.conv2d(x, w, b, activation="tanh", epilogue=epilogue, args={"r": r})

    x, w, b, r = tensors((3, 7, 9), (4, 3, 2, 3), (4,), (4, 1, 7))
    z = F.conv2d(x, w, b).tanh()
    layer = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    torch.testing.assert_close(layer(x, w, b, r), (z * r / 4, z.amax((1, 2))))
    with pytest.raises(fl.Error, match=r"fl\.index; expected x\[None\]"):
        fl.torch.conv2d(x, w, epilogue=lambda z: (z, fl.index(0)))


def test_an_old_pytorch_breaks_the_graph_and_is_told_what_it_lacks():
    script = """
import sys, torch, torch._dynamo, falchion as fl
torch.__version__ = type(torch.__version__)("2.7.1+cu126")
a, b = torch.randn(5, 7), torch.randn(7, 6)
layer = lambda a: fl.matmul(a + 1, b, epilogue=lambda z: fl.relu(z) + fl.index(1), device="cpu") * 2
expected = (((a + 1) @ b).relu() + torch.arange(6)) * 2
torch.testing.assert_close(torch.compile(layer, backend="eager")(a), expected)
assert torch._dynamo.utils.counters["graph_break"] and "falchion.torch" not in sys.modules
import falchion.torch
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: falchion.torch needs PyTorch 2.8 or later, and this is 2.7.1" in done.stderr


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_without_fp32_precision(allowed, monkeypatch):
    from falchion.torch.sites import allows_tf32

    matmul, cudnn = SimpleNamespace(allow_tf32=allowed), SimpleNamespace(allow_tf32=not allowed)
    monkeypatch.setattr(torch, "backends", SimpleNamespace(cuda=SimpleNamespace(matmul=matmul), cudnn=cudnn))
    assert (allows_tf32(like_cudnn=False), allows_tf32(like_cudnn=True)) == (allowed, not allowed)


def test_a_huge_integer_argument_is_named():
    with pytest.raises(fl.ArgumentError, match=r"args\['s'\] is 1000.*fits in int64"):
        fl.torch.matmul(torch.ones(2, 3), torch.ones(3, 4), epilogue=lambda y, s: y * s, args={"s": 10**400})
