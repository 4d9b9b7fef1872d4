"""The service of a sweep: how trials reach it, and which calls each of them made."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.sweep_folder import Sweep, SweepFolder, owns
from replay_service.files import journal
from replay_service.process.environment import agent_environment, pointing_at
from replay_service.process.service import ServiceProcess, metric_in, running_service, serve_command

_ANSWER_SECONDS = 120


class SweepService:
    def __init__(
        self, process: ServiceProcess, client: httpx.AsyncClient, url: str, sweep: Sweep, folder: Path
    ) -> None:
        self._process, self._client, self._url, self._sweep, self._folder = process, client, url, sweep, folder
        self.was_called = False  # by any trial or harness, as far as the journal has been read
        self._read_to: dict[Path, int] = {}
        self._calls: defaultdict[str | None, list[journal.JournalCall]] = defaultdict(list)
        self._reading = asyncio.Lock()

    @property
    def pid(self) -> int:
        return self._process.process.pid

    def pass_over(self, files: list[Path]) -> None:
        self._read_to.update({path: path.stat().st_size for path in files})

    def environment(self, run: str, instance: str | None = None, attempt: int | None = None) -> dict[str, str]:
        sweep, url = self._sweep, self._url_of(run, instance, attempt)
        return agent_environment(url, sweep.settings, sweep.pass_env) | {"REPLAY_API_KEY": sweep.settings.api_key or ""}

    def base_urls(self, run: str, instance: str, attempt: int | None) -> dict[str, str]:
        """Just the variables that hold a URL."""
        url = self._url_of(run, instance, attempt)
        return {name: value for name, value in pointing_at(url, "").items() if value.startswith(url)}

    def _url_of(self, run: str, instance: str | None, attempt: int | None) -> str:
        url = f"{self._url}/runs/{quote(run, safe='')}"
        if instance is not None:
            url += f"/instances/{quote(instance, safe='', errors='replace')}/attempts/{attempt}"
        return url

    async def take_calls(self, run: str, instance: str | None = None) -> list[journal.JournalCall]:
        """The run's calls so far, each given once. Raises UserError if the service cannot vouch for them."""
        async with self._reading:
            await self._flush()
            for call in self._new_calls():
                self._calls[call.run].append(call)
                self.was_called |= owns(self._sweep, call.run)
        calls = self._calls.pop(run, [])
        if instance is not None:
            self._calls[run] = [call for call in calls if call.instance != instance]
            calls = [call for call in calls if call.instance == instance]
        return sorted(calls, key=lambda call: call.started)

    def holds_calls(self, run: str, instance: str) -> bool:
        """Among those that have been read, and not taken."""
        return any(call.instance == instance for call in self._calls.get(run, []))

    async def _flush(self) -> None:
        try:
            (await self._client.post("/journal/flush")).raise_for_status()
            exposition = (await self._client.get("/metrics")).raise_for_status().text
        except httpx.HTTPError as error:
            last_words = "".join(self._process.log().splitlines()[-1:])
            raise UserError(f"the service stopped answering ({error!r}). Its log ends: {last_words or '-'}") from None
        if metric_in(exposition, "replay_journal_dropped_total"):
            raise UserError(f"calls are missing from the journal: the disk of {self._folder} is full or too slow")

    def _new_calls(self) -> Iterator[journal.JournalCall]:
        for path in self._folder.glob(journal.FILE_PATTERN):
            with path.open("rb") as file:
                file.seek(self._read_to.setdefault(path, 0))
                for line in file:
                    if not line.endswith(b"\n"):  # being written just now
                        break
                    self._read_to[path] += len(line)
                    if call := jsontext.loads_as(line, journal.JournalLine).call:
                        yield call


@asynccontextmanager
async def sweep_service(sweep: Sweep, folder: SweepFolder, held: int) -> AsyncIterator[SweepService]:
    earlier_files, settings = list(folder.journal.glob(journal.FILE_PATTERN)), sweep.settings
    live_runs = folder.live_runs if settings.forwards and settings.workers == 1 else None
    served = replace(settings, journal=folder.journal, output=live_runs, shutdown_grace=0)
    if not settings.forwards:  # the shell may name an upstream all the same
        served = replace(served, upstream=None, upstream_api_key=None, upstream_proxy=None)
    arguments, variables = serve_command(served)
    with running_service(arguments, variables, guarded=True, held=[held]) as process:
        url = process.url
        if host := sweep.reachable_host:
            url = f"http://{f'[{host}]' if ':' in host else host}:{urlsplit(url).port}"
        async with httpx.AsyncClient(
            base_url=process.url,
            headers={"x-api-key": settings.api_key or ""},
            trust_env=False,
            timeout=_ANSWER_SECONDS,
        ) as client:
            service = SweepService(process, client, url, sweep, folder.journal)
            service.pass_over(earlier_files)
            yield service
