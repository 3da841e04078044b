"""What the backend takes, what it leaves, and how its generated code reaches a launch."""

import json
import re
import threading

import pytest
import torch
from backend_helpers import ALWAYS, DEVICES, STRICT, assert_agrees, fused, on_fakes, randn, results
from torch import nn
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import falchion as fl
import falchion.torch as ft
from falchion.arrays import Layout
from falchion.core.dtypes import as_dtype
from falchion.core.target import TYPICAL
from falchion.ops import arguments
from falchion.torch import sites
from falchion.torch.backend import compile_graph, offload
from falchion.torch.backend.inlining import inline_operators
from falchion.torch.backend.options import Options
from falchion.torch.backend.rewrite import FuseEpilogues
from falchion.tuner import verdicts

BF16 = {"rtol": 2**-6, "atol": 2**-4}

pytestmark = pytest.mark.usefixtures("fresh_torch", "exact_cudnn")


@pytest.fixture
def reads(monkeypatch):
    """A list that grows whenever a call's signature is read."""
    seen = []
    monkeypatch.setattr(sites, "read_arguments", lambda *x: seen.append(x) or arguments.read_arguments(*x))
    return seen


def report_of(function, *inputs, backend=STRICT, **options):
    with ft.fusion_report() as report:
        results(torch.compile(function, backend=backend, fullgraph=True, **options), inputs)
    return report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_code_goes_straight_to_a_launch(device, dynamic, reads):
    model = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(24, 24), nn.ReLU())]).to(device)
    compiled = torch.compile(model.requires_grad_(False), backend=ALWAYS, dynamic=dynamic)
    _, (code,) = run_and_get_code(compiled, randn(10, 24, device=device))
    assert code.count("= GraphCall(") == 1 and not re.search(r"buf\d+ = torch\.ops", code)
    for rows in (10, 17, 10, 17) if dynamic else (10, 10):
        assert_agrees(compiled, model, randn(rows, 24, device=device), rtol=1e-4, atol=1e-4)
    assert len(reads) == 1 + dynamic


@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_graph_follows_its_inputs_alignment_and_strides(where, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", where)
    device = "cuda" if where == "cuda" else "cpu"
    memory, w = (randn(*shape, dtype=torch.float16, device=device) for shape in ((4000,), (24, 16)))
    compiled = torch.compile(torch.mm, backend=ALWAYS, dynamic=True)
    for offset, pitch in (8, 32), (3, 32), (8, 40), (8, 27), (8, 32):
        x = memory.as_strided((20, 24), (pitch, 1), offset)
        torch.testing.assert_close(compiled(x, w).float(), x.float() @ w.float(), rtol=2**-10, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_custom_epilogue_keeps_its_scalars(device):
    def function(a, b, count):
        args = {"count": count, "scale": 0.5, "on": True}
        return ft.matmul(a, b, epilogue=lambda y, count, scale, on: y * scale + count * on, args=args)

    compiled = torch.compile(function, backend=ALWAYS, dynamic=True, fullgraph=True)
    a, b = randn(10, 24, device=device), randn(24, 18, device=device)
    for count in 3, 4, 9:
        torch.testing.assert_close(compiled(a, b, count), a @ b * 0.5 + count, rtol=1e-4, atol=1e-4)


def test_a_cpp_wrapper_is_refused():
    with pytest.raises(fl.ArgumentError, match="cpp_wrapper cannot call"):
        compile_graph(None, [], options={"cpp_wrapper": True})


@pytest.mark.parametrize("where", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("after", [torch.sgn, lambda y: torch._neg_view(y.transpose(0, 1))])
def test_a_gradient_whose_values_are_not_in_memory(where, after, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", where)
    device = "cuda" if where == "cuda" else "cpu"
    inputs = randn(4, 3, 7, device=device, grad=True), randn(9, 7, device=device, grad=True)
    for _ in range(2):
        ours, theirs = (results(lambda *x, f=f: after(f(*x)), inputs) for f in (ft.linear, F.linear))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_prepared_call_is_not_given_a_gradient_of_lazy_zeros(device):
    compiled = torch.compile(torch.mm, backend=ALWAYS)
    inputs = randn(10, 24, device=device, grad=True), randn(24, 16, device=device)
    for after in torch.sin, torch.sgn:
        ours, theirs = (results(lambda *x, f=f, g=after: g(f(*x)), inputs) for f in (compiled, torch.mm))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_eager_layers_read_a_signature_once_for_each_layout(reads):
    layer, plain = ft.Linear(24, 40, activation="tanh"), nn.Sequential(nn.Linear(24, 40), nn.Tanh())
    plain[0].load_state_dict(layer.state_dict())
    counts = []
    for x in (
        randn(3, 5, 24),
        randn(3, 5, 24),
        randn(5, 3, 24).transpose(0, 1),
        randn(5, 3, 24).transpose(0, 1),
    ):
        torch.testing.assert_close(results(layer, [x.requires_grad_()]), results(plain, [x]))
        counts.append(len(reads))
    # The transposed input is copied for the weight's gradient, so that call is never kept.
    assert counts == [4, 4, 6, 7]


def test_a_profiler_sees_the_operators():
    layer, x = ft.Linear(24, 40), randn(10, 24)
    layer(x).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"falchion::linear", "falchion::linear_forward", "falchion::linear_backward"} <= names


def test_an_eager_backward_pass_runs_below_a_compiled_function():
    layer, x = ft.Linear(24, 40, activation="silu"), randn(10, 24, grad=True)
    y = layer(x)
    (gradient,) = torch.compile(lambda y: torch.autograd.grad(y.sum(), x), backend="eager")(y)
    expected = torch.autograd.grad(F.silu(F.linear(x, layer.weight, layer.bias)).sum(), x)
    torch.testing.assert_close(gradient, expected[0])


def grouped_inputs(device, ends):
    a, b = (randn(*shape, dtype=torch.bfloat16, device=device) for shape in ((48, 32), (3, 24, 32)))
    return a.requires_grad_(), b.div(4).requires_grad_(), torch.tensor(ends, dtype=torch.int32, device=device)


def by_loop(a, b, offs):
    ends = [0, *offs.tolist()]
    rows = [a[ends[g] : ends[g + 1]] @ b[g] for g in range(len(b))]
    return torch.cat([*rows, a.new_zeros(len(a) - ends[-1], b.shape[2])])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grouped", [torch._grouped_mm, ft.grouped_matmul], ids=["pytorch", "ours"])
def test_grouped_gemms_and_their_gradients(device, grouped):
    inputs = grouped_inputs(device, [16, 16, 48])
    compiled = torch.compile(
        lambda a, b, offs: F.silu(grouped(a, b.mT, offs)), backend=ALWAYS, fullgraph=True
    )
    with ft.fusion_report() as report:
        ours = results(compiled, inputs)
    torch.testing.assert_close(
        ours, results(lambda a, b, offs: F.silu(by_loop(a, b.mT, offs)), inputs), **BF16
    )
    assert [line.split()[0] for line in report] == ["grouped_matmul"] * 3
    assert "fuses" in report[0] and "silu" in report[0] and not any("PyTorch" in line for line in report)


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        (lambda y, r, mask: y.masked_fill(mask, 0) * r, "fuses masked_fill, mul"),
        (lambda y, r, mask: y.masked_fill(mask, 0) + r, "fuses masked_fill; stops at add, which would not"),
        (lambda y, r, mask: y.masked_fill(mask, 2), "fuses nothing; stops at masked_fill, which would not"),
    ],
)
def test_rows_past_the_last_offset_keep_what_the_graph_gives_them(after, outcome):
    a, b, offs = (x.detach() for x in grouped_inputs("cpu", [16, 16, 32]))
    others = randn(48, 24, dtype=torch.bfloat16), torch.arange(48)[:, None] >= 32
    compiled = torch.compile(lambda *x: after(torch._grouped_mm(a, b.mT, offs), *x), backend=STRICT)
    with ft.fusion_report() as report:
        torch.testing.assert_close(compiled(*others), after(by_loop(a, b.mT, offs), *others), **BF16)
    assert outcome in report[0]


def inlined(graph, example_inputs):
    inline_operators(graph)
    return STRICT(graph, example_inputs)


def test_our_own_layers_fuse_as_pytorchs_do():
    def block(layers):
        conv, mlp, linear = layers
        return lambda x: checkpoint(linear, mlp(conv(x).relu()) + 1, use_reentrant=False).sigmoid()

    ours = ft.Conv2d(4, 6, 3, padding=(1, 0)), ft.MLP(5, 16, 8), ft.Linear(8, 24, activation="silu")
    mlp = nn.Sequential(nn.Linear(5, 16), nn.GELU("tanh"), nn.Linear(16, 8))
    theirs = nn.Conv2d(4, 6, 3, padding=(1, 0)), mlp, nn.Sequential(nn.Linear(8, 24), nn.SiLU())
    x = randn(2, 4, 9, 7, grad=True)
    report = fused(block(ours), x, backend=inlined)
    assert report == fused(block(theirs), x) and "sigmoid" in report[3]


def test_operators_with_no_equivalent_run_as_they_were_written():
    x, w = randn(2, 4, 9, 7), randn(6, 4, 3, 3)
    report = fused(lambda x, w: ft.conv2d(x, w, padding=((1, 0), (0, 2))), x, w, backend=inlined)
    assert report == ["conv2d runs on Falchion as it was written"]
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((10, 24), (24, 18)))
    assert fused(ft.matmul, a, b, backend=inlined) == ["matmul runs on Falchion as it was written"]


@pytest.mark.parametrize("size", [3, 2])
def test_same_padding_has_an_equivalent(size):
    def function(x, w):
        return ft.conv2d(x, w, padding="same", activation="tanh")

    (line,) = fused(function, randn(2, 4, 9, 7), randn(6, 4, size, 3), backend=inlined)
    assert line == "conv2d fuses tanh"


def test_mixed_operands_under_autocast_have_an_equivalent():
    function = torch.autocast("cpu", torch.bfloat16)(lambda a, b: ft.matmul(a, b).relu())
    inputs = randn(10, 24, dtype=torch.bfloat16), randn(24, 18)
    assert fused(function, *inputs, backend=inlined, **BF16) == ["matmul fuses relu"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b, keep: ft.matmul(a[keep], b, epilogue=fl.relu), [(10, 7), (7, 9)]),
        (lambda a, b, keep: ft.matmul(a, b[:, keep]), [(3, 5, 7), (7, 10)]),
        (lambda x, w, keep: ft.conv2d(x[keep].permute(0, 3, 1, 2), w), [(10, 5, 7, 3), (4, 3, 2, 2)]),
        (lambda x, w, keep: ft.conv2d(x, w), [(2, 0, 5, 7), (4, 0, 2, 2)]),
        (lambda a, b, keep: ft.grouped_matmul(a[keep], b, keep[:3].cumsum(0).int()), [(10, 7), (3, 7, 9)]),
    ],
)
def test_sizes_that_are_zero_or_depend_on_data_run_as_they_were_written(function, shapes):
    inputs = *[randn(*shape) for shape in shapes], torch.arange(10) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (line,) = fused(function, *inputs, backend=inlined)
    assert line.endswith("runs on Falchion as it was written")


def test_a_gemm_past_our_limits_is_left_with_nothing_added():
    specs = ((4096, 8, 1024, 1024), torch.float16), ((8, 8, 1, 3), torch.float16)
    (line,), targets = on_fakes(F.conv2d, *specs)
    assert "is left to PyTorch: Falchion refuses it" in line
    assert targets == [torch.ops.aten.convolution.default]


def test_a_gemm_that_there_is_no_memory_to_time_is_left(monkeypatch):
    def measure(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(offload.devices, "get_target", lambda device: TYPICAL[80])
    monkeypatch.setattr(offload.measured, "_measure", measure)
    specs = ((40, 24), torch.float16), ((24, 16), torch.float16)
    (line,), _ = on_fakes(torch.ops.aten.mm, *specs, device="cuda:0")
    assert line.endswith("is left to PyTorch: there is too little free memory to time it")


def test_a_few_rows_are_timed_in_groups_that_hold_them_all(monkeypatch):
    offsets = []

    def verdict(gemm, call, target):
        offsets.append(offload.measured.equal_groups(gemm))
        return verdicts.Verdict(9.0, 1.0)

    monkeypatch.setattr(offload.devices, "get_target", lambda device: TYPICAL[80])
    monkeypatch.setattr(offload.measured, "verdict", verdict)
    specs = ((6, 32), torch.bfloat16), ((4, 32, 16), torch.bfloat16), ((4,), torch.int32)
    on_fakes(torch.ops.aten._grouped_mm, *specs, device="cuda:0")
    assert offsets == [[1, 3, 4, 6]]


def test_the_report_has_gemms_with_another_result_type_and_bilinear_layers():
    def function(c, a, b, w):
        return torch.ops.aten.mm.dtype(a, b, torch.float32), F.bilinear(a, c, w)

    specs = [(shape, torch.float16) for shape in ((40, 16), (40, 24), (24, 16), (5, 24, 16))]
    assert on_fakes(function, *specs)[0] == [
        "matmul float16 (40, 24) x (24, 16) fuses nothing",
        "trilinear float16 (40, 24) x (5, 24, 16) is left to PyTorch: it has three operands",
    ]


@pytest.mark.parametrize(
    ("after", "stop"),
    [
        (lambda y: y.relu(), "relu"),
        (lambda y: y.relu().sum(1), "relu; stops at sum, which is not pointwise"),
        (lambda y: y.sin(), "nothing; stops at sin, which is not among an epilogue's operations"),
        (lambda y: y.T + 1, "nothing; stops at permute, which rearranges the result"),
        (lambda y: y.view(20, 9) + 1, "nothing; stops at view, which regroups the result's columns"),
        (lambda y: (z := y.view(10, 2, 9), z + 1), "add, with 2 outputs"),
        (
            lambda y: y.long(),
            "nothing; stops at cast, which has a type, or a mix of types, that an epilogue lacks",
        ),
        (lambda y: y.view(2, 5, 18).cumsum(2), "nothing; stops at cumsum, which is not pointwise"),
        (lambda y: y @ torch.ones(18, 8), "nothing; stops at mm, which needs it in memory"),
        (lambda y: y + torch.arange(2).view(2, 1, 1), "nothing; stops at add, which broadcasts the result"),
        (lambda y: y.half().float().sum(), "cast; stops at cast, which would make the GEMM store more bytes"),
    ],
)
def test_the_report_says_what_stopped_a_fusion(after, stop):
    line = report_of(lambda a, b: after(a @ b), randn(10, 24), randn(24, 18))[0]
    assert line == f"matmul float32 (10, 24) x (24, 18) fuses {stop}"


def test_the_report_has_the_products_that_are_not_rewritten():
    def function(a, b, v, q):
        attention = F.scaled_dot_product_attention(q, q, q)
        return torch._int_mm(a, b), a.float() @ v, attention, ft.matmul(q, q.mT, epilogue=fl.relu)

    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((32, 24), (24, 16)))
    outcomes = [line.rpartition(") ")[2] for line in report_of(function, a, b, randn(24), randn(1, 2, 5, 8))]
    assert sorted(outcomes) == [
        "is left to PyTorch: Inductor has made it a multiplication and a sum",
        "is left to PyTorch: it is attention",
        "is left to PyTorch: its operands are quantised",
        "runs on Falchion as it was written",
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_the_report_has_checkpointed_attention(device):
    def function(q):
        return checkpoint(lambda q: F.scaled_dot_product_attention(q, q, q).sin(), q, use_reentrant=False)

    report = report_of(function, randn(1, 2, 16, 64, device=device, grad=True), backend=ALWAYS)
    assert ["backward" in line for line in report] == [False, False, True]
    assert all(
        line.endswith("(1, 2, 16, 64) x (1, 2, 16, 64) is left to PyTorch: it is attention")
        for line in report
    )


@pytest.mark.parametrize("device", DEVICES)
def test_an_odd_width_gradient_is_written_aligned(device):
    head = nn.Linear(16, 203).to(device, torch.bfloat16)
    x, target = (
        randn(4, 10, 16, dtype=torch.bfloat16, device=device, grad=True),
        torch.arange(40, device=device),
    )

    def loss(x):
        return F.nll_loss(head(x).flatten(0, 1).float().log_softmax(1), target, reduction="sum")

    def gradients(function):
        return torch.autograd.grad(function(x), [x, *head.parameters()])

    ours, (_, backward) = run_and_get_code(gradients, torch.compile(loss, backend=ALWAYS))
    torch.testing.assert_close(ours, gradients(loss), **BF16)
    assert "(40, 203), (256, 1), torch.bfloat16" in backward
    assert "(40, 203), (203, 1), torch.bfloat16" not in backward


@pytest.mark.parametrize("where", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_odd_width_input_is_realigned_once(where, monkeypatch):
    def function(dy, w, x, r):
        rows = dy.flatten(0, 1)
        return (rows @ w).view(r.shape) + r, rows.T @ x

    monkeypatch.setenv("FALCHION_DEVICE", where)
    shapes, device = [(4, 10, 203), (203, 16), (40, 16), (4, 10, 16)], "cuda" if where == "cuda" else "cpu"
    inputs = [randn(*shape, dtype=torch.bfloat16, device=device) / 2 for shape in shapes]
    ours, (code,) = run_and_get_code(torch.compile(function, backend=ALWAYS), *inputs)
    torch.testing.assert_close(ours, function(*inputs), **BF16)
    assert len(re.findall(r"buf\d+ = torch.ops.falchion.aligned", code)) == 1
    assert "(2560, 256, 1)" in code and "(203, 40), (1, 256)" in code


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_operand_is_stored_once_for_all_of_its_views(device, dynamic):
    def function(x, w, v, other):
        h = x * 2 + 1
        return F.linear(h, w), F.linear(h, v), h.flatten(0, 1).T @ other

    inputs = [randn(*shape, device=device) for shape in [(3, 10, 24), (16, 24), (8, 24), (30, 16)]]
    ours, (code,) = run_and_get_code(torch.compile(function, backend=ALWAYS, dynamic=dynamic), *inputs)
    torch.testing.assert_close(ours, function(*inputs), rtol=1e-4, atol=1e-4)
    assert len(re.findall(r"buf\d+ = empty_strided", code)) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_stored_value_survives_a_scatter_into_its_copy(device):
    """Inductor scatters in place if it sees no later reader. The widths are of aligned and padded rows."""

    def function(angles, heads, rows, *matrices):
        def cleared(x):
            return x.index_put([rows], x.new_zeros(())).sum()

        table = angles.sin()
        results = [cleared(table), table * heads]
        for x in matrices:
            h = x.exp()
            results += [h @ x.T, h.T @ (angles * cleared(h))]
        return results

    angles, heads, *matrices = (randn(*x, device=device) / 4 for x in [(8, 24), (5, 8, 24), (8, 16), (8, 13)])
    inputs = angles, heads, torch.tensor([1, 2], device=device), *matrices
    assert_agrees(torch.compile(function, backend=ALWAYS), function, *inputs, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_tensor_is_not_overwritten_while_its_transpose_is_needed(device, dynamic):
    def function(x, y):
        both = torch.cat([x[:2], y[2:]])
        return both.sin() @ both[None].unbind()[0] / 2 + 1

    inputs = [randn(16, 16, device=device, grad=True) for _ in range(2)]
    assert_agrees(
        torch.compile(function, backend=ALWAYS, dynamic=dynamic), function, *inputs, rtol=1e-4, atol=1e-4
    )


def test_views_share_the_fake_storage_of_what_replaced_their_source():
    def function(x, w):
        h = x.exp()
        y = h @ w
        return y.T, y.split([3, 7])[1], h.T

    graph = make_fx(function, tracing_mode="fake")(randn(10, 24), randn(24, 16)).graph
    FuseEpilogues(Options("always"))(graph)
    transposed, part, operand = graph.output_node().args[0]
    for view, source in (
        (transposed, transposed.args[0]),
        (part, transposed.args[0]),
        (operand, operand.args[0]),
    ):
        assert get_node_storage(view) == get_node_storage(source)


def copied_chunk(x, w):
    copy = x.chunk(2)[0].clone()
    y = copy @ w
    x.add_(1)
    return copy, y


def overwritten(x, w):
    y = x @ w
    y[:] = x.tanh()
    return y


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [copied_chunk, overwritten])
def test_updates_in_place(device, function):
    x, w = randn(16, 16, device=device), randn(16, 16, device=device)
    ours = torch.compile(function, backend=ALWAYS)(x.clone(), w)
    torch.testing.assert_close(ours, function(x, w), rtol=1e-4, atol=1e-4)


def expected_speedup(function, *shapes, dtype="bf16", **keywords):
    layouts = tuple(Layout.dense(as_dtype(dtype, "dtype"), shape) for shape in shapes)
    request = arguments.read_arguments(function, layouts, keywords | {"device": "emulator:sm90"}).request()
    ours, theirs = offload.expected.verdict(request, TYPICAL[90])
    return theirs / ours


def test_large_and_unaligned_gemms_are_expected_to_win_and_f32_to_lose(monkeypatch):
    monkeypatch.setattr(offload.devices, "get_target", lambda device: TYPICAL[90])
    assert expected_speedup(fl.matmul, (8192, 4096), (4096, 4096)) > 1 / offload.TOLERANCE
    assert expected_speedup(fl.matmul, (8, 512, 768), (768, 50257)) > 1 / offload.TOLERANCE
    assert expected_speedup(fl.matmul, (4096, 4096), (4096, 4096), dtype="f32") < 1 / offload.TOLERANCE


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "wins"),
    [
        (24, 24, 3, True),
        (64, 128, 1, True),
        (4, 4, 3, True),
        (1, 1, 13, True),
        (1, 2, 3, False),
        (3, 3, 3, False),
    ],
)
def test_only_narrow_groups_that_run_as_gemms_are_expected_to_lose(inputs, outputs, taps, wins):
    shapes = (64, 28, 28, 8 * inputs), (8 * outputs, taps, taps, inputs)
    assert (expected_speedup(fl.conv2d, *shapes, groups=8) > 1 / offload.TOLERANCE) == wins


@pytest.mark.parametrize("given", [{"falchion.offload": "Never"}, {"falchion-offload": False}])
def test_the_option_leaves_everything(given):
    inputs = randn(10, 24), randn(24, 18)
    (line,) = report_of(torch.mm, *inputs, backend="falchion", options=given)
    assert line.endswith("is left to PyTorch: falchion.offload is 'never'")


@pytest.mark.parametrize("given", [{"falchion.offload": "sometimes"}, {"falchion.force": True}])
def test_a_wrong_option_is_refused(given):
    with pytest.raises(fl.ArgumentError, match=r"expected 'falchion\.offload', with one of"):
        compile_graph(None, [], options=given)


def test_a_gradient_that_is_left_is_the_only_one_that_pytorch_computes(monkeypatch):
    monkeypatch.setattr(
        offload, "why_not", lambda region, *_: "slow" if "wgrad" in region.gemm.function else None
    )
    model, x = nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), nn.Tanh()), randn(2, 4, 9, 7, grad=True)
    compiled = torch.compile(model, backend=STRICT)
    assert_agrees(compiled, model, x, rtol=1e-4, atol=1e-4)
    with torch.profiler.profile(record_shapes=True) as profile:
        results(compiled, [x])
    (event,) = [event for event in profile.events() if event.name == "aten::convolution_backward"]
    assert event.concrete_inputs[-1] == [False, True, False]


def test_a_verdict_is_measured_once_and_again_if_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    times = iter([verdicts.Verdict(1.0, 2.0), verdicts.Verdict(3.0, 4.0), verdicts.Verdict(5.0, 6.0)])
    assert [verdicts.recorded({"gpu": "a"}, times.__next__).ours for _ in range(2)] == [1, 1]
    (path,) = verdicts.paths()
    assert json.loads(path.read_text()) == {"version": 1, "key": {"gpu": "a"}, "ours": 1, "theirs": 2}
    assert verdicts.recorded({"gpu": "b"}, times.__next__).ours == 3
    path.write_text(path.read_text()[:20])
    assert verdicts.recorded({"gpu": "a"}, times.__next__).ours == 5


@pytest.mark.gpu
def test_an_unknown_gpu_times_both_and_follows_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(offload.expected, "is_known", lambda target: False)
    conv, (a, b, offs) = nn.Conv2d(8, 16, 3).cuda(), grouped_inputs("cuda", [16, 32, 48])

    def function(x, a, b):
        return conv(x).relu(), torch._grouped_mm(a, b.mT, offs), (a @ b[0].T).tanh()

    inputs, state = (randn(2, 8, 9, 7, device="cuda", grad=True), a, b), torch.cuda.get_rng_state()
    assert len(fused(function, *inputs, backend="falchion", **BF16)) == len(verdicts.paths()) == 9
    assert torch.equal(state, torch.cuda.get_rng_state())
    for ours, outcome in (1e6, "measured to take 1,000,000.0 µs on Falchion"), (1e-3, "fuses"):
        for path in verdicts.paths():
            path.write_text(json.dumps(json.loads(path.read_text()) | {"ours": ours}))
        torch._dynamo.reset()
        assert all(outcome in line for line in fused(function, *inputs, backend="falchion", **BF16))


@pytest.mark.gpu
def test_a_graphs_kernels_are_compiled_ahead_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    fl.reload()
    built, build = [], offload.nvrtc.build
    monkeypatch.setattr(
        offload.nvrtc, "build", lambda *x: built.append((x[0], threading.current_thread().name)) or build(*x)
    )
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 16), nn.SiLU()).cuda().half()
    report_of(model, randn(300, 24, dtype=torch.float16, device="cuda", grad=True), backend=ALWAYS)
    assert len(dict(built)) == len(built) > 2
    assert all(name.startswith("falchion-nvrtc") for _, name in built)


@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_invariant_rows_have_the_same_bits_in_any_batch(where, monkeypatch, tmp_path):
    monkeypatch.setenv("FALCHION_DEVICE", where)
    monkeypatch.setenv("FALCHION_CACHE_DIR", str(tmp_path))
    shapes = [(3000 if where == "cuda" else 300, 4096), (24, 4096)]
    x, w = (randn(*shape, device="cuda" if where == "cuda" else "cpu").half() for shape in shapes)
    options = {"falchion.batch_invariant": True}
    compiled = torch.compile(lambda x: F.linear(x, w).float() * 3, backend="falchion", options=options)
    whole = compiled(x)
    torch.testing.assert_close(whole, x.float() @ w.float().T * 3, rtol=2**-10, atol=0.05)
    with fl.tuning(mode="first") as tunings:
        for rows in 1, 130:
            assert torch.equal(compiled(x[:rows]), whole[:rows])
    assert {(tuning.config.split_k, tuning.config.stream_k) for tuning in tunings} == {(1, False)}
    with pytest.raises(fl.ArgumentError, match="expected 'always' with"):
        compile_graph(None, [], options=options | {"falchion.offload": "auto"})


@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_invariance_keeps_a_single_row_from_inductor(where, monkeypatch):
    """Inductor makes it a multiplication and a sum: on a GPU with this option, as under max-autotune."""
    monkeypatch.setenv("FALCHION_DEVICE", where)
    device = "cuda" if where == "cuda" else "cpu"
    x, w, bias = (randn(*shape, device=device) for shape in [(40, 12), (12, 12), (12,)])

    def layers(x):
        return F.linear(x, w, bias), x @ w[:, :1], torch.bmm(x[None], w[None, :, 1:2])[0]

    options = {"falchion.batch_invariant": True, "coordinate_descent_tuning": True}
    compiled = torch.compile(layers, backend="falchion", options=options, dynamic=False)
    with ft.fusion_report() as report:
        for whole, alone in zip(compiled(x), compiled(x[:1]), strict=True):
            assert torch.equal(alone, whole[:1])
    assert len(report) == 6 and not any("left to PyTorch" in line for line in report)
