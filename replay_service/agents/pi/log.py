"""pi's session files and `--mode json` event logs, both brought to one list of session entries."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from replay_service.agents.common.lost_lines import ONE_LOST_LINE, LogLine, before_lost_reply, lines_of, worst_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, number_of
from replay_service.agents.pi.context import PiContext, SessionEntry, meaning_of
from replay_service.files.records import LogFile
from replay_service.files.salvage import Damage
from replay_service.trajectory import Trajectory

_VERSION = 3
_EVENTS = ("agent_start", "message_end")
_COMPACTIONS = ("compaction_end", "auto_compaction_end")


def is_event_log(file: LogFile) -> bool:
    for record in file.records():
        if record.get("type") in (*_EVENTS, "message"):
            return bool(record["type"] != "message")
    return False


class _PiSession:
    """The records under one `session` header."""

    def __init__(self, header: LogLine) -> None:
        self.session = header.record.get("id")
        self._lines = [header]
        self._is_events = False
        self._reply_start: LogLine | None = None  # of the reply that is being streamed
        self._damaged: list[LogLine] = []  # since then
        self._deltas: dict[int, list[str]] = defaultdict(list)

    def take(self, line: LogLine) -> None:
        self._is_events = self._is_events or line.record.get("type") in _EVENTS
        if not self._is_events:
            self._lines.append(line)
        elif line.damage:
            self._take_damaged_event(line, line.damage)
        elif entry := self._entry_of_event(line):
            self._lines.append(LogLine(line.number, entry))

    def _take_damaged_event(self, line: LogLine, damage: Damage) -> None:
        """A reply has two events, so one lost line leaves a trace of it. Only the second is needed."""
        if self._reply_start:
            self._damaged.append(line)
        elif line.record.get("type") in _COMPACTIONS:
            self._lines.append(line._replace(record={"type": "compaction"}))
        elif damage.may_be_several or self._damaged:
            self._lines.append(line._replace(record={}))
        else:
            self._damaged.append(line)

    def _entry_of_event(self, line: LogLine) -> dict[str, Any] | None:
        event = line.record
        match event.get("type"):
            case "message_start" | "turn_start":
                self._give_up_reply()
                self._reply_start = line if dig(event, "message", "role") == "assistant" else None
                self._deltas.clear()
                self._damaged = []
            case "message_update":
                update = event.get("assistantMessageEvent") or {}
                if update.get("type") == "toolcall_delta":
                    self._deltas[update["contentIndex"]].append(update["delta"])
            case "message_end":
                if self._reply_start and self._damaged and not _is_same_message(self._reply_start.record, event):
                    self._give_up_reply()
                raw = {} if self._damaged else {index: "".join(pieces) for index, pieces in self._deltas.items()}
                self._reply_start, self._damaged = None, []
                self._deltas.clear()
                return {"type": "message", "message": event["message"], "rawArguments": raw}
            case kind if kind in _COMPACTIONS and event.get("result"):
                # Events carry no entry ids, so `firstKeptEntryId` names nothing here.
                return {"type": "compaction", "summary": event["result"]["summary"]}
        return None

    def _give_up_reply(self) -> None:
        """A reply that began has not ended. Without damage, pi may have been stopped and started again."""
        if start := self._reply_start:
            self._lines.append(LogLine(start.number, start.record if self._damaged else {}, ONE_LOST_LINE))

    def entries(self, file: LogFile) -> list[SessionEntry]:
        # Version 1 has no ids, and names an entry by its position.
        lines = enumerate(before_lost_reply(self._branch(file), meaning_of, file))
        return [
            SessionEntry(line.number, line.record.get("id", position), line.record)
            for position, line in lines
            if not line.damage
        ]

    def _branch(self, file: LogFile) -> list[LogLine]:
        """The entries that lead to the last one. Any others are branches that the user left."""
        linked = [line for line in self._lines[1:] if "parentId" in line.record and not line.damage]
        if not linked:
            return self._lines
        earlier: dict[Any, int] = {}
        parents: list[int | None] = []
        orphans = set()
        for position, line in enumerate(linked):
            parent = line.record["parentId"]
            if parent in (None, self.session) or parent in earlier:
                parents.append(earlier.get(parent))
            else:
                parents.append(position - 1 if position else None)
                orphans.add(position)
            earlier[line.record.get("id")] = position
        path: list[LogLine] = []
        at: int | None = len(linked) - 1
        while at is not None:
            path.append(linked[at])
            if at in orphans:
                path.append(self._lost_parent_of(linked[at], file))
            at = parents[at]
        return path[::-1]

    def _lost_parent_of(self, line: LogLine, file: LogFile) -> LogLine:
        file.line, parent = line.number, line.record["parentId"]
        file.warn(f"the entry before this one, {parent}, is missing")
        damaged = [other for other in self._lines if other.damage and other.record.get("id") in (None, parent)]
        return worst_of(damaged or [LogLine(line.number, {}, ONE_LOST_LINE)])


def _is_same_message(start: dict[str, Any], end: dict[str, Any]) -> bool:
    return all(dig(start, "message", name) == dig(end, "message", name) for name in ("role", "timestamp"))


def _runs(file: LogFile) -> Iterator[_PiSession]:
    run = None
    for line in lines_of(file):
        if line.record.get("type") == "session" and not line.damage:
            if (version := number_of(line.record.get("version")) or 1) > _VERSION:
                raise file.error(f"pi session version {version:g} is newer than this release reads")
            if run:
                yield run
            run = _PiSession(line)
        elif run:
            run.take(line)
        else:
            run = _PiSession(line if line.damage else LogLine(line.number, {}))
            if not line.damage:
                run.take(line)
    if run:
        yield run


def _read(file: LogFile) -> Iterator[Trajectory]:
    for run in _runs(file):
        context = PiContext(file)
        context.play(run.entries(file))
        transcript = context.transcript
        yield Trajectory(
            transcript.turns, model=context.model, agent="pi", session=run.session, trailing=transcript.trailing
        )


def _recognises(record: dict[str, Any]) -> bool:
    """By its header or an event, or by a reply where the header is lost."""
    kind = record.get("type")
    is_reply = kind == "message" and all(dig(record, "message", name) for name in ("stopReason", "api"))
    return is_reply or kind in _EVENTS or (kind == "session" and ("id" in record or "version" in record))


READER = Reader(
    name="pi",
    recognises=_recognises,
    read=_read,
    marks=rb'"type"\s*:\s*"(session|agent_start)"|"stopReason"\s*:',
    after_preamble=True,
    one_record_a_line=True,
    console_line=rb'\{"type":\s*"(session|agent_start)"',
)
