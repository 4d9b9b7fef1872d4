"""Runs an engine on the scheduler's clock. A reply's parts come due as the engine generates their tokens."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

from replay_service.dialects.base import Split
from replay_service.identity import History
from replay_service.pacing.engine import Engine, EngineStep, Generation, Work
from replay_service.pacing.engine_file import EngineSpec
from replay_service.pacing.engine_metrics import EngineMetrics
from replay_service.pacing.scheduler import Playback, Scheduler
from replay_service.pacing.script import Script
from replay_service.pacing.work import TooMuchText, WorkCounter
from replay_service.trajectory import Tool, Turn

_SHORT_TEXT = 32_000  # characters, which take about two milliseconds to count
_STEPS_IN_ONE_PASS = 32  # of the event loop


class _PlayedGeneration(Generation):
    __slots__ = ("due", "last_token", "needs", "pauses", "playback")

    def __init__(self, script: Script, playback: Playback) -> None:
        assert script.work
        super().__init__(script.work, playback.start)
        self.playback, self.pauses = playback, script.due
        self.due: list[float] = []
        playback.due = self.due
        self.last_token: float | None = None
        # How many tokens each part needs. Ours are spread over those of the usage, as the two counts may differ.
        output, unseen, ours = self.work.output, self.work.unseen, script.rendering.tokens
        totals = script.rendering.totals[: len(script.ends)]
        needs = [unseen + max(1, total * (output - unseen) // ours) for total in totals] if ours else [output]
        self.needs = [*needs, output + 1]  # the last is never reached


class LiveEngine:
    def __init__(self, spec: EngineSpec, speed: float, split: Split) -> None:
        self.spec, self._counter = spec, WorkCounter(split)
        self._counting = ThreadPoolExecutor(1, "count")  # with more, each would count the same system prompt
        self._engine = Engine(spec, speed)
        self.metrics = EngineMetrics(self._engine)
        self._stepping_on: Scheduler | None = None
        self._step_began = -math.inf

    async def work(self, history: History, tools: Sequence[Tool], turn: Turn, is_large: bool) -> Work:
        """What takes long is done in a thread, so that other replies' tokens go out meanwhile."""
        if not is_large:
            with suppress(TooMuchText):
                return self._counter.prompt(history, tools, turn, _SHORT_TEXT)
        thread = None if is_large else self._counting
        return await asyncio.get_running_loop().run_in_executor(thread, self._counter.prompt, history, tools, turn)

    def reset_prefix_cache(self) -> None:
        self._engine.pool.clear_cache()
        self._counter.forget_prefixes()

    @contextmanager
    def generating(self, script: Script, playback: Playback, scheduler: Scheduler) -> Iterator[None]:
        """A request that is unfinished at the end of the block frees its place."""
        if self._stepping_on is not scheduler and not self._engine.is_idle:
            raise RuntimeError("an engine serves one event loop at a time")
        generation = _PlayedGeneration(script, playback)
        # If it missed a step while we read and matched it, that is our lateness, and not the engine's queue.
        playback.lag = max(0.0, self._step_began - generation.arrived - self._engine.arrival_delay)
        self._engine.add(generation)
        if self._stepping_on is not scheduler:
            self._run(scheduler)
        try:
            yield
        finally:
            if generation.generated < generation.work.output:
                self._engine.abort(generation)
                self.metrics.note_end(generation, "abort", scheduler.now())

    def _run(self, scheduler: Scheduler) -> None:
        """A step starts when the one before was to end, so our own lateness does not add up.

        Steps that are already over are taken before any write, so that each late client gets its tokens in one.
        """
        self._stepping_on, now = scheduler, scheduler.now()
        for taken in count():
            if self._engine.is_idle:
                self._stepping_on = None
                return
            step = self._engine.schedule(quiet_until=now)
            self._step_began = step.start
            if step.end > now or taken == _STEPS_IN_ONE_PASS:
                break
            self._complete(step, scheduler)

        def go_on() -> None:
            if scheduler is self._stepping_on:
                self._complete(step, scheduler)
                self._run(scheduler)

        scheduler.call_at(step.end, go_on)

    def _complete(self, step: EngineStep, scheduler: Scheduler) -> None:
        metrics, gap = self.metrics, (step.end - step.start) / step.repeats
        first_end = step.end - gap * (step.repeats - 1)  # lateness counts from there
        served = self._engine.complete(step)
        gaps = len(served) * step.repeats
        metrics.generated += gaps
        for generation in served:
            assert isinstance(generation, _PlayedGeneration)
            if generation.last_token != step.start:  # it was waiting, or in its prefill
                gaps -= 1
                if generation.last_token is None:
                    metrics.note_first_token(generation, first_end)
                else:
                    metrics.inter_token.observe(first_end - generation.last_token)
            generation.last_token = step.end
            if generation.generated == generation.work.output:
                metrics.note_end(generation, "length" if generation.work.is_cut_off else "stop", step.end)

            due, playback = generation.due, generation.playback
            ready = len(due)
            while generation.needs[len(due)] <= generation.generated:
                due.append(first_end - generation.arrived + generation.pauses[len(due)])
            if playback.step == ready < len(due):  # it had run out of parts
                scheduler.play(playback)
        metrics.inter_token.observe(gap, gaps)
