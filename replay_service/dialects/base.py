"""What every wire API has in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from replay_service import jsontext
from replay_service.trajectory import Conversation, Tool, ToolCall, Turn

Piece = tuple[str, int]  # text, and the tokens that it stands for
Split = Callable[[str], Sequence[Piece]]
Event = tuple[bytes, int]  # a server-sent event, and the tokens in it

# Replies must not depend on when they are served, and some clients take 0 for "missing".
_FALLBACK_CREATED = 1_700_000_000


class InvalidRequest(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Request(Struct, frozen=True):
    conversation: Conversation
    model: str | None
    stream: bool
    tools: Callable[[], tuple[Tool, ...]]
    include_usage: bool = True


class Reply(Struct, frozen=True):
    turn: Turn
    id: str
    model: str
    include_usage: bool = True

    @property
    def created(self) -> int:
        return int((self.turn.timing and self.turn.timing.started) or _FALLBACK_CREATED)


class Assembler(Protocol):
    """Puts a streamed reply together again."""

    token_events: int  # events so far that held some of the model's output
    ended: bool  # the stream's closing event has come

    def feed(self, data: str) -> None:
        """Take one event's data."""

    def turn(self) -> Turn | None:
        """The reply, or None if it failed or is not finished."""


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """How the clients of an API find a server, and present their key."""

    base_path: str  # what they expect at the end of their base URL
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    overriding_variables: tuple[str, ...] = ()  # credentials that they would prefer to the key
    key_header: str  # the one that they use in place of `Authorization: Bearer`
    prefers_bearer: bool = False
    telltale_header: str | None = None  # marks their requests, on any route
    model_fields: Callable[[str], dict[str, Any]]  # what they require of a listed model


@dataclass(frozen=True, kw_only=True)
class TokenCounter:
    """A route that counts a request's tokens."""

    route: str
    render: Callable[[int], bytes]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str  # the `api` label of metrics
    title: str
    vendor: Vendor
    route: str  # without `/v1`
    counter: TokenCounter | None = None
    miss_status: int  # the one on which this API's agents give up soonest
    parse: Callable[[bytes], Request]
    render: Callable[[Reply], bytes]
    stream: Callable[[Reply, Split], Iterator[Event]]
    error: Callable[[int, str, str], bytes]  # status, code, message
    read_reply: Callable[[Any], Turn | None]
    assembler: Callable[[], Assembler]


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
    """The text in a string or a list of content blocks. Images and files are left out."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list) or not all(isinstance(block, str | dict) for block in content):
        raise InvalidRequest("content must be a string or a list of blocks")
    return "".join(block if isinstance(block, str) else optional(block, "text", str) or "" for block in content)


def count_in(source: Any, *path: str) -> int:
    """A token count from a usage object, 0 where it has none."""
    for name in path:
        source = source.get(name) if isinstance(source, dict) else None
    return int(source) if isinstance(source, int | float) and 0 < source < 2**63 else 0


def tool_of(definition: Mapping[str, Any], schema_field: str = "parameters") -> Tool:
    name = definition.get("name") or definition.get("type")
    return {"name": name, "description": definition.get("description"), "parameters": definition.get(schema_field)}


def json_arguments(call: ToolCall) -> str:
    """A call's arguments for an API that has no free-text tools."""
    return jsontext.arguments_text({"input": call.arguments}) if call.freeform else call.arguments


def named_event(payload: dict[str, Any], tokens: int = 0) -> Event:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), jsontext.dumps(payload)), tokens


def openai_error(status: int, code: str, message: str) -> bytes:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return jsontext.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})
