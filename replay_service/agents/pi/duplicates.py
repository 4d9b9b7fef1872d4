"""pi writes a run twice: as a session file, and as the event log of `--mode json`."""

import re
from pathlib import Path

from replay_service.agents.common.reader import Reader
from replay_service.agents.pi import log
from replay_service.agents.profile import LoggedTrial, Neighbours
from replay_service.files.records import LogError, quietly

_HEADER = re.compile(rb'^\W*"type":\s*"session"\s*,[^{}]*?"id":\s*"([^"]+)"', re.MULTILINE)


def better_log(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    """The event log has the raw arguments, but only the session file has all of a resumed session."""
    if reader is not log.READER or (session := _session_id(path)) is None:
        return None
    others = [other for other in neighbours.grouped(_session_id)[session] if other != path]
    if not others or not (own := _replies(path, neighbours)):
        return None
    is_events = log.is_event_log(quietly(path))
    for other in others:
        theirs = _replies(other, neighbours)
        covered = own < theirs if is_events else own <= theirs
        if covered and log.is_event_log(quietly(other)) != is_events:
            return other
    return None


def _session_id(path: Path) -> bytes | None:
    try:
        header = _HEADER.search(quietly(path).head(16384))
    except LogError:
        return None
    return header[1] if header else None


def _replies(path: Path, neighbours: Neighbours) -> set[object]:
    """A session id alone proves nothing, as a harness can choose it. The time of each request does."""
    return {
        (run.session, turn.timing and turn.timing.started, turn.text, tuple(call.id for call in turn.calls))
        for run in neighbours.runs_in(path)
        for turn in run.turns
    }
