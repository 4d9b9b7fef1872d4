"""Brings a catalog up to date with the files, and reads only those that may have changed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from replay_service.agents import trial_of
from replay_service.catalog import recognition
from replay_service.catalog.folders import FoundFile, find_files
from replay_service.catalog.load import LoadReport, trajectories_in
from replay_service.catalog.neighbours import LoadedFiles
from replay_service.catalog.records import Source
from replay_service.files.records import LogError
from replay_service.identity import digest
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

if TYPE_CHECKING:
    from replay_service.catalog.store import Catalog

_READERS = {reader.name: reader for reader in recognition.READERS}


class Sync:
    """One pass over the files. Raises UserError."""

    def __init__(self, catalog: "Catalog", settings: Settings, report: LoadReport) -> None:
        self._catalog, self._settings = catalog, settings
        self.report = report  # of the files that this pass reads
        self.read = self.removed = self.unread = 0  # files. `unread` also counts those of earlier passes

    def run(self, retries: bool = True, in_steps: bool = False) -> None:
        """`retries`: also read the unchanged files that failed. `in_steps`: a kill keeps what was done by then."""
        catalog, report = self._catalog, self.report
        with catalog.changing():  # first, so that an older listing never undoes another process's change
            files = find_files(self._settings.paths, lambda path, reason: report.skipped.append((path, reason)))
            unlisted = len(report.unread)  # folders, mostly
            if kept := self._settings.catalog:
                files = {name: file for name, file in files.items() if not _is_part_of(kept, name)}
            known = catalog.sources()
            changed = {name for name, file in files.items() if name not in known or known[name].stamp != file.stamp}
            changed |= known.keys() - files.keys()
            failed = {name for name, source in known.items() if source.is_unread}
            if changed or (failed and retries):
                neighbours = LoadedFiles(map(Path, files))
                stale = changed | failed | _affected(changed, known, neighbours)
                for name in stale & known.keys():
                    catalog.remove(Path(name))
                    del known[name]
                for name in filter(stale.__contains__, files):
                    known[name] = self._add(Path(name), files[name], neighbours)
                    self.read += 1
                    if in_steps:
                        catalog.save_progress()
                self.removed = len(stale) - self.read
        self.unread = unlisted + sum(source.is_unread for source in known.values())

    def _add(self, path: Path, file: FoundFile, neighbours: LoadedFiles) -> Source:
        report, has_parent = self.report, False

        def noted(trajectories: Iterable[Trajectory]) -> Iterator[Trajectory]:
            nonlocal has_parent
            for trajectory in trajectories:
                has_parent |= bool(trajectory.parent_session)
                yield trajectory

        skipped, passed_over = len(report.skipped), len(report.passed_over)
        self._catalog.add(path, noted(trajectories_in(path, file.is_named, neighbours, report, self._settings)))
        source = Source(file.stamp, is_unread=bool(LoadReport(skipped=report.skipped[skipped:]).unread))
        is_no_log = len(report.passed_over) > passed_over and not neighbours.is_recognised(path)
        if source.is_unread:
            self._catalog.remove(path)  # it must not be served in part
        elif not is_no_log:
            reader = neighbours.recognised(path)
            source.reader, source.setting = reader.name, _setting_of(path, reader.name, neighbours)
            source.folder = _folder_read_with(path, reader.name, has_parent)
        self._catalog.note(path, source)
        return source


def _affected(changed: set[str], known: dict[str, Source], neighbours: LoadedFiles) -> set[str]:
    """The unchanged logs that must be read again because of the changed files."""
    if not changed or not known:
        return set()
    folders = {str(folder) for name in changed for folder in Path(os.path.realpath(name)).parents}
    others = {name: source for name, source in known.items() if source.reader and name not in changed}
    return {
        name
        for name, source in others.items()
        if source.folder in folders or _setting_of(Path(name), source.reader, neighbours) != source.setting
    }


def _is_part_of(catalog: Path, name: str) -> bool:
    return name.rpartition("/")[2].startswith(catalog.name) and Path(name).resolve() in [
        Path(f"{catalog.resolve()}{suffix}") for suffix in ("", "-wal", "-shm", "-lock", "-draft")
    ]


def _setting_of(path: Path, reader_name: str, neighbours: LoadedFiles) -> int:
    """A digest of what other files say about this one: its trial, or a better log of its run."""
    if (reader := _READERS[reader_name]) is recognition.OWN_FORMAT:
        return 0
    try:
        return digest(repr(trial_of(path) or neighbours.better_log(path, reader, None)))
    except LogError:
        return 0


def _folder_read_with(path: Path, reader_name: str, has_parent: bool) -> str | None:
    """The folder whose other files belong to the same run, if the log is of such a kind."""
    if (reader := _READERS[reader_name]) is recognition.OWN_FORMAT:
        return None
    folder = path.resolve().parent
    try:
        if trial := trial_of(path):
            return str(trial.logs.parent)
    except LogError:
        return str(folder)
    return str(folder) if reader.converted or reader.part_names or has_parent else None
