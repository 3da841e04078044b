"""Predicts a config's time."""

from typing import NamedTuple

from falchion.codegen.blueprint import Blueprint
from falchion.codegen.schedule import Schedule
from falchion.core.tensor import ceil_div


class Estimate(NamedTuple):
    seconds: float


def estimate(blueprint: Blueprint) -> Estimate:
    problem = blueprint.problem
    if not problem.outputs[0].elements or not problem.m * problem.n or 0 in problem.batch:
        return Estimate(0)
    s = Schedule(blueprint)
    m, n, k = blueprint.tile
    size = blueprint.a.dtype.size
    math = m * n * k * size / 8192 * {"sm90": 1, "sm80": 1.6, "simt": 16}[blueprint.family]
    load = (m / blueprint.cluster[1] + n / blueprint.cluster[0]) * k * size / 32
    step = (math**3 + load**3) ** (1 / 3) * blueprint.resident_blocks
    direct = any(port.kind == "DirectOutput" for port in blueprint.ports)
    epilogue = m * n / 16 * (4 if direct else 1)
    cycles = ceil_div(s.whole_tiles, s.wave) * (s.steps * step + epilogue)
    cycles += ceil_div(s.shares, s.wave) * (s.span * step + 5000 + m * n / 4)
    return Estimate(cycles / blueprint.target.clock_hz)
