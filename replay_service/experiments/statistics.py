"""The statistics that reports and `bench` share."""

import math
from collections.abc import Iterable

_Z = 1.959964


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


def is_beyond_chance(worse: int, better: int) -> bool:
    """Whether so many more pairs got worse than better that a fair coin does it less than once in 20 times."""
    pairs = worse + better
    return bool(20 * sum(math.comb(pairs, count) for count in range(better + 1)) < 2**pairs)
