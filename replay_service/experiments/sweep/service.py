"""The service of a sweep: how trials reach it, and which calls each of them made."""

import asyncio
import ipaddress
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.sweep_folder import SweepFolder, SweepSettings
from replay_service.files import journal
from replay_service.process.environment import inherited, pointing_at
from replay_service.process.service import ServiceProcess, metric_in, running_service

_ANSWER_SECONDS = 120


class SweepService:
    def __init__(self, process: ServiceProcess, client: httpx.AsyncClient, url: str, key: str, folder: Path) -> None:
        self._process, self._client, self._url, self._key, self._folder = process, client, url, key, folder
        self._read_to: dict[Path, int] = {}
        self._calls: defaultdict[str | None, list[journal.JournalCall]] = defaultdict(list)
        self._reading = asyncio.Lock()

    def pass_over(self, files: list[Path]) -> None:
        self._read_to.update({path: path.stat().st_size for path in files})

    def environment(self, run: str, instance: str | None = None, attempt: int | None = None) -> dict[str, str]:
        """Ours, with every variable that points an agent at a model pointing here."""
        url = self._url_of(run, instance, attempt)
        return inherited() | pointing_at(url, self._key) | {"REPLAY_API_KEY": self._key}

    def base_urls(self, run: str, instance: str, attempt: int | None) -> dict[str, str]:
        """Just the variables that hold a URL."""
        url = self._url_of(run, instance, attempt)
        return {name: value for name, value in pointing_at(url, self._key).items() if value.startswith(url)}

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
        calls = self._calls.pop(run, [])
        if instance is not None:
            self._calls[run] = [call for call in calls if call.instance != instance]
            calls = [call for call in calls if call.instance == instance]
        return sorted(calls, key=lambda call: call.started)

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
async def sweep_service(
    settings: SweepSettings, sweep: SweepFolder, held: int, upstream: Mapping[str, str]
) -> AsyncIterator[SweepService]:
    folder, key = sweep.journal, f"sk-replay-{secrets.token_hex(16)}"
    earlier_files = list(folder.glob(journal.FILE_PATTERN))
    arguments = [
        "serve",
        f"--host={listening_host(settings)}",
        f"--port={settings.port}",
        f"--journal={folder}",
        "--shutdown-grace=0",
        f"--task-pattern={settings.task_pattern}",
        *(f"--task={glob}" for glob in settings.tasks),
        *(f"--exclude-task={glob}" for glob in settings.excluded_tasks),
        *(["--include-errored"] if settings.include_errored else []),
        *settings.serve_options,
        *([f"--output={sweep.live_runs}"] if settings.keeps_live_runs else []),
        *settings.paths,
    ]
    with running_service(
        arguments, {"REPLAY_API_KEY": key, **(upstream if settings.forwards else {})}, guarded=True, held=[held]
    ) as process:
        url = process.url
        if host := settings.reachable_host:
            url = f"http://{f'[{host}]' if ':' in host else host}:{urlsplit(url).port}"
        async with httpx.AsyncClient(
            base_url=process.url, headers={"x-api-key": key}, trust_env=False, timeout=_ANSWER_SECONDS
        ) as client:
            service = SweepService(process, client, url, key, folder)
            service.pass_over(earlier_files)
            yield service


def listening_host(settings: SweepSettings) -> str:
    """Loopback, unless trials come from elsewhere."""
    if settings.host:
        return settings.host
    if settings.reachable_host in (None, "localhost"):
        return "127.0.0.1"
    try:
        address = ipaddress.ip_address(settings.reachable_host or "")
    except ValueError:
        return "0.0.0.0"
    return str(address) if address.is_loopback else "::" if address.version == 6 else "0.0.0.0"
