"""What a host can hold: each level's throughput, phases and resources, and where throughput stops growing."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from replay_service.agents.common.harness import Phase
from replay_service.experiments.statistics import merged, percentile
from replay_service.experiments.sweep_folder import HostSample

Resource = Literal["cpu", "memory", "disk", "service"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_LEAST_SCALING = 0.55  # throughput still grows if it does so by at least this power of the concurrency
_FULL = 0.85
_MEMORY_PRESSURE, _DISK_PRESSURE = 0.1, 0.3
_MORE_CPU_PRESSURE = 0.3  # if waits grow by this much at a knee, the trials lack CPU, whoever else uses it
_LATE_SECONDS = 0.5


class Durations(Struct):
    p50_seconds: float | None
    p95_seconds: float | None
    mean_seconds: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Durations":
        if not values:
            return cls(None, None, None)
        return cls(round(percentile(values, 50), 6), round(percentile(values, 95), 6), round(fmean(values), 6))


class Host(Struct, kw_only=True):
    """As in `HostSample`. Memory and space are at their highest, and the rest are means. None: it was not sampled."""

    cpu: float | None = None
    cpu_p50: float | None = None
    memory: float | None = None
    disk: float | None = None
    disk_space: float | None = None
    own_cpu: float | None = None
    own_memory_bytes: int | None = None
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    disk_pressure: float | None = None
    samples: list[tuple[float, float, float, float]] = []  # seconds into the level, CPU, memory, disk


class Throughput(Struct, kw_only=True):
    finding: Literal["knee", "growing", "unknown"]
    concurrency: int | None = None  # the last level up to which throughput grew
    next_concurrency: int | None = None
    phase: Phase | None = None  # the one that took longer, or failed
    resource: Resource | None = None  # the one that ran out
    why_unknown: str | None = None
    host_was_busy: bool = False  # its CPU was full while throughput still grew, so other programs use it


class Load(NamedTuple):
    """A finished level."""

    concurrency: int
    trials: int
    peak: int  # the most that ran at once
    sound: int  # those that did not error, nor fail where they pass at the lowest level
    seconds: float
    mean_seconds: float  # of a trial
    phases: dict[Phase, Durations]
    host: Host
    killed: int
    failed_phases: Counter[Phase]
    lag: float


class LevelClock:
    """It runs only while a trial does, so that the pause before a resume is in no figure."""

    def __init__(self, lifetimes: Sequence[tuple[float, float]]) -> None:
        self._spans = merged(lifetimes)
        self.seconds = self.at(math.inf)

    def at(self, moment: float) -> float:
        return sum(min(moment, end) - start for start, end in self._spans if start < moment)


def host_of(samples: Sequence[HostSample], clock: LevelClock) -> Host:
    weighted = [(s, seconds) for s in samples if (seconds := clock.at(s.end) - clock.at(s.start)) > 0]
    if not weighted:
        return Host()
    samples, weights = zip(*weighted, strict=True)

    def mean(name: str) -> float | None:
        values = [getattr(sample, name) for sample in samples]
        return None if None in values else round(fmean(values, weights), 4)

    return Host(
        cpu=mean("cpu"),
        cpu_p50=percentile((sample.cpu for sample in samples), 50),
        memory=max(sample.memory for sample in samples),
        disk=mean("disk"),
        disk_space=max(sample.disk_space for sample in samples),
        own_cpu=mean("own_cpu"),
        own_memory_bytes=max(sample.own_memory_bytes for sample in samples),
        cpu_pressure=mean("cpu_pressure"),
        memory_pressure=mean("memory_pressure"),
        disk_pressure=mean("disk_pressure"),
        samples=[(round(clock.at(s.end), 2), s.cpu, s.memory, s.disk) for s in samples],
    )


def capacity_of(levels: Sequence[Load]) -> Throughput:
    """A knee needs trials that got slower or broke. Else throughput lags only because the level's end was idle."""
    levels = [
        level
        for level, before in zip(levels, [None, *levels], strict=False)
        if not before or before.concurrency < before.trials
    ]
    if len(levels) < 2 or not levels[0].sound:
        return Throughput(
            finding="unknown", why_unknown="it takes two levels with enough trials, and a verdict at the lowest"
        )
    for low, high in pairwise(levels):
        if _is_bound(low, high) and _is_bound(low, levels[-1]):
            was_busy = any(_is_cpu_full(level.host) for level in levels if 2 * level.concurrency <= low.concurrency)
            was_busy &= (high.host.cpu_pressure or 0) - (low.host.cpu_pressure or 0) < _MORE_CPU_PRESSURE
            return Throughput(
                finding="knee",
                concurrency=low.concurrency,
                next_concurrency=high.concurrency,
                phase=_slowed_phase(low, high),
                resource=_spent_resource(low, high, was_busy) or _spent_resource(low, levels[-1], was_busy),
                host_was_busy=was_busy,
            )
    low, high = levels[-2:]
    if _scales(low, high):
        return Throughput(finding="growing", concurrency=high.concurrency)
    why = f"trials took little longer at concurrency {high.concurrency}, but "
    if high.peak <= low.peak:
        return Throughput(finding="unknown", why_unknown=f"{why}only {high.peak} ran at once")
    return Throughput(finding="unknown", why_unknown=f"{why}were too few to keep it busy (raise --attempts)")


def _gains(low: Load, high: Load) -> tuple[float, float]:
    """In concurrency, and in throughput. A trial that load broke may end early, and is no gain."""
    offered = min(high.concurrency, high.trials) / low.concurrency
    return offered, high.sound / high.seconds * low.seconds / (low.sound or math.inf)


def _scales(low: Load, high: Load) -> bool:
    offered, gained = _gains(low, high)
    return bool(gained >= offered**_LEAST_SCALING)


def _is_bound(low: Load, high: Load) -> bool:
    offered, gained = _gains(low, high)
    if _scales(low, high):
        return False
    if not gained:
        return True
    cost = (high.mean_seconds / high.sound) / (low.mean_seconds / low.sound)  # trials' time, for each sound one
    return bool(cost >= max(1.15, (offered / gained) ** 0.4))


def _slowed_phase(low: Load, high: Load) -> Phase | None:
    """The one in which most of the added time went, or else the one that newly failed most."""
    growth = {phase: (high.phases[phase].mean_seconds or 0) - (low.phases[phase].mean_seconds or 0) for phase in PHASES}
    phase, added = max(PHASES, key=growth.__getitem__), high.mean_seconds - low.mean_seconds
    if growth[phase] > max(added / 2, 0.1 * low.mean_seconds):
        return phase
    return next((phase for phase, _ in (high.failed_phases - low.failed_phases).most_common()), None)


def _is_cpu_full(host: Host) -> bool:
    return max(host.cpu or 0, host.cpu_p50 or 0) >= _FULL


def _spent_resource(low: Load, high: Load, was_busy: bool) -> Resource | None:
    """Memory first: a host that lacks it keeps its CPU and its disk busy too."""
    host = high.host
    is_filling = (host.memory or 0) >= _FULL and (
        (host.memory or 0) > (low.host.memory or 0) + 0.02 or (host.memory or 0) >= 0.95
    )
    if is_filling or (host.memory_pressure or 0) >= _MEMORY_PRESSURE or high.killed > low.killed:
        return "memory"
    if _is_cpu_full(host) and not was_busy:
        return "service" if (host.own_cpu or 0) > (host.cpu or 0) / 2 else "cpu"
    if (host.disk or 0) >= _FULL or (host.disk_pressure or 0) >= _DISK_PRESSURE or (host.disk_space or 0) >= 0.995:
        return "disk"
    return "service" if high.lag >= _LATE_SECONDS else None
