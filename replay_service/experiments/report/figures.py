"""The figures of a sweep or of a bare journal. The field names are those of `report --json`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Literal

from msgspec import Struct, field

from replay_service.agents.common.harness import Phase
from replay_service.errors import UserError
from replay_service.experiments.calls import Trace, is_answered, is_divergence, is_miss, traces_in
from replay_service.experiments.report.capacity import (
    PHASES,
    Durations,
    Host,
    LevelClock,
    Load,
    Throughput,
    capacity_of,
    host_of,
)
from replay_service.experiments.report.causes import REWARD_TOLERANCE, Cause, explain, symptoms_in
from replay_service.experiments.report.rows import Rerun, TrialReport, has_changed, row_of_calls, row_of_trial
from replay_service.experiments.statistics import percentile, time_change, wilson_interval
from replay_service.experiments.sweep_folder import (
    NO_MODEL_CALL,
    HostSample,
    LeftOut,
    Sweep,
    SweepFolder,
    Trial,
    listening_host,
    owns,
    without_keys,
)
from replay_service.files import journal
from replay_service.files.documents import Document
from replay_service.matching.playing import UNPLAYED
from replay_service.secrets import Secrets
from replay_service.settings import Settings

_NOTABLE_LAG_SECONDS = 0.1


class Level(Struct, kw_only=True):
    concurrency: int
    passed: int | None  # None in a bare journal, which holds no verdicts
    total: int  # trials that have ended, errored ones included
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None = None  # at 95% confidence
    compared: int = 0  # trials with a recorded verdict to compare
    changed: int | None = None  # None if there are none
    changed_interval: tuple[float, float] | None = None
    recorded_mean_reward: float | None = None
    tool_results: int = 0
    statuses_checked: int = 0  # results with a status both then and now
    changed_outputs: int = 0
    errored: int
    missing: int
    misses: int
    divergences: int
    stopped_short: int
    calls: int
    mean_reward: float | None
    peak_concurrency: int
    sandbox_p50_seconds: float | None
    sandbox_p95_seconds: float | None
    lag_p95_seconds: float | None
    lag_max_seconds: float | None
    drift: dict[str, int]  # calls, by kind
    provider_errors: int  # recorded ones, that were served again
    seconds: float  # in which some trial ran
    trials_per_minute: float | None  # those that got a verdict
    phases: dict[Phase, Durations]
    host: Host


class Slowdown(Struct):
    concurrency: int
    phase: Phase
    than: int | None  # the lowest level, or None for the recording


class TaskReport(Struct, kw_only=True):
    instance: str
    trials: int  # at all levels
    passed: int
    changed: int | None
    stability: Literal["stable", "flaky", "always changed"]
    causes: list[Cause]


class Report(Document, kw_only=True):
    FORMAT = "replay-service-report"
    VERSION = 3

    source: Literal["sweep", "journal"]
    complete: bool  # no trial is missing or errored, and no journal line is lost
    pace: str | None = None  # in words. A journal does not say
    reward_tolerance: float = REWARD_TOLERANCE
    capacity: Throughput | None = None  # None with one level
    slower: list[Slowdown] | None = None  # None: there are no times to compare with
    remote_sandboxes: str | None = None  # where they ran, if not on this host
    errored_in_recording: list[LeftOut] = field(default_factory=list)
    levels: list[Level]
    stray_calls: int = 0  # they came without a trial's base URL, so they are in no level
    stray_misses: int = 0
    stray_divergences: int = 0
    notes: list[str]  # whatever limits the trust that the figures deserve
    tasks: list[TaskReport]
    trials: list[TrialReport]


def report_of(path: Path) -> Report:
    folder = SweepFolder(path)
    if folder.settings_file.exists():
        return report_of_sweep(folder)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder" if path.exists() else f"there is no folder {path}")
    if not any(path.glob(journal.FILE_PATTERN)):
        raise UserError(f"{path} holds neither a sweep (sweep.json) nor a journal ({journal.FILE_PATTERN})")
    warnings: list[str] = []
    tally = _Tally(0)
    tally.add_calls(journal.read(path, warnings.append))
    tally.concurrency = _peak(tally.lifetimes)
    for row in tally.rows:
        row.concurrency = tally.concurrency
    notes = ["A journal holds no verdicts. Its concurrency is the most runs that were under way at once.", *warnings]
    levels = [tally.level(None, [])]
    notes += tally.notes(levels[0])
    report = Report(source="journal", complete=not warnings, levels=levels, notes=notes, tasks=[], trials=tally.rows)
    return without_keys(report, Secrets.of(Settings()))


def report_of_sweep(folder: SweepFolder) -> Report:
    sweep = folder.sweep()
    planned, notes, remote = len(sweep.trials), [], None
    tallies = {concurrency: _Tally(concurrency) for concurrency in sorted(sweep.levels)}
    trials = list(folder.trials(sweep))
    harmless = symptoms_in(
        t for t in trials if t.status == "passed" and not has_changed(t, sweep.trials[t.number], sweep)
    )
    for trial in trials:
        plan = sweep.trials[trial.number]
        row = row_of_trial(trial, plan, sweep, harmless)
        row.reruns = [Rerun(t.status, t.error, t.reward, t.directory) for t in folder.reruns(trial.concurrency, plan)]
        tallies[trial.concurrency].add_trial(trial, row)
        remote = trial.remote_sandbox or remote
    for job in folder.jobs():
        tallies[job.concurrency].add_calls(job.other_calls)
        if job.error or job.exit_code:
            notes.append(
                f"At concurrency {job.concurrency}, the harness {job.error or f'exited with {job.exit_code}'}."
            )
        if extra := job.uncounted_results:
            notes.append(
                f"At concurrency {job.concurrency}, results that REPLAY_TASKS_FILE and REPLAY_ATTEMPTS did not ask for "
                f"are not counted: {len(extra)}, such as {extra[0]}."
            )
    levels = [tally.level(planned, folder.samples(tally.concurrency)) for tally in tallies.values()]
    if missing := sum(level.missing for level in levels):
        notes.insert(0, f"Unfinished: {missing} of {planned * len(levels)} trials are missing. --resume runs them.")
    if too_high := [str(concurrency) for concurrency in tallies if concurrency > planned]:
        notes.append(
            f"A level has only {planned} trials, so a concurrency of {', '.join(too_high)} was never reached. "
            "To run more trials of each task, raise --attempts."
        )
    if without := sum(not trial.has_prompt for trial in sweep.trials):
        notes.append(f"The log has no prompt for {without} of {planned} trials. They were given only the task's id.")
    # Trials hold their own calls, so a line that a kill tore in the journal changes no figure.
    strays = [call for call in journal.read(folder.journal, lambda warning: None) if not owns(sweep, call.run)]
    misses, divergences = sum(map(is_miss, strays)), sum(map(is_divergence, strays))
    if strays:
        notes.append(
            f"Calls that came without a trial's base URL are in no level: {len(strays)}, "
            f"with misses: {misses}, divergences: {divergences}."
        )
    rows = [row for tally in tallies.values() for row in tally.rows]
    if edited := list(dict.fromkeys(row.instance for row in rows if row.task_edited)):
        notes.append(f"Tasks that were edited since they were recorded: {', '.join(edited)}.")
    if remote:
        notes.append(f"The sandboxes ran on {remote}, not on this host: its CPU, memory and disk are not theirs.")
    elif listening_host(sweep.reachable_host) in ("0.0.0.0", "::"):
        notes.append(
            f"Trials reach the service at {sweep.reachable_host}. If the sandboxes are not on this host, "
            "its CPU, memory and disk are not theirs."
        )
    loads = [
        tallies[level.concurrency].load(level, tallies[min(tallies)], sweep)
        for level in levels
        if level.seconds and not level.missing
    ]
    report = Report(
        source="sweep",
        pace=pace_of(sweep),
        capacity=capacity_of(loads) if len(levels) > 1 else None,
        slower=_slowdowns(list(tallies.values()), sweep),
        remote_sandboxes=remote,
        errored_in_recording=sweep.left_out,
        complete=not any(level.missing or level.errored for level in levels),
        levels=levels,
        stray_calls=len(strays),
        stray_misses=misses,
        stray_divergences=divergences,
        notes=notes + [note for level in levels for note in tallies[level.concurrency].notes(level)],
        tasks=_tasks(rows),
        trials=rows,
    )
    return without_keys(report, Secrets.of(sweep.settings))


def pace_of(sweep: Sweep) -> str:
    settings = sweep.settings
    pace = "at once, with none of the model's time"
    if settings.time_to_first_token or settings.inter_token_time:
        pace = f"{settings.time_to_first_token:g} ms to the first token, {settings.inter_token_time:g} ms to each next"
    if sweep.engine:
        pace = f"by an engine ({sweep.engine.summary()})"
    if settings.timing == "recorded":
        without = sum(not trial.has_times for trial in sweep.trials)
        if without == len(sweep.trials):
            pace += ", as the logs hold no times"
        else:
            pace = "as recorded" + f", but for {without} trials whose logs hold no times: {pace}" * bool(without)
    return pace + f", at {settings.speed:g} times the speed" * (settings.speed != 1)


def _slowdowns(tallies: Sequence["_Tally"], sweep: Sweep) -> list[Slowdown] | None:
    """Each trial's phases, against its own in the recording and at the lowest level."""
    baselines: dict[int | None, dict[int, dict[Phase, float]]] = {
        None: {planned.number: planned.recorded_seconds for planned in sweep.trials},
        tallies[0].concurrency: tallies[0].own_seconds,
    }
    compared = [
        (Slowdown(tally.concurrency, phase, than), pairs)
        for tally in tallies
        for than, before in baselines.items()
        for phase in PHASES
        if than != tally.concurrency
        and (
            pairs := [
                (before[n][phase], now[phase])
                for n, now in tally.own_seconds.items()
                if phase in now and phase in before.get(n, {})
            ]
        )
    ]
    return [found for found, pairs in compared if time_change(pairs) > 0] if compared else None


def _tasks(rows: Sequence[TrialReport]) -> list[TaskReport]:
    """A task is flaky if replays of one recording disagree with each other."""
    by_task: dict[str, list[TrialReport]] = {}
    for row in rows:
        if row.status:
            by_task.setdefault(row.instance, []).append(row)
    tasks = []
    for instance, trials in by_task.items():
        outcomes = {(t.attempt, t.status if t.changed is None else t.changed) for t in trials}
        is_flaky = len(outcomes) > len({trial.attempt for trial in trials})
        changed = sum(bool(trial.changed) for trial in trials)
        tasks.append(
            TaskReport(
                instance=instance,
                trials=len(trials),
                passed=sum(trial.status == "passed" for trial in trials),
                changed=changed if any(trial.changed is not None for trial in trials) else None,
                stability="flaky" if is_flaky else "always changed" if changed else "stable",
                causes=list(dict.fromkeys(trial.cause for trial in trials if trial.cause)),
            )
        )
    return tasks


class _Tally:
    """One level."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.rows: list[TrialReport] = []
        self.trials: list[Trial] = []
        self._traces: list[Trace] = []  # of each row
        self._lifetimes: list[tuple[float, float] | None] = []  # likewise

    @property
    def lifetimes(self) -> list[tuple[float, float]]:
        return list(filter(None, self._lifetimes))

    @property
    def _calls(self) -> list[journal.JournalCall]:
        return [call for trace in self._traces for call in trace.calls]

    @property
    def own_seconds(self) -> dict[int, dict[Phase, float]]:
        return {trial.number: trial.own_seconds for trial in self.trials}

    def add_trial(self, trial: Trial, row: TrialReport) -> None:
        self.trials.append(trial)
        self._add(row, trial.trace, trial.lifetime)
        self.add_calls(trial.calls if trial.calls_shared else ())

    def add_calls(self, calls: Iterable[journal.JournalCall]) -> None:
        for trace in traces_in(calls):
            self._add(row_of_calls(trace, self.concurrency), trace, trace.lifetime())

    def _add(self, row: TrialReport, trace: Trace, lifetime: tuple[float, float] | None) -> None:
        self.rows.append(row)
        self._traces.append(trace)
        self._lifetimes.append(lifetime)

    def level(self, planned: int | None, samples: Sequence[HostSample]) -> Level:
        clock = LevelClock(self.lifetimes)
        for row, lifetime in zip(self.rows, self._lifetimes, strict=True):
            row.offset_seconds = round(clock.at(lifetime[0]), 4) if lifetime else 0.0
        calls = self._calls
        results = [result for call in calls for result in call.results]
        waits = [call.started - since for trace in self._traces for since, call in trace.sandbox_waits()]
        lags = [call.lag for call in calls if is_answered(call) and call.outcome != "forwarded"]
        statuses = Counter(row.status for row in self.rows if row.status)
        rewards = [row.reward for row in self.rows if row.reward is not None]
        recorded = [row.recorded_reward for row in self.rows if row.recorded_reward is not None]
        changes = [row.changed for row in self.rows if row.changed is not None]
        judged = len(self.rows) if planned is None else statuses["passed"] + statuses["failed"]
        return Level(
            concurrency=self.concurrency,
            passed=None if planned is None else statuses["passed"],
            total=len(self.rows) if planned is None else statuses.total(),
            accuracy=statuses["passed"] / statuses.total() if statuses else None,
            accuracy_interval=wilson_interval(statuses["passed"], statuses.total()),
            compared=len(changes),
            changed=sum(changes) if changes else None,
            changed_interval=wilson_interval(sum(changes), len(changes)),
            recorded_mean_reward=fmean(recorded) if recorded else None,
            tool_results=len(results),
            statuses_checked=sum(None not in (r.recorded_status, r.observed_status) for r in results),
            changed_outputs=sum(result.output_changed for result in results),
            errored=statuses["errored"],
            missing=0 if planned is None else planned - statuses.total(),
            misses=sum(row.misses for row in self.rows),
            divergences=sum(row.divergences for row in self.rows),
            stopped_short=sum(row.stopped_short for row in self.rows),
            calls=len(calls),
            mean_reward=fmean(rewards) if rewards else None,
            peak_concurrency=_peak(self.lifetimes),
            sandbox_p50_seconds=_seconds_at(waits, 50),
            sandbox_p95_seconds=_seconds_at(waits, 95),
            lag_p95_seconds=_seconds_at(lags, 95),
            lag_max_seconds=_seconds_at(lags, 100),
            drift=dict(Counter(kind for call in calls for kind in call.drift)),
            provider_errors=sum(call.outcome == "provider_error" for call in calls),
            seconds=round(clock.seconds, 4),
            trials_per_minute=round(60 * judged / clock.seconds, 4) if clock.seconds else None,
            phases={
                phase: Durations.of(
                    [row.phases[phase][1] - row.phases[phase][0] for row in self.rows if phase in row.phases]
                )
                for phase in PHASES
            },
            host=host_of(samples, clock),
        )

    def load(self, level: Level, lowest: "_Tally", sweep: Sweep) -> Load:
        passes = {row.number for row in lowest.rows if row.status == "passed"}
        broken = sum(row.status == "failed" and row.number in passes for row in self.rows)
        failed = [trial for trial in self.trials if trial.status != "passed"]
        return Load(
            concurrency=level.concurrency,
            trials=level.total,
            peak=level.peak_concurrency,
            sound=level.total - level.errored - broken,
            seconds=level.seconds,
            mean_seconds=fmean(end - start for start, end in self.lifetimes),
            phases=level.phases,
            host=level.host,
            killed=sum(explain(trial, sweep.trials[trial.number]).cause == "killed" for trial in failed),
            failed_phases=Counter(trial.failed_phase for trial in failed if trial.failed_phase),
            lag=level.lag_p95_seconds or 0,
        )

    def notes(self, level: Level) -> list[str]:
        trials, lag = self.trials, level.lag_p95_seconds or 0
        places = (found.where for call in self._calls for found in call.differences)
        unplayed = Counter(where.removeprefix(UNPLAYED) for where in places if where.startswith(UNPLAYED))
        doubts = {
            "trials that errored, and count as not passed (--resume runs them again, beside these)": level.errored,
            "trials that left no log, and were paired with recordings by reward": sum(
                t.paired_by_reward for t in trials
            ),
            "trials that were started again, as the sweep had made no model call": sum(
                bool(t.earlier_errors) for t in trials
            ),
            "trials that made no model call (does the agent use the base URL and the key?)": sum(
                not (t.calls or t.calls_shared) and (t.error or NO_MODEL_CALL).startswith(NO_MODEL_CALL) for t in trials
            ),
            "trials that passed although they diverged or stopped short": sum(
                bool(row.status == "passed" and row.calls and (row.stopped_short or row.divergences))
                for row in self.rows
            ),
            "waits left out of the sandbox time, as runs of one task shared a run id": sum(
                len(trace.unsure) for trace in self._traces
            ),
            "calls that differ from the recording in": ", ".join(
                f"{kind} ({count})" for kind, count in level.drift.items() if kind != "output"
            ),
            "tool calls that could not be played": ", ".join(f"{tool} ({n})" for tool, n in unplayed.most_common()),
            "prompts refused as larger than the engine's pool_tokens": sum(c.reason == "too_long" for c in self._calls),
            "replayed provider errors": level.provider_errors,
            "the service lacked CPU and ran late": lag > _NOTABLE_LAG_SECONDS and f"by {lag:.2f} s at p95",
        }
        return [f"At concurrency {self.concurrency}, {doubt}: {found}." for doubt, found in doubts.items() if found]


def _seconds_at(values: Sequence[float], percent: int) -> float | None:
    return round(percentile(values, percent), 6) if values else None


def _peak(lifetimes: Sequence[tuple[float, float]]) -> int:
    changes = sorted([*((start, 1) for start, _ in lifetimes), *((end, -1) for _, end in lifetimes)])
    return max([*accumulate(change for _, change in changes), min(1, len(lifetimes))])
