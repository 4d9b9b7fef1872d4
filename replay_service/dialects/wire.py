"""A provider's events in the form that we store: what they repeat stands once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from replay_service.dialects.base import Json
from replay_service.dialects.cutting import at
from replay_service.dialects.sse import SentEvent
from replay_service.trajectory import Column, EventRun, JsonPath, Wire

_SHORTEST_ENVELOPE_FIELD = 200  # characters. In a body nothing repeats, but a long field may in the next turn


class Runs:
    """Takes a stream's events one by one. Those that differ from the one before in only a few values share a run."""

    def __init__(self) -> None:
        self.paths: list[JsonPath] = []  # at which the last run's events differ. A new list whenever that changes
        self._closed: list[EventRun] = []
        self._first: SentEvent | None = None  # of the last run
        self._values: list[Any] = []  # those of each of its other events at `paths`, end to end
        self.add_values = self._values.extend  # adds an event that is the last run's first, but for these

    @property
    def last_size(self) -> int:
        return 1 + len(self._values) // len(self.paths) if self.paths else 1

    def add(self, event: SentEvent) -> None:
        paths = self._first and _paths_to_hold(self._first, event, self.paths)
        if not (self._first and paths):
            self._closed += self._last()
            self._first, self.paths = event, []
            self._values.clear()
            return
        if paths is not self.paths:
            width, unchanged = len(self.paths), [at(self._first.data, path) for path in paths[len(self.paths) :]]
            rows = (self._values[row * width : (row + 1) * width] for row in range(self.last_size - 1))
            self._values[:], self.paths = [value for row in rows for value in (*row, *unchanged)], paths
        self._values += [at(event.data, path) for path in paths]

    def so_far(self) -> list[EventRun]:
        return self._closed + self._last()

    def _last(self) -> list[EventRun]:
        width = len(self.paths)
        columns = tuple([Column(path, tuple(self._values[number::width])) for number, path in enumerate(self.paths)])
        return [EventRun(self._first.data, self._first.head, columns)] if self._first else []


def of_events(api: str, events: Iterable[SentEvent], envelope_key: str | None, status: int = 200) -> Wire:
    runs = Runs()
    for event in events:
        runs.add(event)
    return of_runs(api, runs.so_far(), envelope_key, status)


def of_runs(api: str, runs: Sequence[EventRun], envelope_key: str | None, status: int = 200) -> Wire:
    envelope = _envelope_of(runs, envelope_key)
    emptied = dict.fromkeys(envelope)
    events = tuple([EventRun(_with_envelope(run.data, envelope_key, emptied), run.head, run.then) for run in runs])
    return Wire(
        api=api, status=status, events=events, envelope=envelope, envelope_key=envelope_key if envelope else None
    )


def of_body(api: str, body: Json, echoed: Sequence[str] = (), status: int = 200) -> Wire:
    """`echoed` are the fields in which the API repeats its request."""
    envelope = {name: body[name] for name in echoed if len(str(body.get(name))) > _SHORTEST_ENVELOPE_FIELD}
    return Wire(api=api, status=status, body=_with_envelope(body, None, dict.fromkeys(envelope)), envelope=envelope)


def body_in(wire: Wire) -> Json | None:
    body: Json | None = _with_envelope(wire.body, None, wire.envelope)
    return body


def events_in(wire: Wire) -> Iterator[SentEvent]:
    for run in wire.events or ():
        yield from events_of_run(
            EventRun(_with_envelope(run.data, wire.envelope_key, wire.envelope), run.head, run.then)
        )


def events_of_run(run: EventRun) -> Iterator[SentEvent]:
    data = run.data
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


def _envelope_of(runs: Sequence[EventRun], key: str | None) -> Json:
    """The fields that all events repeat, other than numbers."""
    held = [(holder, run) for run in runs if (holder := _holder(run.data, key))]
    if len(held) < 2 and not any(run.then for _, run in held):
        return {}
    above = (key,) if key else ()
    varying = {column.path[: len(above) + 1] for _, run in held for column in run.then}
    return {
        name: value
        for name, value in held[0][0].items()
        if value and not isinstance(value, int | float) and (*above, name) not in varying
        if all(holder.get(name) == value for holder, _ in held)
    }


def _holder(data: Any, key: str | None) -> Json | None:
    holder = data.get(key) if key and isinstance(data, dict) else data
    return holder if isinstance(holder, dict) else None


def _with_envelope(data: Any, key: str | None, envelope: Json) -> Any:
    holder = _holder(data, key)
    return replaced(data, (key,) if key else (), {**holder, **envelope}) if holder and envelope else data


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
