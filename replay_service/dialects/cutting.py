"""Cuts an event whose text has several tokens into one event for each."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, repeat
from typing import Any

import orjson

from replay_service import jsontext
from replay_service.dialects.base import Deltas, Event, Json, Piece, Split
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import JsonPath

# Bytes that UTF-8 never holds.
_TEXT_GAP, _COUNTER_GAP = b"\xfe", b"\xff"
_GAPS = re.compile(b"([\xfe\xff])")


def at(value: Any, path: JsonPath) -> Any:
    for step in path:
        value = value[step]
    return value


def cut_at_tokens(events: Iterable[SentEvent], deltas: Deltas, split: Split, cutting: bool = True) -> Iterator[Event]:
    """An event stays whole if it has a field that we could not place: a client may add that field up."""
    return chain.from_iterable(_runs(events, deltas, split, cutting))


def _runs(events: Iterable[SentEvent], deltas: Deltas, split: Split, cutting: bool) -> Iterator[Iterable[Event]]:
    envelope: Json | None = None
    added = 0  # events so far beyond the recorded ones
    for event in events:
        data = event.data
        if not isinstance(data, dict):
            yield [(event.encode(), 0)]
            continue
        if envelope is None:
            envelope = {name: value for name, value in data.items() if isinstance(value, str | int)}
        counter = deltas.counter if type(data.get(deltas.counter)) is int else None
        if counter and added:
            event = SentEvent(data := {**data, counter: data[counter] + added}, event.head)
        paths = deltas.paths_in(data)
        pieces = list(chain.from_iterable([split(jsontext.arguments_text(at(data, path))) for path in paths]))
        if not (cutting and len(pieces) > 1 and len(paths) == 1 and _can_cut(data, paths[0], deltas, envelope)):
            yield [(event.encode(), sum(tokens for _, tokens in pieces))]
            continue
        path, both = paths[0], {*deltas.opening, *deltas.closing}
        # At the top, `id` is the reply's and stays. Further down it is a call's, which comes once.
        without = partial(_copy_without, data, path, spared=deltas.opening)
        runs = [(pieces, middle := without(both))]
        if middle != data:
            runs = [
                (pieces[:1], without(deltas.closing)),
                (pieces[1:-1], middle),
                (pieces[-1:], without(deltas.opening)),
            ]
        number = data[counter] if counter else 0
        for some, copy in runs:
            yield _one_for_each(some, SentEvent(copy, event.head), path, counter, number)
            number += len(some)
        added += len(pieces) - 1


def _one_for_each(
    pieces: Sequence[Piece], event: SentEvent, path: JsonPath, counter: str | None, first: int
) -> Iterable[Event]:
    """`event` with each piece at `path`. It is encoded only once, with gaps for the text and the counter."""
    if not pieces:
        return ()
    texts, tokens = zip(*pieces, strict=True)
    fillings: dict[bytes, Iterable[bytes]] = {_TEXT_GAP: jsontext.dumps_each(texts)}
    at(event.data, path[:-1])[path[-1]] = orjson.Fragment(_TEXT_GAP)
    if counter:
        fillings[_COUNTER_GAP] = map(b"%d".__mod__, count(first))
        event.data[counter] = orjson.Fragment(_COUNTER_GAP)
    columns = [fillings.get(part) or repeat(part) for part in _GAPS.split(event.encode())]
    return zip(map(b"".join, zip(*columns, strict=False)), tokens, strict=False)


def _can_cut(data: Json, path: JsonPath, deltas: Deltas, envelope: Json) -> bool:
    value: Any = data
    for step in path:
        if isinstance(value, list) and len(value) > 1:
            return False
        for name, other in value.items() if isinstance(value, dict) else ():
            is_known = name == step or name in deltas.repeated or name in deltas.opening or name in deltas.closing
            if not (is_known or other in (None, "", [], {}) or (value is data and envelope.get(name) == other)):
                return False
        value = value[step]
    return isinstance(value, str)


def _copy_without(value: Any, path: JsonPath, names: Collection[str], spared: Collection[str] = ()) -> Any:
    """A copy of the objects along `path`. Clients require `finish_reason`, so it stays as null."""
    if not path:
        return value
    step, inner = path[0], _copy_without(value[path[0]], path[1:], names)
    if isinstance(value, list):
        return [inner]
    kept = {
        name: None if name in names and name not in spared else other
        for name, other in value.items()
        if name not in names or name in spared or other is None or name in (step, "finish_reason")
    }
    return {**kept, step: inner}
