"""What each of Claude Code's lines is, for finding where a reply lost one."""

from collections.abc import Hashable, Sequence

from replay_service.agents.claude_code.context import LineGroup, blocks_of
from replay_service.agents.claude_code.replies import blocks_in
from replay_service.agents.common.lost_lines import OTHER, UNKNOWN, UNREAD_REPLY, LogLine, Meaning
from replay_service.agents.common.values import dig
from replay_service.files.records import LogFile


def meaning_of(line: LogLine, reply: Hashable = None) -> Meaning:
    record, message, blocks = line.record, line.record.get("message"), blocks_in(line.record)
    kind = record.get("type") or dig(message, "role")
    if kind == "assistant":
        if line.damage:
            return Meaning("reply", reply=("damaged", line.number))
        calls = [block.get("id") for block in blocks if block.get("type") == "tool_use"]
        ends = dig(message, "stop_reason") == "end_turn" and any(block.get("type") == "text" for block in blocks)
        return Meaning("reply", calls, reply, ends)
    if dig(message, "role") == "assistant" and not line.damage:
        return UNREAD_REPLY
    if kind == "user":
        if results := [block.get("tool_use_id") for block in blocks if "tool_use_id" in block]:
            return Meaning("result", results)
        return OTHER if record.get("isMeta") and not line.damage else Meaning("prompt")
    if kind == "stream_event" and dig(record, "event", "type") in (None, "message_start", "message_delta"):
        return UNKNOWN  # these two give a reply its stop reason
    if kind == "result":  # the last line that is printed
        return Meaning("other", ends_reply=True)
    return OTHER if kind or "attachment" in record or not line.damage else UNKNOWN


def before_missing_call(steps: Sequence[LineGroup], file: LogFile) -> Sequence[LineGroup]:
    """A log that was cut between two lines shows no damage, but a reply may have stopped for a call that it lacks."""
    for position, step in enumerate(steps):
        stopped_for_a_call = dig(step.lines[-1], "message", "stop_reason") == "tool_use"
        if stopped_for_a_call and all(block.get("type") in ("text", "thinking") for block in blocks_of(step)):
            file.line = step.number
            file.warn("this reply's tool call is missing, so the run ends before that reply")
            return steps[:position]
    return steps
