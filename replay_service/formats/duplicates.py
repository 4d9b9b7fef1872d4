"""Finds second logs of one run, which would otherwise load as a second attempt."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from replay_service.formats import pi, registry
from replay_service.formats.jobs import Trial
from replay_service.formats.logfile import LogError
from replay_service.formats.reader import Reader
from replay_service.trajectory import Trajectory

_PI_HEADER = re.compile(rb'^\W*"type":\s*"session"\s*,[^{}]*?"id":\s*"([^"]+)"', re.MULTILINE)


class Duplicates:
    def __init__(self, files: Iterable[Path]) -> None:
        self._files = set(files)
        self._by_agent_folder: dict[Path, list[Path]] = defaultdict(list)
        self._pi_sessions: dict[bytes | None, list[Path]] | None = None
        for path in sorted(self._files):
            folder = path.parent.resolve()
            for ancestor in (folder, *folder.parents):
                if ancestor.name == "agent":
                    self._by_agent_folder[ancestor].append(path)

    def better_log(self, path: Path, reader: Reader, trial: Trial | None) -> Path | None:
        """Another of the files that holds the same run, and holds it better."""
        if reader is pi.READER:
            return self._better_pi_log(path)
        return None

    def _better_pi_log(self, path: Path) -> Path | None:
        """The event log has the raw arguments, but only the session file has all of a resumed session."""
        if self._pi_sessions is None:
            self._pi_sessions = defaultdict(list)
            for file in sorted(self._files):
                self._pi_sessions[_pi_session(file)].append(file)
        session = _pi_session(path)
        others = [other for other in self._pi_sessions[session] if other != path] if session else []
        if not others or not (own := _replies(path)):
            return None
        is_events = pi.is_event_log(registry.quietly(path))
        for other in others:
            theirs = _replies(other)
            covered = own < theirs if is_events else own <= theirs
            if covered and pi.is_event_log(registry.quietly(other)) != is_events:
                return other
        return None


def _pi_session(path: Path) -> bytes | None:
    try:
        header = _PI_HEADER.search(registry.quietly(path).head(16384))
    except LogError:
        return None
    return header[1] if header else None


def _runs(path: Path, but_not: tuple[Reader, ...] = ()) -> list[Trajectory]:
    """None from a damaged file: it stands in for no other, and reports itself when its turn comes."""
    try:
        reader = registry.recognise(path)
        items = [] if reader in but_not else list(registry.read(reader, registry.quietly(path)))
    except LogError:
        return []
    return [item for item in items if isinstance(item, Trajectory) and item.turns]


def _replies(path: Path) -> set[object]:
    """A session id alone proves nothing, as a harness can choose it. The time of each request does."""
    return {
        (run.session, turn.timing and turn.timing.started, turn.text, tuple(call.id for call in turn.calls))
        for run in _runs(path)
        for turn in run.turns
    }
