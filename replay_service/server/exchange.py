"""One request: where it is addressed, its body, and plain replies to it."""

import re
from urllib.parse import quote, unquote_to_bytes

from msgspec.structs import replace
from starlette.types import Receive, Scope

from replay_service.agents import ANY_AGENT
from replay_service.dialects import DIALECTS
from replay_service.dialects.base import CallUrl, Dialect, InvalidRequest
from replay_service.matching.query import Pin
from replay_service.recorder.calls import ObservedRequest
from replay_service.secrets import Secrets
from replay_service.server.address import address_of
from replay_service.server.body import Share, read_body
from replay_service.server.limits import Limits
from replay_service.server.metrics import Metrics
from replay_service.server.transport import Headers, Transport
from replay_service.trajectory import OTHER_API

JSON = (b"content-type", b"application/json")
NO_RETRY = (b"x-should-retry", b"false")
BODY_WATCHER = "replay_service.body_watcher"  # in the scope: a function that is shown each call's body
# Up to this size a body counts as in flight only while it arrives: thousands of such calls may wait for their replies.
_ORDINARY_BODY_BYTES = 1 << 20


def header_value(text: str) -> bytes:
    """Users' text, percent-encoded where a header could not carry it."""
    return quote(text, safe="!#$&'()*+,/:;=?@[]", errors="backslashreplace").encode()


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, transport: Transport, limits: Limits, metrics: Metrics, secrets: Secrets
    ) -> None:
        self.share, self.metrics, self._secrets = Share(limits), metrics, secrets
        self.scope, self._receive, self.transport = scope, receive, transport
        self.address = address_of(scope)
        self.instance: str | None = None  # the id of the recording that it matched, under which it is recorded
        self.headers: dict[str, str] = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self.is_model_call = self.address.dialect is not None and scope.get("method") == "POST"
        self.dialect = self.address.dialect or self.address.counting or self._hinted_dialect()  # that of the answer
        self.api = self.dialect.name if self.is_model_call else OTHER_API  # its label in the metrics

    def _hinted_dialect(self) -> Dialect:
        return next((dialect for dialect in DIALECTS if dialect.vendor.telltale_header in self.headers), DIALECTS[0])

    @property
    def is_telemetry(self) -> bool:
        routes = () if self.address.dialect else ANY_AGENT.telemetry_routes
        return any(re.fullmatch(route, self.address.route) for route in routes)

    @property
    def secrets(self) -> Secrets:
        """Ours, and those that came with this request."""
        return self._secrets.with_call(self.headers, self.scope["query_string"])

    def pin(self) -> Pin:
        address, headers = self.address, self.headers
        attempt = address.attempt or headers.get("x-replay-attempt")
        if attempt and not re.fullmatch(r"[0-9]{1,9}", attempt):
            raise InvalidRequest("the attempt must be a whole number, counted from 0")
        instance = address.instance or _decoded(headers.get("x-replay-instance"))
        return Pin(instance, int(attempt) if attempt else None, address.run or _decoded(headers.get("x-replay-run")))

    async def body(self, limit: int) -> bytes:
        body = await read_body(self.headers, self.transport, self._receive, limit, self.share)
        if len(body) <= _ORDINARY_BODY_BYTES:
            self.share.release()
        if self.is_model_call and (watch := self.scope.get(BODY_WATCHER)):
            watch(body)
        return body

    def observed(self, body: bytes) -> ObservedRequest:
        address, pin = self.address, self.pin()
        return ObservedRequest(
            method=self.scope["method"],
            route=address.route,
            url=CallUrl(address.model, address.action, self.scope["query_string"]),
            dialect=address.dialect if self.is_model_call else None,
            headers=self.headers,
            pin=pin if pin.instance or not self.instance else replace(pin, instance=self.instance),
            body=body,
        )

    async def respond(self, status: int, body: bytes, headers: Headers = ()) -> None:
        await self.transport.respond(status, [JSON, *headers], body)

    async def fail(self, status: int, code: str, message: str, headers: Headers = (NO_RETRY,)) -> None:
        await self.respond(status, self.dialect.error(status, code, self.secrets.only_keys.removed(message)), headers)


def _decoded(value: str | None) -> str | None:
    return unquote_to_bytes(value.encode("latin-1")).decode(errors="replace") if value else None
