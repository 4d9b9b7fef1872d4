"""One side of a comparison: the runs of a sweep, or recorded ones, in one form."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from replay_service.agents import profile_of_recording
from replay_service.agents.common.commands import command_of
from replay_service.agents.common.harness import Phase
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.experiments.calls import command_line, is_divergence, is_miss
from replay_service.experiments.recordings import Recordings, model_seconds
from replay_service.experiments.report.figures import pace_of
from replay_service.experiments.sweep.plan import left_out
from replay_service.experiments.sweep.results import recorded_result, recorded_results
from replay_service.experiments.sweep_folder import (
    PASSING_REWARD,
    LeftOut,
    Planned,
    Sweep,
    SweepFolder,
    Trial,
    phase_seconds,
)
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

_LONGEST_COMMAND = 400
_BY_REWARDS = "a harness's rewards"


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
    rewards: dict[str, float]  # by name
    waits: list[Wait]
    seconds: dict[Phase, float]  # without the model's time
    task_checksum: str | None
    misses: int = 0
    divergences: int = 0
    swept: tuple[Trial, Planned] | None = None  # None: it is a recording
    directory: str | None = None


@dataclass
class Side:
    path: Path
    runs: list[ComparedRun]
    conditions: dict[str, str]  # those under which its verdicts were reached
    recordings_sha256: str | None = None  # of those that a sweep replayed
    missing: int = 0  # trials of a sweep
    errored: Sequence[LeftOut] = ()  # recorded trials, which left no run

    @property
    def levels(self) -> set[int]:
        return {run.concurrency for run in self.runs if run.concurrency}


def side_of(path: Path) -> Side:
    folder = SweepFolder(path)
    if folder.settings_file.exists():
        sweep = folder.sweep()
        runs = [_swept(trial, sweep.trials[trial.number], path) for trial in folder.trials(sweep)]
        missing = len(sweep.trials) * len(sweep.levels) - len(runs)
        return Side(path, runs, _conditions(sweep), sweep.recordings_sha256, missing)
    settings, loaded = Settings(paths=(path,)), LoadReport()
    with Catalog.of(settings, loaded) as catalog:
        recordings = Recordings(catalog)
        keys = [(instance, attempt) for instance, attempts in recordings.attempts.items() for attempt in attempts]
        runs = [_recorded(recordings.trajectory(*key), *key) for key in keys]
        errored = left_out(settings, recordings, recorded_results([path]), loaded)
        return Side(path, runs, {"judge": _BY_REWARDS}, errored=errored)


def _conditions(sweep: Sweep) -> dict[str, str]:
    judge = f"`{shlex.join(sweep.verify)}`" if sweep.verify else "the agent's exit status"
    limit = "none" if sweep.timeout is None else f"{sweep.timeout:g} s"
    return {"judge": _BY_REWARDS if sweep.job else judge, "pace": pace_of(sweep), "time limit": limit}


def _swept(trial: Trial, planned: Planned, sweep: Path) -> ComparedRun:
    waits = [
        Wait(call.turn - 1, _joined([result.command for result in call.results]), call.started - since)
        for since, call in trial.trace.sandbox_waits()
        if call.action != "forward"
    ]
    return ComparedRun(
        instance=trial.instance,
        attempt=trial.attempt,
        concurrency=trial.concurrency,
        passed=trial.status == "passed",
        reward=trial.reward,
        errored=trial.status == "errored",
        rewards=trial.rewards,
        waits=waits,
        seconds=trial.own_seconds,
        task_checksum=trial.task_checksum,
        misses=sum(map(is_miss, trial.calls)),
        divergences=sum(map(is_divergence, trial.calls)),
        swept=(trial, planned),
        directory=str(sweep / trial.directory) if trial.directory else None,
    )


def _recorded(trajectory: Trajectory, instance: str, attempt: int) -> ComparedRun:
    reward, result = trajectory.reward, recorded_result(trajectory.source)
    return ComparedRun(
        instance=instance,
        attempt=attempt,
        passed=None if reward is None else reward >= PASSING_REWARD,
        reward=reward,
        rewards=result.rewards if result else {},
        seconds=phase_seconds(result.phases, model_seconds(trajectory)) if result else {},
        task_checksum=result.task_checksum if result else None,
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
