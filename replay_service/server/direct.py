"""The transport that writes straight to the socket: a token costs a third to a quarter of what it does through ASGI.

It extends private parts of uvicorn's connection, so `serve` uses it only with the releases in `KNOWN_UVICORNS`.
It goes round any middleware that would read a response, so no other server is offered it.
"""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from replay_service.server.connection import LINGER_SECONDS, TolerantConnection
from replay_service.server.transport import SCOPE_KEY, Headers, Produce

KNOWN_UVICORNS = ("0.58.",)

# A connection that was accepted just before a shutdown has its request on the way.
_FIRST_REQUEST_SECONDS = 1.0
# uvicorn pauses reading at 64 kB, which would cost most histories two more system calls.
_UNREAD_BODY_BYTES = 1 << 20
_TCP_INFO = struct.Struct("=52xI")  # tcpi_last_data_recv
_KERNEL_TICK_SECONDS = 0.01
_CLOSE = (b"connection", b"close")


def _time_unread(transport: asyncio.Transport) -> float:
    """Seconds since the kernel last got data on this connection, rounded down. Only Linux tells."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError, struct.error):
            info = transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            return max(0.0, int(_TCP_INFO.unpack(info)[0]) / 1000 - _KERNEL_TICK_SECONDS)
    return 0.0


class DirectTransport(TolerantConnection):
    lost = False
    arrived: float | None = None
    _answering: RequestResponseCycle
    _on_hang_up: Callable[[], object] | None = None
    _receiving = False
    _closing = False
    _idle_since = 0.0
    _idle_timer: asyncio.TimerHandle | None = None
    _linger_timer: asyncio.TimerHandle | None = None

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """In one system call, where ASGI takes two."""
        length = b"" if status in (204, 304) else b"content-length: %d\r\n" % len(body)
        if self._start(status, headers, length, b"" if self._answering.scope["method"] == "HEAD" else body):
            self._complete()

    async def respond_with_events(self, headers: Headers, events: bytes) -> None:
        await self.respond(200, headers, events)

    async def stream(self, status: int, headers: Headers, produce: Produce) -> None:
        cycle = self._answering
        if self._start(status, headers, b"transfer-encoding: chunked\r\n"):
            await produce(self._write_chunk)
            if not cycle.disconnected and not self.transport.is_closing():
                self.transport.write(b"0\r\n\r\n")
                self._complete()
            cycle.disconnected = not cycle.response_complete

    def on_hang_up(self, callback: Callable[[], object] | None) -> None:
        self._on_hang_up = callback

    def _start(self, status: int, headers: Headers, framing: bytes, body: bytes = b"") -> bool:
        """Whether the client is still there. The headers must be safe as they are."""
        cycle = self._answering
        if cycle.disconnected or self.transport.is_closing():
            cycle.disconnected = True
            return False
        headers = [*cycle.default_headers, *headers]
        if _CLOSE in headers:
            cycle.keep_alive = False
        elif not cycle.keep_alive:
            headers.append(_CLOSE)
        head = b"\r\n".join(map(b": ".join, headers))
        self.transport.write(b"%b%b\r\n%b\r\n%b" % (STATUS_LINE[status], head, framing, body))
        cycle.response_started = True
        return True

    def _complete(self) -> None:
        self._answering.response_complete = True
        if not self._answering.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def take_whole_body(self) -> bytes | None:
        cycle = self._answering
        if cycle.more_body:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        self.flow.resume_reading()  # else a hang-up would go unnoticed
        return body

    @property
    def response_started(self) -> bool:
        return self._answering.response_started

    def _write_chunk(self, data: bytes) -> None:
        """A token costs this and no more."""
        try:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except RuntimeError:  # uvloop: closed in this very pass, and `connection_lost` is still to come
            self.cut()

    def cut(self) -> None:
        self._answering.disconnected = True  # else uvicorn logs the missing ending as our bug
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = self.loop.time()
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """A request that never finishes arriving counts as idle too."""
        busy = self.cycle is not None and not self.cycle.response_complete and not self._receiving
        left = self.timeout_keep_alive - (0 if busy else self.loop.time() - self._idle_since)
        if left > 0:
            self._idle_timer = self.loop.call_later(left, self._close_if_idle)
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        for timer in (self._linger_timer, self._idle_timer):
            if timer:
                timer.cancel()
        if self._on_hang_up:
            self._on_hang_up()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving, self._idle_since = True, self.loop.time()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle  # with pipelining, `self.cycle` is already a later request's
        cycle.scope[SCOPE_KEY] = self  # type: ignore[literal-required]
        if self._closing:
            cycle.keep_alive = False
        super()._start_asgi_task(cycle, app)

    def on_body(self, body: bytes) -> None:
        cycle = self.cycle
        if not cycle.response_complete:
            if not cycle.body:  # most bodies come in one piece, which needs no copy
                cycle.body = body  # type: ignore[assignment]
            else:
                cycle.body = bytearray(cycle.body) if isinstance(cycle.body, bytes) else cycle.body
                cycle.body += body
            if len(cycle.body) > _UNREAD_BODY_BYTES:
                self.flow.pause_reading()
            cycle.message_event.set()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._receiving = False
        unread = _time_unread(self.transport)  # asked first, so that a pause between the two cannot make it early
        self.arrived = time.monotonic() - unread
        if self._linger_timer:
            self._linger_timer.cancel()

    def on_response_complete(self) -> None:
        self.arrived = None  # a pipelined request counts from its turn
        if self.pipeline:
            super().on_response_complete()
        else:  # as uvicorn does, but without a new timer for each request
            self.flow.resume_reading()
            self._idle_since = self.loop.time()
            if self._receiving:
                self._linger_timer = self.loop.call_later(LINGER_SECONDS, self.transport.abort)

    def shutdown(self) -> None:
        self._closing = True
        if self.cycle is None or self.cycle.response_complete:
            self.loop.call_later(_FIRST_REQUEST_SECONDS if self.cycle is None else 0.1, super().shutdown)
        else:
            super().shutdown()
