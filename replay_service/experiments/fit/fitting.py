"""Finds the engine whose simulated times are nearest to the measured ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter
from statistics import fmean, median
from typing import Any, NamedTuple

from msgspec.structs import replace

from replay_service.errors import UserError
from replay_service.experiments.fit.runs import Measured, MeasuredRun
from replay_service.experiments.fit.simulation import simulate
from replay_service.pacing.engine import Work
from replay_service.pacing.engine_file import LARGEST_LIMIT, LONGEST_MS, SHORTEST_STEP_MS, EngineSpec

_QUANTILES = [(number + 0.5) / 40 for number in range(40)]
_SHORTEST_SECONDS = 1e-6
_UNKNOWN_POOL_TOKENS = 1_000_000
_POOL_FACTORS = [1.15**power for power in range(-2, 22)]
_SLOPE_WIDTHS = (0.08, 0.03, 0.06, 0.01)
_SEARCH = {"loss": "soft_l1", "f_scale": 0.03, "xtol": 0.002, "ftol": 0.01, "max_nfev": 15}
_CLEAR_GAIN = 0.04  # in the mean error of a run


class Spreads(NamedTuple):
    """Sorted, in seconds. A request's token gap is its mean."""

    first_tokens: list[float]
    gaps: list[float]

    @classmethod
    def of(cls, requests: Sequence[Measured]) -> "Spreads":
        gaps = [(r.duration - r.first_token) / (r.work.output - 1) for r in requests if r.work.output > 1]
        return cls(sorted(r.first_token for r in requests), sorted(max(gap, _SHORTEST_SECONDS) for gap in gaps))


def misfits(spec: EngineSpec, runs: Sequence[MeasuredRun]) -> list[float]:
    """The logarithm of predicted over measured, at each quantile of each run's first tokens and token gaps."""
    return [
        math.log(predicted[int(share * len(measured))] / measured[int(share * len(measured))])
        for run in runs
        for predicted, measured in zip(Spreads.of(simulate(spec, run.requests)), Spreads.of(run.requests), strict=True)
        for share in _QUANTILES
    ]


def error_of(spec: EngineSpec, runs: Sequence[MeasuredRun]) -> float:
    return fmean(map(abs, misfits(spec, runs)))


def is_saturated(spec: EngineSpec, run: MeasuredRun) -> bool:
    """Whether it takes the engine's limits to explain the run."""
    unlimited = replace(spec, pool_tokens=LARGEST_LIMIT, max_sequences=LARGEST_LIMIT)
    return error_of(unlimited, [run]) - error_of(spec, [run]) > _CLEAR_GAIN


def fit_engine(
    runs: Sequence[MeasuredRun], known: Mapping[str, Any], progress: Callable[[str, float], None]
) -> EngineSpec:
    """`known` are keys of the file that are not fitted. `progress` is told each stage's errors as it tries engines.

    A server that queues is short of either its pool or its sequences, so each is tried, and so is neither.
    """
    requests = [request for run in runs for request in run.requests]
    sizes, longest = _typical_times(requests), max(request.work.prompt for request in requests)
    most_running = max(_peak(run, lambda work: 1) for run in runs)
    most_held = max(_peak(run, lambda work: work.prompt + work.output // 2) for run in runs)
    limits = {"pool_tokens": max(_UNKNOWN_POOL_TOKENS, 4 * most_held), "max_sequences": max(256, 2 * most_running)}
    roomy = EngineSpec(
        **{**limits, **{key: size / 4 for key, size in sizes.items()}, "step_ms": sizes["step_ms"], **known}
    )

    def stage(name: str, start: EngineSpec, **more: float) -> EngineSpec:
        found = _optimised(start, sizes | more, runs, partial(progress, name))
        # A pool that is smaller than a prompt would refuse it, and the real server did not.
        return found if "pool_tokens" in known else replace(found, pool_tokens=max(found.pool_tokens, longest))

    error = partial(error_of, runs=runs)
    limited = []
    if "pool_tokens" not in known:
        # The pool may be smaller than what the requests seem to hold, or larger, and show only in lost prefixes.
        small = [replace(roomy, pool_tokens=math.ceil(most_held * share)) for share in (0.7, 1)]
        timed = min((stage(f"with a pool of {spec.pool_tokens} tokens", spec) for spec in small), key=error)
        timed = min((replace(timed, pool_tokens=math.ceil(timed.pool_tokens * x)) for x in _POOL_FACTORS), key=error)
        limited.append(stage("the pool's size", timed, pool_tokens=timed.pool_tokens))
    if "max_sequences" not in known:
        limited.append(stage(f"with {most_running} sequences", replace(roomy, max_sequences=most_running)))
    saturated = [spec for spec in limited if any(is_saturated(spec, run) for run in runs)]
    return min([stage("with no other limit", roomy), *saturated], key=error)


def _typical_times(requests: Sequence[Measured]) -> dict[str, float]:
    """For each time, about the value at which it alone would explain the quicker requests."""
    spreads = Spreads.of(requests)
    first, gap = (1000 * values[len(values) // 10] for values in spreads)
    prompt = median(request.work.prompt for request in requests)
    token = min(first / prompt, gap)
    return {
        "step_ms": gap,
        "token_ms": token,
        "context_ms": gap / prompt / 10,
        "attention_ms": token / prompt,
        "admission_ms": token / 4,
        "arrival_ms": first / 4,
    }


def _peak(run: MeasuredRun, size: Callable[[Work], int]) -> int:
    """The largest sum over the requests that were between their first token and their end."""
    starts = [(each.start + each.first_token, size(each.work)) for each in run.requests]
    ends = [(each.start + each.duration, -size(each.work)) for each in run.requests]
    return max(1, *accumulate(change for _, change in sorted(starts + ends)))


def _optimised(
    start: EngineSpec, sizes: Mapping[str, float], runs: Sequence[MeasuredRun], tried: Callable[[float], None]
) -> EngineSpec:
    """Fits the keys in `sizes`, each in units of its size. Gives the best engine that was tried."""
    try:
        from scipy.optimize import least_squares
    except ImportError:
        raise UserError("fitting needs scipy, from replay-service[fit]: in a clone, pip install '.[fit]'") from None
    errors: dict[EngineSpec, float] = {}

    def residuals(point: Sequence[float]) -> list[float]:
        values = {key: (float(x) - 1) * size for (key, size), x in zip(sizes.items(), point, strict=True)}
        spec = replace(start, **{key: _as_in_file(key, value) for key, value in values.items()})
        found = misfits(spec, runs)
        errors[spec] = fmean(map(abs, found))
        tried(errors[spec])
        return found

    # A simulation's times jump about. So slopes are taken over wide steps, which the 1 keeps wide at a value of 0,
    # and the search starts again for as long as that helps.
    best, error = start, math.inf
    for width in _SLOPE_WIDTHS:
        point = [1 + getattr(best, key) / size for key, size in sizes.items()]
        least_squares(residuals, point, "3-point", (1, math.inf), diff_step=width, **_SEARCH)
        before, (best, error) = error, min(errors.items(), key=itemgetter(1))
        if error > 0.9 * before:
            break
    return best


def _as_in_file(key: str, value: float) -> float:
    if key == "pool_tokens":
        return max(1, round(value))
    return min(max(float(f"{value:.4g}"), SHORTEST_STEP_MS if key == "step_ms" else 0), LONGEST_MS)
