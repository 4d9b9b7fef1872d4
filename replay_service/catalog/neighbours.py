"""Finds second logs of one run, which would otherwise load as a second attempt."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from replay_service.agents import PROFILES
from replay_service.agents.common.reader import Reader
from replay_service.agents.profile import LoggedTrial
from replay_service.catalog import recognition
from replay_service.files.records import LogError, quietly
from replay_service.trajectory import Trajectory

_REMEMBERED_FILES = 4


def _folder_of(path: Path) -> Path:
    return path.parent.resolve()


class LoadedFiles:
    """A damaged file stands in for no other here, and reports itself when its turn comes."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = set(files)
        self._groups: dict[object, dict[object, list[Path]]] = {}
        self._readers: dict[Path, Reader | None] = {}
        self._remembered_runs = lru_cache(_REMEMBERED_FILES)(self._read)

    def __contains__(self, path: Path) -> bool:
        return path in self._files

    def better_log(self, path: Path, reader: Reader, trial: LoggedTrial | None) -> Path | None:
        """Another of the files that holds the same run, and holds it better."""
        found = (profile.better_log(path, reader, trial, self) for profile in PROFILES if profile.better_log)
        return next(filter(None, found), None)

    def log_in(self, folder: Path) -> Path | None:
        """One of the files right in `folder` that holds a run."""
        return next((log for log in self.grouped(_folder_of).get(folder, ()) if self.runs_in(log)), None)

    def grouped(self, key: Callable[[Path], object]) -> Mapping[object, list[Path]]:
        if key not in self._groups:
            self._groups[key] = defaultdict(list)
            for path in sorted(self._files):
                self._groups[key][key(path)].append(path)
        return self._groups[key]

    def recognised(self, path: Path) -> Reader:
        """As `recognition.recognise`, which may parse the whole file, and so runs once for each log."""
        reader = self._readers[path] = self._readers.get(path) or recognition.recognise(path)
        return reader

    def is_recognised(self, path: Path) -> bool:
        return self._readers.get(path) is not None

    def reader_of(self, path: Path) -> Reader | None:
        if path not in self._readers:
            try:
                self.recognised(path)
            except LogError:
                self._readers[path] = None
        return self._readers[path]

    def runs_in(self, path: Path) -> list[Trajectory]:
        reader = self.reader_of(path)
        return self._remembered_runs(path, reader) if reader else []

    @staticmethod
    def _read(path: Path, reader: Reader) -> list[Trajectory]:
        try:
            items = list(recognition.read(reader, quietly(path)))
        except LogError:
            return []
        return [item for item in items if isinstance(item, Trajectory) and item.turns]
