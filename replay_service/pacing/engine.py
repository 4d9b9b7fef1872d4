"""A model of an inference server's scheduler: one queue, steps with a token budget, chunked prefill and preemption.

Nothing here waits. The service runs it on the clock, and `fit` runs it in virtual time.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from replay_service.pacing.engine_file import EngineSpec
from replay_service.pacing.pool import Block, Pool


class Work(NamedTuple):
    """What a request asks of an engine, in tokens."""

    blocks: Sequence[Block]  # the prompt
    prompt: int  # their sum
    reply_key: Hashable  # that of the block which the reply will be in the next prompt
    output: int = 1
    unseen: int = 0  # the start of the output that the client does not get: reasoning
    is_cut_off: bool = False  # the reply ends at a limit on its length


class Generation:
    """One request in an engine."""

    __slots__ = ("admitted", "arrived", "cached", "generated", "to_prefill", "work")

    def __init__(self, work: Work, arrived: float) -> None:
        self.work, self.arrived = work, arrived
        self.admitted: float | None = None  # when it first left the queue
        self.cached = 0  # its prefix hit at that time
        self.generated = 0
        self.to_prefill = 0  # what is left after the step under way


class EngineStep(NamedTuple):
    """A step, or several in a row that only decode."""

    start: float
    end: float
    repeats: int


class Engine:
    def __init__(self, spec: EngineSpec, speed: float = 1) -> None:
        self.spec, self.pool = spec, Pool(spec.pool_tokens)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # the oldest first
        self.preemptions = 0
        self._seconds_per_ms = 0.001 / speed
        self.arrival_delay = spec.arrival_ms * self._seconds_per_ms
        self._now = float("-inf")

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, generation: Generation) -> None:
        self.waiting.append(generation)

    def abort(self, generation: Generation) -> None:
        if generation in self.running:
            self._release(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)

    def schedule(self, quiet_until: float) -> EngineStep:
        """Begin the next step. It may stand for several, up to `quiet_until`, before which nothing will be added."""
        spec, running, waiting = self.spec, self.running, self.waiting
        if not running:
            self._now = max(self._now, waiting[0].arrived + self.arrival_delay)
        while self.pool.free < len(running) > 1:  # a request that runs alone may outgrow the pool
            self._preempt(running[-1])

        # Decode a token for each running request. Only the newest can still be in its prefill.
        prefilling = running[-1] if running and running[-1].to_prefill else None
        decoding = running[:-1] if prefilling else running
        contexts = sum([each.work.prompt + each.generated for each in decoding])
        ms = spec.step_ms + spec.token_ms * len(decoding) + spec.context_ms * contexts

        # What is left of the budget goes to prefill, first come first served.
        budget, repeats = spec.token_budget - len(decoding), 1
        if not (prefilling or self._can_admit()):
            repeats, ms = self._repeated(ms, quiet_until)
        while budget > 0 and (prefilling or self._can_admit()):
            if not prefilling:
                prefilling = self._admit()
                ms += spec.admission_ms * prefilling.work.prompt
            chunk = min(prefilling.to_prefill, budget)
            depth = prefilling.work.prompt + prefilling.generated - prefilling.to_prefill + chunk / 2
            ms += chunk * (spec.token_ms + spec.attention_ms * depth)
            prefilling.to_prefill -= chunk
            budget, prefilling = budget - chunk, None

        start, self._now = self._now, self._now + ms * self._seconds_per_ms
        return EngineStep(start, self._now, repeats)

    def complete(self, step: EngineStep) -> list[Generation]:
        """End the step. Gives the requests that have got `step.repeats` more tokens."""
        served, repeats = [each for each in self.running if not each.to_prefill], step.repeats
        self.pool.grow(len(served) * repeats)
        for generation in served:
            generation.generated += repeats
            if generation.generated == generation.work.output:
                self.pool.cache(generation.work.reply_key, generation.generated)
                self._release(generation)
        return served

    def _can_admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.spec.max_sequences:
            return False
        first = self.waiting[0]
        if first.arrived + self.arrival_delay > self._now:
            return False
        needed = self.pool.needed_for(first.work.blocks) + first.generated
        return not self.running or needed + len(self.running) < self.pool.free

    def _admit(self) -> Generation:
        generation = self.waiting.popleft()
        self.running.append(generation)
        work = generation.work
        cached = min(self.pool.hold(work.blocks), work.prompt - 1)  # the last token is always computed
        self.pool.grow(generation.generated)
        generation.to_prefill = work.prompt + generation.generated - cached
        if generation.admitted is None:
            generation.admitted, generation.cached = self._now, cached
        return generation

    def _preempt(self, generation: Generation) -> None:
        """It goes to the head of the queue, and will compute again whatever is evicted meanwhile."""
        self._release(generation)
        self.waiting.appendleft(generation)
        self.preemptions += 1

    def _release(self, generation: Generation) -> None:
        self.running.remove(generation)
        work = generation.work
        self.pool.grow(-generation.generated)
        self.pool.release(work.blocks, work.prompt + generation.generated - generation.to_prefill)

    def _repeated(self, ms: float, quiet_until: float) -> tuple[int, float]:
        """How many decode steps can be taken as one because nothing else happens, and the time of them all."""
        running, waiting = self.running, self.waiting
        if waiting and (joins := waiting[0].arrived + self.arrival_delay) > self._now:
            quiet_until = min(quiet_until, joins)
        quiet_ms = (quiet_until - self._now) / self._seconds_per_ms
        if quiet_ms < 2 * ms:
            return 1, ms
        most = min(self.pool.free // len(running), *[each.work.output - each.generated for each in running])
        growth = self.spec.context_ms * len(running)  # from one step to the next
        repeats = max(1, int(min(most, quiet_ms / (ms + growth * max(most, 0)))))
        return repeats, repeats * (ms + growth * (repeats - 1) / 2)
