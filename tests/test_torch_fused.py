"""The operator that takes a recipe: its fake kernel says exactly what its real one does."""

import pytest

import falchion as fl
from falchion.fusion.recipe import record

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from falchion.torch.fused import FUSED, add_node, fused_arguments  # noqa: E402


def last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def shapely(x, r, s):
    pairs = x[..., 0::2] * x[..., 1::2]
    folded = fl.permute(fl.reshape(x + r, (-1, 2, 3)), (1, 0, 2))
    masked = fl.where(fl.index(-2) < s, x, 0)
    return pairs[None].astype("f16"), folded, fl.sum(masked, -1), fl.max(x, (0, 1), keepdims=True), x > r


def call(operation, operands, fn=None, args=None, **keywords):
    return operation, operands, {"epilogue": fn and record(fn, args or ()), "args": args, **keywords}


def both(x, b):
    return x + b, fl.sum(x, (0, 2, 3))


# Each takes a size that is to stay symbolic.
CALLS = {
    "shapes": lambda n: call(
        "matmul", (torch.randn(4, n, 5), torch.randn(5, 6)), shapely, {"s": 2, "r": torch.randn(n, 6)}
    ),
    "vector": lambda n: call("matmul", (torch.randn(5), torch.randn(3, 5, n)), out_dtype=torch.float16),
    "int8": lambda n: call(
        "matmul",
        (torch.ones(n, 5, dtype=torch.int8), torch.ones(5, 3, dtype=torch.int8)),
        prologue_b=record(lambda w: -w),
    ),
    "conv": lambda n: call(
        "conv2d", (last(2, 4, n, 9), last(6, 2, 3, 2)), both, {"b": torch.randn(6, 1, 1)}, stride=2, groups=2
    ),
    "conv same": lambda n: call("conv2d", (torch.randn(2, 4, 9, n), torch.randn(6, 4, 3, 2)), padding="same"),
    "conv NHWC": lambda n: call(
        "conv2d",
        (torch.randn(2, n, 9, 4), torch.randn(6, 3, 2, 4)),
        layout="NHWC",
        padding=((1, 2), 0),
        dilation=2,
    ),
    "dgrad": lambda n: call("conv2d_dgrad", (last(n, 6, 3, 4), last(6, 4, 3, 2)), shape=(n, 4, 5, 5)),
    "wgrad": lambda n: call("conv2d_wgrad", (last(2, n, 3, 4), last(2, 4, 5, 5)), shape=(n, 4, 3, 2)),
    "groups of M": lambda n: call(
        "grouped_matmul",
        (torch.randn(n, 5), torch.randn(2, 5, 6), torch.tensor([3, 7])),
        lambda x, b: x + b,
        {"b": torch.randn(2, 1, 6)},
    ),
    "groups of K": lambda n: call(
        "grouped_matmul", (torch.randn(n, 5), torch.randn(5, 6), torch.tensor([3, 5]))
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_fake_results_follow_symbolic_sizes(name):
    operation, operands, keywords = CALLS[name](11)
    tensors, *scalars, shape, text = fused_arguments(operation, operands, **keywords)

    def run(tensors):
        return FUSED(
            tensors, *scalars, shape and [tensors[0].shape[operation == "conv2d_wgrad"], *shape[1:]], text
        )

    graph = make_fx(run, tracing_mode="symbolic")(tensors).graph
    fakes = next(node for node in graph.nodes if node.target is FUSED).meta["val"]

    def at_14(size):
        if isinstance(size, int):
            return size
        env, expression = size.node.shape_env, size.node.expr
        hints = {symbol: env.backed_var_to_val[symbol] for symbol in expression.free_symbols}
        return int(expression.subs({symbol: 14 if hint == 11 else hint for symbol, hint in hints.items()}))

    operation, operands, keywords = CALLS[name](14)
    for fake, real in zip(fakes, FUSED(*fused_arguments(operation, operands, **keywords)), strict=True):
        assert fake.dtype == real.dtype
        assert [at_14(size) for size in (*fake.shape, *fake.stride())] == [*real.shape, *real.stride()]


def test_a_result_that_does_not_depend_on_accum():
    operation, operands, keywords = call(
        "matmul",
        (torch.randn(4, 5), torch.randn(5, 6)),
        lambda x, b: (b, 1, fl.index(0)),
        {"b": torch.randn(6)},
    )
    torch.library.opcheck(FUSED, fused_arguments(operation, operands, **keywords))


def test_a_node_in_a_graph():
    a, b, bias = torch.randn(7, 5), torch.randn(5, 6), torch.randn(6)
    module = make_fx(lambda a, b, bias: (a @ b, a.shape[0]), tracing_mode="symbolic")(a, b, bias)
    *inputs, output = [node for node in module.graph.nodes if node.op != "call_function"]
    recipe = record(lambda x, rows, bias, on: fl.where(on, x / rows + bias, 0), ["rows", "bias", "on"])
    with module.graph.inserting_before(output):
        args = {"rows": output.args[0][1], "bias": inputs[2], "on": True}
        output.args = (add_node(module.graph, "matmul", inputs[:2], epilogue=recipe, args=args),)
    module.recompile()
    torch.testing.assert_close(module(a[:3], b, bias)[0], a[:3] @ b / 3 + bias)
