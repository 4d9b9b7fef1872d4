"""The catalog: one SQLite file of recordings, turns and digests. A look-up costs the same however many there are."""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from msgspec.structs import astuple, replace

from replay_service import jsontext
from replay_service.catalog.attempts import link
from replay_service.catalog.indexing import Rows, delegated_prompts
from replay_service.catalog.keys import Keys, hash_key
from replay_service.catalog.load import LoadReport, sources_in
from replay_service.catalog.records import Context, RecordedCall, Recording
from replay_service.errors import UserError
from replay_service.identity import History, digest
from replay_service.secrets import REDACTED
from replay_service.settings import Settings
from replay_service.trajectory import Fields, Kept, Message, Tool, Trajectory, Turn

T = TypeVar("T")

VERSION = 1
_CALL_COLUMNS = ", ".join(f'"{name}"' for name in RecordedCall.__struct_fields__[1:])
_SCHEMA = f"""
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
-- The rest is found by its content, and so does no harm once its recording is gone.
CREATE TABLE shared (digest INTEGER PRIMARY KEY, json);
CREATE TABLE names (name, task, PRIMARY KEY (name, task)) WITHOUT ROWID;
CREATE TABLE delegated (prompt INTEGER PRIMARY KEY);
CREATE TABLE redacted (opening INTEGER PRIMARY KEY, head, tail, text);
CREATE INDEX redacted_by_head ON redacted (head, tail);
PRAGMA user_version = {VERSION};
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

    def __init__(self, settings: Settings, path: Path | None = None) -> None:
        self.keys = Keys(settings)
        self._settings, self._path = settings, path
        self._lock = threading.RLock()
        self._database = self._connect()
        self._database.executescript(_SCHEMA)

    @classmethod
    def of(cls, settings: Settings, report: LoadReport | None = None, path: Path | None = None) -> Self:
        """With all that `settings.paths` holds. Raises UserError, also if that is nothing."""
        catalog = cls(settings, path)
        try:
            with catalog.changing():
                for source, trajectories in sources_in(settings, report or LoadReport()):
                    catalog.add(source, trajectories)
            recordings = catalog._all()
            if not any(map(catalog._is_wanted, recordings)):
                raise UserError(
                    f"nothing to serve: --task and --exclude-task leave none of {len(recordings)} recordings"
                )
        except BaseException:
            catalog.close()
            raise
        return catalog

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def reconnect(self) -> None:
        """After a fork, for a catalog with a path that was closed before it."""
        self._database = self._connect()

    # Changing

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Readers see all of the changes or none. Attempts are numbered at the end, when all parents are there."""
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield
                self._link()
        except sqlite3.OperationalError as error:
            place = self._path or f"{tempfile.gettempdir()} (set TMPDIR)"
            raise UserError(f"cannot keep the catalog in {place}: {error}") from None

    def add(self, source: Path, trajectories: Iterable[Trajectory]) -> None:
        for trajectory in trajectories:
            self._insert(os.fsencode(source), trajectory)

    def remove(self, source: Path) -> None:
        query = (
            "DELETE FROM recordings WHERE source = ? RETURNING number, first_item, last_item, first_thread, last_thread"
        )
        for number, *spans in self._rows(query, os.fsencode(source)):
            self._rows("DELETE FROM calls WHERE recording = ?", number)
            self._rows("DELETE FROM items WHERE place BETWEEN ? AND ?", *spans[:2])
            self._rows("DELETE FROM threads WHERE number BETWEEN ? AND ?", *spans[2:])

    def _insert(self, source: bytes, trajectory: Trajectory) -> None:
        last = dict(self._rows("SELECT name, seq FROM sqlite_sequence"))  # numbers are never used again
        number, item, thread, call = (last.get(table, 0) + 1 for table in ("recordings", "items", "threads", "calls"))
        rows = Rows(trajectory, self.keys, number, item, thread, call)
        recording, many = rows.recording, self._database.executemany
        ids = (hash_key(f"{recording.id}\n{copy}")[-20:] for copy in count(1))
        recording.id = next(id_ for id_ in ids if not self._rows("SELECT 1 FROM recordings WHERE id = ?", id_))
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
        many("INSERT OR IGNORE INTO delegated VALUES (?)", [[digest(p)] for p in delegated_prompts(trajectory.turns)])
        for opening, text in rows.redacted.items():
            pieces = _as_bytes(text).split(REDACTED.encode())
            self._rows(
                "INSERT OR IGNORE INTO redacted VALUES (?,?,?,?)", opening, pieces[0], pieces[-1], _as_bytes(text)
            )

    def _link(self) -> None:
        recordings = self._all()
        before = list(map(astuple, recordings))
        link(recordings)
        for recording, old in zip(recordings, before, strict=True):
            recording.is_served = recording.is_unowned or self._is_wanted(recording)
            if astuple(recording) != old:
                self._rows(
                    "UPDATE recordings SET summary = ? WHERE number = ?",
                    jsontext.dumps_struct(recording),
                    recording.number,
                )
                names = [*map(digest, recording.names), recording.opening] if not recording.is_unowned else []
                task = digest(recording.own_names[0])
                self._database.executemany(
                    "INSERT OR IGNORE INTO names VALUES (?, ?)", [(name, task) for name in names]
                )

    def _is_wanted(self, recording: Recording) -> bool:
        def is_among(globs: Sequence[str]) -> bool:
            return any(recording.name == glob or fnmatchcase(recording.name, glob) for glob in globs)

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
        identities, fields, places, turns = (memoryview(column).cast("q")[: call.size] for column in columns)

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
        found = (
            Found(RecordedCall(*row), jsontext.loads_as(summary, Recording))
            for summary, *row in self._rows(query, *values)
        )
        return sorted((each for each in found if each.recording.is_served), key=lambda each: each.call.number)

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()

    def _connect(self) -> sqlite3.Connection:
        try:
            tempfile.gettempdir()
        except FileNotFoundError:  # no folder is writable
            name: Path | str = self._path or ":memory:"
        else:
            name = self._path or ""
        database = sqlite3.connect(name, timeout=30, isolation_level=None, check_same_thread=False)
        database.executescript("PRAGMA cache_size = -16000; PRAGMA synchronous = OFF")
        if self._path:
            database.execute("PRAGMA journal_mode = WAL")
        return database


def _item_in(data: bytes) -> Message | Kept | Turn:
    if data.startswith(b'{"parts":'):
        return jsontext.loads_as(data, Turn)
    return jsontext.loads_as(data, Kept) if data.startswith(b'{"type":"kept"') else jsontext.loads_as(data, Message)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _marks(values: Collection[object]) -> str:
    return ",".join("?" * len(values))
