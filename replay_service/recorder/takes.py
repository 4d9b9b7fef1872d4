"""A test's own recording: whether this run records it, and how it is saved."""

import fcntl
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, cast, get_args

from replay_service.catalog.recognition import OWN_FORMAT
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.files.records import LogFile, quietly
from replay_service.recorder.merging import merged
from replay_service.recorder.redaction import redacted_trajectory
from replay_service.recorder.tidying import tidied
from replay_service.secrets import Secrets
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory

RecordMode = Literal["once", "new", "all", "none"]

_OVERRIDE = "REPLAY_RECORD"  # `pytest --replay-record` sets it


class Take:
    """One run of a test with a mode. The service records to a draft, which only `save` puts in the file's place."""

    def __init__(self, path: Path, mode: str, settings: Settings) -> None:
        self.path, self.settings = path.resolve(), settings
        asked = _checked(mode, "record=")
        self._mode = _checked(os.environ.get(_OVERRIDE) or asked, _OVERRIDE)
        self._stamp = self._current_stamp()
        exists = self._stamp is not None
        self.replays = exists and self._mode != "all"
        self.records = self._mode in ("new", "all") or (self._mode == "once" and not exists)
        self.is_spoiled = False  # its test failed
        if not (self.replays or self.records):
            raise UserError(f"{path} does not exist, and the mode is `none`: record it with --replay-record once")
        if self.records and not settings.upstream:
            raise UserError(f"recording {path} needs upstream=URL, the provider's base URL")
        if self.records and exists and not _is_ours(self.path):
            raise UserError(f"{path} is no {recording.FORMAT} file, so it is not recorded over: `import` it first")
        self._replayed = _read(self.path) if self.records and self.replays else []

    def save(self, draft: Path) -> None:
        fresh = _read(draft)
        if not fresh and not self.replays:
            warnings.warn(f"no call was answered by the upstream, so {self.path} was not written", stacklevel=1)
            return
        with _locked(self.path.parent):
            # Under xdist, another test may have written the same file meanwhile.
            is_kept = self._current_stamp() is not None and (self.replays or self._current_stamp() != self._stamp)
            kept = _read(self.path) if is_kept else []
            secrets = Secrets.of(self.settings)
            runs = merged([redacted_trajectory(run, secrets) for run in kept], fresh, self._replayed)
            if sum(len(run.turns) for run in runs) == sum(len(run.turns) for run in kept):
                return
            recording.write_readable(self.path, tidied(runs, self.settings))

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns


OPEN_TAKES: set[Take] = set()  # a failing test raises nothing in its fixtures, so the pytest plugin spoils these


def _checked(mode: str, source: str) -> RecordMode:
    if mode not in get_args(RecordMode):
        raise UserError(f"{source} must be one of {', '.join(get_args(RecordMode))}, not {mode!r}")
    return cast(RecordMode, mode)


def _is_ours(path: Path) -> bool:
    """Also if it is empty or damaged, as by a merge conflict: `all` is the way out of that."""
    head = quietly(path).head(200) if path.is_file() else None
    return head is not None and (not head.strip() or re.search(OWN_FORMAT.marks, head) is not None)


def _read(path: Path) -> list[Trajectory]:
    return [run for _, run in recording.read_with_ids(LogFile(path, warnings.warn)) if run.turns]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
