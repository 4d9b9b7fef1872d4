"""Files and folders in, trajectories out, with an account of what was left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from replay_service.agents import trial_of
from replay_service.agents.common.reader import Errored
from replay_service.agents.common.values import timing_of
from replay_service.agents.profile import LoggedTrial
from replay_service.catalog import recognition
from replay_service.catalog.folders import UNREADABLE, find_files
from replay_service.catalog.neighbours import LoadedFiles
from replay_service.errors import UserError
from replay_service.files.records import LogError, LogFile
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

Progress = Callable[[Sequence[Path]], Iterable[Path]]

NOT_A_LOG = "not a log"
_DAMAGED = "damaged: "
_WAY_ROUND = "With --skip-damaged, serve, sweep, import and inspect go on without such a file"
_REASONS_SHOWN = 10
_TASK_MARKER = re.compile(r"# Task:\s*(?!\?(?:\s|$))\S")


@dataclass
class LoadReport:
    read: Counter[str] = field(default_factory=Counter)  # trajectories, by format
    skipped: list[tuple[Path, str]] = field(default_factory=list)  # what may hold a run, and why it is left out
    passed_over: list[tuple[Path, str]] = field(default_factory=list)  # no loss: no logs, and second logs of a run
    warnings: list[str] = field(default_factory=list)

    @property
    def unread(self) -> list[str]:
        """Why each file was skipped that could not be read. Each reason names its file."""
        return [reason for _, reason in self.skipped if reason.startswith((_DAMAGED, UNREADABLE))]


def load(
    paths: Sequence[Path],
    report: LoadReport,
    *,
    include_errored: bool = False,
    skip_damaged: bool = False,
    progress: Progress = iter,
) -> Iterator[Trajectory]:
    """Every trajectory under `paths`, one at a time and in a fixed order. Raises UserError, also for none at all."""
    settings = Settings(paths=tuple(paths), include_errored=include_errored, skip_damaged=skip_damaged)
    files = find_files(paths, lambda path, reason: report.skipped.append((path, reason)))
    neighbours, known = LoadedFiles(map(Path, files)), report.read.total()
    for path in progress(list(map(Path, files))):
        skipped = len(report.skipped)
        found = trajectories_in(path, files[str(path)].is_named, neighbours, report, settings)
        if skip_damaged:  # a file that is skipped must not have been taken in part
            whole = list(found)
            found = iter([] if LoadReport(skipped=report.skipped[skipped:]).unread else whole)
        yield from found
    if report.read.total() == known:
        raise nothing_left(paths, report)


def trajectories_in(
    path: Path, is_named: bool, neighbours: LoadedFiles, report: LoadReport, settings: Settings
) -> Iterator[Trajectory]:
    """If the file then is among `report.unread`, those that came are to be dropped."""
    formats: Counter[str] = Counter()
    try:
        for format_name, trajectory in _load_file(path, neighbours, report, settings.include_errored):
            formats[format_name] += 1
            yield trajectory
        report.read += formats
    except recognition.NotALog as error:
        if is_named:
            names = ", ".join(reader.name for reader in recognition.READERS)
            raise LogError(path, error.line, f"{error.cause} (formats: {names})") from None
        report.passed_over.append((path, NOT_A_LOG if error.line else error.cause))
    except LogError as error:
        is_foreign = isinstance(error, recognition.UnknownForm)
        if is_foreign and not is_named and (holder := _converted_log(path, neighbours)):
            report.passed_over.append((path, f"the same run as {holder}"))
            return
        if not settings.skip_damaged and (is_named or not is_foreign):
            is_alone = is_named and len(settings.paths) == 1
            raise UserError(str(error) if is_alone else f"{error}. {_WAY_ROUND}") from None
        report.skipped.append((path, f"{UNREADABLE if is_foreign else _DAMAGED}{error}"))


def _converted_log(path: Path, neighbours: LoadedFiles) -> Path | None:
    """For a log that we cannot read, what its harness has made of it."""
    try:
        trial = trial_of(path)
    except LogError:
        return None
    return neighbours.log_in(trial.logs) if trial else None


def _load_file(
    path: Path, neighbours: LoadedFiles, report: LoadReport, include_errored: bool
) -> Iterator[tuple[str, Trajectory]]:
    reader = neighbours.recognised(path)
    trial = None if reader is recognition.OWN_FORMAT else trial_of(path)
    if better := neighbours.better_log(path, reader, trial):
        report.passed_over.append((path, f"the same run as {better}"))
        return
    empty = True
    for item in recognition.read(reader, LogFile(path, report.warnings.append)):
        empty = False
        trajectory, failure = (item.trajectory, item.reason) if isinstance(item, Errored) else (item, None)
        if trial:
            trajectory, failure = _in_trial(trajectory, trial), failure or trial.failure
        if failure and not include_errored:
            report.skipped.append((path, f"errored rollout: {failure}"))
        elif all(turn.side and not turn.unread for turn in trajectory.turns):
            report.skipped.append((path, "no model reply"))
        else:
            yield reader.name, replace(trajectory, source=trajectory.source or str(path))
    if empty:
        report.skipped.append((path, "no model reply"))


def _in_trial(trajectory: Trajectory, trial: LoggedTrial) -> Trajectory:
    """With the id, the reward and the times that the trial's folder holds."""
    turns = trajectory.turns
    if len(trial.durations) == len(turns) and not trajectory.parent_session:
        turns = tuple(
            turn
            if turn.timing and turn.timing.duration is not None
            else replace(turn, timing=timing_of(turn.timing.started if turn.timing else None, duration=duration))
            for turn, duration in zip(turns, trial.durations, strict=True)
        )
    instance_id = None if trial.marker_wins and _has_marker(trajectory) else trial.instance_id
    reward = trajectory.reward if trial.reward is None else trial.reward
    rewards = dict(trial.rewards) if len(trial.rewards) > 1 else {}
    trajectory = replace(trajectory, turns=turns, instance_id=instance_id, reward=reward, rewards=rewards)
    return replace(trajectory, cut_short=trial.timed_out, task_set=trial.task_set)


def _has_marker(trajectory: Trajectory) -> bool:
    _, opening = next(trajectory.requests(), (None, []))
    return any(message.role == "user" and _TASK_MARKER.search(message.text) for message in opening)


def nothing_left(paths: Sequence[Path], report: LoadReport) -> UserError:
    skipped = [*report.skipped, *report.passed_over]
    headline = f"nothing to serve in {', '.join(map(str, paths))}"
    if not skipped:
        return UserError(f"{headline}: no files")
    counts = Counter(reason for _, reason in skipped)
    examples = {reason: path for path, reason in reversed(skipped)}
    lines = [
        f"  {examples[reason]}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in counts.most_common(_REASONS_SHOWN)
    ]
    if len(counts) > _REASONS_SHOWN:
        lines.append(f"  and more, for {len(counts) - _REASONS_SHOWN} other reasons")
    return UserError("\n".join([f"{headline}. Skipped:", *lines]))
