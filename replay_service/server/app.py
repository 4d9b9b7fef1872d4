"""The routes."""

import asyncio
import time
from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Receive, Scope, Send

from replay_service import jsontext
from replay_service.dialects.base import InvalidRequest
from replay_service.server import status_page
from replay_service.server.credentials import is_authorised
from replay_service.server.exchange import NO_RETRY, ClientGone, Exchange
from replay_service.server.service import Worker

if TYPE_CHECKING:
    from replay_service.server.proxy import Proxy

_OPEN_PATHS = ("/healthz", "/readyz", "/metrics")
_OWN_PATHS = (*_OPEN_PATHS, "/", "/journal/flush")
_INVALID_CODES = {401: "invalid_api_key", 413: "request_too_large", 415: "unsupported_encoding"}
_FORWARDED = [(b"x-replay-outcome", b"forwarded")]


class App(FastAPI):
    """The service's own pages are FastAPI routes. API calls skip its middleware, which costs more than matching."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(openapi_url=None)
        self.draining = False
        self._worker = worker
        self._service = worker.service
        self.add_api_route("/", self._status, methods=["GET", "HEAD"])
        self.add_api_route("/healthz", self._health, methods=["GET", "HEAD"])
        self.add_api_route("/readyz", self._readiness, methods=["GET", "HEAD"])
        self.add_api_route("/metrics", self._metrics, methods=["GET"])
        self.add_api_route("/journal/flush", self._flush_journal, methods=["POST"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, key = Exchange(scope, receive, send), self._service.settings.api_key
        dialect = exchange.address.dialect if scope["method"] == "POST" else None
        try:
            if key and scope["path"] not in _OPEN_PATHS and not is_authorised(exchange.headers, key):
                raise InvalidRequest("the API key is missing or wrong: send it as Bearer or as x-api-key", 401)
            if dialect and self._worker.replayer:
                await self._worker.replayer.answer(exchange, dialect)
            elif scope["path"] in _OWN_PATHS:
                await super().__call__(scope, receive, send)
            else:
                await self._answer_other(exchange)
        except InvalidRequest as error:
            self._refuse(exchange, error, dialect is not None)
        except RecursionError:
            self._refuse(exchange, InvalidRequest("the body is nested too deeply"), dialect is not None)
        except ClientGone:
            pass

    def _refuse(self, exchange: Exchange, error: InvalidRequest, is_model_call: bool) -> None:
        if is_model_call:
            self._service.metrics.count("requests", exchange.dialect.name, "invalid")
        headers = [NO_RETRY]
        if error.status == 401:  # a browser then asks for the key, as the password
            headers.append((b"www-authenticate", b'Basic realm="replay-service"'))
        exchange.fail(error.status, _INVALID_CODES.get(error.status, "invalid_request"), str(error), headers)

    async def _answer_other(self, exchange: Exchange) -> None:
        replayer, route, method = self._worker.replayer, exchange.address.route, exchange.scope["method"]
        if exchange.headers.get("upgrade", "").lower() == "websocket":
            exchange.fail(426, "websocket_unsupported", "use HTTP", [NO_RETRY, (b"connection", b"close")])
            exchange.connection.cut()  # the parser has stopped at the upgrade
        elif self._worker.proxy and not replayer:
            await self._relay(exchange, self._worker.proxy)
        elif replayer and (method, route) == ("POST", "/messages/count_tokens"):
            exchange.respond(200, jsontext.dumps({"input_tokens": await replayer.count_tokens(exchange)}))
        elif (method, route) == ("GET", "/models"):
            exchange.respond(200, self._models())
        elif exchange.address.dialect:
            exchange.fail(405, "method_not_allowed", "use POST", [NO_RETRY, (b"allow", b"POST")])
        else:
            exchange.fail(404, "unknown_route", f"there is no route {method} {exchange.scope['path'][:200]}")

    async def _relay(self, exchange: Exchange, proxy: "Proxy") -> None:
        metrics, dialect = self._service.metrics, exchange.address.dialect
        exchange.pin()  # a bad one is refused before the upstream is paid
        body = await exchange.body(self._service.settings.max_body_bytes)
        if dialect is None:
            await proxy.relay(exchange, body)
            return
        arrival = time.monotonic()
        metrics.count("requests", dialect.name, "forwarded")
        metrics.add_streams(1)
        try:
            await proxy.relay(exchange, body, _FORWARDED)
        finally:
            metrics.add_streams(-1)
            metrics.observe("request_duration_seconds", time.monotonic() - arrival)

    def _models(self) -> bytes:
        """One list with the fields that both OpenAI's and Anthropic's SDK need."""
        names = list(self._service.library.models if self._service.library else ()) or ["replay"]
        shared = {"object": "model", "type": "model", "owned_by": "replay-service", "created": 0, "lifecycle": "active"}
        models = [{"id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z", **shared} for name in names]
        return jsontext.dumps(
            {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
        )

    async def _status(self) -> Response:
        return HTMLResponse(await asyncio.to_thread(status_page.render, self._service))

    async def _health(self) -> Response:
        return PlainTextResponse("ok\n")

    async def _readiness(self) -> Response:
        if self._service.recorder and self._service.recorder.failing:
            return PlainTextResponse("the recording cannot be written\n", 503)
        return PlainTextResponse("draining\n", 503) if self.draining else PlainTextResponse("ready\n")

    async def _metrics(self) -> Response:
        return Response(self._service.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _flush_journal(self) -> Response:
        if self._worker.journal:
            await self._worker.journal.flush()
        return Response(status_code=204)
