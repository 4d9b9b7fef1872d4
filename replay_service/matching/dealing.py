"""Deals the replies of a request that was recorded several times. It is the only state that matching has."""

import os
import sqlite3
import tempfile
import threading
from pathlib import Path

from cachetools import LRUCache

from replay_service import jsontext
from replay_service.catalog.records import RecordedCall
from replay_service.catalog.store import Found
from replay_service.errors import UserError
from replay_service.matching.finding import narrowed
from replay_service.matching.query import Query

_REMEMBERED_SESSIONS = 5000  # one that is forgotten here costs a query
_SCHEMA = """
CREATE TABLE dealt (run, call, times, PRIMARY KEY (run, call)) WITHOUT ROWID;
CREATE TABLE sessions (session, family, PRIMARY KEY (session, family)) WITHOUT ROWID;
"""


class Dealer:
    """The counts are in SQLite, which lets a replica's workers share them, and survives the death of one."""

    def __init__(self, workers: int) -> None:
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="replay-service-deals-") if workers > 1 else None
        except OSError as error:
            raise UserError(f"--on-repeat next with several workers needs a temporary folder: {error}") from None
        self._connections: dict[int, sqlite3.Connection] = {}  # by process
        self._lock = threading.Lock()
        self._noted: LRUCache[tuple[str, int], bool] = LRUCache(_REMEMBERED_SESSIONS)
        self._database().executescript(_SCHEMA)
        if self._folder:  # a connection must not cross a fork
            self._connections.popitem()[1].close()

    def deal(self, query: Query, equals: list[Found]) -> Found:
        """The one that this run label has had least often. A session stays with the recordings that it has had."""
        if len(equals) == 1 and not query.session:
            return equals[0]
        run, session = _label(query.pin.run), query.session and _label((query.pin.run, query.session))
        with self._lock:
            if len(equals) == 1 and (session, equals[0].recording.family) in self._noted:
                return equals[0]
            with self._database() as database:
                database.execute("BEGIN IMMEDIATE")
                had = {
                    family for (family,) in database.execute("SELECT family FROM sessions WHERE session = ?", [session])
                }
                span = run, equals[0].call.number, equals[-1].call.number
                times = dict(
                    database.execute("SELECT call, times FROM dealt WHERE run = ? AND call BETWEEN ? AND ?", span)
                )
                choices = narrowed(equals, lambda each: each.recording.family in had)
                dealt = min(choices, key=lambda each: times.get(each.call.number, 0))
                if len(equals) > 1:
                    self._count(run, dealt.call, 1)
                if session:
                    database.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?)", [session, dealt.recording.family])
                    self._noted[session, dealt.recording.family] = True
        return dealt

    def take_back(self, run: str | None, call: RecordedCall) -> None:
        """The reply did not arrive, so it is dealt again."""
        with self._lock:
            self._count(_label(run), call, -1)

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()
        if self._folder:
            self._folder.cleanup()

    def _count(self, run: str, call: RecordedCall, change: int) -> None:
        query = "INSERT INTO dealt VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET times = times + excluded.times"
        self._database().execute(query, [run, call.number, change])

    def _database(self) -> sqlite3.Connection:
        if os.getpid() not in self._connections:
            # With no name, SQLite keeps 2 MB in memory and the rest in a temporary file of its own.
            path = Path(self._folder.name, "deals") if self._folder else ""
            connection = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
            self._connections[os.getpid()] = connection
        return self._connections[os.getpid()]


def _label(value: object) -> str:
    """Of a fixed length, whatever a client sends."""
    return jsontext.short_hash(value)
