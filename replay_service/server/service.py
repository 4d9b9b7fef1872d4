"""The parts of a running service: those loaded once and shared by all workers, and those that each worker has."""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from replay_service.dialects.base import Split
from replay_service.library.index import Library, Selection
from replay_service.library.load import LoadReport, load_packed
from replay_service.matching.dealing import Dealer
from replay_service.pacing.pieces import load_tokenizer, split_builtin
from replay_service.pacing.scheduler import Clock
from replay_service.recorder.calls import Recorder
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
    library: Library | None
    split: Split
    metrics: Metrics
    incidents: Incidents
    flushes: Flushes
    recorder: Recorder | None
    dealer: Dealer | None

    @classmethod
    def load(cls, settings: Settings, cleanup: ExitStack) -> Self:
        """Everything that can fail on a user's input fails here, before the first request."""
        if settings.upstream:
            from replay_service.server.upstream import check_urls

            check_urls(settings)
        if settings.journal:
            check_folder(settings.journal)
        metrics, library, recorder = Metrics(settings.workers), None, None
        if settings.paths:
            library = cleanup.enter_context(_load_library(settings, metrics))
            metrics.set_trajectories(len(library.entries))
        dealer = cleanup.enter_context(closing(Dealer(settings.workers))) if settings.on_repeat == "next" else None
        split = load_tokenizer(settings.tokenizer, settings.trust_remote_code) if settings.tokenizer else split_builtin
        if settings.output:
            recorder = Recorder(settings.output, settings, metrics)
            cleanup.callback(recorder.close)
        return cls(
            settings=settings,
            library=library,
            split=split,
            metrics=metrics,
            incidents=Incidents(settings.workers),
            flushes=Flushes(settings.workers),
            recorder=recorder,
            dealer=dealer,
        )

    def become_worker(self, number: int) -> None:
        """After the fork: take this worker's place in the memory that all share."""
        for shared in (self.metrics, self.incidents, self.flushes):
            shared.become_worker(number)


def _load_library(settings: Settings, metrics: Metrics) -> Library:
    report = LoadReport()
    trajectories = load_packed(settings.paths, report, settings.include_errored, settings.skip_damaged)
    library = Library(trajectories, Selection.of(settings))
    metrics.count("unread_files", amount=len(report.unread))
    warnings = [*(f"skipped, {reason}" for reason in report.unread), *dict.fromkeys(report.warnings)]
    for warning in warnings[:_MOST_WARNINGS]:
        log.warning("%s", warning)
    if more := warnings[_MOST_WARNINGS:]:
        log.warning("%d more warnings: `replay-service inspect` lists them", len(more))
    if skipped := len(report.skipped):
        log.info("%d files or rollouts were skipped: `replay-service inspect` says why", skipped)
    attempts = Counter(entry.name for entry in library.entries if entry.is_attempt)
    if (repeated := sum(count > 1 for count in attempts.values())) and settings.on_repeat is None:
        log.warning(
            "%d of %d tasks have several attempts, and only the last is served: "
            "--on-repeat next deals them in turn, and X-Replay-Attempt picks one",
            repeated,
            len(attempts),
        )
    return library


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
        if service.library:
            replayer = Replayer(service, service.library, clock, journal, proxy)
            cleanup.callback(replayer.close)
        return cls(service=service, replayer=replayer, proxy=proxy, journal=journal, limits=Limits(settings, metrics))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The app's lifespan. The app also works without one, but then connects to its upstream anew for each call."""
        async with AsyncExitStack() as cleanup:
            if self.journal:
                cleanup.push_async_callback(self.journal.flush)
            if self.proxy:
                await cleanup.enter_async_context(self.proxy.upstream.keeping_connections())
            yield
