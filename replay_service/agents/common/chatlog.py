"""Chat messages as logs and people write them: looser than on the wire."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.common.values import dig
from replay_service.dialects import chat, messages
from replay_service.dialects.base import objects, optional
from replay_service.files.history import Transcript
from replay_service.trajectory import Message, Tool, Turn

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def turn_of(message: Mapping[str, Any], finish_reason: str | None = None, usage: Any = None) -> Turn:
    calls = [_call(call) for call in optional(message, "tool_calls", list) or ()]
    if legacy_call := message.get("function_call"):
        calls = calls or [{"function": legacy_call}]
    turn = chat.read_turn({**message, "tool_calls": calls}, finish_reason, usage)
    if dig(usage, "input_tokens") is not None and "prompt_tokens" not in usage:
        turn = replace(turn, usage=messages.read_usage(usage))
    rebuilt = not all(
        call.get("id") and ("custom" in call or isinstance(call["function"].get("arguments"), str)) for call in calls
    )
    if _has_anthropic_blocks(message):
        blocks = Turn(messages.read_parts(objects(message, "content")))
        parts = blocks.parts if blocks.calls else (*blocks.parts, *turn.calls)
        return replace(turn, parts=parts, rebuilt=rebuilt or bool(blocks.calls))
    if signed := messages.read_parts(objects(message, "thinking_blocks")):  # where LiteLLM keeps signatures
        turn = replace(turn, parts=(*signed, *turn.parts[bool(turn.reasoning) :]))
    return replace(turn, rebuilt=rebuilt)


def turn_of_response(response: Mapping[str, Any]) -> Turn | None:
    """The reply in a whole Chat Completions response, or None if the call failed."""
    choices = objects(response, "choices")
    if response.get("error") or not choices or choices[0].get("finish_reason") == "error":
        return None
    return turn_of(choices[0]["message"], choices[0].get("finish_reason"), response.get("usage"))


def messages_of(message: Mapping[str, Any]) -> list[Message]:
    if message["role"] not in _ROLES:
        raise ValueError(f"the role {message['role']!r:.40} is none of {', '.join(_ROLES)}")
    if message["role"] == "assistant":
        return [turn_of(message).as_message()]
    return messages.read_message(message) if _has_anthropic_blocks(message) else [chat.read_message(message)]


def _has_anthropic_blocks(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(dig(block, "type") in _ANTHROPIC_BLOCKS for block in content)


def _call(call: Any) -> dict[str, Any]:
    """In OpenAI's shape. Logs also hold flat calls, and either kind as a JSON string."""
    call = jsontext.loads(call) if isinstance(call, str) else call
    if not isinstance(call, dict):
        raise ValueError("a tool call must be an object")
    if call.get("custom"):
        return call
    if call.get("function"):
        return {name: call[name] for name in ("id", "function", "extra_content") if name in call}
    if call.get("type") == "custom":
        return {"id": call.get("id"), "custom": {"name": call["name"], "input": call["arguments"]}}
    if "arguments" not in call and (others := call.keys() - {"id", "type", "name", "index"}):
        raise ValueError(f"a tool call has `{min(others)}` but no `arguments`")
    return {"id": call.get("id"), "function": call}


class ChatLog(Transcript):
    """Puts the tools on the first turn, and ties results that have no call id to the calls, in order."""

    def __init__(self, tools: tuple[Tool, ...] | None = None) -> None:
        super().__init__()
        self.tools = tools
        self._unanswered: list[str] = []
        self._replies = 0

    def take(self, logged: Iterable[Mapping[str, Any]]) -> None:
        """Messages of which each assistant's is a reply."""
        for message in logged:
            if message["role"] == "assistant":
                self.reply(turn_of(message, message.get("finish_reason"), message.get("usage")))
            else:
                self.add(*messages_of(message))

    def add(self, *added: Message) -> None:
        for message in added:
            if message.role == "assistant":
                self._unanswered = [call.id for call in message.calls]
            elif message.role == "tool" and self._unanswered:
                message = replace(message, call_id=message.call_id or self._unanswered[0])
                if message.call_id in self._unanswered:
                    self._unanswered.remove(message.call_id)
            super().add(message)

    def reply(self, turn: Turn, *, kept: bool = True) -> Turn:
        turn = super().reply(turn if self._replies else replace(turn, tools=self.tools), kept=kept)
        self._replies += 1
        self._unanswered = [call.id for call in turn.calls] if kept else []
        return turn
