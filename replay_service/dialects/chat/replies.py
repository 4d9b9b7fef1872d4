"""A reply's body, or an assistant message, to our parts."""

from collections.abc import Mapping
from typing import Any

from replay_service import jsontext
from replay_service.dialects.base import (
    count_in,
    objects,
    optional,
    required,
    text_of,
    with_native,
    without,
)
from replay_service.dialects.chat.fields import NAME, REASONING_FIELDS, finish_reason_of
from replay_service.trajectory import (
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    Turn,
    Usage,
)

_OUTPUT_FIELDS = ("audio", "images")  # of a message: output that only this API can carry
_NOTE_FIELDS = ("annotations", "reasoning_details")


def read_reply(reply: Any) -> Turn | None:
    choices = objects(reply, "choices")
    if reply.get("error") or not choices or choices[0].get("finish_reason") == "error":
        return None
    return read_turn(choices[0]["message"], choices[0].get("finish_reason"), reply.get("usage"))


def read_turn(message: Mapping[str, Any], finish_reason: str | None = None, usage: Any = None) -> Turn:
    """A turn from an assistant message."""
    parts: list[Part] = []
    if field := next((name for name in REASONING_FIELDS if message.get(name) and type(message[name]) is str), None):
        parts.append(Reasoning(message[field], native=None if field == REASONING_FIELDS[0] else {NAME: {"as": field}}))
    parts += content_parts(message.get("content"))
    if refusal := optional(message, "refusal", str):
        parts.append(Text(refusal, refusal=True))
    parts += [Opaque(NAME, {name: message[name]}) for name in _OUTPUT_FIELDS if _is_filled(message.get(name))]
    calls = [_read_call(call) for call in objects(message, "tool_calls")]
    if not calls and _is_filled(legacy := optional(message, "function_call", dict)):
        calls = [_read_call({"function": legacy})]
    native = {name: message[name] for name in _NOTE_FIELDS if message.get(name)}
    reason = finish_reason_of(finish_reason, bool(calls))
    if finish_reason == "abort":
        native["finish_reason"] = finish_reason
    return Turn((*parts, *calls), reason, read_usage(usage), native={NAME: native} if native else None)


def _is_filled(value: Any) -> bool:
    """Some servers send every field of the schema, with empty values."""
    return any(map(_is_filled, value.values())) if isinstance(value, dict) else bool(value)


def content_parts(content: Any) -> list[Part]:
    text = text_of(content)
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    thinking = [block for block in blocks if block.get("type") == "thinking"]
    refusals = [block for block in blocks if block.get("type") == "refusal"]
    return [
        *([Reasoning("".join(text_of(block.get("thinking")) for block in thinking))] if thinking else []),
        *([Text(text)] if text else []),
        *(Text(required(block, "refusal", str), refusal=True) for block in refusals),
        *(Opaque(NAME, block) for block in blocks if "text" not in block and block not in (*thinking, *refusals)),
    ]


def _read_call(call: Mapping[str, Any]) -> ToolCall | Opaque:
    call_id = optional(call, "id", str) or ""
    if custom := optional(call, "custom", dict):
        return ToolCall(call_id, required(custom, "name", str), required(custom, "input", str), freeform=True)
    if "function" not in call and call.get("type") not in (None, "function"):
        return Opaque(NAME, {"tool_calls": [call]})
    function = required(call, "function", dict)
    read = ToolCall(call_id, required(function, "name", str), jsontext.arguments_text(function.get("arguments")))
    return with_native(read, NAME, without(call, "id", "type", "function", "index"), {})


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    return Usage(
        count_in(usage, "prompt_tokens"),
        count_in(usage, "completion_tokens"),
        count_in(usage, "prompt_tokens_details", "cached_tokens") or count_in(usage, "prompt_cache_hit_tokens"),
        count_in(usage, "prompt_tokens_details", "cache_write_tokens")
        or count_in(usage, "cache_creation_input_tokens"),
        count_in(usage, "completion_tokens_details", "reasoning_tokens"),
    )
