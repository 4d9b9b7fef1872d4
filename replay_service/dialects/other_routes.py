"""Calls on routes that no dialect knows, such as embeddings. Each is found again by its method, path and body."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, urlencode

from replay_service import jsontext
from replay_service.dialects.base import Request, without
from replay_service.dialects.fields import CARRIAGE
from replay_service.identity import History
from replay_service.secrets import REDACTED
from replay_service.trajectory import OTHER_API, Message

_STORED_OBJECTS = re.compile(r"/(?:responses|conversations)/")
_NOT_PART_OF_THE_CALL = re.compile(  # in the query: credentials and the API's version
    r"(?:key|(?<!page)(?<!page_)token|secret|password|signature|version)$|^(?:sig|code|auth|authorization)$",
    re.IGNORECASE,
)
_BOUNDARY = re.compile(r'boundary="?([^";]+)')


def needs_recording(method: str, route: str) -> bool:
    """Whether the agent depends on the answer. Agents also probe for servers' own pages, and go on without."""
    return method == "POST" or _STORED_OBJECTS.search(route) is not None


def parse(method: str, route: str, query: bytes, headers: Mapping[str, str], body: bytes) -> Request:
    """The whole call as one message, so that it is matched as any other request is."""
    fields = sorted(field for field in parse_qsl(query.decode("latin-1")) if not _NOT_PART_OF_THE_CALL.search(field[0]))
    line = f"{method} {route}{'?' * bool(fields)}{urlencode(fields).replace(quote(REDACTED), REDACTED)}"
    history = History.of([Message("user", f"{line}\n{_content(headers, body)}")])
    return Request(api=OTHER_API, history=history)


def _content(headers: Mapping[str, str], body: bytes) -> str:
    try:
        value = jsontext.loads(body)
    except ValueError:
        if boundary := _BOUNDARY.search(headers.get("content-type", "")):  # it is drawn anew for each request
            body = body.replace(boundary[1].encode("latin-1"), b"")
        return f"sha256:{jsontext.short_hash(body)}" if body else ""
    return jsontext.abridged(
        without(value, *(name for name in CARRIAGE if name != "stream")) if isinstance(value, dict) else value
    )
