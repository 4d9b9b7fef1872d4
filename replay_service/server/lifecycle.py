"""One worker's life on uvicorn: serve until told to stop, then drain."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
import uvloop

from replay_service.pacing.scheduler import Clock, LoopClock
from replay_service.server.app import app_of, direct_app_of
from replay_service.server.limits import Limits
from replay_service.server.service import Service, Worker
from replay_service.server.stalls import StalledReaders
from replay_service.server.transport import ReplyCut

log = logging.getLogger(__name__)

BACKLOG = 4096
# Agents sit idle while their tools run, and a proxy in front must be the one to close first.
KEEP_ALIVE_SECONDS = 620
# libuv accepts one connection from each socket in a pass of the loop. Under load that leaves new ones waiting for
# seconds, unseen by any metric, so the socket is registered several times.
_ACCEPTS_PER_PASS = 8
_UNREADY_SECONDS = 5.0
_POLL_SECONDS = 0.05


def uses_direct_transport() -> bool:
    with suppress(ImportError):
        from replay_service.server.direct import KNOWN_UVICORNS

        if uvicorn.__version__.startswith(KNOWN_UVICORNS):
            return True
    log.warning(
        "the direct transport does not know uvicorn %s, so replies go through ASGI: the same bytes, "
        "at 3 to 4 times the CPU for each token",
        uvicorn.__version__,
    )
    return False


def _connection_factory(direct: bool, limits: Limits) -> Any:
    if direct:
        from replay_service.server.direct import DirectTransport

        return partial(DirectTransport, limits)
    with suppress(ImportError):
        from replay_service.server.connection import FITS_UVICORN, TolerantConnection

        if FITS_UVICORN:
            return partial(TolerantConnection, limits)
    return "httptools"


def _is_unexpected(record: logging.LogRecord) -> bool:
    """uvicorn would log each cut reply as our bug, and warn of each agent that tries a websocket first."""
    is_cut = bool(record.exc_info and isinstance(record.exc_info[1], ReplyCut))
    return not is_cut and not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


class WorkerServer(uvicorn.Server):
    def __init__(
        self, service: Service, direct: bool, clock: Clock | None = None, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
        super().__init__(
            uvicorn.Config(
                "",  # the app exists only once the event loop does
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )
        self._direct = direct
        self._service = service
        self._stalled = StalledReaders(service.settings.send_timeout)
        self._clock = clock or LoopClock()
        self._is_wanted = is_wanted
        self._cut_now = False

    def run_on(self, listener: socket.socket) -> None:
        uvloop.run(self._work(listener))

    async def _work(self, listener: socket.socket) -> None:
        with ExitStack() as cleanup:
            self._worker = Worker.start(self._service, self._clock, cleanup)
            self.config.app = (direct_app_of if self._direct else app_of)(self._worker, listener.getsockname()[0])
            self.config.http = _connection_factory(self._direct, self._worker.limits)
            async with self._worker.running():
                await self.serve([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_PASS - 1))])

    async def on_tick(self, counter: int) -> bool:
        self._stalled.drop(connection.transport for connection in self.server_state.connections)
        self._worker.limits.check_open_files()
        if self._worker.journal:
            await self._service.flushes.answer(self._worker.journal)
        return await super().on_tick(counter) or not self._is_wanted()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._cut_now = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._worker.draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Go on serving for a moment as not ready, so that a balancer can turn away. Then finish what is under way."""
        self._worker.draining = True
        self.server_state.default_headers.append((b"connection", b"close"))
        grace = self._service.settings.shutdown_grace
        cutter = asyncio.create_task(self._cut_after(grace))
        await self._wait(min(_UNREADY_SECONDS, grace / 2), lambda: not self._service.metrics.total("active_streams"))
        await super().shutdown(sockets)
        cutter.cancel()

    async def _cut_after(self, grace: float) -> None:
        await self._wait(grace, lambda: False)
        if replies := len(self.server_state.tasks):
            log.warning("cutting %d replies that did not finish in time", replies)
        while True:
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(_POLL_SECONDS)

    async def _wait(self, seconds: float, done: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while loop.time() < deadline and not self._cut_now and not done():
            await asyncio.sleep(_POLL_SECONDS)
