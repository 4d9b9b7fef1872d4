"""The recordings that a sweep plays, and that `rescore` hands to scorers."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.catalog.folders import find_files
from replay_service.catalog.records import Recording
from replay_service.catalog.store import Catalog
from replay_service.experiments.sweep_folder import Planned, Sweep, SweepFolder
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory


class Recordings:
    """The recorded attempts of each task. Sub-agents' runs are part of their parents', and no trials."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.attempts: dict[str, dict[int, Recording]] = {}
        for entry in catalog.recordings():
            if entry.is_attempt:
                self.attempts.setdefault(entry.name, {})[entry.attempt] = entry

    def trajectory(self, instance: str, attempt: int) -> Trajectory:
        return self._catalog.trajectory(self.attempts[instance][attempt])

    def sha256(self) -> str:
        """Of what is served, whichever file it was read from."""
        digest = hashlib.sha256()
        for entry in self._catalog.recordings():
            trajectory = replace(self._catalog.trajectory(entry), source=None, rewards={}, task_set=None)
            digest.update(jsontext.dumps_struct([entry.name, entry.attempt, trajectory]))
        return digest.hexdigest()

    def holds(self, planned: Planned) -> bool:
        attempts = self.attempts.get(planned.instance, {})
        if planned.attempt is None or planned.attempt not in attempts:
            return planned.attempt is None and bool(attempts)
        return planned.source in (None, self.trajectory(planned.instance, planned.attempt).source)


def model_seconds(trajectory: Trajectory) -> float | None:
    """None unless the log has the time of every call."""
    durations = [turn.timing.duration if turn.timing else None for turn in trajectory.turns]
    return None if None in durations else sum(filter(None, durations))


def files_sha256(settings: Settings) -> dict[str, str]:
    return {str(path): _sha256_of(path) for path in _files(settings)}


def are_those_of(sweep: Sweep, folder: SweepFolder, recordings: Recordings, warn: Callable[[str], None]) -> bool:
    """Whether the sweep began with these. A corrected reader makes other recordings of the same files."""
    if recordings.sha256() == sweep.recordings_sha256:
        return True
    began, known = folder.settings_file.stat().st_mtime, sweep.files_sha256
    if any(_sha256_of(Path(path)) != digest for path, digest in known.items()):
        return False
    if any(path.stat().st_mtime > began for path in _files(sweep.settings) if str(path) not in known):
        return False
    if not all(map(recordings.holds, sweep.trials)):
        return False
    if not known:
        warn("this release reads the recordings differently, but their files are older than the sweep: going on")
    return True


def _files(settings: Settings) -> list[Path]:
    return list(map(Path, find_files(settings.paths, lambda path, reason: None)))


def _sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
