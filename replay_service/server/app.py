"""The FastAPI app. Its routes are our own pages, and every other request is a call for `CallHandler`."""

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
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from replay_service import jsontext
from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.matching.counts import CountsUnreachable
from replay_service.pacing.scheduler import LoopClock
from replay_service.server.access import Access
from replay_service.server.address import address_of
from replay_service.server.calls import CallHandler
from replay_service.server.metrics import CONTENT_TYPE
from replay_service.server.pages import add_viewer
from replay_service.server.service import Service, Worker
from replay_service.settings import Settings, demo_path, flag_of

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
_CALL_BODY = {
    "required": True,
    "description": "As the vendor's API defines it.",
    "content": {"application/json": {"schema": {"type": "object"}}},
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


def app_of(worker: Worker, listening_on: str | None = None) -> FastAPI:
    app = _pages_of(worker)
    app.add_middleware(_Dispatch, routes=app.routes, worker=worker, listening_on=listening_on)
    return app


def direct_app_of(worker: Worker, listening_on: str) -> ASGIApp:
    """Calls go round FastAPI altogether, as their replies do. Its telemetry would see only the pages, and is off."""
    pages = _pages_of(worker, telemetry={"tracing": False, "metrics": False, "logs": False})
    return _Dispatch(pages, pages.routes, worker, listening_on)


def _pages_of(worker: Worker, **options: Any) -> FastAPI:
    app = _DescribedApp(
        title="replay-service",
        version=version("replay-service"),
        description=_DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: worker.running(),
        **options,
    )
    add_viewer(app, worker)
    _add_service_routes(app, worker)
    return app


class _Dispatch:
    """ASGI middleware that every request passes. Calls skip FastAPI's router, which costs as much as matching."""

    def __init__(self, app: ASGIApp, routes: list[BaseRoute], worker: Worker, listening_on: str | None) -> None:
        self._pages, self._routes = app, routes
        self._access, self._calls = Access(worker.service.settings, listening_on), CallHandler(worker)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._pages(scope, receive, send)
            return
        is_page = not address_of(scope).dialect and any(route.matches(scope)[0] is Match.FULL for route in self._routes)
        if refusal := self._access.refusal(scope, is_page):
            await self._calls.refuse(refusal, scope, receive, send)
        else:
            await (self._pages if is_page else self._calls)(scope, receive, send)


class _DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the model APIs, which are no routes of FastAPI's."""
        paths = {}
        for dialect in DIALECTS:
            for path in (dialect.path, *dialect.other_paths):
                paths[path] = _operation("post", path, dialect.title)
            if counter := dialect.counter:
                paths[counter.path] = _operation("post", counter.path, f"{dialect.title}: count tokens")
        for path, summary in (("/v1/models", "The recorded models"), ("/v1/models/{model}", "One model, of any name")):
            paths[path] = _operation("get", path, summary)
        schema = super().openapi()
        return {**schema, "paths": paths | schema["paths"]}


def _operation(method: str, path: str, summary: str) -> dict[str, Any]:
    parameters = [{"name": name, "in": "path", "required": True} for name in re.findall(r"{(\w+)}", path)]
    if method == "post":
        parameters += [{"name": name, "in": "header", "description": text} for name, text in _PIN_HEADERS.items()]
    operation = {
        "summary": summary,
        "tags": ["model"],
        "parameters": [{**parameter, "schema": {"type": "string"}} for parameter in parameters],
        "responses": {"200": {"description": "As the vendor's API defines it."}},
    }
    return {method: {**operation, "requestBody": _CALL_BODY} if method == "post" else operation}


def _add_service_routes(app: FastAPI, worker: Worker) -> None:
    service = worker.service

    @app.get("/incidents", summary="The latest misses, divergences and drift, newest first", tags=["service"])
    async def incidents() -> Response:
        return Response(jsontext.dumps_struct(worker.incidents()), media_type="application/json")

    @app.get("/healthz", summary="Liveness", tags=["service"], response_class=PlainTextResponse)
    @app.head("/healthz", include_in_schema=False)
    @app.api_route("/health", methods=["GET", "HEAD"], include_in_schema=False)  # what inference routers ask for
    async def health() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz", summary="Readiness", tags=["service"], response_class=PlainTextResponse)
    @app.head("/readyz", include_in_schema=False)
    async def readiness() -> Response:
        if service.recorder and service.recorder.failing:
            return PlainTextResponse("the recording cannot be written\n", 503)
        if service.catalog and not service.catalog.served and not service.settings.forwards:
            return PlainTextResponse("there is nothing to serve\n", 503)
        if service.dealer:
            try:
                await service.dealer.counts.change([], lambda counts: {})
            except CountsUnreachable as error:
                return PlainTextResponse(f"{service.secrets.removed(str(error))}\n", 503)
        return PlainTextResponse("draining\n", 503) if worker.draining else PlainTextResponse("ready\n")

    @app.get("/metrics", summary="Prometheus metrics", tags=["service"], response_class=PlainTextResponse)
    @app.head("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE)

    if live := service.live:

        @app.post("/reload", summary="Take in new, changed and removed logs", tags=["service"])
        async def reload() -> Response:
            try:
                loaded = await live.reload()
            except UserError as error:
                return PlainTextResponse(f"the logs were not reloaded: {service.secrets.removed(str(error))}\n", 503)
            counts = {"read": loaded.read, "removed": loaded.removed, "trajectories": live.current().served}
            skipped = list(map(service.secrets.removed, loaded.report.unread))
            return Response(jsontext.dumps({**counts, "skipped": skipped}), media_type="application/json")

    @app.post("/journal/flush", summary="Wait until the journal is written", tags=["service"], status_code=204)
    async def flush_journal() -> Response:
        if worker.journal and not await service.flushes.ask_all(worker.journal):
            return PlainTextResponse("a worker did not write its journal in time\n", 503)
        return Response(status_code=204)
