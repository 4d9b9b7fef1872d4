"""The figures of a comparison. The field names are those of `compare --json`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from replay_service.agents.common.harness import Phase
from replay_service.errors import UserError
from replay_service.experiments.calls import TrialIncident, is_miss
from replay_service.experiments.compare.sides import ComparedRun, Side, Wait, side_of
from replay_service.experiments.report.capacity import PHASES
from replay_service.experiments.report.causes import Cause, changed_rewards, explain, failed_steps, is_same_reward
from replay_service.experiments.statistics import percentile, time_change, wilson_interval
from replay_service.experiments.sweep_folder import Planned, Trial, without_keys
from replay_service.files.documents import Document
from replay_service.files.journal import JournalResult
from replay_service.secrets import Secrets
from replay_service.settings import Settings

_Key = tuple[str, int | None]  # a task, and which of its recordings
_Pair = tuple[list[ComparedRun], list[ComparedRun]]


class SideFigures(Struct, kw_only=True):
    path: str
    passed: int
    total: int  # runs with a verdict, of the recordings that both sides have
    accuracy_interval: tuple[float, float] | None
    mean_reward: float | None
    sandbox_p50_seconds: float | None
    misses: int
    divergences: int


class VerdictCounts(Struct, kw_only=True):
    passed: int
    total: int
    errored: int
    mean_reward: float | None
    mean_rewards: dict[str, float]  # by name


class VerdictDifference(Struct, kw_only=True):
    instance: str
    attempt: int | None
    a: VerdictCounts
    b: VerdictCounts
    side: Literal["a", "b"] | None = None  # whose trial the rest describes, against one of the other side
    cause: Cause = "unknown"
    evidence: str | None = None
    change: TrialIncident | None = None  # `recorded` is the other side's
    failed_steps: list[TrialIncident] = []
    directory: str | None = None


class CommandTime(Struct, kw_only=True):
    command: str
    instance: str  # one task that runs it
    places: int  # the turns of recordings in which its time changed
    a_seconds: float
    b_seconds: float


class PhaseTime(Struct, kw_only=True):
    concurrency: int | None  # None: the sides have no level in common
    phase: Phase
    trials: int
    a_seconds: float  # the mean
    b_seconds: float
    change: Literal["slower", "faster"] | None


class SideBySide(Document, kw_only=True):
    FORMAT = "replay-service-comparison"
    VERSION = 2

    a: SideFigures
    b: SideFigures
    complete: bool  # neither side lacks a trial
    verdicts_compared: int
    commands_compared: int
    differences: list[VerdictDifference]
    phases: list[PhaseTime]
    slower: list[CommandTime]  # in B, by the time lost
    faster: list[CommandTime]
    notes: list[str]


def compare(first: Path, second: Path) -> SideBySide:
    a, b = side_of(first), side_of(second)
    notes = [*_lacks(a), *_lacks(b), *_keep_shared_levels(a, b), *_unlike_conditions(a, b)]
    by_attempt = all(run.attempt is not None for run in [*a.runs, *b.runs])
    grouped: defaultdict[_Key, _Pair] = defaultdict(lambda: ([], []))
    for place, side in enumerate((a, b)):
        for run in side.runs:
            grouped[run.instance, run.attempt if by_attempt else None][place].append(run)
    pairs = {key: pair for key, pair in grouped.items() if all(pair)}
    if not pairs:
        raise UserError(f"{first} and {second} have no task in common")
    for place, name in enumerate("AB"):
        if alone := [key[0] for key, pair in grouped.items() if not pair[1 - place]]:
            notes.append(f"Recordings that only {name} has are left out: {len(alone)}, such as {alone[0]}.")
    judged = {key: pair for key, pair in pairs.items() if all(run.passed is not None for runs in pair for run in runs)}
    if len(judged) < len(pairs):
        notes.append(f"Recordings with no reward have no verdict to compare: {len(pairs) - len(judged)}.")
    if edited := [
        key[0] for key, pair in pairs.items() if len({run.task_checksum for runs in pair for run in runs} - {None}) > 1
    ]:
        notes.append(f"Tasks that were edited between the runs: {', '.join(dict.fromkeys(edited))}.")
    times = [time for key, pair in pairs.items() for time in _times(key[0], pair)]
    if not times:
        notes.append("No command has a time on both sides. Many logs hold none.")
    changes = [(time, time_change(seconds, len(times))) for time, seconds in times]
    found = SideBySide(
        a=_figures(a, [run for pair in pairs.values() for run in pair[0]]),
        b=_figures(b, [run for pair in pairs.values() for run in pair[1]]),
        complete=not (a.missing or b.missing),
        verdicts_compared=len(judged),
        commands_compared=len(times),
        differences=[found for key, pair in judged.items() if (found := _difference(key, pair))],
        phases=_phases(list(pairs.values()), by_level=bool(a.levels & b.levels) or not (a.levels and b.levels)),
        slower=_by_command([time for time, change in changes if change > 0]),
        faster=_by_command([time for time, change in changes if change < 0]),
        notes=notes,
    )
    return without_keys(found, Secrets.of(Settings()))


def _lacks(side: Side) -> list[str]:
    notes = [f"{side.path} is unfinished: {side.missing} trials are missing."] * bool(side.missing)
    errored = ", ".join(trial.instance or trial.source for trial in side.errored)
    return notes + [f"Trials that errored in {side.path} are left out: {errored}."] * bool(errored)


def _keep_shared_levels(a: Side, b: Side) -> list[str]:
    """Load changes results too, so sweeps are compared under the same. Gives notes."""
    if not a.levels or not b.levels or a.levels == b.levels:
        return []
    if not (shared := a.levels & b.levels):
        return ["The sweeps have no concurrency in common, so load may be what differs."]
    for side in a, b:
        side.runs = [run for run in side.runs if run.concurrency in shared]
    return [f"Only the levels that both sweeps ran are compared: {', '.join(map(str, sorted(shared)))}."]


def _unlike_conditions(a: Side, b: Side) -> list[str]:
    notes = [
        f"The sides were judged differently. The {name} of A: {value}. Of B: {b.conditions[name]}."
        for name, value in a.conditions.items()
        if b.conditions.get(name, value) != value
    ]
    if len({a.recordings_sha256, b.recordings_sha256} - {None}) > 1:
        notes.append("The sweeps did not load the same recordings, so the model's turns may be what differs.")
    return notes


def _figures(side: Side, runs: Sequence[ComparedRun]) -> SideFigures:
    verdicts, waits = _verdicts(runs), [wait.seconds for run in runs for wait in run.waits]
    return SideFigures(
        path=str(side.path),
        passed=verdicts.passed,
        total=verdicts.total,
        accuracy_interval=wilson_interval(verdicts.passed, verdicts.total),
        mean_reward=verdicts.mean_reward,
        sandbox_p50_seconds=round(percentile(waits, 50), 6) if waits else None,
        misses=sum(run.misses for run in runs),
        divergences=sum(run.divergences for run in runs),
    )


def _verdicts(runs: Sequence[ComparedRun]) -> VerdictCounts:
    rewards = [run.reward for run in runs if run.reward is not None]
    names = dict.fromkeys(name for run in runs for name in run.rewards)
    return VerdictCounts(
        passed=sum(bool(run.passed) for run in runs),
        total=sum(run.passed is not None for run in runs),
        errored=sum(run.errored for run in runs),
        mean_reward=fmean(rewards) if rewards else None,
        mean_rewards={name: fmean(run.rewards[name] for run in runs if name in run.rewards) for name in names},
    )


def _difference(key: _Key, pair: _Pair) -> VerdictDifference | None:
    a, b = map(_verdicts, pair)
    same_shares = (a.passed * b.total, a.errored * b.total) == (b.passed * a.total, b.errored * a.total)
    same_mean = a.mean_reward is None or b.mean_reward is None or is_same_reward(a.mean_reward, b.mean_reward)
    if same_shares and same_mean and not changed_rewards(a.mean_rewards, b.mean_rewards):
        return None
    found = VerdictDifference(instance=key[0], attempt=key[1], a=a, b=b)
    # What went wrong is in the side that did worse. A recording has no evidence of its own.
    is_a = not pair[1][0].swept or bool(pair[0][0].swept and _standing(pair[0]) < _standing(pair[1]))
    runs, others = pair if is_a else pair[::-1]
    pick, pick_other = (min, max) if _standing(runs) <= _standing(others) else (max, min)
    run, other = pick(runs, key=lambda run: _standing([run])), pick_other(others, key=lambda run: _standing([run]))
    if run.swept:
        trial, planned = _against(*run.swept, other.swept[0]) if other.swept else run.swept
        found.cause, found.evidence, found.change = explain(trial, planned)
        found.side, found.directory = "a" if is_a else "b", run.directory
        found.failed_steps = failed_steps(trial)
    return found


def _standing(runs: Sequence[ComparedRun]) -> list[float]:
    """Greater is better."""
    scores = [(not run.errored, bool(run.passed), run.reward or 0, sum(run.rewards.values())) for run in runs]
    return [fmean(column) for column in zip(*scores, strict=True)]


def _against(trial: Trial, planned: Planned, other: Trial) -> tuple[Trial, Planned]:
    """As if `other` were its recording. What went wrong in both is then no difference."""
    theirs = {(c.turn, c.side, n, r.command): r for c in other.calls for n, r in enumerate(c.results)}
    missed = {(call.turn, call.side) for call in other.calls if is_miss(call)}
    calls = [
        replace(
            c, results=[_result_against(r, theirs.get((c.turn, c.side, n, r.command))) for n, r in enumerate(c.results)]
        )
        for c in trial.calls
        if not (is_miss(c) and (c.turn, c.side) in missed)
    ]
    return (
        replace(trial, calls=calls, recorded_verifier_output=other.verifier_output),
        replace(planned, recorded_timeout=other.timed_out, task_checksum=other.task_checksum),
    )


def _result_against(ours: JournalResult, theirs: JournalResult | None) -> JournalResult:
    """The journal quotes an output only where it is not the recorded one."""
    if theirs is None or theirs.observed is None:
        return ours
    observed = theirs.recorded if ours.observed is None else ours.observed
    return replace(
        ours,
        recorded=theirs.observed,
        recorded_status=theirs.observed_status,
        observed=observed,
        diverged=(ours.diverged or theirs.diverged) and ours.observed_status != theirs.observed_status,
        output_changed=observed != theirs.observed,
    )


def _matched(pair: _Pair) -> list[tuple[ComparedRun, ComparedRun]]:
    """Runs of one level in their order, if the sides share levels. A recording is the match of every run."""
    if len(pair[0]) == 1 or len(pair[1]) == 1:
        return [(a, b) for a in pair[0] for b in pair[1]]
    shared = {run.concurrency for run in pair[0]} & {run.concurrency for run in pair[1]}
    groups = [[[run for run in runs if run.concurrency == level] for runs in pair] for level in shared] or [list(pair)]
    return [match for first, second in groups for match in zip(first, second, strict=False)]


def _phases(pairs: Sequence[_Pair], by_level: bool) -> list[PhaseTime]:
    groups: defaultdict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)
    for a, b in (match for pair in pairs for match in _matched(pair)):
        for place, phase in enumerate(PHASES):
            if phase in a.seconds and phase in b.seconds:
                level = (b.concurrency or a.concurrency or 0) if by_level else 0
                groups[level, place].append((a.seconds[phase], b.seconds[phase]))
    words: dict[int, Literal["slower", "faster"]] = {1: "slower", -1: "faster"}
    return [
        PhaseTime(
            concurrency=level or None,
            phase=PHASES[place],
            trials=len(seconds),
            a_seconds=round(fmean(a for a, _ in seconds), 4),
            b_seconds=round(fmean(b for _, b in seconds), 4),
            change=words.get(time_change(seconds)),
        )
        for (level, place), seconds in sorted(groups.items())
    ]


def _times(instance: str, pair: _Pair) -> list[tuple[CommandTime, list[tuple[float, float]]]]:
    """For each turn, each side's median, and the pairs of times."""
    by_turn: defaultdict[int, list[tuple[Wait, Wait]]] = defaultdict(list)
    for first, second in _matched(pair):
        waits = {wait.turn: wait for wait in first.waits}
        for wait in second.waits:
            if wait.turn in waits and _are_one_command(waits[wait.turn].command, wait.command):
                by_turn[wait.turn].append((waits[wait.turn], wait))
    return [
        (
            CommandTime(
                command=found[0][1].command or found[0][0].command or f"(turn {turn} of {instance})",
                instance=instance,
                places=1,
                a_seconds=median(a.seconds for a, _ in found),
                b_seconds=median(b.seconds for _, b in found),
            ),
            [(a.seconds, b.seconds) for a, b in found],
        )
        for turn, found in by_turn.items()
    ]


def _are_one_command(first: str, second: str) -> bool:
    """The sides may come from different recordings. A journal cuts a long command, and once left most out."""
    return not first or not second or first[:100] == second[:100] or "…" in first + second


def _by_command(times: Sequence[CommandTime]) -> list[CommandTime]:
    groups: defaultdict[str, list[CommandTime]] = defaultdict(list)
    for time in times:
        groups[time.command].append(time)
    merged = [
        CommandTime(
            command=command,
            instance=group[0].instance,
            places=len(group),
            a_seconds=round(median(time.a_seconds for time in group), 4),
            b_seconds=round(median(time.b_seconds for time in group), 4),
        )
        for command, group in groups.items()
    ]
    return sorted(merged, key=lambda time: -abs(time.b_seconds - time.a_seconds) * time.places)
