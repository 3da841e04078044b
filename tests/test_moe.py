"""`fl.torch.moe`, against a loop over the experts in f64."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import gpu_torch

import falchion as fl

torch = pytest.importorskip("torch")
F = torch.nn.functional
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "tanh": torch.tanh, None: lambda z: z}


@pytest.fixture
def home(where):
    """The tensors' device."""
    if where == "cuda":
        gpu_torch()
    return "cuda" if where == "cuda" else "cpu"


def by_loop(x, w_gate_up, w_down, experts, weights, activation="silu"):
    y = 0 * x
    for e in range(len(w_down)):
        tokens, choices = (experts.long() == e).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ w_gate_up[e].T).chunk(2, -1)
        results = (ACTIVATIONS[activation](gate) * up) @ w_down[e].T
        y = y.index_add(0, tokens, results * weights[tokens, choices, None])
    return y


def random_layer(home, dtype, tokens=37, hidden=48, inner=24, count=5, k=3):
    """Choices repeat, some are dropped, and the last expert is idle."""
    x = torch.randn(tokens, hidden)
    w_gate_up = torch.randn(count, 2 * inner, hidden) / hidden**0.5
    w_down = torch.randn(count, hidden, inner) / inner**0.5
    experts = torch.randint(max(1, count - 1), (tokens, k))
    outside = torch.tensor([-1, count, count + 256, -(2**40), 2**32])[torch.randint(5, (tokens, k))]
    experts = torch.where(torch.rand(tokens, k) < 0.15, outside, experts)
    weights = torch.rand(tokens, k, dtype=torch.promote_types(dtype, torch.float32))
    return [*(t.to(home, dtype) for t in (x, w_gate_up, w_down)), experts.to(home), weights.to(home)]


def with_gradients(layer, given, dy, wanted=(0, 1, 2, 4), **keywords):
    given = [t.detach().requires_grad_() if at in wanted else t for at, t in enumerate(given)]
    y = layer(*given, **keywords)
    return y.detach(), *torch.autograd.grad(y, [given[at] for at in wanted], dy)


def in_f64(tensors):
    return [t.double() if t.is_floating_point() else t for t in tensors]


def assert_agree(got, expected, dtype):
    """A value is rounded at most four times on its way, and each rounding's errors add up like noise."""
    unit = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 64)
    for own, exact in zip(got, expected, strict=True):
        largest = float(exact.abs().max()) if exact.numel() else 0
        torch.testing.assert_close(own.double(), exact, rtol=0, atol=unit * largest)


def check(given, wanted=(0, 1, 2, 4), layer=fl.torch.moe, **keywords):
    dy = torch.randn_like(given[0])
    expected = with_gradients(by_loop, in_f64(given), dy.double(), wanted, **keywords)
    got = with_gradients(layer, given, dy, wanted, **keywords)
    assert [t.dtype for t in got] == [given[at].dtype for at in (0, *wanted)]
    with torch.no_grad():
        inferred = layer(*given, **keywords)
    assert_agree([*got, inferred], [*expected, expected[0]], given[0].dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_layers(where, home, seed):
    if where == "emulator" and seed > 1:
        pytest.skip("each seed compiles its own kernels")
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = [torch.float16, torch.bfloat16, torch.float16, torch.float32, torch.float64][seed % 5]
    unit, most = 1 if seed % 4 == 1 else 8, 2000 if where == "cuda" else 100
    hidden, inner = (unit * rng.randint(2, 200 // unit) for _ in range(2))
    sizes = rng.randint(1, most), hidden, inner, rng.choice([2, 7, 7, 40]), rng.randint(1, 9)
    check(random_layer(home, dtype, *sizes), activation=list(ACTIVATIONS)[seed // 2 % 4])


@pytest.mark.parametrize(("tokens", "count"), [(0, 3), (1, 1), (50, 256)])
def test_edge_sizes(on_the_cpu, tokens, count):
    torch.manual_seed(0)
    given = random_layer("cpu", torch.float64, tokens, 8, 4, count)
    given[3][:1] = count - 1
    check(given)


@pytest.mark.parametrize(
    ("tokens", "k", "count"),
    [(1, 1, 1), (100, 7, 64), (3001, 3, 5), (75, 4, 1024), (75, 4, 1025), (9001, 8, 130)],
)
def test_the_sort_of_the_choices(where, home, tokens, k, count):
    from falchion.torch.sorting import sort_by_key

    if where == "emulator" and tokens > 5000:
        pytest.skip("it would take long")
    torch.manual_seed(tokens)
    keys, values = (
        torch.randint(-2, count + 2, (k, tokens), device=home).T,
        torch.rand(tokens, k, device=home),
    )
    keys[3::50] += 2**32
    buckets = torch.where((keys >= 0) & (keys < count), keys, count).flatten()
    order, ends = buckets.argsort(stable=True), buckets.bincount(minlength=count)[:count].cumsum(0)
    expected = order // k, values.flatten()[order], order.argsort().view(tokens, k), ends
    for got, exact in zip(sort_by_key(keys, values, count), expected, strict=True):
        assert torch.equal(got, exact)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (4,)], ids=str)
def test_any_one_gradient(on_the_cpu, wanted):
    torch.manual_seed(0)
    check(random_layer("cpu", torch.float64), wanted)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32], ids=str)
def test_experts_of_other_types(on_the_cpu, dtype):
    torch.manual_seed(0)
    given = random_layer("cpu", torch.float64, count=200)
    given[3] = given[3].to(dtype)
    check(given)


def test_nan_in_what_is_not_chosen_reaches_nothing(home):
    torch.manual_seed(0)
    given = x, w_gate_up, w_down, experts, weights = random_layer(home, torch.float16)
    experts[3], dy = -1, torch.randn_like(x)
    clean = with_gradients(fl.torch.moe, given, dy)
    x[3] = dy[3] = w_gate_up[-1] = w_down[-1] = weights[(experts < 0) | (experts >= 5)] = torch.nan
    for got, expected in zip(with_gradients(fl.torch.moe, given, dy), clean, strict=True):
        assert torch.equal(got, expected)


def test_it_keeps_only_x_and_the_pre_activations(on_the_cpu):
    given, kept = random_layer("cpu", torch.float32), []
    for at in (0, 1, 2, 4):
        given[at].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        fl.torch.moe(*given)
    large = [shape for shape in kept if shape.numel() > 37 * 3]
    assert large == [(37, 48), (37 * 3, 2 * 24), given[1].shape, given[2].shape]


def test_compiled_with_dynamic_shapes(on_the_cpu):
    torch.manual_seed(0)
    torch._dynamo.reset()
    compiled = torch.compile(fl.torch.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    check(random_layer("cpu", torch.float32), layer=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(random_layer("cpu", torch.float32, tokens=61), layer=compiled)


def test_the_result_may_be_modified_in_place(on_the_cpu):
    torch.manual_seed(0)
    given = random_layer("cpu", torch.float64)
    check(given, layer=lambda x, *others: fl.torch.moe(x, *others).add_(x).sub_(x))


def test_autocast(on_the_cpu):
    torch.manual_seed(0)
    given = random_layer("cpu", torch.float32)
    dy = torch.randn_like(given[0]).bfloat16()
    got = with_gradients(torch.autocast("cpu")(fl.torch.moe), given, dy)
    assert [t.dtype for t in got] == [torch.bfloat16] + [torch.float32] * 4
    assert_agree(got, with_gradients(by_loop, in_f64(given), dy.double()), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "inductor"])
def test_a_captured_step_follows_new_choices_with_the_same_bits(compiles):
    gpu_torch().manual_seed(0)
    given, other = (random_layer("cuda", torch.bfloat16, 1500, 256, 128, 16, 4) for _ in range(2))
    layer = torch.compile(fl.torch.moe, fullgraph=True) if compiles else fl.torch.moe
    dy, graph, stream = torch.randn_like(given[0]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = with_gradients(layer, other, dy)
    with torch.cuda.graph(graph, stream=stream):
        got = with_gradients(layer, given, dy)
    for old, new in zip(given, other, strict=True):
        old.copy_(new)
    graph.replay()
    assert all(map(torch.equal, got, expected))
    assert_agree(got, with_gradients(by_loop, in_f64(other), dy.double()), torch.bfloat16)


@pytest.mark.parametrize("dtype", ["int4", "e4m3"])
def test_scaled_weights(where, home, dtype):
    if where == "emulator" and dtype != "int4":
        pytest.skip("one is enough")
    torch.manual_seed(0)
    given = random_layer(home, torch.float16, 20, 128, 128)
    scaled = [fl.quantize(w, dtype, (1, 64)) for w in given[1:3]]
    given[1:3] = [w.dequantize().half() for w in scaled]

    def layer(x, _, __, experts, weights):
        return fl.torch.moe(x, *scaled, experts, weights)

    check(given, (0, 4), layer)
    if (where, dtype) == ("cpu", "int4"):
        torch._dynamo.reset()
        check(given, (0, 4), torch.compile(layer, backend="aot_eager", fullgraph=True))


def test_gating_on_quantised_weights_reserves_no_room_for_them():
    w = fl.quantize(torch.ones(4, 1024, 512).half(), "int4", (1, 128), device="cpu")
    keywords = {"offsets": [2, 4, 6, 8], "epilogue": lambda z: fl.maximum(*fl.split(z, 2, -1))}
    found = fl.explain(fl.grouped_matmul, torch.ones(8, 512).half(), w.mT, **keywords, device="emulator")
    assert found.program.workspace_bytes == 8 * 1024 * 4  # The accumulators.


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (0, lambda x: x[None], r"x has shape \(1, 37, 48\)"),
        (0, lambda x: x.numpy(), "x is a ndarray"),
        (1, lambda w: w[:, :24], r"w_gate_up \(5, 24, 48\)"),
        (2, lambda w: w.mT, r"w_down \(5, 24, 48\)"),
        (2, lambda w: w.half(), "w_down has type torch.float16"),
        (2, lambda w: w.to("meta"), "w_down is on meta"),
        (3, lambda experts: experts.float(), "experts has type torch.float32"),
        (4, lambda weights: weights[:, :2], r"weights \(37, 2\)"),
        (4, lambda weights: weights.long(), "weights has type torch.int64"),
    ],
)
def test_refusals(at, change, message):
    given = random_layer("cpu", torch.float32)
    given[at] = change(given[at])
    with pytest.raises(fl.Error, match=message):
        fl.torch.moe(*given)


def test_a_transformers_model(on_the_cpu):
    transformers = pytest.importorskip("transformers", "5")
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("falchion", fl.torch.transformers_experts)
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(
        **sizes, moe_intermediate_size=24, num_experts=4, initializer_range=0.2
    )
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(50, (2, 9))

    def step(implementation):
        model.set_experts_implementation(implementation)
        with torch.profiler.profile() as profile:
            output = model(ids, labels=ids)
        assert any("falchion" in event.name for event in profile.events()) == (implementation == "falchion")
        return output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))

    torch.testing.assert_close(step("falchion"), step("eager"))
    experts = model.model.layers[0].mlp.experts
    del experts.act_fn
    experts.act_fn = F.gelu
    torch.testing.assert_close(step("falchion"), step("eager"))

    config = transformers.GptOssConfig(**sizes, intermediate_size=24, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="falchion")
    with pytest.raises(fl.ArgumentError, match="GptOssExperts has biases"):
        model(ids)


def test_the_expert_parallel_example_in_two_processes(tmp_path):
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        pytest.skip("needs gloo")
    example = Path(__file__).parent.parent / "examples/distributed/expert_parallel.py"
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "WORLD_SIZE": "2"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "FALCHION_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, example, f"file://{tmp_path / 'store'}"]
    workers = [subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
