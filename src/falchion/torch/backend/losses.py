"""Joins a linear layer and its cross-entropy before autograd, so that the loss is the GEMM's epilogue."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.nodes import example, traced
from falchion.torch.backend.storing import STORED
from falchion.torch.cross_entropy import LINEAR_CROSS_ENTROPY, logits_epilogue, long_chunks
from falchion.torch.fake import same_shape
from falchion.torch.recording import call_fused

# With the classes still the last axis, these keep the tokens in their order. Types are checked apart.
_IN_ORDER = {"view", "reshape", "flatten", "contiguous", "float", "to", "type"}
_LOG2_E = 1 / math.log(2)
_SIGNATURE = inspect.signature(F.cross_entropy)


class _Losses(torch.autograd.Function):
    """Each token's loss, and the logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor) -> Any:
        epilogue = partial(logits_epilogue, x.dtype)
        logits, top, rest = call_fused("matmul", (x, weight.T), epilogue, {}, {}, bias=bias, operator=DIRECT)
        ctx.save_for_backward(x, weight, target, logits, top, rest)
        ctx.mark_non_differentiable(logits)
        return top - logits.gather(1, target[:, None])[:, 0] + rest, logits

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor, _: Any) -> Any:
        x, weight, target, logits, top, rest = ctx.saved_tensors
        rest, target, scale = (STORED(y)[:, None] for y in (rest * _LOG2_E, target.int(), dlosses))
        probabilities = ((logits - top[:, None]) * _LOG2_E - rest).exp2()
        is_target = torch.arange(logits.shape[1], dtype=torch.int32, device=x.device) == target
        dlogits = ((probabilities - is_target.float()) * scale).to(x.dtype)
        return *_linear_gradients(dlogits, x, weight, ctx.needs_input_grad), None


def _linear_gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Any]:
    dy = dy.reshape(-1, dy.shape[-1])
    return [
        (dy @ weight.to(dy.dtype)).view(x.shape) if wanted[0] else None,
        dy.T @ x.reshape(-1, x.shape[-1]).to(dy.dtype) if wanted[1] else None,
        dy.sum(0) if wanted[2] else None,
    ]


def _loss_and_logits(*given: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the logits and the saved matrix that they view. The last two are detached, or else empty."""
    x, weight, bias, target, dtype, keeps, ignore_index, reduction, smoothing = given
    rows, weight = x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    # In chunks, f16 and a loss for each token would compute the logits twice, and few tokens would be slow.
    is_short = all(isinstance(size, int) for size in rows.shape) and long_chunks(*rows.shape) < 2
    if not keeps and (smoothing or (dtype is torch.bfloat16 and reduction != "none" and not is_short)):
        loss = LINEAR_CROSS_ENTROPY(rows, weight, bias, target, ignore_index, reduction, smoothing, 0.0)
        return loss, target.new_empty(0), target.new_empty(0)
    counts = target != ignore_index
    losses, logits = _Losses.apply(rows, weight, bias, target.where(counts, 0))  # type: ignore[no-untyped-call]
    losses = losses.where(counts, 0)
    loss = losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)
    return loss, logits.view(*x.shape[:-1], -1), logits


# An operator, so that PyTorch can cache the graph. Autograd's tracer sees through it.
torch.library.define(
    "falchion::loss_and_logits",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, ScalarType dtype, bool keeps, int ignore_index, "
    "str reduction, float smoothing) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("falchion::loss_and_logits", "CompositeImplicitAutograd", _loss_and_logits)


class _Attached(torch.autograd.Function):
    """Gives returned logits their gradient outside the compiled graph.

    Inside it, logits that the caller ignores would get a gradient of zeros, to be written and read back.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, saved: Tensor, returned: list[Tensor]) -> Any:
        ctx.save_for_backward(x, weight)
        (logits,), ctx.dtype = returned, saved.dtype
        # Inductor gives its view a new version counter, so the loss's backward pass would miss an update.
        return (saved.view_as(logits) if saved.data_ptr() == logits.data_ptr() else logits).detach()

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return *_linear_gradients(dlogits.to(ctx.dtype), x, weight, ctx.needs_input_grad), None, None


class _Returned(NamedTuple):
    """Logits among the outputs."""

    position: int
    sources: list[int | None]  # x, the weight, the bias and the saved logits: among inputs, then outputs.


def join_losses(module: GraphModule, takes: Callable[[Tensor], bool]) -> Callable[[Any], Any]:
    """Rewrites the heads whose logits `takes` accepts. Returns what wraps the compiled graph."""
    graph, returned = module.graph, list[_Returned]()
    results = graph.output_node().args[0]
    if not isinstance(results, tuple | list):
        return lambda compiled: compiled
    for node in graph.find_nodes(op="call_function", target=F.cross_entropy):
        options = _SIGNATURE.bind(*node.args, **node.kwargs)
        options.apply_defaults()
        if (chain := _head(node, options.arguments)) and takes(traced(chain[0])):
            returned += _join(node, chain, options.arguments)
            module.recompile()

    def attaching(compiled: Any, *inputs: Any) -> Any:
        outputs = list(compiled(*inputs))
        values = [*inputs, *outputs]
        for position, sources in returned:
            layer = [None if at is None else values[at] for at in sources]
            with torch.enable_grad():
                outputs[position] = _Attached.apply(*layer, [outputs[position]])  # type: ignore[no-untyped-call]
        return outputs[: len(results)]

    return lambda compiled: partial(attaching, compiled) if returned else compiled


def _head(loss: Node, options: dict[str, Any]) -> list[Node] | None:
    """A linear layer, then the nodes that take its result to the loss and nowhere else."""
    chain, settings = [options["input"]], [options[name] for name in ("ignore_index", "label_smoothing")]
    if any(options[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    if options["reduction"] not in ("mean", "sum", "none") or any(isinstance(x, Node) for x in settings):
        return None
    while chain[0].target in _IN_ORDER or _slices_rows(chain[0]):
        chain.insert(0, chain[0].args[0])
    linear, output = chain[0], loss.graph.output_node()
    if linear.target is not F.linear or linear.kwargs or not _has_plain_tensors(chain, options["target"]):
        return None
    slices, forms = [at for at, x in enumerate(chain) if _slices_rows(x)], _forms(linear)
    between = [x for x in loss.graph.nodes if linear < x < loss and x not in (*forms, *chain)]
    if not all(_may_precede(x, linear) for x in between):  # The layer will run where the loss does.
        return None
    if slices and not all(same_shape(traced(x).shape, traced(linear).shape) for x in chain[: slices[-1]]):
        return None
    readers = {user for x in (*forms, *chain) for user in x.users if not (user is output and x in forms)}
    if not readers <= {*forms, *chain, loss}:
        return None
    if not any(output in x.users for x in forms):
        return chain
    has_own_weights = all(x is None or x.op == "placeholder" for x in linear.args[1:])
    return chain if has_own_weights and not (slices or options["label_smoothing"]) else None


def _may_precede(node: Node, layer: Node) -> bool:
    """Whether it changes no mode, and touches none of the layer's tensors. `.data` can hide an update."""
    tensors = [
        x for x in map(traced, node.all_input_nodes) if type(x) is FakeTensor and x.layout is torch.strided
    ]
    guarded = [traced(x).untyped_storage() for x in layer.all_input_nodes]
    return traced(node) is not None and not any(x.untyped_storage() in guarded for x in tensors)


def _is_updated(x: Tensor) -> bool:
    """Dynamo ran the graph on these very tensors, and views share the count."""
    return x.is_inference() or x._version > 0


def _has_plain_tensors(chain: list[Node], target: Node) -> bool:
    """Whether the logits are 16-bit and reach the loss unchanged, and the graph updates no tensor."""
    steps, layer = [traced(x) for x in chain], [traced(x) for x in chain[0].args if x is not None]
    tensors = [*steps, *layer, *map(traced, _forms(chain[0]))]
    if not all(type(x) is FakeTensor and x.device == steps[0].device for x in (*tensors, traced(target))):
        return False
    if not all(example(size) for x in tensors for size in x.shape) or any(map(_is_updated, tensors)):
        return False
    logits, (_, weight, *bias) = steps[0], layer
    return (
        (logits.itemsize, weight.ndim, steps[-1].ndim, traced(target).dtype) == (2, 2, 2, torch.int64)
        and all(same_shape(x.shape, logits.shape[-1:]) for x in bias)
        and all(x.dtype in (logits.dtype, torch.float32) for x in steps)
        and all(same_shape(x.shape[-1:], logits.shape[-1:]) for x in steps)
    )


def _forms(logits: Node) -> list[Node]:
    """The logits, and the copies that a model may return: contiguous, or in f32 under mixed precision."""
    copies = [x for x in logits.users if x.op == "call_method" and x.target in ("float", "contiguous")]
    return [logits, *[form for x in copies for form in _forms(x)]]


def _slices_rows(node: Node) -> bool:
    """As in `logits[:, :-1]` and `logits[..., :-1, :]`."""
    if node.target is not operator.getitem or not isinstance(traced(node.args[0]), Tensor):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    spares_last = index[-1] == slice(None) or (... not in index and len(index) < traced(node).ndim)
    return spares_last and all(x is ... or isinstance(x, slice) for x in index)


def _join(loss: Node, chain: list[Node], options: dict[str, Any]) -> list[_Returned]:
    graph, linear = loss.graph, chain[0]
    (x, weight, bias, *_), output = (*linear.args, None), graph.output_node()
    results: Any = output.args[0]
    returned = [at for at, y in enumerate(results) if y in _forms(linear)]
    keeps = bool(returned)
    settings = options["ignore_index"], options["reduction"], float(options["label_smoothing"])
    with graph.inserting_before(loss):
        for rows in filter(_slices_rows, chain):
            x = graph.call_function(operator.getitem, (x, rows.args[1]))
        given = x, weight, bias, options["target"], traced(linear).dtype, keeps, *settings
        joined = graph.call_function(torch.ops.falchion.loss_and_logits.default, given)
        wide, logits, saved = (graph.call_function(operator.getitem, (joined, at)) for at in range(3))
        result = graph.call_function(torch.ops.aten.to.dtype, (wide, traced(loss).dtype))
    result.meta, logits.meta = loss.meta, linear.meta if keeps else {}
    loss.replace_all_uses_with(result)
    linear.replace_all_uses_with(logits)
    for node in (loss, *chain[::-1]):
        if not node.users:
            graph.erase_node(node)
    for node in _forms(logits)[1:]:  # A copy may have come before the loss.
        output.prepend(node)
    if not (returned := [at for at in returned if traced(results[at]).requires_grad]):
        return []
    inputs, results = graph.find_nodes(op="placeholder"), output.args[0]
    output.update_arg(0, results := (*results, *[x] * (x not in (*inputs, *results)), saved))
    sources = [None if y is None else [*inputs, *results].index(y) for y in (x, weight, bias, saved)]
    return [_Returned(at, sources) for at in returned]
