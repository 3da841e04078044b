"""A prologue inside a mainloop: when it can run there, and the C++ struct `Transform`."""

import math
from dataclasses import replace

from falchion.codegen.operands import is_readable
from falchion.codegen.params import Member, scalar_members, strided
from falchion.core.blocked import blocks_of, stored
from falchion.core.dtypes import F32, HALF, I8, INT8, U8, DType
from falchion.core.graph import Graph, Node, Result
from falchion.core.problem import MAX_EXTENT, Problem
from falchion.core.prologue import Prologue, arriving_type
from falchion.core.tensor import Tensor
from falchion.fusion import cpp_expression

# A step along K: one swizzled row of int8, and the usual block of scales.
DEPTH = 128
# Each tile of columns transforms A again. Beyond this many, a pass that does it once is cheaper.
MAX_COLUMNS = 256
# A thread keeps its rows' arguments in registers, which limits how many a step can have.
MAX_VALUES = 8
# Larger ones leave no registers for it. simt has none: arithmetic binds it even at its narrowest tile.
LARGEST_TILES = {"sm90": [(192, 128), (256, 64)], "sm80": [(128, 64)]}


def transform_of(problem: Problem, family: str, tile: tuple[int, int, int]) -> Prologue | None:
    """What a cooperative kernel does to A between shared memory and the tensor cores, if anything.

    That is A's prologue if it can be, and otherwise the widening of an 8-bit A.
    """
    a, prologue = problem.a, problem.prologues[0]
    dtype = a.dtype if a.dtype in HALF else problem.b.dtype
    if dtype not in HALF or (a.dtype is dtype and not prologue):
        return None
    is_grouped = problem.groups or problem.members or problem.forms
    if any(problem.views) or is_grouped or not problem.k or problem.n > MAX_COLUMNS:
        return None
    if tile[2] < 64 or not any(tile[0] <= m and tile[1] <= n for m, n in LARGEST_TILES.get(family, ())):
        return None
    if a.dtype is not dtype:
        prologue = Prologue(a, Graph((Node("accum", a.dtype),), (Result(0),)), (), replace(a, dtype=dtype))
    elif prologue and prologue.source.shape == a.shape[-2:] and not any(a.strides[:-2]):
        prologue = prologue.mapped(lambda tensor: tensor.broadcast_to(a.shape))
    else:
        return None
    source, spans = stored(prologue.source), [_span(x, tile[2]) for x in prologue.inputs]
    fits = (
        source.dtype.size <= 2
        and (is_readable(source) or is_readable(source.transposed()))
        and blocks_of(prologue.source)[-2] == 1
        and not any(node.op == "index" or (node.op == "input" and node.args) for node in prologue.graph.nodes)
        and all(x.span[1] - x.span[0] < MAX_EXTENT for x in prologue.inputs)
        and sum(tile[2] // span if span else 1 for span in spans) <= MAX_VALUES
    )
    return prologue if fits else None


def _span(tensor: Tensor, depth: int) -> int:
    """How many elements of a step share each value of an argument, or 0 if all of K does."""
    if not tensor.strides[-1] or tensor.shape[-1] <= blocks_of(tensor)[-1]:
        return 0
    return math.gcd(blocks_of(tensor)[-1], depth)


def stored_type(prologue: Prologue) -> DType:
    """Packed bytes are signed if their nibbles are."""
    return {"int4": I8, "uint4": U8, None: prologue.source.dtype}[prologue.nibbles]


def transform_members(prologue: Prologue) -> dict[str, Member]:
    members: dict[str, Member] = {f"a_in{i}": strided(tensor) for i, tensor in enumerate(prologue.inputs)}
    return members | scalar_members(prologue.graph)


def transform_source(prologue: Prologue, depth: int) -> str:
    """kernels/mainloop/transform.cuh says what the struct is for."""
    names = [f"a_in{i}" for i in range(len(prologue.inputs))]
    inputs = zip(names, prologue.inputs, strict=True)
    body = ["using Pair = StoredPair;"]
    body += [f"StepInput<{tensor.dtype}, {_span(tensor, depth)}> {name};" for name, tensor in inputs]
    for method, parameters, arguments in (("start", "const Position& at", "at"), ("step", "int k", "k")):
        calls = "".join(f" {name}.{method}(p, p.{name}, {arguments});" for name in names)
        body.append(f"FL_DEVICE void {method}(const Params& p, {parameters}) {{{calls} }}")
    body.append("FL_DEVICE u32 apply(const Params& p, const Pair& pair, int half, int k) const {")
    body += [f"  {line}" for line in _in_halves(prologue) or _in_general(prologue)]
    return "\n".join(["struct Transform {", *(f"  {line}" for line in [*body, "}"]), "};"])


def _in_halves(prologue: Prologue) -> list[str] | None:
    """An integer, alone or times a 16-bit scale, is exact in f32. So 16-bit pairs round just as f32 would."""
    nodes, dtype = prologue.graph.nodes, prologue.result.dtype

    def uncast(position: int) -> Node:
        node = nodes[position]
        return nodes[node.args[0]] if node.op == "cast" and node.dtype in (F32, dtype) else node

    if arriving_type(prologue.source) not in INT8:
        return None
    last = uncast(prologue.graph.results[0].node)
    if last.op == "accum":
        return ["return pair.exact();"]
    if last.op == "multiply" and last.dtype is F32:
        weight, scale = sorted(map(uncast, last.args), key=lambda node: node.op)
        if (weight.op, scale.op, scale.dtype) == ("accum", "input", dtype):
            return [f"return scaled(pair.exact(), a_in{scale.detail}.at(half, k));"]
    return None


def _in_general(prologue: Prologue) -> list[str]:
    nodes, result = prologue.graph.nodes, prologue.graph.results[0].node
    lines = []
    for position, node in enumerate(nodes):
        if node.op == "accum":
            value = "pair.value(e)"
        elif node.op == "cast" and node.dtype is F32 and nodes[node.args[0]].op == "accum":
            value = "pair.as_float(e)"
        elif node.op == "input":
            value = f"a_in{node.detail}.at(half, k)"
        elif node.op == "scalar":
            value = f"p.{node.scalar_name}"
        else:
            types = [nodes[arg].dtype for arg in node.args]
            value = cpp_expression(node, [f"v{arg}" for arg in node.args], types)
        lines.append(f"  [[maybe_unused]] const Wide<{node.dtype}> v{position} = {value};")
    if nodes[result].op == "cast" and nodes[result].dtype is prologue.result.dtype:
        result = nodes[result].args[0]  # Packing rounds to that type anyway.
    loop = ["FL_UNROLL", "for (int e = 0; e < 2; ++e) {", *lines, f"  both[e] = f32(v{result});", "}"]
    return ["f32 both[2];", *loop, "return hw::pack_halves<Config::A>(both[0], both[1]);"]
