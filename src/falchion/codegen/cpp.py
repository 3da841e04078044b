"""The pieces of C++ that several generated structs are written with."""

from collections.abc import Iterable, Sequence

from falchion.core.dtypes import DType
from falchion.core.graph import Node
from falchion.fusion import cpp_expression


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
    value = value or cpp_expression(nodes, node)
    return f"[[maybe_unused]] const Wide<{node.dtype}> v{position} = {value};"


def before_rounding(nodes: Sequence[Node], position: int, stored: DType) -> int:
    """Skips a last cast to the stored type. The store rounds anyway, and does it two values at a time."""
    node = nodes[position]
    return node.args[0] if node.op == "cast" and node.dtype is stored and stored.is_float else position
