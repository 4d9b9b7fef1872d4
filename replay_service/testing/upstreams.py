"""Where each API's calls go while a test records, and the guard that keeps the test itself from going there."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.server.access import is_loopback
from replay_service.testing.listener import is_our_thread

Place = tuple[str, int]  # a host and a port

_OPENAI = "https://api.openai.com/v1"
_SDK_DEFAULTS = {
    "chat": _OPENAI,
    "responses": _OPENAI,
    "messages": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
_OPENAI_APIS = ("chat", "responses")
_APIS_NAMED = {"openai": _OPENAI_APIS, "anthropic": ("messages",), **{api: (api,) for api in _SDK_DEFAULTS}}

_displaced: dict[tuple[str, str], str] = {}  # by a variable and a value that we gave it: the value that it had
_guards: list[tuple[set[Place], list[str]]] = []


def remember_displaced(variables: Mapping[str, str]) -> None:
    """A second service must not take the first one's address or placeholder for the user's own."""
    _displaced.update({(name, value): users_value(name) for name, value in variables.items() if value})


def users_value(name: str) -> str:
    value = os.environ.get(name, "")
    return _displaced.get((name, value), value)


def named_upstreams(upstream: object) -> dict[str, str]:
    """By API, as far as `upstream=` says."""
    if isinstance(upstream, Mapping):
        if unknown := upstream.keys() - _APIS_NAMED.keys():
            raise UserError(f"upstream= knows {', '.join(_APIS_NAMED)}, and not {min(map(repr, unknown))}")
        own = {api: str(upstream[name]) for name, apis in _APIS_NAMED.items() if name in upstream for api in apis}
        # One of OpenAI's two APIs stands for both, since they have one key.
        return {api: own[other] for api in _OPENAI_APIS for other in _OPENAI_APIS if other in own} | own
    if upstream is None:
        return {}
    url = str(upstream)
    vendors_own = [api for api, default in _SDK_DEFAULTS.items() if place_of(default)[0] == place_of(url)[0]]
    if vendors_own and urlsplit(url).path.rstrip("/").endswith("/openai"):
        return dict.fromkeys(_OPENAI_APIS, url)
    if vendors_own == ["messages"] and urlsplit(url).path.strip("/"):  # which vendor's key would go there?
        raise UserError('with /v1, say which API is meant: upstream={"anthropic": URL} or {"openai": URL}')
    return dict.fromkeys(vendors_own or _SDK_DEFAULTS, url)


def default_upstreams() -> dict[str, str]:
    """By API, the address that its SDK would have used."""
    return {
        dialect.name: next(filter(None, map(users_value, dialect.vendor.url_variables)), _SDK_DEFAULTS[dialect.name])
        for dialect in DIALECTS
    }


def places_of(upstreams: Mapping[str, str]) -> set[Place]:
    """With the vendors' own, where a client with its own address would go."""
    return {place_of(url) for urls in (upstreams, default_upstreams(), _SDK_DEFAULTS) for url in urls.values()}


def place_of(url: str) -> Place:
    try:
        parts = urlsplit(url)
        return _place(parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443))
    except ValueError:
        raise UserError("an upstream is not a URL") from None


@contextmanager
def guarding(places: set[Place], reached: list[str]) -> Iterator[None]:
    """Meanwhile Python's sockets cannot connect to `places`, and each attempt is added to `reached`."""
    _install_hook()
    _guards.append(guard := (places, reached))
    try:
        yield
    finally:
        _guards[:] = [other for other in _guards if other is not guard]


@cache
def _install_hook() -> None:
    sys.addaudithook(_refuse_upstreams)


def _refuse_upstreams(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("socket.getaddrinfo", "socket.connect") or not _guards or is_our_thread():
        return
    address = arguments if event == "socket.getaddrinfo" else arguments[1]
    if isinstance(address, tuple) and address[0] and str(address[1]).isdecimal():
        name = address[0].decode("latin-1") if isinstance(address[0], bytes) else str(address[0])
        place, shown = _place(name, int(address[1])), f"{name}:{address[1]}"
        tripped = [reached for places, reached in _guards if place in places]
        for reached in tripped:
            reached.append(shown)
        if tripped:
            raise PermissionError(f"replay-service: this test may not connect to {shown}")


def _place(host: str, port: int) -> Place:
    host = host.lower().rstrip(".")
    return "localhost" if is_loopback(host) else host, port
