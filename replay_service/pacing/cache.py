"""Renders replies to bytes with their tokens' offsets, and keeps them within a byte limit."""

import asyncio
import threading
from array import array
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, compress
from typing import NamedTuple

from cachetools import LRUCache

from replay_service.dialects.base import Dialect, Reply, Split
from replay_service.dialects.rendering import Form, Rendered, render, texts_of
from replay_service.pacing.pieces import split_roughly

# By a reply's characters. A short one takes about a millisecond, and handing it to a thread would add a tenth.
_SHORT_REPLY, _LONG_REPLY = 4000, 40_000
_EVENT_CHARACTERS = 20  # what a recorded event counts as


class Rendering(NamedTuple):
    """A reply in steps. Step `i` is the bytes of `body` up to `ends[i]`, which hold `totals[i]` tokens."""

    body: bytes
    ends: Sequence[int]
    totals: Sequence[int]
    streamed: bool
    content_type: str
    status: int
    gaps_ms: Sequence[int]  # where the steps are the provider's own events: the recorded time before each

    @classmethod
    def of(cls, rendered: Rendered) -> "Rendering":
        """An event with no token goes out with the next token, or with the last, unless its time was recorded."""
        events, counts = zip((b"", 0), *rendered.events, strict=True)  # a stream may have no event
        body = b"".join(events)  # also of one event, since orjson's bytes hold on to spare memory
        if not rendered.streamed:
            return cls(body, [len(body)], [sum(counts)], False, rendered.content_type, rendered.status, ())
        is_step = [False, *[True] * len(rendered.gaps_ms)] if rendered.gaps_ms else counts
        ends, totals = (array("q", compress(accumulate(sizes), is_step)) for sizes in (map(len, events), counts))
        ends[-1:] = array("q", [len(body)])
        return cls(
            body, ends, totals or [0], rendered.streamed, rendered.content_type, rendered.status, rendered.gaps_ms
        )

    @property
    def tokens(self) -> int:
        return self.totals[-1]


class Renderer:
    def __init__(self, split: Split, cache_bytes: int, is_paced: bool, with_recorded_events: bool) -> None:
        self._split, self._is_paced, self._with_recorded_events = split, is_paced, with_recorded_events
        self._cache: LRUCache[Hashable, Rendering] = LRUCache(cache_bytes, _size_of)
        self._lock = threading.Lock()
        self._under_way: dict[Hashable, asyncio.Future[Rendering]] = {}
        # More threads would take the core from the event loop. Long replies have their own, so others need not wait.
        self._usual, self._long = ThreadPoolExecutor(1, "render"), ThreadPoolExecutor(1, "render-long")

    def render(self, dialect: Dialect, reply: Reply, form: Form) -> Rendering:
        split = self._split if form.stream or self._is_paced else split_roughly  # which only a metric then depends on
        return Rendering.of(render(dialect, reply, form, split, self._with_recorded_events))

    async def cached(self, dialect: Dialect, reply: Reply, form: Form, edits: Hashable = ()) -> Rendering:
        """`edits` tells apart the replies that were made from one recorded turn."""
        key = dialect.name, reply.id, reply.model, form, reply.include_usage, edits
        with self._lock:
            if rendering := self._cache.get(key):
                return rendering
        runs = (reply.turn.wire and reply.turn.wire.events) or ()
        events = sum(1 + len(run.then[0].values) if run.then else 1 for run in runs)
        if (size := sum(map(len, texts_of(reply.turn))) + events * _EVENT_CHARACTERS) <= _SHORT_REPLY:
            rendering = self.render(dialect, reply, form)
        else:
            loop = asyncio.get_running_loop()
            if (loop, key) in self._under_way:
                return await asyncio.shield(self._under_way[loop, key])
            thread = self._long if size > _LONG_REPLY else self._usual
            self._under_way[loop, key] = loop.run_in_executor(thread, self.render, dialect, reply, form)
            try:
                rendering = await asyncio.shield(self._under_way[loop, key])
            finally:
                del self._under_way[loop, key]
        if _size_of(rendering) <= self._cache.maxsize:
            with self._lock:
                self._cache[key] = rendering
        return rendering

    def close(self) -> None:
        for thread in (self._usual, self._long):
            thread.shutdown(wait=False, cancel_futures=True)


def _size_of(rendering: Rendering) -> int:
    return len(rendering.body) + 16 * len(rendering.ends) + 500
