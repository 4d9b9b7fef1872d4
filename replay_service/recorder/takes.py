"""A test's own recording: whether this run records it, and how it is saved."""

import fcntl
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, cast, get_args

from msgspec.structs import replace

from replay_service.catalog.recognition import OWN_FORMAT
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.files.records import LogFile, quietly
from replay_service.recorder.merging import merged
from replay_service.recorder.redaction import redacted_trajectory
from replay_service.recorder.tidying import in_order_made, without_chance
from replay_service.secrets import Secrets
from replay_service.settings import Settings
from replay_service.trajectory import Trajectory, Turn

RecordMode = Literal["once", "new", "all", "none"]

_OVERRIDE = "REPLAY_RECORD"  # `pytest --replay-record` sets it
_OF_TEST = "test:"  # starts the `source` of a run in a file that several tests may share


class Take:
    """One run of a test with a mode. The service records to a draft, which only `save` puts in the file's place.

    In a file that tests share, each `test` has its own runs. A mode that `is_asked` overrides the environment.
    Runs that name no test are anyone's, so `all` drops them only if `all_tests_run`.
    A file that `may_be_missing` is no error until a call needs it.
    """

    def __init__(
        self,
        path: Path,
        mode: str,
        settings: Settings,
        *,
        test: str | None = None,
        all_tests_run: bool = True,
        is_asked: bool = False,
        may_be_missing: bool = False,
    ) -> None:
        self.path, self.settings = path.resolve(), settings
        self._all_tests_run, self._may_be_missing = all_tests_run, may_be_missing
        self._source = test and _OF_TEST + Secrets.of(settings).removed(test)
        self._mode, self._reason = _mode_in_force(_checked(mode, "record="), is_asked)
        self._stamp = self._current_stamp()
        exists = self._stamp is not None
        self._is_foreign = exists and not _is_ours(self.path)  # written by hand, or an agent's log
        if self._is_foreign and mode in ("once", "none"):  # it stays when a whole suite is recorded again
            self._mode = "none"
        self.replays = exists and self._mode != "all"
        self.records = self._mode in ("new", "all") or (self._mode == "once" and not exists)
        self.teardown_began = math.inf  # Unix time
        self.is_spoiled = False  # its test failed
        self.is_partial = False  # some of the tests that it serves do not run, or not to their end
        if not (self.replays or self.records or may_be_missing):
            raise UserError(self.why_missing())
        if self.records and self._is_foreign:
            raise UserError(f"{path} is no {recording.FORMAT} file, so it is not recorded over: `import` it first")
        runs = _read(self.path) if self.replays and (self.records or (test and not self._is_foreign)) else []
        named = [run for run in runs if _test_of(run) == self._source]
        self._replayed = named or [run for run in runs if not (test and _test_of(run))]
        if self._replayed and not named:  # what it adds belongs with these
            self._source = test and ""
        self._is_shared = len(self._replayed) < len(runs)
        if self.records and not self._replayed:
            self.replays = False

    def why_missing(self) -> str:
        return f"{self.path} does not exist, and {self._reason}: record it with the mode `once`"

    def how_to_accept(self) -> str:
        action = f"edit {self.path}" if self._is_foreign else f"record {self.path} again: --replay-record all"
        return f"If the change is meant, {action}"

    def spoil(self) -> None:
        """It will not be saved, and may lack calls."""
        self.is_spoiled = self.is_partial = True

    def to_replay(self, folder: Path) -> Path:
        """The file, or a copy of this test's part in `folder`. A test that has no part replays it all."""
        if not (self._is_shared and self._replayed):
            return self.path
        recording.write(folder / "own.jsonl", self._replayed)
        return folder / "own.jsonl"

    def save(self, draft: Path) -> None:
        fresh = in_order_made(map(self._with_teardown_marked, _read(draft)), self.settings)
        if not (fresh or self.replays or self._may_be_missing):
            warnings.warn(f"no call was answered by the upstream, so {self.path} was not written", stacklevel=1)
            return
        if not fresh and self._stamp is None:
            return
        with _locked(self.path.parent):
            secrets = Secrets.of(self.settings)
            before = [redacted_trajectory(run, secrets) for run in self._runs_in_file()]
            before = [run for run in before if self._mode != "all" or self._outlasts_all(run, fresh)]
            others, kept = ([run for run in before if self._owns(run) == is_own] for is_own in (False, True))
            own = merged(kept, [replace(run, source=self._source or None) for run in fresh], self._replayed)
            if self._mode != "all" and sum(len(run.turns) for run in own) == sum(len(run.turns) for run in kept):
                return
            if runs := [replace(run, source=_test_of(run) or None) for run in sorted([*others, *own], key=_test_of)]:
                recording.write_readable(self.path, without_chance(runs, self.settings))
            else:  # the test makes no call any more
                self.path.unlink(missing_ok=True)

    def _with_teardown_marked(self, run: Trajectory) -> Trajectory:
        def marked(turn: Turn) -> Turn:
            return replace(turn, in_teardown=((turn.timing and turn.timing.started) or 0) > self.teardown_began)

        return replace(run, turns=tuple(map(marked, run.turns)))

    def _runs_in_file(self) -> list[Trajectory]:
        try:
            return _read(self.path) if self._current_stamp() else []
        except UserError:  # `all` is the way out of a merge conflict
            if self._mode != "all":
                raise
            return []

    def _owns(self, run: Trajectory) -> bool:
        return self._source is None or _test_of(run) == self._source

    def _outlasts_all(self, run: Trajectory, fresh: list[Trajectory]) -> bool:
        if self._source and _test_of(run):
            return not self._owns(run)
        if self.is_partial or not self._all_tests_run:
            return not any(run.first_request() == new.first_request() for new in fresh)
        return self._source is None and self._current_stamp() != self._stamp  # another process has just written it

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns


OPEN_TAKES: set[Take] = set()  # a failing test raises nothing in its fixtures, so the pytest plugin spoils these


def _test_of(run: Trajectory) -> str:
    return run.source if run.source and run.source.startswith(_OF_TEST) else ""


def _mode_in_force(mode: RecordMode, is_asked: bool) -> tuple[RecordMode, str]:
    """With the reason, in case that it is `none`."""
    if not is_asked and (override := os.environ.get(_OVERRIDE)):
        mode = _checked(override, _OVERRIDE)
    elif not is_asked and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        return "none", "CI is set, so nothing is recorded unless --replay-record or --record asks for it"
    return mode, "the mode is `none`"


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
