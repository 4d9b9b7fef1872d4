"""Where a deal's counts are kept: in memory that a replica's workers share, or in Valkey or Redis."""

import asyncio
import fcntl
import logging
import mmap
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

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
    """One thread talks to the server. All changes that wait go in one transaction, so a burst builds no queue."""

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise UserError("--deals needs replay-service[redis]: in a clone, pip install '.[redis]'") from None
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
        self._thread = ThreadPoolExecutor(1, "deals")
        self._waiting: deque[_Waiting] = deque()
        self._added: deque[Mapping[int, int]] = deque()
        self._owed: Counter[int] = Counter()  # what was added, until the server has it. Only the thread uses this
        self._failure = ""

    async def change(self, keys: Sequence[int], decide: Decide) -> None:
        if self._failure:  # or each call would sit through a timeout of its own
            raise CountsUnreachable(self._failure)
        self._waiting.append(change := _Waiting(keys, decide, Future()))
        self._thread.submit(self._commit)
        await asyncio.wrap_future(change.done)

    async def add(self, changes: Mapping[int, int]) -> None:
        self._added.append(changes)
        self._thread.submit(self._commit)

    def close(self) -> None:
        self._thread.shutdown()
        self._client.close()

    def _commit(self, is_retry: bool = False) -> None:
        waiting = (self._waiting.popleft() for _ in range(len(self._waiting)))
        batch = [change for change in waiting if change.done.set_running_or_notify_cancel()]
        if is_retry or (not self._failure and (batch or self._added)):
            names = {key: _name_of(key) for change in batch for key in change.keys}
            try:
                self._client.transaction(partial(self._apply, batch, names), *names.values())
                self._owed.clear()
                self._failure = ""
            except Exception as error:  # whatever it is, no call may be left waiting
                self._fail(f"the server of --deals cannot be used: {error}")
        for change in batch:
            if self._failure:
                change.done.set_exception(CountsUnreachable(self._failure))
            else:
                change.done.set_result(None)

    def _apply(self, batch: "list[_Waiting]", names: dict[int, str], pipeline: Any) -> None:
        """It runs again if another worker has changed one of the counts meanwhile."""
        values = pipeline.mget(names.values()) if names else []
        stored = {key: int(value or 0) for key, value in zip(names, values, strict=True)}
        while self._added:  # first, so that a reply that was taken back goes to its agent's retry
            self._owed.update(self._added.popleft())
        changes = self._owed.copy()
        for keys, decide, _ in batch:
            changes.update(decide({key: stored[key] + changes[key] for key in keys}))
        pipeline.multi()
        # Even a probe writes, which a full server refuses.
        for key, amount in [change for change in changes.items() if change[1]] or [(0, 0)]:
            pipeline.incrby(_name_of(key), amount).expire(_name_of(key), _KEPT_SECONDS)

    def _fail(self, failure: str) -> None:
        def retry() -> None:
            with suppress(RuntimeError):  # the service has stopped
                self._thread.submit(self._commit, is_retry=True)

        if not self._failure:
            log.error("%s", failure)
        self._failure = failure
        timer = threading.Timer(_RETRY_SECONDS, retry)
        timer.daemon = True
        timer.start()


class _Waiting(NamedTuple):
    keys: Sequence[int]
    decide: Decide
    done: Future[None]


def _name_of(key: int) -> str:
    return f"replay-service:deals:1:{key:x}"
