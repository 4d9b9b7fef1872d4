"""OpenAI Responses."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, assert_never

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects.base import (
    OPENAI,
    Dialect,
    Event,
    InvalidRequest,
    Reply,
    Request,
    Split,
    count_in,
    named_event,
    objects,
    openai_error,
    optional,
    request_object,
    required,
    text_of,
    tool_of,
)
from replay_service.trajectory import Conversation, FinishReason, Message, Part, Reasoning, Text, ToolCall, Turn, Usage

_ID_PREFIX = "resp_"
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_Payload = tuple[str, dict[str, Any], int]  # an event's type without "response.", its fields, its tokens


def parse(body: bytes) -> Request:
    request = request_object(body)
    if isinstance(request.get("input"), str):
        items = [{"role": "user", "content": request["input"]}]
    elif not (items := objects(request, "input")):
        raise InvalidRequest("`input` must be a string or a list of items")
    instructions = optional(request, "instructions", str)
    previous = optional(request, "previous_response_id", str)
    messages = [Message("system", instructions)] if instructions and not previous else []
    tools = objects(request, "tools") + [
        tool for item in items if item.get("type") == "additional_tools" for tool in objects(item, "tools")
    ]
    conversation = Conversation.of(
        messages + read_items(items),
        has_tools=bool(tools),
        continues=previous and previous.removeprefix(_ID_PREFIX),
    )
    model, streamed = optional(request, "model", str), bool(optional(request, "stream", bool))
    return Request(conversation, model, streamed, lambda: tuple(map(tool_of, tools)))


def _kind(item: Mapping[str, Any]) -> str:
    return optional(item, "type", str) or "message"


def is_model_item(item: Mapping[str, Any]) -> bool:
    kind = _kind(item)
    return kind == "reasoning" or kind.endswith("_call") or (kind == "message" and item.get("role") == "assistant")


def read_items(items: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Input items as messages. A turn has no item of its own: it is a run of the model's items."""
    messages = []
    for from_model, run in groupby(items, is_model_item):
        if from_model:
            messages.append(Turn(read_parts(run)).as_message())
        else:
            messages += filter(None, map(_read_input, run))
    return messages


def _read_input(item: Mapping[str, Any]) -> Message | None:
    kind = _kind(item)
    if kind == "message":
        return Message("user" if required(item, "role", str) == "user" else "system", text_of(item.get("content")))
    if kind.endswith("_call_output"):
        output = item.get("output")
        text = jsontext.arguments_text(output) if isinstance(output, dict) else text_of(output)
        return Message("tool", text, call_id=optional(item, "call_id", str))
    if kind == "item_reference":
        raise InvalidRequest("`item_reference` needs stored items: send the items themselves (`store: false`)")
    return None


def read_parts(items: Iterable[Mapping[str, Any]]) -> tuple[Part, ...]:
    """The model's items as parts. Calls of tools that the provider hosts have no counterpart."""
    parts: list[Part] = []
    for item in items:
        kind = _kind(item)
        if kind == "message":
            parts.append(Text(text_of(item.get("content"))))
        elif kind == "reasoning":
            summary = "\n\n".join(text_of([block]) for block in objects(item, "summary"))
            parts.append(Reasoning(summary or text_of(item.get("content")), optional(item, "encrypted_content", str)))
        elif kind in ("function_call", "custom_tool_call"):
            freeform = kind == "custom_tool_call"
            arguments = jsontext.arguments_text(item.get("input" if freeform else "arguments"))
            call_id, name = optional(item, "call_id", str) or "", required(item, "name", str)
            parts.append(ToolCall(call_id, name, arguments, freeform, optional(item, "namespace", str)))
    return tuple(parts)


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    return Usage(
        count_in(usage, "input_tokens"),
        count_in(usage, "output_tokens"),
        count_in(usage, "input_tokens_details", "cached_tokens"),
        count_in(usage, "input_tokens_details", "cache_write_tokens"),
        count_in(usage, "output_tokens_details", "reasoning_tokens"),
    )


def read_reply(reply: Any) -> Turn | None:
    status = reply.get("status", "completed")
    if reply.get("error") or status not in ("completed", "incomplete") or "output" not in reply:
        return None
    items = objects(reply, "output")
    parts = read_parts(items)
    finish_reason: FinishReason = "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"
    if status == "incomplete":
        filtered = (reply.get("incomplete_details") or {}).get("reason") == "content_filter"
        finish_reason = "content_filter" if filtered else "length"
    response_id = (optional(reply, "id", str) or "").removeprefix(_ID_PREFIX) or None
    turn = Turn(parts, finish_reason, read_usage(reply.get("usage")), response_id=response_id)
    return replace(turn, rebuilt=len(parts) < len(items))


def _item(part: Part, suffix: str) -> dict[str, Any]:
    match part:
        case Text():
            content = [_output_text(part.text)]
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


def _response(reply: Reply) -> dict[str, Any]:
    usage, cut_by = reply.turn.usage or Usage(), _INCOMPLETE_REASONS.get(reply.turn.finish_reason)
    return {
        "id": _ID_PREFIX + reply.id,
        "object": "response",
        "created_at": reply.created,
        "model": reply.model,
        "status": "incomplete" if cut_by else "completed",
        "error": None,
        "incomplete_details": {"reason": cut_by} if cut_by else None,
        "output": [_item(part, f"{reply.id}_{index}") for index, part in enumerate(reply.turn.parts)],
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
    }


def render(reply: Reply) -> bytes:
    return jsontext.dumps(_response(reply))


def stream(reply: Reply, split: Split) -> Iterator[Event]:
    for number, (kind, fields, tokens) in enumerate(_payloads(reply, split)):
        yield named_event({"type": f"response.{kind}", "sequence_number": number, **fields}, tokens)


def _payloads(reply: Reply, split: Split) -> Iterator[_Payload]:
    response = _response(reply)
    opened: dict[str, Any] = {
        **response,
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield "created", {"response": opened}, 0
    yield "in_progress", {"response": opened}, 0
    for index, (part, item) in enumerate(zip(reply.turn.parts, response["output"], strict=True)):
        yield "output_item.added", {"output_index": index, "item": _emptied(item)}, 0
        yield from _part_payloads(part, {"item_id": item["id"], "output_index": index}, split)
        yield "output_item.done", {"output_index": index, "item": item}, 0
    yield response["status"], {"response": response}, 0


def _emptied(item: dict[str, Any]) -> dict[str, Any]:
    empty = {"content": [], "summary": [], "arguments": "", "input": "", "status": "in_progress"}
    return {name: empty.get(name, value) for name, value in item.items() if name != "encrypted_content"}


def _part_payloads(part: Part, place: dict[str, Any], split: Split) -> Iterator[_Payload]:
    def deltas(kind: str, text: str, fields: dict[str, Any], whole_field: str) -> Iterator[_Payload]:
        for piece, tokens in split(text):
            yield f"{kind}.delta", {**fields, "delta": piece}, tokens
        yield f"{kind}.done", {**fields, whole_field: text}, 0

    if isinstance(part, Text):
        place = {**place, "content_index": 0}
        yield "content_part.added", {**place, "part": _output_text("")}, 0
        yield from deltas("output_text", part.text, {**place, "logprobs": []}, "text")
        yield "content_part.done", {**place, "part": _output_text(part.text)}, 0
    elif isinstance(part, ToolCall) and part.freeform:
        yield from deltas("custom_tool_call_input", part.arguments, place, "input")
    elif isinstance(part, ToolCall):
        for kind, fields, tokens in deltas("function_call_arguments", part.arguments, place, "arguments"):
            yield kind, fields if tokens else {**fields, "name": part.name}, tokens
    elif part.text:
        place = {**place, "summary_index": 0}
        yield "reasoning_summary_part.added", {**place, "part": {"type": "summary_text", "text": ""}}, 0
        yield from deltas("reasoning_summary_text", part.text, place, "text")
        yield "reasoning_summary_part.done", {**place, "part": {"type": "summary_text", "text": part.text}}, 0


class ResponsesAssembler:
    def __init__(self) -> None:
        self.token_events = 0
        self.ended = False
        self._items: list[Any] = []
        self._response: dict[str, Any] | None = None

    def feed(self, data: str) -> None:
        if self.ended:
            return
        event = jsontext.loads(data)
        kind = required(event, "type", str)
        self.token_events += kind.endswith((".delta", "output_item.done"))
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            # Some servers leave the output out of the closing event.
            output = event["response"].get("output") or self._items
            self._response = {**event["response"], "status": kind.removeprefix("response."), "output": output}
        self.ended = self._response is not None or kind in ("response.failed", "error")

    def turn(self) -> Turn | None:
        return read_reply(self._response) if self._response else None


DIALECT = Dialect(
    name="responses",
    title="OpenAI Responses",
    vendor=OPENAI,
    route="/responses",
    miss_status=400,
    parse=parse,
    render=render,
    stream=stream,
    error=openai_error,
    read_reply=read_reply,
    assembler=ResponsesAssembler,
)
