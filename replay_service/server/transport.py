"""How a reply's bytes reach the client: the interface, and its implementation for any ASGI server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol, Self

from sse_starlette.sse import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

Headers = Sequence[tuple[bytes, bytes]]
Write = Callable[[bytes], None]
Produce = Callable[[Write], Awaitable[object]]

SCOPE_KEY = "replay_service.transport"  # under which a server offers a transport of its own
_NEVER_SECONDS = 10**9  # between pings, which no recording holds. Older releases do not take 0 for "none"


class Transport(Protocol):
    arrived: float | None  # the `time.monotonic()` at which this request had come whole, where that is known
    lost: bool  # the client has hung up

    @property
    def response_started(self) -> bool: ...

    def take_whole_body(self) -> bytes | None:
        """The request's body, if it can be had without waiting."""

    def on_hang_up(self, callback: Callable[[], object] | None) -> None:
        """Only once the request's body has been read."""

    async def respond(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def respond_with_events(self, headers: Headers, events: bytes) -> None:
        """A stream that is all due at once."""

    async def stream(self, status: int, headers: Headers, produce: Produce) -> None:
        """Send the head, then whatever `produce` writes, and end the response when it returns."""

    def cut(self) -> None:
        """Leave the response without its ending, so that the client raises."""


class ReplyCut(Exception):
    """An exception is the only way in which an ASGI app can have its server break a connection."""


class AsgiTransport:
    arrived: float | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, send_timeout: float) -> None:
        self.lost = self.response_started = False
        self._scope, self._receive, self._send, self._send_timeout = scope, receive, send, send_timeout
        self._on_hang_up: Callable[[], object] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._is_cut = self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._listening:
            self._listening.cancel()
        if self._is_cut and not self.lost and kind is None:
            raise ReplyCut("replay-service broke this reply off: an injected fault, or a failure of its upstream")

    def take_whole_body(self) -> None:
        return None

    def on_hang_up(self, callback: Callable[[], object] | None) -> None:
        self._on_hang_up = callback
        self._listener()

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.response_started = True
        length = [] if status in (204, 304) else [(b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers, *length]})
        await self._end(body)

    async def respond_with_events(self, headers: Headers, events: bytes) -> None:
        async def at_once(write: Write) -> None:
            write(events)

        await self.stream(200, headers, at_once)

    async def stream(self, status: int, headers: Headers, produce: Produce) -> None:
        waiting: asyncio.Queue[bytes | None] = asyncio.Queue()
        all_sent = False

        async def chunks() -> AsyncIterator[bytes]:
            nonlocal all_sent
            while (chunk := await waiting.get()) is not None:
                yield chunk
            all_sent = True

        response = _EventStream(chunks(), status, ping=_NEVER_SECONDS, send_timeout=self._send_timeout)
        response.raw_headers = list(headers)
        self.response_started = True
        producing = asyncio.ensure_future(produce(waiting.put_nowait))
        producing.add_done_callback(lambda _: waiting.put_nowait(None))
        try:
            try:
                await response(self._scope, self._hang_up, self._send_but_the_ending)
            except* TimeoutError:  # the client has stopped reading. Older releases raise it in a group
                pass
            if not all_sent and not self.lost:
                self.cut()
                self._tell_of_hang_up()
            await producing
        finally:
            producing.cancel()
        if not self._is_cut and not self.lost:
            await self._end(b"")

    def cut(self) -> None:
        self._is_cut = True

    async def _send_but_the_ending(self, message: Message) -> None:
        """sse-starlette ends even a broken stream cleanly, and a client would take that for a whole reply."""
        if message["type"] != "http.response.body" or message.get("more_body"):
            await self._send(message)

    async def _end(self, body: bytes) -> None:
        self._has_ended = True
        await self._send({"type": "http.response.body", "body": body})

    def _listener(self) -> "asyncio.Task[None]":
        self._listening = self._listening or asyncio.create_task(self._listen())
        return self._listening

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._has_ended:  # servers also report the end of a response as a disconnect
            self.lost = True
            self._tell_of_hang_up()

    def _tell_of_hang_up(self) -> None:
        if self._on_hang_up:
            self._on_hang_up()

    async def _hang_up(self) -> Message:
        await asyncio.wait([self._listener()])
        return {"type": "http.disconnect"}


class _EventStream(EventSourceResponse):
    @staticmethod
    async def _listen_for_exit_signal() -> None:
        """A stream runs on through a graceful shutdown, as other responses do. By default SIGTERM would end it."""
        await asyncio.Event().wait()

    listen_for_exit_signal = _listen_for_exit_signal  # its name before sse-starlette 2.2
