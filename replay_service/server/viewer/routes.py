"""The viewer's routes. They lie beside `/` and link to each other relatively, so they work under any prefix."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, Response

from replay_service import pages
from replay_service.secrets import Secrets
from replay_service.server.metrics import Metrics
from replay_service.server.service import Service
from replay_service.server.status_page import status_of
from replay_service.server.viewer.effort import rest_while, resting_inside, with_rests
from replay_service.server.viewer.recording_pages import NotLoaded, RecordingPages
from replay_service.server.viewer.tasks import TaskCatalogue

_PAGES_AT_ONCE = 2  # so that a long search does not hold up every other page
_HEADERS = {"cache-control": "no-store", "referrer-policy": "no-referrer"}


class _Renderer:
    """Has threads of its own: pages never take those on which replies are prepared."""

    def __init__(self, metrics: Metrics, secrets: Secrets) -> None:
        self._secrets = secrets
        self._threads = ThreadPoolExecutor(
            _PAGES_AT_ONCE, "page", initializer=lambda: rest_while(lambda: metrics.total("active_streams"))
        )
        self._compiled: set[str] = set()

    async def page(self, template: str, values: Callable[[], dict[str, Any]]) -> Response:
        def render() -> Response:
            try:
                return HTMLResponse(self._filled(template, values()), 200, _HEADERS)
            except NotLoaded as error:
                return HTMLResponse(self._filled("missing.html", {"message": str(error)}), 404, _HEADERS)

        return await asyncio.get_running_loop().run_in_executor(self._threads, render)

    def _filled(self, template: str, values: dict[str, Any]) -> bytes:
        """A template's first use compiles it, which is the work of ten pages."""
        with nullcontext() if template in self._compiled else resting_inside():
            page = b"".join(piece.encode() for piece in with_rests(pages.pieces(template, self._secrets, **values)))
        self._compiled.add(template)
        return page


def add_viewer(app: FastAPI, service: Service) -> None:
    library, secrets = service.library, Secrets.of(service.settings)
    renderer = _Renderer(service.metrics, secrets)
    tasks = TaskCatalogue(library, secrets.removed) if library else None

    @app.get("/", summary="The status page, with the tasks", tags=["service"], response_class=HTMLResponse)
    @app.head("/", include_in_schema=False)
    async def status(q: str = "", start: int = 0) -> Response:
        return await renderer.page(
            "status.html", lambda: status_of(service) | {"tasks": tasks and tasks.listing(q, start)}
        )

    if not (library and tasks):
        return  # a recorder relays the other paths, as it does any

    def recording_with(recording_id: str) -> RecordingPages:
        if (entry := library.with_id(recording_id)) is None:
            raise NotLoaded("No recording with this id is loaded. An id changes when its recording does.")
        return RecordingPages(library.cues, entry, tasks, secrets)

    @app.get("/recording", include_in_schema=False)
    async def recording(
        id: str = "", start: int = 0, turn: int | None = None, incident: float | None = None
    ) -> Response:
        def values() -> dict[str, Any]:
            latest = service.incidents.latest() if incident else []
            found = next((i for i in latest if i.time == incident and i.nearest and i.nearest.recording == id), None)
            return recording_with(id).turns(start, turn, found) | {"is_forgotten": incident and not found}

        return await renderer.page("recording.html", values)

    @app.get("/recording-turn", include_in_schema=False)
    async def one_turn(id: str = "", index: int = 0, start: int = 0) -> Response:
        return await renderer.page("turn.html", lambda: recording_with(id).turn(index, start))

    @app.get("/recording-text", include_in_schema=False)
    async def one_text(id: str = "", index: int = 0, block: int | None = None, start: int = 0) -> Response:
        return await renderer.page("text.html", lambda: recording_with(id).text(index, block, start))
