"""Lists the configs worth considering, and picks a recorded one or else the cost model's favourite."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from falchion.codegen.axes import swapped, why_not_swapped
from falchion.codegen.blueprint import Blueprint
from falchion.codegen.convolution import main_product
from falchion.codegen.families import multiplied_types, step_depth, why_unavailable
from falchion.codegen.schedule import make_schedule
from falchion.codegen.transform import DEPTH, transform_of
from falchion.core.config import FAMILIES, Config
from falchion.core.dtypes import I16
from falchion.core.errors import ConfigError
from falchion.core.problem import Problem
from falchion.core.target import Target
from falchion.core.tensor import ceil_div, round_up
from falchion.tuner import records
from falchion.tuner.cost import Estimate, estimate

# (m, n) of the tiles of each family and schedule. A short list means few compiles as sizes vary.
TILES = {
    ("sm90", "cooperative"): [
        (128, 256), (256, 128), (128, 192), (192, 192), (128, 128), (128, 96), (128, 64), (128, 32),
        (128, 16), (64, 128), (64, 64), (64, 32), (64, 16),
    ],
    ("sm90", "pingpong"): [(128, 192), (128, 160), (128, 128), (64, 256), (128, 64), (64, 128)],
    ("sm80", "cooperative"): [(128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 64)],
    ("simt", "cooperative"): [(128, 128), (128, 64), (64, 64), (32, 64), (16, 64)],
}  # fmt: skip
# Layers have few channels and many pixels, so more shapes are needed to fill the waves.
CONVOLUTION_TILES = [(256, 64), (256, 16), (64, 192), (192, 128)]
# Where quantised weights are the tile's rows, and a few tokens its columns.
NARROW_TILES = {
    "sm90": [(m, n) for m in (256, 192) for n in (64, 32, 16, 8)] + [(128, 8)],
    "sm80": [(128, 32), (128, 16), (64, 32), (64, 16)],
}
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
# A step along K is one swizzled row. simt unrolls a step, so narrow types take half, to keep the code small.
STEP_BYTES = 128
# A band of tiles is about this many rows of the product, so that a wave is roughly square.
BAND_ROWS = 2048
# Cutting K finer than this many steps costs more than it gains.
FEWEST_STEPS = 4
# Nor does stream-K pay unless the last wave leaves more than this share of the GPU's time unused.
FEWEST_IDLE = 0.08
# Sizes that vary would otherwise compile many kernels that are nearly tied. So in a matmul, any other
# Hopper kernel must be predicted to beat these (tile, cluster, schedule, swap), which suit every M.
# They go with the cost model's constants: after a fit, a test counts the kernels that a changing M needs.
STAPLES = {
    ((64, 32), (1, 2), "cooperative", False),
    ((64, 128), (1, 1), "cooperative", False),
    ((64, 256), (1, 2), "pingpong", False),
    ((128, 16), (2, 1), "cooperative", True),
    ((128, 32), (1, 1), "cooperative", False),
    ((128, 128), (1, 1), "cooperative", False),
    ((128, 128), (2, 1), "cooperative", False),
    ((128, 128), (1, 2), "pingpong", False),
    ((128, 160), (1, 2), "pingpong", False),
    ((128, 192), (2, 1), "pingpong", False),
    ((128, 256), (2, 1), "cooperative", False),
    ((192, 192), (2, 1), "cooperative", False),
}
STAPLE_MARGIN = 1.04
# A record for other sizes is passed over if it is predicted to take this many times the default's time.
NEAR_RECORD_LIMIT = 1.15

T = TypeVar("T")


class Choice(NamedTuple):
    config: Config
    reason: str
    title: str  # Of the problem.
    record: records.Record | None = None


class _Candidate(NamedTuple):
    estimate: Estimate
    blueprint: Blueprint

    @property
    def config(self) -> Config:
        return replace(self.blueprint.config, stages=self.blueprint.stages)


def rank(predicted: Estimate, blueprint: Blueprint) -> float:
    """The lowest is chosen."""
    config = blueprint.config
    is_plain = blueprint.is_sm90 and not blueprint.problem.patches and not blueprint.transform
    is_staple = is_plain and (blueprint.tile[:2], config.cluster, config.schedule, config.swap) in STAPLES
    return predicted.seconds / (STAPLE_MARGIN if is_staple else 1)


def choose(problem: Problem, target: Target, wanted: Config | None = None) -> Choice:
    """The best config that agrees with `wanted`, from a record or else the first family that has any."""
    product, wanted = main_product(problem, target), wanted or Config()
    ranked = next(_ranked_by_family(product, target, wanted))
    key, sizes = records.key_of(problem, product, target, wanted), records.sizes_of(product)
    title = records.title(key, sizes)
    for record in records.near(key, sizes):
        try:
            tuned = next(_ranked_by_family(product, target, replace(record.config, **wanted.given())))[0]
        except ConfigError as refusal:
            if record.sizes == sizes:
                records.report_skipped(record.path, refusal)
            continue
        if record.sizes == sizes:
            return Choice(tuned.config, "Tuned for these sizes.", title, record)
        if tuned.estimate.seconds <= NEAR_RECORD_LIMIT * ranked[0].estimate.seconds:
            return Choice(
                tuned.config, f"Tuned for the near {records.title(key, record.sizes)}.", title, record
            )
    family = ranked[0].blueprint.family
    reasons = [
        f"Not {better}: {why_unavailable(better, product, target) or 'it lacks the config asked for'}."
        for better in ([] if wanted.family else FAMILIES[: FAMILIES.index(family)])
    ]
    reasons.append(f"The cost model's best of {len(ranked)} in {family}: {ranked[0].estimate}.")
    return Choice(ranked[0].config, " ".join(reasons), title)


def candidates(problem: Problem, target: Target, wanted: Config | None = None) -> list[Config]:
    """The configs of every family that agree with `wanted`, best first."""
    families = _ranked_by_family(main_product(problem, target), target, wanted or Config())
    return [candidate.config for ranked in families for candidate in ranked]


def _or(given: T | None, choices: Sequence[T]) -> list[T]:
    return list(choices) if given is None else [given]


def _ranked_by_family(problem: Problem, target: Target, wanted: Config) -> Iterator[list[_Candidate]]:
    """The families are in order of speed. Raises the first refusal if nothing at all can run."""
    refusals: list[ConfigError] = []
    any_found = False
    for family in _or(wanted.family, [f for f in FAMILIES if not why_unavailable(f, problem, target)]):
        found: list[_Candidate] = []
        for swap in _or(wanted.swap, [False, True][: 1 + _may_gain_from_swap(problem)]):
            oriented = swapped(problem) if swap else problem
            for config in _shapes(oriented, target, family, swap, wanted):
                try:
                    found += _cuts(Blueprint(oriented, config, target), wanted)
                except ConfigError as refusal:
                    refusals.append(refusal)
        if found:
            any_found = True
            yield sorted(found, key=lambda candidate: rank(*candidate))
    if not any_found:
        raise refusals[0]


def _may_gain_from_swap(problem: Problem) -> bool:
    """A tile can be narrow but not short, the epilogue is fastest along rows, and only A is transformed."""
    if why_not_swapped(problem) or problem.members:
        return False
    by_columns = any(
        x.strides[-2] == 1 and not x.has_contiguous_rows for x in problem.inputs + problem.outputs
    )
    return by_columns or problem.m < min(128, problem.n) or _can_transform(swapped(problem))


def _can_transform(problem: Problem) -> bool:
    return bool(transform_of(problem, "sm80", (*NARROW_TILES["sm80"][0], DEPTH)))


def _sides(problem: Problem, family: str, schedule: str) -> list[tuple[int, int]]:
    sides = TILES.get((family, schedule), TILES[family, "cooperative"])
    if problem.is_depthwise:
        return [(16 if problem.patches[0].pitch else 64, 64)]
    if multiplied_types(family, problem)[0] is I16:  # Unpacking them takes registers from the sums.
        return [(m, n) for m, n in sides if m <= 64]
    if schedule == "cooperative" and _can_transform(problem):
        return sides + NARROW_TILES.get(family, [])
    if family != "sm90" or not (problem.patches or problem.groups):
        return sides
    # A layer's channels do not vary, nor does an expert's N. So tiles are trimmed at no cost in compiles.
    sides = sides + CONVOLUTION_TILES * bool(problem.patches)
    trimmed = [(m, round_up(ceil_div(problem.n, ceil_div(problem.n, n)), 16)) for m, n in sides if problem.n]
    return list(dict.fromkeys(sides + trimmed))


def _shapes(problem: Problem, target: Target, family: str, swap: bool, wanted: Config) -> Iterator[Config]:
    is_sm90 = family == "sm90"
    depth = step_depth(
        family, problem, STEP_BYTES // (2 if family == "simt" and problem.a.dtype.size < 4 else 1)
    )
    if family == "sm80" and target.capability == 90 and any(patches.pitch for patches in problem.patches):
        depth //= 2  # Compiled for Hopper, a full step's gathers spill registers from the large tiles.
    # A list's blocks mostly have one tile each, which would leave a ping-pong consumer idle.
    for schedule in _or(
        wanted.schedule, ["cooperative", "pingpong"][: 1 + (is_sm90 and not problem.members)]
    ):
        for tile in _or(wanted.tile, [(m, n, depth) for m, n in _sides(problem, family, schedule)]):
            if schedule == "cooperative" and not wanted.tile:
                tile = _deepened(problem, family, tile)
            # A cluster's second block needs a tile to work on.
            useful = [
                (m, n) for m, n in CLUSTERS if (m - 1) * tile[0] < problem.m and (n - 1) * tile[1] < problem.n
            ]
            for cluster in _or(
                wanted.cluster, useful if is_sm90 and useful and not problem.members else [(1, 1)]
            ):
                yield Config(
                    family=family,
                    tile=tile,
                    stages=wanted.stages,
                    cluster=cluster,
                    schedule=schedule,
                    split_k=wanted.split_k or 1,
                    stream_k=bool(wanted.stream_k),
                    swap=swap,
                    band=wanted.band or max(1, BAND_ROWS // (tile[0] * cluster[0])),
                )


def _deepened(problem: Problem, family: str, tile: tuple[int, int, int]) -> tuple[int, int, int]:
    """A transform has a step of its own. A narrow tile's is doubled, or its overhead would bind."""
    m, n, k = tile
    if transform_of(problem, family, (m, n, DEPTH)):
        return m, n, DEPTH
    is_plain = family == "sm90" and not problem.patches and not problem.groups and not problem.members
    return (m, n, 2 * k) if is_plain and n <= 32 and 2 * k <= min(128, problem.k) else tile


def _cuts(whole: Blueprint, wanted: Config) -> Iterator[_Candidate]:
    """The blueprint as it is, and with K cut if that would put idle multiprocessors to work."""
    schedule = make_schedule(whole)
    yield _Candidate(estimate(whole, schedule), whole)
    if whole.has_cut_tiles or not schedule.tiles or whole.problem.groups or whole.problem.members:
        return
    configs = []
    fewest = FEWEST_STEPS // (2 if whole.step_bytes[1] > STEP_BYTES else 1)
    parts = min(schedule.wave // schedule.tiles, schedule.steps // fewest)
    if wanted.split_k is None and parts > 1:
        configs.append(replace(whole.config, split_k=parts))
    idle = -schedule.tiles % schedule.wave / round_up(schedule.tiles, schedule.wave)
    shared_steps = schedule.tiles % schedule.wave * schedule.steps
    if (
        wanted.stream_k is None
        and not whole.is_crowded  # Stream-K's scheduler would spill.
        and idle > FEWEST_IDLE
        and shared_steps >= fewest * schedule.wave
    ):
        configs.append(replace(whole.config, stream_k=True))
    for config in configs:
        cut = Blueprint(whole.problem, config, whole.target)
        yield _Candidate(estimate(cut, make_schedule(cut)), cut)
