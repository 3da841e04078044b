"""The C++ struct `Transform`: a prologue that runs in the mainloop."""

from falchion.codegen.params import Member, scalar_members, strided
from falchion.core.dtypes import F32, I8, INT8, U8, DType
from falchion.core.graph import Node
from falchion.core.prologue import Prologue
from falchion.fusion import cpp_expression
from falchion.lowering.traits import TransformTraits


def stored_type(transform: TransformTraits) -> DType:
    """Packed bytes are signed if their nibbles are."""
    return {"int4": I8, "uint4": U8, "e2m1": U8, None: transform.source.dtype}[transform.nibbles]


def transform_members(prologue: Prologue) -> dict[str, Member]:
    members: dict[str, Member] = {f"a_in{i}": strided(tensor) for i, tensor in enumerate(prologue.inputs)}
    return members | scalar_members(prologue.graph)


def transform_source(transform: TransformTraits, depth: int) -> str:
    """kernels/mainloop/transform.cuh says what the struct is for."""
    names = [f"a_in{i}" for i in range(len(transform.inputs))]
    inputs = zip(names, transform.inputs, transform.spans(depth), strict=True)
    body = ["using Pair = StoredPair;"]
    body += [f"StepInput<{dtype}, {span}> {name};" for name, (dtype, _), span in inputs]
    for method, parameters, arguments in (("start", "const Position& at", "at"), ("step", "int k", "k")):
        calls = "".join(f" {name}.{method}(p, p.{name}, {arguments});" for name in names)
        body.append(f"FL_DEVICE void {method}(const Params& p, {parameters}) {{{calls} }}")
    body.append("FL_DEVICE u32 apply(const Params& p, const Pair& pair, int half, int k) const {")
    body += [f"  {line}" for line in _in_halves(transform) or _in_general(transform)]
    return "\n".join(["struct Transform {", *(f"  {line}" for line in [*body, "}"]), "};"])


def _in_halves(transform: TransformTraits) -> list[str] | None:
    """An integer, alone or times a 16-bit scale, is exact in f32. So 16-bit pairs round just as f32 would."""
    nodes, dtype = transform.graph.nodes, transform.result

    def uncast(position: int) -> Node:
        node = nodes[position]
        return nodes[node.args[0]] if node.op == "cast" and node.dtype in (F32, dtype) else node

    if transform.arriving not in INT8:
        return None
    last = uncast(transform.graph.results[0].node)
    if last.op == "accum":
        return ["return pair.exact();"]
    if last.op == "multiply" and last.dtype is F32:
        weight, scale = sorted(map(uncast, last.args), key=lambda node: node.op)
        if (weight.op, scale.op, scale.dtype) == ("accum", "input", dtype):
            return [f"return scaled(pair.exact(), a_in{scale.detail}.at(half, k));"]
    return None


def _in_general(transform: TransformTraits) -> list[str]:
    nodes, result = transform.graph.nodes, transform.graph.results[0].node
    lines = []
    for position, node in enumerate(nodes):
        if node.op == "accum":
            value = "widen_e2m1(pair.value(e))" if transform.nibbles == "e2m1" else "pair.value(e)"
        elif (
            node.op == "cast"
            and node.dtype is F32
            and nodes[node.args[0]] == Node("accum", transform.arriving)
            and transform.arriving in INT8
        ):
            value = "pair.as_float(e)"
        elif node.op == "input":
            value = f"a_in{node.detail}.at(half, k)"
        elif node.op == "scalar":
            value = f"p.{node.scalar_name}"
        else:
            value = cpp_expression(nodes, node)
        lines.append(f"  [[maybe_unused]] const Wide<{node.dtype}> v{position} = {value};")
    if nodes[result].op == "cast" and nodes[result].dtype is transform.result:
        result = nodes[result].args[0]  # Packing rounds to that type anyway.
    loop = ["FL_UNROLL", "for (int e = 0; e < 2; ++e) {", *lines, f"  both[e] = f32(v{result});", "}"]
    return ["f32 both[2];", *loop, "return hw::pack_halves<Config::A>(both[0], both[1]);"]
