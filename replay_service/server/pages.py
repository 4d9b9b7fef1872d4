"""The viewer's routes. They lie beside `/` and link to each other relatively, so they work under any prefix."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, Response

from replay_service.catalog.store import Catalog
from replay_service.server.service import Worker
from replay_service.server.status_page import status_of
from replay_service.viewer import pages
from replay_service.viewer.recording_pages import NotLoaded, RecordingPages
from replay_service.viewer.tasks import TaskList

_PAGES_AT_ONCE = 2  # so that a long search does not hold up every other page
_HEADERS = {"cache-control": "no-store", "referrer-policy": "no-referrer"}


def add_viewer(app: FastAPI, worker: Worker) -> None:
    service = worker.service
    live, secrets = service.live, service.secrets
    latest_tasks: TaskList | None = None

    def follow(catalog: Catalog) -> None:
        nonlocal latest_tasks
        latest_tasks = TaskList(catalog, secrets.removed)

    def task_list() -> TaskList | None:
        return latest_tasks if live and live.current() else None

    if live:
        live.follow(follow)
    threads = ThreadPoolExecutor(_PAGES_AT_ONCE, "page")  # pages never take those on which replies are prepared

    async def page(template: str, values: Callable[[], dict[str, Any]]) -> Response:
        def render() -> Response:
            try:
                return HTMLResponse(pages.render(template, secrets, **values()), 200, _HEADERS)
            except NotLoaded as error:
                return HTMLResponse(pages.render("missing.html", secrets, message=str(error)), 404, _HEADERS)

        return await asyncio.get_running_loop().run_in_executor(threads, render)

    @app.get("/", summary="The status page, with the tasks", tags=["service"], response_class=HTMLResponse)
    @app.head("/", include_in_schema=False)
    async def status(q: str = "", start: int = 0) -> Response:
        incidents, tasks = worker.incidents(), task_list()
        return await page(
            "status.html", lambda: status_of(service, incidents) | {"tasks": tasks and tasks.listing(q, start)}
        )

    if not live:
        return  # a recorder relays the other paths, as it does any

    def recording_with(recording_id: str) -> RecordingPages:
        if not (tasks := task_list()) or (entry := tasks.catalog.with_id(recording_id)) is None:
            raise NotLoaded("No recording with this id is loaded. An id changes when its recording does.")
        return RecordingPages(tasks.catalog, entry, tasks, secrets)

    @app.get("/recording", include_in_schema=False)
    async def recording(
        id: str = "", start: int = 0, turn: int | None = None, incident: float | None = None
    ) -> Response:
        def values() -> dict[str, Any]:
            latest = service.incidents.latest() if incident else []
            found = next((i for i in latest if i.time == incident and i.recording == id), None)
            return recording_with(id).turns(start, turn, found) | {"is_forgotten": incident and not found}

        return await page("recording.html", values)

    @app.get("/recording-turn", include_in_schema=False)
    async def one_turn(id: str = "", index: int = 0, start: int = 0) -> Response:
        return await page("turn.html", lambda: recording_with(id).turn(index, start))

    @app.get("/recording-text", include_in_schema=False)
    async def one_text(id: str = "", index: int = 0, block: int | None = None, start: int = 0) -> Response:
        return await page("text.html", lambda: recording_with(id).text(index, block, start))
