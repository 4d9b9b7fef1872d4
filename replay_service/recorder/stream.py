"""Keeps a stream's events as they come, in the compact form of the file. Most cost one short parse and no more."""

from collections.abc import Iterator
from typing import Any

from replay_service.dialects.base import Deltas, Dialect
from replay_service.dialects.cutting import at
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.dialects.wire import Runs, events_of_run, replaced
from replay_service.recorder.template import EventTemplate
from replay_service.trajectory import EventRun, JsonPath

_SHORTEST_TEMPLATED = 3  # events in a run. Most runs that get this far are long


class StreamLog:
    def __init__(self, dialect: Dialect | None) -> None:
        self.runs = Runs()
        self.arrivals: list[float] = []  # of each event
        self.has_ended = False  # the closing event has come
        self._dialect = dialect
        self._reader = EventReader()
        self._template: EventTemplate | None = None  # for more events of the last run
        self._templated_paths: list[JsonPath] | None = None

    def feed(self, chunk: bytes, now: float) -> None:
        if self._took_by_template(chunk, now):
            return
        ending = b"\r\n\r\n" if chunk.endswith(b"\r\n") else b"\n\n"
        *blocks, rest = chunk.split(ending)
        for block in blocks:
            if not self._took_by_template(block + ending, now):
                self._parse(block + ending, now)
        if rest:
            self._parse(rest, now)

    def _took_by_template(self, data: bytes, now: float) -> bool:
        if self._template and not self._reader.is_within_event and (values := self._template.values_in(data)):
            self.runs.add_values(values)
            self.arrivals.append(now)
            return True
        return False

    def _parse(self, data: bytes, now: float) -> None:
        was_within_event, events = self._reader.is_within_event, self._reader.feed(data)
        for event in events:
            self.runs.add(event)
            self.arrivals.append(now)
            self.has_ended = self.has_ended or bool(self._dialect and self._dialect.is_last(event))
        if events and self.runs.paths is not self._templated_paths:
            self._template = None
            is_alone = len(events) == 1 and not was_within_event and not self._reader.is_within_event
            if is_alone and self.runs.last_size >= _SHORTEST_TEMPLATED:
                self._templated_paths = self.runs.paths
                self._template = EventTemplate.of(data, events[0], self.runs.paths)


def condensed(runs: list[EventRun], deltas: Deltas) -> Iterator[SentEvent]:
    """Fewer events that assemble to the same reply: one for each run that only streams a text."""
    for run in runs:
        columns = [column for column in run.then if column.path not in (("obfuscation",), (deltas.counter,))]
        if len(columns) == 1 and _is_alone(run.data, path := columns[0].path, deltas):
            pieces = [at(run.data, path), *columns[0].values]
            if set(map(type, pieces)) == {str}:
                data = replaced(run.data, path, "".join(pieces))
                if deltas.paths_in(data) == [path]:
                    yield SentEvent(data, run.head)
                    continue
        yield from events_of_run(run)


def _is_alone(data: Any, path: JsonPath, deltas: Deltas) -> bool:
    """Whether nothing beside the value at `path` adds up from event to event, or keeps its pieces apart."""
    for depth in range(1, len(path)):
        holder = at(data, path[:depth])
        if isinstance(holder, dict):
            others = {name: value for name, value in holder.items() if name != path[depth]}
            if depth == len(path) - 1 and isinstance(path[depth - 1], int):  # a whole part in a list of parts
                return all(name in deltas.repeated for name in others)
            if any(value and type(value) is not int and name not in ("role", "type") for name, value in others.items()):
                return False
    return True
