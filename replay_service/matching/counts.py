"""Where a deal's counts are kept: in memory that a replica's workers share, or in Valkey or Redis."""

import asyncio
import fcntl
import logging
import mmap
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from replay_service.errors import UserError
from replay_service.settings import Settings

log = logging.getLogger(__name__)

Decide = Callable[[Mapping[int, int]], Mapping[int, int]]  # given the counts, what to add to which

_BUCKETS, _BUCKET_SLOTS = 1 << 16, 16
_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_KEPT_SECONDS = 24 * 3600


class CountsUnreachable(Exception):
    pass


class Counts(Protocol):
    async def change(self, keys: Sequence[int], decide: Decide) -> None:
        """As one step that no other comes between. `decide` may run again. Raises CountsUnreachable."""

    async def add(self, changes: Mapping[int, int]) -> None:
        """Now, or as soon as it can be done."""

    def close(self) -> None: ...


def counts_for(settings: Settings) -> Counts:
    return RedisCounts(settings.deals) if settings.deals else LocalCounts(settings.workers)


class LocalCounts:
    """A hash table of a million counts. A full bucket forgets the one that was changed longest ago."""

    def __init__(self, workers: int) -> None:
        tables = (memoryview(mmap.mmap(-1, 8 * _BUCKETS * _BUCKET_SLOTS)).cast("q") for _ in range(3))
        self._keys, self._counts, self._changed = tables
        self._lock = threading.Lock()
        try:  # a lock on a file ends with a worker that is killed, and this file has no name to be cleaned away
            self._lock_file = tempfile.TemporaryFile() if workers > 1 else None  # noqa: SIM115
        except OSError as error:
            raise UserError(f"several --workers need a temporary folder: {error}") from None

    async def change(self, keys: Sequence[int], decide: Decide) -> None:
        with self._lock:
            self._lock_workers(fcntl.LOCK_EX)
            try:
                counts = {key: self._counts[slot] if self._keys[slot := self._slot(key)] == key else 0 for key in keys}
                for key, change in decide(counts).items():
                    if change:
                        slot = self._slot(key)
                        self._keys[slot], self._counts[slot] = key, counts[key] + change
                        self._changed[slot] = time.monotonic_ns()
            finally:
                self._lock_workers(fcntl.LOCK_UN)

    async def add(self, changes: Mapping[int, int]) -> None:
        await self.change(list(changes), lambda counts: changes)

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()

    def _slot(self, key: int) -> int:
        """The key's own, or the one that it would take."""
        start = key % _BUCKETS * _BUCKET_SLOTS
        if key in (keys := self._keys[start : start + _BUCKET_SLOTS].tolist()):
            return start + keys.index(key)
        return min(range(start, start + _BUCKET_SLOTS), key=self._changed.__getitem__)

    def _lock_workers(self, operation: int) -> None:
        if self._lock_file:
            fcntl.lockf(self._lock_file, operation)


class RedisCounts:
    """One thread talks to the server, so a worker's changes keep their order."""

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise UserError("--deals needs an extra: pip install 'replay-service[redis]'") from None
        try:
            self._client = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            self._client.connection_pool.connection_class(**self._client.connection_pool.connection_kwargs)
        except (ValueError, TypeError):  # their texts may quote the password
            raise UserError("--deals must be a URL such as redis://HOST:6379/0, or rediss:// for TLS") from None
        self._errors = redis.RedisError
        self._thread = ThreadPoolExecutor(1, "deals")
        self._owed: Counter[int] = Counter()
        self._failure, self._retry_at = "", 0.0

    async def change(self, keys: Sequence[int], decide: Decide) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._change, keys, decide)

    async def add(self, changes: Mapping[int, int]) -> None:
        self._thread.submit(self._owed.update, changes)
        self._thread.submit(self._change, [], lambda counts: {})

    def close(self) -> None:
        self._thread.shutdown()
        self._client.close()

    def _change(self, keys: Sequence[int], decide: Decide) -> None:
        if time.monotonic() < self._retry_at:  # or each waiting call would sit through a timeout of its own
            raise CountsUnreachable(self._failure)

        def transaction(pipeline: Any) -> None:
            values = pipeline.mget(names) if keys else []
            counts = {key: int(value or 0) + self._owed[key] for key, value in zip(keys, values, strict=True)}
            changes = self._owed.copy()
            changes.update(decide(counts))
            pipeline.multi()
            for key, change in (changes or {0: 0}).items():  # even a probe writes, which a full server refuses
                pipeline.incrby(_name_of(key), change).expire(_name_of(key), _KEPT_SECONDS)

        names = list(map(_name_of, keys))
        try:
            self._client.transaction(transaction, *names)
        except self._errors as error:
            if not self._failure:
                log.error("the server of --deals cannot be used: %s", error)
            self._failure = f"the server of --deals cannot be used: {error}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise CountsUnreachable(self._failure) from None
        self._failure = ""
        self._owed.clear()


def _name_of(key: int) -> str:
    return f"replay-service:deals:1:{key:x}"
