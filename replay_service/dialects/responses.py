"""OpenAI Responses."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, assert_never

from msgspec.structs import replace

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
    TokenCounter,
    content_of,
    count_in,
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
from replay_service.identity import History
from replay_service.memo import Memo
from replay_service.trajectory import (
    Attachment,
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

NAME = "responses"
_ID_PREFIX = "resp_"
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")
_OTHER_MODEL_ITEMS = (
    "reasoning",
    "compaction",
    "compaction_summary",
    "item_reference",
    "mcp_approval_request",
    *_HOSTED,
)
_ENDINGS = ("response.completed", "response.incomplete", "response.done", "response.failed", "error")
_TEXT_DELTAS = re.compile(r"response\.\w*(?:text|refusal|arguments|input|code)\.delta")
_Payload = tuple[str, Json]  # an event's type without "response.", and its fields


# Requests


_Source = Literal["m", "c", "t"]  # an input item is the model's, the client's, or a list of tools
_SOURCES: Memo[_Source] = Memo(100_000)  # by the items' keys
_RUNS = re.compile("m+|c")


def parse(body: bytes, url: CallUrl) -> Request:
    request, items = skimmed(body, "input")
    if isinstance(request.get("input"), str):
        items = [jsontext.dumps({"role": "user", "content": request["input"]})]
    else:
        optional(request, "input", list)
    previous = optional(request, "previous_response_id", str)
    # What the provider keeps for the client is history too.
    stored = [{"type": name, "value": request[name]} for name in ("conversation", "prompt") if request.get(name)]
    if not (items or stored or previous):
        raise InvalidRequest("`input` must be a string or a list of items")
    instructions, model = optional(request, "instructions", str), optional(request, "model", str)
    history, holders = _history_and_tool_holders(items)
    request["additional_tools"] = [without(holder, "tools", "id") for holder in holders]
    # A request that continues another does not take over its instructions, as it does the rest of its history.
    request["instructions"] = bool(previous and instructions) or None
    return Request(
        api=NAME,
        history=history.after([*([Message("system", instructions)] if instructions else []), *read_items(stored)]),
        model=model,
        tools=tuple(tool_of(tool) for holder in (request, *holders) for tool in objects(holder, "tools")),
        options=options_of(request, "input", "model", "tools", "previous_response_id", "conversation"),
        stream=bool(optional(request, "stream", bool)),
        continues=previous and previous.removeprefix(_ID_PREFIX),
    )


def _history_and_tool_holders(items: Sequence[Item]) -> tuple[History, list[Json]]:
    """The model's items that follow each other are one reply."""
    keys = keys_of(items)
    sources = "".join(_SOURCES.get_all(keys, items, _source_of))
    spans = [slice(*found.span()) for found in _RUNS.finditer(sources)]
    history = _history_of([items[span] for span in spans], [hash(tuple(keys[span])) for span in spans])
    return history, [jsontext.loads(items[found.start()]) for found in re.finditer("t", sources)]


def _source_of(unparsed: Item) -> _Source:
    item = object_in(unparsed, "input")
    return "m" if is_model_item(item) else "t" if _kind(item) == "additional_tools" else "c"


def _read_run(run: Sequence[Item]) -> list[Message]:
    items = list(map(jsontext.loads, run))
    (message,) = read_items(items)
    rests, blocks = list[Json](), list[Any]()
    for item in items:
        kind = _kind(item)
        if kind == "message":
            rests.append(without(item, "type", "content", *(["role"] if item["role"] == message.role else [])))
            content = item.get("content") or ""
            rests[-1]["empty message"] = (len(items) > 1 and content == "") or None
            blocks += [content] if isinstance(content, str) else content
        elif kind in ("function_call", "custom_tool_call"):
            rests.append(without(item, "name", "arguments", "input", *(["type"] if kind == "function_call" else [])))
        elif message.role == "tool":
            rests.append(without(item, "output", *(["type"] if kind == "function_call_output" else [])))
            blocks += item["output"] if isinstance(item.get("output"), list) else []
        else:
            blocks.append(item)
    return [with_fields(message, other_fields(rests, blocks))]


_history_of = HistoryReader(_read_run)


def _kind(item: Mapping[str, Any]) -> str:
    return optional(item, "type", str) or ("item_reference" if item.keys() == {"id"} else "message")


def is_model_item(item: Mapping[str, Any]) -> bool:
    kind = _kind(item)
    if kind == "message":
        return item.get("role") == "assistant"
    return kind in _OTHER_MODEL_ITEMS or kind.endswith("_call") or item.get("execution") == "server"


def read_items(items: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Input items as messages. A turn has no item of its own: it is a run of the model's items."""
    messages = []
    for from_model, run in groupby(items, is_model_item):
        if from_model:
            messages.append(Turn(tuple(map(_read_item, run))).as_message())
        else:
            messages += filter(None, map(_read_input, run))
    return messages


def _read_input(item: Mapping[str, Any]) -> Message | None:
    kind = _kind(item)
    if kind == "message":
        text, attachments = content_of(item.get("content"))
        return Message("user" if required(item, "role", str) == "user" else "system", text, attachments=attachments)
    if kind == "additional_tools":
        return None
    if not kind.endswith("_output"):
        return Message("user", attachments=(Attachment.of(item),))
    output = item.get("output", without(item, "type", "id", "call_id", "status"))
    text, attachments = (jsontext.canonical(output).decode(), ()) if isinstance(output, dict) else content_of(output)
    return Message("tool", text, call_id=optional(item, "call_id", str), attachments=attachments)


# A body to our parts


def read_reply(reply: Any) -> Turn | None:
    status = reply.get("status") or "completed"
    if reply.get("error") or status not in ("completed", "incomplete") or "output" not in reply:
        return None
    parts = read_parts(objects(reply, "output"))
    finish_reason: FinishReason = "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"
    if status == "incomplete":
        filtered = (reply.get("incomplete_details") or {}).get("reason") == "content_filter"
        finish_reason = "content_filter" if filtered else "length"
    elif reply.get("end_turn") is False and finish_reason == "stop":
        finish_reason = "pause"
    response_id = (optional(reply, "id", str) or "").removeprefix(_ID_PREFIX) or None
    return Turn(parts, finish_reason, read_usage(reply.get("usage")), response_id=response_id)


def read_parts(items: Iterable[Mapping[str, Any]]) -> tuple[Part, ...]:
    """The model's items as parts, one for each."""
    parts: list[Part] = []
    for item in items:
        part = _read_item(item)
        if not isinstance(part, Opaque):
            written = _plain_item(part, "")
            if isinstance(part, Text) and _is_plain(item.get("content")):
                written["content"] = item["content"]
            part = with_native(part, NAME, item, written)  # type: ignore[type-var]
        parts.append(part)
    return tuple(parts)


def _is_plain(content: Any) -> bool:
    blocks = content if isinstance(content, list) else []
    return len(blocks) <= 1 and not any(
        isinstance(b, dict) and any(without(b, "type", "text").values()) for b in blocks
    )


def _read_item(item: Mapping[str, Any]) -> Part:
    kind = _kind(item)
    if kind == "message":
        text, content = text_of(item.get("content")), item.get("content")
        blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
        refusal = "".join(optional(block, "refusal", str) or "" for block in blocks)
        return Text(text + refusal, refusal=bool(refusal and not text))
    if kind == "reasoning":
        summary = "\n\n".join(text_of([block]) for block in objects(item, "summary"))
        return Reasoning(summary or text_of(item.get("content")), optional(item, "encrypted_content", str))
    if kind in ("function_call", "custom_tool_call"):
        freeform = kind == "custom_tool_call"
        arguments = jsontext.arguments_text(item.get("input" if freeform else "arguments"))
        call_id, name = optional(item, "call_id", str) or "", required(item, "name", str)
        return ToolCall(call_id, name, arguments, freeform, optional(item, "namespace", str))
    return Opaque(NAME, dict(item), optional=kind in _HOSTED or item.get("execution") == "server")


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    counts = Usage(
        count_in(usage, "input_tokens"),
        count_in(usage, "output_tokens"),
        count_in(usage, "input_tokens_details", "cached_tokens"),
        count_in(usage, "input_tokens_details", "cache_write_tokens"),
        count_in(usage, "output_tokens_details", "reasoning_tokens"),
    )
    return with_all_reasoning(counts, count_in(usage, "total_tokens"))


# Our parts to a body


def _item(part: Part, suffix: str) -> Json:
    if isinstance(part, Opaque):
        return part.item
    item, native = _plain_item(part, suffix), native_of(part, NAME)
    if not native:
        return item
    if isinstance(part, Reasoning) and "content" in native and "summary" not in native:
        item["summary"] = []
    # Fields that hold the text again give way if the part has been edited.
    is_edited = _read_item(item | native) != replace(part, native=None)
    return (
        _plain_item(part, suffix) | without(native, "content", "summary", "arguments") if is_edited else item | native
    )


def _plain_item(part: Text | Reasoning | ToolCall, suffix: str) -> Json:
    match part:
        case Text():
            content = [{"type": "refusal", "refusal": part.text} if part.refusal else _output_text(part.text)]
            return {
                "type": "message",
                "id": f"msg_{suffix}",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        case Reasoning():
            summary = [{"type": "summary_text", "text": part.text}] if part.text else []
            sealed = {"encrypted_content": part.signature} if part.signature else {}
            return {"type": "reasoning", "id": f"rs_{suffix}", "summary": summary, **sealed}
        case ToolCall():
            call = {"call_id": part.id, "name": part.name, "status": "completed"}
            if part.namespace:
                call["namespace"] = part.namespace
            if part.freeform:
                return {"type": "custom_tool_call", "id": f"ctc_{suffix}", **call, "input": part.arguments}
            return {"type": "function_call", "id": f"fc_{suffix}", **call, "arguments": part.arguments}
        case _:
            assert_never(part)


def _output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def compose(reply: Reply) -> Json:
    usage, cut_by = reply.turn.usage or Usage(), _INCOMPLETE_REASONS.get(reply.turn.finish_reason)
    return {
        "id": _ID_PREFIX + reply.id,
        "object": "response",
        "created_at": reply.created,
        "model": reply.model,
        "status": "incomplete" if cut_by else "completed",
        "error": None,
        "incomplete_details": {"reason": cut_by} if cut_by else None,
        "output": [_item(part, f"{reply.id}_{index}") for index, part in enumerate(reply.parts_for(NAME))],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        **({"end_turn": False} if reply.turn.finish_reason == "pause" else {}),
    }


# A body to events


def events_of_body(response: Json, include_usage: bool) -> Iterator[SentEvent]:
    for number, (kind, fields) in enumerate(_payloads(response)):
        yield SentEvent({"type": f"response.{kind}", "sequence_number": number, **fields})


def _payloads(response: Json) -> Iterator[_Payload]:
    opened: Json = {**response, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": opened}
    yield "in_progress", {"response": opened}
    for index, item in enumerate(response.get("output") or ()):
        yield "output_item.added", {"output_index": index, "item": _emptied(item)}
        yield from _item_payloads(item, {"item_id": item.get("id"), "output_index": index})
        yield "output_item.done", {"output_index": index, "item": item}
    yield response.get("status") or "completed", {"response": response}


def _emptied(item: Json) -> Json:
    if item.get("type") not in ("message", "reasoning", "function_call", "custom_tool_call"):
        return item
    empty = {"content": [], "summary": [], "arguments": "", "input": "", "status": "in_progress"}
    return {name: empty.get(name, value) for name, value in item.items() if name != "encrypted_content"}


def _item_payloads(item: Json, place: Json) -> Iterator[_Payload]:
    kind = item.get("type")
    if kind == "function_call":
        yield from _written("function_call_arguments", place, item, "arguments", {"name": item.get("name")})
    elif kind == "custom_tool_call":
        yield from _written("custom_tool_call_input", place, item, "input")
    for index, block in enumerate(item.get("summary") or ()) if kind == "reasoning" else ():
        inner = {**place, "summary_index": index}
        yield "reasoning_summary_part.added", {**inner, "part": {**block, "text": ""}}
        yield from _written("reasoning_summary_text", inner, block, "text")
        yield "reasoning_summary_part.done", {**inner, "part": block}
    blocks = item.get("content") if kind in ("message", "reasoning") else None
    for index, block in enumerate(blocks if isinstance(blocks, list) else ()):
        block = _output_text(block) if isinstance(block, str) else block
        inner, field = {**place, "content_index": index}, "refusal" if block.get("type") == "refusal" else "text"
        yield "content_part.added", {**inner, "part": {**block, field: ""} if field in block else block}
        if block.get("type") == "output_text":
            yield from _written(
                "output_text", {**inner, "logprobs": []}, block, field, {"logprobs": block.get("logprobs") or []}
            )
        elif block.get("type") in ("refusal", "reasoning_text"):
            yield from _written(block["type"], inner, block, field)
        yield "content_part.done", {**inner, "part": block}


def _written(kind: str, place: Json, holder: Json, field: str, at_end: Json | None = None) -> Iterator[_Payload]:
    if holder.get(field):
        yield f"{kind}.delta", {**place, "delta": holder[field]}
    yield f"{kind}.done", {**place, field: holder.get(field), **(at_end or {})}


def _text_paths(event: Json) -> list[JsonPath]:
    return [("delta",)] if event.get("delta") and _TEXT_DELTAS.fullmatch(str(event.get("type"))) else []


# Events to a body


def _is_last(event: SentEvent) -> bool:
    return (event.fields or {}).get("type") in _ENDINGS


def assemble(events: Sequence[SentEvent]) -> Json | None:
    sent = [fields for event in events if (fields := event.fields)]
    last = next((event for event in reversed(sent) if event.get("type") in _ENDINGS), None)
    if last is None or "response" not in last:
        return last and {"error": last.get("error") or last}
    # Some servers leave the output or the status out of the closing event.
    items = [event["item"] for event in sent if event.get("type") == "response.output_item.done"]
    response, status = last["response"], last["type"].removeprefix("response.").replace("done", "completed")
    return {**response, "status": response.get("status") or status, "output": response.get("output") or items}


DIALECT = Dialect(
    name=NAME,
    title="OpenAI Responses",
    vendor=OPENAI,
    path="/v1/responses",
    route=re.compile(r".*/responses"),
    counter=TokenCounter(
        path="/v1/responses/input_tokens",
        route=re.compile(r".*/responses/input_tokens"),
        render=lambda tokens: jsontext.dumps({"object": "response.input_tokens", "input_tokens": tokens}),
    ),
    miss_status=400,
    can_pause=True,
    parse=parse,
    error=openai_error,
    read_reply=read_reply,
    compose=compose,
    events_of_body=events_of_body,
    assemble=assemble,
    is_last=_is_last,
    deltas=Deltas(
        paths=_text_paths,
        repeated={
            "type",
            "sequence_number",
            "item_id",
            "output_index",
            "content_index",
            "summary_index",
            "obfuscation",
        },
        counter="sequence_number",
    ),
    envelope_key="response",
    echoed_fields=("instructions", "tools", "text"),
)
