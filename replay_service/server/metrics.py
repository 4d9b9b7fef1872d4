"""The counters, in memory that all workers share: each adds to its own row, and a scrape sums the rows.

A row outlives its worker, so no count is lost when one is replaced, and nothing is written to disk.
"""

import mmap
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, product
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from replay_service.dialects import DIALECTS
from replay_service.matching.outcome import DivergenceKind, DriftKind, MissReason
from replay_service.trajectory import OTHER_API

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
OUTCOMES = ("hit", "shifted", "diverged", "miss", "provider_error", "refused", "ended", "forwarded", "fault", "invalid")
Limit = Literal["body", "bodies_in_flight", "headers", "open_files"]
_APIS = [*(dialect.name for dialect in DIALECTS), OTHER_API]

# name: (help, {label: values})
_COUNTERS: dict[str, tuple[str, dict[str, Sequence[str]]]] = {
    "requests": ("Model calls, by API and outcome.", {"api": _APIS, "outcome": OUTCOMES}),
    "misses": ("Calls that no recorded turn answers.", {"reason": get_args(MissReason)}),
    "divergences": ("Calls whose history differs from the recording.", {"kind": get_args(DivergenceKind)}),
    "drift": ("Calls that differ from the recording in what does not change the turn.", {"kind": get_args(DriftKind)}),
    "fresh_values": ("Values in replies that were replaced by this run's, as --fresh asks.", {}),
    "tokens": ("Tokens in the replayed replies that went out whole.", {}),
    "limits_reached": ("Requests that a limit refused, and times that open files ran out.", {"limit": get_args(Limit)}),
    "unread_files": ("Times that a file was skipped because it could not be read.", {}),
    "reload_failures": ("Reloads that failed, so that the service went on with the logs that it had.", {}),
    "deal_failures": ("Calls that got 503 because the server of --deals could not be used.", {}),
    "journal_dropped": ("Calls left out of the journal by a slow or full disk, or a killed worker.", {}),
    "record_failures": ("Calls that could not be added to the recording.", {}),
    "upstream_errors": ("Errors of the upstream while recording.", {}),
}
_HISTOGRAMS = {
    "request_duration_seconds": (
        "From the end of a request to the end of its reply.",
        (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
    ),
    "pacing_lag_seconds": (
        "The worst lateness of a token, for each replayed reply.",
        (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10),
    ),
}
# Calls enter the journal's queue in one thread and leave it in another, so each has its own cell.
_UNFINISHED = ("active_streams", ("journal_in",), ("journal_out",))


def _layout() -> dict[Hashable, int]:
    cells: list[Hashable] = ["trajectories", "skipped_files", *_UNFINISHED]
    for name, (_, labels) in _COUNTERS.items():
        cells += [(name, *values) for values in product(*labels.values())]
    for name, (_, bounds) in _HISTOGRAMS.items():
        cells += [name, *((name, bucket) for bucket in range(len(bounds) + 1))]  # the sum, then the buckets
    return {cell: index for index, cell in enumerate(cells)}


_CELLS = _layout()


class Metrics(Collector):
    def __init__(self, workers: int) -> None:
        table = memoryview(mmap.mmap(-1, 8 * len(_CELLS) * workers)).cast("d")
        self._rows = [table[row * len(_CELLS) : (row + 1) * len(_CELLS)] for row in range(workers)]
        self._row = self._rows[0]
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def become_worker(self, worker: int) -> None:
        self._row = self._rows[worker]

    def note_death_of(self, worker: int, had_journal: bool) -> int:
        """Gives the number of calls that its journal lacks: those under way, and those waiting to be written."""
        row, streams, came, went = self._rows[worker], *map(_CELLS.__getitem__, _UNFINISHED)
        lost = int(row[streams] + row[came] - row[went]) if had_journal else 0
        row[_CELLS["journal_dropped",]] += lost
        row[streams] = row[came] = row[went] = 0
        return lost

    def has_streams(self) -> bool:
        """In this worker."""
        return bool(self._row[_CELLS["active_streams"]])

    def set_skipped_files(self, count: int) -> None:
        self._rows[0][_CELLS["skipped_files"]] = count

    def set_trajectories(self, count: int) -> None:
        self._rows[0][_CELLS["trajectories"]] = count

    def add_streams(self, change: int) -> None:
        self._row[_CELLS["active_streams"]] += change

    def count(self, *series: str, amount: int = 1) -> None:
        """`series` is a counter's name without prefix and suffix, then its labels' values."""
        self._row[_CELLS[series]] += amount

    def observe(self, name: str, seconds: float) -> None:
        cell = _CELLS[name]
        self._row[cell] += seconds
        self._row[cell + 1 + bisect_left(_HISTOGRAMS[name][1], seconds)] += 1

    def total(self, cell: Hashable) -> float:
        return sum(row[_CELLS[cell]] for row in self._rows)

    def counts(self, name: str) -> dict[tuple[str, ...], int]:
        """A counter's totals over all workers, by its labels' values."""
        return {values: int(self.total((name, *values))) for values in product(*_COUNTERS[name][1].values())}

    def exposition(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        for name, (description, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"replay_{name}", description, labels=list(labels))
            for values, total in self.counts(name).items():
                counter.add_metric(values, total)
            yield counter
        yield GaugeMetricFamily("replay_active_streams", "Replies under way.", self.total("active_streams"))
        yield GaugeMetricFamily("replay_trajectories", "Recordings served or recorded.", self.total("trajectories"))
        yield GaugeMetricFamily("replay_skipped_files", "Files that cannot be read now.", self.total("skipped_files"))
        for name, (description, bounds) in _HISTOGRAMS.items():
            totals = accumulate(self.total((name, bucket)) for bucket in range(len(bounds) + 1))
            buckets = list(zip([*(str(float(bound)) for bound in bounds), "+Inf"], totals, strict=True))
            yield HistogramMetricFamily(f"replay_{name}", description, buckets, self.total(name))
