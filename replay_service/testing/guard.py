"""Keeps a test's own process from connecting to an upstream, past the service."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, Self
from urllib.parse import urlsplit

import uvloop

from replay_service.errors import UserError
from replay_service.server.access import is_loopback
from replay_service.testing.listener import is_our_thread

Place = tuple[str, int]  # a host and a port

_guards: set["Guard"] = set()


class Guard:
    """Within its `with` block, a connection to one of `places` is refused, and noted in `reached`."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.places = set(places)
        self.reached: list[str] = []

    def __enter__(self) -> Self:
        _install_hooks()
        _guards.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        _guards.remove(self)


def place_of(url: str) -> Place:
    try:
        parts = urlsplit(url)
        return _place(parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443))
    except ValueError:
        raise UserError("an upstream is not a URL") from None


def _place(host: str, port: int) -> Place:
    host = host.lower().rstrip(".")
    return "localhost" if is_loopback(host) else host, port


def _check(host: object, port: object) -> None:
    if not (_guards and host and str(port).isdecimal()) or is_our_thread():
        return
    name = host.decode("latin-1") if isinstance(host, bytes) else str(host)
    if tripped := [guard for guard in list(_guards) if _place(name, int(str(port))) in guard.places]:
        for guard in tripped:
            guard.reached.append(f"{name}:{port}")
        raise PermissionError(f"replay-service: this test may not connect to {name}:{port}")


@cache
def _install_hooks() -> None:
    """Python's sockets tell an audit hook what they do. uvloop has sockets of its own."""
    loop: Any = uvloop.Loop
    look_up, connect = loop.getaddrinfo, loop.create_connection

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo":
            _check(*arguments[:2])
        elif event == "socket.connect" and isinstance(arguments[1], tuple) and arguments[1][1:]:
            _check(*arguments[1][:2])

    async def getaddrinfo(self: Any, host: Any, port: Any, **others: Any) -> Any:
        _check(host, port)
        return await look_up(self, host, port, **others)

    async def create_connection(
        self: Any, protocol_factory: Any, host: Any = None, port: Any = None, **others: Any
    ) -> Any:
        _check(host, port)
        return await connect(self, protocol_factory, host, port, **others)

    sys.addaudithook(audit)
    loop.getaddrinfo, loop.create_connection = getaddrinfo, create_connection
