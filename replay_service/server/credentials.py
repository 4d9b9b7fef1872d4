"""Checks our own API key."""

import base64
import binascii
import hmac
from collections.abc import Collection
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from replay_service.dialects import DIALECTS

KEY_HEADERS = frozenset({b"authorization", *(dialect.vendor.key_header.encode() for dialect in DIALECTS)})
KEY_PARAMETERS = frozenset(filter(None, (dialect.vendor.key_parameter for dialect in DIALECTS)))


def carries(name: bytes, value: bytes, key: str) -> bool:
    """Whether this header presents `key`: as Bearer, in a vendor's own header, or as a browser's Basic password."""
    if name == b"authorization":
        scheme, _, value = value.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                value = base64.b64decode(value).partition(b":")[2]
            except binascii.Error:
                return False
        elif scheme.lower() != b"bearer":
            return False
    return name in KEY_HEADERS and hmac.compare_digest(value.strip(), key.encode())


class RequireKey:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, key: str, open_paths: Collection[str], refuse: ASGIApp) -> None:
        self._app, self._key, self._open_paths, self._refuse = app, key, open_paths, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app if scope["type"] == "lifespan" or self._admits(scope) else self._refuse)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths:
            return True
        in_query = parse_qsl(scope["query_string"].decode("latin-1"))
        if any(
            name in KEY_PARAMETERS and hmac.compare_digest(value.encode(), self._key.encode())
            for name, value in in_query
        ):
            return True
        return any(carries(name, value, self._key) for name, value in scope["headers"] if name in KEY_HEADERS)
