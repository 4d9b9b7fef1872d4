"""Names and values that the reading and the writing share."""

from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import (
    FinishReason,
)

NAME = "chat"
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
DONE = SentEvent("[DONE]")
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "stop": "stop",
    "tool_calls": "tool_calls",
    "length": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
    "abort": "length",
}


def finish_reason_of(recorded: str | None, has_calls: bool) -> FinishReason:
    return _FINISH_REASONS.get(recorded) or ("tool_calls" if has_calls else "stop")
