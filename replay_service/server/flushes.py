"""Lets the worker that takes `POST /journal/flush` have all workers write their journals."""

import asyncio
import mmap
import time

from replay_service.server.journal import Journal

_PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.005


class Flushes:
    """In shared memory: when each worker last asked, and when it last began to write."""

    def __init__(self, workers: int) -> None:
        self._asked, self._written = (memoryview(mmap.mmap(-1, 8 * workers)).cast("d") for _ in range(2))
        self._worker = 0

    def become_worker(self, worker: int) -> None:
        self._worker = worker

    async def ask_all(self, journal: Journal) -> bool:
        """Whether all have written the calls that ended before now."""
        asked = self._asked[self._worker] = time.monotonic()
        await self.answer(journal)
        while min(self._written) < asked:
            if time.monotonic() > asked + _PATIENCE_SECONDS:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def answer(self, journal: Journal) -> None:
        """Each worker calls this at every tick of its server."""
        if max(self._asked) > self._written[self._worker]:
            began = time.monotonic()
            await journal.flush()
            self._written[self._worker] = max(began, self._written[self._worker])
