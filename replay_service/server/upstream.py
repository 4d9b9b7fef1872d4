"""Connections to the one upstream. It follows no redirect, keeps no cookie and uses no proxy from the environment."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote

import httpx

from replay_service.dialects.base import InvalidRequest
from replay_service.errors import UserError
from replay_service.server.credentials import KEY_HEADERS, carries
from replay_service.server.exchange import Exchange
from replay_service.settings import Settings

HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te", b"trailer"}
    | {b"transfer-encoding", b"upgrade", b"content-length", b"content-encoding"}
)
_NOT_PASSED_ON = HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
_ENDS_IN_VERSION = re.compile(rb"/v\d\w*(?:/openai)?$")
_TIMEOUTS = httpx.Timeout(None, connect=30).as_dict()  # a model may think for long, and the client has its own limit
_MOST_IDLE = 512


def base_url(text: str) -> httpx.URL:
    """The errors do not quote the URL, which may hold a key."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise UserError("--upstream is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("--upstream must start with http:// or https://")
    if url.userinfo:
        raise UserError("--upstream must not hold a user name or password: use --upstream-api-key")
    return url


class Upstream:
    def __init__(self, url: str, settings: Settings) -> None:
        self._base = base_url(url)
        self._settings = settings
        self._tls = httpx.create_ssl_context()
        # One connection each: httpx's own pool scans all its connections for every request.
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._pooling_loop: asyncio.AbstractEventLoop | None = None

    @asynccontextmanager
    async def send(self, exchange: Exchange, body: bytes) -> AsyncIterator[httpx.Response]:
        method, timeouts = exchange.scope["method"], {"timeout": _TIMEOUTS}
        request = httpx.Request(
            method, self._url(exchange), headers=self._headers(exchange), content=body, extensions=timeouts
        )
        pooling = asyncio.get_running_loop() is self._pooling_loop
        transport = self._idle.pop() if pooling and self._idle else httpx.AsyncHTTPTransport(verify=self._tls)
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            if pooling and len(self._idle) < _MOST_IDLE:
                self._idle.append(transport)
            else:
                await transport.aclose()

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[None]:
        """A connection belongs to its event loop, so it is kept only for one whose end we hear of."""
        self._pooling_loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            self._pooling_loop = None
            while self._idle:
                await self._idle.pop().aclose()

    def _url(self, exchange: Exchange) -> httpx.URL:
        address = exchange.address
        if ".." in unquote(address.route).split("/"):
            raise InvalidRequest("the path must not hold `..`")
        path, _, base_query = self._base.raw_path.partition(b"?")
        path = path.rstrip(b"/")
        if address.versioned and not _ENDS_IN_VERSION.search(path):
            path += b"/v1"
        query = b"&".join(filter(None, [base_query, exchange.scope["query_string"]]))
        try:
            return self._base.copy_with(raw_path=path + address.route.encode("latin-1") + (query and b"?" + query))
        except (httpx.InvalidURL, UnicodeError):
            raise InvalidRequest("the path or the query is not valid in a URL") from None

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
