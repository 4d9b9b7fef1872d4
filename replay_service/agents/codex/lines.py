"""The lines of a rollout that count: not those that the user undid, nor those from a damaged reply on."""

from collections.abc import Iterator, Sequence
from typing import Any

from replay_service.agents.common.lost_lines import (
    ANY_LOST_LINES,
    OTHER,
    UNKNOWN,
    UNREAD_REPLY,
    LogLine,
    Meaning,
    before_lost_reply,
)
from replay_service.agents.common.values import dig
from replay_service.dialects import responses
from replay_service.dialects.base import objects, text_of
from replay_service.files.records import LogFile

INJECTED_TAGS = (
    "environment_context",
    "user_instructions",
    "turn_aborted",
    "recommended_plugins",
    "subagent_notification",
)
AGENTS_FILE = "# AGENTS.md instructions"
_CONTEXT_STARTS = (AGENTS_FILE, *(f"<{tag}>" for tag in (*INJECTED_TAGS, "skill", "user_shell_command")))
_TASK_EDGES = ("task_started", "task_complete", "turn_aborted")

_UNDO = "thread_rolled_back"
_HARMLESS = (OTHER, Meaning("result"))


def item_of(line: LogLine) -> dict[str, Any]:
    return _payload_of(line, "response_item")


def _event_of(line: LogLine) -> dict[str, Any]:
    return _payload_of(line, "event_msg")


def _payload_of(line: LogLine, kind: str) -> dict[str, Any]:
    payload = line.record.get("payload")
    return payload if line.record.get("type") == kind and isinstance(payload, dict) else {}


def is_result(item: dict[str, Any]) -> bool:
    return str(item.get("type")).endswith("_output")


def lines_that_count(lines: Sequence[LogLine], file: LogFile) -> Sequence[LogLine]:
    kept: list[LogLine] = []
    total_usage = None
    for line in _without_false_alarms(lines):
        file.line, event = line.number, _event_of(line)
        if undone := _undone_prompts(line, kept, is_last=line is lines[-1]):
            start = _start_of_last_prompts(kept, undone)
            # If a lost line was a prompt, more was taken back here than the user undid.
            doubts = [other for other in (*kept[start:], line) if other.damage and _of_damaged(other) not in _HARMLESS]
            kept[start:] = [LogLine(other.number, {}, ANY_LOST_LINES) for other in doubts]
        elif line.damage or event.get("type") != "token_count":
            kept.append(line)
        # The event is also sent for rate limits alone, and then repeats the last figures.
        elif (total := dig(event, "info", "total_token_usage")) and total != total_usage:
            total_usage = total
            kept.append(line)
    return before_lost_reply(kept, _RolloutMeanings().of, file)


def _undone_prompts(line: LogLine, before: Sequence[LogLine], is_last: bool) -> int:
    """How many prompts the line takes back. An unreadable one between two tasks may have taken back the last."""
    event = _event_of(line)
    if event.get("type") == _UNDO:
        return len(before) if line.damage else int(event["num_turns"])
    if line.damage and _of_damaged(line) == UNKNOWN and before and not is_last:
        return _event_of(before[-1]).get("type") in ("task_complete", "turn_aborted")
    return 0


def _without_false_alarms(lines: Sequence[LogLine]) -> Iterator[LogLine]:
    """Recent releases number their lines, which shows that a damaged one held no record, or only one."""
    for position, line in enumerate(lines):
        if line.damage and 0 < position < len(lines) - 1:
            before, after = (lines[position + side].record.get("ordinal") for side in (-1, 1))
            is_alone = not (lines[position - 1].damage or lines[position + 1].damage)
            lost = after - before - 1 if is_alone and isinstance(before, int) and isinstance(after, int) else None
            if lost == 0:
                continue
            if lost == 1:
                line = line._replace(damage=line.damage._replace(may_be_several=False))
        yield line


def _start_of_last_prompts(lines: Sequence[LogLine], count: int) -> int:
    """The context that came with a prompt goes with it, except for that of the first."""
    prompts = [position for position, line in enumerate(lines) if _is_prompt(item_of(line))]
    if count <= 0 or not prompts:
        return len(lines)
    start = prompts[max(len(prompts) - count, 0)]
    for position in reversed(range(prompts[0], start)):
        if item := item_of(lines[position]):
            if not _is_context(item):
                break
            if not text_of(item.get("content")).startswith("<turn_aborted>"):
                start = position
    return start


def _is_prompt(item: dict[str, Any]) -> bool:
    return item.get("type") == "agent_message" or (item.get("role") == "user" and not _is_context(item))


def _is_context(item: dict[str, Any]) -> bool:
    if item.get("role") == "user":
        return text_of(item.get("content")).lstrip().startswith(_CONTEXT_STARTS)
    return item.get("role") == "developer"


class _RolloutMeanings:
    """What each line is, asked in order. A reply is a run of the model's items with no input or token count between."""

    def __init__(self) -> None:
        self._reply = 0

    def of(self, line: LogLine) -> Meaning:
        meaning = _of_damaged(line) if line.damage else self._of_whole(line)
        is_count = line.record.get("type") == "token_usage_record" or _event_of(line).get("type") == "token_count"
        if meaning.role in ("prompt", "result") or meaning.ends_reply or (is_count and not line.damage):
            self._reply += 1
        return meaning

    def _of_whole(self, line: LogLine) -> Meaning:
        item = item_of(line)
        if line.record.get("type") == "compacted":
            history = filter(responses.is_model_item, objects(line.record["payload"], "replacement_history"))
            return Meaning("other", [kept.get("call_id") or kept.get("id") for kept in history], ends_reply=True)
        if is_result(item):
            return Meaning("result", [item.get("call_id")])
        if responses.is_model_item(item):
            call = item.get("call_id") or (item.get("id") if item.get("type") == "local_shell_call" else None)
            return Meaning("reply", [call] if call else [], self._reply)
        payload = line.record.get("payload")
        if not item and (dig(payload, "role") == "assistant" or dig(payload, "type") == "function_call"):
            return UNREAD_REPLY
        if _is_prompt(item):
            return Meaning("prompt")
        return Meaning("other", ends_reply=_event_of(line).get("type") in _TASK_EDGES)


def _of_damaged(line: LogLine) -> Meaning:
    kind, item, event = line.record.get("type"), item_of(line), _event_of(line).get("type")
    if is_result(item):
        return Meaning("result")
    if item.get("role") in ("user", "developer") or event == _UNDO or kind == "session_meta":
        return Meaning("prompt")
    if kind == "compacted" or event in ("turn_aborted", "error"):  # these tell what the reply before them was
        return Meaning("reply")
    if item.get("role") == "assistant" or item.get("type") not in (None, "message"):
        return Meaning("reply")
    return UNKNOWN if kind in (None, "response_item") or (kind == "event_msg" and event is None) else OTHER
