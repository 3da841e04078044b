"""The operators' FLOPs, for `FlopCounterMode`. As with PyTorch's own, only the GEMMs count.

A formula is given shapes in the place of tensors.
"""

from math import prod
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from falchion.ops import gemm, grouped
from falchion.torch.composite import COMPOSITE_PRODUCT
from falchion.torch.conv_ops import CONV2D, CONV2D_BACKWARD, CONV2D_FORWARD, operator_of
from falchion.torch.cross_entropy import BY_CHUNKS, LINEAR_CROSS_ENTROPY
from falchion.torch.fake import Invocation
from falchion.torch.fused import FUSED
from falchion.torch.fused_passes import FUSED_BACKWARD, FUSED_FORWARD, parse_request
from falchion.torch.fused_plan import plan_of
from falchion.torch.linear_ops import LINEAR, LINEAR_BACKWARD, LINEAR_FORWARD, MLP
from falchion.torch.matmul_ops import GROUPED_MATMUL, MATMUL
from falchion.torch.stored_calls import parse_call


def _linear(x: Any, weight: Any, *others: Any, out_shape: Any = None) -> Any:
    return 2 * prod(x) * weight[0]


def _linear_backward(dz: Any, x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    return sum(2 * prod(dz) * shape[-1] for shape in (x, weight) if shape is not None)


def _by_chunks(x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    wanted = others[3]
    return (1 + wanted[0] + wanted[1]) * _linear(x, weight)


def _mlp(x: Any, w1: Any, b1: Any, w2: Any, *others: Any, out_shape: Any) -> Any:
    return 2 * prod(x[:-1]) * (prod(w1) + prod(w2))


def _conv2d(x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    return operator_of(*others[-4:]).flops(x, weight)


def _conv2d_backward(dz: Any, x: Any, weight: Any, *others: Any, out_shape: Any) -> Any:
    return sum(others[:2]) * _conv2d(x, weight, *others, out_shape=None)


def _fused(
    shapes: Any, bools: Any, ints: Any, floats: Any, shape: Any, call: str, *others: Any, out_shape: Any
) -> Any:
    operation, names, keywords = parse_call(call)
    given = [*shapes, *bools, *ints, *floats]
    args = dict(zip(names, given[len(given) - len(names) :], strict=True))
    invocation = Invocation(
        operation, *given[: -len(names) or None], *[shape] * bool(shape), args=args, **keywords
    )
    return invocation.operator().flops(*invocation.shapes)


def _fused_backward(
    tensors: Any, bools: Any, ints: Any, floats: Any, sizes: Any, text: str, out_shape: Any
) -> Any:
    """The GEMMs for the operands' gradients are calls of their own."""
    request, shapes = parse_request(text, sizes)
    plan = plan_of(request.call, request.forms(shapes), len(bools), len(ints), request.wanted)
    reruns = sum(x.reruns_gemm for x in plan.backward(request.given).passes)
    return reruns * plan.operator.flops(*shapes[: len(plan.operands)])


_FORMULAS: dict[Any, Any] = {
    MATMUL: lambda *shapes, out_shape: gemm.MATMUL.flops(*shapes),
    GROUPED_MATMUL: lambda *shapes, out_shape: grouped.GROUPED_MATMUL.flops(*shapes),
    LINEAR: _linear,
    LINEAR_FORWARD: _linear,
    LINEAR_BACKWARD: _linear_backward,
    MLP: _mlp,
    CONV2D: _conv2d,
    CONV2D_FORWARD: _conv2d,
    CONV2D_BACKWARD: _conv2d_backward,
}
for _shortcut, _formula in _FORMULAS.items():
    register_flop_formula(_shortcut.operator.overloadpacket)(_formula)
register_flop_formula(LINEAR_CROSS_ENTROPY.overloadpacket)(_linear)
register_flop_formula(BY_CHUNKS.overloadpacket)(_by_chunks)
register_flop_formula(FUSED.overloadpacket)(_fused)
register_flop_formula(COMPOSITE_PRODUCT.overloadpacket)(_fused)
register_flop_formula(FUSED_FORWARD.overloadpacket)(_fused)
register_flop_formula(FUSED_BACKWARD.overloadpacket)(_fused_backward)
