"""The one place that waits: a single deadline queue for all replies."""

import asyncio
import math
import time
from bisect import bisect_right
from collections.abc import Callable
from heapq import heappop, heappush, heapreplace
from itertools import count
from typing import Protocol

from replay_service.pacing.cache import Rendering
from replay_service.pacing.script import Script

# Writes in one pass of the event loop. Unbounded, an overloaded queue would keep new connections waiting for seconds.
BATCH = 64
_NOTHING = Script(Rendering(b"", [0], [0], False, "", 0, ()), [0], [0.0])


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now(self) -> float: ...

    def at(self, moment: float) -> float:
        """What it showed at this `time.monotonic()`."""

    def call_at(self, when: float, callback: Callable[[], None]) -> Timer: ...


class LoopClock:
    now = staticmethod(time.monotonic)

    def at(self, moment: float) -> float:
        return moment

    def call_at(self, when: float, callback: Callable[[], None]) -> Timer:
        loop, delay = asyncio.get_running_loop(), when - time.monotonic()
        # uvloop's timers count whole milliseconds, and a delay rounded down to none would spin.
        return loop.call_later(math.ceil(delay * 1000) / 1000, callback) if delay > 0 else loop.call_soon(callback)


class Playback:
    """One script on its way to one client. An engine adds to `due` as it goes, and then has it played on."""

    __slots__ = ("body", "due", "ends", "finish", "lag", "sent", "start", "step", "write")

    def __init__(
        self, script: Script, start: float, write: Callable[[bytes], None], finish: Callable[[], None]
    ) -> None:
        self.body, self.ends, self.due = script.rendering.body, script.ends, script.due
        self.start = start
        self.write: Callable[[bytes], None] | None = write
        self.finish = finish
        self.step = 0
        self.sent = 0
        self.lag = 0.0  # the worst lateness so far

    @property
    def is_over(self) -> bool:
        return self.step == len(self.ends)

    def stop(self) -> None:
        """Write no more, and let go of the reply. The queue drops its entry when it comes due."""
        self.write, self.body = None, b""


class Scheduler:
    def __init__(self, clock: Clock) -> None:
        self._clock, self.now = clock, clock.now
        self._queue: list[tuple[float, int, Playback]] = []
        self._order = count()
        self._timer: Timer | None = None
        self._wakes_at = math.inf

    def play(self, playback: Playback) -> None:
        deadline = playback.start + playback.due[playback.step]
        heappush(self._queue, (deadline, next(self._order), playback))
        if deadline < self._wakes_at:
            if self._timer:
                self._timer.cancel()
            self._wake_at(deadline)

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        """In its turn among the writes."""
        self.play(Playback(_NOTHING, when, lambda data: None, callback))

    def _wake_at(self, deadline: float) -> None:
        self._wakes_at = deadline
        self._timer = self._clock.call_at(deadline, self._run)

    def _run(self) -> None:
        self._wakes_at = -math.inf  # what is played meanwhile needs no timer
        try:
            self._write_due()
        finally:
            self._timer, self._wakes_at = None, math.inf
            if self._queue:
                self._wake_at(self._queue[0][0])

    def _write_due(self) -> None:
        queue, now = self._queue, self._clock.now()
        for _ in range(BATCH):
            if not queue or queue[0][0] > now:
                return
            deadline, order, playback = queue[0]
            write = playback.write
            if write is None:
                heappop(queue)
                continue
            if now - deadline > playback.lag:
                playback.lag = now - deadline
            due, start, step = playback.due, playback.start, playback.step + 1
            if step < len(due) and start + due[step] <= now:  # behind: all that is due goes in one write
                step = bisect_right(due, now - start, step + 1)
            end = playback.ends[step - 1]
            data = playback.body[playback.sent : end]
            playback.step, playback.sent = step, end
            if step < len(due):
                heapreplace(queue, (start + due[step], order, playback))
                write(data)
            else:
                heappop(queue)
                write(data)
                if playback.is_over:
                    playback.finish()
