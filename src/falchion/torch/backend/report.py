"""Says what became of each GEMM."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from falchion.torch.backend.gemms import GemmNode
from falchion.torch.backend.nodes import aten, is_view, value
from falchion.torch.backend.regions import Region
from falchion.torch.fused import FUSED, invocation_of
from falchion.torch.fused_passes import FUSED_FORWARD

# Before a graph is rewritten, only a loss calls `direct`.
_NAMES = {"to_copy": "cast", "direct": "cross_entropy", "native_batch_norm_legit_no_training": "batch_norm"}
_ATTENTION = "is left to PyTorch: it is attention"
_AS_WRITTEN = "runs on Falchion as it was written"
# Why each is left to PyTorch.
_LEFT = {
    name: reason
    for reason, names in {
        "its operands are quantised": "scaled_mm scaled_mm_v2 scaled_grouped_mm scaled_grouped_mm_v2 int_mm "
        "weight_int4pack_mm weight_int4pack_mm_for_cpu weight_int8pack_mm dyn_quant_matmul_4bit",
        "it sums over its batch": "addbmm",
        "it has three operands": "trilinear",
        "it is a recurrent layer": "cudnn_rnn cudnn_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward",
    }.items()
    for name in names.split()
}
_ADDEND_FIRST = ("addmm", "baddbmm", "addbmm")
_DECOMPOSED = "mm bmm addmm baddbmm mv addmv dot vdot".split()
_OURS = "linear mlp conv2d matmul linear_forward linear_backward conv2d_forward conv2d_backward".split()
_LOSSES = ("cross_entropy", "cross_entropy_chunks", "linear_cross_entropy")
_log = logging.getLogger("falchion")
# Not per thread, since autograd compiles a backward graph on a thread of its own.
_reports: dict[int, list[str]] = {}


@contextmanager
def fusion_report() -> Iterator[list[str]]:
    """Yields a list, which gains a line for each GEMM in the graphs that the backend compiles inside it.

    A model is compiled at its first call, and its backward pass at the first `backward`.
    """
    lines: list[str] = []
    _reports[id(lines)] = lines
    try:
        yield lines
    finally:
        del _reports[id(lines)]


def is_wanted() -> bool:
    return bool(_reports) or _log.isEnabledFor(logging.INFO)


def add(operation: str, operands: Any, outcome: str) -> None:
    """The first two tensors among `operands`, which may be nodes, are named."""
    values = [value(x) if isinstance(x, Node) else x for x in tree_leaves(operands)]
    tensors = [x for x in values if isinstance(x, torch.Tensor)][:2]
    dtypes = [str(x.dtype).removeprefix("torch.") for x in tensors[:1]]
    line = " ".join([operation, *dtypes, " x ".join(str(tuple(x.shape)) for x in tensors), outcome])
    _log.info("torch.compile: %s", line)
    for lines in list(_reports.values()):
        lines.append(line)


def left(gemm: GemmNode, reason: str) -> str:
    return _AS_WRITTEN if gemm.is_ours else f"is left to PyTorch: {reason}"


def fusion_of(region: Region) -> str:
    names = dict.fromkeys(_name(x) for x in [*region.computed[1:], *region.sums] if not is_view(x))
    outcome = f"fuses {', '.join(['bias'] * bool(region.gemm.bias) + [*names]) or 'nothing'}"
    outcome += f", with {len(region.outputs)} outputs" if len(region.outputs) > 1 else ""
    return outcome + (f"; stops at {_name(region.stop[0])}, which {region.stop[1]}" if region.stop else "")


def add_other(node: Node) -> None:
    """A line for a product that the backend does not rewrite, if this is one."""
    name, namespace = _name(node, decomposed=True), getattr(node.target, "namespace", None)
    if namespace == "falchion" and name in _LOSSES:
        add("matmul", node.args, "fuses cross_entropy")
    elif node.target in (FUSED, FUSED_FORWARD):
        invocation = invocation_of(node)[1]
        add(invocation.operation, invocation.operands[:2], _AS_WRITTEN)
    elif namespace == "falchion" and name in _OURS:
        add(name, node.args, _AS_WRITTEN)
    elif namespace == "aten" and name in _LEFT:
        add(name, node.args[name in _ADDEND_FIRST :], f"is left to PyTorch: {_LEFT[name]}")
    elif namespace in ("aten", "higher_order") and "attention" in name:
        add(name, node.args, _ATTENTION)
    elif name.endswith("rng_state"):  # Checkpointing wraps an operator that may draw random numbers.
        _, op, *operands = node.args if name == "run_with_rng_state" else (None, *node.args)
        if "attention" in (name := _name_of(op)):
            add(name, operands, _ATTENTION)
    elif node.target is aten.mul.Tensor and _name(node) in _DECOMPOSED and all(map(_is_tensor, node.args)):
        add(_name(node), node.args, "is left to PyTorch: Inductor has made it a multiplication and a sum")


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(value(x), torch.Tensor)


def _name(node: Node, decomposed: bool = False) -> str:
    """By default, as it was before Inductor decomposed it."""
    return _name_of(node.target if decomposed else node.meta.get("original_aten") or node.target)


def _name_of(target: Any) -> str:
    name = getattr(target, "__name__", "").partition(".")[0].strip("_")
    return _NAMES.get(name, name)
