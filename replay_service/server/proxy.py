"""Relays a call to the upstream as its bytes come, and has the recorder read along."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from aiohttp import StreamReader

from replay_service.dialects import other_routes
from replay_service.pacing.scheduler import Clock
from replay_service.recorder.calls import ObservedRequest, Recorder, RecordingFailed
from replay_service.recorder.replies import NoTurn, ReplyReader
from replay_service.server.exchange import Exchange
from replay_service.server.metrics import Metrics
from replay_service.server.transport import Headers, Write
from replay_service.server.upstream import READ_ERRORS, Upstream, UpstreamFailed, headers_of
from replay_service.settings import Settings

log = logging.getLogger(__name__)

_CLOSING_EVENTS_SECONDS = 10.0  # waited for the usage of a finished reply whose client has left
_TRAILING_EVENTS_SECONDS = 0.25  # for which a closing event is held back, in case that others follow it
_NOT_RECORDED = ("HEAD", "OPTIONS")


class _Tap:
    """Reads along with one reply, and has it recorded or reported, once."""

    def __init__(
        self,
        recorder: Recorder,
        metrics: Metrics,
        observed: ObservedRequest,
        reader: ReplyReader,
        one_at_a_time: asyncio.Lock,
    ) -> None:
        self._recorder, self._observed, self.reader = recorder, observed, reader
        self._metrics, self._one_at_a_time = metrics, one_at_a_time
        self.is_over = False

    async def finish(self) -> None:
        """Tokens come first: a pass of the event loop takes one short step of one call. Raises RecordingFailed."""
        steps = self._steps()
        try:
            async with self._one_at_a_time:
                for _ in steps:
                    await asyncio.sleep(0)
        except asyncio.CancelledError:  # the reply is whole and paid for
            _run_through(steps)
            raise

    def salvage(self, reason: NoTurn) -> None:
        """A reply that lacks only its closing events is still recorded."""
        if not self.is_over and self.reader.is_whole():
            _run_through(self._steps())
        else:
            self._give_up(reason)

    def _steps(self) -> Iterator[None]:
        try:
            turn = self.reader.turn()
        except NoTurn as reason:
            self._give_up(reason)
            return
        self.is_over = True
        if turn.is_error:
            self._metrics.count("upstream_errors")
        yield
        yield from self._recorder.adding(self._observed, turn)

    def _give_up(self, reason: NoTurn) -> None:
        if not self.is_over:
            self.is_over = True
            self._recorder.report(reason)


def _run_through(steps: Iterator[None]) -> None:
    with suppress(RecordingFailed):  # it is logged and counted, and nobody is left to tell
        for _ in steps:
            pass


class Proxy:
    def __init__(self, upstream: Upstream, recorder: Recorder | None, clock: Clock, settings: Settings) -> None:
        self.upstream = upstream
        self._recorder, self._clock, self._settings = recorder, clock, settings
        self._recording: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None  # a lock belongs to one loop
        self._of_test: dict[str, Upstream] = {}  # by API

    def record_for_test(self, by_api: Mapping[str, Settings]) -> None:
        """Each API has an upstream of its own, and a stream is read to its end even if the client stops early."""
        self._of_test = {api: Upstream(settings) for api, settings in by_api.items()}

    async def relay(self, exchange: Exchange, body: bytes, headers: Headers = ()) -> bool:
        """Whether the whole reply went through."""
        transport, tap = exchange.transport, self._tap(exchange, body)
        if transport.lost:
            return False
        try:
            async with asyncio.timeout(None) as deadline:

                def stop_soon() -> None:
                    if self._of_test and transport.response_started:
                        return
                    patience = _CLOSING_EVENTS_SECONDS if tap and not tap.is_over and tap.reader.is_whole() else 0
                    deadline.reschedule(asyncio.get_running_loop().time() + patience)

                transport.on_hang_up(stop_soon)
                try:
                    await self._relay(exchange, body, headers, tap)
                finally:
                    transport.on_hang_up(None)
        except asyncio.CancelledError:
            if tap:
                tap.salvage(NoTurn("the service stopped before the reply was whole"))
            raise
        except TimeoutError:
            transport.cut()
            if tap:
                tap.salvage(NoTurn("the client left before its reply was whole"))
        except RecordingFailed as error:
            await _break_off(exchange, 507, "recording_failed", str(error))
        except UpstreamFailed as error:
            cause = str(error)
            log.warning("the upstream failed", extra={"fields": {"cause": cause}})
            if tap:
                tap.salvage(NoTurn("the upstream failed", is_upstream_error=not transport.response_started))
            advice = (
                "Check --upstream-proxy"
                if self._settings.upstream_proxy
                else "Behind a proxy, set HTTPS_PROXY or --upstream-proxy"
            )
            await _break_off(exchange, 502, "upstream_failed", f"the upstream failed: {cause}. {advice}")
        else:
            return True
        return False

    def _tap(self, exchange: Exchange, body: bytes) -> _Tap | None:
        if self._recorder is None or exchange.scope["method"] in _NOT_RECORDED or exchange.is_telemetry:
            return None
        observed = exchange.observed(body)
        reader = ReplyReader(observed.dialect, self._clock.now, time.time(), 4 * self._settings.max_body_bytes)
        loop, recording = asyncio.get_running_loop(), self._recording
        if recording is None or recording[0] is not loop:
            recording = self._recording = loop, asyncio.Lock()
        return _Tap(self._recorder, exchange.metrics, observed, reader, recording[1])

    async def _relay(self, exchange: Exchange, body: bytes, own_headers: Headers, tap: _Tap | None) -> None:
        async with self._of_test.get(exchange.dialect.name, self.upstream).send(exchange, body) as response:
            headers, content = [*headers_of(response), *own_headers], response.content
            method, content_type = exchange.scope["method"], response.headers.get("content-type", "")
            status = response.status if 200 <= response.status <= 599 else 502  # HTTP has no others
            if status == 404 and method == "GET" and not other_routes.needs_recording(method, exchange.address.route):
                tap = None  # an agent's probe, or a browser's: `serve` answers it in the same way
            if tap:
                tap.reader.start(status, response.headers)
            first = content.read_nowait() if "event-stream" in content_type else await content.readany()
            # A stream, or white space that keeps the connection alive, is passed on as it comes.
            is_one_document = first.lstrip().startswith(b"{") and content_type.startswith("application/json")
            if is_one_document or status in (204, 304) or method == "HEAD":
                whole = first + await content.read()
                if tap:
                    tap.reader.feed(whole)
                    await tap.finish()
                await exchange.transport.respond(status, headers, whole)
            else:
                await exchange.transport.stream(status, headers, lambda write: _pass_on(first, content, tap, write))


async def _pass_on(first: bytes, content: StreamReader, tap: _Tap | None, write: Write) -> None:
    """The call is in the file before the client sees its end."""
    chunk = first or await content.readany()
    while chunk:
        if tap and tap.reader.feed(chunk):
            await _finish_with_trailing(chunk, content, tap, write)
            tap = None
        else:
            write(chunk)
        chunk = await content.readany()
    if tap:
        await tap.finish()


async def _finish_with_trailing(closing: bytes, content: StreamReader, tap: _Tap, write: Write) -> None:
    """Some gateways send `[DONE]` after an API's own closing event."""
    held = [closing]
    with suppress(TimeoutError, *READ_ERRORS):  # the next read raises the upstream's failure again
        async with asyncio.timeout(_TRAILING_EVENTS_SECONDS):
            while chunk := await content.readany():
                tap.reader.feed(chunk)
                held.append(chunk)
    await tap.finish()
    write(b"".join(held))


async def _break_off(exchange: Exchange, status: int, code: str, message: str) -> None:
    if exchange.transport.response_started:
        exchange.transport.cut()
    else:
        await exchange.fail(status, code, message, [(b"x-should-retry", b"true" if status == 502 else b"false")])
