"""Writes an epilogue's graph as the C++ struct `Fusion`, which kernels/epilogue/epilogue.cuh drives.

Arrays are called in0, out0 and so on: no name of the user's reaches the source.
"""

from collections.abc import Iterator, Mapping, Sequence

from falchion.codegen.cpp import before_rounding, block, expression, literal
from falchion.codegen.kernel import Kernel
from falchion.codegen.params import Im2colMap, Member, TensorMap, scalar_members, strided
from falchion.codegen.staging import CHUNK_ROWS
from falchion.core.graph import Result, ancestors
from falchion.core.tensor import Tensor
from falchion.fusion.operations import REDUCERS
from falchion.lowering.im2col import PixelRows, pointwise
from falchion.lowering.traits import Access, ArrayTraits

_INPUT_CLASSES = {
    Access.READ_PER_ROW: "PerRowInput",
    Access.READ_PER_COLUMN: "PerColumnInput",
    Access.READ_STAGED: "StagedInput",
    Access.READ_DIRECT: "DirectInput",
}
# The nodes whose values are ready before a loop over a chunk's elements starts.
_GIVEN = ("input", "reduce")


def tma_output_class(kernel: Kernel, array: ArrayTraits) -> str | None:
    if not (kernel.stores_with_tma and array.suits_tma):
        return None
    if array.access is Access.WRITE_COLUMNS and not array.halved:  # Half a chunk may be less than a swizzle.
        return "ColumnTmaOutput"
    if array.access is not Access.WRITE_VECTORS:
        return None
    if array.has_pixel_rows:
        return "PixelTmaOutput"
    return "GroupTmaOutput" if kernel.traits.grouped_axis == "m" else "TmaOutput"


def epilogue_members(kernel: Kernel, inputs: Sequence[Tensor], outputs: list[Tensor]) -> dict[str, Member]:
    """`outputs` are where the kernel stores: for a reduction, that is its buffer of partial results."""
    graph = kernel.traits.epilogue
    read = [inputs[node.detail] for node in graph.nodes if node.op == "input"]
    members: dict[str, Member] = {f"in{i}": strided(tensor) for i, tensor in enumerate(read)}
    for i in kernel.tma_inputs:
        members[f"in{i}"] = TensorMap(read[i], (CHUNK_ROWS, kernel.chunk_columns >> kernel.arrays[i].halved))
    for i, tensor in enumerate(outputs):
        members[f"out{i}"] = _output_member(kernel, kernel.arrays[len(read) + i], tensor)
    return members | scalar_members(graph)


def _output_member(kernel: Kernel, array: ArrayTraits, tensor: Tensor) -> Member:
    by_tma, box = tma_output_class(kernel, array), (CHUNK_ROWS, kernel.chunk_columns >> array.halved)
    if not by_tma:
        return strided(tensor, writable=True)
    if isinstance(tensor, PixelRows):
        image = tensor.image.with_axes(tensor.image.axes[1:])
        return {"map": Im2colMap(image, box, windows=pointwise(image)), "pixels": strided(tensor)["pixels"]}
    if array.access is Access.WRITE_COLUMNS:
        return TensorMap(tensor.transposed(), box[::-1])
    tensor_map = TensorMap(tensor, box)
    return tensor_map if by_tma == "TmaOutput" else {"map": tensor_map, **strided(tensor, writable=True)}


def _layout(halved: bool) -> str:
    return "Halved" if halved else "Full"


def _has_pairs(result: Result) -> bool:
    return bool(result.reduction and REDUCERS[result.reduction].state > 1)


class FusionWriter:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.graph = kernel, kernel.traits.epilogue
        reads = [position for position, node in enumerate(self.graph.nodes) if node.op == "input"]
        self._input_names = {position: f"in{i}" for i, position in enumerate(reads)}

    def _declarations(self) -> Iterator[str]:
        arrays = iter(zip(self._kernel.arrays, self._kernel.staging.offsets, strict=True))
        for i, (name, (array, offset)) in enumerate(zip(self._input_names.values(), arrays, strict=False)):
            kind, place = _INPUT_CLASSES[array.access], f", {offset}" * (array.access is Access.READ_STAGED)
            if ring := self._kernel.tma_inputs.get(i):
                kind, place = "TmaInput", f"{place}, {ring}"
            yield f"{kind}<{array.dtype}, {_layout(array.halved)}{place}> {name};"
        for i, result in enumerate(self.graph.results):
            yield f"{self._output_class(result, *next(arrays))} out{i};"

    def _output_class(self, result: Result, array: ArrayTraits, offset: int) -> str:
        common = f"{array.dtype}, {_layout(array.halved)}"
        if result.reduction and (_has_pairs(result) or array.access is Access.WRITE_REDUCED):
            over = ", ".join(literal(axis in result.axes) for axis in (-2, -1))
            reducer = f"{REDUCERS[result.reduction].cpp}<{array.dtype}>"
            return f"{'Pair' * _has_pairs(result)}ReducedOutput<{reducer}, {_layout(array.halved)}, {over}>"
        if result.axes and not result.reduction:
            return f"PerRunOutput<{common}>"
        if array.access is Access.WRITE_DIRECT:
            return f"DirectOutput<{common}>"
        if by_tma := tma_output_class(self._kernel, array):
            return f"{by_tma}<{common}, {offset}>"
        if array.access is Access.WRITE_COLUMNS:
            return f"ColumnOutput<{common}, {offset}>"
        elements = f"Vector<{array.dtype}, {array.pixel_run}>" if array.pixel_run else array.dtype
        piece = "Bytes16" if array.access is Access.WRITE_VECTORS else elements
        return f"CoalescedOutput<{common}, {offset}, {piece}>"

    def source(self) -> str:
        nodes = self.graph.nodes
        fragments = [self._fragment(name, at, nodes[at].halved) for at, name in self._input_names.items()]
        arguments = "const Params& p, const Chunk& chunk"
        values = "const Config::Sum* accum, const Inputs& inputs"
        values += ", const Reduced& reduced" if self.graph.fold else ""
        prefetches = self._for_each_input("{0}.prefetch(p.{0}, chunk);")
        fetches = self._for_each_input("{0}.fetch(p.{0}, chunk);")
        reads = self._for_each_input("inputs.{0} = {0}.read(p.{0}, chunk);")
        reads += ["release_tma_inputs();"] * bool(self._kernel.tma_inputs)
        body = [
            *self._declarations(),
            *block("struct Inputs", fragments, "};"),
            *block(f"FL_DEVICE void prefetch({arguments})", prefetches),
            *block(f"FL_DEVICE void fetch({arguments})", fetches),
            *block(f"FL_DEVICE Inputs read({arguments})", ["Inputs inputs = {};", *reads, "return inputs;"]),
            *(self._short_reductions() if self.graph.fold else ()),
            *block(f"FL_DEVICE void apply({arguments}, {values})", self._apply()),
        ]
        needed = {
            "folded": self.graph.fold,
            "tma_input": self._kernel.tma_inputs,
            "row_reductions": any(map(_has_pairs, self.graph.results)),
            "pixel_columns": any(array.pixel_run for array in self._kernel.arrays),
            "column_output": any(array.access is Access.WRITE_COLUMNS for array in self._kernel.arrays),
        }
        includes = [f'#include "epilogue/{name}.cuh"\n' for name, is_needed in needed.items() if is_needed]
        return "\n".join(includes + block("struct Fusion", body, "};"))

    def _for_each_input(self, statement: str) -> list[str]:
        return [self._gate(at) + statement.format(name) for at, name in self._input_names.items()]

    def _gate(self, position: int) -> str:
        nodes = self.graph.nodes
        return "".join(f"if (p.{nodes[gate].scalar_name} != 0) " for gate in nodes[position].args)

    def _type(self, position: int) -> str:
        node = self.graph.nodes[position]
        return f"{'Indexed' if node.op == 'indexed' else 'Wide'}<{node.dtype}>"

    def _fragment(self, name: str, position: int, halved: bool) -> str:
        return f"Fragment<{self._type(position)}, {_layout(halved)}> {name};"

    def _short_reductions(self) -> list[str]:
        """Those that need no other's result share a pass over the run's chunks. Later ones follow."""
        nodes, depths, passes = self.graph.nodes, list[int](), dict[int, list[int]]()
        for at, node in enumerate(nodes):
            depths.append(max([depths[arg] for arg in node.args], default=0) + (node.op == "reduce"))
            if node.op == "reduce":
                passes.setdefault(depths[-1], []).append(at)
        lines = ["Reduced reduced;"]
        for _, own in sorted(passes.items()):
            terms = {f"terms{at}": (nodes[at].args[0], nodes[at].halved) for at in own}
            read = set(ancestors(nodes, [at for at, _ in terms.values()], _GIVEN))
            body = ["const Chunk chunk = chunk_of_run(first, c);", "[[maybe_unused]] Inputs inputs = {};"]
            for (at, name), array in zip(self._input_names.items(), self._kernel.arrays, strict=False):
                kind = "RunInput" if array.access is Access.READ_STAGED else _INPUT_CLASSES[array.access]
                reading = f"read_now<{kind}<{array.dtype}, {_layout(array.halved)}>>(p.{name}, chunk)"
                if array.access is Access.READ_STAGED and self._kernel.stages_whole_inputs:
                    reading = f"{name}.read(p.{name}, chunk)"
                body += [f"{self._gate(at)}inputs.{name} = {reading};"] * (at in read)
            body += [
                "[[maybe_unused]] const Config::Sum* accum = run + c * Full::count;",
                *self._loops(terms),
            ]
            for at in own:
                node, (arg,) = nodes[at], nodes[at].args
                reducer = f"{REDUCERS[node.code].cpp}<{nodes[arg].dtype}>"
                lines.append(f"RowReduction<{reducer}, {_layout(node.halved)}, {self._type(arg)}> rows{at};")
                body.append(f"rows{at}.add(chunk, terms{at}, c == 0);")
            lines += ["FL_UNROLL", *block("for (int c = 0; c < Config::run_chunks; ++c)", body)]
            lines += [f"rows{at}.finish(reduced.v{at});" for at in own]
        members = [f"{self._type(at)} v{at}[2];" for own in passes.values() for at in own]
        head = "FL_DEVICE Reduced reduce(const Params& p, const Chunk& first, const Config::Sum* run) const"
        return [*block("struct Reduced", members, "};"), *block(head, [*lines, "return reduced;"])]

    def _apply(self) -> list[str]:
        nodes, results = self.graph.nodes, self.graph.results
        wanted = {}
        for i, (x, array) in enumerate(zip(results, self._kernel.arrays[-len(results) :], strict=True)):
            stored = x.node if x.reduction else before_rounding(nodes, x.node, array.dtype)
            wanted[f"result{i}"] = stored, x.halved
        lines = self._loops(wanted)
        if self._kernel.traits.grouped_side is not None:
            lines += [f"if (chunk.is_vacant) result{i} = {{}};" for i in range(len(results))]
        return lines + [f"out{i}.write(p.out{i}, chunk, result{i});" for i in range(len(results))]

    def _loops(self, wanted: Mapping[str, tuple[int, bool]]) -> list[str]:
        """Fills a fragment for each node and width: the full-width values, the halved and any interleaved."""
        roots = [at for at, _ in wanted.values()]
        nodes = [self.graph.nodes[at] for at in ancestors(self.graph.nodes, roots, _GIVEN)]
        loops = [dict[str, int]() for _ in range(3)]
        halves = [arg for node in nodes if node.op == "interleave" for arg in node.args]
        for name, (at, halved) in wanted.items():
            loops[1 if halved else 2 if halves else 0][name] = at
        loops[0] |= {f"pairs{node.args[0]}": node.args[0] for node in nodes if node.op == "pick"}
        loops[1] |= {f"half{at}": at for at in halves}

        lines = []
        for halved, fragments in zip((False, True, False), loops, strict=True):
            if fragments:
                needed = ancestors(self.graph.nodes, fragments.values(), (*_GIVEN, "pick", "interleave"))
                values = [self._statement(at, halved) for at in needed]
                values += [f"{name}[i] = v{at};" for name, at in fragments.items()]
                lines += [self._fragment(name, at, halved) for name, at in fragments.items()]
                lines += ["FL_UNROLL", *block(f"for (int i = 0; i < {_layout(halved)}::count; ++i)", values)]
        return lines

    def _statement(self, position: int, halved: bool) -> str:
        node, layout = self.graph.nodes[position], _layout(halved)
        if node.op == "accum":
            value = "accum[i + Config::half_distance / 2]" if node.detail else "accum[i]"
        elif node.op == "reduce":
            value = f"reduced.v{position}[i / {layout}::run % 2]"
        elif node.op == "indexed":
            value = "{{v{}, v{}}}".format(*node.args)
        elif node.op == "input":
            value = f"inputs.{self._input_names[position]}[i]"
        elif node.op == "pick":
            value = f"pairs{node.args[0]}[2 * i + {node.detail}]"
        elif node.op == "interleave":
            value = f"i % 2 ? half{node.args[1]}[i / 2] : half{node.args[0]}[i / 2]"
        elif node.op == "index":
            value = {
                -1: f"{layout}::view(chunk).corner.column + {layout}::column(i)",
                -2: f"chunk.corner.row + {layout}::row(i)",
            }.get(node.detail, f"chunk.corner.batch[Config::batch_rank - {-2 - node.detail}]")
        else:
            value = expression(self.graph.nodes, node)
        # An FMA or a Gaussian may have absorbed it.
        unused = "[[maybe_unused]] " * (node.op in ("multiply", "negative"))
        return f"{unused}const {self._type(position)} v{position} = {value};"
