"""The ATen operations that an epilogue can hold. Inductor has decomposed most others into these."""

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from falchion.core.dtypes import as_dtype
from falchion.fusion import functions as fl
from falchion.torch.backend.nodes import CAST, FLOATS, RESHAPES, aten, is_pointwise, is_tensor, is_view, value

Rule = Callable[..., Any]


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _table(rules: Mapping[str, Rule]) -> dict[Any, Rule]:
    """A name with no overload stands for those that take a tensor or a number."""
    table = {}
    for name, rule in rules.items():
        packet, _, overload = name.partition(".")
        for each in [overload] if overload else ["default", "Tensor", "Scalar"]:
            if each in getattr(aten, packet).overloads():
                table[getattr(getattr(aten, packet), each)] = rule
    return table


_ARITHMETIC = _table(
    {
        "add": lambda x, y, alpha=1: x + scaled(y, alpha),
        "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
        "mul": operator.mul,
        "div": operator.truediv,
        "pow.Tensor_Scalar": operator.pow,
        "neg": operator.neg,
        "reciprocal": lambda x: 1 / x,
        "clamp_min": fl.maximum,
        "clamp_max": fl.minimum,
        **{
            name: getattr(fl, name)
            for name in "abs erf exp log maximum minimum relu rsqrt sigmoid sqrt tanh".split()
        },
    }
)
_ROUNDING = _table({name: getattr(fl, name) for name in ("ceil", "floor", "round", "trunc")})
_COMPARISONS = _table({name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
_LOGIC = _table(
    {
        f"{prefix}_{name}": rule
        for prefix in ("bitwise", "logical")
        for name, rule in (("and", operator.and_), ("or", operator.or_), ("not", operator.invert))
    }
)
_RULES = _ARITHMETIC | _ROUNDING | _COMPARISONS | _LOGIC | {aten.where.self: fl.where}
JUMPS = {*_ROUNDING, *_COMPARISONS}  # The least change in an input can change their results.
_FILLS: dict[Any, int] = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # Where the number is.
_ZERO_IF_ALL_ARE = set("add sub neg abs erf relu sqrt tanh maximum minimum".split())
_INTEGERS = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}


def constant(node: Node) -> Any:
    """The number in every element, if the graph gives it."""
    position = _FILLS.get(node.target)
    if position is None or isinstance(node.args[position], Node) or value(node).dtype not in FLOATS:
        return None
    return _rounded(node.args[position], value(node).dtype)


def why_unsupported(node: Node, gemm: Node) -> str | None:
    """None if the epilogue of `gemm` computes it as PyTorch does, shapes aside."""
    inputs = node.all_input_nodes
    if is_view(node):
        return "rearranges the result"
    if node.target not in _RULES and node.target is not CAST:
        return "is not among an epilogue's operations" if is_pointwise(node) else "is not pointwise"
    if not all(map(is_tensor, [node, *inputs])):
        return "reads a number that changes between calls, or a tensor that is sparse or sized by data"
    if any(value(x).device != value(gemm).device for x in [node, *inputs]):
        return "reads a tensor on another device"
    if all(constant(x) is not None for x in inputs):
        return "is a constant"
    return None if _has_our_types(node, gemm) else "has a type, or a mix of types, that an epilogue lacks"


def _has_our_types(node: Node, gemm: Node) -> bool:
    # Integers wrap, saturate and divide by other rules than ours, so they can only be read as floats.
    floats = {dtype for dtype in FLOATS if dtype != torch.float64 or value(gemm).dtype == dtype}
    result, types = value(node).dtype, {value(x).dtype for x in node.all_input_nodes}
    if node.target in _LOGIC:
        return {result, *types} == {torch.bool}
    if node.target in _COMPARISONS:
        return len(types) == 1 and types <= floats
    return result in floats and types <= floats | _INTEGERS


def keeps_zero(node: Node, zeros: Container[Node]) -> bool:
    """Whether it is zero wherever `zeros` are, if its other inputs are finite."""
    if node.target in (aten.cat.default, aten.slice.Tensor):
        return all(x in zeros for x in node.all_input_nodes)
    is_zero = [bool(x in zeros or constant(x) == 0 if isinstance(x, Node) else x == 0) for x in node.args]
    if node.target is aten.where.self:
        return all(is_zero[1:])
    if node.target is CAST or node.target in RESHAPES:
        return is_zero[0]
    name = node.target.overloadpacket.__name__  # type: ignore[union-attr]
    if name == "mul":
        return any(is_zero)
    return all(is_zero) if name in _ZERO_IF_ALL_ARE else name == "div" and is_zero[0]


def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    """Its result before any rounding."""

    def read(x: Node) -> Any:
        """An integer or a bool becomes the node's float type first."""
        is_mask = node.target is aten.where.self and value(x).dtype == torch.bool
        is_ready = is_mask or node.target in _LOGIC or value(x).dtype in FLOATS
        return values[x] if is_ready else _cast(values[x], value(node).dtype)

    first = node.all_input_nodes[0]
    if node.target is CAST:
        return _cast(values[first], value(node).dtype)
    if node.target in _COMPARISONS:  # A number is rounded to the tensor's type.
        given = [values[x] if isinstance(x, Node) else _cast(x, value(first).dtype) for x in node.args]
        return _RULES[node.target](*given)
    if node.target is aten.tanh.default and all(map(_is_absorbed_by_one, node.users)):
        # In GELU and its derivative, it needs none of tanh's care near zero, which is most of its cost.
        return 2 * fl.sigmoid(2 * read(first)) - 1
    # SiLU and its derivative then share one short function.
    if node.target is aten.div.Tensor and _sigmoid_input(node.args[1]) is first:
        return values[first] * fl.sigmoid(values[first])
    if node.target is aten.reciprocal.default and (power := _sigmoid_input(first)) and power in values:
        return fl.sigmoid(values[power])
    return _RULES[node.target](*map_arg(node.args, read), **node.kwargs)


def _is_absorbed_by_one(node: Node) -> bool:
    """Whether it is `t + 1`, or the square in `1 - t * t`."""
    if node.target is aten.mul.Tensor and node.args[0] is node.args[1]:
        return all(x.target is aten.sub.Tensor and x.args[0] == 1 and not x.kwargs for x in node.users)
    return node.target is aten.add.Tensor and node.args[1:] == (1,) and not node.kwargs


def _sigmoid_input(node: Any) -> Node | None:
    """x, if the node is `exp(-x) + 1` in f32 or wider."""
    for target, others in ((aten.add.Tensor, (1,)), (aten.exp.default, ()), (aten.neg.default, ())):
        if getattr(node, "target", None) is not target or node.args[1:] != others or node.kwargs:
            return None
        node = node.args[0]
    return node if value(node).dtype in (torch.float32, torch.float64) else None


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return _rounded(x, dtype) if isinstance(x, int | float) else x.astype(dtype)


def _rounded(number: Any, dtype: torch.dtype) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(float(number)).astype(as_dtype(dtype, "a constant").numpy))
