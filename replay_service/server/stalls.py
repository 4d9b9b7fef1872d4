"""Drops clients that have stopped reading, whose replies would otherwise stay in memory for ever."""

import asyncio
import time
from collections.abc import Iterable

_LONGEST_PAUSE_SECONDS = 1.0  # between two looks


class StalledReaders:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._next_look = 0.0
        self._backlogs: dict[asyncio.Transport, tuple[int, float]] = {}  # unsent bytes, and when they last fell

    def drop(self, transports: Iterable[asyncio.Transport]) -> None:
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + min(self._timeout, _LONGEST_PAUSE_SECONDS)
        earlier, self._backlogs = self._backlogs, {}
        for transport in list(transports):
            if unsent := transport.get_write_buffer_size():
                before, since = earlier.get(transport, (0, now))
                since = now if unsent < before else since
                self._backlogs[transport] = unsent, since
                if now - since >= self._timeout:
                    transport.abort()
