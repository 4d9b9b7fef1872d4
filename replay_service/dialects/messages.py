"""Anthropic Messages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, assert_never

import orjson

from replay_service import jsontext
from replay_service.dialects.base import (
    Dialect,
    Event,
    InvalidRequest,
    Reply,
    Request,
    Split,
    TokenCounter,
    Vendor,
    count_in,
    json_arguments,
    named_event,
    objects,
    optional,
    request_object,
    required,
    text_of,
    tool_of,
)
from replay_service.trajectory import Conversation, FinishReason, Message, Part, Reasoning, Text, ToolCall, Turn, Usage

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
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


def parse(body: bytes) -> Request:
    request = request_object(body)
    if not (turns := objects(request, "messages")):
        raise InvalidRequest("`messages` must be a list with at least one message")
    # One message for each system block: agents change the first from call to call.
    messages = [Message("system", text_of([block])) for block in _blocks(request, "system")]
    for turn in turns:
        messages += read_message(turn)
    tools = objects(request, "tools")
    return Request(
        Conversation.of(messages, bool(tools)),
        optional(request, "model", str),
        bool(optional(request, "stream", bool)),
        lambda: tuple(tool_of(tool, "input_schema") for tool in tools),
    )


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
    results = [
        Message(
            "tool",
            text_of(block.get("content")),
            call_id=optional(block, "tool_use_id", str),
            is_error=bool(block.get("is_error")),
        )
        for block in blocks
        if block.get("type") == "tool_result"
    ]
    text = text_of(blocks)
    return [*results, Message(role, text)] if text or not results else results


def read_parts(blocks: Iterable[Mapping[str, Any]]) -> tuple[Part, ...]:
    parts: list[Part] = []
    for block in blocks:
        match block.get("type"):
            case "text":
                parts.append(Text(required(block, "text", str)))
            case "thinking":
                parts.append(Reasoning(required(block, "thinking", str), optional(block, "signature", str) or None))
            case "redacted_thinking":
                parts.append(Reasoning("", required(block, "data", str), redacted=True))
            case "tool_use":
                arguments = jsontext.arguments_text(block.get("input"))
                parts.append(ToolCall(required(block, "id", str), required(block, "name", str), arguments))
    return tuple(parts)


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    read, written = count_in(usage, "cache_read_input_tokens"), count_in(usage, "cache_creation_input_tokens")
    thinking = count_in(usage, "output_tokens_details", "thinking_tokens")
    return Usage(
        count_in(usage, "input_tokens") + read + written, count_in(usage, "output_tokens"), read, written, thinking
    )


def read_reply(reply: Any) -> Turn | None:
    if reply.get("type") == "error" or "content" not in reply:
        return None
    blocks = _blocks(reply, "content")
    parts = read_parts(blocks)
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    finish_reason = _FINISH_REASONS.get(reply.get("stop_reason")) or ("tool_calls" if has_calls else "stop")
    return Turn(parts, finish_reason, read_usage(reply.get("usage")), rebuilt=len(parts) < len(blocks))


def _input_json(call: ToolCall) -> str:
    """The arguments as the JSON object that this API demands: the recorded text wherever it is one."""
    text = jsontext.without_surrogates(json_arguments(call)) or "{}"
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


def _block(part: Part) -> dict[str, Any]:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Reasoning(redacted=True):
            return {"type": "redacted_thinking", "data": part.signature or ""}
        case Reasoning():
            return {"type": "thinking", "thinking": part.text, "signature": part.signature or _STAND_IN_SIGNATURE}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": orjson.Fragment(_input_json(part))}
        case _:
            assert_never(part)


def _message(reply: Reply) -> dict[str, Any]:
    turn, usage = reply.turn, reply.turn.usage or Usage()
    finish_reason = "tool_calls" if turn.finish_reason == "stop" and turn.calls else turn.finish_reason
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [_block(part) for part in turn.parts],
        "stop_reason": _STOP_REASONS[finish_reason],
        "stop_sequence": None,
        "usage": {
            "input_tokens": max(0, usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        },
    }


def render(reply: Reply) -> bytes:
    return jsontext.dumps(_message(reply))


def stream(reply: Reply, split: Split) -> Iterator[Event]:
    message = _message(reply)
    usage_so_far = {**message["usage"], "output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
    opened: dict[str, Any] = {**message, "content": [], "stop_reason": None, "usage": usage_so_far}
    yield named_event({"type": "message_start", "message": opened})
    empty = {"text": "", "thinking": "", "signature": "", "input": {}}
    for index, (part, block) in enumerate(zip(reply.turn.parts, message["content"], strict=True)):
        emptied = {name: empty.get(name, value) for name, value in block.items()}
        yield named_event({"type": "content_block_start", "index": index, "content_block": emptied})
        for delta, tokens in _deltas(part, block, split):
            yield named_event({"type": "content_block_delta", "index": index, "delta": delta}, tokens)
        yield named_event({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield named_event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
    yield named_event({"type": "message_stop"})


def _deltas(part: Part, block: dict[str, Any], split: Split) -> Iterator[tuple[dict[str, str], int]]:
    if isinstance(part, ToolCall):
        kind, field, text = "input_json_delta", "partial_json", _input_json(part)
    else:
        kind, field, text = f"{block['type']}_delta", block["type"], part.text
    for piece, tokens in split(text):
        yield {"type": kind, field: piece}, tokens
    if "signature" in block:
        yield {"type": "signature_delta", "signature": block["signature"]}, 0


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


class MessagesAssembler:
    def __init__(self) -> None:
        self.token_events = 0
        self.ended = False
        self._failed = False
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: dict[str, Any] = {}
        self._stop_reason: str | None = None

    def feed(self, data: str) -> None:
        if self.ended:
            return
        event = jsontext.loads(data)
        match event.get("type"):
            case "message_start":
                self._usage = dict(event["message"].get("usage") or {})
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self.token_events += 1
                for field in ("text", "thinking", "signature", "partial_json"):
                    if event["delta"].get(field):
                        self._pieces.setdefault((event["index"], field), []).append(event["delta"][field])
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason")
                self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
            case "message_stop":
                self.ended = True
            case "error":
                self.ended = self._failed = True

    def turn(self) -> Turn | None:
        if self._failed or self._stop_reason is None:
            return None
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, field), pieces in self._pieces.items():
            if field == "partial_json":
                blocks[index]["input"] = "".join(pieces)
            else:
                blocks[index][field] = (blocks[index].get(field) or "") + "".join(pieces)
        return read_reply({"content": list(blocks.values()), "stop_reason": self._stop_reason, "usage": self._usage})


DIALECT = Dialect(
    name="messages",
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
    route="/messages",
    counter=TokenCounter(
        route="/messages/count_tokens", render=lambda tokens: jsontext.dumps({"input_tokens": tokens})
    ),
    miss_status=404,
    parse=parse,
    render=render,
    stream=stream,
    error=error,
    read_reply=read_reply,
    assembler=MessagesAssembler,
)
