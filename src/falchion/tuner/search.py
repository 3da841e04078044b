"""Picks a recorded config, or else the cost model's favourite."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from falchion.codegen.families import FAMILIES, families_for, kernel_for
from falchion.core.config import DIRECT, Config
from falchion.core.errors import ConfigError
from falchion.core.memo import Memo
from falchion.lowering import Lowered, LoweredList
from falchion.tuner import records
from falchion.tuner.direct import direct_configs
from falchion.tuner.invariance import is_invariant, rounding_of
from falchion.tuner.ranking import rankings, workloads

# A record for other sizes is passed over if it is predicted to take this many times the default's time.
NEAR_RECORD_LIMIT = 1.15
_ANY = Config()
_defaults: Memo[tuple[Config, float]] = Memo(4096)


class Choice(NamedTuple):
    config: Config
    seconds: float  # The cost model's estimate, for the main GEMM.
    explain: Callable[[], str]  # Most calls never ask why.
    record: records.Record | None = None

    @property
    def reason(self) -> str:
        return self.explain()


def choose(lowered: Lowered | LoweredList, wanted: Config | None = None) -> Choice:
    """The best config that agrees with `wanted`, from a record or else the first family that has any."""
    wanted = _binding(lowered, wanted)
    if direct := direct_configs(lowered, wanted):
        return _choose_direct(lowered, wanted, direct)
    config, seconds = _default(lowered, wanted)
    for record in records.near(lowered, wanted):
        if record.config.family == DIRECT:  # It is for a layer with narrower groups.
            continue
        is_exact = record.sizes == records.sizes_of(lowered)
        try:
            tuned, _ = next(rankings(lowered, replace(record.config, **wanted.given())))
        except ConfigError as refusal:
            if is_exact:
                records.report_skipped(record.path, refusal)
            continue
        if is_invariant(wanted):  # The first release tuned across roundings.
            default = kernel_for(lowered.main(config.swap).traits, config, lowered.target)
            if rounding_of(tuned.kernel) != rounding_of(default):
                continue
        if is_exact or tuned.seconds <= NEAR_RECORD_LIMIT * seconds:
            sizes = "these sizes" if is_exact else f"the near {records.title(record.key, record.sizes)}"
            return Choice(tuned.config, tuned.seconds, partial("Tuned for {}.".format, sizes), record)
    return Choice(config, seconds, partial(_reason, lowered, wanted))


def _binding(lowered: Lowered | LoweredList, wanted: Config | None) -> Config:
    """An empty batch has only its epilogue to run, which the direct family leaves to the others."""
    return _ANY if not wanted or (wanted.family == DIRECT and not lowered.main().k) else wanted


def _choose_direct(lowered: Lowered | LoweredList, wanted: Config, configs: dict[Config, float]) -> Choice:
    """Only an exact record counts: a near one may be for a GEMM, whose predictions do not compare."""
    (best, seconds), record = next(iter(configs.items())), next(records.near(lowered, wanted), None)
    if record and record.sizes == records.sizes_of(lowered):
        try:
            tuned = candidates(lowered, replace(record.config, **wanted.given()))[0]
        except ConfigError as refusal:
            records.report_skipped(record.path, refusal)
        else:
            return Choice(tuned, configs.get(tuned, seconds), lambda: "Tuned for these sizes.", record)
    reason = "Its groups are narrow. The cost model's best of {} in {}: about {:,.1f} µs."
    return Choice(best, seconds, partial(reason.format, len(configs), DIRECT, 1e6 * seconds))


def _default(lowered: Lowered | LoweredList, wanted: Config) -> tuple[Config, float]:
    # The families are told apart by the traits as they are before any swap.
    key = lowered.target, wanted, wanted.swap and lowered.main().traits, *workloads(lowered, wanted)
    if found := _defaults.get(key):
        return found
    best, _ = next(rankings(lowered, wanted))
    return _defaults.keep(key, (best.config, best.seconds))


def _reason(lowered: Lowered | LoweredList, wanted: Config) -> str:
    (best, ranking), reasons = next(rankings(lowered, wanted)), []
    for family in families_for(lowered.target.capability):
        if wanted.family or family == ranking.family:
            break
        why = FAMILIES[family].why_unavailable(lowered.main().traits, lowered.target)
        reasons.append(f"Not {family}: {why or 'it lacks the config asked for'}.")
    estimate = best.estimates.describe(best.position)
    return " ".join([*reasons, f"The cost model's best of {len(ranking)} in {ranking.family}: {estimate}."])


def title(lowered: Lowered | LoweredList) -> str:
    return records.title(records.key_of(lowered, _ANY), records.sizes_of(lowered))


def candidates(lowered: Lowered | LoweredList, wanted: Config | None = None) -> list[Config]:
    """The configs of every family that agree with `wanted`, best first."""
    wanted = _binding(lowered, wanted)
    configs = list(direct_configs(lowered, wanted))
    if not (configs and (wanted.family == DIRECT or is_invariant(wanted))):
        configs += [candidate.config for _, ranking in rankings(lowered, wanted) for candidate in ranking]
    return configs
