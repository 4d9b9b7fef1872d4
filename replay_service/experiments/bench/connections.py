"""Sends a request over a kept connection, and again over a new one if the server had closed that."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp

# A closed connection shows within a round trip. A server that takes longer to drop a request has failed it.
_ALREADY_CLOSED_SECONDS = 1.0
_IDLE_TOO_LONG = 408  # some servers say this as they close a connection


@dataclass(frozen=True)
class Received:
    status: int
    headers: Mapping[str, str]
    chunks: list[tuple[float, bytes]]  # with their arrival, in seconds from the request that was answered
    resent: bool


@dataclass(frozen=True)
class Connections:
    kept: aiohttp.ClientSession
    new: aiohttp.ClientSession
    now: Callable[[], float]

    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> Received:
        start, connection = self.now(), {"reused": False}

        def was_closed() -> bool:
            return connection["reused"] and self.now() - start < _ALREADY_CLOSED_SECONDS

        try:
            response = await self.kept.post(
                url, data=body, headers=headers, allow_redirects=False, trace_request_ctx=connection
            )
        except aiohttp.ClientConnectionError:
            if not was_closed():
                raise
        else:
            if not (response.status == _IDLE_TOO_LONG and was_closed()):
                return await self._read(response, start, resent=False)
            response.close()
        start = self.now()
        response = await self.new.post(url, data=body, headers=headers, allow_redirects=False)
        return await self._read(response, start, resent=True)

    async def _read(self, response: aiohttp.ClientResponse, start: float, resent: bool) -> Received:
        async with response:
            chunks = [(self.now() - start, chunk) async for chunk in response.content.iter_any()]
        return Received(status=response.status, headers=response.headers, chunks=chunks, resent=resent)


@asynccontextmanager
async def connections(timeout_seconds: float, now: Callable[[], float]) -> AsyncIterator[Connections]:
    async def note_reuse(_session: object, context: SimpleNamespace, _parameters: object) -> None:
        context.trace_request_ctx["reused"] = True

    tracing, timeout = aiohttp.TraceConfig(), aiohttp.ClientTimeout(timeout_seconds)
    tracing.on_connection_reuseconn.append(note_reuse)
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=timeout, trace_configs=[tracing]
        ) as kept,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=timeout) as new,
    ):
        yield Connections(kept=kept, new=new, now=now)
