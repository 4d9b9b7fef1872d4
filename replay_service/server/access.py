"""Who may use the service: whoever has its key. Without a key, anyone but a web page of another site."""

import ipaddress
import re
from urllib.parse import parse_qsl

from starlette.types import Scope

from replay_service.dialects.base import InvalidRequest
from replay_service.errors import UserError
from replay_service.server.credentials import presents
from replay_service.settings import Settings

_OPEN_PAGES = ("/health", "/healthz", "/readyz", "/metrics")
_PORT = re.compile(r":\d*$")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_listening(settings: Settings, address: str) -> None:
    """Any field of the upstream's query but the version may be a key too."""
    if settings.upstream and not settings.api_key and not is_loopback(address):
        in_query = {name for name, _ in parse_qsl(settings.upstream.partition("?")[2])} - {"api-version"}
        if settings.upstream_api_key or in_query:
            key = "--upstream-api-key" if settings.upstream_api_key else "a key in the query of --upstream"
            raise UserError(f"listening on {address} needs --api-key: whoever reaches this port could spend {key}")


class Access:
    def __init__(self, settings: Settings, listening_on: str | None) -> None:
        """`listening_on` is None under a server that is not ours."""
        self._key, self._own_name, self._listening_on = settings.api_key, settings.host.lower(), listening_on

    def refusal(self, scope: Scope, is_page: bool) -> InvalidRequest | None:
        """A page is one of our own routes. All else is a call, which may be relayed with the upstream's key."""
        if is_page and scope["path"].removeprefix(scope.get("root_path", "")) in _OPEN_PAGES:
            return None
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if self._key and not presents(scope, self._key):
            return InvalidRequest("the API key is missing or wrong: send it as Bearer or as x-api-key", 401)
        # A browser that was once given the key as a password adds it to any site's requests.
        if self._key and not headers.get(b"authorization", b"").lower().startswith(b"basic "):
            return None
        if _is_from_another_site(headers, is_page):
            return InvalidRequest("a web page of another origin must send the key that --api-key sets", 403)
        # A site can point its own name at loopback, and is then of the same origin. Agents may use any name.
        is_browser = b"origin" in headers or (
            scope.get("method") != "POST" and headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        )
        if not self._key and (is_page or is_browser) and self._is_foreign_host(scope, headers.get(b"host", b"")):
            return InvalidRequest("open this as localhost or 127.0.0.1: another host name needs --api-key", 403)
        return None

    def _is_foreign_host(self, scope: Scope, host: bytes) -> bool:
        name = _PORT.sub("", host.decode("latin-1").lower()).strip("[]")
        address = self._listening_on or (scope.get("server") or ("",))[0]
        return is_loopback(address) and name not in ("", self._own_name) and not is_loopback(name)


def _is_from_another_site(headers: dict[bytes, bytes], is_page: bool) -> bool:
    """An image or a link names no origin. A link may lead to a page, since its site cannot read that."""
    if (origin := headers.get(b"origin")) is not None:
        return origin.lower() not in [
            scheme + headers.get(b"host", b"").lower() for scheme in (b"http://", b"https://")
        ]
    return not is_page and headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
