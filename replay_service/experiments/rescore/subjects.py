"""What `rescore` scores: a sweep's saved trials or recorded trajectories, as the plain dicts that scorers get."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from replay_service import jsontext
from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.recordings import Recordings, are_those_of
from replay_service.experiments.sweep_folder import Sweep, SweepFolder, Trial
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

Warn = Callable[[str], None]


class Subject(msgspec.Struct, kw_only=True):
    """These fields go to the output as they are."""

    number: int
    concurrency: int | None = None
    instance: str
    attempt: int | None
    status: str | None = None
    error: str | None = None
    exit_code: int | None = None
    verify_exit_code: int | None = None
    reward: float | None = None


Subjects = Iterator[tuple[Subject, dict[str, Any]]]


def subjects_in(source: Path, cleanup: ExitStack, warn: Warn) -> Subjects:
    """Whatever is wrong with the source is raised here, before the first is taken."""
    folder = SweepFolder(source)
    if not folder.settings_file.exists():
        loaded = LoadReport()
        recordings = Recordings(cleanup.enter_context(Catalog.of(Settings(paths=(source,)), loaded)))
        if loaded.skipped or loaded.warnings:
            counts = f"{len(loaded.skipped)} skipped files or rollouts and {len(loaded.warnings)} warnings"
            warn(f"the recordings loaded with {counts}: `replay-service inspect` lists them")
        return _recorded(recordings)
    sweep = folder.sweep()
    if missing := len(sweep.trials) * len(sweep.levels) - sum(1 for _ in folder.trials(sweep)):
        raise UserError(f"the sweep in {source} lacks {missing} trials: finish it with `sweep --resume`")
    known = _recordings_of(sweep, folder, cleanup, warn)
    return (_swept(folder, trial, known) for trial in folder.trials(sweep))


def _recordings_of(sweep: Sweep, folder: SweepFolder, cleanup: ExitStack, warn: Warn) -> Recordings | None:
    try:
        recordings = Recordings(cleanup.enter_context(Catalog.of(sweep.settings, LoadReport())))
        if are_those_of(sweep, folder, recordings, warn):
            return recordings
        cause = "they have changed"
    except UserError as error:
        cause = str(error)
    warn(f"the sweep's recordings are not at hand, so `trajectory`, `prompt` and `reply` are None: {cause}")
    return None


def _recorded(recordings: Recordings) -> Subjects:
    entries = (entry for attempts in recordings.attempts.values() for entry in attempts.values())
    for number, entry in enumerate(entries):
        trajectory = recordings.trajectory(entry.name, entry.attempt)
        subject = Subject(number=number, instance=entry.name, attempt=entry.attempt, reward=trajectory.reward)
        yield subject, _plain(subject, trajectory, directory=None, log=None, calls=[])


def _swept(folder: SweepFolder, trial: Trial, recordings: Recordings | None) -> tuple[Subject, dict[str, Any]]:
    subject = msgspec.convert(trial, Subject, from_attributes=True)
    trajectory = None
    if recordings and (trial.attempt is not None or len(recordings.attempts.get(trial.instance, {})) == 1):
        trajectory = recordings.trajectory(
            trial.instance, min(recordings.attempts.get(trial.instance, {})) if trial.attempt is None else trial.attempt
        )
    directory, log = (path and str(folder.path / path) for path in (trial.directory, trial.log))
    calls = [] if trial.calls_shared else trial.calls
    return subject, _plain(subject, trajectory, directory=directory, log=log, calls=calls)


def _plain(subject: Subject, trajectory: Trajectory | None, **more: Any) -> dict[str, Any]:
    replies = [turn.text for turn in trajectory.turns if not turn.side] if trajectory else []
    fields = {
        **msgspec.structs.asdict(subject),
        "prompt": trajectory and prompt_of(trajectory),
        "reply": replies[-1] if replies else None,
        "trajectory": trajectory,
        **more,
    }
    plain: dict[str, Any] = jsontext.loads(jsontext.dumps_struct(fields))
    return plain
