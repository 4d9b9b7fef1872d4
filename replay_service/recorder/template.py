"""Reads an event that is spelled like an earlier one, by parsing only the values in which they may differ."""

import json
import re
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any, Self

import msgspec

from replay_service.dialects.cutting import at
from replay_service.dialects.sse import EventReader, SentEvent
from replay_service.dialects.wire import replaced
from replay_service.trajectory import JsonPath

_MOST_TRIED = 4  # of the fields that have a value's name
_LINE_FEED = ord("\n")
_decode = msgspec.json.Decoder().decode
_scan = json.JSONDecoder().raw_decode


class EventTemplate:
    """An event's bytes, with a gap for the value at each of some paths."""

    def __init__(self, sample: bytes, spans: Sequence[tuple[int, int]]) -> None:
        order = sorted(range(len(spans)), key=spans.__getitem__)
        self.start, self.end = sample[: spans[order[0]][0]], sample[spans[order[-1]][1] :]
        self._gaps = slice(len(self.start), -len(self.end))
        # Each gap but the last: the number of its path, and the bytes that follow it.
        self._inner = [(one, sample[spans[one][1] : spans[other][0]]) for one, other in pairwise(order)]
        self._last, self._size = order[-1], len(spans)

    @classmethod
    def of(cls, sample: bytes, event: SentEvent, paths: Sequence[JsonPath]) -> Self | None:
        """`sample` is the whole of `event`, with the blank line that ends it."""
        spans = [span for path in paths if (span := _span_of(sample, event, path))]
        return cls(sample, spans) if len(spans) == len(paths) else None

    def values_in(self, data: bytes) -> list[Any] | None:
        """Those at the paths, if `data` is the sample with any JSON values in its gaps."""
        if not (data.startswith(self.start) and data.endswith(self.end)):
            return None
        rest = data[self._gaps]
        if _LINE_FEED in rest:
            return None
        try:
            if not self._inner:
                return [_decode(rest)]
            values = [None] * self._size
            for number, following in self._inner:
                text, _, rest = rest.partition(following)
                values[number] = _decode(text)
            values[self._last] = _decode(rest)
        except (ValueError, RecursionError):
            return None
        return values


def _span_of(sample: bytes, event: SentEvent, path: JsonPath) -> tuple[int, int] | None:
    """A guess is right if brackets around it make a list of just that value."""
    text = sample.decode("latin-1")  # which keeps the positions
    wanted = [SentEvent(replaced(event.data, path, [at(event.data, path)]), event.head)]
    for name in islice(re.finditer(rf"{re.escape(json.dumps(path[-1]))} *: *", text), _MOST_TRIED):
        try:
            start, stop = name.end(), _scan(text, name.end())[1]
        except (ValueError, RecursionError):
            continue
        if EventReader().feed(b"%b[%b]%b" % (sample[:start], sample[start:stop], sample[stop:])) == wanted:
            return start, stop
    return None
