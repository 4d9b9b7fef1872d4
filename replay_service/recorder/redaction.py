"""Takes text out of a request, a reply or a trajectory, also where streamed events cut it up."""

import base64
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote, urlencode

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects import DIALECTS
from replay_service.dialects import wire as stored
from replay_service.dialects.cutting import at
from replay_service.dialects.sse import SentEvent
from replay_service.identity import identity
from replay_service.recorder.redactor import Redactor, TextSlot
from replay_service.recorder.replies import UNREADABLE
from replay_service.secrets import REDACTED, Secrets
from replay_service.trajectory import OTHER_API, Column, JsonPath, Message, Trajectory, Turn, Wire

Stored = TypeVar("Stored", Turn, Trajectory)

# Fields that spell a text again, token by token.
_PROMPT_TOKENS = ("prompt_token_ids", "prompt_logprobs")
_ALL_TOKENS = (*_PROMPT_TOKENS, "logprobs", "logprobsResult", "token_ids", "generation_token_ids")
_POSITIONS = ("type", "index", "output_index", "content_index", "summary_index", "thought")
# These hold pieces of a text. A pattern is tried on the whole only, since a piece may end in the middle of a word.
_DELTAS = ("content", "text", "delta", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content")


class _StreamedText(NamedTuple):
    """The strings at one place of successive events, which are pieces of one text."""

    slot: TextSlot
    texts: list[str]
    sources: list[tuple[int, JsonPath]]  # of each: the event's number, and the path in it


def redacted_body(body: bytes, redactor: Redactor) -> bytes:
    if not redactor.secrets.may_be_in(body):
        return body
    before = redactor.count
    try:
        value = redactor.value(jsontext.loads(body))
    except ValueError:  # of a body that is no JSON, only a hash is stored
        return body
    return jsontext.dumps(value) if redactor.count > before else body


def redacted_path(path: str, redactor: Redactor) -> str:
    plain = unquote(path)
    return path if (left := redactor.name(plain)) == plain else left


def redacted_query(query: str, redactor: Redactor) -> str:
    fields = parse_qsl(query)
    left = [(redactor.name(name), redactor.name(value)) for name, value in fields]
    return query if left == fields else urlencode(left)


def redacted_reply(turn: Turn, secrets: Secrets, *, in_request: bool = False) -> Turn:
    """Logprobs and token ids would spell a secret again, so those of the reply or of the request go with it."""
    if not in_request and not _may_hold(turn, secrets):
        return turn
    redactor = Redactor(secrets)
    view = _redacted_struct(Turn(turn.parts, native=turn.native), redactor)
    if turn.wire:
        _redacted_wire(turn.wire, redactor, ())  # to learn whether it holds any
    if redactor.count or in_request:
        emptied = _ALL_TOKENS if redactor.count else _PROMPT_TOKENS
        wire = turn.wire and _redacted_wire(turn.wire, redactor, emptied)
        if wire and redactor.count and not turn.unread and not _says_the_same(wire, view):
            wire = None  # it may still hold the text. The parts are served
        rebuilt = turn.rebuilt or view.parts != turn.parts
        turn = replace(turn, parts=view.parts, native=_emptied(view.native, emptied), wire=wire, rebuilt=rebuilt)
    return _without_keys(turn, secrets)


def redacted_trajectory(trajectory: Trajectory, secrets: Secrets) -> Trajectory:
    """As the recorder would have written it."""
    redactor, turns, has_changed_reply = Redactor(secrets), [], False
    for turn in trajectory.turns:
        # A reply comes back in later requests, where the hash of its reasoning no longer holds once it is redacted.
        fields = {n: dict.fromkeys(f, REDACTED) for n, f in turn.fields.items()} if has_changed_reply else turn.fields
        asked = Turn(turn.parts, inputs=turn.inputs, tools=turn.tools, ask=turn.ask, fields=fields)
        if turn.ask and turn.ask.api == OTHER_API:
            calls = [_redacted_other_call(entry, redactor) for entry in turn.inputs if isinstance(entry, Message)]
            asked = replace(asked, inputs=tuple(calls))
        else:
            asked = _redacted_struct(asked, redactor)
        turn = replace(turn, inputs=asked.inputs, tools=asked.tools, ask=asked.ask, fields=asked.fields)
        turns.append(redacted_reply(turn, secrets, in_request=bool(redactor.count)))
        has_changed_reply = has_changed_reply if turn.side else turns[-1].parts != turn.parts
    trailing = _redacted_struct(Trajectory((), trailing=trajectory.trailing), redactor).trailing
    source = trajectory.source and secrets.removed(trajectory.source)
    heading = _without_keys(replace(trajectory, turns=(), trailing=trailing, source=source), secrets)
    return replace(heading, turns=tuple(turns))


def joined_texts(wire: Wire) -> list[str]:
    """For a stream of any API."""
    return ["".join(stream.texts) for stream in _streams(wire)]


def _may_hold(turn: Turn, secrets: Secrets) -> bool:
    if secrets.may_be_in(jsontext.dumps_struct(turn)):
        return True
    wire = turn.wire
    if wire and wire.base64:
        return secrets.may_be_in(base64.b64decode(wire.base64))
    return bool(wire and wire.events and secrets.may_be_in(jsontext.dumps(joined_texts(wire))))


def _without_keys(value: Stored, secrets: Secrets) -> Stored:
    """Wherever one stands whole: also in an id, an option or the name of an event's field."""
    return _redacted_struct(value, Redactor(secrets.only_keys))


def _redacted_struct(value: Stored, redactor: Redactor) -> Stored:
    if not redactor.secrets.may_be_in(jsontext.dumps_struct(value)):
        return value
    return msgspec.convert(redactor.value(msgspec.to_builtins(value, str_keys=True)), type(value), str_keys=True)


def _redacted_route(line: str, redactor: Redactor) -> str:
    route, mark, query = line.partition("?")
    return redacted_path(route, redactor) + mark + redacted_query(query, redactor)


def _redacted_other_call(call: Message, redactor: Redactor) -> Message:
    """Its text is the route, and then the body."""
    route, _, body = call.text.partition("\n")
    return replace(call, text=f"{_redacted_route(route, redactor)}\n{redactor.value(body, TextSlot(is_json=True))}")


def _redacted_wire(wire: Wire, redactor: Redactor, emptied: Collection[str]) -> Wire:
    if wire.base64:
        data = redactor.name(base64.b64decode(wire.base64).decode(errors="surrogateescape"))
        return replace(wire, base64=base64.b64encode(data.encode(errors="surrogateescape")).decode())
    if wire.events is None:
        body, envelope, text = redactor.value([_emptied(wire.body, emptied), wire.envelope, wire.text])
        return replace(wire, body=body, envelope=envelope, text=text)
    if emptied:
        events = [SentEvent(_emptied(data, emptied), head) for data, head in stored.events_in(wire)]
        wire = stored.of_events(wire.api, events, wire.envelope_key, wire.status)
    changes = list(_changes(wire, redactor))
    heads = {run.head: run.head and redactor.value(run.head, TextSlot(name="type")) for run in wire.events or ()}
    if not changes and all(old == new for old, new in heads.items()):
        return wire
    events = [SentEvent(data, heads[head]) for data, head in stored.events_in(wire)]
    for (number, path), text in changes:
        events[number] = SentEvent(stored.replaced(events[number].data, path, text), events[number].head)
    return stored.of_events(wire.api, events, wire.envelope_key, wire.status)


def _says_the_same(wire: Wire, view: Turn) -> bool:
    """A match can span two blocks of a reply, which its events keep apart."""
    dialect = next((dialect for dialect in DIALECTS if dialect.name == wire.api), None)
    if dialect is None or wire.events is None:
        return True
    try:
        read = dialect.read_reply(dialect.assemble(list(stored.events_in(wire))) or {})
    except UNREADABLE:
        return False
    return bool(read and (identity(read.as_message()), read.reasoning) == (identity(view.as_message()), view.reasoning))


def _emptied(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, dict) and names:
        empty: dict[str, Any] = {name: [] if isinstance(value[name], list) else None for name in names if name in value}
        return {name: _emptied(item, names) for name, item in (value | empty).items()}
    return [_emptied(item, names) for item in value] if isinstance(value, list) else value


def _streams(wire: Wire) -> Iterable[_StreamedText]:
    streams: dict[Hashable, _StreamedText] = {}
    start = 0
    for data, columns, count in _alike_events(wire):
        for place, path, slot, text in _strings(data, (), (), TextSlot()):
            stream = streams.setdefault(place, _StreamedText(slot, [], []))
            stream.texts.extend((text, *columns[path]) if path in columns else repeat(text, count))
            stream.sources.extend(zip(range(start, start + count), repeat(path)))
        start += count
    return streams.values()


def _alike_events(wire: Wire) -> Iterator[tuple[Any, dict[JsonPath, tuple[Any, ...]], int]]:
    """Events that have their strings at the same places: the first, what the others differ in, and how many."""
    for run in wire.events or ():
        events = stored.events_in(replace(wire, events=(run,)))
        first = next(events).data
        places = [place for place, *_ in _strings(first, (), (), TextSlot())] if run.then else []
        if places and len(set(places)) == len(places) and all(_moves_no_string(column, first) for column in run.then):
            yield first, {column.path: column.values for column in run.then}, 1 + len(run.then[0].values)
        else:
            yield first, {}, 1
            yield from ((event.data, {}, 1) for event in events)


def _moves_no_string(column: Column, first: Any) -> bool:
    kinds = {type(at(first, column.path)), *map(type, column.values)}
    is_plain = kinds == {str} or kinds <= {int, float, bool, type(None)}
    return is_plain and not any(step in _POSITIONS for step in column.path)


def _changes(wire: Wire, redactor: Redactor) -> Iterator[tuple[tuple[int, JsonPath], str]]:
    """Each string of the events that loses text: its source, and what is left."""
    for slot, original, sources in _streams(wire):
        texts: Sequence[str] = original
        spans_events = sources[0][0] != sources[-1][0]
        is_delta = spans_events and slot.name in _DELTAS
        if is_delta or (spans_events and len(set(texts)) > 1):  # an id that every event repeats is no text
            texts = redactor.pieces(texts, slot)
        if not is_delta:
            left = {text: redactor.value(text, slot) for text in set(texts)}
            texts = [left[text] for text in texts]
        if texts != original:
            yield from ((source, new) for source, old, new in zip(sources, original, texts, strict=True) if new != old)


def _strings(
    value: Any, place: tuple[Hashable, ...], path: JsonPath, slot: TextSlot
) -> Iterator[tuple[Hashable, JsonPath, TextSlot, str]]:
    if isinstance(value, str):
        yield place, path, slot, value
    elif isinstance(value, dict):
        position = tuple(str(value.get(name)) for name in _POSITIONS if name != "type" or not path)
        for name, item in value.items():
            yield from _strings(item, (*place, position, name), (*path, name), slot.inner(value, name))
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _strings(item, place, (*path, number), slot.item())
