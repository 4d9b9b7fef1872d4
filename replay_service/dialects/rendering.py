"""A recorded turn as the bytes of one API: the provider's own reply where that is the API, else our parts."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from replay_service import jsontext
from replay_service.dialects import wire as stored
from replay_service.dialects.base import Dialect, Event, Json, Reply, Split, json_arguments
from replay_service.dialects.cutting import cut_at_tokens
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import OTHER_API, Opaque, ToolCall, Turn, Wire

JSON_TYPE = "application/json"
EVENTS_TYPE = "text/event-stream; charset=utf-8"


class Form(NamedTuple):
    """How a client wants its reply."""

    stream: bool = False
    as_array: bool = False
    choices: int = 1


class Rendered(NamedTuple):
    events: Iterable[Event]  # a reply that is not streamed is one event
    streamed: bool = False
    content_type: str = JSON_TYPE
    status: int = 200
    gaps_ms: Sequence[int] = ()  # the recorded time before each event


def why_unsupported(dialect: Dialect, turn: Turn, stream: bool) -> str | None:
    """What this API cannot carry of a turn, where the client would have to act on it."""
    if turn.wire and turn.wire.api == dialect.name:
        is_fixed = turn.unread and turn.wire.status < 400
        if is_fixed and turn.ask and turn.ask.stream != stream:
            return f"the recorded reply can be served only {'unstreamed' if stream else 'as a stream'}"
        return None
    if turn.wire and turn.unread and turn.wire.status < 400:
        return f"the recorded reply can be served only over the {turn.wire.api} API"
    for part in turn.parts:
        if isinstance(part, Opaque) and part.api != dialect.name and not part.optional:
            kind = str(part.item.get("type") or min(part.item, default=""))[:60]
            return f"the recorded reply holds a {kind!r}, which only the {part.api} API can carry"
    if turn.finish_reason == "pause" and not dialect.can_pause:
        return f"the recorded reply tells the client to ask again, which the {dialect.name} API cannot"
    return None


def choices_in(dialect: Dialect, turn: Turn) -> int:
    """How many replies the turn can give at once over this API."""
    if not (turn.wire and turn.ask and turn.wire.api == dialect.name):
        return 1
    return turn.ask.choices


def sends_wire(dialect: Dialect, turn: Turn, form: Form) -> bool:
    """Whether the provider's own reply goes out, and not one made from our parts."""
    is_native = turn.wire is not None and turn.wire.api == dialect.name and turn.wire.text is None
    return is_native and choices_in(dialect, turn) == form.choices


def texts_of(turn: Turn) -> list[str]:
    """What the model had to write."""
    return [
        json_arguments(part) if isinstance(part, ToolCall) else part.text
        for part in turn.parts
        if not isinstance(part, Opaque)
    ]


def render(dialect: Dialect, reply: Reply, form: Form, split: Split, recorded_times: bool = False) -> Rendered:
    turn, wire = reply.turn, reply.turn.wire
    if wire and (turn.unread or (wire.text is not None and wire.api == dialect.name and not form.stream)):
        return _unread(dialect, turn, wire, recorded_times)
    if not wire or not sends_wire(dialect, turn, form):
        if form.stream and dialect.events_of_turn:
            return _stream(dialect, dialect.events_of_turn(reply), form, split)
        return _from_body(dialect, dialect.compose(reply), reply, form, split)
    if wire.events is None:
        body = _echoing(stored.body_in(wire) or {}, dialect, reply)
        return _from_body(dialect, body, reply, form, split)
    events = [_event_echoing(event, dialect, reply) for event in stored.events_in(wire)]
    if not form.stream:
        return _from_body(dialect, dialect.assemble(events) or {}, reply, form, split)
    gaps = _gaps(turn, events) if recorded_times and not form.as_array else ()
    if turn.ask and turn.ask.include_usage and not reply.include_usage:
        wanted = [not _is_usage_alone(event) for event in events]
        events, gaps = list(compress(events, wanted)), list(compress(gaps, wanted))
    # A client can resume a background stream at an event's number, so those numbers must stay.
    cutting = not gaps and not (turn.ask and turn.ask.options.get("background"))
    return _stream(dialect, events, form, split, cutting)._replace(gaps_ms=gaps)


def _from_body(dialect: Dialect, body: Json, reply: Reply, form: Form, split: Split) -> Rendered:
    if form.stream:
        return _stream(dialect, dialect.events_of_body(body, reply.include_usage), form, split)
    tokens = sum([sum(map(itemgetter(1), split(text))) for text in texts_of(reply.turn)])
    return Rendered([(dialect.encode(body), tokens)])


def _stream(dialect: Dialect, events: Iterable[SentEvent], form: Form, split: Split, cutting: bool = True) -> Rendered:
    pieces = cut_at_tokens(events, dialect.deltas, split, cutting)
    return Rendered(_as_array(pieces), True) if form.as_array else Rendered(pieces, True, EVENTS_TYPE)


def _as_array(events: Iterable[Event]) -> Iterator[Event]:
    separator = b""
    yield b"[", 0
    for event, tokens in events:
        if event.startswith(b"data: {"):
            yield separator + event[6:-2], tokens
            separator = b",\r\n"
    yield b"]", 0


def _unread(dialect: Dialect, turn: Turn, wire: Wire, recorded_times: bool) -> Rendered:
    """An error, or the reply on another route. It goes out as it came, streamed or not."""
    if wire.events is not None:
        events = list(stored.events_in(wire))
        pieces = [(event.encode(), int(isinstance(event.data, dict))) for event in events]
        return Rendered(pieces, True, EVENTS_TYPE, wire.status, _gaps(turn, events) if recorded_times else ())
    if wire.body is None:
        content = base64.b64decode(wire.base64) if wire.base64 else (wire.text or "").encode(errors="replace")
        return Rendered([(content, 0)], content_type=wire.content_type or JSON_TYPE, status=wire.status)
    content = jsontext.dumps(stored.body_in(wire))
    if wire.api not in (dialect.name, OTHER_API) and isinstance(error := wire.body.get("error"), dict):
        content = dialect.error(wire.status, str(error.get("code") or "invalid_request"), str(error.get("message")))
    return Rendered([(content, 0)], status=wire.status)


def _gaps(turn: Turn, events: Sequence[SentEvent]) -> Sequence[int]:
    return turn.timing.events if turn.timing and len(turn.timing.events) == len(events) else ()


def _is_usage_alone(event: SentEvent) -> bool:
    return isinstance(event.data, dict) and event.data.get("choices") == [] and bool(event.data.get("usage"))


def _event_echoing(event: SentEvent, dialect: Dialect, reply: Reply) -> SentEvent:
    data, key = event.data, dialect.envelope_key
    if not isinstance(data, dict):
        return event
    if key is None:
        return SentEvent(_echoing(data, dialect, reply), event.head)
    return SentEvent({**data, key: _echoing(data[key], dialect, reply)}, event.head) if key in data else event


def _echoing(envelope: Json, dialect: Dialect, reply: Reply) -> Json:
    """A field of another name than `model` is the provider's own, and changes only for another model."""
    field, ask = dialect.model_field, reply.turn.ask
    if not isinstance(envelope, dict) or envelope.get(field) in (None, "", reply.model):
        return envelope
    return envelope if field != "model" and ask and ask.model == reply.model else {**envelope, field: reply.model}
