"""Answers a model call: match it, apply the policies, account for it, send the reply."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from replay_service.agents import declares_side_call
from replay_service.dialects.base import Dialect, InvalidRequest, Reply, Request, Split
from replay_service.files.journal import JournalCall
from replay_service.library.index import Library
from replay_service.matching.matcher import Matcher
from replay_service.matching.outcome import Outcome, Pin
from replay_service.pacing.cache import ScriptCache, render, texts_of
from replay_service.pacing.scheduler import Clock
from replay_service.pacing.script import Pace, Script
from replay_service.recorder.calls import Recorder, RecordingFailed
from replay_service.recorder.secrets import secrets_of
from replay_service.server.exchange import NO_RETRY, Exchange, header_value
from replay_service.server.faults import Faults
from replay_service.server.incidents import Incidents, RecentIncident
from replay_service.server.journal import Journal, entry_for
from replay_service.server.metrics import Metrics
from replay_service.server.player import Delivery, Player
from replay_service.settings import DivergencePolicy, FaultKind, Settings
from replay_service.trajectory import Turn

if TYPE_CHECKING:
    from replay_service.server.proxy import Proxy

log = logging.getLogger(__name__)

_LARGE_BODY_BYTES = 1 << 20  # read in a thread, so that other streams' tokens go out meanwhile
_LONGEST_MODEL = 500  # every event repeats it
_CHARACTERS_PER_TOKEN = 4
_FAULT_CODES = {"429": "rate_limit_exceeded", "500": "server_error", "503": "service_unavailable"}


class _Plan(Struct):
    """What to send. It holds nothing of the request, unless that is to be forwarded."""

    headers: list[tuple[bytes, bytes]]
    entry: JournalCall | None
    script: Script | None = None
    stream: bool = False
    error: tuple[int, str, str] | None = None
    forwarded_body: bytes = b""


class Replayer:
    def __init__(
        self,
        settings: Settings,
        library: Library,
        split: Split,
        clock: Clock,
        metrics: Metrics,
        incidents: Incidents,
        journal: Journal | None,
        proxy: "Proxy | None",
        recorder: Recorder | None,
    ) -> None:
        self._settings, self._split, self._clock = settings, split, clock
        self._metrics, self._incidents, self._journal = metrics, incidents, journal
        self._proxy, self._recorder = proxy, recorder
        self._matcher = Matcher(library, whole_history=settings.forwards)
        self._scripts = ScriptCache(split, Pace.of(settings), settings.cache_bytes // 2)
        self._player = Player(clock)
        self._faults = Faults(settings.fault_rates, settings.seed) if settings.fault else None

    async def answer(self, exchange: Exchange) -> None:
        dialect = exchange.dialect
        body = await exchange.body(self._settings.max_body_bytes)
        arrival = self._clock.now() - exchange.transport.accept_wait
        plan = await self._plan(exchange, dialect, body)
        del body
        metrics, delivery = self._metrics, Delivery(False, 0.0)
        metrics.add_streams(1)
        try:
            if plan.script:
                delivery = await self._player.send(exchange.transport, plan.script, arrival, plan.stream, plan.headers)
                metrics.observe("pacing_lag_seconds", delivery.lag)
                metrics.count("tokens", amount=plan.script.tokens if delivery.completed else 0)
            elif plan.error:
                await exchange.fail(*plan.error, plan.headers)
                delivery = Delivery(True, 0.0)
            elif self._proxy:
                delivery = Delivery(await self._proxy.relay(exchange, plan.forwarded_body, plan.headers), 0.0)
        finally:
            metrics.add_streams(-1)
            metrics.observe("request_duration_seconds", self._clock.now() - arrival)
            if self._journal and plan.entry:
                plan.entry.ended, plan.entry.completed = time.time(), delivery.completed
                plan.entry.lag = delivery.lag
                self._journal.add(plan.entry)

    async def count_tokens(self, exchange: Exchange) -> int:
        """The recorded count where this is a recorded request, else an estimate. It is no model call, so no miss."""
        body = await exchange.body(self._settings.max_body_bytes)
        request, outcome = await asyncio.to_thread(self._match, exchange, exchange.dialect, body, exchange.pin())
        if outcome.name == "hit" and outcome.cue and outcome.cue.turn and outcome.cue.turn.usage:
            return outcome.cue.turn.usage.prompt_tokens
        messages = request.conversation.messages()
        characters = sum(len(m.text) + sum(len(call.arguments) for call in m.calls) for m in messages)
        return max(1, characters // _CHARACTERS_PER_TOKEN)

    def close(self) -> None:
        self._scripts.close()

    def _match(self, exchange: Exchange, dialect: Dialect, body: bytes, pin: Pin) -> tuple[Request, Outcome]:
        request = dialect.parse(body)
        if request.model and len(request.model) > _LONGEST_MODEL:
            raise InvalidRequest(f"`model` must have at most {_LONGEST_MODEL} characters")
        conversation = replace(request.conversation, declared_side=declares_side_call(exchange.headers))
        return request, self._matcher.match(conversation, pin)

    async def _plan(self, exchange: Exchange, dialect: Dialect, body: bytes) -> _Plan:
        pin, started = exchange.pin(), time.time()
        if len(body) > _LARGE_BODY_BYTES:
            request, outcome = await asyncio.to_thread(self._match, exchange, dialect, body, pin)
        else:
            request, outcome = self._match(exchange, dialect, body, pin)
        action = self._action(outcome)
        reply = _reply(request, outcome, recorded=action == "continue")
        fault = self._faults.draw(pin.run, reply.id) if self._faults and action == "continue" else None
        # After a stall the reply still arrives. After any other fault the agent asks again, and is counted then.
        answered = fault in (None, "stall")
        name = "fault" if fault else "forwarded" if action == "forward" else outcome.name
        self._metrics.count("requests", dialect.name, name)
        if answered and (outcome.miss or outcome.divergence):
            self._report(outcome, pin, action)
        headers = [
            (b"x-replay-outcome", name.encode()),
            (b"x-replay-instance", header_value(outcome.key)),
            (b"x-replay-turn", b"%d" % outcome.turn),
        ]
        plan = _Plan(headers, None, stream=request.stream)
        if self._journal:
            keys = self._settings.api_key, self._settings.upstream_api_key
            plan.entry = entry_for(outcome, pin.run, dialect.name, started, secrets_of(exchange.headers, b"", keys))
            plan.entry.outcome, plan.entry.action = name, action
            if fault and not (answered and outcome.divergence):
                plan.entry.reason, plan.entry.cause, plan.entry.results = fault, None, []
        if action == "forward":
            plan.forwarded_body = body
        elif action == "error":
            plan.error = dialect.miss_status, f"replay_{outcome.miss or 'divergence'}", outcome.explanation()
            headers.append(NO_RETRY)
        elif action == "stop":
            plan.script = render(dialect, reply, request.stream, self._split, Pace())
        else:
            plan.script = await self._scripts.get(dialect, reply, request.stream)
            if fault:
                self._add_fault(plan, plan.script, fault, reply.turn)
            if self._recorder and answered:
                self._record(plan, self._recorder, exchange, dialect, body, reply)
        return plan

    def _action(self, outcome: Outcome) -> DivergencePolicy:
        settings = self._settings
        if outcome.miss:
            return "forward" if outcome.left_recording and settings.forwards else settings.on_miss
        if outcome.divergence is None:
            return "continue"
        if outcome.left_recording and settings.forwards:
            return "forward"  # once a run is live, its turns are in no recording
        if outcome.divergence == "tool_status" and settings.validate_observations:
            return "stop"
        return settings.on_divergence

    def _report(self, outcome: Outcome, pin: Pin, action: DivergencePolicy) -> None:
        kind, reason = ("miss", outcome.miss) if outcome.miss else ("divergence", str(outcome.divergence))
        self._metrics.count("misses" if outcome.miss else "divergences", reason)
        self._incidents.add(
            RecentIncident(time.time(), kind, reason, outcome.turn, outcome.key, pin.run or "", outcome.cause)
        )
        fields = {"reason": reason, "instance": outcome.key, "turn": outcome.turn, "run": pin.run}
        log.warning(kind, extra={"fields": {**fields, "action": action, "cause": outcome.cause}})

    def _add_fault(self, plan: _Plan, script: Script, fault: FaultKind, turn: Turn) -> None:
        if fault == "stall":
            plan.script = script.stalled(self._settings.stall_time / 1000)
        elif fault == "cut":
            # Inside the first part: agents keep the parts that are whole, and even run such calls.
            sizes = [len(text) for text in texts_of(turn) if text] or [1]
            plan.script = script.cut_short(sizes[0] / sum(sizes) / 2)
        else:
            plan.script, plan.error = None, (int(fault), _FAULT_CODES[fault], f"a {fault} injected by --fault")
            if fault == "429":
                plan.headers.append((b"retry-after", b"1"))

    @staticmethod
    def _record(
        plan: _Plan, recorder: Recorder, exchange: Exchange, dialect: Dialect, body: bytes, reply: Reply
    ) -> None:
        """Replayed turns are recorded too, so that the output holds whole runs."""
        turn = replace(reply.turn, inputs=(), rewrites=False, side=False, tools=None, response_id=reply.id)
        try:
            recorder.add(exchange.observed(body), turn)
        except RecordingFailed as error:
            plan.script, plan.error = None, (507, "recording_failed", str(error))
            plan.headers.append(NO_RETRY)


def _reply(request: Request, outcome: Outcome, recorded: bool) -> Reply:
    """The recorded turn, or an empty one. Ids differ by turn: some agents merge turns that share one."""
    recording, cue = outcome.recording, outcome.cue
    model = request.model or (recording and recording.trajectory.model) or "replay"
    if recorded and recording and cue and cue.turn:
        return Reply(cue.turn, f"{recording.entry.id}_{cue.index}", model, request.include_usage)
    return Reply(Turn(()), f"stop_{request.conversation.assistant_turns}", model, request.include_usage)
