"""Takes each request of a model API to the replayer or the proxy, and refuses what neither can answer."""

import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import unquote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from replay_service import jsontext
from replay_service.dialects import DIALECTS, other_routes
from replay_service.dialects.base import InvalidRequest
from replay_service.matching.counts import CountsUnreachable
from replay_service.server.body import ClientGone
from replay_service.server.exchange import NO_RETRY, Exchange
from replay_service.server.replay import Replayer
from replay_service.server.service import Worker
from replay_service.server.transport import SCOPE_KEY, AsgiTransport
from replay_service.server.vllm_routes import VllmRoutes

if TYPE_CHECKING:
    from replay_service.server.proxy import Proxy

_INVALID_CODES = {
    401: "invalid_api_key",
    403: "forbidden",
    408: "request_timeout",
    413: "request_too_large",
    415: "unsupported_encoding",
    503: "overloaded",
}
_FORWARDED = [(b"x-replay-outcome", b"forwarded")]
_MODELS = re.compile(r"(?:/openai(?:/v1)?)?/models(?:/(.+))?")
_USE_HTTP = 426, "websocket_unsupported", "use HTTP"


class CallHandler:
    """An ASGI app."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._service = worker.service
        self._vllm = VllmRoutes(worker.service.settings, worker.service.engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchange(self._answer, scope, receive, send)

    async def refuse(self, error: InvalidRequest, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchange(lambda exchange: self._refuse(exchange, error), scope, receive, send)

    async def _exchange(
        self, answer: Callable[[Exchange], Awaitable[None]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if transport := scope.pop(SCOPE_KEY, None):  # left in, it would be a reference cycle
            await answer(
                Exchange(scope, receive, transport, self._worker.limits, self._service.metrics, self._service.secrets)
            )
        elif scope["type"] == "websocket":
            await _decline(WebSocket(scope, receive, send))
        else:
            with AsgiTransport(scope, receive, send, self._service.settings.send_timeout) as transport:
                await answer(
                    Exchange(
                        scope, receive, transport, self._worker.limits, self._service.metrics, self._service.secrets
                    )
                )

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if self._worker.replayer and exchange.is_model_call:
                await self._worker.replayer.answer(exchange)
            else:
                await self._answer_other(exchange)
        except InvalidRequest as error:
            await self._refuse(exchange, error)
        except CountsUnreachable as error:
            self._service.metrics.count("deal_failures")
            await exchange.fail(503, "deals_unreachable", str(error), [(b"retry-after", b"1")])
        except RecursionError:
            await self._refuse(exchange, InvalidRequest("the body is nested too deeply"))
        except ClientGone:
            pass
        finally:
            exchange.share.release()

    async def _refuse(self, exchange: Exchange, error: InvalidRequest) -> None:
        if exchange.is_model_call:
            self._service.metrics.count("requests", exchange.dialect.name, "invalid")
            if self._service.ledger:
                self._service.ledger.refusals.append(exchange.secrets.removed(str(error)))
        headers = [(b"retry-after", b"1") if error.status == 503 else NO_RETRY]
        if error.status == 408:
            headers = [(b"connection", b"close")]
        if error.status in (413, 503):
            self._worker.limits.note_refusal("body" if error.status == 413 else "bodies_in_flight", str(error))
        if error.status == 401:  # a browser then asks for the key, as the password
            headers.append((b"www-authenticate", b'Basic realm="replay-service"'))
        await exchange.fail(error.status, _INVALID_CODES.get(error.status, "invalid_request"), str(error), headers)

    async def _answer_other(self, exchange: Exchange) -> None:
        replayer, address = self._worker.replayer, exchange.address
        if exchange.headers.get("upgrade", "").lower() == "websocket":
            await exchange.fail(*_USE_HTTP, [NO_RETRY, (b"connection", b"close")])  # the parser has stopped
        elif self._worker.proxy and not replayer:
            await self._relay(exchange, self._worker.proxy)
        elif address.dialect:
            await exchange.fail(405, "method_not_allowed", "use POST", [NO_RETRY, (b"allow", b"POST")])
        elif replayer and not exchange.is_telemetry:
            await self._replay_other(exchange, replayer)
        else:
            await _refuse_route(exchange)

    async def _replay_other(self, exchange: Exchange, replayer: Replayer) -> None:
        """As it was recorded. Without a recording, we can still count tokens and list models ourselves."""
        address, body = exchange.address, await exchange.body(self._service.settings.max_body_bytes)
        if address.route in self._vllm.own or address.route in self._vllm.unless_recorded:
            if address.route in self._vllm.own or not await replayer.answer_if_recorded(exchange, body):
                await exchange.respond(200, await self._vllm.answer(exchange.scope["method"], address.route, body))
        elif _is_other_call(exchange):
            await replayer.answer(exchange, body)
        elif await replayer.answer_if_recorded(exchange, body):
            pass
        elif exchange.scope["method"] == "POST" and address.counting and address.counting.counter:
            await exchange.respond(200, address.counting.counter.render(await replayer.count_tokens(exchange, body)))
        elif exchange.scope["method"] == "GET" and (found := _MODELS.fullmatch(address.route)):
            await exchange.respond(200, jsontext.dumps(_model(unquote(found[1])) if found[1] else self._models()))
        else:
            await _refuse_route(exchange)

    async def _relay(self, exchange: Exchange, proxy: "Proxy") -> None:
        metrics = self._service.metrics
        exchange.pin()  # a bad one is refused before the upstream is paid
        body = await exchange.body(self._service.settings.max_body_bytes)
        if not (exchange.is_model_call or _is_other_call(exchange)):
            await proxy.relay(exchange, body)
            return
        arrival = time.monotonic()
        metrics.count("requests", exchange.api, "forwarded")
        metrics.add_streams(1)
        try:
            await proxy.relay(exchange, body, _FORWARDED)
        finally:
            metrics.add_streams(-1)
            metrics.observe("request_duration_seconds", time.monotonic() - arrival)

    def _models(self) -> dict[str, object]:
        names = (self._service.catalog.models() if self._service.catalog else []) or ["replay"]
        listed = {dialect.vendor.model_list_field: list(map(_model, names)) for dialect in DIALECTS}
        return {"object": "list", **listed, "has_more": False, "first_id": names[0], "last_id": names[-1]}


def _model(name: str) -> dict[str, object]:
    """With the fields that each vendor's SDK needs."""
    return {field: value for dialect in DIALECTS for field, value in dialect.vendor.model_fields(name).items()}


def _is_other_call(exchange: Exchange) -> bool:
    """Whether it is a call on a route that we do not know, and that only a recording or the upstream can answer."""
    is_needed = other_routes.needs_recording(exchange.scope["method"], exchange.address.route)
    return is_needed and not exchange.is_telemetry and not exchange.address.counting


async def _refuse_route(exchange: Exchange) -> None:
    route = f"{exchange.scope['method']} {exchange.scope['path'][:200]}"
    await exchange.fail(404, "unknown_route", f"there is no route {route}")


async def _decline(socket: WebSocket) -> None:
    """Under a server that speaks WebSocket itself."""
    if "websocket.http.response" in socket.scope.get("extensions", {}):
        await socket.send_denial_response(Response(DIALECTS[0].error(*_USE_HTTP), 426, media_type="application/json"))
    else:
        await socket.close()
