"""A sweep's progress on stderr: a live view on a terminal, plain lines elsewhere."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from replay_service.cli.printing import console, counted, printable
from replay_service.experiments.calls import is_divergence, is_miss
from replay_service.experiments.report.findings import reward_change
from replay_service.experiments.sweep_folder import Planned, Trial


class SweepProgress:
    def __init__(self, bars: Progress | None) -> None:
        self._bars = bars
        self._bar = TaskID(0)
        self._statuses: Counter[str] = Counter()
        self._total = 0

    def warn(self, text: str) -> None:
        self._print(f"warning: {text}")

    def level_started(self, concurrency: int, kept: Counter[str], total: int) -> None:
        self._statuses, self._total = kept.copy(), total
        if self._bars:
            self._bar = self._bars.add_task(f"concurrency {concurrency}", total=total, statuses="")
            self._update(self._bars)
        else:
            earlier = f", {kept.total()} finished earlier" if kept else ""
            self._print(f"concurrency {concurrency}: {counted(total, 'trial')}{earlier}")

    def trial_ended(self, trial: Trial, planned: Planned) -> None:
        self._statuses[trial.status] += 1
        misses, divergences = sum(map(is_miss, trial.calls)), sum(map(is_divergence, trial.calls))
        details = [
            trial.error,
            reward_change(planned.recorded_reward, trial.reward, planned.recorded_rewards, trial.rewards),
            trial.exit_code and f"exit {trial.exit_code}",
            trial.verify_exit_code and f"verifier exit {trial.verify_exit_code}",
            misses and counted(misses, "miss", "misses"),
            divergences and counted(divergences, "divergence"),
        ]
        remarks = "".join(f", {detail}" for detail in details if detail)
        if self._bars:
            self._update(self._bars)
        if not self._bars or remarks or trial.status != "passed":
            place = f"concurrency {trial.concurrency} [{self._statuses.total()}/{self._total}]"
            self._print(f"{place} {trial.instance}: {trial.status}{remarks}")

    def _update(self, bars: Progress) -> None:
        statuses = ", ".join(f"{count} {status}" for status, count in sorted(self._statuses.items(), reverse=True))
        bars.update(self._bar, completed=self._statuses.total(), statuses=statuses)

    def _print(self, line: str) -> None:
        if self._bars:
            self._bars.console.print(printable(line))
        else:
            print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def sweep_progress() -> Iterator[SweepProgress]:
    if not sys.stderr.isatty():
        yield SweepProgress(None)
        return
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    statuses = TextColumn("{task.fields[statuses]}")
    with Progress(*columns, statuses, console=console(stderr=True), refresh_per_second=2, transient=True) as bars:
        yield SweepProgress(bars)
