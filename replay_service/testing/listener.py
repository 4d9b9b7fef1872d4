"""An address that a thread of this process answers. What is behind it can change from test to test."""

import asyncio
import logging
import socket
import threading
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

import uvicorn
import uvloop
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.server.connection import FITS_UVICORN, TolerantConnection
from replay_service.server.limits import Limits
from replay_service.server.metrics import Metrics
from replay_service.settings import Settings

T = TypeVar("T")

OPEN_URLS: set[str] = set()  # of all listeners

_THREAD = "replay-service"
_KEEP_ALIVE_SECONDS = 86_400  # a cached client keeps its connection from test to test


def is_our_thread() -> bool:
    return threading.current_thread().name == _THREAD


# A test's failure says it all, and the application's own tests may assert on what is logged.
for _name in ("uvicorn.error", "uvicorn.access", "replay_service.server.reporter"):
    logging.getLogger(_name).addFilter(lambda record: not is_our_thread() or _is_crash(record))


def _is_crash(record: logging.LogRecord) -> bool:
    return bool(record.exc_info and type(record.exc_info[1]).__name__ != "ReplyCut")


class Listener:
    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UserError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        self.host, port = self._socket.getsockname()[:2]
        shown = "127.0.0.1" if self.host in ("0.0.0.0", "::") else f"[{self.host}]" if ":" in self.host else self.host
        self.url = f"http://{shown}:{port}"
        self.app: ASGIApp | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=_THREAD, daemon=True)
        self._thread.start()
        self.run(self._start())
        OPEN_URLS.add(self.url)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """On the thread that answers calls."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def wait_for_calls(self, seconds: float) -> None:
        if self._calls and seconds:
            self.run(self._wait(seconds))

    def vacate(self) -> None:
        """Cut the calls that are still under way, and refuse the next."""
        self.app = None
        self.run(self._cut())

    def close(self) -> None:
        OPEN_URLS.discard(self.url)
        self.run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        app = self.app or refusal("no test is replaying now: mark it with @pytest.mark.replay")
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:  # by `vacate`. uvicorn closes a connection whose reply is not whole
            pass
        finally:
            self._calls.discard(task)

    async def _start(self) -> None:
        connection: Any = partial(TolerantConnection, Limits(Settings(), Metrics(1))) if FITS_UVICORN else "httptools"
        config = uvicorn.Config(
            self._answer,
            http=connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        await self._server.startup([self._socket])  # `serve` would also poll ten times a second, and sleep at its end

    async def _wait(self, seconds: float | None) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    async def _cut(self) -> None:
        for task in self._calls:
            task.cancel()
        await self._wait(None)

    async def _stop(self) -> None:
        for server in self._server.servers:
            server.close()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._cut()
        await asyncio.sleep(0)
        await self._loop.shutdown_default_executor()
        self._socket.close()


def refusal(message: str) -> ASGIApp:
    body = DIALECTS[0].error(404, "replay_miss", message)
    return Response(body, 404, {"x-should-retry": "false"}, "application/json")
