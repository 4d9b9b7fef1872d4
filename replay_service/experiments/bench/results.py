"""What a bench run found."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from replay_service.experiments.bench.call import Sample
from replay_service.experiments.statistics import percentile

FORMAT = "replay-service-bench"
VERSION = 1
PhaseKind = Literal["warm-up", "run", "step", "check"]  # a check looks for the cause of a step's errors

_BUSY_SHARE = 0.85
_LATE_LOOP_MS = 25.0


class Spread(Struct):
    p50: float
    p99: float


class Times(Struct):
    """In milliseconds; None where no sample has that time."""

    calls: int
    first_token: Spread | None
    inter_token: Spread | None
    end_to_end: Spread | None
    server: Spread | None


class Phase(Struct, kw_only=True):
    kind: PhaseKind
    sessions: int
    started: float  # Unix time
    ended: float
    generator_cpu: float  # the share of one core that the load generator took
    generator_lag_ms: float  # how late its own timers ran, at the 99th percentile
    saturated: bool
    times: Times
    errors: dict[str, int]
    over_limit: str | None = None  # why a capacity step is not good
    unexplained: str | None = None  # why its errors cannot be put down to the load
    samples: list[Sample]


class PrefixCache(Struct):
    calls: int
    expected_tokens: int
    reported_tokens: int
    estimate: bool  # we lack the chat template, or the server counts prompts differently


class Results(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    pooled: dict[str, Times]  # "all", "short" and "long" histories, over the runs or the last good step
    as_recorded: int
    prefix_cache: PrefixCache | None
    capacity: int | None  # the sessions of the last good step, unless errors from another cause ended the search
    phases: list[Phase]

    @property
    def failed(self) -> bool:
        errors = any(phase.errors for phase in self.phases if phase.kind == "run")
        return errors or self.capacity == 0 or any(phase.unexplained for phase in self.phases)


def is_saturated(cpu: float, lag_ms: float) -> bool:
    return cpu > _BUSY_SHARE or lag_ms > _LATE_LOOP_MS


def errors_in(samples: Iterable[Sample]) -> dict[str, int]:
    return dict(Counter(sample.error for sample in samples if sample.error))


def times_of(samples: Iterable[Sample]) -> Times:
    good = [sample for sample in samples if not sample.error]
    return Times(
        len(good),
        _spread(sample.first_token_ms for sample in good),
        _spread(gap for sample in good for gap in sample.inter_token_ms),
        _spread(sample.end_to_end_ms for sample in good),
        _spread(sample.server_ms for sample in good),
    )


def results_of(phases: list[Phase], long_history_bytes: int) -> Results:
    steps = [phase for phase in phases if phase.kind == "step"]
    good_step = [phase for phase in steps if not phase.over_limit][-1:]
    samples = [sample for phase in good_step or phases if phase.kind == "run" or good_step for sample in phase.samples]
    pooled = {
        "all": times_of(samples),
        "short": times_of(sample for sample in samples if sample.request_bytes < long_history_bytes),
        "long": times_of(sample for sample in samples if sample.request_bytes >= long_history_bytes),
    }
    found_capacity = bool(steps) and not steps[-1].unexplained
    return Results(
        pooled=pooled,
        as_recorded=sum(sample.as_recorded for sample in samples),
        prefix_cache=_prefix_cache(samples),
        capacity=(good_step[0].sessions if good_step else 0) if found_capacity else None,
        phases=phases,
    )


def _prefix_cache(samples: Iterable[Sample]) -> PrefixCache | None:
    counted = [sample for sample in samples if sample.expected_prefix_tokens and sample.cached_tokens is not None]
    if not counted:
        return None
    return PrefixCache(
        calls=len(counted),
        expected_tokens=sum(sample.expected_prefix_tokens or 0 for sample in counted),
        reported_tokens=sum(sample.cached_tokens or 0 for sample in counted),
        estimate=any(sample.prefix_is_estimate for sample in counted),
    )


def _spread(values: Iterable[float | None]) -> Spread | None:
    ordered = sorted(value for value in values if value is not None)
    return Spread(percentile(ordered, 50), percentile(ordered, 99)) if ordered else None
