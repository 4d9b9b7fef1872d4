"""OpenAI Chat Completions."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, assert_never

from replay_service import jsontext
from replay_service.dialects.base import (
    OPENAI,
    CallUrl,
    Deltas,
    Dialect,
    InvalidRequest,
    Json,
    Reply,
    Request,
    content_of,
    count_in,
    json_arguments,
    merge_into,
    native_of,
    objects,
    openai_error,
    optional,
    required,
    text_of,
    tool_of,
    with_all_reasoning,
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
    Role,
    Text,
    Tool,
    ToolCall,
    Turn,
    Usage,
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


# Requests

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def parse(body: bytes, url: CallUrl) -> Request:
    request, items = skimmed(body, "messages")
    if not items:
        raise InvalidRequest("`messages` must be a list with at least one message")
    return Request(
        api=NAME,
        history=_history_of(items, keys_of(items)),
        model=optional(request, "model", str) or url.model,
        tools=tuple(map(_read_tool, objects(request, "tools") + objects(request, "functions"))),
        options=options_of(request, "model", "tools", "functions"),
        stream=bool(optional(request, "stream", bool)),
        include_usage=bool((optional(request, "stream_options", dict) or {}).get("include_usage")),
        choices=optional(request, "n", int) or 1,
    )


def _read_tool(tool: Json) -> Tool:
    inner = optional(tool, "function", dict) or optional(tool, "custom", dict) or {}
    return tool_of(without(tool, "function", "custom") | inner)


def read_message(message: Mapping[str, Any]) -> Message:
    role = _ROLES.get(required(message, "role", str))
    if role is None:
        raise InvalidRequest(f"a message's `role` must be one of {', '.join(_ROLES)}")
    if role == "assistant":
        return read_turn(message).as_message()
    text, attachments = content_of(message.get("content"))
    call_id = optional(message, "tool_call_id", str) if role == "tool" else None
    return Message(role, text, call_id=call_id, attachments=attachments)


def _read_item(item: Item) -> list[Message]:
    sent = object_in(item, "messages")
    message, rest = read_message(sent), without(sent, "content")
    if rest["role"] == message.role:
        del rest["role"]
    calls = (rest.pop("tool_calls", None) or ()) if message.role == "assistant" else ()
    return [with_fields(message, other_fields([*map(_rest_of_call, calls), rest], sent.get("content")))]


def _rest_of_call(call: Json) -> Json:
    inner = call.get("custom") or call.get("function")
    rest = without(call, "function", "custom", *(["type"] if call.get("type") == "function" else []))
    return rest | (without(inner, "name", "arguments", "input") if isinstance(inner, dict) else {})


_history_of = HistoryReader(_read_item)


# A body to our parts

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
    if not isinstance(content, list):
        return [Text(text)] if text else []
    blocks = [block for block in content if isinstance(block, dict)]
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
    counts = Usage(
        count_in(usage, "prompt_tokens"),
        count_in(usage, "completion_tokens"),
        count_in(usage, "prompt_tokens_details", "cached_tokens") or count_in(usage, "prompt_cache_hit_tokens"),
        count_in(usage, "prompt_tokens_details", "cache_write_tokens")
        or count_in(usage, "cache_creation_input_tokens"),
        count_in(usage, "completion_tokens_details", "reasoning_tokens") or count_in(usage, "reasoning_tokens"),
    )
    return with_all_reasoning(counts, count_in(usage, "total_tokens"))


# Our parts to a body

_BESIDE_MESSAGE = ("finish_reason", "prompt_token_ids", "token_ids", "logprobs")  # of a turn's native fields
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


def _sampled_tokens(turn: Turn) -> tuple[Json, Json]:
    """The token ids and logprobs of a log, where vLLM puts them: the body's fields, and the choice's."""
    native = native_of(turn, NAME)
    ids, logprobs = native.get("token_ids") or (), native.get("logprobs")
    if logprobs and isinstance(logprobs, list):  # numbers alone: the tokens' text is lost
        tokens = [f"token_id:{id_}" for id_ in ids] if len(ids) == len(logprobs) else [""] * len(logprobs)
        pairs = zip(tokens, logprobs, strict=True)
        logprobs = {
            "content": [{"token": token, "logprob": p, "bytes": None, "top_logprobs": []} for token, p in pairs]
        }
    of_prompt = {"prompt_token_ids": native["prompt_token_ids"]} if native.get("prompt_token_ids") else {}
    return of_prompt, {name: value for name, value in (("logprobs", logprobs), ("token_ids", ids)) if value}


def compose(reply: Reply) -> Json:
    turn, fields = reply.turn, dict[str, Any]()
    calls = []
    for delta in map(_as_delta, reply.parts_for(NAME)):
        calls += delta.get("tool_calls", ())
        merge_delta(fields, {name: value for name, value in delta.items() if value and name != "tool_calls"})
    message = {"role": "assistant", "content": fields.pop("content", None if turn.calls or "refusal" in fields else "")}
    if calls:
        message["tool_calls"] = calls
    message |= fields | without(native_of(turn, NAME), *_BESIDE_MESSAGE)
    of_prompt, of_reply = _sampled_tokens(turn)
    choice = {"index": 0, "message": message, **of_reply, "finish_reason": _finish_reason(turn)}
    return {**_envelope(reply, "chat.completion"), "choices": [choice], "usage": _write_usage(turn.usage), **of_prompt}


# To events


def events_of_turn(reply: Reply) -> Iterator[SentEvent]:
    turn, envelope = reply.turn, _envelope(reply, "chat.completion.chunk")
    opening = {"role": "assistant"} if turn.calls and not turn.text else {"role": "assistant", "content": ""}
    deltas = [
        opening | without(native_of(turn, NAME), *_BESIDE_MESSAGE),
        *_split_calls(map(_as_delta, reply.parts_for(NAME))),
    ]
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    of_prompt, of_reply = _sampled_tokens(turn)
    choices.append({"index": 0, "delta": {}, **of_reply, "finish_reason": _finish_reason(turn)})
    return _chunks(envelope, of_prompt, choices, _write_usage(turn.usage) if reply.include_usage else None)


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


# Events to a body

_NAMING_FIELDS = ("role", "id", "type", "name", "format")  # some servers repeat these in every chunk


def assemble(events: Sequence[SentEvent]) -> Json | None:
    body: Json = {}
    choices: dict[int, Json] = {}
    for event in events:
        chunk = event.fields or {}
        for name, value in chunk.items():
            if value or name not in body:
                body[name] = value
        for piece in objects(chunk, "choices"):
            choice = choices.get(index := piece.get("index") or 0)
            if choice is None:
                choice = choices[index] = {"index": 0, "message": {"role": "assistant", "content": None}}
            merge_delta(choice["message"], piece.get("delta") or {})
            for name, value in piece.items():
                is_repeated = name in choice and (value is None or (type(value) is int and choice[name] is value))
                if not is_repeated and name not in ("delta", "message"):
                    merge_into(choice, {name: value}, lambda name: False)
    is_finished = choices and all(choice.get("finish_reason") for choice in choices.values())
    if not (is_finished or any(event.data == DONE.data for event in events) or body.get("error")):
        return None
    for choice in choices.values():
        if calls := choice["message"].get("tool_calls"):
            choice["message"]["tool_calls"] = [without(call, "index") for call in calls]
        choice["finish_reason"] = choice.get("finish_reason") or finish_reason_of(None, bool(calls))
    return body | {"object": "chat.completion", "choices": [choice for _, choice in sorted(choices.items())]}


def merge_delta(message: Json, delta: Json) -> None:
    for name, value in delta.items():
        known = message.get(name)
        if isinstance(value, str) and isinstance(known, str) and name not in _NAMING_FIELDS:
            message[name] = known + value
        elif name == "content" and known and value and list in (type(known), type(value)):
            message[name] = _joined_blocks([*_as_blocks(known), *_as_blocks(value)])
        elif name in ("tool_calls", "reasoning_details") and isinstance(value, list):
            message[name] = known or []
            for fragment in value:
                _merge_fragment(message[name], fragment)
        else:
            merge_into(message, {name: value}, lambda name: name not in _NAMING_FIELDS)


def _as_blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _joined_blocks(blocks: Iterable[Json]) -> list[Json]:
    """Successive pieces of text, or of thinking, as one block."""
    joined: list[Json] = []
    for block in blocks:
        kind, last = block.get("type"), joined[-1] if joined else {}
        if kind in ("text", "thinking") and last.keys() == block.keys() == {"type", kind}:
            whole = last[kind] + block[kind]
            joined[-1] = {**block, kind: _joined_blocks(whole) if isinstance(whole, list) else whole}
        else:
            joined.append(block)
    return joined


def _merge_fragment(items: list[Json], fragment: Json) -> None:
    """Add a piece of a call, or of a reasoning detail. An item keeps its first id: some servers change it."""
    item = next((item for item in reversed(items) if item.get("index") == fragment.get("index")), None)
    if item is None or _starts_another(item, fragment):
        items.append(item := {})
    old_name, new_name = _function_in(item).get("name"), _function_in(fragment).get("name")
    merge_into(item, without(fragment, "id") if item.get("id") else fragment, lambda name: name not in _NAMING_FIELDS)
    if old_name and new_name and old_name != new_name:  # the name itself comes in pieces
        _function_in(item)["name"] = old_name + new_name


def _function_in(call: Json) -> Json:
    return call.get("function") or call.get("custom") or {}


def _starts_another(item: Json, fragment: Json) -> bool:
    """Some servers give every call index 0 or none, and some of those give no id either."""
    if item.get("type") and fragment.get("type") and item["type"] != fragment["type"]:
        return True
    old, new = _function_in(item), _function_in(fragment)
    if not new.get("name"):
        return False
    if fragment.get("id") and fragment["id"] != item.get("id"):
        return True
    is_new = new["name"] != old.get("name") or bool(str(new.get("arguments") or "").strip())
    return is_new and _is_whole_json(old.get("arguments"))


def _is_whole_json(arguments: Any) -> bool:
    try:
        return isinstance(jsontext.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False


DIALECT = Dialect(
    name=NAME,
    title="OpenAI Chat Completions",
    vendor=OPENAI,
    path="/v1/chat/completions",
    other_paths=("/openai/deployments/{deployment}/chat/completions",),
    route=re.compile(r"(?:/openai/deployments/(?P<model>[^/]+)|.*)/chat/completions"),
    miss_status=404,
    parse=parse,
    error=openai_error,
    read_reply=read_reply,
    compose=compose,
    events_of_body=events_of_body,
    events_of_turn=events_of_turn,
    assemble=assemble,
    is_last=lambda event: event.data == DONE.data,
    deltas=Deltas(
        paths=text_paths,
        repeated={"index", "object", "created", "model", "system_fingerprint", "service_tier", "obfuscation"},
        opening={"role", "id", "type", "name"},
        closing={"finish_reason", "usage"},
    ),
)
