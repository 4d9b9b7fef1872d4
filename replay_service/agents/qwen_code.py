"""Qwen Code, a fork of Gemini CLI with a session format of its own."""

import re
from collections.abc import Iterator
from typing import Any

from replay_service.agents.common.branches import LineTree
from replay_service.agents.common.chatlog import ChatLog, once_each
from replay_service.agents.common.lost_lines import (
    OTHER,
    UNKNOWN,
    UNREAD_REPLY,
    LogLine,
    Meaning,
    before_lost_reply,
    lines_of,
    worst_of,
)
from replay_service.agents.common.reader import Reader
from replay_service.agents.common.values import dig, moment_of, seconds_of, timing_of
from replay_service.agents.gemini_cli import PROCESS_GROUP_LINE, shell_status
from replay_service.agents.gemini_cli.tools import PLAYING
from replay_service.agents.profile import Profile
from replay_service.dialects import gemini
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Timing, Trajectory, Turn

_NAME = "qwen-code"
# Older releases open each request with a made-up exchange that the log lacks. Date and directory follow this text.
_CONTEXT = "This is the Qwen Code. We are setting up the context for our chat."
_CONTEXT_LINES = (
    r"(?:\n(?:(?:Today's date is|My operating system is|I'm currently working in|Here is the folder structure"
    r"|Showing up to|[A-Z]:\\|[/│├└ ]).*)?)*"
)
_OPENING = (Message("user", _CONTEXT), Message("assistant", "Got it. Thanks for the context!"))
_FIRST_WITHOUT_OPENING = (0, 18)


def _opening_of(record: dict[str, Any]) -> tuple[Message, ...]:
    release = tuple(map(int, re.findall(r"\d{1,9}", str(record.get("version")))))
    return _OPENING if release and release < _FIRST_WITHOUT_OPENING else ()


def _read(file: LogFile) -> Iterator[Trajectory]:
    for (session, helper), lines in _conversations(file):
        log, model, timing = ChatLog(warn=once_each(file)), None, None
        kept = _merged([line.record for line in before_lost_reply(lines, _QwenMeanings().of, file) if not line.damage])
        opening = _opening_of(kept[0]) if kept else ()
        log.add(*opening)
        for record in kept:
            if record["type"] == "assistant":
                parts = gemini.read_parts(objects(record.get("message") or {}, "parts"))
                if parts:  # an empty reply is asked for again
                    rebuilt, usage = bool(Turn(parts).calls), gemini.read_usage(record.get("usageMetadata"))
                    log.report(log.reply(Turn(parts, usage=usage, rebuilt=rebuilt, timing=timing)))
                model, timing = model or record.get("model"), None
            elif record["type"] != "system":
                log.add(*gemini.read_contents([record["message"]]))
            elif history := dig(record, "systemPayload", "compressedHistory"):
                log.messages = [*opening, *gemini.read_contents(history)]
            else:
                timing = _timing_in(dig(record, "systemPayload", "uiEvent")) or timing
        yield Trajectory(
            log.turns,
            model=model,
            agent=_NAME,
            session=helper or session,
            parent_session=session if helper else None,
            trailing=log.trailing,
        )


def _conversations(file: LogFile) -> list[tuple[tuple[str, str | None], list[LogLine]]]:
    """Each session's or sub-agent's lines that were not rewound, with a damaged line wherever one may belong."""
    trees: list[tuple[tuple[str, str | None], LineTree]] = []
    tree = LineTree()
    damaged: list[LogLine] = []  # in the whole file
    placed = 0  # those that came before the last whole line
    for line in lines_of(file):
        if line.damage:
            damaged.append(line)
            continue
        record = line.record
        speaker, parent = (record["sessionId"], record.get("agentId")), record.get("parentUuid")
        if not trees or trees[-1][0] != speaker:
            if damaged[placed:]:
                tree.add(worst_of(damaged[placed:]))
            trees.append((speaker, tree := LineTree()))
        if record["uuid"] in tree:  # a further piece of the line before
            parent = None
        is_root = not parent and record.get("subtype") == "rewind"
        if not is_root and parent not in tree and (suspects := damaged[placed:] or (damaged if parent else [])):
            tree.add_lost(parent, suspects)
        tree.add(line, parent, is_root)
        placed = len(damaged)
    if damaged[placed:]:
        tree.add(worst_of(damaged[placed:]))
    return [(who, [tree.lines[at] for at in tree.branch(list(map(_step_of, tree.lines)))]) for who, tree in trees]


def _step_of(line: LogLine) -> Any:
    is_step = line.record.get("type") in ("user", "assistant") or line.record.get("subtype") == "rewind"
    return line.record["uuid"] if is_step and not line.damage else None


class _QwenMeanings:
    """What each line is, asked in order. Only a sub-agent's replies take several lines."""

    def __init__(self) -> None:
        self._inputs = 0

    def of(self, line: LogLine) -> Meaning:
        record, parts = line.record, dig(line.record, "message", "parts") or ()
        if record.get("type") == "assistant":
            calls = [dig(part, "functionCall", "id") for part in parts if dig(part, "functionCall")]
            return Meaning("reply", calls, self._inputs if record.get("isSidechain") else None)
        if dig(record, "message", "role") == "model" and not line.damage:
            return UNREAD_REPLY
        if record.get("type") is None or (line.damage and record["type"] == "system" and "subtype" not in record):
            return UNKNOWN
        if record["type"] == "system":
            return Meaning("prompt") if line.damage and record["subtype"] == "rewind" else OTHER
        self._inputs += 1
        results = [dig(part, "functionResponse", "id") for part in parts if dig(part, "functionResponse")]
        return Meaning("result", results) if results or record["type"] == "tool_result" else Meaning("prompt")


def _merged(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A sub-agent's log has a record for a reply's text, and one for each of its calls."""
    merged: list[dict[str, Any]] = []
    for record in records:
        before = merged[-1] if merged else {}
        if record["type"] == before.get("type") == "assistant" and (
            record.get("isSidechain") or record["uuid"] == before["uuid"]
        ):
            parts = [part for piece in (before, record) for part in dig(piece, "message", "parts") or ()]
            merged[-1] = {**before, **record, "message": {"parts": parts}}
        else:
            merged.append(record)
    return merged


def _timing_in(event: Any) -> Timing | None:
    if dig(event, "event.name") != "qwen-code.api_response":
        return None
    ended, duration = moment_of(event.get("event.timestamp")), seconds_of(event.get("duration_ms"))
    return timing_of(ended - duration if ended and duration else None, duration=duration)


def _recognises(record: dict[str, Any]) -> bool:
    is_own = "systemPayload" in record or isinstance(dig(record, "message", "parts"), list)
    return is_own and record.keys() >= {"uuid", "sessionId", "type"}


PROFILE = Profile(
    name=_NAME,
    readers=(
        Reader(
            name=_NAME,
            recognises=_recognises,
            read=_read,
            marks=rb'"systemPayload"\s*:',
            after_preamble=True,
            one_record_a_line=True,
        ),
    ),
    user_agents=("QwenCode/",),
    injected_tags=("system-reminder",),
    volatile_lines=(PROCESS_GROUP_LINE,),
    volatile_text=(re.escape(_CONTEXT) + _CONTEXT_LINES,),
    opening_marks=(r"This is the Qwen Code\. ", "You are Qwen Code, "),
    compaction_marks=("<state_snapshot>",),
    log_lacks=frozenset({"system"}),
    status_readers=(shell_status,),
    side_call_phrases=(
        "the component that summarizes internal chat history",
        "specialized context summarizer",
        "managed memory extraction subagent",
        r"analyze \*only\* the content and structure of your immediately preceding response",
    ),
    playing=PLAYING,
)
