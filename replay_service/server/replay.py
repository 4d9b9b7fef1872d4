"""Answers a call: match it, decide what to do, account for it, and send the reply."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from replay_service.catalog.store import Catalog
from replay_service.dialects.base import Dialect, InvalidRequest, Reply, Request
from replay_service.dialects.rendering import Form, choices_in, sends_wire, texts_of, why_unsupported
from replay_service.files.journal import JournalCall
from replay_service.identity import ASSISTANT
from replay_service.matching.dealing import Deal
from replay_service.matching.finding import with_earlier_history
from replay_service.matching.matcher import Matcher
from replay_service.matching.outcome import Outcome
from replay_service.matching.policy import Action, action_for, as_counted, name_of
from replay_service.matching.query import Query
from replay_service.pacing.cache import Renderer
from replay_service.pacing.engine import Work
from replay_service.pacing.pieces import CHARACTERS_PER_TOKEN
from replay_service.pacing.scheduler import Clock
from replay_service.pacing.script import Pace, Script
from replay_service.pacing.work import with_output
from replay_service.recorder.calls import ObservedRequest, RecordingFailed
from replay_service.server.exchange import NO_RETRY, Exchange, header_value
from replay_service.server.faults import Faults
from replay_service.server.journal import Journal, entry_for
from replay_service.server.player import Delivery, Player
from replay_service.server.reloading import LiveCatalog
from replay_service.server.reporter import Reporter
from replay_service.settings import FaultKind
from replay_service.trajectory import OTHER_API, Turn

if TYPE_CHECKING:
    from replay_service.server.proxy import Proxy
    from replay_service.server.service import Service

_LARGE_BODY_BYTES = 1 << 20  # read in a thread, so that other streams' tokens go out meanwhile
_LONGEST_MODEL = 500  # every event repeats it
_LONGEST_KEY = 500  # of one that comes from a request, and goes into headers and logs
_FAULT_CODES = {"429": "rate_limit_exceeded", "500": "server_error", "503": "service_unavailable"}


class _Failure(Struct):
    status: int
    code: str
    message: str
    header: tuple[bytes, bytes] | None = NO_RETRY


class _Decision(Struct):
    """What is to be done about one call."""

    observed: ObservedRequest
    request: Request
    outcome: Outcome
    action: Action
    reply: Reply
    fault: FaultKind | Literal["too_long"] | None  # too long: the prompt is larger than the engine's pool
    work: Work | None
    name: str  # as in X-Replay-Outcome
    is_answered: bool  # also after a stall. After any other fault the agent asks again, and is counted then


class _Plan(Struct):
    """What to send. It holds nothing of the request, unless that is to be forwarded."""

    headers: list[tuple[bytes, bytes]]
    answer: Script | _Failure | bytes  # or the body to forward
    entry: JournalCall | None
    deal: Deal | None  # to be dealt again if the reply does not arrive


class Replayer:
    def __init__(
        self, service: "Service", live: LiveCatalog, clock: Clock, journal: Journal | None, proxy: "Proxy | None"
    ) -> None:
        settings = self._settings = service.settings
        self._service, self._live, self._clock, self._journal, self._proxy = service, live, clock, journal, proxy
        self._metrics, self._secrets = service.metrics, service.secrets
        self._matcher = Matcher(live.current(), settings, service.ledger)
        self.reporter = Reporter(service.metrics, service.incidents)
        live.follow(self._follow)
        self._pace, self._player = Pace.of(settings), Player(clock, service.engine)
        self._pool_tokens = service.engine.spec.pool_tokens if service.engine else 0
        self._renderer = Renderer(service.split, settings.cache_bytes, settings.is_paced, self._pace.recorded)
        self._faults = Faults(settings.fault_rates, settings.seed) if settings.fault else None

    async def answer(self, exchange: Exchange, body: bytes | None = None) -> None:
        if body is None:
            body = await exchange.body(self._settings.max_body_bytes)
        arrival = self._clock.at(exchange.transport.arrived or time.monotonic())
        await _next_stage()
        plan = await self._plan(exchange, exchange.observed(body))
        del body
        await _next_stage()
        await self._send(exchange, plan, arrival)

    async def answer_if_recorded(self, exchange: Exchange, body: bytes) -> bool:
        """For a request that is no model call: it is not counted, and no miss."""
        arrival = self._clock.now()
        matcher = self._current_matcher()
        request, outcome, _ = await self._match(matcher, exchange.observed(body), in_thread=True)
        if is_recorded := bool(outcome.reply and all(found.kind == "choice" for found in outcome.differences)):
            reply = self._reply(request, outcome, "continue", matcher.catalog)
            rendering = await self._renderer.cached(exchange.dialect, reply, Form(), _version_of(outcome))
            script = self._pace.script(rendering, reply.turn.timing, reply.id)
            await self._player.send(exchange.transport, script, arrival, [])
        return is_recorded

    async def count_tokens(self, exchange: Exchange, body: bytes) -> int:
        """The recorded usage where this is a recorded request, else an estimate."""
        observed = dataclasses.replace(exchange.observed(body), dialect=exchange.dialect)
        request, outcome, _ = await self._match(self._current_matcher(), observed, in_thread=True)
        if outcome.name == "hit" and outcome.reply and outcome.reply.usage:
            return outcome.reply.usage.prompt_tokens
        characters = sum(len(m.text) + sum(len(call.arguments) for call in m.calls) for m in request.messages)
        return max(1, characters // CHARACTERS_PER_TOKEN)

    def close(self) -> None:
        self._renderer.close()

    def _follow(self, catalog: Catalog) -> None:
        self._matcher = self._matcher.on(catalog)

    def _current_matcher(self) -> Matcher:
        self._live.current()
        return self._matcher

    async def _plan(self, exchange: Exchange, observed: ObservedRequest) -> _Plan:
        started, matcher = time.time(), self._current_matcher()
        in_thread = len(observed.body) > _LARGE_BODY_BYTES and not self._service.ledger  # that takes one call at a time
        # Another route's repeats are mostly polls, of which the last is the answer.
        deals = bool(self._service.dealer) and (exchange.is_model_call or self._settings.on_repeat == "next")
        request, outcome, deal = await self._match(matcher, observed, in_thread, deals)
        is_used = False
        try:
            work = await self._work(observed, request, outcome, matcher.catalog) if self._service.engine else None
            decision = self._decide(exchange.dialect, observed, request, outcome, matcher.catalog, work)
            await _next_stage()
            explanation, entry = await self._account(exchange, decision, started)
            await _next_stage()
            answer = await self._prepare(exchange, decision, explanation)
            is_used = decision.action == "continue" and decision.is_answered
        finally:
            if not is_used:
                await self._take_back(deal)
        return _Plan(_headers_of(decision), answer, entry, deal if is_used else None)

    async def _match(
        self, matcher: Matcher, observed: ObservedRequest, in_thread: bool, deals: bool = False
    ) -> tuple[Request, Outcome, Deal | None]:
        request, invalid = await asyncio.to_thread(_parsed, observed) if in_thread else _parsed(observed)
        await _next_stage()
        if (pin := observed.pin).instance:  # as the recorder stored it
            pin = replace(pin, instance=self._secrets.only_keys.removed(pin.instance))
        query = Query(request, pin, observed.headers, matcher.catalog.keys)
        found = await asyncio.to_thread(matcher.match, query, deals) if in_thread else matcher.match(query, deals)
        if isinstance(found, Outcome):
            if invalid and found.miss and observed.dialect:
                raise InvalidRequest(self._secrets.removed(invalid[0]), invalid[1])
            return request, found, None
        assert self._service.dealer
        deal = await self._service.dealer.deal(found.query, found.equals)
        outcome = await asyncio.to_thread(found.outcome_of, deal.found) if in_thread else found.outcome_of(deal.found)
        return request, outcome, deal

    async def _work(self, observed: ObservedRequest, request: Request, found: Outcome, catalog: Catalog) -> Work | None:
        """What the prompt asks of the engine. A recorded error, or a reply on another route, asks nothing."""
        turn, engine, history = found.reply, self._service.engine, request.history
        if not (engine and turn and observed.dialect) or turn.is_error:
            return None
        if request.continues:
            history = with_earlier_history(Query(request, observed.pin, {}, catalog.keys), catalog).history
        return await engine.work(history, request.tools, turn, is_large=len(observed.body) > _LARGE_BODY_BYTES)

    def _decide(
        self,
        dialect: Dialect,
        observed: ObservedRequest,
        request: Request,
        outcome: Outcome,
        catalog: Catalog,
        work: Work | None,
    ) -> _Decision:
        _check_that_it_can_be_sent(dialect, request, outcome)
        ledger = self._service.ledger
        action = action_for(outcome, self._settings, replays_errors=bool(ledger and ledger.is_exact))
        reply = self._reply(request, outcome, action, catalog)
        fault: FaultKind | Literal["too_long"] | None = None
        if action == "continue" and work and work.prompt > self._pool_tokens:
            fault = "too_long"
        elif action == "continue" and self._faults:
            fault = self._faults.draw(observed.pin.run, reply.id)
        is_answered = fault in (None, "stall")
        if ledger and outcome.call and action != "forward" and is_answered:
            ledger.note(outcome.call, was_played=action == "continue")
        outcome = as_counted(outcome, action, self._settings)
        name = "fault" if fault else name_of(outcome, action)
        return _Decision(observed, request, outcome, action, reply, fault, work, name, is_answered)

    async def _account(self, exchange: Exchange, decision: _Decision, started: float) -> tuple[str, JournalCall | None]:
        """Count and report the call. Gives the message for an error, and the journal's entry."""
        observed, outcome, explanation = decision.observed, decision.outcome, ""
        self._metrics.count("requests", exchange.api, decision.name)
        secrets, action = exchange.secrets, "stop" if decision.action == "end" else decision.action
        run = observed.pin.run and secrets.only_keys.removed(observed.pin.run)
        outcome.key = secrets.only_keys.removed(outcome.key)[: None if outcome.recording else _LONGEST_KEY]
        outcome.cause = outcome.cause and secrets.removed(outcome.cause)
        if decision.is_answered and (outcome.miss or outcome.differences):
            is_large = len(observed.body) > _LARGE_BODY_BYTES
            explanation = await self.reporter.report(outcome, run, action, secrets, is_large)
        if not self._journal:
            return explanation, None
        entry = entry_for(outcome, run, exchange.api, started, secrets)
        entry.outcome, entry.action = decision.name, action
        if decision.fault and not (decision.is_answered and outcome.divergence):
            entry.reason, entry.cause, entry.results = decision.fault, None, []
        return explanation, entry

    async def _prepare(self, exchange: Exchange, decision: _Decision, explanation: str) -> Script | _Failure | bytes:
        dialect, request, outcome, reply = exchange.dialect, decision.request, decision.outcome, decision.reply
        exchange.instance = outcome.recording.name if outcome.recording and outcome.recording.has_id else None
        form = Form(request.stream, request.as_array, request.choices)
        if decision.action == "forward":
            return decision.observed.body
        if decision.action == "error":
            return _Failure(*_status_and_code(dialect, outcome), explanation)
        if decision.action != "continue":
            return Pace().script(self._renderer.render(dialect, reply, form), None, reply.id)
        if decision.fault == "too_long":
            assert decision.work
            message = dialect.too_long.format(tokens=decision.work.prompt, limit=self._pool_tokens)
            return _Failure(400, "context_length_exceeded", message)
        rendering = await self._renderer.cached(dialect, reply, form, _version_of(outcome))
        script = self._pace.script(rendering, reply.turn.timing, reply.id)
        if decision.work:
            script = script._replace(work=with_output(decision.work, reply.turn, rendering.tokens))
        if decision.is_answered:
            self._metrics.count("fresh_values", amount=len(outcome.fresh_values))
            if failure := self._record(exchange, decision.observed.body, reply, form):
                return failure
        return self._with_fault(script, decision.fault, reply.turn) if decision.fault else script

    async def _send(self, exchange: Exchange, plan: _Plan, arrival: float) -> None:
        metrics, answer, delivery = self._metrics, plan.answer, Delivery(False, 0.0)
        if not isinstance(answer, bytes):
            exchange.share.release()
        metrics.add_streams(1)
        try:
            if isinstance(answer, Script):
                delivery = await self._player.send(exchange.transport, answer, arrival, plan.headers)
                metrics.observe("pacing_lag_seconds", delivery.lag)
                metrics.count("tokens", amount=answer.rendering.tokens if delivery.completed else 0)
            elif isinstance(answer, _Failure):
                await exchange.fail(
                    answer.status, answer.code, answer.message, [*plan.headers, *filter(None, [answer.header])]
                )
                delivery = Delivery(True, 0.0)
            elif self._proxy:
                delivery = Delivery(await self._proxy.relay(exchange, answer, plan.headers), 0.0)
        finally:
            metrics.observe("request_duration_seconds", self._clock.now() - arrival)
            if self._journal and (entry := plan.entry):
                entry.ended, entry.completed, entry.lag = time.time(), delivery.completed, delivery.lag
                self._journal.add(entry)
            metrics.add_streams(-1)  # only now, so that a kill at any moment counts the call as lost
            if not delivery.completed:
                await self._take_back(plan.deal)

    def _reply(self, request: Request, outcome: Outcome, action: Action, catalog: Catalog) -> Reply:
        """The recorded turn, or one that stops the agent. Some agents merge turns that share an id, so none do."""
        recording, call, turn = outcome.recording, outcome.call, Turn(())
        model = self._secrets.only_keys.removed(request.model or (recording and recording.model) or "replay")
        if action == "continue" and recording and call and outcome.reply:
            return Reply(outcome.reply, f"{recording.id}_{call.index}", model, request.include_usage)
        if action == "end" and recording and (closing_turn := recording.profile.closing_turn):
            last = next(call for call in reversed(catalog.calls_of(recording)) if call.kind == "main")
            turn = closing_turn(catalog.reply(last))
        return Reply(turn, f"stop_{request.history.roles.count(ASSISTANT)}", model, request.include_usage)

    async def _take_back(self, deal: Deal | None) -> None:
        if deal and self._service.dealer:
            await self._service.dealer.take_back(deal)

    def _with_fault(self, script: Script, fault: FaultKind, turn: Turn) -> Script | _Failure:
        if fault == "stall":
            return script.stalled(self._settings.stall_time / 1000)
        if fault == "cut":  # inside the first part: agents keep the parts that are whole, and even run such calls
            sizes = [len(text) for text in texts_of(turn) if text] or [1]
            return script.cut_short(sizes[0] / sum(sizes) / 2)
        header = (b"retry-after", b"1") if fault == "429" else None
        return _Failure(int(fault), _FAULT_CODES[fault], f"a {fault} injected by --fault", header)

    def _record(self, exchange: Exchange, body: bytes, reply: Reply, form: Form) -> _Failure | None:
        """Replayed turns are recorded too, so that the output holds whole runs."""
        if recorder := self._service.recorder:
            turn, observed = reply.turn, exchange.observed(body)
            if observed.dialect and not turn.unread and not sends_wire(observed.dialect, turn, form):
                turn = replace(turn, wire=None, response_id=reply.id)
            try:
                recorder.add(observed, turn)
            except RecordingFailed as error:
                return _Failure(507, "recording_failed", str(error))
        return None


def _next_stage() -> Awaitable[None]:
    """Tokens that are due go out meanwhile. Calls that came together also take each stage together, a tenth faster."""
    return asyncio.sleep(0)


def _parsed(observed: ObservedRequest) -> tuple[Request, tuple[str, int] | None]:
    """With the error, if its API cannot read it. It may have been recorded all the same, as a call on another route."""
    try:
        request, invalid = observed.as_model_call(), None
    except InvalidRequest as error:
        request, invalid = observed.as_other_route(), (str(error), error.status)
    if request.model and len(request.model) > _LONGEST_MODEL:
        raise InvalidRequest(f"`model` must have at most {_LONGEST_MODEL} characters")
    return request, invalid


def _version_of(outcome: Outcome) -> tuple[object, ...]:
    """What tells apart the replies with one id: a reload may give it to another recording."""
    return outcome.call and (outcome.call.number, outcome.call.answer), *outcome.fresh_values


def _check_that_it_can_be_sent(dialect: Dialect, request: Request, outcome: Outcome) -> None:
    if outcome.reply is None or (outcome.reply.wire and outcome.reply.wire.api == OTHER_API):
        return
    if cause := why_unsupported(dialect, outcome.reply, request.stream):
        outcome.missed("unsupported", cause)
    elif not outcome.reply.unread and request.choices not in (1, recorded := choices_in(dialect, outcome.reply)):
        allowed = "1" if recorded == 1 else f"1 or {recorded}"
        raise InvalidRequest(f"`n` must be {allowed}: the recording holds no more replies for this turn")


def _headers_of(decision: _Decision) -> list[tuple[bytes, bytes]]:
    outcome, drift, wire = decision.outcome, decision.outcome.drift, decision.reply.turn.wire
    return [
        (b"x-replay-outcome", decision.name.encode()),
        (b"x-replay-instance", header_value(outcome.key)),
        (b"x-replay-turn", b"%d" % outcome.turn),
        *([(b"x-replay-drift", ",".join(drift).encode())] if drift else []),
        *([(name.encode(), value.encode()) for name, value in wire.headers.items()] if wire and wire.headers else []),
    ]


def _status_and_code(dialect: Dialect, outcome: Outcome) -> tuple[int, str]:
    if outcome.miss == "unknown_route":
        return 404, outcome.miss
    return dialect.miss_status, f"replay_{outcome.miss or ('divergence' if outcome.divergence else 'drift')}"
