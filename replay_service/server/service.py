"""The parts of a running service: those loaded once and shared by all workers, and those that each worker has."""

import logging
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from replay_service.catalog.load import LoadReport
from replay_service.catalog.store import Catalog
from replay_service.dialects.base import Split
from replay_service.errors import UserError
from replay_service.matching.dealing import Dealer
from replay_service.matching.explaining import Incident
from replay_service.matching.ledger import Ledger
from replay_service.pacing.pieces import load_tokenizer, split_builtin
from replay_service.pacing.scheduler import Clock
from replay_service.recorder.calls import Recorder
from replay_service.secrets import Secrets
from replay_service.server.flushes import Flushes
from replay_service.server.incidents import Incidents
from replay_service.server.journal import Journal, check_folder
from replay_service.server.limits import Limits
from replay_service.server.metrics import Metrics
from replay_service.server.replay import Replayer
from replay_service.settings import Settings

if TYPE_CHECKING:  # imported only with an upstream: httpx is a tenth of the time to start
    from replay_service.server.proxy import Proxy

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


@dataclass(frozen=True)
class Service:
    settings: Settings
    catalog: Catalog | None
    secrets: Secrets
    split: Split
    metrics: Metrics
    incidents: Incidents
    flushes: Flushes
    recorder: Recorder | None
    dealer: Dealer | None
    ledger: Ledger | None = None  # only in a test

    @classmethod
    def load(cls, settings: Settings, cleanup: ExitStack) -> Self:
        """Everything that can fail on a user's input fails here, before the first request."""
        if settings.upstream:
            from replay_service.server.upstream import check_urls

            check_urls(settings)
        if settings.journal:
            check_folder(settings.journal)
        metrics, catalog, recorder = Metrics(settings.workers), None, None
        if settings.paths:
            catalog = cleanup.enter_context(_load_catalog(settings, metrics, _catalog_path(settings, cleanup)))
            metrics.set_trajectories(len(catalog.recordings()))
        dealer = cleanup.enter_context(closing(Dealer(settings.workers))) if settings.on_repeat == "next" else None
        split = load_tokenizer(settings.tokenizer, settings.trust_remote_code) if settings.tokenizer else split_builtin
        if settings.output:
            recorder = Recorder(settings.output, settings, metrics)
            cleanup.callback(recorder.close)
        return cls(
            settings=settings,
            catalog=catalog,
            secrets=Secrets.of(settings),
            split=split,
            metrics=metrics,
            incidents=Incidents(settings.workers),
            flushes=Flushes(settings.workers),
            recorder=recorder,
            dealer=dealer,
        )

    def prepare_to_fork(self) -> None:
        if self.catalog:  # a connection to SQLite must not cross a fork
            self.catalog.close()

    def become_worker(self, number: int) -> None:
        """After the fork: take this worker's place in the memory that all share."""
        if self.catalog:
            self.catalog.reconnect()
        for shared in (self.metrics, self.incidents, self.flushes):
            shared.become_worker(number)


def _catalog_path(settings: Settings, cleanup: ExitStack) -> Path | None:
    """Each worker opens the catalog for itself, so with several it needs a name."""
    if settings.workers == 1:
        return None
    try:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replay-service-")), "catalog")
    except OSError as error:
        raise UserError(f"several --workers need a temporary folder: {error}") from None


def _load_catalog(settings: Settings, metrics: Metrics, path: Path | None) -> Catalog:
    report = LoadReport()
    catalog = Catalog.of(settings, report, path)
    metrics.count("unread_files", amount=len(report.unread))
    warnings = [*(f"skipped, {reason}" for reason in report.unread), *dict.fromkeys(report.warnings)]
    for warning in warnings[:_MOST_WARNINGS]:
        log.warning("%s", warning)
    if more := warnings[_MOST_WARNINGS:]:
        log.warning("%d more warnings: `replay-service inspect` lists them", len(more))
    if skipped := len(report.skipped):
        log.info("%d files or rollouts were skipped: `replay-service inspect` says why", skipped)
    attempts = Counter(entry.name for entry in catalog.recordings() if entry.is_attempt)
    if (repeated := sum(count > 1 for count in attempts.values())) and settings.on_repeat is None:
        log.warning(
            "%d of %d tasks have several attempts, and only the last is served: "
            "--on-repeat next deals them in turn, and X-Replay-Attempt picks one",
            repeated,
            len(attempts),
        )
    return catalog


@dataclass
class Worker:
    service: Service
    replayer: Replayer | None
    proxy: "Proxy | None"
    journal: Journal | None
    limits: Limits
    draining: bool = False

    @classmethod
    def start(cls, service: Service, clock: Clock, cleanup: ExitStack) -> Self:
        settings, metrics = service.settings, service.metrics
        replayer = proxy = journal = None
        if settings.journal:
            journal = Journal(settings.journal, lambda calls: metrics.count("journal_dropped", amount=calls))
            cleanup.callback(journal.close)
        if settings.upstream:
            from replay_service.server.proxy import Proxy
            from replay_service.server.upstream import Upstream

            proxy = Proxy(Upstream(settings.upstream, settings), service.recorder, clock, settings)
        if service.catalog:
            replayer = Replayer(service, service.catalog, clock, journal, proxy)
            cleanup.callback(replayer.close)
        return cls(service=service, replayer=replayer, proxy=proxy, journal=journal, limits=Limits(settings, metrics))

    def incidents(self) -> list[Incident]:
        """Those of all workers. The others' drift may be half a second behind."""
        if self.replayer:
            self.replayer.reporter.catch_up()
        return self.service.incidents.latest()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The app's lifespan. The app also works without one, but then connects to its upstream anew for each call."""
        async with AsyncExitStack() as cleanup:
            if self.journal:
                cleanup.push_async_callback(self.journal.flush)
            if self.proxy:
                await cleanup.enter_async_context(self.proxy.upstream.keeping_connections())
            yield
