"""One request: where it is addressed, its body, and plain replies to it."""

import asyncio
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from starlette.types import Receive, Scope, Send

from replay_service.dialects import DIALECTS, chat, messages
from replay_service.dialects.base import Dialect, InvalidRequest
from replay_service.matching.outcome import Pin
from replay_service.server.connection import SCOPE_KEY, Connection

Headers = Sequence[tuple[bytes, bytes]]

JSON = b"application/json"
NO_RETRY = (b"x-should-retry", b"false")
_ADDRESS = re.compile(r"(?:/runs/([^/]+))?(?:/instances/([^/]+))?(?:/attempts/([^/]+))?((?:/v1)*)(/.*|)", re.DOTALL)
_BY_ROUTE = {dialect.route: dialect for dialect in DIALECTS}
_INFLATE_STEP = 1 << 20


class ClientGone(Exception):
    pass


class Address(NamedTuple):
    run: str | None
    instance: str | None
    attempt: str | None
    versioned: bool  # the path had `/v1`
    route: str  # the rest, still percent-encoded
    dialect: Dialect | None  # where the route is a model call's


@lru_cache(maxsize=4096)
def address_of(raw_path: bytes) -> Address:
    found = _ADDRESS.fullmatch(raw_path.decode("latin-1"))
    if found is None:
        return Address(None, None, None, False, "/*", None)
    run, instance, attempt = (value and unquote(value) for value in found.group(1, 2, 3))
    route = "/" + found[5].strip("/")
    return Address(run, instance, attempt, bool(found[4]), route, _BY_ROUTE.get(route))


@lru_cache(maxsize=4096)
def header_value(text: str) -> bytes:
    """Users' text, percent-encoded where a header could not carry it."""
    return quote(text, safe="!#$&'()*+,/:;=?@[]", errors="backslashreplace").encode()


class Exchange:
    __slots__ = ("address", "connection", "headers", "receive", "scope", "send")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.receive, self.send = scope, receive, send
        self.address = address_of(scope["raw_path"])
        self.headers: dict[str, str] = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self.connection: Connection = scope.pop(SCOPE_KEY)  # left in, it would be a reference cycle

    @property
    def dialect(self) -> Dialect:
        """The API in whose shape this request is answered."""
        is_anthropic = self.address.route.startswith(messages.DIALECT.route) or "anthropic-version" in self.headers
        return self.address.dialect or (messages.DIALECT if is_anthropic else chat.DIALECT)

    def pin(self) -> Pin:
        address, headers = self.address, self.headers
        attempt = address.attempt or headers.get("x-replay-attempt")
        if attempt and not re.fullmatch(r"[0-9]{1,9}", attempt):
            raise InvalidRequest("the attempt must be a whole number, counted from 0")
        instance = address.instance or _decoded(headers.get("x-replay-instance"))
        return Pin(instance, int(attempt) if attempt else None, address.run or _decoded(headers.get("x-replay-run")))

    async def body(self, limit: int) -> bytes:
        """The body, inflated. Reading stops as soon as it is known to pass `limit`."""
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "x-gzip", "deflate"):
            raise InvalidRequest("the only content encodings read here are gzip and deflate", 415)
        if encoding == "identity" and (whole := self.connection.take_whole_body()) is not None:
            if len(whole) > limit:
                raise _too_large(limit)
            return whole
        inflater = None if encoding == "identity" else _Inflater(limit)
        chunks, size, more = [], 0, True
        while more:
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientGone
            chunk, more = message["body"], message["more_body"]
            size += len(chunk)
            if size > limit:
                raise _too_large(limit)
            chunks.append(await inflater.feed(chunk, more) if inflater else chunk)
        return b"".join(chunks)

    async def start(self, status: int, headers: Headers) -> None:
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    def respond(self, status: int, body: bytes, headers: Headers = (), content_type: bytes = JSON) -> None:
        self.connection.respond(status, [(b"content-type", content_type), *headers], body)

    def fail(self, status: int, code: str, message: str, headers: Headers = (NO_RETRY,)) -> None:
        self.respond(status, self.dialect.error(status, code, message), headers)


def _decoded(value: str | None) -> str | None:
    return unquote_to_bytes(value.encode("latin-1")).decode(errors="replace") if value else None


def _too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(f"the body is larger than {limit} bytes, the limit that --max-body-bytes sets", 413)


class _Inflater:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)

    async def feed(self, data: bytes, more: bool) -> bytes:
        pieces = []
        while data:
            if self._stream.eof:  # gzip allows one member after another
                self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                pieces.append(self._stream.decompress(data, _INFLATE_STEP))
            except zlib.error as error:
                raise InvalidRequest(f"the body cannot be inflated: {error}") from None
            self._size += len(pieces[-1])
            if self._size > self._limit:
                raise _too_large(self._limit)
            if data := self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail:
                await asyncio.sleep(0)  # other streams' tokens are due meanwhile
        if not more and not self._stream.eof:
            raise InvalidRequest("the compressed body ends early")
        return b"".join(pieces)
