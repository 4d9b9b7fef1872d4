"""One side of a comparison: the runs of a sweep, or recorded ones, in one form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from replay_service.agents import profile_of_recording
from replay_service.agents.common.commands import command_of
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.experiments.calls import Trace, TrialIncident, changes_in, command_line
from replay_service.experiments.recordings import Recordings
from replay_service.experiments.report.causes import Explanation, explain
from replay_service.experiments.sweep_folder import PASSING_REWARD, Planned, SweepFolder, Trial
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

_LONGEST_COMMAND = 400


class Wait(NamedTuple):
    turn: int  # whose reply held the command
    command: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    instance: str
    attempt: int | None
    concurrency: int | None = None
    passed: bool | None  # None: it has no verdict
    reward: float | None
    errored: bool = False
    recorded_reward: float | None = None
    waits: list[Wait]
    explanation: Explanation | None = None  # what would explain a verdict that differs
    first_change: TrialIncident | None = None
    directory: str | None = None


@dataclass
class Side:
    path: Path
    runs: list[ComparedRun]
    notes: list[str] = field(default_factory=list)

    @property
    def levels(self) -> set[int]:
        return {run.concurrency for run in self.runs if run.concurrency}


def side_of(path: Path) -> Side:
    folder = SweepFolder(path)
    if folder.settings_file.exists():
        sweep = folder.sweep()
        side = Side(path, [_swept(trial, sweep.trials[trial.number], path) for trial in folder.trials(sweep)])
        if missing := len(sweep.trials) * len(sweep.levels) - len(side.runs):
            side.notes.append(f"{path} is unfinished: {missing} trials are missing.")
        return side
    with Catalog.of(Settings(paths=(path,)), LoadReport()) as catalog:
        recordings = Recordings(catalog)
        keys = [(instance, attempt) for instance, attempts in recordings.attempts.items() for attempt in attempts]
        return Side(path, [_recorded(recordings.trajectory(*key), *key) for key in keys])


def _swept(trial: Trial, planned: Planned, sweep: Path) -> ComparedRun:
    trace = Trace([] if trial.calls_shared else trial.calls)
    waits = [
        Wait(call.turn - 1, _joined([result.command for result in call.results]), call.started - since)
        for since, call in trace.sandbox_waits()
        if call.action != "forward"
    ]
    stopped_short = trace.turns_served() < (planned.recorded_turns or 0)
    return ComparedRun(
        instance=trial.instance,
        attempt=trial.attempt,
        concurrency=trial.concurrency,
        passed=trial.status == "passed",
        reward=trial.reward,
        errored=trial.status == "errored",
        recorded_reward=planned.recorded_reward,
        waits=waits,
        explanation=explain(trial, planned, trace.calls, stopped_short),
        first_change=next(changes_in(trace.calls), None),
        directory=str(sweep / trial.directory) if trial.directory else None,
    )


def _recorded(trajectory: Trajectory, instance: str, attempt: int) -> ComparedRun:
    reward = trajectory.reward
    return ComparedRun(
        instance=instance,
        attempt=attempt,
        passed=None if reward is None else reward >= PASSING_REWARD,
        reward=reward,
        recorded_reward=reward,
        waits=list(_recorded_waits(trajectory)),
    )


def _recorded_waits(trajectory: Trajectory) -> Iterator[Wait]:
    profile, number = profile_of_recording(trajectory), -1
    for turn, following in pairwise(trajectory.turns):
        number += not turn.side
        then, later = turn.timing, following.timing
        if turn.side or following.side or not (then and then.started and later and later.started):
            continue
        if then.duration is not None and (seconds := later.started - then.started - then.duration) >= 0:
            yield Wait(
                number, _joined([command_of(call, turn.text, profile) for call in turn.calls or [None]]), seconds
            )


def _joined(commands: list[str | None]) -> str:
    """The commands of one reply have one wait between them."""
    return "\n".join(filter(None, map(command_line, commands)))[:_LONGEST_COMMAND]
