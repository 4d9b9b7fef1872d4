"""Where a conversation must end because a line of a reply is lost. Any other lost line costs only itself."""

from collections.abc import Sequence
from typing import Any

from replay_service.agents.claude_code.context import LineGroup, blocks_of
from replay_service.files.records import LogFile


def before_damage(steps: Sequence[LineGroup], file: LogFile) -> Sequence[LineGroup]:
    calls = {call for step in steps for call in _ids(step, "tool_use", "id")}
    unanswered = calls - {call for step in steps for call in _ids(step, "tool_result", "tool_use_id")}
    last_reply: int | None = None
    newest_role, has_prompt, awaits_result, follows_gap = None, False, False, False
    for position, step in enumerate(steps):
        file.line, role = step.number, step.lines[0].get("type")
        follows_gap = follows_gap or step.lines[0].get("followsLostLine", False)
        if role not in ("user", "assistant"):
            continue
        results = _ids(step, "tool_result", "tool_use_id")
        end = None
        if not results <= calls and (has_prompt or last_reply is not None):  # a log may also start in mid-run
            end = position if last_reply is None else last_reply
        elif role == "assistant" and _lacks_a_block(step):
            end = position
        elif follows_gap and (newest_role or role == "assistant") and not results and not awaits_result:
            end = last_reply if newest_role == "assistant" and role == "user" else position
        if end is not None:
            file.warn("a line of a reply may be missing, so the run ends before that reply")
            return steps[:end]
        if role == "assistant":
            last_reply, awaits_result = position, not unanswered.isdisjoint(_ids(step, "tool_use", "id"))
        newest_role, follows_gap, has_prompt = role, False, has_prompt or not results
    return steps


def _lacks_a_block(reply: LineGroup) -> bool:
    if any(line.get("followsLostLine") for line in reply.lines[1:]):
        return True
    stopped_for_a_call = reply.lines[-1]["message"].get("stop_reason") == "tool_use"
    return stopped_for_a_call and all(block.get("type") in ("text", "thinking") for block in blocks_of(reply))


def _ids(step: LineGroup, kind: str, field: str) -> set[Any]:
    is_message = step.lines[0].get("type") in ("user", "assistant")
    return {block.get(field) for block in blocks_of(step) if block.get("type") == kind} if is_message else set()
