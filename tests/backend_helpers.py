"""Runs functions through the torch.compile backend, and compares them with eager PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from falchion.torch import fusion_report
from falchion.torch.backend import compile_graph
from falchion.torch.backend.options import Options
from falchion.torch.backend.rewrite import FuseEpilogues, RewriteJoint

ALWAYS = partial(compile_graph, options={"falchion.offload": "always"})
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rewritten(graph, example_inputs):
    FuseEpilogues(Options("always"))(graph.graph)
    graph.graph.lint()
    assert not any(
        type(node.meta.get("val")) is int for node in graph.graph.nodes if node.args
    )  # As Inductor does.
    graph.recompile()
    return make_boxed_func(graph)


def partitioned(joint, inputs, **keywords):
    RewriteJoint(Options("always"))(joint.graph)
    joint.graph.lint()
    return min_cut_rematerialization_partition(joint, inputs, **keywords)


# Unlike Inductor, this runs each `view` on the very strides that it is given, and so fails on wrong ones.
STRICT = aot_autograd(
    fw_compiler=rewritten,
    decompositions=select_decomp_table(),
    partition_fn=partitioned,
)


def on_fakes(function, *specs, device="cpu"):
    """The report and the operators that are left, for tensors too large to make or on an absent GPU."""
    with FakeTensorMode(), fusion_report() as report:
        inputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs]
        graph = make_fx(function)(*inputs).graph
        FuseEpilogues(Options())(graph)
    return report, [node.target for node in graph.nodes if node.op == "call_function"]


def randn(*shape, dtype=torch.float32, device="cpu", grad=False):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=grad)


def results(function, inputs):
    """The outputs, then the gradients of whatever asks for them."""
    outputs = tree_leaves(function(*inputs))
    parameters = function.parameters() if isinstance(function, nn.Module) else []
    leaves = [x for x in [*inputs, *parameters] if torch.is_tensor(x) and x.requires_grad]
    differentiable = [y for y in outputs if y.requires_grad]
    if not differentiable:
        return outputs, []
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y) for y in differentiable]
    return outputs, torch.autograd.grad(differentiable, leaves, weights, allow_unused=True)


def assert_agrees(compiled, function, *inputs, **tolerances):
    (outputs, gradients), expected = results(compiled, inputs), results(function, inputs)
    torch.testing.assert_close((outputs, gradients), expected, equal_nan=True, **tolerances)
    for ours, theirs in zip(outputs, expected[0], strict=True):
        axes = [axis for axis, extent in enumerate(ours.shape) if extent > 1]
        assert [ours.stride(axis) for axis in axes] == [theirs.stride(axis) for axis in axes]


def fused(function, *inputs, backend=STRICT, **tolerances):
    """Checks the function, and returns the report without its shapes."""
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with fusion_report() as report:
        assert_agrees(compiled, function, *inputs, **(tolerances or {"rtol": 1e-4, "atol": 1e-4}))
    return [f"{line.split()[0]} {line.rpartition(') ')[2].partition(';')[0]}" for line in report]
