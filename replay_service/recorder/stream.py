"""Keeps a stream's events as they come, in the compact form of the file. Most cost one short parse and no more.

Parsing each event whole takes about ten times the CPU, which at 200 paced streams is up to half of the recorder's core.
"""

from collections.abc import Iterator
from typing import Any

from replay_service.dialects.base import Deltas, Dialect
from replay_service.dialects.cutting import at
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.dialects.wire import Runs, events_of_run, replaced
from replay_service.recorder.template import EventTemplate
from replay_service.trajectory import EventRun, JsonPath, reports_error

_SHORTEST_TEMPLATED = 2  # events in a run. It takes two to tell where they differ
_MOST_PUT_OFF = 64  # chunks


class StreamLog:
    __slots__ = (
        "_arrivals",
        "_dialect",
        "_end",
        "_put_off",
        "_reader",
        "_runs",
        "_start",
        "_template",
        "_templated_paths",
        "has_ended",
    )

    def __init__(self, dialect: Dialect | None) -> None:
        self.has_ended = False  # the closing event or an error has come
        self._dialect = dialect
        self._runs = Runs()
        self._arrivals: list[float] = []
        self._reader = EventReader()
        self._template: EventTemplate | None = None  # for more events of the last run
        self._templated_paths: list[JsonPath] | None = None
        # A chunk with the template's start and end closes no stream, so it can wait. Read in a batch, while the
        # processor's cache holds all that it takes, it costs much less.
        self._start = self._end = b""
        self._put_off: list[tuple[bytes, float]] = []

    def feed(self, chunk: bytes, now: float) -> None:
        self._put_off.append((chunk, now))
        can_wait = self._start and chunk.startswith(self._start) and chunk.endswith(self._end)
        if not can_wait or len(self._put_off) > _MOST_PUT_OFF:
            self._catch_up()

    def so_far(self) -> tuple[list[EventRun], list[float]]:
        """The events, and the time at which each came."""
        self._catch_up()
        return self._runs.so_far(), self._arrivals

    def _catch_up(self) -> None:
        for chunk, arrival in self._put_off:
            self._read(chunk, arrival)
        self._put_off.clear()

    def _read(self, chunk: bytes, arrival: float) -> None:
        if self._start and self._template and (values := self._template.values_in(chunk)):
            self._runs.add_values(values)
            self._arrivals.append(arrival)
            return
        ending = b"\r\n\r\n" if chunk.endswith(b"\r\n") else b"\n\n"
        *blocks, rest = chunk.split(ending)
        if len(blocks) == 1 and not rest:
            self._parse(chunk, arrival)
            return
        for block in blocks:
            self._read(block + ending, arrival)
        if rest:
            self._parse(rest, arrival)

    def _parse(self, data: bytes, arrival: float) -> None:
        was_within_event, events = self._reader.is_within_event, self._reader.feed(data)
        for event in events:
            self._runs.add(event)
            self._arrivals.append(arrival)
            if self._dialect and (self._dialect.is_last(event) or reports_error(*event)):
                self.has_ended = True
        is_within_event, paths = self._reader.is_within_event, self._runs.paths
        if events and paths is not self._templated_paths:
            self._template = None
            is_alone = len(events) == 1 and not was_within_event and not is_within_event
            if is_alone and self._runs.last_size >= _SHORTEST_TEMPLATED:
                self._template, self._templated_paths = EventTemplate.of(data, events[0], paths), paths
        template = None if is_within_event else self._template
        self._start, self._end = (template.start, template.end) if template else (b"", b"")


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
