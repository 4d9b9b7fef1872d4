"""Relays a call to the upstream as its bytes come, and reads a copy for the recorder."""

import asyncio
import logging
import time

import httpx
import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects.base import Dialect, InvalidRequest
from replay_service.dialects.sse import EventReader
from replay_service.pacing.scheduler import Clock
from replay_service.recorder.calls import Recorder, RecordingFailed
from replay_service.server.exchange import Exchange
from replay_service.server.transport import Headers, Write
from replay_service.server.upstream import HOP_BY_HOP, Upstream
from replay_service.trajectory import Timing, Turn

log = logging.getLogger(__name__)

_UNREADABLE = (InvalidRequest, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SET_BY_US = HOP_BY_HOP | {b"date"}
_CLOSING_EVENTS_SECONDS = 10.0  # waited for the usage of a finished reply whose client has left


class _Tap:
    """Reads along with one reply, and records it once it is whole."""

    def __init__(self, recorder: Recorder, clock: Clock, exchange: Exchange, dialect: Dialect, body: bytes) -> None:
        self._recorder, self._clock, self._exchange, self._dialect, self._body = (
            recorder,
            clock,
            exchange,
            dialect,
            body,
        )
        self._started, self._started_unix = clock.now(), time.time()
        self._first_token: float | None = None
        self._events = EventReader()
        self._assembler = dialect.assembler()
        self._over = False

    def feed(self, chunk: bytes) -> None:
        try:
            for data in () if self._over else self._events.feed(chunk):
                self._assembler.feed(data)
        except _UNREADABLE as error:
            self._give_up(error)
        if self._first_token is None and self._assembler.token_events:
            self._first_token = self._clock.now() - self._started
        if self._assembler.ended:
            self.finish()

    def has_whole_reply(self) -> bool:
        try:
            return not self._over and self._assembler.turn() is not None
        except _UNREADABLE:
            return False

    def finish(self, unstreamed: bytes | None = None) -> None:
        if self._over:
            return
        try:
            turn = self._dialect.read_reply(jsontext.loads(unstreamed)) if unstreamed else self._assembler.turn()
            turn = turn and msgspec.convert(msgspec.to_builtins(turn), Turn)  # one wrong type would spoil the file
        except _UNREADABLE as error:
            self._give_up(error)
            return
        self._over = True
        if turn:
            first_token = None if self._first_token is None else round(self._first_token, 4)
            timing = Timing(round(self._started_unix, 4), first_token, round(self._clock.now() - self._started, 4))
            self._recorder.add(self._exchange.observed(self._body), replace(turn, timing=timing))

    def _give_up(self, error: Exception) -> None:
        self._over = True
        self._recorder.report_unreadable("reply", error)


class Proxy:
    def __init__(self, upstream: Upstream, recorder: Recorder | None, clock: Clock) -> None:
        self.upstream = upstream
        self._recorder = recorder
        self._clock = clock

    async def relay(self, exchange: Exchange, body: bytes, headers: Headers = ()) -> bool:
        """Whether the whole reply went through."""
        dialect, transport, tap = exchange.address.dialect, exchange.transport, None
        if self._recorder and dialect and exchange.scope["method"] == "POST":
            tap = _Tap(self._recorder, self._clock, exchange, dialect, body)
        if transport.lost:
            return False
        try:
            async with asyncio.timeout(None) as deadline:
                transport.on_hang_up(
                    lambda: deadline.reschedule(
                        asyncio.get_running_loop().time()
                        + (_CLOSING_EVENTS_SECONDS if tap and tap.has_whole_reply() else 0)
                    )
                )
                try:
                    await self._relay(exchange, body, headers, tap)
                finally:
                    transport.on_hang_up(None)
        except TimeoutError:
            transport.cut()
            return False
        except RecordingFailed as error:
            await _break_off(exchange, 507, "recording_failed", str(error))
            return False
        except (httpx.TransportError, httpx.DecodingError) as error:
            cause = type(error).__name__ if isinstance(error, httpx.LocalProtocolError) else f"{error!r}"
            log.warning("the upstream failed", extra={"fields": {"cause": cause}})
            await _break_off(exchange, 502, "upstream_failed", f"the upstream failed: {cause}")
            return False
        return True

    async def _relay(self, exchange: Exchange, body: bytes, own_headers: Headers, tap: _Tap | None) -> None:
        async with self.upstream.send(exchange, body) as response:
            names = ((name.lower(), value) for name, value in response.headers.raw)
            headers = [
                (name, value) for name, value in names if name not in _SET_BY_US and not name.startswith(b"x-replay-")
            ]
            headers += own_headers
            tap = tap if response.status_code == 200 else None
            if tap and "event-stream" not in response.headers.get("content-type", ""):
                whole = await response.aread()
                if whole.lstrip().startswith((b"data:", b"event:")):  # a stream under the wrong content type
                    tap.feed(whole)
                    tap.finish()
                else:
                    tap.finish(whole)
                await exchange.transport.respond(200, headers, whole)
                return
            if response.status_code in (204, 304) or exchange.scope["method"] == "HEAD":
                await exchange.transport.respond(response.status_code, headers, b"")
                return

            async def produce(write: Write) -> None:
                async for chunk in response.aiter_bytes():
                    if tap:
                        tap.feed(chunk)  # first: the call is in the file before the client sees its end
                    write(chunk)
                if tap:
                    tap.feed(b"\n\n")
                    tap.finish()

            await exchange.transport.stream(response.status_code, headers, produce)


async def _break_off(exchange: Exchange, status: int, code: str, message: str) -> None:
    if exchange.transport.response_started:
        exchange.transport.cut()
    else:
        await exchange.fail(status, code, message, [(b"x-should-retry", b"true" if status == 502 else b"false")])
