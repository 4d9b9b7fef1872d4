"""The statistics that reports and `bench` share."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, pvariance

_Z = 1.959964
_JITTER_SECONDS = 0.5  # added to both times of a pair, so that a ratio of two tiny times says nothing
_LEAST_SPREAD = 0.25  # of the logarithms of such ratios. A few pairs that happen to agree prove no quieter machine
_LEAST_FACTOR, _LEAST_SECONDS = 1.1, 0.25
_FALSE_ALARMS = 0.001


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so always a value that was seen. There must be at least one."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]


def wilson_interval(count: int, total: int) -> tuple[float, float] | None:
    """The 95% confidence interval of the rate `count / total`."""
    if not total:
        return None
    middle, scale = count + _Z**2 / 2, total + _Z**2
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    return round(max(0.0, (middle - half) / scale), 4), round(min(1.0, (middle + half) / scale), 4)


def merged(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The times in which at least one of the spans lasts."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def time_change(pairs: Sequence[tuple[float, float]], tests: int = 1) -> int:
    """1 if the second times are longer than noise explains, -1 if shorter, else 0. The more `tests`, the stricter."""
    if not pairs or abs(fmean(b - a for a, b in pairs)) < max(_LEAST_SECONDS, 1 / len(pairs)):
        return 0
    ratios = [math.log((max(b, 0) + _JITTER_SECONDS) / (max(a, 0) + _JITTER_SECONDS)) for a, b in pairs]
    error = math.sqrt((pvariance(ratios) + _LEAST_SPREAD**2) / len(pairs))
    margin = NormalDist().inv_cdf(1 - _FALSE_ALARMS / tests) * error + math.log(_LEAST_FACTOR)
    return (fmean(ratios) > margin) - (fmean(ratios) < -margin)


def is_beyond_chance(worse: int, better: int) -> bool:
    """Whether so many more pairs got worse than better that a fair coin does it less than once in 20 times."""
    pairs = worse + better
    return bool(20 * sum(math.comb(pairs, count) for count in range(better + 1)) < 2**pairs)
