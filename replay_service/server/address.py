"""What a request's path says: the optional prefixes that pin it, and the route after them."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from starlette.types import Scope

from replay_service.dialects import DIALECTS
from replay_service.dialects.base import Dialect

_ADDRESS = re.compile(r"(?:/runs/([^/]+))?(?:/instances/([^/]+))?(?:/attempts/([^/]+))?((?:/v1)*)(/.*|)", re.DOTALL)
_BY_ROUTE = {dialect.route: dialect for dialect in DIALECTS}
_BY_COUNTING_ROUTE = {dialect.counter.route: dialect for dialect in DIALECTS if dialect.counter}


class Address(NamedTuple):
    run: str | None = None
    instance: str | None = None
    attempt: str | None = None
    versioned: bool = False  # the path had `/v1`
    route: str = "/*"  # the rest, still percent-encoded
    dialect: Dialect | None = None  # where the route is a model call's
    counting: Dialect | None = None  # where the route counts a request's tokens


def address_of(scope: Scope) -> Address:
    """From the undecoded path, in which an id's own slashes can be told from the others."""
    mount = scope.get("root_path", "")
    depth = mount.rstrip("/").count("/") if mount and scope["path"].startswith(mount) else 0
    return _parsed(scope.get("raw_path") or quote(scope["path"]).encode(), depth)


@lru_cache(maxsize=4096)
def _parsed(raw_path: bytes, mount_depth: int) -> Address:
    path = raw_path.decode("latin-1").partition("?")[0]
    found = _ADDRESS.fullmatch("/" + "/".join(path.split("/")[mount_depth + 1 :]) if mount_depth else path)
    if found is None:
        return Address()
    run, instance, attempt = (value and unquote(value) for value in found.group(1, 2, 3))
    route = "/" + found[5].strip("/")
    return Address(
        run=run,
        instance=instance,
        attempt=attempt,
        versioned=bool(found[4]),
        route=route,
        dialect=_BY_ROUTE.get(route),
        counting=_BY_COUNTING_ROUTE.get(route),
    )
