"""Writes an epilogue's graph as the C++ struct `Fusion`, which kernels/epilogue/epilogue.cuh drives."""

from collections.abc import Iterable, Sequence

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.operands import is_readable
from falchion.codegen.params import Im2colMap, Member, TensorMap, scalar_members, strided
from falchion.codegen.ports import CHUNK_ROWS, Port, Way
from falchion.core.convolution import PixelRows, pointwise
from falchion.core.graph import Graph, Result
from falchion.core.tensor import Tensor
from falchion.fusion import cpp_expression

REDUCERS = {"sum": "SumOf", "max": "MaxOf", "min": "MinOf"}
_INPUT_CLASSES = {
    Way.READ_PER_ROW: "PerRowInput",
    Way.READ_PER_COLUMN: "PerColumnInput",
    Way.READ_STAGED: "StagedInput",
    Way.READ_DIRECT: "DirectInput",
}


def _layout(halved: bool) -> str:
    return "Halved" if halved else "Full"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _block(head: str, body: Iterable[str], tail: str = "}") -> list[str]:
    return [f"{head} {{", *_indented(body), tail]


class EpilogueWriter:
    """Arrays are called in0, out0 and so on: no name of the user's reaches the source."""

    def __init__(self, blueprint: Blueprint, outputs: Sequence[Tensor]) -> None:
        """`outputs` are where the kernel stores: for a reduction, that is its buffer of chunk results."""
        self.graph: Graph = blueprint.problem.epilogue
        self.members: dict[str, Member] = {}
        self.tma_outputs = 0
        self._blueprint = blueprint
        self._declarations: list[str] = []
        nodes = self.graph.nodes
        reads = [position for position, node in enumerate(nodes) if node.op == "input"]
        self._input_names = {position: f"in{i}" for i, position in enumerate(reads)}

        ports = iter(zip(blueprint.ports, blueprint.staging.offsets, strict=True))
        for position, name in self._input_names.items():
            self._add_input(name, blueprint.problem.inputs[nodes[position].detail], *next(ports))
        for i, (tensor, result) in enumerate(zip(outputs, self.graph.results, strict=True)):
            self._add_output(f"out{i}", tensor, result, *next(ports))
        self.members |= scalar_members(self.graph)

    def _add_input(self, name: str, tensor: Tensor, port: Port, offset: int) -> None:
        place = f", {offset}" if port.way is Way.READ_STAGED else ""
        cpp_type = f"{_INPUT_CLASSES[port.way]}<{port.dtype}, {_layout(port.halved)}{place}>"
        self._declarations.append(f"{cpp_type} {name};")
        self.members[name] = strided(tensor)

    def _add_output(self, name: str, tensor: Tensor, result: Result, port: Port, offset: int) -> None:
        self.members[name] = strided(tensor, writable=True)
        common = f"{port.dtype}, {_layout(port.halved)}"
        if port.way is Way.WRITE_REDUCED:
            assert result.reduction
            over = ", ".join(str(axis in result.axes).lower() for axis in (-2, -1))
            reducer = f"{REDUCERS[result.reduction]}<{port.dtype}>"
            cpp_type = f"ReducedOutput<{reducer}, {_layout(port.halved)}, {over}>"
        elif port.way is Way.WRITE_DIRECT:
            cpp_type = f"DirectOutput<{common}>"
        elif by_tma := self._tma_output(tensor, port):
            template, self.members[name] = by_tma
            cpp_type = f"{template}<{common}, {offset}>"
            self.tma_outputs += 1
        else:
            piece = "Bytes16" if port.way is Way.WRITE_VECTORS else port.dtype
            cpp_type = f"CoalescedOutput<{common}, {offset}, {piece}>"
        self._declarations.append(f"{cpp_type} {name};")

    def _tma_output(self, tensor: Tensor, port: Port) -> tuple[str, Member] | None:
        """The class and the parameters of an output that TMA can store."""
        if port.way is not Way.WRITE_VECTORS or not self._blueprint.stores_with_tma:
            return None
        box = CHUNK_ROWS, port.columns(self._blueprint.chunk_columns)
        if isinstance(tensor, PixelRows):
            if tensor.shape[0] > 1 or not is_readable(tensor.image):  # Im2col has no axis for groups.
                return None
            image = tensor.image.with_axes(tensor.image.axes[1:])
            tensor_map = Im2colMap(image, box, windows=pointwise(image))
            return "PixelTmaOutput", {"map": tensor_map, "pixels": strided(tensor)["pixels"]}
        if self._blueprint.problem.groups_split("m"):
            return "GroupTmaOutput", {"map": TensorMap(tensor, box), **strided(tensor, writable=True)}
        return "TmaOutput", TensorMap(tensor, box)

    def source(self) -> str:
        nodes = self.graph.nodes
        fragments = [self._fragment(name, at, nodes[at].halved) for at, name in self._input_names.items()]
        arguments = "const Params& p, const Chunk& chunk"
        values = "const Config::Sum* accum, const Inputs& inputs"
        prefetches = self._for_each_input("{0}.prefetch(p.{0}, chunk);")
        fetches = self._for_each_input("{0}.fetch(p.{0}, chunk);")
        reads = self._for_each_input("inputs.{0} = {0}.read(p.{0}, chunk);")
        body = [
            *self._declarations,
            *_block("struct Inputs", fragments, "};"),
            *_block(f"FL_DEVICE void prefetch({arguments})", prefetches),
            *_block(f"FL_DEVICE void fetch({arguments})", fetches),
            *_block(f"FL_DEVICE Inputs read({arguments})", ["Inputs inputs = {};", *reads, "return inputs;"]),
            *_block(f"FL_DEVICE void apply({arguments}, {values})", self._apply()),
        ]
        return "\n".join(_block("struct Fusion", body, "};"))

    def _for_each_input(self, statement: str) -> list[str]:
        nodes = self.graph.nodes
        return [
            "".join(f"if (p.{nodes[gate].scalar_name} != 0) " for gate in nodes[at].args)
            + statement.format(name)
            for at, name in self._input_names.items()
        ]

    def _fragment(self, name: str, position: int, halved: bool) -> str:
        return f"Fragment<Wide<{self.graph.nodes[position].dtype}>, {_layout(halved)}> {name};"

    def _stored_node(self, result: Result, port: Port) -> int:
        """The store rounds to the output's type anyway, and does it two values at a time."""
        node = self.graph.nodes[result.node]
        rounds_twice = node.op == "cast" and node.dtype is port.dtype and node.dtype.is_float
        return node.args[0] if rounds_twice and not result.reduction else result.node

    def _apply(self) -> list[str]:
        """A loop over the full-width values, then one over the halved, then the stores."""
        results = self.graph.results
        kept: dict[bool, dict[str, int]] = {False: {}, True: {}}
        for i, (result, port) in enumerate(zip(results, self._blueprint.ports[-len(results) :], strict=True)):
            kept[result.halved][f"result{i}"] = self._stored_node(result, port)
        paired = [node.args[0] for node in self.graph.nodes if node.op == "pick"]
        kept[False] |= {f"pairs{at}": at for at in paired}

        lines = []
        for halved, fragments in kept.items():
            if fragments:
                values = [self._statement(at, halved) for at in self._needed(fragments.values())]
                values += [f"{name}[i] = v{at};" for name, at in fragments.items()]
                lines += [self._fragment(name, at, halved) for name, at in fragments.items()]
                lines += ["FL_UNROLL", *_block(f"for (int i = 0; i < {_layout(halved)}::count; ++i)", values)]
        if self._blueprint.problem.groups_split("m"):
            lines += [f"if (chunk.is_vacant) result{i} = {{}};" for i in range(len(results))]
        return lines + [f"out{i}.write(p.out{i}, chunk, result{i});" for i in range(len(results))]

    def _needed(self, roots: Iterable[int]) -> list[int]:
        """The nodes that one loop computes, in order."""
        needed = set(roots)
        for position in reversed(range(len(self.graph.nodes))):
            node = self.graph.nodes[position]
            if position in needed and node.op not in ("pick", "input"):
                needed.update(node.args)
        return sorted(needed)

    def _statement(self, position: int, halved: bool) -> str:
        node, layout = self.graph.nodes[position], _layout(halved)
        if node.op == "accum":
            value = "accum[i]"
        elif node.op == "input":
            value = f"inputs.{self._input_names[position]}[i]"
        elif node.op == "scalar":
            value = f"p.{node.scalar_name}"
        elif node.op == "pick":
            value = f"pairs{node.args[0]}[2 * i + {node.detail}]"
        elif node.op == "index":
            value = {
                -1: f"{layout}::view(chunk).corner.column + {layout}::column(i)",
                -2: f"chunk.corner.row + {layout}::row(i)",
            }.get(node.detail, f"chunk.corner.batch[Config::batch_rank - {-2 - node.detail}]")
        else:
            types = [self.graph.nodes[arg].dtype for arg in node.args]
            value = cpp_expression(node, [f"v{arg}" for arg in node.args], types)
        return f"const Wide<{node.dtype}> v{position} = {value};"
