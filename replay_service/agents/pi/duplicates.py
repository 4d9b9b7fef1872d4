"""pi writes a run twice: as a session file, and as the event log of `--mode json`."""

import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from weakref import WeakKeyDictionary

from replay_service.agents.common.reader import Reader
from replay_service.agents.pi import log
from replay_service.agents.profile import LoggedTrial, Neighbours
from replay_service.files.records import LogError, quietly

_HEADER = re.compile(rb'^\W*"type":\s*"session"\s*,[^{}]*?"id":\s*"([^"]+)"', re.MULTILINE)
# For each load and session id, the better log of each file. A harness may give all its runs one id.
_SETTLED: WeakKeyDictionary[Neighbours, dict[bytes, dict[Path, Path]]] = WeakKeyDictionary()


def better_log(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    if reader is not log.READER or (session := _session_id(path)) is None:
        return None
    settled = _SETTLED.setdefault(neighbours, {})
    if session not in settled:
        settled[session] = _better_logs(neighbours.grouped(_session_id)[session], neighbours)
    return settled[session].get(path)


def _better_logs(paths: list[Path], neighbours: Neighbours) -> dict[Path, Path]:
    """The event log has the raw arguments, but only the session file has all of a resumed session."""
    is_events = {path: _is_event_log(path) for path in paths} if len(paths) > 1 else {}
    if len(set(is_events.values())) < 2:
        return {}
    replies = {path: _replies(path, neighbours) for path in paths}
    holders: defaultdict[tuple[bool, Hashable], list[Path]] = defaultdict(list)
    for path, own in replies.items():
        for reply in own:
            holders[is_events[path], reply].append(path)
    better = {}
    for path, own in replies.items():
        for other in min((holders[not is_events[path], reply] for reply in own), key=len, default=[]):
            if own < replies[other] if is_events[path] else own <= replies[other]:
                better[path] = other
                break
    return better


def _session_id(path: Path) -> bytes | None:
    try:
        header = _HEADER.search(quietly(path).head(16384))
    except LogError:
        return None
    return header[1] if header else None


def _is_event_log(path: Path) -> bool:
    """A damaged file reports itself when its turn comes."""
    try:
        return log.is_event_log(quietly(path, one_record_a_line=True))
    except LogError:
        return False


def _replies(path: Path, neighbours: Neighbours) -> set[Hashable]:
    """A session id alone proves nothing, as a harness can choose it. The time of each request does."""
    return {
        hash((run.session, turn.timing and turn.timing.started, turn.text, tuple(call.id for call in turn.calls)))
        for run in neighbours.runs_in(path)
        for turn in run.turns
    }
