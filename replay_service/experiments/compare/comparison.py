"""The figures of a comparison. The field names are those of `compare --json`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from msgspec import Struct

from replay_service.errors import UserError
from replay_service.experiments.calls import TrialIncident
from replay_service.experiments.compare.sides import ComparedRun, Side, Wait, side_of
from replay_service.experiments.report.causes import Cause
from replay_service.experiments.statistics import percentile, wilson_interval
from replay_service.experiments.sweep_folder import PASSING_REWARD, without_keys
from replay_service.files.documents import Document
from replay_service.secrets import Secrets
from replay_service.settings import Settings

# A command's time has changed if it differs by both of these.
_LEAST_FACTOR, _LEAST_SECONDS = 1.5, 0.25

_Key = tuple[str, int | None]  # a task, and which of its recordings
_Pair = tuple[list[ComparedRun], list[ComparedRun]]


class SideFigures(Struct, kw_only=True):
    path: str
    passed: int
    total: int  # runs with a verdict, of the recordings that both sides have
    accuracy_interval: tuple[float, float] | None
    mean_reward: float | None
    sandbox_p50_seconds: float | None


class VerdictCounts(Struct, kw_only=True):
    passed: int
    total: int
    errored: int
    mean_reward: float | None


class VerdictDifference(Struct, kw_only=True):
    instance: str
    attempt: int | None
    a: VerdictCounts
    b: VerdictCounts
    side: Literal["a", "b"] | None = None  # whose trial the rest describes
    cause: Cause = "unknown"
    evidence: str | None = None
    change: TrialIncident | None = None
    directory: str | None = None


class CommandTime(Struct, kw_only=True):
    command: str
    instance: str  # one task that runs it
    places: int  # the turns of recordings in which its time changed
    a_seconds: float
    b_seconds: float


class SideBySide(Document, kw_only=True):
    FORMAT = "replay-service-comparison"

    a: SideFigures
    b: SideFigures
    verdicts_compared: int
    commands_compared: int
    differences: list[VerdictDifference]
    slower: list[CommandTime]  # in B, by the time lost
    faster: list[CommandTime]
    notes: list[str]


def compare(first: Path, second: Path) -> SideBySide:
    a, b = side_of(first), side_of(second)
    notes = [*a.notes, *b.notes, *_keep_shared_levels(a, b)]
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
    times = [time for key, pair in pairs.items() for time in _times(key[0], pair)]
    if not times:
        notes.append("No command has a time on both sides. Many logs hold none.")
    found = SideBySide(
        a=_figures(a, [run for pair in pairs.values() for run in pair[0]]),
        b=_figures(b, [run for pair in pairs.values() for run in pair[1]]),
        verdicts_compared=len(judged),
        commands_compared=len(times),
        differences=[found for key, pair in judged.items() if (found := _difference(key, pair))],
        slower=_by_command([time for time in times if _is_longer(time.b_seconds, time.a_seconds)]),
        faster=_by_command([time for time in times if _is_longer(time.a_seconds, time.b_seconds)]),
        notes=notes,
    )
    return without_keys(found, Secrets.of(Settings()))


def _keep_shared_levels(a: Side, b: Side) -> list[str]:
    """Load changes results too, so sweeps are compared under the same. Gives notes."""
    if not a.levels or not b.levels or a.levels == b.levels:
        return []
    if not (shared := a.levels & b.levels):
        return ["The sweeps have no concurrency in common, so load may be what differs."]
    for side in a, b:
        side.runs = [run for run in side.runs if run.concurrency in shared]
    return [f"Only the levels that both sweeps ran are compared: {', '.join(map(str, sorted(shared)))}."]


def _figures(side: Side, runs: Sequence[ComparedRun]) -> SideFigures:
    verdicts, waits = _verdicts(runs), [wait.seconds for run in runs for wait in run.waits]
    return SideFigures(
        path=str(side.path),
        passed=verdicts.passed,
        total=verdicts.total,
        accuracy_interval=wilson_interval(verdicts.passed, verdicts.total),
        mean_reward=verdicts.mean_reward,
        sandbox_p50_seconds=round(percentile(waits, 50), 6) if waits else None,
    )


def _verdicts(runs: Sequence[ComparedRun]) -> VerdictCounts:
    rewards = [run.reward for run in runs if run.reward is not None]
    return VerdictCounts(
        passed=sum(bool(run.passed) for run in runs),
        total=sum(run.passed is not None for run in runs),
        errored=sum(run.errored for run in runs),
        mean_reward=fmean(rewards) if rewards else None,
    )


def _difference(key: _Key, pair: _Pair) -> VerdictDifference | None:
    a, b = map(_verdicts, pair)
    same_shares = (a.passed * b.total, a.errored * b.total) == (b.passed * a.total, b.errored * a.total)
    if same_shares and (a.mean_reward is None or b.mean_reward is None or math.isclose(a.mean_reward, b.mean_reward)):
        return None
    found = VerdictDifference(instance=key[0], attempt=key[1], a=a, b=b)
    sides: list[tuple[Literal["a", "b"], ComparedRun]] = [("b", run) for run in pair[1]]
    sides += [("a", run) for run in pair[0]]
    side, run = max(sides, key=lambda choice: (choice[1].explanation is not None, _left_recording(choice[1])))
    if run.explanation:
        found.side, found.cause, found.evidence = side, run.explanation.cause, run.explanation.evidence
        found.change, found.directory = run.explanation.incident or run.first_change, run.directory
    return found


def _left_recording(run: ComparedRun) -> bool:
    """Where the recording has no reward, the run that failed is the one to explain."""
    if run.errored or run.recorded_reward is None:
        return not run.passed
    if run.reward is None:
        return run.passed != (run.recorded_reward >= PASSING_REWARD)
    return not math.isclose(run.reward, run.recorded_reward)


def _times(instance: str, pair: _Pair) -> list[CommandTime]:
    """For each turn, each side's median."""
    by_turn: defaultdict[int, tuple[list[Wait], list[Wait]]] = defaultdict(lambda: ([], []))
    for place, runs in enumerate(pair):
        for wait in (wait for run in runs for wait in run.waits):
            by_turn[wait.turn][place].append(wait)
    return [
        CommandTime(
            command=b[0].command or a[0].command or f"(turn {turn} of {instance})",
            instance=instance,
            places=1,
            a_seconds=median(wait.seconds for wait in a),
            b_seconds=median(wait.seconds for wait in b),
        )
        for turn, (a, b) in by_turn.items()
        if a and b and _are_one_command(a[0].command, b[0].command)
    ]


def _are_one_command(first: str, second: str) -> bool:
    """The sides may come from different recordings. A journal cuts a long command, and once left most out."""
    return not first or not second or first[:100] == second[:100] or "…" in first + second


def _is_longer(seconds: float, other: float) -> bool:
    return seconds >= other * _LEAST_FACTOR and seconds - other >= _LEAST_SECONDS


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
