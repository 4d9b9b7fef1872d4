"""One worker's life on uvicorn: serve until told to stop, then drain."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from types import FrameType

import uvicorn
import uvloop

from replay_service.pacing.scheduler import Clock, LoopClock
from replay_service.server.app import App
from replay_service.server.connection import Connection
from replay_service.server.service import Service, Worker

log = logging.getLogger(__name__)

BACKLOG = 4096
# Agents sit idle while their tools run, and a proxy in front must be the one to close first.
KEEP_ALIVE_SECONDS = 620
# libuv accepts one connection from each socket in a pass of the loop. Under load that leaves new ones waiting for
# seconds, unseen by any metric, so the socket is registered several times.
_ACCEPTS_PER_PASS = 8
_UNREADY_SECONDS = 5.0
_POLL_SECONDS = 0.05


class WorkerServer(uvicorn.Server):
    def __init__(
        self, service: Service, clock: Clock | None = None, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        class TimedConnection(Connection):
            send_timeout = service.settings.send_timeout

        super().__init__(
            uvicorn.Config(
                "",  # the app exists only once the event loop does
                http=TimedConnection,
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
        self._service = service
        self._clock = clock or LoopClock()
        self._is_wanted = is_wanted
        self._cut_now = False

    def run_on(self, listener: socket.socket) -> None:
        uvloop.run(self._work(listener))

    async def _work(self, listener: socket.socket) -> None:
        async with AsyncExitStack() as cleanup:
            self._app = self.config.app = App(Worker.start(self._service, self._clock, cleanup))
            await self.serve([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_PASS - 1))])

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self._is_wanted()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._cut_now = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._app.draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Go on serving for a moment as not ready, so that a balancer can turn away. Then finish what is under way."""
        self._app.draining = self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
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
