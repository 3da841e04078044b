"""Puts a call's launches in order: copies in, each product and its reductions, copies out."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from falchion.codegen.axes import simplified, swapped
from falchion.codegen.blueprint import Blueprint
from falchion.codegen.convolution import Rewriting
from falchion.codegen.copies import copy_launch, repack
from falchion.codegen.families import step_depth
from falchion.codegen.lists import SIDE_BY_SIDE, common_forms, merged, side_by_side
from falchion.codegen.operands import Operand
from falchion.codegen.prepass import prepass
from falchion.codegen.product import product_launches
from falchion.codegen.program import Launch, Program
from falchion.codegen.reductions import reduction
from falchion.core.config import Config
from falchion.core.convolution import OPERAND_NAMES
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem
from falchion.core.prologue import Prologue
from falchion.core.target import Target
from falchion.core.tensor import Tensor, Workspace

# From this many elements on, a pass with no sums has warps enough to give each a wide chunk.
LARGE_PASS = 2**21


def lower(problem: Problem, config: Config, target: Target) -> Program:
    if problem.members:
        return _lower_list(problem, config, target)
    if problem.convolution:
        return _lower_convolution(problem, config, target)
    return _lower_product(problem, config, target)


def _lower_product(problem: Problem, config: Config, target: Target) -> Program:
    blueprint = _blueprint(simplified(problem), config, target)
    workspace, passes = Workspace(problem.scratch_bytes), dict(zip("ab", problem.prologues, strict=True))
    absorbed = passes.pop("b" if config.swap else "a") if blueprint.runs_prologue else None
    if absorbed and absorbed.result.span == (0, workspace.used):  # Its result is never stored.
        workspace.used = 0
    queue = _Queue(problem, workspace, "ab")
    queue.begin(passes, config, target)
    return queue.end(queue.add(blueprint))


def _lower_convolution(problem: Problem, config: Config, target: Target) -> Program:
    assert problem.convolution
    rewriting = Rewriting(problem, target)
    main = _blueprint(rewriting.main, config, target)
    queue = _Queue(problem, rewriting.workspace, rewriting.names)
    queue.notes += rewriting.notes
    passes = dict(zip(OPERAND_NAMES[problem.convolution.kind], problem.prologues, strict=True))
    queue.begin(passes, config, target)
    queue.launches += rewriting.padding
    blueprints = [
        main if x is rewriting.main else _lesser_blueprint(x, config, target) for x in rewriting.products
    ]
    most = 1 if main.is_crowded else SIDE_BY_SIDE  # Parameters that a block must find take registers.
    launches, source = side_by_side([queue.program(x) for x in blueprints], most)
    queue.launches += launches + rewriting.folding
    for epilogue in rewriting.epilogues:
        queue.add(_lesser_blueprint(epilogue, config, target))
    return queue.end(source)


def _lower_list(problem: Problem, config: Config, target: Target) -> Program:
    # Blocks start in order, so the longest sums go first.
    members = sorted(problem.members, key=lambda member: -member.problem.k)
    products = [simplified(member.problem) for member in members]
    alike = defaultdict(list)
    for product in products:
        alike[product.epilogue].append(swapped(product) if config.swap else product)
    forms = {graph: common_forms(same) for graph, same in alike.items()}
    programs = [_lower_product(replace(x, forms=forms[x.epilogue]), config, target) for x in products]
    return merged(programs, [member.scalars for member in members])


def _blueprint(product: Problem, config: Config, target: Target) -> Blueprint:
    return Blueprint(swapped(product) if config.swap else product, config, target)


def _lesser_blueprint(product: Problem, config: Config, target: Target) -> Blueprint:
    """For all but the main product: a plain config if it sums nothing, or `config` cannot serve."""
    if product.k:
        try:
            return _blueprint(product, config, target)
        except ConfigError:
            pass
    is_large = product.n > 32 and math.prod(product.batch) * product.m * product.n >= LARGE_PASS
    sides = (64, 64) if product.k else (16, 64 if is_large else 16)
    tile = (*sides, step_depth("simt", product, 32))
    plain = Config(family="simt", tile=tile, cluster=(1, 1), split_k=1)
    return Blueprint(product, replace(plain, split_k=config.split_k) if product.k else plain, target)


class _Queue:
    """The launches of one problem so far. `names` are the user's for the A and B of its products."""

    def __init__(self, problem: Problem, workspace: Workspace, names: Sequence[str]) -> None:
        self.launches: list[Launch] = []
        self.notes: list[str] = []
        self._problem, self._workspace, self._names = problem, workspace, names
        self._twins: dict[Operand, Tensor] = {}

    def begin(self, passes: Mapping[str, Prologue | None], config: Config, target: Target) -> None:
        """Adds the copies in, and a pass for each prologue, which is given by its operand's name."""
        problem = self._problem
        self.launches += [copy_launch(*copy) for copy in problem.copies_before if copy.source.elements]
        self.notes += [
            f"an epilogue array of shape {copy.source.shape} is copied: its strides cannot follow a reshape"
            for copy in problem.copies_before + problem.copies_after
        ]
        for name, prologue in passes.items():
            if prologue:
                self.add(_lesser_blueprint(prepass(problem, prologue), config, target))
                self.notes.append(f"{name} is copied: its prologue runs as a pass of its own")

    def add(self, blueprint: Blueprint) -> str:
        """Returns the source of the product's kernel."""
        program = self.program(blueprint)
        self.launches += program.launches
        return program.source

    def end(self, source: str) -> Program:
        """With the copies out."""
        copies = [copy_launch(*copy) for copy in self._problem.copies_after if copy.source.elements]
        notes = tuple(dict.fromkeys(self.notes))
        return Program((*self.launches, *copies), self._workspace.used, source, notes)

    def program(self, blueprint: Blueprint) -> Program:
        """One product's launches. An operand that several products share is copied by the first."""
        problem, source = blueprint.problem, ""
        launches: list[Launch] = []
        outputs, reductions = list(problem.outputs), []
        for i, (out, result) in enumerate(zip(problem.outputs, problem.epilogue.results, strict=True)):
            if result.reduction and out.elements:
                outputs[i], launch = reduction(problem, result, out, blueprint.chunk_columns, self._workspace)
                reductions.append(launch)
        if math.prod(problem.batch) * problem.m * problem.n:
            names = reversed(self._names) if blueprint.config.swap else self._names
            operands = zip((blueprint.a, blueprint.b), names, strict=True)
            a, b = (self._readable(x, name, launches) if problem.k else x.stored for x, name in operands)
            launches += product_launches(blueprint, a, b, outputs, self._workspace)
            source = launches[-1].source
        return Program((*launches, *reductions), self._workspace.used, source, ())

    def _readable(self, operand: Operand, name: str, launches: list[Launch]) -> Tensor:
        if not operand.why_copied:
            return operand.stored
        if operand not in self._twins:
            self._twins[operand], launch = repack(operand, self._workspace)
            launches.append(launch)
            self.notes.append(f"{name} is copied: {operand.why_copied}")
        return self._twins[operand]
