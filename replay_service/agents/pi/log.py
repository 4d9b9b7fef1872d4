"""pi's session files and `--mode json` event logs, both brought to one list of session entries."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig
from replay_service.agents.pi.context import PiContext, SessionEntry
from replay_service.files.records import LogFile
from replay_service.trajectory import Trajectory

_VERSION = 3
_EVENTS = ("agent_start", "message_end")


def is_event_log(file: LogFile) -> bool:
    for record in file.records():
        if record.get("type") in (*_EVENTS, "message"):
            return bool(record["type"] != "message")
    return False


class _PiSession:
    """The records under one `session` header."""

    def __init__(self, line: int | None, header: dict[str, Any]) -> None:
        self.session = header.get("id")
        self.entries = [SessionEntry(line, 0, header)]
        self._is_events = False
        self._is_in_reply = self._has_gap = False
        self._deltas: dict[int, list[str]] = defaultdict(list)

    def take(self, line: int | None, record: dict[str, Any]) -> None:
        kind = record.get("type")
        self._is_events = self._is_events or kind in _EVENTS
        entry = self._entry_of_event(record) if self._is_events else record
        if entry is not None:
            # Version 1 has no ids, and names an entry by its position.
            self.entries.append(SessionEntry(line, entry.get("id", len(self.entries)), entry, self._has_gap))
            self._has_gap = False

    def _entry_of_event(self, event: dict[str, Any]) -> dict[str, Any] | None:
        match event.get("type"):
            case "message_start" | "turn_start":
                self._has_gap = self._has_gap or self._is_in_reply
                self._is_in_reply = dig(event, "message", "role") == "assistant"
                self._deltas.clear()
            case "message_update":
                update = event.get("assistantMessageEvent") or {}
                if update.get("type") == "toolcall_delta":
                    self._deltas[update["contentIndex"]].append(update["delta"])
            case "message_end":
                self._is_in_reply = False
                raw = {index: "".join(pieces) for index, pieces in self._deltas.items()}
                self._deltas.clear()
                return {"type": "message", "message": event["message"], "rawArguments": raw}
            case "compaction_end" | "auto_compaction_end" if event.get("result"):
                # Events carry no entry ids, so `firstKeptEntryId` names nothing here.
                return {"type": "compaction", "summary": event["result"]["summary"]}
        return None

    def branch(self, file: LogFile) -> list[SessionEntry]:
        """The entries that lead to the last one. Any others are branches that the user left."""
        linked = [entry for entry in self.entries[1:] if "parentId" in entry.record]
        if not linked:
            return self.entries
        earlier: dict[Any, int] = {}
        parents: list[int | None] = []
        for position, entry in enumerate(linked):
            parent = entry.record["parentId"]
            if parent in (None, self.session) or parent in earlier:
                parents.append(earlier.get(parent))
            else:
                parents.append(position - 1 if position else None)
                linked[position] = replace(entry, follows_gap=True)
            earlier[entry.id] = position
        path: list[SessionEntry] = []
        at: int | None = len(linked) - 1
        while at is not None:
            if linked[at].follows_gap:
                file.line = linked[at].line
                file.warn(f"the entry before this one, {linked[at].record['parentId']}, is missing")
            path.append(linked[at])
            at = parents[at]
        return path[::-1]


def _runs(file: LogFile) -> Iterator[_PiSession]:
    run = None
    for record in file.records():
        if record.get("type") == "session":
            if record.get("version", 1) > _VERSION:
                raise file.error(f"pi session version {record['version']} is newer than this release reads")
            following = _PiSession(file.line, record)
            if run:
                yield run
            run = following
        else:
            run = run or _PiSession(file.line, {})
            run.take(file.line, record)
    if run:
        yield run


def _read(file: LogFile) -> Iterator[Trajectory]:
    for run in _runs(file):
        context = PiContext(file)
        context.play(run.branch(file))
        transcript = context.transcript
        yield Trajectory(
            transcript.turns, model=context.model, agent="pi", session=run.session, trailing=transcript.trailing
        )


def _recognises(record: dict[str, Any]) -> bool:
    kind = record.get("type")
    return kind in _EVENTS or (kind == "session" and ("id" in record or "version" in record))


READER = Reader(
    name="pi",
    recognises=_recognises,
    read=_read,
    marks=rb'"type"\s*:\s*"(session|agent_start)"',
    after_preamble=True,
    one_record_a_line=True,
    console_line=rb'\{"type":\s*"(session|agent_start)"',
)
