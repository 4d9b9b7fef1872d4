"""What a request's path says: the optional prefixes that pin it, and the route after them."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from starlette.types import Scope

from replay_service.dialects import DIALECTS
from replay_service.dialects.base import Dialect

_ADDRESS = re.compile(
    r"(?:/runs/([^/]+))?(?:/instances/([^/]+))?(?:/attempts/([^/]+))?(/v1(?:alpha|beta)?\d*)*(/.*|)", re.DOTALL
)


class Address(NamedTuple):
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
    """From the undecoded path, in which an id's own slashes can be told from the others."""
    mount = scope.get("root_path", "")
    depth = mount.rstrip("/").count("/") if mount and scope["path"].startswith(mount) else 0
    path = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1").partition("?")[0]
    found = _ADDRESS.fullmatch("/" + "/".join(path.split("/")[depth + 1 :]) if depth else path)
    if found is None:
        return Address()
    run, instance, attempt = (value and unquote(value) for value in found.group(1, 2, 3))
    route = "/" + found[5].strip("/")
    calls = [(dialect, dialect.route.fullmatch(route)) for dialect in DIALECTS]
    counts = [(dialect, dialect.counter.route.fullmatch(route)) for dialect in DIALECTS if dialect.counter]
    dialect, counting = (next((dialect for dialect, match in tried if match), None) for tried in (calls, counts))
    named = next((match.groupdict() for _, match in [*calls, *counts] if match), {})
    return Address(
        run=run,
        instance=instance,
        attempt=attempt,
        version=found[4] or "",
        route=route,
        dialect=dialect,
        counting=counting,
        model=named.get("model") and unquote(named["model"]),
        action=named.get("action"),
    )
