"""The FastAPI app: a route for each API and each page of our own."""

import os
import re
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from replay_service import jsontext
from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.pacing.scheduler import LoopClock
from replay_service.server.calls import CallHandler
from replay_service.server.credentials import RequireKey
from replay_service.server.metrics import CONTENT_TYPE
from replay_service.server.service import Service, Worker
from replay_service.server.viewer.routes import add_viewer
from replay_service.settings import Settings, demo_path, flag_of

_OPEN_PATHS = ("/healthz", "/readyz", "/metrics")
_OPTIONS_OF_THE_PROCESS = ("host", "port", "workers", "log_format", "shutdown_grace")
_DESCRIPTION = (
    "Serves an agent's recorded model turns back to it. Each model API also answers without `/v1`, and under the "
    "prefixes `/runs/{run}`, `/instances/{id}` and `/attempts/{n}`, which do what the `X-Replay-` headers do."
)
_PIN_HEADERS = {
    "X-Replay-Run": "Labels the call in the log and the journal.",
    "X-Replay-Instance": "Names the task, whatever the prompt says.",
    "X-Replay-Attempt": "Picks one of the task's recordings, counted from 0.",
}
_JSON_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_CALL_SCHEMA: dict[str, Any] = {
    "parameters": [
        {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
        for name, description in _PIN_HEADERS.items()
    ],
    "requestBody": {"required": True, "description": "As the vendor's API defines it.", "content": _JSON_OBJECT},
}


def standalone_app(paths: Iterable[str | os.PathLike[str]], options: Mapping[str, object]) -> FastAPI:
    """Ready at once, since a mounted app gets no lifespan events. Its files close when it is freed, or at exit."""
    if misplaced := [name for name in _OPTIONS_OF_THE_PROCESS if options.get(name) is not None]:
        raise UserError(f"{flag_of(misplaced[0])} is not an option of the app: set it on the server that runs the app")
    settings = Settings.of(tuple(map(Path, paths)) or (demo_path(),), **options)
    with ExitStack() as cleanup:
        app = app_of(Worker.start(Service.load(settings, cleanup), LoopClock(), cleanup))
        weakref.finalize(app, cleanup.pop_all().close)
    return app


def app_of(worker: Worker, direct: bool = False) -> FastAPI:
    """`direct`: replies will go round the middleware, so FastAPI's own telemetry would not see them."""
    app = FastAPI(
        title="replay-service",
        version=version("replay-service"),
        description=_DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: worker.running(),
        telemetry={"tracing": False, "metrics": False, "logs": False} if direct else None,
    )
    handler = CallHandler(worker)
    _add_apis(app, handler)
    add_viewer(app, worker.service)
    _add_service_routes(app, worker)
    if key := worker.service.settings.api_key:
        app.add_middleware(RequireKey, key=key, open_paths=_OPEN_PATHS, refuse=handler.refuse_key)
    return app


class _Deferred(Response):
    """Hands the request to an ASGI app, which decides on status and headers itself."""

    def __init__(self, answer: ASGIApp) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)


def _add_apis(app: FastAPI, handler: CallHandler) -> None:
    routes: list[APIRoute] = []

    async def endpoint() -> Response:
        return _Deferred(handler)

    async def wrong_method(*_: object) -> Response:
        return _Deferred(handler)

    def add(method: str, path: str, name: str, summary: str) -> None:
        schema = dict(_CALL_SCHEMA) if method == "POST" else {"parameters": []}
        in_path = [{"name": name, "in": "path", "required": True} for name in re.findall(r"{(\w+)}", path)]
        schema["parameters"] = [*({**p, "schema": {"type": "string"}} for p in in_path), *schema["parameters"]]
        app.add_api_route(
            path, endpoint, methods=[method], name=name, summary=summary, tags=["model"], openapi_extra=schema
        )
        route = app.routes.pop()
        assert isinstance(route, APIRoute)
        route.app = handler  # there are no parameters to resolve, and that would cost as much as matching
        routes.append(route)

    for dialect in DIALECTS:
        for path in (dialect.path, *dialect.other_paths):
            add("POST", path, dialect.name, dialect.title)
        if dialect.counter:
            add("POST", dialect.counter.path, f"{dialect.name}_tokens", f"{dialect.title}: count tokens")
    add("GET", "/v1/models", "models", "The recorded models")
    add("GET", "/v1/models/{model}", "model", "One model, of any name")
    app.routes[:0] = routes  # they are tried in order
    # The same routes under their prefixes, and whatever else the proxy relays.
    app.router.default = handler
    app.add_exception_handler(405, wrong_method)


def _add_service_routes(app: FastAPI, worker: Worker) -> None:
    service = worker.service

    @app.get("/incidents", summary="The latest misses, divergences and drift, newest first", tags=["service"])
    async def incidents() -> Response:
        return Response(jsontext.dumps_struct(service.incidents.latest()), media_type="application/json")

    @app.get("/healthz", summary="Liveness", tags=["service"], response_class=PlainTextResponse)
    @app.head("/healthz", include_in_schema=False)
    async def health() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz", summary="Readiness", tags=["service"], response_class=PlainTextResponse)
    @app.head("/readyz", include_in_schema=False)
    async def readiness() -> Response:
        if service.recorder and service.recorder.failing:
            return PlainTextResponse("the recording cannot be written\n", 503)
        return PlainTextResponse("draining\n", 503) if worker.draining else PlainTextResponse("ready\n")

    @app.get("/metrics", summary="Prometheus metrics", tags=["service"], response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE)

    @app.post("/journal/flush", summary="Wait until the journal is written", tags=["service"], status_code=204)
    async def flush_journal() -> Response:
        if worker.journal and not await service.flushes.ask_all(worker.journal):
            return PlainTextResponse("a worker did not write its journal in time\n", 503)
        return Response(status_code=204)
