"""One HTTP/1.1 connection to the upstream, which hands a reply's bytes on from within the socket's own callback.

A client library wakes a task for each token. That costs aiohttp four times the CPU of this, and httpx far more.
"""

import asyncio
import re
import socket
import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self, cast

import aiohappyeyeballs
import httptools
import httpx

from replay_service.server.transport import Headers

Take = Callable[[bytes], object]  # gets a piece of a body, and returns something true to stop for now

_CONNECT_SECONDS = 30  # a reply has no limit: a model may think for long, and the client has its own
_NEXT_ADDRESS_SECONDS = 0.25  # after which a host's next address is tried too
_MOST_HEAD_BYTES = 1 << 20
_BREAKS_A_HEADER = re.compile(rb"[\0\r\n]")


class UpstreamFailed(Exception):
    """The message quotes nothing of the request, which holds keys."""


class ClosedUnanswered(UpstreamFailed):
    pass


class Response:
    """Its `on_` methods are the parser's callbacks."""

    def __init__(self, has_body: bool) -> None:
        self.status = 0  # until the head is whole
        self.headers: list[tuple[bytes, bytes]] = []  # with names in lower case
        self.is_reusable = False  # the connection can take another request
        self._has_body = has_body
        self._head_bytes = 0
        self._has_ended = False
        self._error: Exception | None = None
        self._unread: list[bytes] = []
        self._take: Take | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._decoded: AsyncIterator[bytes] | None = None
        self.on_body = self._unread.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        if allow := getattr(self._parser, "set_dangerous_leniencies", None):  # what agents' own clients accept
            allow(lenient_chunked_length=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True)

    def header(self, name: bytes) -> str:
        return b", ".join([value for other, value in self.headers if other == name]).decode("latin-1")

    async def read_head(self) -> None:
        while not self.status:
            await self._news()
        if encoding := self.header(b"content-encoding"):  # though we asked for none
            headers = {b"content-encoding": encoding.encode("latin-1")}
            self._decoded = httpx.Response(200, headers=headers, content=self._raw()).aiter_bytes()

    async def read(self, take: Take) -> None:
        """Give the body to `take` as it comes, until that stops or the body ends. Raises UpstreamFailed."""
        if self._decoded is None:
            await self._read_raw(take)
            return
        try:
            async for chunk in self._decoded:
                if take(chunk):
                    return
        except httpx.DecodingError as error:
            raise UpstreamFailed(f"its reply cannot be inflated: {error}") from None

    async def _raw(self) -> AsyncIterator[bytes]:
        while chunk := await next_chunk(self._read_raw):
            yield chunk

    async def _read_raw(self, take: Take) -> None:
        self._take = take
        try:
            self._hand_on()
            while self._take is not None and not self._has_ended:
                await self._news()
        finally:
            self._take = None

    async def _news(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _hand_on(self) -> None:
        if self._unread and self._take:
            chunk = b"".join(self._unread)
            self._unread.clear()
            if self._take(chunk):
                self._take = None
                self._wake()

    def feed(self, data: bytes) -> None:
        """A token costs this and no more."""
        if self._parser is None:
            self.is_reusable = False
            return
        try:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._end(UpstreamFailed(f"its reply is not valid HTTP: {error}"))
            if not self.status:
                self._head_bytes += len(data)
                if self._head_bytes > _MOST_HEAD_BYTES:
                    self._end(UpstreamFailed("the headers of its reply are too long"))
            self._hand_on()
        except Exception as error:  # from `take`, so it is for the reader
            self._has_ended, self._error = False, error
            self._end(error)

    def feed_end(self, error: Exception | None) -> None:
        """The connection has closed. That is the end of a body that has neither a length nor chunks."""
        is_framed = self.header(b"content-length") or "chunked" in self.header(b"transfer-encoding").lower()
        if not (self.status or self._head_bytes):
            self._end(ClosedUnanswered("it closed the connection without a reply"))
        elif error or is_framed or not self.status:
            self._end(UpstreamFailed("it closed the connection before its reply was whole"))
        else:
            self._end()

    def close(self) -> None:
        self._parser = self._decoded = self._error = None  # each refers back to this

    def _end(self, error: Exception | None = None) -> None:
        self.is_reusable = False
        if self._parser:
            self._parser, self._error, self._has_ended = None, error, error is None
        self._wake()

    def on_message_begin(self) -> None:
        if self._parser is None:
            raise UpstreamFailed("it sent a second reply")  # this stops the parser. The first reply stands

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) < 200:  # the real reply is still to come
            self.headers.clear()
            return
        self.status = status
        if self._has_body and status not in (204, 304):
            self._wake()
        else:
            self._end()

    def on_message_complete(self) -> None:
        if self.status and self._parser:
            is_kept_alive = self._parser.should_keep_alive()
            self._end()
            self.is_reusable = is_kept_alive


async def next_chunk(read: Callable[[Take], Awaitable[None]]) -> bytes:
    """Empty at the body's end."""
    chunks: list[bytes] = []

    def take_one(chunk: bytes) -> bool:
        chunks.append(chunk)
        return True

    await read(take_one)
    return b"".join(chunks)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _response: Response | None = None

    def __init__(self, origin: httpx.URL, proxy: httpx.URL | None) -> None:
        self._origin, self._proxy = origin, proxy

    @classmethod
    async def open(cls, origin: httpx.URL, proxy: httpx.URL | None, tls: ssl.SSLContext | None) -> Self:
        connection = cls(origin, proxy)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await connection._connect(proxy or origin, tls)
                if proxy and origin.scheme == "https":
                    assert tls
                    await connection._tunnel(proxy, tls)
        except (OSError, UnicodeError) as error:
            raise UpstreamFailed(f"cannot connect: {error!r}") from None
        return connection

    async def _connect(self, url: httpx.URL, tls: ssl.SSLContext | None) -> None:
        loop, host = asyncio.get_running_loop(), url.raw_host.decode()
        addresses = await loop.getaddrinfo(host, _port_of(url), type=socket.SOCK_STREAM)
        sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tls = tls if url.scheme == "https" else None
        await loop.create_connection(lambda: self, sock=sock, ssl=tls, server_hostname=host if tls else None)

    async def _tunnel(self, proxy: httpx.URL, tls: ssl.SSLContext) -> None:
        host = self._origin.raw_host
        place = b"%b:%d" % (b"[%b]" % host if b":" in host else host, _port_of(self._origin))
        try:
            response = await self._send("CONNECT", place, [(b"host", place), *_credentials_for(proxy)], b"")
            self.forget_response()
            if not 200 <= response.status < 300:
                raise UpstreamFailed(f"the proxy answered {response.status}")
            loop = asyncio.get_running_loop()
            secured = await loop.start_tls(self._transport, self, tls, server_hostname=host.decode())
        except BaseException:
            self.close()
            raise
        self._transport = cast(asyncio.Transport, secured)

    async def request(self, method: str, target: bytes, headers: Headers, body: bytes) -> Response:
        """Returns once the reply's head is here."""
        headers = [(b"host", self._origin.netloc), *headers]
        if body or method in ("POST", "PUT", "PATCH"):
            headers.append((b"content-length", b"%d" % len(body)))
        if self._proxy and self._origin.scheme == "http":
            target = b"http://%b%b" % (self._origin.netloc, target)
            headers += _credentials_for(self._proxy)
        return await self._send(method, target, headers, body)

    async def _send(self, method: str, target: bytes, headers: Headers, body: bytes) -> Response:
        lines = [b"%b %b HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers)]
        if _BREAKS_A_HEADER.search(b"".join(lines)):
            raise UpstreamFailed("a header for it, such as the key, holds a line break")
        if not self.is_open:
            raise ClosedUnanswered("it closed the connection without a reply")
        response = self._response = Response(has_body=method not in ("HEAD", "CONNECT"))
        self._transport.write(b"\r\n".join([*lines, b"", body]))
        await response.read_head()
        return response

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    @property
    def is_reusable(self) -> bool:
        """A reply can come before the whole request has gone out."""
        is_done = bool(self._response and self._response.is_reusable)
        return is_done and self.is_open and not self._transport.get_write_buffer_size()

    def forget_response(self) -> None:
        if self._response:
            self._response.close()
            self._response = None

    def close(self) -> None:
        self.forget_response()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:  # it would be taken for the next request's reply
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response:
            self._response.feed_end(exc)


def _port_of(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _credentials_for(proxy: httpx.URL) -> Headers:
    credentials = b64encode(f"{proxy.username}:{proxy.password}".encode())
    return [(b"proxy-authorization", b"Basic " + credentials)] if proxy.userinfo else []
