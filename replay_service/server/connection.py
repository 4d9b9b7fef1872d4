"""uvicorn's connection, with what ASGI cannot say: cut it, learn that it is gone, and write without a task."""

import asyncio
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

SCOPE_KEY = "replay_service.connection"

# A client that is still sending would miss our early answer if we closed at once.
_LINGER_SECONDS = 5.0
# A connection that was accepted just before a shutdown has its request on the way.
_FIRST_REQUEST_SECONDS = 1.0
# uvicorn pauses reading at 64 kB, which would cost most histories two more system calls.
_UNREAD_BODY_BYTES = 1 << 20
_TCP_INFO = struct.Struct("=52xI72xQ")  # tcpi_last_data_recv, tcpi_bytes_received
_KERNEL_TICK_SECONDS = 0.01


def _time_unread(transport: asyncio.Transport) -> float:
    """Seconds since the kernel last got data on this connection, rounded down. Only Linux tells."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError, struct.error):
            info = transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            milliseconds, received = _TCP_INFO.unpack(info)
            return max(0.0, int(milliseconds) / 1000 - _KERNEL_TICK_SECONDS) if received > 1 else 0.0  # 1: the SYN
    return 0.0


class Connection(HttpToolsProtocol):
    send_timeout: ClassVar[float] = 60.0

    on_lost: Callable[[], object] | None = None
    lost = False
    accept_wait = 0.0  # how long this request, if it is the first, lay in the kernel's queue
    _answering: RequestResponseCycle
    _receiving = False
    _closing = False
    _idle_since = 0.0
    _idle_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None
    _linger_timer: asyncio.TimerHandle | None = None

    def respond(self, status: int, headers: Sequence[tuple[bytes, bytes]], body: bytes) -> None:
        """A whole response in one system call, where ASGI takes two. The headers must be safe as they are."""
        cycle = self._answering
        if cycle.disconnected or self.transport.is_closing():
            cycle.disconnected = True
            return
        if not cycle.keep_alive:
            headers = [*headers, (b"connection", b"close")]
        head = b"\r\n".join(map(b": ".join, [*cycle.default_headers, *headers]))
        sent = b"" if cycle.scope["method"] == "HEAD" else body
        self.transport.write(b"%b%b\r\ncontent-length: %d\r\n\r\n%b" % (STATUS_LINE[status], head, len(body), sent))
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def take_whole_body(self) -> bytes | None:
        """The request's body if all of it has come, which saves the trip through ASGI."""
        cycle = self._answering
        if cycle.more_body:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        self.flow.resume_reading()  # else a hang-up would go unnoticed
        return body

    @property
    def response_started(self) -> bool:
        return self._answering.response_started

    def write_chunk(self, data: bytes) -> None:
        """Add to a chunked response whose head has gone out. A token costs this and no more."""
        try:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except RuntimeError:  # uvloop: closed in this very pass, and `connection_lost` is still to come
            self.cut()

    def cut(self) -> None:
        """End the response without its ending, so that the client raises."""
        self._answering.disconnected = True  # else uvicorn logs the missing ending as our bug
        self.transport.close()
        if self.transport.get_write_buffer_size():
            self._watch_for_stall()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since, self.accept_wait = self.loop.time(), _time_unread(transport)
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
        for timer in (self._stall_timer, self._linger_timer, self._idle_timer):
            if timer:
                timer.cancel()
        if self.on_lost:
            self.on_lost()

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
        if self._linger_timer:
            self._linger_timer.cancel()

    def on_response_complete(self) -> None:
        self.accept_wait = 0.0
        if self.pipeline:
            super().on_response_complete()
        else:  # as uvicorn does, but without a new timer for each request
            self.flow.resume_reading()
            self._idle_since = self.loop.time()
            if self._receiving:
                self._linger_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        if self.transport.get_write_buffer_size():
            self._watch_for_stall()

    def shutdown(self) -> None:
        self._closing = True
        if self.cycle is None or self.cycle.response_complete:
            self.loop.call_later(_FIRST_REQUEST_SECONDS if self.cycle is None else 0.1, super().shutdown)
        else:
            super().shutdown()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_for_stall()

    def _watch_for_stall(self) -> None:
        if self._stall_timer is None and not self.lost:
            unsent = self.transport.get_write_buffer_size()
            self._stall_timer = self.loop.call_later(self.send_timeout, self._check_progress, unsent)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        if self.transport.get_write_buffer_size():
            self._watch_for_stall()

    def _check_progress(self, unsent_before: int) -> None:
        self._stall_timer = None
        unsent = self.transport.get_write_buffer_size()
        if unsent and unsent >= unsent_before and (self.flow.write_paused or self.transport.is_closing()):
            self.transport.abort()
        elif unsent:
            self._watch_for_stall()

    def _unsupported_upgrade_warning(self) -> None:
        """Codex tries a websocket first, and gets its 426. That is nothing to warn of."""
