"""Chat messages as logs and people write them: looser than on the wire."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.common.blocks import is_anthropics, respelled
from replay_service.agents.common.values import decoded, dig, id_of, reward_of
from replay_service.dialects import chat, messages, responses
from replay_service.dialects.base import native_of, objects, optional
from replay_service.files.history import Transcript
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Opaque, Tool, Trajectory, Turn, Wire

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_USUAL_FIELDS = {"role", "content", "tool_calls", "toolCalls", "function_call", "tool_call_id"}
_MAY_HOLD_OUTPUT = re.compile(r"(?i)(?:call|invocation|use)s?$|^(?:parts|text|value)$")


class _Sampled(TypedDict, total=False):
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float | None] | dict[str, Any]


def turn_of(message: Mapping[str, Any], finish_reason: str | None = None, usage: Any = None) -> Turn:
    message = _with_known_blocks(message)
    listed = decoded(message.get("tool_calls") or message.get("toolCalls")) or []
    if not isinstance(listed, list):
        raise ValueError("`tool_calls` must be a list")
    calls = [_call(call) for call in listed]
    if legacy_call := decoded(message.get("function_call")):
        calls = calls or [{"function": legacy_call}]
    turn = chat.read_turn({**message, "tool_calls": calls, "function_call": None}, finish_reason, usage)
    if usage and dig(usage, "input_tokens") is not None and usage.get("prompt_tokens") is None:
        api = responses if usage.get("input_tokens_details") else messages
        turn = replace(turn, usage=api.read_usage(usage))
    rebuilt = not all(
        call.get("id") and ("custom" in call or isinstance(call["function"].get("arguments"), str)) for call in calls
    )
    if _has_anthropic_blocks(message):
        blocks = Turn(messages.read_parts(objects(message, "content")))
        reasoning = turn.parts[:1] if turn.reasoning and not blocks.reasoning else ()
        parts = (*reasoning, *blocks.parts, *(() if blocks.calls else turn.calls))
        return replace(turn, parts=parts, rebuilt=rebuilt or bool(blocks.calls))
    if signed := messages.read_parts(objects(message, "thinking_blocks")):  # where LiteLLM keeps signatures
        turn = replace(turn, parts=(*signed, *turn.parts[bool(turn.reasoning) :]))
    return replace(turn, rebuilt=rebuilt)


def _error_in(message: Mapping[str, Any]) -> Turn | None:
    """A provider's error in place of a reply, as a fixture has it: `"error": {"status": 429}`."""
    found = re.fullmatch(r"([45]\d\d)(\.0)?", str(dig(message, "error", "status")))  # also typed as "429"
    if not found or any(map(message.get, _USUAL_FIELDS - {"role"})):
        return None
    status = int(found[1])
    code, text = (str(message["error"].get(name) or f"error_{status}") for name in ("code", "message"))
    body = jsontext.loads(chat.DIALECT.error(status, code, text))
    wire = Wire(api=chat.DIALECT.name, status=status, body=body)
    if re.fullmatch(r"[0-9.]+", seconds := str(message["error"].get("retry_after"))):
        wire = replace(wire, headers={"retry-after": seconds})
    return Turn((), wire=wire, unread=True)


def turn_of_response(response: Mapping[str, Any]) -> Turn | None:
    """The reply in a whole Chat Completions response, or None if the call failed."""
    choices = objects(response, "choices")
    if response.get("error") or not choices or choices[0].get("finish_reason") == "error":
        return None
    choice = {**(choices[0].get("provider_specific_fields") or {}), **choices[0]}  # where LiteLLM keeps the ids
    turn = turn_of(choice["message"], choice.get("finish_reason"), response.get("usage"))
    return with_tokens(turn, response.get("prompt_token_ids"), choice.get("token_ids"), choice.get("logprobs"))


def with_tokens(turn: Turn, prompt_ids: Any, ids: Any, logprobs: Any) -> Turn:
    """With what was logged for training. `logprobs` is Chat's object, or a number for each token."""
    logged = {"prompt_token_ids": prompt_ids, "token_ids": ids, "logprobs": logprobs}
    if not (fields := {name: value for name, value in logged.items() if value and isinstance(value, list | dict)}):
        return turn
    fields = dict(msgspec.convert(fields, _Sampled, strict=False))
    return replace(turn, native={**(turn.native or {}), chat.NAME: native_of(turn, chat.NAME) | fields})


def messages_of(message: Mapping[str, Any]) -> list[Message]:
    if message["role"] not in _ROLES:
        raise ValueError(f"the role {message['role']!r:.40} is none of {', '.join(_ROLES)}")
    if message["role"] == "assistant":
        return [turn_of(message).as_message()]
    if isinstance(message.get("content"), str):
        return [chat.read_message(message)]
    message = _with_known_blocks(message)
    if _has_anthropic_blocks(message):
        return messages.read_message({**message, "role": "system" if message["role"] == "system" else "user"})
    return [chat.read_message(message)]


def _with_known_blocks(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": list(map(respelled, content))}
    if content is None and isinstance(message.get("parts"), list):
        return {**message, "content": list(map(respelled, message["parts"]))}
    return message


def _has_anthropic_blocks(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_anthropics, content))


def not_understood(turn: Turn, message: Mapping[str, Any]) -> list[str]:
    """What a person should know about a reply that was read from `message`."""
    notes = [
        f"a reply holds a {str(part.item.get('type') or min(part.item, default=''))[:60]!r} that is not understood; "
        f"it is served as it is, over the {part.api} API only"
        for part in turn.parts
        if isinstance(part, Opaque) and not part.optional
    ]
    for block in map(respelled, content if isinstance(content := message.get("content"), list) else ()):
        if dig(block, "text") is not None and block.get("type") != "text":
            notes.append(f"a reply holds a {str(block.get('type'))[:60]!r} that is not understood beyond its text")
    for name in sorted(message.keys() - _USUAL_FIELDS):
        is_read = name == "parts" and message.get("content") is None
        if _MAY_HOLD_OUTPUT.search(name) and isinstance(message[name], str | list | dict) and message[name]:
            notes += [] if is_read else [f"a reply's field {name[:60]!r} is not understood and is not served"]
    if dig(message, "additional_kwargs", "tool_calls") and not turn.calls:
        notes.append("a reply's field 'additional_kwargs' is not understood and is not served")
    return notes


def _call(call: Any) -> dict[str, Any]:
    """In OpenAI's shape. Logs also hold flat calls, and either kind as a JSON string."""
    call = jsontext.loads(call) if isinstance(call, str) else call
    if not isinstance(call, dict):
        raise ValueError("a tool call must be an object")
    if None in call.values():  # as a table fills absent fields
        call = {name: value for name, value in call.items() if value is not None}
    if call.get("custom"):
        return dict(call)
    if call.get("function"):
        return {name: call[name] for name in ("id", "function", "extra_content") if name in call}
    if call.get("type") == "custom":
        return {"id": call.get("id"), "custom": {"name": call["name"], "input": call["arguments"]}}
    if "arguments" not in call and (others := call.keys() - {"id", "type", "name", "index"}):
        raise ValueError(f"a tool call has `{min(others)}` but no `arguments`")
    return {"id": call.get("id"), "function": call}


def header_of(row: Mapping[str, Any]) -> Trajectory:
    """What a data set's row says beside its messages."""
    model = optional(row, "model", str) or dig(row, "response", "model")
    return Trajectory((), id_of(row.get("instance_id")), model=model, reward=reward_of(row.get("reward")))


def once_each(file: LogFile) -> Callable[[str], None]:
    """Warns of each cause at its first line only: a data set repeats it in every row."""
    return cache(file.warn)


class ChatLog(Transcript):
    """Puts the tools on the first turn, and ties results that have no call id to the calls, in order."""

    def __init__(self, tools: tuple[Tool, ...] | None = None, warn: Callable[[str], None] | None = None) -> None:
        super().__init__()
        self._warn = warn
        self.tools = tools
        self._unanswered: list[str] = []
        self._replies = 0

    def take(self, logged: Sequence[Mapping[str, Any]]) -> None:
        """Messages of which each assistant's is a reply."""
        for message in logged:
            if message["role"] != "assistant":
                self.add(*messages_of(message))
            elif error := _error_in(message):
                self.side_call(replace(error, tools=self.tools), self.messages)
            else:
                finish_reason = message.get("finish_reason") or message.get("stop_reason")
                self.report(self.reply(turn_of(message, finish_reason, message.get("usage"))), message)

    def report(self, turn: Turn, message: Mapping[str, Any] | None = None) -> None:
        """Warn of what is not understood in a reply."""
        if self._warn:
            for note in not_understood(turn, message or {}):
                self._warn(note)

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
