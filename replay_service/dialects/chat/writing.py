"""Our parts to a body, and either of them to chunks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, assert_never

from replay_service.dialects.base import (
    Json,
    Reply,
    json_arguments,
    native_of,
    without,
)
from replay_service.dialects.chat.assembling import merge_delta
from replay_service.dialects.chat.fields import DONE, NAME, REASONING_FIELDS, finish_reason_of
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import (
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

_TEXT_FIELDS = ("content", "refusal", *REASONING_FIELDS)


def write_message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id or "", "content": message.text}
    if message.calls:
        return {"role": message.role, "content": message.text or None, "tool_calls": _write_calls(message.calls)}
    return {"role": message.role, "content": message.text}


def _write_calls(calls: Iterable[ToolCall]) -> list[Json]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json_arguments(call)},
            **native_of(call, NAME),
        }
        for call in calls
    ]


def _write_usage(usage: Usage | None) -> dict[str, Any]:
    usage = usage or Usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _as_delta(part: Part) -> Json:
    match part:
        case Text():
            return {"refusal" if part.refusal else "content": part.text}
        case Reasoning():
            return {native_of(part, NAME).get("as", REASONING_FIELDS[0]): part.text}
        case ToolCall():
            return {"tool_calls": _write_calls([part])}
        case Opaque():
            return {"content": [part.item]} if "type" in part.item else part.item
        case _:
            assert_never(part)


def _envelope(reply: Reply, kind: str) -> Json:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": reply.model}


def _finish_reason(turn: Turn) -> str:
    return str(native_of(turn, NAME).get("finish_reason", turn.finish_reason))


def compose(reply: Reply) -> Json:
    turn, fields = reply.turn, dict[str, Any]()
    calls = []
    for delta in map(_as_delta, reply.parts_for(NAME)):
        calls += delta.get("tool_calls", ())
        merge_delta(fields, {name: value for name, value in delta.items() if value and name != "tool_calls"})
    message = {"role": "assistant", "content": fields.pop("content", None if turn.calls or "refusal" in fields else "")}
    if calls:
        message["tool_calls"] = calls
    message |= fields | without(native_of(turn, NAME), "finish_reason")
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(turn)}
    return {**_envelope(reply, "chat.completion"), "choices": [choice], "usage": _write_usage(turn.usage)}


# To events


def events_of_turn(reply: Reply) -> Iterator[SentEvent]:
    turn, envelope = reply.turn, _envelope(reply, "chat.completion.chunk")
    opening = {"role": "assistant"} if turn.calls and not turn.text else {"role": "assistant", "content": ""}
    deltas = [
        opening | without(native_of(turn, NAME), "finish_reason"),
        *_split_calls(map(_as_delta, reply.parts_for(NAME))),
    ]
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish_reason(turn)})
    return _chunks(envelope, {}, choices, _write_usage(turn.usage) if reply.include_usage else None)


def events_of_body(body: Json, include_usage: bool) -> Iterator[SentEvent]:
    """Fields that we do not know go out once, in the first chunk, from which the SDK takes them."""
    fields = without(body, "choices", "usage") | {"object": "chat.completion.chunk"}
    envelope = {name: value for name, value in fields.items() if not isinstance(value, dict | list)}
    choices = []
    for position, choice in enumerate(body.get("choices") or ()):
        message, index = choice.get("message") or {}, choice.get("index", position)
        written = [name for name in (*REASONING_FIELDS, "content", "refusal", "tool_calls") if message.get(name)]
        others = without(choice, "message", "finish_reason", "logprobs")
        choices.append({**others, "index": index, "delta": without(message, *written), "finish_reason": None})
        deltas = _split_calls({name: message[name]} for name in written)
        choices += [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas]
        logprobs = {"logprobs": choice["logprobs"]} if "logprobs" in choice else {}
        reason = choice.get("finish_reason") or finish_reason_of(None, bool(message.get("tool_calls")))
        choices.append({"index": index, "delta": {}, **logprobs, "finish_reason": reason})
    return _chunks(envelope, fields, choices, body.get("usage") if include_usage else None)


def _split_calls(deltas: Iterable[Json]) -> Iterator[Json]:
    """Each call as its name, and then its arguments."""
    index = 0
    for delta in deltas:
        if "tool_calls" not in delta and any(delta.values()):
            yield delta
        for call in delta.get("tool_calls", ()):
            function = call.get("function")
            if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str) and arguments:
                yield {
                    "tool_calls": [
                        {"index": index, **without(call, "index"), "function": {**function, "arguments": ""}}
                    ]
                }
                yield {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}
            else:
                yield {"tool_calls": [{"index": index, **without(call, "index")}]}
            index += 1


def _chunks(envelope: Json, once: Json, choices: Sequence[Json], usage: Any) -> Iterator[SentEvent]:
    no_usage_yet = {"usage": None} if usage else {}
    for position, choice in enumerate(choices):
        yield SentEvent({**envelope, **({} if position else once), "choices": [choice], **no_usage_yet}, "")
    if usage:
        yield SentEvent({**envelope, "choices": [], "usage": usage}, "")
    yield DONE


def text_paths(chunk: Json) -> list[JsonPath]:
    paths: list[JsonPath] = []
    for position, choice in enumerate(chunk.get("choices") or ()):
        delta, above = choice.get("delta") or {}, ("choices", position, "delta")
        paths += [(*above, name) for name in delta if name in _TEXT_FIELDS and delta[name]]
        for number, call in enumerate(delta.get("tool_calls") or ()):
            for kind, field in ("function", "arguments"), ("custom", "input"):
                if (call.get(kind) or {}).get(field):
                    paths.append((*above, "tool_calls", number, kind, field))
    return paths
