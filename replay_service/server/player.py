"""Sends a script to a client, each step at its time."""

import asyncio
import threading
from typing import NamedTuple

from replay_service.pacing.live_engine import LiveEngine
from replay_service.pacing.scheduler import Clock, Playback, Scheduler
from replay_service.pacing.script import Script
from replay_service.server.transport import Headers, Transport, Write

_UNBUFFERED = (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")  # or nginx would hold tokens back


class Delivery(NamedTuple):
    completed: bool
    lag: float


class Player:
    def __init__(self, clock: Clock, engine: LiveEngine | None) -> None:
        self._clock, self._engine = clock, engine
        self._thread = threading.local()

    async def send(self, transport: Transport, script: Script, arrival: float, headers: Headers) -> Delivery:
        """A script that ends before its body does is cut there."""
        reply, whole, stream = script.rendering, script.is_whole, script.rendering.streamed
        content_type = b"content-type", " ".join(reply.content_type.split()).encode("ascii", "replace")
        headers = [content_type, *(_UNBUFFERED if stream else ()), *headers]
        is_paced = script.due[-1] or script.work
        if stream and (is_paced or not whole):
            return await self._stream(transport, script, arrival, headers)
        if is_paced:
            if not (played := await self._play(transport, script, arrival, lambda data: None)).is_over:
                return Delivery(False, 0.0)
            script = Script(reply, script.ends, played.due)
        if not whole:
            return await self._stream(transport, script, arrival, headers)
        lag = self._clock.now() - arrival - script.due[-1]
        headers.append(self._server_timing(arrival))
        if stream:
            await transport.respond_with_events(headers, reply.body)
        else:
            await transport.respond(reply.status, headers, reply.body)
        return Delivery(not transport.lost, max(lag, 0.0))

    async def _stream(self, transport: Transport, script: Script, arrival: float, headers: Headers) -> Delivery:
        delivery = Delivery(False, 0.0)

        async def produce(write: Write) -> None:
            nonlocal delivery
            played = await self._play(transport, script, arrival, write)
            delivery = Delivery(played.is_over and script.is_whole, played.lag)
            if not delivery.completed:
                transport.cut()

        await transport.stream(script.rendering.status, [*headers, self._server_timing(arrival)], produce)
        return delivery

    async def _play(self, transport: Transport, script: Script, arrival: float, write: Write) -> Playback:
        """Hand the steps to `write` as they come due, until the last one or until the client is gone."""
        over = asyncio.Event()
        playback = Playback(script, arrival, write, over.set)
        if not transport.lost:
            transport.on_hang_up(over.set)
            try:
                if script.work and self._engine:
                    with self._engine.generating(script, playback, self._scheduler()):
                        await over.wait()
                else:
                    self._scheduler().play(playback)
                    await over.wait()
            finally:
                transport.on_hang_up(None)
                playback.stop()
        return playback

    def _scheduler(self) -> Scheduler:
        """One for each event loop: a test client may start a new loop for every request."""
        loop, thread = asyncio.get_running_loop(), self._thread
        if getattr(thread, "loop", None) is not loop:
            thread.loop, thread.scheduler = loop, Scheduler(self._clock)
        scheduler: Scheduler = thread.scheduler
        return scheduler

    def _server_timing(self, arrival: float) -> tuple[bytes, bytes]:
        return b"server-timing", b"replay;dur=%.2f" % ((self._clock.now() - arrival) * 1000)
