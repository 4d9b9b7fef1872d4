"""The lines of a rollout that count: not those that the user undid, nor those from a damaged reply on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class RolloutLine(NamedTuple):
    number: int | None
    record: dict[str, Any]
    follows_gap: bool

    @property
    def item(self) -> dict[str, Any]:
        return self._payload_of("response_item")

    @property
    def event(self) -> dict[str, Any]:
        return self._payload_of("event_msg")

    def _payload_of(self, kind: str) -> dict[str, Any]:
        payload = self.record.get("payload")
        return payload if self.record.get("type") == kind and isinstance(payload, dict) else {}


def lines_that_count(lines: Sequence[RolloutLine], file: LogFile) -> list[RolloutLine]:
    kept: list[RolloutLine] = []
    total_usage = None
    for line in _before_damage(lines, file):
        file.line = line.number
        if line.event.get("type") == "thread_rolled_back":
            del kept[_start_of_last_prompts(kept, line.event["num_turns"]) :]
        elif line.event.get("type") != "token_count":
            kept.append(line)
        # The event is also sent for rate limits alone, and then repeats the last figures.
        elif (total := dig(line.event, "info", "total_token_usage")) and total != total_usage:
            total_usage = total
            kept.append(line)
    return kept


def _start_of_last_prompts(lines: Sequence[RolloutLine], count: int) -> int:
    """The context that came with a prompt goes with it, except for that of the first."""
    prompts = [position for position, line in enumerate(lines) if _is_prompt(line.item)]
    if count <= 0 or not prompts:
        return len(lines)
    start = prompts[max(len(prompts) - count, 0)]
    for position in reversed(range(prompts[0], start)):
        if item := lines[position].item:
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


def _before_damage(lines: Sequence[RolloutLine], file: LogFile) -> Sequence[RolloutLine]:
    """Most lost lines are events, and cost nothing. A reply that lost an item must not be served, nor skipped."""
    gaps = [position for position, line in enumerate(lines) if line.follows_gap]
    sign = _first_sign_of_loss(lines, file, has_gaps=bool(gaps))
    if sign is None:
        return lines
    file.line = lines[sign].number
    file.warn("a line of a reply is missing, so the run ends before that reply")
    # An event that repeats a text comes just before or after its item.
    end = max((gap for gap in gaps if gap <= sign + bool(lines[sign].event)), default=sign)
    end -= end - 1 in gaps  # a spliced line marks two records, and the loss may be before either
    if end not in gaps:  # the lost call may be one of several
        while end and (not lines[end - 1].item or str(lines[end - 1].item.get("type")).endswith("_output")):
            end -= 1
    while end and lines[end - 1].event.get("type") not in _TASK_EDGES:
        if (item := lines[end - 1].item) and not responses.is_model_item(item):
            break
        end -= 1
    return lines[:end]


def _first_sign_of_loss(lines: Sequence[RolloutLine], file: LogFile, has_gaps: bool) -> int | None:
    """A result of no call, or an event that repeats text or reasoning which no item holds."""
    ids, texts = set(), set()
    for line in lines:
        file.line = line.number
        compacted = line.record["payload"] if line.record.get("type") == "compacted" else {}
        for item in filter(responses.is_model_item, [line.item, *objects(compacted, "replacement_history")]):
            ids |= {item.get("call_id"), item.get("id")}
            texts.add(text_of(item.get("content")).strip() if has_gaps else "")
    for position, line in enumerate(lines):
        file.line = line.number
        call_id = line.item.get("call_id") if str(line.item.get("type")).endswith("_output") else None
        if (call_id and call_id not in ids) or (has_gaps and _repeats_lost_item(line.event, ids, texts)):
            return position
    return None


def _repeats_lost_item(event: dict[str, Any], ids: set[Any], texts: set[str]) -> bool:
    if dig(event, "item", "type") == "Reasoning":
        return event["item"].get("id") not in ids
    said = _repeated_text(event)
    return bool(said) and not any(said in text for text in texts)


def _repeated_text(event: dict[str, Any]) -> str:
    """Its first line only: events leave out citations and plans."""
    if event.get("type") == "agent_message":
        text = text_of(event.get("message"))
    elif dig(event, "item", "type") == "AgentMessage":
        text = "".join(block.get("text") or "" for block in objects(event["item"], "content"))
    else:
        return ""
    return text.strip().partition("\n")[0]
