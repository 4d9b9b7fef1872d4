"""Gemini CLI's sessions: one document with `messages`, or lines that add messages and change earlier ones."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from replay_service.agents.common.chatlog import ChatLog, once_each
from replay_service.agents.common.lost_lines import OTHER, UNKNOWN, LogLine, Meaning, before_lost_reply, lines_of
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, moment_of, timing_of
from replay_service.dialects import gemini
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Trajectory, Turn

NAME = "gemini-cli"
_RESULT_CAPTION = re.compile(r"(?:\[Function Response: [^\]]*\]\s*)+")  # older releases log this as a user's words
_TIME_IN_ID = re.compile(r"[-_](\d{13})[-_]")  # of a call that the model gave no id: when it came, in milliseconds
_NOTICES = ("info", "error", "warning")  # shown to the user only
_COUNTS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "total": "totalTokenCount",
}
_AFTER_DAMAGE = "after damage"  # our mark on a rewind that follows lost lines


class _PlayedRun(NamedTuple):
    calls: list[tuple[list[Message], int, Turn]]  # a history that starts with the request, its length, and the reply
    messages: list[Message]  # at the end


class _ChatSession:
    """Follows the changes in order, and notes the history as it stood at each reply."""

    def __init__(self, changes: list[dict[str, Any]]) -> None:
        # A message is written again with each update, so the last form of a reply is the whole one.
        self._whole = {change["id"]: change for change in changes if "id" in change}
        self._has_result_messages = any(
            "functionResponse" in part
            for message in self._whole.values()
            if message["type"] == "user"
            for part in _parts(message.get("content"))
        )
        self._history: dict[str, list[Message]] = {}
        self._time: float | None = None  # of the last thing that the model had to wait for
        self._flat: list[Message] | None = None  # `_history` as one list, which only grows: a change makes a new one
        self._calls: dict[str, tuple[list[Message], int, Turn]] = {}
        self._stopped: list[_PlayedRun] = []
        self._rolled_back: _PlayedRun | None = None  # as it was before a rollback that no reply has followed
        for change in changes:
            self._apply(change)

    @property
    def messages(self) -> list[Message]:
        if self._flat is None:
            self._flat = [message for messages in self._history.values() for message in messages]
        return self._flat

    def runs(self) -> list[_PlayedRun]:
        """Those that were stopped, and the one that the session ends with."""
        last = self._rolled_back or _PlayedRun(list(self._calls.values()), self.messages)
        return [*(run for run in self._stopped if run is not last), last]

    def _rewind(self, target: str, is_sound: bool) -> None:
        """Stopped in mid-task, the agent itself goes back to before the prompt. The turns until then did happen."""
        before, ids = _PlayedRun(list(self._calls.values()), self.messages), list(self._history)
        was_at_work = bool(before.messages and (before.messages[-1].role != "assistant" or before.messages[-1].calls))
        for undone in ids[ids.index(target) if target in ids else 0 :]:
            del self._history[undone]
            self._calls.pop(undone, None)
        self._flat = None
        if is_sound and was_at_work and len(self._calls) < len(before.calls) and not self._rolled_back:
            self._rolled_back = before
            self._stopped += [before] if dig(self._whole.get(target), "type") == "user" else []

    def _apply(self, change: dict[str, Any]) -> None:
        if "$rewindTo" in change:
            self._rewind(change["$rewindTo"], _AFTER_DAMAGE not in change)
        elif "$patch" in change:
            self._patch(change["$patch"])
            self._flat = None
        elif "id" in change:
            if change["id"] not in self._history:
                self._add(self._whole[change["id"]])
        elif (snapshot := dig(change, "$set", "messages")) is not None:
            before, self._history, self._flat = self._history, {}, None
            for message in snapshot:
                if message["type"] == "gemini" and message["id"] in before:
                    self._append(message["id"], before[message["id"]])
                else:
                    self._add(message)
        elif not change.keys() & {"$set", "sessionId"}:
            raise ValueError(f"a line with `{min(change, default='')}` is no known change to a session")

    def _patch(self, patch: dict[str, Any]) -> None:
        for update in (patch, *objects(patch, "updates")):
            is_users = dig(self._whole.get(update.get("id")), "type") == "user"
            if is_users and update["id"] in self._history and "content" in update:
                self._history[update["id"]] = _said("user", update["content"])
        for removed in patch.get("removeIds") or ():
            self._history.pop(removed, None)
        for moved in patch.get("orderIds") or ():
            if moved in self._history:
                self._history[moved] = self._history.pop(moved)

    def _append(self, message_id: str, messages: list[Message]) -> None:
        self.messages.extend(messages)
        self._history[message_id] = messages

    def _add(self, message: dict[str, Any]) -> None:
        kind, content = message["type"], message.get("content")
        time = moment_of(message.get("timestamp"))
        if kind in _NOTICES or (isinstance(content, str) and kind == "user" and _RESULT_CAPTION.fullmatch(content)):
            self._append(message["id"], [])
        elif kind == "user":
            self._append(message["id"], _said("user", content))
            self._time = time
        elif kind != "gemini":
            raise ValueError(f"a message's type {kind!r:.40} is not known")
        elif isinstance(content, list) and not any(map(message.get, ("model", "tokens", "toolCalls"))):
            self._append(message["id"], _said("model", content))  # the agent's own words, or a copy
        else:
            turn = _reply(message, self._time, time)
            self._calls.setdefault(message["id"], (self.messages, len(self.messages), turn))
            self._rolled_back = None
            calls = objects(message, "toolCalls")
            results = [] if self._has_result_messages else _results_of(calls)
            self._append(message["id"], [turn.as_message(), *results])
            self._time = moment_of(calls[-1].get("timestamp")) if calls else None


def _parts(content: Any) -> list[dict[str, Any]]:
    listed = content if isinstance(content, list) else [content] if content else []
    return [{"text": part} if isinstance(part, str) else part for part in listed]


def _said(role: str, content: Any) -> list[Message]:
    return gemini.read_contents([{"role": role, "parts": _parts(content)}])


def _results_of(calls: list[dict[str, Any]]) -> list[Message]:
    """Each call may repeat the results of all the calls of its reply."""
    parts: list[dict[str, Any]] = []
    for call in calls:
        parts += [part for part in _parts(call.get("result")) if part not in parts]
    return _said("user", parts)


def _reply(message: dict[str, Any], started: float | None, ended: float | None) -> Turn:
    parts = _parts(message.get("content"))
    if not any(part.get("thought") for part in parts):
        parts = [*({"thought": True, "text": _thought(thought)} for thought in objects(message, "thoughts")), *parts]
    if not any("functionCall" in part for part in parts):
        parts += [{"functionCall": call} for call in objects(message, "toolCalls")]
    counts = {field: dig(message, "tokens", name) for name, field in _COUNTS.items()}
    return Turn(
        gemini.read_parts(parts),
        usage=gemini.read_usage(counts) if message.get("tokens") else None,
        rebuilt=bool(message.get("toolCalls") or message.get("thoughts")),
        timing=timing_of(started, ended=ended),
    )


def _thought(thought: dict[str, Any]) -> str:
    subject, description = thought.get("subject"), thought.get("description") or ""
    return f"**{subject}**\n\n{description}\n\n" if subject else description


def _split(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A document files a reply that has only calls under the reply before. Such a call came after the other ended."""
    replies = [{**message, "toolCalls": []}]
    ended = None
    for call in objects(message, "toolCalls"):
        came = _TIME_IN_ID.search(call.get("id") or "")
        if came and ended and int(came[1]) / 1000 > ended:
            replies.append({"id": call["id"], "type": "gemini", "toolCalls": []})
        replies[-1]["toolCalls"].append(call)
        ended = moment_of(call.get("timestamp"))
    return replies


def _sessions(file: LogFile) -> Iterator[list[LogLine]]:
    """Each as its header and then its changes. Files that were joined hold several."""
    lines: list[LogLine] = []
    for line in lines_of(file):
        if lines and line.record.get("sessionId") not in (None, lines[0].record.get("sessionId")):
            yield lines
            lines = []
        messages = [] if line.damage else objects(line.record, "messages")
        lines += [line, *(LogLine(line.number, reply) for message in messages for reply in _split(message))]
    yield lines


def _meaning_of(line: LogLine) -> Meaning:
    record, kind = line.record, line.record.get("type")
    if kind == "gemini":
        return Meaning("reply", _call_ids(record), record.get("id"))
    if kind == "user":
        parts = _parts(record.get("content"))
        results = [dig(part, "functionResponse", "id") for part in parts if "functionResponse" in part]
        return Meaning("result", results) if results else Meaning("prompt")
    if line.damage:
        return OTHER if kind or dig(record, "$set", "lastUpdated") else UNKNOWN
    return Meaning("other", [call for message in dig(record, "$set", "messages") or () for call in _call_ids(message)])


def _call_ids(message: dict[str, Any]) -> list[Any]:
    calls = [part["functionCall"] for part in _parts(message.get("content")) if "functionCall" in part]
    return [call.get("id") for call in (*calls, *objects(message, "toolCalls"))]


def _sound_changes(lines: list[LogLine], file: LogFile) -> list[dict[str, Any]]:
    """Those before any reply that lost a line, and later ones that undo some of them."""
    sound = before_lost_reply(lines, _meaning_of, file)
    changes = [line.record for line in sound if not line.damage]
    ids = {change["id"] for change in changes if "id" in change}
    rewinds = [line.record for line in lines[len(sound) :] if line.record.get("$rewindTo") in ids]
    return changes + [{**rewind, _AFTER_DAMAGE: True} for rewind in rewinds]


def _read(file: LogFile) -> Iterator[Trajectory]:
    for lines in _sessions(file):
        header, changes = lines[0].record, _sound_changes(lines, file)
        for run in _ChatSession(changes).runs():
            log, seen = ChatLog(warn=once_each(file)), list[Message]()
            for history, length, turn in run.calls:
                _bring_up_to(log, seen, history[:length])
                log.report(log.reply(turn))
                seen = history[: length + 1]
            _bring_up_to(log, seen, run.messages)
            yield Trajectory(
                log.turns,
                model=next((change["model"] for change in changes if change.get("model")), None),
                agent=NAME,
                session=header.get("sessionId"),
                parent_session=file.path.parent.name if header.get("kind") == "subagent" else None,
                trailing=log.trailing,
            )


def _bring_up_to(log: ChatLog, seen: list[Message], history: list[Message]) -> None:
    """`log` holds `seen`, but with the call ids that it made up."""
    if history[: len(seen)] == seen:
        log.add(*history[len(seen) :])
    else:
        log.messages = []
        log.add(*history)


def _recognises(record: dict[str, Any]) -> bool:
    """By its header, or by a reply where the header is lost."""
    is_reply = record.get("type") == "gemini" and record.keys() >= {"id", "timestamp", "content"}
    return is_reply or record.keys() >= {"sessionId", "projectHash"}


READER = Reader(
    name=NAME,
    recognises=_recognises,
    read=_read,
    marks=rb'"projectHash"\s*:|"type"\s*:\s*"gemini"',
    after_preamble=True,
    one_record_a_line=True,
)
