"""Answers a call: match it, apply the policies, account for it, send the reply."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Hashable
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from replay_service.dialects.base import Dialect, InvalidRequest, Reply, Request
from replay_service.dialects.rendering import Form, choices_in, sends_wire, texts_of, why_unsupported
from replay_service.files.journal import JournalCall
from replay_service.identity import ASSISTANT
from replay_service.library.cues import Cue
from replay_service.library.index import Library
from replay_service.matching.matcher import Matcher
from replay_service.matching.outcome import Outcome
from replay_service.matching.query import Query
from replay_service.pacing.cache import ScriptCache, script_for, script_key
from replay_service.pacing.scheduler import Clock
from replay_service.pacing.script import Pace, Script
from replay_service.recorder.calls import ObservedRequest, RecordingFailed
from replay_service.recorder.redactor import Redactor
from replay_service.recorder.removals import RemovalFinder
from replay_service.secrets import Secrets
from replay_service.server.exchange import NO_RETRY, Exchange, header_value
from replay_service.server.faults import Faults
from replay_service.server.journal import Journal, entry_for
from replay_service.server.player import Delivery, Player
from replay_service.server.repeats import EarlierHit, Repeats
from replay_service.server.reporter import Reporter
from replay_service.settings import DivergencePolicy, FaultKind
from replay_service.trajectory import OTHER_API, Turn

if TYPE_CHECKING:
    from replay_service.server.proxy import Proxy
    from replay_service.server.service import Service

_LARGE_BODY_BYTES = 1 << 20  # read in a thread, so that other streams' tokens go out meanwhile
_LONGEST_MODEL = 500  # every event repeats it
_CHARACTERS_PER_TOKEN = 4
_FAULT_CODES = {"429": "rate_limit_exceeded", "500": "server_error", "503": "service_unavailable"}


class _Plan(Struct):
    """What to send. It holds nothing of the request, unless that is to be forwarded."""

    headers: list[tuple[bytes, bytes]]
    entry: JournalCall | None = None
    script: Script | None = None
    error: tuple[int, str, str] | None = None
    forwarded_body: bytes = b""
    dealt: Cue | None = None  # to be dealt again if the reply does not arrive


class Replayer:
    def __init__(
        self, service: "Service", library: Library, clock: Clock, journal: Journal | None, proxy: "Proxy | None"
    ) -> None:
        settings = self._settings = service.settings
        self._service, self._library, self._clock, self._journal, self._proxy = service, library, clock, journal, proxy
        self._metrics, self._secrets = service.metrics, Secrets.of(settings)
        self._finder = RemovalFinder(library.removed) if library.removed else None
        self._matcher = Matcher(library, service.dealer, may_be_live=settings.forwards)
        self._looker = Matcher(library)  # for questions about a call, which must deal nothing
        self._reporter = Reporter(service.metrics, service.incidents)
        self._scripts = ScriptCache(service.split, Pace.of(settings), settings.cache_bytes)
        self._player, self._repeats = Player(clock), Repeats(settings)
        self._faults = Faults(settings.fault_rates, settings.seed) if settings.fault else None

    async def answer(self, exchange: Exchange, body: bytes | None = None) -> None:
        if body is None:
            body = await exchange.body(self._settings.max_body_bytes)
        arrival = self._clock.now() - exchange.transport.accept_wait
        key = self._repeats.key_of(exchange, body)
        plan = self._earlier_plan(exchange, key) or await self._plan(exchange, exchange.observed(body), key)
        del body
        if not plan.forwarded_body:
            exchange.share.release()
        metrics, delivery = self._metrics, Delivery(False, 0.0)
        metrics.add_streams(1)
        try:
            if plan.script:
                delivery = await self._player.send(exchange.transport, plan.script, arrival, plan.headers)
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
            if not delivery.completed:
                self._take_back(plan, exchange)
            if self._journal and plan.entry:
                plan.entry.ended, plan.entry.completed = time.time(), delivery.completed
                plan.entry.lag = delivery.lag
                self._journal.add(plan.entry)

    async def answer_if_recorded(self, exchange: Exchange, body: bytes) -> bool:
        """For a request that is no model call: it is not counted, and no miss."""
        arrival = self._clock.now()
        request, outcome = await asyncio.to_thread(self._match, exchange.observed(body), self._looker)
        if outcome.reply:
            script = await self._script(exchange.dialect, _reply(request, outcome, recorded=True), Form(), outcome)
            await self._player.send(exchange.transport, script, arrival, [])
        return outcome.reply is not None

    async def count_tokens(self, exchange: Exchange, body: bytes) -> int:
        """The recorded usage where this is a recorded request, else an estimate."""
        observed = dataclasses.replace(exchange.observed(body), dialect=exchange.dialect)
        request, outcome = await asyncio.to_thread(self._match, observed, self._looker)
        if outcome.name == "hit" and outcome.reply and outcome.reply.usage:
            return outcome.reply.usage.prompt_tokens
        characters = sum(len(m.text) + sum(len(call.arguments) for call in m.calls) for m in request.messages)
        return max(1, characters // _CHARACTERS_PER_TOKEN)

    def close(self) -> None:
        self._scripts.close()

    def _match(self, observed: ObservedRequest, matcher: Matcher) -> tuple[Request, Outcome]:
        """Without what the recorder took out, unless a recording holds the request as it is."""
        if self._finder or self._library.has_redactions:
            redacted = observed.redacted(Redactor(self._secrets_of(observed), self._finder))
            if redacted != observed:
                _, outcome = self._match_as_it_is(observed, self._looker)
                observed = observed if outcome.name == "hit" and not outcome.drift else redacted
        return self._match_as_it_is(observed, matcher)

    def _match_as_it_is(self, observed: ObservedRequest, matcher: Matcher) -> tuple[Request, Outcome]:
        try:
            request = observed.as_model_call()
        except InvalidRequest as error:
            request = observed.as_other_route()
            outcome = matcher.match_other_route(Query(request, observed.pin, observed.headers))
            if outcome.miss and observed.dialect:
                raise InvalidRequest(self._secrets_of(observed).removed(str(error)), error.status) from None
            return request, outcome
        if request.model and len(request.model) > _LONGEST_MODEL:
            raise InvalidRequest(f"`model` must have at most {_LONGEST_MODEL} characters")
        return request, matcher.match(Query(request, observed.pin, observed.headers))

    def _earlier_plan(self, exchange: Exchange, key: Hashable) -> _Plan | None:
        if (hit := self._repeats.find(key)) and (script := self._scripts.find(hit.script_key)):
            self._metrics.count("requests", exchange.api, "hit")
            return _Plan(list(hit.headers), script=script)
        return None

    async def _plan(self, exchange: Exchange, observed: ObservedRequest, key: Hashable) -> _Plan:
        dialect, started = exchange.dialect, time.time()
        if len(observed.body) > _LARGE_BODY_BYTES:
            request, outcome = await asyncio.to_thread(self._match, observed, self._matcher)
        else:
            request, outcome = self._match(observed, self._matcher)
        plan = _Plan([], dealt=outcome.cue if outcome.was_dealt else None)
        try:
            _check_that_it_can_be_sent(dialect, request, outcome)
        except InvalidRequest:
            self._take_back(plan, exchange)
            raise
        exchange.instance = outcome.recording.name if outcome.recording and outcome.recording.has_id else None
        closing = self._closing_turn(outcome)
        action = "stop" if closing else self._action(outcome)
        reply = _reply(request, outcome, recorded=action == "continue", otherwise=closing)
        if closing is not None or (self._is_live(outcome) and (outcome.left_recording or outcome.miss)):
            outcome = Outcome(key=outcome.key, turn=outcome.turn, recording=outcome.recording)  # as was asked for
        fault = self._faults.draw(observed.pin.run, reply.id) if self._faults and action == "continue" else None
        # After a stall the reply still arrives. After any other fault the agent asks again, and is counted then.
        answered = fault in (None, "stall")
        is_refused = action == "error" and not (outcome.miss or outcome.divergence)
        name = "fault" if fault else "forwarded" if action == "forward" else "refused" if is_refused else outcome.name
        name = "ended" if closing else name
        self._metrics.count("requests", exchange.api, name)
        secrets = self._secrets_of(observed)
        outcome.key, outcome.cause = secrets.only_keys.removed(outcome.key), secrets.removed(outcome.cause)
        plan.headers += _headers_of(outcome, name)
        if not answered or action != "continue":
            self._take_back(plan, exchange)
        explanation = ""
        if answered and (outcome.miss or outcome.divergence or outcome.drift):
            explanation = await self._reporter.report(outcome, observed.pin, action, secrets)
        if self._journal:
            plan.entry = entry_for(outcome, observed.pin.run, exchange.api, started, secrets)
            plan.entry.outcome, plan.entry.action = name, action
            if fault and not (answered and outcome.divergence):
                plan.entry.reason, plan.entry.cause, plan.entry.results = fault, None, []
        form = Form(request.stream, request.as_array, request.choices)
        if action == "forward":
            plan.forwarded_body = observed.body
        elif action == "error":
            plan.error = *_status_and_code(dialect, outcome), explanation
            plan.headers.append(NO_RETRY)
        elif action == "stop":
            plan.script = script_for(dialect, reply, form, self._service.split, Pace())
        else:
            plan.script = await self._script(dialect, reply, form, outcome)
            if name == "hit" and not outcome.drift:
                self._repeats.add(key, EarlierHit(tuple(plan.headers), script_key(dialect, reply, form)))
            if fault:
                self._add_fault(plan, plan.script, fault, reply.turn)
            if answered and self._service.recorder:
                self._record(plan, exchange.observed(observed.body), reply, form)
        return plan

    def _script(self, dialect: Dialect, reply: Reply, form: Form, outcome: Outcome) -> Awaitable[Script]:
        turn_bytes = self._library.cues.turn_bytes(outcome.cue.reply) if outcome.cue else 0
        return self._scripts.get(dialect, reply, form, turn_bytes)

    def _action(self, outcome: Outcome) -> DivergencePolicy:
        settings = self._settings
        if self._is_live(outcome) or (outcome.left_recording and settings.forwards):
            return "forward"  # once a run is live, its turns are in no recording
        if outcome.miss == "side_call" and settings.live_from is not None:
            return "forward"  # the live turns may have called for it
        if outcome.miss:  # an empty stop is no answer on another route
            return "error" if (outcome.miss, settings.on_miss) == ("unknown_route", "stop") else settings.on_miss
        if outcome.divergence == "tool_status" and settings.validate_observations:
            return "stop"
        if outcome.divergence and settings.on_divergence != "continue":
            return settings.on_divergence
        if settings.strict and (outcome.drift or outcome.divergence):
            return "forward" if settings.on_miss == "forward" else "error"
        return "continue"

    def _is_live(self, outcome: Outcome) -> bool:
        start = self._settings.live_from
        return start is not None and outcome.turn >= start

    def _closing_turn(self, outcome: Outcome) -> Turn | None:
        """With `--on-end stop`, what a run gets that timed out where its recording ends."""
        entry, cues = outcome.recording, self._library.cues
        if not (outcome.miss == "exhausted" and self._settings.on_end == "stop" and entry and entry.cut_short):
            return None
        if self._is_live(outcome):
            return None
        last = cues.last_of(entry)
        return entry.profile.closing_turn(cues.turn(last.reply)) if entry.profile.closing_turn else Turn(())

    def _take_back(self, plan: _Plan, exchange: Exchange) -> None:
        if plan.dealt and self._service.dealer:
            self._service.dealer.take_back(exchange.pin().run, plan.dealt)
            plan.dealt = None

    def _secrets_of(self, observed: ObservedRequest) -> Secrets:
        return self._secrets.with_call(observed.headers, observed.url.query)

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

    def _record(self, plan: _Plan, observed: ObservedRequest, reply: Reply, form: Form) -> None:
        """Replayed turns are recorded too, so that the output holds whole runs."""
        turn, dialect = reply.turn, observed.dialect
        if dialect and not turn.unread and not sends_wire(dialect, turn, form):
            turn = replace(turn, wire=None, response_id=reply.id)
        try:
            assert self._service.recorder is not None
            self._service.recorder.add(observed, turn)
        except RecordingFailed as error:
            plan.script, plan.error = None, (507, "recording_failed", str(error))
            plan.headers.append(NO_RETRY)


def _check_that_it_can_be_sent(dialect: Dialect, request: Request, outcome: Outcome) -> None:
    if outcome.reply is None or (outcome.reply.wire and outcome.reply.wire.api == OTHER_API):
        return
    if cause := why_unsupported(dialect, outcome.reply, request.stream):
        outcome.missed("unsupported", cause)
    elif not outcome.reply.unread and request.choices not in (1, recorded := choices_in(dialect, outcome.reply)):
        allowed = "1" if recorded == 1 else f"1 or {recorded}"
        raise InvalidRequest(f"`n` must be {allowed}: the recording holds no more replies for this turn")


def _headers_of(outcome: Outcome, name: str) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-replay-outcome", name.encode()),
        (b"x-replay-instance", header_value(outcome.key)),
        (b"x-replay-turn", b"%d" % outcome.turn),
        *([(b"x-replay-drift", ",".join(outcome.drift).encode())] if outcome.drift else []),
    ]


def _status_and_code(dialect: Dialect, outcome: Outcome) -> tuple[int, str]:
    if outcome.miss == "unknown_route":
        return 404, outcome.miss
    return dialect.miss_status, f"replay_{outcome.miss or ('divergence' if outcome.divergence else 'drift')}"


def _reply(request: Request, outcome: Outcome, recorded: bool, otherwise: Turn | None = None) -> Reply:
    """The recorded turn, `otherwise` or an empty one. Ids differ by turn: some agents merge turns that share one."""
    recording, cue = outcome.recording, outcome.cue
    model = request.model or (recording and recording.model) or "replay"
    if recorded and recording and cue and outcome.reply:
        return Reply(outcome.reply, f"{recording.id}_{cue.turn_index}", model, request.include_usage)
    replies = request.history.roles.count(ASSISTANT)
    return Reply(otherwise or Turn(()), f"stop_{replies}", model, request.include_usage)
