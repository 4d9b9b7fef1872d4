"""The catalog of a running service. Calls read snapshots of it, and a reload changes it from another process."""

import asyncio
import logging
import mmap
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from replay_service.catalog.kept import kept_catalog
from replay_service.catalog.load import LoadReport
from replay_service.catalog.loader import Loaded, Loader, Order
from replay_service.catalog.store import Catalog
from replay_service.errors import UserError
from replay_service.server.metrics import Metrics
from replay_service.settings import Settings

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20
_TICK_SECONDS = 0.1
_WATCH_SECONDS = 2.0
_CHANGED, _ASKED = range(2)


class LiveCatalog:
    def __init__(self, settings: Settings, metrics: Metrics, cleanup: ExitStack) -> None:
        self._settings, self._metrics = settings, metrics
        self._times = memoryview(mmap.mmap(-1, 16)).cast("d")  # all workers see when it changed, and SIGHUP came
        self._seen = 0.0
        self._followers: list[Callable[[Catalog], None]] = []
        self._lock = threading.Lock()
        self._is_first_worker = True
        self._failure, self._is_closed = "", False
        self._folder = f"replay-service-{uuid.uuid4().hex}"
        self._loader = Loader(replace(settings, skip_damaged=True), os.getcwd())  # noqa: PTH109
        self._thread = ThreadPoolExecutor(1, "reload")
        self._path = settings.catalog and settings.catalog.resolve()
        if self._path:
            cleanup.enter_context(kept_catalog(self._path, settings))
        cleanup.callback(self._delete_folder)
        # One worker's catalog needs no name until it is reloaded, and so leaves nothing behind after a kill.
        self._load(self._place() if settings.catalog or settings.watch or settings.workers > 1 else None)
        cleanup.callback(self.close)

    def current(self) -> Catalog:
        """A snapshot, which no reload changes. A call uses one from its start to its end."""
        if self._seen != self._times[_CHANGED]:
            self._renew()
        return self._catalog

    def follow(self, follower: Callable[[Catalog], None]) -> None:
        """It is given this snapshot, and each later one."""
        follower(self.current())
        self._followers.append(follower)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._loader.close()
        self._catalog.close()

    def prepare_to_fork(self) -> None:
        """A connection to SQLite must not cross a fork."""
        if self._path and not self._path.exists():
            self._settings = replace(self._settings, skip_damaged=True)
            self._load(self._place())
            self._announce()
        self._catalog.close()

    def become_worker(self, number: int) -> None:
        self._is_first_worker, self._seen = number == 0, self._times[_CHANGED]
        self._catalog = Catalog.snapshot(self._settings, self._place())

    def ask_for_reload(self) -> None:
        """Safe in a signal handler, in any of the service's processes."""
        self._times[_ASKED] = time.monotonic()

    async def reload(self, order: Order = "reload") -> Loaded:
        """When it returns, every worker answers new calls from the new catalog. Raises UserError."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._reload, order)

    async def keep_up(self) -> None:
        """An idle worker lets go of old snapshots too. The first one also answers SIGHUP, and watches."""
        answered, look_at = 0.0, 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.current()
            asked, started = self._times[_ASKED], time.monotonic()
            if self._is_first_worker and (asked != answered or (self._settings.watch and started > look_at)):
                with suppress(UserError):
                    await self.reload("look" if asked == answered else "reload")
                # Many files, or a slow volume, are looked at less often.
                answered, now = asked, time.monotonic()
                look_at = now + min(max(_WATCH_SECONDS, 4 * (now - started)), 30)

    def _load(self, path: Path | None) -> None:
        report, settings = LoadReport(), self._settings
        lenient = replace(settings, skip_damaged=settings.skip_damaged or settings.watch)
        self._catalog = Catalog.of(lenient, report, path, exists=bool(path and path.exists()))
        if path:
            self._catalog.close()
            self._catalog = Catalog.snapshot(settings, path)
        self._account(report, len(report.unread))

    def _reload(self, order: Order) -> Loaded:
        try:
            if not (path := self._place()).exists():
                # This thread keeps it until the end. Closing it frees its disk, which would hold up every stream.
                nameless = self.current()
                nameless.copy_to(path)
                self._announce()
            loaded = self._loader.ask(order, path)
            if has_changed := loaded.generation != self.current().generation:
                self._announce()
            if has_changed or loaded.read or loaded.removed or loaded.unread != self._metrics.total("skipped_files"):
                self._account(loaded.report, loaded.unread)
                log.info("reloaded", extra={"fields": {"read": loaded.read, "removed": loaded.removed}})
            if has_changed:  # SQLite reuses its log only when the snapshots were taken after a checkpoint
                self._loader.ask("checkpoint", path)
                self._announce()
        except UserError as error:
            self._metrics.count("reload_failures")
            if not self._is_closed and (order == "reload" or str(error) != self._failure):
                log.error("the logs were not reloaded: %s", error)
            self._failure = str(error)
            raise
        finally:
            if order == "reload" or self._is_closed:
                self._loader.close()
        self._failure = ""
        return loaded

    def _announce(self) -> None:
        self._times[_CHANGED] = time.monotonic()
        self._renew()

    def _renew(self) -> None:
        with self._lock:
            if self._seen == (changed := self._times[_CHANGED]):
                return
            try:
                catalog = Catalog.snapshot(self._settings, self._place())
                catalog.keys = self._catalog.keys  # with what it remembers
                for follower in self._followers:
                    follower(catalog)
                self._catalog = catalog
            except UserError as error:
                self._metrics.count("reload_failures")
                log.error("this worker goes on with the logs that it had: %s", error)
            self._seen = changed

    def _place(self) -> Path:
        """The catalog's file. Its folder is made again if something has cleaned it away."""
        try:
            self._path = self._path or Path(tempfile.gettempdir(), self._folder, "catalog")
            self._path.parent.mkdir(0o700, exist_ok=True)
            if not self._settings.catalog and self._path.parent.lstat().st_uid != os.geteuid():
                raise PermissionError(f"{self._path.parent} is another user's")
        except OSError as error:
            raise UserError(f"reloads and several --workers need a temporary folder or --catalog: {error}") from None
        return self._path

    def _delete_folder(self) -> None:
        if self._path and not self._settings.catalog:
            shutil.rmtree(self._path.parent, ignore_errors=True)

    def _account(self, report: LoadReport, unread: int) -> None:
        self._metrics.set_trajectories(self._catalog.served)
        self._metrics.set_skipped_files(unread)
        self._metrics.count("unread_files", amount=len(report.unread))
        warnings = [*(f"skipped, {reason}" for reason in report.unread), *dict.fromkeys(report.warnings)]
        for warning in warnings[:_MOST_WARNINGS]:
            log.warning("%s", warning)
        if more := warnings[_MOST_WARNINGS:]:
            log.warning("%d more warnings: `replay-service inspect` lists them", len(more))
        if not self._catalog.served:
            log.warning("there is nothing to serve in %s yet", ", ".join(map(str, self._settings.paths)))
        if skipped := len(report.skipped):
            log.info("%d files or rollouts were skipped: `replay-service inspect` says why", skipped)
