"""The prompt of the SDK's summary call. The log lacks it, but has the events that it quotes."""

from collections.abc import Iterable
from typing import Any

from replay_service.agents.common.values import dig
from replay_service.dialects.base import objects, text_of
from replay_service.trajectory import Message

QUOTED_RESULT = r"\n  Result: [\s\S]*?(?=\n</EVENT>)"
_QUOTED_CHARACTERS = 500


def prompt_for(forgotten: Iterable[tuple[dict[str, Any], Message | None]]) -> Message:
    """`forgotten` are the events to sum up, each with its message."""
    quotes = [
        f"<EVENT>\n{event['kind']} ({event['source']})\n{_quoted(event, message.text if message else '')}\n</EVENT>\n"
        for event, message in forgotten
    ]
    return Message("user", "\n".join([*quotes, "\nNow summarize the events using the rules above."]))


def _quoted(event: dict[str, Any], text: str) -> str:
    match event["kind"]:
        case "ActionEvent":
            thought = " ".join(text_of([block]) for block in objects(event, "thought"))
            failed = f"(not executed)\n  Call: {event['tool_call']['name']}:{event['tool_call']['id']}"
            return f"  Thought: {_cut(thought)}\n  Action: {dig(event, 'action', 'kind') or failed}"
        case "ObservationEvent":
            return f"  Tool: {event.get('tool_name')}\n  Result: {_cut(text)}"
        case "UserRejectObservation":
            return f"  Tool: {event.get('tool_name')}\n  Reason: {_cut(event['rejection_reason'])}"
        case "AgentErrorEvent":
            return f"  Error: {_cut(text)}"
    role = dig(event, "llm_message", "role") or "user"
    return f"  {role}: {_cut(text, kept=_QUOTED_CHARACTERS - 3)}"


def _cut(text: str, kept: int = _QUOTED_CHARACTERS) -> str:
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:kept]}..."
