"""Renders replies to timed bytes, and keeps them within a byte limit."""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache

from replay_service.dialects.base import Dialect, Reply, Split
from replay_service.dialects.rendering import Form, render
from replay_service.pacing.script import Pace, Script, script_of

# By a turn's size on disk. A small one takes about a millisecond, and handing it to a thread would add a tenth.
_SMALL_TURN_BYTES, _LARGE_TURN_BYTES = 4000, 40_000


def script_for(dialect: Dialect, reply: Reply, form: Form, split: Split, pace: Pace) -> Script:
    return script_of(render(dialect, reply, form, split, pace.recorded), pace, reply.turn.timing, reply.id)


def script_key(dialect: Dialect, reply: Reply, form: Form) -> Hashable:
    return dialect.name, reply.id, reply.model, form, reply.include_usage


class ScriptCache:
    def __init__(self, split: Split, pace: Pace, cache_bytes: int) -> None:
        self._split = split
        self._pace = pace
        self._cache: LRUCache[Hashable, Script] = LRUCache(cache_bytes, lambda rendered: rendered.size)
        self._lock = threading.Lock()
        self._rendering: dict[Hashable, asyncio.Future[Script]] = {}
        # More threads would take the core from the event loop. Large turns have their own, so others need not wait.
        self._usual, self._large = ThreadPoolExecutor(1, "render"), ThreadPoolExecutor(1, "render-large")

    def find(self, key: Hashable) -> Script | None:
        with self._lock:
            return self._cache.get(key)

    async def get(self, dialect: Dialect, reply: Reply, form: Form, turn_bytes: int) -> Script:
        key = script_key(dialect, reply, form)
        if script := self.find(key):
            return script
        if turn_bytes <= _SMALL_TURN_BYTES:
            script = script_for(dialect, reply, form, self._split, self._pace)
        else:
            loop = asyncio.get_running_loop()
            if (loop, key) in self._rendering:
                return await asyncio.shield(self._rendering[loop, key])
            thread = self._large if turn_bytes > _LARGE_TURN_BYTES else self._usual
            self._rendering[loop, key] = loop.run_in_executor(
                thread, script_for, dialect, reply, form, self._split, self._pace
            )
            try:
                script = await asyncio.shield(self._rendering[loop, key])
            finally:
                del self._rendering[loop, key]
        if script.size <= self._cache.maxsize:
            with self._lock:
                self._cache[key] = script
        return script

    def close(self) -> None:
        for thread in (self._usual, self._large):
            thread.shutdown(wait=False, cancel_futures=True)
