"""Sends a script to a client, each step at its time."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from sse_starlette.sse import EventSourceResponse
from starlette.types import Receive, Scope, Send

from replay_service.pacing.scheduler import Clock, Playback, Scheduler
from replay_service.pacing.script import Script
from replay_service.server.exchange import JSON, Exchange, Headers

_EVENT_STREAM = b"text/event-stream; charset=utf-8"


class Delivery(NamedTuple):
    completed: bool
    lag: float


class Player:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._scheduler = Scheduler(clock)

    async def send(
        self, exchange: Exchange, script: Script, arrival: float, stream: bool, headers: Headers
    ) -> Delivery:
        """A script that ends before its body does is cut there."""
        whole = script.ends[-1] == len(script.body)
        if stream and (script.due[-1] or not whole):
            response = _PacedStream(self, exchange, script, arrival, [*headers, self._server_timing(arrival)])
            await response(exchange.scope, exchange.receive, exchange.send)
            return response.delivery
        if script.due[-1] and not (await self.play(exchange, script, arrival, lambda data: None)).completed:
            return Delivery(False, 0.0)
        lag = self._clock.now() - arrival - script.due[-1]
        headers = [*headers, self._server_timing(arrival)]
        if whole:
            exchange.respond(200, script.body, headers, _EVENT_STREAM if stream else JSON)
        else:
            await exchange.start(
                200, [(b"content-type", JSON), (b"content-length", b"%d" % len(script.body)), *headers]
            )
            await exchange.send(
                {"type": "http.response.body", "body": script.body[: script.ends[-1]], "more_body": True}
            )
            exchange.connection.cut()
        return Delivery(whole and not exchange.connection.lost, max(lag, 0.0))

    async def play(
        self, exchange: Exchange, script: Script, arrival: float, write: Callable[[bytes], None]
    ) -> Delivery:
        """Hand the steps to `write` as they come due, until the last one or until the client is gone."""
        connection, over = exchange.connection, asyncio.Event()
        playback = Playback(script, arrival, write, over.set)
        if not connection.lost:
            connection.on_lost = over.set
            self._scheduler.play(playback)
            try:
                await over.wait()
            finally:
                connection.on_lost = None
                playback.stop()
        return Delivery(playback.step == len(script.due), playback.lag)

    def _server_timing(self, arrival: float) -> tuple[bytes, bytes]:
        return b"server-timing", b"replay;dur=%.2f" % ((self._clock.now() - arrival) * 1000)


class _PacedStream(EventSourceResponse):
    """The scheduler writes the events itself.

    The stock loop costs a task switch and a cancel scope for each event, and two task groups for each reply.
    """

    def __init__(self, player: Player, exchange: Exchange, script: Script, arrival: float, headers: Headers) -> None:
        super().__init__(iter(()), ping=0, sep="\n")
        # uvicorn says `connection: close` during a shutdown, and must not be contradicted.
        self.raw_headers = [*(header for header in self.raw_headers if header[0] != b"connection"), *headers]
        self.delivery = Delivery(False, 0.0)
        self._player, self._exchange, self._script, self._arrival = player, exchange, script, arrival

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, script = self._exchange, self._script
        await exchange.start(200, self.raw_headers)
        self.delivery = await self._player.play(exchange, script, self._arrival, exchange.connection.write_chunk)
        if self.delivery.completed and script.ends[-1] == len(script.body):
            await send({"type": "http.response.body", "body": b""})
        else:
            self.delivery = self.delivery._replace(completed=False)
            exchange.connection.cut()
