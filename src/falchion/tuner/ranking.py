"""The configs worth considering for a GEMM, in the order of the cost model's predictions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from falchion.codegen.families import FAMILIES, families_for, kernel_for
from falchion.codegen.headers import user_folders
from falchion.codegen.kernel import STEP_BYTES, Kernel, can_transform
from falchion.codegen.schedule import Schedule, schedule_for
from falchion.core.config import Config
from falchion.core.errors import ConfigError
from falchion.core.target import Target
from falchion.lowering import Lowered, LoweredList
from falchion.lowering.gemm import Extents, Gemm
from falchion.lowering.traits import Traits
from falchion.tuner.cost import (
    ARRAYS,
    BAND_ROWS,
    Array,
    CostModel,
    Estimates,
    TileCosts,
    columns,
    sweeps_rows,
)
from falchion.tuner.invariance import depends_on_swap, is_invariant, rounding_alike
from falchion.tuner.workload import Workload, workload_of

# Splitting K finer than this many steps costs more than it gains.
FEWEST_STEPS = 4
# Nor does stream-K pay unless the last wave leaves more than this share of the GPU's time unused.
FEWEST_IDLE = 0.08
# Any other kernel must be predicted to beat a family's preferred ones by this much.
PREFERENCE = 1.04
# Outside `split_clusters`, a persistent kernel's tile of fewer elements does not pay for a reduction kernel.
# In a convolution or a grouped GEMM it does not pay for a cluster of four either; in a matmul, one of half as
# many does.
SMALL_TILE = 128 * 64
# With more rows than this, a matmul has enough tiles of either orientation.
MOST_SWAPPED_ROWS = 512
# And likewise a group with more rows than this, on average.
MOST_SWAPPED_TOKENS = 48
# Half of an SM's registers. A result with more elements than this for each SM has too many tiles for split-K.
MOST_SPLIT_ACCUMULATORS = 32768
# In a table, these values of split_k stand for as many slices as fill the GPU, or as fit a cluster.
FILLING, IN_CLUSTER = 2, 3

T = TypeVar("T")


class Candidate(NamedTuple):
    kernel: Kernel
    rank: float  # The lowest is chosen.
    estimates: Estimates
    position: int

    @property
    def config(self) -> Config:
        return self.kernel.config

    @property
    def seconds(self) -> float:
        return float(self.estimates.seconds[self.position])


def _or(given: T | None, choices: Sequence[T]) -> Sequence[T]:
    return choices if given is None else [given]


class _Table:
    """A family's kernels for some traits. Each is there with whole tiles, and with each way to split K."""

    def __init__(
        self, traits: Traits, target: Target, family: str, swap: bool, wanted: Config, is_large: bool
    ) -> None:
        self.refusal: ConfigError | None = None
        kind = FAMILIES[family]
        found: dict[Config, tuple[Kernel, Kernel]] = {}  # Each kernel, and the one that it was split from.
        for config in _configs(kind, traits, target, swap, wanted, is_large):
            try:
                whole = kind(traits, config, target)
                variants = [whole, *(kind(traits, x, target) for x in _splits(whole, wanted, is_large))]
            except ConfigError as refusal:
                self.refusal = self.refusal or refusal
            else:
                found |= {kernel.config: (kernel, whole) for kernel in variants}
        self.kernels = [kernel for kernel, _ in found.values()]
        if is_invariant(wanted):
            self.kernels = list(rounding_alike(self.kernels))
        if self.kernels:
            self._model = CostModel(self.kernels)
            self._conditions = columns([_conditions(*found[x.config], wanted) for x in self.kernels])

    def ranks(self, gemm: Workload) -> tuple[Array, Array, Estimates]:
        """Also each one's split-K. A split that would put no idle SM to work has an infinite rank."""
        penalties, split_k, costs = self.weigh(gemm.extents)
        estimates = self._model.estimate(gemm, costs)
        return estimates.seconds * self._conditions.bias + penalties, split_k, estimates

    def weigh(self, gemm: Extents) -> tuple[Array, Array, TileCosts]:
        schedule, own = Schedule(gemm, self._model.tiling, ARRAYS), self._conditions
        wave, tiles = own.wave, np.maximum(schedule.tiles, 1) if all(gemm[:3]) else own.wave
        parts = np.floor(np.minimum(wave / tiles, schedule.steps / own.fewest_steps))
        in_cluster = (parts > schedule.most_cluster_slices) * schedule.most_cluster_slices
        parts = np.where(own.split_k_variant == IN_CLUSTER, in_cluster, parts)
        split_k = np.where(own.split_k_variant, np.maximum(parts, 1), own.split_k)
        schedule.split(split_k)
        launched = np.ceil(tiles / wave) * wave
        idle = launched - tiles
        has_steps = (wave - idle) * schedule.steps >= own.fewest_steps * wave
        suits_stream_k = (idle / launched > FEWEST_IDLE) & has_steps
        is_useful = np.where(own.split_k_variant, parts > 1, suits_stream_k | (own.adds_stream_k == 0))
        is_useful &= (own.needs_m < gemm.m) & (own.needs_n < gemm.n)
        return np.where(is_useful, 0, np.inf), split_k, self._model.tile_costs(gemm, schedule)


table_for = lru_cache(maxsize=512)(_Table)


def _conditions(kernel: Kernel, whole: Kernel, wanted: Config) -> dict[str, float]:
    """What decides whether a kernel is worth ranking. `whole` is the kernel that `_splits` was given."""
    is_chosen = kernel.cluster_size > 1 and not wanted.cluster  # A cluster's second CTA needs a tile.
    split_k = kernel.config.split_k or 1
    return {
        "needs_m": (kernel.cluster[0] - 1) * kernel.tile[0] if is_chosen else -1,
        "needs_n": (kernel.cluster[1] - 1) * kernel.tile[1] if is_chosen else -1,
        "wave": whole.wave,
        "fewest_steps": FEWEST_STEPS // (2 if kernel.step_bytes[1] > STEP_BYTES else 1),
        "split_k": wanted.split_k or 1,
        "bias": 1 / PREFERENCE if _is_preferred(kernel) else 1,
        "split_k_variant": 0 if wanted.split_k or split_k == 1 else split_k,
        "adds_stream_k": kernel.config.stream_k != whole.config.stream_k,
    }


def _is_preferred(kernel: Kernel) -> bool:
    """Hopper's list is for matmuls. A cluster along M pads every group more, and a gather has other costs."""
    axis = kernel.traits.grouped_axis
    if kernel.uses_tma and axis == "n":
        return True
    differs = kernel.uses_tma and (kernel.has_gather or (axis == "m" and kernel.cluster[0] > 1))
    return kernel.is_preferred and not differs


def _configs(
    kind: type[Kernel], traits: Traits, target: Target, swap: bool, wanted: Config, is_large: bool
) -> Iterator[Config]:
    # A list's CTAs mostly have one tile each, which would leave a ping-pong consumer or a cluster idle.
    count = 1 if traits.listed else None
    base = replace(wanted, family=kind.family, swap=swap)
    base = replace(base, split_k=wanted.split_k or 1, stream_k=bool(wanted.stream_k))
    small = SMALL_TILE if traits.patches or traits.grouped_axis else SMALL_TILE // 2
    may_split = wanted.split_k != 1 and not (wanted.stream_k or is_large)
    for schedule in _or(wanted.schedule, list(kind.TILES)[:count]):
        for tile in _or(wanted.tile, kind.tiles(traits, target, schedule)):
            is_minor = schedule == "pingpong" or math.prod(tile[:2]) < small
            usual = [x for x in kind.clusters(traits)[:count] if math.prod(x) <= 2 or not is_minor]
            choices = [(cluster, base.split_k) for cluster in _or(wanted.cluster, usual)]
            if may_split and schedule == "cooperative":
                large = [x for x in kind.split_clusters(traits, tile) if wanted.cluster in (None, x)]
                choices += [(cluster, wanted.split_k or FILLING) for cluster in large]
            for cluster, split_k in choices:
                is_wasted = any(
                    x.gathers_k is not None and cluster[1 - i] > 1 for i, x in enumerate(traits.operands)
                )
                if is_wasted and not wanted.cluster:
                    continue  # What is gathered cannot be multicast.
                band = wanted.band or max(1, BAND_ROWS // (tile[0] * cluster[0]))
                yield replace(base, tile=tile, cluster=cluster, schedule=schedule, split_k=split_k, band=band)


def _splits(whole: Kernel, wanted: Config, is_large: bool) -> Iterator[Config]:
    if whole.has_split_tiles or whole.traits.grouped_axis or whole.traits.listed:
        return
    if max(whole.cluster) > 2 and not wanted.cluster:  # These gain nothing from split-K.
        return
    area = math.prod(whole.tile[:2]) if whole.is_persistent and not wanted.tile else math.inf
    # Split-K leaves a CTA one tile, so a ping-pong consumer would idle.
    is_wasteful = (whole.pingpong and not wanted.schedule) or area < SMALL_TILE * (whole.cluster_size // 2)
    if wanted.split_k is None and not (is_wasteful or is_large):
        yield replace(whole.config, split_k=FILLING)
        if whole.may_reduce_in_cluster:
            yield replace(whole.config, split_k=IN_CLUSTER)
    # Stream-K's scheduler would spill from a crowded kernel.
    if wanted.stream_k is None and not whole.is_crowded and area >= 2 * SMALL_TILE:
        yield replace(whole.config, stream_k=True)


@lru_cache(maxsize=4096)
def _completed(kernel: Kernel, split_k: int, band: int | None) -> Kernel:
    config = replace(kernel.config, stages=kernel.stages, split_k=split_k, band=band or kernel.config.band)
    return kernel_for(kernel.traits, config, kernel.target)


class Ranking:
    """One family's candidates, best first."""

    def __init__(self, lowered: Lowered | LoweredList, family: str, wanted: Config) -> None:
        self.family, self.refusal, self._band = family, None, wanted.band
        self._found: list[tuple[Workload, _Table, Array, Array, Estimates]] = []
        for swap, gemm in workloads(lowered, wanted):
            is_large = math.prod(gemm.extents[:3]) > MOST_SPLIT_ACCUMULATORS * lowered.target.sm_count
            is_large &= not gemm.traits.grouped_axis  # Groups never split K, so one table serves them.
            table = table_for(gemm.traits, lowered.target, family, swap, wanted, is_large)
            self.refusal = self.refusal or table.refusal
            if table.kernels:
                self._found.append((gemm, table, *table.ranks(gemm)))

    def __len__(self) -> int:
        return sum(int(np.isfinite(ranks).sum()) for _, _, ranks, _, _ in self._found)

    def __iter__(self) -> Iterator[Candidate]:
        ranks = np.concatenate([found[2] for found in self._found] or [np.empty(0)])
        while ranks.size and (rank := ranks[i := int(ranks.argmin())]) < np.inf:
            ranks[i], first = np.inf, len(self._found[0][2])
            gemm, table, _, split_k, estimates = self._found[i >= first]
            i -= first * (i >= first)
            kernel = _completed(
                table.kernels[i], int(split_k[i]), self._band or sweeps_rows(gemm.extents) * 1
            )
            try:
                schedule_for(gemm.extents, kernel)  # It may have too many tiles.
            except ConfigError as refusal:
                self.refusal = self.refusal or refusal
            else:
                yield Candidate(kernel, rank, estimates, i)


def rankings(lowered: Lowered | LoweredList, wanted: Config) -> Iterator[tuple[Candidate, Ranking]]:
    """Each family that has any, with its best, from the fastest. Raises the first refusal if none has."""
    traits, refusal, any_found = lowered.main().traits, None, False
    for family in _or(wanted.family, families_for(lowered.target.capability)):
        if wanted.family or not FAMILIES[family].why_unavailable(traits, lowered.target):
            ranking = Ranking(lowered, family, wanted)
            if best := next(iter(ranking), None):
                any_found = True
                yield best, ranking
                if is_invariant(wanted):  # Tuning must not give one size to a family that rounds otherwise.
                    return
            refusal = refusal or ranking.refusal
    if not any_found:
        raise ConfigError(str(refusal))


def workloads(lowered: Lowered | LoweredList, wanted: Config) -> list[tuple[bool, Workload]]:
    """For each value of `swap` to consider. Besides the target, a ranking sees nothing else of a call."""
    gemm = lowered.main()
    may_swap = _may_gain_from_swap(gemm) and not (is_invariant(wanted) and depends_on_swap(gemm.traits))
    swaps = _or(wanted.swap, (False, True) if may_swap else (False,))
    return [(swap, workload_of(lowered.main(swap), swap)) for swap in swaps]


def _may_gain_from_swap(gemm: Gemm) -> bool:
    """A tile's width has finer steps than its height, epilogues suit rows, and only A is transformed."""
    may_gain = gemm.m < gemm.n and gemm.m <= (127 if gemm.a.patches or gemm.b.patches else MOST_SWAPPED_ROWS)
    if gemm.extents.grouped_axis == "m":
        if user_folders():  # They may hold copies of headers from before groups could be swapped.
            return False
        may_gain = gemm.m <= MOST_SWAPPED_TOKENS * gemm.extents.batch
    for x in gemm.epilogue.arrays:
        may_gain = may_gain or (x.strides[-2] == 1 and not x.has_contiguous_rows)
    may_transform_b = gemm.b.prologue or gemm.b.tensor.dtype.size < gemm.a.tensor.dtype.size
    if not (may_gain or may_transform_b) or gemm.listed or gemm.why_not_swapped:
        return False
    return may_gain or can_transform(gemm.oriented(True).traits)
