"""A request to our messages."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from replay_service.dialects.base import (
    CallUrl,
    InvalidRequest,
    Request,
    ask_of,
    content_of,
    objects,
    optional,
    required,
    tool_of,
    without,
)
from replay_service.dialects.chat.fields import NAME
from replay_service.dialects.chat.replies import content_parts, read_turn
from replay_service.dialects.items import HistoryReader, Item, keys_of, object_in, skimmed
from replay_service.trajectory import (
    Ask,
    Message,
    Role,
    ToolCall,
    Turn,
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _FunctionCall(Struct, gc=False):
    id: str
    function: _Function


class _PlainMessage(Struct, gc=False):
    """The usual shape, which decodes several times quicker than a message of any shape."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_FunctionCall] | None = None
    tool_call_id: str | None = None
    refusal: None = None
    function_call: None = None
    audio: None = None


_decode_plain = Decoder(_PlainMessage).decode


def parse(body: bytes, url: CallUrl) -> Request:
    request, items = skimmed(body, "messages")
    if not items:
        raise InvalidRequest("`messages` must be a list with at least one message")
    history = _history_of(items, keys_of(items))
    model = optional(request, "model", str) or url.model
    include_usage = bool((optional(request, "stream_options", dict) or {}).get("include_usage"))
    listed = objects(request, "tools") + objects(request, "functions")
    tools = [optional(tool, "function", dict) or optional(tool, "custom", dict) or tool for tool in listed]

    def ask() -> Ask:
        options = without(request, "model", "tools", "functions", "seed", "stream_options")
        options["include_usage"] = include_usage or None
        return ask_of(NAME, model, options, tools, request.get("response_format"), request.get("seed"))

    return Request(
        history=history,
        model=model,
        stream=bool(optional(request, "stream", bool)),
        tools=lambda: tuple(map(tool_of, tools)),
        ask=ask,
        include_usage=include_usage,
        choices=optional(request, "n", int) or 1,
    )


def _read_item(item: Item) -> tuple[Message]:
    try:
        plain = _decode_plain(item)
    except (ValueError, RecursionError):
        return (read_message(object_in(item, "messages")),)
    return (_read_plain(plain),)


_history_of = HistoryReader(_read_item)


def _read_plain(message: _PlainMessage) -> Message:
    role, content = _ROLES[message.role], message.content or ""
    if role != "assistant":
        text, attachments = (content, ()) if isinstance(content, str) else content_of(content)
        return Message(role, text, (), message.tool_call_id if role == "tool" else None, None, None, attachments)
    calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    if isinstance(content, str):
        return Message(role, content, tuple(calls))
    return Turn((*content_parts(content), *calls)).as_message()


def read_message(message: Mapping[str, Any]) -> Message:
    role = _ROLES.get(required(message, "role", str))
    if role is None:
        raise InvalidRequest(f"a message's `role` must be one of {', '.join(_ROLES)}")
    if role == "assistant":
        return read_turn(message).as_message()
    text, attachments = content_of(message.get("content"))
    call_id = optional(message, "tool_call_id", str) if role == "tool" else None
    return Message(role, text, call_id=call_id, attachments=attachments)
