"""Takes text that matches a pattern out of a request or a reply, also where streamed events cut it up."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects import wire as stored
from replay_service.dialects.sse import SentEvent
from replay_service.identity import REDACTED
from replay_service.trajectory import JsonPath, Turn, Wire

# Fields that spell a text again, token by token.
PROMPT_TOKENS = ("prompt_token_ids", "prompt_logprobs")
ALL_TOKENS = (*PROMPT_TOKENS, "logprobs", "logprobsResult", "token_ids")
_POSITIONS = ("type", "index", "output_index", "content_index", "summary_index")


def pattern_for(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def redacted(value: Any, pattern: re.Pattern[str]) -> Any:
    """Plain values, with each match in their text replaced."""
    if isinstance(value, str):
        return pattern.sub(REDACTED, value)
    if isinstance(value, dict):
        return {name: redacted(item, pattern) for name, item in value.items()}
    return [redacted(item, pattern) for item in value] if isinstance(value, list | tuple) else value


def redacted_body(body: bytes, pattern: re.Pattern[str]) -> bytes:
    try:
        return jsontext.dumps(redacted(jsontext.loads(body), pattern))
    except ValueError:  # of a body that is no JSON, only a hash is stored
        return body


def redacted_turn(turn: Turn, pattern: re.Pattern[str], emptied: Collection[str] = ALL_TOKENS) -> Turn:
    """The fields in `emptied` lose their values too."""
    parts = msgspec.convert(redacted(msgspec.to_builtins(Turn(turn.parts)), pattern), Turn).parts
    wire = turn.wire and _redacted_wire(turn.wire, pattern, lambda value: _emptied(value, emptied))
    return replace(turn, parts=parts, wire=wire, rebuilt=turn.rebuilt or parts != turn.parts)


def _redacted_wire(wire: Wire, pattern: re.Pattern[str], prepared: Callable[[Any], Any]) -> Wire:
    if wire.events is None:
        body, envelope, text = redacted([prepared(wire.body), wire.envelope, wire.text], pattern)
        return replace(wire, body=body, envelope=envelope, text=text)
    events = list(stored.events_in(wire))
    data = _across_events([prepared(event.data) for event in events], pattern)
    events = [SentEvent(*redacted([value, event.head], pattern)) for value, event in zip(data, events, strict=True)]
    return stored.of_events(wire.api, events, wire.envelope_key, wire.status)


def _emptied(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, dict):
        empty: dict[str, Any] = {name: [] if isinstance(value[name], list) else None for name in names if name in value}
        return {name: _emptied(item, names) for name, item in (value | empty).items()}
    return [_emptied(item, names) for item in value] if isinstance(value, list) else value


def joined_texts(events: Iterable[SentEvent]) -> list[str]:
    """For a stream of any API."""
    return ["".join(text for _, _, text in pieces) for pieces in _streams([event.data for event in events])]


def _streams(data: Sequence[Any]) -> Iterable[list[tuple[int, JsonPath, str]]]:
    """The strings at one place of successive events are pieces of one text. Each comes with its event's number."""
    streams: defaultdict[Hashable, list[tuple[int, JsonPath, str]]] = defaultdict(list)
    for number, event in enumerate(data):
        for place, path, text in _strings(event, (), ()) if isinstance(event, dict) else ():
            streams[place].append((number, path, text))
    return streams.values()


def _across_events(data: list[Any], pattern: re.Pattern[str]) -> list[Any]:
    for pieces in _streams(data):
        texts = [text for _, _, text in pieces]
        if len(set(texts)) > 1:  # an id that every event repeats is no text
            for (number, path, old), new in zip(pieces, _redacted_pieces(texts, pattern), strict=True):
                data[number] = data[number] if new == old else stored.replaced(data[number], path, new)
    return data


def _strings(value: Any, place: tuple[Hashable, ...], path: JsonPath) -> Iterator[tuple[Hashable, JsonPath, str]]:
    if isinstance(value, str):
        yield place, path, value
    elif isinstance(value, dict):
        position = tuple(str(value.get(name)) for name in _POSITIONS if name != "type" or not path)
        for name, item in value.items():
            yield from _strings(item, (*place, position, name), (*path, name))
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _strings(item, place, (*path, number))


def _redacted_pieces(pieces: Sequence[str], pattern: re.Pattern[str]) -> Iterator[str]:
    """The piece in which a match starts gets the replacement, and the others lose their share of it."""
    whole = "".join(pieces)
    spans = [match.span() for match in pattern.finditer(whole) if match[0]]
    for piece, stop in zip(pieces, accumulate(map(len, pieces)), strict=True):
        start = position = stop - len(piece)
        kept = ""
        for begin, end in spans:
            if begin < stop and end > start:
                kept += whole[position:begin] + (REDACTED if begin >= start else "")
                position = end
        yield kept + whole[position:stop]
