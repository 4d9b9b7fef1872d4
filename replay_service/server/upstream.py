"""Sends a call to the upstream, once, and follows its redirects. No cookie is kept.

Each call has a connection of its own. A kept one may be closing just as a call goes out, as llama.cpp's is after each
stream, and then nobody can tell whether the call was taken and is being paid for.
"""

import asyncio
import io
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import lru_cache
from urllib.parse import quote, unquote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from replay_service.dialects.base import InvalidRequest
from replay_service.errors import UserError
from replay_service.server.credentials import KEY_HEADERS, KEY_PARAMETERS, carries
from replay_service.server.exchange import Exchange
from replay_service.server.transport import Headers
from replay_service.settings import Settings

READ_ERRORS = (aiohttp.ClientError, HttpProcessingError)

_HOP_BY_HOP = frozenset(
    {b"connection", b"proxy-connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"}
    | {b"trailer", b"transfer-encoding", b"upgrade", b"content-length", b"content-encoding"}
)
_NOT_SENT = (b"host", b"expect", b"accept-encoding")
_NOT_RETURNED = (b"date", b"alt-svc")  # the second would lead a client elsewhere
# All that a redirect takes to another origin: a gateway's key may be in a header of any name.
_KEYLESS_HEADERS = ("accept", "accept-encoding", "content-type", "user-agent", "anthropic-version", "anthropic-beta")
_DECODED = ("", "identity", "gzip", "deflate", "br", "zstd")
_HEADER_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROLS = re.compile(rb"[\0-\x1f\x7f]")
_ENDS_IN_VERSION = re.compile(rb"/v\d\w*(?:/openai)?$")
# Vertex and gateways have their version further up, and Azure has it in the query.
_IS_WHOLE_BASE = re.compile(rb"^[^?]*/(?:v\d\w*/|deployments/)|[?&]api-version=")
_MOST_REDIRECTS = 20
_HEADER_BYTES = 64 << 10
_TIMEOUT = aiohttp.ClientTimeout(connect=30)  # a reply has none: a model may think for long, and the client has its own
_KEEP_ALIVE_SECONDS = 60  # of silence before a probe. Routers forget a quiet connection, some within minutes


class UpstreamFailed(Exception):
    """The message quotes no URL and no header, since both hold keys."""


def check_urls(settings: Settings) -> tuple[URL, URL | None]:
    """The upstream's, and that of the proxy before it."""
    url = _http_url(settings.upstream or "", "--upstream")
    if url.raw_user or url.raw_password:
        raise UserError("--upstream must not hold a user name or password: use --upstream-api-key")
    return url, _proxy_for(url, settings)


def _http_url(text: str, option: str) -> URL:
    """The errors do not quote the URL, which may hold a key."""
    try:
        url = URL(text)
    except ValueError:
        raise UserError(f"{option} is not a URL") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise UserError(f"{option} must start with http:// or https://")
    return url


def _proxy_for(url: URL, settings: Settings) -> URL | None:
    """aiohttp's own `trust_env` would also send passwords from ~/.netrc, and pass over a proxy that speaks TLS."""
    if settings.upstream_proxy:
        return _http_url(settings.upstream_proxy, "--upstream-proxy")
    proxy = getproxies().get(url.scheme)
    if not proxy or proxy_bypass(f"{url.raw_host}:{url.port}"):
        return None
    return _http_url(proxy if "://" in proxy else f"http://{proxy}", f"{url.scheme.upper()}_PROXY")


def _end_to_end(headers: Headers, dropped: tuple[bytes, ...]) -> Iterator[tuple[bytes, bytes]]:
    """Without ours, and without those that concern one connection, which its `Connection` header may add to."""
    headers = [(name.lower(), value) for name, value in headers]
    named = {word.strip() for name, value in headers if name == b"connection" for word in value.lower().split(b",")}
    unwanted = _HOP_BY_HOP.union(named, dropped)
    for name, value in headers:
        if name not in unwanted and not name.startswith(b"x-replay-") and _HEADER_NAME.fullmatch(name):
            yield name, _CONTROLS.sub(b" ", value).strip()


def headers_of(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    """Those that go on to the client."""
    return list(_end_to_end(response.raw_headers, _NOT_RETURNED))


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # the second is macOS's name for the first
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE_SECONDS)
    return sock


def _cause_of(error: Exception) -> str:
    """Most of aiohttp's own messages hold the URL."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)  # the host, the port and the system's error
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no connection within {_TIMEOUT.connect:g} s"
    return f"its reply is missing, cut short or not valid ({type(error).__name__})"


@lru_cache(maxsize=1)
def _tls_context(*locations: str | None) -> ssl.SSLContext:
    """With the system's certificates, which take longer to read than a test takes to run."""
    return ssl.create_default_context()


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._settings, (self._base, self._proxy) = settings, check_urls(settings)
        self._tls = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    @asynccontextmanager
    async def send(self, exchange: Exchange, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises UpstreamFailed, also while the reply is read."""
        url = URL(f"{self._base.origin()}{self._target(exchange)}", encoded=True)
        headers = [(name.decode(), value.decode(errors="replace")) for name, value in self._headers(exchange)]
        try:
            async with AsyncExitStack() as cleanup:
                session = self._sessions.get(asyncio.get_running_loop())
                session = session or await cleanup.enter_async_context(self._new_session())
                async with await self._last_response(session, exchange.scope["method"], url, headers, body) as response:
                    if ",".join(response.headers.getall("content-encoding", ())).lower() not in _DECODED:
                        raise UpstreamFailed("its reply has an encoding other than gzip, deflate, br or zstd")
                    yield response
        except READ_ERRORS as error:
            raise UpstreamFailed(_cause_of(error)) from None

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[None]:
        """Meanwhile this event loop's calls share a session, and so their DNS answers."""
        loop = asyncio.get_running_loop()
        async with self._new_session() as self._sessions[loop]:
            try:
                yield
            finally:
                del self._sessions[loop]

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._tls, socket_factory=_probing_socket),
            timeout=_TIMEOUT,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "content-type", "user-agent"),
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
        )

    async def _last_response(
        self, session: aiohttp.ClientSession, method: str, url: URL, headers: list[tuple[str, str]], body: bytes
    ) -> aiohttp.ClientResponse:
        """A client would follow a redirect past the recorder, and aiohttp would take most keys along."""
        proxy = self._proxy
        for _ in range(_MOST_REDIRECTS):
            try:
                data = io.BytesIO(body) if body else None
                response = await session.request(
                    method, url, headers=headers, data=data, proxy=proxy, allow_redirects=False
                )
                if response.status // 100 != 3 or response.status == 304 or "location" not in response.headers:
                    return response
                response.close()
                earlier, url = url, url.join(URL(response.headers["location"], encoded=True)).with_user(None)
                if (url.scheme, url.raw_host, url.port) != (earlier.scheme, earlier.raw_host, earlier.port):
                    headers = [header for header in headers if header[0] in _KEYLESS_HEADERS]
                    url, proxy = self._without_keys(url), _proxy_for(url, self._settings)
            except aiohttp.ClientError:  # some of these are ValueErrors too
                raise
            except (ValueError, UserError):
                raise UpstreamFailed(
                    "a header for it, such as the key, or the URL of a redirect is not valid"
                ) from None
            if (response.status == 303 and method != "HEAD") or (response.status in (301, 302) and method == "POST"):
                method, body = "GET", b""
        raise UpstreamFailed("it redirects without end")

    def _without_keys(self, url: URL) -> URL:
        """A redirect often repeats the query."""
        names = {*KEY_PARAMETERS, *self._base.query} - {"api-version"}
        fields = [field for field in url.raw_query_string.split("&") if unquote(field.partition("=")[0]) not in names]
        return URL(f"{url.origin()}{url.raw_path}?{'&'.join(fields)}", encoded=True)

    def _target(self, exchange: Exchange) -> str:
        address = exchange.address
        if ".." in unquote(address.route).split("/"):
            raise InvalidRequest("the path must not hold `..`")
        path, base_query = self._base.raw_path.rstrip("/").encode(), self._base.raw_query_string.encode()
        query = b"&".join(filter(None, [base_query, *self._query_without_our_key(exchange.scope["query_string"])]))
        # OpenAI's clients add no version themselves: the agent's `/v1` only stands for the end of its base URL.
        is_whole = exchange.dialect.vendor.base_path == address.version and _IS_WHOLE_BASE.search(path + b"?" + query)
        if not is_whole and not _ENDS_IN_VERSION.search(path):
            path += address.version.encode()
        return quote(path + address.route.encode("latin-1") + (query and b"?" + query), safe="%/?:@!$&'()*+,;=[]")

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
        for name, value in _end_to_end(exchange.scope["headers"], _NOT_SENT):
            is_own_key = own_key and (value == own_key.encode() or carries(name, value, own_key))
            is_replaced = upstream_key and name in KEY_HEADERS
            if not (is_own_key or is_replaced):
                headers.append((name, value))
        if upstream_key:
            vendor = exchange.dialect.vendor
            in_own_header = vendor.key_header in exchange.headers or not vendor.prefers_bearer
            if in_own_header and "authorization" not in exchange.headers:
                headers.append((vendor.key_header.encode(), upstream_key.encode()))
            else:
                headers.append((b"authorization", b"Bearer " + upstream_key.encode()))
        return headers
