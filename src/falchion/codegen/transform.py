"""The C++ struct `Transform`: a prologue that runs in the mainloop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from falchion.codegen.cpp import before_rounding, block, literal, statement
from falchion.codegen.params import Member, scalar_members, strided
from falchion.core.dtypes import BF16, F32, I8, INT8, U8, DType
from falchion.core.graph import Node, ancestors, table_member
from falchion.core.prologue import Prologue
from falchion.fusion.operations import constant_value
from falchion.lowering.traits import TransformTraits

# A 16-bit float holds every integer up to this magnitude. f16 holds more.
_EXACT_INTEGERS = 256
_NIBBLE_RANGES = {"int4": (-8, 7), "uint4": (0, 15)}


class Dequantisation(NamedTuple):
    """The nodes of a prologue that is `(accum - zero) * scale`, where either may be missing."""

    zero: int | None
    scale: int | None


def stored_type(transform: TransformTraits) -> DType:
    """Packed bytes are signed if their nibbles are."""
    return {"int4": I8, "uint4": U8, "e2m1": U8, None: transform.source.dtype}[transform.nibbles]


def transform_members(prologue: Prologue) -> dict[str, Member]:
    members: dict[str, Member] = {f"a_in{i}": strided(tensor) for i, tensor in enumerate(prologue.inputs)}
    return members | scalar_members(prologue.graph)


def transform_source(transform: TransformTraits, depth: int) -> str:
    """With its includes. kernels/mainloop/transform.cuh says what the struct is for."""
    found = dequantisation(transform)
    header = "dequantise" if found else "transform"
    body = _dequantising(transform, found, depth) if found else _general(transform, depth)
    includes = [f'#include "mainloop/{name}.cuh"' for name in (header, "windows")]
    return "\n".join([*includes, "", *block("struct Transform", body, "};")])


def dequantisation(transform: TransformTraits) -> Dequantisation | None:
    """If arithmetic on pairs of 16-bit floats gives the very bits that the graph does."""
    nodes, dtype = transform.graph.nodes, transform.result

    def unwidened(at: int) -> int:
        while nodes[at].op == "cast" and np.can_cast(
            nodes[nodes[at].args[0]].dtype.numpy, nodes[at].dtype.numpy
        ):
            at = nodes[at].args[0]
        return at

    def unrounded(at: int) -> int:
        is_rounded = nodes[at].op == "cast" and nodes[at].dtype is dtype
        return unwidened(nodes[at].args[0]) if is_rounded else at

    if transform.arriving not in INT8 and transform.nibbles != "e2m1":
        return None
    value, zero, scale = unrounded(unwidened(transform.graph.results[0].node)), None, None
    if nodes[value].op == "multiply" and nodes[value].dtype is F32:
        scale, value = sorted(map(unwidened, nodes[value].args), key=lambda at: _reads_accum(nodes, at))
        if _reads_accum(nodes, scale) or nodes[scale].dtype is not dtype:
            return None
    if nodes[difference := unrounded(value)].op == "subtract":
        is_rounded, (value, zero) = difference != value, map(unwidened, nodes[difference].args)
        is_float = is_rounded and nodes[zero].dtype is dtype
        if _reads_accum(nodes, zero) or not (
            is_float or _is_exact(transform, nodes[difference], nodes[zero])
        ):
            return None
    return Dequantisation(zero, scale) if nodes[value].op == "accum" else None


def _is_exact(transform: TransformTraits, difference: Node, zero: Node) -> bool:
    """Whether the difference is an integer that neither wraps nor is rounded."""
    if transform.arriving not in INT8:
        return False
    if zero.op == "constant" and float(constant_value(zero)).is_integer():
        least = most = int(constant_value(zero))
    elif zero.dtype in INT8:
        least, most = _limits(zero.dtype)
    else:
        return False
    low, high = _NIBBLE_RANGES.get(transform.nibbles or "") or _limits(transform.arriving)
    bounds = _limits(difference.dtype) if not difference.dtype.is_float else (-math.inf, math.inf)
    limit = _EXACT_INTEGERS * (1 if transform.result is BF16 else 2)
    return max(bounds[0], -limit) <= low - most and high - least <= min(bounds[1], limit)


def _limits(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max


def _reads_accum(nodes: Sequence[Node], at: int) -> bool:
    return any(nodes[position].op == "accum" for position in ancestors(nodes, [at]))


def _methods(start: list[str], step: list[str], apply: list[str]) -> list[str]:
    return [
        *block("FL_DEVICE void start(const Params& p, const Position& at)", start),
        *block("FL_DEVICE void step(const Params& p, int k)", step),
        *block("FL_DEVICE u32 apply(const Params& p, const Pair& pair, int half, int k) const", apply),
    ]


def _dequantising(transform: TransformTraits, found: Dequantisation, depth: int) -> list[str]:
    """Each block's zero point and scale are worked out once, by one lane."""
    nodes = transform.graph.nodes
    names, span = [f"a_in{i}" for i in range(len(transform.inputs))], math.gcd(depth, *transform.spans(depth))
    pair = "WordOfPairs" if transform.nibbles and transform.source.k_major.are_readable else "StoredPair"
    zeros = "none" if found.zero is None else "integers"
    zeros = "floats" if found.zero is not None and nodes[found.zero].dtype is transform.result else zeros
    flags = f"{literal(transform.nibbles == 'e2m1')}, Zeros::{zeros}, {literal(found.scale is not None)}"
    members = [f"using Pair = {pair};", f"Dequantiser<Pair, {flags}> dequantiser;"]
    statements = [
        statement(nodes, at, f"widen(a_in{nodes[at].detail}.next[i])" if nodes[at].op == "input" else None)
        for at in ancestors(nodes, [at for at in found if at is not None])
    ]
    zero, scale = (default if at is None else f"v{at}" for at, default in zip(found, "01", strict=True))
    factors = f"dequantiser.factors({zero}, {scale})"
    if not names:
        return members + _methods([], [], [*statements, f"return dequantiser.apply(pair, {factors});"])
    members += [
        f"WindowLoader<{x[0]}, {span}> {name};" for name, x in zip(names, transform.inputs, strict=True)
    ]
    members += [f"Window<u32, {span}> factors;"]
    loop = f"for (int i = 0; i < WindowShape<{span}>::held; ++i)"
    refill = ["FL_UNROLL", *block(loop, [*statements, f"factors.held[i] = {factors};"])]
    refill += [f"{name}.fetch(p, p.{name}, k);" for name in names]
    return members + _methods(
        [f"{name}.start(p, p.{name}, at);" for name in names],
        [*block("if (factors.is_due())", refill), "factors.advance();"],
        ["return dequantiser.apply(pair, factors.at(half, k));"],
    )


def _general(transform: TransformTraits, depth: int) -> list[str]:
    nodes = transform.graph.nodes
    names = [f"a_in{i}" for i in range(len(transform.inputs))]
    inputs = zip(names, transform.inputs, transform.spans(depth), strict=True)
    members = [
        "using Pair = StoredPair;",
        *(f"WindowedInput<{x[0]}, {span}> {name};" for name, x, span in inputs),
    ]
    start, lines = [f"{name}.start(p, p.{name}, at);" for name in names], []
    for at, node in enumerate(nodes):
        value, of_accum = None, bool(node.args) and nodes[node.args[0]].op == "accum"
        if node.op == "accum":
            value = "widen_e2m1(pair.value(e))" if transform.nibbles == "e2m1" else "pair.value(e)"
        elif node.op == "cast" and node.dtype is F32 and of_accum and transform.arriving in INT8:
            value = "pair.as_float(e)"
        elif node.op == "input":
            value = f"a_in{node.detail}.at(half, k)"
        elif node.op == "take" and of_accum and transform.nibbles == "uint4":
            # A codebook has 16 entries, so a shuffle can look one up.
            members.append(f"Wide<{node.dtype}> codebook{at};")
            start.append(
                f"codebook{at} = math::take(p.bound.{table_member(node.code)}, hw::lane_index() % 16);"
            )
            value = f"hw::shuffle(+codebook{at}, pair.bits >> 4 * e)"
        lines.append(statement(nodes, at, value))
    result = before_rounding(nodes, transform.graph.results[0].node, transform.result)
    loop = ["FL_UNROLL", *block("for (int e = 0; e < 2; ++e)", [*lines, f"both[e] = f32(v{result});"])]
    apply = ["f32 both[2];", *loop, "return hw::pack_halves<Config::A>(both[0], both[1]);"]
    return members + _methods(start, [f"{name}.step(p, p.{name}, k);" for name in names], apply)
