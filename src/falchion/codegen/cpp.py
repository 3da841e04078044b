"""The C++ of a graph's nodes, and other pieces that the generated structs are written with."""

import math
from collections.abc import Iterable, Sequence

from falchion.core.dtypes import BOOL, F32, DType
from falchion.core.graph import Node, table_member
from falchion.fusion.operations import OPERATIONS, constant_value


def literal(value: int) -> str:
    """Of an int or a bool."""
    return str(value).lower()


def block(head: str, body: Iterable[str], tail: str = "}") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), tail]


def struct_source(struct: str, types: dict[str, DType], values: dict[str, int]) -> str:
    lines = [f"using {name} = {dtype};" for name, dtype in types.items()]
    lines += [f"static constexpr {type(v).__name__} {name} = {literal(v)};" for name, v in values.items()]
    return "\n".join(block(f"struct {struct}", lines, "};"))


def statement(nodes: Sequence[Node], position: int, value: str | None = None) -> str:
    """Declares a node's variable. `value` is for those that depend on the kernel, such as an input."""
    node = nodes[position]
    value = value or expression(nodes, node)
    return f"[[maybe_unused]] const Wide<{node.dtype}> v{position} = {value};"


def before_rounding(nodes: Sequence[Node], position: int, stored: DType) -> int:
    """Skips a last cast to the stored type. The store rounds anyway, and does it two values at a time."""
    node = nodes[position]
    return node.args[0] if node.op == "cast" and node.dtype is stored and stored.is_float else position


def expression(nodes: Sequence[Node], node: Node) -> str:
    """C++ of type `Wide<node.dtype>` for a node that reads only scalars and other nodes: v0, v1 and so on."""
    name, operands = node.dtype.name, [f"v{arg}" for arg in node.args]
    if node.op == "constant":
        return _constant(node)
    if node.op == "scalar":
        return f"p.{node.scalar_name}"
    if node.op == "cast":
        return f"{name}({operands[0]})" if node.detail else f"widen(convert<{name}>({operands[0]}))"
    if node.op == "bitcast":
        return f"widen(bit_cast<{name}>(convert<{nodes[node.args[0]].dtype.name}>({operands[0]})))"
    if node.op == "nibble" and node.dtype.is_float:
        return f"widen_e2m1(math::nibble<false>({operands[0]}, {operands[1]}))"
    if node.op == "nibble":
        return f"math::nibble<{literal(bool(node.detail))}>({operands[0]}, {operands[1]})"
    if node.op == "take":
        return f"math::take(p.bound.{table_member(node.code)}, {operands[0]})"
    if node.op == "cuda":
        return f"widen(convert<{name}>(Wide<{name}>({node.code}({', '.join(operands)}))))"
    operation = OPERATIONS[node.op]
    template = operation.cpp if node.dtype.is_float else operation.integer_cpp or operation.cpp
    f, p = ("f", "f") if node.dtype is F32 else ("", "d")
    return _fma(nodes, node, f) or _gaussian(nodes, node) or template.format(*operands, T=name, f=f, p=p)


def _fma(nodes: Sequence[Node], node: Node, suffix: str) -> str | None:
    """A sum with a product is one FMA. Left to the compiler, that choice could differ between kernels."""
    if node.op not in ("add", "subtract") or not node.dtype.is_float:
        return None
    signs = "", "-" * (node.op == "subtract")
    for own, other in ((0, 1), (1, 0)):
        if (product := nodes[node.args[own]]).op == "multiply" and product.dtype is node.dtype:
            left, right = product.args
            return f"fma{suffix}({signs[own]}v{left}, v{right}, {signs[other]}v{node.args[other]})"
    return None


def _gaussian(nodes: Sequence[Node], node: Node) -> str | None:
    """exp(-c * x * x) in 3 instructions instead of 10. Rounding the square has lost what `expf` would add."""
    if node.op != "exp" or node.dtype is not F32:
        return None
    scale, factors, pending = math.log2(math.e), list[int](), list(node.args)
    for at in pending:
        if nodes[at].op in ("multiply", "negative") and len(pending) < 8:
            scale = -scale if nodes[at].op == "negative" else scale
            pending += nodes[at].args
        elif nodes[at].op == "constant":
            scale *= constant_value(nodes[at]).item()
        else:
            factors.append(at)
    if factors != factors[:1] * 2 or not factors or not -(2**20) < scale < -(2**-20):
        return None
    return f"hw::fast_exp2(__fmul_rn(__fmul_rn(f32({scale!r}), v{factors[0]}), v{factors[0]}))"


def _constant(node: Node) -> str:
    name, value = node.dtype.name, constant_value(node).item()
    if node.dtype is BOOL:
        return literal(value)
    if math.isfinite(value) and (node.dtype.is_float or abs(value) < 2**31):
        return f"{name}({value!r})"
    return f"bit_cast<{name}>(u{8 * node.dtype.size}({node.detail:#x}ull))"
