"""The parts of a running service: those loaded once and shared by all workers, and those that each worker has."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from replay_service.catalog.store import Catalog
from replay_service.dialects.base import Split
from replay_service.matching.counts import counts_for
from replay_service.matching.dealing import Dealer
from replay_service.matching.explaining import Incident
from replay_service.matching.ledger import Ledger
from replay_service.pacing.engine_file import EngineSpec
from replay_service.pacing.live_engine import LiveEngine
from replay_service.pacing.pieces import load_tokenizer, split_builtin
from replay_service.pacing.scheduler import Clock
from replay_service.recorder.calls import Recorder
from replay_service.secrets import Secrets
from replay_service.server.flushes import Flushes
from replay_service.server.incidents import Incidents
from replay_service.server.journal import Journal, check_folder
from replay_service.server.limits import Limits
from replay_service.server.metrics import Metrics
from replay_service.server.reloading import LiveCatalog
from replay_service.server.replay import Replayer
from replay_service.settings import Settings

if TYPE_CHECKING:  # imported only with an upstream: httpx is a tenth of the time to start
    from replay_service.server.proxy import Proxy


@dataclass(frozen=True)
class Service:
    settings: Settings
    live: LiveCatalog | None
    secrets: Secrets
    split: Split
    metrics: Metrics
    incidents: Incidents
    flushes: Flushes
    recorder: Recorder | None
    dealer: Dealer | None
    engine: LiveEngine | None
    ledger: Ledger | None = None  # only in a test

    @classmethod
    def load(cls, settings: Settings, cleanup: ExitStack) -> Self:
        """Everything that can fail on a user's input fails here, before the first request."""
        if settings.upstream:
            from replay_service.server.upstream import check_urls

            check_urls(settings)
        if settings.journal:
            check_folder(settings.journal)
        spec = EngineSpec.read(settings.engine) if settings.engine else None
        metrics, dealer, recorder = Metrics(settings.workers), None, None
        if settings.paths and settings.on_repeat != "last":
            dealer = Dealer(cleanup.enter_context(closing(counts_for(settings))), settings)
        live = LiveCatalog(settings, metrics, cleanup) if settings.paths else None
        split = load_tokenizer(settings.tokenizer, settings.trust_remote_code) if settings.tokenizer else split_builtin
        if engine := LiveEngine(spec, settings.speed, split) if spec else None:
            metrics.registry.register(engine.metrics)
        if settings.output:
            recorder = Recorder(settings.output, settings, metrics)
            cleanup.callback(recorder.close)
        return cls(
            settings=settings,
            live=live,
            secrets=Secrets.of(settings),
            split=split,
            metrics=metrics,
            incidents=Incidents(settings.workers),
            flushes=Flushes(settings.workers),
            recorder=recorder,
            dealer=dealer,
            engine=engine,
        )

    @property
    def catalog(self) -> Catalog | None:
        return self.live.current() if self.live else None

    def become_worker(self, number: int) -> None:
        """After the fork: take this worker's place in the memory that all share."""
        if self.live:
            self.live.become_worker(number)
        for shared in (self.metrics, self.incidents, self.flushes):
            shared.become_worker(number)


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
            journal = Journal(settings.journal, metrics)
            cleanup.callback(journal.close)
        if settings.upstream:
            from replay_service.server.proxy import Proxy
            from replay_service.server.upstream import Upstream

            proxy = Proxy(Upstream(settings), service.recorder, clock, settings)
        if service.live:
            replayer = Replayer(service, service.live, clock, journal, proxy)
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
            if self.service.live:
                cleanup.callback(asyncio.create_task(self.service.live.keep_up()).cancel)
            if self.proxy:
                await cleanup.enter_async_context(self.proxy.upstream.keeping_connections())
            yield
