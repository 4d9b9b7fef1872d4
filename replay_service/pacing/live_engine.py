"""Runs an engine on the scheduler's clock. A reply's parts come due as the engine generates their tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

from replay_service.dialects.base import Split
from replay_service.pacing.engine import Engine, EngineStep, Generation
from replay_service.pacing.engine_file import EngineSpec
from replay_service.pacing.engine_metrics import EngineMetrics
from replay_service.pacing.scheduler import Playback, Scheduler
from replay_service.pacing.script import Script
from replay_service.pacing.work import WorkCounter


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
        self.spec, self.counter = spec, WorkCounter(split)
        self._engine = Engine(spec, speed)
        self.metrics = EngineMetrics(self._engine)
        self._stepping_on: Scheduler | None = None

    def reset_prefix_cache(self) -> None:
        self._engine.pool.clear_cache()
        self.counter.forget_prefixes()

    @contextmanager
    def generating(self, script: Script, playback: Playback, scheduler: Scheduler) -> Iterator[None]:
        """A request that is unfinished at the end of the block frees its place."""
        if self._stepping_on is not scheduler and not self._engine.is_idle:
            raise RuntimeError("an engine serves one event loop at a time")
        generation = _PlayedGeneration(script, playback)
        self._engine.add(generation)
        if self._stepping_on is not scheduler:
            self._begin_step(scheduler)
        try:
            yield
        finally:
            if generation.generated < generation.work.output:
                self._engine.abort(generation)
                self.metrics.note_end(generation, "abort", scheduler.now())

    def _begin_step(self, scheduler: Scheduler) -> None:
        """It starts when the step before was to end, so our own lateness does not add up."""
        self._stepping_on = None if self._engine.is_idle else scheduler
        if self._stepping_on:
            step = self._engine.schedule(quiet_until=scheduler.now())
            scheduler.call_at(step.end, lambda: self._end_step(step, scheduler))

    def _end_step(self, step: EngineStep, scheduler: Scheduler) -> None:
        if scheduler is not self._stepping_on:
            return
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
        self._begin_step(scheduler)
