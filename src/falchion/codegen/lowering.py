"""Puts a call's launches in order: copies in, the product, reductions, copies out."""

import math

from falchion.codegen.axes import simplified, swapped
from falchion.codegen.blueprint import Blueprint
from falchion.codegen.copies import copy_launch, repack
from falchion.codegen.product import product_launches
from falchion.codegen.program import Program
from falchion.codegen.reductions import reduction
from falchion.core.config import Config
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.core.tensor import Workspace


def lower(problem: Problem, config: Config, target: Target) -> Program:
    problem = swapped(simplified(problem)) if config.swap else simplified(problem)
    blueprint = Blueprint(problem, config, target)
    workspace = Workspace(problem.scratch_bytes)
    launches = [copy_launch(*copy) for copy in problem.copies_before if copy.source.elements]
    notes = [
        f"an epilogue array of shape {copy.source.shape} is copied: its strides cannot follow a reshape"
        for copy in problem.copies_before + problem.copies_after
    ]

    outputs, reductions = list(problem.outputs), []
    for i, (out, result) in enumerate(zip(problem.outputs, problem.epilogue.results, strict=True)):
        if result.reduction and out.elements:
            outputs[i], launch = reduction(problem, result, out, blueprint.chunk_columns, workspace)
            reductions.append(launch)

    source = ""
    if math.prod(problem.batch) * problem.m * problem.n:
        stored = [blueprint.a.stored, blueprint.b.stored]
        for i, (operand, name) in enumerate(
            zip((blueprint.a, blueprint.b), "ba" if config.swap else "ab", strict=True)
        ):
            if operand.why_copied and problem.k:
                stored[i], launch = repack(operand, workspace)
                launches.append(launch)
                notes.append(f"{name} is copied: {operand.why_copied}")
        launches += product_launches(blueprint, stored[0], stored[1], outputs, workspace)
        source = launches[-1].source

    launches += reductions
    launches += [copy_launch(*copy) for copy in problem.copies_after if copy.source.elements]
    return Program(tuple(launches), workspace.used, source, tuple(notes))
