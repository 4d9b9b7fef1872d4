"""Collects the results that a harness leaves in a folder, while it runs."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from replay_service.agents import PROFILES
from replay_service.agents.common.harness import TrialResult
from replay_service.files.records import LogError

_HARNESSES = [profile.harness for profile in PROFILES if profile.harness]
_BY_FILE_NAME = {name: harness for harness in _HARNESSES for name in harness.result_files}


def recorded_result(log: str | None) -> TrialResult | None:
    """What the harness noted of the trial whose log this is."""
    try:
        found = (harness.result_of_log(Path(log)) for harness in _HARNESSES if log and harness.result_of_log)
        return next(filter(None, found), None)
    except LogError:
        return None


def recorded_results(paths: Iterable[Path]) -> list[TrialResult]:
    """All that harnesses left among the recordings, also of trials that have no log."""
    results = []
    for path in paths:
        if path.is_dir():
            results += ResultFinder(path).new_results(final=True)
        elif harness := _BY_FILE_NAME.get(path.name):
            with suppress(LogError):  # loading has reported it
                results += harness.results_in(path)
    return results


class ResultFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._given: set[str] = set()
        self._trial_folders: set[Path] = set()
        self._read: dict[Path, tuple[int, int]] = {}  # the size and the time of each file, when it was last read
        self.unreadable: list[str] = []

    @property
    def has_found_any(self) -> bool:
        return bool(self._given)

    def new_results(self, final: bool) -> list[TrialResult]:
        """While the harness runs, a file may be half written, and a trial that errored may be tried again."""
        found = []
        for parent, folders, files in os.walk(self._folder):
            folder = Path(parent)
            for name in sorted(_BY_FILE_NAME.keys() & files):
                found += [r for r in self._results_in(folder / name, final) if final or r.reward is not None]
            # A trial's own files may hold anything, a result too.
            is_trial = folder in self._trial_folders or {"agent", "verifier"} <= set(folders)
            folders[:] = [] if is_trial else sorted(folders)
        found = [result for result in found if result.id not in self._given]
        self._given.update(result.id for result in found)
        return found

    def _results_in(self, path: Path, final: bool) -> list[TrialResult]:
        try:
            status = path.stat()
            if not final and self._read.get(path) == (status.st_size, status.st_mtime_ns):
                return []
            self._read[path] = status.st_size, status.st_mtime_ns
            results = _BY_FILE_NAME[path.name].results_in(path)
        except (LogError, OSError) as error:
            self.unreadable += [str(error)] if final else []
            return []
        self._trial_folders.update(result.folder for result in results if result.logs)
        return results
