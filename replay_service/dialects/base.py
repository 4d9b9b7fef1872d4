"""What every wire API has in common."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects.fields import kept
from replay_service.dialects.sse import SentEvent
from replay_service.identity import History
from replay_service.trajectory import (
    Ask,
    Attachment,
    JsonPath,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    Turn,
    Usage,
)

Json = dict[str, Any]
TypedPart = TypeVar("TypedPart", Text, Reasoning, ToolCall)
Piece = tuple[str, int]  # text, and the tokens that it stands for
Split = Callable[[str], Sequence[Piece]]
Event = tuple[bytes, int]  # a server-sent event, and the tokens in it

# Replies must not depend on when they are served, and some clients take 0 for "missing".
_FALLBACK_CREATED = 1_700_000_000
_NUMBER = re.compile(r"\s*[0-9]{1,18}(?:\.[0-9]*)?\s*")


class InvalidRequest(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class CallUrl(Struct, frozen=True):
    """What the URL adds to the body."""

    model: str | None = None
    action: str | None = None
    query: bytes = b""


class Request(Struct, frozen=True, kw_only=True):
    api: str
    history: History
    model: str | None = None
    tools: tuple[Tool, ...] = ()
    options: Json = {}  # all other fields, but for carriage
    stream: bool = False
    include_usage: bool = False
    choices: int = 1
    continues: str | None = None  # the id of the reply that holds the earlier history
    as_array: bool = False  # the stream is to be one JSON array

    @property
    def messages(self) -> list[Message]:
        """This parses the whole history."""
        return self.history.messages(range(len(self.history.roles)))

    def ask(self) -> Ask:
        """What a recording keeps of it, beside the history and the tools."""
        options = {name: kept(value, name) for name, value in self.options.items()}
        return Ask(self.api, self.model, options, self.stream, self.include_usage, self.choices)


class Reply(Struct, frozen=True):
    turn: Turn
    id: str
    model: str
    include_usage: bool = True

    @property
    def created(self) -> int:
        return int((self.turn.timing and self.turn.timing.started) or _FALLBACK_CREATED)

    def parts_for(self, api: str) -> Iterator[Part]:
        """Without other APIs' opaque parts, and with an id for each call."""
        for position, part in enumerate(self.turn.parts):
            if isinstance(part, ToolCall) and not part.id:
                yield replace(part, id=f"call_{self.id}_{position}")
            elif not isinstance(part, Opaque) or part.api == api:
                yield part


@dataclass(frozen=True, kw_only=True)
class Deltas:
    """Where an API's events hold the model's output, and what becomes of the fields around it when one is cut up."""

    paths: Callable[[Json], list[JsonPath]]
    repeated: Collection[str]  # in every piece
    opening: Collection[str] = ()  # in the first alone
    closing: Collection[str] = ()  # in the last alone
    counter: str | None = None  # numbers the events

    def paths_in(self, event: Json) -> list[JsonPath]:
        """An event of a shape that we do not expect has none, and goes out as it came."""
        try:
            return self.paths(event)
        except (AttributeError, TypeError):
            return []


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """How the clients of an API find a server, and present their key."""

    base_path: str  # what they expect at the end of their base URL
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    overriding_variables: tuple[str, ...] = ()  # credentials that they would prefer to the key
    key_header: str  # the one that they use in place of `Authorization: Bearer`
    key_parameter: str | None = None  # in the query
    prefers_bearer: bool = False
    telltale_header: str | None = None  # marks their requests, on any route
    model_fields: Callable[[str], dict[str, Any]]  # what they require of a listed model
    model_list_field: str = "data"


@dataclass(frozen=True, kw_only=True)
class TokenCounter:
    """A route that counts a request's tokens."""

    path: str
    route: re.Pattern[str]
    render: Callable[[int], bytes]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str  # the `api` label of metrics
    title: str
    vendor: Vendor
    path: str  # as /openapi.json lists it
    other_paths: tuple[str, ...] = ()
    route: re.Pattern[str]  # for a path without its version. Its groups are the fields of `CallUrl`
    counter: TokenCounter | None = None
    miss_status: int  # the one on which this API's agents give up soonest
    # The vendor's words for a prompt that is too long, by which agents know to compact their history.
    too_long: str = "This model's maximum context length is {limit} tokens. However, you requested {tokens} tokens."
    can_pause: bool = False  # a reply can tell the client to ask again
    parse: Callable[[bytes, CallUrl], Request]
    error: Callable[[int, str, str], bytes]  # status, code, message

    # A reply has three forms: our parts, a whole body, and events.
    read_reply: Callable[[Any], Turn | None]  # None if it failed or is not finished
    compose: Callable[[Reply], Json]
    encode: Callable[[Json], bytes] = jsontext.dumps
    events_of_body: Callable[[Json, bool], Iterable[SentEvent]]  # given whether the client wants usage
    events_of_turn: Callable[[Reply], Iterable[SentEvent]] | None = None  # where a body would lose the parts' order
    assemble: Callable[[Sequence[SentEvent]], Json | None]  # None if the stream broke off
    is_last: Callable[[SentEvent], bool]
    deltas: Deltas
    envelope_key: str | None = None  # under which an event has the reply's id and model, if not at the top
    model_field: str = "model"
    echoed_fields: tuple[str, ...] = ()  # in which a reply repeats its request


OPENAI = Vendor(
    base_path="/v1",
    url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    key_variables=("OPENAI_API_KEY",),
    key_header="api-key",  # Azure's
    prefers_bearer=True,
    model_fields=lambda name: {"id": name, "object": "model", "owned_by": "replay-service", "created": 0},
)


def request_object(body: bytes) -> dict[str, Any]:
    try:
        value = jsontext.loads(body)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("the body must be a JSON object")
    return value


def optional(source: Mapping[str, Any], name: str, kind: type[Any]) -> Any:
    value = source.get(name)
    if value is not None and not isinstance(value, kind):
        raise InvalidRequest(f"`{name}` must be {_KIND_NAMES[kind]}")
    return value


def required(source: Mapping[str, Any], name: str, kind: type[Any]) -> Any:
    value = source.get(name)
    if not isinstance(value, kind):
        raise InvalidRequest(f"`{name}` must be {_KIND_NAMES[kind]}")
    return value


def objects(source: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """The list of objects under `name`, which may be missing."""
    items: list[Any] = optional(source, name, list) or []
    for item in items:
        if not isinstance(item, dict):
            raise InvalidRequest(f"every item of `{name}` must be an object")
    return items


_KIND_NAMES = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "a whole number"}


def text_of(content: Any) -> str:
    """The text in a string or a list of content blocks. `content_of` keeps the rest too."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list) or not all(isinstance(block, str | dict) for block in content):
        raise InvalidRequest("content must be a string or a list of blocks")
    return "".join(block if isinstance(block, str) else optional(block, "text", str) or "" for block in content)


def with_all_reasoning(usage: Usage, total: int = 0) -> Usage:
    """Some providers count reasoning beside the completion's tokens, or only in the `total`. We count it among them."""
    beside = total - usage.prompt_tokens - usage.completion_tokens
    if not total:
        beside = usage.reasoning_tokens if usage.reasoning_tokens > usage.completion_tokens else 0
    is_unnamed = not usage.reasoning_tokens and usage.completion_tokens and not usage.cache_write_tokens
    if beside > 0 and (beside == usage.reasoning_tokens or (is_unnamed and beside != usage.cached_tokens)):
        return replace(usage, completion_tokens=usage.completion_tokens + beside, reasoning_tokens=beside)
    return usage


def count_in(source: Any, *path: str) -> int:
    """A token count from a usage object, 0 where it has none."""
    for name in path:
        source = source.get(name) if isinstance(source, dict) else None
    if isinstance(source, str) and _NUMBER.fullmatch(source):  # as after a trip through a spreadsheet
        source = float(source)
    return int(source) if isinstance(source, int | float) and 0 < source < 2**63 else 0


def tool_of(definition: Mapping[str, Any], schema_field: str = "parameters") -> Tool:
    others = {name: value for name, value in without(definition, schema_field).items() if value is not None}
    if others.get("type") == "function":
        del others["type"]
    name = definition.get("name") or definition.get("type")
    return {"name": name, "description": None, "parameters": definition.get(schema_field)} | others


def json_arguments(call: ToolCall) -> str:
    """A call's arguments for an API that has no free-text tools."""
    return jsontext.arguments_text({"input": call.arguments}) if call.freeform else call.arguments


def content_of(content: Any) -> tuple[str, tuple[Attachment, ...]]:
    """The text in a string or a list of content blocks, and the blocks that are no text."""
    if isinstance(content, str):
        return content, ()
    text = text_of(content)
    others = (block for block in content or () if isinstance(block, dict) and "text" not in block)
    return text, tuple(map(Attachment.of, others))


def without(fields: Mapping[str, Any], *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def with_native(part: TypedPart, api: str, item: Mapping[str, Any], written: Mapping[str, Any]) -> TypedPart:
    """`part` with those fields of its `item` that we would not have `written` ourselves."""
    native = {name: value for name, value in item.items() if value not in (None, [], {}, written.get(name))}
    return replace(part, native={api: native}) if native else part


def native_of(holder: Text | Reasoning | ToolCall | Turn, api: str) -> Json:
    return holder.native.get(api, {}) if holder.native else {}


def merge_into(whole: Json, delta: Mapping[str, Any], joined: Callable[[str], bool]) -> None:
    """Add a piece of a streamed object. Lists grow, as does text where `joined` says so. Other values are replaced."""
    for name, value in delta.items():
        known = whole.get(name)
        if isinstance(value, dict):
            whole[name] = known if isinstance(known, dict) else {}
            merge_into(whole[name], value, joined)
        elif isinstance(value, list):
            whole[name] = known if isinstance(known, list) else []
            whole[name] += value
        elif isinstance(value, str) and isinstance(known, str) and joined(name):
            whole[name] = known + value
        elif known is None or value not in (None, ""):
            whole[name] = value


def openai_error(status: int, code: str, message: str) -> bytes:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return jsontext.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})
