"""A provider's events in the form that we store: what they repeat stands once."""

from collections.abc import Iterator, Sequence
from typing import Any

from replay_service.dialects.base import Json
from replay_service.dialects.cutting import at
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import Column, EventRun, JsonPath, Wire

_SHORTEST_ENVELOPE_FIELD = 200  # characters. In a body nothing repeats, but a long field may in the next turn


def of_events(api: str, events: Sequence[SentEvent], envelope_key: str | None, status: int = 200) -> Wire:
    holders = [holder for event in events if (holder := _holder(event.data, envelope_key))]
    envelope = {}
    if len(holders) > 1:
        candidates = {name: value for name, value in holders[0].items() if value and not isinstance(value, int | float)}
        envelope = {name: value for name, value in candidates.items() if _is_in_all(holders, name, value)}
    runs = tuple(
        EventRun(_with_envelope(first.data, envelope_key, dict.fromkeys(envelope)), first.head, columns)
        for first, columns in _runs(events)
    )
    return Wire(api=api, status=status, events=runs, envelope=envelope, envelope_key=envelope_key if envelope else None)


def of_body(api: str, body: Json, echoed: Sequence[str] = (), status: int = 200) -> Wire:
    """`echoed` are the fields in which the API repeats its request."""
    envelope = {name: body[name] for name in echoed if len(str(body.get(name))) > _SHORTEST_ENVELOPE_FIELD}
    return Wire(api=api, status=status, body=_with_envelope(body, None, dict.fromkeys(envelope)), envelope=envelope)


def body_in(wire: Wire) -> Json | None:
    body: Json | None = _with_envelope(wire.body, None, wire.envelope)
    return body


def events_in(wire: Wire) -> Iterator[SentEvent]:
    for run in wire.events or ():
        data = _with_envelope(run.data, wire.envelope_key, wire.envelope)
        yield SentEvent(data, run.head)
        for values in zip(*(column.values for column in run.then), strict=True):
            for column, value in zip(run.then, values, strict=True):
                data = replaced(data, column.path, value)
            yield SentEvent(data, run.head)


def replaced(value: Any, path: JsonPath, new: Any) -> Any:
    """A copy with `new` at `path`. It shares all else with `value`."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def _is_in_all(holders: list[Json], name: str, value: Any) -> bool:
    return holders[-1].get(name) == value and [holder.get(name) for holder in holders].count(value) == len(holders)


def _holder(data: Any, key: str | None) -> Json | None:
    holder = data.get(key) if key and isinstance(data, dict) else data
    return holder if isinstance(holder, dict) else None


def _with_envelope(data: Any, key: str | None, envelope: Json) -> Any:
    holder = _holder(data, key)
    return replaced(data, (key,) if key else (), {**holder, **envelope}) if holder and envelope else data


def _runs(events: Sequence[SentEvent]) -> Iterator[tuple[SentEvent, tuple[Column, ...]]]:
    start = 0
    while start < len(events):
        first, stop = events[start], start + 1
        paths: list[JsonPath] = []
        while stop < len(events) and (wider := _paths_to_hold(first, events[stop], paths)):
            paths, stop = wider, _end_of_alike(first, wider, events, stop + 1)
        rest = events[start + 1 : stop]
        yield first, tuple(Column(path, tuple([at(event.data, path) for event in rest])) for path in paths)
        start = stop


def _end_of_alike(first: SentEvent, paths: list[JsonPath], events: Sequence[SentEvent], start: int) -> int:
    """The position, from `start` on, of an event that differs from `first` elsewhere than at `paths`."""
    expected = first.data
    for path in paths:
        expected = replaced(expected, path, None)  # our own copy, which each event's values are put into
    slots = [(at(expected, path[:-1]), path[-1], path) for path in paths]
    for position in range(start, len(events)):
        data, head = events[position]
        try:
            for holder, name, path in slots:
                holder[name] = at(data, path)
        except (LookupError, TypeError):
            return position
        if expected != data or head != first.head:
            return position
    return len(events)


def _paths_to_hold(first: SentEvent, event: SentEvent, paths: list[JsonPath]) -> list[JsonPath] | None:
    """`paths`, and any more in which `event` differs from `first`. None if it is an event of another kind."""
    if not (isinstance(first.data, dict) and isinstance(event.data, dict) and first.head == event.head):
        return None
    try:
        expected = first.data
        for path in paths:
            expected = replaced(expected, path, at(event.data, path))
    except (LookupError, TypeError):
        return None
    if expected == event.data:
        return paths
    more = list(_differences(expected, event.data, ()))
    if any(not path or path[-1] == "type" or any(old[: len(path)] == path for old in paths) for path in more):
        return None
    has_other_fields = any(isinstance(at(data, path), dict) for path in more for data in (expected, event.data))
    return None if has_other_fields else [*paths, *more]


def _differences(old: Any, new: Any, path: JsonPath) -> Iterator[JsonPath]:
    """A list of several items counts as one value, since its length varies from event to event."""
    if old == new and type(old) is type(new):
        return
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        for name in old:
            yield from _differences(old[name], new[name], (*path, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) == 1 and isinstance(old[0], dict):
        yield from _differences(old[0], new[0], (*path, 0))
    else:
        yield path
