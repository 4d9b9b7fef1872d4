"""Connections to the one upstream. It follows no redirect, keeps no cookie and uses no proxy from the environment."""

import asyncio
import re
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import lru_cache
from urllib.parse import unquote

import httpx

from replay_service.dialects.base import InvalidRequest
from replay_service.errors import UserError
from replay_service.server.credentials import KEY_HEADERS, KEY_PARAMETERS, carries
from replay_service.server.exchange import Exchange
from replay_service.server.upstream_connection import ClosedUnanswered, Connection, Response
from replay_service.settings import Settings

HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te", b"trailer"}
    | {b"transfer-encoding", b"upgrade", b"content-length", b"content-encoding"}
)
_NOT_PASSED_ON = HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
_ENDS_IN_VERSION = re.compile(rb"/v\d\w*(?:/openai)?$")
# Vertex and gateways have their version further up, and Azure has it in the query.
_IS_WHOLE_BASE = re.compile(rb"^[^?]*/(?:v\d\w*/|deployments/)|[?&]api-version=")
_MOST_IDLE = 512
_IDLE_SECONDS = 5.0  # after which a connection is not used again: a router may have forgotten it
_CROSSING_SECONDS = 1.0  # a kept connection that closes this soon after a request was closing already


def check_urls(settings: Settings) -> None:
    if _http_url(settings.upstream or "", "--upstream").userinfo:
        raise UserError("--upstream must not hold a user name or password: use --upstream-api-key")
    if settings.upstream_proxy:
        _http_url(settings.upstream_proxy, "--upstream-proxy")


def _http_url(text: str, option: str) -> httpx.URL:
    """The errors do not quote the URL, which may hold a key."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise UserError(f"{option} is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{option} must start with http:// or https://")
    return url


def _trusting_context() -> ssl.SSLContext:
    """httpx's certificates, and the system's, where a company puts its own."""
    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context


@lru_cache(maxsize=256)
def _escaped(target: bytes) -> bytes:
    try:
        return httpx.URL("http://upstream").copy_with(raw_path=target).raw_path
    except (httpx.InvalidURL, UnicodeError):
        raise InvalidRequest("the path or the query is not valid in a URL") from None


class Upstream:
    def __init__(self, url: str, settings: Settings) -> None:
        self._base = httpx.URL(url)
        self._settings = settings
        self._proxy = httpx.URL(settings.upstream_proxy) if settings.upstream_proxy else None
        needs_tls = any(each and each.scheme == "https" for each in (self._base, self._proxy))
        self._tls = _trusting_context() if needs_tls else None
        self._idle: deque[tuple[float, Connection]] = deque()  # each with the time since when, the latest last
        self._pooling_loop: asyncio.AbstractEventLoop | None = None

    @asynccontextmanager
    async def send(self, exchange: Exchange, body: bytes) -> AsyncIterator[Response]:
        """Raises UpstreamFailed."""
        request = exchange.scope["method"], self._target(exchange), self._headers(exchange), body
        connection, response, started = self._take_idle(), None, time.monotonic()
        try:
            if connection:
                try:
                    response = await connection.request(*request)
                except ClosedUnanswered:  # llama.cpp closes its socket after each stream, without a word
                    if time.monotonic() - started > _CROSSING_SECONDS:
                        raise
                    connection.close()
            if response is None:
                connection = await Connection.open(self._base, self._proxy, self._tls)
                response = await connection.request(*request)
            yield response
        finally:
            if connection:
                self._put_back(connection)

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[None]:
        """A connection belongs to its event loop, so it is kept only for one whose end we hear of."""
        self._pooling_loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            self._pooling_loop = None
            while self._idle:
                self._idle.pop()[1].close()

    def _take_idle(self) -> Connection | None:
        if asyncio.get_running_loop() is not self._pooling_loop:
            return None
        while self._idle and time.monotonic() - self._idle[0][0] > _IDLE_SECONDS:
            self._idle.popleft()[1].close()
        while self._idle:
            if (connection := self._idle.pop()[1]).is_open:
                return connection
        return None

    def _put_back(self, connection: Connection) -> None:
        if connection.is_reusable and asyncio.get_running_loop() is self._pooling_loop and len(self._idle) < _MOST_IDLE:
            connection.forget_response()
            self._idle.append((time.monotonic(), connection))
        else:
            connection.close()

    def _target(self, exchange: Exchange) -> bytes:
        address = exchange.address
        if ".." in unquote(address.route).split("/"):
            raise InvalidRequest("the path must not hold `..`")
        path, _, base_query = self._base.raw_path.partition(b"?")
        path = path.rstrip(b"/")
        query = b"&".join(filter(None, [base_query, *self._query_without_our_key(exchange.scope["query_string"])]))
        # OpenAI's clients add no version themselves: the agent's `/v1` only stands for the end of its base URL.
        is_whole = exchange.dialect.vendor.base_path == address.version and _IS_WHOLE_BASE.search(path + b"?" + query)
        if not is_whole and not _ENDS_IN_VERSION.search(path):
            path += address.version.encode()
        return _escaped(path + address.route.encode("latin-1") + (query and b"?" + query))

    def _query_without_our_key(self, query: bytes) -> Iterator[bytes]:
        for field in query.split(b"&"):
            name, _, value = field.decode("latin-1").partition("=")
            if name not in KEY_PARAMETERS or not (
                self._settings.upstream_api_key or unquote(value) == self._settings.api_key
            ):
                yield field

    def _headers(self, exchange: Exchange) -> list[tuple[bytes, bytes]]:
        own_key, upstream_key = self._settings.api_key, self._settings.upstream_api_key
        headers = [(b"accept-encoding", b"identity")]  # compression would hold tokens back
        for name, value in exchange.scope["headers"]:
            is_own_key = own_key and (value == own_key.encode() or carries(name, value, own_key))
            is_replaced = upstream_key and name in KEY_HEADERS
            if not (name in _NOT_PASSED_ON or name.startswith(b"x-replay-") or is_own_key or is_replaced):
                headers.append((name, value))
        if upstream_key:
            vendor = exchange.dialect.vendor
            in_own_header = vendor.key_header in exchange.headers or not vendor.prefers_bearer
            if in_own_header and "authorization" not in exchange.headers:
                headers.append((vendor.key_header.encode(), upstream_key.encode()))
            else:
                headers.append((b"authorization", b"Bearer " + upstream_key.encode()))
        return headers
