"""From recordings to a sweep's trials."""

import hashlib
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.prompts import prompt_of
from replay_service.experiments.sweep_folder import Planned, Settings
from replay_service.formats.load import LoadReport, load
from replay_service.matching.library import Library, Selection
from replay_service.matching.recording import Entry
from replay_service.trajectory import Trajectory


class Recordings:
    """The recorded attempts of each task. Sub-agents' runs are part of their parents', and no trials."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.attempts: dict[str, list[Entry]] = {}
        for entry in library.entries:
            if not entry.is_sub_agent:
                self.attempts.setdefault(entry.name, []).append(entry)

    def trajectory(self, instance: str, attempt: int) -> Trajectory:
        return self._library.trajectory(self.attempts[instance][attempt].number)

    def sha256(self) -> str:
        """Of what is served, whichever file it was read from."""
        digest = hashlib.sha256()
        for entry in self._library.entries:
            trajectory = replace(self._library.trajectory(entry.number), source=None)
            digest.update(jsontext.dumps_struct([entry.name, entry.attempt, trajectory]))
        return digest.hexdigest()


def open_library(settings: Settings, report: LoadReport) -> Library:
    trajectories = load([Path(path) for path in settings.paths], report, include_errored=settings.include_errored)
    return Library(trajectories, Selection(settings.tasks, settings.excluded_tasks, settings.task_pattern))


def plan(settings: Settings, recordings: Recordings) -> list[Planned]:
    trials: list[Planned] = []
    for instance, attempts in islice(recordings.attempts.items(), settings.n_tasks):
        if settings.job and instance.splitlines() != [instance]:
            raise UserError(f"the id {instance!r} does not fit on one line of a task list: use --exclude-task")
        for entry in _chosen(settings, attempts):
            if settings.job:
                trials.append(Planned(len(trials), instance, None, None, True))
            else:
                has_prompt = prompt_of(recordings.trajectory(instance, entry.attempt)) is not None
                trials.append(Planned(len(trials), instance, entry.attempt, entry.turns, has_prompt))
    return trials


def _chosen(settings: Settings, attempts: Sequence[Entry]) -> Sequence[Entry]:
    return list(islice(cycle(attempts), settings.attempts or (1 if settings.job else len(attempts))))
