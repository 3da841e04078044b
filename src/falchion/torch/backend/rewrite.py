"""Replaces each GEMM and its region by one call of our operator."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from falchion.core.errors import ArgumentError
from falchion.fusion import functions as fl
from falchion.fusion.recipe import Recipe, record
from falchion.torch.backend import algebra, columns, experts, offload, pointwise, report, rounding, sums
from falchion.torch.backend.alignment import align_operands
from falchion.torch.backend.direct import DIRECT
from falchion.torch.backend.gemms import GemmNode, as_gemm, drop_unused_gradients
from falchion.torch.backend.nodes import (
    RESHAPES,
    add_call,
    aten,
    axis_order,
    base,
    erase_if_unused,
    example,
    is_dense,
    memory_format,
    sizes_of,
    value,
)
from falchion.torch.backend.options import Options
from falchion.torch.backend.quantised import Quantised, quantised_operand
from falchion.torch.backend.regions import Region, bytes_of, region_of
from falchion.torch.backend.storing import protect_shared_inputs, refresh_views, store_operands, store_tables
from falchion.torch.fake import same_shape
from falchion.torch.fused import FUSED, add_node

_BIAS = "bias"
_UNCOPIED = "falchion_uncopied"  # In the meta of a copy that only restores eager's strides: its source.


class FuseEpilogues(CustomGraphPass):
    """Runs on the forward graph and on the backward one, after decomposition and partitioning."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def __call__(self, graph: Graph) -> None:
        rounding.mark_sensitive(graph)
        if self.options.offload != "never" and not config.emulate_precision_casts:
            algebra.simplify(graph)
            store_tables(graph)
        for node in list(graph.nodes):
            if node._erased:
                continue
            if gemm := as_gemm(node):
                operands, reason = list(map(value, gemm.operands)), gemm.why_not()
                outcome = report.left(gemm, reason) if reason else self._rewrite(gemm)
                report.add(gemm.function, operands, outcome)
            else:
                report.add_other(node)
        for node in graph.find_nodes(op="call_function", target=FUSED):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(DIRECT, node.args), propagate_meta=True)
            graph.erase_node(node)
        align_operands(graph)
        store_operands(graph)
        protect_shared_inputs(graph)
        for node in graph.nodes:
            drop_unused_gradients(node)
            if node.target is DIRECT:
                # Inductor keeps to these strides.
                node.meta["eager_input_vals"] = map_arg(node.args, value), {}
                offload.compile_ahead(node)
        refresh_views(graph)

    def _rewrite(self, gemm: GemmNode) -> str:
        """Returns what the report says of it."""
        region, graph = region_of(gemm, self.options.batch_invariant), gemm.node.graph
        if not region.outputs:
            return report.left(gemm, "nothing reads its result")
        previous = gemm.node.prev
        quantised = None if self.options.batch_invariant else quantised_operand(region)
        with graph.inserting_before(gemm.node):
            try:
                results = _fused_results(region, self.options)
                gain, dequantising = self._dequantising(region, quantised, results)
                reason = offload.why_not(region, _call_of(results), self.options.offload, gain)
            except ArgumentError as error:  # It is past a limit that PyTorch does not have.
                reason = f"Falchion refuses it: {error}"
            if reason:
                _erase_between(previous, gemm.node)
                return report.left(gemm, reason)
            if quantised and dequantising:
                rounding.mark_arguments(quantised.arguments)
                results = _instead_of(results, dequantising)
            # Whether these pay depends on the number of rows, and so then would the rounding.
            elif not self.options.batch_invariant:
                region, results = self._extended(region, results)
            outcome, call = report.fusion_of(region), _call_of(results)
            rounding.mark_arguments(node for node, _ in region.arguments)
            stored = dict(zip(region.outputs, results, strict=False))
            sums.reconnect(region, results[0], results[len(stored) :])
            _reconnect(region, stored)
        stable_topological_sort(graph)  # An argument may have been made after the GEMM.
        outcome = f"dequantises and {outcome}" if dequantising else outcome
        return f"gathers rows and {outcome}" if experts.gather_in_load(call) else outcome

    def _dequantising(
        self, region: Region, quantised: Quantised | None, results: list[Node]
    ) -> tuple[float, list[Node]]:
        """The microseconds gained by a call that dequantises an operand, and its results, if it gains any."""
        if not quantised:
            return 0, []
        previous = region.gemm.node.prev
        moved = bytes_of(quantised.values.node) + bytes_of(region.gemm.operands[quantised.side])
        with contextlib.suppress(ArgumentError):
            more = _fused_results(region, self.options, quantised)
            if gain := offload.prologue_gain(_call_of(more), _call_of(results), moved, self.options.offload):
                return gain, more
        _erase_between(previous, region.gemm.node)
        return 0, []

    def _extended(self, region: Region, results: list[Node]) -> tuple[Region, list[Node]]:
        """With rearranged columns or with sums, if the kernel can do them and they save time."""
        rearranged = region if region.gemm.geometry else region_of(region.gemm, False, rearranging=True)
        longer = rearranged if rearranged.rearranges and offload.saves_a_pass(region, rearranged) else None
        if not longer and not (longer := sums.with_sums(region)).sums:
            return region, results
        previous = region.gemm.node.prev
        with contextlib.suppress(ArgumentError):
            more = _fused_results(longer, self.options)
            if offload.is_faster(longer, _call_of(more), _call_of(results), self.options.offload):
                return longer, _instead_of(results, more)
        _erase_between(previous, region.gemm.node)
        return region, results

    def uuid(self) -> bytes | None:
        """Part of the keys of PyTorch's caches. None bypasses them, since a hit would report nothing."""
        files = tuple(sorted(map(str, Path(__file__).parents[2].rglob("*.py"))))
        return None if report.is_wanted() else get_hash_for_files(files, repr(self.options))


class RewriteJoint(FuseEpilogues):
    """Runs on the joint graph."""

    def __call__(self, graph: Graph) -> None:
        algebra.multiply_outer_products(graph)
        experts.plan_moves(graph)


def _call_of(results: list[Node]) -> Node:
    return results[0].all_input_nodes[0]


def _instead_of(unwanted: list[Node], results: list[Node]) -> list[Node]:
    for node in unwanted:
        erase_if_unused(node)
    return results


def _erase_between(first: Node, last: Node) -> None:
    while last.prev is not first:
        last.graph.erase_node(last.prev)


def _fused_results(region: Region, options: Options, quantised: Quantised | None = None) -> list[Node]:
    """Returns a node for each of the region's outputs, then those of its sums."""
    gemm, view = region.gemm, region.view
    own = value(gemm.node).shape
    leading = list(view.args[1][: len(region.rows) - len(own) + 2]) if view else []  # type: ignore[arg-type, index]

    def split(node: Node) -> Node:
        """A recipe holds no sizes, so the view is applied to the GEMM's inputs instead."""
        return add_call(aten.reshape.default, node, leading + sizes_of(node)[1:]) if view else node

    def as_image(node: Node) -> Node:
        return add_call(aten.unsqueeze.default, node, -2) if gemm.is_1d and value(node).ndim > 1 else node

    def as_argument(node: Node, reader: Node) -> Node:
        node, shape = _uncopied(node), value(node).shape
        if gemm.geometry:
            return add_call(aten.unsqueeze.default, node, 0) if len(shape) == 1 else as_image(node)
        has_rows = len(shape) == len(own) and example(shape[0]) != 1
        return split(node) if has_rows and region.has_own_rows(reader) else node

    first, second = map(_uncopied, gemm.operands)
    if gemm.geometry:
        first, second = _channels_last(as_image(first)), as_image(second)
        second = second if gemm.function == "conv2d" else _channels_last(second)
    else:
        first, second = split(first), split(second) if len(own) > 2 else second
    names: dict[Node, str] = {}
    args: dict[str, Node] = {}
    for node, reader in region.arguments:
        if node not in names:
            names[node] = f"x{len(names)}"
            args[names[node]] = as_argument(node, reader)
    if gemm.bias and gemm.geometry:
        args[_BIAS] = add_call(aten.reshape.default, gemm.bias, [-1, 1, 1])
    elif gemm.bias:
        args[_BIAS] = as_argument(gemm.bias, gemm.node)
    keywords = {"epilogue": _recipe(region, names), "args": args, **gemm.geometry}
    keywords |= {"like_cudnn": True} if gemm.geometry else {}
    keywords |= {"config": {"split_k": 1, "stream_k": False}} if options.batch_invariant else {}
    shape = sizes_of(gemm.like) if gemm.like else []
    shape = [*shape[:2], 1, shape[2]] if len(shape) == 3 else shape
    operands = [first, second, gemm.offsets] if gemm.offsets else [first, second]
    if quantised:
        operands[quantised.side], factors, prologue = quantised.call_parts()
        keywords |= {"args": args | factors, **prologue}
    return add_node(gemm.node.graph, gemm.function, operands, DIRECT, shape=shape, **keywords)


def _recipe(region: Region, names: dict[Node, str]) -> Recipe:
    gemm, rounded = region.gemm, rounding.rounded_in(region)

    def epilogue(accum: Any, /, **args: Any) -> Any:
        values = {node: args[name] for node, name in names.items()}
        for node in region.computed:
            constants = {x: pointwise.constant(x) for x in node.all_input_nodes}
            if node is gemm.node:
                accum = fl.where(False, accum, 0) if gemm.alpha == 0 else accum  # Drops NaN, as in BLAS.
                result = pointwise.scaled(accum, gemm.alpha or 1)
                result = result + pointwise.scaled(args[_BIAS], gemm.beta) if gemm.bias else result
            elif node.target in RESHAPES:
                result, shape = values[node.all_input_nodes[0]], value(node).shape
                if not region.keeps_columns(node):
                    shape = (*region.rows, shape[-1]) if region.has_own_rows(node) else shape
                    result = fl.reshape(result, columns.fixed(shape) or ())
            elif node.target in columns.TARGETS:
                result = columns.evaluate(node, values)
            else:
                result = pointwise.evaluate(node, constants | values)
            values[node] = result.astype(value(node).dtype) if node in rounded else result
        outputs = [
            fl.permute(values[x], order) if (order := _order(region, x)) else values[x]
            for x in region.outputs
        ]
        return *outputs, *[
            y for x in region.sums for y in sums.evaluate(region, x, values[x.all_input_nodes[0]])
        ]

    return record(epilogue, [*names.values(), *[_BIAS] * bool(gemm.bias)])


def _order(region: Region, node: Node) -> tuple[int, ...] | None:
    """The permutation in which an output is stored, if any."""
    is_plain = (
        region.gemm.geometry or region.has_own_rows(node) or memory_format(node) == torch.contiguous_format
    )
    return None if is_plain else tuple(axis_order(node))


def _reconnect(region: Region, results: dict[Node, Node]) -> None:
    """Gives the results to the users outside the region, with the shapes and strides that they expect."""
    gemm = region.gemm
    # A view of a result stays as it is. A node that is not stored has only users that ask for its sizes.
    measured = [x for x in region.nodes if base(x) not in results and not x.users.keys() <= set(region.nodes)]
    for node in [*results, *measured]:
        result = results.get(node) or next(iter(results.values()))
        if gemm.is_1d:
            result = add_call(aten.squeeze.dim, result, 2)
        elif axes := _order(region, node):
            result = add_call(aten.permute.default, result, [axes.index(axis) for axis in range(len(axes))])
        elif not same_shape(value(result).shape, value(node).shape):
            shape = [*sizes_of(gemm.operands[0])[:-1], sizes_of(result)[-1]]
            result = add_call(aten.reshape.default, result, shape)
        if (order := memory_format(node)) and not is_dense(result, order):
            result, source = add_call(aten.clone.default, result, memory_format=order), result
            result.meta[_UNCOPIED] = source
        node.replace_all_uses_with(result)
    for node in [*[user for x in region.sums for user in x.users], *region.sums, *reversed(region.nodes)]:
        erase_if_unused(node)


def _uncopied(node: Node) -> Node:
    source: Node = node.meta.get(_UNCOPIED, node)
    return source


def _channels_last(node: Node) -> Node:
    """Inductor can fuse this copy into the kernel before it. Our own copy would be an extra launch."""
    if is_dense(node, torch.channels_last):
        return node
    return add_call(aten.clone.default, node, memory_format=torch.channels_last)
