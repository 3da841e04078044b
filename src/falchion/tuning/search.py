"""Lists the configs worth considering, and picks the one that the cost model likes best."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from falchion.codegen.axes import simplified, swapped
from falchion.codegen.blueprint import Blueprint
from falchion.codegen.families import multiplied_types, why_unavailable
from falchion.codegen.schedule import Schedule
from falchion.core.config import FAMILIES, Config
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.tuning.cost import Estimate, estimate

# (m, n) of the tiles of each family and schedule. A short list means few compiles as sizes vary.
TILES = {
    ("sm90", "cooperative"): [
        (128, 256), (256, 128), (128, 192), (192, 192), (128, 128), (128, 64), (128, 32), (128, 16),
        (64, 128), (64, 64), (64, 32), (64, 16),
    ],
    ("sm90", "pingpong"): [(128, 192), (128, 128), (64, 256), (128, 64), (64, 128)],
    ("sm80", "cooperative"): [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64)],
    ("simt", "cooperative"): [(256, 128), (128, 128), (128, 64), (64, 64), (32, 64), (16, 64)],
}  # fmt: skip
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
# A step along K is one swizzled row. simt unrolls a step, so a shorter one spares the instruction cache.
STEP_BYTES = {"sm90": 128, "sm80": 128, "simt": 64}
# A band of tiles is about this many rows of the product, so that a wave is roughly square.
BAND_ROWS = 2048
# Cutting K finer than this many steps costs more than it gains.
FEWEST_STEPS = 4

T = TypeVar("T")


class Choice(NamedTuple):
    config: Config
    reason: str


def choose(problem: Problem, target: Target, wanted: Config | None = None) -> Choice:
    """The best config that agrees with `wanted`."""
    problem, wanted = simplified(problem), wanted or Config()
    # The families are in order of speed wherever they can run at all.
    refusals = []
    for family in _families(problem, target, wanted):
        try:
            ranked = _ranked(problem, target, replace(wanted, family=family))
        except ConfigError as refusal:
            refusals.append(refusal)
            continue
        config, prediction = ranked[0]
        passed = [] if wanted.family else FAMILIES[: FAMILIES.index(family)]
        lines = [
            f"Not {f}: {why_unavailable(f, problem, target) or 'it lacks the config asked for'}."
            for f in passed
        ]
        lines.append(f"The fastest of {len(ranked)} {family} configs by the cost model: {prediction}.")
        return Choice(config, " ".join(lines))
    raise refusals[0]


def candidates(problem: Problem, target: Target, wanted: Config | None = None) -> list[Config]:
    """The configs of every family that agree with `wanted`, best first."""
    problem, wanted = simplified(problem), wanted or Config()
    found, refusals = [], []
    for family in _families(problem, target, wanted):
        try:
            found += [config for config, _ in _ranked(problem, target, replace(wanted, family=family))]
        except ConfigError as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    return found


def _families(problem: Problem, target: Target, wanted: Config) -> list[str]:
    return _or(wanted.family, [family for family in FAMILIES if not why_unavailable(family, problem, target)])


def _or(given: T | None, choices: Sequence[T]) -> list[T]:
    return list(choices) if given is None else [given]


def _ranked(problem: Problem, target: Target, wanted: Config) -> list[tuple[Config, Estimate]]:
    """Raises the first refusal if nothing can run."""
    found, refusals = [], []
    for swap in _or(wanted.swap, [False, True]):
        try:
            oriented = swapped(problem) if swap else problem
        except ConfigError as refusal:
            refusals.append(refusal)
            continue
        for config in _shapes(oriented, replace(wanted, swap=swap)):
            try:
                for blueprint in _cuts(oriented, config, target, wanted):
                    found.append((replace(blueprint.config, stages=blueprint.stages), estimate(blueprint)))
            except ConfigError as refusal:
                refusals.append(refusal)
    if not found:
        raise refusals[0]
    return sorted(found, key=lambda entry: entry[1].seconds)


def _shapes(problem: Problem, wanted: Config) -> Iterator[Config]:
    assert wanted.family
    is_sm90 = wanted.family == "sm90"
    depth = STEP_BYTES[wanted.family] // multiplied_types(wanted.family, problem)[0].size
    schedules = _or(wanted.schedule, ["cooperative", "pingpong"][: 1 + is_sm90])
    for schedule, cluster in itertools.product(
        schedules, _or(wanted.cluster, CLUSTERS if is_sm90 else [(1, 1)])
    ):
        sides = TILES.get((wanted.family, schedule), TILES[wanted.family, "cooperative"])
        for tile in _or(wanted.tile, [(m, n, depth) for m, n in sides]):
            yield replace(
                wanted,
                tile=tile,
                cluster=cluster,
                schedule=schedule,
                split_k=wanted.split_k or 1,
                stream_k=bool(wanted.stream_k),
                band=wanted.band or max(1, BAND_ROWS // (tile[0] * cluster[0])),
            )


def _cuts(problem: Problem, config: Config, target: Target, wanted: Config) -> Iterator[Blueprint]:
    """The config as it is, and with K cut if that would put idle multiprocessors to work."""
    whole = Blueprint(problem, config, target)
    yield whole
    if whole.has_cut_tiles:
        return
    schedule = Schedule(whole)
    parts = min(schedule.wave // max(1, schedule.tiles), schedule.steps // FEWEST_STEPS)
    if wanted.split_k is None and parts > 1:
        yield Blueprint(problem, replace(config, split_k=parts), target)
    tail = schedule.tiles % schedule.wave
    if wanted.stream_k is None and tail * schedule.steps >= FEWEST_STEPS * schedule.wave:
        yield Blueprint(problem, replace(config, stream_k=True), target)
