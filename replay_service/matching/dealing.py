"""Deals the replies of a request that was recorded several times. It is the only state that matching has."""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from cachetools import LRUCache

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.library.cues import Cue
from replay_service.matching.query import Query
from replay_service.matching.ranking import narrowed

_REMEMBERED_SESSIONS = 5000  # one that is forgotten here costs a query
_SCHEMA = """
CREATE TABLE dealt (run, recording, turn, times, PRIMARY KEY (run, recording, turn)) WITHOUT ROWID;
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

    def deal(self, query: Query, cues: Sequence[Cue], families: Sequence[int]) -> Cue:
        """The one that this run label has had least often. A session stays with the recordings that it has had."""
        run, session = _label(query.pin.run), query.session and _label((query.pin.run, query.session))
        with self._lock:
            if len(cues) == 1 and (not session or (session, families[0]) in self._noted):
                return cues[0]
            with self._database() as database:
                database.execute("BEGIN IMMEDIATE")
                had = {
                    family for (family,) in database.execute("SELECT family FROM sessions WHERE session = ?", [session])
                }
                choices = narrowed(list(zip(cues, families, strict=True)), lambda choice: choice[1] in had)
                span = run, min(cue.recording for cue in cues), max(cue.recording for cue in cues)
                rows = database.execute(
                    "SELECT recording, turn, times FROM dealt WHERE run = ? AND recording BETWEEN ? AND ?", span
                )
                times = {(recording, turn): times for recording, turn, times in rows}
                cue, family = min(choices, key=lambda choice: times.get((choice[0].recording, choice[0].turn_index), 0))
                if len(cues) > 1:
                    self._count(run, cue, 1)
                if session:
                    database.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?)", [session, family])
                    self._noted[session, family] = True
        return cue

    def take_back(self, run: str | None, cue: Cue) -> None:
        """The reply did not arrive, so it is dealt again."""
        with self._lock:
            self._count(_label(run), cue, -1)

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()
        if self._folder:
            self._folder.cleanup()

    def _count(self, run: str, cue: Cue, change: int) -> None:
        self._database().execute(
            "INSERT INTO dealt VALUES (?, ?, ?, ?) "
            "ON CONFLICT (run, recording, turn) DO UPDATE SET times = times + excluded.times",
            [run, cue.recording, cue.turn_index, change],
        )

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
