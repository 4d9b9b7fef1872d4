"""OpenAI Chat Completions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, convert
from msgspec.json import Decoder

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
    json_arguments,
    objects,
    openai_error,
    optional,
    request_object,
    required,
    text_of,
    tool_of,
)
from replay_service.trajectory import (
    Conversation,
    FinishReason,
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    Turn,
    Usage,
)

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "stop": "stop",
    "tool_calls": "tool_calls",
    "length": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
}


def finish_reason_of(recorded: str | None, has_calls: bool) -> FinishReason:
    return _FINISH_REASONS.get(recorded) or ("tool_calls" if has_calls else "stop")


_NULL = Raw(b"null")


class _Skimmed(Struct, gc=False):
    """A message with its bulk unparsed. Most of a history is never looked at, and this saves a quarter of the time."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Raw = _NULL
    tool_calls: Raw = _NULL
    tool_call_id: str | None = None


class _StreamOptions(Struct, gc=False):
    include_usage: bool | None = None


class _Body(Struct, gc=False):
    messages: Annotated[list[_Skimmed], Meta(min_length=1)]
    tools: list[Raw] | None = None
    model: str | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


_skim = Decoder(_Body).decode


def parse(body: bytes) -> Request:
    try:
        request = _skim(body)
    except (ValueError, RecursionError):
        request = _skim_leniently(body)
    if request.n not in (None, 1):
        raise InvalidRequest("`n` must be 1: a recording holds one reply for each turn")
    tools, options = request.tools or [], request.stream_options
    return Request(
        _conversation(request.messages, bool(tools)),
        request.model,
        bool(request.stream),
        lambda: _read_tools(tools),
        bool(options and options.include_usage),
    )


def _skim_leniently(body: bytes) -> _Body:
    """For lone surrogates and NaN, and to name what is wrong with a body."""
    request = request_object(body)
    for message in objects(request, "messages"):
        message.update({name: Raw(jsontext.dumps(message.get(name))) for name in ("content", "tool_calls")})
    request["tools"] = [Raw(jsontext.dumps(tool)) for tool in objects(request, "tools")]
    try:
        return convert(request, _Body)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def _conversation(messages: list[_Skimmed], has_tools: bool) -> Conversation:
    roles = [message.role for message in messages]
    replies = roles.count("assistant")
    if not replies:
        return Conversation.of(list(map(_read_skimmed, messages)), has_tools)
    last = len(roles) - 1 - roles[::-1].index("assistant")
    return Conversation(
        [_read_skimmed(message) for message in messages[: roles.index("assistant")] if message.role == "user"],
        replies,
        _read_skimmed(messages[last]),
        list(map(_read_skimmed, messages[last + 1 :])),
        lambda: list(map(_read_skimmed, messages)),
        has_tools,
    )


def _read_skimmed(message: _Skimmed) -> Message:
    role, content = _ROLES[message.role], _parsed(message.content)
    text = content if isinstance(content, str) else text_of(content)
    if role == "assistant":
        calls = objects({"tool_calls": _parsed(message.tool_calls)}, "tool_calls")
        return Message(role, text, tuple(map(read_call, calls)))
    return Message(role, text, (), message.tool_call_id if role == "tool" else None)


def _read_tools(skimmed: list[Raw]) -> tuple[Tool, ...]:
    tools = objects({"tools": list(map(_parsed, skimmed))}, "tools")
    return tuple(tool_of(optional(tool, "function", dict) or tool) for tool in tools)


def _parsed(value: Raw) -> Any:
    try:
        return jsontext.loads(value)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def read_message(message: Mapping[str, Any]) -> Message:
    role, text = _ROLES[message["role"]], text_of(message.get("content"))
    if role == "assistant":
        return Message(role, text, tuple([read_call(call) for call in objects(message, "tool_calls")]))
    return Message(role, text, (), optional(message, "tool_call_id", str) if role == "tool" else None)


def read_call(call: Mapping[str, Any]) -> ToolCall:
    call_id = optional(call, "id", str) or ""
    if custom := optional(call, "custom", dict):
        return ToolCall(call_id, required(custom, "name", str), required(custom, "input", str), freeform=True)
    function = required(call, "function", dict)
    return ToolCall(call_id, required(function, "name", str), jsontext.arguments_text(function.get("arguments")))


def read_turn(message: Mapping[str, Any], finish_reason: str | None = None, usage: Any = None) -> Turn:
    """A turn from an assistant message."""
    parts: list[Part] = []
    if reasoning := _reasoning_in(message):
        parts.append(Reasoning(reasoning))
    if text := text_of(message.get("content")) or optional(message, "refusal", str):
        parts.append(Text(text))
    calls = [read_call(call) for call in objects(message, "tool_calls")]
    return Turn((*parts, *calls), finish_reason_of(finish_reason, bool(calls)), read_usage(usage))


def _reasoning_in(message: Mapping[str, Any]) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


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


def read_reply(reply: Any) -> Turn | None:
    choices = objects(reply, "choices")
    if reply.get("error") or not choices or choices[0].get("finish_reason") == "error":
        return None
    return read_turn(choices[0]["message"], choices[0].get("finish_reason"), reply.get("usage"))


def write_message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id or "", "content": message.text}
    if message.calls:
        return {"role": message.role, "content": message.text or None, "tool_calls": _write_calls(message.calls)}
    return {"role": message.role, "content": message.text}


def _write_calls(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json_arguments(call)}}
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


def _envelope(reply: Reply, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": reply.model}


def render(reply: Reply) -> bytes:
    turn = reply.turn
    message = write_message(turn.as_message())
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    choice = {"index": 0, "message": message, "finish_reason": turn.finish_reason}
    return jsontext.dumps(
        {**_envelope(reply, "chat.completion"), "choices": [choice], "usage": _write_usage(turn.usage)}
    )


def stream(reply: Reply, split: Split) -> Iterator[Event]:
    envelope = _envelope(reply, "chat.completion.chunk")
    start = b'data: %b,"choices":[{"index":0,"delta":' % jsontext.dumps(envelope)[:-1]
    end = b'}],"usage":null}\n\n' if reply.include_usage else b"}]}\n\n"

    def chunk(delta: dict[str, Any], tokens: int = 0, finish_reason: bytes = b"null") -> Event:
        return b'%b%b,"finish_reason":%b%b' % (start, jsontext.dumps(delta), finish_reason, end), tokens

    turn = reply.turn
    yield chunk({"role": "assistant"} if turn.calls and not turn.text else {"role": "assistant", "content": ""})
    index = 0
    for part in turn.parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": ""}
            yield chunk({"tool_calls": [{"index": index, "id": part.id, "type": "function", "function": function}]})
            for piece, tokens in split(json_arguments(part)):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}, tokens)
            index += 1
        else:
            field = "content" if isinstance(part, Text) else "reasoning_content"
            for piece, tokens in split(part.text):
                yield chunk({field: piece}, tokens)
    yield chunk({}, finish_reason=jsontext.dumps(turn.finish_reason))
    if reply.include_usage:
        yield b"data: %b\n\n" % jsontext.dumps({**envelope, "choices": [], "usage": _write_usage(turn.usage)}), 0
    yield b"data: [DONE]\n\n", 0


class ChatAssembler:
    def __init__(self) -> None:
        self.token_events = 0
        self.ended = False
        self._failed = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[str, list[str], list[str]]] = []  # id, name pieces, argument pieces
        self._call_at: dict[Any, int] = {}
        self._finish_reason: str | None = None
        self._usage: Any = None

    def feed(self, data: str) -> None:
        if data.strip() == "[DONE]":
            self.ended = True
            return
        chunk = jsontext.loads(data)
        self._failed = self._failed or bool(chunk.get("error"))
        self._usage = chunk.get("usage") or self._usage
        for choice in objects(chunk, "choices"):
            delta = choice.get("delta") or {}
            text, reasoning = text_of(delta.get("content") or delta.get("refusal")), _reasoning_in(delta)
            self._text.append(text)
            self._reasoning.append(reasoning)
            arguments = [self._feed_call(fragment) for fragment in objects(delta, "tool_calls")]
            self.token_events += bool(text or reasoning or any(arguments))
            self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _feed_call(self, fragment: dict[str, Any]) -> str:
        """Returns the piece of the arguments that it held."""
        index, call_id, function = fragment.get("index"), fragment.get("id") or "", fragment.get("function") or {}
        # Some servers give every call index 0, or none: a new id then tells them apart.
        if index not in self._call_at or call_id not in ("", self._calls[self._call_at[index]][0]):
            self._call_at[index] = len(self._calls)
            self._calls.append((call_id, [], []))
        _, name, arguments = self._calls[self._call_at[index]]
        if function.get("name") and function["name"] != "".join(name):
            name.append(function["name"])
        arguments.append(function.get("arguments") or "")
        return arguments[-1]

    def turn(self) -> Turn | None:
        if self._failed or self._finish_reason in (None, "error"):
            return None
        calls = [
            {"id": call_id, "function": {"name": "".join(name), "arguments": "".join(arguments)}}
            for call_id, name, arguments in self._calls
        ]
        message = {"content": "".join(self._text), "reasoning_content": "".join(self._reasoning), "tool_calls": calls}
        return read_turn(message, self._finish_reason, self._usage)


DIALECT = Dialect(
    name="chat",
    title="OpenAI Chat Completions",
    vendor=OPENAI,
    route="/chat/completions",
    miss_status=404,
    parse=parse,
    render=render,
    stream=stream,
    error=openai_error,
    read_reply=read_reply,
    assembler=ChatAssembler,
)
