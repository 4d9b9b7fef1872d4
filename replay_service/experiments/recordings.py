"""The recordings that a sweep plays, and that `rescore` hands to scorers."""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.experiments.sweep_folder import SweepSettings
from replay_service.library.entries import Entry
from replay_service.library.index import Library, Selection
from replay_service.library.load import LoadReport, load
from replay_service.trajectory import Trajectory


class Recordings:
    """The recorded attempts of each task. Sub-agents' runs are part of their parents', and no trials."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.attempts: dict[str, dict[int, Entry]] = {}
        for entry in library.entries:
            if entry.is_attempt:
                self.attempts.setdefault(entry.name, {})[entry.attempt] = entry

    def trajectory(self, instance: str, attempt: int) -> Trajectory:
        return self._library.trajectory(self.attempts[instance][attempt].number)

    def sha256(self) -> str:
        """Of what is served, whichever file it was read from."""
        digest = hashlib.sha256()
        for entry in self._library.entries:
            trajectory = replace(self._library.trajectory(entry.number), source=None)
            digest.update(jsontext.dumps_struct([entry.name, entry.attempt, trajectory]))
        return digest.hexdigest()


def open_library(settings: SweepSettings, report: LoadReport) -> Library:
    paths = [Path(path) for path in settings.paths]
    trajectories = load(paths, report, include_errored=settings.include_errored, skip_damaged=settings.skip_damaged)
    return Library(trajectories, Selection(settings.tasks, settings.excluded_tasks, settings.task_pattern))
