"""The statistics that reports and `bench` share."""

import math
from collections.abc import Iterable


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so always a value that was seen. There must be at least one."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]
