"""The catalog: one SQLite file of recordings, turns and digests. A look-up costs the same however many there are."""

import os
import sqlite3
import tempfile
import threading
import time
import weakref
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from itertools import count
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from msgspec.structs import astuple, replace

from replay_service import jsontext
from replay_service.catalog.attempts import link
from replay_service.catalog.indexing import Rows, delegated_prompts
from replay_service.catalog.keys import Keys, hash_key
from replay_service.catalog.load import LoadReport, nothing_left
from replay_service.catalog.records import Context, RecordedCall, Recording, Source
from replay_service.catalog.syncing import Sync
from replay_service.errors import UserError
from replay_service.identity import History, digest
from replay_service.secrets import REDACTED
from replay_service.settings import Settings
from replay_service.trajectory import Fields, Kept, Message, Tool, Trajectory, Turn

T = TypeVar("T")

VERSION = 3
APPLICATION_ID = int.from_bytes(b"RPLY")
_SAVE_SECONDS = 2.0
_CALL_COLUMNS = ", ".join(f'"{name}"' for name in RecordedCall.__struct_fields__[1:])
_SCHEMA = f"""
BEGIN;
CREATE TABLE state (maker, generation, served, is_linked);
INSERT INTO state VALUES (0, 0, 0, 1);
CREATE TABLE sources (name PRIMARY KEY, json) WITHOUT ROWID;
-- Each recording's attempt number. A row outlives its recording, which gets the number again if it comes back.
CREATE TABLE attempts (task, attempt, source, answers, recording UNIQUE);
CREATE INDEX attempts_by_task ON attempts (task, recording);
CREATE TABLE recordings (number INTEGER PRIMARY KEY AUTOINCREMENT, id UNIQUE, source, examples, summary, header,
                         first_item, last_item, first_thread, last_thread);
CREATE INDEX recordings_by_source ON recordings (source);
CREATE INDEX recordings_by_examples ON recordings (examples);
CREATE TABLE items (place INTEGER PRIMARY KEY AUTOINCREMENT, json);
CREATE TABLE threads (number INTEGER PRIMARY KEY AUTOINCREMENT, roles, identities, fields, places, turns);
CREATE TABLE calls (number INTEGER PRIMARY KEY AUTOINCREMENT, {_CALL_COLUMNS});
CREATE INDEX calls_by_request ON calls (request, task);
CREATE INDEX calls_by_outline ON calls (outline, task);
CREATE INDEX calls_by_reply ON calls (last_reply, task);
CREATE INDEX calls_by_opening ON calls (opening, last_reply);
CREATE INDEX calls_by_position ON calls (task, position);
CREATE INDEX calls_by_count ON calls (task, count);
CREATE INDEX calls_by_recording ON calls (recording, "index");
CREATE INDEX calls_by_response ON calls (response_id) WHERE response_id IS NOT NULL;
CREATE TABLE names (name, task, PRIMARY KEY (name, task)) WITHOUT ROWID;
CREATE TABLE delegated (prompt, recording, PRIMARY KEY (prompt, recording)) WITHOUT ROWID;
CREATE INDEX delegated_by_recording ON delegated (recording);
CREATE TABLE shared (digest INTEGER PRIMARY KEY, json);  -- found by its content, so it may outlive its recordings
CREATE TABLE redacted (opening INTEGER PRIMARY KEY, head, tail, text);
CREATE INDEX redacted_by_head ON redacted (head, tail);
PRAGMA user_version = {VERSION};
PRAGMA application_id = {APPLICATION_ID};
COMMIT;
"""


class Found(NamedTuple):
    call: RecordedCall
    recording: Recording


class RecordedHistory(NamedTuple):
    history: History
    places: Sequence[int]  # of the messages among the items
    turns: Sequence[int]  # to which each message belongs


class Catalog:
    """Threads may share it. Without a `path`, SQLite keeps it in a temporary file that has no name."""

    def __init__(self, settings: Settings, path: Path | None = None, exists: bool = False) -> None:
        """Unless it `exists`, an empty one takes the place of whatever is at `path`."""
        self.keys = Keys(settings)
        self._settings, self._path = settings, path
        self._lock = threading.RLock()
        self._saved_at = time.monotonic()
        with self._storage_errors():
            if path and not exists:
                _create_private(path)
            self._database = self._connect()
            self._close = weakref.finalize(self, self._database.close)
            if not exists:
                self._database.executescript(_SCHEMA)

    @classmethod
    def of(
        cls, settings: Settings, report: LoadReport | None = None, path: Path | None = None, exists: bool = False
    ) -> Self:
        """With all that `settings.paths` holds. Raises UserError, also if that is nothing and none is watched for."""
        catalog, report = cls(settings, path, exists), report or LoadReport()
        try:
            Sync(catalog, settings, report).run(in_steps=path is not None)
            if not settings.watch and (not catalog.served or settings.task or settings.exclude_task):
                if not (recordings := catalog._all()):
                    raise nothing_left(settings.paths, report)
                if not any(map(catalog._is_wanted, recordings)):
                    raise UserError(
                        f"nothing to serve: --task and --exclude-task leave none of {len(recordings)} recordings"
                    )
        except BaseException:
            catalog.close()
            raise
        return catalog

    @classmethod
    def snapshot(cls, settings: Settings, path: Path) -> Self:
        """It shows the file as it is now, whatever is changed later. It closes once nothing refers to it."""
        catalog = cls(settings, path, exists=True)
        with catalog._storage_errors():
            catalog._database.executescript("BEGIN; SELECT * FROM state")
        return catalog

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._close()

    def copy_to(self, path: Path) -> None:
        """In small steps, between which look-ups go on."""
        draft = Path(f"{path}-draft-{os.getpid()}")
        with self._storage_errors():
            _create_private(draft)
            with closing(sqlite3.connect(draft)) as copy:
                copy.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")
                self._database.backup(copy, pages=64, progress=lambda *_: time.sleep(0))
                copy.execute("PRAGMA journal_mode = WAL")
            delete_files(path, "-wal", "-shm")
            draft.replace(path)

    def checkpoint(self) -> None:
        """Moves the changes from the write-ahead log into the file, once the snapshots from before them are closed."""
        with self._storage_errors():
            self._database.executescript("PRAGMA busy_timeout = 2000; PRAGMA wal_checkpoint(FULL)")

    @property
    def generation(self) -> int:
        """It grows with each change."""
        return int(self._rows("SELECT generation FROM state")[0][0])

    @property
    def served(self) -> int:
        return int(self._rows("SELECT served FROM state")[0][0])

    @property
    def is_linked(self) -> bool:
        """False after a change that was killed when it had saved some progress."""
        return bool(self._rows("SELECT is_linked FROM state")[0][0])

    def sources(self) -> dict[str, Source]:
        rows = self._rows("SELECT name, json FROM sources")
        return {os.fsdecode(name): jsontext.loads_as(data, Source) for name, data in rows}

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Snapshots see all of the changes or none. Attempts are numbered at the end, when all parents are there."""
        with self._storage_errors(), self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield
            if not self.is_linked:
                self._link()

    def save_progress(self) -> None:
        """Now and then, commit the change so far. Only for a catalog that nobody reads yet."""
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._rows("COMMIT")
            self._rows("BEGIN IMMEDIATE")
            self._saved_at = time.monotonic()

    def inherit(self, maker: int, attempts: Iterable[Sequence[object]]) -> None:
        """Take over the attempt numbers of the catalog that this one replaces."""
        with self.changing():
            self._rows("UPDATE state SET maker = ?", maker)
            self._database.executemany("INSERT INTO attempts VALUES (?,?,?,?,NULL)", attempts)

    def note(self, source: Path, facts: Source) -> None:
        self._rows("INSERT INTO sources VALUES (?, ?)", os.fsencode(source), jsontext.dumps_struct(facts))

    def add(self, source: Path, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            self._insert(os.fsencode(source), trajectory)

    def remove(self, source: Path) -> None:
        self._rows("DELETE FROM sources WHERE name = ?", os.fsencode(source))
        query = (
            "DELETE FROM recordings WHERE source = ? RETURNING number, first_item, last_item, first_thread, last_thread"
        )
        for number, *spans in self._rows(query, os.fsencode(source)):
            self._rows("UPDATE state SET is_linked = 0")
            self._rows("UPDATE attempts SET recording = NULL WHERE recording = ?", number)
            self._rows("DELETE FROM calls WHERE recording = ?", number)
            self._rows("DELETE FROM delegated WHERE recording = ?", number)
            self._rows("DELETE FROM items WHERE place BETWEEN ? AND ?", *spans[:2])
            self._rows("DELETE FROM threads WHERE number BETWEEN ? AND ?", *spans[2:])

    def _insert(self, source: bytes, trajectory: Trajectory) -> None:
        last = dict(self._rows("SELECT name, seq FROM sqlite_sequence"))  # numbers are never used again
        number, item, thread, call = (last.get(table, 0) + 1 for table in ("recordings", "items", "threads", "calls"))
        rows = Rows(trajectory, self.keys, number, item, thread, call)
        recording, many = rows.recording, self._database.executemany
        ids = (hash_key(f"{recording.id}\n{copy}")[-20:] for copy in count(1))
        recording.id = next(id_ for id_ in ids if not self._rows("SELECT 1 FROM recordings WHERE id = ?", id_))
        self._rows("UPDATE state SET is_linked = 0")
        recording.kept_attempt = self._claim_attempt(rows, source)
        header = jsontext.dumps_struct(replace(trajectory, turns=(), trailing=()))
        spans = item, item + len(rows.items) - 1, thread, thread + len(rows.threads) - 1
        summary = jsontext.dumps_struct(recording)
        self._rows(
            "INSERT INTO recordings VALUES (?,?,?,?,?,?,?,?,?,?)",
            number,
            recording.id,
            source,
            recording.examples,
            summary,
            header,
            *spans,
        )
        many("INSERT INTO items VALUES (?, ?)", enumerate(map(jsontext.dumps_struct, rows.items), item))
        many("INSERT INTO threads VALUES (?,?,?,?,?,?)", [(each.number, *each.columns()) for each in rows.threads])
        many(f"INSERT INTO calls VALUES ({_marks(RecordedCall.__struct_fields__)})", map(astuple, rows.calls))
        many("INSERT OR IGNORE INTO shared VALUES (?, ?)", rows.values.items())
        prompts = delegated_prompts(trajectory.turns)
        many("INSERT OR IGNORE INTO delegated VALUES (?, ?)", [(digest(prompt), number) for prompt in prompts])
        for opening, text in rows.redacted.items():
            pieces = _as_bytes(text).split(REDACTED.encode())
            self._rows(
                "INSERT OR IGNORE INTO redacted VALUES (?,?,?,?)", opening, pieces[0], pieces[-1], _as_bytes(text)
            )

    def _claim_attempt(self, rows: Rows, source: bytes) -> int | None:
        """The number of a recording that is gone: one with the same replies, or with fewer of them in the same file."""
        answers = array("q", (call.answer for call in rows.calls if call.kind == "main" and not call.is_unsent))
        answers.insert(0, digest([rows.recording.own_attempt]))  # to state another number is to be another recording
        query = """SELECT rowid, attempt, answers FROM attempts
            WHERE task = ?1 AND recording IS NULL AND attempt IS NOT NULL
              AND (answers = ?2 OR source = ?3 AND answers = substr(?2, 1, length(answers)))
            ORDER BY length(answers) DESC, source != ?3, attempt LIMIT 1"""
        row, attempt, _ = next(iter(self._rows(query, rows.task, answers.tobytes(), source)), (None, None, None))
        values = row, rows.task, attempt, source, answers.tobytes(), rows.recording.number
        self._rows(
            "REPLACE INTO attempts (rowid, task, attempt, source, answers, recording) VALUES (?,?,?,?,?,?)", *values
        )
        return None if attempt is None else int(attempt)

    def _link(self) -> None:
        recordings, given = self._all(), defaultdict[int, set[int]](set)
        for task, attempt in self._rows("SELECT task, attempt FROM attempts WHERE attempt IS NOT NULL"):
            given[task].add(attempt)
        before = list(map(astuple, recordings))
        link(recordings, given)
        names: set[tuple[int, int]] = set()
        for recording, old in zip(recordings, before, strict=True):
            recording.is_served = recording.is_unowned or self._is_wanted(recording)
            if astuple(recording) != old:
                number = recording.number
                self._rows(
                    "UPDATE recordings SET summary = ? WHERE number = ?", jsontext.dumps_struct(recording), number
                )
                self._rows("UPDATE attempts SET attempt = ? WHERE recording = ?", recording.kept_attempt, number)
            if not recording.is_unowned:
                task = digest(recording.own_names[0])
                names.update((name, task) for name in [*map(digest, recording.names), recording.opening])
        stored = set(self._rows("SELECT name, task FROM names"))
        self._database.executemany("DELETE FROM names WHERE name = ? AND task = ?", stored - names)
        self._database.executemany("INSERT INTO names VALUES (?, ?)", sorted(names - stored))
        self._rows("DELETE FROM attempts WHERE recording IS NULL AND attempt IS NULL")
        self._rows("DELETE FROM redacted WHERE NOT EXISTS (SELECT 1 FROM calls WHERE calls.opening = redacted.opening)")
        served = sum(recording.is_served for recording in recordings)
        self._rows("UPDATE state SET generation = generation + 1, served = ?, is_linked = 1", served)

    def _is_wanted(self, recording: Recording) -> bool:
        def is_among(globs: Sequence[str]) -> bool:
            names = recording.name, recording.instance_id or recording.name
            return any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs)

        return (not self._settings.task or is_among(self._settings.task)) and not is_among(self._settings.exclude_task)

    # Looking up

    def calls_with(
        self,
        key: Literal["request", "outline", "last_reply", "response_id"],
        value: int,
        tasks: Collection[int] | None = None,
    ) -> list[Found]:
        """In any task, or in one of `tasks`."""
        if tasks is None:
            return self._found(f"{key} = ?", value)
        return self._found(f"{key} = ? AND task IN ({_marks(tasks)})", value, *tasks)

    def calls_opening_with(self, openings: Collection[int], last_reply: int) -> list[Found]:
        return self._found(f"opening IN ({_marks(openings)}) AND last_reply = ?", *openings, last_reply)

    def calls_at(self, tasks: Collection[int], count: int) -> list[Found]:
        """The main calls after this many replies, in the run or in their request, and the ends of shorter runs."""
        in_tasks = f"task IN ({_marks(tasks)})"
        ends = self._found(f"{in_tasks} AND position BETWEEN 0 AND ? AND kind = 'end'", *tasks, count - 1)
        shifted = self._found(f"{in_tasks} AND count = ? AND position NOT IN (-1, count)", *tasks, count)
        return [*self._found(f"{in_tasks} AND position = ?", *tasks, count), *shifted, *ends]

    def calls_of(self, recording: Recording, index: int | None = None) -> list[RecordedCall]:
        """Those that were sent, and the end. With `index`, only that of this turn."""
        query = 'SELECT * FROM calls WHERE recording = ? AND "index" BETWEEN ? AND ? AND NOT is_unsent ORDER BY "index"'
        span = (0, recording.length) if index is None else (index, index)
        return [RecordedCall(*row) for row in self._rows(query, recording.number, *span)]

    def first_call(self, recording: Recording) -> RecordedCall:
        """That of its first main turn, if it has one."""
        calls = (call for index in range(recording.length) for call in self.calls_of(recording, index))
        return next(call for call in calls if call.kind == "main" or not recording.turns)

    def tasks_named(self, names: Collection[int]) -> list[int]:
        """`names` are digests of names, or keys of openings."""
        return [
            task for (task,) in self._rows(f"SELECT DISTINCT task FROM names WHERE name IN ({_marks(names)})", *names)
        ]

    def example_counts(self) -> list[int]:
        """With how many example replies the recordings begin."""
        counts = [0]
        while (
            more := self._rows("SELECT min(examples) FROM recordings WHERE examples > ?", counts[-1])[0][0]
        ) is not None:
            counts.append(more)
        return counts

    def was_delegated(self, prompt: str) -> bool:
        return bool(self._rows("SELECT 1 FROM delegated WHERE prompt = ?", digest(prompt)))

    def has_redacted_openings(self) -> bool:
        return bool(self._rows("SELECT 1 FROM redacted LIMIT 1"))

    def redacted_openings(self, text: str) -> Iterator[tuple[int, str]]:
        """The keys and texts of those that start and end as `text` does, up to their first and from their last mark."""
        whole = start = _as_bytes(text)
        query = "SELECT opening, text FROM redacted WHERE head = ? AND (tail = x'' OR tail = substr(?, -length(tail)))"
        while (head := self._rows("SELECT max(head) FROM redacted WHERE head <= ?", start)[0][0]) is not None:
            if not start.startswith(head):
                start = bytes(os.path.commonprefix([start, head]) or b"")  # noqa: RUF071
                continue
            yield from ((key, found.decode(errors="surrogatepass")) for key, found in self._rows(query, head, whole))
            if not head:
                return
            start = head[:-1]

    # Reading

    def recordings(self) -> list[Recording]:
        """Those that are served, in the order of loading."""
        return [recording for recording in self._all() if recording.is_served]

    def models(self) -> list[str]:
        return list(dict.fromkeys(recording.model for recording in self.recordings() if recording.model))

    def with_id(self, recording_id: str) -> Recording | None:
        rows = self._rows("SELECT summary FROM recordings WHERE id = ?", jsontext.without_surrogates(recording_id))
        return next((found for (summary,) in rows if (found := jsontext.loads_as(summary, Recording)).is_served), None)

    def trajectory(self, recording: Recording) -> Trajectory:
        ((header, *span),) = self._rows(
            "SELECT header, first_item, last_item FROM recordings WHERE number = ?", recording.number
        )
        turns, inputs = list[Turn](), list[Message | Kept]()
        for (data,) in self._rows("SELECT json FROM items WHERE place BETWEEN ? AND ?", *span):
            if isinstance(item := _item_in(data), Turn):
                turns.append(replace(item, inputs=tuple(inputs)))
                inputs.clear()
            else:
                inputs.append(item)
        return replace(jsontext.loads_as(header, Trajectory), turns=tuple(turns[:-1]), trailing=turns[-1].inputs)

    def history(self, call: RecordedCall, with_reply: bool = False) -> RecordedHistory:
        ((roles, *columns),) = self._rows(
            "SELECT roles, identities, fields, places, turns FROM threads WHERE number = ?", call.thread
        )
        identities, fields, places, turns = [memoryview(column).cast("q")[: call.size] for column in columns]

        def message(position: int) -> Message:
            item = self.item(places[position])
            assert not isinstance(item, Kept)
            message = item.as_message() if isinstance(item, Turn) else item
            if fields[position] or message.fields:
                return replace(message, fields=self._shared(fields[position], Fields) if fields[position] else {})
            return message

        history = History(roles[: call.size], identities.tolist(), fields.tolist(), message)
        if with_reply:
            history = history.followed_by(History.of([self.reply(call).as_message()]))
        return RecordedHistory(history, places, turns)

    def reply(self, call: RecordedCall) -> Turn:
        """Without its inputs."""
        turn = self.item(call.reply)
        assert isinstance(turn, Turn)
        return turn

    def item(self, place: int) -> Message | Kept | Turn:
        return _item_in(self._rows("SELECT json FROM items WHERE place = ?", place)[0][0])

    def context(self, key: int) -> Context:
        return self._shared(key, Context)

    def tools(self, context: Context) -> tuple[Tool, ...]:
        return () if context.tools is None else self._shared(context.tools, tuple[Tool, ...])

    def _shared(self, key: int, shape: type[T]) -> T:
        return jsontext.loads_as(self._rows("SELECT json FROM shared WHERE digest = ?", key)[0][0], shape)

    def _all(self) -> list[Recording]:
        return [jsontext.loads_as(summary, Recording) for (summary,) in self._rows("SELECT summary FROM recordings")]

    def _found(self, condition: str, *values: object) -> list[Found]:
        query = f"SELECT summary, calls.* FROM calls CROSS JOIN recordings r ON r.number = recording WHERE {condition}"
        rows = sorted(self._rows(query, *values), key=itemgetter(1))
        found = [Found(RecordedCall(*row[1:]), jsontext.loads_as(row[0], Recording)) for row in rows]
        return [each for each in found if each.recording.is_served]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            place = self._path or f"{tempfile.gettempdir()} (set TMPDIR)"
            raise UserError(f"cannot keep the catalog in {place}: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        try:
            tempfile.gettempdir()
            nameless = ""
        except FileNotFoundError:  # no folder is writable
            nameless = ":memory:"
        name = f"{self._path.absolute().as_uri()}?mode=rw" if self._path else nameless
        database = sqlite3.connect(name, timeout=3600, isolation_level=None, check_same_thread=False, uri=True)
        safety = "NORMAL" if self._settings.catalog else "OFF"
        database.executescript(f"PRAGMA page_size = 16384; PRAGMA cache_size = -16000; PRAGMA synchronous = {safety}")
        if self._path:
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 4000000")
        return database


def delete_files(path: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _create_private(path: Path) -> None:
    """SQLite gives its other files the same mode."""
    delete_files(path, "", "-wal", "-shm")
    path.touch(0o600, exist_ok=False)


def _item_in(data: bytes) -> Message | Kept | Turn:
    if data.startswith(b'{"parts":'):
        return jsontext.loads_as(data, Turn)
    return jsontext.loads_as(data, Kept) if data.startswith(b'{"type":"kept"') else jsontext.loads_as(data, Message)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _marks(values: Collection[object]) -> str:
    return ",".join("?" * len(values))
