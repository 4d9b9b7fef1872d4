"""Warm-ups, runs and capacity steps."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from urllib.parse import quote, urlsplit

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.bench.call import Sample, call
from replay_service.experiments.bench.connections import connections
from replay_service.experiments.bench.gaps import parse_gap
from replay_service.experiments.bench.prompts import PromptCount
from replay_service.experiments.bench.results import (
    Phase,
    PhaseKind,
    Results,
    errors_in,
    is_saturated,
    results_of,
    times_of,
)
from replay_service.experiments.bench.sessions import SALT_LENGTH, Session, new_salt
from replay_service.experiments.statistics import percentile

# Told of each phase's title and number of calls; what it returns is called after each call.
Progress = Callable[[str, int], Callable[[], None]]

_LAG_PROBE_SECONDS = 0.01


@dataclass(frozen=True)
class Capacity:
    step: int | None  # None doubles the sessions
    max_sessions: int
    first_token_limit_ms: float | None
    inter_token_limit_ms: float | None


@dataclass(frozen=True)
class BenchPlan:
    url: str
    api_key: str | None = None
    model: str | None = None
    sessions: int = 1
    gap: str = "const:0"
    max_output_tokens: int | None = None
    warmups: int = 1
    runs: int = 3
    timeout: float = 600
    long_history_bytes: int = 32_000
    seed: int = 0
    capacity: Capacity | None = None


def endpoint(url: str) -> str:
    """From a bare host, a base URL or the whole route."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("--url must be an http:// or https:// URL")
    path = parts.path.rstrip("/") or "/v1"
    return parts._replace(path=path.removesuffix("/chat/completions") + "/chat/completions").geturl()


class Bench:
    def __init__(
        self,
        plan: BenchPlan,
        sessions: Sequence[Session],
        progress: Progress,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._plan, self._sessions, self._progress, self._now = plan, sessions, progress, now
        self._url, self._gap = endpoint(plan.url), parse_gap(plan.gap)
        if not any(session.steps for session in sessions):
            raise UserError("these logs have no turn to play")
        steps = [step for session in sessions for step in session.steps[1:]]
        if plan.gap == "recorded" and steps and all(step.recorded_gap is None for step in steps):
            raise UserError("--inter-turn-gap recorded needs times, and these logs have none")
        if plan.api_key and not re.fullmatch(r"[!-~]+", plan.api_key):
            raise UserError("--api-key holds a character that a header cannot carry")

    async def run(self) -> Results:
        plan = self._plan
        async with connections(plan.timeout, self._now) as self._connections:
            phases = [await self._phase("warm-up", number + 1, plan.sessions) for number in range(plan.warmups)]
            if plan.capacity:
                phases += await self._steps(plan.capacity)
            else:
                phases += [await self._phase("run", number + 1, plan.sessions) for number in range(plan.runs)]
        return results_of(phases, plan.long_history_bytes)

    async def _steps(self, capacity: Capacity) -> list[Phase]:
        phases: list[Phase] = []
        sessions, number = self._plan.sessions, 1
        while True:
            step = await self._phase("step", number, sessions)
            step.over_limit = _over_limit(step, capacity)
            phases += [step, *await self._checks(step, number)]
            if step.over_limit or sessions >= capacity.max_sessions:
                return phases
            sessions, number = min(sessions + (capacity.step or sessions), capacity.max_sessions), number + 1

    async def _checks(self, step: Phase, number: int) -> list[Phase]:
        """An error is the server's limit if the server says so, or if it comes again at this load but not alone."""
        failed = [sample for sample in step.samples if sample.error]
        if unrelated := next((sample for sample in failed if sample.error_from_load == "no"), None):
            step.unexplained = f"{unrelated.error} does not come from load"
            return []
        doubtful = next((sample for sample in failed if sample.error_from_load == "maybe"), None)
        if doubtful is None:
            return []
        if step.sessions == 1:
            step.unexplained = f"{doubtful.error} came with only one session under way"
            return []
        names = doubtful.instance, doubtful.attempt
        session = next(each for each in self._sessions if (each.instance, each.attempt) == names)
        alone = await self._phase("check", number, 1, [session])
        if alone.errors:
            step.unexplained = f"{session.instance} fails alone too, with {next(iter(alone.errors))}"
            return [alone]
        again = await self._phase("check", number, step.sessions)
        if not again.errors:
            step.unexplained = f"{doubtful.error} did not come again at the same load"
        return [alone, again]

    async def _phase(self, kind: PhaseKind, number: int, slots: int, only: Sequence[Session] = ()) -> Phase:
        """A run plays every trajectory, and repeats some if there are too few. Other phases play one in each slot."""
        sessions = only or self._sessions
        played = list(islice(cycle(sessions), max(slots, len(sessions)) if kind == "run" else slots))
        advance = self._progress(f"{kind} {number}, {slots} at a time", sum(len(session.steps) for session in played))
        samples: list[Sample] = []
        lags = [0.0]
        started, wall, cpu, waiting = time.time(), time.monotonic(), time.process_time(), enumerate(played)
        probe = asyncio.create_task(_measure_lag(lags))
        try:
            await asyncio.gather(*(self._fill_slot(waiting, samples, advance) for _ in range(slots)))
        finally:
            probe.cancel()
        busy, lag_ms = (time.process_time() - cpu) / (time.monotonic() - wall), percentile(lags, 99) * 1000
        return Phase(
            kind=kind,
            sessions=slots,
            started=started,
            ended=time.time(),
            generator_cpu=round(busy, 3),
            generator_lag_ms=round(lag_ms, 3),
            saturated=is_saturated(busy, lag_ms),
            times=times_of(samples),
            errors=errors_in(samples),
            samples=samples,
        )

    async def _fill_slot(
        self, waiting: Iterator[tuple[int, Session]], samples: list[Sample], advance: Callable[[], None]
    ) -> None:
        plan = self._plan
        for position, session in waiting:
            draws, salt = random.Random(f"{plan.seed}/{position}"), new_salt()
            headers = {
                "content-type": "application/json",
                "x-replay-instance": quote(session.instance, errors="replace"),
                "x-replay-attempt": str(session.attempt),
                **({"authorization": f"Bearer {plan.api_key}"} if plan.api_key else {}),
            }
            before: tuple[PromptCount, int | None] | None = None
            for turn, step in enumerate(session.steps):
                if turn:
                    await asyncio.sleep(self._gap(draws, step.recorded_gap or 0))
                body = jsontext.dumps(step.body(plan.model or session.model or "replay", salt, plan.max_output_tokens))
                sample = Sample(
                    instance=session.instance,
                    attempt=session.attempt,
                    turn=turn,
                    started=time.time(),
                    request_bytes=len(body),
                )
                if before and step.prompt:
                    _expect_prefix(sample, step.prompt, *before)
                await call(self._connections, self._url, headers, body, step.reply, sample)
                before = (step.prompt, sample.prompt_tokens) if step.prompt else None
                samples.append(sample)
                advance()
                if sample.error:  # an agent would not get to the next turn either
                    break


def _expect_prefix(sample: Sample, prompt: PromptCount, before: PromptCount, servers_count: int | None) -> None:
    """The server's count of the prompt before corrects ours, which is off if its template is not the tokenizer's."""
    counted = servers_count or before.tokens
    sample.expected_prefix_tokens = round(prompt.shared * counted / before.tokens)
    differs = abs(counted - before.tokens) > SALT_LENGTH // 2  # salts differ by a few tokens
    sample.prefix_is_estimate = differs or not (prompt.with_template and before.with_template)


async def _measure_lag(lags: list[float]) -> None:
    while True:
        before = time.monotonic()
        await asyncio.sleep(_LAG_PROBE_SECONDS)
        lags.append(time.monotonic() - before - _LAG_PROBE_SECONDS)


def _over_limit(step: Phase, capacity: Capacity) -> str | None:
    if step.errors:
        return next(iter(step.errors))
    for name, spread, limit in (
        ("first-token", step.times.first_token, capacity.first_token_limit_ms),
        ("inter-token", step.times.inter_token, capacity.inter_token_limit_ms),
    ):
        if spread and limit is not None and spread.p99 > limit:
            return f"p99 {name} time of {spread.p99:.1f} ms is over {limit:g} ms"
    return None
