"""What a request's path says: the optional prefixes that pin it, and the route after them."""

import re
from urllib.parse import quote, unquote

from msgspec import Struct
from starlette.types import Scope

from replay_service.dialects import DIALECTS
from replay_service.dialects.base import Dialect

_SCOPE_KEY = "replay_service.address"
_ADDRESS = re.compile(
    r"(?:/runs/([^/]+))?(?:/instances/([^/]+))?(?:/attempts/([^/]+))?(/v1(?:alpha|beta)?\d*)*(/.*|)", re.DOTALL
)
_ROUTES: list[tuple[re.Pattern[str], Dialect | None, Dialect | None]] = [
    *((dialect.route, dialect, None) for dialect in DIALECTS),
    *((dialect.counter.route, None, dialect) for dialect in DIALECTS if dialect.counter),
]


class Address(Struct, frozen=True):
    run: str | None = None
    instance: str | None = None
    attempt: str | None = None
    version: str = ""  # such as `/v1`
    route: str = "/*"  # the rest, still percent-encoded
    dialect: Dialect | None = None  # where the route is a model call's
    counting: Dialect | None = None  # where the route counts a request's tokens
    model: str | None = None  # this and the action, where the route has them
    action: str | None = None


def address_of(scope: Scope) -> Address:
    address: Address = scope.get(_SCOPE_KEY) or scope.setdefault(_SCOPE_KEY, _read(scope))
    return address


def _read(scope: Scope) -> Address:
    """From the undecoded path, in which an id's own slashes can be told from the others."""
    mount = scope.get("root_path", "")
    depth = mount.rstrip("/").count("/") if mount and scope["path"].startswith(mount) else 0
    path = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1").partition("?")[0]
    found = _ADDRESS.fullmatch("/" + "/".join(path.split("/")[depth + 1 :]) if depth else path)
    if found is None:
        return Address()
    run, instance, attempt = [value and unquote(value) for value in found.group(1, 2, 3)]
    route = "/" + found[5].strip("/")
    pinned = run, instance, attempt, found[4] or "", route
    for pattern, dialect, counting in _ROUTES:
        if match := pattern.fullmatch(route):
            named = match.groupdict()
            model = named.get("model")
            return Address(*pinned, dialect, counting, model and unquote(model), named.get("action"))
    return Address(*pinned)
