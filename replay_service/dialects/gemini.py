"""Google's Gemini API, also as Vertex AI serves it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, assert_never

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
    request_object,
    required,
    text_of,
    tool_of,
    with_native,
    without,
)
from replay_service.dialects.fields import options_of, other_fields, with_fields
from replay_service.dialects.sse import SentEvent
from replay_service.identity import History
from replay_service.trajectory import (
    Attachment,
    Fields,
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

NAME = "gemini"
_MODELS = r".*/(?:models|tunedModels|endpoints)/(?P<model>[^:]+?)(?::|%3[Aa])"
_HOSTED = {"executableCode", "codeExecutionResult", "toolCall", "toolResponse"}
_FINISH_REASONS: dict[str | None, FinishReason] = {None: "stop", "STOP": "stop", "MAX_TOKENS": "length"}
_FINISH_NAMES = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
_ERROR_STATUSES = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
_SNAKE = re.compile(r"_([a-z])")


def _camel_case(fields: Mapping[str, Any]) -> Json:
    """The API takes either spelling of a field's name, and null for a field that is not set."""
    given = ((name, value) for name, value in fields.items() if value is not None)
    return {_SNAKE.sub(lambda found: found[1].upper(), name): value for name, value in given}


def _listed(source: Mapping[str, Any], name: str) -> list[Json]:
    """It also takes one object in place of a list."""
    return [
        _camel_case(item) for item in ([source[name]] if isinstance(source.get(name), dict) else objects(source, name))
    ]


# Requests


def parse(body: bytes, url: CallUrl) -> Request:
    request = _camel_case(request_object(body))
    request = _camel_case(optional(request, "generateContentRequest", dict) or request)  # as countTokens has it
    if not (contents := _listed(request, "contents")):
        raise InvalidRequest("`contents` must be a list with at least one message")
    messages = [
        Message("system", text_of([part]), fields=other_fields([without(content, "parts")], [part]))
        for content in _listed(request, "systemInstruction")
        for part in _listed(content, "parts")
    ]
    if cached := request.get("cachedContent"):
        messages.append(Message("user", attachments=(Attachment.of({"cachedContent": cached}),)))
    messages += [with_fields(message, fields) for message, fields in _messages_in(contents)]
    config = _camel_case(optional(request, "generationConfig", dict) or {})
    stream = url.action == "streamGenerateContent"
    return Request(
        api=NAME,
        history=History.of(messages),
        model=url.model,
        tools=tuple(tool_of(tool) for listed in _listed(request, "tools") for tool in _tools_in(listed)),
        options=options_of(request | config, "contents", "systemInstruction", "tools", "generationConfig"),
        stream=stream,
        choices=optional(config, "candidateCount", int) or 1,
        as_array=stream and b"alt=sse" not in url.query,
    )


def _tools_in(listed: Json) -> Iterator[Json]:
    for function in _listed(listed, "functionDeclarations"):
        schema = function.get("parameters") or function.get("parametersJsonSchema")
        yield without(function, "parametersJsonSchema") | {"parameters": schema}
    for name, settings in without(listed, "functionDeclarations").items():
        yield {"name": name, "settings": settings}


def read_contents(contents: Iterable[Mapping[str, Any]]) -> list[Message]:
    return [message for message, _ in _messages_in(contents)]


def _messages_in(contents: Iterable[Mapping[str, Any]]) -> Iterator[tuple[Message, Fields]]:
    """A client may send a streamed reply back as one content for each chunk."""
    for from_model, run in groupby(contents, lambda content: content.get("role") == "model"):
        if from_model:
            yield from _reply_in(list(run))
            continue
        for content in run:
            parts = _listed(content, "parts")
            rest = without(content, "parts", *(["role"] if content.get("role") == "user" else []))
            for part in (part for part in parts if "functionResponse" in part):
                result = required(part, "functionResponse", dict)
                names = list(result["response"]) if isinstance(result.get("response"), dict) else None
                own = without(result, "parts") | {"response": names and sorted(names)}
                yield _read_result(result), other_fields([rest, without(part, "functionResponse"), own])
            if others := [part for part in parts if "functionResponse" not in part]:
                text, attachments = content_of(others)
                yield Message("user", text, attachments=attachments), other_fields([rest], others)


def _reply_in(contents: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Message, Fields]]:
    if parts := [part for content in contents for part in _listed(content, "parts")]:
        message, rests = Turn(read_parts(parts)).as_message(), [without(c, "parts", "role") for c in contents]
        for call in (part for part in parts if "functionCall" in part):
            inner = optional(call, "functionCall", dict) or {}
            rests.append(without(call, "functionCall") | without(inner, "name", "args"))
        others = _joined(part for part in parts if "functionCall" not in part)
        yield message, other_fields(rests, [{"type": "thinking", **p} if p.get("thought") else p for p in others])


def _read_result(result: Json) -> Message:
    response = result.get("response")
    values = list(response.values()) if isinstance(response, dict) else []
    text = values[0] if len(values) == 1 and isinstance(values[0], str) else _as_json(response)
    return Message(
        "tool",
        text,
        call_id=_call_id(result),
        is_error=isinstance(response, dict) and bool(response.get("error")),
        attachments=tuple(map(Attachment.of, _listed(result, "parts"))),
    )


def _as_json(response: Any) -> str:
    return jsontext.canonical(response).decode() if isinstance(response, dict) else jsontext.arguments_text(response)


def _call_id(call: Mapping[str, Any]) -> str:
    """The model mostly gives none. One that a client made up from the tool's name and the time does not count."""
    call_id: str = optional(call, "id", str) or ""
    return "" if call_id.startswith(optional(call, "name", str) or "") else call_id


# A body to our parts


def read_reply(reply: Any) -> Turn | None:
    usage = read_usage(reply.get("usageMetadata"))
    if not (candidates := objects(reply, "candidates")):
        return Turn((), "content_filter", usage) if reply.get("promptFeedback") and not reply.get("error") else None
    parts, given = read_parts(objects(candidates[0].get("content") or {}, "parts")), candidates[0].get("finishReason")
    reason = _FINISH_REASONS.get(given, "content_filter")
    if reason == "stop" and any(isinstance(part, ToolCall) for part in parts):
        reason = "tool_calls"
    is_usual = given in _FINISH_REASONS or given == _FINISH_NAMES.get(reason)
    return Turn(parts, reason, usage, native=None if is_usual else {NAME: {"finishReason": given}})


def read_parts(parts: Iterable[Mapping[str, Any]]) -> tuple[Part, ...]:
    return tuple(_read_part(part) for part in parts if any(without(part, "thought").values()))


def _read_part(part: Mapping[str, Any]) -> Part:
    if "functionCall" in part:
        call = required(part, "functionCall", dict)
        read = ToolCall(_call_id(call), required(call, "name", str), jsontext.arguments_text(call.get("args")))
        return with_native(read, NAME, without(part, "functionCall"), {})
    text = optional(part, "text", str) or ""
    if part.keys() - {"thought", "thoughtSignature"} and "text" not in part:
        return Opaque(NAME, dict(part), optional=not _HOSTED.isdisjoint(part))
    if part.get("thought"):
        return Reasoning(text, optional(part, "thoughtSignature", str))
    return with_native(Text(text), NAME, without(part, "text", "thought"), {})


def read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    thoughts, written = count_in(usage, "thoughtsTokenCount"), count_in(usage, "candidatesTokenCount")
    # Converted from another API's usage, the reply's count may hold the thoughts already.
    has_thoughts = count_in(usage, "promptTokenCount") + written == count_in(usage, "totalTokenCount")
    return Usage(
        prompt_tokens=count_in(usage, "promptTokenCount"),
        completion_tokens=written if has_thoughts else written + thoughts,
        cached_tokens=count_in(usage, "cachedContentTokenCount"),
        reasoning_tokens=thoughts,
    )


# Our parts to a body


def compose(reply: Reply) -> Json:
    turn, usage = reply.turn, reply.turn.usage or Usage()
    parts = [_write_part(part) for part in turn.parts if not isinstance(part, Opaque) or part.api == NAME]
    content = {"role": "model", "parts": parts or [{"text": ""}]}
    candidate = {"content": content, "finishReason": _FINISH_NAMES.get(turn.finish_reason, "STOP"), "index": 0}
    return {
        "candidates": [candidate | native_of(turn, NAME)],
        "usageMetadata": {
            "promptTokenCount": usage.prompt_tokens,
            "candidatesTokenCount": max(0, usage.completion_tokens - usage.reasoning_tokens),
            "thoughtsTokenCount": usage.reasoning_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "totalTokenCount": usage.prompt_tokens + usage.completion_tokens,
        },
        "modelVersion": reply.model,
        "responseId": reply.id,
    }


def _write_part(part: Part) -> Json:
    match part:
        case Text():
            return {"text": part.text, **native_of(part, NAME)}
        case Reasoning():  # its signature is left out, since SDKs decode the field as base64
            return {"text": part.text, "thought": True}
        case ToolCall():
            call = {"name": part.name, "args": _arguments(json_arguments(part))} | ({"id": part.id} if part.id else {})
            return {"functionCall": call, **native_of(part, NAME)}
        case Opaque():
            return part.item
        case _:
            assert_never(part)


def _arguments(text: str) -> Json:
    try:
        parsed = jsontext.loads(text or "{}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": text}


def error(status: int, code: str, message: str) -> bytes:
    name = _ERROR_STATUSES.get(status) or ("INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
    return jsontext.dumps({"error": {"code": status, "message": message, "status": name}})


# A body to events, and back


def events_of_body(body: Json, include_usage: bool) -> Iterator[SentEvent]:
    """A chunk for each part. All that describes the whole reply comes with the last."""
    envelope = {name: value for name, value in body.items() if isinstance(value, str)}
    last_pieces = []
    for position, candidate in enumerate(body.get("candidates") or ()):
        content = candidate.get("content") or {}
        *earlier, last = content.get("parts") or [None]
        for part in earlier:
            piece = {"content": {**content, "parts": [part]}, "index": candidate.get("index", position)}
            yield SentEvent({"candidates": [piece], **envelope})
        last_pieces.append({**candidate, "content": {**content, "parts": [last]}} if last else candidate)
    yield SentEvent({**body, "candidates": last_pieces} if last_pieces else body)


def _text_paths(chunk: Json) -> list[JsonPath]:
    return [
        ("candidates", position, "content", "parts", number, name)
        for position, candidate in enumerate(chunk.get("candidates") or ())
        for number, part in enumerate((candidate.get("content") or {}).get("parts") or ())
        for name in ("text", "functionCall")
        if part.get(name)
    ]


def assemble(events: Sequence[SentEvent]) -> Json | None:
    body: Json = {}
    candidates: dict[int, Json] = {}
    for chunk in filter(None, (event.fields for event in events)):
        body |= chunk
        for piece in objects(chunk, "candidates"):
            candidate = candidates.setdefault(piece.get("index") or 0, {})
            merge_into(candidate, without(piece, "safetyRatings"), lambda name: False)
            candidate |= {name: piece[name] for name in ("safetyRatings",) if name in piece}
    if not candidates or body.get("error"):
        return body or None
    for content in filter(None, (candidate.get("content") for candidate in candidates.values())):
        content["parts"] = _joined(content.get("parts") or ())
    is_finished = all(candidate.get("finishReason") for candidate in candidates.values())
    return body | {"candidates": [candidate for _, candidate in sorted(candidates.items())]} if is_finished else None


def _joined(parts: Iterable[Json]) -> list[Json]:
    joined: list[Json] = []
    for part in parts:
        is_open = joined and "text" in joined[-1] and joined[-1].keys() <= {"text", "thought"}
        if is_open and "text" in part and part.get("thought") == joined[-1].get("thought"):
            joined[-1] = {**part, "text": joined[-1]["text"] + part["text"]}
        else:
            joined.append(part)
    return joined


def _model_fields(name: str) -> Json:
    return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": ["generateContent"]}


DIALECT = Dialect(
    name=NAME,
    title="Gemini",
    vendor=Vendor(
        base_path="",
        url_variables=("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE", "GOOGLE_VERTEX_BASE_URL"),
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        key_header="x-goog-api-key",
        key_parameter="key",
        telltale_header="x-goog-api-key",
        model_fields=_model_fields,
        model_list_field="models",
    ),
    path="/v1beta/models/{model}:generateContent",
    other_paths=("/v1beta/models/{model}:streamGenerateContent",),
    route=re.compile(rf"{_MODELS}(?P<action>generateContent|streamGenerateContent)"),
    counter=TokenCounter(
        path="/v1beta/models/{model}:countTokens",
        route=re.compile(rf"{_MODELS}countTokens"),
        render=lambda tokens: jsontext.dumps({"totalTokens": tokens}),
    ),
    miss_status=400,
    too_long="The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit}).",
    parse=parse,
    error=error,
    read_reply=read_reply,
    compose=compose,
    events_of_body=events_of_body,
    assemble=assemble,
    is_last=lambda event: False,  # its streams have no closing event
    deltas=Deltas(paths=_text_paths, repeated={"role", "index", "thought"}, closing={"finishReason", "usageMetadata"}),
    model_field="modelVersion",
)
