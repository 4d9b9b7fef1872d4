"""The process: listen, load, and keep the workers alive."""

import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType

from replay_service.errors import UserError
from replay_service.open_files import raise_open_file_limit
from replay_service.server.access import check_listening
from replay_service.server.journal import note_loss
from replay_service.server.lifecycle import BACKLOG, WorkerServer, uses_direct_transport
from replay_service.server.service import Service
from replay_service.settings import Settings

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_RESTART_SECONDS = 0.2  # so that a worker that cannot start does not spin
_LARGE_BLOCK_BYTES = 8 << 20


def run(settings: Settings, announce: Callable[[Service, str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets the URL once connections are taken."""
    raise_open_file_limit()
    # The first process of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    early_reloads: list[int] = []
    if settings.paths:
        signal.signal(signal.SIGHUP, lambda number, _: early_reloads.append(number))
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(bind(settings.host, settings.port))
        host, port = listener.getsockname()[:2]
        check_listening(settings, host)
        service = Service.load(settings, cleanup)
        if live := service.live:
            signal.signal(signal.SIGHUP, lambda *_: live.ask_for_reload())
            if early_reloads:
                live.ask_for_reload()
        direct = uses_direct_transport()
        _tune_interpreter(direct)
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            raise _cannot_listen(settings.host, settings.port, error) from None
        address = ipaddress.ip_address(host)
        if not address.is_loopback and not settings.api_key:
            log.warning("listening on %s with no --api-key: whoever reaches this port can use the service", host)
        shown = "127.0.0.1" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
        announce(service, f"http://{shown}:{port}")
        if settings.workers == 1:
            WorkerServer(service, direct).run_on(listener)
        else:
            _Supervisor(service, listener, direct).run()


def bind(host: str, port: int) -> socket.socket:
    """Not listening yet: until the recordings are loaded, a client is refused and not kept waiting."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with ExitStack() as on_error:
            listener = on_error.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setblocking(False)  # all copies share the flag: one blocking copy would freeze another worker
            listener.bind(address)
            on_error.pop_all()
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"cannot listen on {host}:{port}: {cause}. Choose another --host or --port")


def _tune_interpreter(direct: bool) -> None:
    gc.freeze()  # a full collection over what was loaded would hold every stream up
    if direct:  # it leaves no cycles behind. Young objects are searched in short pauses, and older ones hardly ever
        gc.set_threshold(1000, 1000, 100)
    gc.enable()
    # Once glibc has freed a block this large, it stops handing the memory of each request body back to the kernel.
    bytes(_LARGE_BLOCK_BYTES)
    sys.setswitchinterval(0.0005)  # how long the event loop may wait for a rendering thread


class _Supervisor:
    """Forks the workers after loading, so that they share what was loaded, and replaces any that dies."""

    def __init__(self, service: Service, listener: socket.socket, direct: bool) -> None:
        self._service = service
        self._direct = direct
        self._listener = listener
        self._workers: dict[int, BaseProcess] = {}
        self._stopping = False

    def run(self) -> None:
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, self._stop)
        for number in range(self._service.settings.workers):
            self._start(number)
        while self._workers:
            wait([worker.sentinel for worker in self._workers.values()])
            for number, worker in list(self._workers.items()):
                if not worker.is_alive():
                    del self._workers[number]
                    journal = self._service.settings.journal
                    lost_calls = self._service.metrics.note_death_of(number, had_journal=bool(journal))
                    if journal and lost_calls:
                        note_loss(journal, lost_calls)
                    if not self._stopping:
                        log.error("worker %s ended with status %s, and is replaced", worker.pid, worker.exitcode)
                        time.sleep(_RESTART_SECONDS)
                        self._start(number)

    def _start(self, number: int) -> None:
        if self._service.live:
            self._service.live.prepare_to_fork()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # else a stop could pass the new worker by
        if not self._stopping:
            worker = multiprocessing.get_context("fork").Process(target=self._work, args=(number, os.getpid()))
            worker.start()
            self._workers[number] = worker
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _work(self, number: int, supervisor: int) -> None:
        os.setpgid(0, 0)  # a terminal's Ctrl-C comes once, through the supervisor
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_DFL)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        self._service.become_worker(number)
        WorkerServer(self._service, self._direct, is_wanted=lambda: os.getppid() == supervisor).run_on(self._listener)
        if self._service.live:
            self._service.live.close()

    def _stop(self, stop_signal: int, frame: FrameType | None) -> None:
        self._stopping = True
        self._listener.close()
        for worker in self._workers.values():
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, stop_signal)
