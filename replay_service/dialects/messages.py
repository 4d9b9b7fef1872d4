"""Anthropic Messages."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, assert_never

import orjson

from replay_service import jsontext
from replay_service.dialects.base import (
    CallUrl,
    Deltas,
    Dialect,
    InvalidRequest,
    Json,
    Reply,
    Request,
    TokenCounter,
    Vendor,
    content_of,
    count_in,
    json_arguments,
    merge_into,
    native_of,
    objects,
    optional,
    required,
    text_of,
    tool_of,
    with_native,
    without,
)
from replay_service.dialects.fields import options_of, other_fields, with_fields
from replay_service.dialects.items import HistoryReader, Item, keys_of, object_in, skimmed
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import (
    FinishReason,
    JsonPath,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
    Turn,
    Usage,
)

NAME = "messages"
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
    "pause": "pause_turn",
}
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "pause_turn": "pause",
    "compaction": "pause",
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Clients drop a thinking block that has no signature. None of them can verify one.
_STAND_IN_SIGNATURE = "replay"
_STREAMED_FIELDS = {"text": "text", "thinking": "thinking", "tool_use": "input"}  # by the block's type


class _SpelledInput(dict[str, Any]):
    """A tool's input that remembers how the model wrote it."""

    def __init__(self, text: str) -> None:
        self.text = text
        super().__init__(orjson.loads(_as_object(text)))


# Requests


def parse(body: bytes, url: CallUrl) -> Request:
    request, items = skimmed(body, "messages")
    if not items:
        raise InvalidRequest("`messages` must be a list with at least one message")
    # One message for each system block: agents change the first from call to call.
    system = [Message("system", text_of([b]), fields=other_fields([], [b])) for b in _blocks(request, "system")]
    return Request(
        api=NAME,
        history=_history_of(items, keys_of(items)).after(system),
        model=optional(request, "model", str),
        tools=tuple(tool_of(tool, "input_schema") for tool in objects(request, "tools")),
        options=options_of(request, "system", "model", "tools"),
        stream=bool(optional(request, "stream", bool)),
    )


def _read_item(item: Item) -> list[Message]:
    sent = object_in(item, "messages")
    messages, blocks = read_message(sent), _blocks(sent, "content")
    results = [block for block in blocks if block.get("type") == "tool_result" and sent["role"] != "assistant"]
    calls = [block for block in blocks if block.get("type") == "tool_use" and sent["role"] == "assistant"]
    own = [block for block in blocks if block not in results and block not in calls]
    pieces: list[tuple[list[Json], Any]] = [
        ([without(result, "type", "content", "is_error")], result.get("content")) for result in results
    ]
    if len(messages) > len(results):
        pieces.append(([without(call, "type", "name", "input") for call in calls], own))
    pieces[-1][0].insert(0, without(sent, "role", "content"))
    return [with_fields(message, other_fields(*piece)) for message, piece in zip(messages, pieces, strict=True)]


_history_of = HistoryReader(_read_item)


def _blocks(source: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    content = source.get(name)
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(source, name)


def read_message(message: Mapping[str, Any]) -> list[Message]:
    """One wire message: a user's may hold several tool results, and text after them."""
    role, blocks = message.get("role"), _blocks(message, "content")
    if role == "assistant":
        return [Turn(read_parts(blocks)).as_message()]
    if role not in ("user", "system"):
        raise InvalidRequest("a message's `role` must be user, assistant or system")
    results = [_read_result(block) for block in blocks if block.get("type") == "tool_result"]
    text, attachments = content_of([block for block in blocks if block.get("type") != "tool_result"])
    return [*results, Message(role, text, attachments=attachments)] if text or attachments or not results else results


def _read_result(block: Mapping[str, Any]) -> Message:
    text, attachments = content_of(block.get("content"))
    call_id, is_error = optional(block, "tool_use_id", str), bool(block.get("is_error"))
    return Message("tool", text, call_id=call_id, is_error=is_error, attachments=attachments)


# A body to our parts


def read_reply(reply: Any) -> Turn | None:
    if reply.get("type") == "error" or "content" not in reply:
        return None
    parts, stop_reason = read_parts(_blocks(reply, "content")), reply.get("stop_reason")
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    finish_reason = _FINISH_REASONS.get(stop_reason) or ("tool_calls" if has_calls else "stop")
    native = {name: value for name, value in reply.items() if name.startswith("stop_") and value}
    if stop_reason in (_STOP_REASONS[finish_reason], "end_turn", "tool_use"):
        del native["stop_reason"]
    return Turn(parts, finish_reason, read_usage(reply.get("usage")), native={NAME: native} if native else None)


def read_parts(blocks: Iterable[Mapping[str, Any]]) -> tuple[Part, ...]:
    return tuple(map(_read_block, blocks))


def _read_block(block: Mapping[str, Any]) -> Part:
    others = without(block, "type", "text", "thinking", "signature", "data", "id", "name", "input", "cache_control")
    match optional(block, "type", str):
        case "text":
            return with_native(Text(required(block, "text", str)), NAME, others, {})
        case "thinking":
            thinking = Reasoning(required(block, "thinking", str), optional(block, "signature", str) or None)
            return with_native(thinking, NAME, others, {})
        case "redacted_thinking":
            return Reasoning("", required(block, "data", str), redacted=True)
        case "tool_use":
            call = ToolCall(required(block, "id", str), required(block, "name", str), _input_text(block))
            return with_native(call, NAME, others, {})
        case kind:
            is_hosted = kind in ("server_tool_use", "mcp_tool_use") or str(kind).endswith("_tool_result")
            item = {name: dict(value) if isinstance(value, dict) else value for name, value in block.items()}
            return Opaque(NAME, item, optional=is_hosted)


def _input_text(block: Mapping[str, Any]) -> str:
    given = block.get("input")
    return given.text if isinstance(given, _SpelledInput) else jsontext.arguments_text(given)


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    read, written = count_in(usage, "cache_read_input_tokens"), count_in(usage, "cache_creation_input_tokens")
    thinking = count_in(usage, "output_tokens_details", "thinking_tokens")
    return Usage(
        count_in(usage, "input_tokens") + read + written, count_in(usage, "output_tokens"), read, written, thinking
    )


# Our parts to a body


def _as_object(arguments: str) -> str:
    """The arguments as the JSON object that this API demands: the recorded text wherever it is one."""
    text = jsontext.without_surrogates(arguments) or "{}"
    try:
        if isinstance(orjson.loads(text), dict):
            return text
    except orjson.JSONDecodeError:
        try:  # the SDK refuses escaped lone surrogates too
            mended = jsontext.without_surrogates(jsontext.arguments_text(jsontext.loads(text)))
            if isinstance(orjson.loads(mended), dict):
                return mended
        except ValueError:
            pass
    return jsontext.arguments_text({"INVALID_JSON": text})


def _block(part: Part) -> Json:
    match part:
        case Text():
            block: Json = {"type": "text", "text": part.text}
        case Reasoning(redacted=True):
            block = {"type": "redacted_thinking", "data": part.signature or ""}
        case Reasoning():
            block = {"type": "thinking", "thinking": part.text, "signature": part.signature or _STAND_IN_SIGNATURE}
        case ToolCall():
            spelled = _SpelledInput(_as_object(json_arguments(part)))
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": spelled}
        case Opaque():
            return part.item
        case _:
            assert_never(part)
    return block | native_of(part, NAME)


def compose(reply: Reply) -> Json:
    turn, usage = reply.turn, reply.turn.usage or Usage()
    finish_reason = "tool_calls" if turn.finish_reason == "stop" and turn.calls else turn.finish_reason
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [_block(part) for part in reply.parts_for(NAME)],
        "stop_reason": _STOP_REASONS[finish_reason],
        "stop_sequence": None,
        "usage": {
            "input_tokens": max(0, usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        },
        **native_of(turn, NAME),
    }


def encode(message: Json) -> bytes:
    def spelled(block: Json) -> Json:
        given = block.get("input")
        return (
            {**block, "input": orjson.Fragment(_as_object(given.text))} if isinstance(given, _SpelledInput) else block
        )

    blocks = message.get("content")
    return jsontext.dumps({**message, "content": list(map(spelled, blocks))} if isinstance(blocks, list) else message)


def error(status: int, code: str, message: str) -> bytes:
    kind = _ERROR_TYPES.get(status) or ("api_error" if status >= 500 else "invalid_request_error")
    return jsontext.dumps({"type": "error", "error": {"type": kind, "message": message}})


def _model_fields(name: str) -> dict[str, Any]:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }


# A body to events


def events_of_body(message: Json, include_usage: bool) -> Iterator[SentEvent]:
    usage = message["usage"] if isinstance(message.get("usage"), dict) else {}
    none_yet = {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
    ending = {name: value for name, value in message.items() if name.startswith("stop_")}
    usage_so_far = {name: none_yet.get(name, value) if value else value for name, value in usage.items()}
    opened = {**message, "content": [], **dict.fromkeys(ending), "usage": usage_so_far}
    yield SentEvent({"type": "message_start", "message": opened | without(ending, "stop_reason", "stop_sequence")})
    for index, block in enumerate(_blocks(message, "content")):
        field = _STREAMED_FIELDS.get(block.get("type", ""))
        empty = {field: {} if field == "input" else "", "signature": ""} if field else {}
        emptied = {name: empty.get(name, value) for name, value in block.items()}
        yield SentEvent({"type": "content_block_start", "index": index, "content_block": emptied})
        for delta in _deltas(block, field) if field else ():
            yield SentEvent({"type": "content_block_delta", "index": index, "delta": delta})
        yield SentEvent({"type": "content_block_stop", "index": index})
    yield SentEvent({"type": "message_delta", "delta": ending, "usage": usage})
    yield SentEvent({"type": "message_stop"})


def _deltas(block: Json, field: str) -> Iterator[Json]:
    if field == "input":
        yield {"type": "input_json_delta", "partial_json": _input_text(block)}
    elif block.get(field):
        yield {"type": f"{field}_delta", field: block[field]}
    if block.get("signature"):
        yield {"type": "signature_delta", "signature": block["signature"]}


def _text_paths(event: Json) -> list[JsonPath]:
    delta = event.get("delta") if event.get("type") == "content_block_delta" else None
    return [("delta", name) for name in ("text", "thinking", "partial_json") if delta and delta.get(name)]


# Events to a body


def assemble(events: Sequence[SentEvent]) -> Json | None:
    message: Json = {}
    blocks: dict[int, Json] = {}
    for event in filter(None, (event.fields for event in events)):
        match event.get("type"):
            case "message_start":
                message = dict(event["message"])
            case "content_block_start":
                merge_into(blocks.setdefault(event["index"], {}), event["content_block"], lambda name: False)
            case "content_block_delta":
                delta = without(event["delta"], "type")
                delta = {"citations": [delta["citation"]]} if "citation" in delta else delta
                merge_into(blocks[event["index"]], delta, lambda name: True)
            case "message_delta":
                counts = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                message |= without(event, "type", "delta", "usage") | event["delta"]
                message["usage"] = (message.get("usage") or {}) | counts
            case "message_stop":
                message |= without(event, "type")
                message["stop_reason"] = message.get("stop_reason") or "end_turn"
            case "error":
                return event
    for block in blocks.values():
        if text := block.pop("partial_json", None):
            block["input"] = _SpelledInput(text)
    content = [*(message.get("content") or ()), *blocks.values()]
    return {**message, "content": content} if message.get("stop_reason") else None


DIALECT = Dialect(
    name=NAME,
    title="Anthropic Messages",
    vendor=Vendor(
        base_path="",
        url_variables=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        key_variables=("ANTHROPIC_API_KEY",),
        overriding_variables=("ANTHROPIC_AUTH_TOKEN",),
        key_header="x-api-key",
        telltale_header="anthropic-version",
        model_fields=_model_fields,
    ),
    path="/v1/messages",
    route=re.compile(r"(?:.*/v1)?/messages"),
    counter=TokenCounter(
        path="/v1/messages/count_tokens",
        route=re.compile(r"(?:.*/v1)?/messages/count_tokens"),
        render=lambda tokens: jsontext.dumps({"input_tokens": tokens}),
    ),
    miss_status=404,
    too_long="prompt is too long: {tokens} tokens > {limit} maximum",
    can_pause=True,
    parse=parse,
    error=error,
    read_reply=read_reply,
    compose=compose,
    encode=encode,
    events_of_body=events_of_body,
    assemble=assemble,
    is_last=lambda event: (event.fields or {}).get("type") in ("message_stop", "error"),
    deltas=Deltas(paths=_text_paths, repeated={"type", "index"}),
    envelope_key="message",
)
